"""A loader's workers and `collate_fn`, and a dataset's bulk reads, are used as torch would use them."""

import multiprocessing
import os

import psutil
import pytest
import torch
from simulation import Readers, rehearse
from torch.utils.data import DataLoader, Subset, default_collate, get_worker_info
from toys import FIELDS, Rows, sample

import ds_pipeline_data as dpd


class Opened(Rows):
    """Usable only after its worker's set-up."""

    def __getitem__(self, row):
        return {**sample(row), "noise": torch.tensor([self.worker, os.getpid(), 0.0], dtype=torch.float64)}


def open_in_worker(worker):
    get_worker_info().dataset.worker = worker + 1


def tenfold(samples):
    return {**(batch := default_collate(samples)), "row": batch["row"] * 10}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_loaders_settings_are_honoured_and_it_is_left_unchanged(method):
    generator = torch.Generator().manual_seed(1)
    settings = {"collate_fn": tenfold, "worker_init_fn": open_in_worker, "multiprocessing_context": method}
    loader = DataLoader(Opened(8), 2, True, num_workers=2, generator=generator, pin_memory=True, **settings)
    before, others = (dict(vars(loader)), generator.get_state()), set(multiprocessing.active_children())
    with Readers(lambda _: loader) as readers:
        seen = [held for step in readers.steps(2) for held in step]
        commands = [" ".join(psutil.Process(int(held[2])).cmdline()) for held in seen]
    assert sorted(held[0] for held in seen) == list(range(0, 80, 10))
    assert {held[1] for held in seen} == {1, 2}
    assert all(("spawn_main" in command) == (method == "spawn") for command in commands)
    assert vars(loader) == before[0]
    assert torch.equal(generator.get_state(), before[1])
    assert set(multiprocessing.active_children()) == others


class Bulk(Rows):
    def __getitem__(self, row):
        raise AssertionError("read one by one")

    def __getitems__(self, rows):
        return [sample(row, noisy=True) for row in rows]


def test_getitems_is_used_through_a_subset_but_a_subsets_own_loop_is_not():
    assert dpd.check_resume(lambda: Subset(Bulk(20), range(8)), micro_batch_size=2, **FIELDS).steps == 12
    with Readers(lambda _: Subset(Rows(20, True), range(8)), 1, 4, 1) as a:
        with Readers(lambda _: Subset(Rows(20, True), range(8)), 2, 1, 2) as b:
            assert a.steps(3) == b.steps(3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("width", [8, 100_000])
def test_a_collate_fn_may_reuse_its_buffer(workers, width):
    buffer = torch.zeros(2, width)

    def into_buffer(samples):
        batch = default_collate(samples)
        return {**batch, "x": buffer.copy_(batch["row"][:, None].expand(2, width))}

    with rehearse(DataLoader(Rows(64), 2, collate_fn=into_buffer, num_workers=workers), per_step=4) as run:
        for _, batches in run.steps(epochs=1):
            assert all(inputs[0][:, -1].tolist() == inputs[1].tolist() for inputs, _ in batches)
