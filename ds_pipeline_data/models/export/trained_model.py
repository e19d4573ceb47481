"""A checkpoint of a `pipeline_module` in the unsplit model's names, and the adapter in it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...checkpoint.folder import Checkpoint
from ...checkpoint.reshard.weights import read_changed_buffers, read_excluded, read_weights
from ...engines.records import TIED
from ...errors import DataError
from ..checkpoint_settings import checkpoint_settings
from ..peft.lora import LoraPlan, base_name
from ..split.layer_plans import TIED_LAYER_KEY, SplitModel
from ..split.layers import name_in_model
from ..split.weightless import is_within
from ..weights.filling import pretrained_weights
from .values import converted, require_finite


class TrainedModel:
    """The weights in a checkpoint, checked against the model that they are said to belong to.

    Args:
        checkpoint: A checkpoint of a `pipeline_module`.
        model: The split model.
        lora: Where its adapters are, if it has any.

    Attributes:
        tensors: The saved tensors, memory-mapped, by their names in the whole model.
        excluded: The frozen weights that it leaves out, each with its fingerprint if it records one.
        run_dtype: The dtype that it was trained in.

    Raises:
        DataError: If it is of another model, or was trained with other settings.
    """

    def __init__(self, checkpoint: Checkpoint, model: SplitModel, lora: LoraPlan | None) -> None:
        self._checkpoint = checkpoint
        self.path = checkpoint.path
        self.model = model
        self.lora = lora
        self.tensors = {self._name_in_model(name): tensor for name, tensor in read_weights(checkpoint)}
        self.excluded = {self._name_in_model(name): found for name, found in read_excluded(checkpoint).items()}
        self._check_tensors()
        self._check_settings()
        self.run_dtype = self._run_dtype()
        self._masks = {name for name, buffer in model.skeleton.model.named_buffers() if buffer.isinf().any()}

    def _name_in_model(self, stored_name: str) -> str:
        # A name begins with its layer's index; or with a key if the layer is tied, which only the first can be.
        indexed_name = stored_name.replace(f"{TIED}.{TIED_LAYER_KEY}.", "0.")
        layer_index, name_in_layer = indexed_name.split(".", 1)
        try:
            return name_in_model(self.model.plans[int(layer_index)].names, name_in_layer)
        except (IndexError, ValueError):
            raise self._of_another_model(f"has {stored_name}, and this model has no such layer") from None

    def _check_tensors(self) -> None:
        skeleton = self.model.skeleton
        if self.lora is None:
            shapes = {name: list(tensor.shape) for name, tensor in skeleton.model.state_dict().items()}
        else:
            shapes = self.lora.shapes
        for name, tensor in self.tensors.items():
            if name not in shapes:
                raise self._of_another_model(f"has {name}, and this model doesn't")
            if list(tensor.shape) != shapes[name]:
                raise self._of_another_model(
                    f"has {name} as {list(tensor.shape)}, and the config asks for {shapes[name]}"
                )
        held = self.tensors.keys() | self.excluded.keys()
        staged = [module for plan in self.model.plans for module in plan.names if not self._is_tied_head(module)]
        missing = [name for name in shapes if name not in held and any(is_within(name, module) for module in staged)]
        if self.lora is not None:
            missing += [name for name in self.lora.file_keys.values() if name in self.excluded]
        if missing:
            raise self._of_another_model(f"lacks {missing[:4]}")

    def _check_settings(self) -> None:
        given = checkpoint_settings(self.model.skeleton, self.lora)
        for name, saved in self._checkpoint.model_settings.items():
            if name in given and given[name] != saved:
                raise self._of_another_model(f"was trained with {name}={saved!r}, and this model has {given[name]!r}")

    def _run_dtype(self) -> torch.dtype:
        recorded = [getattr(torch, found.dtype) for found in self.excluded.values() if found is not None]
        dtypes = [*recorded, *(tensor.dtype for tensor in self.tensors.values())]
        return next(dtype for dtype in dtypes if dtype.is_floating_point)

    def take(self, name: str) -> torch.Tensor:
        """Remove a tensor from `tensors` and return it, so that its file leaves the memory once all are dropped."""
        tensor = self.tensors.pop(name)
        self._check_finite({name: tensor})
        return tensor

    def _check_finite(self, tensors: Mapping[str, torch.Tensor]) -> None:
        require_finite(self._checkpoint, tensors, {name for name in tensors if base_name(name) in self._masks})

    def _is_tied_head(self, name: str) -> bool:
        skeleton = self.model.skeleton
        return skeleton.tied and is_within(name, skeleton.head_name)

    def _of_another_model(self, finding: str) -> DataError:
        return DataError(
            f"{self._checkpoint.path} {finding}. Export it with the config of the model that it holds, added tokens "
            "included, and with the lora= and adapter= that it was trained with."
        )

    def adapter(self, base: str, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
        """Return the tensors of the adapter's file, by their keys in it.

        The base is read only if the checkpoint holds other parameters or changed buffers, which must be as the base's.

        Args:
            base: The hub name or folder of the model that the adapter is for.
            dtype: The tensors' dtype, by default the run's.
        """
        assert self.lora is not None
        self._check_finite(self.tensors)
        keys = self.lora.keys_for(self.tensors)
        changed_buffers = map(self._name_in_model, read_changed_buffers(self._checkpoint))
        others = {*self.lora.parameter_names, *changed_buffers}.intersection(self.tensors).difference(keys.values())
        if others:
            self._require_unchanged({base_name(name): self.tensors[name] for name in others}, base)
        return {key: converted(name, self.tensors[name], dtype) for key, name in keys.items()}

    def _require_unchanged(self, held: Mapping[str, torch.Tensor], base: str) -> None:
        """Raise `DataError` unless the base's tensors that the checkpoint holds still have the base's values."""
        skeleton = self.model.skeleton
        modules = [name for plan in self.model.plans for name in plan.names if _within(name, held)]
        fill = pretrained_weights(skeleton, base, self.run_dtype, modules, resize_embeddings=True)
        for name in modules:
            module = skeleton.copy_module(name)
            fill(name, module)
            for local_name, tensor in sorted(_within(name, held).items()):
                if not torch.equal(tensor, module.state_dict()[local_name].to(tensor.dtype)):
                    raise DataError(
                        f"{self._checkpoint.path} has other values of {name}.{local_name} than {base}, and an "
                        "adapter's file has no place for them. Export the whole model, with --merge (merge=True)."
                    )


def _within(name: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {full.removeprefix(f"{name}."): tensor for full, tensor in tensors.items() if full.startswith(f"{name}.")}
