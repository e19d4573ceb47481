"""The epochs of a mixture by `epochs=`: how long they are, and where a saved state stands in them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from ...errors import DataError
from ...order.mix_phases import EpochPlan
from ...state import lookup
from ...state.records import MixtureState
from ..protocol import Description


class MixtureEpochs:
    """The passes over each part in an epoch, with the parts' lengths.

    Args:
        passes: As in `Proportions`.
        parts: The description of each part.
        readers: The number of readers.

    Raises:
        DataError: If one of these parts has no length.
    """

    def __init__(self, passes: dict[str, Fraction], parts: Mapping[str, Description], readers: int) -> None:
        self._passes = passes
        self._parts = parts
        self._readers = readers
        self._pass_items = {name: _items_in_pass(name, parts[name]) for name in passes}
        # The job's items that each part has in an epoch.
        self.items = {name: count * self._pass_items[name] for name, count in passes.items()}

    def continued(self, saved: MixtureState, seed: int, width: int) -> MixtureState:
        """Return `saved` with the plan by which its epochs go on, where a pick fills `width` items."""
        pass_picks = {name: items / width for name, items in self._pass_items.items()}
        plan = saved.epochs
        if plan is None:
            return replace(saved, epochs=self._from_positions(saved, pass_picks), picks=0)
        if (plan.passes, plan.pass_picks) == (self._passes, pass_picks):
            return saved
        return replace(saved, epochs=plan.changed_at(saved.picks, seed, self._passes, pass_picks), picks=0)

    def _from_positions(self, saved: MixtureState, pass_picks: dict[str, Fraction]) -> EpochPlan:
        """Return the plan for a run that has had none. Its epoch is the first that a begun part hasn't finished."""
        done = {name: self._passes_done(name, saved) for name in self._passes}
        epoch = min((math.floor(done[name] / count) for name, count in self._passes.items() if done[name]), default=0)
        owed = {name: (epoch + 1) * count - done[name] if done[name] else count for name, count in self._passes.items()}
        return EpochPlan(self._passes, pass_picks, epoch, owed)

    def _passes_done(self, name: str, saved: MixtureState) -> Fraction:
        if name not in saved.parts:
            return Fraction(0)
        # A step that all readers share is one of the source's batches, and an item of each reader.
        batches = self._pass_items[name] / (self._readers if self._parts[name].shares_steps else 1)
        return lookup.passes_done(saved.parts[name], batches)


def _items_in_pass(name: str, part: Description) -> Fraction:
    if part.is_sharded:
        raise DataError(
            f"epochs= needs the length of the part {name!r}, which is sharded, so no replica knows all of it. Give "
            "every replica the whole of it, or mix by weights."
        )
    if part.epoch_items is None:
        raise DataError(
            f"epochs= needs the length of the part {name!r}, a {part.kind}, which has none that is sure to "
            "count its rows. Pass a DataLoader with at most one worker, over a dataset with __len__; or mix by weights."
        )
    return part.epoch_items
