"""Measuring how far apart the saved stages' copies of a tied weight are."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from ...errors import ResumeError
from ..files import CheckpointFiles
from ..index import SavedStage
from .deepspeed_files import OptimizerFiles, read_tensors

# The elements that are compared at a time.
_WINDOW = 2**22


class CopyDistance(NamedTuple):
    """The distance between two stages' copies of the tied weight `name`, as a share of its norm."""

    name: str
    first_stage: int
    later_stage: int
    distance: float


def copy_distances(
    files: CheckpointFiles, stages: list[SavedStage], known_tied: Collection[str] = ()
) -> Iterator[CopyDistance]:
    """Yield the distance from each tied weight to each copy of it that shows in a later stage's master weights.

    Args:
        files: The checkpoint's files.
        stages: The saved stages of one tensor rank.
        known_tied: Names of tied weights, besides those that a stage has left to another to save.
    """
    in_order = sorted(stages, key=lambda stage: stage.stage)
    for stage in in_order:
        for name, weight in stage.weights.items():
            is_left_to_another = weight.location is None and weight.shape is not None and not weight.excluded
            first = next(other for other in in_order if name in other.weights)
            if not stage.flat or first is stage or not (is_left_to_another or name in known_tied):
                continue
            # Whoever wants only the weights may have deleted the optimizer's files.
            with contextlib.suppress(ResumeError):
                yield CopyDistance(name, first.stage, stage.stage, _distance(name, first, stage, files))


def _distance(name: str, first: SavedStage, later: SavedStage, files: CheckpointFiles) -> float:
    """Return how far a later stage's masters are from the weight that the first stage saved, as a share of its norm."""
    location = first.weights[name].location
    if location is None:
        return 0.0
    original = read_tensors(files.path(location.file), {name: location.key})[name].detach().reshape(-1)
    optimizer_files = OptimizerFiles(files)
    squared_distance = 0.0
    squared_norm = 0.0
    for replica, share in later.shares.items():
        for fragment in share.fragments:
            if fragment.name != name:
                continue
            for offset in range(0, fragment.size, _WINDOW):
                size = min(_WINDOW, fragment.size - offset)
                stretch = original.narrow(0, fragment.start_in_parameter + offset, size)
                # In the weight's dtype, so that they are rounded as the model's copy was.
                masters = torch.empty_like(stretch)
                optimizer_files.of(later, replica).copy_masters(fragment.slot, fragment.start_in_slot + offset, masters)
                squared_distance += (masters.float() - stretch.float()).square().sum().item()
                squared_norm += stretch.float().square().sum().item()
    return math.sqrt(squared_distance / squared_norm) if squared_norm else 0.0
