"""Whisper's encoder as a classifier of sounds of any length, scored by the AUC of an average of its weights.

It learns whether a whistle rises or falls. Run it again, on any layout, and it resumes with the same moving average.

deepspeed --num_gpus 2 scripts/examples/audio_classifier.py --stages 2 --steps 20 --model openai/whisper-tiny

Without --model it builds a small Whisper with random weights, and downloads nothing.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

import deepspeed
import numpy as np
import torch
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.utils.data import DataLoader
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperModel

import ds_pipeline_data as dpd

SAMPLE_RATE = 16_000
DECAY = 0.8
MICRO_BATCH_SIZE = 4
# Of all replicas together.
MICRO_BATCHES = 4
# A row's frames have the shape (time, mel bins), so their first dimension is the one that is padded.
FIELDS = {"inputs": ("frames", "mask"), "labels": "rises", "pad": {"frames": 0, "mask": 0}, "pad_dim": {"frames": 0}}

Activations = tuple[torch.Tensor, torch.Tensor]


def whistles(count: int, noise: float, seed: int) -> DataLoader:
    """Sweeps of 0.2 to 0.6 seconds that begin near 2 kHz, as log-mel frames."""
    generator = np.random.default_rng(seed)
    extractor = WhisperFeatureExtractor()
    rows = []
    for number in range(count):
        rises = number % 2
        samples = generator.integers(SAMPLE_RATE // 5, SAMPLE_RATE * 3 // 5)
        pitch = generator.uniform(1800, 2200) * np.geomspace(1, 2 if rises else 0.5, samples)
        sound = np.sin(2 * np.pi * pitch.cumsum() / SAMPLE_RATE) + noise * generator.normal(size=samples)
        frames = extractor(sound, sampling_rate=SAMPLE_RATE, padding=False, return_tensors="pt").input_features[0].T
        # Centred, so that the loudness of the noise says nothing.
        frames = (frames - frames.mean()) / frames.std()
        rows.append(
            {"frames": frames, "mask": torch.ones(len(frames), dtype=torch.int64), "rises": torch.tensor(rises)}
        )
    return DataLoader(rows, MICRO_BATCH_SIZE, shuffle=True)


class Stem(nn.Module):
    """Whisper's convolutions and positions. Its own forward pass takes only sounds of 30 seconds."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.first, self.second = encoder.conv1, encoder.conv2
        self.register_buffer("positions", encoder.embed_positions.weight.detach(), persistent=False)

    def forward(self, inputs: Activations) -> Activations:
        frames, mask = inputs
        # Masked, so that a row's result doesn't depend on how far it is padded.
        hidden = nn.functional.gelu(self.first(frames.transpose(1, 2))) * mask[:, None]
        hidden = nn.functional.gelu(self.second(hidden)).transpose(1, 2)
        return hidden + self.positions[: hidden.shape[1]], mask[:, ::2]


class Block(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: Activations) -> Activations:
        hidden, mask = inputs
        return self.layer(hidden, mask[:, None, None].bool()), mask


class Head(nn.Module):
    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.norm = norm
        self.linear = nn.Linear(norm.weight.numel(), 2)

    def forward(self, inputs: Activations) -> torch.Tensor:
        hidden, mask = inputs
        return self.linear((self.norm(hidden) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def build_layers(name: str | None) -> list[nn.Module]:
    torch.manual_seed(0)
    if name is None:
        heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
        config = WhisperConfig(
            d_model=32, encoder_layers=3, encoder_ffn_dim=64, decoder_layers=0, init_std=0.1, **heads
        )
        encoder = WhisperModel(config).encoder
    else:
        encoder = WhisperModel.from_pretrained(name).encoder
    return [Stem(encoder), *map(Block, encoder.layers), Head(encoder.layer_norm)]


@contextmanager
def with_weights(module: nn.Module, weights: dict[str, torch.Tensor]) -> Iterator[None]:
    """A context in which a module's parameters have other values."""
    own = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}
    module.load_state_dict(weights, strict=False)
    try:
        yield
    finally:
        module.load_state_dict(own, strict=False)


def scores(logits: torch.Tensor, rises: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"score": logits[:, 1] - logits[:, 0], "rises": rises}


def area_under_curve(outputs: dict[str, torch.Tensor]) -> float:
    """The chance that a rising whistle scores above a falling one. It needs all rows, and so is no sum of ratios."""
    rising, falling = (outputs["score"][outputs["rises"] == label] for label in (1, 0))
    return ((rising[:, None] - falling).sign().mean().item() + 1) / 2


def main(arguments: list[str] | None = None) -> tuple[list[float], dict[str, float | list[float]]]:
    """Returns the loss of each step that it took; and the average's AUC and scores on held-out sounds."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--stages", type=int, default=2, choices=(1, 2, 3))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--output", default="runs/audio_classifier")
    given, _ = parser.parse_known_args(arguments)

    dpd.join_ranks()
    module = PipelineModule(
        build_layers(given.model), given.stages, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform"
    )
    replicas = torch.distributed.get_world_size() // given.stages
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH_SIZE,
        "gradient_accumulation_steps": MICRO_BATCHES // replicas,
    }
    optimizer = torch.optim.AdamW(module.parameters(), 5e-5 if given.model else 2e-3)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)

    sounds = {"clean": whistles(32, noise=0.01, seed=0), "noisy": whistles(96, noise=0.3, seed=1)}
    losses = []
    with dpd.wrap(dpd.mix(sounds, epochs={"clean": 3, "noisy": 1}), engine, seed=0, **FIELDS) as data:
        # A dict by parameter name, so that the stages' averages are joined where a new layout joins the stages.
        saved = (data.load_checkpoint(given.output, missing_ok=True) or {}).get("average")
        average = {
            name: (weight if saved is None else saved[name]).detach().to(weight.device, copy=True)
            for name, weight in module.named_parameters()
        }
        for step in data.steps(max_steps=given.steps):
            losses.append(engine.train_batch(data_iter=data).item())
            for name, weight in module.named_parameters():
                average[name].lerp_(weight.detach(), 1 - DECAY)
            if engine.global_rank == 0:
                print(f"step {step.number}, epoch {step.epoch}: loss {losses[-1]:.4f}")
            if step.is_last:
                data.save_checkpoint(given.output, keep=1, client_state={"average": average})

    with with_weights(module, average):
        outputs = dpd.evaluate(engine, whistles(37, noise=1, seed=2), outputs=scores, **FIELDS).outputs
    area = area_under_curve(outputs)
    if engine.global_rank == 0:
        print(f"AUC of the moving average on {len(outputs['score'])} held-out sounds: {area:.3f}")
    return losses, {"auc": area, "scores": outputs["score"].tolist()}


if __name__ == "__main__":
    main()
