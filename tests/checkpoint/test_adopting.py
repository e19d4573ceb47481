"""A run that began without us goes on with the rows that its own loader would have given, or is refused."""

import itertools
import os
import random
from fractions import Fraction

import manual
import pytest
import torch
from harness import launch
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Readers
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    default_collate,
)
from toys import Rows, RowStream, StatefulRowStream, error_of, make_engine, sample

import ds_pipeline_data as dpd
from ds_pipeline_data.feed.resume.adopting import OldPosition, adopt

# Steps have 8 rows: 2 replicas, each with 2 micro-batches of 2.
ROWS = 24


class OldOrder(DistributedSampler):
    pass


class ShuffledAtRandom(IterableDataset):
    def __iter__(self):
        return map(sample, random.sample(range(ROWS), ROWS))


def plain_steps(loaders, count, batches=2):
    """The sorted rows of each step of a loop over one loader for each replica, with no code of ours."""

    def endless(loader):
        for epoch in itertools.count():
            for part in (loader.sampler, loader.dataset):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            yield from (batch["row"].tolist() for batch in loader)

    readers = [endless(loader) for loader in loaders]
    return [sorted(row for reader in readers for _ in range(batches) for row in next(reader)) for _ in range(count)]


def split(replica, kind=DistributedSampler, replicas=2, rows=ROWS, **options):
    dataset = Rows(rows)
    return DataLoader(dataset, 2, sampler=kind(dataset, replicas, replica, seed=5, **options))


def stream(kind=RowStream, rows=range(ROWS), size=2):
    return DataLoader(kind(rows), size)


def adopt_on(readers, samples=None, epoch=None, allow_repeats=False, steps=None):
    def work(replica):
        replica._counters.global_steps = 100
        progress = replica._planner.progress
        old = OldPosition.of(steps, samples, epoch, allow_repeats)
        adopt(replica._comm, progress, replica._counters, progress._prefetch.description, old)

    readers._on_all(work)


def next_steps(readers, count):
    return [[row for row, *_ in step] for step in readers.steps(count)]


def halves(replica):
    return stream(rows=range(replica, ROWS, 2))


# The old run's loaders and the batches that a step took from each; our source, and its options.
SOURCES = {
    "in order": ([split(0, shuffle=False), split(1, shuffle=False)], 2, lambda r: split(r, shuffle=False), {}),
    "a sampler": ([split(0), split(1)], 2, lambda _: split(0, OldOrder, replicas=1), {"sharded": False}),
    "a sampler for each": ([split(0), split(1)], 2, lambda replica: split(replica, OldOrder), {"sharded": True}),
    "a stream": ([stream()], 4, lambda _: stream(), {"sharded": False}),
    "a stream with state": ([stream()], 4, lambda _: stream(StatefulRowStream), {"sharded": False}),
    "a stream for each": ([halves(0), halves(1)], 2, halves, {"sharded": True}),
    "shards": ([halves(0), halves(1)], 2, lambda _: lambda shard: halves(shard.index), {"shards": 2}),
    "steps of one replica": ([stream()], 4, lambda _: stream(size=4), {"sharded": False, "item": "step"}),
    "steps of all": ([stream()], 4, lambda _: stream(size=8), {"sharded": False, "item": "step"}),
}


@pytest.mark.parametrize(("epoch", "steps"), [(None, 1), (None, 3), (1, 2), (2, 0)])
@pytest.mark.parametrize("name", SOURCES)
def test_the_old_order_goes_on_and_outlives_a_resume(name, epoch, steps):
    loaders, batches, make, options = SOURCES[name]
    done = 3 * (epoch or 0) + steps
    expected = plain_steps(loaders, done + 5, batches)[done:]
    with Readers(make, 2, **options) as readers:
        adopt_on(readers, 8 * steps, epoch)
        state = readers.state()
        assert next_steps(readers, 5) == expected
        assert readers.last_step.number == 105
    with Readers(make, 2, state=state, **options) as readers:
        assert next_steps(readers, 5) == expected


def test_an_iterator_and_a_list_of_steps_go_on():
    expected = plain_steps([stream()], 3, 4)
    with Readers(lambda _: iter(list(stream())), 2, sharded=False) as readers:
        adopt_on(readers, steps=1)
        assert next_steps(readers, 1) == expected[1:2]
    for make in (iter, list):
        with Readers(lambda _, make=make: make(list(stream(size=8))), 2, sharded=False, item="global_step") as readers:
            adopt_on(readers, steps=1)
            assert next_steps(readers, 1) == expected[1:2]


