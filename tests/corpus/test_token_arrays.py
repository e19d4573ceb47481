"""Arrays of tokens without an index, and indexes that don't list all their documents."""

import pickle

import numpy as np
import pytest
from toy_corpora import corpus, megatron_files

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import TokenFile
from ds_pipeline_data.corpus.token_files import padding

TOKENS = np.arange(1, 201)


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


def saved(path, array):
    np.save(path, array)
    return path.read_bytes()


def llm_c(magic, version, dtype):
    return np.array([magic, version, len(TOKENS), *[0] * 253], "<i4").tobytes() + TOKENS.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("nanogpt.bin", lambda _: TOKENS.astype("<u2").tobytes(), "uint16"),
        ("bare.npy", lambda _: TOKENS.astype("<u4").tobytes(), "uint32"),
        ("gpt2.bin", lambda _: llm_c(20240520, 1, "<u2"), None),
        ("llama.bin", lambda _: llm_c(20240801, 7, "<u4"), "uint32"),
        ("a.npy", lambda path: saved(path, TOKENS), None),
        ("big-endian.npy", lambda path: saved(path, TOKENS.astype(">i4")), None),
        ("rows.npy", lambda path: saved(path, TOKENS.astype("u1").reshape(20, 10)), None),
    ],
)
def test_an_array_is_read_in_place_and_its_end_is_held_out(tmp_path, name, content, dtype):
    path = tmp_path / name
    path.write_bytes(content(path))
    rows = corpus(tmp_path, path, 10, dtype=dtype).train
    assert ids(rows) == ids(pickle.loads(pickle.dumps(rows))) == TOKENS.reshape(20, 10).tolist()
    assert rows.gather_rows(np.array([3, 0]), "input_ids").tolist() == [ids(rows)[3], ids(rows)[0]]
    split = corpus(tmp_path, tmp_path, 10, dtype=dtype, validation=0.25)
    assert (ids(split.train), ids(split.validation)) == (ids(rows)[:15], ids(rows)[15:])
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.bin", lambda _: bytes(8), {}, r"a\.idx is missing.*`dtype: uint16`"),
        ("a.bin", lambda _: bytes(7), {"dtype": "uint16"}, "7 bytes, which is no whole number of uint16"),
        ("a.bin", lambda _: bytes(8), {"dtype": "float16"}, "`dtype` is 'float16'. Use one of uint8"),
        ("a.bin", lambda _: b"", {"dtype": "uint16"}, "there is no text in"),
        ("a.bin", lambda _: bytes(8), {"dtype": "uint16", "packing": "none"}, "doesn't say where its documents end"),
        ("a.bin", lambda _: llm_c(20240520, 1, "<u2")[:-2], {}, "has 1,422 bytes, but its header describes 1,424"),
        ("a.bin.gz", lambda _: bytes(8), {"dtype": "uint16"}, "Decompress it"),
        ("a.npy", lambda path: saved(path, TOKENS), {"dtype": "uint16"}, "header of .*a.npy says int64"),
        ("a.npy", lambda path: saved(path, TOKENS)[:-1], {}, "but its header describes"),
        ("a.npy", lambda path: saved(path, TOKENS)[:40], {}, "has a damaged header"),
        ("a.npy", lambda path: saved(path, TOKENS / 2), {}, "holds float64"),
        ("a.npy", lambda path: saved(path, np.array([[1], [2, 3]], object)), {}, "holds object.*TokenFileWriter"),
        ("a.npy", lambda path: saved(path, TOKENS.reshape(2, 10, 10)), {}, r"in the shape \(2, 10, 10\)"),
        ("a.npy", lambda path: saved(path, TOKENS.reshape(20, 10).T), {}, "column by column"),
    ],
)
def test_what_is_no_array_of_tokens_is_refused(tmp_path, name, content, settings, message):
    path = tmp_path / name
    path.write_bytes(content(path))
    with pytest.raises(dpd.DataError, match=message):
        corpus(tmp_path, path, **settings)


@pytest.mark.parametrize(("stored", "given"), [("int32", "uint16"), ("int64", "uint32")])
def test_a_type_that_is_too_narrow_is_noticed(tmp_path, stored, given):
    (TOKENS * 1000).astype(stored).tofile(tmp_path / "a.bin")
    with pytest.raises(dpd.DataError, match=f"every second token.*Try `dtype: {stored}`"):
        corpus(tmp_path, tmp_path / "a.bin", dtype=given)
    assert ids(corpus(tmp_path, tmp_path / "a.bin", 200, dtype=stored).train) == [(TOKENS * 1000).tolist()]


