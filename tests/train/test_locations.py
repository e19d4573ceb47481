"""URLs and credentials in a config."""

import sys
import time
import uuid

import fsspec
import pytest
from commands import QUICKSTART, ask

from ds_pipeline_data.errors import DataError
from ds_pipeline_data.storage.locations import open_store
from ds_pipeline_data.storage.store import StorageError
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.config.settings import dump_config
from ds_pipeline_data.train.main import main
from ds_pipeline_data.train.run import metrics_writer, periodic_upload

SECRET = "wJalr/XUtnFEMI+K7MDENG"


@pytest.mark.parametrize("key", ["output_dir", "stop.file", "checkpoint.request_file"])
def test_a_url_that_cannot_be_used_is_refused_by_name(key, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "absent_driver", None)
    driver = {"class": "absent_driver.FileSystem", "err": "Install absent_driver"}
    monkeypatch.setitem(sys.modules["fsspec.registry"].known_implementations, "absent", driver)
    for url, code, message in [
        ("bogus://bucket/run", 1, "the scheme 'bogus'"),
        ("absent://bucket/run", 1, "Install absent_driver"),
        (f"memory://user:{SECRET}@bucket/run", 2, "holds a password"),
    ]:
        assert main([str(QUICKSTART), "model.stages=1", f"{key}={url}"]) == code
        errors = [capsys.readouterr().err, ask(capsys, "check", QUICKSTART, f"{key}={url}", code=code)["error"]]
        errors.append(ask(capsys, "status", url, code=1)["error"])
        assert all(message in error and SECRET not in error for error in errors)
        assert all(f"{key}: " in error for error in errors[:2])
    assert not list(tmp_path.iterdir())


def test_a_missing_driver_for_s3_is_named_with_a_command_that_needs_no_clone(monkeypatch):
    def without_s3fs(*_, **__):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec.core, "url_to_fs", without_s3fs)
    with pytest.raises(DataError, match=r"Run `pip install s3fs`\.$"):
        open_store("s3://bucket/run")


def test_the_saved_config_holds_no_credentials_and_keeps_references_to_them(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    monkeypatch.setenv("SCRATCH", "/scratch/of/the/user")
    overrides = [
        "output_dir=${oc.env:SCRATCH}/run",
        "deepspeed.comet={api_key: typed-in, workspace: 'at ${oc.env:SERVICE_TOKEN}'}",
        "deepspeed.wandb.group=memory://user:typed-in@host/x",
        "deepspeed.wandb.team=memory://host/x?signature=typed-in",
        "model.config.pad_token=kept",
    ]
    text = dump_config(load_config(QUICKSTART, overrides))
    assert SECRET not in text
    assert "typed-in" not in text
    monkeypatch.setenv("SERVICE_TOKEN", "another")
    monkeypatch.delenv("SCRATCH")
    (tmp_path / "saved.yaml").write_text(text)
    saved = load_config(tmp_path / "saved.yaml")
    assert (saved.output_dir, saved.model.config["pad_token"]) == ("/scratch/of/the/user/run", "kept")
    assert saved.deepspeed["comet"]["workspace"] == "at another"


@pytest.mark.parametrize(
    "written",
    [
        "credentials: {value: s3cr3t-value}",
        "passwd: 4815162342",
        "storage_options: {key: s3cr3t-value}",
        "openai_key: s3cr3t-value",
        "Cookie: s3cr3t-value",
        "api_keys: [s3cr3t-value]",
        "dsn: host=db password=s3cr3t-value",
        "dsn: Server=x;Pwd=s3cr3t-value;",
        "secret: '${oc.env:NOT_SET,s3cr3t-value}'",
    ],
)
def test_a_secret_in_any_common_form_is_not_saved(written):
    text = dump_config(load_config(QUICKSTART, [f"eval.sets.a={{factory: 'a:b', arguments: {{{written}}}}}"]))
    assert "s3cr3t-value" not in text
    assert "4815162342" not in text


def test_tokens_and_column_names_are_not_taken_for_secrets():
    arguments = "{answer_token: <a>, text_key: caption, max_token: 7}"
    assert "<hidden>" not in dump_config(
        load_config(QUICKSTART, [f"eval.sets.a={{factory: 'a:b', arguments: {arguments}}}"])
    )


def test_a_factorys_error_and_a_malformed_override_show_no_secret(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBURL", "db-of-the-user")
    (tmp_path / "leaky.py").write_text("def rows(**given):\n    raise OSError(f'no login with {given}')\n")
    source = "data.sources.more={factory: 'leaky:rows', arguments: {password: typed-in-here, url: '${oc.env:DBURL}'}}"
    error = ask(capsys, "check", QUICKSTART, source, f"data.cache_dir={tmp_path}", code=1)["error"]
    assert "no login with {'password': '<hidden>', 'url': '${oc.env:DBURL}'}" in error
    assert "typed" not in ask(capsys, "check", QUICKSTART, "deepspeed.comet.api_key=[typed", code=2)["error"]


def test_errors_hold_no_credentials(monkeypatch, capsys):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    error = ask(capsys, "check", QUICKSTART, "train.decay=${oc.env:SERVICE_TOKEN}", code=2)["error"]
    assert "SERVICE_TOKEN" in error
    assert SECRET not in error
    assert main(["memory://user:typed-in@bucket/run.yaml"]) == 2
    assert "typed-in" not in capsys.readouterr().err


def test_a_config_can_be_read_from_a_url():
    url = f"memory://{uuid.uuid4().hex}/run.yaml"
    fsspec.filesystem("memory").pipe_file(url, QUICKSTART.read_bytes())
    assert load_config(url) == load_config(QUICKSTART)


def test_metrics_reach_object_storage_by_themselves_and_outlast_an_outage(monkeypatch):
    monkeypatch.setattr(periodic_upload, "_LEAST_PAUSE_SECONDS", 0.01)
    store = open_store(f"memory://{uuid.uuid4().hex}")

    def away(*_):
        raise StorageError("the server is away")

    store.replace("metrics", b"1\ndropped\n")
    writer = metrics_writer.MetricsWriter(store, "metrics", 2, lambda: None)
    with monkeypatch.context() as outage:
        outage.setattr(store, "replace", away)
        writer.add(b"2\n")
        time.sleep(0.05)
        with pytest.raises(StorageError):
            writer.flush()
    deadline = time.monotonic() + 10
    while b"dropped" in store.read("metrics") and time.monotonic() < deadline:
        time.sleep(0.01)
    assert store.read("metrics") == b"1\n2\n"
    writer.close()
