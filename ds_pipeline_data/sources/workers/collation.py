"""Collating samples, and naming the sample at fault when that fails."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from ... import upstream
from ...errors import DataError, explain
from ...serialization import LARGE_BYTES
from ...structure import Ragged, is_array, kind_of, leaves

Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Leniency:
    """The irregular batches that default collation accepts, for a later stage to deal with."""

    # Whether rows of uneven length are accepted, and left unstacked for `pad=`.
    ragged: bool = False
    # Whether that length may be any one dimension, for `pad_dim=`, and not only the last.
    any_dimension: bool = False
    # The names in `optional=`. With any, a field may be None in all of a batch's rows.
    optional: frozenset[str] = frozenset()


class DefaultCollate:
    """Torch's default collation, with some leniency.

    In a worker it also keeps small batches out of shared memory, where each would cost a file descriptor.
    """

    def __init__(self, leniency: Leniency) -> None:
        self.leniency = leniency
        handlers: dict[type, Callable[..., Any]] = {torch.Tensor: self._stack}
        if leniency.optional:
            handlers[type(None)] = _none_for_all
        self._collate = upstream.collator(handlers)

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers that are spawned get this object pickled, and the collator is a closure.
        return DefaultCollate, (self.leniency,)

    def __call__(self, samples: Any) -> Any:
        if self.leniency.optional and isinstance(samples, list):
            self._require_all_or_none(samples)
        return self._collate(samples)

    def _require_all_or_none(self, samples: list[Any]) -> None:
        """Raise `DataError` if an optional field is in some samples but not in all.

        Torch goes by the first sample's keys, so it would drop a field that only later samples have.
        """
        present = [{path for path, leaf in leaves(sample) if leaf is not None} for sample in samples]
        for name in sorted(self.leniency.optional):
            having = sum(name in paths for paths in present)
            if 0 < having < len(samples):
                raise DataError(
                    f"The optional field {name!r} is in {having} of the batch's {len(samples)} rows, and must be in "
                    "all or none. Have the dataset or a collate_fn give the others a neutral value, such as a mask of "
                    "ones."
                )

    def _stack(self, rows: Sequence[torch.Tensor], **_: Any) -> Any:
        if _may_stay_ragged(rows, self.leniency):
            return Ragged(row.clone() for row in rows)
        first = rows[0]
        if first.layout is not torch.strided or first.nbytes * len(rows) >= LARGE_BYTES:
            return default_collate(list(rows))
        return torch.stack(tuple(rows))


def _none_for_all(rows: Sequence[Any], **_: Any) -> None:
    if any(row is not None for row in rows):
        raise DataError("A field may be None only in all of a batch's rows. Give the others a neutral value.")


def _may_stay_ragged(rows: Sequence[Any], leniency: Leniency) -> bool:
    if not leniency.ragged or not all(isinstance(row, torch.Tensor) for row in rows):
        return False
    differing = _differing_dimensions(rows)
    return len(differing) == 1 and (leniency.any_dimension or differing[0] == rows[0].ndim - 1)


def _differing_dimensions(rows: Sequence[Any]) -> list[int]:
    """Return the dimensions in which arrays differ; none if they don't even have the same number of them."""
    shapes = {tuple(row.shape) for row in rows}
    if len(set(map(len, shapes))) > 1:
        return []
    return [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]


def collate_for(users_own: Collate, leniency: Leniency) -> Collate:
    """Return a loader's `collate_fn`, with `DefaultCollate` in place of torch's default."""
    return DefaultCollate(leniency) if users_own is default_collate else users_own


def collated(collate: Collate, samples: Any, rows: Sequence[Any] | None = None, *, may_be_steps: bool = False) -> Any:
    """Return `collate(samples)`. An error names the row at fault, or for a stream the sample's index in the batch.

    `may_be_steps` says that the user may have meant each sample as a whole step.
    """
    try:
        return collate(samples)
    except Exception as error:
        culprit = ""
        if isinstance(samples, list):
            leniency = collate.leniency if isinstance(collate, DefaultCollate) else Leniency()
            culprit = _odd_one_out(samples, rows or range(len(samples)), leniency)
        if may_be_steps:
            culprit = (
                "If each row of the dataset is a whole step, pass DataLoader(dataset, batch_size=None), or its rows "
                f"are taken for samples and batched. If they are samples: {culprit}"
            )
        raise DataError(f"collation failed. {culprit}{explain(error)}") from error


def _odd_one_out(samples: list[Any], rows: Sequence[Any], leniency: Leniency) -> str:
    """Return a sentence on the first field whose samples can't be stacked, or "". `leniency` lets some stay apart."""
    if len(samples) != len(rows):
        return ""
    for row, sample in zip(rows, samples, strict=True):
        if sample is None:
            return f'Row {row} is None; on_error="skip" would replace it. '
    values = [dict(leaves(sample)) for sample in samples]
    fields = [{path: kind_of(leaf) for path, leaf in sample.items()} for sample in values]
    all_paths = dict.fromkeys(path for sample in fields for path in sample)
    for path in all_paths:
        if _may_stay_ragged([_as_tensor(sample.get(path)) for sample in values], leniency):
            continue
        kinds = [sample.get(path, "missing") for sample in fields]
        if "None" in kinds:
            return f"Field {path!r} of row {rows[kinds.index('None')]} is None. "
        ((usual, _),) = Counter(kinds).most_common(1)
        for row, kind in zip(rows, kinds, strict=True):
            if kind != usual:
                hint = _remedy_for_shapes([sample.get(path) for sample in values])
                return f"Field {path!r} is {kind} in row {row} but {usual} in row {rows[kinds.index(usual)]}. {hint}"
    return ""


def _as_tensor(value: Any) -> Any:
    return torch.empty(value.shape, device="meta") if is_array(value) else value


def _remedy_for_shapes(rows: list[Any]) -> str:
    if not all(map(is_array, rows)):
        return "Give it one form in all rows, or leave it out of the samples. "
    if len({(row.ndim, tuple(row.shape[:-1])) for row in rows}) == 1:
        return "For tensors of uneven length, use pad=. "
    differing = _differing_dimensions(rows)
    if len(differing) == 1:
        return (
            "By itself, pad= lengthens only the last dimension. Move the one that varies there, or also give the field "
            f"the dimension {differing[0]} in pad_dim=. "
        )
    return (
        "pad= lengthens only one dimension of a field. Join the rows in a collate_fn, with dynamic_shape=True in the "
        "PipelineModule. "
    )