def test_a_short_batch_that_the_old_run_trained_on_is_not_repeated():
    with Readers(lambda _: DataLoader(Rows(11), 3, sampler=range(11)), 1, 3, 1, sharded=False) as readers:
        with pytest.raises(dpd.ResumeError, match="an epoch has fewer than steps=4"):
            adopt_on(readers, steps=4)
        adopt_on(readers, steps=3)
        assert next_steps(readers, 1) == [[0, 9, 10]]


def test_a_dataset_whose_rows_fill_whole_steps_needs_no_epoch_and_reads_nothing_that_is_done():
    dataset = Rows(ROWS)
    with Readers(lambda _: dataset, 1, per_step=4, shuffle=False) as readers:
        adopt_on(readers, 2 * ROWS + 8)
        assert next_steps(readers, 1) == [list(range(8, 16))]
        assert readers.last_step.epoch == 2
        assert min(dataset.reads) == 8


def weighted(_):
    return DataLoader(Rows(ROWS), 2, sampler=WeightedRandomSampler([1.0] * ROWS, ROWS, replacement=False))


@pytest.mark.parametrize(
    "make",
    [lambda _: Rows(ROWS), split, weighted, lambda _: DataLoader(ShuffledAtRandom(), 2)],
    ids=["dataset", "torch's sampler", "random sampler", "random stream"],
)
def test_another_order_is_refused_and_both_remedies_work(make):
    with Readers(make, 2, sharded=False) as readers:
        ours = next_steps(readers, 6)
    with Readers(make, 2, sharded=False) as readers:
        with pytest.raises(dpd.ResumeError, match=r"would repeat some rows.*steps=0.*allow_repeats=True"):
            adopt_on(readers, 8)
        adopt_on(readers, steps=0, epoch=1)
        assert next_steps(readers, 3) == ours[3:]
        adopt_on(readers, 8, allow_repeats=True)
        assert next_steps(readers, 2) == ours[1:3]


@pytest.mark.parametrize(
    "make", [lambda _: DataLoader(Rows(26), 2), lambda _: split(0, OldOrder, 1, rows=26, shuffle=False)]
)
def test_a_count_beyond_an_epoch_of_unknown_length_asks_for_the_epoch(make):
    with Readers(make, 2, sharded=False) as readers:
        for epoch in (None, 1):
            with pytest.raises(dpd.ResumeError, match="finished epochs as epoch="):
                adopt_on(readers, 32, epoch)
        adopt_on(readers, 8, epoch=1)
        assert next_steps(readers, 1) == [list(range(8, 16))]


def test_a_count_inside_a_batch_is_refused():
    with Readers(halves, 2, sharded=True) as readers:
        with pytest.raises(dpd.ResumeError, match="moves 4 samples at a time"):
            adopt_on(readers, 6)
        adopt_on(readers, 8)
        assert next_steps(readers, 1) == plain_steps([halves(0), halves(1)], 2)[1:]


def test_a_prepare_that_augments_is_no_other_order():
    def augment(batch):
        return {**batch, "x": batch["x"] + torch.rand(())}

    with Readers(lambda _: stream(), per_step=4, sharded=False, prepare=augment) as readers:
        adopt_on(readers, 8)
        assert next_steps(readers, 1) == plain_steps([stream()], 2, 4)[1:]


def test_a_mixture_is_refused_but_loads_what_its_part_adopted():
    def mixture(_):
        return dpd.mix({"old": Rows(ROWS), "new": Rows(ROWS, first=100)}, {"old": 1, "new": 1})

    with Readers(mixture, shuffle=False) as readers, pytest.raises(dpd.ResumeError, match="with its old source"):
        adopt_on(readers, 8)
    with Readers(lambda _: Rows(ROWS), shuffle=False) as readers:
        adopt_on(readers, 8)
        state = readers.state()
    with Readers(mixture, shuffle=False, state=state) as readers:
        assert [row for row in readers.rows(4) if row < 100][:4] == [8, 9, 10, 11]


# Generated sources, against a plain loop over the same loader


def batch_of(rows):
    return default_collate([sample(row) for row in rows])


