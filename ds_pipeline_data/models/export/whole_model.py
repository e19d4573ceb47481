"""Writing a trained model whole: its checkpoint joined with its base, and its adapters merged, a layer at a time."""

from __future__ import annotations

import dataclasses
from functools import partial
from pathlib import Path

import torch

from ...engines.fingerprints import fingerprint
from ...errors import DataError
from ..peft.experts import PackedStack
from ..peft.lora import base_name
from ..peft.merging import merged
from ..peft.quantization import rounded_weight
from ..split.weightless import is_within
from ..upstream import as_stored
from ..weights.files import WeightFiles
from ..weights.filling import FreshWeights, pretrained_weights
from .shards import Group, shard_bytes, write_shards
from .trained_model import TrainedModel
from .values import converted


class WholeModelWriter:
    """Writes what `save_pretrained` would for the unsplit model. It holds a shard or a layer, whichever is larger.

    Args:
        trained: The checkpoint, which gives up its tensors as they are written.
        base: The hub name or folder with the weights that it leaves out. Empty if they were drawn.
        seed: What they were drawn from.
        dtype: The parameters' dtype, by default the run's.

    Raises:
        DataError: If the adapters can't be merged, or the base doesn't fit the model.
    """

    def __init__(self, trained: TrainedModel, base: str, seed: int, dtype: torch.dtype | None) -> None:
        self._trained = trained
        self._skeleton = skeleton = trained.model.skeleton
        self._lora = trained.lora
        self._base = base
        self._dtype = dtype or trained.run_dtype
        if self._lora is not None:
            self._lora.check_mergeable()
        # By the unsplit model's names for its own tensors, their names in the checkpoint.
        self._saved = {base_name(name): name for name in trained.tensors}
        self._excluded = {base_name(name): found for name, found in trained.excluded.items()}
        self._expected = skeleton.model.state_dict()
        self._read_base = FreshWeights(skeleton, seed, trained.run_dtype).tensor
        files = None
        if base and (self._excluded or skeleton.towers):
            files = WeightFiles(base)
            needed: list[str] | None = None if self._excluded else []
            stored = pretrained_weights(skeleton, files, trained.run_dtype, needed, resize_embeddings=True, seed=seed)
            self._read_base = stored.tensor
            self._expected = {name: tensor for name, tensor in self._expected.items() if not stored.lacks_tower(name)}
        self._shard_bytes = shard_bytes(files or _files_at_hand(base))

    @torch.no_grad()
    def write(self, folder: Path) -> None:
        """Write the weights and the configs into a new folder."""
        folder.mkdir()
        model = self._skeleton.model
        groups = [Group(sum(map(self._size, names)), partial(self._stored_tensors, names)) for names in self._groups()]
        with torch.device("cpu"):
            write_shards(folder, groups, self._shard_bytes)
        config = model.config
        config.architectures = [type(model).__name__]
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            if part is not None:
                part.dtype = self._dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")

    def _groups(self) -> list[list[str]]:
        """Return the names of the tensors of each layer, a tower's too. transformers may store some of them joined."""
        skeleton = self._skeleton
        tied_head = f"{skeleton.head_name}.weight" if skeleton.tied else None
        groups: dict[str, list[str]] = {}
        for name in self._expected:
            if name != tied_head:
                parts = name.split(".")
                end = next((place + 1 for place, part in enumerate(parts) if part.isdecimal()), len(parts) - 1)
                groups.setdefault(".".join(parts[:end]), []).append(name)
        return list(groups.values())

    def _size(self, name: str) -> int:
        tensor = self._expected[name]
        return tensor.numel() * self._dtype.itemsize if tensor.is_meta else tensor.nbytes

    def _stored_tensors(self, names: list[str]) -> dict[str, torch.Tensor]:
        """Return these tensors as they are exported, under the names that they are stored by."""
        tensors: dict[str, torch.Tensor] = {}
        for name in names:
            if name in tensors:
                continue
            owner = name.rpartition(".")[0]
            is_adapted = self._lora is not None and self._lora.adapts(owner)
            found = self._merged(owner) if is_adapted else {name: self._unmerged(name)}
            for own_name in list(found):
                # In the skeleton only parameters are on the meta device. A buffer keeps its dtype.
                dtype = self._dtype if self._expected[own_name].is_meta else None
                tensors[own_name] = converted(own_name, found.pop(own_name), dtype)
        return as_stored(self._skeleton.model, tensors)

    def _merged(self, name: str) -> dict[str, torch.Tensor]:
        """Return the tensors of an adapted module, with its adapters added."""
        assert self._lora is not None
        module = self._skeleton.copy_module(name)
        # The sum is rounded to the weight's dtype, and is to be rounded only once.
        dtype = self._dtype if self._dtype == self._trained.run_dtype else torch.float32
        own = {}
        for local in module.state_dict():
            # It is changed in place, and a saved one is mapped from the checkpoint's file.
            own[local] = self._unmerged(f"{name}.{local}").to(dtype, copy=f"{name}.{local}" in self._saved)
        module.load_state_dict(own, assign=True)
        module = self._lora.adapt(name, module, seed=0)
        adapters = [saved for saved in self._trained.tensors if is_within(saved, name)]
        module.load_state_dict(
            {saved.removeprefix(f"{name}."): self._trained.take(saved) for saved in adapters}, strict=False
        )
        return merged(module).state_dict(prefix=f"{name}.")

    def _unmerged(self, name: str) -> torch.Tensor:
        """Return a tensor of the model as the run had it: saved, or the base's, and rounded if it was quantized."""
        if name in self._saved:
            return self._trained.take(self._saved[name])
        weight = self._read_base(name)
        saved = self._excluded.get(name)
        if saved is None:
            return weight
        difference = saved.difference(dataclasses.replace(fingerprint(weight), quantized=saved.quantized))
        if difference is not None:
            raise DataError(
                f"{self._trained.path} was trained on another frozen base than {self._base or 'this seed gives'}: "
                f"{name} {difference}. Put back the weights that it was trained on, or give their place: to "
                "export_model as weights=, or to the export command as model.name=."
            )
        if saved.quantized is None:
            return weight
        if weight.ndim == 3:
            return PackedStack(weight, saved.quantized, "cpu").unpacked()
        linear = self._skeleton.copy_module(name.rpartition(".")[0])
        linear.load_state_dict({"weight": weight}, strict=False, assign=True)
        linear.register_parameter("bias", None)
        return rounded_weight(linear, saved.quantized)


def _files_at_hand(base: str) -> WeightFiles | None:
    """Return the files of a base whose weights aren't needed, if it is a folder that still has them."""
    return WeightFiles(base) if base and Path(base, "model.safetensors.index.json").is_file() else None
