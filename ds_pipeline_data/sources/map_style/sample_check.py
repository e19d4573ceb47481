"""Comparing the digest of one sample, for a state of map-style data that has no digests of batches.

Such a digest was taken without seeding the generators that the dataset holds, and without calling `set_epoch` on
datasets inside a wrapper. Only a difference that neither explains is a change.
"""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace

from ...log import log
from ...migration.data_state import EPOCH_NOT_SET, UNSEEDED_IN_THE_DATASET
from ..changed_data import WHOLE_BATCH, has_changed, report_change, report_unreadable
from ..context import ReadContext
from ..digest import combine
from ..epoch_announcer import accepts_epoch
from ..protocol import Tolerance, place_in_words
from ..walk import wrapper_chain
from ..workers.fetcher import Fetcher
from ..workers.samples import Answer, LoaderSettings, Request, SampleReader
from ..workers.seeding import seed_all
from .batch_checks import CAUSES


class _ReaderWithoutEpochs(SampleReader):
    """Leaves every dataset in the epoch that it is in."""

    def _announce(self, epoch: int) -> None:
        pass


class _ReaderWithLooseGenerators(SampleReader):
    """Gives the dataset's own generators another seed at each read, which shows whether a sample depends on them."""

    def _seed(self, seed: int) -> None:
        seed_all(seed)
        self._generators.seed(seed ^ self._requests_read)


def compare_sample(
    saved: int, request: Request, settings: LoaderSettings, context: ReadContext, tolerance: Tolerance
) -> bool:
    """Return whether `request` still gives the `saved` digest. Raises `MismatchError` if the data has changed."""
    request = replace(request, collate=False, is_first=False)

    def fetcher(kind: type[SampleReader], requests: Iterator[Request], attempt: int = 0) -> Fetcher:
        own_settings = settings.for_rereads() if attempt else settings.for_a_few()
        reader = kind(own_settings, context.name, context.skip_bad_samples, context.leniency)
        return Fetcher(reader, requests, context.watchdog, request.batch_seed ^ attempt)

    def read(kind: type[SampleReader], wanted: Request = request) -> Answer:
        with fetcher(kind, iter([wanted])) as answers:
            return next(answers)

    def is_saved(answer: Answer) -> bool:
        return not answer.error and combine(answer.field_digests) == saved

    def rereads(attempt: int) -> Generator[set[int], None, None]:
        with fetcher(_ReaderWithLooseGenerators, itertools.repeat(request), attempt) as answers:
            for again in itertools.takewhile(lambda answer: not answer.error, answers):
                yield set() if again.field_digests == found.field_digests else {WHOLE_BATCH}

    has_epochs = any(map(accepts_epoch, wrapper_chain(settings.dataset)))
    # This comes first, since a dataset can't be made to forget an epoch.
    is_explained = has_epochs and is_saved(read(_ReaderWithoutEpochs))
    found = read(SampleReader)
    if is_saved(found) or found.replacements:
        return True
    place = place_in_words(request.rows, context.name)
    if found.error:
        report_unreadable(place, found.error, context, tolerance)
        return False
    if has_epochs and not is_explained:
        # `set_epoch` may have been called earlier in this process. Most datasets begin in epoch 0.
        is_explained = is_saved(read(SampleReader, replace(request, epochs=[0] * len(request.rows))))
    if not is_explained and has_changed({WHOLE_BATCH}, rereads, tolerance):
        report_change(place, CAUSES, context, tolerance)
    elif context.logs:
        cause = EPOCH_NOT_SET if is_explained else UNSEEDED_IN_THE_DATASET
        log.warning("The run keeps its position, though %s differ from the state's digest: %s.", place, cause)
    return False
