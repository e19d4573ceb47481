"""Peak memory while a model is loaded."""

import local_ranks
import torch.distributed as dist

from ds_pipeline_data.models import model_config, pipeline_module, split_model

from .measure import peak_memory, reset_peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M"


def _load() -> tuple[int, int]:
    config = model_config(MODEL)
    before = reset_peak_memory()
    module = pipeline_module(split_model(config), dist.get_world_size(), weights=MODEL)
    return sum(parameter.nbytes for parameter in module.parameters()), peak_memory() - before


def loading(_: bool) -> None:
    for stages in (1, 4):
        for stage, (weights, peak) in enumerate(local_ranks.run(stages, _load)):
            print(
                f"{MODEL} in fp32, stage {stage} of {stages}: {weights / 1e6:.0f} MB of weights, peak {peak / 1e6:.0f} "
                "MB above the start"
            )
