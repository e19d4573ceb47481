"""What DeepSpeed alone trains wrongly, or not at all, trains like plain torch after `wrap`, or is refused."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import launch
from matrix import allow_fp16
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as torch_checkpoint
from torch.utils.data import TensorDataset
from toys import WIDTH, Block, error_of, make_engine, rank, squared_error

import ds_pipeline_data as dpd

pytestmark = pytest.mark.accelerator

STEPS, ROWS_IN_STEP, VOCABULARY = 3, 8, 12
FIELDS = {"inputs": 0, "labels": 1, "shuffle": False}
ZERO = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "loss_scale": 4}}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def points():
    inputs = drawn(0, 64, WIDTH)
    return TensorDataset(inputs, inputs.flip(1) / 2)


def tokens():
    ids = torch.randint(VOCABULARY, (64, 5), generator=torch.Generator().manual_seed(0))
    return TensorDataset(ids, ids)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.2, momentum=0.5)


def plain_losses(layers, rows, loss_fn=squared_error, max_norm=None):
    model = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
    optimizer, losses = sgd(model), []
    for step in range(STEPS):
        values, labels = rows[step * ROWS_IN_STEP : (step + 1) * ROWS_IN_STEP]
        for layer in layers:
            values = layer(values)
        loss = loss_fn(values, labels)
        optimizer.zero_grad()
        loss.backward()
        if max_norm is not None:
            assert nn.utils.clip_grad_norm_(model.parameters(), max_norm) > 2 * max_norm
        optimizer.step()
        losses.append(loss.item())
    return losses


def engine_of(stages, layers, **options):
    replicas = dist.get_world_size() // stages // options.get("tensor_ranks", 1)
    with torch.no_grad():
        return make_engine(stages, 2, 4 // replicas, layers=layers, **{"optimizer": sgd, **options})


def engine_losses(engine, rows, **options):
    with dpd.wrap(rows, engine, **FIELDS, **options) as data:
        return [engine.train_batch(data).item() for _ in data.steps(max_steps=STEPS)]


# What passes between stages


class Mixed(Block):
    """Passes on (float, int64, float), and a float mask that needs no gradient."""

    def forward(self, inputs):
        if not isinstance(inputs, tuple):
            inputs = (inputs, torch.ones_like(inputs, dtype=torch.int64), inputs / 2, (inputs > 0).float())
        hidden, counts, side, mask = inputs
        hidden = super().forward(hidden + side * counts * mask.detach())
        return hidden / 2, counts, torch.tanh(side + hidden), mask


def mixed_layers():
    return [*map(Mixed, range(5)), lambda values: values[0] + values[2]]


class Longest(Block):
    """Its output's shape depends on its input's values."""

    def forward(self, inputs):
        return super().forward(inputs)[:, None].expand(-1, 1 + int(inputs[0, 0] > 0), -1)


def transfers():
    engines = [engine_of(3, mixed_layers(), activation_checkpoint_interval=interval) for interval in (0, 1)]
    return [engine_losses(engine, points()) for engine in engines]


def test_any_tuple_of_tensors_passes_between_three_stages():
    job = launch(3, transfers)
    expected = pytest.approx(plain_losses(mixed_layers(), points()), rel=1e-5)
    assert job.results == [[expected, expected]] * 3
    assert [line.partition("plain torch does: ")[2] for line in job.logs[0].splitlines() if "Patched" in line] == [
        "activations of any dtype between stages.",
        "activation checkpointing; activations of any dtype between stages.",
    ]
    assert "Patched" not in job.logs[1] + job.logs[2]


def changing_shapes():
    layers = [Longest(0), lambda hidden: hidden.mean(1)]
    engine = engine_of(2, layers, optimizer=lambda module: sgd(module if rank() == 0 else Block(0)))
    dpd.evaluate(engine, points(), **FIELDS)


def test_activations_that_change_their_shape_unannounced_are_refused():
    job = launch(2, changing_shapes, may_fail=True)
    assert "but the next stage expects float32[2, " in job.errors[0]
    assert "dynamic_shape=True" in job.errors[0]
    assert job.errors[1] is not None


# Activation checkpointing


class Lookup(nn.Module):
    """An embedding that isn't an `nn.Embedding`."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(drawn(1, VOCABULARY, WIDTH))

    def forward(self, ids):
        return functional.embedding(ids, self.table)


