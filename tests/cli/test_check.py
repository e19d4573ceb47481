"""The `check` command."""

import pytest
import yaml
from commands import QUICKSTART, ask
from harness import ROOT
from toy_corpora import sums, write_lines
from toy_families import save_family
from toy_models import saved_model
from toy_pairs import pairs

from ds_pipeline_data.cli.main import main as command


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return f"data.cache_dir={tmp_path_factory.mktemp('cache')}"


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("configs/*.yaml") if "vision" not in path.name))
def test_check_passes_every_config_of_text(name, cache, tmp_path, capsys):
    text = (ROOT / "configs" / name).read_text()
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    records = [
        {**pair, "text": str(pair), "messages": [{**messages[0], "content": str(pair)}, messages[1]]}
        for pair in sums(4000)
    ]
    takes_pairs = "objective" in yaml.safe_load(text)
    path = write_lines(tmp_path / "data.jsonl", pairs(4000) if takes_pairs else records)
    source = next(reversed(yaml.safe_load(text)["data"]["sources"]))
    overrides = [
        cache,
        "output_dir=unused",
        "data.tokenizer=bytes",
        "data.sequence_length=128",
        f"data.sources.{source}.path={path}",
    ]
    if not takes_pairs and not {"prompt", "messages"} & set(yaml.safe_load(text)["data"]["sources"][source]):
        overrides.append(f"data.sources.{source}.shape=text")
    if "  name:" in text:
        save, family = (save_family, "qwen3_moe") if "experts" in name else (saved_model, "llama")
        save(family, tmp_path / "base")
        # The small model has too few layers for a large one's stages.
        overrides += [f"model.name={tmp_path / 'base'}", "model.stages=2"]
    found = ask(capsys, "check", ROOT / "configs" / name, "--steps", 1, *overrides)
    assert found["resume"]["exact"]
    assert found["batch"]["inputs.0"]["field"] == "input_ids"
    assert sum(source["share"] for source in found["sources"].values()) == 1
    assert ask(capsys, "prepare", ROOT / "configs" / name, *overrides)["sources"] == found["sources"]


def test_check_takes_a_loader_and_its_exit_codes_tell_config_from_data(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_loaders.py").write_text(
        "import os, torch, toys\n"
        "def good(): return torch.utils.data.DataLoader(toys.Rows(40, True), 4, shuffle=True)\n"
        "def bad(): return toys.Rows(40, first=int.from_bytes(os.urandom(4)))\n"
    )
    found = ask(capsys, "check", "my_loaders:good", "inputs=[x,row]", "labels=y")
    assert (found["steps_per_epoch"], found["batch"]["labels"]) == (10, {"field": "y", "value": "float32[4, 6]"})
    assert command(["check", "my_loaders:good", "inputs=x"]) == 0
    assert "A resume is exact" in capsys.readouterr().out
    assert "Say which is which" in ask(capsys, "check", "my_loaders:good", code=1)["error"]
    assert "differs" in ask(capsys, "check", "my_loaders:bad", "inputs=row", code=1)["error"]
    assert "module:function" in ask(capsys, "check", "my_loaders:absent", code=2)["error"]
    assert "train.steps" in ask(capsys, "check", QUICKSTART, "train.stepz=1", code=2)["error"]
    assert "4 decoder layers" in ask(capsys, "check", QUICKSTART, "model.stages=8", code=1)["error"]
