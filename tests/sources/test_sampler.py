"""Map-style data in the order of the user's sampler."""

from collections import Counter

import torch
from simulation import rehearse, rows_of, state_after
from torch.utils.data import (
    DataLoader,
    RandomSampler,
)
from toy_sources import Buckets, noisy
from toys import Rows


def test_a_samplers_resume_loads_no_consumed_sample_and_keeps_the_users_generator(caplog):
    def make():
        return DataLoader(
            noisy(400), 2, sampler=RandomSampler(range(400), num_samples=300, generator=torch.Generator())
        )

    loader = make()
    generator, before = loader.sampler.generator, loader.sampler.generator.get_state()
    with rehearse(loader) as run:
        run.load_state_dict(state_after(make(), 50))
        (step,) = rows_of(run, max_steps=51)
    assert loader.dataset.reads[:4] == step
    assert len(loader.dataset.reads) == 8
    assert loader.sampler.generator is generator
    assert torch.equal(generator.get_state(), before)
    assert caplog.text.count("Replayed 100 batches of indices") == 1


def test_batches_of_uneven_size_are_all_kept():
    with rehearse(DataLoader(Rows(11), batch_sampler=Buckets()), per_step=1) as run:
        assert Counter(row for step in rows_of(run, epochs=8) for row in step) == dict.fromkeys(range(11), 8)
