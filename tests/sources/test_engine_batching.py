"""Joined leftovers, declared samples and steps of several sizes on the real engine, against plain torch."""

import itertools

import pytest
from harness import launch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from toys import FIELDS, Block, adamw, losses, make_engine, sample, squared_error, train

import ds_pipeline_data as dpd

STEPS = 6
# The next step begins with the batch that straddles the first two passes of `Interleaved`.
SAVED_AFTER = 2


class Interleaved(IterableDataset):
    """Of its 19 rows, each of 2 workers has a short last batch of 4. Only a worker knows the scale."""

    def __iter__(self):
        self.scale = 2
        worker = get_worker_info()
        return map(sample, range(worker.id, 19, worker.num_workers))


def scaled_in_worker(samples):
    batch = default_collate(samples)
    return {**batch, "x": batch["x"] * get_worker_info().dataset.scale}


def patches(row):
    """A sample whose every tensor has a micro-batch's 4 rows, so that it could be taken for a batch."""
    return batch_of([row] * 4)


class Patches(IterableDataset):
    def __iter__(self):
        return map(patches, range(11))


def first_patch(batch):
    return {name: value[:, 0].contiguous() for name, value in batch.items()}


def batch_of(rows):
    return default_collate([sample(row) for row in rows])


def in_steps_of_8(one_pass):
    rows = itertools.cycle(one_pass)
    return [list(itertools.islice(rows, 8)) for _ in range(STEPS)]


WHOLE_STEPS = [list(range(8)), list(range(8, 12)), list(range(12, 20))]
# The workers take turns. A short batch waits for more rows, and a pass that takes rows over has a smaller second batch.
JOINED = [
    *([0, 2, 4, 6, 1, 3, 5, 7], [8, 10, 12, 14, 9, 11, 13, 15]),
    *([16, 18, 17, 0, 2, 4, 6, 1], [8, 10, 12, 14, 3, 5, 7, 9]),
    *([11, 13, 15, 17, 16, 18, 0, 2], [4, 6, 1, 3, 8, 10, 12, 14]),
]
# For each case: its source, its options, the rows of its steps, and the scale of its inputs.
CASES = {
    "leftovers": (lambda: DataLoader(Interleaved(), 4, num_workers=2, collate_fn=scaled_in_worker), {}, JOINED, 2),
    "samples": (Patches, {"item": "sample", "prepare": first_patch}, in_steps_of_8(range(11)), 1),
    "whole steps": (lambda: list(map(batch_of, WHOLE_STEPS)), {"item": "global_step"}, WHOLE_STEPS * 2, 1),
}


def trained_across_a_resume(folder):
    traces = {}
    for name, (make, options, _, _) in CASES.items():
        traces[name] = []
        for until in (SAVED_AFTER, STEPS):
            engine = make_engine(2, 4, 2)
            with dpd.wrap(make(), engine, **FIELDS, **options, sharded=False) as data:
                data.load_checkpoint(folder / name, missing_ok=True)
                traces[name] += train(engine, data, max_steps=until)
                data.save_checkpoint(folder / name)
    return traces


def plain_losses(steps, scale):
    model = nn.Sequential(*map(Block, range(4)))
    optimizer = adamw(model)
    for batch in map(batch_of, steps):
        loss = squared_error(model(batch["x"] * scale), batch["y"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(2, trained_across_a_resume, tmp_path_factory.mktemp("batching")).results


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_pipeline_trains_like_plain_torch(ranks, name):
    _, _, steps, scale = CASES[name]
    first_stage, last_stage = (rank[name] for rank in ranks)
    assert [step["inputs"] for step in first_stage] == [step["labels"] for step in last_stage] == steps
    assert losses(last_stage) == pytest.approx(list(plain_losses(steps, scale)), abs=1e-5)
