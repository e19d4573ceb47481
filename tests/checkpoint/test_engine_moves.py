"""The engine's state moves to any layout."""

import itertools

import psutil
import pytest
import torch
from harness import launch
from torch import nn
from toys import FIELDS, WIDTH, Block, Rows, error_of, losses, make_engine, train

import ds_pipeline_data as dpd
from ds_pipeline_data.engines import upstream

CASES = [
    *itertools.product([0, 1], ["fp32", "bf16"], ["adamw"]),
    (0, "fp32", "sgd"),
    (1, "bf16 with fp32 gradients", "sgd"),
]


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(Block(9).linear.weight.data + torch.eye(WIDTH))

    def forward(self, inputs):
        return inputs[0].to(self.weight.dtype) @ self.weight


def tied_model():
    from deepspeed.pipe import TiedLayerSpec

    blocks = [Block(index) for index in range(6)]
    blocks[2].linear.bias.requires_grad = False
    return [
        TiedLayerSpec("table", Table),
        *blocks,
        TiedLayerSpec("table", Table, forward_fn=lambda table, x: x @ table.weight.T),
    ]


def grouped(kind, uneven):
    def make(module):
        named = dict(module.named_parameters())
        # With a group that only one stage has, the others' numbers differ by stage. ZeRO can't train so.
        apart = [named.pop(name) for name in list(named) if uneven and name.startswith("4.")]
        groups = [
            {"params": apart, "lr": 0.02},
            {"params": [p for p in named.values() if p.ndim == 2], "weight_decay": 0.1},
            {"params": [p for p in named.values() if p.ndim == 1], "lr": 0.003, "weight_decay": 0},
        ]
        groups = [group for group in groups if group["params"]]
        return torch.optim.AdamW(groups, lr=0.01) if kind == "adamw" else torch.optim.SGD(groups, lr=0.01, momentum=0.9)

    return make


def warm_then_decay(optimizer):
    schedulers = torch.optim.lr_scheduler
    return schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 0.1), schedulers.CosineAnnealingLR(optimizer, 20)], [5]
    )


def build(stages, zero, precision, kind, **options):
    config = {"zero_optimization": {"stage": zero}, "bf16": {"enabled": precision != "fp32"}}
    if "gradients" in precision:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    per_step = 6 * stages // torch.distributed.get_world_size()
    options = {
        "layers": tied_model(),
        "optimizer": grouped(kind, (zero, kind) == (0, "sgd")),
        "scheduler": warm_then_decay,
        **options,
    }
    engine = make_engine(stages, 2, per_step, config=config, **options)
    return engine, dpd.wrap(Rows(50, noisy=True), engine, **FIELDS, seed=0)


