"""index.json, by which DeepSpeed's own files can be read by parameter name on any layout.

It has a `SavedStage` for each stage and tensor rank, under the key "<stage>.<tensor rank>".
"""

from dataclasses import asdict, dataclass
from typing import Any

from ..engines.fingerprints import Fingerprint
from ..engines.records import Fragment, Location
from .files import CheckpointFiles
from .names import INDEX


@dataclass(frozen=True)
class SavedWeight:
    """One entry of a stage's state dict.

    Attributes:
        shape: None if it isn't a tensor. With no location either, it is a buffer that was None.
        location: None if this stage didn't save it, as with a tied weight that an earlier stage did.
        excluded: Whether it was left out as frozen, at the user's wish.
        fingerprint: The fingerprint of a weight that was left out, if one was taken.
        changed: Whether it is a buffer that training has changed, which an adapter's file would lack.
        resized: Whether it is a buffer that may have had another shape or dtype when it was built, or been None.
    """

    shape: list[int] | None
    location: Location | None = None
    excluded: bool = False
    fingerprint: Fingerprint | None = None
    changed: bool = False
    resized: bool = False

    @property
    def is_unset(self) -> bool:
        """Whether it is a buffer that was None."""
        return self.shape is None and self.location is None

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"shape": self.shape}
        if self.excluded:
            stored["excluded"] = True
        if self.changed:
            stored["changed"] = True
        if self.resized:
            stored["resized"] = True
        if self.fingerprint is not None:
            stored["fingerprint"] = asdict(self.fingerprint)
        if self.location is not None:
            stored["file"] = self.location.file
            stored["key"] = self.location.key
        return stored

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "SavedWeight":
        location = Location(stored["file"], stored["key"]) if "file" in stored else None
        fingerprint = Fingerprint(**stored["fingerprint"]) if "fingerprint" in stored else None
        excluded = stored.get("excluded", False)
        return SavedWeight(stored["shape"], location, excluded, fingerprint, "changed" in stored, "resized" in stored)


@dataclass(frozen=True)
class OptimizerShare:
    """One replica's saved part of a stage's optimizer.

    Attributes:
        file: The file that it is in.
        fragments: The stretches of parameters that it has.
        dtypes: The dtype of each slot, if some state has another dtype than its slot. Else empty.
    """

    file: str
    fragments: list[Fragment]
    dtypes: list[str]

    def to_json(self) -> dict[str, Any]:
        stored = {"file": self.file, "pieces": [list(fragment) for fragment in self.fragments]}
        return {**stored, "dtypes": self.dtypes} if self.dtypes else stored

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "OptimizerShare":
        fragments = [Fragment(*fields) for fields in stored["pieces"]]
        return OptimizerShare(stored["file"], fragments, stored.get("dtypes", []))


@dataclass(frozen=True)
class SavedStage:
    """The record of what one stage saved, on one tensor rank.

    Attributes:
        stage: Its number.
        tensor_rank: The tensor-parallel rank.
        layers: Its layers, by their index in the whole model, in ascending order.
        file: DeepSpeed's file with its counters, scheduler and client state.
        weights: The entries of its state dict, by name.
        forward_passes: See `Engine.forward_passes`.
        precision: "fp32", "bf16" or "fp16".
        zero_stage: 0 or 1.
        optimizer_name: The name of the optimizer's class, if it had one.
        scheduler_name: The same for the scheduler.
        flat: As in `OptimizerLayout`. None if the optimizer had no layout.
        groups: Likewise.
        shares: The optimizer, by replica. Of a flat one each replica has a share; of a plain one replica 0 has all.
    """

    stage: int
    tensor_rank: int
    layers: list[int]
    file: str
    weights: dict[str, SavedWeight]
    forward_passes: int
    precision: str
    zero_stage: int
    optimizer_name: str | None
    scheduler_name: str | None
    flat: bool | None
    groups: list[list[str]] | None
    shares: dict[int, OptimizerShare]

    @property
    def key(self) -> str:
        """Its key in index.json."""
        return f"{self.stage}.{self.tensor_rank}"

    def to_json(self) -> dict[str, Any]:
        return {
            "shares": {str(replica): share.to_json() for replica, share in self.shares.items()},
            "layers": self.layers,
            "file": self.file,
            "weights": {name: weight.to_json() for name, weight in self.weights.items()},
            "micro_offset": self.forward_passes,
            "precision": self.precision,
            "zero": self.zero_stage,
            "optimizer": self.optimizer_name,
            "scheduler": self.scheduler_name,
            "flat": self.flat,
            "groups": self.groups,
        }

    @staticmethod
    def from_json(key: str, stored: dict[str, Any]) -> "SavedStage":
        stage, tensor_rank = key.split(".")
        return SavedStage(
            stage=int(stage),
            tensor_rank=int(tensor_rank),
            layers=stored["layers"],
            file=stored["file"],
            weights={name: SavedWeight.from_json(weight) for name, weight in stored["weights"].items()},
            forward_passes=stored["micro_offset"],
            precision=stored["precision"],
            zero_stage=stored["zero"],
            optimizer_name=stored["optimizer"],
            scheduler_name=stored["scheduler"],
            flat=stored["flat"],
            groups=stored["groups"],
            shares={int(replica): OptimizerShare.from_json(share) for replica, share in stored["shares"].items()},
        )


def index_to_json(stages: list[SavedStage]) -> dict[str, Any]:
    """Return the content of index.json."""
    return {stage.key: stage.to_json() for stage in stages}


def read_index(files: CheckpointFiles) -> list[SavedStage]:
    """Return the stages that saved a checkpoint, sorted by key. Raises `ResumeError` if the index can't be read."""
    stored = files.read_json(INDEX)
    return [SavedStage.from_json(key, stored[key]) for key in sorted(stored)]
