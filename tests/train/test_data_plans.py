"""In the YAML run: epochs over several sources, weights by step and by tokens, and the shares that `check` gives."""

import json
from collections import Counter

import pytest
from harness import launch
from yaml_runs import run_config

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.main import main
from ds_pipeline_data.train.config.loading import load_config

# With the bytes tokenizer, a row of `short` trains on 2 tokens and one of `long` on 14, the end token included.
ANSWERS = {"short": (10, 1), "long": (27, 13)}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    sources = {}
    for name, (count, length) in ANSWERS.items():
        records = [{"prompt": f"{number}?", "completion": "x" * length} for number in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        sources[name] = {"path": str(folder / f"{name}.jsonl"), "packing": "none"}
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    settings = {
        "output_dir": str(folder / "unused"),
        "model": {"config": {"model_type": "llama", **sizes}, "stages": 2},
        "data": {"tokenizer": "bytes", "sequence_length": 32, "sources": sources, "cache_dir": str(folder / "cache")},
        "train": {"global_batch_size": 4, "micro_batch_size": 2, "decay": "linear", "final_lr_ratio": 0},
    }
    (folder / "run.yaml").write_text(json.dumps(settings))
    return folder / "run.yaml"


EPOCHS = ["train.epochs=2", "data.sources.short.epochs=3"]
LAST_PHASE = ["train.steps=4", "data.sources.short.weight={1: 0, 4: 1}", "data.sources.long.weight={0: 2, 4: 0}"]


def all_runs(config):
    folder = config.parent
    run_config(config, folder / "moved", *EPOCHS, "train.steps=9", "train.decay=none", "train.final_lr_ratio=null")
    run_config(config, folder / "phases", *LAST_PHASE)
    edited = [
        "train.steps=8",
        "data.sources.short.weight={1: 0, 4: 1, 7: 0}",
        "data.sources.long.weight={0: 2, 4: 0, 7: 1}",
    ]
    return {
        "once": run_config(config, folder / "once", "train.epochs=1"),
        "half": run_config(config, folder / "half", "train.epochs=0.5"),
        "moved": run_config(config, folder / "moved", *EPOCHS, "model.stages=1", "train.micro_batch_size=1"),
        "phases": run_config(config, folder / "phases", *edited),
    }


@pytest.fixture(scope="module")
def runs(config):
    outcomes = launch(2, all_runs, config, timeout=300).results[0]
    assert [outcome.code for outcome in outcomes.values()] == [0] * 4, [one.log for one in outcomes.values()]
    return outcomes


def counts_of(config, name, outcome):
    state = dpd.find_checkpoint(config.parent / name / "checkpoints").data_state()
    return Counter((source, row) for step in outcome.steps for source, row, _ in dpd.rows_of_step(state, step))


def test_an_epoch_of_several_sources_has_every_row_of_each(config, runs):
    counts = counts_of(config, "once", runs["once"])
    # 37 rows fill 19 micro-batches, and those 10 steps.
    assert (len(counts), counts.total(), max(counts.values())) == (37, 40, 2)
    assert runs["half"].steps[-1] == 5


def test_epochs_of_a_source_hold_through_another_layout_and_the_rate_ends_with_them(config, runs):
    moved = runs["moved"]
    counts = counts_of(config, "moved", moved)
    wanted = Counter(
        {(name, row): 6 if name == "short" else 2 for name, (count, _) in ANSWERS.items() for row in range(count)}
    )
    assert counts >= wanted
    assert (counts - wanted).total() == 2
    assert moved.steps[-1] == 29
    assert [line["lr"] for line in moved.metrics[-2:]] == pytest.approx([1e-4 / 29, 0])


def test_weights_change_at_their_steps_and_show_finds_any_step(config, runs, capsys):
    assert [list(line["sources"]) for line in runs["phases"].metrics] == [
        [name] for name in ["long"] * 3 + ["short"] * 3 + ["long"] * 2
    ]
    for step, name in ((2, "long"), (5, "short"), (10**9, "long")):
        assert main(["show", str(config.parent / "phases"), "--step", str(step), "--json"]) == 0
        assert {row["source"] for row in json.loads(capsys.readouterr().out)["rows"]} == {name}


def shares(config, capsys, *overrides, command="check"):
    assert main([command, str(config), *overrides, "--json"]) == 0
    sources = json.loads(capsys.readouterr().out)["sources"]
    return {name: pytest.approx((one["share"], one["token_share"], one["passes"])) for name, one in sources.items()}


def test_check_gives_the_shares_of_rows_and_tokens_and_the_passes(config, capsys):
    assert shares(config, capsys, "train.steps=135") == {"short": (0.5, 0.125, 27), "long": (0.5, 0.875, 10)}
    by_tokens = shares(config, capsys, "train.steps=54", "data.weights_count=tokens", command="prepare")
    assert by_tokens == {"short": (0.875, 0.5, 18.9), "long": (0.125, 0.5, 1)}
    assert shares(config, capsys, *LAST_PHASE, command="prepare")["short"] == (0.25, 2 / 44, 0.4)
    assert shares(config, capsys, *EPOCHS, command="prepare")["short"] == (30 / 57, 60 / 438, 6)
    assert main(["prepare", str(config), "train.steps=135"]) == 0
    assert "The run goes through it 27.00 times." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.epochs=1", "data.sources.long.weight=1"], "A mixture by weights has none"),
        (["train.steps=1", "data.sources.long.weight=1", "data.sources.short.epochs=2"], "by weights or by epochs"),
        (["train.epochs=1", "data.sources.long.streaming=true"], "data.sources.long.streaming"),
        (["train.epochs=1", "data.weights_count=tokens"], "a mixture by epochs has no weights"),
        (
            ["train.steps=9", "data.sources.long.weight={5: 1}"],
            "data.sources.long.weight is {5: 1.0}, which doesn't say",
        ),
        (["train.steps=9", "data.sources.long.weight={1: -1}"], "data.sources.long.weight is"),
        (["train.steps=9", "data.sources.long.weight={1: 1, 5: 0}", "data.sources.short.weight=0"], "at step 5"),
    ],
)
def test_unclear_plans_are_refused(config, capsys, overrides, message):
    assert main(["check", str(config), *overrides]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "weight"),
    [
        ("={1: 1, 9: 0}", {1: 1, 9: 0}),
        ("=2", 2),
        ("=null", None),
        (".6=null", {1: 1}),
        (".6=3", {1: 1, 6: 3}),
        (".8=5", {1: 1, 6: 0, 8: 5}),
    ],
)
def test_an_override_replaces_the_weights_or_one_step_of_them(config, override, weight):
    key = "data.sources.short.weight"
    loaded = load_config(config, ["train.steps=9", key + "={1: 1, 6: 0}", key + override])
    assert loaded.data.sources["short"].weight == weight
