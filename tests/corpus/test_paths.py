"""Folders, saved datasets, hub datasets and URLs, and the settings that each has a use for."""

import itertools
import logging
import os
import random

import datasets
import datasets.data_files
import fsspec
import pytest
from torch.utils.data import DataLoader
from toy_corpora import TOKENIZER, corpus, megatron_files, numbered
from toy_files import PlainHandler, RangeHandler, as_bytes, as_lists, records_of, texts_of, web_server, write

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream
from ds_pipeline_data.corpus.readers.inputs import find_inputs
from ds_pipeline_data.storage import remote

NAMES = ["a-1.jsonl.zst", "a/10.parquet", "a/2.csv", "a/deep/x.arrow", "b.json", "c.jsonl"]


@pytest.fixture(autouse=True)
def _own_caches(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(remote, "_FIRST_PAUSE_SECONDS", 0)


def texts(count, start=0):
    return [record["text"] for record in numbered(count, start)]


@pytest.fixture
def folder(tmp_path):
    """Two records in each of `NAMES`, among files that aren't data."""
    folder = tmp_path / "served" / "data"
    for number, name in reversed(list(enumerate(NAMES))):
        write(folder / name, numbered(2, 2 * number))
    for name in ("README.md", "a/LICENSE.txt", "_SUCCESS", "dataset_info.json", ".git/x.txt", ".x.jsonl", "make.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("no data")
    return folder


@pytest.fixture(params=["file", "memory", "plain web", "web with ranges"])
def publish(request, tmp_path):
    """Makes what is in `served` now available, and returns its URL."""
    served = tmp_path / "served"
    if request.param == "file":
        yield lambda: f"file://{served}"
    elif request.param == "memory":
        memory = fsspec.filesystem("memory")

        def copy():
            for path in filter(os.path.isfile, served.rglob("*")):
                memory.pipe_file(str(path), path.read_bytes())
            return f"memory://{str(served)[1:]}"

        yield copy
        memory.rm(str(served), recursive=True)
    else:
        with web_server(served, PlainHandler if request.param == "plain web" else RangeHandler) as server:
            yield lambda: server.url


def test_a_folder_is_its_data_files_by_name_and_the_log_says_what_is_left_out(folder, caplog):
    (folder / "a" / "loop").symlink_to(folder)
    with caplog.at_level(logging.INFO, "ds_pipeline_data"):
        assert texts_of(folder) == texts_of([str(folder), f"{folder}/c.jsonl"]) == texts(12)
    assert caplog.text.count("metadata: .git, .x.jsonl, README.md, _SUCCESS, a/LICENSE.txt, dataset_info.json.") == 1
    assert "gives no `format`: make.py." in caplog.text
    assert texts_of(folder / "a" / "d*") == texts(2, 6)


def write_named(folder, names):
    """Write files that each have one record, whose text is the file's name."""
    for name in names:
        write(folder / name, [{"text": name}])
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl"],
        ["web_train_1.jsonl", "web_train_2.jsonl", "dev.jsonl", "my-eval.jsonl"],
        ["en/train/a.jsonl", "en/train/test_cases.jsonl", "en/val/a.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/hard_set-00000-of-00001.jsonl"],
        ["contest.jsonl", "citation.jsonl", "restraint.jsonl"],
    ],
)
def test_a_folder_has_the_splits_that_datasets_finds(tmp_path, names):
    folder = write_named(tmp_path / "set", names)
    patterns = datasets.data_files.get_data_patterns(str(folder))
    for split, files in datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder)).items():
        assert texts_of(folder, split=str(split)) == sorted(os.path.relpath(file, folder) for file in files)


def test_a_glob_that_matches_a_test_set_among_other_files_reads_it_with_one_warning(tmp_path, caplog):
    folder = write_named(tmp_path / "test", ["train.jsonl", "test.jsonl", "test-2.jsonl", "contest.jsonl"])
    assert len(texts_of(folder / "test*") + texts_of(folder / "[ct][or]*")) == 4
    assert not caplog.records
    assert len(texts_of(folder / "*.jsonl")) == len(texts_of(folder / "*.jsonl")) == 4
    (warning,) = caplog.records
    assert "named as validation or test data: test-2.jsonl and 1 more." in warning.getMessage()


