"""A chart of one value for each step, for a terminal."""

from collections.abc import Sequence

from rich.text import Text

# A character cell filled from below, by its number of eighths.
_BLOCKS = " ▁▂▃▄▅▆▇█"
_EIGHTHS = len(_BLOCKS) - 1
_LABEL_WIDTH = 8
_AXIS = " |"
# Far more than a chart has columns, so that merging hardly moves a column's edges.
_MOST_PEAKS = 4096


class Curve:
    """Takes any number of values in constant memory, by keeping only the highest of each stretch of them.

    Attributes:
        count: How many values it has been given.
    """

    def __init__(self) -> None:
        self.count = 0
        self._first_step = 0
        self._last_step = 0
        self._peaks: list[float] = []
        self._values_per_peak = 1

    def add(self, step: int, value: float) -> None:
        """Take the next step's value."""
        if not self.count:
            self._first_step = step
        self._last_step = step
        if self.count % self._values_per_peak:
            self._peaks[-1] = max(self._peaks[-1], value)
        else:
            if len(self._peaks) == _MOST_PEAKS:
                self._peaks = list(map(max, self._peaks[::2], self._peaks[1::2]))
                self._values_per_peak *= 2
            self._peaks.append(value)
        self.count += 1

    def chart(self, width: int = 64, height: int = 10) -> Text:
        """Return a bar chart that is at most `width` characters wide without its labels. There must be a value."""
        peaks = _column_peaks(self._peaks, width)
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
        first_step = f"step {self._first_step}"
        last_step = str(self._last_step).rjust(len(peaks) - len(first_step))
        lines.append(indent + first_step + last_step)
        return Text("\n".join(lines))


def _column_peaks(values: Sequence[float], width: int) -> list[float]:
    """Return each column's highest value, so that a spike is never averaged away. Few values get several columns."""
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
