"""Buffers of any legal kind train as in plain torch and resume exactly, and changed frozen weights are saved."""

import warnings

import pytest
import torch
import torch.distributed as dist
from harness import launch
from matrix import allow_fp16
from torch import nn
from torch.utils.data import TensorDataset
from toys import WIDTH, Block, adamw, error_of, make_engine, rank, squared_error

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint.reshard.weights import read_excluded
from ds_pipeline_data.engines.fingerprints import row_sums

FIELDS = {"inputs": 0, "labels": 1, "shuffle": False}
STEPS, NODES = 4, 10**6


def points():
    inputs = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.flip(1) / 2)


def started(layers, stages=1, **options):
    warnings.simplefilter("ignore")
    engine = make_engine(stages, 2, 2 * stages // dist.get_world_size(), layers=layers, **options)
    return engine, dpd.wrap(points(), engine, **FIELDS)


def train(engine, data, last):
    return [engine.train_batch(data).item() for _ in data.steps(max_steps=last)]


def plain_losses(layers):
    model, losses = nn.Sequential(*layers), []
    optimizer = adamw(model)
    for first in range(0, 4 * STEPS, 2):
        inputs, labels = points()[first : first + 2]
        losses.append(squared_error(model(inputs), labels) / 2)
        losses[-1].backward()
        if len(losses) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses).view(STEPS, 2).sum(1).tolist()


