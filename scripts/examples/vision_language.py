"""A loader that gives (image, input_ids, labels, attention_mask), on a pipeline.

Run it again and it resumes: on 1 or 2 replicas, with the same steps.

deepspeed --num_gpus 2 scripts/examples/vision_language.py --steps 20 --output runs/vision_language
"""

import argparse

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import ds_pipeline_data as dpd

CAPTIONS = [b"red", b"a green one", b"this is blue"]
WIDTH = 32
# In a step, of all replicas together.
MICRO_BATCHES = 2
Tensors = tuple[torch.Tensor, ...]


class Swatches(Dataset):
    """Noisy squares of one colour, each with a caption."""

    def __len__(self) -> int:
        return 300

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = torch.rand(3, 16, 16) / 4
        image[row % 3] += 0.75
        return image, torch.tensor([1, *CAPTIONS[row % 3]])


def collate(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> Tensors:
    images, captions = zip(*samples, strict=True)
    input_ids = pad_sequence(list(captions), batch_first=True)
    return torch.stack(images), input_ids, input_ids.masked_fill(input_ids == 0, -100), (input_ids > 0).long()


class Embed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Linear(3 * 16 * 16, WIDTH)
        self.text = nn.Embedding(256, WIDTH)

    def forward(self, inputs: Tensors) -> Tensors:
        image, input_ids, attention_mask = inputs
        # The mask goes on as integers: the engine wants a gradient for every float that crosses stages.
        return self.text(input_ids) + self.image(image.flatten(1))[:, None], attention_mask


class Block(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)

    def forward(self, inputs: Tensors) -> Tensors:
        hidden, attention_mask = inputs
        future = torch.ones(hidden.shape[1], hidden.shape[1], dtype=torch.bool, device=hidden.device).triu(1)
        return super().forward(hidden, future, attention_mask == 0).contiguous(), attention_mask


def main(arguments: list[str] | None = None) -> list[float]:
    """Train, and return the loss of each step that was taken."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--stages", type=int, choices=(1, 2, 3), help="by default 2, or 1 on a single rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/vision_language")
    given, _ = parser.parse_known_args(arguments)
    dpd.join_ranks()
    torch.manual_seed(0)
    layers = [Embed(), Block(), Block(), lambda inputs: inputs[0], nn.Linear(WIDTH, 256)]
    ranks = torch.distributed.get_world_size()
    stages = given.stages or min(2, ranks)
    module = PipelineModule(layers, stages, loss_fn=dpd.causal_lm_loss)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": max(1, MICRO_BATCHES * stages // ranks),
    }
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)

    loader = DataLoader(Swatches(), batch_size=4, shuffle=True, collate_fn=collate, num_workers=1)
    fields = {"inputs": (0, 1, 3), "labels": 2, "pad": {1: 0, 2: -100, 3: 0}, "loss_terms": dpd.causal_lm_terms}
    losses = []
    with dpd.wrap(loader, engine, **fields) as data:
        data.load_checkpoint(given.output, missing_ok=True)
        for step in data.steps(max_steps=given.steps):
            losses.append(engine.train_batch(data_iter=data).item())
            if engine.global_rank == 0:
                print(f"step {step.number}: loss {losses[-1]:.4f}")
            if step.is_last:
                data.save_checkpoint(given.output, keep=1)
    return losses


if __name__ == "__main__":
    main()
