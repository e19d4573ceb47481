"""What a run stores of its settings, and that it goes on only with the tokenizer and the model that it had."""

import json
import os
import shutil
from unittest import mock

import pytest
from commands import QUICKSTART, ask
from harness import launch
from tokenizers import Tokenizer, models, pre_tokenizers
from toy_corpora import write_lines
from toy_models import saved_model
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from yaml_runs import run_config

from ds_pipeline_data.train.config.changes import changes_between
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.config.settings import settings_of

WORDS = ["<|end_of_text|>", "<unk>", *"abcdefgh"]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
SECRETS = {"PGPASSWORD": "from-the-environment", "API_KEY": "typed-in-capitals", "sas_token": "typed-signature"}
CONFIG = """
output_dir: unused
model: {name: ROOT/base}
data:
  sequence_length: 8
  cache_dir: ROOT/cache
  end_token: <|end_of_text|>
  sources: {text: {path: ROOT/text.jsonl}}
train: {steps: 2, global_batch_size: 2}
"""
WITH_SECRETS = """
output_dir: unused
model: {name: ROOT/base}
data:
  sources:
    rows:
      factory: secretive:rows
      arguments:
        dsn: postgres://user:${oc.env:PGPASSWORD}@host/db
        again: at ${.dsn}
        API_KEY: typed-in-capitals
        storage: {sas_token: typed-signature}
        eos_token: kept
train: {steps: 2, global_batch_size: 2}
deepspeed: {comet: {enabled: false, workspace: "${oc.env:PGPASSWORD}"}}
"""
FACTORY = """
from user_factories import token_dataset

def rows(dsn, again, API_KEY, storage, eos_token):
    assert (dsn, again, eos_token) == ("postgres://user:from-the-environment@host/db", f"at {dsn}", "kept")
    return token_dataset()
"""


def save_tokenizer(folder, words):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=WORDS[0], chat_template=TEMPLATE).save_pretrained(
        folder
    )


def write_text(root, changed=()):
    records = [[*f"{number:02}".translate(str.maketrans("0123456789", "abcdefghab")), *"abcde"] for number in range(64)]
    for row in changed:
        records[row][-1] = "h"
    write_lines(root / "text.jsonl", [{"text": " ".join(words)} for words in records])


def all_runs(root):
    def run(folder, *overrides, config="run.yaml"):
        return run_config(root / config, root / folder, *overrides)

    with mock.patch.dict(os.environ, PGPASSWORD=SECRETS["PGPASSWORD"], EOS_TOKEN=WORDS[0]):
        found = {"first": run("run", "data.shuffle=false"), "secrets": run("secrets", config="secrets.yaml")}
        found["secrets again"] = run("secrets", "train.steps=3", config="secrets.yaml")
    found["samples"] = run("samples", "data.sources.rows.factory=user_factories:token_rows", config="list.yaml")
    clipping = "deepspeed.gradient_clipping=${oc.decode:${oc.env:CLIP}}"
    for steps, clip in [(1, "1.0"), (2, "1.0"), (3, "0.5")]:
        with mock.patch.dict(os.environ, CLIP=clip):
            found[f"clip {steps}"] = run("clip", clipping, f"train.steps={steps}")
    # Far from the next rows, which are all that the batches' digests cover.
    write_text(root, changed=range(48, 64))
    found["rewritten"] = run("run", "data.shuffle=false", "train.steps=3")
    write_text(root)
    save_tokenizer(root / "base", [*WORDS[:2], *reversed(WORDS[2:])])
    found["replaced"] = run("run", "data.shuffle=false", "train.steps=3", "checkpoint.on_mismatch=continue")
    save_tokenizer(root / "base", WORDS)
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("records")
    saved_model("llama", root / "base")
    save_tokenizer(root / "base", WORDS)
    save_tokenizer(root / "other", [*WORDS[:2], *reversed(WORDS[2:])])
    write_text(root)
    (root / "run.yaml").write_text(CONFIG.replace("ROOT", str(root)))
    (root / "secrets.yaml").write_text(WITH_SECRETS.replace("ROOT", str(root)))
    (root / "list.yaml").write_text(f"{{output_dir: unused, model: {{name: {root}/base}}, train: {{steps: 1}}}}")
    (root / "secretive.py").write_text(FACTORY)
    return root


