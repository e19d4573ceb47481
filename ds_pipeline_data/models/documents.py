"""Where the documents in a micro-batch's rows begin, which its positions say, and what attention is told of them.

A token begins a document unless its position is one more than that of the token before. Zeros at the end of a row
are padding. Causal attention never looks ahead, so padding needs no mask, and counts as part of the last document.

Only the device has the positions, and a host that reads them must wait for all the work that it has queued. So what
is known of the rows beforehand is used instead, and the positions are read only where that isn't enough.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import upstream


def plain_positions(tokens: torch.Tensor) -> torch.Tensor:
    """The positions of rows that came without any. Having one dimension, they tell every stage so by their shape."""
    return torch.arange(tokens.shape[1], device=tokens.device)


@dataclass(frozen=True)
class RowContents:
    """What is known of all rows beforehand: the arguments of `split_model` of the same names."""

    packed: bool = False
    documents_per_row: int | None = None

    def check(self, positions: torch.Tensor) -> None:
        """Have the device fail if a row holds more documents than was said. The host doesn't wait for the verdict."""
        if self.documents_per_row is None:
            return
        upstream.assert_on_device(
            _starts(positions).sum(dim=1).max() <= self.documents_per_row,
            f"a row's position_ids start more than {self.documents_per_row} documents, which would attend to each "
            "other. Give split_model a larger documents_per_row, or none; and pad positions on the right, with 0.",
        )

    def need_mask(self, positions: torch.Tensor) -> bool:
        """Whether attention that takes a mask needs one to keep these rows' documents apart."""
        if self._one_document_each(positions):
            return False
        return self.packed or _count_on_host(_starts(positions)) > len(positions)

    def flash_arguments(self, positions: torch.Tensor, rows: int) -> dict[str, Any]:
        """The documents' edges in all rows laid end to end, under the names that transformers' models take.

        Left to find them itself, transformers would read the positions in every layer, and only of a lone row.
        """
        length = positions.shape[-1]
        if self._one_document_each(positions):
            edges = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=positions.device)
        else:
            starts = _starts(positions)
            count = _count_on_host(starts) if self.documents_per_row is None else rows * self.documents_per_row
            # Numbers beyond the last document's all find the end, and so become documents without tokens.
            numbers = torch.arange(1, count + 2, device=positions.device)
            edges = torch.searchsorted(starts.flatten().cumsum(0), numbers, out_int32=True)
        return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": length, "max_length_k": length}

    def _one_document_each(self, positions: torch.Tensor) -> bool:
        return positions.ndim == 1 or self.documents_per_row == 1


def _starts(positions: torch.Tensor) -> torch.Tensor:
    """For each token of each row, whether it begins a document."""
    follows = positions.diff(dim=1) == 1
    only_zeros_from_here = positions[:, 1:].flip(1).ne(0).cumsum(1).flip(1) == 0
    first_tokens = torch.ones_like(positions[:, :1], dtype=torch.bool)
    return torch.cat([first_tokens, ~(follows | only_zeros_from_here)], dim=1)


def _count_on_host(starts: torch.Tensor) -> int:
    """The number of documents. On an accelerator this makes the host wait."""
    return int(np.count_nonzero(starts.cpu().numpy()))
