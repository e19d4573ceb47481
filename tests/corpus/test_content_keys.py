"""A resume refuses a corpus that has changed anywhere, and accepts the same rows however they are stored."""

import csv
import shutil
from contextlib import closing

import fsspec
import numpy as np
import pytest
from stored_cases import STORED, logged_warnings, read_json
from stored_corpora import FIELDS, LENGTH, RECORDS, SOURCES, Files, rehearse, texts_of
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    default_collate,
)
from toy_corpora import QA, TOKENIZER, corpus, numbered, write_lines
from toy_corpora import RECORDS as PAIRS

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream, TokenFileWriter, TokenRows, load_tokenizer


@pytest.mark.parametrize("name", SOURCES)
def test_a_record_that_the_next_batches_lack_is_rewritten(tmp_path, name):
    with rehearse(name, Files(tmp_path / "old")) as rehearsal:
        trained = texts_of(rehearsal, 1)
        state = rehearsal.state_dict()
        expected = texts_of(rehearsal, 3)
    rewritten = Files(tmp_path / "new", rewritten=[int(trained[0][1:-2])])
    with rehearse(name, rewritten) as rehearsal:
        with pytest.raises(dpd.ResumeError, match=r"the data has changed: .* another content key.*on_mismatch"):
            rehearsal.load_state_dict(state)
        with logged_warnings() as warnings:
            rehearsal.load_state_dict(state, on_mismatch="continue")
        assert [text[:-1] for text in texts_of(rehearsal, 3)] == [text[:-1] for text in expected]
        assert sum("HAS CHANGED" in warning for warning in warnings) == (2 if name.endswith(("shards", "ture")) else 1)
        rehearsal.load_state_dict(rehearsal.state_dict())
    with rehearse(name, Files(tmp_path / "moved")) as rehearsal:
        rehearsal.load_state_dict(state)
        assert texts_of(rehearsal, 3) == expected


def state_of(source):
    with closing(dpd.Rehearsal(source, 2, **FIELDS)) as rehearsal:
        next(rehearsal.steps())
        return rehearsal.state_dict()


def resume(source, state, size=2):
    with closing(dpd.Rehearsal(source, size, **FIELDS)) as rehearsal:
        rehearsal.load_state_dict(state)


def test_a_source_may_be_added_and_the_weights_and_the_batch_size_changed(tmp_path):
    files = Files(tmp_path)
    parts = {"b": files.rows("b"), "a": files.rows("a")}
    resume(dpd.mix(parts, {"a": 1, "b": 1}), state_of(files.rows("a")), size=4)
    resume(dpd.mix(parts, {"a": 0, "b": 1}), state_of(dpd.mix(parts, {"a": 1, "b": 1})))


def test_a_users_own_dataset_may_declare_a_key_and_lie_among_thousands():
    class Keyed(Dataset):
        content_key = "first"

        def __len__(self):
            return 1

        def __getitem__(self, row):
            return {"input_ids": np.arange(LENGTH)}

    parts = [Keyed() for _ in range(2000)]
    state = state_of(ConcatDataset(parts))
    parts[1500].content_key = "second"
    with pytest.raises(dpd.ResumeError, match="another content key"):
        resume(ConcatDataset(parts), state)


class Declared(Dataset):
    """All such datasets have the same rows, so only their keys tell them apart."""

    def __init__(self, key):
        self.content_key = key

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return {"input_ids": np.arange(LENGTH)}


class DeclaredStream(Declared, IterableDataset):
    def __iter__(self):
        return (self[row] for row in range(4))


class Wrapper(Declared):
    def __init__(self, key=None, **held):
        vars(self).update(held, content_key=key)


CONTAINERS = {
    "concatenated": lambda keys: ConcatDataset(map(Declared, keys)),
    "nested": lambda keys: Subset(Wrapper(dataset=ConcatDataset(map(Declared, keys))), range(8)),
    "chained": lambda keys: DataLoader(ChainDataset(list(map(DeclaredStream, keys))), 2),
    "stacked": lambda keys: DataLoader(
        StackDataset(**dict(zip("xyz", map(Declared, keys), strict=True))),
        2,
        collate_fn=lambda samples: default_collate(samples)["x"],
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(("before", "after"), [("ABC", "ACB"), ("ABB", "ABA"), (["A", "B", None], ["A", None, "B"])])
def test_the_key_of_a_container_follows_the_order_and_the_repeats_of_its_parts(name, before, after):
    state = state_of(CONTAINERS[name](before))
    resume(CONTAINERS[name](before), state)
    with pytest.raises(dpd.ResumeError, match="another content key"):
        resume(CONTAINERS[name](after), state)


def test_what_else_a_wrapper_holds_is_no_part_of_its_key(tmp_path):
    files = Files(tmp_path)
    state = state_of(Wrapper(dataset=files.rows("a"), validation=files.rows("b"), datasets={}))
    resume(Wrapper(dataset=files.rows("a"), validation=files.rows("c"), datasets={0: files.rows("b")}), state)
    with pytest.raises(dpd.ResumeError, match="another content key"):
        resume(Wrapper(dataset=files.rows("b")), state)


def test_a_wrappers_own_key_replaces_those_of_its_parts():
    state = state_of(Wrapper("all shards", dataset=Declared("the open shard")))
    resume(Wrapper("all shards", dataset=Declared("another open shard")), state)
    with pytest.raises(dpd.ResumeError, match="another content key"):
        resume(Wrapper("other shards", dataset=Declared("the open shard")), state)


def test_a_wrapper_may_be_its_own_dataset():
    wrapper = Wrapper()
    wrapper.dataset = wrapper
    assert "content_key" not in state_of(wrapper)["source"]


@pytest.mark.parametrize("key", [Declared("A").__len__, 7])
def test_a_key_that_is_no_string_is_refused_at_the_start(key):
    with pytest.raises(dpd.DataError, match=r"content_key of Declared is a (method|int), but must be a string"):
        dpd.Rehearsal(Declared(key), 2, **FIELDS)


def test_rows_are_corrected_for_a_corpus_that_a_released_program_held_in_its_own_wrapper(tmp_path):
    class Own(Dataset):
        def __init__(self, rows):
            self.held = {"train": [rows]}

        def __len__(self):
            return len(self.held["train"][0])

        def __getitem__(self, row):
            return self.held["train"][0][row]

    state = read_json(STORED / "format-1" / "corpus_states.json")["prepared with tests"]["state"]
    source = Own(Files(tmp_path, in_folders=True, with_test_split=True).rows())
    with logged_warnings() as warnings, closing(dpd.Rehearsal(source, 2, 2, **FIELDS)) as rehearsal:
        rehearsal.load_state_dict(state)
    assert [warning[:14] for warning in warnings] == ["Corrected rows"]


def test_a_prepared_corpus_is_keyed_by_what_is_trained_on(tmp_path):
    def key(path, length=64, folder=tmp_path, **settings):
        return corpus(folder, path, length, **{**QA, **settings}).train.content_key

    path = write_lines(tmp_path / "a.jsonl", PAIRS)
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["unused", "q", "a"], *(["x", *pair.values()] for pair in PAIRS)])
    assert key(path) == key(tmp_path / "a.csv", folder=tmp_path / "elsewhere") == key(path, on_long="cut")
    # The same tokens, of which one more is in a prompt.
    other_mask = write_lines(tmp_path / "b.jsonl", [{"q": "007N", "a": "A"}, *PAIRS[1:]])
    others = [key(other_mask), key(path, 65), key(path, packing="none"), key(path, 16, on_long="cut")]
    assert len({key(path), key(path, 16, on_long="skip"), *others}) == 6


