"""What a run keeps in its `output_dir`."""

import dataclasses
import glob
import json
import math
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import ds_pipeline_data as dpd

from .config import dump_config, load_config
from .schema import Config


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints, self.stop_file = self.path / "checkpoints", self.path / "STOP"
        self._config, self._metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self._first_state, self._origin = self.path / "data_state.json", self.path / "origin.json"
        self._lock = FileLock(self.path / ".lock")

    # Writing, on one rank

    def claim(self) -> None:
        """Two jobs in one folder would mix their checkpoints."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=10)
        except Timeout:
            raise dpd.DataError(f"another job is writing to {self.path}. Stop it, or set another output_dir.") from None
        except OSError as error:
            raise dpd.DataError(f"output_dir {self.path} can't be written ({error.strerror}). Set another.") from None

    def release(self) -> None:
        self._lock.release()

    def begin(self, config: Config, step: int, data_state: dict[str, Any] | None) -> None:
        """Record the settings in force, and drop the metrics of steps that will be trained on again."""
        _replace(self._config, dump_config(config))
        _replace(self._origin, json.dumps({"working_directory": os.getcwd()}))
        _replace(self._first_state, json.dumps(data_state))
        _replace(self._metrics, "".join(json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= step))

    def record(self, line: dict[str, Any], *, durably: bool) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(line)) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

    # Reading

    def config(self) -> Config:
        """With its paths made to hold from any working directory."""
        if not self._config.is_file():
            raise dpd.DataError(f"{self.path} has no config.yaml. Give the output_dir of a run that has started.")
        config = load_config(self._config)
        origin = Path(json.loads(self._origin.read_text())["working_directory"])

        def rooted(given: Any) -> Any:
            patterns = (glob.escape(given), f"{glob.escape(given)}.idx", given) if given else ()
            is_local = any(any(glob.iglob(pattern, root_dir=origin, recursive=True)) for pattern in patterns)
            return str(origin / given) if is_local else given

        for spec in (*config.data.sources.values(), *config.eval.sets.values()):
            spec.path = [rooted(given) for given in spec.paths]
        model = dataclasses.replace(config.model, name=rooted(config.model.name))
        data = dataclasses.replace(
            config.data, tokenizer=rooted(config.data.tokenizer), cache_dir=rooted(config.data.cache_dir)
        )
        return dataclasses.replace(config, model=model, data=data)

    def metrics(self) -> list[dict[str, Any]]:
        """A line that a kill has torn is left out."""
        text = self._metrics.read_text(encoding="utf-8-sig", errors="replace") if self._metrics.exists() else ""
        return [line for line in map(_parsed, text.splitlines()) if isinstance(line, dict) and "step" in line]

    def data_state(self) -> dict[str, Any] | None:
        """The latest, whether it was saved in a checkpoint or when the run last began."""
        states = [json.loads(self._first_state.read_text())] if self._first_state.exists() else []
        if checkpoint := dpd.find_checkpoint(self.checkpoints):
            states.append(checkpoint.data_state())
        return max(filter(None, states), key=lambda state: state["step"], default=None)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _finite(held) for name, held in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
