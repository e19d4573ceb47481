"""What a run keeps in its `output_dir`."""

import glob
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import ds_pipeline_data as dpd

from .config import dump_config, load_config
from .metrics import StepMetrics, format_line, parse_lines
from .schema import Config

# A job that has just been stopped may need a moment to let go of the folder.
_LOCK_TIMEOUT_SECONDS = 10


class RunFolder:
    """A run's files, which rank 0 writes and the commands read. Making one touches nothing on disk.

    checkpoints/       one folder for each checkpoint
    config.yaml        the settings in force, with all overrides
    metrics.jsonl      one line for each step, none twice
    data_state.json    the data's state when the run last began, for look-ups before the next checkpoint
    origin.json        the working directory that the config's relative paths start from
    STOP               made by the user to stop the run
    .lock              held while a job writes here
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.stop_file = self.path / "STOP"
        self._config_file = self.path / "config.yaml"
        self._metrics_file = self.path / "metrics.jsonl"
        self._data_state_file = self.path / "data_state.json"
        self._origin_file = self.path / "origin.json"
        self._lock = FileLock(self.path / ".lock")

    # Writing, on one rank

    def claim(self) -> None:
        """Make the folder and lock it, since two jobs in one folder would mix their checkpoints."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise dpd.DataError(f"another job is writing to {self.path}. Stop it, or set another output_dir.") from None
        except OSError as error:
            raise dpd.DataError(f"output_dir {self.path} can't be written ({error.strerror}). Set another.") from None

    def release(self) -> None:
        """Undo `claim`. It does nothing on a rank that made no claim."""
        self._lock.release()

    def begin(self, config: Config, step: int, data_state: dict[str, Any] | None) -> None:
        """Record that the run goes on after `step`, and drop the metrics of later steps, which will come again."""
        _write_atomically(self._config_file, dump_config(config))
        _write_atomically(self._origin_file, json.dumps({"working_directory": os.getcwd()}))
        _write_atomically(self._data_state_file, json.dumps(data_state))
        kept = [format_line(metrics) for metrics in self.metrics() if metrics["step"] <= step]
        _write_atomically(self._metrics_file, "".join(kept))

    def record(self, metrics: StepMetrics, *, durably: bool) -> None:
        """Append a step's line. Before a checkpoint do so `durably`, since a resume from it won't write it again."""
        with self._metrics_file.open("a", encoding="utf-8") as file:
            file.write(format_line(metrics))
            if durably:
                file.flush()
                os.fsync(file.fileno())

    # Reading

    def config(self) -> Config:
        """The settings in force, with their paths made to hold from any working directory."""
        if not self._config_file.is_file():
            raise dpd.DataError(f"{self.path} has no config.yaml. Give the output_dir of a run that has started.")
        config = load_config(self._config_file)
        origin = Path(json.loads(self._origin_file.read_text())["working_directory"])
        for spec in config.corpus_specs:
            spec.path = [_resolve(given, origin) for given in spec.paths]
        config.model.name = _resolve(config.model.name, origin)
        config.data.tokenizer = _resolve(config.data.tokenizer, origin)
        config.data.cache_dir = _resolve(config.data.cache_dir, origin)
        return config

    def metrics(self) -> list[StepMetrics]:
        """The recorded steps in order; none if there is no file."""
        if not self._metrics_file.exists():
            return []
        return parse_lines(self._metrics_file.read_text(encoding="utf-8-sig", errors="replace"))

    def data_state(self) -> dict[str, Any] | None:
        """The latest state of the data, whether it was saved in a checkpoint or when the run last began."""
        states = []
        if self._data_state_file.exists():
            states.append(json.loads(self._data_state_file.read_text()))
        checkpoint = dpd.find_checkpoint(self.checkpoints)
        if checkpoint is not None:
            states.append(checkpoint.data_state())
        # A run that streams begins by recording null.
        states = [state for state in states if state]
        return max(states, key=lambda state: state["step"], default=None)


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


def _write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a kill leaves either its old content or its new."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
