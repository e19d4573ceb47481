"""A Hugging Face causal language model as pipeline layers, and back."""

from .configs import model_config
from .export import export_model
from .pipeline import pipeline_module
from .splitting import SplitModel, split_model

__all__ = ["SplitModel", "export_model", "model_config", "pipeline_module", "split_model"]
