"""Checking that the result of a `collate_fn` or `prepare` depends only on its batch and its seed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ...structure import leaves, private_copy
from ..digest import field_digest
from ..workers.held_generators import HeldGenerators
from ..workers.seeding import borrowed_generators
from .footprint import Footprint

T = TypeVar("T")
FieldDigests = dict[str, int]

_FIRST_CALLS_CHECKED = 8


def is_time_to_check(calls: int) -> bool:
    """Return True for the first few calls, counted from 1, and then ever more rarely."""
    return calls <= _FIRST_CALLS_CHECKED or calls.bit_count() == 1


def digests_by_field(value: Any, columns: Sequence[str] | None) -> FieldDigests:
    """Return the field digests of a batch or a sample. If it has all of `columns`, only those fields count."""
    if columns and isinstance(value, Mapping) and all(column in value for column in columns):
        value = {column: value[column] for column in columns}
    return {path: field_digest(leaf) for path, leaf in leaves(value)}


def differing_fields(one: FieldDigests, other: FieldDigests) -> str:
    """Return the names of the fields whose digests differ, for messages; "" if there are none."""
    paths = [path for path in {**one, **other} if one.get(path) != other.get(path)]
    return ", ".join(repr(path) if path else "its result" for path in paths[:8])


def copy_or_none(value: Any) -> Any:
    """Return a copy that the user's next call can't overwrite, or None for a value that can't be copied."""
    try:
        return private_copy(value)
    except Exception:
        return None


def unreachable_randomness(who: str, fields: str) -> str:
    """Return the warning for something that gives two results under one seed."""
    return (
        f"Unseeded randomness: under one seed, {who} gave two results, which differ in {fields}. If the "
        "model sees that, workers may repeat each other's draws, and a resumed run won't be the same as an "
        "uninterrupted one. Draw from the global generators, or from one that is made once and kept in an attribute."
    )


class Suspicion(NamedTuple):
    """Evidence that a function has changed what it holds, and given two results for one batch and seed.

    That is harmless unless the engine is given the difference, which only the reader can tell.
    """

    # The result that isn't used.
    rival: Any
    # The error message to raise if the difference isn't harmless.
    error: str


class FunctionGuard:
    """Seeds the generators that a function holds, and notices if it carries state from one call to the next.

    Now and then the guard checks whether a call has released something that the function held, as a buffer of documents
    does. Only then is the function called again with the same batch and seed, so a function that counts or logs its
    rows sees each batch once. A cache gives the same result the second time, and a buffer doesn't.

    Args:
        function: The user's object.
        name: The function's role: "collate_fn" or "prepare".
        probes: Whether to always repeat the checked calls, which finds state of any kind, and unseeded randomness.
    """

    def __init__(self, function: Any, name: str, probes: bool = False) -> None:
        self._function = function
        self._name = name
        self.probes = probes
        self._generators = HeldGenerators(function, name)
        self._first_footprint: Footprint | None = None
        self.calls = 0

    def run_unchecked(self, work: Callable[[Any], T], batch: Any, seed: int) -> T:
        """Return `work(batch)` from a trial call, which isn't counted and leaves all generators as they were."""
        # Not `self._generators`, where finding a new generator must trigger a warm-up.
        generators = HeldGenerators(self._function, self._name)
        generators.search()
        with borrowed_generators(), generators.seeded(seed):
            return work(batch)

    def run(
        self,
        work: Callable[[Any], T],
        batch: Any,
        seed: int,
        digests: Callable[[T], FieldDigests],
        warn: Callable[[str], None] | None = None,
    ) -> tuple[T, Suspicion | None]:
        """Return `work(batch)`, and a `Suspicion` if the function seems to keep state.

        Args:
            work: A callable that calls the function. It sees the global generators as the caller has seeded them.
            batch: The function's input.
            seed: The seed for the generators that the function holds.
            digests: A callable that returns the digests of the fields that count in a result.
            warn: If given, a probe calls it with a warning about randomness that can't be seeded.
        """
        self.calls += 1
        if not is_time_to_check(self.calls):
            with self._generators.seeded(seed):
                return work(batch), None
        has_new_generators = self._generators.search()
        # The function may change its batch in place.
        spare = copy_or_none(batch)
        if spare is None:
            with self._generators.seeded(seed):
                return work(batch), None
        if has_new_generators:
            self._warm_up(work, private_copy(spare))
        before = Footprint(self._function)
        self._first_footprint = self._first_footprint or before
        result = self._repeatable(work, batch, seed)
        if self._generators.search():
            # The function has made a generator in this call, which wasn't seeded.
            before = Footprint(self._function)
            result = self._repeatable(work, private_copy(spare), seed)
        after = Footprint(self._function)
        has_changed = after.differs_from(before)
        is_probed = self.probes and (has_changed or warn is not None)
        if not is_probed and not after.has_lost_entries(before, self._first_footprint):
            return result, None
        first = digests(result)
        # Its next call may reuse the result's memory.
        copied = copy_or_none(result)
        rival = result if copied is None else copied
        result = self._repeatable(work, spare, seed)
        fields = differing_fields(first, digests(result))
        if fields and has_changed:
            return result, Suspicion(rival, self._keeps_state(fields))
        if fields and warn is not None:
            warn(unreachable_randomness(self._name, fields))
        return result, None

    def _warm_up(self, work: Callable[[Any], Any], batch: Any) -> None:
        """Call the function once without seeding the generators that it holds, and then restore them.

        What a function draws only once, and then keeps, must come from the user's seed and not from a batch's.
        """
        self._generators.borrow()
        try:
            with borrowed_generators():
                work(batch)
        finally:
            self._generators.give_back()

    def _repeatable(self, work: Callable[[Any], T], batch: Any, seed: int) -> T:
        with borrowed_generators(), self._generators.seeded(seed):
            return work(batch)

    def _keeps_state(self, fields: str) -> str:
        return (
            f"{self._name} keeps state from one call to the next: given the same batch and seed twice, it changed "
            f"what it holds and gave another result ({fields}). That state would be lost at a resume. Make it an "
            "object of its own, apart from the dataset, with state_dict() and load_state_dict(state), which are then "
            "saved with the position; or have its result depend on its batch alone."
        )
