"""What a run keeps in its `output_dir`."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ds_pipeline_data as dpd

from ..corpus.chat.template_files import ChatTemplate
from ..storage.lease import LEASE_FILE, FolderInUseError, Lease
from ..storage.locations import as_url, check_writable, open_store
from ..storage.store import StorageError
from .best import BEST_TAG, Best
from .config import dump_config, load_saved_config
from .metrics import Divergence, StepMetrics, format_line, parse_lines
from .metrics_writer import MetricsWriter
from .monitor_files import MonitorFiles
from .resume_rules import Settings, settings_of
from .run_record import RunRecord
from .schema import Config

# It imports torch, so the methods that make one import it themselves: `status` makes none.
if TYPE_CHECKING:
    from .job import Job

_CONFIG = "config.yaml"
_METRICS = "metrics.jsonl"
_DATA_STATE = "data_state.json"
_ORIGIN = "origin.json"

# A job that has just been stopped may need a moment to let go of the folder.
_GRACE_SECONDS = 10
# NFS may show one host's new file to another only after this long.
_VISIBLE_WITHIN_SECONDS = 60
_POLL_SECONDS = 0.25


class RunFolder:
    """A run's files, at a path or an fsspec URL. Rank 0 writes them, and the commands read them.

    Making one touches nothing there.

    checkpoints/       one folder for each checkpoint
    config.yaml        the settings in force, with all overrides
    metrics.jsonl      one line for each step, none twice
    data_state.json    the data's state when the run last began, for look-ups before the next checkpoint
    origin.json        the working directory that the config's relative paths start from; each corpus's row versions;
                       the text of `data.chat_template`; the tokens that the run teaches to end a turn with; and
                       the settings of any checkpoints that don't record their own
    starts/            the settings and the data's state at each launch, for `show`
    STOP, SAVE         made by the user to stop the run, or to ask for a checkpoint
    .writer            there while a job writes here
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._store = open_store(as_url(location) or Path(location).expanduser())
        self._checkpoint_store = self._store.child("checkpoints")
        self.path = self._store.location
        self.checkpoints = self._checkpoint_store.location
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
        """The job that a launch with this config runs here: a new one, or one that goes on with this run's rows.

        Raises:
            DataError: If the run can't go on with this config.
        """
        from .job import Job

        latest = self.latest_checkpoint()
        if latest is not None:
            self.record_of(latest, config).check(config, str(latest.path))
        return Job(config)

    # Writing, on one rank

    def redirect_monitors(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return DeepSpeed's `settings` with a local folder for each monitor, whose files then go with the metrics.

        On a rank that made no claim they are unchanged, since DeepSpeed has monitors on rank 0 alone.
        """
        if self._lease is None:
            return settings
        self._monitor_files = MonitorFiles(self._confirm_writer)
        return self._monitor_files.redirect(settings)

    def begin(
        self,
        config: Config,
        step: int,
        data_state: dict[str, Any] | None,
        *,
        chat_template: ChatTemplate | None = None,
        stop_tokens: Sequence[int] = (),
    ) -> None:
        """Record that the run goes on after `step`, and drop the metrics of later steps, which will come again.

        `chat_template` and `stop_tokens` are kept for `export`, since the files that they came from may not last.
        """
        if step and self._has_begun():
            stop_tokens = list(dict.fromkeys([*(self.stop_tokens() or []), *stop_tokens]))
        origin = {
            "working_directory": os.getcwd(),
            "chat_template": chat_template,
            "stop_tokens": stop_tokens,
            "item": config.data.item,
        }
        if any(RunRecord.of(found) is None for found in dpd.list_checkpoints(self.checkpoints)):
            origin["unrecorded_settings"] = self._unrecorded_settings()
        # Before the config, whose corpora count as of the first row version while no versions are recorded.
        self._store.replace(_ORIGIN, json.dumps(origin).encode())
        self._store.replace(_CONFIG, dump_config(config).encode())
        self._store.replace(_DATA_STATE, json.dumps(data_state).encode())
        kept = "".join(format_line(metrics) for metrics in self.metrics() if metrics["step"] <= step).encode()
        self._store.replace(_METRICS, kept)
        self._metrics_writer = MetricsWriter(self._store, _METRICS, kept, self._confirm_writer)

    def record(self, metrics: StepMetrics) -> None:
        """Add a step's line, after `begin`. If the storage is away, it is kept for later."""
        assert self._metrics_writer is not None
        self._metrics_writer.add(format_line(metrics).encode())

    def flush_metrics(self) -> None:
        """Make all lines durable, or raise `DataError`. A resume won't write those of its checkpoint's steps again."""
        assert self._metrics_writer is not None
        self._metrics_writer.flush()
        if self._monitor_files is not None:
            self._monitor_files.flush()

    def go_back_before(self, step: int) -> str | None:
        """Make the run's newest valid checkpoint from before `step` the latest. Returns its tag, if there is one."""
        # The checkpoint that the run began from may itself be from after a divergence, which only the metrics show.
        for metrics in reversed(self.metrics()):
            if metrics.get("loss") is not None:
                break
            step = min(step, metrics["step"] - 1)
        for checkpoint in reversed(self._own_line()):
            if checkpoint.step is not None and checkpoint.step < step and checkpoint.verify() is None:
                self._checkpoint_store.replace("latest", checkpoint.tag.encode())
                return checkpoint.tag
        return None

    def _own_line(self) -> list[dpd.Checkpoint]:
        """The latest checkpoint and those that it descends from, oldest first."""
        latest = dpd.find_checkpoint(self.checkpoints)
        if latest is None:
            return []
        earlier = [found for found in dpd.list_checkpoints(self.checkpoints) if found.sequence < latest.sequence]
        # An older manifest doesn't list them.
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

    def _has_begun(self) -> bool:
        return bool(self._store.stamp(_CONFIG) and self._store.stamp(_ORIGIN))

    def _saved_config(self) -> Config:
        if not self._store.stamp(_CONFIG):
            raise dpd.DataError(f"{self.path} has no config.yaml. Give the output_dir of a run that has started.")
        return load_saved_config(f"{self.path}/{_CONFIG}", self._origin() if self._has_begun() else {})

    def _origin(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._store.read(_ORIGIN)))
        except (FileNotFoundError, ValueError, TypeError) as error:
            raise dpd.DataError(
                f"{self.path}/{_ORIGIN} can't be read ({error}). Put it back from a copy; or remove it, and resume the "
                "run, which writes it again."
            ) from None

    def latest_checkpoint(self) -> dpd.Checkpoint | None:
        """The one that `latest` names, if it looks valid. Choosing another, with a warning, is left to the resume."""
        try:
            tag = self._checkpoint_store.read("latest").decode("utf-8-sig", errors="replace").strip()
        except (OSError, StorageError):
            return None
        found = next((found for found in dpd.list_checkpoints(self.checkpoints) if found.tag == tag), None)
        return None if found is None or found.problem() else found

    def record_of(self, checkpoint: dpd.Checkpoint, config: Config) -> RunRecord:
        """A checkpoint's record of the run. Where nothing tells of a setting, `config`'s is taken to have held."""
        record = RunRecord.of(checkpoint)
        if record is not None:
            return record
        tokens = {metrics["step"]: metrics["tokens"] for metrics in self.metrics() if "tokens" in metrics}
        return RunRecord.inferred(checkpoint, self._unrecorded_settings() or settings_of(config), tokens)

    def _unrecorded_settings(self) -> Settings | None:
        """Those of the checkpoints without a record: of config.yaml, as it was before this release first wrote it."""
        if not self._has_begun():
            return None
        origin = self._origin()
        if "unrecorded_settings" in origin:
            return origin["unrecorded_settings"]
        return settings_of(self._saved_config())

    def best(self) -> tuple[dpd.Checkpoint, Best] | None:
        """The best checkpoint up to the latest, and its figure. None if there is none, or it has been deleted."""
        checkpoints = [found for found in dpd.list_checkpoints(self.checkpoints) if RunRecord.of(found)]
        latest = self.latest_checkpoint() or next(reversed(checkpoints), None)
        best = None if latest is None else _best_of(latest)
        for checkpoint in reversed(checkpoints):
            if best is not None and checkpoint.step == best.step and _best_of(checkpoint) == best:
                return checkpoint, best
        return None

    def resolve_tag(self, tag: str | None) -> str | None:
        """The tag that "best" stands for, unless a checkpoint has that very name. Any other is returned as it is."""
        if tag != BEST_TAG or any(found.tag == tag for found in dpd.list_checkpoints(self.checkpoints)):
            return tag
        best = self.best()
        if best is None:
            raise dpd.DataError(
                f"{self.path} has no best checkpoint. Name one by its tag; or set checkpoint.best, and train on until "
                "the next evaluation."
            )
        return best[0].tag

    def stop_tokens(self) -> list[int] | None:
        """The tokens that the run has taught to end a turn with. None if it began before these were recorded."""
        return self._origin().get("stop_tokens")

    def job(self, step: int | None = None) -> Job:
        """The run's tokenizer, model and data, with the row versions that it had at `step`, or has now."""
        from .job import Job

        template = self._origin().get("chat_template")
        return Job(self.config(step), chat_template=template)

    def job_at(self, checkpoint: dpd.Checkpoint) -> Job:
        """The model and the tokenizer that a checkpoint was saved with, from where the last launch had their files."""
        from .job import Job
        from .starts import start_of

        config = self.config()
        record = self.record_of(checkpoint, config)
        last_setting = config.data.chat_template
        record.restore_model(config)
        template = record.chat_template
        if template is None and config.data.chat_template is not None:
            # An older checkpoint records only where the template was, and that file may be another by now.
            start = start_of(self.path, checkpoint.step or 0)
            if start is not None and start.config.data.chat_template == config.data.chat_template:
                template = start.chat_template
            elif last_setting == config.data.chat_template:
                template = self._origin().get("chat_template")
        return Job(config, chat_template=template)

    def config(self, step: int | None = None) -> Config:
        """The settings in force, with their paths made to hold from any working directory. `step` is as in `job`."""
        config = self._saved_config()
        recorded = self._origin()
        origin = Path(recorded["working_directory"])
        for spec in config.corpus_specs:
            spec.path = [_resolve(given, origin) for given in spec.paths]
        config.model.name = _resolve(config.model.name, origin)
        config.model.adapter = _resolve(config.model.adapter, origin)
        config.data.tokenizer = _resolve(config.data.tokenizer, origin)
        config.data.cache_dir = _resolve(config.data.cache_dir, origin)
        return config

    def metrics(self) -> list[StepMetrics]:
        """The recorded steps in order; none if there is no file."""
        try:
            content = self._store.read(_METRICS)
        except FileNotFoundError:
            return []
        return parse_lines(content.decode("utf-8-sig", errors="replace"))

    def divergence(self) -> Divergence | None:
        """Why the run ended, if it diverged and hasn't been resumed since."""
        steps = self.metrics()
        return steps[-1].get("diverged") if steps else None

    def data_state(self) -> dict[str, Any] | None:
        """The latest state of the data, whether it was saved in a checkpoint or when the run last began."""
        states = []
        with contextlib.suppress(FileNotFoundError):
            states.append(json.loads(self._store.read(_DATA_STATE)))
        checkpoint = dpd.find_checkpoint(self.checkpoints)
        if checkpoint is not None:
            states.append(checkpoint.data_state())
        # A run that streams begins by recording null.
        states = [state for state in states if state]
        return max(states, key=lambda state: state["step"], default=None)


def _best_of(checkpoint: dpd.Checkpoint) -> Best | None:
    record = RunRecord.of(checkpoint)
    return None if record is None else record.best


def _resolve(given: str | None, origin: Path) -> str | None:
    """Make a path absolute if it matches something under `origin`. Anything else may be a hub name, and is kept."""
    if not given:
        return given
    literal = glob.escape(given)
    token_file_prefix = f"{literal}.idx"
    for pattern in (literal, token_file_prefix, given):
        if any(glob.iglob(pattern, root_dir=origin, recursive=True)):
            return str(origin / given)
    return given