def by_name(engine):
    """Through DeepSpeed's own accessors, which share no code with the loading under test."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    flat, found = engine.optimizer is not engine.basic_optimizer, {}
    keys = ["momentum_buffer"] if isinstance(engine.basic_optimizer, torch.optim.SGD) else ["exp_avg", "exp_avg_sq"]
    for name, parameter in engine.module.named_parameters():
        entry = found[name] = {"weight": parameter.detach().clone()}
        if parameter.requires_grad:
            entry["master"] = safe_get_full_fp32_param(parameter) if flat else entry["weight"]
            for key in keys:
                entry[key] = (
                    safe_get_full_optimizer_state(parameter, key) if flat else engine.optimizer.state[parameter][key]
                ).clone()
    found["counters"] = {
        name: torch.tensor(getattr(engine, name)) for name in ("global_steps", "global_samples", "skipped_steps")
    }
    return found


def every_case(stages, source, destination, swap_zero=False):
    """Loads from `source`, or trains 3 steps; saves to `destination`; then trains 10 more."""
    results = {}
    for number, (zero, precision, kind) in enumerate(CASES):
        swapped = swap_zero and kind == "adamw"
        engine, data = build(stages, 1 - zero if swapped else zero, precision, kind)
        if source is None:
            train(engine, data, max_steps=3)
            engine.skipped_steps = 2
            if zero:
                # In training, ZeRO links its accessors to the first group's state alone.
                upstream.relink_optimizer_state(engine.optimizer)
        else:
            data.load_checkpoint(source / str(number))
        state = by_name(engine)
        data.save_checkpoint(destination / str(number))
        results[zero, precision, kind] = state, losses(train(engine, data, max_steps=13))
    return results


def joined(job):
    return {
        case: (
            {name: held for result in job.results for name, held in result[case][0].items()},
            job.results[0][case][1],
        )
        for case in CASES
    }


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origin")
    return folder, joined(launch(4, every_case, 2, None, folder))


@pytest.mark.parametrize(
    ("stages", "replicas", "swap_zero"),
    [(4, 1, False), (3, 1, False), (2, 1, False), (1, 2, False), (1, 3, False), (3, 2, True)],
)
def test_from_2x2_to_another_layout_and_back(tmp_path, origin, stages, replicas, swap_zero):
    folder, expected = origin
    there = launch(stages * replicas, every_case, stages, folder, tmp_path / "there", swap_zero)
    back = launch(4, every_case, 2, tmp_path / "there", tmp_path / "back")
    for case, (state, next_losses) in expected.items():
        moved, returned = joined(there)[case], joined(back)[case]
        torch.testing.assert_close(moved[0], state, atol=0, rtol=0, msg=lambda text, case=case: f"{case}: {text}")
        torch.testing.assert_close(returned[0], state, atol=0, rtol=0)
        assert moved[1] == pytest.approx(next_losses, abs=1e-5 if case[1] == "fp32" else 0.05), case
        assert returned[1] == next_losses, case
    assert there.log.count("Moved from 2 stages x 2 replicas to") == len(CASES)
    assert "Not carried over: dropout's random stream." in there.log
    assert ("ZeRO-0 to ZeRO-1" in there.log) == swap_zero


def test_the_same_layout_stays_bit_equal(tmp_path, origin):
    job = launch(4, every_case, 2, origin[0], tmp_path)
    torch.testing.assert_close(joined(job), origin[1], atol=0, rtol=0)
    assert "Moved" not in job.log


def equal_layers(stages, folder, per_step=2, partition="uniform"):
    engine = make_engine(
        stages, per_step=per_step, layers=[Block(index) for index in range(6)], partition_method=partition
    )
    data = dpd.wrap(Rows(50), engine, **FIELDS, seed=0)
    if data.load_checkpoint(folder, missing_ok=True) is None:
        train(engine, data, max_steps=3)
        data.save_checkpoint(folder)
    return by_name(engine)


def test_equal_layers_from_2_stages_to_3_each_get_their_own_adam_state(tmp_path):
    jobs = launch(2, equal_layers, 2, tmp_path), launch(3, equal_layers, 3, tmp_path, per_step=3)
    before, after = ({name: held for result in job.results for name, held in result.items()} for job in jobs)
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert not torch.equal(after["0.linear.weight"]["exp_avg"], after["4.linear.weight"]["exp_avg"])
    assert (
        "a global batch of 4 to 6. Not carried over: dropout's random stream and the grouping of samples into steps"
        in jobs[1].log
    )


def adafactor(module):
    return torch.optim.Adafactor(module.parameters())


def refusals(folder):
    def saved(name, stages=2, **options):
        engine = make_engine(stages, **options)
        data = dpd.wrap(Rows(50), engine, **FIELDS, seed=0)
        train(engine, data, max_steps=2)
        data.save_checkpoint(folder / name)
        return losses(train(engine, data, max_steps=4))

    def attempt(name, stages, load=None, **options):
        engine = make_engine(stages, **options)
        data = dpd.wrap(Rows(50), engine, **FIELDS)
        before = [parameter.clone() for parameter in engine.module.parameters()]
        if (error := error_of(data.load_checkpoint, folder / name, **(load or {}))) is None:
            return losses(train(engine, data, max_steps=4))
        assert all(map(torch.equal, before, engine.module.parameters()))
        assert data.state_dict()["step"] == engine.global_steps == 0
        return error

    foreign = {"optimizer": lambda module: torch.optim.AdamW([*module.parameters(), nn.Parameter(torch.ones(1))])}
    wide = [*map(Block, range(3)), nn.Sequential(nn.Linear(WIDTH, WIDTH))]
    frozen = [Block(index).requires_grad_(index % 2 == 0) for index in range(4)]
    expected = {
        "plain": saved("plain"),
        "factored": saved("factored", optimizer=adafactor),
        "foreign": saved("foreign", **foreign),
    }
    saved(
        "frozen",
        layers=frozen,
        optimizer=lambda module: torch.optim.AdamW(p for p in module.parameters() if p.requires_grad),
    )
    return expected, {
        "factored, same layout": attempt("factored", 2, optimizer=adafactor),
        "factored, moved": attempt("factored", 1, optimizer=adafactor, per_step=1),
        "factored, cut up": attempt("factored", 2, optimizer=adafactor, config={"zero_optimization": {"stage": 1}}),
        "factored, afresh": attempt("factored", 1, {"load_optimizer_states": False}, optimizer=adafactor, per_step=1),
        "module only": attempt("plain", 1, {"load_module_only": True}, per_step=1),
        "foreign, same layout": attempt("foreign", 2, **foreign),
        "foreign, moved": attempt("foreign", 1, **foreign),
        "tensor": attempt("plain", 1, tensor_ranks=2),
        "optimizer": attempt("plain", 2, optimizer=adafactor),
        "scheduler": attempt("plain", 2, scheduler=warm_then_decay),
        "layers": attempt("plain", 2, layers=[*map(Block, range(6))]),
        "names": attempt("plain", 2, layers=wide),
        "thawed": attempt("frozen", 2),
    }


def test_what_cannot_move_is_refused_by_name_before_anything_is_loaded(tmp_path):
    for expected, found in launch(2, refusals, tmp_path).results:
        assert found["factored, same layout"] == expected["factored"]
        assert found["foreign, same layout"] == expected["foreign"]
        assert found["factored, moved"] == pytest.approx(expected["factored"], abs=1e-6)
        assert "Adafactor keeps 'row_var'" in found["factored, cut up"]
        assert found["factored, afresh"][0] == pytest.approx(expected["factored"][0], abs=1e-6)
        assert found["module only"][0] == pytest.approx(expected["plain"][0], abs=1e-6)
        assert "parameters outside the stage" in found["foreign, moved"]
        assert "tensor-parallel degree of 1, and this job has 2" in found["tensor"]
        assert "optimizer AdamW, and this engine has Adafactor" in found["optimizer"]
        assert "scheduler None, and this engine has SequentialLR" in found["scheduler"]
        assert "4 layers and this one 6" in found["layers"]
        assert "3.0.weight" in found["names"]
        assert "1.linear.weight is trained now" in found["thawed"]


def odd_ties(stages, folder):
    """DeepSpeed's own files hold neither copy of a module that is only ever called through a forward_fn."""
    from deepspeed.pipe import TiedLayerSpec

    def tie():
        return TiedLayerSpec("both", Block, 7, forward_fn=lambda block, x: block(x), tied_weight_attr="linear.weight")

    engine = make_engine(stages, layers=[tie(), Block(1), Block(2), tie()], config={"zero_optimization": {"stage": 1}})
    data = dpd.wrap(Rows(50), engine, **FIELDS, seed=0)
    if data.load_checkpoint(folder, missing_ok=True) is None:
        train(engine, data, max_steps=3)
        engine.optimizer.loss_scaler.cur_scale = 4.0
        data.save_checkpoint(folder)
    return engine.optimizer.loss_scaler.cur_scale, engine.module.tied_modules.state_dict()


