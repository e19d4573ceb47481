"""Scoring all pairs once with the model that a run begins with, so that it needs no second model as its reference.

Every launch builds that model before it loads a checkpoint. So one that finds pairs without scores, after a kill or
because its data has changed, can still score them.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sized
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset

import ds_pipeline_data as dpd

from ..corpus.packing.rows import PADDING, PAIR_ID
from ..distributed.job import from_every_rank, on_rank_zero
from ..log import log
from ..progress_bar import ProgressBar
from ..storage.checksums import checksum
from ..storage.locations import as_url
from .config.settings import settings_of
from .job.job import Job
from .objectives.outputs import Outputs
from .planning import engine_setup
from .run.file_marks import marks_of, names_of_files
from .run.folder import RunFolder
from .run.reference_files import ENTRY, ReferenceFile, ReferenceModel, is_same_model
from .run.resuming import take_weights
from .run.starting_point import checkpoint_at, find_starting_point

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine

# The scores are stored after the pairs of this many steps, which take about a third as long as training on them.
_STEPS_BETWEEN_WRITES = 16
_SETTINGS_OF_WEIGHTS = {"model": ("config", "quantize", "lora"), "data": ("added_tokens", "added_special_tokens")}


class StoppedWhileScoring(Exception):
    """The run was told to stop before all pairs had their scores. Those so far are stored.

    Attributes:
        kind: As a step's `stop_kind`.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind


class _Part(NamedTuple):
    """Pairs that the run reads: the first `needed` of `rows`."""

    name: str
    rows: Any
    needed: int


class StoredReference:
    """Looks up the reference's log-probabilities by pairs' ids, on the device and without making the host wait."""

    def __init__(self, entries: NDArray[np.void], device: torch.device) -> None:
        # Of a pair that comes twice, the first entry holds.
        ids, firsts = np.unique(entries["id"], return_index=True)
        self._ids = torch.from_numpy(ids).to(device)
        self._log_probs = torch.from_numpy(entries["log_probs"][firsts]).to(device)

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        places = torch.searchsorted(self._ids, ids).clamp(max=len(self._ids) - 1)
        # Every pair has been scored. If one weren't, the run must fail, and not train against another pair's scores.
        return self._log_probs[places].where((self._ids[places] == ids)[:, None], torch.nan)


def provide_reference(
    job: Job, engine: PipelineEngine, data: dpd.PipelineData, folder: RunFolder
) -> dpd.Checkpoint | None:
    """Give the loss the scores of all the run's pairs. Call it on every rank, before any checkpoint is loaded.

    Returns:
        The checkpoint that `checkpoint.start_from` led to. A new run must begin from that very one.

    Raises:
        DataError: If some pairs have none yet, and the model that the run began with can't be built again.
        StoppedWhileScoring: On every rank, after one of `data`'s triggers for a stop.
    """
    start = on_rank_zero(lambda: _starting_checkpoint(job))
    at_hand = on_rank_zero(lambda: _reference_model(job, start))
    model = job.reference_model = job.reference_model or at_hand
    is_built = False
    tables = []
    for part in _parts(job):
        file = ReferenceFile(folder.reference, on_rank_zero(partial(getattr, part.rows, "content_key")), model)
        entries = _shared(file)
        if len(entries) < part.needed:
            if not is_same_model(model, at_hand):
                raise _lost_model_error(part.name, folder)
            if start is not None and not is_built:
                take_weights(job, data, start)
            is_built = True
            entries = _score_the_rest(job, engine, data, part, file, entries)
        tables.append(entries)
    if engine.is_last_stage():
        engine.module.loss_fn.stored_reference = StoredReference(np.concatenate(tables), engine.device)
    return start


def _shared(file: ReferenceFile) -> NDArray[np.void]:
    """Return a file's entries on every rank. Another host may not yet see what rank 0 has written."""
    return np.frombuffer(on_rank_zero(lambda: file.read().tobytes()), ENTRY)


def _parts(job: Job) -> list[_Part]:
    sources = job.config.data.sources
    parts = [
        _Part(name, corpus.train, corpus.counts["rows"])
        for name, corpus in job.corpora.items()
        if sources[name].is_drawn
    ]
    for name, rows in job.evaluation_sets().items():
        assert isinstance(rows, Sized)
        parts.append(
            _Part(f"the evaluation set {name}", rows, min(len(rows), job.config.eval.max_samples or len(rows)))
        )
    return parts


