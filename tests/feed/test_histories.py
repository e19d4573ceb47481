"""Generated sources through generated histories: every sample is the one that an uninterrupted run gives.

    pytest tests/feed/test_histories.py --histories 2000 --history-seed 1

The oracle is a few counters. It knows from uninterrupted runs, on one replica with one micro-batch a step, what each
part gives and which part each pick names, and it shares no code with the package.
"""

import copy
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import generated_sources
import torch
from hypothesis import event, given, seed, settings
from hypothesis import strategies as st
from simulation import Readers
from toys import Rows

import ds_pipeline_data as dpd

NAMES = ("a", "b", "c")
# Apart in the rows' numbers.
PART_ROWS = 10_000
# The place in a sample of what a collator with state writes there.
REMEMBERED = 6


@dataclass(frozen=True)
class Data:
    """What stays the same throughout a history."""

    recipes: tuple
    # Whether the run begins with the first recipe alone, and not with a mixture.
    begins_alone: bool
    per: str
    shards: int
    prepares: bool
    # Whether `prepare` takes the step, and writes it into each sample.
    stamps: bool
    seed: int
    # For a mixture by epochs, each part's. Its jobs' weights are then unused.
    epochs: tuple | None = None


@dataclass(frozen=True)
class Job:
    """What may change whenever the job is started."""

    replicas: int
    micro_batch_size: int
    micro_batches: int
    weights: tuple
    is_mixture: bool
    # Later weights, as (step, weights).
    changes: tuple = ()

    def weights_at(self, step):
        return [self.weights, *(weights for first, weights in self.changes if first <= step)][-1]


@dataclass(frozen=True)
class Train:
    steps: int


@dataclass(frozen=True)
class Save:
    pass


@dataclass(frozen=True)
class Load:
    # Counted back from the latest; None saves first.
    age: int | None
    # None loads into the running job.
    job: Job | None


@dataclass(frozen=True)
class Skip:
    steps_ahead: int
    steps: int


@dataclass(frozen=True)
class Resize:
    micro_batches: int


@dataclass(frozen=True)
class Peek:
    replica: int


@st.composite
def histories(draw):
    recipes = tuple(draw(st.lists(generated_sources.recipes(), min_size=1, max_size=3)))
    data = Data(
        recipes,
        begins_alone=len(recipes) == 1 or draw(st.booleans()),
        per=draw(st.sampled_from(["micro_batch", "step"])),
        shards=draw(st.sampled_from([2, 4, 6])),
        prepares=draw(st.booleans()),
        stamps=draw(st.booleans()),
        seed=draw(st.sampled_from([0, 7, -1, 2**70])),
    )
    if draw(st.integers(0, 3)) == 0:
        # Each part needs a length.
        kinds = st.sampled_from([*generated_sources.IN_OUR_ORDER, *generated_sources.SAMPLED])
        recipes = tuple(replace(recipe, kind=draw(kinds), is_sharded=False, wrappers=()) for recipe in recipes)
        recipes = tuple(replace(one, collator_has_state=False) if one.kind == "dataset" else one for one in recipes)
        epochs = draw(st.tuples(*[st.sampled_from([1, 3, 0.3, 0])] * len(recipes)).filter(any))
        data = replace(data, recipes=recipes, begins_alone=False, per="micro_batch", epochs=epochs)
    sizes = st.integers(1, 3)
    # Only data in our order keeps it at another micro-batch size, and `prepare` is seeded for each micro-batch.
    # At another size an epoch is cut into other picks.
    if data.prepares or data.epochs or any(recipe.kind not in generated_sources.IN_OUR_ORDER for recipe in recipes):
        sizes = st.just(draw(sizes))
    is_sharded = any(recipe.is_sharded for recipe in recipes)
    replicas = [count for count in (1, 2, 3, 4) if not is_sharded or data.shards % count == 0]
    weights = st.tuples(*[st.sampled_from([1, 0, 2, 9])] * len(recipes)).filter(any)
    # With `prepare`, replicas that read the same stream compare its batches whole, and refuse timestamps.
    if data.prepares and any(
        recipe.has_timestamps and recipe.is_iterated and not recipe.is_sharded for recipe in recipes
    ):
        replicas = [1]
    # Each replica's collator has a state of its own, which can't move to another number of replicas.
    if any(recipe.collator_has_state and not recipe.is_sharded for recipe in recipes):
        replicas = [draw(st.sampled_from(replicas))]
    jobs = st.builds(
        Job,
        replicas=st.sampled_from(replicas),
        micro_batch_size=sizes,
        micro_batches=st.integers(1, 3),
        weights=weights,
        changes=st.dictionaries(st.integers(2, 25), weights, max_size=3).map(
            lambda found: tuple(sorted(found.items()))
        ),
        is_mixture=st.booleans() if len(recipes) > 1 else st.just(False),
    )
    loads = st.builds(Load, st.none() | st.integers(0, 2), st.none() | jobs | jobs)
    others = st.one_of(
        st.just(Save()),
        st.builds(Skip, st.integers(1, 3), st.integers(1, 2)),
        st.builds(Resize, st.integers(1, 4)),
        st.builds(Peek, st.integers(0, 3)),
    )
    # Each load is followed by training, which is what shows whether it was right.
    stretches = st.tuples(st.lists(others, max_size=3), loads, st.builds(Train, st.integers(1, 12)))
    events = [Train(draw(st.integers(0, 12)))]
    for before, load, train in draw(st.lists(stretches, min_size=1, max_size=3)):
        events += [*before, load, train]
    return data, draw(jobs), events


