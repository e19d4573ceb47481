"""Generators that the user's objects hold are seeded like the global ones, or the first step says so."""

import functools
import os
import random
import sys
import sysconfig
import types
from contextlib import closing

import manual
import numpy as np
import pytest
import simulation
import torch
from stored_cases import in_format_1
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate, get_worker_info

import ds_pipeline_data as dpd
from ds_pipeline_data.sources.walk import holdings

Readers = functools.partial(simulation.Readers, sharded=False)
MODULE_RNG = np.random.default_rng()
UNREACHABLE = "Unseeded randomness"


def sample(row, noise):
    return {"x": torch.zeros(1), "y": torch.zeros(1), "row": row, "noise": torch.tensor([noise], dtype=torch.float64)}


class Drawing(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return sample(row, self.transform())


class DrawingStream(IterableDataset):
    def __init__(self, transform):
        self.transform = transform

    def rows(self):
        worker = get_worker_info()
        return range(worker.id, 24, worker.num_workers) if worker else range(24)

    def __iter__(self):
        return (sample(row, self.transform()) for row in self.rows())


class Lazy:
    rng = None

    def __call__(self):
        if self.rng is None:
            self.rng = np.random.default_rng()
        return self.rng.random()


class Slotted:
    __slots__ = ("generators",)

    def __init__(self):
        self.generators = {"noise": [np.random.RandomState(np.random.PCG64())]}

    def __call__(self):
        return self.generators["noise"][0].rand()


def in_a_closure():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.rand((), generator=generator, dtype=torch.float64).item()


def with_albumentations():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

    compose = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1), albumentations.GaussNoise(p=1)])
    return lambda: float(compose(image=np.full((8, 8, 3), 0.5, np.float32))["image"].sum(dtype=np.float64))


TRANSFORMS = {
    "a method of random.Random": lambda: random.Random().random,
    "a method of a Generator": lambda: np.random.default_rng().random,
    "a partial": lambda: functools.partial(np.random.RandomState.rand, np.random.RandomState()),
    "a closure": in_a_closure,
    "slots and containers": Slotted,
    "made at the first read": Lazy,
    "a module's": lambda: lambda: MODULE_RNG.random(),
    "albumentations": with_albumentations,
}


def noises(steps):
    return [noise for step in steps for _, noise in step]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_draws_are_distinct_and_the_same_on_any_layout_and_after_a_resume(name, caplog):
    def loader(workers):
        return lambda _: DataLoader(Drawing(TRANSFORMS[name]()), 2, shuffle=True, num_workers=workers)

    with Readers(loader(0), 1, per_step=2) as plain:
        expected = plain.steps(12)
    assert len(set(noises(expected))) == 48
    with Readers(loader(2), 1, per_step=2) as first:
        assert first.steps(5) == expected[:5]
        state = first.state()
    with Readers(loader(0), 2, per_step=1, state=state) as resumed:
        assert resumed.steps(7) == expected[5:]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_transform_is_seeded(workers):
    def loader(_):
        return DataLoader(DrawingStream(with_albumentations()), 2, num_workers=workers)

    with Readers(loader) as first:
        steps = first.steps(8)
        state = first.state()
        steps += first.steps(4)
    assert len(set(noises(steps))) == 48
    with Readers(loader, state=state) as resumed:
        assert resumed.steps(4) == steps[8:]


@pytest.mark.parametrize("dataset", [Drawing, DrawingStream])
@pytest.mark.parametrize("role", ["collate_fn", "prepare"])
def test_a_functions_generator_is_seeded(dataset, role):
    def readers(state=None):
        rng = np.random.default_rng()

        def add_noise(batch):
            batch = default_collate(batch) if role == "collate_fn" else batch
            return {**batch, "noise": torch.tensor(rng.random((2, 1)))}

        loader = DataLoader(dataset(float), 2, collate_fn=add_noise if role == "collate_fn" else None)
        return Readers(lambda _: loader, state=state, prepare=add_noise if role == "prepare" else None)

    with readers() as first:
        steps = first.steps(7)
        state = first.state()
        steps += first.steps(5)
    assert len(set(noises(steps))) == 48
    with readers(state) as resumed:
        assert resumed.steps(5) == steps[7:]