@pytest.fixture(scope="module")
def outcomes(root):
    outcomes = launch(1, all_runs, root).results[0]
    assert outcomes["first"].code == 0, outcomes["first"].log
    return outcomes


@pytest.fixture
def base(root, outcomes, tmp_path):
    """The pretrained model's folder, which is put back after the test."""
    kept = shutil.copytree(root / "base", tmp_path / "kept")
    yield root / "base"
    shutil.copytree(kept, root / "base", dirs_exist_ok=True)


def test_a_run_folder_has_one_record_of_its_settings_and_one_copy_to_read(root, outcomes):
    names = {path.name for path in (root / "run").iterdir()}
    assert names == {"checkpoints", "launches.jsonl", "config.yaml", "metrics.jsonl"}


def test_records_that_were_rewritten_anywhere_are_refused(outcomes):
    assert (outcomes["rewritten"].code, outcomes["rewritten"].steps) == (1, [1, 2])
    assert "checkpoint.on_mismatch" in outcomes["rewritten"].log


def test_a_replaced_tokenizer_is_refused_wherever_it_meets_the_weights(root, outcomes, base, tmp_path, capsys):
    assert (outcomes["replaced"].code, outcomes["replaced"].steps) == (1, [1, 2])
    save_tokenizer(base, [*WORDS[:2], *reversed(WORDS[2:])])
    start = [root / "run.yaml", f"output_dir={tmp_path}/new", f"checkpoint.start_from={root}/run"]
    errors = [
        outcomes["replaced"].log,
        ask(capsys, "export", root / "run", tmp_path / "out", code=1)["error"],
        ask(capsys, "check", *start, code=1)["error"],
    ]
    assert all("has another vocabulary" in error for error in errors)
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_was_saved_again_elsewhere_is_the_same(root, outcomes, tmp_path, capsys):
    AutoTokenizer.from_pretrained(root / "base").save_pretrained(tmp_path / "again")
    (tmp_path / "again/tokenizer.json").write_text(json.dumps(json.loads((root / "base/tokenizer.json").read_text())))
    resume = ["prepare", root / "run.yaml", f"output_dir={root}/run", "data.shuffle=false"]
    assert ask(capsys, *resume, f"data.tokenizer={tmp_path}/again")["sources"]
    assert "data.tokenizer is" in ask(capsys, *resume, f"data.tokenizer={root}/other", code=1)["error"]


def test_show_and_export_are_told_where_files_have_moved(root, base, tmp_path, capsys):
    moved = base.rename(tmp_path / "moved")
    text = shutil.copy(root / "text.jsonl", tmp_path)
    overrides = [f"model.name={moved}", f"data.sources.text.path={text}"]
    assert ask(capsys, "show", root / "run", "--step", 1, *overrides)["verified"]
    assert "would change what" in ask(capsys, "export", root / "run", tmp_path / "out", "seed=1", code=2)["error"]
    assert ask(capsys, "export", root / "run", tmp_path / "out", overrides[0])["step"] == 2


def test_a_new_run_is_refused_a_tokenizer_that_isnt_its_pretrained_models(root, tmp_path, capsys):
    arguments = ["prepare", root / "run.yaml", f"output_dir={tmp_path}", f"data.tokenizer={root}/other"]
    assert "model.new_vocabulary=true" in ask(capsys, *arguments, code=1)["error"]
    assert ask(capsys, *arguments, "model.new_vocabulary=true")["sources"]


def test_an_edited_config_of_the_pretrained_model_is_refused(root, base, tmp_path, capsys):
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps({**settings, "transformers_version": "5.99.0"}))
    resume = ["prepare", root / "run.yaml", f"output_dir={root}/run"]
    assert ask(capsys, *resume)["sources"]
    (base / "config.json").write_text(json.dumps({**settings, "rms_norm_eps": 0.5}))
    for arguments in (resume, ["export", root / "run", tmp_path / "out"]):
        assert "rms_norm_eps=0.5" in ask(capsys, *arguments, code=1)["error"]


