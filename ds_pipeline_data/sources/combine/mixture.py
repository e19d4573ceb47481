"""A source that is drawn from several, each of which repeats by itself."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction

from ...errors import MismatchError
from ...log import log
from ...order.mix_plan import MixPlan
from ...order.mix_reading import SlotCursor, Turns
from ...state import lookup
from ...state.records import MixtureState, SourceState, expect_kind
from ..protocol import Description, Source, SourceStart, Span, Tolerance
from .mix import Proportions
from .mixture_epochs import MixtureEpochs


class MixtureSource:
    """Takes each item from the part that a `MixPlan` names. With `per_step`, one pick fills a whole step."""

    def __init__(
        self, parts: dict[str, Source], proportions: Proportions, *, per_step: bool, reader: int, readers: int
    ) -> None:
        self._parts = parts
        self._places = {name: place for place, name in enumerate(parts)}
        self._per_step = per_step
        self._reader = reader
        self._readers = readers
        # One item for every shard, or some shards would be read faster than others.
        self._shard_width = math.lcm(*(part.description.shards for part in parts.values()))
        self._epochs = None
        weights = proportions.weights
        if weights is None:
            descriptions = {name: part.description for name, part in parts.items()}
            self._epochs = MixtureEpochs(proportions.passes or {}, descriptions, readers)
            total = sum(self._epochs.items.values())
            weights = {name: self._epochs.items.get(name, Fraction(0)) / total for name in parts}
        # The state at the very beginning. It has no parts, since a part that a state lacks begins afresh.
        self._beginning = MixtureState(per_step, weights, 0, None, 0, parts={}, changes=proportions.changes)
        self.description = self._describe(proportions)
        # `reset` sets the attributes below. `_origin` is the state that it went to, without the parts'.
        self._origin = self._beginning
        self._plan = self._beginning.plan(seed=0, width=1, steps_done=0, step_items=1)
        self._slots = SlotCursor(self._plan)
        # Each part's state at the present slot, except for the parts in `_moved`, which have to be asked again.
        self._states: dict[str, Callable[[], SourceState]] = {}
        self._moved: Iterable[str] = ()

    def _describe(self, proportions: Proportions) -> Description:
        shares = []
        for name, part in self._parts.items():
            passes = "" if proportions.passes is None else f", {float(proportions.passes.get(name, 0)):g} an epoch"
            shares.append(f"{float(self._beginning.weights[name]):.1%} {name}{passes} ({part.description.text})")
        text = f"mixture per {'step' if self._per_step else 'micro-batch'} of {'; '.join(shares)}"
        changes = proportions.changes
        if changes:
            # With a checksum, since the readers compare their texts.
            text += (
                f"; the weights change at {len(changes):,} of the steps from {changes[0].step:,} to "
                f"{changes[-1].step:,} (checksum {zlib.crc32(repr(changes).encode()):08x})"
            )
        description = Description(
            "mixture",
            text,
            has_epochs=self._epochs is not None,
            depends_on_step_size=self._per_step or bool(changes),
            depends_on_step_number=bool(changes),
            is_one_shot=any(part.description.is_one_shot for part in self._parts.values()),
        )
        if self._epochs is None:
            return description
        if self._per_step:
            return replace(description, epoch_items_by_part=tuple(self._epochs.items.values()))
        picks = sum(math.ceil(items / self._shard_width) for items in self._epochs.items.values())
        return replace(description, epoch_items=Fraction(picks * self._shard_width))

    def reset(self, start: SourceStart) -> None:
        self._states = {}
        self._moved = self._parts
        saved = self._beginning
        if start.state is not None and lookup.is_mixture(start.state):
            saved = expect_kind(start.state, MixtureState, "")
            self._check_parts(saved, start.tolerance)
        elif start.state is not None and not lookup.is_at_beginning(start.state):
            self._continue_single_source(start, start.state)
            return
        self._adopt_plan(start, saved)
        self._reset_parts(list(self._parts), start, saved)

    def next(self, count: int) -> Span:
        slots_passed = self._slots.slots_passed
        counts = self._slots.advance(count)
        # Only the parts that have moved or now move are called, so that a round takes no longer with a thousand parts.
        spans = []
        for name in sorted({*self._moved, *counts}, key=self._places.__getitem__):
            span = self._parts[name].next(counts.get(name, 0))
            self._states[name] = span.state
            if name in counts:
                spans.append(span)
        self._moved = counts
        epoch = next_epoch = 0
        if self._epochs is not None:
            epoch, next_epoch = (self._plan.phase_at(slot).number for slot in (slots_passed, slots_passed + count))
        return Span(
            functools.partial(_state_of, self._origin, self._plan, slots_passed, self._states.copy()),
            item=next((span.item for span in spans if span.item is not None), None),
            epoch=epoch,
            next_epoch=next_epoch,
            digests={source: digests for span in spans for source, digests in span.digests.items()},
            failure=next((span.failure for span in spans if span.failure is not None), None),
        )

    def state(self) -> MixtureState:
        states = {name: part.state for name, part in self._parts.items()}
        return _state_of(self._origin, self._plan, self._slots.slots_passed, states)

    def close(self) -> None:
        for part in self._parts.values():
            part.close()

    # Starting

    def _width(self, start: SourceStart) -> int:
        """Return the number of slots that one pick fills."""
        return start.step_items if self._per_step else self._shard_width

    def _adopt_plan(self, start: SourceStart, saved: MixtureState) -> None:
        width = self._width(start)
        origin = replace(self._beginning, picks=saved.picks)
        if self._epochs is not None:
            continued = self._epochs.continued(saved, start.seed, width)
            origin = replace(origin, picks=continued.picks, epochs=continued.epochs)
        if saved.open_part in self._parts:
            origin = replace(origin, open_part=saved.open_part, open_slots=saved.open_slots)
        if saved.original_part in self._parts:
            origin = replace(origin, original_part=saved.original_part)
        self._origin = origin
        self._plan = origin.plan(start.seed, width, start.steps_done, start.step_items)
        self._slots = SlotCursor(self._plan)
        self._require_shards_in_turn(saved)

    def _reset_parts(self, names: list[str], start: SourceStart, saved: MixtureState) -> None:
        turns = Turns(self._plan, names, self._reader, self._readers)
        for name in names:
            seed = lookup.seed_of_part(start.seed, name, self._origin.original_part)
            share = 1 / len(self._parts) if self._origin.changes else float(self._origin.weights[name])
            state = saved.parts.get(name)
            self._parts[name].reset(replace(start, seed=seed, state=state, turns=turns.of(name), share=share))

    def _check_parts(self, saved: MixtureState, tolerance: Tolerance) -> None:
        missing = sorted(set(saved.parts) - set(self._parts))
        if missing and tolerance is not Tolerance.SAME_KIND:
            raise MismatchError(
                f"the state has the parts {missing}, which this mixture of {list(self._parts)} lacks. Keep them with "
                'weight 0, or pass on_mismatch="continue" to forget their positions.'
            )
        if self._reader != 0:
            return
        weights = self._beginning.weights
        if saved.weights != weights:
            log.info("The mixture's weights were %s and are now %s.", _as_text(saved.weights), _as_text(weights))
        if saved.changes != self._beginning.changes:
            log.info("The changes of the mixture's weights have been edited. The new ones hold from here on.")

    def _require_shards_in_turn(self, saved: MixtureState) -> None:
        """Raise `MismatchError` if the saved shards are out of turn.

        Where readers finish a pick at different times, each pick must begin with a shard of reader 0.
        """
        if self._plan.open_slots % self._readers == 0:
            return
        for name in self._parts:
            position = lookup.shard_position(saved.parts.get(name))
            if position is None:
                continue
            if name == self._plan.open_part:
                position += self._plan.open_slots
            if position % self._readers:
                raise MismatchError(
                    f"the shards of {name} stopped at different positions, as they do after mixing per step, and "
                    f"{self._readers} replicas can't share the next micro-batches evenly. Resume on the number of "
                    "replicas that saved the state."
                )

    # A single source that becomes a part

    def _continue_single_source(self, start: SourceStart, state: SourceState) -> None:
        """Find the part that a single source's state belongs to. Resume that part, and start the others afresh."""
        one_shot = [name for name, part in self._parts.items() if part.description.is_one_shot]
        others = [name for name in self._parts if name not in one_shot]
        names = self._parts_that_continue(others, replace(start, tolerance=Tolerance.IDENTICAL), state)
        if not names:
            names = self._parts_that_continue(others, start, state)
        # Trying an iterator uses it up, so it may be tried only when a failure means that the resume is refused.
        if not names and len(one_shot) == 1:
            names = self._parts_that_continue(one_shot, start, state)
        if len(names) != 1:
            raise MismatchError(self._why_no_part_continues(names))
        (original,) = names
        saved = self._state_with_original_part(start, original, state)
        self._adopt_plan(start, saved)
        self._reset_parts([name for name in self._parts if name != original], start, saved)
        if self._reader == 0:
            log.info("The run's source has become the part %s of a mixture, and keeps its position.", original)

    def _parts_that_continue(self, candidates: list[str], start: SourceStart, state: SourceState) -> list[str]:
        """Return the candidate parts that accept `state`. Each of them is left reset to it."""
        # A part with identical content settles the search, and trying a further stream would mean a replay.
        first_is_enough = start.tolerance is Tolerance.IDENTICAL and lookup.has_digests(state)
        names = []
        for name in candidates:
            saved = self._state_with_original_part(start, name, state)
            try:
                self._adopt_plan(start, saved)
                self._reset_parts([name], start, saved)
            except MismatchError:
                continue
            names.append(name)
            if first_is_enough:
                break
        return names

    def _state_with_original_part(self, start: SourceStart, name: str, state: SourceState) -> MixtureState:
        saved = replace(self._beginning, parts={name: state}, original_part=name)
        position = lookup.shard_position(state)
        if position is None or self._per_step:
            return saved
        # The shards first catch up with each other, since a pick is one item of each.
        open_slots = -position % self._width(start)
        return replace(saved, open_part=name, open_slots=open_slots) if open_slots else saved

    def _why_no_part_continues(self, candidates: list[str]) -> str:
        if candidates:
            return (
                f"the state is that of a single source, which could be any of the parts {candidates}. Resume once "
                "with mix() of that part alone, and save; the other parts can then be added."
            )
        return (
            f"the state is that of a single source, and none of this mixture's parts {list(self._parts)} continues "
            "it. Make that source one of the parts, just as it was passed before. If its data has changed, resume it "
            'once alone with on_mismatch="continue", and save; or pass on_mismatch="restart".'
        )


def _state_of(
    origin: MixtureState, plan: MixPlan, slots: int, parts: Mapping[str, Callable[[], SourceState]]
) -> MixtureState:
    rest = plan.after(slots)
    states = {name: state() for name, state in parts.items()}
    return replace(origin, picks=rest.picks, open_part=rest.open_part, open_slots=rest.open_slots, parts=states)


def _as_text(weights: dict[str, Fraction]) -> dict[str, str]:
    return {name: str(weight) for name, weight in weights.items()}