class Head(nn.Module):
    def __init__(self, is_deferred, is_frozen):
        super().__init__()
        self.block, self.is_deferred = Block(7), is_deferred
        self.weight = nn.Parameter(drawn(2, VOCABULARY, WIDTH) / 3, requires_grad=not is_frozen)
        self.bias = nn.Parameter(drawn(3, VOCABULARY) / 3)

    def forward(self, hidden):
        # The bias is computed, and the weight isn't.
        arguments = self.block(hidden), self.weight, 2 * self.bias
        return dpd.deferred_logits(*arguments) if self.is_deferred else functional.linear(*arguments)


class Drifting(Block):
    """Each forward pass changes a buffer that is too large to be kept unseen, and uses it."""

    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("table", torch.zeros(2**17))

    def forward(self, hidden):
        if self.training:
            self.table.data.add_(0.05)
        return super().forward(hidden * (1 + self.table[0].item()))


def language_layers(is_deferred=False, frozen_head=False):
    return [Lookup(), Block(1), Block(2), Head(is_deferred, frozen_head)]


def next_token_loss(logits, labels):
    return functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def reentrant_of_torch(block, *inputs):
    return torch_checkpoint(block, *inputs, use_reentrant=True)


RECOMPUTATIONS = {
    "reentrant": {},
    "not reentrant": {"config": {"pipeline": {"use_reentrant": False}}},
    "torch's": {"activation_checkpoint_func": reentrant_of_torch},
}


def recomputed():
    found = {}
    for name, options in RECOMPUTATIONS.items():
        for frozen_head in (False, True):
            layers = language_layers(is_deferred=True, frozen_head=frozen_head)
            engine = engine_of(2, layers, loss_fn=dpd.causal_lm_loss, activation_checkpoint_interval=1, **options)
            terms = {"loss_terms": dpd.causal_lm_terms}
            before = dpd.evaluate(engine, tokens(), max_samples=ROWS_IN_STEP, **FIELDS, **terms).loss
            found[name, frozen_head] = [before, *engine_losses(engine, tokens(), **terms)]
    drifting = [engine_of(2, [Drifting(0), Drifting(1)], activation_checkpoint_interval=every) for every in (0, 1)]
    return found, [engine_losses(engine, points()) for engine in drifting]


def test_recomputation_trains_a_bare_table_and_a_deferred_head_and_changes_no_buffer():
    found, (kept, again) = launch(2, recomputed).results[0]
    for (name, frozen_head), losses in found.items():
        expected = plain_losses(language_layers(frozen_head=frozen_head), tokens(), next_token_loss)
        assert losses == pytest.approx([expected[0], *expected], rel=1e-5), name
    assert again == pytest.approx(kept, rel=1e-6)


# Clipping under tensor parallelism


class Summed(torch.autograd.Function):
    """Megatron's two operators: a sum over the tensor ranks, either in the forward pass or in the backward pass."""

    @staticmethod
    def forward(ctx, tensor, group, in_forward):
        ctx.group, ctx.in_forward = group, in_forward
        return Summed.over(tensor, group) if in_forward else tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.in_forward else Summed.over(gradient, ctx.group), None, None

    @staticmethod
    def over(tensor, group):
        total = tensor.to(torch.float32, copy=True)
        dist.all_reduce(total, group=group)
        return total.to(tensor.dtype)