def with_noise(batch):
    return {**batch, "noise": torch.cat([batch["noise"], torch.rand(len(batch["row"]), 1)], 1)}


def with_noise_and_step(batch, *, step):
    batch = with_noise(batch)
    return {**batch, "noise": torch.cat([batch["noise"], torch.full((len(batch["row"]), 1), step)], 1)}


def start(data, job, names, *, is_mixture):
    """The readers of a job over some of the parts."""
    recipes = {name: data.recipes[NAMES.index(name)] for name in names}

    def make(_):
        parts = {
            name: generated_sources.build(recipe, NAMES.index(name) * PART_ROWS, job.micro_batch_size)
            for name, recipe in recipes.items()
        }
        if data.epochs and len(names) == len(data.epochs):
            return dpd.mix(parts, epochs=dict(zip(names, data.epochs, strict=True)))
        phases = [(1, job.weights), *job.changes]
        weights = {name: {step: found[index] for step, found in phases} for index, name in enumerate(names)}
        return dpd.mix(parts, weights, per=data.per) if is_mixture else parts["a"]

    options = {"seed": data.seed}
    if data.prepares:
        options["prepare"] = with_noise_and_step if data.stamps else with_noise
    is_sharded = any(recipe.is_sharded for recipe in recipes.values())
    if is_sharded:
        options["shards"] = data.shards
    if is_mixture or not is_sharded:
        options["sharded"] = False
    # One stage, so that `sharded` needn't be said of a single replica.
    return Readers(make, job.replicas, job.micro_batch_size, job.micro_batches, stages=1, **options)


class Uninterrupted:
    """What one part gives on one replica, a micro-batch a step, never saved or loaded."""

    def __init__(self, readers, recipe, shards, is_alone):
        self.readers, self.recipe, self.is_alone = readers, recipe, is_alone
        self.by_shard = [[] for _ in range(shards if recipe.is_sharded else 1)]
        self.epochs = []

    def samples(self, shard, start, count):
        while len(self.by_shard[shard]) < start + count:
            (batch,) = self.readers.step_by_replica()
            self.by_shard[len(self.epochs) % len(self.by_shard)] += batch
            self.epochs.append(self.readers.last_step.epoch)
            _, epoch_told, *_ = batch[0]
            if self.is_alone and not self.recipe.is_sharded and self.recipe.kind != "Hugging Face stream":
                assert epoch_told == self.epochs[-1], "set_epoch didn't reach the dataset"
        return self.by_shard[shard][start : start + count]


@dataclass
class Position:
    """The oracle's whole state, of which a save is a copy."""

    is_mixture: bool
    step: int = 0
    # The part that runs under the run's own seed, as a single source does.
    original: str | None = None
    # Taken from each part, and from each of its shards.
    micro_batches: Counter = field(default_factory=Counter)
    samples: Counter = field(default_factory=Counter)
    picks: int = 0
    # The parts of the micro-batches that are left of the last pick.
    open_pick: list = field(default_factory=list)
    skips: set = field(default_factory=set)
    # The first row of the last batch that each collator with state has seen.
    last_rows: dict = field(default_factory=dict)


