"""`data.regroup` and `model.partition: compute` in the YAML run change its speed, and not its losses."""

import json
import subprocess
import sys

import pytest
from commands import QUICKSTART, ask
from harness import ROOT, launch
from yaml_runs import SMALL, by_name, run_here

from ds_pipeline_data.train.config.errors import ConfigError
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.job.job import Job


def settings(folder):
    source = f"{{path: {folder / 'pairs.jsonl'}, prompt: q, completion: a, packing: none, validation: 0.2}}"
    return [
        f"data.sources.docs={source}",
        f"data.cache_dir={folder / 'cache'}",
        "data.sequence_length=64",
        "model.config.num_hidden_layers=4",
        "train.global_batch_size=12",
        "train.micro_batch_size=2",
        "train.decay=none",
    ]


def runs(folder):
    plain = [*settings(folder), "model.partition=parameters"]
    quick = [*settings(folder), "data.regroup=true"]
    found = {"plain": run_here(folder / "plain", *plain, "train.steps=4")}
    run_here(folder / "switched", *plain, "train.steps=2")
    found["switched"] = run_here(folder / "switched", *quick, "train.steps=4")
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    records = [{"q": f"Say {row}:", "a": "ab" * (1 + row * row % 23)} for row in range(70)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def test_both_can_be_switched_on_at_a_resume(folder, capsys):
    found = by_name(launch(4, runs, folder))
    plain, switched = found["plain"][0], found["switched"][0]
    assert (plain.code, switched.code) == (0, 0), switched.log
    assert "data.regroup was False, and is now True" in switched.log
    assert switched.losses == pytest.approx(plain.losses, abs=1e-5)
    assert switched.metrics[-1]["eval"]["docs"] == pytest.approx(plain.metrics[-1]["eval"]["docs"], rel=1e-5)
    for before, after in zip(plain.metrics[2:], switched.metrics[2:], strict=True):
        assert after["data_digest"] == before["data_digest"]
        assert after["padding_share"] < before["padding_share"] / 2
    shown = [ask(capsys, "show", folder / name, "--step", 4) for name in ("plain", "switched")]
    assert shown[0] == {**shown[1], "loss": pytest.approx(shown[1]["loss"])}


def test_check_shows_the_stages(folder, capsys):
    overrides = [*SMALL, *settings(folder), "data.regroup=true", "model.config.tie_word_embeddings=false"]
    facts = {
        how: ask(capsys, "check", QUICKSTART, *overrides, f"model.partition={how}", "--steps", 1)
        for how in ("layers", "compute")
    }
    for found in facts.values():
        first, last = found["stages"]
        assert (first["first_layer"], first["last_layer"] + 1, last["last_layer"]) == (0, last["first_layer"], 3)
        assert first["work_share"] + last["work_share"] == pytest.approx(1)
        assert first["weight_bytes"] + last["weight_bytes"] == 4 * found["model"]["parameters"]
        assert last["training_bytes"] == 4 * last["weight_bytes"]
    slowest = {how: max(stage["work_share"] for stage in found["stages"]) for how, found in facts.items()}
    assert slowest["compute"] < slowest["layers"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data.regroup=true", r"data.regroup is True. No rows differ in length.*packing: none"),
        ("data.pad_multiple=8", "nothing is padded"),
    ],
)
def test_regrouping_or_padding_rows_of_one_length_is_refused(key, message):
    with pytest.raises(ConfigError, match=message):
        load_config(QUICKSTART, [key, "data.sources.docs.packing=concatenate"])
    # Without a packing, the records and the model decide.
    with pytest.raises(ConfigError, match=message):
        Job(load_config(QUICKSTART, [key])).import_code()


def test_status_answers_without_importing_torch():
    run = ROOT / "tests/stored/format-1/run/mixed"
    code = f"""
import sys
from ds_pipeline_data.cli.main import main
assert main(["status", {str(run)!r}, "--verify"]) == 0
assert "torch" not in sys.modules
"""
    assert (
        "global_step5"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout
    )
