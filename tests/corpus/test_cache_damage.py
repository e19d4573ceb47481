"""Damage to any file of the token cache never changes a row, and finding it doesn't take reading the cache whole."""

import itertools
import logging
import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from toy_corpora import QA, corpus, numbered, write_lines

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus.cache import block_sums, folders, manifest
from ds_pipeline_data.corpus.tokenize import writing as tokenizing
from ds_pipeline_data.errors import CacheDamageError

RELEASED = Path(__file__).parent.parent / "stored" / "format-1" / "run"
RECORDS = [{"text": f"<{number}>" * (1 + number % 3), "q": f"{number}?", "a": "yes"} for number in range(40)]
KINDS = {"concatenated": {}, "best_fit": {"packing": "best_fit"}, "masked": QA}
WARNING = "THE CACHE IS DAMAGED"


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a toy cache behave as a large one: many blocks, and no file that is verified whole at opening."""
    monkeypatch.setattr(block_sums, "_BLOCK_BYTES", 56)
    monkeypatch.setattr(manifest, "_SMALL_FILE_BYTES", 0)


@pytest.fixture
def verified_bytes(monkeypatch):
    """The size of each block that is verified."""
    sizes = []
    matches = block_sums.BlockSums.matches

    def counting(self, block, data):
        sizes.append(len(data))
        return matches(self, block, data)

    monkeypatch.setattr(block_sums.BlockSums, "matches", counting)
    return sizes


def opener(folder, kind="concatenated", length=16):
    path = write_lines(folder / "a.jsonl", RECORDS)
    return lambda: corpus(folder, path, length, validation=0.3, **KINDS[kind])


def plain(row):
    return {name: values.tolist() for name, values in row.items()}


def content(opened):
    """The counts, and then every row."""
    yield opened.counts
    for part in (opened.train, opened.validation):
        for row in range(len(part)):
            yield plain(part[row])


def rot(path, place, *, keep_mtime=True):
    """Change one bit of a file."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(place)
        changed = file.read(1)[0] ^ 1
        file.seek(place)
        file.write(bytes([changed]))
    set_mtime(path, status, keep_mtime)


def set_mtime(path, status, keep):
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keep else 10**9)))


def cached(folder, name):
    (path,) = folder.glob(f"cache/*/{name}")
    return path


def make_read_only(monkeypatch):
    """File modes don't stop root, so the refusals are simulated."""

    def refuse(*_, **__):
        raise PermissionError("read-only")

    monkeypatch.setattr(os, "access", lambda _path, mode: mode != os.W_OK)
    monkeypatch.setattr(Path, "touch", refuse)
    monkeypatch.setattr("ds_pipeline_data.corpus.cache.folders.lock_if_possible", refuse)


def assert_no_row_changes(opened, reopen, expected):
    """Each row is right or refused, and after a refusal the next opening gives all of them."""
    try:
        for found, right in zip(content(opened), expected, strict=True):
            assert found == right
    except CacheDamageError:
        assert list(content(reopen())) == expected


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(
    how=st.sampled_from(["flip", "flip", "zero", "cut", "delete"]),
    share=st.integers(0, 999),
    keep_mtime=st.booleans(),
    while_open=st.booleans(),
)
def test_no_damage_to_any_file_changes_a_row(tmp_path_factory, small_blocks, kind, how, share, keep_mtime, while_open):
    folder = tmp_path_factory.mktemp("damage")
    reopen = opener(folder, kind)
    expected = list(content(reopen()))
    for path in sorted(folder.glob("cache/**/*-*/*")):
        status = path.stat()
        sound = path.read_bytes()
        place = len(sound) * share // 1000
        opened = reopen()
        if how == "flip":
            rot(path, place)
        elif how == "zero":
            path.write_bytes(sound[:place] + bytes(len(sound[place : place + 64])) + sound[place + 64 :])
        elif how == "cut":
            os.truncate(path, place)
        if how == "delete":
            path.unlink()
        else:
            set_mtime(path, status, keep_mtime)
        assert_no_row_changes(opened if while_open else reopen(), reopen, expected)
        path.write_bytes(sound)


@pytest.mark.parametrize("kind", KINDS)
def test_rot_in_any_block_of_the_index_does_not_reach_a_new_plan(tmp_path, small_blocks, kind):
    path = write_lines(tmp_path / "a.jsonl", RECORDS)
    expected = list(content(corpus(tmp_path, path, 16, validation=0.3, **KINDS[kind])))
    index = cached(tmp_path, "train.idx")
    sound = index.read_bytes()
    for place in range(2, len(sound), 16):
        for plan in tmp_path.glob("cache/rows-*"):
            shutil.rmtree(plan)
        rot(index, place)
        assert list(content(corpus(tmp_path, path, 16, validation=0.3, **KINDS[kind]))) == expected
        status = index.stat()
        index.write_bytes(sound)
        set_mtime(index, status, keep=True)


