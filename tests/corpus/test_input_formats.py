"""Input files of every format, as people save them."""

import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_corpora import PAIRS, QA, RECORDS, TOKENIZER, corpus, numbered, write_lines

import ds_pipeline_data as dpd
import ds_pipeline_data.corpus
from ds_pipeline_data.corpus import (
    CorpusSpec,
)
from ds_pipeline_data.corpus.omissions import Omissions
from ds_pipeline_data.corpus.readers import decoding
from ds_pipeline_data.corpus.readers.inputs import find_inputs
from ds_pipeline_data.corpus.tokenize.encoder import RecordEncoder


def read(path, **settings):
    spec = CorpusSpec(str(path), **settings)
    rules = RecordEncoder(spec, TOKENIZER)
    found = [entry for one in find_inputs(spec) for entry in rules.entries(one.records(spec), Omissions(False))]
    return [list(entry.content) if spec.has_answers else [entry.content.text] for entry in found]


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


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["plain.jsonl", "list.json", "plain.csv", "a.txt"])
def test_a_file_that_is_not_utf_8_needs_its_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES.get(name, "thrée").encode(encoding))
    columns, expected = (QA, PAIRS) if name in FILES else ({}, [["thrée"]])
    with pytest.raises(dpd.DataError, match=f"{name}, line .*`encoding: {encoding}`"):
        read(tmp_path / name, **columns)
    assert read(tmp_path / name, encoding=encoding, **columns) == expected


def test_a_wrong_encoding_or_an_archive_is_refused_and_a_byte_order_mark_is_no_text(tmp_path):
    (path := tmp_path / "a.txt").write_text("one", encoding="utf-8-sig")
    assert read(path, encoding="utf-8") == [["one"]]
    with pytest.raises(dpd.DataError, match=r"a\.txt can't be read as utf-16"):
        read(path, encoding="utf-16")
    with pytest.raises(dpd.DataError, match="no text encoding"):
        corpus(tmp_path, path, encoding="base64")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "one")
        archive.writestr("b.txt", "two")
    with pytest.raises(dpd.DataError, match=r"a\.zip"):
        read(tmp_path / "a.zip", format="text")


@pytest.mark.parametrize(
    ("body", "as_csv"),
    [
        ('A\t"Begin\nB\tmiddle\nC\tend."\n', [["A", "Begin\nB\tmiddle\nC\tend."]]),
        ('A\t"Hello"\n', [["A", "Hello"]]),
        ('A\t"Hello," she said.\n', None),
    ],
)
def test_a_tsv_file_whose_quotes_may_be_text_asks_for_quoting(tmp_path, body, as_csv):
    # Beyond the first records, which are looked at before anything is tokenized.
    (path := tmp_path / "a.tsv").write_text("q\ta\n" + "1\t2\n" * 100 + body)
    as_typed = [line.split("\t") for line in body.splitlines()]
    assert read(path, quoting="none", **QA)[100:] == as_typed
    if as_csv:
        assert read(path, quoting="csv", **QA)[100:] == as_csv
    assert corpus(tmp_path, path, quoting="none", **QA).counts["documents"] == 100 + len(as_typed)
    with pytest.raises(dpd.DataError, match=r"a\.tsv, line 102: .*`quoting: none`"):
        corpus(tmp_path, path, on_bad="skip", **QA)


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_lines_of_a_one_column_tsv_file_are_joined_only_if_its_line_breaks_show_a_cell(tmp_path, line_break):
    path = tmp_path / "a.tsv"
    path.write_text('text\n"Hello\nsecond\nthird"\nfourth\n', newline=line_break)
    with pytest.raises(dpd.DataError, match=r"may join lines 2 to 4 into one row\. Set `quoting: none`"):
        corpus(tmp_path, path)
    assert read(path, quoting="none") == [['"Hello'], ["second"], ['third"'], ["fourth"]]
    cells = [["Hello\nsecond\nthird"], ["fourth"]]
    assert read(path, quoting="csv") == cells
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["text"], *cells])
    assert read(path) == cells


def test_a_tsv_file_with_a_quoted_header_has_quoted_cells(tmp_path):
    (tmp_path / "a.tsv").write_text('"q"\t"a"\n"A"\t"Hello"\n')
    assert read(tmp_path / "a.tsv", **QA) == [["A", "Hello"]]


def test_a_list_of_records_may_be_wrapped_in_the_files_only_object(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"version": 1, "authors": [{"name": "N"}], "data": numbered(2)}))
    assert read(path) == [["<0>"], ["<1>"]]
    assert corpus(tmp_path, path).counts["documents"] == 2
    path.write_text(json.dumps({"text": "outer", "replies": numbered(2)}))
    assert read(path) == [["outer"]]
    for content, message in [
        (json.dumps({"test": numbered(1), "train": numbered(1)}), r"under each of \['test', 'train'\]"),
        (json.dumps({"turns": numbered(2)}) * 2, "there is no column 'text'"),
        (json.dumps([{"turns": numbered(2)}]), "there is no column 'text'"),
        (json.dumps({"data": [*numbered(1), {"text": None}]}), r"a\.json, row 2: column 'text' is None"),
    ]:
        path.write_text(content)
        with pytest.raises(dpd.DataError, match=message):
            corpus(tmp_path, path)


def test_a_header_alone_is_said_to_have_no_rows(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,completion\n")
    with pytest.raises(dpd.DataError, match=r"a\.csv: it has no rows"):
        corpus(tmp_path, tmp_path / "a.csv")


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
        ("a.jsonl", b'{"q": "\\ud83d", "a": "2"}', "line 1.*surrogate"),
        ("a.jsonl", JSON_LINES.encode("utf-16-le"), "line 1: the byte 0x00"),
        ("a.jsonl", b'{"q": "' + b"x" * 2000, "line 1.*longer than the limit of 1,000"),
        ("a.jsonl", b"\n", "no text in"),
        ("a.json", b'[\n{"q": "1", "a": "2"},\n{"q": "1" "a": "2"}\n]', "a.json, line 3: this isn't JSON"),
        ("a.json", b'[\n{"q": "1", "a": "2"},\n', "a.json, line 3: this isn't JSON"),
        ("a.csv", b'q,a\n"x\ny",1\n1,2,3\n', "a.csv, line 4.*3 fields, and the header has 2"),
        ("a.csv", b'q,a\n1,2\n"open,2\n3,4\n', "a.csv, line 3.*isn't valid CSV"),
        ("a.csv", b"question,answer\n1,2\n", r"no header with the columns \['q', 'a'\]: line 1 is 'question,answer'"),
        ("a.parquet", b"PAR1", "a.parquet can't be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode(), mtime=0)[:-9], "a.jsonl.gz can't be read.*cut short"),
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


def test_an_empty_file_among_others_is_reported(tmp_path, caplog):
    write_lines(tmp_path / "a.jsonl", numbered(3)), write_lines(tmp_path / "b.jsonl", [])
    assert corpus(tmp_path, tmp_path / "*.jsonl", on_bad="skip").counts["documents"] == 3
    assert "b.jsonl: this file has no text" in caplog.text
