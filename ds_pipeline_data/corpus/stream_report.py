"""Fitting a stream's examples to its rows, and logging what is cut and dropped as it happens."""

from .notices import log
from .omissions import Omissions, Tally
from .report import CorpusReport, long_pair_cause, nothing_left_error, too_long_error
from .schemas.entries import Entry
from .spec import CorpusSpec
from .tokenize.examples import Example


class StreamReport:
    """Applies `on_long` to a stream's examples, and counts what is cut and dropped.

    The first loss of each kind is logged at once, since an epoch may never end. The totals are logged when one does.

    Attributes:
        omissions: The counts that reading the records adds to.
        totals: The counts of all that has been read.
    """

    def __init__(self, spec: CorpusSpec, length: int) -> None:
        self._spec = spec
        self._length = length
        self.omissions = Omissions(skips_bad=spec.on_bad == "skip")
        self.totals = CorpusReport(bad=self.omissions.bad, blank=self.omissions.blank)
        self._causes_logged = 0

    def kept(self, window: list[Entry], examples: list[Example]) -> list[Example]:
        """Return the examples of a window that go into rows. Raises `DataError` as `on_long` says."""
        if self._spec.long_rule == "raise" and self._spec.how_packed != "concatenate":
            self._refuse_long_examples(window, examples)
        cut_before = self.totals.cut.count
        fitted = [self._fitted(example, entry.location) for entry, example in zip(window, examples, strict=True)]
        kept = [example for example in fitted if example is not None]
        self.totals.trained_tokens = (self.totals.trained_tokens or 0) + sum(each.trained_tokens for each in kept)
        cut = self.totals.cut
        if cut.count and not cut_before:
            log.warning(
                "%d of %d examples in a window of %s are cut to %d tokens%s",
                *(cut.count, len(examples), self._spec.path, self._length, cut.where),
            )
        if len(self.totals.what_is_dropped()) > self._causes_logged:
            self._log_dropped()
        return kept

    def end_epoch(self, is_whole: bool) -> None:
        """Log the totals. Raises `DataError` if the epoch was read from its start, and all of it was dropped."""
        if is_whole and self.totals.dropped and not self.totals.trained_tokens:
            raise nothing_left_error(self._spec.path, self.totals, self._length)
        cut = self.totals.cut.count
        if cut:
            log.warning("%d examples of %s have been cut to %d tokens.", cut, self._spec.path, self._length)
        self._log_dropped()

    def _refuse_long_examples(self, window: list[Entry], examples: list[Example]) -> None:
        too_long = Tally()
        for entry, example in zip(window, examples, strict=True):
            if example.length > self._length:
                too_long.add(entry.location)
        if too_long.count:
            where = (
                f"{self._spec.path} is streamed, so its later records haven't been read and may be longer still. "
                f"Of the {len(examples):,} just read"
            )
            longest = max(example.length for example in examples)
            raise too_long_error(where, too_long, longest, self._length, self._spec.is_paired)

    def _log_dropped(self) -> None:
        sentences = self.totals.what_is_dropped()
        self._causes_logged = len(sentences)
        for sentence in sentences:
            log.warning("So far in %s, %s", self._spec.path, sentence)

    def _fitted(self, example: Example, place: str) -> Example | None:
        """Return an example as it goes into a row, or None if it is dropped."""
        if self._spec.how_packed == "concatenate":
            return example
        if not len(example.tokens):
            return None
        excess = example.length - self._length
        if excess > 0 and self._spec.is_paired:
            self.totals.bad.add(f"{place}: {long_pair_cause(self._length)}")
            return None
        if excess > 0 and self._spec.long_rule == "skip":
            self.totals.too_long.add(place)
            return None
        example = example.truncated(self._length)
        if example.targets is not None and not example.trained_tokens:
            self.totals.untrained.add(place)
            return None
        if excess > 0:
            self.totals.cut.add(place)
            self.totals.cut_tokens += excess
        return example