def test_a_test_set_is_left_out_in_any_case_and_at_a_url_and_the_log_says_so(tmp_path, publish, caplog):
    write_named(tmp_path / "served" / "set", ["Train.jsonl", "TEST.jsonl"])
    url = f"{publish()}/set"
    assert texts_of(url) == ["Train.jsonl"]
    assert caplog.text.count("Left out as another `split`: TEST.jsonl.") == 1
    assert texts_of(f"{url}/*.jsonl") == ["TEST.jsonl", "Train.jsonl"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.jsonl", "holdout.jsonl"], r"holdout\.jsonl is in no split.*a glob"),
        (["train.jsonl", "train_test.jsonl"], "in the splits 'train' and 'test'"),
        (["test.jsonl"], r"no split 'train'. Set `split` to one of \['test'\]"),
        (["a.jsonl", "b.jsonl.lz4"], r"b\.jsonl\.lz4, which may be data"),
    ],
)
def test_a_folder_whose_files_to_train_on_are_in_doubt_is_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_bytes(as_bytes(numbered(1), ".jsonl"))
    with pytest.raises(dpd.DataError, match=message):
        texts_of(tmp_path)


def test_a_name_that_only_begins_like_metadata_is_data(tmp_path):
    write_named(tmp_path, ["citation.jsonl", "notice.csv"])
    for name in ("license_agreements.txt", "LICENSE.txt", "README_zh.md"):
        (tmp_path / name).write_text(name)
    assert texts_of(tmp_path) == ["citation.jsonl", "license_agreements.txt", "notice.csv"]


def test_a_folder_says_when_it_has_no_data_or_a_dead_link(tmp_path):
    write(tmp_path / "set" / "a.jsonl", numbered(1))
    (tmp_path / "set" / "gone.jsonl").symlink_to("nowhere")
    with pytest.raises(dpd.DataError, match=r"gone\.jsonl is a link that leads nowhere"):
        texts_of(tmp_path / "set")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "part-0").write_bytes(as_bytes(numbered(2), ".jsonl"))
    with pytest.raises(dpd.DataError, match=r"has no data files, only part-0.*set `format`"):
        texts_of(tmp_path / "parts")
    assert texts_of(tmp_path / "parts", format="jsonl") == texts(2)


def test_saved_datasets_give_the_shards_of_their_split_alone(tmp_path, publish):
    splits = {"train": numbered(9), "test": numbered(2, 9)}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path / "served" / "set", num_shards={"train": 3, "test": 1})
    write(tmp_path / "served" / "set" / "train" / "data-00000-of-00001.arrow", numbered(5, 100))
    url = f"{publish()}/set"
    assert texts_of(url) == texts_of(f"{url}/train") == texts(9)
    assert texts_of(url, split="test") == texts(2, 9)
    with pytest.raises(dpd.DataError, match=r"no split 'dev'. Set `split` to one of \['train', 'test'\]"):
        texts_of(url, split="dev")
    with pytest.raises(dpd.DataError, match="`split` is 'test', which doesn't apply"):
        texts_of(f"{url}/train", split="test")


def test_a_saved_dataset_that_lacks_a_shard_is_refused(tmp_path):
    datasets.Dataset.from_list(numbered(4)).save_to_disk(tmp_path / "set", num_shards=2)
    (tmp_path / "set" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(dpd.DataError, match=r"data-00001-of-00002\.arrow is missing"):
        texts_of(tmp_path / "set")


def test_a_url_gives_the_rows_of_the_same_files_on_disk(tmp_path, folder, publish):
    url = f"{publish()}/data"
    assert texts_of(f"{url}/") == texts(12)
    assert texts_of(f"{url}/*.jsonl") == texts_of([f"{url}/c.jsonl", f"{url}/[c].jsonl"]) == texts(2, 10)
    assert texts_of(f"{url}/**/*.arrow") == texts_of(f"{url}/*/*/x.*") == texts(2, 6)
    assert as_lists(corpus(tmp_path, url, 8).train) == as_lists(corpus(tmp_path, folder, 8).train)
    for absent in ("absent.jsonl", "absent/*.jsonl", "*.tsv"):
        with pytest.raises(dpd.DataError, match="no file matches"):
            texts_of(f"{url}/{absent}")

    def stream(path):
        return TextStream(CorpusSpec(str(path), streaming=True), TOKENIZER, 8)

    interrupted, resumed = stream(url), stream(url)
    first = as_lists(itertools.islice(interrupted, 3))
    resumed.load_state_dict(interrupted.state_dict())
    assert first + as_lists(resumed) == as_lists(stream(folder))


def test_the_key_of_a_url_changes_with_its_content_and_only_then(tmp_path, publish):
    for text, folders in (("one", 1), ("one", 1), ("two", 2)):
        (tmp_path / "served").mkdir(exist_ok=True)
        (tmp_path / "served" / "a.txt").write_text(text)
        os.utime(tmp_path / "served" / "a.txt", (1, 1))
        (row,) = corpus(tmp_path, f"{publish()}/a.txt", 4).train
        assert TOKENIZER.decode(row["input_ids"][:3]) == text
        assert len(list(tmp_path.glob("cache/tokens-*"))) == folders


@pytest.fixture
def server(tmp_path):
    with web_server(tmp_path, RangeHandler) as server:
        yield server


def large_records():
    draw = random.Random(0)
    return [{"text": draw.randbytes(500).hex()} for _ in range(3000)]


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.zst", ".parquet", ".arrow"])
def test_a_large_file_is_read_in_pieces_and_a_failed_request_is_made_again(tmp_path, server, suffix):
    size = write(tmp_path / f"a{suffix}", large_records()).stat().st_size
    spec = CorpusSpec(f"{server.url}/a{suffix}")
    (part,) = find_inputs(spec)
    assert part.identity
    assert not server.sent
    records = part.records(spec)
    first = next(records)
    assert server.sent < 0.7 * size
    server.failures += [503, 500]
    assert [record.fields for record in (first, *records)] == large_records()
    assert not server.failures


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, server):
    write(tmp_path / "a.jsonl", large_records())
    spec = CorpusSpec(f"{server.url}/a.jsonl", on_bad="skip")
    records = find_inputs(spec)[0].records(spec)
    next(records)
    write(tmp_path / "a.jsonl", large_records()[::-1])
    with pytest.raises(dpd.DataError, match=r"a\.jsonl has changed since it was found"):
        list(records)
    (part,) = find_inputs(spec)
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(dpd.DataError, match=r"a\.jsonl was listed, but isn't there"):
        list(part.records(spec))


