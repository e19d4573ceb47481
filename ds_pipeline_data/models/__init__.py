"""A Hugging Face causal language model as pipeline layers, and back.

No code here is written for one family. The embedding, the decoder layers and the head are the model's own modules.
All that happens around them, such as making masks and rotary tables, is done by the model's own `forward`, run on a
copy without weights (`skeleton`). Before a family is used, a shrunken model of it must give the same logits and loss
split as whole (`splitting`).
"""

from .configs import model_config
from .export.folder import export_model
from .frozen_stages import freeze_parameters, trainable_groups
from .partition import Workload
from .pipeline import pipeline_module
from .split.layer_plans import SplitModel
from .split.splitting import split_model

__all__ = [
    "SplitModel",
    "Workload",
    "export_model",
    "freeze_parameters",
    "model_config",
    "pipeline_module",
    "split_model",
    "trainable_groups",
]