def test_a_generator_that_the_trainer_shares_is_left_as_it_was():
    shared = np.random.default_rng(3)
    drawn = []
    with Readers(lambda _: Drawing(shared.random)) as readers:
        for _ in range(3):
            readers.steps(1)
            drawn.append(shared.random())
    assert drawn == np.random.default_rng(3).random(3).tolist()


def test_a_split_that_is_drawn_at_the_first_read_comes_from_the_users_seed():
    class Split(Drawing):
        rows = None

        def __getitem__(self, index):
            if self.rows is None:
                self.rows = self.transform.permutation(24).tolist()
            return sample(self.rows[index], 0.0)

    with Readers(lambda _: DataLoader(Split(np.random.default_rng(3)), 1), size=1, per_step=1) as readers:
        assert readers.rows(24) == np.random.default_rng(3).permutation(24).tolist()


def test_a_generator_that_set_epoch_replaces_is_found_again():
    class ByEpoch(Drawing):
        def set_epoch(self, epoch):
            self.transform = np.random.default_rng(epoch).random

    with Readers(lambda _: ByEpoch(None)) as first:
        first.steps(9)
        with Readers(lambda _: ByEpoch(None), state=first.state()) as resumed:
            assert resumed.steps(6) == first.steps(6)


def test_the_search_is_bounded_and_reaches_transforms_before_records():
    rng = np.random.default_rng()
    dataset = Drawing([[[[[[rng]]]]]])
    dataset.records = [{"tokens": [1]}] * 3_000_000
    dataset.pages = [[{} for _ in range(200)] for _ in range(200)]
    found = list(holdings(dataset, "dataset"))
    assert sum(not held.is_in_code for held in found) <= 5000
    assert sum(held.is_in_code for held in found) <= 5000
    assert any(held.value is rng for held in found)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_first_step_warns_of_randomness_that_is_out_of_reach(workers, caplog):
    dataset = Drawing(lambda: np.random.default_rng().random())
    with Readers(lambda _: DataLoader(dataset, 2, num_workers=workers)) as readers:
        readers.steps(1)
    assert caplog.text.count(UNREACHABLE) == 1
    assert "the dataset or its collate_fn gave two results, which differ in 'noise'" in caplog.text


def test_check_resume_warns_of_such_randomness_in_prepare(caplog):
    def prepare(batch):
        return {**batch, "noise": torch.tensor(np.random.default_rng().random((2, 1)))}

    with pytest.raises(dpd.ResumeError):
        dpd.check_resume(lambda: Drawing(float), 2, inputs=("x", "noise"), labels="y", prepare=prepare)
    assert f"{UNREACHABLE}: under one seed, prepare" in caplog.text


class Shuffled(IterableDataset):
    def __init__(self):
        self.rng = random.Random(5)

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rng.sample(range(24), 24)
        return (sample(row, 0.0) for row in (rows[worker.id :: worker.num_workers] if worker else rows))


def test_workers_that_shuffle_alike_and_then_split_lose_no_row():
    class Outer(IterableDataset):
        def __init__(self):
            self.to_augment = Shuffled()

        def __iter__(self):
            return iter(self.to_augment)

    with Readers(lambda _: DataLoader(Outer(), 2, num_workers=2)) as readers:
        assert sorted(readers.rows(6)) == list(range(24))