def test_a_changed_count_in_a_manifest_is_noticed(tmp_path, caplog):
    reopen = opener(tmp_path, "masked")
    counts = reopen().counts
    for report in tmp_path.glob("cache/rows-*/manifest.json"):
        report.write_text(report.read_text().replace('"truncated": 0', '"truncated": 1'))
    assert reopen().counts == counts
    assert "manifest.json fails its checksum" in caplog.text


@pytest.mark.parametrize("keep_mtime", [False, True])
def test_a_zeroed_page_is_prepared_again_at_the_start_or_after_its_row_is_refused(tmp_path, caplog, keep_mtime):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "abcdefg" * 30_000}])
    expected = plain(corpus(tmp_path, path, 2048).train[32])
    tokens = cached(tmp_path, "train.bin")
    status = tokens.stat()
    with tokens.open("r+b") as file:
        file.seek(2**17)
        file.write(bytes(4096))
    set_mtime(tokens, status, keep_mtime)
    if keep_mtime:
        with pytest.raises(dpd.DataError, match=r"train.bin fails its checksum in block 2 .*Start again"):
            corpus(tmp_path, path, 2048).train[32]
    assert plain(corpus(tmp_path, path, 2048).train[32]) == expected
    assert caplog.text.count(WARNING) == 1
    assert not list(tmp_path.glob("cache/*/damaged"))


def test_rot_in_a_small_file_is_mended_at_the_start(tmp_path):
    reopen = opener(tmp_path)
    expected = list(content(reopen()))
    rot(cached(tmp_path, "train.bin"), 100)
    assert list(content(reopen())) == expected


@pytest.mark.parametrize("length", [5, 16, 100])
def test_gathering_refuses_exactly_the_rows_that_touch_the_damaged_block(tmp_path, small_blocks, length):
    reopen = opener(tmp_path, length=length)
    expected = [row["input_ids"].tolist() for row in reopen().train][:-1]
    rot(cached(tmp_path, "train.bin"), 56 * 5)
    rows = reopen().train
    # Twice, since the second time the blocks on either side are verified.
    for row in [*range(len(expected))] * 2:
        if 2 * length * row < 56 * 6 and 2 * length * (row + 1) > 56 * 5:
            with pytest.raises(CacheDamageError, match="block 5 "):
                rows.gather_rows(np.array([[0, row]]), "labels")
        else:
            assert rows.gather_rows(np.array([row]), "input_ids").tolist() == [expected[row]]


@pytest.mark.parametrize("name", ["train.bin", "train.mask", "plan.rows", "plan.spans"])
def test_a_write_after_everything_was_verified_is_noticed_and_so_is_it_in_a_copy(tmp_path, small_blocks, name):
    rows = corpus(tmp_path, write_lines(tmp_path / "a.jsonl", RECORDS), 16, **QA).train
    list(rows)
    rot(cached(tmp_path, name), 9, keep_mtime=False)
    for reader in (rows, pickle.loads(pickle.dumps(rows))):
        with pytest.raises(CacheDamageError, match=f"{name} fails"):
            list(reader)


def test_damage_is_not_skipped_as_a_bad_sample(tmp_path, small_blocks):
    reopen = opener(tmp_path)
    reopen()
    rot(cached(tmp_path, "train.bin"), 200)
    loader = DataLoader(reopen().train, batch_size=2, collate_fn=lambda rows: default_collate(rows))
    rehearsal = dpd.Rehearsal(loader, 2, inputs="input_ids", labels="input_ids", on_error="skip", max_skips=100)
    with pytest.raises(dpd.DataError, match="the cache is damaged"):
        list(itertools.islice(rehearsal.steps(), 20))


