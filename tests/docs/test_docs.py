"""The documentation's examples run, and its tables are complete."""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shlex

import key_reference
import numpy as np
import pytest
import torch
import webdataset as wds
from harness import ROOT, launch
from manual import PAGES, examples, headings, page, section
from shell import finished
from torch.utils.data import DataLoader
from toy_models import saved_model
from toy_text import language_model, ragged_rows
from toys import Rows, StatefulRowStream, make_engine, sample
from user_factories import token_dataset

import ds_pipeline_data as dpd
from ds_pipeline_data import corpus, models
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder

LIBRARY_RECIPES = examples("sources.md", "LitData, Streaming and Grain")
(OWN_STREAM,) = examples("sources.md", "Write a stream that resumes")
RECIPES = [code for code in examples("sources.md") if code not in (*LIBRARY_RECIPES, OWN_STREAM)]


def test_only_these_pages_have_examples():
    """A new example needs a test that runs it. Those that aren't run here have the test's file beside them."""
    assert {path.name: len(examples(path.name)) for path in PAGES if examples(path.name)} == {
        "README.md": 1,
        "adapters.md": 1,
        "api.md": 1,
        "architecture.md": 1,
        "checkpoints.md": 1,  # checkpoint/test_adopting.py
        "evaluation.md": 3,  # feed/test_metrics.py
        "models.md": 2,  # models/test_stored_weights.py and train/test_added_tokens.py
        "objectives.md": 2,  # train/test_own_objectives.py
        "randomness.md": 2,  # sources/test_held_generators.py
        "sources.md": 21,  # for three of them, sources/test_libraries.py
        "speed.md": 1,
        "text.md": 1,
        "tutorial.md": 3,  # docs/test_tutorial.py
        "yaml-run.md": 1,
    }


def recipes(folder, resuming):
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    found = []
    for number, code in enumerate(RECIPES):
        engine = make_engine(
            2,
            loss_fn=lambda output, labels: (output - labels.clamp(0)).square().mean(),
            dynamic_shape="dynamic_engine" in code,
        )
        given = {"dataset": Rows(20, noisy=True), "stream": StatefulRowStream(range(20)), "weights": range(1, 21)}
        given.update(dynamic_engine=engine, steps=[next(iter(DataLoader(Rows(rows), rows))) for rows in (8, 16, 12)])
        given.update(
            files=str(folder / "*.jsonl"), tars=sorted(map(str, folder.glob("*.tar"))), token_prefix=folder / "tokens"
        )
        exec(code, scope := {"dpd": dpd, "torch": torch, "DataLoader": DataLoader, "engine": engine, **given})
        if "data" not in scope:
            found.append(scope["report"].steps)
            continue
        with scope["data"] as data:
            if not resuming:
                engine.train_batch(data), engine.train_batch(data)
                data.save_checkpoint(folder / str(number))
            else:
                data.load_checkpoint(folder / str(number))
            found.append([engine.train_batch(data).item() for _ in data.steps(max_steps=5)])
    return found


def test_every_recipe_trains_and_resumes(tmp_path):
    for file in range(4):
        rows = [{name: sample(row)[name].numpy() for name in "xy"} for row in range(file, 32, 4)]
        (tmp_path / f"{file}.jsonl").write_text(
            "".join(json.dumps(row, default=np.ndarray.tolist) + "\n" for row in rows)
        )
        with wds.TarWriter(str(tmp_path / f"{file}.tar")) as tar:
            for key, row in enumerate(rows):
                tar.write({"__key__": str(key), "x.npy": row["x"], "y.npy": row["y"]})
    with corpus.TokenFileWriter(tmp_path / "tokens", 10) as writer:
        writer.add(np.arange(180) % 7)
    whole, resumed = (launch(4, recipes, tmp_path, resuming).results for resuming in (False, True))
    assert resumed == whole
    assert len(whole[0]) == 17


def loops(folder):
    import deepspeed

    os.chdir(folder)
    shared = {
        "dpd": dpd,
        "torch": torch,
        "DataLoader": DataLoader,
        "deepspeed": deepspeed,
        "PipelineModule": deepspeed.pipe.PipelineModule,
    }
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(examples("README.md")[0], readme := {})
    (folder / f"printed by {torch.distributed.get_rank()}").write_text(printed.getvalue())

    rows = [{"input_ids": row["ids"], "labels": row["labels"]} for row in ragged_rows(12)]
    given = {"layers": language_model(), "uneven_rows": rows[:9], "held_out_rows": rows[9:]}
    exec(examples("api.md")[0], scope := {**shared, **given, "config": {"train_micro_batch_size_per_gpu": 2}})

    given = {"base": str(folder / "base"), "rows": token_dataset()}
    exec(examples("adapters.md")[0], {**shared, **given})

    given = {"base": str(folder / "base"), "loader": DataLoader(rows, batch_size=2)}
    exec(examples("speed.md")[0], {**shared, **given})

    if torch.distributed.get_rank() == 0:
        (folder / "my_code.py").write_text(examples("yaml-run.md")[0])
        (folder / "run.yaml").write_text(examples("yaml-run.md", language="yaml")[0])
    torch.distributed.barrier()
    assert main(["run.yaml"]) == 0
    return readme["engine"].global_steps, scope["result"].samples, [found.row for found in scope["rows"]]


