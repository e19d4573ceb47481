"""LitData, MosaicML's Streaming and Grain, as they are published.

Streaming picks its names in shared memory by looking at those that exist, so all its tests are in this one file, which
one process runs.
"""

import atexit
import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import manual
import numpy as np
import pytest
import torch
from harness import launch
from simulation import Readers
from torch.utils.data import DataLoader, IterableDataset, default_collate
from toy_libraries import (
    ReadLog,
    import_streaming,
    litdata_dataset,
    mosaic_dataset,
    stored,
    write_litdata,
    write_mosaic,
)
from toys import FIELDS, error_of, make_engine, rank, sample

import ds_pipeline_data as dpd
from ds_pipeline_data.sources.epoch_length import items_in_pass

ROWS = 96
# With 2 replicas that take 2 micro-batches of 2 rows.
EPOCH_STEPS = 12


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    return {
        "litdata": write_litdata(root / "litdata", range(ROWS)),
        "mosaic": write_mosaic(root / "mosaic", range(ROWS)),
        "other litdata": write_litdata(root / "other litdata", range(ROWS, 2 * ROWS)),
        "other mosaic": write_mosaic(root / "other mosaic", range(ROWS, 2 * ROWS)),
        "odd litdata": write_litdata(root / "odd litdata", range(13)),
        "odd mosaic": write_mosaic(root / "odd mosaic", range(13)),
    }


@pytest.fixture
def shared_memory_released(monkeypatch):
    """Runs Streaming's exit handlers at the test's end.

    Streaming keeps each block of shared memory open until the process exits, and every new dataset opens the blocks of
    all earlier ones. So the open files would grow with the square of the number of datasets.
    """
    handlers = []
    monkeypatch.setattr(import_streaming().base.shared.memory, "atexit", SimpleNamespace(register=handlers.append))
    yield
    for handler in handlers:
        handler()


@pytest.fixture
def log(tmp_path, monkeypatch, shared_memory_released):
    """Also checks that we leave none of Streaming's shared memory or locks behind."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = private_files(tmp_path)
    yield ReadLog(tmp_path / "reads")
    assert private_files(tmp_path) <= before


def private_files(temporary):
    return {path for folder in (Path("/dev/shm"), temporary) for path in folder.glob("1" + "[0-9]" * 12 + "_*")}


def dataset_of(library, folder, log, **options):
    return (litdata_dataset if library == "litdata" else mosaic_dataset)(folder, log, **options)


def own_loader(library):
    import litdata

    return litdata.StreamingDataLoader if library == "litdata" else import_streaming().StreamingDataLoader


def passed_as(way, library, dataset):
    if way == "bare":
        return dataset
    loader, workers = way
    return (DataLoader if loader == "torch" else own_loader(library))(dataset, batch_size=2, num_workers=workers)


def rows_in(steps):
    return [held[0] for step in steps for held in step]


def run_and_resume(make, log, caplog, *, stop=9, total=2 * EPOCH_STEPS, replays=False, ahead=0, **options):
    """The steps of an uninterrupted run on 2 replicas, after checking that a resumed one has the same.

    The resume mustn't read the rows of the early steps again, unless it `replays`.
    """
    with Readers(make, 2, **options) as readers:
        steps = readers.steps(stop)
        state = readers.state()
        steps += readers.steps(total - stop)
    log.take()
    with Readers(make, 2, state=state, **options) as readers:
        read_to_resume = Counter(log.take())
        assert readers.steps(total - stop) == steps[stop:]
    read_again = [row for row in rows_in(steps[: stop - 1]) if read_to_resume[row]]
    if replays:
        assert len(read_again) == 8 * (stop - 1)
    else:
        assert len(read_again) <= ahead
        assert "did not bring back" not in caplog.text
    return steps


def assert_each_epoch_has_every_row(steps, rows=ROWS):
    per_epoch = rows // 8
    epochs = [rows_in(steps[first : first + per_epoch]) for first in range(0, len(steps), per_epoch)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(rows))] * len(epochs)
    return epochs


# LitData and Streaming

LIBRARIES = pytest.mark.parametrize("library", ["litdata", "mosaic"])


@LIBRARIES
@pytest.mark.parametrize(
    ("way", "sharded"),
    [
        ("bare", True),
        ("bare", False),
        (("torch", 0), True),
        (("torch", 2), False),
        (("own", 0), False),
        (("own", 2), True),
    ],
    ids=str,
)
def test_every_row_comes_once_and_a_resume_reads_none_again(library, way, sharded, folders, log, caplog):
    def make(replica):
        dataset = dataset_of(library, folders[library], log)
        return passed_as(way, library, dataset)

    steps = run_and_resume(make, log, caplog, stop=6, sharded=sharded)
    first, second = assert_each_epoch_has_every_row(steps)
    assert first != second
    # Each row is augmented anew in the second epoch.
    assert len({held for step in steps for held in step}) == 2 * ROWS


@LIBRARIES
def test_a_resume_is_exact_from_every_place(library, folders, log, caplog):
    """With a short batch at each epoch's end, and one micro-batch in a step."""
    dataset = dataset_of(library, folders[f"odd {library}"], log)
    options = {"per_step": 1, "sharded": True}
    steps, states = [], []
    with Readers(lambda _: dataset, 2, **options) as readers:
        for _ in range(12):
            states.append(readers.state())
            steps += readers.steps(1)
    for place, state in enumerate(states[:8]):
        with Readers(lambda _: dataset, 2, state=state, **options) as readers:
            assert readers.steps(4) == steps[place : place + 4]
    assert "did not bring back" not in caplog.text


