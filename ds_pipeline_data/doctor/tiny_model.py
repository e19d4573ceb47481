"""A tiny language model and its data: as a pipeline on the job's ranks, and as plain torch in one process."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 6
MICRO_BATCHES = 4
_ROWS = 4
_LENGTH = 16
_VOCABULARY = 32
_WIDTH = 64
_FEWEST_BLOCKS = 4
# With three or four, some stages are neither first nor last.
_PREFERRED_STAGES = (4, 3, 2)


class Shape(NamedTuple):
    """How a job's ranks are laid out."""

    stages: int
    replicas: int


def shape_for(world_size: int) -> Shape:
    """Return a layout with several stages and replicas if the number of ranks allows it, and otherwise one pipeline."""
    for stages in (*_PREFERRED_STAGES, *range(5, world_size)):
        if world_size % stages == 0 and stages < world_size:
            return Shape(stages, world_size // stages)
    return Shape(world_size, 1)


def sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """Return the optimizer for comparing with plain torch. Adam would hide gradients of the wrong scale."""
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.5)


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """Return the optimizer for resuming, which has the state that real runs have."""
    return torch.optim.AdamW(parameters, lr=0.01)


@dataclass(frozen=True)
class Recipe:
    """What to train.

    Attributes:
        optimizer: Returns the optimizer for the model's parameters.
        is_mixed: Whether to use bf16, ZeRO-1, and one matrix for the embedding and the head. Otherwise fp32 and none.
        dropout: The share of activations that each block drops.
    """

    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    is_mixed: bool = False
    dropout: float = 0.0


def _weights(rows: int, seed: int) -> nn.Parameter:
    """Return a random matrix that is the same on every rank, and exact in bf16."""
    values = torch.randn(rows, _WIDTH, generator=torch.Generator().manual_seed(seed)) / _WIDTH**0.5
    return nn.Parameter(values.bfloat16().float())


class _Embedding(nn.Module):
    """Turns tokens into vectors; or, as the head, vectors into logits."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.weight = _weights(_VOCABULARY, seed)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point():
            return values @ self.weight.T
        return nn.functional.embedding(values, self.weight)


class _Block(nn.Linear):
    def __init__(self, seed: int, blocks: int, dropout: float) -> None:
        super().__init__(_WIDTH, _WIDTH, bias=False, device="meta")
        self.seed = seed
        self.weight = _weights(_WIDTH, seed)
        self.dropout = nn.Dropout(dropout)
        # So that a model for many stages trains as calmly as one for few.
        self.scale = _FEWEST_BLOCKS / blocks

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.scale * self.dropout(torch.tanh(super().forward(hidden)))


def _layers(recipe: Recipe, stages: int) -> list[nn.Module]:
    blocks = max(_FEWEST_BLOCKS, stages)
    embedding = _Embedding(0)
    head = embedding if recipe.is_mixed else _Embedding(blocks + 1)
    return [embedding, *(_Block(seed, blocks, recipe.dropout) for seed in range(1, blocks + 1)), head]


def weights_by_layer(model: nn.Module) -> dict[int, torch.Tensor]:
    """Return a CPU copy of each weight of a model or a stage, by its layer's number in the whole model."""
    layers = [layer for layer in model.modules() if isinstance(layer, _Embedding | _Block)]
    return {layer.seed: layer.weight.detach().to("cpu", torch.float64, copy=True) for layer in layers}


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def _tokens(replicas: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return all steps' inputs and labels. Each label follows from its token, so there is something to learn."""
    rows = STEPS * MICRO_BATCHES * _ROWS * replicas
    inputs = torch.randint(_VOCABULARY, (rows, _LENGTH), generator=torch.Generator().manual_seed(0))
    return inputs, (5 * inputs + 1) % _VOCABULARY


def make_loader(*, shuffle: bool = False, workers: int = 0) -> DataLoader[Any]:
    """Return the DataLoader as a user would pass it, with pinned memory."""
    dataset = TensorDataset(*_tokens(shape_for(dist.get_world_size()).replicas))
    return DataLoader(dataset, batch_size=_ROWS, shuffle=shuffle, num_workers=workers, pin_memory=True)


def make_engine(recipe: Recipe) -> Any:
    """Return DeepSpeed's engine for the model. Call it on every rank."""
    from deepspeed.pipe import TiedLayerSpec

    layers: list[Any] = _layers(recipe, shape_for(dist.get_world_size()).stages)
    settings: dict[str, Any] = {}
    if recipe.is_mixed:
        layers[0] = TiedLayerSpec("embedding", _Embedding, 0)
        layers[-1] = TiedLayerSpec("embedding", _Embedding, 0)
        # ZeRO's default buckets would take a gigabyte of the device's memory.
        zero = {"stage": 1, "reduce_bucket_size": 2**20, "allgather_bucket_size": 2**20}
        settings = {"bf16": {"enabled": True}, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return engine_for(layers, _loss, recipe.optimizer, _ROWS, settings)


def engine_for(
    layers: list[Any],
    loss: Callable[..., torch.Tensor],
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer],
    rows: int,
    settings: dict[str, Any],
) -> Any:
    """Return an engine for any layers, on the job's `shape_for`, with micro-batches of `rows`."""
    import deepspeed

    stages = shape_for(dist.get_world_size()).stages
    module = deepspeed.PipelineModule(layers, num_stages=stages, loss_fn=loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        **settings,
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer(module.parameters()), config=config)
    return engine


class PlainRun(NamedTuple):
    """Each step's loss, and `weights_by_layer` before the first step and after the last."""

    losses: list[float]
    before: dict[int, torch.Tensor]
    after: dict[int, torch.Tensor]


def train_plainly(recipe: Recipe, shape: Shape) -> PlainRun:
    """Train on the unshuffled data in fp32 on the CPU, a whole step at a time, without DeepSpeed or this library."""
    model = nn.Sequential(*_layers(recipe, shape.stages))
    optimizer = recipe.optimizer(model.parameters())
    before = weights_by_layer(model)
    inputs, labels = _tokens(shape.replicas)
    losses = []
    for step_inputs, step_labels in zip(inputs.chunk(STEPS), labels.chunk(STEPS), strict=True):
        optimizer.zero_grad()
        loss = _loss(model(step_inputs), step_labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return PlainRun(losses, before, weights_by_layer(model))