class Parallel(nn.Module):
    """Two matrices and a bias that are split among the tensor ranks, and a scale that is replicated."""

    group = None

    def __init__(self, index, part=slice(None), is_marked=False):
        super().__init__()
        self.up = nn.Parameter(drawn(index, 8, WIDTH)[part] / 2)
        self.down = nn.Parameter(drawn(index + 10, 8, WIDTH)[part] / 2)
        # Equal on all tensor ranks at first, though it is split.
        self.bias = nn.Parameter(torch.zeros(8)[part].clone())
        self.scale = nn.Parameter(torch.ones(WIDTH))
        for parameter in (self.up, self.down, self.bias) if is_marked else ():
            parameter.tensor_model_parallel = True

    def forward(self, hidden):
        hidden = hidden.to(self.up.dtype)
        if self.group is None:
            return hidden + torch.tanh(hidden @ self.up.T + self.bias) @ self.down * self.scale
        inner = torch.tanh(Summed.apply(hidden, self.group, False) @ self.up.T + self.bias)
        return hidden + Summed.apply(inner @ self.down, self.group, True) * self.scale


MAX_NORM = 0.5
CLIPPED = {"fp32": ({}, 1e-5), "ZeRO": (ZERO, 1e-5), "fp16": (FP16, 3e-3)}


def clipped():
    allow_fp16()
    found = {}
    for name, (config, _) in CLIPPED.items():
        for is_marked in (True, False):
            layers = [Parallel(index, slice(rank() % 2 * 4, rank() % 2 * 4 + 4), is_marked) for index in range(2)]
            config = {**config, "gradient_clipping": MAX_NORM, "zero_allow_untested_optimizer": True}
            engine = engine_of(2, layers, tensor_ranks=2, config=config)
            Parallel.group = engine.grid.get_slice_parallel_group()
            found[name, is_marked] = engine_losses(engine, points())
            assert not any(vars(layer.scale).get("model_parallel") for layer in layers), "our marks have stayed"
    return found


def test_tensor_ranks_clip_by_the_whole_models_norm_with_or_without_marks():
    expected = plain_losses([Parallel(0), Parallel(1)], points(), max_norm=MAX_NORM)
    job = launch(4, clipped)
    for (name, is_marked), losses in job.results[0].items():
        assert losses == pytest.approx(expected, rel=CLIPPED[name][1]), (name, is_marked)
    assert "gradient clipping by the whole model's norm" in job.logs[0]
    assert job.logs[2].count("3 parameters of stage 1, such as 1.up, differ between the tensor ranks") == len(CLIPPED)


# Tied modules


