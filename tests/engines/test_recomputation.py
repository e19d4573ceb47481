"""Activation checkpointing shows a recomputation what the forward pass saw, or refuses by the layer's name."""

from functools import partial

import pytest
import torch
from harness import launch
from host_syncs import host_syncs
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as torch_checkpoint
from torch.utils.data import TensorDataset
from toys import WIDTH, Block, error_of, make_engine, squared_error

import ds_pipeline_data as dpd

STEPS, MICRO_BATCHES, ROWS, LARGE = 3, 4, 2, 2**17
FIELDS = {"inputs": 0, "labels": 1, "shuffle": False}
MODES = {
    "reentrant": {},
    "not reentrant": {"config": {"pipeline": {"use_reentrant": False}}},
    "torch's": {"activation_checkpoint_func": partial(torch_checkpoint, use_reentrant=True)},
}


def points():
    inputs = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.flip(1) / 2)


def ids_of(hidden, count=2):
    return (hidden.detach()[:, :1] > 0).long().repeat(1, count)


class Fields(nn.Module):
    """One table for two categorical fields, whose offsets it adds in place."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(1)))

    def forward(self, ids):
        ids += torch.tensor([1, 9])
        return functional.embedding(ids, self.table).sum(1)


class Normalising(Block):
    def forward(self, hidden):
        return super().forward(hidden.sub_(0.5).div_(2))


class Indexing(Block):
    """Uses its ids, after changing them in place if it has a `shift`, and passes them on."""

    def __init__(self, index, shift=0):
        super().__init__(index)
        self.shift = shift

    def forward(self, inputs):
        hidden, ids = inputs
        if self.shift:
            ids += self.shift
        return super().forward(hidden * (1 + ids[:, :1] / 4)), ids


class Averaging(Block):
    def __init__(self, index, first, persistent=True):
        super().__init__(index)
        self.register_buffer("mean", first, persistent=persistent)

    def forward(self, hidden):
        mean = hidden.detach().mean(0)
        self.mean = mean if self.mean is None else (self.mean + mean) / 2
        return super().forward(hidden) * (1 + self.mean)


class Registering(Block):
    def forward(self, hidden):
        mean = hidden.detach().mean(0)
        self.register_buffer("mean", (self.mean + mean) / 2 if hasattr(self, "mean") else mean)
        return super().forward(hidden) * (1 + self.mean)


class Queue(Block):
    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("queue", torch.zeros(1, WIDTH))

    def forward(self, hidden):
        self.queue = torch.cat([self.queue, hidden.detach()])[-16:]
        return super().forward(hidden) * (1 + self.queue.mean(0))


class Occasional(Block):
    """Every second pass changes a large buffer in place, so the micro-batch before it finds it changed."""

    def __init__(self, index, persistent):
        super().__init__(index)
        self.register_buffer("table", torch.zeros(LARGE), persistent=persistent)
        self.calls = 0

    def forward(self, hidden):
        self.calls += 1
        if self.calls % 2 == 0:
            self.table += 0.1
        return super().forward(hidden * (1 + self.table[:WIDTH]))


class Rotary(Block):
    """A large cache whose length is in an attribute, and whose values depend on that, as with dynamic scaling."""

    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("cos", None, persistent=False)
        self.length = self.passes = 0

    def forward(self, hidden):
        self.passes += 1
        length = LARGE * (1 + self.passes // 4)
        if length > self.length:
            self.cos, self.length = torch.arange(length).div(length).add(length / LARGE).cos(), length
        return super().forward(hidden * self.cos[length - WIDTH : length])


def with_ids(count, *layers):
    return [lambda hidden: (hidden, ids_of(hidden, count)), *layers, Block(5)]


# On two stages, the first has two micro-batches in flight.
CASES = {
    "ids changed in place": lambda: [ids_of, Fields(), Block(1), Block(2)],
    "floats changed in place": lambda: [Normalising(0), Normalising(1), Normalising(2), Block(3)],
    "ids changed by a later layer": lambda: with_ids(2, Indexing(0), Indexing(1, 1), Indexing(2), Indexing(3, 1)),
    "large ids changed by each layer": lambda: with_ids(LARGE, *(Indexing(index, 1) for index in range(4))),
    "large ids passed on": lambda: with_ids(LARGE, *map(Indexing, range(4))),
    "not persistent": lambda: [Averaging(0, torch.zeros(WIDTH), persistent=False), Block(1)],
    "None at first": lambda: [Averaging(0, None), Block(1)],
    "registered in the forward pass": lambda: [Registering(0), Block(1)],
    "growing": lambda: [Queue(0), Block(1)],
    "large": lambda: [Occasional(0, persistent=True), Block(1)],
    "large and not persistent": lambda: [Occasional(0, persistent=False), Block(1)],
    "a rotary cache": lambda: [Rotary(0), Block(1)],
}
# torch's own checkpoint function raises if an input has changed since the block returned.
CHANGED_LATER = ("ids changed by a later layer", "large ids changed by each layer")
RUNS = [(case, mode) for case in CASES for mode in MODES if mode != "torch's" or case not in CHANGED_LATER]


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def plain_losses(layers):
    optimizer, losses = sgd(nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))), []
    for first in range(0, STEPS * MICRO_BATCHES * ROWS, ROWS):
        values, labels = points()[first : first + ROWS]
        for layer in layers:
            values = layer(values)
        losses.append(squared_error(values, labels) / MICRO_BATCHES)
        losses[-1].backward()
        if len(losses) % MICRO_BATCHES == 0:
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses).view(STEPS, -1).sum(1).tolist()


def engine_of(stages, layers, **options):
    options = {"optimizer": sgd, "activation_checkpoint_interval": 1, **options}
    return make_engine(stages, ROWS, MICRO_BATCHES, layers=layers, **options)


def engine_losses(engine):
    with dpd.wrap(points(), engine, **FIELDS) as data:
        return [engine.train_batch(data).item() for _ in data.steps(max_steps=STEPS)]


def all_runs():
    return {(case, mode): engine_losses(engine_of(2, CASES[case](), **MODES[mode])) for case, mode in RUNS}


@pytest.fixture(scope="module")
def losses():
    return launch(2, all_runs, timeout=240).results[0]


@pytest.mark.parametrize(("case", "mode"), RUNS)
def test_a_layer_that_changes_its_inputs_or_buffers_trains_like_plain_torch(losses, case, mode):
    assert losses[case, mode] == pytest.approx(plain_losses(CASES[case]()), rel=1e-5)


def refusals_and_syncs():
    def overlapping(hidden):
        ids = ids_of(hidden)
        return hidden, ids, ids[:, :1]

    class Overlapping(Indexing):
        def forward(self, inputs):
            return super().forward(inputs[:2])

    def changing_table(hidden):
        outside.table += 1
        return hidden

    outside = Occasional(0, persistent=False)
    refused = {
        "large input": with_ids(LARGE, Indexing(0), Indexing(1, 1)),
        "overlap": [overlapping, Overlapping(0, 1), Block(1)],
        "large buffer": [outside, changing_table],
    }
    found = {name: error_of(engine_losses, engine_of(1, layers)) for name, layers in refused.items()}

    engine = engine_of(1, with_ids(LARGE, Indexing(0), lambda inputs: inputs[0], Rotary(1), Occasional(2, False)))
    with dpd.wrap(points(), engine, **FIELDS), host_syncs() as syncs:
        for _ in range(5):
            engine.module(points()[:ROWS][0]).sum().backward()
    return found, syncs


def test_what_cannot_be_restored_is_refused_by_layer_and_caches_need_no_host_sync():
    ((found, syncs),) = launch(1, refusals_and_syncs).results
    assert "can't recompute layer 1 (Indexing): its input 1 has been changed in place" in found["large input"]
    assert "layer 1 (Overlapping): it changes an input in place that shares its memory" in found["overlap"]
    assert "layer 0 (Occasional): its buffer table has been changed in place" in found["large buffer"]
    assert syncs == []
