"""`model.lora`, `model.adapter`, `model.quantize` and `model.freeze`, as the functions of `models` take them."""

import math
from typing import Any

from ...errors import DataError
from ...log import log
from ...models import SplitModel
from ...models.lora import LoraPlan
from ...models.tuning import Tuning
from .job import Job


def tuning_options(job: Job, model: SplitModel) -> dict[str, Any]:
    """The keyword arguments for `pipeline_module`. `model` is the job's, split with any attention."""
    settings = job.config.model
    return {
        "lora": lora_settings(job, model),
        "adapter": settings.adapter,
        "quantize": settings.quantize,
        "freeze": settings.freeze,
    }


def check_tuning(job: Job, model: SplitModel) -> str | None:
    """Raise the `DataError` that a launch would, or say what is trained. None if that is the whole model.

    It warns of added tokens whose rows are frozen.
    """
    tuning = Tuning(model.skeleton, **tuning_options(job, model))
    if not tuning.has_base:
        return None
    _warn_if_tokens_are_frozen(job, model, tuning)
    skeleton = model.skeleton
    sizes = {name: math.prod(shape) for name, shape in tuning.shapes.items()}
    if skeleton.tied:
        sizes = {name: size for name, size in sizes.items() if not name.startswith(f"{skeleton.head_name}.")}
    trained = sum(size for name, size in sizes.items() if name in tuning.trained)
    words = f"{trained:,} of {sum(sizes.values()):,} parameters are trained"
    if tuning.quantized:
        packed = sum(skeleton.model.get_parameter(f"{name}.weight").numel() for name in tuning.quantized)
        words += f", and {packed:,} are held as {job.config.model.quantize}"
    return words


def _warn_if_tokens_are_frozen(job: Job, model: SplitModel, tuning: Tuning) -> None:
    """No refusal, since an earlier run may have taught them."""
    data = job.config.data
    if not data.added_tokens and not data.added_special_tokens:
        return
    for end in (model.skeleton.embedding_name, model.skeleton.head_name):
        is_tied_head = model.skeleton.tied and end == model.skeleton.head_name
        if not is_tied_head and not any(name.startswith(f"{end}.") for name in tuning.trained):
            log.warning(
                "model.freeze has %s, so this run won't learn the added tokens. To learn them, unfreeze it.", end
            )


def lora_settings(job: Job, model: SplitModel) -> dict[str, Any] | None:
    """`model.lora`; and so that added tokens are learned, their rows of an embedding and a head that are frozen."""
    settings = job.config.model
    added = [*job.config.data.added_tokens, *job.config.data.added_special_tokens]
    if not added or (settings.lora is None and settings.adapter is None):
        return settings.lora
    tokens = sorted(set(job.tokenizer.convert_tokens_to_ids(added)))
    skeleton = model.skeleton
    plan = LoraPlan(skeleton, settings.lora, settings.adapter)
    chosen = plan.config.trainable_token_indices
    if chosen is not None:
        for rows in chosen.values() if isinstance(chosen, dict) else [chosen]:
            if not set(tokens) <= set(rows):
                raise DataError(
                    f"trainable_token_indices of model.lora or model.adapter is {chosen}, so some of the added tokens, "
                    f"{tokens}, would never be learned. Add them there; or merge the adapter, and train a new one."
                )
        return settings.lora
    ends = [skeleton.embedding_name] if skeleton.tied else [skeleton.embedding_name, skeleton.head_name]
    trained_matrices = [name for name in plan.trained if len(plan.shapes[name]) > 1]
    frozen_ends = [end for end in ends if not any(name.startswith(f"{end}.") for name in trained_matrices)]
    if not frozen_ends:
        return settings.lora
    return {**(settings.lora or {}), "trainable_token_indices": dict.fromkeys(frozen_ends, tokens)}
