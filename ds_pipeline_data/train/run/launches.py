"""The record of one launch of a run. It is the only place from which a run's settings are read back."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from ...corpus.chat.template_files import ChatTemplate
from ...errors import DataError
from ...migration import run_folder as migration
from ...storage.store import Store
from ..config.settings import Settings
from ..schedule import BatchSizes
from .adapter_settings import LoraSettings
from .file_marks import Marks

LAUNCHES_FILE = "launches.jsonl"

# By a corpus's dotted path, values for the keys that its settings leave open.
CorpusDefaults = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Launch:
    """One launch of a run: a line of `launches.jsonl`, and part of each checkpoint that it saves.

    Attributes:
        step: The last step before it.
        settings: Its config. Relative paths in it start from `working_directory`.
        working_directory: Rank 0's, or None if that isn't known.
        replicas: How many data-parallel replicas it had.
        batch_sizes: The global batch sizes that the run has had so far.
        chat_template: Its tokenizer's chat template, since the file that had it may not last.
        end_token: Its tokenizer's end token.
        stop_tokens: The tokens that the run has taught to end a turn with. None stands for the chat template's.
        vocabulary: The digest of its tokenizer's vocabulary, if it has a tokenizer.
        splitting: A digest of how its tokenizer splits a fixed text.
        environment: By key, a digest of each setting that came from the environment and is no credential.
        base_config: The content of the pretrained model's config.json.
        marks: By key, the digests of the files of the model, the adapter and the tokenizer.
        lora: The settings of its adapters, if it has any.
        corpus_defaults: The defaults that a corpus had when the run began to read it, where today's differ.
        reference_model: If the run stores a reference model's log-probabilities, what tells that model from others.
        data_state: The data's state as it began, for looking up a step. None if it streams, and in a checkpoint.
    """

    step: int
    settings: Settings
    working_directory: str | None
    replicas: int
    batch_sizes: BatchSizes
    chat_template: ChatTemplate | None = None
    end_token: str | None = None
    stop_tokens: list[int] | None = None
    vocabulary: str | None = None
    splitting: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    base_config: dict[str, Any] | None = None
    marks: dict[str, Marks] = field(default_factory=dict)
    lora: LoraSettings | None = None
    corpus_defaults: CorpusDefaults = field(default_factory=dict)
    reference_model: dict[str, Any] | None = None
    data_state: dict[str, Any] | None = None

    @property
    def is_migrated(self) -> bool:
        """Whether it is from a release that recorded no digests of the tokenizer, and made some rows otherwise."""
        return self.vocabulary is None and bool(self.corpus_defaults)

    def to_json(self) -> dict[str, Any]:
        """Return the record as it is stored."""
        return {**vars(self), "batch_sizes": self.batch_sizes.changes}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Launch":
        """Return the record that `to_json` gave."""
        launch = Launch(**stored)
        return dataclasses.replace(launch, batch_sizes=BatchSizes(tuple(map(tuple, stored["batch_sizes"]))))


def read_launches(store: Store) -> list[Launch]:
    """Return the launches of the run in a folder, oldest first; or none if no run has begun there."""
    try:
        lines = store.read(LAUNCHES_FILE).splitlines()
    except FileNotFoundError:
        return [Launch.from_json(stored) for stored in migration.launches(store)]
    try:
        return [Launch.from_json(json.loads(line)) for line in lines]
    except (ValueError, TypeError) as error:
        raise DataError(
            f"{store.location}/{LAUNCHES_FILE} is damaged ({error}). Put it back from a copy; or remove it, after "
            "which the run still resumes and exports, but `show` can't look up the steps so far."
        ) from None


def write_launches(store: Store, launches: list[Launch]) -> None:
    """Replace the folder's record of its launches, atomically."""
    store.replace(LAUNCHES_FILE, "".join(f"{json.dumps(launch.to_json())}\n" for launch in launches).encode())


def launch_of(launches: list[Launch], step: int) -> Launch | None:
    """Return the launch that a step was, or will be, trained under; or None if it is from before the first one."""
    return next((launch for launch in reversed(launches) if launch.step < step), None)
