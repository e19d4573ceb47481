"""The digests that a state holds of the next batches of map-style data: taking them, and comparing them at a resume.

The digests are of batches that the reader has read ahead anyway, so a save reads nothing for them. On the same layout a
resume reads nothing more either.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple, TypeVar

from ...log import log
from ...migration.data_state import UNSEEDED_IN_A_PACKAGE
from ...state.records import BatchCheck, FieldCheck, SampledBatchCheck
from ..changed_data import WHOLE_BATCH, has_changed, report_change, report_randomness, report_unreadable
from ..context import ReadContext
from ..digest import combine
from ..protocol import Item, Tolerance
from ..workers.held_generators import has_generator_in_code
from ..workers.samples import LoaderSettings
from .loading import OwnItems, Upcoming

CAUSES = (
    "Its rows have another order or other content, so that some might be repeated and others never trained on; or a "
    "transform, the collate_fn, prepare= or the choice of fields is another; or one of those functions keeps "
    "state that it doesn't save."
)

# Small batches say little, since two rows may well have one label. So several are checked, until they have these rows.
_ROWS_CHECKED = 16
_LEAST_BATCHES = 2
# With these two limits, the digests take less than 400 bytes of a state.
_MOST_BATCHES = 8
_MOST_FIELDS = 8

Check = TypeVar("Check", BatchCheck, SampledBatchCheck)
# A function that reads batches apart from the source's own reading, given their distances from a check's first batch.
# The second argument is 0, or else the number that `changed_data.Rereads` is given.
ReadBatches = Callable[[Iterator[int], int], Generator[Item, None, None]]


class TakenDigests(NamedTuple):
    """The contents of a check: the number of its first batch, that batch's digest, and the digests of fields."""

    turn: int
    digest: int
    fields: tuple[FieldCheck, ...]


class _Digests(NamedTuple):
    """The digests of one batch. None or an empty tuple stands for digests that weren't saved."""

    whole: int | None
    fields: tuple[int, ...]

    def differences(self, other: "_Digests") -> set[int]:
        """Return the numbers of the fields that differ, with `WHOLE_BATCH` if the whole batches' digests do."""
        found = set()
        if self.whole is not None and self.whole != other.whole:
            found.add(WHOLE_BATCH)
        if self.fields:
            pairs = itertools.zip_longest(self.fields, other.fields)
            found.update(number for number, (own, others) in enumerate(pairs) if own != others)
        return found


def take_digests(upcoming: Upcoming | None, context: ReadContext) -> TakenDigests | None:
    """Return the digests of a reader's next items, as far as they have been read. None if no item can serve."""
    if upcoming is None:
        return None
    return _digests_of_first(itertools.islice(upcoming.onwards(), _MOST_BATCHES), context)


def compare_batches(
    check: Check,
    first_turn: int | None,
    own: OwnItems,
    read: ReadBatches,
    settings: LoaderSettings,
    context: ReadContext,
    tolerance: Tolerance,
) -> Check | None:
    """Compare the batches that a state has digests of, and raise `MismatchError` if the data has changed.

    Args:
        check: The check that the state holds.
        first_turn: The item number of the check's first batch; None if items now have other rows than its batches.
        own: The reader's items, which serve wherever they are the check's batches.
        read: A function that reads the other batches.
        settings: The dataset and its loader's settings.
        context: The source's read context.
        tolerance: How far the data may differ. With `SAME_KIND` a change is logged and accepted.

    Returns:
        The check that holds from now on. After an accepted change it is of the new data, or None.
    """
    saved = _saved_digests(check, context)
    items = _read_batches(list(saved), first_turn, own, read)
    unreadable = next((item for item in items.values() if item.error), None)
    if unreadable is not None:
        report_unreadable(unreadable.place, str(unreadable.error), context, tolerance)
        return None
    found = {distance: _digests_of(item, context) for distance, item in items.items() if _is_evidence(item)}
    differences = {distance: saved[distance].differences(digests) for distance, digests in found.items()}
    differing = [distance for distance, fields in differences.items() if fields]
    if not differing:
        return check

    def rereads(attempt: int) -> Generator[set[int], None, None]:
        with closing(read(itertools.cycle(differing), attempt)) as again:
            for distance, item in zip(itertools.cycle(differing), again):
                if item.error:
                    return
                yield found[distance].differences(_digests_of(item, context)) if _is_evidence(item) else set()

    place = items[differing[0]].place
    if not has_changed(set().union(*differences.values()), rereads, tolerance):
        report_randomness(place, context)
        return check
    if tolerance is not Tolerance.IDENTICAL and _may_have_been_unseeded(check, settings, context):
        if context.logs:
            message = "The run keeps its position, though %s differ from the state's digest: %s."
            log.warning(message, place, UNSEEDED_IN_A_PACKAGE)
    else:
        report_change(place, CAUSES, context, tolerance)
    taken = _digests_of_first(items.items(), context)
    return None if taken is None or taken.turn else check._replace(digest=taken.digest, fields=taken.fields)