def described(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.layout is not torch.strided:
        entries = value.to_sparse_coo().coalesce()
        return str(value.layout), value.shape, entries.indices().tolist(), entries.values().tolist()
    return str(value.dtype), value.shape, repr(value.resolve_conj().tolist())


def state_of(engine):
    return {name: described(value) for name, value in engine.module.state_dict().items()}


# Buffers


class Holding(Block):
    def __init__(self, value):
        super().__init__(0)
        self.register_buffer("held", value)


class Queue(Holding):
    def forward(self, hidden):
        self.held = hidden.detach() if self.held is None else torch.cat([self.held, hidden.detach()])
        return super().forward(hidden) * (1 + self.held.mean(0))


class HookedQueue(Queue):
    def _load_from_state_dict(self, state, prefix, *arguments):
        self.held = torch.empty_like(state[f"{prefix}held"])
        super()._load_from_state_dict(state, prefix, *arguments)


class Counting(Holding):
    """Its buffer begins as an empty float tensor, and becomes an integer one."""

    def forward(self, hidden):
        self.held = torch.cat([self.held.long(), (hidden > 0).sum()[None] + 2**40])
        return super().forward(hidden)


class Emptying(Holding):
    def forward(self, hidden):
        hidden, self.held = (hidden if self.held is None else hidden + self.held), None
        return super().forward(hidden)


def quantization_aware(backend):
    from torch.ao import quantization
    from torch.ao.nn import qat

    layer = qat.Linear(WIDTH, WIDTH, qconfig=quantization.get_default_qat_qconfig(backend))
    layer.weight, layer.bias = Block(0).linear.parameters()
    return layer


def fake_quantize():
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    options = {"ch_axis": 1, "quant_min": 0, "quant_max": 255, "qscheme": torch.per_channel_affine, "eps": 2**-8}
    return FakeQuantize(MovingAveragePerChannelMinMaxObserver, **options)


def adjacency(value=1.0):
    """Its dense form would take 4 TB."""
    return torch.sparse_coo_tensor([[0, 5], [7, NODES - 1]], [value, 2.0], (NODES, NODES))


FIRST_LAYERS = {
    "quantization-aware": lambda: quantization_aware("x86"),
    "fake quantization": fake_quantize,
    "growing": lambda: Queue(torch.zeros(1, WIDTH)),
    "growing, with a load hook": lambda: HookedQueue(torch.zeros(1, WIDTH)),
    "None at first": lambda: Queue(None),
    "None later": lambda: Emptying(torch.ones(WIDTH)),
    "always None": lambda: Holding(None),
    "another dtype later": lambda: Counting(torch.zeros(0)),
    "sparse": lambda: Holding(adjacency()),
    "a column": lambda: Holding(torch.ones(1, 4)[:, 0]),
    "an expanded scalar": lambda: Holding(torch.tensor(1.0).expand(1)),
    "expanded rows": lambda: Holding(torch.arange(4).expand(3, -1)),
    "conjugated": lambda: Holding(torch.tensor([1 + 2j, 3j]).conj()),
    "negated": lambda: Holding(torch.tensor([1 + 2j, 3j]).conj().imag),
    "empty": lambda: Holding(torch.zeros(0)),
}


def layers_of(case):
    return [FIRST_LAYERS[case](), Block(1)]


def resumed(folder, case, stages):
    engine, data = started(layers_of(case), stages)
    with data:
        first_state = state_of(engine)
        data.save_checkpoint(folder, tag="first")
        dpd.evaluate(engine, points(), max_samples=4, **FIELDS)
        losses = train(engine, data, 2)
        data.save_checkpoint(folder, tag="second", wait=False)
        second_state = state_of(engine)
        losses += train(engine, data, STEPS)
        data.load_checkpoint(folder, tag="first")
        found = {"losses": losses, "went back": state_of(engine) == first_state, "again": train(engine, data, STEPS)}
    engine, data = started(layers_of(case), stages)
    with data:
        data.load_checkpoint(folder, tag="second")
        return {**found, "loaded": state_of(engine) == second_state, "resumed": train(engine, data, STEPS)}


def all_resumed(folder):
    return {
        (case, stages): resumed(folder / f"{case} on {stages}", case, stages)
        for case in FIRST_LAYERS
        for stages in (2, 1)
        # An engine doesn't take a stage that has no parameters.
        if (case, stages) != ("fake quantization", 2)
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(2, all_resumed, tmp_path_factory.mktemp("buffers"), timeout=300).results


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", FIRST_LAYERS)
def test_any_buffer_trains_like_plain_torch_and_is_restored_exactly_on_each_replica(runs, case):
    for of_rank in runs:
        for stages in (1, 2):
            if found := of_rank.get((case, stages)):
                assert (found["went back"], found["loaded"]) == (True, True)
                assert found["again"] == found["losses"]
                assert found["resumed"] == found["losses"][2:]
                if stages == 2:
                    assert found["losses"] == pytest.approx(plain_losses(layers_of(case)), rel=1e-5)


class Remembering(Holding):
    """Its buffer takes the dtype of the activations, or with `in_float32` always that."""

    def __init__(self, in_float32):
        super().__init__(torch.zeros(0))
        self.in_float32 = in_float32

    def forward(self, hidden):
        hidden = super().forward(hidden)
        self.held = hidden.detach().float() / 3 if self.in_float32 else hidden.detach()
        return hidden


def across_precisions(folder, configs):
    """The buffers of a job that saves under the first config, and of one that loads under each of the others."""
    allow_fp16()
    states = []
    for step, config in enumerate(configs):
        engine, data = started([Remembering(False), Remembering(True)], config=config)
        with data:
            if step == 0:
                train(engine, data, 1)
                data.save_checkpoint(folder)
            else:
                data.load_checkpoint(folder)
        states.append(dict(engine.module.named_buffers()))
    return states


def test_a_resized_buffer_keeps_its_dtype_unless_the_precision_changes(tmp_path):
    ((saved, same, in_fp32),) = launch(1, across_precisions, tmp_path, [{"bf16": {"enabled": True}}] * 2 + [{}]).results
    assert [buffer.dtype for buffer in saved.values()] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(same, saved, rtol=0, atol=0)
    torch.testing.assert_close(in_fp32, {name: buffer.float() for name, buffer in saved.items()}, rtol=0, atol=0)


def test_a_resized_buffer_is_restored_where_the_engines_own_loader_runs(tmp_path):
    ((saved, loaded),) = launch(1, across_precisions, tmp_path, [{"fp16": {"enabled": True}}] * 2).results
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


class SparseLoss(Holding):
    def forward(self, output, labels):
        return squared_error(output, labels)


def on_one_rank(folder):
    found = {}
    engine, data = started(layers_of("fake quantization"))
    with data:
        found["fake quantization"] = train(engine, data, STEPS)

    def optimizer(module):
        made = adamw(module)
        made.history = torch.zeros(2)
        return made

    layers = [nn.BatchNorm1d(WIDTH), Holding(adjacency()).requires_grad_(False), Holding(torch.ones(3))]
    engine, data = started(layers, loss_fn=SparseLoss(adjacency()), optimizer=optimizer)
    with data:
        train(engine, data, 1)
        dpd.evaluate(engine, points(), max_samples=4, **FIELDS)
        engine.module.loss_fn.held = adjacency(3.0)
        data.save_checkpoint(folder, exclude_frozen_parameters=True)
        saved, history = state_of(engine), engine.optimizer.history
        engine.module.loss_fn.held = adjacency(torch.nan)
        found["finite with NaN"] = data.weights_are_finite()
        data.load_checkpoint(folder)
        found["restored"] = state_of(engine) == saved
    live = [history, *(held for held in engine.module.state_dict().values() if not held.is_sparse)]
    found["resizable"] = {tensor.untyped_storage().resizable() for tensor in live}

    for name, first, last in [
        ("no statistics", nn.BatchNorm1d(WIDTH, track_running_stats=False), Holding(torch.ones(3))),
        ("another size", nn.BatchNorm1d(WIDTH), Holding(torch.ones(4))),
    ]:
        layers = [first, Holding(adjacency()).requires_grad_(False), last]
        _, data = started(layers, loss_fn=SparseLoss(adjacency()), optimizer=optimizer)
        with data:
            found[name] = error_of(data.load_checkpoint, folder)
    return found


@pytest.mark.filterwarnings("ignore")
def test_live_tensors_stay_resizable_and_sparse_and_another_model_is_still_refused(tmp_path):
    (found,) = launch(1, on_one_rank, tmp_path).results
    assert found["fake quantization"] == pytest.approx(plain_losses(layers_of("fake quantization")), rel=1e-5)
    assert (found["resizable"], found["restored"], found["finite with NaN"]) == ({True}, True, False)
    assert "the checkpoint is of another model" in found["no statistics"]
    assert "2.held has the shape [4], but was saved as [3]" in found["another size"]


# Extra state


class Tally:
    """Not plain data. It notes each time that it is unpickled or copied."""

    restored = ()

    def __init__(self, total):
        self.total = total

    def __setstate__(self, state):
        Tally.restored += (state["total"],)
        vars(self).update(state)

    def __repr__(self):
        return f"Tally({self.total})"


class Tallying(Block):
    def __init__(self, index, kind):
        super().__init__(index)
        self.kind, self.total = kind, float(rank())

    def forward(self, hidden):
        self.total += hidden.sum().item() if self.training else 0
        return super().forward(hidden)

    def get_extra_state(self):
        return self.kind(total=self.total)

    def set_extra_state(self, state):
        self.total = state["total"] if self.kind is dict else state.total


def with_extra_state(folder):
    def layers():
        return [Tallying(0, dict), Tallying(1, Tally)]

    # With this setting replica 1 writes the file of layer 1.
    options = {"config": {"checkpoint": {"parallel_write": {"pipeline_stage": True}}}}
    engine, data = started(layers(), **options)
    found = {"first": [layer.total for layer in engine.module.forward_funcs]}
    with data:
        train(engine, data, 2)
        dpd.evaluate(engine, points(), max_samples=4, **FIELDS)
        data.save_checkpoint(folder)
    found |= {"saved": state_of(engine), "unpickled": Tally.restored, "total": engine.module.forward_funcs[1].total}
    engine, data = started(layers(), **options)
    with data:
        data.load_checkpoint(folder)
        found["loaded"] = state_of(engine)
    engine, data = started([Tallying(0, lambda total: lambda: total)])
    with data:
        train(engine, data, 1)
        dpd.evaluate(engine, points(), max_samples=4, **FIELDS)
    return found


def test_extra_state_that_is_not_plain_data_stays_on_its_replica_and_resumes(tmp_path):
    job = launch(2, with_extra_state, tmp_path)
    first, second = job.results
    assert (first["first"], second["first"]) == ([0, 0], [0, 1])
    assert first["loaded"] == first["saved"] != second["saved"] == second["loaded"]
    assert not {0, first["total"]} & set(second["unpickled"])
    assert "1._extra_state differs between replicas and isn't plain data" in job.logs[0]


# Frozen weights

CHANGES = {
    "halved": lambda weight: weight.mul_(0.5),
    "negated": lambda weight: weight.neg_(),
    "columns permuted": lambda weight: weight.copy_(weight.flip(1)),
    "rows permuted": lambda weight: weight.copy_(weight.flip(0)),
}


def with_base(change=None):
    """With 512 columns, halving or negating a row leaves the sum of its bit patterns as it was."""
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, 512), nn.Linear(512, WIDTH).requires_grad_(False)]
    if change is not None:
        change(layers[1].weight.data)
    return layers


