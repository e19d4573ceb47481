"""A rank's place in the engine's grid, and in the tree by which readers agree."""

from dataclasses import dataclass
from typing import Any

from ..errors import DataError

FAN_OUT = 8


@dataclass(frozen=True)
class Layout:
    rank: int = 0
    stage: int = 0
    stages: int = 1
    replica: int = 0
    replicas: int = 1
    tensor_rank: int = 0
    tensor_ranks: int = 1
    is_first: bool = True
    is_last: bool = True

    @staticmethod
    def of(engine: Any) -> "Layout":
        if not hasattr(engine, "train_batch") or not hasattr(engine, "grid"):
            raise DataError(
                f"the engine is a {type(engine).__name__}, not a pipeline engine. Pass the first thing that "
                "deepspeed.initialize returns for a PipelineModule."
            )
        grid = engine.grid
        return Layout(
            engine.global_rank,
            grid.get_stage_id(),
            grid.get_pipe_parallel_world_size(),
            grid.get_data_parallel_rank(),
            grid.get_data_parallel_world_size(),
            grid.get_slice_parallel_rank(),
            grid.get_slice_parallel_world_size(),
            engine.is_first_stage(),
            engine.is_last_stage(),
        )

    @property
    def pipeline_size(self) -> int:
        return self.stages * self.tensor_ranks

    @property
    def world_size(self) -> int:
        return self.pipeline_size * self.replicas

    @property
    def member(self) -> int:
        """This rank's number within its pipeline. The reader's is 0."""
        return self.stage * self.tensor_ranks + self.tensor_rank

    @property
    def reads(self) -> bool:
        return self.member == 0

    @property
    def speaks(self) -> bool:
        """True on the one rank that logs for the job."""
        return self.reads and self.replica == 0

    @property
    def who(self) -> str:
        return f"rank {self.rank} (replica {self.replica})"

    def __str__(self) -> str:
        return describe_layout(self.stages, self.replicas, self.tensor_ranks)


def describe_layout(stages: int, replicas: int, tensor_ranks: int) -> str:
    tensor = f" x {tensor_ranks} tensor ranks" if tensor_ranks > 1 else ""
    return f"{stages} stage{'s' * (stages > 1)} x {replicas} replica{'s' * (replicas > 1)}{tensor}"


def parent_of(replica: int) -> int:
    return (replica - 1) // FAN_OUT


def children_of(replica: int, replicas: int) -> range:
    return range(replica * FAN_OUT + 1, min((replica + 1) * FAN_OUT + 1, replicas))
