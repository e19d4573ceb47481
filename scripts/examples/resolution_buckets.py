"""A denoiser that is trained on images of several resolutions, each with a batch size of its own.

The first stage gets the noisy image and the last stage that very noise. Only some images have a mask. Run it again, on
any layout, and it resumes with the same steps and the same noise.

deepspeed --num_gpus 2 scripts/examples/resolution_buckets.py --stages 2 --steps 20
"""

import argparse
import functools
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ds_pipeline_data as dpd

CHANNELS = 16
# Of all replicas together. Each needs a row, so this is also the least batch size.
MICRO_BATCHES = 4
EVALUATION_TIMESTEPS = (0.2, 0.5, 0.8)
Tensors = tuple[torch.Tensor, ...]


class Bucket(NamedTuple):
    height: int
    width: int
    batch_size: int
    has_masks: bool


BUCKETS = [Bucket(8, 8, 14, False), Bucket(8, 16, 8, True), Bucket(16, 16, 5, False)]


class BucketedSteps(Dataset):
    """An item is a whole step: images of one bucket, each of one colour."""

    def __init__(self, steps: range) -> None:
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> dict[str, Any]:
        bucket = BUCKETS[index % len(BUCKETS)]
        colours = torch.rand(bucket.batch_size, 3, 1, 1, generator=torch.Generator().manual_seed(self.steps[index]))
        mask = None
        if bucket.has_masks:
            mask = torch.ones(bucket.batch_size, 1, bucket.height, bucket.width)
            mask[..., : bucket.width // 4] = 0
        return {"image": colours.repeat(1, 1, bucket.height, bucket.width), "mask": mask}


def add_noise(batch: dict[str, Any], timestep: float | None = None) -> dict[str, Any]:
    """It runs on one rank of each pipeline, seeded by the step's place in the data, so it may draw as it likes."""
    image = batch["image"]
    shape = (len(image), 1, 1, 1)
    timesteps = torch.rand(shape) if timestep is None else torch.full(shape, timestep)
    noise = torch.randn_like(image)
    noisy = (1 - timesteps) * image + timesteps * noise
    return {"noisy": noisy, "timesteps": timesteps, "velocity": noise - image, "mask": batch["mask"]}


class Embed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Conv2d(3, CHANNELS, 3, padding=1)
        self.time = nn.Conv2d(1, CHANNELS, 1)

    def forward(self, inputs: Tensors) -> torch.Tensor:
        noisy, timesteps = inputs
        return self.image(noisy) + self.time(timesteps)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(CHANNELS, CHANNELS, 1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + nn.functional.silu(self.convolution(hidden))


def count_images(labels: Tensors) -> int:
    return len(labels[0])


def denoising_loss(predicted: torch.Tensor, labels: Tensors) -> torch.Tensor:
    """With the scale, every image of a step weighs the same, however many share its micro-batch."""
    velocity, mask, scale = labels
    errors = (predicted - velocity).square()
    # A mask that was None arrives as an empty tensor.
    if mask.numel():
        errors = errors * mask
    return errors.flatten(1).mean(1).sum() * scale


def main(arguments: list[str] | None = None) -> tuple[list[float], dict[float, dpd.Evaluation]]:
    """Returns the loss of each step that it took, and by timestep the evaluations after the last."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--stages", type=int, default=2, choices=(1, 2, 3))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/resolution_buckets")
    given, _ = parser.parse_known_args(arguments)

    dpd.join_ranks()
    torch.manual_seed(0)
    layers = [Embed(), Block(), Block(), nn.Conv2d(CHANNELS, 3, 1)]
    module = PipelineModule(
        layers, given.stages, loss_fn=denoising_loss, partition_method="uniform", dynamic_shape=True
    )
    replicas = torch.distributed.get_world_size() // given.stages
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": MICRO_BATCHES // replicas}
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)

    training = DataLoader(BucketedSteps(range(30)), batch_size=None, shuffle=True)
    held_out = DataLoader(BucketedSteps(range(30, 33)), batch_size=None)
    options = {
        "item": "global_step",
        "inputs": ("noisy", "timesteps"),
        "labels": ("velocity", "mask"),
        "optional": ["mask"],
        "loss_terms": count_images,
    }
    losses = []
    with dpd.wrap(training, engine, **options, prepare=add_noise, seed=0) as data:
        data.load_checkpoint(given.output, missing_ok=True)
        for step in data.steps(max_steps=given.steps):
            losses.append(engine.train_batch(data_iter=data).item())
            if engine.global_rank == 0:
                print(f"step {step.number}: {step.loss_terms:.0f} images, loss {losses[-1]:.4f}")
            if step.is_last:
                data.save_checkpoint(given.output, keep=1)

    # Evaluation has a fixed seed, so each one sees the same noise, and two checkpoints can be compared.
    results = {}
    for timestep in EVALUATION_TIMESTEPS:
        prepare = functools.partial(add_noise, timestep=timestep)
        results[timestep] = dpd.evaluate(engine, held_out, **options, prepare=prepare)
        if engine.global_rank == 0:
            print(f"held-out loss at timestep {timestep}: {results[timestep].loss:.4f}")
    return losses, results


if __name__ == "__main__":
    main()
