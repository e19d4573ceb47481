"""More token files than a process may have descriptors or maps."""

import itertools
import os
import pickle
import resource
import struct
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader
from toy_corpora import QA, corpus, write_lines

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import TokenRows
from ds_pipeline_data.corpus.cache import block_sums, manifest
from ds_pipeline_data.corpus.token_files import mapped_files
from ds_pipeline_data.errors import CacheDamageError


@pytest.fixture
def descriptors():
    """Sets `ulimit -n` for one test."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def few_maps(monkeypatch):
    monkeypatch.setattr(mapped_files, "_most_open_files", lambda: 8)


def write_pair(prefix, tokens):
    """One document, in Megatron's format."""
    Path(f"{prefix}.bin").write_bytes(struct.pack(f"<{len(tokens)}H", *tokens))
    Path(f"{prefix}.idx").write_bytes(struct.pack("<9sQBQQiqqq", b"MMIDIDX\0\0", 1, 8, 1, 2, len(tokens), 0, 0, 1))


def write_pairs(folder, count):
    rows = [[number, 1, 2, number + 3] for number in range(count)]
    for number, tokens in enumerate(rows):
        write_pair(folder / f"part-{number:05}", tokens)
    return rows


def tokens_of(dataset):
    return [dataset[row]["input_ids"].tolist() for row in range(len(dataset))]


def maps_under(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


def test_ten_thousand_token_files_under_1024_descriptors(tmp_path, descriptors):
    expected = write_pairs(tmp_path, 10_000)
    descriptors(1024)
    rows = corpus(tmp_path, tmp_path / "part-*.idx", 4).train
    assert tokens_of(rows) == expected
    loader = DataLoader(rows, batch_size=1000, num_workers=2, multiprocessing_context="fork")
    assert [row for batch in loader for row in batch["input_ids"].tolist()] == expected
    del rows, loader
    assert not maps_under(tmp_path)


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
def test_files_and_plans_beyond_the_limits_are_opened_again(tmp_path, monkeypatch, descriptors, few_maps, packing):
    expected = write_pairs(tmp_path, 150)
    allowed = len(os.listdir("/proc/self/fd")) * 2 + 64
    descriptors(allowed)
    monkeypatch.chdir(tmp_path)
    rows = corpus(Path(), "part-*.idx", 4, packing=packing).train
    monkeypatch.chdir("/")
    assert tokens_of(rows) == tokens_of(pickle.loads(pickle.dumps(rows))) == expected
    assert maps_under(tmp_path) <= 8


def test_a_mixture_of_more_cached_corpora_than_descriptors(tmp_path, descriptors):
    def first_steps():
        parts = {path.stem: corpus(tmp_path, path, 16, **QA).train for path in paths}
        mixture = dpd.mix(parts, dict.fromkeys(parts, 1))
        steps = dpd.Rehearsal(mixture, 4, inputs="input_ids", labels="labels", seed=0).steps()
        return repr(list(itertools.islice(steps, 30)))

    paths = [write_lines(tmp_path / f"{part}.jsonl", [{"q": f"{part}?", "a": "yes"}]) for part in range(60)]
    expected = first_steps()
    descriptors(len(os.listdir("/proc/self/fd")) * 2 + 64)
    assert first_steps() == expected


@pytest.mark.parametrize("change", ["touch", "replace", "rewrite", "delete"])
def test_a_file_that_is_opened_again_must_be_the_same(tmp_path, few_maps, change):
    expected = write_pairs(tmp_path, 20)
    rows = corpus(tmp_path, tmp_path / "part-*.idx", 4).train
    first = tmp_path / "part-00000.bin"
    if change == "touch":
        os.utime(first, (1, 1))
        assert tokens_of(rows) == expected
        return
    # It is taken when the rows are wrapped, which is before the change.
    assert rows.content_key
    if change == "replace":
        (tmp_path / "part-00001.bin").replace(first)
    elif change == "rewrite":
        first.write_bytes(bytes(8))
    else:
        first.unlink()
    rehearsal = dpd.Rehearsal(rows, 2, inputs="input_ids", labels="labels", shuffle=False, on_error="skip")
    with pytest.raises(dpd.DataError, match=r"part-00000.bin (has been replaced|can no longer be opened).*Put it back"):
        next(iter(rehearsal.steps()))


def test_a_file_that_is_deleted_before_its_rows_are_wrapped_is_named(tmp_path):
    write_pairs(tmp_path, 2)
    rows = corpus(tmp_path, tmp_path / "part-*.idx", 4).train
    (tmp_path / "part-00001.bin").unlink()
    with pytest.raises(dpd.DataError, match=r"part-00001\.bin can no longer be opened.*Put it back"):
        dpd.Rehearsal(rows, 2, inputs="input_ids", labels="labels")


def test_a_cached_file_that_was_replaced_while_it_was_closed_is_verified_again(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_most_open_files", lambda: 4)
    monkeypatch.setattr(block_sums, "_BLOCK_BYTES", 56)
    monkeypatch.setattr(manifest, "_SMALL_FILE_BYTES", 0)
    rows = corpus(tmp_path, write_lines(tmp_path / "a.jsonl", [{"text": "abc" * 50}]), 8).train
    tokens_of(rows)
    (tokens,) = tmp_path.glob("cache/*/train.bin")
    other = corpus(tmp_path, write_lines(tmp_path / "b.jsonl", [{"text": "xyz" * 50}]), 8).train
    (other_tokens,) = set(tmp_path.glob("cache/*/train.bin")) - {tokens}
    other_tokens.replace(tokens)
    with pytest.raises(CacheDamageError, match="fails its checksum"):
        rows.gather_rows(np.array([0]), "input_ids")
    assert len(other) == len(rows)


def test_tokens_are_read_only_and_outlive_their_file(tmp_path):
    write_pair(tmp_path / "a", [5, 6, 7])
    tokens = TokenRows(tmp_path / "a", 2)._file.tokens[1:]
    assert tokens.tolist() == [6, 7]
    with pytest.raises(ValueError, match="read-only"):
        tokens[0] = 1
    del tokens
    assert not maps_under(tmp_path)
