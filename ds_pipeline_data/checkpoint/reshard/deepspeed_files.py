"""What is where inside DeepSpeed's files, and reading large ones a little at a time."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..files import CheckpointFiles, unreadable
from ..index import SavedStage
from ..names import CLIENT_STATE_KEY, GRADIENT_SCALER_KEY

# Copying from a file keeps a window of its pages in this process's memory. Each new window parses the file's pickle
# again, so a large file has larger windows, and not more of them.
_LEAST_WINDOW_BYTES = 32 * 2**20
_MOST_WINDOWS = 16
# The entries of a parameter group that say which parameters it has, and not how they are trained.
_MEMBERSHIP_KEYS = ("params", "param_names")


def map_file(path: Path) -> Any:
    """Load a file of `torch.save` memory-mapped, so that only the tensors which are used get read.

    The file is a pickle, and is trusted as DeepSpeed trusts it.

    Raises:
        ResumeError: If it can't be read.
    """
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise unreadable(path, error) from None


def extra_entries(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return what an optimizer's `state_dict` has beside `state` and `param_groups`."""
    return {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}


def named_state(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of its `state` that are under a name, and so belong to no slot."""
    return {key: value for key, value in state_dict["state"].items() if isinstance(key, str)}


def read_tensors(path: Path, keys: dict[str, str]) -> dict[str, Any]:
    """Tensors from one file, ours or DeepSpeed's, by their names."""
    contents = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else map_file(path)
    return {name: contents[key] for name, key in keys.items()}


@dataclass(frozen=True)
class StageEntries:
    """The small entries of a stage's file."""

    global_steps: int
    global_samples: int
    skipped_steps: int
    scheduler_state: Any
    client_state: dict[str, Any]
    gradient_scaler_state: dict[str, Any] | None

    @staticmethod
    def read(files: CheckpointFiles, stage: SavedStage) -> "StageEntries":
        """Read a stage's entries as copies, since a mapped tensor would keep the whole file mapped."""
        contents = map_file(files.path(stage.file))
        return StageEntries(
            global_steps=contents["global_steps"],
            global_samples=contents["global_samples"],
            skipped_steps=contents["skipped_steps"],
            scheduler_state=copy.deepcopy(contents["lr_scheduler"]),
            client_state=copy.deepcopy(contents[CLIENT_STATE_KEY]),
            gradient_scaler_state=contents.get(GRADIENT_SCALER_KEY),
        )


class OptimizerFile:
    """The file with one saved rank's optimizer. It is mapped on first use, and slots are those of that rank.

    Attributes:
        flat: Whether that optimizer was flat. Only then does the file have master weights and a loss scaler.
        slot_dtypes: As in `OptimizerShare`.
    """

    def __init__(self, path: Path, flat: bool, slot_dtypes: Sequence[str] = ()) -> None:
        self.flat = flat
        self.slot_dtypes = slot_dtypes
        self._path = path
        self._mapped: Any = None
        self._bytes_copied = 0

    def check_readable(self) -> None:
        """Raise if the file is damaged or has no optimizer, and leave it unmapped."""
        self._torch_state_dict()
        self._unmap()

    def state(self, slot: int) -> dict[str, Any]:
        """Return the optimizer's state for a slot. Its tensors keep the file mapped for as long as they are held."""
        return dict(self._torch_state_dict()["state"].get(slot, {}))

    def extra_entries(self) -> dict[str, Any]:
        """Return a copy of the optimizer's `extra_entries`."""
        return copy.deepcopy(extra_entries(self._torch_state_dict()))

    def named_state(self) -> dict[str, Any]:
        """Return a copy of its `named_state`."""
        return copy.deepcopy(named_state(self._torch_state_dict()))

    def group_settings(self, group: int) -> dict[str, Any]:
        """Return a parameter group's learning rate and other settings, in the order of their names."""
        entries = self._torch_state_dict()["param_groups"][group]
        return {key: copy.deepcopy(entries[key]) for key in sorted(entries) if key not in _MEMBERSHIP_KEYS}

    def master_count(self, slot: int) -> int:
        """Return the number of master weights in a slot."""
        return len(self._masters(slot))

    def loss_scaler(self) -> object:
        """DeepSpeed's loss scaler, or None if the optimizer had none."""
        return self._wrapper_state_dict().get("loss_scaler")

    def copy_state(self, slot: int, key: str, start: int, target: torch.Tensor) -> None:
        """Fill the flat `target` from a slot's state `key`, from element `start` on."""
        self._copy(lambda: self._torch_state_dict()["state"][slot][key], start, target)

    def copy_masters(self, slot: int, start: int, target: torch.Tensor) -> None:
        """Fill the flat `target` from a slot's master weights, from element `start` on."""
        self._copy(lambda: self._masters(slot), start, target)

    def _copy(self, find_source: Callable[[], torch.Tensor], start: int, target: torch.Tensor) -> None:
        """Pages stay in memory while their mapping lives. So the file is mapped anew after each window's worth."""
        # First, since it says so properly if the file is missing.
        self._contents()
        window_bytes = max(_LEAST_WINDOW_BYTES, self._path.stat().st_size // _MOST_WINDOWS)
        window = window_bytes // target.element_size()
        for offset in range(0, target.numel(), window):
            stretch = target[offset : offset + window]
            first = start + offset
            # The source is in no variable, which would keep the old mapping alive.
            stretch.copy_(find_source().detach().reshape(-1)[first : first + len(stretch)])
            self._bytes_copied += stretch.nbytes
            if self._bytes_copied >= window_bytes:
                self._unmap()

    def _contents(self) -> Any:
        if self._mapped is None:
            self._mapped = map_file(self._path)
        return self._mapped

    def _unmap(self) -> None:
        self._mapped = None
        self._bytes_copied = 0

    def _wrapper_state_dict(self) -> dict[str, Any]:
        return self._contents()["optimizer_state_dict"]

    def _torch_state_dict(self) -> dict[str, Any]:
        if self.flat:
            return self._wrapper_state_dict()["base_optimizer_state"]
        return self._contents()["optimizer"]

    def _masters(self, slot: int) -> torch.Tensor:
        return self._wrapper_state_dict()["single_partition_of_fp32_groups"][slot]


class OptimizerFiles:
    """The optimizer files of one checkpoint that a rank has asked for, with one `OptimizerFile` for each."""

    def __init__(self, files: CheckpointFiles) -> None:
        self._files = files
        self._by_name: dict[str, OptimizerFile] = {}

    def of(self, stage: SavedStage, replica: int) -> OptimizerFile:
        """Return the file with that replica's share of the stage's optimizer."""
        name = stage.shares[replica].file
        if name not in self._by_name:
            self._by_name[name] = OptimizerFile(self._files.path(name), bool(stage.flat), stage.shares[replica].dtypes)
        return self._by_name[name]

    def any_of(self, stage: SavedStage) -> OptimizerFile:
        """Return one of the stage's files that has been asked for already, or else replica 0's."""
        asked_for = [replica for replica, share in stage.shares.items() if share.file in self._by_name]
        return self.of(stage, min(asked_for, default=0))

    def check_readable(self) -> None:
        """Raise if any that was asked for is damaged, and leave them all unmapped."""
        for file in self._by_name.values():
            file.check_readable()
