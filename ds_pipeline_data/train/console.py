"""What a training run shows of its progress, and what other libraries may show beside it."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..progress_bar import ProgressBar, can_redraw
from .run.metrics import StepMetrics

# By the metric that each shows. A run that counts no tokens lacks some.
_FIGURES = {
    "epoch": "epoch {}",
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.2f}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "pairs_per_second": "{:,.1f} pairs/s",
    "data_wait_share": "data wait {:.0%}",
}


def open_progress_bar(done: int, total: int | None, *, visible: bool) -> ProgressBar:
    """Return a bar that starts at `done` steps. Without a total it is a count, and with no step left it is hidden."""
    is_finished = total is not None and done >= total
    layout = "step {n}/{total} |{bar:16}| {remaining} left{postfix}" if total else "step {n}{postfix}"
    return ProgressBar(layout, total=total, done=done, visible=visible and not is_finished, is_record=True)


def show_step(bar: ProgressBar, metrics: StepMetrics) -> None:
    """Advance the bar by one step, with that step's figures beside it."""
    figures = [layout.format(metrics.get(name)) for name, layout in _FIGURES.items() if metrics.get(name) is not None]
    bar.update(note=", ".join(figures))


@contextmanager
def without_layer_list() -> Iterator[None]:
    """Keep DeepSpeed from printing its topology and every layer as a `PipelineModule` is built.

    It has no setting for that, and redirecting the standard output would swallow what the user's factory prints.
    """
    modules = [importlib.import_module(f"deepspeed.runtime.pipe.{name}") for name in ("module", "topology")]
    for module in modules:
        vars(module)["print"] = lambda *_, **__: None
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["print"]


def keep_output_plain() -> None:
    """Turn off the bars of Hugging Face's libraries, if the standard error is a file or a pipe.

    That holds for the whole process, so only a program's entry point calls it.
    """
    if can_redraw():
        return
    # Each library reads its variable as it is imported, which takes seconds and may not be needed at all.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if "huggingface_hub" in sys.modules:
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
    if "datasets" in sys.modules:
        sys.modules["datasets"].disable_progress_bars()
    if "transformers" in sys.modules:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
