"""The progress bar of a training run."""

import sys

from tqdm import tqdm

from .metrics import StepMetrics

_SECONDS_BETWEEN_TERMINAL_UPDATES = 0.2
# A log file gets a line now and then, not five a second.
_SECONDS_BETWEEN_LOG_UPDATES = 10


def open_progress_bar(done: int, total: int | None, *, visible: bool) -> tqdm:
    """A bar that starts at `done` steps; only a count if the total isn't known, and nothing if no step is left."""
    is_finished = total is not None and done >= total
    interval = _SECONDS_BETWEEN_TERMINAL_UPDATES if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_UPDATES
    bar_format = "step {n}/{total} |{bar:16}| {remaining} left{postfix}" if total else "step {n}{postfix}"
    return tqdm(
        initial=done, total=total, disable=not visible or is_finished, mininterval=interval, bar_format=bar_format
    )


def show_step(bar: tqdm, metrics: StepMetrics) -> None:
    """Advance the bar by one step, with that step's figures beside it."""
    figures = "epoch {epoch}, loss {loss:.4f}, {tokens_per_second:,.0f} tokens/s, data wait {data_wait_share:.0%}"
    bar.set_postfix_str(figures.format(**metrics), refresh=False)
    bar.update()
