"""Text, chats and token files."""

import csv
import doctest
import gzip
import io
import json
import multiprocessing
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

import ds_pipeline_data as dpd
import ds_pipeline_data.corpus
from ds_pipeline_data.corpus import (
    CorpusSpec,
    TextStream,
    TokenFile,
    TokenFileWriter,
    TokenRows,
    load_tokenizer,
    open_corpus,
    streaming,
)
from ds_pipeline_data.corpus.best_fit import best_fit
from ds_pipeline_data.corpus.entries import entries
from ds_pipeline_data.corpus.formats import decoding
from ds_pipeline_data.corpus.inputs import find_inputs

TOKENIZER = load_tokenizer("bytes")
END = "<|end|>"
PAIRS = [["007", "NA"], ["2024-01-02", 'say "héllo", then\ngo'], ["null", "1e3"]]
RECORDS = [{"q": question, "a": answer} for question, answer in PAIRS]
QA = {"prompt": "q", "completion": "a"}


def read(path, **settings):
    spec = CorpusSpec(str(path), **settings)
    return [entry.values for one in find_inputs(spec) for entry in entries(one.read(), spec)]


def corpus(tmp_path, path, length=32, tokenizer=TOKENIZER, **settings):
    return open_corpus(CorpusSpec(str(path), **settings), tokenizer, length, cache_dir=tmp_path / "cache")


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def as_csv(delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([["q", "a"], *PAIRS])
    return text.getvalue()


JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
FILES = {
    "plain.jsonl": JSON_LINES,
    "blank lines.jsonl": "\n" + JSON_LINES.replace("}\n", "}\n \n"),
    "list.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "lines.json": JSON_LINES,
    "plain.csv": as_csv(),
    "semicolons.CSV": "sep=;\n" + as_csv(";") + ";\n\n",
    "capitals.csv": as_csv().replace("q,a", "Q, A", 1).replace("007,", "007, "),
    "titled.tsv": "Exported questions\n\n" + as_csv("\t"),
}
SAVED_AS = {
    "clean": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_like_clean_ones_and_text_stays_text(tmp_path, name, saved_as):
    (tmp_path / name).write_bytes(SAVED_AS[saved_as](FILES[name]))
    assert read(tmp_path / name, **QA) == PAIRS


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_text_file_is_one_document_or_its_paragraphs_or_its_lines(tmp_path, saved_as):
    (path := tmp_path / "a.txt").write_bytes(SAVED_AS[saved_as]("\n\n one\ntwo\n\n\nthrée\n\n"))
    assert read(path) == [[" one\ntwo\n\n\nthrée"]]
    assert read(path, documents="paragraph") == [[" one\ntwo"], ["thrée"]]
    assert read(path, documents="line") == [[" one"], ["two"], ["thrée"]]


@given(st.lists(st.sampled_from(["word", " ", "\n", "\n\n", "é" * 3000, "a b\n" * 500]), max_size=20))
def test_a_long_text_is_read_in_stretches_that_lose_nothing(tmp_path_factory, pieces):
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_text(text := f"a{''.join(pieces)}z")
    stretches = [values[0] for values in read(path)]
    assert "".join(stretches) == text
    assert max(map(len, stretches)) <= 4096


def test_parquet_gzip_globs_other_encodings_and_dataset_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (folder := tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), folder / "train.parquet")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(JSON_LINES.encode()))
    (tmp_path / "old.csv").write_bytes(as_csv().encode("cp1252"))
    (tmp_path / "long.json").write_text(json.dumps(RECORDS * 3000))
    assert read(folder / "*.parquet", **QA) == read(tmp_path / "b.jsonl.gz", **QA) == PAIRS
    assert read(tmp_path / "old.csv", encoding="cp1252", **QA) == PAIRS
    assert read(tmp_path / "long.json", **QA) == PAIRS * 3000
    assert read(folder, format="hub", **QA) == read(folder, format="hub", streaming=True, **QA) == PAIRS
    assert corpus(tmp_path, folder, 64, format="hub", **QA).counts["documents"] == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"q": "1", "a": "2"}\n\n{"q": "1", "a": \n', "a.jsonl, line 3: this isn't JSON"),
        (
            "a.jsonl",
            b'{"q": "1", "a": "2"}\n{"q": "1", "b": "2"}',
            r"line 2: there is no column 'a', only \['q', 'b'\]",
        ),
        ("a.jsonl", b'{"q": "1", "a": null}', "line 1: column 'a' is None, not text"),
        ("a.jsonl", b'["q", "a"]', "line 1: a record must be an object"),
        ("a.jsonl", b'\n{"q": "caf\xe9", "a": ""}', "line 2: the byte 0xe9.*encoding: cp1252"),
        ("a.jsonl", b'{"q": "\\ud83d", "a": ""}', "line 1.*surrogate"),
        ("a.jsonl", JSON_LINES.encode("utf-16-le"), "line 1: the byte 0x00"),
        ("a.jsonl", b'{"q": "' + b"x" * 2000, "line 1.*longer than the limit of 1,000"),
        ("a.jsonl", b"\n", "no text in"),
        ("a.json", b'[\n{"q": "1", "a": "2"},\n{"q": "1" "a": "2"}\n]', "a.json, line 3: this isn't JSON"),
        ("a.json", b'[\n{"q": "1", "a": "2"},\n', "a.json, line 3: this isn't JSON"),
        ("a.csv", b'q,a\n"x\ny",1\n1,2,3\n', "a.csv, line 4.*3 fields, and the header has 2"),
        ("a.csv", b'q,a\n1,2\n"open,2\n3,4\n', "a.csv, line 3.*isn't valid CSV"),
        ("a.csv", b"question,answer\n1,2\n", r"no header with the columns \['q', 'a'\]: line 1 is 'question,answer'"),
        ("a.parquet", b"PAR1", "a.parquet can't be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-9], "a.jsonl.gz can't be read.*cut short"),
        ("a.docx", b"", "format of .*a.docx can't be told"),
        ("absent/*.txt", None, "no file matches"),
    ],
)
def test_a_bad_file_gives_the_file_the_line_and_the_cause_and_caches_nothing(
    tmp_path, monkeypatch, name, content, message
):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 1000)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(dpd.DataError, match=message):
        corpus(tmp_path, tmp_path / name, **QA)
    assert content == b"\n" or not list(tmp_path.glob("cache/tokens-*"))