def in_pairs(samples):
    return batch_of([2 * int(held["row"]) + member for held in samples for member in (0, 1)])


def every_other(samples):
    return default_collate(samples[::2])


def loader_of(kind, sizes, first):
    """A loader whose batches have these numbers of rows. Those with a batch_size need them all alike."""
    starts = list(itertools.accumulate(sizes, initial=0))
    indices = [list(range(start, stop)) for start, stop in itertools.pairwise(starts)]
    if kind == "batch sampler":
        return DataLoader(Rows(starts[-1], first=first), batch_sampler=indices)
    if kind in READY_MADE:
        batches = [batch_of([first + row for row in rows]) for rows in indices]
        dataset = Subset(batches, range(len(batches)))
        if kind == "ready-made, one at a time":
            return DataLoader(dataset, 1, collate_fn=lambda held: held[0])
        sampler = OldOrder(dataset, 1, 0) if kind == "ready-made, sampled" else None
        return batches if kind == "list" else DataLoader(dataset, None, sampler=sampler)
    order, collate = kind
    size = {None: sizes[0], in_pairs: sizes[0] // 2, every_other: sizes[0] * 2}[collate]
    rows = size * len(sizes)
    dataset = RowStream(range(first, first + rows)) if order == "stream" else Rows(rows, first=first)
    return DataLoader(
        dataset, size, sampler=OldOrder(dataset, 1, 0) if order == "sampled" else None, collate_fn=collate
    )


READY_MADE = ["ready-made", "ready-made, sampled", "ready-made, one at a time", "list", "batch sampler"]
BATCHED = list(itertools.product(["in order", "sampled", "stream"], [None, in_pairs, every_other]))


def endless_rows(loader):
    for epoch in itertools.count():
        for part in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        yield from (batch["row"].tolist() for batch in loader)


@pytest.mark.parametrize("kind", READY_MADE + BATCHED)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_steps_always_lead_to_the_old_place_and_samples_do_or_are_refused(kind, data):
    replicas = data.draw(st.sampled_from([2, 1, 3]))
    meaning = data.draw(st.sampled_from(["step of all", "micro-batch", "step of one"]))
    sharded = meaning != "step of all" and data.draw(st.booleans())
    dynamic_shape = data.draw(st.booleans())
    rows, step_items = {
        "micro-batch": (2, 2 * replicas),
        "step of one": (4, replicas),
        "step of all": (4 * replicas, 1),
    }[meaning]
    loaders = replicas if sharded else 1
    # An epoch has 5 steps.
    sizes = [rows] * (5 * step_items // loaders)
    items = {"micro-batch": ["micro_batch"], "step of one": ["replica_step"], "step of all": ["global_step"]}[meaning]
    if meaning != "micro-batch" and kind not in READY_MADE and kind[1] is None:
        # The loader's batch_size says whose step it is.
        items.append("step")
    options = {"sharded": sharded, "item": data.draw(st.sampled_from(items))}
    if meaning == "step of all" and dynamic_shape and kind in READY_MADE:
        sizes = [rows + data.draw(st.integers(0, 5)) for _ in sizes]
    epoch = data.draw(st.sampled_from([None, 0, 2]))
    steps = data.draw(st.integers(1, 5))

    def make(replica):
        return loader_of(kind, sizes, first=1000 * replica if sharded else 0)

    plain = [endless_rows(make(replica)) for replica in range(loaders)]
    done = 5 * (epoch or 0) + steps
    expected = [
        sorted(row for loader in plain for _ in range(step_items // loaders) for row in next(loader))
        for _ in range(done + 3)
    ][done:]
    with Readers(make, replicas, dynamic_shape=dynamic_shape, **options) as readers:
        try:
            adopt_on(readers, samples=steps * 4 * replicas, epoch=epoch)
            refusal = None
        except dpd.ResumeError as error:
            refusal = str(error)
        if refusal is None:
            assert next_steps(readers, 3) == expected
        else:
            assert "as steps=" in refusal
            assert kind in READY_MADE or kind[1] is not None
        adopt_on(readers, steps=steps, epoch=epoch)
        state = readers.state()
        assert next_steps(readers, 3) == expected
    with Readers(make, replicas, state=state, dynamic_shape=dynamic_shape, **options) as readers:
        assert next_steps(readers, 3) == expected


@pytest.mark.parametrize("kind", ["ready-made", ("in order", in_pairs), ("stream", every_other)])
def test_samples_are_refused_where_the_engine_and_the_loader_count_them_differently(kind):
    with Readers(lambda _: loader_of(kind, [2] * 40, 0), 2, sharded=False) as readers:
        with pytest.raises(dpd.ResumeError, match="samples=24 could mean more than one position"):
            adopt_on(readers, 24)


def test_later_steps_that_look_like_one_replicas_are_still_shared():
    with Readers(lambda _: loader_of("ready-made", [9] + [4] * 9, 0), 2, item="step", dynamic_shape=True) as readers:
        adopt_on(readers, steps=1)
        assert next_steps(readers, 1) == [[9, 10, 11, 12]]


def test_an_epoch_that_began_inside_a_step_is_counted_by_a_fraction():
    with Readers(lambda _: loader_of("list", [2] * 13, 0), 2, sharded=False) as readers:
        with pytest.raises(dpd.ResumeError, match="moves 1/4 steps at a time"):
            adopt_on(readers, steps=Fraction(1, 3), epoch=1)
        adopt_on(readers, steps=Fraction(3, 4), epoch=1)
        assert next_steps(readers, 1) == [list(range(6, 14))]


def test_a_collators_old_state_is_asked_for_and_taken(caplog):
    class Shift:
        by = 0

        def __call__(self, samples):
            return batch_of([int(held["row"]) + self.by for held in samples])

        def state_dict(self):
            return {"by": self.by}

        def load_state_dict(self, state):
            self.by = state["by"]

    collator = Shift()
    with Readers(lambda _: DataLoader(Rows(ROWS), 2, collate_fn=collator)) as readers:
        collator.load_state_dict({"by": 100})
        adopt_on(readers, steps=1)
        assert next_steps(readers, 1) == [[104, 105, 106, 107]]
    assert "load it into the function before adopt" in caplog.text


# On the real engine

ZERO = {"zero_optimization": {"stage": 1}}


def old_run():
    """Plain DeepSpeed on 1x2. It saves in its second epoch, and returns the losses of the steps after that."""
    engine = make_engine(1, config=ZERO)
    loader = split(torch.distributed.get_rank())
    losses = []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        batches = ((batch["x"], batch["y"]) for batch in loader)
        for _ in range(3):
            losses.append(engine.train_batch(data_iter=batches).item())
            if engine.global_steps == 4:
                engine.save_checkpoint("old_run")
    return losses[4:]


def by_the_recipe(stages):
    (code,) = manual.examples("checkpoints.md")
    engine = make_engine(stages, per_step=2 * stages, config=ZERO)
    scope = {"dpd": dpd, "engine": engine, "dataset": Rows(ROWS), "steps_in_an_old_epoch": 3}
    exec(code, scope)
    with scope["data"] as data:
        return [engine.train_batch(data_iter=data).item() for _ in data.steps(epochs=3)]


def mistakes():
    engine = make_engine(1, config=ZERO)
    data = dpd.wrap(Rows(ROWS), engine, inputs="x", labels="y", shuffle=False)
    errors = [error_of(data.load_checkpoint, "old_run"), error_of(data.adopt, samples=32)]
    engine.load_checkpoint("old_run")
    errors.append(error_of(data.adopt, samples=16 * torch.distributed.get_rank()))
    errors.append(error_of(data.adopt, samples=-1))
    errors.append(error_of(data.adopt, samples=32, steps=4))
    data.adopt(steps=engine.global_steps)
    return errors, [found.row for found in dpd.rows_of_step(data.state_dict(), 5)]


def adoption(folder):
    os.chdir(folder)
    return old_run(), by_the_recipe(1), by_the_recipe(2), mistakes()


def test_the_recipe_continues_a_plain_run_and_then_changes_layout(tmp_path):
    for uninterrupted, adopted, moved, (errors, rows) in launch(2, adoption, tmp_path).results:
        assert len(uninterrupted) == 5
        # A step's rows are shared among its micro-batches in another way, so sums are taken in another order.
        assert adopted == pytest.approx(uninterrupted, rel=1e-5)
        assert moved == pytest.approx(uninterrupted, rel=1e-5)
        expected = ["data.adopt", "at step 0", "the ranks differ", "samples", "just one"]
        for error, words in zip(errors, expected, strict=True):
            assert words in error
        assert rows == list(range(8, 16))
