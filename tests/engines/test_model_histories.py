"""Generated models through generated histories: the real engine trains like plain torch, and resumes bit for bit.

    pytest tests/engines/test_model_histories.py --model-histories 300 --history-seed 1 -s

The oracle is one process of plain torch, with a set of buffers for each replica. It shares no code with the package.
"""

import copy
import itertools
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

pytest.importorskip("hypothesis")

import devices
import generated_models as models
import torch
from harness import launch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import ds_pipeline_data as dpd
from ds_pipeline_data.models import freeze_parameters, trainable_groups

pytestmark = pytest.mark.accelerator

MICRO_BATCH_ROWS, MICRO_BATCHES, EVALUATED_ROWS = 3, 6, 20
# Every save and every load is followed by this many steps, which are compared bit for bit.
COMPARED_STEPS = 2
DRAWN_FOR_EACH = 12
# For losses and for weights, by whether the run is in bf16.
TOLERANCES = {False: {"rtol": 2e-4, "atol": 2e-4}, True: {"rtol": 0.1, "atol": 0.1}}


@dataclass(frozen=True)
class Job:
    """What may change whenever the job is started."""

    stages: int
    replicas: int
    zero: int
    # The layers in each recomputed block, or 0.
    checkpoint_interval: int
    reentrant: bool
    dynamic_shape: bool
    schedule: str


@dataclass(frozen=True)
class Train:
    steps: int


@dataclass(frozen=True)
class Evaluate:
    pass


@dataclass(frozen=True)
class Freeze:
    """From now on the program keeps just these layers frozen by hand."""

    layers: frozenset


@dataclass(frozen=True)
class Save:
    number: int
    wait: bool


@dataclass(frozen=True)
class Load:
    number: int


@dataclass(frozen=True)
class StartFrom:
    number: int
    with_optimizer: bool


@dataclass(frozen=True)
class Life:
    """One launch."""

    job: Job
    scheduler: str
    events: tuple


@st.composite
def histories(draw, most_ranks):
    recipe = draw(models.recipes())
    grids = [grid for grid in itertools.product((2, 1, 3), repeat=2) if grid[0] * grid[1] <= most_ranks]
    # Extra state is opaque, so a recomputed layer can't be shown what it was.
    has_extra_state = any(block.state == "extra state" for block in recipe.blocks)
    intervals = st.sampled_from([0] if has_extra_state else [0, 1, 1, 2])
    either = st.booleans()
    choices = (st.integers(0, 1), intervals, either, either, st.sampled_from(["1f1b", "zero_bubble"]))
    jobs = st.builds(lambda grid, *rest: Job(*grid, *rest), st.sampled_from(grids), *choices)
    schedulers = st.sampled_from(list(models.SCHEDULERS))
    trained = sorted(set(recipe.owners) - recipe.frozen)
    freezes = st.builds(Freeze, st.frozensets(st.sampled_from(trained), max_size=len(trained) - 1))
    # For each save: its job, its scheduler, and the layers that were frozen by hand.
    saves = []
    lives = []
    for _ in range(draw(st.integers(2, 3))):
        job, scheduler, frozen, events = draw(jobs), draw(schedulers), Freeze(frozenset()), []
        if saves:
            number = draw(st.sampled_from(range(len(saves))[::-1]))
            how = draw(st.sampled_from(["same job", "other job", "same job", "start from"]))
            if how == "start from":
                events = [StartFrom(number, draw(either))]
            else:
                saved_job, scheduler, frozen = saves[number]
                job = saved_job if how == "same job" else job
                events = [frozen, Load(number)]
        own_saves = []
        for stretch in range(draw(st.integers(1, 2))):
            events += [Evaluate()] * draw(either) + [Train(COMPARED_STEPS)]
            if draw(either):
                frozen = draw(freezes)
                events += [frozen, Train(draw(st.integers(1, 2)))]
            own_saves.append(len(saves))
            events.append(Save(len(saves), wait=draw(either)))
            saves.append((job, scheduler, frozen))
            if stretch and draw(either):
                # Going back, in the same process.
                number = draw(st.sampled_from(own_saves))
                frozen = saves[number][2]
                events += [Train(COMPARED_STEPS), frozen, Load(number)]
        events += [Evaluate()] * draw(either) + [Train(COMPARED_STEPS)]
        lives.append(Life(job, scheduler, tuple(events)))
    return recipe, lives


def freeze_by_hand(recipe, named_parameters, layers):
    for layer in set(recipe.owners) - recipe.frozen:
        for name, parameter in named_parameters.items():
            if name.startswith(models.name_prefix(recipe, layer)):
                parameter.requires_grad_(layer not in layers)


def as_lists(state):
    """A state dict as plain values, without the placeholders that each layout has its own of."""
    state = {name: value for name, value in state.items() if not name.startswith("optimizer_placeholders")}
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in state.items()}