class Ends(nn.Module):
    """A tied module whose first use leaves out its bias, and whose last leaves out its offset."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(drawn(4, WIDTH, WIDTH) / 3)
        self.offset, self.bias = nn.Parameter(drawn(5, WIDTH)), nn.Parameter(drawn(6, WIDTH))

    def forward(self, inputs):
        return inputs.to(self.weight.dtype) @ self.weight + self.offset

    def last(self, hidden):
        return hidden @ self.weight.T + self.bias


PARTLY_TIED = {"fp32": ({}, 1e-5), "ZeRO": (ZERO, 1e-5), "bf16": (BF16, 0.02), "fp16": (FP16 | ZERO | FP32_SUMS, 3e-3)}


def partly_tied():
    from deepspeed.pipe import TiedLayerSpec

    allow_fp16()
    found = {}
    for name, (config, _) in PARTLY_TIED.items():
        uses = (None, Ends.last)
        layers = [TiedLayerSpec("ends", Ends, forward_fn=use, tied_weight_attr=["weight", "offset"]) for use in uses]
        found[name] = engine_losses(engine_of(2, layers, config={**config, "gradient_clipping": MAX_NORM}), points())
    return found


def test_a_tied_weight_that_one_stage_doesnt_use_and_an_untied_one_beside_it():
    ends = Ends()
    expected = plain_losses([ends, ends.last], points(), max_norm=MAX_NORM)
    for name, losses in launch(2, partly_tied).results[0].items():
        assert losses == pytest.approx(expected, rel=PARTLY_TIED[name][1]), name


# Freezing in mid-run


OFFLOAD = {"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}}
WRAPPERS = [ZERO, BF16, BF16 | ZERO, FP16, FP16 | ZERO, {**OFFLOAD, "zero_force_ds_cpu_optimizer": False}]


def decaying_adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=0.02, weight_decay=0.5)


def frozen_in_mid_run():
    allow_fp16()
    changed = []
    for config in WRAPPERS:
        engine = engine_of(1, [Block(0), Block(1)], optimizer=decaying_adamw, config=config)
        with dpd.wrap(points(), engine, **FIELDS) as data:
            for step in data.steps(max_steps=4):
                engine.module.get_submodule("0").requires_grad_(step.number in (1, 4))
                before = copy.deepcopy(engine.module.state_dict())
                engine.train_batch(data)
                after = engine.module.state_dict()
                changed.append({name[0] for name in after if not torch.equal(after[name], before[name])})
    return changed


def test_a_layer_that_is_frozen_in_mid_run_stays_as_it_is_under_every_wrapper():
    assert launch(2, frozen_in_mid_run).results == [[{"0", "1"}, {"1"}, {"1"}, {"0", "1"}] * len(WRAPPERS)] * 2


# Timers, DualPipeV, and what is refused


def on_two_stages():
    from deepspeed import pipe

    found = {}
    timed = {
        "wall clock": {"wall_clock_breakdown": True},
        "wall clock, printed": {"wall_clock_breakdown": True, "steps_per_print": 1, **ZERO},
        "profiler": {"flops_profiler": {"enabled": True, "profile_step": 100}},
    }
    for name, config in timed.items():
        found[name] = engine_losses(engine_of(2, mixed_layers(), config=config), points())
    if hasattr(pipe, "DualPipeVModule"):
        engine = engine_of(2, mixed_layers(), dual=True, activation_checkpoint_interval=1)
        found["DualPipeV"] = engine_losses(engine, points())

    refusals = {}
    engine = engine_of(2, None, config={"activation_checkpointing": {"cpu_checkpointing": True}})
    refusals["cpu_checkpointing"] = error_of(dpd.wrap, points(), engine, **FIELDS)
    shared = Block(0)
    refusals["shared"] = error_of(dpd.wrap, points(), engine_of(2, [shared, Block(1), Block(2), shared]), **FIELDS)

    layers = [Block(0), Block(1), Block(2), Block(3).requires_grad_(False)]
    engine = engine_of(2, layers, config=ZERO)
    with dpd.wrap(points(), engine, **FIELDS) as data:
        layers[3].requires_grad_(True)
        refusals["unfrozen"] = error_of(next, data.steps())
        layers[3].requires_grad_(False)
        assert [engine.train_batch(data) for _ in data.steps(max_steps=1)]
    return found, refusals


@pytest.fixture(scope="module")
def two_stages():
    return launch(2, on_two_stages).results


def test_the_timers_and_dualpipev_train_like_plain_torch(two_stages):
    expected = pytest.approx(plain_losses(mixed_layers(), points()), rel=1e-5)
    for found, _ in two_stages:
        assert found == dict.fromkeys(found, expected)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("cpu_checkpointing", "activation_checkpointing.cpu_checkpointing is set in DeepSpeed's config, but"),
        ("shared", "0.linear.weight and 3.linear.weight are one parameter, but their layers are on different stages"),
        ("unfrozen", "3.linear.weight has been unfrozen, but DeepSpeedZeroOptimizer doesn't have it"),
    ],
)
def test_what_no_patch_can_put_right_is_refused_on_every_rank(two_stages, case, message):
    for _, refusals in two_stages:
        assert message in refusals[case]
