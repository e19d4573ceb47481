"""`plan`: whether a config fits some GPUs, and the best layouts that do. It needs no GPU, no weights and no data."""

import shlex
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType

from ..errors import DataError
from ..models import SplitModel, Workload, split_model
from ..models.planning.planner import Layout
from ..models.planning.search import best_layouts
from ..models.recomputed_layers import shares_for
from ..models.split.attention import check_known, for_trial
from ..train.config.checks import accumulation_steps
from ..train.config.errors import ConfigError
from ..train.config.loading import NOT_GIVEN, load_config
from ..train.config.references import complete_python_path
from ..train.config.schema import Config, size_in_bytes
from ..train.engine import engine_settings
from ..train.job.job import Job
from ..train.job.packing import split_for_packing
from ..train.job.workload import workload_at, workload_of
from ..train.objectives.protocol import unit_of
from ..train.planning import MARGIN, RunPlanner, usable
from .output import Report, plain
from .stages import in_units, stage_facts, stage_table

_MOST_LAYOUTS = 4


def plan(
    path: str, overrides: Sequence[str], gpus: int | None, gpu_memory: str | None, row_length: int | None
) -> Report:
    """Predict a config's stages on `gpus` devices of `gpu_memory` each. The exit code is 1 unless they fit.

    `row_length` is the longest row of a factory's data.
    """
    try:
        return _plan(path, overrides, gpus, gpu_memory, row_length)
    except DataError as error:
        # So that a script can tell a config that can't be planned from one that doesn't fit.
        raise ConfigError(str(error)) from None


