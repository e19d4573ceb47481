"""The files in which a run keeps its reference model's log-probabilities, one for each part of a corpus."""

import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...log import log
from ...storage.checksums import checksum
from ...storage.store import Store
from .file_marks import are_same

# A pair's id, and the log-probabilities of its chosen and its rejected answer.
ENTRY = np.dtype([("id", "<i8"), ("log_probs", "<f4", 2)])

# What tells one reference model from another, as JSON values: `settings`, and `marks` of its files by their key.
# `start_location` says where any checkpoint was that it came from, and `precision` what the run began in.
ReferenceModel = dict[str, Any]


def is_same_model(one: ReferenceModel, other: ReferenceModel) -> bool:
    """Return True if two records are of the same weights, wherever their files are."""
    if one["settings"] != other["settings"]:
        return False
    return all(
        own == other["marks"][key] or are_same(key, own, other["marks"][key]) for key, own in one["marks"].items()
    )


class ReferenceFile(NamedTuple):
    """The file for the rows with one content key.

    It has a line with the checksum of all that follows, a line of JSON that is the `ReferenceModel`, and then an
    `ENTRY` for each of the first rows, as far as they have been scored.
    """

    store: Store
    content_key: str
    model: ReferenceModel

    @property
    def name(self) -> str:
        """The file's name in its folder."""
        return f"{self.content_key}.bin"

    def read(self) -> NDArray[np.void]:
        """Return the entries so far. There are none if the file is missing, is damaged, or is of another model."""
        try:
            digest, _, content = self.store.read(self.name).partition(b"\n")
        except FileNotFoundError:
            return np.zeros(0, ENTRY)
        if digest != checksum(content).encode():
            log.warning("%s/%s is damaged, so its pairs are scored again.", self.store.location, self.name)
            return np.zeros(0, ENTRY)
        header, _, entries = content.partition(b"\n")
        model = json.loads(header)
        is_own = is_same_model(model, self.model) and model["precision"] == self.model["precision"]
        return np.frombuffer(entries if is_own else b"", ENTRY)

    def write(self, entries: NDArray[np.void]) -> None:
        """Replace the file, atomically."""
        content = json.dumps(self.model).encode() + b"\n" + entries.tobytes()
        self.store.replace(self.name, checksum(content).encode() + b"\n" + content)
