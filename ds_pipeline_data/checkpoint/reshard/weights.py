"""Reading a checkpoint's weights by name."""

import copy
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ...engines.fingerprints import Fingerprint, fingerprint, source_of, value_digest
from ...engines.protocol import StageModel
from ...engines.records import TIED, Location, Weight, layer_of
from ...errors import Conflict, ResumeError
from ...log import log
from ...migration.checkpoint import predates_checksums, warn_of_drift, warn_of_quantized_experts
from .. import names
from ..files import CheckpointFiles, DamageError
from ..folder import Checkpoint
from ..index import SavedStage, SavedWeight, read_index
from .deepspeed_files import map_file, read_tensors
from .stages import SavedStages
from .tied_copies import copy_distances

_DTYPE_OF_PRECISION = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class WeightsPlan:
    """The place in a checkpoint of each of this rank's weights.

    Args:
        model: This rank's part of the model.
        saved: The checkpoint's stages.
        files: Its files.
        strict: Whether the model must have the same layers and tensors as the saved one, and the same frozen base.
        replica: The saved replica whose buffers to take.

    Attributes:
        lacks_frozen: Whether the checkpoint leaves out frozen weights, of any stage.
        merged: The names of the tensors of tied modules that aren't tied themselves, and of which this rank can take
            only the first of several stages' different values.

    Raises:
        ResumeError: If the checkpoint is of another model, or was trained on another base.
    """

    def __init__(
        self, model: StageModel, saved: SavedStages, files: CheckpointFiles, strict: bool, replica: int
    ) -> None:
        self._model = model
        self._files = files
        self._locations: dict[str, Location] = {}
        self.lacks_frozen = any(weight.excluded for stage in saved.all for weight in stage.weights.values())
        self._replicas_buffers = _replicas_buffers(model, saved, files, replica)

        # The buffers that were None when they were saved.
        self._unset: list[str] = []
        # The dtypes to which saved buffers are converted. The others keep their own.
        self._dtypes: dict[str, torch.dtype] = {}

        weights = [weight for weight in model.weights() if not _is_switched_off(weight, saved)]
        dtypes = {parameter.dtype for parameter in model.parameters().values()}
        same_precision = not dtypes or _DTYPE_OF_PRECISION[saved.nearest.precision] in dtypes
        missing = []
        other_base = []
        changed_base = []
        newly_quantized = []
        for weight in weights:
            copies = _saved_copies(weight.name, saved)
            if not copies or (copies[0].is_unset and not _is_resized(weight, copies[0])):
                missing.append(weight.name)
                continue
            best = copies[0]
            difference = _base_difference(weight, best)
            if difference is not None:
                if _began_as_saved(weight, best):
                    changed_base.append(weight.name)
                else:
                    other_base.append(f"{weight.name} {difference}")
                continue
            if _is_newly_quantized(weight, best):
                newly_quantized.append(weight.name)
                continue
            _check_shape(weight, best)
            if _takes_live_dtype(weight, best, same_precision):
                self._dtypes[weight.name] = weight.value.dtype
            locations = [entry.location for entry in copies if entry.location is not None]
            if best.is_unset:
                self._unset.append(weight.name)
            elif locations:
                self._locations[weight.name] = locations[0]

        unused = _unused_names(model, {weight.name for weight in weights}, saved)
        if strict and (missing or unused or saved.total_layers != model.total_layers):
            raise ResumeError(
                f"the checkpoint is of another model: it has {saved.total_layers} layers and this one "
                f"{model.total_layers}; it lacks {missing[:6]} and has {unused[:6]} besides. Build the model as it "
                "was, or pass load_module_strict=False.",
                conflict=Conflict.MODEL,
            )
        if other_base:
            _report_other_base(other_base, strict)
        if changed_base:
            _report_changed_base(changed_base, strict)
        if newly_quantized:
            warn_of_quantized_experts(newly_quantized[0])
        untied = {weight.name for weight in weights if weight.name.startswith(f"{TIED}.")} - model.tied_names()
        self.merged = sorted(name for name in untied if _count_values(name, saved, files) > 1)

    def check_readable(self) -> None:
        """Raise if a file is damaged, which must show before any weight has changed."""
        for file, keys in _keys_by_file(self._locations).items():
            read_tensors(self._files.path(file), keys)

    def apply(self) -> None:
        """Load the weights, and this replica's buffers."""
        self.load_shared_weights()
        self._model.load_buffers(self._converted(self._replicas_buffers))

    def load_shared_weights(self) -> None:
        """Load the weights and replica 0's buffers, a layer at a time. Each buffer takes its saved shape."""
        self._model.load_buffers(dict.fromkeys(self._unset))
        by_layer: dict[str, dict[str, Location]] = defaultdict(dict)
        for name, location in self._locations.items():
            by_layer[layer_of(name)][name] = location
        # A file that has tensors of several layers is read once.
        layer_counts = Counter(file for locations in by_layer.values() for file in _keys_by_file(locations))
        shared = {
            file: read_tensors(self._files.path(file), keys)
            for file, keys in _keys_by_file(self._locations).items()
            if layer_counts[file] > 1
        }
        for locations in by_layer.values():
            tensors: dict[str, Any] = {}
            for file, keys in _keys_by_file(locations).items():
                if file in shared:
                    tensors |= {name: shared[file].pop(name) for name in keys}
                else:
                    tensors |= read_tensors(self._files.path(file), keys)
            self._model.load_weights(self._converted(tensors))

    def _converted(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` with the floating-point buffers among them in the dtypes that they are to have."""
        converted = dict(values)
        for name in values.keys() & self._dtypes.keys():
            if values[name] is not None and values[name].is_floating_point():
                converted[name] = values[name].to(self._dtypes[name])
        return converted


def _is_resized(live: Weight, saved: SavedWeight) -> bool:
    """Return whether a buffer's shape is state, because training has changed it in the saved run or in this one."""
    return live.is_buffer and (saved.resized or bool(live.is_resized))


def _is_switched_off(live: Weight, saved: SavedStages) -> bool:
    """Return whether a buffer is None by the model's design, as in a BatchNorm that tracks no statistics."""
    if not live.is_unset:
        return False
    copies = _saved_copies(live.name, saved)
    return not copies or not _is_resized(live, copies[0])


def _takes_live_dtype(live: Weight, saved: SavedWeight, same_precision: bool) -> bool:
    """Return whether a saved floating-point buffer is converted to the dtype of the live one.

    One whose dtype training may have changed keeps it, unless this run has another precision.
    """
    if not live.is_buffer or live.is_unset or live.is_resized or not live.value.is_floating_point():
        return False
    return not (saved.resized and same_precision)


def _replicas_buffers(model: StageModel, saved: SavedStages, files: CheckpointFiles, replica: int) -> dict[str, Any]:
    """Return copies of the buffers of this rank's layers in which a saved replica differed from replica 0."""
    if replica == 0:
        return {}
    wanted = model.buffer_names()
    buffers: dict[str, Any] = {}
    for stage in saved.holding_any(wanted):
        file = names.buffers_file(stage=stage.stage, tensor_rank=stage.tensor_rank, replica=replica)
        stored = map_file(files.path(file)) if file in files.names else {}
        buffers |= {name: stored[name] for name in wanted if name in stored and saved.holding(name) is stage}
    return copy.deepcopy(buffers)


def _count_values(name: str, saved: SavedStages, files: CheckpointFiles) -> int:
    """Return how many different values a tensor has on the saved stages that this rank takes over."""
    entries = [stage.weights[name] for stage in saved.overlapping if name in stage.weights]
    locations = [entry.location for entry in entries if entry.location is not None]
    if len(locations) < 2:
        return len(locations)
    return len({value_digest(read_tensors(files.path(place.file), {name: place.key})[name]) for place in locations})


def _base_difference(live: Weight, saved: SavedWeight) -> str | None:
    """Return how the model's weight differs from one that the checkpoint leaves out, or None if it doesn't."""
    if saved.fingerprint is None:
        return None
    found = fingerprint(live.value)
    if _is_newly_quantized(live, saved):
        found = dataclasses.replace(found, quantized=None)
    return saved.fingerprint.difference(found)


def _is_newly_quantized(live: Weight, saved: SavedWeight) -> bool:
    """Return whether a weight is a stack of experts that is quantized now, and was left whole when it was saved."""
    was_whole = saved.fingerprint is not None and saved.fingerprint.quantized is None
    return was_whole and len(saved.shape or ()) == 3 and source_of(live.value) is not None


def _began_as_saved(live: Weight, saved: SavedWeight) -> bool:
    """Return whether a weight that the checkpoint leaves out had the saved values when the engine was wrapped."""
    if saved.fingerprint is None or live.initial is None:
        return False
    return saved.fingerprint.difference(live.initial) is None


def _report_changed_base(changed: list[str], strict: bool) -> None:
    """Refuse, or without `strict` warn of, weights that the checkpoint leaves out and that this engine has changed."""
    finding = (
        f"the checkpoint leaves out {changed[0]}, which was frozen then, and this engine has changed that weight since "
        f"it was built ({len(changed)} of this stage's weights differ)."
    )
    if strict:
        raise ResumeError(f"{finding} Start the job again, and load the checkpoint into the newly built model.")
    log.warning("With load_module_strict=False it is loaded, though %s It keeps its present values.", finding)


def _report_other_base(differences: list[str], strict: bool) -> None:
    """Refuse, or without `strict` warn of, weights that the checkpoint leaves out and that the model has others of."""
    finding = (
        f"the checkpoint holds only what was trained, and was trained on another frozen base: {differences[0]} "
        f"({len(differences)} of this stage's weights differ)."
    )
    if strict:
        raise ResumeError(
            f"{finding} Build the model from the same weights, in the same precision; or, to go on with this base, "
            "pass load_module_strict=False. If this engine has trained these weights, start the job again instead.",
            conflict=Conflict.MODEL,
        )
    log.warning("With load_module_strict=False it is loaded, though %s", finding)


def read_excluded(checkpoint: Checkpoint) -> dict[str, Fingerprint | None]:
    """Return the frozen weights that a checkpoint leaves out, by their names in the `PipelineModule`."""
    with checkpoint.files() as files:
        stages = read_index(files)
    return {name: weight.fingerprint for stage in stages for name, weight in stage.weights.items() if weight.excluded}


def read_changed_buffers(checkpoint: Checkpoint) -> set[str]:
    """Return the names in the `PipelineModule` of the buffers that a checkpoint records as changed by training."""
    with checkpoint.files() as files:
        stages = read_index(files)
    return {
        name for stage in stages for name, weight in stage.weights.items() if weight.changed and not weight.is_unset
    }


def read_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor of the whole model once, memory-mapped, with its name in the `PipelineModule`.

    Raises:
        ResumeError: If the checkpoint is tensor-parallel, or a file is damaged.

    Example:
        state_dict = dict(read_weights(find_checkpoint("run/checkpoints")))
    """
    if checkpoint.layout["tensor_ranks"] > 1:
        raise ResumeError(f"{checkpoint.path} is tensor-parallel, and only its model knows how to join its tensors.")
    try:
        with checkpoint.files() as files:
            stages = read_index(files)
            if predates_checksums(checkpoint.manifest):
                for found in copy_distances(files, stages):
                    warn_of_drift(checkpoint.path, *found)
            yield from _all_weights(files, stages)
    except DamageError as damage:
        raise ResumeError(f"{checkpoint.path} can't be read: {damage}. Choose another checkpoint by its tag.") from None


def _all_weights(files: CheckpointFiles, stages: list[SavedStage]) -> Iterator[tuple[str, torch.Tensor]]:
    locations: dict[str, Location] = {}
    last_layer = max(layer for stage in stages for layer in stage.layers)
    # Of a tied weight, the first stage's copy.
    for stage in sorted(stages, key=lambda stage: stage.stage):
        for name, weight in stage.weights.items():
            # Every stage has the loss function's tensors, and only the one that computes the loss trains them.
            is_of_layer = name.partition(".")[0].isdecimal() or name.startswith(f"{TIED}.")
            is_tensor = weight.shape is not None
            if is_tensor and weight.location is not None and (is_of_layer or last_layer in stage.layers):
                locations.setdefault(name, weight.location)
    for file, keys in _keys_by_file(locations).items():
        yield from read_tensors(files.path(file), keys).items()


def _saved_copies(name: str, saved: SavedStages) -> list[SavedWeight]:
    """Every saved stage's entry for a tensor, the best first. A tied weight may be stored by only one of them."""
    stages = [saved.holding(name), *saved.all]
    return [stage.weights[name] for stage in stages if name in stage.weights]


def _check_shape(live: Weight, saved: SavedWeight) -> None:
    """Refuse another shape, unless training changes it or the module's own load hook may."""
    if live.shape is not None and live.shape != saved.shape and not (_is_resized(live, saved) or live.has_load_hook):
        raise ResumeError(
            f"{live.name} has the shape {live.shape}, but was saved as {saved.shape}. "
            "Build the model as it was when the checkpoint was saved."
        )


def _unused_names(model: StageModel, live_names: set[str], saved: SavedStages) -> list[str]:
    """Return the saved tensors of this rank's layers that those layers don't have."""
    prefixes = tuple(f"{layer}." for layer in model.layers)
    unused = []
    for stage in saved.all:
        stored = [name for name, weight in stage.weights.items() if not weight.is_unset]
        unused += [name for name in stored if name.startswith(prefixes) and name not in live_names]
    return unused


def _keys_by_file(locations: dict[str, Location]) -> dict[str, dict[str, str]]:
    """Return, for each file, the key in it of each tensor, by the tensor's name."""
    by_file: dict[str, dict[str, str]] = defaultdict(dict)
    for name, location in locations.items():
        by_file[location.file][name] = location.key
    return by_file
