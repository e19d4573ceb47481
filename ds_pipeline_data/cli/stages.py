"""For `plan` and `check`: each stage's layers, its share of the work, and its memory."""

import dataclasses
import itertools
from typing import Any

from rich.console import RenderableType

from ..models import SplitModel
from ..models.planning.layer_memory import UnplannableError
from ..models.planning.planner import Layout, Planner
from ..train.engine import engine_settings
from ..train.job.job import Job
from ..train.job.workload import workload_of
from ..train.planning import RunPlanner
from .output import Report, plain, table

_MEMORY_COLUMNS = {
    "weights": "weight_memory",
    "gradients": "gradient_memory",
    "optimizer": "optimizer_memory",
    "activations": "activation_memory",
    "peak": "peak_memory",
    "host": "host_memory",
}


def stage_facts(planner: Planner, layout: Layout, saves_in_background: bool) -> list[dict[str, Any]]:
    """Return each stage's entry in the JSON output. Layers are the decoder's, counted from 0, and sizes are bytes."""
    return [
        {
            **facts,
            **dataclasses.asdict(planner.memory(layout, stage)),
            "host_memory": planner.host_memory(layout, stage, saves_in_background),
        }
        for stage, facts in enumerate(_facts_without_activations(planner, layout))
    ]


def _facts_without_activations(planner: Planner, layout: Layout) -> list[dict[str, Any]]:
    work = planner.time(layout).work
    firsts = list(itertools.accumulate(layout.layers, initial=0))
    stages = []
    for stage in range(layout.stages):
        weights = planner.weights(layout, stage)
        state = planner.state(layout, stage)
        gradients = state.lasting_gradients + sum(weights.trained) * state.gradient_bytes
        stages.append(
            {
                "first_layer": firsts[stage],
                "last_layer": firsts[stage + 1] - 1,
                "recomputed_layers": layout.recomputed[stage],
                "work_share": work[stage] / sum(work),
                "weight_bytes": weights.size,
                "training_bytes": round(weights.size + gradients + state.optimizer),
            }
        )
    return stages


def stage_table(title: str, stages: list[dict[str, Any]]) -> RenderableType:
    """Return the table of what `stage_facts` gives."""
    rows = [
        [
            *(number, f"{stage['first_layer']} to {stage['last_layer']}", stage["recomputed_layers"]),
            f"{stage['work_share']:.1%}",
            *(in_units(stage[key]) if key in stage else None for key in _MEMORY_COLUMNS.values()),
        ]
        for number, stage in enumerate(stages)
    ]
    return table(title, ["stage", "layers", "recomputed", "work", *_MEMORY_COLUMNS], rows)


def in_units(size: float) -> str:
    """Return a number of bytes in decimal megabytes or gigabytes."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def describe_stages(job: Job, model: SplitModel) -> Report:
    """For `check`: describe the stages into which a launch of one replica would divide `model`, which is the job's."""
    config = job.config
    planner = RunPlanner(job, model, engine_settings(job, micro_batches=1), workload_of(job))
    note = (
        f"This is one replica, with rows of {planner.row_length:,} tokens. `ds-pipeline-data plan` says whether it "
        "fits your GPUs.\n"
    )
    try:
        stages = stage_facts(planner, planner.fitted_layout(1, memory=None), config.checkpoint.background)
    except UnplannableError as error:
        if config.model.activation_checkpointing == "auto":
            raise
        stages = _facts_without_activations(planner, planner.layout(1))
        note = f"There is no peak here: {error}\n"
    return Report({"stages": stages}, [stage_table(f"The stages, by {config.model.partition}", stages), plain(note)])