@LIBRARIES
def test_a_resume_between_two_workers_turns_is_exact(library, folders, log, caplog):
    dataset = dataset_of(library, folders[library], log)
    options = {"per_step": 1, "sharded": True}
    with Readers(lambda _: passed_as(("own", 2), library, dataset), 1, **options) as readers:
        early = readers.rows(4)
        readers.steps(1)
        state = readers.state()
        expected = readers.steps(6)
    log.take()
    with Readers(lambda _: passed_as(("own", 2), library, dataset), 1, state=state, **options) as readers:
        assert readers.steps(6) == expected
    assert not set(early) & set(log.take())


@pytest.mark.parametrize("workers", [0, 2])
@LIBRARIES
def test_one_replica_gets_the_order_of_the_librarys_own_loader(library, workers, folders, log):
    def make(_):
        return passed_as(("own", workers), library, dataset_of(library, folders[library], log, **sized))

    sized = {"batch_size": 2} if library == "mosaic" else {}
    loader = make(0)
    expected = [sorted(batch["row"].tolist()) for _ in range(2) for batch in loader]
    with Readers(make, per_step=1, sharded=False) as readers:
        assert [rows_in([step]) for step in readers.steps(ROWS)] == expected


@LIBRARIES
@pytest.mark.parametrize("options", [{"shards": 4}, {"sharded": False}], ids=str)
def test_a_run_goes_on_with_other_replicas(library, options, folders, log):
    dataset = dataset_of(library, folders[library], log)
    attributes = dict(vars(dataset))
    source = (lambda shard: dataset) if "shards" in options else dataset
    with Readers(lambda _: source, 2, **options) as readers:
        steps = readers.steps(5)
        state = readers.state()
        steps += readers.steps(7)
    assert_each_epoch_has_every_row(steps)
    with Readers(lambda _: source, 1, per_step=4, state=state, **options) as readers:
        assert readers.steps(7) == steps[5:]
    assert vars(dataset).keys() == attributes.keys()
    assert all(vars(dataset)[name] is value for name, value in attributes.items())


class Wrapper(IterableDataset):
    def __init__(self, dataset):
        self.parts = {"text": [dataset]}

    def __iter__(self):
        yield from self.parts["text"][0]


def as_generator(dataset):
    def batches():
        yield from DataLoader(dataset, 2)

    return batches


@LIBRARIES
@pytest.mark.parametrize("wrapped", [Wrapper, as_generator])
def test_a_dataset_inside_the_users_code_is_told_its_replica(library, wrapped, folders, log, caplog):
    def make(_):
        return wrapped(dataset_of(library, folders[library], log))

    assert_each_epoch_has_every_row(run_and_resume(make, log, caplog, sharded=True, replays=True))


def test_a_subclass_that_drops_samples_is_replayed(folders, log, caplog):
    class EvenRows(type(mosaic_dataset(folders["mosaic"], log))):
        def __iter__(self):
            return (held for held in super().__iter__() if held["row"] % 2 == 0)

    def make(_):
        dataset = EvenRows(local=folders["mosaic"])
        dataset.log = log
        return dataset

    steps = run_and_resume(make, log, caplog, stop=3, total=6, sharded=False, replays=True)
    assert sorted(rows_in(steps)) == list(range(0, ROWS, 2))


