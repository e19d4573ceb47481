"""One rank's part of a save: writing its files to the staging folder, and reporting what it wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..engines.accelerator import capture_generators
from ..engines.protocol import Engine, WriteContent
from ..engines.records import Location, OptimizerLayout
from ..errors import DataError
from ..ranks.layout import Layout
from ..state.json_values import encode
from . import names
from .files import compact_json, sync
from .index import OptimizerShare, SavedStage, SavedWeight


@dataclass(frozen=True)
class DataFiles:
    """What one reader has to save of the data's state. The dicts are JSON-safe, and are stored as they are.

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
    """What one rank wrote, for the rank that makes the index and the manifest.

    Attributes:
        layout: Which rank it is.
        sizes: The size of each of its files, by name.
        stage: From replica 0, its stage's entry in the index, with no optimizer shares yet. None from the others.
        share: What it saved of the optimizer, if anything.
    """

    layout: Layout
    sizes: dict[str, int]
    stage: SavedStage | None
    share: OptimizerShare | None


class StagingWriter:
    """Writes files into a staged checkpoint, and syncs each.

    Attributes:
        path: The staged checkpoint's folder.
        sizes: The size of each file written so far, by name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sizes: dict[str, int] = {}

    def write(self, name: str, write_content: WriteContent) -> None:
        """Make the file `name` by calling `write_content` with its path. Raises `DataError` if the disk refuses."""
        path = self.path / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_content(path)
            sync(path)
        except (OSError, RuntimeError) as error:
            # torch.save hides a failed write behind a RuntimeError of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise DataError(
                f"{path} could not be written ({cause}). The earlier checkpoints are unharmed. Free some space or "
                "mend the folder's permissions, and save again."
            ) from error
        self.sizes[name] = path.stat().st_size

    def write_json(self, name: str, value: Any) -> None:
        """Make the file `name` of a JSON-safe value."""
        self.write(name, lambda path: path.write_text(compact_json(value)))


def write_rank_files(
    engine: Engine,
    data: DataFiles | None,
    staged: Path,
    client_state: Mapping[str, Any] | None,
    engine_options: Mapping[str, Any],
) -> RankReport:
    """Write this rank's files, the engine's and ours, into the folder `staged`. Every rank calls this."""
    layout = engine.layout
    writer = StagingWriter(staged)

    # Once key by key, for those who load with DeepSpeed alone; and once whole, because the engine reserves some keys.
    user_state = dict(client_state or {})
    engine.save(staged, {**user_state, names.CLIENT_STATE_KEY: user_state}, writer.write, engine_options)

    optimizer = None if engine.optimizer is None else engine.optimizer.layout()
    stage = None
    if layout.replica == 0:
        weights = _complete_weights(engine, writer, engine_options.get("exclude_frozen_parameters", False))
        stage = _describe_stage(engine, weights, optimizer)
    share = None
    if optimizer is not None and (optimizer.flat or layout.replica == 0):
        share = OptimizerShare(optimizer.file, optimizer.fragments)

    generators_file = names.generators_file(replica=layout.replica, member=layout.member)
    writer.write_json(generators_file, encode(capture_generators()))
    if data is not None and data.own_shards is not None:
        writer.write_json(names.reader_file(layout.replica), data.own_shards)
    if data is not None and layout.speaks:
        writer.write_json(names.STATE, data.shared)
    return RankReport(layout, writer.sizes, stage, share)


def _complete_weights(engine: Engine, writer: StagingWriter, exclude_frozen: bool) -> dict[str, SavedWeight]:
    """Write the tensors that the engine has left out, and return where each of this stage's weights lies."""
    extra_file = names.extra_weights_file(stage=engine.layout.stage, tensor_rank=engine.layout.tensor_rank)
    extra_tensors = {}
    saved = {}
    for weight in engine.model.weights():
        if exclude_frozen and weight.is_frozen:
            saved[weight.name] = SavedWeight(weight.shape, excluded=True)
        elif weight.location is not None:
            saved[weight.name] = SavedWeight(weight.shape, weight.location)
        elif isinstance(weight.value, torch.Tensor) and not weight.is_tied_copy:
            saved[weight.name] = SavedWeight(weight.shape, Location(extra_file, weight.name))
            # safetensors refuses tensors that share memory or aren't contiguous.
            tensor = weight.value.detach()
            extra_tensors[weight.name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        else:
            saved[weight.name] = SavedWeight(weight.shape)
    if extra_tensors:
        writer.write(extra_file, lambda path: safetensors.torch.save_file(extra_tensors, path))
    return saved


def _describe_stage(engine: Engine, weights: dict[str, SavedWeight], optimizer: OptimizerLayout | None) -> SavedStage:
    return SavedStage(
        stage=engine.layout.stage,
        tensor_rank=engine.layout.tensor_rank,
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
