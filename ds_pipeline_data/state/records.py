"""The state records of each kind of source.

A record is the whole job's position, so it holds on any number of replicas.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from ..errors import MismatchError
from ..migration.data_state import Caveat
from ..order.mix_phases import EpochOrder, EpochPlan, PickOrder
from ..order.mix_plan import MixPlan, WeightChange, divided_up, weighted_order
from ..order.step_shares import StepShare


class FieldCheck(NamedTuple):
    """A 16-bit digest of each field of an upcoming batch of map-style data, as the engine would be given it."""

    # How many batches it comes after the first that the state has a digest of.
    distance: int
    digests: tuple[int, ...]


class BatchCheck(NamedTuple):
    """The digest of an upcoming batch of map-style data, as the engine would be given it."""

    position: int
    rows: int
    digest: int
    # The field digests of this batch and of a few later ones, if they were taken.
    fields: tuple[FieldCheck, ...] = ()


class SampleCheck(NamedTuple):
    """The digest of an upcoming sample with all its fields, which is compared where there is no `BatchCheck`."""

    position: int
    digest: int
    # For a dataset with `__getitems__`, the number of samples that were read and digested together.
    bulk_rows: int | None


@dataclass(frozen=True)
class IndexedState:
    """The state of a map-style dataset that is ordered by the library."""

    length: int
    shuffle: bool
    # False if each row of the dataset is a ready-made batch.
    batched: bool
    # The rows trained on, over all epochs.
    position: int
    batch_check: BatchCheck | None = None
    sample_check: SampleCheck | None = None
    # The rows of the dataset that make one item, where those aren't the engine's rows.
    item_samples: int | None = None
    # The reasons why the same dataset may give other batches than it did in the run that saved this state.
    digest_caveats: tuple[Caveat, ...] = ()


class Position(NamedTuple):
    """A batch's place in a source that has its own order."""

    epoch: int
    # The batches before it in its pass, dropped ones included.
    offset: int
    # The row count that those batches all had; 0 if they differed, or if there are none.
    usual_rows: int = 0
    # The rows that were left over from the pass before, and went into a batch with the first rows of this one.
    carried: int = 0
    # Whether the batch is made of this pass's last rows and the next pass's first.
    straddles: bool = False

    def is_before(self, other: "Position") -> bool:
        return (self.epoch, self.offset) < (other.epoch, other.offset)

    def __str__(self) -> str:
        return f"batch {self.offset} of pass {self.epoch}"


class StreamSnapshot(NamedTuple):
    """A stream's own state, taken just before the batch at `position`."""

    position: Position
    # What its `state_dict()` returned, as `json_values.encode` gives it.
    state: Any
    # The batches that each worker had given in this pass; None without workers.
    worker_batches: tuple[int, ...] | None = None


@dataclass(frozen=True)
class ReplayState:
    """The state of a stream or of a sampler's indices: anything resumed by replaying up to a position."""

    position: Position
    # The digests of the next few batches, as the source gave them.
    digests: tuple[int, ...]
    # The digests of the same batches, as the engine would be given them; None for one that this reader didn't prepare.
    batch_digests: tuple[int | None, ...]
    # The latest snapshot from `position` or before it.
    snapshot: StreamSnapshot | None
    # Settings that the order depends on, for the message when a resume fails.
    batch_size: int | None
    num_workers: int | None
    # The reasons why the same source may give other batches than those that the digests were taken of.
    digest_caveats: tuple[Caveat, ...] = ()


class SampledBatchCheck(NamedTuple):
    """The digest of an upcoming batch behind a sampler, as the engine would be given it."""

    # The batches between the state's position and this one.
    distance: int
    digest: int
    # The field digests, as in `BatchCheck`.
    fields: tuple[FieldCheck, ...] = ()
    # Set if the digests are of only one reader's rows of each batch.
    own_rows: StepShare | None = None


@dataclass(frozen=True)
class SamplerState:
    """The state of a map-style dataset in the order of the user's sampler."""

    indices: ReplayState
    # The dataset's length, if it is known.
    length: int | None = None
    batch_check: SampledBatchCheck | None = None