def _may_have_been_unseeded(
    check: BatchCheck | SampledBatchCheck, settings: LoaderSettings, context: ReadContext
) -> bool:
    """Return True if code has a generator for the data, and the check has no `fields` to isolate its draws."""
    users = [settings.dataset, settings.collate, context.batch_maker.functions]
    return not check.fields and has_generator_in_code(users)


def _is_evidence(item: Item) -> bool:
    """Return True if an item was read without an error or a replacement.

    A sample that is bad at one time may be good at another, so a batch with a replacement proves nothing.
    """
    return not item.error and not item.replacements


def _digests_of(item: Item, context: ReadContext) -> _Digests:
    return _Digests(context.digest_of(item), _field_digests(item, context))


def _field_digests(item: Item, context: ReadContext) -> tuple[int, ...]:
    """Return a 16-bit digest of each field. Beyond `_MOST_FIELDS` fields, neighbours share a digest."""
    digests = context.batch_maker.field_digests(item.batches[0])
    groups = min(len(digests), _MOST_FIELDS)
    bounds = [len(digests) * group // groups for group in range(groups)] + [len(digests)]
    return tuple(combine(digests[start:stop]) % 2**16 for start, stop in itertools.pairwise(bounds))


def _digests_of_first(items: Iterable[tuple[int, Item]], context: ReadContext) -> TakenDigests | None:
    """Return the digests of as many of these numbered items as a check takes."""
    usable = [(turn, item) for turn, item in items if _is_evidence(item)]
    if not usable:
        return None
    first_turn, first = usable[0]
    count = max(_LEAST_BATCHES, _ROWS_CHECKED // max(1, len(first.origin)))
    fields = tuple(FieldCheck(turn - first_turn, _field_digests(item, context)) for turn, item in usable[:count])
    return TakenDigests(first_turn, context.batch_maker.digest(first.batches[0]), fields)


def _saved_digests(check: BatchCheck | SampledBatchCheck, context: ReadContext) -> dict[int, _Digests]:
    """Return the digests that this reader is to compare, by their batch's distance from the first."""
    fields = dict(check.fields)
    saved = {0: _Digests(check.digest, fields.pop(0, ()))}
    # Only the one reader that logs compares the later batches, which are its own. Others would need extra reads.
    if context.logs:
        saved.update((distance, _Digests(None, digests)) for distance, digests in fields.items())
    return saved


def _read_batches(distances: list[int], first_turn: int | None, own: OwnItems, read: ReadBatches) -> dict[int, Item]:
    """Return the batches at these distances, in order. Batches after a sampler's failure are missing."""
    items = {}
    if first_turn is not None:
        held = own.read_ahead(first_turn + distances[-1], _MOST_BATCHES)
        # An item that failed is read again, since the error may have been transient.
        items = {turn - first_turn: item for turn, item in held.items() if not item.error}
    missing = [distance for distance in distances if distance not in items]
    if missing:
        with closing(read(iter(missing), 0)) as others:
            items.update(zip(missing, others, strict=False))
    return {distance: items[distance] for distance in distances if distance in items}