class Oracle:
    def __init__(self, data, micro_batch_size, stack):
        # Workers are to make no difference to map-style data, so the oracle has none there.
        recipes = [recipe if recipe.is_iterated else replace(recipe, workers=0) for recipe in data.recipes]
        # Nor has it collators with state: it works out itself what they add.
        self.collator_has_state = dict(zip(NAMES, (recipe.collator_has_state for recipe in recipes), strict=False))
        self.stamps = data.prepares and data.stamps
        self.data = replace(
            data, stamps=False, recipes=tuple(replace(recipe, collator_has_state=False) for recipe in recipes)
        )
        self.micro_batch_size, self.stack = micro_batch_size, stack
        self.runs, self.pick_orders = {}, {}
        self.width = data.shards if any(recipe.is_sharded for recipe in data.recipes) else 1

    def run_of(self, name, is_alone):
        if (name, is_alone) not in self.runs:
            job = Job(1, self.micro_batch_size, 1, (1,), not is_alone)
            readers = self.stack.enter_context(
                start(replace(self.data, epochs=None), job, [name], is_mixture=not is_alone)
            )
            recipe = self.data.recipes[NAMES.index(name)]
            self.runs[name, is_alone] = Uninterrupted(readers, recipe, self.data.shards, is_alone)
        return self.runs[name, is_alone]

    def pick(self, weights, number):
        """The part that an uninterrupted mixture of plain datasets picks."""
        if weights not in self.pick_orders:
            parts = {name: Rows(1, first=index) for index, name in enumerate(NAMES[: len(weights)])}
            mixture = dpd.mix(parts, dict(zip(parts, weights, strict=True)))
            readers = Readers(lambda _: mixture, 1, 1, 1, seed=self.data.seed)
            self.pick_orders[weights] = self.stack.enter_context(readers), []
        readers, order = self.pick_orders[weights]
        order += readers.rows(number + 1 - len(order))
        return NAMES[order[number]]

    def pick_by_epochs(self, number):
        """The part that an uninterrupted mixture of these very parts picks, and the epoch of that pick."""
        if None not in self.pick_orders:
            job = Job(1, self.micro_batch_size, 1, (), is_mixture=True)
            readers = start(self.data, job, NAMES[: len(self.data.epochs)], is_mixture=True)
            self.pick_orders[None] = self.stack.enter_context(readers), []
        readers, order = self.pick_orders[None]
        while len(order) <= number:
            order.append((NAMES[readers.rows(1)[0] // PART_ROWS], readers.last_step.epoch))
        return order[number]

    def next_step(self, position, job):
        """The samples of the next step, which the position then moves past."""
        position.step += 1
        for first, last in position.skips:
            for step in range(first, last + 1) if first == position.step else ():
                self._take_step(position, job, step, is_read=not self._can_seek(position))
        samples = self._take_step(position, job, position.step, is_read=True)
        return [(*sample, position.step) for sample in samples] if self.stamps else samples

    def _can_seek(self, position):
        recipes = self.data.recipes if position.is_mixture else self.data.recipes[:1]
        return all(recipe.kind in generated_sources.IN_OUR_ORDER and not recipe.is_sharded for recipe in recipes)

    def _take_step(self, position, job, step, is_read):
        slots = job.replicas * job.micro_batches
        samples = []
        for slot in range(slots):
            name = self._next_part(position, job.weights_at(step), slots)
            run = self.run_of(name, is_alone=name == position.original)
            shard = position.micro_batches[name] % len(run.by_shard)
            batch = run.samples(shard, position.samples[name, shard], job.micro_batch_size)
            if self.collator_has_state[name] and is_read:
                collator = (name, shard if run.recipe.is_sharded else slot % job.replicas)
                last_row = position.last_rows.get(collator, -1)
                position.last_rows[collator] = batch[0][0]
                batch = [(*sample[:REMEMBERED], last_row, *sample[REMEMBERED + 1 :]) for sample in batch]
            samples += batch
            position.micro_batches[name] += 1
            position.samples[name, shard] += job.micro_batch_size
        return sorted(samples)

    def _next_part(self, position, weights, slots):
        if not position.is_mixture:
            return "a"
        if self.data.epochs:
            position.picks += 1
            return self.pick_by_epochs(position.picks - 1)[0]
        if not position.open_pick:
            width = slots if self.data.per == "step" else self.width
            position.open_pick = [self.pick(weights, position.picks)] * width
            position.picks += 1
        return position.open_pick.pop()

    def become_mixture(self, position):
        position.is_mixture = True
        if not position.micro_batches["a"]:
            position.original = None
        elif self.data.recipes[0].is_sharded and self.data.per == "micro_batch":
            position.open_pick = ["a"] * (-position.micro_batches["a"] % self.width)


class Run:
    """A job that lives through a history, beside the oracle's position."""

    def __init__(self, data, job, stack):
        self.data, self.job = data, job
        self.oracle = Oracle(data, job.micro_batch_size, stack)
        self.position = Position(is_mixture=not data.begins_alone, original="a" if data.begins_alone else None)
        self.saves = []
        self.readers = None
        stack.callback(lambda: self.readers and self.readers.close())
        self._start()

    def _start(self):
        is_mixture = self.position.is_mixture
        names = NAMES[: len(self.data.recipes) if is_mixture else 1]
        self.readers = start(self.data, self.job, names, is_mixture=is_mixture)
        # A process remembers every range that it was told of, whatever it loads.
        self.known_skips = set()
        self.carried_skips = set()

    def live_through(self, happening):
        match happening:
            case Train(steps):
                for _ in range(steps):
                    (found,) = self.readers.steps(1)
                    assert found == self.oracle.next_step(self.position, self.job), f"step {self.position.step}"
                    assert self.readers.last_step.number == self.position.step
                    if self.data.epochs:
                        first_pick = self.position.picks - self.job.replicas * self.job.micro_batches
                        assert self.readers.last_step.epoch == self.oracle.pick_by_epochs(first_pick)[1]
            case Save():
                self.saves.append((self.readers.state(), copy.deepcopy(self.position)))
            case Load(age, job):
                if age is None or not self.saves:
                    self.live_through(Save())
                self._load(*self.saves[-1 - (age or 0) % len(self.saves)], job)
            case Skip(steps_ahead, steps):
                first = self.position.step + steps_ahead
                self.readers.skip_steps(first, first + steps - 1)
                corrected = {skip for skip in self.carried_skips if skip[0] == first}
                for skips in (self.position.skips, self.known_skips, self.carried_skips):
                    skips -= corrected
                self.position.skips.add((first, first + steps - 1))
            case Resize(micro_batches):
                self.job = replace(self.job, micro_batches=micro_batches)
                self.readers.resize(micro_batches)
            case Peek(replica):
                coming = self.oracle.next_step(copy.deepcopy(self.position), self.job)
                assert set(self.readers.peek(replica % self.job.replicas)) <= set(coming)

    def _load(self, state, position, job):
        self.known_skips |= self.position.skips
        was_mixture = self.position.is_mixture
        self.position = copy.deepcopy(position)
        if not position.is_mixture and (was_mixture if job is None else job.is_mixture):
            self.oracle.become_mixture(self.position)
        if job is not None or (position.is_mixture and not was_mixture):
            self.job = job or self.job
            self.readers.close()
            self._start()
        self.readers.load(state)
        self.carried_skips = {skip for skip in self.known_skips if skip[0] > position.step} - position.skips
        self.position.skips |= self.carried_skips


def check_history(data, job, events):
    with ExitStack() as stack:
        run = Run(data, job, stack)
        for happening in events:
            run.live_through(happening)


def test_every_sample_is_that_of_an_uninterrupted_run(pytestconfig):
    @seed(pytestconfig.getoption("history_seed"))
    @settings(max_examples=pytestconfig.getoption("histories"), derandomize=False)
    @given(histories())
    def check(history):
        for recipe in history[0].recipes:
            event(f"with a {recipe.kind}")
            if recipe.held_generator:
                event("with a held generator")
            if recipe.collator_has_state:
                event("with a collator that has state")
        if history[0].epochs:
            event("by epochs")
        check_history(*history)

    check()