def trained_text(row, tokenizer=TOKENIZER):
    return tokenizer.decode(row["labels"][row["labels"] >= 0])


def test_plain_text_is_concatenated_and_cut_with_nothing_lost(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "first one"}, {"text": " "}, {"text": f"a {END} b"}])
    rows = list(corpus(tmp_path, path, 8).train)
    tokens = [token for row in rows for token in row["input_ids"].tolist()]
    assert tokens == [*b"first one", 256, *f"a {END} b".encode(), 256, 0, 0]
    assert rows[-1]["labels"].tolist()[-3:] == [256, -100, -100]
    assert corpus(tmp_path, path, 8, parse_special_tokens=True).counts["tokens"] == 16


def test_packed_answers_are_kept_apart_and_truncations_counted(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"q": "ab", "a": "c"}, {"q": "d", "a": "ef"}, {"q": "g", "a": "h" * 20}])
    packed = corpus(tmp_path, path, 12, separator=":", **QA)
    assert packed.counts == {"documents": 3, "tokens": 22, "truncated": 1, "rows": 2, "slots": 24}
    row = pickle.loads(pickle.dumps(packed.train))[1]
    assert row["position_ids"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 0]
    assert (TOKENIZER.decode(row["input_ids"][:10]), trained_text(row)) == (f"ab:c{END}d:ef{END}", f"c{END}ef{END}")
    assert [len(row["labels"]) for row in corpus(tmp_path, path, 12, packing="none", **QA).train] == [4, 4, 12]


