"""The report on a corpus's records: how much is trained on, cut and dropped, and where."""

from dataclasses import dataclass, field

from ..errors import DataError
from .omissions import Tally


@dataclass
class CorpusReport:
    """The counts in `Corpus.report` and `TextStream.report`. Each `Tally` has a `count`, and the first ten `places`.

    Attributes:
        trained_tokens: The tokens of the training rows that are predicted; None where that isn't known.
        cut_tokens: The tokens that the examples in `cut` have lost.
        cut: The training examples that have lost their ends, under `on_long="cut"`.
        too_long: The training examples that are dropped for their length, under `on_long="skip"`.
        untrained: The training examples that are dropped because they would add nothing to the loss. Either their
            record masks every token, or `on_long="cut"` has cut off every token that is trained on.
        bad: The records of both parts that are dropped under `on_bad="skip"`, and the training pairs that are too
            long. Each place gives its cause.
        blank: The records that have no text.
        unused_columns: The columns that nothing reads. For a stream or a table, only the first record is looked at.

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
        """The number of records and examples that are in no row, not counting blank ones."""
        return self.too_long.count + self.untrained.count + self.bad.count

    def what_is_dropped(self) -> list[str]:
        """Return a sentence for each cause of `dropped`."""
        causes = [
            (self.bad, "bad record", "skipped"),
            (self.too_long, "example", "skipped as too long"),
            (self.untrained, "example", "dropped for having no token to train on within a row"),
        ]
        return [f"{tally.are(noun)} {fate}{tally.where}" for tally, noun, fate in causes if tally.count]


def nothing_left_error(path: object, report: CorpusReport, length: int) -> DataError:
    """Return the error for a corpus all of whose records are dropped."""
    causes = "\n".join(report.what_is_dropped())
    return DataError(
        f"nothing of {path} is left to train on, in rows of {length:,} tokens. Use longer rows, or fix the "
        f"records.\n{causes}"
    )


def long_pair_cause(length: int) -> str:
    """Return why a preference pair that doesn't fit a row of `length` tokens is a bad record."""
    return f"with the prompt, one of its answers is longer than a row of {length:,} tokens."


def too_long_error(where: str, examples: Tally, longest: int, length: int, are_pairs: bool) -> DataError:
    """Return the error for examples that don't fit a row.

    Args:
        where: The part of the corpus that was searched, such as "in chats.jsonl".
        examples: The examples that are too long.
        longest: The number of tokens in the longest of them.
        length: The number of tokens in a row.
        are_pairs: Whether they are preference pairs.
    """
    remedy = "`on_long: cut` to train on such examples without their ends, or `on_long: skip` to leave them out"
    if are_pairs:
        remedy = "`on_bad: skip` to leave out such records and have them counted"
    return DataError(
        f"{where}, {examples.are('pair' if are_pairs else 'example')} longer than a row of {length:,} tokens. Rows of "
        f"{longest:,} tokens would fit the longest. Raise the sequence length, or set {remedy}{examples.where}"
    )
