"""A source whose `collate_fn` or `prepare` has state, which is saved with the position, or is told its step.

Such a function must see a reader's batches once each and in order, so it can't run in workers, nor whenever a source
happens to read ahead. The inner source passes on what it has read, and the functions run here.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader

from ... import upstream
from ...errors import DataError, Interrupted, MismatchError, explain
from ...log import log
from ...state import lookup
from ...state.records import FunctionStates, ReplayState, SourceState, leaf
from ...structure import private_copy
from ..context import ReadContext
from ..digest import combine, digest, field_digests
from ..fingerprints import DataFingerprint, Fingerprinted, Probe
from ..integrations import litdata as litdata_streams
from ..integrations.torch import iterates_like_torch
from ..iterable.adapters import is_read_as_plain_loader
from ..protocol import Item, Source, SourceStart, Span, Tolerance
from ..specs import DataSpec, StreamSpec
from ..walk import wrapper_chain
from ..workers.collation import Collate, collated
from ..workers.held_generators import HeldGenerators
from ..workers.seeding import borrowed_generators, seed_all
from .footprint import Footprint
from .guard import is_time_to_check, unreachable_randomness
from .state import FunctionState, state_holder, uncollated


class DataSource(Source, Fingerprinted, Protocol):
    """A source that reads data itself."""


Build = Callable[[DataSpec, ReadContext], DataSource]


def with_function_states(spec: DataSpec, context: ReadContext, build: Build, *, reads_all: bool = False) -> DataSource:
    """Return `build(spec, context)`, wrapped in a `StatefulFunctionsSource` if its functions need one."""
    if context.logs:
        _warn_of_states_out_of_reach(spec)
    functions = {"collate_fn": _collate_of(spec), **context.batch_maker.functions}
    holders: dict[str, Any] = {}
    for name, function in functions.items():
        holder = state_holder(function)
        if holder is not None and not any(holder is other for other in holders.values()):
            holders[name] = holder
    if not holders and not context.batch_maker.depends_on_step:
        return build(spec, context)
    states = [FunctionState(holder, name) for name, holder in holders.items()]
    return StatefulFunctionsSource(spec, context, build, states, reads_all)


def _collate_of(spec: DataSpec) -> Collate | None:
    if not isinstance(spec, StreamSpec):
        return spec.settings.collate
    return litdata_streams.users_collate(spec.source.collate_fn) if _is_run_as_torch_loader(spec.source) else None


def _is_run_as_torch_loader(source: Any) -> bool:
    return iterates_like_torch(source) or is_read_as_plain_loader(source)


def _warn_of_states_out_of_reach(spec: DataSpec) -> None:
    if not isinstance(spec, StreamSpec) or _is_run_as_torch_loader(spec.source):
        return
    for loader in wrapper_chain(spec.source):
        collate = litdata_streams.users_collate(loader.collate_fn) if isinstance(loader, DataLoader) else None
        if state_holder(collate) is not None:
            log.warning(
                "The collate_fn of this %s has a state_dict, which can't be saved, because that loader is run by code "
                "that isn't torch's. Each worker has a copy of the state, which begins afresh in each epoch. Pass "
                "torch's own DataLoader, with the same dataset and collate_fn.",
                type(loader).__name__,
            )


def _without_collation(spec: DataSpec) -> DataSpec:
    if not isinstance(spec, StreamSpec):
        return replace(spec, settings=replace(spec.settings, collate=uncollated))
    loader: DataLoader[Any] = spec.source
    return replace(spec, source=upstream.copy_loader(loader, collate_fn=uncollated))


class _Unmade(NamedTuple):
    """A batch as a source has read it, before any stateful function has seen it."""

    raw: Any
    seed: int


class _Postponer:
    """A `BatchMaker` whose batches are `_Unmade`. `has_samples` says that they have yet to be collated."""

    columns = None
    depends_on_step = False

    def __init__(self, has_samples: bool) -> None:
        self._has_samples = has_samples

    @property
    def functions(self) -> Mapping[str, Any]:
        return {}

    def make(self, raw: Any, seed: int, owned: bool) -> _Unmade:
        return _Unmade(raw if owned else private_copy(raw), seed)

    def make_from_columns(self, columns: Mapping[str, Any]) -> list[Any]:
        raise AssertionError("it names no columns")

    def digest(self, batch: _Unmade) -> int:
        return digest(batch.raw)

    def field_digests(self, batch: _Unmade) -> list[int]:
        if self._has_samples and isinstance(batch.raw, list):
            # One for a field of all samples, so that a timestamp in each leaves the other fields to be compared.
            return list(map(combine, itertools.zip_longest(*map(field_digests, batch.raw))))
        return field_digests(batch.raw)

    def row_count(self, batch: _Unmade) -> None:
        return None

    def quick_digest(self, raw: Any) -> None:
        return None


class StatefulFunctionsSource:
    """Runs stateful functions on this reader's items as they are taken. Each part and shard has states of its own.

    Args:
        spec: The dataset or stream.
        context: The source's read context.
        build: A function that builds the inner source.
        functions: The functions that have state. There may be none, if `prepare` is told its step.
        reads_all: Whether every reader is to run the functions on every item, and not only on its own.
    """

    def __init__(
        self, spec: DataSpec, context: ReadContext, build: Build, functions: list[FunctionState], reads_all: bool
    ) -> None:
        self._functions = functions
        self._reads_all = reads_all
        self._build_plain = functools.partial(build, spec, replace(context, guard=None))
        self._generators = HeldGenerators([_collate_of(spec), context.batch_maker.functions], "functions")
        self._calls = 0
        self._collate = None
        names = [function.name for function in functions]
        if "collate_fn" in names:
            self._collate = _collate_of(spec)
            spec = _without_collation(spec)
        if any(state_holder(function) is not None for function in context.batch_maker.functions.values()):
            # The guard would take the state for a hidden one. `_fill_and_check` does its work.
            context = replace(context, guard=None)
        self._context = context
        # The functions that have no `FunctionGuard`.
        self._unguarded = [self._collate, context.batch_maker.functions if context.guard is None else None]
        self._may_hold_generators = True
        has_samples = self._collate is not None and (isinstance(spec, StreamSpec) or spec.settings.batched)
        inner_context = replace(
            context, batch_maker=_Postponer(has_samples), guard=None, later_trial=self._trial_digest
        )
        self._postponing = build(spec, inner_context)
        self.description = self._postponing.description
        # One state serves the whole job if its reader sees all the items.
        is_job_wide = reads_all or context.shard is not None
        self._readers = 1 if is_job_wide else context.readers
        self._reader = 0 if is_job_wide else context.reader
        # `reset` sets the attributes below.
        self._source = self._postponing

    def reset(self, start: SourceStart) -> None:
        self.close()
        self._source = self._postponing
        if self._reads_all:
            # A state that serves the whole job must come from all rows.
            start = replace(start, turns=itertools.count(), own_rows=None if self._functions else start.own_rows)
        if start.state is None:
            self._begin({})
            self._source.reset(start)
            return
        state = leaf(start.state)
        saved = lookup.function_states(start.state)
        states = {}
        if saved is not None or not self._functions:
            own = {} if saved is None else self._own_states(saved, start.tolerance)
            states = {function.name: own.get(function.name, function.initial) for function in self._functions}
        elif isinstance(state, ReplayState) and state.digests:
            self._go_on_as_before(start)
            return
        elif not isinstance(state, ReplayState):
            state = self._without_functions(state, start.tolerance)
        self._begin(states)
        self._source.reset(replace(start, state=state))

    def next(self, count: int) -> Span:
        span = self._source.next(count)
        if self._source is not self._postponing:
            return span
        span.state = functools.partial(self._state_of, span.state, self._states())
        if span.item is not None and not span.item.error:
            span.item = self._made(span.item)
        return span

    def state(self) -> SourceState:
        if self._source is not self._postponing:
            return self._source.state()
        return self._state_of(self._source.state, self._states())

    def close(self) -> None:
        self._source.close()
        for function in self._functions:
            function.end()

    def fingerprint(self, probe: Probe) -> DataFingerprint | None:
        return self._source.fingerprint(probe)

    def _begin(self, states: dict[str, Any]) -> None:
        for function in self._functions:
            function.begin(states.get(function.name))

    def _present_states(self) -> dict[str, Any]:
        return {function.name: function.present() for function in self._functions}

    def _states(self) -> dict[str, Any]:
        """Return the states that differ from their initial ones, by function name."""
        states = self._present_states()
        changed = [function.name for function in self._functions if states[function.name] != function.initial]
        return {name: states[name] for name in changed}

    def _made(self, unmade: Item) -> Item:
        """Return the item that the engine is given. After an error the states stay as they were."""
        raw, seed = unmade.batches[0]
        item = replace(unmade, batches=[])
        self._calls += 1
        try:
            with self._context.watchdog.waiting(lambda: item.place):
                if is_time_to_check(self._calls):
                    self._fill_and_check(item, raw, seed)
                else:
                    self._fill(item, raw, seed)
        except (Exception, Interrupted) as error:
            return replace(item, batches=[], error=item.error or item.hint + explain(error))
        return item

    def _fill(self, item: Item, raw: Any, seed: int) -> None:
        with self._collated(raw, seed, keep=True) as batch:
            self._context.fill(item, batch, seed, owned=False)
            if item.error:
                raise DataError(item.error)

    @contextmanager
    def _collated(self, raw: Any, seed: int, *, keep: bool) -> Iterator[Any]:
        """Yield the loader's batch, in a context in which the functions have this source's states and are seeded."""
        with ExitStack() as stack:
            stack.enter_context(borrowed_generators())
            for function in self._functions:
                stack.enter_context(function.lent(keep=keep))
            if self._may_hold_generators:
                # Search each time, since loading a state may have replaced the generators.
                self._search_generators()
            stack.enter_context(self._generators.seeded(seed))
            # A copy, since a function may change it in place, and the source has yet to take its digest.
            batch = private_copy(raw)
            if self._collate is not None:
                seed_all(seed)
                batch = collated(self._collate, batch)
            yield batch

    def _search_generators(self) -> bool:
        """Search for the generators that the functions hold, and return True if there is a new one."""
        has_new = self._generators.search()
        self._may_hold_generators = bool(self._generators.found)
        return has_new

    def _trial_digest(self, raw: Any, seed: int) -> int | None:
        """Return the digest of what the engine would now be given for `raw`, or None for an error. No state changes."""
        try:
            with self._collated(raw, seed, keep=False) as batch:
                return self._context.trial_digest(batch, seed)
        except DataError:
            return None

    def _fill_and_check(self, item: Item, raw: Any, seed: int) -> None:
        """Fill an item, and raise `DataError` if its batch depends on something that the states leave out."""
        self._search_generators()
        earlier = self._present_states()
        self._begin(earlier)
        before = Footprint(self._unguarded, by_identity=False)
        self._fill(item, raw, seed)
        if self._search_generators():
            # A generator was made in that call, and so wasn't seeded.
            self._begin(earlier)
            before = Footprint(self._unguarded, by_identity=False)
            self._fill(item, raw, seed)
        later = self._present_states()
        # With the earlier states loaded again, whatever still differs is outside them.
        self._begin(earlier)
        has_changed = Footprint(self._unguarded, by_identity=False).differs_from(before)
        # A resume compares the samples before these functions, so it would never notice what is lost.
        is_repeated = has_changed or (self._context.probes and self._calls == 1 and self._context.logs)
        if is_repeated and self._trial_digest(raw, seed) != self._context.digest_of(item):
            self._report_other_result(has_changed)
        self._begin(later)

    def _report_other_result(self, has_changed: bool) -> None:
        if not has_changed:
            log.warning("%s", unreachable_randomness(self._names, "what the engine is given"))
            return
        raise DataError(
            f"{self._names} keeps state from one call to the next that its state_dict() leaves out: given the same "
            "state, batch and seed twice, it changed what it holds and gave another result. That state would be lost "
            "at a resume. Have state_dict() return it too, and load_state_dict(state) restore it."
        )

    def _state_of(self, position: Callable[[], SourceState], states: dict[str, Any]) -> SourceState:
        if not self._functions:
            return position()
        by_reader = {self._reader: states} if states else {}
        return FunctionStates(position(), self._readers, by_reader)

    def _own_states(self, saved: FunctionStates, tolerance: Tolerance) -> dict[str, Any]:
        """Return this reader's saved states. Raises `MismatchError`, on all readers alike, if one would be lost."""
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
        """Return a map-style position that was saved without the functions' states, less its incomparable digests."""
        if tolerance is Tolerance.IDENTICAL:
            raise MismatchError(f"the state has nothing of the {self._names} of {self._context.called}.")
        if self._context.logs and not lookup.is_at_beginning(state):
            log.warning(
                "The state has nothing of the %s of %s, which begins afresh.", self._names, self._context.called
            )
        return lookup.without_batch_check(state)

    def _go_on_as_before(self, start: SourceStart) -> None:
        """Resume a stream that was saved without the functions' states, and go on without saving them.

        Such a stream can find its position only by the batches that the functions made.
        """
        if self._context.batch_maker.depends_on_step:
            raise MismatchError(
                f"the state has nothing of the {self._names} of {self._context.called}, so its batches must be made as "
                "they are read, when their step isn't known. Leave the parameter step out of prepare, or pass "
                'on_mismatch="restart".'
            )
        self._source = self._build_plain()
        if start.tolerance is Tolerance.SAME_DATA:
            # What a function makes without its state is bound to differ.
            start = replace(start, tolerance=Tolerance.SAME_ORDER)
        self._source.reset(start)
        if self._context.logs:
            log.warning(
                "The state has nothing of the %s of %s. This run goes on without saving that.",
                self._names,
                self._context.called,
            )

    @property
    def _names(self) -> str:
        return " and ".join(function.name for function in self._functions) or "prepare"
