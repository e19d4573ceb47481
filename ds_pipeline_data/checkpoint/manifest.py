"""manifest.json: what a checkpoint is, and the size and checksum of each of its files. It has a checksum of its own."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError
from ..migration.checkpoint import migrate_manifest, predates_checksums
from ..storage.checksums import FileSum, checksum
from .files import compact_json
from .names import FORMAT

# The last entry is the checksum of the text that the manifest would be without it.
_SEALED = re.compile(rb'(.*),"checksum":"([0-9a-f]{16})"}', re.DOTALL)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Labels:
    """The arguments of `save_checkpoint` that go into the manifest, if they are given."""

    metadata: dict[str, Any] | None = None
    also_keep_step: int | None = None

    @staticmethod
    def of(metadata: Mapping[str, Any] | None, also_keep_step: int | None) -> "Labels":
        """Copy `metadata`, which may change during a background save. Raises `DataError` unless it is JSON."""
        try:
            copied = None if metadata is None else json.loads(json.dumps(dict(metadata)))
        except (TypeError, ValueError) as error:
            raise DataError(f"metadata= must be JSON ({error}). Pass anything else as client_state=.") from None
        return Labels(copied, also_keep_step)


@dataclass(frozen=True)
class Manifest:
    """The record of a checkpoint that is written as it is committed.

    Attributes:
        sequence: Its place in the order in which its folder's checkpoints were saved, from 1.
        step: The number of steps that the data has been trained on.
        layout: The job's `stages`, `replicas` and `tensor_ranks`.
        global_batch_size: The rows in a step.
        tag: The name that we saved it under. A copy or a renamed checkpoint has another, and is the user's.
        named_by_us: Whether the user gave no tag. Only such checkpoints are deleted for `keep`.
        finite: Whether its weights, buffers and optimizer state are all finite.
        id: A random identifier, which its copies share.
        run: The same for all of a folder's checkpoints that go back to one start.
        ancestors: The ids of the checkpoints that it descends from, oldest first.
        files: Every other file, by its name.
        model_settings: See `StageModel.settings`.
        labels: The entries that the user has added.
    """

    sequence: int
    step: int
    layout: dict[str, int]
    global_batch_size: int
    tag: str
    named_by_us: bool
    finite: bool
    id: str
    run: str
    ancestors: list[str]
    files: dict[str, FileSum]
    model_settings: dict[str, Any] = field(default_factory=dict)
    labels: Labels = Labels()

    def to_bytes(self) -> bytes:
        stored = {"format": FORMAT, **vars(self)}
        del stored["labels"]
        stored.update({name: value for name, value in vars(self.labels).items() if value is not None})
        stored["files"] = {name: file.size for name, file in self.files.items()}
        stored["checksums"] = {name: file.checksum for name, file in self.files.items()}
        body = compact_json(stored)
        return body.removesuffix(b"}") + f',"checksum":"{checksum(body)}"}}'.encode()


def parse_manifest(data: bytes) -> dict[str, Any]:
    """Return a manifest's entries, or an empty dict if it is damaged. Those of a newer format aren't checked."""
    data = data.removeprefix(_BYTE_ORDER_MARK).strip()
    try:
        entries = json.loads(data)
    except ValueError:
        return {}
    if not isinstance(entries, dict) or not isinstance(entries.get("format"), int):
        return {}
    if entries["format"] > FORMAT:
        as_ours = re.sub(rb'"format":\d+', b'"format":%d' % FORMAT, data, count=1)
        # If that makes the checksum right, the number itself is the damage. If not, we can't know how it is taken.
        return {} if _has_right_checksum(as_ours) else entries
    if predates_checksums(entries):
        return migrate_manifest(entries)
    return entries if _has_right_checksum(data) else {}


def _has_right_checksum(data: bytes) -> bool:
    sealed = _SEALED.fullmatch(data)
    return sealed is not None and checksum(sealed[1] + b"}") == sealed[2].decode()