@pytest.mark.parametrize("name", ["rng", "aug_rng", "transform", "collate_rng"])
def test_no_name_makes_a_generator_that_decides_the_order_pass_for_a_transform(name):
    class Named(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            files = getattr(self, name).sample(range(8), 8)[worker.id :: worker.num_workers]
            return (sample(8 * file + row, 0.0) for file in files for row in range(8))

    stream = Named()
    setattr(stream, name, random.Random(5))
    with Readers(lambda _: DataLoader(stream, 2, num_workers=2)) as readers:
        assert sorted(readers.rows(16)) == list(range(64))


class NoiseModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def forward(self):
        return self.rng.random()


def test_a_streams_transform_is_warned_of_until_it_is_a_module(caplog):
    class WithEpochs(DrawingStream):
        def set_epoch(self, epoch):
            pass

    with Readers(lambda _: DataLoader(WithEpochs(NoiseModule()), 2, num_workers=2)) as readers:
        assert len(set(noises(readers.steps(12)))) == 48
    assert "WARNING" not in caplog.text
    with Readers(lambda _: WithEpochs(Slotted())) as readers:
        readers.steps(1)
    assert "The stream draws from stream.transform.generators['noise'][0]" in caplog.text


@pytest.fixture
def installed_transform(monkeypatch):
    """A function of a module that lies where pip installs, and draws from that module's generator."""
    module = types.ModuleType("installed_noise")
    module.__file__ = f"{sysconfig.get_path('purelib')}/installed_noise.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("import numpy\nRNG = numpy.random.default_rng()\ndef draw():\n    return RNG.random()", vars(module))
    return module.draw


def test_a_modules_generator_is_seeded_wherever_the_module_is_installed(installed_transform):
    with Readers(lambda _: DataLoader(Drawing(installed_transform), 2, num_workers=2)) as readers:
        assert len(set(noises(readers.steps(12)))) == 48


def test_a_released_state_whose_generator_was_not_seeded_goes_on_and_says_so(installed_transform, caplog):
    with Readers(lambda _: Drawing(float)) as unseeded:
        unseeded.steps(2)
        state = unseeded.state()
        del state["source"]["next_fields"]
        with Readers(lambda _: Drawing(installed_transform), state=state) as resumed:
            assert resumed.rows(3) == unseeded.rows(3)
    assert caplog.text.count("didn't seed in an installed package") == 1


def test_a_released_state_whose_generator_was_seeded_for_its_name_goes_on_and_says_so(caplog):
    with Readers(lambda _: DrawingStream(NoiseModule())) as seeded:
        seeded.steps(2)
        state = seeded.state()
        with pytest.raises(dpd.ResumeError):
            Readers(lambda _: DrawingStream(Slotted()), state=state)
        state = in_format_1(state, seeds_held_generators=True, walks_all_containers=True)
        with Readers(lambda _: DrawingStream(Slotted()), state=state) as resumed:
            assert resumed.rows(6) == seeded.rows(6)
    assert caplog.text.count("may have seeded for its name") == 1


def test_a_streams_own_generator_is_warned_of_until_set_epoch_seeds_it(caplog):
    class Reseeded(Shuffled):
        def set_epoch(self, epoch):
            self.rng.seed(epoch)

    with Readers(lambda _: Reseeded()) as first:
        first.steps(14)
        with Readers(lambda _: Reseeded(), state=first.state()) as resumed:
            assert resumed.steps(6) == first.steps(6)
    assert "WARNING" not in caplog.text
    with Readers(lambda _: Shuffled()) as readers:
        readers.steps(1)
    assert "The stream draws from stream.rng" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_a_released_state_whose_transform_was_not_seeded_goes_on_seeded_and_says_so_once(workers, caplog):
    def stream(draw):
        return lambda _: DataLoader(DrawingStream(draw), 2, num_workers=workers)

    # Other noise stands for that of the unseeded transform.
    with Readers(stream(random.random)) as unseeded:
        unseeded.steps(2)
        state = in_format_1(unseeded.state())
    with Readers(stream(NoiseModule())) as whole, Readers(stream(NoiseModule()), state=state) as resumed:
        assert resumed.steps(4) == whole.steps(6)[2:]
        with Readers(stream(NoiseModule()), state=resumed.state()) as again:
            assert again.steps(2) == whole.steps(2)
    assert caplog.text.count("WARNING") == caplog.text.count("didn't seed the generators of its transforms") == 1
    with pytest.raises(dpd.ResumeError, match="can't be resumed exactly"):
        Readers(stream(float), state=state)


@pytest.mark.parametrize("number", [0, 1])
def test_the_pages_examples_run(number):
    code = manual.examples("randomness.md")[number]
    exec(code, {"torch": torch, "np": np, "dpd": dpd, "closing": closing, "DataLoader": DataLoader, "Subset": Subset})
