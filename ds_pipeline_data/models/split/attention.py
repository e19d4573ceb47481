"""Choosing one of transformers' attention implementations, and standing in for flash attention on a CPU."""

from __future__ import annotations

import copy
import difflib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ... import upstream
from ...errors import DataError
from .weightless import model_classes, on_meta_device

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# With "flash" in it, so that models treat it as they treat the real ones.
_STAND_IN = "flash_stand_in"


class AttentionNeedsDeviceError(DataError):
    """The attention implementation is installed, but can't be loaded in a process that has no accelerator."""


def is_flash(attention: str | None) -> bool:
    """Return True if an implementation takes document boundaries in place of a mask. transformers goes by name too."""
    return attention is not None and "flash" in attention


def with_attention(config: PreTrainedConfig, attention: str | None) -> PreTrainedConfig:
    """Return a copy of `config` with this attention implementation, or with the family's default for None."""
    changed = copy.deepcopy(config)
    upstream.set_attention(changed, attention)
    return changed


def for_trial(attention: str | None) -> str | None:
    """Return the implementation with which to test a split on a CPU. Every family has "eager"."""
    return attention if attention in (None, "sdpa") else "eager"


def check_known(attention: str, config: PreTrainedConfig) -> None:
    """Raise `DataError` unless transformers has this implementation for the family. Nothing is loaded."""
    from transformers import AttentionInterface, AttentionMaskInterface

    masks = AttentionMaskInterface()
    # One that gets neither a mask nor the documents' edges would take no notice of them.
    known = sorted(
        name
        for name in {"eager", *AttentionInterface()} - {_STAND_IN}
        if name in masks and (is_flash(name) or masks[name] is not masks["flash_attention_2"])
    )
    is_hub_kernel = "/" in attention and is_flash(attention)
    if attention not in known and not is_hub_kernel:
        nearest = difflib.get_close_matches(attention, known, 1, cutoff=0)[0]
        raise DataError(
            f"model.attention is {attention!r}, which transformers doesn't have, or has no masks for. The nearest is "
            f"{nearest}. Use one of {', '.join(known)}, or a flash attention kernel's hub name."
        )
    if not upstream.family_has_attention(model_classes(config)[1], attention):
        raise DataError(
            f"model.attention is {attention!r}, which transformers doesn't have for {config.model_type}. Leave it out, "
            "or use eager."
        )


def load_attention(attention: str, config: PreTrainedConfig) -> str:
    """Have transformers load an implementation for a model without weights, and return the name that it settles on.

    For a flash attention package that is missing it may take a kernel from the hub, and then says so.
    """
    try:
        model = on_meta_device(with_attention(config, attention), torch.bfloat16)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        message = (
            f"model.attention is {attention!r}, which can't be loaded here ({type(error).__name__}: {cause}). It needs "
            "its package and an accelerator that it runs on. Or use sdpa."
        )
        if upstream.attention_is_installed(attention) and not torch.accelerator.is_available():
            raise AttentionNeedsDeviceError(message) from None
        raise DataError(message) from None
    return upstream.attention_of(model.config.get_text_config()) or attention


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence transformers' log, but for errors."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


class FlashStandIn:
    """Attention in plain torch that knows only what flash attention is told: no mask, but edges and a window.

    A family that gives its usual logits with this passes on all that flash attention needs.

    Attributes:
        was_called: It stays false for a family that has attention classes of its own for each implementation.
    """

    def __init__(self) -> None:
        self.was_called = False

    def install(self, config: PreTrainedConfig) -> None:
        """Make the model that has been built from `config` use this."""
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(_STAND_IN, self)
        AttentionMaskInterface.register(_STAND_IN, AttentionMaskInterface()["flash_attention_2"])
        upstream.set_attention(config, _STAND_IN)

    def __call__(
        self,
        _module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_mask: object,
        **told: Any,
    ) -> tuple[torch.Tensor, None]:
        self.was_called = True
        rows, heads, length, width = query.shape
        key = key.repeat_interleave(heads // key.shape[1], dim=1)
        value = value.repeat_interleave(heads // value.shape[1], dim=1)
        scores = query @ key.mT * (told.get("scaling") or width**-0.5)
        if told.get("softcap") is not None:
            scores = torch.tanh(scores / told["softcap"]) * told["softcap"]
        visible = _visible(rows, length, told.get("sliding_window"), told.get("cu_seq_lens_q"))
        scores = scores.masked_fill(~visible, -math.inf)
        if told.get("s_aux") is not None:
            # Each head's sink takes a share of the attention, and gives nothing.
            sinks = told["s_aux"].view(1, heads, 1, 1).expand(rows, heads, length, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        shares = scores.softmax(dim=-1)[..., :length]
        return (shares @ value).transpose(1, 2).contiguous(), None


def _visible(rows: int, length: int, window: int | None, edges: torch.Tensor | None) -> torch.Tensor:
    """Return the mask of the keys that each query may attend to, in a shape that broadcasts to the scores."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    visible = (distance >= 0) & (distance < (window or length))
    if edges is None:
        return visible
    documents = torch.bucketize(torch.arange(rows * length), edges, right=True).view(rows, 1, length)
    return visible & (documents[..., :, None] == documents[..., None, :])