def _plan(
    path: str, overrides: Sequence[str], gpus: int | None, gpu_memory: str | None, row_length: int | None
) -> Report:
    config = load_config(path, overrides, needs_paths=False)
    complete_python_path(config, path)
    memory = _memory(gpu_memory or config.model.gpu_memory)
    gpus = gpus or config.model.stages
    _check_plannable(config, gpus, row_length)

    job = Job(config)
    settings = engine_settings(job, micro_batches=1)
    model, workload, notes = _model_and_rows(job, row_length)
    longest = max(row_length or 0, config.data.sequence_length if config.corpora else 0)
    planner = RunPlanner(job, model, settings, workload, longest)
    given = planner.fitted_layout(gpus // config.model.stages, memory)
    stages = stage_facts(planner, given, config.checkpoint.background)
    peak = max(stage["peak_memory"] for stage in stages)
    too_large = [stage for stage in range(given.stages) if planner.excess_elements(given, stage)]
    if too_large:
        notes.append(
            f"The stages {too_large} don't fit {config.train.optimizer}, which steps at most {planner.most_elements:,} "
            "elements on a rank. Use more stages or replicas, or train.optimizer=adamw."
        )
    fits = peak <= usable(memory) and not too_large
    time = planner.time(given)

    schedules = [given.schedule]
    if config.why_no_zero_bubble is None:
        schedules = list(dict.fromkeys([given.schedule, "1f1b", "zero_bubble"]))
    may_shard = config.train.optimizer == "adamw" and "optimizer" not in config.deepspeed
    others = [
        layout for layout in best_layouts(planner, given, usable(memory), schedules, may_shard) if layout != given
    ]
    layouts = [_layout_facts(planner, config, layout, time.duration) for layout in others[:_MOST_LAYOUTS]]

    facts = {
        "fits": fits,
        "gpus": gpus,
        "gpu_memory": memory,
        "margin": MARGIN,
        "replicas": given.replicas,
        "micro_batches": given.micro_batches,
        "row_length": planner.row_length,
        "idle_share": time.idle_share,
        "stages": stages,
        "layouts": layouts,
        "notes": notes,
    }
    title = (
        f"{given.stages} x {given.replicas} (stages x replicas), with micro-batches of {given.micro_batch_size} x "
        f"{'2 x ' if workload.pairs else ''}{planner.row_length:,} tokens, {given.micro_batches} to a step"
    )
    display: list[RenderableType] = [
        plain(
            f"The config {'fits' if fits else 'does NOT fit'} {gpus} GPUs of {in_units(memory)}. Its fullest stage "
            f"needs {in_units(peak)}, and {in_units(usable(memory))} are usable.\n",
            "bold",
        ),
        stage_table(title, stages),
        plain(
            f"The stages are idle for {time.idle_share:.0%} of the passes' time. {MARGIN:.0%} of a GPU is kept as a "
            "margin for the CUDA context, NCCL and fragmentation. The host's memory is for each rank's background "
            "saves and offloading."
        ),
        *map(plain, notes),
        *_show_layouts(layouts, fits),
    ]
    return Report(facts, display, exit_code=0 if fits else 1)


def _memory(text: str | None) -> int:
    if text is None:
        raise ConfigError("plan needs the memory of one GPU. Pass it, as in --gpu-memory 24GB.")
    try:
        return size_in_bytes(text)
    except ValueError as error:
        raise ConfigError(f"--gpu-memory is {text!r}. {error}.") from None


def _check_plannable(config: Config, gpus: int, row_length: int | None) -> None:
    if config.model.factory is not None:
        raise ConfigError(
            f"model.factory is {config.model.factory!r}, and plan can build only transformers' models without their "
            "weights. Train a few steps, and read peak_memory in the metrics."
        )
    if config.data.has_factories and row_length is None:
        raise ConfigError("a source has a factory, whose rows may have any length. Pass the longest as --row-length.")
    if row_length is not None and not config.data.has_factories:
        raise ConfigError(
            f"--row-length is for a factory's data. For a corpus, pass data.sequence_length={row_length}."
        )
    try:
        accumulation_steps(config, gpus)
    except DataError as error:
        raise ConfigError(f"{error} The number of ranks is set by --gpus.") from None


def _model_and_rows(job: Job, row_length: int | None) -> tuple[SplitModel, Workload, list[str]]:
    """Return the model as a launch would split it and its usual row; and notes on what had to be assumed for them."""
    config = job.config
    if config.model.attention is not None:
        check_known(config.model.attention, job.model_config)
    attention = for_trial(config.model.attention)
    full_rows = workload_at(job, row_length or config.data.sequence_length)
    notes = [
        "Compiled layers are counted as they are without compiling, which usually takes more."
    ] * config.model.compile

    problem = _why_no_data(job)
    if problem is None:
        # Only that partition depends on the corpora's counts, for which they may have to be prepared.
        needs_counts = config.model.partition == "compute" and not config.data.has_factories
        return job.split_with(attention), workload_of(job) if needs_counts else full_rows, notes

    model = None
    may_pack = unit_of(job.objective) == "tokens"
    if may_pack and any(spec.packing in (None, "best_fit") for spec in config.corpora.values()):
        packed = split_for_packing(job.training_config, config.data, attention)
        model = packed if isinstance(packed, SplitModel) else None
    rows = "full, and packed with several examples" if model is not None else "full"
    notes.append(f"The data wasn't read, so its rows are taken to be {rows}: {problem}")
    if config.model.partition == "compute":
        notes.append("With the data, model.partition=compute may divide the layers otherwise. A list holds them.")
    return model or split_model(job.training_config, documents_per_row=1, attention=attention), full_rows, notes


def _why_no_data(job: Job) -> str | None:
    """Return why the shape of some corpus's records can't be told on this host, or None."""
    missing = [path for path, spec in job.config.corpora.items() if spec.path == NOT_GIVEN]
    if missing:
        return f"{missing[0]}.path isn't given."
    # First, so that what is wrong with the model isn't taken for missing data.
    _ = job.training_config
    try:
        for spec in [*job.source_specs.values(), *job.evaluation_specs.values()]:
            job.record_kind(spec)
    except DataError as error:
        return str(error)
    return None


def _layout_facts(planner: RunPlanner, config: Config, layout: Layout, given_duration: float) -> dict[str, Any]:
    time = planner.time(layout)
    return {
        "stages": layout.stages,
        "replicas": layout.replicas,
        "peak_memory": max(planner.memory(layout, stage).peak_memory for stage in range(layout.stages)),
        "idle_share": time.idle_share,
        "relative_time": time.duration / given_duration,
        "overrides": _overrides(config, layout, planner.setup.zero_stage),
    }


def _overrides(config: Config, layout: Layout, zero_stage: int) -> list[str]:
    """Return the `key=value` words that turn the config into this layout."""

    def listed(values: Sequence[float]) -> str:
        return f"[{','.join(f'{value:g}' for value in values)}]"

    recomputed = listed(shares_for(layout.recomputed, layout.layers))
    if not any(layout.recomputed) or layout.recomputed == layout.layers:
        recomputed = "true" if any(layout.recomputed) else "false"
    words = [
        f"model.stages={layout.stages}",
        f"model.partition={listed(layout.layers)}",
        f"model.activation_checkpointing={recomputed}",
    ]
    if config.model.gpu_memory is not None:
        words.append("model.gpu_memory=null")
    if config.checkpoint_interval:
        words.append("deepspeed.pipeline.activation_checkpoint_interval=0")
    if layout.micro_batch_size != config.train.micro_batch_size:
        words.append(f"train.micro_batch_size={layout.micro_batch_size}")
    if layout.schedule != config.train.pipeline_schedule:
        words.append(f"train.pipeline_schedule={layout.schedule}")
    if layout.zero_stage != zero_stage:
        words.append(f"deepspeed.zero_optimization.stage={layout.zero_stage}")
    return words


def _show_layouts(layouts: list[dict[str, Any]], fits: bool) -> list[RenderableType]:
    if not layouts and fits:
        return [plain("\nNo other layout is quicker and fits.")]
    if not layouts:
        return [
            plain(
                "\nNo layout fits. Use more GPUs or a shorter data.sequence_length; or less state, with bf16, "
                "train.optimizer=adamw_8bit, model.lora or model.quantize."
            )
        ]
    display: list[RenderableType] = [
        plain("\nThe quickest layouts that fit, leaving out the time for transfers", "bold")
    ]
    for layout in layouts:
        display.append(
            plain(
                f"{layout['stages']} x {layout['replicas']}: {layout['relative_time']:.2f} of the config's time, "
                f"{layout['idle_share']:.0%} idle, with a peak of {in_units(layout['peak_memory'])}"
            )
        )
        words = plain(f"  {shlex.join(layout['overrides'])}")
        # Overrides that are folded can't be pasted.
        words.no_wrap = True
        words.overflow = "ignore"
        display.append(words)
    return display
