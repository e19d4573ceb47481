"""Splitting a model of any family, after a trial has shown that the split changes nothing."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from ... import upstream
from ...errors import DataError, in_one_line
from ...feed.options import optional_whole_number
from ..configs import require_language_model
from .attention import check_known, for_trial, is_flash, load_attention, with_attention, without_warnings
from .documents import RowContents
from .layer_plans import SplitModel
from .score_head import has_score_head
from .skeleton import Skeleton
from .trial import Trial
from .weightless import UnsplittableError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def split_model(
    config: PreTrainedConfig,
    *,
    packed: bool = False,
    documents_per_row: int | None = None,
    row_length: int | None = None,
    attention: str | None = None,
) -> SplitModel:
    """Describe a language model as pipeline layers, without building or loading any weights.

    It first runs the model on a few tokens, at its real size but with weights that take no memory, and checks that it
    gives the same logits and loss split as whole. That trial runs on the CPU, with SDPA or eager attention; for flash
    attention also with a stand-in that is told only what the kernel will be. The global random generators and `config`
    are left as they were.

    Of a multimodal model, the layers are those of its text model. Of a reward model, which is a sequence classifier
    with one label, the last layer gives a score for each token.

    Args:
        config: The model's transformers config, as from `model_config`.
        packed: Whether rows will hold several documents, told apart by their `position_ids`. The trial then also
            checks that each gets the logits that it gets alone.
        documents_per_row: The most documents that a row will hold, not counting positions of 0 at its end, which are
            padding. A row with more fails an assertion on the device. With 1, attention gets neither a mask nor edges
            for them. Otherwise each stage reads a micro-batch's `position_ids` once, for which the host waits; unless
            attention takes a mask, and the rows are `packed` or this number is given.
        row_length: The most tokens that a row will have; a longer one is refused. Some models, such as Llama 4, can
            take packed rows only up to some length.
        attention: One of transformers' implementations, such as "sdpa", "eager", "flash_attention_2" or
            "flex_attention". By default the one that `config` names, and else the family's.

    Raises:
        DataError: If the model fails the trial; the message names the family and the reason. Also if the config is any
            other classifier's; or if the attention implementation is unknown, isn't one of the family's, or can't be
            loaded.

    Example:
        >>> config = model_config(None, {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256})
        >>> split_model(config, packed=True, attention="sdpa").plans[2].names
        ['model.layers.0']
    """
    if not has_score_head(config):
        require_language_model(config)
    documents_per_row = optional_whole_number("documents_per_row", documents_per_row, 1)
    row_length = optional_whole_number("row_length", row_length, 1)
    if documents_per_row is not None and documents_per_row > 1:
        packed = True
    if attention is None:
        attention = upstream.attention_of(config)
    try:
        # On the CPU whatever the default device, and from one seed, so that every rank comes to the same verdict.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            return _split_after_trial(config, RowContents(packed, documents_per_row, row_length), attention)
    except DataError:
        raise
    except Exception as error:
        raise UnsplittableError(
            config, f"its forward fails when its layers are run apart from it ({in_one_line(error)})"
        ) from error


def _split_after_trial(config: PreTrainedConfig, rows: RowContents, attention: str | None) -> SplitModel:
    if attention is not None:
        check_known(attention, config)
    # What transformers says of the trial's device and kernels doesn't hold for the run.
    with without_warnings():
        trial = Trial(with_attention(config, for_trial(attention)), rows.row_length)
        trial.check_split()
        if rows.packed:
            trial.check_packing()
        if is_flash(attention):
            trial.check_flash_is_told_enough(rows.packed)
    if attention is not None:
        attention = load_attention(attention, config)
    # transformers warns that flash attention needs half precision, but only the skeleton is in float32.
    with without_warnings() if is_flash(attention) else nullcontext():
        return SplitModel.of(Skeleton(with_attention(config, attention), trial.flow, trial.routing, rows))