def test_a_large_token_file_is_keyed_by_stretches_all_over_it(tmp_path):
    with TokenFileWriter(tmp_path / "big", 1000) as writer:
        writer.add(np.zeros(2**25, np.uint16))
    keys = {TokenRows(tmp_path / "big", 8).content_key, corpus(tmp_path, tmp_path / "big.idx", 8).train.content_key}
    assert len(keys) == 1
    tokens = np.memmap(tmp_path / "big.bin", np.uint16, "r+")
    for start in (0, 12_345_678, 2**25 - 2**17):
        tokens[start : start + 2**17] = 1
        tokens.flush()
        keys.add(TokenRows(tmp_path / "big", 8).content_key)
    assert len(keys) == 4


def stream_key(path, length=8, tokenizer=TOKENIZER, **settings):
    return TextStream(CorpusSpec(str(path), streaming=True, **settings), tokenizer, length).content_key


def test_a_stream_is_keyed_by_its_files_tokenizer_and_settings(tmp_path):
    (folder := tmp_path / "old").mkdir()
    for number in range(100):
        write_lines(folder / f"{number:02}.jsonl", numbered(2, 10 + 2 * number))
    key = stream_key(folder / "*")
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert key == stream_key(moved / "*", on_bad="skip", validation=0)
    larger = load_tokenizer("bytes")
    larger.add_tokens(["new"])
    others = [
        stream_key(moved / "*", **change) for change in ({"length": 9}, {"tokenizer": larger}, {"validation": 0.1})
    ]
    write_lines(moved / "02.jsonl", numbered(3))
    assert len({key, *others, stream_key(moved / "*")}) == 5


def test_a_stream_at_a_url_has_the_key_of_the_same_file_on_a_disk(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", numbered(RECORDS))
    url = f"memory://{tmp_path.name}/a.jsonl"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    assert stream_key(url) == stream_key(path)
    fsspec.filesystem("memory").pipe(url, path.read_bytes().replace(b"<20>", b"<21>"))
    assert stream_key(url) != stream_key(path)


def test_only_a_corpus_that_a_correction_bears_on_may_have_had_other_rows_in_the_second_release(tmp_path):
    def may_differ(path, **settings):
        return "row version 2" in corpus(tmp_path, path, **settings).train.corrected_rules

    (folder := tmp_path / "set").mkdir()
    path = write_lines(folder / "train.jsonl", numbered(4))
    (tmp_path / "a.tsv").write_text("text\tother\nwords\t1\n")
    (tmp_path / "a.csv").write_text("text,other\nwords,1\n")
    np.save(tmp_path / "flat.npy", np.arange(1, 9))
    np.save(tmp_path / "rows.npy", np.arange(1, 9).reshape(2, 4))
    tokenized = write_lines(tmp_path / "ids.jsonl", [{"input_ids": [1, 2]}])
    files = [tmp_path / name for name in ("a.csv", "a.tsv", "flat.npy", "rows.npy")]
    assert not any(map(may_differ, [path, folder, folder / "*.jsonl", tokenized, *files]))
    assert may_differ(tmp_path / "a.tsv", quoting="none")
    assert may_differ(tmp_path / "rows.npy", pad_token_id=8)
    assert not may_differ(path, on_bad="skip")
    assert may_differ(write_lines(tmp_path / "bad.jsonl", [*numbered(2), {"text": None}]), on_bad="skip")
    write_lines(folder / "test.jsonl", numbered(2))
    assert all(map(may_differ, [folder, tmp_path / "se*"]))
    (plain := tmp_path / "plain").mkdir()
    write_lines(plain / "a.jsonl", numbered(2))
    assert not may_differ(plain)
    citations = write_lines(plain / "citation.jsonl", numbered(2))
    assert (may_differ(plain), may_differ(citations)) == (True, False)