def test_tied_modules_that_deepspeed_leaves_out_and_the_loss_scale_are_restored(tmp_path):
    before, after = launch(2, odd_ties, 2, tmp_path).results, launch(4, odd_ties, 4, tmp_path).results
    torch.testing.assert_close([after[0], after[3]], before, atol=0, rtol=0)
    assert not torch.equal(before[0][1]["both.linear.bias"], before[1][1]["both.linear.bias"])


SIDE = 1024


def large(stages, folder, zero):
    from deepspeed.pipe import LayerSpec

    layers = [LayerSpec(nn.Linear, SIDE, SIDE) for _ in range(24)]
    engine = make_engine(
        stages, 1, 1, layers=layers, config={"zero_optimization": {"stage": zero, "reduce_bucket_size": 2**20}}
    )
    data = dpd.wrap(torch.utils.data.TensorDataset(*torch.ones(2, 8, SIDE)), engine)
    if not (folder / "ours").exists():
        engine.train_batch(data)
        data.save_checkpoint(folder / "ours")
        return engine.save_checkpoint(folder / "theirs")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    before = psutil.Process().memory_info().rss
    data.load_checkpoint(folder / "ours")
    with open("/proc/self/status") as file:
        peak = next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) * 1024
    return peak - before


@pytest.mark.parametrize("zero", [0, 1])
def test_a_checkpoint_is_no_larger_than_deepspeeds_and_a_rank_reads_only_its_share(tmp_path, zero):
    launch(2, large, 1, tmp_path, zero)
    ours, theirs = (sum(path.stat().st_size for path in (tmp_path / name).rglob("*")) for name in ("ours", "theirs"))
    assert ours <= 1.01 * theirs
    adam_state_of_a_stage = 6 * SIDE * SIDE * 4 * 2
    # The whole model's would be 4 times that. The rest is the 32 MB window on the file.
    assert max(launch(4, large, 4, tmp_path, zero).results) < adam_state_of_a_stage + 56 * 2**20
