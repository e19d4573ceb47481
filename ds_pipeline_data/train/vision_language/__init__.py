"""The factories of configs/vision_language.yaml: a captioning model, and pictures with captions."""

from .captioner import captioner
from .captions import captioned_images

__all__ = ["captioned_images", "captioner"]