# The real engine


def build(recipe, life, noise, own_seed):
    import deepspeed
    from deepspeed import pipe

    job = life.job
    ends = [pipe.LayerSpec(models.Entry, recipe), pipe.LayerSpec(models.Head, recipe)]
    if recipe.tied:
        ends = [
            pipe.TiedLayerSpec("entry", models.Entry, recipe, tied_weight_attr="table.weight", forward_fn=function)
            for function in (None, models.as_head)
        ]
    blocks = [models.block(recipe, index + 1, noise, own_seed) for index in range(len(recipe.blocks))]
    with torch.no_grad():
        module = pipe.PipelineModule(
            [ends[0], *blocks, ends[1]],
            job.stages,
            loss_fn=models.loss_of,
            partition_method="uniform",
            activation_checkpoint_interval=job.checkpoint_interval,
            dynamic_shape=job.dynamic_shape,
        )
    if recipe.frozen:
        freeze_parameters(module, [models.name_prefix(recipe, layer) + "*" for layer in recipe.frozen])
    groups = trainable_groups(module, models.parameter_groups(recipe, module.parameters()))
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH_ROWS,
        "gradient_accumulation_steps": MICRO_BATCHES // job.replicas,
        "gradient_clipping": recipe.max_norm,
        "zero_optimization": {"stage": job.zero, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": recipe.bf16},
        "pipeline": {"use_reentrant": job.reentrant},
    }
    optimizer = models.OPTIMIZERS[recipe.optimizer](groups)
    scheduler = models.SCHEDULERS[life.scheduler]
    engine = deepspeed.initialize(model=module, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    torch.manual_seed(own_seed)
    deepspeed.checkpointing.get_cuda_rng_tracker().add("model-parallel-rng", own_seed + 50)
    return engine


def live(recipe, life, root, life_number):
    """On every rank: what each event shows. A load that is refused ends the life."""
    noise = models.Noise()
    engine = build(recipe, life, noise, own_seed=1000 * life_number + 100 * torch.distributed.get_rank())
    module, fields, shown = engine.module, {"inputs": 0, "labels": 1}, []

    def take_step():
        rate, noise.masks = engine.get_lr()[0], {}
        loss = engine.train_batch(data_iter=data).item()
        return {"loss": loss, "rate": rate, "state": as_lists(module.state_dict()), "masks": noise.masks}

    def live_through(happening):
        match happening:
            case Train(steps):
                return [take_step() for _ in data.steps(max_steps=engine.global_steps + steps)]
            case Evaluate():
                return dpd.evaluate(engine, models.dataset(), max_samples=EVALUATED_ROWS, shuffle=False, **fields).loss
            case Freeze(layers):
                return freeze_by_hand(recipe, dict(module.named_parameters()), layers)
            case Save(number, wait):
                own = {"number": number, "average": as_lists(dict(module.named_parameters()))}
                options = {"exclude_frozen_parameters": True} if recipe.excludes_frozen else {}
                data.save_checkpoint(root / str(number), client_state=own, wait=wait, **options)
                return own
            case Load(number):
                return data.load_checkpoint(root / str(number))
            case StartFrom(number, with_optimizer):
                return data.start_from(root / str(number), with_optimizer=with_optimizer)

    with dpd.wrap(models.dataset(), engine, shuffle=False, pipeline_schedule=life.job.schedule, **fields) as data:
        try:
            for happening in life.events:
                shown.append(live_through(happening))
        except dpd.ResumeError as error:
            shown.append(error)
    return engine.grid.get_data_parallel_rank(), shown


# Plain torch


class Plain:
    """The whole model in one process. A save is a deep copy of this."""

    def __init__(self, recipe, scheduler):
        self.recipe, self.noise, self.steps = recipe, models.Noise(), 0
        self.noise.replays = True
        blocks = [models.block(recipe, index + 1, self.noise, 0) for index in range(len(recipe.blocks))]
        self.layers = [models.Entry(recipe), *blocks, *([] if recipe.tied else [models.Head(recipe)])]
        for layer in recipe.frozen:
            self.layers[layer].requires_grad_(False)
        groups = models.parameter_groups(recipe, self.parameters().values())
        self.optimizer = models.OPTIMIZERS[recipe.optimizer](groups)
        self.scheduler = None if scheduler == "none" else models.SCHEDULERS[scheduler](self.optimizer)
        # By replica, by layer: all of the state dict but the parameters.
        self.buffers = [self._buffers()]

    def parameters(self):
        return self._by_name([dict(layer.named_parameters()) for layer in self.layers])

    def state(self, replica):
        return as_lists(self.parameters() | self._by_name(self.buffers[replica]))

    def _by_name(self, by_layer):
        return {
            models.name_prefix(self.recipe, layer) + name: value
            for layer, values in enumerate(by_layer)
            for name, value in values.items()
        }

    def _buffers(self):
        states = [layer.state_dict(keep_vars=True) for layer in self.layers]
        is_buffer = lambda value: not isinstance(value, torch.nn.Parameter)  # noqa: E731
        return copy.deepcopy([{name: value for name, value in state.items() if is_buffer(value)} for state in states])

    def move_to(self, replicas):
        if replicas != len(self.buffers):
            self.buffers = [self.buffers[0]] * replicas

    def _loss(self, rows, replica, training):
        for layer, buffers in zip(self.layers, self.buffers[replica], strict=True):
            layer.train(training).load_state_dict(buffers, strict=False)
        values, targets = models.dataset()[rows]
        for layer in self.layers:
            values = layer(values)
        self.buffers[replica] = self._buffers()
        return models.loss_of(models.as_head(self.layers[0], values) if self.recipe.tied else values, targets)

    def evaluate(self):
        return self._loss(torch.arange(EVALUATED_ROWS), 0, training=False).item()

    def take_step(self, masks, is_flat):
        self.noise.masks, rate = masks, self.optimizer.param_groups[0]["lr"]
        size = MICRO_BATCH_ROWS * MICRO_BATCHES
        rows = (torch.arange(size) + self.steps * size) % models.ROWS
        total = 0.0
        for number, micro_batch in enumerate(rows.split(MICRO_BATCH_ROWS)):
            loss = self._loss(micro_batch, number % len(self.buffers), training=True) / MICRO_BATCHES
            loss.backward()
            total += loss.item()
        if self.recipe.max_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters().values(), self.recipe.max_norm)
        self.optimizer.step()
        if is_flat and self.recipe.optimizer == "adamw":
            self._count_step_of_frozen()
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        self.steps += 1
        return total, rate

    def _count_step_of_frozen(self):
        """Under ZeRO and bf16 a group has one count of steps for Adam's correction, as the manual says."""
        for group in self.optimizer.param_groups:
            for frozen in [parameter for parameter in group["params"] if not parameter.requires_grad]:
                blank = {name: torch.zeros_like(frozen) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[frozen] = self.optimizer.state[frozen] or {"step": torch.tensor(0.0), **blank}
                self.optimizer.state[frozen]["step"] += 1

    def has_uneven_step_counts(self):
        counts = [float(state["step"]) for state in self.optimizer.state.values() if "step" in state]
        return len(set(counts)) > 1

    def start_from(self, other, with_optimizer):
        for parameter, saved in zip(self.parameters().values(), other.parameters().values(), strict=True):
            parameter.data.copy_(saved)
            if with_optimizer:
                self.optimizer.state[parameter] = copy.deepcopy(other.optimizer.state[saved])
        self.buffers = [other.buffers[0]] * len(self.buffers)


@dataclass
class Saved:
    job: Job
    plain: Plain
    # All ranks' own, joined.
    client_state: dict
    # By rank, the steps that came next.
    next_steps: list | None = None


class Judge:
    """Takes plain torch through a history, beside what the ranks have shown."""

    def __init__(self, recipe, tally):
        self.recipe, self.saves, self.tally = recipe, {}, tally
        self.tolerance = TOLERANCES[recipe.bf16]

    def follow(self, life, ranks):
        """Returns False if a load was refused, and rightly."""
        self.job, self.is_flat = life.job, bool(life.job.zero or self.recipe.bf16)
        self.replicas = [replica for replica, _ in ranks]
        self.tally[f"launches on {life.job.stages}x{life.job.replicas}"] += 1
        self.plain = Plain(self.recipe, life.scheduler)
        self.plain.move_to(life.job.replicas)
        # The save that the next steps follow, and the one that they repeat.
        self.just_saved = self.just_loaded = None
        self.by_hand, self.last_states = frozenset(), None
        for happening, *shown in zip(life.events, *(shown for _, shown in ranks), strict=False):
            if isinstance(shown[0], dpd.ResumeError):
                assert self.is_flat, shown[0]
                assert self.saves[happening.number].plain.has_uneven_step_counts(), shown[0]
                assert all("flat state has one for all" in str(error) for error in shown)
                return False
            self._follow_event(happening, shown)
        return True

    def _follow_event(self, happening, shown):
        self.tally[type(happening).__name__] += 1
        match happening:
            case Train():
                for step in zip(*shown, strict=True):
                    self._check_step(step)
                if self.just_saved is not None:
                    self.just_saved.next_steps = shown
                if self.just_loaded is not None and self.just_loaded.job == self.job:
                    assert shown == self.just_loaded.next_steps, "the resumed steps aren't the same bit for bit"
                    self.tally["resumes compared bit for bit"] += 1
                self.just_saved = self.just_loaded = None
            case Evaluate():
                assert shown == pytest.approx([self.plain.evaluate()] * len(shown), abs=self.tolerance["atol"])
            case Freeze(layers):
                self.by_hand = layers
                freeze_by_hand(self.recipe, self.plain.parameters(), layers)
            case Save(number):
                average = {name: value for own in shown for name, value in own["average"].items()}
                saved = Saved(self.job, copy.deepcopy(self.plain), {"number": number, "average": average})
                self.just_saved = self.saves[number] = saved
            case Load(number):
                self.just_loaded, self.last_states = self.saves[number], None
                self.plain = copy.deepcopy(self.just_loaded.plain)
                self.plain.move_to(self.job.replicas)
                average = {name: value for own in shown for name, value in own["average"].items()}
                assert {own["number"] for own in shown} == {number}
                assert average == self.just_loaded.client_state["average"], "a stage's client state is lost"
            case StartFrom(number, with_optimizer):
                self.plain.start_from(self.saves[number].plain, with_optimizer)

    def _check_step(self, ranks):
        masks = {key: mask for rank in ranks for key, mask in rank["masks"].items()}
        loss, rate = self.plain.take_step(masks, self.is_flat)
        for replica, rank in zip(self.replicas, ranks, strict=True):
            assert rank["rate"] == pytest.approx(rate, abs=1e-12), f"the rate of step {self.plain.steps}"
            torch.testing.assert_close(rank["loss"], loss, **self.tolerance, msg=lambda text: f"the loss: {text}")
            expected = self.plain.state(replica)
            torch.testing.assert_close(
                {name: torch.tensor(value).float() for name, value in rank["state"].items()},
                {name: torch.tensor(expected[name]).float() for name in rank["state"]},
                **self.tolerance,
            )
        frozen = tuple(models.name_prefix(self.recipe, layer) for layer in self.by_hand | self.recipe.frozen)
        names = [name for name in self.plain.parameters() if name.startswith(frozen)]
        for before, rank in zip(self.last_states or [], ranks, strict=False):
            assert [name for name in names if rank["state"].get(name) != before.get(name)] == [], "frozen, yet changed"
        self.last_states = [rank["state"] for rank in ranks]


def check_history(recipe, lives, tally):
    with tempfile.TemporaryDirectory() as root:
        judge = Judge(recipe, tally)
        for number, life in enumerate(lives):
            ranks = launch(life.job.stages * life.job.replicas, live, recipe, life, Path(root), number).results
            if not judge.follow(life, ranks):
                tally["loads refused by name, for counts of steps that a flat optimizer can't hold"] += 1
                return


def generate(count, from_seed, most_ranks):
    """Hypothesis follows a history with several that differ little from it, so most of what it draws is passed over."""
    drawn = []

    @seed(from_seed)
    @settings(max_examples=DRAWN_FOR_EACH * count, derandomize=False, phases=[Phase.generate])
    @given(histories(most_ranks))
    def keep(history):
        drawn.append(history)

    keep()
    return drawn[DRAWN_FOR_EACH - 1 :: DRAWN_FOR_EACH]


def test_a_model_trains_like_plain_torch_and_resumes_bit_for_bit(pytestconfig):
    tally = Counter()
    count, from_seed = pytestconfig.getoption("model_histories"), pytestconfig.getoption("history_seed")
    for number, history in enumerate(generate(count, from_seed, most_ranks=devices.COUNT)):
        try:
            check_history(*history, tally)
        except AssertionError as error:
            error.add_note(f"In history {number}: {history}")
            raise
        tally["histories"] += 1
    print("".join(f"\n{times:6} {what}" for what, times in sorted(tally.items())))
    assert tally["histories"] == count


@pytest.mark.skipif(devices.COUNT < 4, reason="it needs 4 devices")
def test_a_stage_that_is_all_frozen_moves_to_fewer_replicas_without_zero():
    recipe = models.Recipe(
        blocks=(models.BlockRecipe(state=None, noise=None, is_strided=False),) * 2,
        outputs=(("rows", "hidden"),) * 3,
        side_dtype=torch.float64,
        mask_dtype=torch.bfloat16,
        flags_dtype=torch.bool,
        has_embedding_module=False,
        tied=True,
        frozen=frozenset({0, 1}),
        excludes_frozen=False,
        optimizer="adamw",
        two_groups=False,
        max_norm=0.0,
        bf16=False,
    )
    lives = [
        Life(Job(2, replicas, 0, 0, reentrant=False, dynamic_shape=True, schedule="1f1b"), "none", events)
        for replicas, events in [(2, (Train(2), Save(0, wait=True), Train(1))), (1, (Load(0), Train(2)))]
    ]
    check_history(recipe, lives, Counter())