def test_a_worker_refuses_the_row_and_has_it_prepared_again(tmp_path, small_blocks):
    reopen = opener(tmp_path)
    expected = list(content(reopen()))
    rot(cached(tmp_path, "train.bin"), 200)
    batches = iter(DataLoader(reopen().train, sampler=[200 // 32], num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(CacheDamageError, match="block 3 "):
        next(batches)
    assert list(batches) == []
    assert list(content(reopen())) == expected


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
def test_a_start_reads_little_and_a_copy_is_read_whole_only_once(tmp_path, monkeypatch, verified_bytes, packing):
    monkeypatch.setattr(block_sums, "_BLOCK_BYTES", 1024)
    monkeypatch.setattr(manifest, "_SMALL_FILE_BYTES", 1024)
    path = write_lines(tmp_path / "a.jsonl", numbered(5000))
    corpus(tmp_path, path, packing=packing)
    files = [file for file in tmp_path.glob("cache/*/*") if file.suffix in (".bin", ".idx", ".rows", ".spans")]
    size = sum(file.stat().st_size for file in files)

    def read_by_a_start():
        verified_bytes.clear()
        corpus(tmp_path, path, packing=packing)
        return sum(verified_bytes)

    assert read_by_a_start() < size / 20
    for file in files:
        set_mtime(file, file.stat(), keep=False)
    assert read_by_a_start() >= size
    assert read_by_a_start() < size / 20


def test_a_block_is_verified_once(tmp_path, small_blocks, verified_bytes):
    rows = opener(tmp_path)().train
    verified_bytes.clear()
    for _ in range(2):
        rows.gather_rows(np.array([0, 3, 3]), "labels")
        list(rows)
    assert sum(verified_bytes) == cached(tmp_path, "train.bin").stat().st_size


@pytest.mark.parametrize("keep_mtime", [False, True])
def test_of_several_processes_that_find_damage_one_prepares_again(tmp_path, small_blocks, keep_mtime):
    reopen = opener(tmp_path, "masked")
    expected = list(content(reopen()))
    rot(cached(tmp_path, "train.bin"), 200, keep_mtime=keep_mtime)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    preparations = context.Value("i", 0)

    def count(record):
        with preparations.get_lock():
            preparations.value += record.msg.startswith("Tokenized")

    def read():
        logging.getLogger("ds_pipeline_data.corpus").addFilter(count)
        barrier.wait(60)
        assert_no_row_changes(reopen(), reopen, expected)

    processes = [context.Process(target=read, daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert preparations.value == 1


def test_a_mark_from_a_reader_of_the_replaced_file_prepares_nothing(tmp_path, small_blocks, caplog):
    reopen = opener(tmp_path)
    stale = reopen()
    rot(cached(tmp_path, "train.bin"), 200, keep_mtime=False)
    reopen()
    with pytest.raises(CacheDamageError):
        list(content(stale))
    reopen()
    assert caplog.text.count(WARNING) == 1
    assert not list(tmp_path.glob("cache/*/damaged"))


def test_rows_that_come_out_differently_the_second_time_have_another_key_and_reach_no_earlier_reader(
    tmp_path, monkeypatch
):
    reopen = opener(tmp_path)
    earlier = reopen().train
    cached(tmp_path, "train.bin").unlink()
    all_entries = tokenizing._all_entries
    monkeypatch.setattr(tokenizing, "_all_entries", lambda *given: list(all_entries(*given))[::-1])
    assert reopen().train.rows._file.content_key != earlier.rows._file.content_key
    with pytest.raises(CacheDamageError):
        list(pickle.loads(pickle.dumps(earlier)))


def test_a_read_only_cache_is_verified_as_it_is_read(tmp_path, small_blocks, monkeypatch):
    reopen = opener(tmp_path)
    expected = list(content(reopen()))
    tokens = cached(tmp_path, "train.bin")
    set_mtime(tokens, tokens.stat(), keep=False)
    make_read_only(monkeypatch)
    assert list(content(reopen())) == expected
    rot(tokens, 200)
    with pytest.raises(CacheDamageError, match=r"block 3 .*Delete"):
        list(content(reopen()))
    os.truncate(tokens, 4)
    with pytest.raises(CacheDamageError, match=r"has 4 bytes.*read-only"):
        reopen()


def test_a_read_only_cache_serves_a_large_file_that_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_QUICKLY_HASHED_BYTES", 0)
    path = write_lines(tmp_path / "a.jsonl", RECORDS)
    expected = list(content(corpus(tmp_path, path, validation=0.3)))
    moved = path.rename(tmp_path / "b.jsonl")
    make_read_only(monkeypatch)
    assert list(content(corpus(tmp_path, moved, validation=0.3))) == expected


def test_the_token_files_of_a_cache_without_checksums_open_as_megatrons_pairs(tmp_path):
    prefixes = [path.with_suffix("") for path in RELEASED.glob("cache/tokens-*/train.mask")]
    assert prefixes
    for prefix in prefixes:
        rows = list(corpus(tmp_path, prefix, 64, packing="none").train)
        tokens = np.fromfile(prefix.with_suffix(".bin"), "<u2")
        is_trained = np.fromfile(prefix.with_suffix(".mask"), np.bool_)
        assert np.concatenate([row["input_ids"] for row in rows]).tolist() == tokens.tolist()
        assert (np.concatenate([row["labels"] for row in rows]) != -100).tolist() == is_trained.tolist()
