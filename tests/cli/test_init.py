"""The `init` command."""

import pytest
import yaml
from commands import ask
from harness import ROOT

NAMES = sorted(path.stem for path in ROOT.glob("configs/*.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_init_writes_each_shipped_config_with_paths_that_exist(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ask(capsys, "init", name)
    written = (tmp_path / f"{name}.yaml").read_text()
    assert yaml.safe_load(written) == yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    assert "configs/" not in written
    assert (tmp_path / "hostfile").exists() == (name == "multi_node")


def test_init_lists_the_configs_and_never_overwrites(tmp_path, capsys):
    assert list(ask(capsys, "init")["configs"]) == NAMES
    assert "The nearest is qlora" in ask(capsys, "init", "q_lora", tmp_path, code=2)["error"]
    assert ask(capsys, "init", "lora", tmp_path)["needs"] == ["data.sources.pairs.path"]
    (tmp_path / "lora.yaml").write_text("mine")
    assert "never overwrites" in ask(capsys, "init", "lora", tmp_path, code=1)["error"]
    assert (tmp_path / "lora.yaml").read_text() == "mine"
