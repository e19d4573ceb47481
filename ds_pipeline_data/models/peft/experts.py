"""A frozen mixture's experts in 4 or 8 bits, and experts that make their weights anew for each pass.

Experts are stacks of matrices that their module multiplies by itself, so no quantized layer can take their place. Their
module keeps the packed values under the weight's own name, and gets the full ones back while it runs.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...engines.fingerprints import fingerprint, note_source
from .extras import import_extra

# bitsandbytes counts elements in 32 bits, and a layer's experts may have more. So they are quantized in pieces.
_PIECE_ELEMENTS = 2**28


class PackedStack:
    """A stack of matrices, quantized on `device`.

    Attributes:
        weight: The packed values, as a frozen parameter with the fingerprint of the stack.
    """

    def __init__(self, stack: torch.Tensor, kind: str, device: torch.device | str) -> None:
        self._functional = import_extra("bitsandbytes", "model.quantize").functional
        self._kind = kind
        self._shape = stack.shape
        self._dtype = stack.dtype
        self._rows_in_piece = max(1, _PIECE_ELEMENTS // stack.shape[-1])
        pieces = [self._pack(rows.to(device)) for rows in stack.detach().flatten(0, -2).split(self._rows_in_piece)]
        self._sizes = [len(values) for values, _ in pieces]
        self._scales = [scales for _, scales in pieces]
        self.weight = nn.Parameter(torch.cat([values for values, _ in pieces]), requires_grad=False)
        note_source(self.weight, dataclasses.replace(fingerprint(stack), quantized=kind))

    def _pack(self, rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if self._kind == "nf4":
            # Flat, since on a CPU bitsandbytes unpacks rows wrongly unless each is made of whole blocks.
            return self._functional.quantize_4bit(rows.flatten(), quant_type="nf4", compress_statistics=True)
        values, scales, _outliers = self._functional.int8_vectorwise_quant(rows.half())
        return values, scales

    @torch.no_grad()
    def unpacked(self) -> torch.Tensor:
        """Return the stack's rounded values, in its own shape and dtype."""
        stack = self.weight.new_empty(self._shape, dtype=self._dtype)
        targets = stack.flatten(0, -2).split(self._rows_in_piece)
        for target, values, scales in zip(targets, self.weight.data.split(self._sizes), self._scales, strict=True):
            if self._kind == "nf4":
                target.copy_(self._functional.dequantize_4bit(values, scales).view_as(target))
            else:
                target.copy_(self._functional.int8_vectorwise_dequant(values, scales))
        return stack


class ExpertsForward:
    """The forward of experts whose full weights exist only while it runs: unpacked, or with an adapter added.

    Autograd would keep those weights for the backward pass, once for each micro-batch in flight. So the experts are
    recomputed then.

    Args:
        outermost: The experts' module, or the adapter around it. This becomes its forward.
        owner: The experts' module.
        stacks: Its weights that are to be held packed, by their names.
        recomputes: False if the whole decoder layer is recomputed anyway.
    """

    def __init__(
        self, outermost: nn.Module, owner: nn.Module, stacks: dict[str, PackedStack], recomputes: bool
    ) -> None:
        self._forward = outermost.forward
        self._owner = owner
        self._stacks = stacks
        self._recomputes = recomputes
        self._put_back_packed()
        vars(outermost)["forward"] = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._recomputes and torch.is_grad_enabled():
            return checkpoint(self._run, *arguments, use_reentrant=False, **keywords)
        return self._run(*arguments, **keywords)

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        with self._unpacked():
            return self._forward(*arguments, **keywords)

    @contextmanager
    def _unpacked(self) -> Iterator[None]:
        try:
            for name, stack in self._stacks.items():
                setattr(self._owner, name, nn.Parameter(stack.unpacked(), requires_grad=False))
            yield
        finally:
            self._put_back_packed()

    def _put_back_packed(self) -> None:
        for name, stack in self._stacks.items():
            setattr(self._owner, name, stack.weight)