def test_a_url_is_streamed_in_a_worker(tmp_path, server):
    write(tmp_path / "a.jsonl", numbered(9))
    stream = TextStream(CorpusSpec(f"{server.url}/a.jsonl", streaming=True), TOKENIZER, 8)
    loader = DataLoader(stream, batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert as_lists(loader) == as_lists(stream)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path, server):
    write(tmp_path / "set" / "a.jsonl", numbered(2))
    server.failures += [500] * 20
    with pytest.raises(dpd.DataError, match="could not be read in 7 attempts"):
        texts_of([f"{server.url}/set/*.jsonl"])


def test_no_credential_is_in_an_error_or_in_the_log(tmp_path, server, caplog):
    write(tmp_path / "a.jsonl", numbered(2))
    host = server.url.removeprefix("http://")
    secret = "hunter2hunter2"
    refused = [f"http://me:{secret}@{host}/a", f"http://{secret}@{host}/a", f"http://{host}/a.jsonl?key={secret}"]
    for url in refused:
        for settings in ({"path": ["absent", url]}, {"path": url, "format": "hub"}, {"path": "a", "data_files": url}):
            with pytest.raises(dpd.DataError, match="would end up in logs") as raised:
                records_of(**settings)
            assert secret not in str(raised.value)
    # A server may send a request on to a signed URL.
    server.failures += [302, 500] * 2 + [302, 403] * 2
    with pytest.raises(dpd.DataError, match=r"403.*Check the server, the credentials") as raised:
        texts_of(f"{server.url}/a.jsonl")
    assert "Trying again" in caplog.text
    assert secret not in str(raised.value) + caplog.text


def test_urls_that_cannot_be_read_say_why(tmp_path, server):
    megatron_files(tmp_path / "a", [[1, 2]], [0, 1])
    for url, message in [
        (f"{server.url}/a.bin", "memory-mapped.*Copy it to a local disk"),
        ("s4://bucket/a.jsonl", "scheme 's4', which fsspec doesn't know"),
        ("zip://a.jsonl::memory://a.zip", "a chain"),
        (f"{server.url}/**.jsonl", r"write it as in data/\*\*/\*.jsonl"),
    ]:
        with pytest.raises(dpd.DataError, match=message):
            texts_of(url)


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_datasets_never_share_a_cache_even_if_they_may_be_held_in_memory(tmp_path, monkeypatch, streaming):
    monkeypatch.setattr("datasets.config.IN_MEMORY_MAX_SIZE", 10**9)
    for name in ("one", "two"):
        write(tmp_path / name / "train.jsonl", [{"text": name}])
        (row,) = corpus(tmp_path, tmp_path / name, 4, format="hub", streaming=streaming).train
        assert TOKENIZER.decode(row["input_ids"][:3]) == name
    assert len(list(tmp_path.glob("cache/tokens-*"))) == 2


@pytest.mark.parametrize("streaming", [False, True])
def test_data_files_chooses_among_a_datasets_files(tmp_path, streaming):
    for number, name in enumerate(["de/0.parquet", "en/0.parquet", "en/1.parquet"]):
        write(tmp_path / "set" / name, numbered(1, number))
    hub = {"format": "hub", "streaming": streaming}
    assert texts_of(tmp_path / "set", data_files="en/*", **hub) == texts(2, 1)
    assert texts_of(tmp_path / "set", data_files=["*/0.parquet"], split="test", **hub) == texts(2)
    with pytest.raises(dpd.DataError, match=r"can't be loaded as a dataset.*`data_files`"):
        texts_of(tmp_path / "set", data_files="fr/*", **hub)
    with pytest.raises(dpd.DataError, match="`data_files` must be a pattern"):
        texts_of(tmp_path / "set", data_files={"train": "en/*"}, **hub)


