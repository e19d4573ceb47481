"""What a command found, for a person or as JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text


@dataclass
class Report:
    """A command's result in both forms. Commands print nothing themselves."""

    # Printed under `--json`. Scripts depend on its keys. A value may be an iterator, which is printed as a list.
    facts: dict[str, Any]
    # Printed otherwise, one after another.
    display: list[RenderableType]
    exit_code: int = 0


def write_json(facts: Mapping[str, Any], file: TextIO) -> None:
    """Write a report's facts as one JSON object. An iterator among them is written an item at a time."""
    file.write("{")
    for position, (name, value) in enumerate(facts.items()):
        file.write(f"{',' if position else ''}\n {json.dumps(name)}: ")
        if isinstance(value, Iterator):
            file.write("[")
            file.writelines(f"{',' if index else ''}\n  {json.dumps(item)}" for index, item in enumerate(value))
            file.write("\n ]")
        else:
            file.write(json.dumps(value, indent=1).replace("\n", "\n "))
    file.write("\n}\n")


def plain(text: str, style: str = "") -> Text:
    """Return a user's text, with nothing in it that a terminal or rich would act on."""
    return Text("".join(map(_printable, text)), style)


def _printable(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    # Its escape, without the quotes.
    return ascii(character)[1:-1]


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table in which whole numbers get thousands separators, None is a dash, and long cells wrap."""
    result = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for heading in headings:
        result.add_column(plain(heading), overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(value: object) -> Text:
    if value is None:
        return plain("-")
    # Not `isinstance`, which a bool passes too.
    if type(value) is int:
        return plain(f"{value:,}")
    return plain(str(value))