@pytest.mark.parametrize(
    ("bounds", "documents"),
    [
        ([], [[1, 2], [3], [4, 5], [6]]),
        ([0], [[1, 2], [3], [4, 5], [6]]),
        ([0, 1], [[1, 2], [3], [4, 5], [6]]),
        ([0, 2], [[1, 2, 3], [4, 5], [6]]),
    ],
)
def test_sequences_that_a_merged_index_does_not_list_are_documents(tmp_path, bounds, documents):
    prefix = megatron_files(tmp_path / "a", [[1, 2], [3], [4, 5], [6]], bounds)
    assert TokenFile(prefix).documents == len(documents)
    assert ids(corpus(tmp_path, prefix, 6).train) == [[1, 2, 3, 4, 5, 6]]
    split = corpus(tmp_path, prefix, 6, packing="none", validation=0.1)
    assert (ids(split.train), ids(split.validation)) == (documents[:-1], documents[-1:])


def test_rows_of_an_array_can_be_packed_and_most_of_a_flat_one_held_out(tmp_path):
    np.save(tmp_path / "rows.npy", TOKENS.reshape(20, 10))
    assert ids(corpus(tmp_path, tmp_path / "rows.npy", 25, packing="none").train) == TOKENS.reshape(20, 10).tolist()
    np.save(tmp_path / "flat.npy", TOKENS)
    rows = corpus(tmp_path, tmp_path / "flat.npy", 50, validation=0.75).train
    assert ids(rows) == [TOKENS[:50].tolist()]


PADDED = [[1, 2, 3, 4, 5], [6, 7, -1, -1, -1], [-1, -1, 8, -1, 9], [-1] * 5, [10, 11, 12, 13, -1]]


def padded_with(path, pad, dtype="int32"):
    np.save(path, np.array([[pad if token < 0 else token for token in row] for row in PADDED], dtype))
    return path


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 2, 3], [4, 5, 6], [7, 0, 0]], "row 3 of .*a.npy ends with the token 0 .*`pad_token_id: 0`"),
        ([[1, 2, 3], [4, 5, 6], [9, 9, 7]], "row 3 of .*a.npy begins with the token 9 .*`pad_token_id: none`"),
    ],
)
def test_rows_that_may_be_padded_are_refused_until_the_user_says(tmp_path, monkeypatch, rows, message):
    monkeypatch.setattr(padding, "_TOKENS_AT_ONCE", 6)
    np.save(tmp_path / "a.npy", rows)
    with pytest.raises(dpd.DataError, match=message):
        corpus(tmp_path, tmp_path / "a.npy", 3)
    assert ids(corpus(tmp_path, tmp_path / "a.npy", 3, pad_token_id="none").train) == rows
    with pytest.raises(dpd.DataError, match="`pad_token_id` is '<pad>'"):
        corpus(tmp_path, tmp_path / "a.npy", 3, pad_token_id="<pad>")


@pytest.mark.parametrize(
    ("pad", "dtype", "documents"),
    [
        (0, "uint8", [[1, 2, 3, 4, 5], [6, 7], [8, 0, 9], [10, 11, 12, 13]]),
        (256, ">i8", [[1, 2, 3, 4, 5], [6, 7, 256], [8, 256, 9], [10, 11, 12, 13, 256]]),
    ],
)
def test_padding_is_not_trained_on_but_the_end_token_is(tmp_path, monkeypatch, pad, dtype, documents):
    monkeypatch.setattr(padding, "_TOKENS_AT_ONCE", 10)
    path = padded_with(tmp_path / "a.npy", pad, dtype)
    split = corpus(tmp_path, path, 5, pad_token_id=pad, packing="none", validation=0.2)
    assert (ids(split.train), ids(split.validation)) == (documents[:-1], documents[-1:])
    tokens = [token for document in documents for token in document]
    assert ids(corpus(tmp_path, path, len(tokens), pad_token_id=pad).train) == [tokens]
    long = corpus(tmp_path, path, 4, pad_token_id=pad, packing="none", on_long="skip").report.too_long
    assert long.places[0] == f"{path}, document 1"


def test_padding_may_be_negative_and_is_only_for_rows(tmp_path):
    np.save(tmp_path / "rows.npy", [[1, 2, -100], [3, -100, -100]])
    assert ids(corpus(tmp_path, tmp_path / "rows.npy", 3, pad_token_id=-100).train) == [[1, 2, 3]]
    np.save(tmp_path / "flat.npy", TOKENS)
    with pytest.raises(dpd.DataError, match=r"`pad_token_id` is 0, which doesn't apply.*two-dimensional"):
        corpus(tmp_path, tmp_path / "flat.npy", pad_token_id=0)
