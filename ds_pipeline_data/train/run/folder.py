"""What a run keeps in its `output_dir`."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ds_pipeline_data as dpd

from ...migration import run_folder as migration
from ...storage.lease import LEASE_FILE, FolderInUseError, Lease
from ...storage.locations import as_url, check_writable, open_store
from ...storage.store import StorageError
from ..config.schema import Config
from ..config.settings import dump_config, settings_of
from .best import BEST_TAG, Best
from .continuity import changes_since, changes_the_rows, check_can_resume
from .launches import LAUNCHES_FILE, Launch, launch_of, read_launches, write_launches
from .metrics import Divergence, StepMetrics, format_line, parse_line, read_lines
from .metrics_writer import MetricsWriter
from .monitor_files import MonitorFiles
from .record import RECORD_KEY, RunRecord

# It imports torch, so the method that makes one imports it itself: `status` makes none.
if TYPE_CHECKING:
    from ..job.job import Job

_CONFIG = "config.yaml"
_METRICS = "metrics.jsonl"
_TRACE = "trace.json"
# A job that has just been stopped may need a moment to let go of the folder.
_GRACE_SECONDS = 10
# NFS may show one host's new file to another only after this long.
_VISIBLE_WITHIN_SECONDS = 60
_POLL_SECONDS = 0.25


class RunFolder:
    """A run's files, at a path or an fsspec URL. Rank 0 writes them, and the commands read them.

    Making one touches nothing there.

    checkpoints/       one folder for each checkpoint
    launches.jsonl     one line for each launch, with its settings
    config.yaml        the last launch's settings, for people to read
    metrics.jsonl      one line for each step, none twice
    reference/         a reference model's log-probabilities, if the objective needs them stored
    STOP, SAVE         made by the user to stop the run, or to ask for a checkpoint
    .writer            there while a job writes here
    """

    def __init__(self, location: str | os.PathLike[str], *, is_checkpoints: bool = False) -> None:
        """With `is_checkpoints`, the checkpoints are in `location` itself, and the run's other files are absent."""
        self._store = open_store(as_url(location) or Path(location).expanduser())
        self._checkpoint_store = self._store if is_checkpoints else self._store.child("checkpoints")
        self.path = self._store.location
        self.checkpoints = self._checkpoint_store.location
        self.reference = self._store.child("reference")
        self.stop_file = f"{self.path}/STOP"
        self.request_file = f"{self.path}/SAVE"
        # These three are set only on the rank that writes.
        self._lease: Lease | None = None
        self._metrics_writer: MetricsWriter | None = None
        self._monitor_files: MonitorFiles | None = None

    # Before the run

    def claim(self) -> None:
        """Make the folder and become its one writer, since two jobs in one folder would mix their checkpoints."""
        try:
            self._lease = Lease.acquire(self._store, _GRACE_SECONDS)
        except FolderInUseError:
            raise dpd.DataError(f"another job is writing to {self.path}. Stop it, or set another output_dir.") from None
        except StorageError as error:
            raise dpd.DataError(f"output_dir {self.path} can't be written: {error}") from None

    def check_usable(self, rank: int) -> None:
        """Raise `DataError` unless this rank can write checkpoints, to the very folder that rank 0 has claimed."""
        try:
            check_writable(self._checkpoint_store)
        except StorageError as error:
            raise dpd.DataError(f"output_dir {self.path} can't hold the checkpoints of rank {rank}: {error}") from None
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while self._store.stamp(LEASE_FILE) is None:
            if time.monotonic() > deadline:
                raise dpd.DataError(
                    f"rank {rank} doesn't see what rank 0 writes to {self.path}. Set output_dir to a folder that all "
                    "hosts share, or to a URL in object storage."
                )
            time.sleep(_POLL_SECONDS)

    def job_for(self, config: Config) -> Job:
        """Return the job that a launch with this config runs here: a new one, or one that goes on with this run.

        Raises:
            DataError: If the run can't go on with this config, or a new run's tokenizer doesn't fit its model.
        """
        from ..job.job import Job

        checkpoints = dpd.list_checkpoints(self.checkpoints)
        if not checkpoints:
            job = Job(config)
            if job.starts_from_base:
                job.check_tokenizer_fits_base()
            return job
        latest = self.latest_checkpoint()
        launch = self.resumed_record(latest or checkpoints[-1], config).launch
        job = Job(config, corpus_defaults=launch.corpus_defaults, resumes=True, reference_model=launch.reference_model)
        job.has_changed_rows = any(changes_the_rows(change, launch) for change in changes_since(launch, job))
        if latest is not None:
            check_can_resume(launch, job, str(latest.path))
        return job

    # Writing, on one rank

    def redirect_monitors(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return DeepSpeed's `settings` with a local folder for each monitor, whose files then go with the metrics.

        On a rank that made no claim they are unchanged, since DeepSpeed has monitors on rank 0 alone.
        """
        if self._lease is None:
            return settings
        self._monitor_files = MonitorFiles(self._confirm_writer)
        return self._monitor_files.redirect(settings)

    def begin(self, launch: Launch, config: Config) -> None:
        """Record a launch. Later launches and the metrics of later steps are dropped, since those steps come again."""
        write_launches(self._store, [*(earlier for earlier in self.launches() if earlier.step < launch.step), launch])
        self._store.replace(_CONFIG, dump_config(config).encode())

        kept_bytes = read_bytes = 0
        for line in read_lines(self._store, _METRICS):
            read_bytes += len(line)
            metrics = parse_line(line)
            if metrics is not None and metrics["step"] <= launch.step and line.endswith(b"\n"):
                kept_bytes = read_bytes
        self._metrics_writer = MetricsWriter(self._store, _METRICS, kept_bytes, self._confirm_writer)
        self._metrics_writer.flush()

    def record(self, metrics: StepMetrics) -> None:
        """Add a step's line, after `begin`. If the storage is away, it is kept for later."""
        assert self._metrics_writer is not None
        self._metrics_writer.add(format_line(metrics).encode())

    def write_trace(self, content: bytes) -> str:
        """Write the trace in place of any earlier one, and return its location."""
        self._confirm_writer()
        self._store.replace(_TRACE, content)
        return f"{self.path}/{_TRACE}"

    def flush_metrics(self) -> None:
        """Make all lines durable, or raise `DataError`. A resume won't write those of its checkpoint's steps again."""
        assert self._metrics_writer is not None
        self._metrics_writer.flush()
        if self._monitor_files is not None:
            self._monitor_files.flush()

    def go_back_before(self, step: int) -> str | None:
        """Make the run's newest valid checkpoint from before `step` the latest. Returns its tag, if there is one."""
        # The checkpoint that the run began from may itself be from after a divergence, which only the metrics show.
        first_without_loss = None
        for metrics in self.metrics():
            first_without_loss = None if metrics.get("loss") is not None else first_without_loss or metrics["step"]
        if first_without_loss is not None:
            step = min(step, first_without_loss - 1)
        for checkpoint in reversed(self._own_line()):
            if checkpoint.step is not None and checkpoint.step < step and checkpoint.verify() is None:
                self._checkpoint_store.replace("latest", checkpoint.tag.encode())
                return checkpoint.tag
        return None

    def _own_line(self) -> list[dpd.Checkpoint]:
        """Return the latest checkpoint and those that it descends from, oldest first."""
        latest = dpd.find_checkpoint(self.checkpoints)
        if latest is None:
            return []
        earlier = [found for found in dpd.list_checkpoints(self.checkpoints) if found.sequence < latest.sequence]
        if "ancestors" in latest.manifest:
            earlier = [found for found in earlier if found.id in latest.manifest["ancestors"]]
        return [*earlier, latest]

    def release(self) -> None:
        """Store the last metrics, and undo `claim`. It does nothing on a rank that made no claim."""
        if self._metrics_writer is not None:
            self._metrics_writer.close()
            self._metrics_writer = None
        if self._monitor_files is not None:
            self._monitor_files.close()
            self._monitor_files = None
        if self._lease is not None:
            self._lease.release()
            self._lease = None

    def _confirm_writer(self) -> None:
        if self._lease is not None:
            self._lease.confirm()

    # Reading

    def launches(self) -> list[Launch]:
        """Return the run's launches, oldest first; or none if no run has begun here."""
        return read_launches(self._store)

    def latest_checkpoint(self) -> dpd.Checkpoint | None:
        """Return the checkpoint that `latest` names, if it looks valid. Choosing another is left to the resume."""
        try:
            tag = self._checkpoint_store.read("latest").decode("utf-8-sig", errors="replace").strip()
        except (OSError, StorageError):
            return None
        found = next((found for found in dpd.list_checkpoints(self.checkpoints) if found.tag == tag), None)
        return None if found is None or found.problem() else found

    def record_of(self, checkpoint: dpd.Checkpoint) -> RunRecord | None:
        """Return a checkpoint's record of its run, or None if neither it nor this folder tells of its settings."""
        # A run that starts from another's weights saves them as step 0.
        return self._record(checkpoint, launch_of(self.launches(), checkpoint.step or 1))

    def resumed_record(self, checkpoint: dpd.Checkpoint, config: Config) -> RunRecord:
        """Return a checkpoint's record. Where nothing tells of its settings, `config`'s are taken to have held."""
        assumed = Launch.from_json(migration.assumed_launch(settings_of(config)))
        return self.record_of(checkpoint) or self._record(checkpoint, assumed) or RunRecord(assumed)

    def _record(self, checkpoint: dpd.Checkpoint, launch: Launch | None) -> RunRecord | None:
        if not checkpoint.manifest:
            return None
        stored = migration.record(
            checkpoint.metadata.get(RECORD_KEY),
            None if launch is None else launch.to_json(),
            checkpoint.data_state,
            checkpoint.manifest["global_batch_size"],
            self.metrics(),
        )
        return None if stored is None else RunRecord.from_json(stored)

    def why_no_run(self) -> str:
        """Return what this folder is, for a command that has found no record of a run in it."""
        if isinstance(self.path, Path) and not self.path.is_dir():
            return f"there is no folder {self.path}. Give a run's output_dir."
        if dpd.Checkpoint.at(self.path).manifest:
            return f"{self.path} is one checkpoint. Give its run's output_dir, two folders up."
        if dpd.list_checkpoints(self.path):
            return f"{self.path} is a folder of checkpoints. If the YAML run saved them, give its output_dir, one up."
        if dpd.list_checkpoints(self.checkpoints):
            return (
                f"{self.path} has checkpoints, but no {LAUNCHES_FILE} with the settings of their steps. They were "
                "copied here, or saved by a loop of your own. Give the output_dir of the YAML run that trained them."
            )
        if self.reference.sizes():
            return (
                f"the run in {self.path} has taken no step: it has only got as far as scoring pairs with its reference."
            )
        if self._store.stamp("config.json"):
            return f"{self.path} is a model's folder, not a run's. Give a run's output_dir."
        return f"no run has begun in {self.path}. Give the output_dir of a run that has started."

    def best(self) -> tuple[dpd.Checkpoint, Best] | None:
        """Return the best checkpoint up to the latest, and its metric; or None if there is none, or it is deleted."""
        checkpoints = [found for found in dpd.list_checkpoints(self.checkpoints) if RECORD_KEY in found.metadata]
        latest = self.latest_checkpoint() or next(reversed(checkpoints), None)
        best = None if latest is None else _best_of(latest)
        for checkpoint in reversed(checkpoints):
            if best is not None and checkpoint.step == best.step and _best_of(checkpoint) == best:
                return checkpoint, best
        return None

    def resolve_tag(self, tag: str | None) -> str | None:
        """Return the tag that "best" stands for, unless a checkpoint has that very name; and any other as it is."""
        if tag != BEST_TAG or any(found.tag == tag for found in dpd.list_checkpoints(self.checkpoints)):
            return tag
        best = self.best()
        if best is None:
            raise dpd.DataError(
                f"{self.path} has no best checkpoint. Name one by its tag; or set checkpoint.best, and train on until "
                "the next evaluation."
            )
        return best[0].tag

    def metrics(self) -> Iterator[StepMetrics]:
        """Yield the recorded steps in order, one at a time."""
        return filter(None, map(parse_line, read_lines(self._store, _METRICS)))

    def divergence(self) -> Divergence | None:
        """Return why the run ended, if it diverged and hasn't been resumed since."""
        # The very last line may be torn.
        last_steps = list(filter(None, map(parse_line, deque(read_lines(self._store, _METRICS), maxlen=2))))
        return last_steps[-1].get("diverged") if last_steps else None


def _best_of(checkpoint: dpd.Checkpoint) -> Best | None:
    best = checkpoint.metadata.get(RECORD_KEY, {}).get("best")
    return None if best is None else Best(**best)
