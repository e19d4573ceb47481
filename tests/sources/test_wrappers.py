"""`set_epoch` reaches a dataset, bare or inside wrappers."""

import functools
import itertools
import threading

import deepspeed.utils
import pytest
import torch
from simulation import Readers, rehearse, rows_of, state_after
from stored_cases import BulkRows, in_format_1
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    StackDataset,
    Subset,
    default_collate,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import Rows, RowStream

import ds_pipeline_data as dpd


def test_a_map_style_dataset_hears_each_samples_epoch():
    class ByEpoch(Rows):
        def set_epoch(self, epoch):
            self.first = 100 * epoch

    with rehearse(ByEpoch(3), size=4, per_step=1, shuffle=False) as run:
        assert rows_of(run, max_steps=2) == [[0, 1, 2, 100], [101, 102, 200, 201]]


class InBulk(Rows):
    def set_epoch(self, epoch):
        self.first = 100 * epoch

    def __getitems__(self, rows):
        return [self[row] for row in rows]


@pytest.mark.parametrize("settings", [{}, {"sampler": range(5)}, {"num_workers": 1}])
def test_getitems_reads_each_row_under_its_own_epoch(settings):
    expected = [[0, 1, 2, 3], [4, 100, 101, 102], [103, 104, 200, 201]]
    for stop in (0, 1, 2):
        with rehearse(DataLoader(InBulk(5), 4, **settings), 4, 1) as run:
            run.load_state_dict(state_after(DataLoader(InBulk(5), 4, **settings), stop, size=4, per_step=1))
            assert rows_of(run, max_steps=3) == expected[stop:]


@pytest.mark.parametrize(("dataset", "count"), [(InBulk(6), 1), (InBulk(8), 0), (Rows(6), 0), (BulkRows(6), 0)])
def test_a_state_of_format_1_says_once_that_getitems_now_reads_by_epoch(dataset, count, caplog):
    state = in_format_1(state_after(DataLoader(dataset, 4), 0, size=4, per_step=1))
    for last in (1, 6):
        with rehearse(DataLoader(dataset, 4), 4, 1) as run:
            run.load_state_dict(state)
            rows_of(run, max_steps=last)
            state = run.state_dict()
        assert caplog.text.count("Each row is now read under its own epoch") == count
        assert "digest_caveats" not in str(state)


class Buffered(InBulk):
    """Every call of `__getitems__` writes its rows' numbers into one buffer."""

    def __init__(self, count, bad=None, extra=dict):
        super().__init__(count)
        self.buffer, self.bad, self.extra = torch.zeros(4, dtype=torch.int64), bad, extra

    def __getitems__(self, rows):
        if self.bad in rows:
            raise OSError("unreadable")
        self.buffer[: len(rows)] = torch.tensor(rows)
        return [{**self[row], "row": self.buffer[place], **self.extra()} for place, row in enumerate(rows)]


def test_samples_in_a_reused_buffer_survive_the_call_for_the_next_epoch():
    with rehearse(DataLoader(Buffered(6), 4), 4, 1) as run:
        assert rows_of(run, max_steps=2) == [[0, 1, 2, 3], [4, 5, 0, 1]]


def test_samples_in_a_reused_buffer_survive_the_search_for_a_bad_one():
    with rehearse(DataLoader(Buffered(8, bad=3), 4), 4, 1, on_error="skip") as run:
        assert rows_of(run, max_steps=1)[0][:3] == [0, 1, 2]


def test_samples_that_cannot_be_copied_are_refused_only_if_they_are_overwritten():
    def without_lock(samples):
        return default_collate([{name: held[name] for name in held if name != "lock"} for held in samples])

    class Locked(InBulk):
        def __getitem__(self, row):
            return {**super().__getitem__(row), "lock": threading.Lock()}

    with rehearse(DataLoader(Locked(6), 4, collate_fn=without_lock), 4, 1) as run:
        assert rows_of(run, max_steps=2)[1] == [4, 5, 100, 101]
    dataset = Buffered(6, extra=lambda: {"lock": threading.Lock()})
    with rehearse(DataLoader(dataset, 4, collate_fn=without_lock), 4, 1) as run:
        with pytest.raises(dpd.DataError, match="overwritten by a later call"):
            rows_of(run, max_steps=2)


