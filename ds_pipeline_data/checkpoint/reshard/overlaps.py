"""Which stretches of the saved optimizer's slots make up each live slot.

`OptimizerLayout` says what slots are. Saved and live fragments of a parameter are matched by its own elements:

    the parameter     |0 . . . . . . . . . . . 11|
    saved fragments   |  replica 0  |  replica 1 |
    a live fragment            |_________|
    its overlaps               |____|____|
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch

from ...engines.records import Fragment
from .deepspeed_files import OptimizerFile, OptimizerFiles
from .stages import SavedStages


@dataclass(frozen=True)
class Overlap:
    """A stretch of the parameter `name` that is contiguous both in a slot of a saved file and in a live slot."""

    name: str
    file: OptimizerFile
    saved_slot: int
    saved_start: int
    live_start: int
    size: int

    def within(self, live_tensor: torch.Tensor) -> torch.Tensor:
        """Return a flat view of this stretch in the live slot, or in a tensor of that slot's state."""
        return live_tensor.view(-1).narrow(0, self.live_start, self.size)


def find_overlaps(
    fragments: list[Fragment], saved: SavedStages, files: OptimizerFiles, from_first: Collection[str] = ()
) -> dict[int, list[Overlap]]:
    """Return the overlaps of a rank's fragments, by live slot. Only the files that have one are asked for.

    The tied parameters named in `from_first` are read from the first stage that had them.
    """
    by_name = {fragment.name: fragment for fragment in fragments}
    sources = {name: saved.first_holding(name) if name in from_first else saved.holding(name) for name in by_name}
    by_slot: dict[int, list[Overlap]] = defaultdict(list)
    for stage in saved.all:
        # Several stages have a tied parameter, and only one of them is read.
        wanted = {name: fragment for name, fragment in by_name.items() if sources[name] is stage}
        for replica, share in stage.shares.items():
            for stored in share.fragments:
                live = wanted.get(stored.name)
                if live is not None and _common_elements(live, stored):
                    by_slot[live.slot].append(_overlap(live, stored, files.of(stage, replica)))
    return {slot: sorted(overlaps, key=lambda overlap: overlap.live_start) for slot, overlaps in by_slot.items()}


def _common_elements(one: Fragment, other: Fragment) -> range:
    """Return the elements of a parameter that two of its fragments both have."""
    start = max(one.start_in_parameter, other.start_in_parameter)
    stop = min(one.start_in_parameter + one.size, other.start_in_parameter + other.size)
    return range(start, stop)


def _overlap(live: Fragment, stored: Fragment, file: OptimizerFile) -> Overlap:
    common = _common_elements(live, stored)
    return Overlap(
        name=live.name,
        file=file,
        saved_slot=stored.slot,
        saved_start=stored.start_in_slot + common.start - stored.start_in_parameter,
        live_start=live.start_in_slot + common.start - live.start_in_parameter,
        size=len(common),
    )
