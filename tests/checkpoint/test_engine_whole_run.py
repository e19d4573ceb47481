"""A checkpoint holds the whole run: each replica's buffers, all that was trained, each stage's state, no secret."""

import base64
import copy
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import launch
from matrix import allow_fp16
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR
from toys import FIELDS, WIDTH, Block, Rows, adamw, error_of, losses, make_engine, rank, squared_error, train

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint.reshard.client_state import join_client_states
from ds_pipeline_data.checkpoint.reshard.weights import read_excluded, read_weights
from ds_pipeline_data.models import freeze_parameters, trainable_groups

ZERO = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}


def started(stages, layers=None, **options):
    engine = make_engine(stages, 2, 4 * stages // dist.get_world_size(), layers=layers, **options)
    return engine, dpd.wrap(Rows(64), engine, seed=1, **FIELDS)


def state_of(engine):
    return {name: torch.as_tensor(value).tolist() for name, value in engine.module.state_dict().items()}


def exported(folder):
    return {name: tensor.tolist() for name, tensor in read_weights(dpd.find_checkpoint(folder))}


# Buffers


class Centred(Block):
    """It has a running mean, a count that evaluation moves too, a large constant, and a buffer drawn at random."""

    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("constant", torch.ones(2**16))
        self.register_buffer("shift", torch.rand(WIDTH, generator=torch.Generator().manual_seed(rank())))

    def forward(self, x):
        x = super().forward(x) + self.shift
        self.calls += 1
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


def with_buffers(folder):
    # With this setting each replica writes half of the layers' files.
    options = {"config": {"checkpoint": {"parallel_write": {"pipeline_stage": True}}}}
    engine, data = started(1, [Centred(0), Centred(1)], **options)
    train(engine, data, max_steps=3)
    found = {"saved": state_of(engine)}
    data.save_checkpoint(folder)
    found["score"] = dpd.evaluate(engine, Rows(9, first=100), **FIELDS).loss
    found["after evaluation"] = state_of(engine)
    found["whole"] = losses(train(engine, data, max_steps=5))
    engine, data = started(1, [Centred(0), Centred(1)], **options)
    data.load_checkpoint(folder)
    found["loaded"] = state_of(engine)
    found["resumed"] = losses(train(engine, data, max_steps=5))

    plain = nn.Sequential(Centred(0), Centred(1)).eval()
    plain.load_state_dict(dict(read_weights(dpd.find_checkpoint(folder))))
    rows = torch.utils.data.default_collate([Rows(9, first=100)[row] for row in range(9)])
    return {**found, "plain score": squared_error(plain(rows["x"]), rows["y"]).item()}


def test_each_replica_resumes_with_its_own_buffers_and_evaluates_those_that_are_exported(tmp_path):
    first, second = launch(2, with_buffers, tmp_path).results
    assert first["saved"]["1.mean"] != second["saved"]["1.mean"]
    assert first["saved"]["1.shift"] == second["saved"]["1.shift"]
    assert exported(tmp_path) == first["saved"]
    for found in (first, second):
        assert found["loaded"] == found["saved"] == found["after evaluation"]
        assert found["resumed"] == found["whole"]
        assert found["score"] == pytest.approx(found["plain score"], rel=1e-6)
    (own_file,) = tmp_path.glob("*/ds_pipeline_data/buffers-*")
    assert set(torch.load(own_file)) == {"0.mean", "1.mean"}


# What isn't finite


def finiteness(folder):
    layers = [Centred(0), Centred(1), Block(2).requires_grad_(False)]
    layers[0].constant[0] = -torch.inf
    engine, data = started(1, layers)
    train(engine, data, max_steps=1)
    moment = engine.optimizer.state[layers[0].linear.weight]["exp_avg_sq"]
    found = {"with a mask": data.weights_are_finite()}
    for name, tensor, value in [
        ("a buffer", layers[1].mean, torch.inf),
        ("a mask", layers[0].constant, torch.nan),
        ("a frozen weight", layers[2].linear.bias, torch.nan),
        ("a moment", moment, torch.inf),
    ]:
        before = tensor.clone()
        # Only parameters are sure to be the same on all replicas.
        if rank() == 1 or isinstance(tensor, nn.Parameter):
            tensor.fill_(value)
        data.save_checkpoint(folder, tag=name)
        found[name] = data.weights_are_finite()
        tensor.copy_(before)
    return found


def test_a_checkpoint_is_finite_only_if_all_that_it_holds_is(tmp_path):
    damaged = ["a buffer", "a mask", "a frozen weight", "a moment"]
    assert launch(2, finiteness, tmp_path).results == [{"with a mask": True, **dict.fromkeys(damaged, False)}] * 2
    assert [checkpoint.is_finite for checkpoint in dpd.list_checkpoints(tmp_path)] == [False] * 4
    assert not (tmp_path / "latest").exists()


# Frozen weights, and the loss function's


class Weighing(nn.Module):
    """A loss function that learns, and has extra state."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.zeros(())), 0

    def forward(self, output, labels):
        self.calls += 1
        return squared_error(output, labels) * self.weight.exp() - self.weight

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def partly_frozen(config):
    def optimizer(module):
        freeze_parameters(module, ["[02]"])
        return torch.optim.AdamW(trainable_groups(module), lr=0.01)

    return started(2, optimizer=optimizer, loss_fn=Weighing(), config=config)


def frozen_by_hand(folder, config):
    """Layer 0 is the base. Layer 2 follows layer 3 as a moving average, and layer 1 is frozen at step 3."""

    def run(engine, data, last):
        own = dict(engine.module.named_children())
        for step in data.steps(max_steps=last):
            if "1" in own and step.number >= 3:
                own["1"].requires_grad_(False)
            engine.train_batch(data)
            if "2" in own:
                own["2"].linear.weight.lerp_(own["3"].linear.weight.detach(), 0.1)
            data.save_checkpoint(folder, keep=2)
        return state_of(engine)

    engine, data = partly_frozen(config)
    with data:
        saved = run(engine, data, 5)
    engine, data = partly_frozen(config)
    data.load_checkpoint(folder)
    loaded = state_of(engine)
    return saved, loaded, run(engine, data, 7)


@pytest.mark.parametrize("config", [{}, ZERO], ids=["plain", "ZeRO"])
def test_whatever_was_trained_or_changed_is_saved_and_only_the_base_is_left_out(tmp_path, config):
    (saved_first, loaded_first, first), (saved_last, loaded_last, last) = launch(
        2, frozen_by_hand, tmp_path, config
    ).results
    assert (loaded_first, loaded_last) == (saved_first, saved_last)
    assert loaded_last["loss_fn._extra_state"] == 5 * 4
    assert [checkpoint.step for checkpoint in dpd.list_checkpoints(tmp_path)] == [6, 7]
    base = {"0.linear.weight", "0.linear.bias", "2.linear.bias"}
    assert set(read_excluded(dpd.find_checkpoint(tmp_path))) == base
    # The loss function is trained on the last stage.
    whole = {name: value for name, value in (first | last).items() if "placeholders" not in name}
    assert exported(tmp_path) == {name: whole[name] for name in whole.keys() - base - {"loss_fn._extra_state"}}
    assert first["1.linear.weight"] == saved_first["1.linear.weight"] != Block(1).linear.weight.tolist()


# The client state


def test_client_states_are_joined_by_key_at_any_depth():
    def state(name):
        shared = {"tensor": torch.tensor([1.0, torch.nan]), "set": {1, 2}, "list": [torch.ones(2), 3]}
        return {"ema": {"weights": nn.ModuleDict({name: Block(0)}).state_dict(), "decay": 0.9}, **shared, name: None}

    first = state("0")
    before = copy.deepcopy(first)
    joined = join_client_states({0: first, 1: {}, 2: state("2")})
    assert list(joined) == ["ema", "tensor", "set", "list", "0", "2"]
    nn.ModuleDict({"0": Block(5), "2": Block(5)}).load_state_dict(joined["ema"]["weights"])
    assert repr(first) == repr(before)


@pytest.mark.parametrize(
    ("one", "other"),
    [(1, 2), ([torch.ones(2)], [torch.zeros(2)]), (torch.ones(2), torch.ones(1, 2)), ({"a": 1}, [1]), ([1], [1, 1])],
)
def test_values_that_differ_and_are_no_mappings_are_refused(one, other):
    with pytest.raises(dpd.ResumeError, match=r"stages 0 and 1, whose values of client_state\['a'\]\['b'\] differ"):
        join_client_states({0: {"a": {"b": one}}, 1: {"a": {"b": other}}})


def client_states(folder):
    engine, data = started(2)
    train(engine, data, max_steps=1)
    data.save_checkpoint(folder, tag="by name", client_state={"ema": engine.module.state_dict(), "step": 1})
    data.save_checkpoint(folder, tag="listed", client_state={"ema": list(engine.module.parameters())})
    own = [parameter.tolist() for parameter in data.load_checkpoint(folder, tag="listed")["ema"]]
    assert own == [parameter.tolist() for parameter in engine.module.parameters()]

    engine, data = started(1)
    refusal = error_of(data.load_checkpoint, folder, tag="listed")
    assert engine.global_steps == 0
    data.start_from(folder, tag="listed")
    assert data.load_checkpoint(folder, tag="listed", load_client_state=False) == {}
    joined = data.load_checkpoint(folder, tag="by name")
    assert {name: tensor.tolist() for name, tensor in joined["ema"].items()} == state_of(engine)
    return refusal


def test_from_two_stages_to_one_the_client_state_is_joined_or_refused(tmp_path):
    for refusal in launch(2, client_states, tmp_path).results:
        assert refusal.startswith("ResumeError")
        assert "client_state['ema'] differ" in refusal
        assert "load_client_state=False" in refusal


# Starting from another run


def started_in_the_same_folder(folder):
    for is_second in (False, True):
        engine, data = started(2)
        with data:
            if is_second:
                data.start_from(folder)
            for _ in data.steps(max_steps=5 if is_second else 2):
                engine.train_batch(data)
                data.save_checkpoint(folder, keep=2)
    engine, data = started(2)
    data.load_checkpoint(folder)
    train(engine, data, max_steps=6)
    data.save_checkpoint(folder, keep=1)


def test_keep_spares_the_checkpoints_of_the_run_that_was_started_from(tmp_path):
    launch(2, started_in_the_same_folder, tmp_path)
    assert [found.tag for found in dpd.list_checkpoints(tmp_path)] == ["global_step1", "global_step2", "global_step6"]


# Learning rates

COSINE = partial(CosineAnnealingLR, T_max=4)
CYCLE = partial(OneCycleLR, max_lr=0.1, total_steps=10)
WRAPPERS = {"plain": {}, "ZeRO": ZERO, "fp16": {"fp16": {"enabled": True, "loss_scale": 4}}}


def rates_of(optimizer):
    return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]


def plain_rates(scheduler, first, count=2):
    optimizer = adamw(Block(0))
    scheduler, rates = scheduler and scheduler(optimizer), []
    for _ in range(first + count):
        rates.append(rates_of(optimizer))
        optimizer.step()
        scheduler and scheduler.step()
    return rates[first:]


def next_rates(engine, data, count=2):
    rates = []
    for _ in data.steps(max_steps=engine.global_steps + count):
        rates.append(rates_of(engine.basic_optimizer))
        engine.train_batch(data)
    return rates


def schedules(folder, config):
    allow_fp16()
    engine, data = started(2, scheduler=COSINE, config=config)
    for step in (2, 4):
        train(engine, data, max_steps=step)
        data.save_checkpoint(folder, tag=str(step))
    found = {}
    for name, scheduler, method, options in [
        ("a new run", COSINE, "start_from", {"with_optimizer": True}),
        ("a new run without a scheduler", None, "start_from", {"with_optimizer": True}),
        ("a new scheduler", CYCLE, "load_checkpoint", {"load_lr_scheduler_states": False}),
        ("a new optimizer", COSINE, "load_checkpoint", {"tag": "2", "load_optimizer_states": False}),
    ]:
        engine, data = started(2, scheduler=scheduler, config=config)
        getattr(data, method)(folder, **options)
        found[name] = next_rates(engine, data)
    return found


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_rates_are_loaded_exactly_when_the_scheduler_is(tmp_path, wrapper):
    expected = {
        "a new run": plain_rates(COSINE, 0),
        "a new run without a scheduler": plain_rates(None, 0),
        "a new scheduler": plain_rates(CYCLE, 0),
        "a new optimizer": plain_rates(COSINE, 2),
    }
    assert launch(2, schedules, tmp_path, WRAPPERS[wrapper]).results == [expected] * 2


def frozen_first_stage(folder):
    def with_placeholder(module):
        freeze_parameters(module, ["[01]"])
        return torch.optim.AdamW(trainable_groups(module), lr=0.01)

    def with_dummy(module):
        freeze_parameters(module, ["[01]"])
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained or [nn.Parameter(torch.zeros(1))], lr=0.01)

    found = []
    for optimizer in (with_placeholder, with_dummy):
        for saving_stages in (2, 1):
            # DeepSpeed's own clipping fails on a stage without gradients.
            options = {"optimizer": optimizer, "scheduler": COSINE, "config": {"gradient_clipping": 1.0}}
            engine, data = started(saving_stages, **options)
            with data:
                train(engine, data, max_steps=2)
                data.save_checkpoint(folder, tag="saved")
            engine, data = started(2, **options)
            data.load_checkpoint(folder)
            found.append(next_rates(engine, data))
    return found


def test_a_wholly_frozen_stage_reports_the_rate_of_the_others_after_a_resume(tmp_path):
    assert launch(2, frozen_first_stage, tmp_path).results == [[plain_rates(COSINE, 2)] * 4] * 2


def autocast_scale(folder):
    allow_fp16()
    scales = []
    for is_resumed in (False, True):
        engine, data = started(1, config={"torch_autocast": {"enabled": True, "dtype": "float16"}})
        if is_resumed:
            data.load_checkpoint(folder)
        else:
            engine.torch_autocast_z0_gradscaler.set_growth_interval(1)
            train(engine, data, max_steps=4)
            data.save_checkpoint(folder)
        scales.append(engine.torch_autocast_z0_gradscaler.state_dict())
    return scales


def test_the_loss_scale_of_autocast_goes_on(tmp_path):
    ((saved, loaded),) = launch(1, autocast_scale, tmp_path).results
    assert loaded == saved != torch.amp.GradScaler("cpu").state_dict()


# DeepSpeed's own experts


class WithExperts(Block):
    def __init__(self, index):
        from deepspeed.moe.layer import MoE

        super().__init__(index)
        self.experts = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=2, min_capacity=0)


def with_experts(folder):
    _, data = started(1, [WithExperts(0)])
    return error_of(data.save_checkpoint, folder)


def test_experts_that_differ_by_replica_are_refused_by_name(tmp_path):
    assert ["has DeepSpeed's MoE layers" in error for error in launch(2, with_experts, tmp_path).results] == [True] * 2


# Credentials

SECRET = "a-key-that-nobody-may-read"


def with_a_secret(folder):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "comet": {"enabled": False, "api_key": SECRET}, **ZERO}
    encoded = base64.urlsafe_b64encode(json.dumps(config).encode()).decode()
    for name, given in {"dict": config, "base64": encoded}.items():
        module = deepspeed.PipelineModule([Block(0), Block(1)], 2, loss_fn=squared_error)
        engine = deepspeed.initialize(model=module, optimizer=adamw(module), config=given)[0]
        before = copy.deepcopy(engine.config)
        dpd.wrap(Rows(8), engine, **FIELDS).save_checkpoint(folder / name)
        assert engine.config == before
    return encoded


def test_no_file_of_a_checkpoint_has_a_key_from_deepspeeds_config(tmp_path):
    encoded = launch(2, with_a_secret, tmp_path).results[0]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files for text in (SECRET, encoded) if text.encode() in path.read_bytes()] == []
    stored = torch.load(tmp_path / "dict/global_step0/mp_rank_00_model_states.pt", weights_only=False)
    assert stored["ds_config"]["train_micro_batch_size_per_gpu"] == 2
