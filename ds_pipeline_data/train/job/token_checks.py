"""Whether batches that the user's code has a part in are tokens that the language model takes."""

from typing import Any

import torch

import ds_pipeline_data as dpd

from ...structure import kind_of
from .job import Job


def require_tokens(job: Job, micro_batches: list[Any], what: str) -> None:
    """Raise `DataError` for another type, shape or vocabulary, without running the model. `what` names the data."""
    if job.config.model.factory is not None or not job.config.python_path:
        return
    vocabulary = job.model_config.get_text_config().vocab_size
    shape = "[pairs, 2, length]" if job.objective.pairs else "[rows, length]"
    for inputs, (labels, *_) in micro_batches:
        tokens = inputs[0] if isinstance(inputs, tuple) else inputs
        has_shape = tokens.shape[1:-1] == (2,) if job.objective.pairs else tokens.ndim == 2
        if tokens.dtype not in (torch.int32, torch.int64) or not has_shape or labels.shape != tokens.shape:
            remedy = "Check data.inputs and data.labels."
            if tokens.ndim == (2 if job.objective.pairs else 1):
                remedy += " If your source gives single samples, set data.item=sample."
            raise dpd.DataError(
                f"{what} has the inputs {kind_of(tokens)} and the labels {kind_of(labels)}. The language model takes "
                f"integer tokens of the shape {shape}, and labels of the same. {remedy}"
            )
        used = torch.cat([tokens.flatten(), labels[labels != -100]])
        outside = used[(used < 0) | (used >= vocabulary)]
        if len(outside):
            raise dpd.DataError(
                f"{what} has the token {int(outside[0])}, and the model only {vocabulary:,}. Tokenize with the model's "
                "own tokenizer, or raise model.config.vocab_size."
            )
