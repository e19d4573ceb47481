"""A checkpoint of a `pipeline_module` in the unsplit model's names, joined with the base that it leaves out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...checkpoint.folder import Checkpoint
from ...checkpoint.reshard.weights import read_changed_buffers, read_excluded, read_weights
from ...engines.fingerprints import Fingerprint, fingerprint
from ...engines.records import TIED
from ...errors import DataError
from ..checkpoint_settings import checkpoint_settings
from ..peft.lora import LoraPlan, base_name
from ..peft.quantization import rounded_weight
from ..split.layer_plans import TIED_LAYER_KEY, SplitModel
from ..split.layers import FillWeights, name_in_model
from ..split.skeleton import weightless
from ..weights.filling import fresh_weights, pretrained_weights
from .values import converted, require_finite

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TrainedModel:
    """The weights in a checkpoint, checked against the model that they are said to belong to.

    Args:
        checkpoint: A checkpoint of a `pipeline_module`.
        model: The split model.
        lora: Where its adapters are, if it has any.

    Attributes:
        tensors: The saved tensors, memory-mapped, by their names in the whole model.

    Raises:
        DataError: If it is of another model, was trained with other settings, or has weights that aren't finite.
    """

    def __init__(self, checkpoint: Checkpoint, model: SplitModel, lora: LoraPlan | None) -> None:
        self._checkpoint = checkpoint
        self._model = model
        self._lora = lora
        self.tensors = {self._name_in_model(name): tensor for name, tensor in read_weights(checkpoint)}
        # The frozen weights that it leaves out, each with its fingerprint if it records one.
        self._excluded = {self._name_in_model(name): found for name, found in read_excluded(checkpoint).items()}
        self._check_tensors()
        self._check_settings()
        self._check_finite()

    def _name_in_model(self, stored_name: str) -> str:
        # A name begins with its layer's index; or with a key if the layer is tied, which only the first can be.
        indexed_name = stored_name.replace(f"{TIED}.{TIED_LAYER_KEY}.", "0.")
        layer_index, name_in_layer = indexed_name.split(".", 1)
        try:
            return name_in_model(self._model.plans[int(layer_index)].names, name_in_layer)
        except (IndexError, ValueError):
            raise self._of_another_model(f"has {stored_name}, and this model has no such layer") from None

    def _check_tensors(self) -> None:
        skeleton = self._model.skeleton
        if self._lora is None:
            shapes = {name: list(tensor.shape) for name, tensor in skeleton.model.state_dict().items()}
        else:
            shapes = self._lora.shapes
        for name, tensor in self.tensors.items():
            if name not in shapes:
                raise self._of_another_model(f"has {name}, and this model doesn't")
            if list(tensor.shape) != shapes[name]:
                raise self._of_another_model(
                    f"has {name} as {list(tensor.shape)}, and the config asks for {shapes[name]}"
                )
        held = self.tensors.keys() | self._excluded.keys()
        missing = [name for name in shapes if name not in held and not self._is_tied_head(name)]
        if self._lora is not None:
            missing += [name for name in self._lora.file_keys.values() if name in self._excluded]
        if missing:
            raise self._of_another_model(f"lacks {missing[:4]}")

    def _check_settings(self) -> None:
        given = checkpoint_settings(self._model.skeleton, self._lora)
        for name, saved in self._checkpoint.model_settings.items():
            if name in given and given[name] != saved:
                raise self._of_another_model(f"was trained with {name}={saved!r}, and this model has {given[name]!r}")

    def _check_finite(self) -> None:
        masks = {name for name, buffer in self._model.skeleton.model.named_buffers() if buffer.isinf().any()}
        require_finite(self._checkpoint, self.tensors, {name for name in self.tensors if base_name(name) in masks})

    def _is_tied_head(self, name: str) -> bool:
        skeleton = self._model.skeleton
        return skeleton.tied and f"{name}.".startswith(f"{skeleton.head_name}.")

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
        assert self._lora is not None
        keys = self._lora.keys_for(self.tensors)
        changed_buffers = map(self._name_in_model, read_changed_buffers(self._checkpoint))
        others = {*self._lora.parameter_names, *changed_buffers}.intersection(self.tensors).difference(keys.values())
        if others:
            self._require_unchanged({base_name(name): self.tensors[name] for name in others}, base)
        return {key: converted(name, self.tensors[name], dtype) for key, name in keys.items()}

    def _require_unchanged(self, held: Mapping[str, torch.Tensor], base: str) -> None:
        """Raise `DataError` unless the base's tensors that the checkpoint holds still have the base's values."""
        skeleton = self._model.skeleton
        modules = [name for plan in self._model.plans for name in plan.names if _within(name, held)]
        fill = pretrained_weights(skeleton, base, self._run_dtype(), modules, resize_embeddings=True)
        for name in modules:
            module = skeleton.copy_module(name)
            fill(name, module)
            for local_name, tensor in sorted(_within(name, held).items()):
                if not torch.equal(tensor, module.state_dict()[local_name].to(tensor.dtype)):
                    raise DataError(
                        f"{self._checkpoint.path} has other values of {name}.{local_name} than {base}, and an "
                        "adapter's file has no place for them. Export the whole model, with --merge (merge=True)."
                    )

    @torch.no_grad()
    def whole(self, base: str | None, seed: int, dtype: torch.dtype | None) -> PreTrainedModel:
        """Return the unsplit model, with its adapters merged. Only one layer at a time is held in float32.

        Args:
            base: The hub name or folder with the weights that the checkpoint leaves out. None if they were drawn.
            seed: What they were drawn from.
            dtype: The parameters' dtype, by default the run's.
        """
        if self._lora is not None:
            self._lora.check_mergeable()
        skeleton = self._model.skeleton
        run_dtype = self._run_dtype()
        fill = fresh_weights(skeleton, seed, run_dtype)
        if base and self._excluded:
            fill = pretrained_weights(skeleton, base, run_dtype, resize_embeddings=True)
        model = weightless(skeleton.model.config)
        names = [name for plan in self._model.plans for name in plan.names if not self._is_tied_head(name)]
        for name in names:
            module = self._module(name, fill, base)
            for parameter_name, parameter in module.named_parameters(prefix=name):
                parameter.data = converted(parameter_name, parameter.data, dtype or run_dtype)
            model.get_submodule(name).load_state_dict(module.state_dict(), assign=True)
        model.tie_weights()
        return model

    def _run_dtype(self) -> torch.dtype:
        recorded = [getattr(torch, found.dtype) for found in self._excluded.values() if found is not None]
        dtypes = [*recorded, *(tensor.dtype for tensor in self.tensors.values())]
        return next(dtype for dtype in dtypes if dtype.is_floating_point)

    def _module(self, name: str, fill: FillWeights, base: str | None) -> nn.Module:
        """Return the module `name` with its trained weights."""
        module = self._model.skeleton.copy_module(name)
        saved = _within(name, self.tensors)
        excluded = {base_name(full): found for full, found in self._excluded.items() if full.startswith(f"{name}.")}
        if excluded:
            fill(name, module)
            for full_name, found in excluded.items():
                self._check_and_round(module, full_name, full_name.removeprefix(f"{name}."), found, base)
        of_base = {base_name(f".{local_name}")[1:]: tensor for local_name, tensor in saved.items()}
        module.load_state_dict(of_base, strict=False, assign=True)
        if self._lora is None:
            return module
        # In half precision, a small update would be rounded twice.
        module = self._lora.adapt(name, module.float(), seed=0)
        module.load_state_dict({key: tensor.clone() for key, tensor in saved.items()}, strict=False)
        return self._lora.merge(name, module)

    def _check_and_round(
        self, module: nn.Module, name: str, local_name: str, saved: Fingerprint | None, base: str | None
    ) -> None:
        """Refuse a weight of another base; and give one that was quantized the values which the run trained against."""
        if saved is None:
            return
        weight = module.get_parameter(local_name)
        difference = saved.difference(dataclasses.replace(fingerprint(weight), quantized=saved.quantized))
        if difference is not None:
            raise DataError(
                f"{self._checkpoint.path} was trained on another frozen base than {base or 'this seed gives'}: {name} "
                f"{difference}. Put back the weights that it was trained on, or give their place: to export_model as "
                "weights=, or to the export command as model.name=."
            )
        if saved.quantized is not None:
            weight.data = rounded_weight(module.get_submodule(local_name.rpartition(".")[0]), saved.quantized)


def _within(name: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {full.removeprefix(f"{name}."): tensor for full, tensor in tensors.items() if full.startswith(f"{name}.")}
