"""One rank's part of a save: making its files, and reporting what is in them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Protocol, cast

import safetensors.torch
import torch

from .. import serialization
from ..distributed.topology import Topology
from ..engines.fingerprints import source_of
from ..engines.protocol import Engine, StateWriter
from ..engines.records import Location, OptimizerLayout
from ..log import log
from ..state.json_values import encode
from ..storage.checksums import FileSum, write_with_checksum
from ..storage.store import Store, WriteContent
from . import names
from .files import compact_json
from .index import OptimizerShare, SavedStage, SavedWeight


@dataclass(frozen=True)
class DataFiles:
    """One reader's part of the data state to save. The dicts are JSON-safe, and are stored as they are.

    Attributes:
        step: The number of steps that the data has been trained on, for the manifest.
        shared: The state that all readers have alike. Replica 0's is saved.
        own_shards: The state that only this reader has, or None if the source isn't sharded.
    """

    step: int
    shared: dict[str, Any]
    own_shards: dict[str, Any] | None


@dataclass(frozen=True)
class RankReport:
    """A report of the files that one rank wrote, for the rank that makes the index and the manifest.

    Attributes:
        topology: Which rank it is.
        is_finite: As `Engine.is_finite`.
        scripts: DeepSpeed's recovery scripts, by name; only rank 0 has any.
        stage: From replica 0, its stage's entry in the index, with no optimizer shares yet. None from the others.
        share: What it saved of the optimizer, if anything.
    """

    topology: Topology
    is_finite: bool
    scripts: dict[str, bytes]
    stage: SavedStage | None
    share: OptimizerShare | None


class FileWriter(StateWriter, Protocol):
    """Takes one rank's files: the engine's, and ours."""

    def write_bytes(self, name: str, data: bytes) -> None:
        """Make the file of this name in the checkpoint."""


class StoreWriter:
    """A `FileWriter` that writes each file at once, durably, to a checkpoint's folder.

    Attributes:
        sums: The size and checksum of each file written so far, by name.
    """

    copies_tensors = False

    def __init__(self, folder: Store) -> None:
        self._folder = folder
        self.sums: dict[str, FileSum] = {}

    def write_state(self, name: str, state: Any) -> None:
        self._write(name, lambda sink: torch.save(state, cast(BinaryIO, sink)))

    def write_bytes(self, name: str, data: bytes) -> None:
        self._write(name, lambda sink: sink.write(data))

    def _write(self, name: str, content: WriteContent) -> None:
        self.sums[name] = write_with_checksum(self._folder, name, content)


def write_rank_files(
    engine: Engine,
    data: DataFiles | None,
    writer: FileWriter,
    client_state: Mapping[str, Any] | None,
    engine_options: Mapping[str, Any],
) -> RankReport:
    """Give `writer` this rank's files, the engine's and ours. Every rank calls this."""
    topology = engine.topology
    # First, since it needs the other stages, which a failed write would leave waiting.
    unequal_copies = _check_tied_copies(engine) if topology.replica == 0 else []

    exclude_frozen = engine_options.get("exclude_frozen_parameters", engine.model.excludes_frozen)
    if exclude_frozen:
        engine_options = {**engine_options, "exclude_frozen_parameters": True}
    # Once key by key, for those who load with DeepSpeed alone; and once whole, because the engine reserves some keys.
    user_state = dict(client_state or {})
    stage_entries = {**user_state, names.CLIENT_STATE_KEY: user_state}
    if engine.gradient_scaler is not None:
        stage_entries[names.GRADIENT_SCALER_KEY] = engine.gradient_scaler.state_dict()
    # The engine may have any replica write a layer's file, which must hold replica 0's buffers all the same.
    with engine.first_replicas_buffers() as own_buffers:
        scripts = engine.save(writer, stage_entries, engine_options)
    if own_buffers and topology.replica != 0:
        writer.write_state(_buffers_file(topology), own_buffers)

    optimizer = None if engine.optimizer is None else engine.optimizer.layout()
    stage = None
    if topology.replica == 0:
        weights = _complete_weights(engine, writer, exclude_frozen, unequal_copies, own_buffers)
        stage = _describe_stage(engine, weights, optimizer)
    share = None
    if optimizer is not None and (optimizer.flat or topology.replica == 0):
        share = OptimizerShare(optimizer.file, optimizer.fragments, _slot_dtypes(optimizer))
    attributes = {} if engine.optimizer is None else engine.optimizer.attributes()
    if attributes:
        file = names.optimizer_attributes_file(
            stage=topology.stage, tensor_rank=topology.tensor_rank, replica=topology.replica
        )
        writer.write_bytes(file, compact_json(encode(attributes)))

    generators_file = names.generators_file(replica=topology.replica, member=topology.member)
    writer.write_bytes(generators_file, compact_json(encode(engine.capture_generators())))
    if data is not None and data.own_shards is not None:
        writer.write_bytes(names.reader_file(topology.replica), compact_json(data.own_shards))
    if data is not None and topology.is_main_rank:
        writer.write_bytes(names.STATE, compact_json(data.shared))
    return RankReport(topology, engine.is_finite(), scripts, stage, share)


def _buffers_file(topology: Topology) -> str:
    return names.buffers_file(stage=topology.stage, tensor_rank=topology.tensor_rank, replica=topology.replica)


def _check_tied_copies(engine: Engine) -> list[str]:
    """This stage's tied copies that differ from the first stage's. That is no reason to lose a save."""
    unequal_copies = engine.model.unequal_copies()
    for name in unequal_copies:
        log.warning(
            "The copies of the tied weight %s aren't equal: stage %d's differs from the first stage's. The checkpoint "
            "holds both, but an export and the next training step keep only the first. Change a tied weight alike on "
            "every stage that holds it.",
            name,
            engine.topology.stage,
        )
    return unequal_copies


def _complete_weights(
    engine: Engine, writer: FileWriter, exclude_frozen: bool, unequal_copies: list[str], unshared: Mapping[str, Any]
) -> dict[str, SavedWeight]:
    """Write the tensors that the engine has left out, and return where each of this stage's weights lies.

    `unshared` has the buffers that the other replicas lack, so that a layer's file which one of them wrote does too.
    """
    extra_file = names.extra_weights_file(stage=engine.topology.stage, tensor_rank=engine.topology.tensor_rank)
    extra_tensors = {}
    extra_states = {}
    saved = {}
    for weight in engine.model.weights():
        is_saved_by_another = weight.is_tied_copy and weight.name not in unequal_copies
        engine_left_it_out = exclude_frozen and weight.is_frozen
        # Without its scales a quantized weight is of no use, so it is always made again from the base.
        source = source_of(weight.value)
        if weight.is_unset:
            saved[weight.name] = SavedWeight(None)
        elif source is not None or (engine_left_it_out and engine.model.is_frozen_base(weight)):
            saved[weight.name] = SavedWeight(weight.shape, excluded=True, fingerprint=source or weight.initial)
        elif weight.location is not None and not engine_left_it_out and weight.name not in unshared:
            saved[weight.name] = SavedWeight(weight.shape, weight.location)
        elif weight.name in unshared or not _suits_safetensors(weight.value):
            saved[weight.name] = SavedWeight(weight.shape, Location(_buffers_file(engine.topology), weight.name))
            is_tensor = isinstance(weight.value, torch.Tensor)
            extra_states[weight.name] = weight.value.detach() if is_tensor else weight.value
        elif not is_saved_by_another:
            saved[weight.name] = SavedWeight(weight.shape, Location(extra_file, weight.name))
            # safetensors refuses tensors that share memory or aren't contiguous.
            tensor = weight.value.detach()
            extra_tensors[weight.name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        else:
            saved[weight.name] = SavedWeight(weight.shape)
        if weight.is_resized is not False:
            saved[weight.name] = replace(saved[weight.name], resized=True)
    if extra_tensors:
        writer.write_bytes(extra_file, safetensors.torch.save(extra_tensors))
    if extra_states:
        writer.write_state(_buffers_file(engine.topology), extra_states)
    for name in engine.model.changed_buffers() & saved.keys():
        saved[name] = replace(saved[name], changed=True)
    return saved


def _suits_safetensors(value: Any) -> bool:
    """Return whether a value is a tensor of a layout and dtype that every version of safetensors stores."""
    if not isinstance(value, torch.Tensor):
        return False
    return serialization.is_dense(value) and not value.is_quantized and not value.is_complex()


def _describe_stage(engine: Engine, weights: dict[str, SavedWeight], optimizer: OptimizerLayout | None) -> SavedStage:
    return SavedStage(
        stage=engine.topology.stage,
        tensor_rank=engine.topology.tensor_rank,
        layers=engine.model.layers,
        file=engine.stage_file,
        weights=weights,
        forward_passes=engine.forward_passes,
        precision=engine.precision,
        zero_stage=engine.zero_stage,
        optimizer_name=engine.optimizer_name,
        scheduler_name=engine.scheduler_name,
        flat=None if optimizer is None else optimizer.flat,
        groups=None if optimizer is None else optimizer.groups,
        shares={},
    )


def _slot_dtypes(optimizer: OptimizerLayout) -> list[str]:
    """Return `OptimizerShare.dtypes`, by which a load tells state with its own dtype from a model's new dtype."""
    for slot in optimizer.slots:
        for key, value in optimizer.torch_optimizer.state.get(slot, {}).items():
            if key != "step" and isinstance(value, torch.Tensor) and value.dtype != slot.dtype:
                return [str(each.dtype) for each in optimizer.slots]
    return []