@dataclass(frozen=True)
class ShardedState:
    """The state of a source that is split into `count` shards. A reader's state has only the shards that it holds."""

    count: int
    # The batches trained on, from all shards together.
    position: int
    shards: dict[int, "SourceState"]


@dataclass(frozen=True)
class MixtureState:
    """The state of a mixture. `picks`, `open_part` and `open_slots` are as in `order.mix_plan.MixPlan`."""

    per_step: bool
    # At step 1. In a mixture by epochs they only say what share each part has.
    weights: dict[str, Fraction]
    picks: int
    open_part: str | None
    open_slots: int
    parts: dict[str, "SourceState"]
    # The part that was the run's only source before it became a mixture. It keeps the run's seed, and so its order.
    original_part: str | None = None
    # All changes of the weights, past ones too.
    changes: tuple[WeightChange, ...] = ()
    # For a mixture by epochs. `picks` then count from the start of this plan.
    epochs: EpochPlan | None = None

    def plan(self, seed: int, width: int, steps_done: int, step_items: int) -> MixPlan:
        """Return the plan after `steps_done` steps. A pick has the weights of the step in which it begins."""

        def first_pick(step: int) -> int:
            return self.picks + divided_up(max(0, (step - 1 - steps_done) * step_items - self.open_slots), width)

        order: PickOrder
        if self.epochs is None:
            order = weighted_order(self.weights, self.changes, seed, first_pick)
        else:
            order = EpochOrder(self.epochs, seed)
        return MixPlan(order, width, self.picks, self.open_part, self.open_slots)


@dataclass(frozen=True)
class WrapperState:
    """The record of a source that wraps one dataset or stream, whose own record is `inner`."""

    inner: "SourceState"


@dataclass(frozen=True)
class FunctionStates(WrapperState):
    """The states of a source's `collate_fn` and `prepare`, where they have `state_dict`."""

    # How many readers each have their own; 1 if one state serves the whole job.
    readers: int
    # The states by reader and function, as `json_values.encode` gives them. One unchanged since the start is left out.
    by_reader: dict[int, dict[str, Any]]

    @property
    def names(self) -> set[str]:
        """The names of the functions that have a saved state."""
        return {name for states in self.by_reader.values() for name in states}


@dataclass(frozen=True)
class WholeStepsState(WrapperState):
    """The state of a source of whole steps: whether each is shared by all replicas, or taken in turn."""

    are_shared: bool


@dataclass(frozen=True)
class ContentState(WrapperState):
    """What is known of the content of the corpora that a dataset or stream is or holds. One of the two is set."""

    # The digest of their content keys.
    key: str | None = None
    # For a state that has no key: the name of the rules that made its rows.
    row_rules: str | None = None


SourceState = IndexedState | SamplerState | ReplayState | ShardedState | MixtureState | WrapperState

_KINDS_IN_WORDS: dict[type, str] = {
    IndexedState: "a map-style dataset ordered by the library",
    SamplerState: "a loader with its own sampler",
    ReplayState: "a stream",
    ShardedState: "a sharded source",
    MixtureState: "a mixture",
}

S = TypeVar("S", bound=SourceState)


def leaf(state: SourceState) -> SourceState:
    """Return a state without the records of the wrappers around it."""
    return leaf(state.inner) if isinstance(state, WrapperState) else state


def with_leaf(state: SourceState, new: SourceState) -> SourceState:
    """Return `new` inside the wrappers' records that `state` has."""
    return replace(state, inner=with_leaf(state.inner, new)) if isinstance(state, WrapperState) else new


def expect_kind(state: SourceState, kind: type[S], name: str) -> S:
    """Return the record inside all wrappers' records. Raises `MismatchError` unless it is of this `kind`."""
    state = leaf(state)
    if isinstance(state, kind):
        return state
    remedy = "Pass the source as it was passed before"
    if isinstance(state, MixtureState):
        remedy += " (to go on with one part, give the others the weight 0)"
    raise MismatchError(
        f"the state is that of {_KINDS_IN_WORDS[type(state)]}, but {name or 'the source'} is {_KINDS_IN_WORDS[kind]}. "
        f'{remedy}, or on_mismatch="restart".'
    )