def test_a_revision_is_the_one_that_is_asked_of_the_hub(tmp_path, monkeypatch):
    load_dataset = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, *rest, revision, **more: load_dataset(f"{tmp_path}/{revision}", *rest, **more),
    )
    for revision in ("one", "two"):
        write(tmp_path / revision / "train.jsonl", [{"text": revision}])
        (row,) = corpus(tmp_path, "someone/set", 4, revision=revision).train
        assert TOKENIZER.decode(row["input_ids"][:3]) == revision


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("a.jsonl", {"split": "test"}),
        ("plain", {"split": "test"}),
        ("a.jsonl", {"subset": "en"}),
        ("a.jsonl", {"documents": "line"}),
        ("a.jsonl", {"quoting": "none"}),
        ("a.parquet", {"encoding": "cp1252"}),
        ("a.jsonl", {"revision": "main"}),
        ("a.jsonl", {"data_files": "*.jsonl"}),
        ("a.jsonl", {"dtype": "uint16"}),
        ("a.bin", {"dtype": "uint16"}),
        ("set", {"revision": "main", "format": "hub"}),
        ("a.jsonl", {"separator": " "}),
        ("a.jsonl", {"tools": "functions"}),
        ("a.jsonl", {"on_long": "cut"}),
        ("a.jsonl", {"text": "body", "template": "{text}"}),
        ("a.txt", {"text": "body"}),
        ("a.txt", {"ignore_columns": ["id"]}),
        ("a.idx", {"messages": "chat"}),
        ("a.idx", {"text": "body"}),
        ("a.idx", {"separator": " "}),
        ("a.idx", {"on_bad": "skip"}),
        ("a.idx", {"on_long": "skip"}),
        ("a.idx", {"parse_special_tokens": True}),
        ("tokens.jsonl", {"parse_special_tokens": True}),
        ("chat.jsonl", {"separator": " "}),
        ("alpaca.jsonl", {"separator": " "}),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(tmp_path, name, setting):
    for path in ("a.jsonl", "a.parquet", "set/train.jsonl", "plain/a.jsonl"):
        write(tmp_path / path, numbered(1))
    write(tmp_path / "tokens.jsonl", [{"input_ids": [1, 2]}])
    write(tmp_path / "chat.jsonl", [{"messages": [{"role": "assistant", "content": "A"}]}])
    write(tmp_path / "alpaca.jsonl", [{"instruction": "Q", "output": "A"}])
    (tmp_path / "a.txt").write_text("one")
    megatron_files(tmp_path / "a", [[1, 2]], [0, 1])
    key, *others = setting
    with pytest.raises(dpd.DataError, match=f"`{key}` is .*doesn't apply to .*{name}.*Leave it out"):
        corpus(tmp_path, tmp_path / name, **setting)
    assert corpus(tmp_path, tmp_path / name, parse_special_tokens=False, **{other: setting[other] for other in others})


@pytest.mark.parametrize(("documents", "kept"), [("line", 3), ("paragraph", 2)])
def test_a_line_of_a_text_file_that_is_no_text_can_be_skipped(tmp_path, documents, kept):
    (tmp_path / "a.txt").write_bytes(b"one\n\ntwo\nthr\xe9e\n\nfour\n")
    with pytest.raises(dpd.DataError, match="line 4: the byte 0xe9"):
        corpus(tmp_path, tmp_path / "a.txt", documents=documents)
    opened = corpus(tmp_path, tmp_path / "a.txt", documents=documents, on_bad="skip")
    assert (opened.counts["documents"], opened.report.bad.count) == (kept, 1)


def test_slices_of_one_split_have_their_own_caches(tmp_path):
    write(tmp_path / "set" / "train.jsonl", numbered(4))
    for split, documents in (("train", 4), ("train[:1]", 1), ("train[1:]", 3)):
        assert corpus(tmp_path, tmp_path / "set", format="hub", split=split).counts["documents"] == documents


def test_arrow_can_be_named_and_an_empty_file_at_a_url_is_reported(tmp_path, server, caplog):
    (tmp_path / "a.ipc").write_bytes(as_bytes(numbered(2), ".arrow"))
    assert corpus(tmp_path, tmp_path / "a.ipc", format="arrow").counts["documents"] == 2
    write(tmp_path / "a.jsonl", numbered(2))
    write(tmp_path / "b.jsonl", [])
    assert corpus(tmp_path, f"{server.url}/*.jsonl", on_bad="skip").counts["documents"] == 2
    assert f"{server.url}/b.jsonl: this file has no text" in caplog.text