def test_the_loops_in_the_readme_and_the_api_and_the_examples_of_adapters_and_factories_run(tmp_path):
    saved_model("llama", tmp_path / "base")
    assert launch(2, loops, tmp_path).results == [(12, 3, [4, 5])] * 2
    assert [dpd.find_checkpoint(tmp_path / "runs" / name).step for name in ("a", "text")] == [12, 9]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    assert RunFolder(tmp_path / "runs/points").best()[1].value > 0.9

    printed = [(tmp_path / f"printed by {rank}").read_text() for rank in range(2)]
    losses, of_rank_1 = (re.findall(r"^step (\d+): loss (\S+)$", text, re.MULTILINE) for text in printed)
    assert ([int(step) for step, _ in losses], of_rank_1) == (list(range(1, 13)), [])
    assert float(losses[-1][1]) < float(losses[0][1])


def test_the_commands_in_the_readme_work_as_typed(tmp_path, environment):
    commands = re.findall(r"^    (ds-pipeline-data .*)", page("README.md"), re.MULTILINE)
    printed = [finished(shlex.split(command, comments=True), environment, cwd=tmp_path) for command in commands]
    *_, status, shown, _ = printed
    assert "global_step60" in status
    assert "Step 20: 12 rows" in shown
    assert (tmp_path / "my-model/model.safetensors").exists()


@pytest.mark.parametrize("code", [OWN_STREAM, *examples("architecture.md")], ids=["stream", "cursor"])
def test_the_new_sources_do_what_their_page_asserts(code, caplog):
    assert "assert " in code
    exec(code, {})
    assert "Replayed" not in caplog.text


def test_the_example_of_a_corpus_does_what_it_asserts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = examples("text.md")
    exec(code, {})


def test_the_page_on_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", page("architecture.md"))
    assert len(named) > 10
    assert [
        name for name in named if not (ROOT / name).exists() and not (ROOT / "ds_pipeline_data" / name).exists()
    ] == []


def vision_language(folder, steps):
    from examples import vision_language

    return vision_language.main(["--steps", str(steps), "--output", str(folder)])


def test_the_vision_language_script_learns_and_resumes(tmp_path):
    whole = launch(2, vision_language, tmp_path / "whole", 12).results[0]
    assert [
        loss for steps in (5, 12) for loss in launch(2, vision_language, tmp_path / "run", steps).results[0]
    ] == whole
    assert whole[-1] < whole[0] / 2


def test_every_public_name_and_option_is_documented():
    members = [name for name in vars(dpd.PipelineData) if not name.startswith("_")]
    options = [*inspect.signature(dpd.wrap).parameters, *(field.name for field in dataclasses.fields(dpd.Step))]
    names = [*dpd.__all__, *corpus.__all__, *models.__all__, *members, *options]
    assert [name for name in names if not re.search(rf"[`(, ]{name}[`(,]", page("api.md"))] == []
    assert {p.kind for p in list(inspect.signature(dpd.wrap).parameters.values())[2:]} == {
        inspect.Parameter.KEYWORD_ONLY
    }


def outline(parameters):
    return [(parameter.name, parameter.kind, parameter.default is parameter.empty) for parameter in parameters]


def test_every_signature_in_the_api_is_the_codes():
    known = {**vars(dpd.PipelineData), **vars(corpus), **vars(models), **vars(dpd)}
    signatures = re.findall(r"(?:^## |^\| |`, )`(\w+)\((.*?)\)`", page("api.md"), re.MULTILINE)
    assert len(signatures) > 25
    for name, written in signatures:
        # `wrap` has a table of its options, and the others are a Checkpoint's methods.
        if name in ("wrap", "problem", "verify", "data_state"):
            continue
        documented = inspect.signature(eval(f"lambda {written}: None", {"torch": torch})).parameters.values()
        real = [found for found in inspect.signature(known[name]).parameters.values() if found.name != "self"]
        assert outline(documented) == outline(real), name


def test_the_reference_of_keys_is_what_the_schema_gives():
    assert key_reference.PAGE.read_text() == key_reference.reference(), "Run scripts/key_reference.py."


def test_every_shipped_config_is_documented():
    assert [path.name for path in ROOT.glob("configs/*.yaml") if f"`{path.name}`" not in page("yaml-run.md")] == []


def test_troubleshooting_quotes_messages_that_exist():
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in ROOT.glob("ds_pipeline_data/**/*.py")))
    cells = re.findall(r"^\| (`.*?) \|", section("troubleshooting.md", "From the library"), re.MULTILINE)
    assert len(cells) > 20
    assert [quoted for quoted in re.findall(r"`(.*?)`", " ".join(cells)) if quoted not in source] == []


def anchors(path):
    """Return the anchor that GitHub gives each heading of a page."""
    return {re.sub(r"[^\w -]", "", match["title"]).lower().replace(" ", "-") for match in headings(path.read_text())}


def links(path):
    """Yield the file and the anchor, which may be empty, that each link of a page leads to."""
    for link in re.findall(r"\]\(([^)]+)\)", path.read_text()):
        file, _, anchor = link.partition("#")
        yield (path.parent / file).resolve() if file else path, anchor


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    assert [file for file, _ in links(path) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(path) if anchor and anchor not in anchors(file)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {path.resolve() for path in others} <= {file for file, _ in links(readme)}


def test_the_code_names_only_pages_that_exist():
    patterns = ["ds_pipeline_data/**/*.py", "scripts/**/*.py", "scripts/*.s*", "tests/**/*.py", "pyproject.toml"]
    text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    assert [name for name in re.findall(r"\bdocs/[\w/-]+\.md", text) if not (ROOT / name).exists()] == []
