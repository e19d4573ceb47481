"""What a run was started with each time, so that a past step can be looked up under the settings that it had.

`starts/` in the run's folder has `N.yaml` and `N.json` for the start that went on after step N.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ds_pipeline_data as dpd

from ..corpus.chat.template_files import ChatTemplate
from ..distributed.job import on_rank_zero
from ..storage.locations import open_store
from ..storage.store import Store
from .config import dump_config, load_saved_config
from .job import Job
from .schema import Config


@dataclass(frozen=True)
class LaunchRecord:
    """One start of a run.

    Attributes:
        step: The last step before it.
        config: Its settings. Relative paths in them start from `working_directory`.
        working_directory: Rank 0's.
        chat_template: What `data.chat_template` held.
        replicas: How many it had.
        data_state: The data's state as it began. None if it streams a corpus.
    """

    step: int
    config: Config
    working_directory: str
    chat_template: ChatTemplate | None
    replicas: int
    data_state: dict[str, Any] | None


def record_start(run: Path | str, job: Job, step: int, replicas: int, data_state: dict[str, Any] | None) -> None:
    """Record that the run goes on after `step`, and forget later starts, whose steps will come again.

    Call it on every rank.
    """

    def write() -> None:
        store = _store(run)
        later = [start for start in _recorded_steps(store) if start >= step]
        # The JSON file is the first to go and the last to come, so a start that has one is whole.
        store.delete([f"{start}.{suffix}" for suffix in ("json", "yaml") for start in later])
        facts = {
            "working_directory": os.getcwd(),
            "chat_template": None if job.config.data.chat_template is None else job.tokenizer.chat_template,
            "replicas": replicas,
            "item": job.config.data.item,
            "data_state": data_state,
        }
        store.replace(f"{step}.yaml", dump_config(job.config).encode())
        store.replace(f"{step}.json", json.dumps(facts).encode())

    on_rank_zero(write)


def start_of(run: Path | str, step: int) -> LaunchRecord | None:
    """The start that a step was, or will be, trained under. None for a step from before starts were recorded."""
    store = _store(run)
    last_before = max((start for start in _recorded_steps(store) if start < step), default=None)
    if last_before is None:
        return None
    try:
        facts = dict(json.loads(store.read(f"{last_before}.json")))
        config = load_saved_config(f"{store.location}/{last_before}.yaml", facts)
        facts.pop("item", None)
        return LaunchRecord(last_before, config, **facts)
    except (ValueError, TypeError) as error:
        raise dpd.DataError(
            f"{store.location}/{last_before}.json can't be read ({error}). Put it back from a copy."
        ) from None


def _store(run: Path | str) -> Store:
    return open_store(run).child("starts")


def _recorded_steps(store: Store) -> list[int]:
    names = [name.removesuffix(".json") for name in store.sizes() if name.endswith(".json")]
    return [int(name) for name in names if name.isdecimal()]
