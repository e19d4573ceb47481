"""The memory and the time of a language model's head and loss, in chunks and whole."""

import statistics

import local_ranks
import torch

import ds_pipeline_data as dpd

from .measure import Times, interleaved, peak_memory, report, reset_peak_memory

TOKENS = 2048
VOCABULARY = 128_256
WIDTHS = (512, 2048)


def _measured(width: int, tokens: int, rounds: int) -> tuple[Times, Times]:
    """Return the seconds and the peak bytes of a forward and a backward pass. Every position is trained on."""
    head = torch.nn.Linear(width, VOCABULARY, bias=False)
    hidden = torch.randn(1, tokens, width, requires_grad=True)
    labels = torch.randint(VOCABULARY, (1, tokens)), torch.tensor(1 / tokens)
    peaks: Times = {"whole": [], "chunked": []}

    def run(name: str) -> None:
        before = reset_peak_memory()
        logits = head(hidden) if name == "whole" else dpd.deferred_logits(hidden, head.weight)
        # The engine, too, holds the last layer's output until the backward pass is over.
        dpd.causal_lm_loss(logits, labels).backward()
        peaks[name].append(peak_memory() - before)

    contenders = {"whole": lambda: run("whole"), "chunked": lambda: run("chunked")}
    return interleaved(contenders, rounds, head.zero_grad, warm_up=0), peaks


def memory_and_time(quick: bool) -> None:
    for width in (16,) if quick else WIDTHS:
        times, peaks = local_ranks.run(1, _measured, width, 256 if quick else TOKENS, 2 if quick else 3)[0]
        megabytes = {name: statistics.median(sizes) / 1e6 for name, sizes in peaks.items()}
        note = f"{megabytes['chunked']:,.0f} MB against {megabytes['whole']:,.0f}"
        report(f"head of width {width}, peak memory: chunked / whole", peaks["chunked"], peaks["whole"], note)
        note = f"whole {statistics.median(times['whole']):.1f} s"
        report(f"head of width {width}, time: chunked / whole", times["chunked"], times["whole"], note)
