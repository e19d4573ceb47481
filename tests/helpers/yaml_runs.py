"""Several YAML runs in one launch, since starting the ranks takes longer than a short run."""

import contextlib
import io
from dataclasses import dataclass
from unittest import mock

import torch.distributed as dist
from commands import QUICKSTART

import ds_pipeline_data as dpd
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder

SMALL = [
    "model.config={num_hidden_layers: 2, hidden_size: 16, intermediate_size: 16, num_attention_heads: 2}",
    "data.sequence_length=16",
    "train.global_batch_size=3",
]


@dataclass
class Outcome:
    """What one rank saw of a run, and what the run left."""

    code: int
    log: str
    metrics: list
    saved_steps: list
    latest_step: int | None

    @property
    def steps(self):
        return [line["step"] for line in self.metrics]

    @property
    def losses(self):
        return [line["loss"] for line in self.metrics]


def run_here(output_dir, *overrides):
    """On every rank of a launch: a small run, with one micro-batch a step."""
    return run_config(QUICKSTART, output_dir, *SMALL, *overrides)


def run_config(config, output_dir, *overrides):
    """On every rank of a launch: the run of any config."""
    with contextlib.redirect_stderr(io.StringIO()) as log:
        code = main([str(config), f"output_dir={output_dir}", *overrides])
    dist.barrier()
    folder = RunFolder(output_dir)
    saved_steps = [checkpoint.step for checkpoint in dpd.list_checkpoints(folder.checkpoints)]
    latest_step = dpd.find_checkpoint(folder.checkpoints).step if saved_steps else None
    outcome = Outcome(code, log.getvalue(), list(folder.metrics()), saved_steps, latest_step)
    dist.barrier()
    return outcome


class Runs:
    """Starts runs in one folder, on every rank of a launch."""

    def __init__(self, root, common):
        self.root = root
        self.common = common

    def __call__(self, name, config, *overrides):
        overrides = [word.replace("ROOT", str(self.root)) for word in overrides]
        return run_config(config, self.root / name, *self.common, *overrides)

    def on_rank_zero(self, action):
        if dist.get_rank() == 0:
            action()
        dist.barrier()


def after_recording(step, action):
    """While this is entered, rank 0 calls `action` once it has recorded `step`."""
    record = RunFolder.record

    def watched(folder, metrics):
        record(folder, metrics)
        if metrics["step"] == step:
            action()

    return mock.patch.object(RunFolder, "record", watched)


def by_name(job):
    """From each rank's outcomes by name to each name's outcomes by rank."""
    return {name: [outcomes[name] for outcomes in job.results] for name in job.results[0]}
