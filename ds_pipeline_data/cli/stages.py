"""For `check`: each stage's layers, its share of the work, and the memory of its weights and their training."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import torch

from ..models import SplitModel
from ..models.partition import layer_work, stage_bounds
from ..models.peft.lora import base_name
from ..models.pipeline import head_can_be_chunked
from ..models.split.layers import DecoderLayer
from ..models.tuning import Tuning
from ..train.engine import parameter_dtype
from ..train.job.job import Job
from ..train.job.tuning import tuning_options
from ..train.job.workload import workload_of
from .output import Report, plain, table

# With the constants that are stored beside the quantized values.
_BYTES_BY_QUANTIZATION = {"nf4": 0.516, "int8": 1.0}
_ADAM_MOMENTS = 2


@dataclass(frozen=True)
class _Stage:
    """The fields' names are keys of the JSON output."""

    # Of the decoder's, counted from 0.
    first_layer: int
    last_layer: int
    work_share: float
    weight_bytes: int
    # With gradients and AdamW's state, on one replica.
    training_bytes: int

    def cells(self) -> list[object]:
        layers = f"{self.first_layer} to {self.last_layer}"
        return [layers, f"{self.work_share:.1%}", _megabytes(self.weight_bytes), _megabytes(self.training_bytes)]


def describe_stages(job: Job, model: SplitModel) -> Report:
    """Describe the stages into which a launch would divide `model`, which is the job's."""
    settings = job.config.model
    tuning = Tuning(model.skeleton, **tuning_options(job, model))
    work = layer_work(
        model,
        tuning,
        workload_of(job),
        is_chunked=head_can_be_chunked(model, tuning),
        recomputes=settings.activation_checkpointing,
    )
    stages = []
    for start, stop in itertools.pairwise(stage_bounds(model, settings.stages, settings.partition, work)):
        decoders = [plan.decoder_index for plan in model.plans[start:stop] if plan.kind is DecoderLayer]
        modules = [name for plan in model.plans[start:stop] for name in plan.names]
        if model.skeleton.tied and settings.stages == 1:
            modules.remove(model.skeleton.head_name)
        weight_bytes, training_bytes = _memory(job, tuning, modules)
        work_share = sum(work[start:stop]) / sum(work)
        stages.append(_Stage(decoders[0], decoders[-1], work_share, weight_bytes, training_bytes))

    headings = ["stage", "decoder layers", "work", "weights", "with gradients and AdamW"]
    rows = [[number, *stage.cells()] for number, stage in enumerate(stages)]
    note = "Work is counted in multiplications. Activations come on top, and ZeRO shares AdamW's part among replicas.\n"
    facts = {"stages": [dataclasses.asdict(stage) for stage in stages]}
    return Report(facts, [table(f"The stages, by {settings.partition}", headings, rows), plain(note)])


def _memory(job: Job, tuning: Tuning, modules: list[str]) -> tuple[int, int]:
    """Return the bytes of these modules' weights; and of those, their gradients and the optimizer's state together."""
    config = job.config
    dtype = parameter_dtype(config.deepspeed)
    # In half precision the optimizer has a float32 copy of each weight too.
    float32_copies = _ADAM_MOMENTS + (dtype != torch.float32)
    weights = 0.0
    training = 0
    for module in modules:
        for inner_name in tuning.parameter_names(module):
            name = f"{module}.{inner_name}"
            size = math.prod(tuning.shapes[name])
            if config.model.quantize and base_name(name) in tuning.quantized:
                weights += size * _BYTES_BY_QUANTIZATION[config.model.quantize]
            else:
                weights += size * dtype.itemsize
            if name in tuning.trained:
                training += size * (dtype.itemsize + float32_copies * torch.float32.itemsize)
    return round(weights), round(weights) + training


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