def test_no_file_of_a_run_holds_a_secret(root, outcomes):
    assert outcomes["secrets again"].steps == [1, 2, 3], outcomes["secrets again"].log
    assert outcomes["secrets again"].log.count("From step 3 on") == 1
    stored = b"".join(path.read_bytes() for path in (root / "secrets").rglob("*") if path.is_file())
    assert [secret for secret in SECRETS.values() if secret.encode() in stored] == []
    assert "postgres://user:${oc.env:PGPASSWORD}@host/db" in (root / "secrets/config.yaml").read_text()


def test_show_resolves_a_stored_reference_and_export_needs_none(root, outcomes, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    assert ask(capsys, "export", root / "secrets", tmp_path / "out")["step"] == 3
    assert "PGPASSWORD" in ask(capsys, "show", root / "secrets", "--step", 1, code=1)["error"]
    monkeypatch.setenv("PGPASSWORD", SECRETS["PGPASSWORD"])
    assert "API_KEY holds <hidden>" in ask(capsys, "show", root / "secrets", "--step", 1, code=1)["error"]
    hidden = "data.sources.rows.arguments={API_KEY: any, storage: {sas_token: any}}"
    assert ask(capsys, "show", root / "secrets", "--step", 1, hidden)["verified"]


def test_another_value_of_a_variable_is_a_change_of_its_key(outcomes):
    told = ["deepspeed.gradient_clipping was" in outcomes[f"clip {steps}"].log for steps in (2, 3)]
    assert told == [False, True]


def test_an_export_has_the_template_that_the_run_had_and_refuses_another_way_to_split_or_end(
    root, base, tmp_path, capsys
):
    (base / "chat_template.jinja").write_text("{{ messages }} as replaced")
    ask(capsys, "export", root / "run", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE

    backend = Tokenizer.from_file(str(base / "tokenizer.json"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(base / "tokenizer.json"))
    assert "splits text otherwise" in ask(capsys, "export", root / "run", tmp_path / "other", code=1)["error"]
    save_tokenizer(base, WORDS)
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps({**settings, "eos_token": "<unk>"}))
    assert "end token is '<unk>'" in ask(capsys, "export", root / "secrets", tmp_path / "other", code=1)["error"]


def test_samples_that_are_taken_for_micro_batches_are_refused_with_the_key_to_set(outcomes):
    assert (outcomes["samples"].code, outcomes["samples"].steps) == (1, [])
    assert "data.item=sample" in outcomes["samples"].log


def test_a_value_that_equals_a_variable_is_stored_as_it_is(root, outcomes, tmp_path, capsys):
    assert load_config(root / "run/config.yaml").data.end_token == WORDS[0]
    ask(capsys, "export", root / "run", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == WORDS[0]


def test_a_reference_to_another_key_is_stored_by_its_value_so_that_a_change_shows():
    def settings(steps):
        return settings_of(
            load_config(QUICKSTART, [f"train.steps={steps}", "deepspeed.steps_per_print=${train.steps}"])
        )

    assert [change.key for change in changes_between(settings(3), settings(4))] == [
        "train.steps",
        "deepspeed.steps_per_print",
    ]


def test_checkpoints_that_were_copied_out_of_their_run_are_exported(root, outcomes, tmp_path, capsys):
    shutil.copytree(root / "run/checkpoints", tmp_path / "copy/checkpoints")
    assert ask(capsys, "export", tmp_path / "copy", tmp_path / "out")["step"] == 2
    assert "no launches.jsonl" in ask(capsys, "show", tmp_path / "copy", "--step", 1, code=1)["error"]


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("absent", "there is no folder"),
        ("base", "is a model's folder"),
        ("run/checkpoints", "is a folder of checkpoints"),
        ("run/checkpoints/global_step2", "is one checkpoint"),
        ("other", "no run has begun"),
    ],
)
def test_a_folder_that_is_no_run_is_named_for_what_it_is(root, outcomes, tmp_path, capsys, folder, words):
    assert words in ask(capsys, "show", root / folder, "--step", 1, code=1)["error"]
    if "checkpoints" in folder:
        # Each checkpoint has its run's record, which is all that an export needs.
        assert ask(capsys, "export", root / folder, tmp_path / "out")["step"] == 2
        assert (tmp_path / "out/config.json").exists()
    else:
        assert words in ask(capsys, "export", root / folder, tmp_path / "out", code=1)["error"]
