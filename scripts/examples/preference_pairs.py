"""A reward model that is trained on preference pairs, with accuracy and margin as metrics.

The two rows of a pair always meet in one micro-batch. Run it again, on any layout, and it resumes with the same steps.

deepspeed --num_gpus 2 scripts/examples/preference_pairs.py --stages 2 --steps 20
"""

import argparse
import random

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import ds_pipeline_data as dpd

VOCABULARY = 16
PADDING = 0
WIDTH = 32
PAIRS_PER_STEP = 22
# Of all replicas together. The pairs of a step needn't divide by it: these get 5 or 6 each.
MICRO_BATCHES = 4
Tensors = tuple[torch.Tensor, ...]


class Preferences(Dataset):
    """Pairs of answers, the chosen one first. It is the one whose tokens are higher on average."""

    def __init__(self, pairs: range) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        generator = random.Random(self.pairs[index])
        answers = [torch.tensor(generator.choices(range(1, VOCABULARY), k=generator.randint(3, 12))) for _ in range(2)]
        return sorted(answers, key=lambda answer: answer.float().mean(), reverse=True)


def collate(pairs: list[list[torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Each chosen answer is followed by its rejected one."""
    answers = [answer for pair in pairs for answer in pair]
    return {
        "input_ids": pad_sequence(answers, batch_first=True, padding_value=PADDING),
        "is_chosen": torch.tensor([True, False] * len(pairs)),
    }


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + torch.tanh(self.linear(hidden))


def margins(rewards: torch.Tensor, is_chosen: torch.Tensor) -> torch.Tensor:
    """For each pair, by how much the chosen answer wins."""
    return (rewards[is_chosen] - rewards[~is_chosen]).flatten()


def count_pairs(is_chosen: torch.Tensor) -> int:
    return int(is_chosen.sum())


def preference_loss(rewards: torch.Tensor, labels: Tensors) -> torch.Tensor:
    """With the scale, every pair of a step weighs the same, however many share its micro-batch."""
    is_chosen, scale = labels
    return -nn.functional.logsigmoid(margins(rewards, is_chosen)).sum() * scale


def accuracy_and_margin(rewards: torch.Tensor, is_chosen: torch.Tensor) -> dict[str, tuple[torch.Tensor, int]]:
    won_by = margins(rewards, is_chosen)
    return {"accuracy": ((won_by > 0).sum(), len(won_by)), "margin": (won_by.sum(), len(won_by))}


def main(arguments: list[str] | None = None) -> tuple[list[float], dpd.Evaluation]:
    """Returns the loss of each step that it took, and the evaluation after the last."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--stages", type=int, default=2, choices=(1, 2, 3))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/preference_pairs")
    given, _ = parser.parse_known_args(arguments)

    dpd.join_ranks()
    torch.manual_seed(0)
    layers = [
        nn.EmbeddingBag(VOCABULARY, WIDTH, padding_idx=PADDING),
        Block(),
        Block(),
        nn.Linear(WIDTH, 1, bias=False),
    ]
    module = PipelineModule(
        layers, given.stages, loss_fn=preference_loss, partition_method="uniform", dynamic_shape=True
    )
    replicas = torch.distributed.get_world_size() // given.stages
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": MICRO_BATCHES // replicas}
    optimizer = torch.optim.AdamW(module.parameters(), 0.02)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)

    training = DataLoader(Preferences(range(440)), PAIRS_PER_STEP, shuffle=True, collate_fn=collate)
    held_out = DataLoader(Preferences(range(440, 493)), PAIRS_PER_STEP, collate_fn=collate)
    options = {
        "item": "global_step",
        "group_rows": 2,
        "inputs": "input_ids",
        "labels": "is_chosen",
        "loss_terms": count_pairs,
    }
    losses = []
    with dpd.wrap(training, engine, **options, seed=0) as data:
        data.load_checkpoint(given.output, missing_ok=True)
        for step in data.steps(max_steps=given.steps):
            losses.append(engine.train_batch(data_iter=data).item())
            if engine.global_rank == 0:
                print(f"step {step.number}: loss {losses[-1]:.4f}")
            if step.is_last:
                data.save_checkpoint(given.output, keep=1)

    result = dpd.evaluate(engine, held_out, **options, metrics=accuracy_and_margin)
    if engine.global_rank == 0:
        accuracy = result.metrics["accuracy"]
        margin = result.metrics["margin"]
        print(f"{result.loss_terms:.0f} held-out pairs: accuracy {accuracy:.3f}, margin {margin:.3f}")
    return losses, result


if __name__ == "__main__":
    main()
