"""`model.lora`, `model.adapter`, `model.quantize` and `model.freeze`, as the functions of `models` take them."""

import math
from typing import Any

from ...corpus import load_tokenizer
from ...errors import DataError
from ...models import SplitModel
from ...models.peft.lora import LoraPlan
from ...models.tuning import Tuning
from .job import Job


def tuning_options(job: Job, model: SplitModel) -> dict[str, Any]:
    """Return the keyword arguments for `pipeline_module`. `model` is the job's, split with any attention."""
    settings = job.config.model
    return {
        "lora": lora_settings(job, model),
        "adapter": settings.adapter,
        "quantize": settings.quantize,
        "freeze": settings.freeze,
    }


def check_tuning(job: Job, model: SplitModel) -> str | None:
    """Raise the `DataError` that a launch would, or say what is trained. Return None if that is the whole model."""
    tuning = Tuning(model.skeleton, **tuning_options(job, model))
    if not tuning.has_base:
        return None
    _refuse_frozen_new_tokens(job, model, tuning)
    skeleton = model.skeleton
    sizes = {name: math.prod(shape) for name, shape in tuning.shapes.items()}
    if skeleton.tied:
        sizes = {name: size for name, size in sizes.items() if not name.startswith(f"{skeleton.head_name}.")}
    trained = sum(size for name, size in sizes.items() if name in tuning.trained)
    words = f"{trained:,} of {sum(sizes.values()):,} parameters are trained"
    if tuning.quantized:
        packed = sum(skeleton.model.get_parameter(name).numel() for name in tuning.quantized)
        words += f", and {packed:,} are held as {job.config.model.quantize}"
    return words


def _refuse_frozen_new_tokens(job: Job, model: SplitModel, tuning: Tuning) -> None:
    """Refuse to begin a run that adds tokens and could never learn them."""
    data = job.config.data
    added = [*data.added_tokens, *data.added_special_tokens]
    # Weights from a checkpoint or an adapter may have learnt them already.
    if not added or not job.starts_from_base or job.config.model.adapter is not None:
        return
    known = load_tokenizer(data.tokenizer or str(job.config.model.name)).get_vocab()
    new = [token for token in added if token not in known]
    skeleton = model.skeleton
    for end in skeleton.vocabulary_ends:
        if new and not any(name.startswith(f"{end}.") for name in tuning.trained):
            raise DataError(
                f"model.freeze has {end}, so the run would never learn the added tokens {new!r:.200}. Unfreeze it, or "
                "leave those tokens out."
            )


def lora_settings(job: Job, model: SplitModel) -> dict[str, Any] | None:
    """Return `model.lora`, extended so that added tokens' rows are trained in a frozen embedding and head."""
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
    ends = skeleton.vocabulary_ends
    trained_matrices = [name for name in plan.trained if len(plan.shapes[name]) > 1]
    frozen_ends = [end for end in ends if not any(name.startswith(f"{end}.") for name in trained_matrices)]
    if not frozen_ends:
        return settings.lora
    return {**(settings.lora or {}), "trainable_token_indices": dict.fromkeys(frozen_ends, tokens)}