def test_litdatas_combinations_give_every_row(folders, log, caplog):
    import litdata

    def parts():
        return [litdata_dataset(folders[name], log) for name in ("litdata", "other litdata")]

    def combined(_):
        return litdata.StreamingDataLoader(litdata.CombinedStreamingDataset(parts()), batch_size=2)

    def parallel(length):
        return litdata.ParallelStreamingDataset(parts(), length, transform=lambda samples: samples[0])

    steps = run_and_resume(combined, log, caplog, sharded=True, replays=True)
    assert_each_epoch_has_every_row(steps, 2 * ROWS)
    with Readers(lambda _: parallel(10), 2, sharded=True) as readers, pytest.raises(dpd.DataError, match="out length="):
        readers.steps(1)
    assert_each_epoch_has_every_row(run_and_resume(lambda _: parallel(None), log, caplog, sharded=True, replays=True))


@LIBRARIES
def test_other_data_for_each_replica_is_refused_and_a_mixture_works(library, folders, log):
    datasets = {name: dataset_of(library, folders[name], log) for name in (library, f"other {library}")}
    with Readers(lambda replica: list(datasets.values())[replica], 2, sharded=True) as readers:
        with pytest.raises(dpd.DataError, match=r"only its part of the 96 rows.*mix\("):
            readers.steps(1)
    with Readers(lambda _: dpd.mix(datasets, dict.fromkeys(datasets, 1)), 2, sharded=True) as readers:
        assert sorted(readers.rows(2 * EPOCH_STEPS)) == list(range(2 * ROWS))


