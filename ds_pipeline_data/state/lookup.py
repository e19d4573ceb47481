"""What can be told from a source's state alone, without its data."""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from ..order.mix_plan import MixPlan
from ..order.seeds import part_seed
from ..order.shuffle import Order
from .records import (
    ContentState,
    FunctionStates,
    IndexedState,
    MixtureState,
    Position,
    ReplayState,
    SamplerState,
    ShardedState,
    SourceState,
    WholeStepsState,
    WrapperState,
    expect_kind,
    leaf,
    with_leaf,
)

W = TypeVar("W", bound=WrapperState)


class Row(NamedTuple):
    """One sample of a step: the part of the mixture ("" without one), its row there, and its place in the run."""

    source: str
    row: int
    position: int


class StepSize(NamedTuple):
    """The size of a step, all replicas' shares together."""

    item_rows: int
    items: int


def is_seekable(state: SourceState) -> bool:
    """Return True if later positions and their rows can be computed, as for map-style data ordered by the library."""
    state = leaf(state)
    if isinstance(state, MixtureState):
        return all(is_seekable(part) for part in state.parts.values())
    return isinstance(state, IndexedState)


def is_mixture(state: SourceState) -> bool:
    """Return True if a state is a mixture's."""
    return isinstance(state, MixtureState)


def is_at_beginning(state: SourceState) -> bool:
    """Return True if nothing has been trained on or passed over."""
    state = leaf(state)
    if isinstance(state, IndexedState | ShardedState):
        return state.position == 0
    if isinstance(state, MixtureState):
        return all(is_at_beginning(part) for part in state.parts.values())
    return _current_position(state) == Position(0, 0)


def has_digests(state: SourceState) -> bool:
    """Return True if a state can tell its own data from other data of the same kind and length."""
    if isinstance(state, WrapperState):
        return has_digests(state.inner)
    if isinstance(state, IndexedState):
        return state.batch_check is not None or state.sample_check is not None
    if isinstance(state, SamplerState):
        return state.batch_check is not None
    if isinstance(state, ReplayState):
        return bool(state.digests)
    if isinstance(state, ShardedState):
        return any(has_digests(shard) for shard in state.shards.values())
    return any(has_digests(part) for part in state.parts.values())


def original_part(state: SourceState) -> str | None:
    """Return the part that a run's single source became, for a mixture that grew out of one."""
    return state.original_part if isinstance(state, MixtureState) else None


def seed_of_part(seed: int, name: str, original: str | None) -> int:
    """Return the seed of a mixture's part, given the run's seed and the mixture's `original_part`."""
    return seed if name == original else part_seed(seed, name)


def shard_position(state: SourceState | None) -> int | None:
    """Return the batches trained on from all shards together, or None if the source isn't sharded."""
    return state.position if isinstance(state, ShardedState) else None


def _wrapper(state: SourceState, kind: type[W]) -> W | None:
    while isinstance(state, WrapperState):
        if isinstance(state, kind):
            return state
        state = state.inner
    return None


def steps_are_shared(state: SourceState) -> bool | None:
    """Return whether all replicas share each of a dataset's or stream's whole steps, if the state says."""
    record = _wrapper(state, WholeStepsState)
    return None if record is None else record.are_shared


def has_steps_in_turn(state: SourceState) -> bool:
    """Return True if the state shows that each of a source's whole steps is one replica's."""
    if isinstance(state, MixtureState):
        return any(map(has_steps_in_turn, state.parts.values()))
    return isinstance(state, ShardedState) or steps_are_shared(state) is False


def function_states(state: SourceState) -> FunctionStates | None:
    """Return the states of a dataset's or stream's `collate_fn` and `prepare`, if they have any."""
    return _wrapper(state, FunctionStates)


def content(state: SourceState) -> ContentState | None:
    """Return what a dataset's or stream's state says about the content of its corpora, if anything."""
    return _wrapper(state, ContentState)


def without_function_states(state: SourceState) -> SourceState:
    """Return a seekable state without the states of its functions."""
    return _without(state, FunctionStates)


def position_only(state: SourceState) -> SourceState:
    """Return a seekable state with only what decides the numbers of its rows."""
    return _without(without_function_states(state), ContentState)


def _without(state: SourceState, kind: type[WrapperState]) -> SourceState:
    if isinstance(state, MixtureState):
        return replace(state, parts={name: _without(part, kind) for name, part in state.parts.items()})
    if isinstance(state, kind):
        return state.inner
    return replace(state, inner=_without(state.inner, kind)) if isinstance(state, WrapperState) else state


def dataset_length(state: SourceState) -> int | None:
    """Return the length of the map-style dataset that a state was saved from, if it is known."""
    state = leaf(state)
    return state.length if isinstance(state, IndexedState | SamplerState) else None


def at_same_share(state: SourceState, length: int | None, *, keep_snapshot: bool = True) -> SourceState:
    """Return the state of a dataset or stream whose rows have changed: at the same share of its epoch, without digests.

    Args:
        state: The state that was saved from the old rows.
        length: The number of new rows, if it is known. Without both lengths the position stays as it is.
        keep_snapshot: Whether a stream goes on from its own state, and not after the same number of batches.
    """
    own = leaf(state)
    if isinstance(own, IndexedState):
        length = length or own.length
        epoch, offset = divmod(own.position, own.length)
        position = epoch * length + offset * length // own.length
        own = replace(own, length=length, position=position, batch_check=None, sample_check=None)
    elif isinstance(own, SamplerState):
        indices = replace(own.indices, digests=(), batch_digests=())
        if length and own.length and length != own.length:
            offset = indices.position.offset * length // own.length
            indices = replace(indices, position=indices.position._replace(offset=offset, straddles=False))
        own = SamplerState(indices, length)
    elif isinstance(own, ReplayState):
        own = replace(own, digests=(), batch_digests=(), snapshot=own.snapshot if keep_snapshot else None)
    return with_leaf(state, own)