def test_views_of_data_survive_a_set_epoch_that_changes_it_in_place():
    class InPlace(Rows):
        numbers = torch.arange(6)

        def set_epoch(self, epoch):
            self.numbers.copy_(torch.arange(6) + 100 * epoch)

        def __getitem__(self, row):
            return {**super().__getitem__(row), "row": self.numbers[row]}

    with rehearse(DataLoader(InPlace(6), 4), 4, 1) as run:
        assert rows_of(run, max_steps=2) == [[0, 1, 2, 3], [4, 5, 100, 101]]


def test_a_ready_made_batch_from_getitems_has_the_epoch_of_its_first_row():
    class Collating(InBulk):
        def __getitems__(self, rows):
            batch = default_collate(super().__getitems__(rows))
            return [(batch["x"], batch["row"]), batch["y"]]

    def named(batch):
        (x, row), y = batch
        return {"x": x, "row": row, "noise": y, "y": y}

    # In the third batch, each epoch has as many rows as the list has entries.
    with rehearse(DataLoader(Collating(5), 4, collate_fn=named), 4, 1) as run:
        assert rows_of(run, max_steps=3) == [[0, 1, 2, 3], [4, 0, 1, 2], [103, 104, 100, 101]]


def test_a_released_state_whose_next_batch_was_read_under_one_epoch_goes_on(caplog):
    source = {"kind": "indexed", "length": 5, "shuffle": False, "batched": True, "position": 0}
    state = {
        "format": 1,
        "seed": 0,
        "step": 1,
        "engine_lag": 0,
        "skip_steps": [],
        "skipped_samples": [],
        "history": [{"step": 0, "seed": 0, "item_rows": 4, "step_items": 1, "source": source}],
        "source": {**source, "position": 4, "next_batch": {"position": 4, "rows": 4, "digest": 3059595890}},
    }
    with rehearse(DataLoader(InBulk(5), 4), 4, 1) as run:
        run.load_state_dict(state)
        assert rows_of(run, max_steps=2) == [[4, 100, 101, 102]]
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "Each row is now read under its own epoch" in warning


class ByEpoch(Rows):
    def set_epoch(self, epoch):
        self.first = 100 * epoch


class StreamByEpoch(RowStream):
    def own_rows(self):
        return [100 * self.epoch + row for row in self.rows]


class Wrapped(Rows):
    def __init__(self, dataset):
        self.dataset, self.count = dataset, len(dataset)

    def __getitem__(self, row):
        return self.dataset[row]


def first_of_stack(samples):
    return default_collate([held["first"] if isinstance(held, dict) else held[0] for held in samples])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConcatDataset([ByEpoch(4)]),
        lambda: Subset(ConcatDataset([Subset(ByEpoch(9), range(4))]), range(4)),
        lambda: Wrapped(ByEpoch(4)),
        lambda: DataLoader(ConcatDataset([ByEpoch(4)]), 2, num_workers=2),
        lambda: DataLoader(ConcatDataset([ByEpoch(4)]), 2, sampler=range(4)),
        lambda: DataLoader(StackDataset(ByEpoch(4), Rows(4)), 2, collate_fn=first_of_stack),
        lambda: DataLoader(StackDataset(first=ByEpoch(4)), 2, collate_fn=first_of_stack),
        lambda: ChainDataset([StreamByEpoch(range(4))]),
        lambda: ChainDataset((StreamByEpoch(range(4)),)),
    ],
)
def test_set_epoch_reaches_a_dataset_inside_any_wrapper(make):
    with Readers(lambda _: make(), sharded=False) as readers:
        assert readers.rows(3) == [100 * epoch + row for epoch in range(3) for row in range(4)]


