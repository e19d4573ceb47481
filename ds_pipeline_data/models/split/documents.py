"""Where the documents in a micro-batch's rows begin, which its positions say, and what attention is told of them.

A token begins a document unless its position is one more than that of the token before. Zeros at the end of a row
are padding. Causal attention never looks ahead, so padding needs no mask, and counts as part of the last document.

Only the device has the positions, and a host that reads them must wait for all the work that it has queued. So they
are read only where what is known of the rows beforehand isn't enough, and then once for each micro-batch.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import upstream
from ...errors import DataError

# The edges that have been read, by the positions' memory and by their offset and shape in it. Activation checkpointing
# comes back to a micro-batch after later ones have passed, with another tensor on the same memory.
_known_edges: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], NDArray[np.int32]]]
_known_edges = weakref.WeakKeyDictionary()


def plain_positions(tokens: torch.Tensor) -> torch.Tensor:
    """Return positions for rows that came without any. Having one dimension, they tell every stage so by shape."""
    return torch.arange(tokens.shape[1], device=tokens.device)


@dataclass(frozen=True)
class RowContents:
    """What is known of all rows beforehand: the arguments of `split_model` of the same names."""

    packed: bool = False
    documents_per_row: int | None = None
    row_length: int | None = None

    def check(self, positions: torch.Tensor) -> None:
        """Refuse a row that is too long. Have the device fail on one with too many documents, without a host sync."""
        if self.row_length is not None and positions.shape[-1] > self.row_length:
            raise DataError(
                f"a row has {positions.shape[-1]} tokens, and the model was split for row_length={self.row_length}. "
                "Give split_model a larger one, or none."
            )
        if self.documents_per_row is None or positions.ndim == 1:
            return
        upstream.assert_on_device(
            _starts(positions).sum(dim=1).max() <= self.documents_per_row,
            f"a row's position_ids start more than {self.documents_per_row} documents, which would attend to each "
            "other. Give split_model a larger documents_per_row, or none; and pad positions on the right, with 0.",
        )

    def need_mask(self, positions: torch.Tensor) -> bool:
        """Return True if attention that takes a mask needs one to keep these rows' documents apart."""
        if self._one_document_each(positions):
            return False
        return self.packed or _edges_on_host(positions) is not None

    def flash_arguments(self, positions: torch.Tensor) -> dict[str, Any]:
        """Return flash attention's `cu_seq_lens` and `max_length` arguments for the rows laid end to end.

        It is empty if each row is one document: the plain kernel serves then, and linear attention takes no edges.
        Left to find them itself, transformers would read the positions in every layer, and only of a lone row.
        """
        on_host = None if self._one_document_each(positions) else _edges_on_host(positions)
        if on_host is None:
            return {}
        edges = torch.from_numpy(on_host).to(positions.device, non_blocking=True)
        # The kernel's grid and scratch memory grow with the number of documents times this length.
        longest = int(np.diff(on_host).max())
        return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}

    def _one_document_each(self, positions: torch.Tensor) -> bool:
        return positions.ndim == 1 or self.documents_per_row == 1


def is_padding(positions: torch.Tensor) -> torch.Tensor:
    """Return a mask of the zeros at the end of each row. A row's first token is never padding."""
    only_zeros_from_here = positions[:, 1:].flip(1).ne(0).cumsum(1).flip(1) == 0
    return torch.cat([torch.zeros_like(positions[:, :1], dtype=torch.bool), only_zeros_from_here], dim=1)


def _starts(positions: torch.Tensor) -> torch.Tensor:
    """Return a mask of the tokens that begin a document."""
    follows = positions.diff(dim=1) == 1
    first_tokens = torch.ones_like(positions[:, :1], dtype=torch.bool)
    return torch.cat([first_tokens, ~follows], dim=1) & ~is_padding(positions)


def _edges_on_host(positions: torch.Tensor) -> NDArray[np.int32] | None:
    """Return the documents' boundaries in the rows laid end to end, or None if each row is one document.

    On an accelerator, the first call for a micro-batch makes the host wait.
    """
    known = _known_edges.setdefault(positions.untyped_storage(), {})
    view = (int(positions.storage_offset()), *positions.shape)
    if view not in known:
        starts = _starts(positions).cpu().numpy()
        known[view] = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
    edges = known[view]
    return edges if len(edges) - 1 > len(positions) else None
