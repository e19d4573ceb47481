"""The token cache: its key, its lock, and the memory that preparing takes."""

import dataclasses
import hashlib
import multiprocessing
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
from toy_corpora import TOKENIZER, corpus, megatron_files, numbered, write_lines

import ds_pipeline_data as dpd
import ds_pipeline_data.corpus
from ds_pipeline_data.corpus import (
    CorpusSpec,
    TokenFileWriter,
    load_tokenizer,
    open_corpus,
)
from ds_pipeline_data.corpus.cache.folders import content_digest
from ds_pipeline_data.corpus.tokenize import writing
from ds_pipeline_data.corpus.tokenize.text_tokens import TextEncoder


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(tmp_path, caplog):
    def made(path, **options):
        corpus(tmp_path, path, **options)
        return len(list(tmp_path.glob("cache/tokens-*")))

    path = write_lines(tmp_path / "a.jsonl", numbered(5))
    assert made(path) == made(path, length=16) == made(write_lines(tmp_path / "copy.jsonl", numbered(5))) == 1
    before = path.stat()
    os.utime(write_lines(path, numbered(5, 1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert made(path) == 2
    assert made(path, parse_special_tokens=True) == 3
    other_template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    assert made(path, tokenizer=load_tokenizer("bytes", other_template)) == 4
    rows = [row["input_ids"].tolist() for row in corpus(tmp_path, path).train]
    for file in tmp_path.glob("cache/tokens-*/train.bin"):
        os.truncate(file, 4)
    assert [row["input_ids"].tolist() for row in corpus(tmp_path, path).train] == rows
    assert "THE CACHE IS DAMAGED" in caplog.text


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("s3://bucket/x")])
def test_a_url_is_refused_as_a_place_to_write(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    spec = CorpusSpec(str(write_lines(tmp_path / "a.jsonl", numbered(5))))
    refusal = "is s3://bucket/x, but .*memory-mapped.*Give a path"
    with pytest.raises(dpd.DataError, match=f"cache_dir {refusal}"):
        open_corpus(spec, TOKENIZER, 8, cache_dir=url)
    with pytest.raises(dpd.DataError, match=f"prefix {refusal}"):
        TokenFileWriter(url, 10)
    monkeypatch.setenv("XDG_CACHE_HOME", str(url))
    with pytest.raises(dpd.DataError, match=f"XDG_CACHE_HOME {refusal}"):
        open_corpus(spec, TOKENIZER, 8)
    assert os.listdir() == ["a.jsonl"]


@pytest.mark.parametrize("kind", [str, Path])
def test_a_file_url_is_a_path(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    spec = CorpusSpec(str(write_lines(tmp_path / "a.jsonl", numbered(5))))
    open_corpus(spec, TOKENIZER, 8, cache_dir=kind(f"file://{tmp_path}/cache"))
    assert sorted(os.listdir()) == ["a.jsonl", "cache"]


def test_of_several_processes_one_prepares_and_the_rest_wait(tmp_path):
    path, context = write_lines(tmp_path / "a.jsonl", numbered(5000)), multiprocessing.get_context("fork")
    results = context.Queue()

    def prepare():
        import logging

        logging.getLogger("ds_pipeline_data.corpus").addFilter(lambda record: results.put("tokenized"))
        results.put(len(corpus(tmp_path, path).train))

    processes = [context.Process(target=prepare) for _ in range(3)]
    for process in processes:
        process.start()
    found = [results.get(timeout=60) for _ in range(4)]
    for process in processes:
        process.join()
    assert results.empty()
    assert sorted(found, key=str) == [len(corpus(tmp_path, path).train)] * 3 + ["tokenized"]


class FinishingAtOnce(ThreadPoolExecutor):
    """How much is held at the peak depends on how far the thread has got. This one is always as far as it can be."""

    def submit(self, *arguments):
        future = super().submit(*arguments)
        wait([future])
        return future


def test_memory_while_preparing_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("ds_pipeline_data.corpus.tokenize.writing.ThreadPoolExecutor", FinishingAtOnce)
    monkeypatch.setattr("ds_pipeline_data.corpus.tokenize.writing._WINDOW_BYTES", 2**14)
    monkeypatch.setattr("ds_pipeline_data.corpus.packing.plan._PACKING_WINDOW", 500)
    peaks = []
    for count in (1000, 1000, 8000):
        path = write_lines(tmp_path / "a.jsonl", numbered(count, len(peaks)))
        tracemalloc.start()
        corpus(tmp_path, path, packing="best_fit")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 150_000


def test_syncs_and_cache_entries_follow_the_bytes_and_not_the_files(tmp_path, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    for number in range(100):
        write_lines(tmp_path / f"small-{number}.jsonl", numbered(1, number))
        megatron_files(tmp_path / f"tokens-{number}", [[1, 2, number]], [0, 1])
    corpus(tmp_path, tmp_path / "small-*.jsonl")
    assert len(list(tmp_path.glob("cache/**/*"))) < 10
    corpus(tmp_path, tmp_path / "tokens-*.idx", packing="best_fit")
    assert not syncs
    corpus(tmp_path, write_lines(tmp_path / "large.jsonl", [{"text": "abcdefg" * 30_000}]))
    assert 1 <= len(syncs) <= 3


def test_a_large_file_is_hashed_once_until_it_is_written_to(tmp_path):
    path = tmp_path / "large"
    with mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as file_digest:
        for content in (b"a" * 2**19, b"b" * 2**20):
            path.write_bytes(content)
            for _ in range(2):
                assert content_digest(path, tmp_path / "cache") == hashlib.sha256(content).hexdigest()
    assert file_digest.call_count == 2


def test_a_new_field_of_the_spec_is_part_of_the_key_and_a_field_of_a_subclass_is_not(tmp_path, monkeypatch):
    extended = dataclasses.make_dataclass("Extended", [("novelty", int, 0)], bases=(CorpusSpec,), kw_only=True)
    path = str(write_lines(tmp_path / "a.jsonl", numbered(5)))

    def folders_after_two_values():
        for novelty in (1, 2):
            open_corpus(extended(path, novelty=novelty), TOKENIZER, 8, cache_dir=tmp_path / "cache")
        return len(list(tmp_path.glob("cache/tokens-*")))

    assert folders_after_two_values() == 1
    monkeypatch.setattr(writing, "CorpusSpec", extended)
    assert folders_after_two_values() == 3
    assert set(writing._SETTINGS_OUTSIDE_KEY) <= {field.name for field in dataclasses.fields(CorpusSpec)}


def test_an_empty_file_among_others_is_refused_unless_bad_records_are_skipped(tmp_path):
    write_lines(tmp_path / "a.jsonl", numbered(5))
    empty = write_lines(tmp_path / "b.jsonl", [])
    with pytest.raises(dpd.DataError, match=r"b.jsonl: this file has no text.*on_bad: skip"):
        corpus(tmp_path, tmp_path / "*.jsonl")
    assert corpus(tmp_path, tmp_path / "*.jsonl", on_bad="skip").report.bad.count == 1
    empty.rename(tmp_path / "c.jsonl")
    with pytest.raises(dpd.DataError, match=r"c.jsonl: this file has no text"):
        corpus(tmp_path, tmp_path / "*.jsonl")


def test_windows_that_are_tokenized_ahead_keep_their_order_and_their_bad_records(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_WINDOW_BYTES", 200)
    documents = TextEncoder.documents

    def refusing_sevens(self, texts):
        examples = zip(texts, documents(self, texts), strict=True)
        return [dpd.DataError("a seven.") if "7" in text.text else example for text, example in examples]

    monkeypatch.setattr(TextEncoder, "documents", refusing_sevens)
    path = write_lines(tmp_path / "a.jsonl", numbered(50))
    with pytest.raises(dpd.DataError, match="line 8: a seven"):
        corpus(tmp_path, path)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tokenizing")]
    opened = corpus(tmp_path, path, packing="none", on_bad="skip")
    expected = [f"<{number}><|end|>" for number in range(50) if number % 10 != 7]
    assert [TOKENIZER.decode(row["input_ids"]) for row in opened.train] == expected
    assert opened.report.bad.places == [f"{path}, line {line}: a seven." for line in range(8, 50, 10)]
