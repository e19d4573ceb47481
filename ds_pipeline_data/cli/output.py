"""What a command found, for a person or as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

_BLOCKS = " ▁▂▃▄▅▆▇█"


@dataclass
class Report:
    facts: dict[str, Any]
    display: list[Any]
    exit_code: int = 0


def plain(text: str, style: str = "") -> Text:
    """A user's text, with nothing in it that a terminal or rich would act on."""
    return Text("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), style)


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(
            *(plain(f"{cell:,}" if type(cell) is int else "-" if cell is None else str(cell)) for cell in row)
        )
    return result


def curve(steps: Sequence[int], values: Sequence[float], width: int = 64, height: int = 10) -> Text:
    """Each column shows the highest value of its steps, so that a spike is never averaged away."""
    columns = min(width, len(values))
    peaks = [max(values[len(values) * n // columns : len(values) * (n + 1) // columns]) for n in range(columns)]
    peaks = [peak for peak in peaks for _ in range(width // columns)]
    low, high = min(peaks), max(peaks)
    eighths = [1 + round((peak - low) / (high - low or 1) * (8 * height - 1)) for peak in peaks]
    lines = []
    for row in reversed(range(height)):
        label = f"{high:8.3f}" if row == height - 1 else f"{low:8.3f}" if row == 0 else " " * 8
        lines.append(f"{label} |" + "".join(_BLOCKS[max(0, min(8, level - 8 * row))] for level in eighths))
    first = f"step {steps[0]}"
    return Text("\n".join([*lines, " " * 10 + first + str(steps[-1]).rjust(len(peaks) - len(first))]))
