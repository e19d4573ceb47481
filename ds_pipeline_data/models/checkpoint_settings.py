"""What a checkpoint of a `pipeline_module` records of the model, besides its tensors' names and shapes."""

import json
from typing import Any

from .peft.lora import LoraPlan
from .split.skeleton import Skeleton
from .split.weightless import layer_config

# The setting that marks a reward model.
SCORE_HEAD = "score_head"


def checkpoint_settings(skeleton: Skeleton, lora: LoraPlan | None) -> dict[str, Any]:
    """Return, as JSON values, the settings without which the same tensors would make another model.

    A strict load and an export refuse other values. So those that a run may go on without are left out: dropout, the
    rotary scaling, a norm's epsilon, a sliding window.
    """
    settings = {} if lora is None else lora.checkpoint_settings()
    # The projections have the same shapes however many heads they are cut into.
    heads = getattr(layer_config(skeleton.model.config), "num_attention_heads", None)
    if heads is not None:
        settings["num_attention_heads"] = heads
    if skeleton.scores:
        settings[SCORE_HEAD] = True
    return dict(json.loads(json.dumps(settings)))
