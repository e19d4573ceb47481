"""Making a past or future step's micro-batches again, in one process."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import ds_pipeline_data as dpd

from ..state import lookup
from ..state.codec import decode_state, encode_state
from ..state.run import DataState, skips_due_by
from ..train.job.job import Job
from ..train.run.launches import Launch


@dataclass(frozen=True)
class ReplayedStep:
    """What the data gives for a step now.

    Attributes:
        micro_batches: All replicas' `(inputs, labels)` pairs.
        digest: As in `Step`.
        rows: None if the source orders itself, so that its rows have no numbers.
    """

    micro_batches: list[Any]
    digest: str
    rows: list[lookup.Row] | None


def replay_step(
    job: Job, launch: Launch, checkpoints: list[dpd.Checkpoint], step: int, *, is_trained: bool
) -> ReplayedStep:
    """Read a step again: at once where its place can be computed, and else from a saved place before it.

    Args:
        job: The launch's job.
        launch: The launch that the step belongs to.
        checkpoints: The run's checkpoints.
        step: The step's number.
        is_trained: Whether the run has taken the step. If not, it follows from the last checkpoint, as at a resume.

    Raises:
        DataError: If the data can't be read, or can't be brought to that step.
    """
    assert launch.data_state is not None
    first = launch.data_state
    if not is_trained and not job.config.data.has_factories:
        first = _as_resumed(job, _last_saved(first, checkpoints, step))
    state = _nearest_state(first, checkpoints, step)
    item = job.config.data.item
    if item == "replica_step" or (item == "step" and lookup.has_steps_in_turn(state.source)):
        return _replay(job, state, step, turns=launch.replicas)
    try:
        return _replay(job, state, step, turns=1)
    except dpd.DataError as error:
        if item != "step" or launch.replicas == 1:
            raise
        # The loader's items may each be one replica's step, and not all replicas'.
        try:
            return _replay(job, state, step, turns=launch.replicas)
        except dpd.DataError:
            raise error from None


def _nearest_state(first: dict[str, Any], checkpoints: list[dpd.Checkpoint], step: int) -> DataState:
    """Return the state from which the least has to be read, up to the step."""
    state = decode_state(first)
    run = state.run
    if lookup.is_seekable(state.source) and not _has_function_states(state):
        entry = run.history[-1]
        source = entry.source_before(step, run.skipped_steps)
        for skip in skips_due_by(step, run.skipped_steps):
            run = run.with_skip_done(skip)
        return DataState(replace(run, step=step - 1).with_history(source, entry.size), source)
    return decode_state(_last_saved(first, checkpoints, step))


def _last_saved(first: dict[str, Any], checkpoints: list[dpd.Checkpoint], step: int) -> dict[str, Any]:
    """Return the data state of the last valid checkpoint between `first` and the step, or else `first`."""
    between = [found for found in checkpoints if first["step"] < (found.step or 0) < step and found.problem() is None]
    return max(between, key=lambda found: found.sequence).data_state() if between else first


def _as_resumed(job: Job, state: dict[str, Any]) -> dict[str, Any]:
    """Return a state as a resume would have it, which moves the position among rows that have been corrected."""
    train = job.config.train
    count = train.global_batch_size // train.micro_batch_size
    with closing(dpd.Rehearsal(job.source(), train.micro_batch_size, count, **_options(job))) as rehearsal:
        rehearsal.load_state_dict(state)
        return rehearsal.state_dict()


def _options(job: Job) -> dict[str, Any]:
    # Regrouped, the rows would no longer be in the order of their numbers.
    return {**job.training_options(), "dynamic_shape": job.config.model.factory is not None, "regroup": False}


def _has_function_states(state: DataState) -> bool:
    """Return True if the state includes a collator's, which follows only from reading all that came before."""
    return state.source != lookup.without_function_states(state.source)


def _replay(job: Job, state: DataState, step: int, turns: int) -> ReplayedStep:
    """Read on from `state` to a step. Each of the run's steps is `turns` steps of the rehearsal."""
    train = job.config.train
    run = state.run
    last = run.step + (step - run.step) * turns
    # A step that is skipped stands for as many.
    skips = []
    for skip in run.skipped_steps:
        if not skip.done:
            first = run.step + (skip.first - 1 - run.step) * turns + 1
            skips.append(skip._replace(first=first, last=first + skip.steps * turns - 1))
    state = replace(state, run=replace(run, skipped_steps=tuple(skips)))

    count = train.global_batch_size // train.micro_batch_size // turns
    micro_batches = []
    digest = 0
    with closing(dpd.Rehearsal(job.source(), train.micro_batch_size, count, **_options(job))) as rehearsal:
        if turns > 1 and rehearsal.depends_on_step:
            raise dpd.DataError(
                f"step {step} can't be shown: each replica had steps of its own, which one process can read only under "
                "other step numbers, and this data depends on those. Use dpd.rows_of_step on a checkpoint's data state."
            )
        rehearsal.load_state_dict(encode_state(state))
        for made, pairs in rehearsal.steps(max_steps=last):
            if made.number > last - turns:
                assert made.digest is not None
                micro_batches += pairs
                digest += int(made.digest, 16)
        after = decode_state(rehearsal.state_dict())
    rows = None
    if lookup.is_seekable(after.source):
        rows = [row for number in range(last - turns + 1, last + 1) for row in after.rows_of_step(number)]
    return ReplayedStep(micro_batches, f"{digest % 2**64:016x}", rows)
