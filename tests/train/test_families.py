"""Today's families in the YAML run, against transformers and peft in one process. `--all-families` runs every one."""

import json

import pytest
import torch
from commands import ask
from harness import launch
from peft_oracle import with_adapter
from toy_corpora import write_lines
from toy_families import FAMILIES, own_class, save_family
from yaml_runs import run_config

from ds_pipeline_data.corpus import load_tokenizer

# Between them: a tower, linear attention, an auxiliary loss, and keys, values and embeddings that cross the stages.
USUAL = ["qwen3_5_moe", "gemma4"]
LR = 1e-3
STEPS, MICRO_BATCH, BATCH = 4, 2, 4
_draw = torch.Generator().manual_seed(0)
# Of different lengths, so that each micro-batch has padding, and another number of labels.
ROWS = [
    torch.randint(2, 256, (int(length),), generator=_draw) for length in torch.randint(5, 15, (32,), generator=_draw)
]
CONFIG = {
    "model": {"stages": 2, "partition": "layers"},
    "data": {"sequence_length": 16, "shuffle": False, "sources": {"rows": {"packing": "none"}}},
    "train": {"steps": STEPS, "global_batch_size": BATCH, "micro_batch_size": MICRO_BATCH, "lr": LR},
    "checkpoint": {"every": 1, "keep": None},
    "deepspeed": {"gradient_clipping": 0},
}
RUNS = {"whole": [], "lora": ["model.lora={}", "model.activation_checkpointing=true"]}


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", FAMILIES if metafunc.config.getoption("all_families") else USUAL, scope="module")


def step_loss(model, step):
    """A step's loss and its auxiliary part: transformers' for each micro-batch, weighted by its share of the labels."""
    rows = ROWS[(step - 1) * BATCH : step * BATCH]
    loss, auxiliary = 0, 0
    for start in range(0, BATCH, MICRO_BATCH):
        own = rows[start : start + MICRO_BATCH]
        labels = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-100)
        output = model(
            input_ids=labels.clamp(min=0), attention_mask=labels.ge(0).long(), labels=labels, use_cache=False
        )
        share = sum(len(row) - 1 for row in own) / sum(len(row) - 1 for row in rows)
        loss = loss + share * output.loss
        if getattr(output, "aux_loss", None) is not None:
            auxiliary += share * output.aux_loss.item() * model.config.get_text_config().router_aux_loss_coef
    return loss, auxiliary


def train_plainly(model, steps):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, betas=(0.9, 0.95), weight_decay=0)
    model.train()
    found = []
    for step in range(1, steps + 1):
        loss, auxiliary = step_loss(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append((loss.item(), auxiliary))
    return found


def assert_trained_as(outcome, model):
    expected = train_plainly(model, len(outcome.metrics))
    assert outcome.losses == pytest.approx([loss for loss, _ in expected], abs=1e-4)
    assert [line.get("aux_loss", 0) for line in outcome.metrics] == pytest.approx(
        [aux for _, aux in expected], abs=1e-5
    )


def train_and_move(root, runs):
    """Each run on two stages, and then for two more steps on two replicas."""
    outcomes = {}
    for name, overrides in runs.items():
        first = run_config(root / "run.yaml", root / name, *overrides)
        assert first.code == 0, first.log
        outcomes[name] = run_config(root / "run.yaml", root / name, *overrides, "model.stages=1", "train.steps=6")
        assert outcomes[name].code == 0, outcomes[name].log
    return outcomes


def trained(root, family, runs):
    save_family(family, root / "base")
    load_tokenizer("bytes").save_pretrained(root / "base")
    write_lines(root / "rows.jsonl", [{"input_ids": row.tolist()} for row in ROWS])
    (root / "run.yaml").write_text(json.dumps(CONFIG))
    common = [f"model.name={root}/base", f"data.sources.rows.path={root}/rows.jsonl", f"data.cache_dir={root}/cache"]
    job = launch(2, train_and_move, root, {name: [*common, *more] for name, more in runs.items()}, timeout=300)
    return job.results[0]


@pytest.fixture(scope="module")
def runs(family, tmp_path_factory):
    root = tmp_path_factory.mktemp(family)
    return root, trained(root, family, RUNS)


def load(family, folder):
    model, report = own_class(family).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def exported(capsys, run, step, *options):
    folder = run.with_name("-".join([run.name, str(step), *options]))
    ask(capsys, "export", run, folder, "--tag", f"global_step{step}", *options)
    return folder


def first_adapter(capsys, base, run):
    """The adapter as a run began with it. While B is zero, A gets no gradient, so the first step changes only B."""
    model = with_adapter(base, exported(capsys, run, 1), is_trainable=True)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.zero_()
    return model


def test_the_whole_model_trains_as_in_transformers_and_goes_on_on_another_layout(family, runs):
    root, outcomes = runs
    assert outcomes["whole"].steps == [1, 2, 3, 4, 5, 6]
    assert_trained_as(outcomes["whole"], load(family, root / "base"))


def test_lora_trains_as_in_peft_and_goes_on_on_another_layout(family, runs, capsys):
    root, outcomes = runs
    assert outcomes["lora"].steps == [1, 2, 3, 4, 5, 6]
    assert_trained_as(outcomes["lora"], first_adapter(capsys, load(family, root / "base"), root / "lora"))


@pytest.mark.parametrize("kind", ["whole", "adapter", "merged"])
def test_an_export_gives_the_runs_loss_on_the_bases_own_class(family, runs, capsys, kind):
    root, outcomes = runs
    run = "whole" if kind == "whole" else "lora"
    folder = exported(capsys, root / run, STEPS, *["--merge"] * (kind == "merged"))
    base = load(family, root / "base")
    if kind == "adapter":
        model = with_adapter(base, folder)
    else:
        model = load(family, folder)
        assert model.config.architectures == base.config.architectures
        towers = {name: weight for name, weight in base.state_dict().items() if "vis" in name}
        torch.testing.assert_close({name: model.state_dict()[name] for name in towers}, towers, atol=0, rtol=0)
    assert step_loss(model.train(), STEPS + 1)[0].item() == pytest.approx(outcomes[run].losses[STEPS], abs=1e-4)


def test_the_metrics_have_the_balance_of_a_mixture_of_experts(family, runs):
    root, outcomes = runs
    has_experts = any(".experts." in name for name in load(family, root / "base").state_dict())
    for outcome in outcomes.values():
        balances = [line.get("expert_balance") for line in outcome.metrics]
        assert all(0.5 <= balance <= 1 for balance in balances) if has_experts else not any(balances)
    # Both begin from the same model, and one counts its recomputation too.
    assert outcomes["whole"].metrics[0].get("expert_balance") == outcomes["lora"].metrics[0].get("expert_balance")
