"""Evaluating on one of a run's sets, with the user's metrics."""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING, Any, cast

import ds_pipeline_data as dpd

from ..distributed.job import from_every_rank
from ..errors import NoLossTermsError
from ..ratios import add_ratios
from .job.job import Job
from .objectives.causal_lm import is_cross_entropy
from .objectives.stage_loss import TermCounter
from .run.metrics import EvaluationMetrics, named_metrics

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# A little above this, `math.exp` overflows.
_MAX_LOSS_WITH_PERPLEXITY = 700


def evaluate_set(job: Job, engine: PipelineEngine, name: str, source: Any, **changed: Any) -> EvaluationMetrics:
    """Return a set's entry in metrics.jsonl, with the objective's and the user's metrics. Call it on every rank.

    Args:
        job: The run's.
        engine: The run's.
        name: The set's name.
        source: What `job.evaluation_sets()` has under it.
        **changed: Options of `evaluate`, in place of the config's.
    """
    options = {**job.evaluation_options(name), **changed}
    try:
        result = dpd.evaluate(engine, source, **options)
    finally:
        # Even after an error, or they would count for the next step.
        own_sums = engine.module.loss_fn.take_metrics() if job.config.model.factory is None else {}
    figures: dict[str, Any] = {"loss": result.loss, "perplexity": None, "samples": result.samples}
    # Of any other loss it would mean nothing.
    counts_tokens = isinstance(options["loss_terms"], TermCounter) or options["loss_terms"] is dpd.causal_lm_terms
    if is_cross_entropy(job.objective) and (job.config.model.factory is None or counts_tokens):
        figures["perplexity"] = math.exp(result.loss) if result.loss < _MAX_LOSS_WITH_PERPLEXITY else math.inf
    ratios = reduce(add_ratios, from_every_rank(lambda: own_sums))
    figures |= {metric: ratio.value for metric, ratio in ratios.items()}
    for metric, value in sorted(result.metrics.items()):
        if metric in figures:
            raise dpd.DataError(f"the metrics of {name} have one called {metric!r}, as the run's own is. Rename it.")
        figures[metric] = value
    return cast(EvaluationMetrics, figures)


def try_evaluation_sets(job: Job, engine: PipelineEngine) -> None:
    """Evaluate a micro-batch of each set that the user's code has a part in, so that a fault shows before training."""
    config = job.config
    if not config.python_path:
        return
    for name, source in job.evaluation_sets().items():
        options = job.evaluation_options(name)
        rows = math.lcm(config.train.micro_batch_size, options["group_rows"])
        try:
            evaluate_set(job, engine, name, source, max_samples=rows, progress=False)
        except NoLossTermsError:
            # The first rows may be all prompt.
            continue
        except dpd.DataError as error:
            raise dpd.DataError(
                f"the evaluation set {name}, whose options go in eval.sets.{name}.options: {error}"
            ) from None


def in_words(result: EvaluationMetrics) -> str:
    """Return a set's entry for the log."""
    figures = [f"loss {result['loss']:.4f}"]
    if result["perplexity"] is not None:
        figures.append(f"perplexity {result['perplexity']:.2f}")
    figures += [f"{name} {value:.4g}" for name, value in named_metrics(result).items()]
    return ", ".join(figures)


def monitor_events(name: str, result: EvaluationMetrics, samples: int) -> list[tuple[str, Any, int]]:
    """Return a set's entry for DeepSpeed's monitors, which count in samples trained on."""
    figures = {"loss": result["loss"], **named_metrics(result)}
    return [(f"Eval/{name}/{figure}", value, samples) for figure, value in figures.items()]