REWRITES_HISTORY = (
    "{% for m in messages %}[{{ m.role }}]{% if loop.last %}(now){% endif %}{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.mark.parametrize("template", [None, REWRITES_HISTORY])
def test_a_chat_is_trained_on_its_answers_alone(tmp_path, template):
    turns = [
        ("system", "Be brief."),
        ("user", f"What is {END}?"),
        ("assistant", "A tóken."),
        ("user", "So?"),
        ("assistant", "Yes"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    tokenizer = load_tokenizer("bytes", template)
    (row,) = corpus(
        tmp_path, write_lines(tmp_path / "a.jsonl", [{"m": messages}]), 200, tokenizer, messages="m", packing="none"
    ).train
    assert tokenizer.decode(row["input_ids"]) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert trained_text(row) == f"A tóken.{END}Yes{END}"
    assert row["input_ids"].tolist().count(256) == 5, "the one in the question stays text"


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"from": "gpt", "value": "x"}], "must be a list of"),
        ([{"role": "user", "content": "x"}], "no message has the role"),
        ("hi", "must be a list"),
    ],
)
def test_a_bad_chat_gives_its_line(tmp_path, messages, problem):
    with pytest.raises(dpd.DataError, match=f"a.jsonl, line 1: .*{problem}"):
        corpus(tmp_path, write_lines(tmp_path / "a.jsonl", [{"m": messages}]), messages="m")


@given(st.lists(st.integers(1, 50), max_size=60))
def test_best_fit_places_each_example_once_in_rows_that_cannot_be_merged(lengths):
    rows = best_fit(lengths, 50)
    loads = sorted(sum(lengths[example] for example in row) for row in rows)
    assert sorted(example for row in rows for example in row) == list(range(len(lengths)))
    assert all(load <= 50 for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > 50


def test_best_fit_fills_98_percent_at_typical_lengths_and_its_plan_never_moves():
    lengths = np.random.default_rng(0).gamma(8, 22, 1300).astype(int).tolist()
    assert sum(lengths) / (1024 * len(best_fit(lengths, 1024))) >= 0.98
    assert best_fit([3, 7, 5, 2, 5, 4, 3], 10) == [[1, 0], [2, 4], [5, 6, 3]]


def numbered(count, start=0):
    return [{"text": f"<{number}>"} for number in range(start, start + count)]


def documents(rows):
    text = "".join(TOKENIZER.decode(row["input_ids"]) for row in rows)
    return [document.strip("\0") for document in text.split(END)[:-1]]


def test_the_validation_split_depends_on_content_alone(tmp_path):
    forward, backward = (write_lines(tmp_path / f"{step}.jsonl", numbered(400)[::step]) for step in (1, -1))
    one, other = corpus(tmp_path, forward, validation=0.1), corpus(tmp_path, backward, 64, validation=0.1)
    assert sorted(documents(one.validation)) == sorted(documents(other.validation))
    assert 25 < len(documents(one.validation)) < 55
    assert sorted(documents(one.train) + documents(one.validation)) == sorted(
        record["text"] for record in numbered(400)
    )


def test_an_empty_file_among_others_is_reported(tmp_path, caplog):
    write_lines(tmp_path / "a.jsonl", numbered(3)), write_lines(tmp_path / "b.jsonl", [])
    assert corpus(tmp_path, tmp_path / "*.jsonl").counts["documents"] == 3
    assert "b.jsonl has no text" in caplog.text


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(tmp_path):
    def made(path, **options):
        corpus(tmp_path, path, **options)
        return len(list(tmp_path.glob("cache/tokens-*")))

    path = write_lines(tmp_path / "a.jsonl", numbered(5))
    assert made(path) == made(path, length=16) == made(write_lines(tmp_path / "copy.jsonl", numbered(5))) == 1
    before = path.stat()
    os.utime(write_lines(path, numbered(5, 1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (made(path), made(path, parse_special_tokens=True), made(path, tokenizer=load_tokenizer("bytes", "x"))) == (
        2,
        3,
        4,
    )
    for file in tmp_path.glob("cache/tokens-*/train.bin"):
        os.truncate(file, 4)
    with pytest.raises(dpd.DataError, match=r"damaged.*Delete that folder"):
        made(path)


def test_of_several_processes_one_prepares_and_the_rest_wait(tmp_path):
    path, context = write_lines(tmp_path / "a.jsonl", numbered(5000)), multiprocessing.get_context("fork")
    results = context.Queue()

    def prepare():
        import logging

        logging.getLogger("ds_pipeline_data").addFilter(lambda record: results.put("tokenized"))
        results.put(len(corpus(tmp_path, path).train))

    processes = [context.Process(target=prepare) for _ in range(3)]
    for process in processes:
        process.start()
    found = [results.get(timeout=60) for _ in range(4)]
    for process in processes:
        process.join()
    assert results.empty()
    assert sorted(found, key=str) == [len(corpus(tmp_path, path).train)] * 3 + ["tokenized"]


def test_memory_while_preparing_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("ds_pipeline_data.corpus.tokenizing._WINDOW_BYTES", 2**14)
    monkeypatch.setattr("ds_pipeline_data.corpus.packing_plan._PACKING_WINDOW", 500)
    peaks = []
    for count in (1000, 1000, 8000):
        path = write_lines(tmp_path / "a.jsonl", numbered(count, len(peaks)))
        tracemalloc.start()
        corpus(tmp_path, path, packing="best_fit")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 150_000


def megatron_files(prefix, sequences, bounds, code=8, dtype="<u2"):
    sizes = [len(sequence) for sequence in sequences]
    offsets = np.cumsum([0, *sizes[:-1]]) * np.dtype(dtype).itemsize
    columns = struct.pack(f"<{len(sizes)}i{len(sizes)}q{len(bounds)}q", *sizes, *offsets, *bounds)
    prefix.with_suffix(".idx").write_bytes(
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(bounds)) + columns
    )
    prefix.with_suffix(".bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return prefix


@pytest.mark.parametrize(("code", "dtype"), [(1, "u1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")])
def test_megatrons_token_files_are_read_in_place(tmp_path, code, dtype):
    prefix = megatron_files(tmp_path / "a", [[1, 2], [3], [4, 5, 6], [7]], [0, 2, 3, 4], code, dtype)
    assert [row["input_ids"].tolist() for row in corpus(tmp_path, tmp_path / "a.*", 4).train] == [
        [1, 2, 3, 4],
        [5, 6, 7, 0],
    ]
    assert not (tmp_path / "cache").exists()
    split = corpus(tmp_path, prefix, 4, packing="none", validation=0.3)
    assert [[row["input_ids"].tolist() for row in part] for part in (split.train, split.validation)] == [
        [[1, 2, 3], [4, 5, 6]],
        [[7]],
    ]


def test_what_we_write_is_megatrons_format(tmp_path):
    megatron_files(tmp_path / "theirs", [[1, 2], [3, 4, 5]], [0, 1, 2])
    with TokenFileWriter(tmp_path / "ours", 1000) as writer:
        writer.add([1, 2])
        writer.add([3, 4, 5])
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-1], "a.bin has 5 bytes, but a.idx describes 6: it is truncated"),
        (".idx", lambda data: data[:-1], "a.idx is truncated"),
        (".idx", lambda data: data[:12], "a.idx is truncated"),
        (".idx", lambda data: b"TNTIDX" + data, "memory-mapped"),
        (".idx", lambda data: data[:17] + b"\6" + data[18:], "type code 6"),
    ],
)
def test_a_damaged_token_file_is_refused(tmp_path, suffix, damage, message):
    path = megatron_files(tmp_path / "a", [[1, 2], [3]], [0, 1, 2]).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(dpd.DataError, match=message):
        TokenFile(path)


