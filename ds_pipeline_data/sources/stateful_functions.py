"""A source whose `collate_fn` or `prepare` has state, which is saved with the position.

Such a function must see a reader's batches once each and in order, so it can't run in workers, nor whenever a source
happens to read ahead. The source inside hands on what it has read, and the functions run here.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader

from .. import upstream
from ..errors import Interrupted, MismatchError, explain
from ..log import log
from ..state import lookup
from ..state.records import FunctionStates, ReplayState, SourceState
from ..structure import private_copy
from .context import ReadContext
from .detect.specs import DataSpec, StreamSpec
from .detect.torch_loaders import iterates_like_torch
from .digest import digest
from .fingerprints import Fingerprint, Fingerprinted, Probe
from .function_state import FunctionState, state_holder, uncollated
from .protocol import Item, Source, Span, Start, Tolerance
from .workers.collation import Collate, collated
from .workers.held_generators import HeldGenerators
from .workers.seeding import borrowed_generators, seed_all


class DataSource(Source, Fingerprinted, Protocol):
    """A source that reads data itself."""


Build = Callable[[DataSpec, ReadContext], DataSource]


def with_function_states(spec: DataSpec, context: ReadContext, build: Build, *, reads_all: bool = False) -> DataSource:
    """`build(spec, context)`, inside a `StatefulFunctionsSource` if one of its functions has state."""
    functions = {"collate_fn": _collate_of(spec), **context.batch_maker.functions}
    holders: dict[str, Any] = {}
    for name, function in functions.items():
        holder = state_holder(function)
        if holder is not None and not any(holder is other for other in holders.values()):
            holders[name] = holder
    if not holders:
        return build(spec, context)
    states = [FunctionState(holder, name) for name, holder in holders.items()]
    return StatefulFunctionsSource(spec, context, build, states, reads_all)


def _collate_of(spec: DataSpec) -> Collate | None:
    if not isinstance(spec, StreamSpec):
        return spec.settings.collate
    return spec.source.collate_fn if iterates_like_torch(spec.source) else None


def _without_collation(spec: DataSpec) -> DataSpec:
    if not isinstance(spec, StreamSpec):
        return replace(spec, settings=replace(spec.settings, collate=uncollated))
    loader: DataLoader[Any] = spec.source
    return replace(spec, source=upstream.copy_loader(loader, collate_fn=uncollated))


class _Unmade(NamedTuple):
    """What a source has read, before any function with state has seen it."""

    raw: Any
    seed: int


class _Postponer:
    """A `BatchMaker` whose batches are `_Unmade`."""

    columns = None

    @property
    def functions(self) -> Mapping[str, Any]:
        return {}

    def make(self, raw: Any, seed: int, owned: bool) -> _Unmade:
        return _Unmade(raw if owned else private_copy(raw), seed)

    def make_from_columns(self, columns: Mapping[str, Any]) -> list[Any]:
        raise AssertionError("it names no columns")

    def digest(self, batch: _Unmade) -> int:
        return digest(batch.raw)

    def row_count(self, batch: _Unmade) -> None:
        return None

    def quick_digest(self, raw: Any) -> None:
        return None


class StatefulFunctionsSource:
    """Runs the functions on this reader's items as they are taken. Each part and shard has states of its own.

    Args:
        spec: The dataset or stream.
        context: Its surroundings.
        build: Makes the source inside.
        functions: Those that have state.
        reads_all: Whether every reader is to run them on every item, and not only on its own.
    """

    def __init__(
        self, spec: DataSpec, context: ReadContext, build: Build, functions: list[FunctionState], reads_all: bool
    ) -> None:
        self._functions = functions
        self._reads_all = reads_all
        self._build_plain = functools.partial(build, spec, replace(context, guard=None))
        self._generators = HeldGenerators([_collate_of(spec), context.batch_maker.functions], "functions")
        self._collate = None
        names = [function.name for function in functions]
        if "collate_fn" in names:
            self._collate = _collate_of(spec)
            spec = _without_collation(spec)
        if any(state_holder(function) is not None for function in context.batch_maker.functions.values()):
            # The guard would take the state for a hidden one.
            context = replace(context, guard=None)
        self._context = context
        self._may_hold_generators = True
        self._postponing = build(spec, replace(context, batch_maker=_Postponer(), guard=None))
        self.description = self._postponing.description
        # One state serves the whole job if its reader sees all the items.
        is_job_wide = reads_all or context.shard is not None
        self._readers = 1 if is_job_wide else context.readers
        self._reader = 0 if is_job_wide else context.reader
        # The rest is what `reset` sets. The states are by function, and only those that aren't the initial ones.
        self._source = self._postponing
        self._states: dict[str, Any] = {}

    def reset(self, start: Start) -> None:
        self.close()
        self._source = self._postponing
        self._states = {}
        if self._reads_all:
            start = replace(start, turns=itertools.count())
        if start.state is None:
            self._source.reset(start)
            return
        state = start.state
        saved = lookup.function_states(state)
        if saved is not None:
            self._states = self._own_states(saved, start.tolerance)
        elif isinstance(state, ReplayState) and state.digests:
            self._go_on_as_before(start)
            return
        elif not isinstance(state, ReplayState):
            state = self._without_functions(state, start.tolerance)
        self._source.reset(replace(start, state=lookup.with_function_states(state, None)))

    def next(self, count: int) -> Span:
        span = self._source.next(count)
        if self._source is not self._postponing:
            return span
        span.state = functools.partial(self._state_of, span.state, self._states)
        if span.item is not None and not span.item.error:
            span.item = self._made(span.item)
        return span

    def state(self) -> SourceState:
        if self._source is not self._postponing:
            return self._source.state()
        return self._state_of(self._source.state, self._states)

    def close(self) -> None:
        self._source.close()

    def fingerprint(self, probe: Probe) -> Fingerprint | None:
        return self._source.fingerprint(probe)

    def _made(self, unmade: Item) -> Item:
        """The item that the engine is given. After an error the states stay as they were."""
        raw, seed = unmade.batches[0]
        item = replace(unmade, batches=[])
        try:
            with ExitStack() as stack:
                stack.enter_context(self._context.watchdog.waiting(lambda: item.place))
                stack.enter_context(borrowed_generators())
                for function in self._functions:
                    stack.enter_context(function.in_place(self._states.get(function.name, function.initial)))
                # A copy, since a function may change it in place, and the source has yet to take its digest.
                self._fill(item, private_copy(raw), seed)
                states = {function.name: function.take() for function in self._functions}
        except (Exception, Interrupted) as error:
            return replace(item, batches=[], error=explain(error))
        if not item.error:
            changed = [function.name for function in self._functions if states[function.name] != function.initial]
            self._states = {name: states[name] for name in changed}
        return item

    def _fill(self, item: Item, raw: Any, seed: int) -> None:
        if self._may_hold_generators:
            # Each time, since loading a state may have replaced them.
            self._generators.search()
            self._may_hold_generators = bool(self._generators.found)
        with self._generators.seeded(seed):
            if self._collate is not None:
                seed_all(seed)
                raw = collated(self._collate, raw)
            self._context.fill(item, raw, seed, owned=False)

    def _state_of(self, position: Callable[[], SourceState], states: dict[str, Any]) -> SourceState:
        by_reader = {self._reader: states} if states else {}
        return lookup.with_function_states(position(), FunctionStates(self._readers, by_reader))

    def _own_states(self, saved: FunctionStates, tolerance: Tolerance) -> dict[str, Any]:
        """Raises `MismatchError`, on all readers alike, if a saved state would be lost."""
        lost = sorted(saved.names - {function.name for function in self._functions})
        if lost:
            self._context.report_lost_states(lost, tolerance)
        if saved.readers == self._readers or not saved.by_reader:
            own = saved.by_reader.get(self._reader, {})
            return {name: state for name, state in own.items() if name not in lost}
        problem = (
            f"each of the {saved.readers} replicas that saved the state had a state of its own in the "
            f"{' and '.join(sorted(saved.names))} of {self._context.called}, and {self._readers} can't continue those"
        )
        if tolerance is not Tolerance.SAME_KIND:
            raise MismatchError(
                f'{problem}. Resume on {saved.readers} replicas, or pass on_mismatch="continue" to keep the position '
                "and drop what the function held. A source with shards= has a state for each shard, and can move."
            )
        if self._context.logs:
            log.warning("%s. The position is kept, and what the function held is dropped.", problem)
        return {}

    def _without_functions(self, state: SourceState, tolerance: Tolerance) -> SourceState:
        """A position in map-style data that was saved without the functions' states, and with other digests."""
        if tolerance is Tolerance.IDENTICAL:
            raise MismatchError(f"the state has nothing of the {self._names} of {self._context.called}.")
        if self._context.logs and not lookup.is_at_beginning(state):
            log.warning(
                "The state has nothing of the %s of %s, which begins afresh.", self._names, self._context.called
            )
        return lookup.without_batch_check(state)

    def _go_on_as_before(self, start: Start) -> None:
        """A stream that was saved without the functions' states finds its place only by what they made."""
        self._source = self._build_plain()
        self._source.reset(start)
        if self._context.logs:
            log.warning(
                "The state has nothing of the %s of %s. This run goes on without saving that.",
                self._names,
                self._context.called,
            )

    @property
    def _names(self) -> str:
        return " and ".join(function.name for function in self._functions)