@pytest.mark.parametrize("stop", [1, 4])
def test_a_stream_in_a_tuple_that_was_saved_without_hearing_its_epoch_hears_it_from_the_same_place(stop, caplog):
    deaf = ChainDataset((RowStream(range(12)),))
    deaf.datasets[0].set_epoch = None
    state = in_format_1(state_after(deaf, stop), joins_leftovers=True, seeds_held_generators=True)
    with rehearse(ChainDataset((RowStream(range(12)),))) as whole:
        expected = rows_of(whole, max_steps=12)
    for last in (8, 12):
        with rehearse(ChainDataset((RowStream(range(12)),))) as run:
            run.load_state_dict(state)
            assert rows_of(run, max_steps=last) == expected[state["step"] : last]
            state = run.state_dict()
    assert caplog.text.count("WARNING") == caplog.text.count("didn't call set_epoch") == 1


def test_a_dataset_is_told_its_epoch_again_after_another_reader_has_told_it_theirs():
    dataset = ByEpoch(12)
    with rehearse(dataset, shuffle=False) as training:
        rows_of(training, max_steps=3)
        state_after(dataset, 1)
        assert [row for step in rows_of(training, max_steps=6) for row in step] == list(range(100, 112))


def test_so_is_one_under_a_stream_or_told_by_a_stream():
    for train_on, evaluate_on in [(StatefulDataLoader, DataLoader), (DataLoader, StatefulDataLoader)]:
        dataset = ByEpoch(20)
        with rehearse(train_on(dataset, 2)) as training:
            rows_of(training, max_steps=5)
            state_after(evaluate_on(dataset, 2), 1)
            assert [row for step in rows_of(training, max_steps=10) for row in step] == list(range(100, 120))


def test_a_map_style_wrapper_with_set_epoch_decides_what_it_passes_on():
    class ByEpochAndRank(Rows):
        def set_epoch(self, epoch, rank):
            self.first = 100 * epoch + rank

    class PassesItOn(Wrapped):
        def set_epoch(self, epoch):
            self.dataset.set_epoch(epoch, rank=50)

    with Readers(lambda _: DataLoader(PassesItOn(ByEpochAndRank(4)), 2)) as readers:
        assert readers.rows(2) == [*range(50, 54), *range(150, 154)]


def test_a_stream_that_draws_samples_from_a_dict_of_loaders_is_batched():
    class FromLoaders(RowStream):
        def __init__(self):
            self.datasets = {"only": DataLoader(Rows(8), batch_size=None)}

        def __iter__(self):
            yield from self.datasets["only"]

    with rehearse(FromLoaders()) as run:
        assert rows_of(run, epochs=1) == [[0, 1, 2, 3], [4, 5, 6, 7]]


class Scaling(deepspeed.utils.RepeatingLoader):
    def __next__(self):
        batch = super().__next__()
        return {**batch, "x": batch["x"] * 2}


class RepeatingLoader:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        while True:
            yield from self.loader


class Disguised(deepspeed.utils.RepeatingLoader):
    @functools.wraps(deepspeed.utils.RepeatingLoader.__next__)
    def __next__(self):
        return Scaling.__next__(self)


class Skipping(deepspeed.utils.RepeatingLoader):
    def __init__(self, loader):
        super().__init__(loader)
        self.data_iter = itertools.islice(self.data_iter, 1, None)


class WithEpochs(deepspeed.utils.RepeatingLoader):
    def set_epoch(self, epoch):
        self.loader.dataset.first = 100 * epoch


@pytest.mark.parametrize("kind", [Scaling, RepeatingLoader, Disguised, Skipping, WithEpochs])
def test_a_repeating_loader_with_code_of_its_own_is_refused_and_not_bypassed(kind):
    with pytest.raises(dpd.DataError, match=r"Pass its \.loader"), rehearse(kind(DataLoader(Rows(8), 2))) as run:
        rows_of(run, max_steps=1)


def test_a_subclass_of_repeating_loader_that_only_adds_a_length_is_unwrapped():
    class Sized(deepspeed.utils.RepeatingLoader):
        def __len__(self):
            return len(self.loader)

    with rehearse(Sized(DataLoader(Rows(8), 2))) as run:
        assert rows_of(run, epochs=1) == [[0, 1, 2, 3], [4, 5, 6, 7]]
