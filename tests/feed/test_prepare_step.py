"""`prepare(batch, *, step)` is told the step that trains on the batch, whatever was read ahead."""

import functools

import pytest
import torch
from simulation import Readers, rehearse
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from toys import FIELDS, Rows

import ds_pipeline_data as dpd


def stamp(batch, *, step):
    return {**batch, "noise": torch.full((len(batch["row"]), 1), float(step))}


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows(50)[row] for row in range(50))


SOURCES = {
    "dataset": (lambda: Rows(50), {}),
    "workers": (lambda: DataLoader(Rows(500), 2, shuffle=True, num_workers=2), {}),
    "sampler": (lambda: DataLoader(Rows(50), 2, sampler=RandomSampler(range(50), True)), {"sharded": False}),
    "stream": (lambda: DataLoader(Stream(), 2), {"sharded": False}),
    "shards": (lambda: lambda shard: Rows(20, first=100 * shard.index), {"shards": 2}),
    "mixture": (lambda: dpd.mix({"a": Rows(9), "b": DataLoader(Stream(), 2)}, {"a": 1, "b": 2}), {"sharded": False}),
}


def live(source, options, **more):
    """Each step's number and samples, through a skip, a peek, two resizes and a move to another layout."""
    steps = []

    def train(readers, count):
        for _ in range(count):
            (samples,) = readers.steps(1)
            steps.append((readers.last_step.number, samples))

    with Readers(lambda _: source(), 2, 2, 3, **options, **more) as readers:
        readers.skip_steps(3, 4)
        train(readers, 2)
        steps.append((3, readers.peek(1)))
        train(readers, 2)
        readers.resize(1)
        train(readers, 3)
        readers.resize(2)
        train(readers, 1)
        state = readers.state()
    with Readers(lambda _: source(), 1, 2, 4, state=state, **options, **more) as readers:
        train(readers, 3)
    return steps


@pytest.mark.parametrize("kind", SOURCES)
def test_each_batch_has_its_own_step_and_the_rows_are_unchanged(kind):
    stamped, plain = live(*SOURCES[kind], prepare=stamp), live(*SOURCES[kind])
    for (number, samples), (_, plain_samples) in zip(stamped, plain, strict=True):
        assert samples == [(held[0], number) for held in plain_samples]


def test_whole_steps_and_check_resume():
    with Readers(lambda _: DataLoader(Rows(50), 8), 2, item="step", prepare=stamp) as readers:
        assert [{told for _, told in step} for step in readers.steps(3)] == [{1}, {2}, {3}]
    assert dpd.check_resume(lambda: DataLoader(Stream(), 2), 2, prepare=stamp, epochs=2, **FIELDS).resumes


def test_changed_rows_are_still_refused():
    with Readers(lambda _: Rows(50), prepare=stamp) as readers:
        readers.steps(2)
        state = readers.state()
    with pytest.raises(dpd.ResumeError, match="other content"):
        Readers(lambda _: Rows(50, first=7), prepare=stamp, state=state)


def test_a_generator_cannot_be_read_again_and_loses_nothing_by_the_refusal():
    with Readers(lambda _: iter(Stream()), prepare=stamp, item="sample", sharded=False) as readers:
        readers.rows(1)
        with pytest.raises(dpd.DataError, match=r"after skip_steps.*can be read only once"):
            readers.skip_steps(2, 2)
        readers.resize(3)
        with pytest.raises(dpd.DataError, match=r"after another batch size.*can be read only once"):
            readers.rows(1)
        readers.resize(2)
        assert readers.steps(1) == [[(row, 2) for row in range(4, 8)]]


class Stamp(torch.nn.Module):
    def forward(self, batch, step=None):
        return stamp(batch, step=step)


def strided(batch, step=2):
    return stamp(batch, step=step)


@pytest.mark.parametrize(("prepare", "told"), [(Stamp(), [1, 2, 3]), (functools.partial(strided, step=7), [7, 7, 7])])
def test_which_functions_are_told(prepare, told):
    with Readers(lambda _: Rows(50), prepare=prepare) as readers:
        assert [step[0][1] for step in readers.steps(3)] == told


def test_a_step_with_a_default_could_be_a_stride():
    with pytest.raises(dpd.DataError, match=r"step=2, which may or may not mean the training step.*partial"):
        rehearse(Rows(8), prepare=strided)
