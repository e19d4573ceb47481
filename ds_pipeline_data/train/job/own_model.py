"""Building the model that `model.factory` names."""

from __future__ import annotations

import random
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch.distributed as dist

from ... import upstream
from ...distributed.job import on_every_rank
from ...errors import DataError
from ...models import freeze_parameters
from ..config.schema import Config
from .user_code import Factory, seed_generators

if TYPE_CHECKING:
    from deepspeed.pipe import PipelineModule

_DOING = "building the model"


def model_factory(config: Config) -> Factory:
    """Import it. Raises `DataError` if it is missing, or doesn't take `stages` and `model.arguments`."""
    model = config.model
    assert model.factory is not None
    return Factory.find("model", model.factory, {"stages": model.stages, **model.arguments}, config.python_path)


def own_module(config: Config, stages: int | None = None) -> PipelineModule:
    """Return this rank's part of the user's model, in `stages` or else `model.stages`. Call it on every rank.

    A `PipelineModule`'s constructor has collectives, in which the others would wait in vain for a rank whose factory
    has raised. So the ranks meet before each group of those, and a rank that fails comes to the next meeting.

    Raises:
        DataError: On every rank, if the factory fails on any, or returns something else than was asked for.
    """
    factory = on_every_rank(lambda: model_factory(config))
    stages = stages or config.model.stages
    factory = replace(factory, arguments={**factory.arguments, "stages": stages})
    own_error = None
    module = None
    shared_errors: list[DataError] = []

    def meet() -> None:
        try:
            on_every_rank(lambda: None, _DOING)
        except DataError as error:
            shared_errors.append(error)
            raise

    try:
        with (
            upstream.before_pipeline_collectives(meet),
            # Under one seed, the first layers of all stages would start alike.
            upstream.layers_built_under(partial(_seed_layer, config.seed)),
        ):
            module = factory.call(config.seed)
        _check_module(module, factory, stages)
    except DataError as error:
        if shared_errors:
            # A meeting has brought it, so all ranks have it already.
            raise shared_errors[0] from None
        own_error = error

    def report() -> None:
        if own_error is not None:
            raise own_error

    on_every_rank(report, _DOING)
    if config.model.freeze:
        freeze_parameters(module, config.model.freeze)
    return module


def _seed_layer(seed: int, index: int) -> None:
    seed_generators(random.Random(f"layer {index} of {seed}").getrandbits(63))


def _check_module(module: object, factory: Factory, stages: int) -> None:
    from deepspeed.pipe import PipelineModule

    if not isinstance(module, PipelineModule):
        raise DataError(
            f"{factory} returned a {type(module).__name__}. Have it return deepspeed.pipe.PipelineModule(layers, "
            "num_stages=stages, loss_fn=...)."
        )
    if module.num_stages != stages:
        raise DataError(
            f"{factory} was given stages={stages}, and returned a model of {module.num_stages}. Pass num_stages=stages."
        )
    if module.topology().get_dim("data") * stages != dist.get_world_size():
        raise DataError(
            f"{factory} returned a model with tensor ranks, and the YAML run has only stages and replicas. Pass "
            "num_stages=stages in place of a topology, or write a loop around wrap."
        )
    if module.parts[module.stage_id] == module.parts[module.stage_id + 1]:
        raise DataError(
            f"{factory} left stage {module.stage_id} without a layer, of {module.parts[-1]} in all. Lower "
            "model.stages, or choose another partition_method."
        )
