"""Counting what is left out of a corpus or cut, and remembering where."""

from dataclasses import dataclass, field

from ..errors import DataError

MOST_PLACES = 10
# Records may each have keys of their own.
_MOST_COLUMNS = 50


@dataclass
class Tally:
    """How many records something happened to, and the first few of them.

    Attributes:
        count: The number of records.
        places: The file and line of up to ten, each with its cause where there are several causes.
    """

    count: int = 0
    places: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        """Count one more record, at `place`."""
        self.count += 1
        if len(self.places) < MOST_PLACES:
            self.places.append(place)

    def include(self, count: int, places: list[str]) -> None:
        """Count `count` more records, the first of which are at `places`."""
        self.count += count
        self.places = (self.places + places)[:MOST_PLACES]

    def are(self, noun: str) -> str:
        """Return the beginning of a sentence about the records, as "1 example is" or "2 examples are"."""
        return f"1 {noun} is" if self.count == 1 else f"{self.count:,} {noun}s are"

    @property
    def where(self) -> str:
        """The end of a sentence about the records, with a line for each place."""
        if not self.places:
            return "."
        more = [f"and {self.count - len(self.places):,} more"] if self.count > len(self.places) else []
        return ":" + "".join(f"\n  {line}" for line in self.places + more)


@dataclass
class Omissions:
    """The records that have been passed over while reading. Unless `skips_bad`, a bad one raises."""

    skips_bad: bool
    bad: Tally = field(default_factory=Tally)
    blank: Tally = field(default_factory=Tally)
    # Columns that had a value in some record, which nothing read.
    unread_columns: list[str] = field(default_factory=list)

    def found_unread(self, columns: list[str]) -> None:
        """Add the columns that nothing read of one record to `unread_columns`."""
        for column in columns:
            if column not in self.unread_columns and len(self.unread_columns) < _MOST_COLUMNS:
                self.unread_columns.append(column)

    def found_bad(self, location: str, cause: str) -> None:
        """Count a record that can't be made an example, or raise `DataError` for it."""
        place = f"{location}: {cause}"
        if not self.skips_bad:
            raise bad_record_error(place)
        self.bad.add(place)

    def found_empty_file(self, name: str) -> None:
        """Count a file without text among others, as after a failed download, as a bad record."""
        self.found_bad(name, "this file has no text. If it should, copy or make it again.")


def bad_record_error(place: str) -> DataError:
    """Return the error for a bad record, given its place with the cause."""
    return DataError(f"{place} To leave out such records and have them counted, set `on_bad: skip`.")
