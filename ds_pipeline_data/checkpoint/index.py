"""The index by which DeepSpeed's own files can be read by parameter name, on any layout."""

from typing import Any

import torch

from .. import upstream
from ..ranks.layout import Layout
from .folder import OURS
from .live import TIED, layers_of, live_optimizer, optimizer_name

Index = dict[str, Any]


def part_name(stage: int, tensor_rank: int) -> str:
    return f"{stage}.{tensor_rank}"


def own_index(engine: Any, layout: Layout, exclude_frozen: bool) -> tuple[Index, dict[str, torch.Tensor]]:
    """This rank's entries, and the tensors that DeepSpeed leaves out of its files."""
    name, optimizer = part_name(layout.stage, layout.tensor_rank), live_optimizer(engine)
    part: dict[str, Any] = {"shares": {}}
    if optimizer is not None and (optimizer.flat or layout.replica == 0):
        file = upstream.partition_file(engine) if optimizer.flat else upstream.stage_file(engine)
        part["shares"][str(layout.replica)] = {"file": file, "pieces": optimizer.pieces}
    if layout.replica:
        return {name: part}, {}
    weights, left_out = _weights(engine.module, extras_file(name), exclude_frozen)
    part.update(
        layers=sorted(upstream.local_layers(engine.module)),
        file=upstream.stage_file(engine),
        weights=weights,
        micro_offset=engine.module.micro_offset,
        precision=precision_of(engine),
        zero=int(engine.zero_optimization_stage()),
        optimizer=optimizer_name(engine),
        scheduler=scheduler_name(engine),
        flat=optimizer and optimizer.flat,
        groups=optimizer and optimizer.groups,
    )
    return {name: part}, left_out


def merge_indexes(one: Index, other: Index) -> Index:
    merged = dict(one)
    for name, part in other.items():
        known = merged.get(name, {"shares": {}})
        merged[name] = {**known, **part, "shares": {**known["shares"], **part["shares"]}}
    return merged


def extras_file(part: str) -> str:
    return f"{OURS}/weights-{part}.safetensors"


def precision_of(engine: Any) -> str:
    return "bf16" if engine.bfloat16_enabled() else "fp16" if engine.fp16_enabled() else "fp32"


def scheduler_name(engine: Any) -> str | None:
    return None if engine.lr_scheduler is None else type(engine.lr_scheduler).__name__


def _weights(module: Any, extras: str, exclude_frozen: bool) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """For each tensor its shape, and the file and key that hold it."""
    layers, entries, left_out = upstream.local_layers(module), {}, {}
    for name, value in module.state_dict(keep_vars=True).items():
        entry: dict[str, Any] = {"shape": list(value.shape) if isinstance(value, torch.Tensor) else None}
        # DeepSpeed saves a tied module only where it is called without a forward_fn.
        saving = [index for index in layers_of(name, layers) if getattr(layers[index], "forward_fn", None) is None]
        if exclude_frozen and isinstance(value, torch.nn.Parameter) and not value.requires_grad:
            entry["excluded"] = True
        elif saving:
            prefix = f"{TIED}.{layers[saving[0]].key}." if name.startswith(TIED) else f"{saving[0]}."
            entry.update(file=upstream.layer_file(module, saving[0]), key=name.removeprefix(prefix))
        elif isinstance(value, torch.Tensor) and not _is_copy_of_earlier_stage(module, name):
            entry.update(file=extras, key=name)
            left_out[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        entries[name] = entry
    return entries, left_out


def _is_copy_of_earlier_stage(module: Any, name: str) -> bool:
    return any(
        name == f"{TIED}.{key}.{attribute}" and module.global_rank != min(tie["ranks"])
        for key, tie in module.tied_comms.items()
        for attribute in tie["weight_attr"]
    )


class SavedParts:
    """The saved stages of one tensor rank, seen from the layers that a rank holds now."""

    def __init__(self, index: Index, tensor_rank: int, layers: dict[int, Any]) -> None:
        self._layers = layers
        self.all = [part for name, part in sorted(index.items()) if name.endswith(f".{tensor_rank}")]
        self._holding = {layer: part for part in self.all for layer in part["layers"]}
        self.layer_count = len(self._holding)
        # The stage that held this rank's first layer, and whether it held exactly the same ones.
        self.nearest = self._holding.get(min(layers, default=0), self.all[0])
        self.same_layers = self.nearest["layers"] == sorted(layers)

    def holding(self, name: str) -> dict[str, Any]:
        if self.same_layers:
            return dict(self.nearest)
        # What belongs to no layer is on every stage, and is used on the one that computes the loss.
        layer = next(iter(layers_of(name, self._layers)), self.layer_count - 1)
        return dict(self._holding.get(layer, self.nearest))