def test_litdata_loses_no_rows_on_a_network_file_system(folders, log, monkeypatch):
    """There it gives each worker whole chunks, and would cut all to the length of the shortest."""
    monkeypatch.setenv("LITDATA_POSIX_FAST", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert litdata_dataset(folders["litdata"], log).posix_fast.window_shuffle
    with Readers(lambda _: litdata_dataset(folders["litdata"], log), 2, size=1, sharded=True) as readers:
        assert set(readers.rows(25)) == set(range(ROWS))


def test_streaming_takes_any_canonical_nodes(folders, log):
    dataset = mosaic_dataset(folders["mosaic"], log, num_canonical_nodes=4)
    with Readers(lambda _: dataset, 3, sharded=True) as readers:
        assert sorted(readers.rows(8)) == list(range(ROWS))


def test_an_epochs_length_is_that_of_all_ranks(folders, log, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    dataset = litdata_dataset(folders["litdata"], log)
    assert len(dataset) == ROWS // 4
    assert items_in_pass(DataLoader(dataset, 2), (2,), is_shard=False) is None
    assert items_in_pass(grain_rows(log).repeat(), (2,), is_shard=False) is None
    assert dpd.steps_per_epoch(dataset, 8) == dpd.steps_per_epoch(DataLoader(dataset, 2), 8) == EPOCH_STEPS


# Grain


def grain_rows(log, shard=None):
    import grain

    rows = grain.MapDataset.range(ROWS)
    if shard is not None:
        rows = rows[shard.index :: shard.count]
    return rows.shuffle(seed=1).map(log).map(without_noise)


def without_noise(held):
    """Grain's threads draw from generators that we can't seed."""
    return {name: value.numpy() if name != "row" else value for name, value in sample(held["row"]).items()}


def unthreaded(rows):
    import grain

    return rows.to_iter_dataset(grain.ReadOptions(0, 0))


def repeated(batches):
    import grain

    return grain.experimental.RepeatIterDataset(batches)


class Records:
    """With the default repr(), which differs from one object to the next."""

    def __init__(self, log):
        self.log = log

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return without_noise(self.log(row))


def grain_loader(log, shard, epochs=None, workers=0, records=None):
    import grain

    options = grain.sharding.ShardOptions(shard.index, shard.count)
    return grain.DataLoader(
        data_source=records or Records(log),
        sampler=grain.samplers.IndexSampler(ROWS, options, shuffle=True, num_epochs=epochs, seed=1),
        operations=[grain.transforms.Batch(2)],
        worker_count=workers,
        read_options=grain.ReadOptions(0, 0),
    )


GRAIN_STREAMS = {
    "repeated MapDataset": lambda log, shard: grain_rows(log, shard).repeat(),
    "repeated and batched": lambda log, shard: grain_rows(log, shard).repeat().batch(2),
    "IterDataset": lambda log, shard: unthreaded(grain_rows(log, shard)).batch(2),
    "repeated IterDataset": lambda log, shard: repeated(unthreaded(grain_rows(log, shard)).batch(2)),
    "iterator": lambda log, shard: iter(unthreaded(grain_rows(log, shard).repeat()).batch(2)),
    "endless DataLoader": grain_loader,
    "DataLoader of one epoch": lambda log, shard: grain_loader(log, shard, epochs=1),
}


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize("kind", GRAIN_STREAMS)
def test_grains_streams_resume_from_their_own_state(kind, sharded, log, caplog):
    def make(replica):
        return GRAIN_STREAMS[kind](log, dpd.Shard(replica, 2) if sharded else dpd.Shard(0, 1))

    assert_each_epoch_has_every_row(run_and_resume(make, log, caplog, sharded=sharded))


def test_a_map_dataset_is_read_by_index(log, caplog):
    # The check that replicas hold the same data reads a few rows.
    assert_each_epoch_has_every_row(run_and_resume(lambda _: grain_rows(log), log, caplog, ahead=8))


def test_grains_threads_read_ahead_and_the_resume_is_exact(log):
    def make(_):
        return grain_rows(log).repeat().to_iter_dataset().batch(2)

    with Readers(make, sharded=False) as readers:
        readers.steps(3)
        state = readers.state()
        expected = readers.steps(3)
    with Readers(make, sharded=False, state=state) as readers:
        assert readers.steps(3) == expected


def test_grains_worker_resumes_and_ends(log):
    import multiprocessing

    import grain
    from absl import flags

    def make(_):
        path = log.path

        # A local function goes to the worker by value, so that the worker needn't import torch.
        def read(row):
            with path.open("a") as file:
                file.write(f"{row}\n")
            return {"x": np.zeros(6), "y": np.zeros(6), "row": row, "noise": np.zeros(3)}

        return grain_loader(log, dpd.Shard(0, 1), workers=1, records=grain.MapDataset.range(ROWS).map(read))

    # Else Grain refuses to start workers.
    flags.FLAGS.mark_as_parsed()
    before = set(multiprocessing.active_children())
    with Readers(make, sharded=False) as readers:
        early = readers.rows(4)
        state = readers.state()
        expected = readers.steps(3)
        assert set(multiprocessing.active_children()) > before
    assert set(multiprocessing.active_children()) <= before
    log.take()
    with Readers(make, sharded=False, state=state) as readers:
        assert readers.steps(3) == expected
    assert not set(early) & set(log.take())


@pytest.mark.parametrize("kind", ["repeated MapDataset", "IterDataset", "endless DataLoader"])
def test_grain_split_by_global_rank_is_refused(kind, log):
    with pytest.raises(dpd.DataError, match="by global rank"):
        Readers(lambda replica: GRAIN_STREAMS[kind](log, dpd.Shard(replica, 4)), 2, sharded=True)


def test_a_repeated_dataset_in_torchs_loader_gets_advice_that_works(log):
    with pytest.raises(dpd.DataError, match=r"Leave out repeat\(\).*without a DataLoader"):
        Readers(lambda _: DataLoader(grain_rows(log).repeat(), 2), 2)
    for source, options in [(DataLoader(grain_rows(log), 2), {}), (grain_rows(log).repeat(), {"sharded": False})]:
        with Readers(lambda _, source=source: source, 2, **options) as readers:
            assert_each_epoch_has_every_row(readers.steps(EPOCH_STEPS))


# On the engine


def recipes():
    return manual.examples("sources.md", "LitData, Streaming and Grain")


def trained(engine, data, **limits):
    """Each step's loss, and the rows that this rank was given."""
    steps = []
    for _ in data.steps(**limits):
        rows = []

        def tapped(rows=rows):
            for inputs, labels in iter(lambda: next(data), None):
                rows += [] if inputs is None else inputs[1].tolist()
                yield inputs, labels

        steps.append((engine.train_batch(tapped()).item(), rows))
    return steps


def evaluations(engine, folders, log):
    import grain

    odd = {name: dataset_of(name, folders[f"odd {name}"], log) for name in ("litdata", "mosaic")}
    canonical = mosaic_dataset(folders["odd mosaic"], log, num_canonical_nodes=4)
    rows = grain.MapDataset.range(13).map(log).map(without_noise)
    return {
        "counts": [
            dpd.evaluate(engine, odd["litdata"], **FIELDS, sharded=True).samples,
            dpd.evaluate(engine, canonical, **FIELDS, sharded=False).samples,
            dpd.evaluate(engine, unthreaded(rows).batch(2), **FIELDS, sharded=False).samples,
        ],
        "uneven": error_of(dpd.evaluate, engine, odd["mosaic"], **FIELDS, sharded=True),
        "endless": error_of(dpd.evaluate, engine, repeated(unthreaded(rows).batch(2)), **FIELDS, sharded=False),
    }


def on_the_engine(folders, folder, resuming):
    tempfile.tempdir = str(folder)
    import_streaming()
    # These ranks come from a fork server, and end without the exit handlers in which Streaming frees its memory.
    atexit._clear()
    found = {}
    given = {"litdata_folder": folders["litdata"], "mosaic_folder": folders["mosaic"]}
    given["records"] = [stored(row) for row in range(ROWS)]
    try:
        for number, code in enumerate(recipes()):
            engine = make_engine(2)
            exec(code, scope := {"dpd": dpd, "engine": engine, **given})
            with scope["data"] as data:
                if resuming:
                    data.load_checkpoint(folder / str(number))
                    found[number] = trained(engine, data, max_steps=EPOCH_STEPS)
                    continue
                found[number] = trained(engine, data, max_steps=8)
                data.save_checkpoint(folder / str(number))
                found[number] += trained(engine, data, max_steps=EPOCH_STEPS)
        if resuming:
            return found
        log = ReadLog(folder / f"reads of {rank()}")
        engine = make_engine(2)
        made_by_readers = lambda: mosaic_dataset(folders["mosaic"], log)  # noqa: E731
        found["barrier"] = error_of(dpd.wrap, made_by_readers, engine, **FIELDS, sharded=True)
        loader = passed_as(("own", 2), "mosaic", mosaic_dataset(folders["mosaic"], log))
        with dpd.wrap(loader, engine, **FIELDS, sharded=True) as data:
            found["workers"] = trained(engine, data, max_steps=5)
            found.update(evaluations(engine, folders, log))
            found["workers"] += trained(engine, data, epochs=1)
        torch.distributed.barrier()
        return found
    finally:
        atexit._run_exitfuncs()


def test_the_recipes_give_every_row_and_resume_on_two_stages_and_two_replicas(folders, tmp_path):
    in_shared_memory = set(os.listdir("/dev/shm"))
    whole = launch(4, on_the_engine, folders, tmp_path, False).results
    resumed = launch(4, on_the_engine, folders, tmp_path, True).results
    assert len(recipes()) == 3
    for case in (0, 1, 2, "workers"):
        assert sorted(row for found in whole for _, rows in found[case] for row in rows) == list(range(ROWS))
    for found, after_resume in zip(whole, resumed, strict=True):
        assert after_resume == {number: found[number][8:] for number in range(3)}
        assert "Make the dataset on every rank" in found["barrier"]
        assert found["counts"] == [13, 13, 13]
        assert "with sharded=False" in found["uneven"]
        assert "Leave out repeat()" in found["endless"]
    assert not [name for name in set(os.listdir("/dev/shm")) - in_shared_memory if re.match(r"\d{6,}_", name)]


# Generators and states in the user's code


def with_noise(record, noise):
    return {**sample(int(record["row"])), "noise": torch.tensor([noise], dtype=torch.float64)}


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, record):
        return with_noise(record, self.rng.random())


def subclass_of(library, folders, **methods):
    """A dataset whose `__getitem__` draws from `self.rng`, and that has these methods too."""
    import litdata

    class Drawing(litdata.StreamingDataset if library == "litdata" else import_streaming().StreamingDataset):
        def __getitem__(self, index):
            return with_noise(super().__getitem__(index), self.rng.random())

    kind = type("Own", (Drawing,), methods)
    dataset = kind(folders[library]) if library == "litdata" else kind(local=folders[library])
    dataset.rng = np.random.default_rng(0)
    return dataset


def assert_distinct_draws_and_an_exact_resume(make, caplog, **options):
    with Readers(make, 2, **options) as readers:
        steps = readers.steps(EPOCH_STEPS + 2)
        state = readers.state()
        steps += readers.steps(2)
    with Readers(make, 2, state=state, **options) as readers:
        assert readers.steps(2) == steps[-2:]
    assert len({noise for step in steps for _, noise in step}) == 8 * len(steps)
    assert sorted(rows_in(steps[:EPOCH_STEPS])) == list(range(ROWS))
    assert not [record for record in caplog.records if record.name == "ds_pipeline_data" and record.levelno > 20]


@LIBRARIES
@pytest.mark.parametrize("way", ["bare", ("own", 0), ("torch", 1)])
def test_a_generator_in_getitem_is_seeded(library, way, folders, log, caplog):
    dataset = subclass_of(library, folders)
    assert_distinct_draws_and_an_exact_resume(lambda _: passed_as(way, library, dataset), caplog, sharded=True)


@LIBRARIES
def test_a_transforms_generator_is_seeded_without_workers(library, folders, log, caplog):
    dataset = dataset_of(library, folders[library], Noise())
    assert_distinct_draws_and_an_exact_resume(lambda _: DataLoader(dataset, 2), caplog, sharded=False)


def test_a_generator_that_may_decide_a_subclasss_order_is_warned_of(folders, log, caplog):
    def own_iter(self):
        yield from import_streaming().StreamingDataset.__iter__(self)

    dataset = subclass_of("mosaic", folders, __iter__=own_iter)
    with Readers(lambda _: dataset, sharded=False) as readers:
        readers.steps(1)
    assert "The stream draws from stream.rng" in caplog.text


def grain_with_noise(way):
    import grain

    records = grain.MapDataset.range(ROWS).map(lambda row: {"row": row})
    if way == "random_map":
        return records.repeat().random_map(lambda record, rng: with_noise(record, rng.random()), seed=1)
    noisy = records.repeat().map(Noise())
    if way == "repeat":
        return noisy
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0) if way == "no threads" else None
    return noisy.to_iter_dataset(options).batch(2, batch_fn=default_collate)