def without_batch_check(state: SourceState) -> SourceState:
    """Return the state of map-style data, without the digest of what the engine was to be given next."""
    return replace(state, batch_check=None) if isinstance(state, IndexedState | SamplerState) else state


def sample_position(state: SourceState) -> int | None:
    """Return the rows trained on, for one map-style dataset ordered by the library."""
    state = leaf(state)
    return state.position if isinstance(state, IndexedState) else None


def passes_done(state: SourceState, pass_batches: Fraction) -> Fraction:
    """Return the passes that have been made over a dataset or stream, one pass of which has this many batches."""
    own = leaf(state)
    if isinstance(own, IndexedState):
        return Fraction(own.position, own.length)
    if isinstance(own, ShardedState):
        return own.position / pass_batches
    position = _current_position(own)
    return position.epoch + min(Fraction(1), position.offset / pass_batches)


def dataset_lengths(state: SourceState) -> dict[str, int]:
    """Return the length of each dataset ordered by the library, by its part of the mixture, or under "" without one."""
    parts = state.parts if isinstance(state, MixtureState) else {"": state}
    leaves = {name: leaf(part) for name, part in parts.items()}
    return {name: part.length for name, part in leaves.items() if isinstance(part, IndexedState)}


def position_in_words(state: SourceState) -> str:
    """Return a source's position as readable text."""
    state = leaf(state)
    if isinstance(state, MixtureState):
        return "; ".join(f"{name}: {position_in_words(part)}" for name, part in state.parts.items())
    if isinstance(state, IndexedState):
        return f"sample {state.position:,}, epoch {state.position / state.length:.2f}"
    if isinstance(state, ShardedState):
        return f"micro-batch {state.position:,} of {state.count} shards"
    position = _current_position(state)
    return f"batch {position.offset:,} of pass {position.epoch}"


def same_rows_follow(state: SourceState, one: StepSize, other: StepSize) -> bool:
    """Return True if steps of two sizes hold the same rows from `state` on."""
    own = leaf(state)
    if isinstance(own, IndexedState) and own.batched and own.item_samples is None and not steps_are_shared(state):
        return one.item_rows * one.items == other.item_rows * other.items
    return one == other


def advanced(state: SourceState, seed: int, size: StepSize, steps_done: int, steps: int) -> SourceState:
    """Return a seekable state, which follows `steps_done` steps, after `steps` more and without its digests."""
    items = steps * size.items
    if not isinstance(state, MixtureState):
        return _after_items(state, size, items)
    plan = _plan(state, seed, size, steps_done)
    counts = plan.counts(items)
    parts = {name: _after_items(part, size, counts.get(name, 0)) for name, part in state.parts.items()}
    later = plan.after(items)
    return replace(state, picks=later.picks, open_part=later.open_part, open_slots=later.open_slots, parts=parts)


def next_rows(state: SourceState, seed: int, size: StepSize, steps_done: int) -> list[Row]:
    """Return the rows of the step after a seekable state and `steps_done` steps, in the order of its micro-batches."""
    if not isinstance(state, MixtureState):
        return _dataset_rows(state, seed, _rows_in(state, size, size.items), "")
    plan = _plan(state, seed, size, steps_done)
    rows = []
    for slot in range(size.items):
        name = plan.part_at(slot)
        part = _after_items(state.parts[name], size, plan.count(name, slot))
        own_seed = seed_of_part(seed, name, state.original_part)
        if steps_are_shared(part):
            return _dataset_rows(part, own_seed, _rows_in(part, size, size.items), name)
        rows += _dataset_rows(part, own_seed, _rows_in(part, size, 1), name)
    return rows


def _current_position(state: SourceState) -> Position:
    return (state.indices if isinstance(state, SamplerState) else expect_kind(state, ReplayState, "")).position


def _after_items(state: SourceState, size: StepSize, items: int) -> SourceState:
    own = _indexed(state)
    position = own.position + _rows_in(state, size, items)
    return with_leaf(state, replace(own, position=position, batch_check=None, sample_check=None, digest_caveats=()))


def _plan(state: MixtureState, seed: int, size: StepSize, steps_done: int) -> MixPlan:
    return state.plan(seed, size.items if state.per_step else 1, steps_done, size.items)


def _indexed(state: SourceState) -> IndexedState:
    return expect_kind(state, IndexedState, "")


def _rows_in(state: SourceState, size: StepSize, items: int) -> int:
    """Return the number of dataset rows in `items` of the job's items.

    A shared step counts as one item of each replica.
    """
    if steps_are_shared(state):
        items //= size.items
    own = _indexed(state)
    return items * (own.item_samples or size.item_rows) if own.batched else items


def _dataset_rows(state: SourceState, seed: int, count: int, name: str) -> list[Row]:
    state = _indexed(state)
    positions = state.position + np.arange(count)
    rows = Order(state.length, seed, state.shuffle).rows(positions)
    return [Row(name, row, position) for row, position in zip(rows.tolist(), positions.tolist(), strict=True)]
