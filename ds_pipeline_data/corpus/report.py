"""What became of a corpus's records: how much is trained on, cut and dropped, and where."""

from dataclasses import dataclass, field

from ..errors import DataError
from .omissions import Tally


@dataclass
class CorpusReport:
    """`Corpus.report`. Each `Tally` has a `count`, and the first ten `places`.

    Attributes:
        trained_tokens: The tokens of the training rows that are predicted; None where that isn't known.
        cut_tokens: Those that the examples in `cut` have lost.
        cut: The training examples that are longer than a row, and have lost their ends.
        too_long: Those that are dropped for their length, under `on_long="skip"`.
        untrained: Those that are dropped because nothing in them is trained on, or nothing that fits a row.
        bad: The records that are dropped under `on_bad="skip"`, of both parts. A place says why.
        blank: The records that have no text.
        unused_columns: Those that nothing reads. Of a stream or a table, those that its first record shows.

    Example:
        >>> _ = Path("notes.jsonl").write_text('{"text": "Fine."}\\n{"text": null}\\n')
        >>> spec = CorpusSpec("notes.jsonl", on_bad="skip")
        >>> report = open_corpus(spec, load_tokenizer("bytes"), 8, cache_dir="cache").report
        >>> report.trained_tokens, report.bad.count, report.bad.places[0][:19]
        (5, 1, 'notes.jsonl, line 2')
    """

    trained_tokens: int | None = 0
    cut_tokens: int = 0
    cut: Tally = field(default_factory=Tally)
    too_long: Tally = field(default_factory=Tally)
    untrained: Tally = field(default_factory=Tally)
    bad: Tally = field(default_factory=Tally)
    blank: Tally = field(default_factory=Tally)
    unused_columns: list[str] = field(default_factory=list)

    @property
    def dropped(self) -> int:
        """The records and examples that are in no row, blank ones aside."""
        return self.too_long.count + self.untrained.count + self.bad.count

    def what_is_dropped(self) -> list[str]:
        """A sentence for each cause of `dropped`."""
        causes = [
            (self.bad, "bad record", "skipped"),
            (self.too_long, "example", "skipped as too long"),
            (self.untrained, "example", "dropped, since nothing that fits a row is trained on"),
        ]
        return [f"{tally.are(noun)} {fate}{tally.where}" for tally, noun, fate in causes if tally.count]


def nothing_left_error(path: object, report: CorpusReport, length: int) -> DataError:
    """The error for a corpus all of whose records are dropped."""
    causes = "\n".join(report.what_is_dropped())
    return DataError(
        f"nothing of {path} is left to train on, in rows of {length:,} tokens. Use longer rows, or fix the "
        f"records.\n{causes}"
    )
