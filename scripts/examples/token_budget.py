"""An adapter on a frozen language model, with steps that are filled to a budget of tokens.

A step has many short rows or a few long ones. Run it again, on any layout, and it resumes with the same steps.

deepspeed --num_gpus 2 scripts/examples/token_budget.py --stages 2 --steps 20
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
WIDTH = 32
TOKENS_PER_STEP = 192
# Of all replicas together. Each needs a row, so this is also the least number of rows in a step.
MICRO_BATCHES = 4


def counting_texts(count: int) -> list[torch.Tensor]:
    """Texts of 4 to 32 tokens, each of which counts upwards."""
    generator = random.Random(0)
    return [
        (generator.randrange(VOCABULARY) + torch.arange(generator.randint(4, 32))) % VOCABULARY for _ in range(count)
    ]


class TokenBudgetSteps(Dataset):
    """An item is a whole step: as many texts of about the same length as fit into the budget, padding included."""

    def __init__(self, texts: list[torch.Tensor]) -> None:
        self.steps: list[list[torch.Tensor]] = [[]]
        for text in sorted(texts, key=len):
            if (len(self.steps[-1]) + 1) * len(text) > TOKENS_PER_STEP:
                self.steps.append([])
            self.steps[-1].append(text)
        if len(self.steps[-1]) < MICRO_BATCHES:
            left_over = self.steps.pop()
            self.steps[-1] += left_over

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        texts = self.steps[index]
        return {
            "input_ids": pad_sequence(texts, batch_first=True),
            "labels": pad_sequence(texts, batch_first=True, padding_value=-100),
        }


class Adapted(nn.Module):
    """A frozen linear layer, plus a trainable update of low rank that begins as zero."""

    def __init__(self, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.base = nn.Linear(WIDTH, outputs).requires_grad_(False)
        self.down = nn.Linear(WIDTH, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.base(hidden) + self.up(self.down(hidden))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = Adapted(WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + torch.tanh(self.linear(hidden))


def main(arguments: list[str] | None = None) -> list[float]:
    """Returns the loss of each step that it took."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--stages", type=int, default=2, choices=(1, 2, 3))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/token_budget")
    given, _ = parser.parse_known_args(arguments)

    dpd.join_ranks()
    # In place of pretrained weights: every job builds the same frozen model, so checkpoints can leave it out.
    torch.manual_seed(0)
    embedding = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
    layers = [embedding, Block(), Block(), Block(), Adapted(VOCABULARY)]
    # With dynamic_shape, each micro-batch may have its own number of rows.
    module = PipelineModule(
        layers, given.stages, loss_fn=dpd.causal_lm_loss, partition_method="uniform", dynamic_shape=True
    )
    adapter = [parameter for parameter in module.parameters() if parameter.requires_grad]
    replicas = torch.distributed.get_world_size() // given.stages
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": MICRO_BATCHES // replicas}
    engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(adapter, 0.02), config=config)

    loader = DataLoader(TokenBudgetSteps(counting_texts(200)), batch_size=None, shuffle=True)
    losses = []
    with dpd.wrap(
        loader, engine, item="global_step", inputs="input_ids", labels="labels", loss_terms=dpd.causal_lm_terms, seed=0
    ) as data:
        data.load_checkpoint(given.output, missing_ok=True, load_module_strict=False)
        for step in data.steps(max_steps=given.steps):
            losses.append(engine.train_batch(data_iter=data).item())
            if engine.global_rank == 0:
                print(f"step {step.number}: {step.loss_terms:.0f} target tokens, loss {losses[-1]:.4f}")
            if step.is_last:
                data.save_checkpoint(given.output, keep=1, exclude_frozen_parameters=True)
    return losses


if __name__ == "__main__":
    main()
