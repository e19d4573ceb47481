"""DPO and reward models on the real engine, against TRL's trainers in one process."""

import functools

import pytest
import torch.distributed as dist
from harness import launch
from toy_corpora import write_lines
from toy_pairs import DPO, LORA, REWARD, WHOLE, as_conversations, pairs, save_base, settings_in
from trl_oracle import OUR_SETTINGS, trl_run
from yaml_runs import run_config

from ds_pipeline_data.cli.export import export

CONFIGS = {"dpo": DPO, "reward": REWARD}
HELD_OUT = pairs(7, start=100)
TWO_AT_ONCE = ["train.micro_batch_size=2", "data.regroup=false"]
# By name: the objective, our overrides, and the oracle's arguments.
CASES = {
    "dpo": ("dpo", [WHOLE], {}),
    "dpo_lora": ("dpo", [LORA], {"adapter": "dpo_start"}),
    "reward": ("reward", [], {"folder": "reward_start"}),
    "reward_lora": ("reward", [LORA], {"adapter": "reward_lora_start"}),
    "ipo": (
        "dpo",
        [LORA, "objective={loss: ipo, beta: 0.5}", "model.activation_checkpointing=true", *TWO_AT_ONCE],
        {"adapter": "dpo_start", "loss_type": "ipo", "beta": 0.5},
    ),
    "dpo_with_dropout_in_its_config": ("dpo", [WHOLE, "model.name={root}/gpt2", *TWO_AT_ONCE], {"folder": "gpt2"}),
    "dpo_of_chats": (
        "dpo",
        [WHOLE, "data.sources.pairs.path={root}/chats.jsonl", "data.sequence_length=80", "model.stages=1"],
        {"records": as_conversations(pairs(40))},
    ),
    "dpo_from_a_trained_adapter": ("dpo", [WHOLE, "model.adapter={root}/trained"], {"adapter": "trained"}),
    "reward_from_a_reward_model": (
        "reward",
        ["model.name={root}/reward_start", "train.pipeline_schedule=zero_bubble", *TWO_AT_ONCE],
        {"folder": "reward_start"},
    ),
}
ON_BOTH_LAYOUTS = list(CASES)[:4]
# Runs whose exports give TRL the adapters and the head that ours begin with. A rate this small changes no float.
STARTS = {
    "dpo_start": (DPO, LORA, "train.lr=1e-30"),
    "reward_start": (REWARD, "train.lr=1e-30"),
    "reward_lora_start": (REWARD, LORA, "train.lr=1e-30"),
    "trained": (DPO, LORA, "train.lr=0.02"),
}


def export_starts(root, common):
    for name, (config, *overrides) in STARTS.items():
        outcome = run_config(config, root / f"{name}_run", *common, "train.steps=1", *overrides)
        assert outcome.code == 0, outcome.log
        if dist.get_rank() == 0:
            export(str(root / f"{name}_run"), str(root / name), None)
    dist.barrier()


def train_cases(root, common, names):
    if dist.get_world_size() == 2:
        export_starts(root, common)
    outcomes = {}
    for name in names:
        objective, overrides, _ = CASES[name]
        overrides = [word.replace("{root}", str(root)) for word in overrides]
        outcomes[name] = run_config(CONFIGS[objective], root / f"{name}_{dist.get_world_size()}", *common, *overrides)
    return outcomes


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("parity")
    common = [*settings_in(root, cache), *OUR_SETTINGS, "eval.at_start=false"]
    save_base(root / "gpt2", "gpt2")
    write_lines(root / "chats.jsonl", as_conversations(pairs(40)))
    outcomes = {
        ranks: launch(ranks, train_cases, root, common, names, timeout=400).results[0]
        for ranks, names in ((2, list(CASES)), (4, ON_BOTH_LAYOUTS))
    }
    return root, outcomes


@functools.cache
def oracle(root, name):
    objective, _, arguments = CASES[name]
    arguments = {"folder": "base", "records": pairs(40), **arguments}
    for key in {"folder", "adapter"} & set(arguments):
        arguments[key] = str(root / arguments[key])
    return trl_run(objective, held_out=HELD_OUT, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [*((name, 2) for name in CASES), *((name, 4) for name in ON_BOTH_LAYOUTS)])
def test_ten_steps_and_an_evaluation_give_the_losses_and_metrics_of_trl(runs, name, ranks):
    root, outcomes = runs
    outcome = outcomes[ranks][name]
    assert outcome.code == 0, outcome.log
    steps, evaluation = oracle(root, name)
    assert abs(steps[-1]["loss"] - steps[0]["loss"]) > 0.05
    for ours, theirs in zip(
        [*outcome.metrics, outcome.metrics[-1]["eval"]["held_out"]], [*steps, evaluation], strict=True
    ):
        # Before DPO's first update every margin is 0 but for rounding, which alone would decide the accuracy.
        compared = [key for key in theirs if key != "accuracy" or abs(theirs["margin"]) > 1e-5]
        assert {key: ours[key] for key in compared} == pytest.approx({key: theirs[key] for key in compared}, abs=1e-4)
    assert [line["pairs"] for line in outcome.metrics] == [4] * 10
    is_stored = (root / f"{name}_{ranks}" / "reference").exists()
    assert is_stored == (name.startswith("dpo") and name != "dpo_lora")