def frozen_weights(folder):
    found = {}
    engine, data = started(with_base())
    with data:
        train(engine, data, 1)
        data.save_checkpoint(folder / "base", exclude_frozen_parameters=True)
        engine.module.requires_grad_(True)
        train(engine, data, 2)
        found["back"] = error_of(data.load_checkpoint, folder / "base")
    for name, change in CHANGES.items():
        engine, data = started(with_base())
        with data:
            change(engine.module.get_parameter("1.weight").data)
            data.save_checkpoint(folder / name, exclude_frozen_parameters=True)
            saved = state_of(engine)
        engine, data = started(with_base())
        with data:
            data.load_checkpoint(folder / name)
            is_restored = state_of(engine) == saved
        _, data = started(with_base(change))
        with data:
            found[name] = is_restored, error_of(data.load_checkpoint, folder / "base")
    return found


def test_a_frozen_weight_that_has_changed_in_any_way_is_saved_or_refused(tmp_path):
    (found,) = launch(1, frozen_weights, tmp_path).results
    for name in CHANGES:
        is_restored, refusal = found[name]
        assert is_restored
        assert set(read_excluded(dpd.find_checkpoint(tmp_path / name))) == {"1.bias"}
        assert "another frozen base: 1.weight has other values" in refusal
    assert "leaves out 1.weight, which was frozen then, and this engine has changed that weight" in found["back"]
    assert "Start the job again" in found["back"]
    assert "load_module_strict" not in found["back"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("change", CHANGES)
def test_the_sums_that_compare_tied_copies_see_each_change(change, dtype):
    weight = with_base()[1].weight.data.to(dtype)
    assert torch.equal(row_sums(weight), row_sums(weight.T.contiguous().T))
    assert (row_sums(weight) != row_sums(CHANGES[change](weight.clone()))).all()