@pytest.mark.parametrize("way", ["repeat", "no threads", "random_map"])
def test_generators_in_grain_are_seeded(way, caplog):
    assert_distinct_draws_and_an_exact_resume(lambda _: grain_with_noise(way), caplog, sharded=False)


def test_the_first_step_warns_of_generators_in_grains_threads(caplog):
    with Readers(lambda _: grain_with_noise("threads"), sharded=False) as readers:
        assert len({noise for step in readers.steps(3) for _, noise in step}) == 12
    assert caplog.text.count("Unseeded randomness: Grain may draw from") == 1


class CountingCollator:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return {**default_collate(samples), "noise": torch.full((2, 1), self.calls)}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@LIBRARIES
@pytest.mark.parametrize("workers", [0, 2])
def test_a_collators_state_in_the_librarys_own_loader_is_saved(library, workers, folders, log):
    dataset = dataset_of(library, folders[library], log)

    def make(_):
        return own_loader(library)(dataset, batch_size=2, num_workers=workers, collate_fn=CountingCollator())

    with Readers(make, per_step=10, sharded=False) as first:
        steps = first.steps(5)
        state = first.state()
    with Readers(make, per_step=10, sharded=False, state=state) as resumed:
        steps += resumed.steps(1)
    assert sorted({calls for step in steps for _, calls in step}) == list(range(1, 61))


