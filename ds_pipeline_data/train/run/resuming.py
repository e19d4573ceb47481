"""Bringing a launch to where its run is, with the file's settings in force."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

import ds_pipeline_data as dpd

from ...distributed.job import on_rank_zero
from ...errors import Conflict
from ...log import log
from ...state.codec import decode_state
from ...state.lookup import dataset_lengths, sample_position
from ...state.records import MixtureState
from ..config.changes import Change
from ..config.environment import environment_digests
from ..config.keys import OnResume
from ..config.schema import Config
from ..config.settings import settings_of
from ..job.job import Job
from ..optimizers import group_settings, put_in_force
from ..schedule import BatchSizes, RunPlan, as_written, plan_run
from .adapter_settings import lora_in_force
from .best import makes_incomparable
from .continuity import changes_since, check_can_resume, note_restored_theta, note_unchecked_tokenizer
from .divergence import Health
from .file_marks import base_config, marks_of, names_of_files
from .folder import RunFolder
from .launches import Launch
from .record import RunRecord
from .starting_point import find_starting_point, folder_and_tag

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine


@dataclass(frozen=True)
class Beginning:
    """Where a launch stands before its first step. It is the same on every rank.

    Attributes:
        health: What the checkpoint knew of the steps so far.
        record: What the checkpoints to come will record of the run.
        last_step: The run's last step, if it is known.
        evaluates: Whether `eval.at_start` asks for an evaluation now.
        has_borrowed_weights: Whether they are from another run, so that this one has yet to save them.
    """

    health: Health
    record: RunRecord
    last_step: int | None
    evaluates: bool
    has_borrowed_weights: bool


def begin(
    job: Job, engine: PipelineEngine, data: dpd.PipelineData, folder: RunFolder, start: dpd.Checkpoint | None
) -> Beginning:
    """Load the latest checkpoint, if any. The folder is written only afterwards, so a refusal leaves it as it was.

    `start` is what `checkpoint.start_from` leads to, if that is settled already. Its run may have saved again since.
    """
    config = job.config
    own_settings = group_settings(engine)
    with _without_scheduler(engine):
        client_state = _load(job, data, folder)
    step = engine.global_steps
    saved = None
    has_borrowed_weights = False
    if client_state is None:
        other = start or on_rank_zero(lambda: find_starting_point(job))
        has_borrowed_weights = other is not None
        if other is not None:
            take_weights(job, data, other)
    else:
        saved = on_rank_zero(lambda: _checked_record(job, folder, step))
    _plan_skips(config, data, saved, step)

    # The state is kept for looking up a step's rows, which can't be done for a stream. All ranks must ask for it.
    state = None if config.data.has_streams else data.state_dict()
    changes = [] if saved is None else changes_since(saved.launch, job)
    record = on_rank_zero(lambda: _record_from_here(job, saved, changes, step, engine.dp_world_size))
    plan = _plan(job, record, state, step)
    put_in_force(engine, own_settings, None if "scheduler" in config.deepspeed else plan.schedule)

    on_rank_zero(lambda: folder.begin(dataclasses.replace(record.launch, data_state=state), config))
    if engine.global_rank == 0:
        for change in changes:
            log.info("From step %d on: %s.", step + 1, change)

    health = Health(last_sound_step=step)
    if client_state is not None and "health" in client_state:
        health = Health(**client_state["health"])
    evaluates = config.eval.at_start and (step == 0 or any(change.key == "eval.at_start" for change in changes))
    return Beginning(health, record, plan.last_step, evaluates, has_borrowed_weights)


@contextmanager
def _without_scheduler(engine: PipelineEngine) -> Iterator[None]:
    """Hide the scheduler from a load, so that it stays unstepped for `put_in_force`."""
    scheduler, engine.lr_scheduler = engine.lr_scheduler, None
    try:
        yield
    finally:
        engine.lr_scheduler = scheduler


def _load(job: Job, data: dpd.PipelineData, folder: RunFolder) -> dict[str, Any] | None:
    """Load the latest checkpoint, and return its client state; or None if the run is new."""
    try:
        return data.load_checkpoint(
            folder.checkpoints,
            missing_ok=True,
            on_mismatch=job.config.checkpoint.on_mismatch,
            # The schedule is the file's. All that it takes from the checkpoint is the count of steps.
            load_lr_scheduler_states=False,
        )
    except dpd.ResumeError as error:
        note = on_rank_zero(partial(_note_on_failed_load, job, folder, error.conflict))
        raise dpd.ResumeError(f"{error}{note}") from error.__cause__


def _note_on_failed_load(job: Job, folder: RunFolder, conflict: Conflict | None) -> str:
    """Return lines for a refused load that name the keys which differ, and give its remedies as keys."""
    latest = folder.latest_checkpoint()
    if latest is None:
        return ""
    changes = changes_since(folder.resumed_record(latest, job.config).launch, job)
    lines = []
    if conflict is Conflict.DATA:
        changes = [change for change in changes if change.rule is OnResume.DATA]
        lines.append("In the YAML file, on_mismatch is checkpoint.on_mismatch.")
    if conflict is Conflict.MODEL:
        lines.append(
            "The YAML run has no such argument. Put the model back; or, to train this one, set another output_dir."
        )
    if conflict is Conflict.OPTIMIZER:
        lines.append(f"To start the optimizer afresh, set another output_dir, and checkpoint.start_from={latest.path}.")
    lines += [f"{change}." for change in changes]
    return "".join(f"\n  {line}" for line in lines)


def take_weights(job: Job, data: dpd.PipelineData, checkpoint: dpd.Checkpoint) -> None:
    """Load the checkpoint that `checkpoint.start_from` leads to. Call it on every rank."""
    location, tag = folder_and_tag(checkpoint)
    try:
        data.start_from(location, tag=tag, with_optimizer=job.config.checkpoint.start_with_optimizer)
    except dpd.ResumeError as error:
        remedy = "In the YAML run, the model section must describe that run's model."
        if error.conflict is Conflict.MODEL:
            remedy += " To add, drop or quantize adapters, export that run as a whole model, and give it as model.name."
        if error.conflict is Conflict.OPTIMIZER:
            remedy = "To start the optimizer afresh, set checkpoint.start_with_optimizer=false."
        raise dpd.ResumeError(f"checkpoint.start_from: {error}\n  {remedy}") from error.__cause__


def _checked_record(job: Job, folder: RunFolder, step: int) -> RunRecord:
    """Return the loaded checkpoint's record. After damage, that isn't the checkpoint which was checked beforehand."""
    checkpoint = next(found for found in reversed(dpd.list_checkpoints(folder.checkpoints)) if found.step == step)
    record = folder.resumed_record(checkpoint, job.config)
    check_can_resume(record.launch, job, str(checkpoint.path))
    note_unchecked_tokenizer(record.launch, job)
    note_restored_theta(record.launch, job)
    return record


def _plan_skips(config: Config, data: dpd.PipelineData, saved: RunRecord | None, step: int) -> None:
    """Make the skips to come those of the file. Those that are past can't be undone, so they join the config's."""
    data.cancel_skips()
    for first, last in config.data.skip_steps:
        try:
            data.skip_steps(first, last)
        except dpd.DataError as error:
            raise dpd.DataError(f"data.skip_steps has [{first}, {last}], but {error}") from None
    saved_skips = [] if saved is None else saved.launch.settings["data"]["skip_steps"]
    past = [skip for skip in saved_skips if skip[0] <= step and skip not in config.data.skip_steps]
    if past:
        config.data.skip_steps = sorted([*past, *config.data.skip_steps])
        on_rank_zero(lambda: log.info("data.skip_steps keeps %s, since those steps have been taken.", past))


def _record_from_here(job: Job, saved: RunRecord | None, changes: list[Change], step: int, replicas: int) -> RunRecord:
    """Return the record of this launch, with what the run has gathered before it."""
    config = job.config
    earlier_sizes = BatchSizes(()) if saved is None else saved.launch.batch_sizes
    earlier_stop_tokens = [] if saved is None else saved.launch.stop_tokens or []
    launch = Launch(
        step=step,
        settings=settings_of(config),
        working_directory=os.getcwd(),
        replicas=replicas,
        batch_sizes=earlier_sizes.going_on(step, config.train.global_batch_size),
        chat_template=None if job.tokenizer is None else job.tokenizer.chat_template,
        end_token=None if job.tokenizer is None else job.tokenizer.eos_token,
        stop_tokens=list(dict.fromkeys([*earlier_stop_tokens, *job.stop_tokens()])),
        vocabulary=job.vocabulary,
        splitting=job.splitting,
        environment=environment_digests(config),
        base_config=base_config(config.model.name),
        marks={key: marks_of(key, name) for key, name in names_of_files(config).items()},
        lora=lora_in_force(config.model),
        corpus_defaults=job.corpus_defaults,
        reference_model=job.reference_model,
    )
    if saved is None:
        return RunRecord(launch)

    best = saved.best
    causes = [change.key for change in changes if best is not None and makes_incomparable(change, best.figure)]
    if best is not None and causes:
        log.warning("Step %d no longer counts as the best, since %s has changed.", best.step, causes[0])
        return RunRecord(launch, saved.total_tokens)
    return RunRecord(launch, saved.total_tokens, best, saved.evaluations_since_best)


def _plan(job: Job, record: RunRecord, state: dict[str, Any] | None, step: int) -> RunPlan:
    train = job.config.train
    epoch_steps = job.epoch_steps()
    epoch_rows = None if epoch_steps is None else epoch_steps * train.global_batch_size
    epochs_done = None
    if state is not None:
        source = decode_state(state).source
        position = sample_position(source)
        if position is not None:
            epochs_done = Fraction(position, dataset_lengths(source)[""])
        elif isinstance(source, MixtureState) and source.epochs is not None and train.epochs and epoch_rows:
            # Counted back from the end, since a mixture's epochs differ by a few picks.
            picks_left = source.epochs.picks_until(as_written(train.epochs)) - source.picks
            pick_rows = train.global_batch_size if source.per_step else train.micro_batch_size
            epochs_done = as_written(train.epochs) - picks_left * pick_rows / epoch_rows
    skips = job.config.data.skip_steps
    return plan_run(train, record.launch.batch_sizes, skips, step=step, epoch_rows=epoch_rows, epochs_done=epochs_done)
