"""The documentation's examples run, and its tables are complete."""

import dataclasses
import inspect
import json
import os
import re

import key_reference
import numpy as np
import pytest
import torch
import webdataset as wds
from harness import ROOT, launch
from torch.utils.data import DataLoader
from toy_models import saved_model
from toy_text import language_model, ragged_rows
from toys import Rows, StatefulRowStream, make_engine, sample
from user_factories import token_dataset

import ds_pipeline_data as dpd
from ds_pipeline_data import corpus, models
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run.folder import RunFolder

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return next(path for path in PAGES if path.name == name).read_text()


def examples(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def test_only_these_pages_have_examples():
    assert {path.name for path in PAGES if examples(path.name)} == {
        "README.md",
        "api.md",
        "evaluation.md",
        "sources.md",
        "randomness.md",
        "tokenizers.md",
        "tutorial.md",
        "adding-a-source.md",
        "libraries.md",
        "adopting.md",
        "text.md",
        "adapters.md",
        "factories.md",
        "models.md",
        "speed.md",
    }


def recipes(folder, resuming):
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    found = []
    for number, code in enumerate(examples("sources.md")):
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
    assert len(whole[0]) == 14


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
    exec(examples("README.md")[0], readme := {})

    rows = [{"input_ids": row["ids"], "labels": row["labels"]} for row in ragged_rows(12)]
    given = {"layers": language_model(), "uneven_rows": rows[:9], "held_out_rows": rows[9:]}
    exec(examples("api.md")[0], scope := {**shared, **given, "config": {"train_micro_batch_size_per_gpu": 2}})

    given = {"base": str(folder / "base"), "rows": token_dataset()}
    exec(examples("adapters.md")[0], {**shared, **given})

    given = {"base": str(folder / "base"), "loader": DataLoader(rows, batch_size=2)}
    exec(examples("speed.md")[0], {**shared, **given})

    if torch.distributed.get_rank() == 0:
        (folder / "my_code.py").write_text(examples("factories.md")[0])
        (folder / "run.yaml").write_text(re.search(r"```yaml\n(.*?)```", page("factories.md"), re.DOTALL)[1])
    torch.distributed.barrier()
    assert main(["run.yaml"]) == 0
    return readme["engine"].global_steps, scope["result"].samples, [found.row for found in scope["rows"]]


def test_the_loops_in_the_readme_and_the_api_and_the_examples_of_adapters_and_factories_run(tmp_path):
    saved_model("llama", tmp_path / "base")
    assert launch(2, loops, tmp_path).results == [(12, 3, [4, 5])] * 2
    assert [dpd.find_checkpoint(tmp_path / "runs" / name).step for name in ("a", "text")] == [12, 9]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    assert RunFolder(tmp_path / "runs/points").best()[1].value > 0.9


@pytest.mark.parametrize("number", range(len(examples("adding-a-source.md"))))
def test_the_new_sources_do_what_their_page_asserts(number, caplog):
    code = examples("adding-a-source.md")[number]
    assert "assert " in code
    exec(code, {})
    assert "Replayed" not in caplog.text


def test_the_example_of_a_corpus_does_what_it_asserts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = examples("text.md")
    exec(code, {})


def test_the_page_on_new_sources_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", page("adding-a-source.md") + page("architecture.md"))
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
    assert [path.name for path in ROOT.glob("configs/*.yaml") if f"`{path.name}`" not in page("yaml.md")] == []


def test_troubleshooting_quotes_messages_that_exist():
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in ROOT.glob("ds_pipeline_data/**/*.py")))
    ours = page("troubleshooting.md").split("## From")[1]
    assert [quoted for quoted in re.findall(r"^\| `(.*?)`", ours, re.MULTILINE) if quoted not in source] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    assert [link for link in re.findall(r"\]\(([^)#]+)", path.read_text()) if not (path.parent / link).exists()] == []