@LIBRARIES
@pytest.mark.parametrize("own", [False, True])
def test_a_datasets_collate_method_sees_its_epoch(library, own, folders, log):
    def collate(self, samples):
        return {**default_collate(samples), "noise": torch.full((2, 1), self.told)}

    def set_epoch(self, epoch):
        self.told = epoch

    dataset = subclass_of(library, folders, collate=collate, set_epoch=set_epoch, told=0)
    loader = (own_loader(library) if own else DataLoader)(dataset, batch_size=2, collate_fn=dataset.collate)
    with Readers(lambda _: loader, per_step=24, sharded=False) as first:
        steps = first.steps(3)
        state = first.state()
    with Readers(lambda _: loader, per_step=24, sharded=False, state=state) as resumed:
        steps += resumed.steps(1)
    assert [{epoch for _, epoch in step} for step in steps] == [{0}, {0}, {1}, {1}]


@pytest.mark.parametrize("library", ["litdata", "mosaic"])
def test_a_collator_in_workers_gets_the_rows_that_default_collation_would(library, folders, log):
    def rows(collate):
        def make(_):
            dataset = dataset_of(library, folders[f"odd {library}"], log)
            return DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=collate)

        with Readers(make, size=4, per_step=1, sharded=True) as readers:
            return readers.rows(7)

    assert rows(lambda samples: default_collate(samples)) == rows(default_collate)