def test_tokens_beyond_the_vocabulary_are_an_error_at_their_step(tmp_path):
    rows = TokenRows(megatron_files(tmp_path / "a", [[1] * 40 + [999] * 8], [0, 1]), 4, vocabulary=257)
    run, trained = dpd.Rehearsal(rows, micro_batch_size=2, inputs="input_ids", shuffle=False), []
    with pytest.raises(dpd.DataError, match=r"step 6.*rows \[10, 11\].*to 999, and the vocabulary has 257"):
        trained.extend(run.steps(epochs=1))
    assert len(trained) == 5


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
@pytest.mark.parametrize("files", [1, 3])
def test_a_stream_gives_every_token_once_and_resumes_from_its_own_state(tmp_path, monkeypatch, caplog, packing, files):
    monkeypatch.setattr(streaming, "_WINDOW_BYTES", 600)
    for file in range(files):
        write_lines(tmp_path / f"{file}.jsonl", numbered(60 // files, file * 60 // files))
    spec = CorpusSpec(str(tmp_path / "*.jsonl"), packing=packing, validation=0.2, streaming=True)
    prepared = corpus(tmp_path, spec.path, 16, validation=0.2)

    def tokens(*parts):
        return sorted(token for part in parts for row in part for token in row["input_ids"].tolist() if token)

    assert tokens(*(TextStream(spec, TOKENIZER, 16, shard=dpd.Shard(index, 2)) for index in range(2))) == tokens(
        prepared.train
    )
    assert tokens(TextStream(spec, TOKENIZER, 16, held_out=True)) == tokens(prepared.validation)
    report = dpd.check_resume(
        lambda: DataLoader(TextStream(spec, TOKENIZER, 16), 2), micro_batch_size=2, epochs=2, inputs="input_ids"
    )
    assert report.steps > 10
    assert "Replay" not in caplog.text


@pytest.mark.parametrize(
    "fields", [{"inputs": ("input_ids", "position_ids"), "labels": "labels"}, {"inputs": "input_ids"}]
)
def test_gathering_token_rows_gives_what_reading_them_one_by_one_gives(tmp_path, caplog, fields):
    class OneByOne(TokenRows):
        pass

    def run(kind, first=1):
        rows = kind(megatron_files(tmp_path / f"{first}", [list(range(first, first + 398))], [0, 1]), 4)
        return dpd.Rehearsal(rows, micro_batch_size=2, micro_batches=3, **fields)

    quick, slow = run(TokenRows), run(OneByOne)
    assert [type(each._leader.reader.source).__name__ for each in (quick, slow)] == ["Gathered", "Indexed"]
    assert repr(list(quick.steps(epochs=3))) == repr(list(slow.steps(epochs=3)))
    assert quick.state_dict() == slow.state_dict()
    for first in (1, 2):
        run(TokenRows, first).load_state_dict(quick.state_dict())
        assert ("THE DATA HAS CHANGED" in caplog.text) == (first == 2)


ROW_FIELDS = ["input_ids", "position_ids", "labels"]


@pytest.mark.parametrize("field", ROW_FIELDS)
@pytest.mark.parametrize("vocabulary", [None, 100])
def test_gather_rows_equals_default_collation_and_declines_the_padded_row(tmp_path, field, vocabulary):
    prefix = megatron_files(tmp_path / "a", [list(range(1, 31))], [0, 1])
    rows = TokenRows(prefix, 4, span=(3, 25), vocabulary=vocabulary)
    step = [[4, 0], [2, 2]]
    gathered = rows.gather_rows(np.array(step), field)
    assert gathered.dtype == np.int64
    assert gathered.tolist() == [default_collate([rows[row] for row in batch])[field].tolist() for batch in step]
    for padded_or_absent in (5, -1, 6):
        assert rows.gather_rows(np.array([[0, padded_or_absent]]), field) is None
    unpadded = TokenRows(prefix, 5, vocabulary=vocabulary)
    assert unpadded.gather_rows(np.array([5]), field).tolist() == [unpadded[5][field].tolist()]


@pytest.mark.parametrize("field", ROW_FIELDS)
@pytest.mark.parametrize(("code", "dtype", "token"), [(8, "<u2", 100), (4, "<i4", 100), (4, "<i4", -1), (3, "<i2", -1)])
def test_gather_rows_declines_a_token_outside_the_vocabulary(tmp_path, field, code, dtype, token):
    rows = TokenRows(megatron_files(tmp_path / "a", [[0, 99, 1, token]], [0, 1], code, dtype), 2, vocabulary=100)
    assert rows.gather_rows(np.array([0]), field) is not None
    assert rows.gather_rows(np.array([0, 1]), field) is None


def test_gather_rows_declines_an_unknown_field_and_a_targets_mask(tmp_path):
    for name in ("plain", "masked"):
        with TokenFileWriter(tmp_path / name, 10, with_targets=name == "masked") as writer:
            writer.add([1, 2, 3, 4])
    assert TokenRows(tmp_path / "plain", 2).gather_rows(np.array([0]), "attention_mask") is None
    for field in ROW_FIELDS:
        assert TokenRows(tmp_path / "masked", 2).gather_rows(np.array([0]), field) is None


def run_docstring_example(package, name):
    """Run the example of one public name, with only the package's public names and `Path` at hand."""
    names = {public: getattr(package, public) for public in package.__all__}
    example = doctest.DocTestParser().get_doctest(names[name].__doc__, {**names, "Path": Path}, name, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("name", ds_pipeline_data.corpus.__all__)
def test_the_example_of_each_public_name_runs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    run_docstring_example(ds_pipeline_data.corpus, name)
