"""Sending the other ranks of a pipeline their part of a step: a small header, then raw tensors."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from ..packing import Parcel, unpack
from .team import Team

# Up to this, the small tensors ride in the header.
_INLINE_BYTES = 4096


class Courier:
    """The reader's side. It never waits for a receiver, which may be inside the engine."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._headers: list[Any] = []
        self._tensors: list[Any] = []

    def send(self, notice: Any, batches: Sequence[Any], *, everyone_listens: bool, whole: bool) -> None:
        """`notice` goes to the stages that take data, or to all. With `whole`, batches aren't cut to their needs."""
        if (channel := self._team.pipeline) is None:
            return
        self.flush()
        # A batch function or a loss function here may change a tensor in place while it is still being sent.
        in_use = whole or self._team.layout.is_last
        parcels: dict[tuple[bool, bool], tuple[Any, list[torch.Tensor]]] = {}
        for member, needs in enumerate(self._team.needs):
            if member and (any(needs) or everyone_listens):
                if needs not in parcels:
                    parcels[needs] = _packed([_part(batch, needs, whole) for batch in batches if any(needs)], in_use)
                contents, tensors = parcels[needs]
                self._headers += channel.post((notice, contents), member)
                self._tensors += [channel.post_tensor(tensor, member) for tensor in tensors]
        if everyone_listens:
            # The notice may be an error, after which this process ends.
            headers, self._headers = self._headers, []
            channel.wait(headers)

    def flush(self) -> None:
        transfers, self._headers, self._tensors = self._headers + self._tensors, [], []
        if self._team.pipeline is not None:
            self._team.pipeline.wait(transfers)


def _part(batch: Any, needs: tuple[bool, bool], whole: bool) -> Any:
    return batch if whole else (batch[0] if needs[0] else None, batch[1] if needs[1] else None)


def _packed(batches: list[Any], copy: bool) -> tuple[Any, list[torch.Tensor]]:
    parcel, ends = Parcel(), []
    for batch in batches:
        parcel.add(batch)
        ends.append(len(parcel.large))
    inline = len(parcel.small) <= _INLINE_BYTES
    kinds = [(tuple(tensor.shape), tensor.dtype) for tensor in parcel.large]
    small = [] if inline else [torch.frombuffer(parcel.small, dtype=torch.uint8)]
    large = [tensor.clone() for tensor in parcel.large] if copy else parcel.large
    return (parcel.skeletons, ends, kinds, parcel.small if inline else len(parcel.small)), small + large


class Delivery:
    """The receiver's side. Tensors arrive in the background, and each batch is waited for as it is taken."""

    def __init__(self, team: Team, pinned: bool = False) -> None:
        assert team.pipeline is not None
        self._channel = team.pipeline
        self.notice, (skeletons, ends, kinds, small) = self._channel.receive(0)
        self._transfers: deque[Any] = deque()
        if isinstance(small, int):
            small = self._expect((small,), torch.uint8, pinned).numpy()
        self._small, self._leading = small, len(self._transfers)
        self._large: list[Any] = [self._expect(shape, dtype, pinned) for shape, dtype in kinds]
        self._batches = deque(zip(skeletons, [0, *ends], ends, strict=False))

    def _expect(self, shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, pin_memory=pinned)
        self._transfers.append(self._channel.expect_tensor(tensor, 0))
        return tensor

    def __len__(self) -> int:
        return len(self._batches)

    def popleft(self) -> Any:
        skeleton, start, stop = self._batches.popleft()
        self._channel.wait([self._transfers.popleft() for _ in range(self._leading + stop - start)])
        batch = unpack(skeleton, self._small, self._large)
        self._leading, self._large[start:stop] = 0, [None] * (stop - start)
        return batch

    def clear(self) -> None:
        """Let what is under way arrive, and drop it."""
        transfers, self._transfers = list(self._transfers), deque()
        self._batches.clear()
        self._channel.wait(transfers)
