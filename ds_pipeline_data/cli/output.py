"""What a command found, for a person or as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

# A character cell filled from below, by its number of eighths.
_BLOCKS = " ▁▂▃▄▅▆▇█"
_EIGHTHS = len(_BLOCKS) - 1
_LABEL_WIDTH = 8
_AXIS = " |"


@dataclass
class Report:
    """A command's result in both forms. Commands print nothing themselves."""

    # Printed under `--json`. Scripts depend on its keys.
    facts: dict[str, Any]
    # Printed otherwise, one after another.
    display: list[RenderableType]
    exit_code: int = 0


def plain(text: str, style: str = "") -> Text:
    """A user's text, with nothing in it that a terminal or rich would act on."""
    return Text("".join(map(_printable, text)), style)


def _printable(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    # Its escape, without the quotes.
    return ascii(character)[1:-1]


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table in which whole numbers get thousands separators, None is a dash, and long cells wrap."""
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


def curve(steps: Sequence[int], values: Sequence[float], width: int = 64, height: int = 10) -> Text:
    """A bar chart of one value for each step, at most `width` characters wide without its labels."""
    peaks = _column_peaks(values, width)
    low = min(peaks)
    high = max(peaks)
    value_range = (high - low) or 1
    # In eighths of a line. Even the lowest bar gets one, so that it can be seen.
    bars = [1 + round((peak - low) / value_range * (_EIGHTHS * height - 1)) for peak in peaks]
    labels = {0: f"{low:.3f}", height - 1: f"{high:.3f}"}
    lines = []
    for level in reversed(range(height)):
        label = labels.get(level, "").rjust(_LABEL_WIDTH)
        cells = [_block(bar - _EIGHTHS * level) for bar in bars]
        lines.append(label + _AXIS + "".join(cells))
    indent = " " * (_LABEL_WIDTH + len(_AXIS))
    first_step = f"step {steps[0]}"
    last_step = str(steps[-1]).rjust(len(peaks) - len(first_step))
    lines.append(indent + first_step + last_step)
    return Text("\n".join(lines))


def _column_peaks(values: Sequence[float], width: int) -> list[float]:
    """The highest of each column's values, so that a spike is never averaged away. Few values get several columns."""
    groups = min(width, len(values))
    columns_per_group = width // groups
    peaks = []
    for group in range(groups):
        start = len(values) * group // groups
        stop = len(values) * (group + 1) // groups
        peaks += [max(values[start:stop])] * columns_per_group
    return peaks


def _block(eighths: int) -> str:
    return _BLOCKS[max(0, min(_EIGHTHS, eighths))]