def _starting_checkpoint(job: Job) -> dpd.Checkpoint | None:
    """Return the other run's checkpoint that this run begins from. If it has begun already, that may be gone."""
    if job.reference_model is None:
        return find_starting_point(job)
    # By now the key may be left out, or lead to a later checkpoint; or the files may have moved to where it leads.
    for location in filter(None, [job.reference_model["start_location"], job.config.checkpoint.start_from]):
        with contextlib.suppress(dpd.DataError):
            found = checkpoint_at(location)
            if _identity(found) == job.reference_model["settings"]["start_from"]:
                return found
    return None


def _identity(checkpoint: dpd.Checkpoint) -> str:
    # Not every checkpoint has an id.
    return checksum(json.dumps(checkpoint.manifest, sort_keys=True).encode())


def _reference_model(job: Job, start: dpd.Checkpoint | None) -> ReferenceModel:
    """Return the record of the model that this launch has before it loads a checkpoint of its own run."""
    stored = settings_of(job.config)
    settings = {key: stored[section][key] for section, keys in _SETTINGS_OF_WEIGHTS.items() for key in keys}
    settings |= {"seed": job.config.seed, "start_from": None if start is None else _identity(start)}
    names = names_of_files(job.config)
    marks = {key: marks_of(key, names[key]) for key in ("model.name", "model.adapter")}
    setup = engine_setup(job.config.deepspeed)
    precision = str(setup.autocast or setup.dtype)
    location = None if start is None else as_url(start.path) or os.path.abspath(start.path)
    return {"settings": settings, "marks": marks, "start_location": location, "precision": precision}


def _lost_model_error(name: str, folder: RunFolder) -> dpd.DataError:
    return dpd.ResumeError(
        f"{folder.reference.location} lacks the reference's scores for {name}, and the model that the run began with "
        "can't be built again: model.config, model.lora, the files of model.name or model.adapter, or the checkpoint "
        "that it started from aren't as they were. Put those back, or the data; or export the run, and begin another "
        "output_dir with the export as model.name."
    )


def _score_the_rest(
    job: Job,
    engine: PipelineEngine,
    data: dpd.PipelineData,
    part: _Part,
    file: ReferenceFile,
    entries: NDArray[np.void],
) -> NDArray[np.void]:
    """Return a part's entries, with those added and stored that `entries` lacks."""
    is_rank_zero = engine.global_rank == 0
    if is_rank_zero:
        done = f", of which {len(entries):,} are stored already" if len(entries) else ""
        log.info("The reference model scores the %s pairs of %s%s.", f"{part.needed:,}", part.name, done)
    at_once = _STEPS_BETWEEN_WRITES * job.config.train.global_batch_size
    layout = "reference: {n}/{total} pairs |{bar:16}| {remaining} left"
    with ProgressBar(layout, total=part.needed, done=len(entries), visible=is_rank_zero) as bar:
        while len(entries) < part.needed:
            rows = range(len(entries), min(len(entries) + at_once, part.needed))
            entries = np.concatenate([entries, _score(job, engine, Subset(part.rows, rows))])
            on_rank_zero(partial(file.write, entries))
            bar.update(len(rows))
            # Only after some work, so that a chain of short jobs gets to the end.
            if len(entries) < part.needed and (stop := data.pending_stop()) is not None:
                if is_rank_zero:
                    log.info("Stopping after %s of those pairs, because of %s.", f"{len(entries):,}", stop.reason)
                raise StoppedWhileScoring(stop.kind)
    return entries


def _score(job: Job, engine: PipelineEngine, rows: Subset[Any]) -> NDArray[np.void]:
    """Return an entry for each of these pairs, in any order, on every rank."""
    scored: list[tuple[torch.Tensor, torch.Tensor]] = []

    def observe(result: Any, fields: tuple[torch.Tensor, ...]) -> None:
        labels, ids = fields
        scored.append((ids.clone(), Outputs(result, {"labels": labels}).log_probs().sum(-1)))

    def own_entries() -> list[tuple[int, list[float]]]:
        return [entry for ids, sums in scored for entry in zip(ids.tolist(), sums.tolist(), strict=True)]

    settings = job.config.data
    with engine.module.loss_fn.observing(observe):
        dpd.evaluate(
            engine,
            rows,
            inputs=("input_ids", "position_ids"),
            labels=("labels", PAIR_ID),
            pad=PADDING,
            pad_multiple=settings.pad_multiple,
            regroup=settings.regroup,
            progress=False,
        )
    return np.array([entry for own in from_every_rank(own_entries) for entry in own], ENTRY)
