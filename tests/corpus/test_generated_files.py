"""Generated files, whole and mangled, give the right records or a `DataError` with the place, and nothing else."""

import copy
import csv
import io
import itertools
import json
import re
import struct
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_corpora import QA, TOKENIZER, corpus, megatron_files, numbered
from toy_files import COMPRESSORS, as_bytes, as_lists, records_of, texts_of, write

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec
from ds_pipeline_data.corpus.readers import decoding
from ds_pipeline_data.corpus.readers.inputs import find_inputs

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".csv.gz", ".jsonl.zst"]
PIECES = ["word", "007", "NA", "null", " ", ",", ";", "\t", '"', "\\", "\n", "{", "]", "é", "😀", "\u2028", "\x85"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
WORDS = TEXT.filter(str.strip)
PAIRS = st.lists(st.fixed_dictionaries({"q": WORDS, "a": WORDS}), min_size=1, max_size=6)
INSERTS = [b'"', b",", b"\n", b"\r", b"\0", b"\xff", b"{", b"}", b"[", b"\\", b"1" * 5000, b"[" * 5000, b"\xef\xbb\xbf"]
# Where, as a share of the length; how many bytes go; and what comes in their place.
EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.sampled_from([0, 0, 1, 1, 3, 10**6]), st.sampled_from([b"", *INSERTS])),
    max_size=3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


def mangled(content, edits):
    for thousandths, removed, inserted in edits:
        start = len(content) * thousandths // 1000
        content = content[:start] + inserted + content[start + removed :]
    return content


def line_of(place):
    return int(re.search(r"a\.\w+, line (\d+)", str(place))[1])


def lines_in(content):
    """As an editor shows them, with the mark of a file that was joined on taken off."""
    return [line.removeprefix(b"\xef\xbb\xbf") for line in content.removeprefix(b"\xef\xbb\xbf").splitlines()]


def is_text(text):
    return not re.search("[\0\udc80-\udcff]", text)


@settings(max_examples=200)
@given(PAIRS, EDITS)
def test_each_json_line_is_its_object_or_an_error_at_that_line(folder, records, edits):
    content = mangled(as_bytes(records, ".jsonl"), edits)
    expected = {}
    for number, line in enumerate(lines_in(content), 1):
        try:
            if line.decode().strip():
                value = json.loads(line.decode())
                expected[number] = value if isinstance(value, dict) else None
        except (ValueError, RecursionError):
            expected[number] = None
    (folder / "a.jsonl").write_bytes(content)
    found = records_of(folder / "a.jsonl")
    assert {line_of(record.location): None if record.error else record.fields for record in found} == expected


@settings(max_examples=150)
@given(PAIRS, EDITS)
def test_a_json_list_is_its_objects_or_an_error_with_a_line(folder, records, edits):
    content = mangled(as_bytes(records, ".json"), edits)
    (folder / "a.json").write_bytes(content)
    try:
        expected = json.loads(content.decode())
    except (ValueError, RecursionError):
        expected = None
    found, error = attempt(records_of, folder / "a.json")
    if isinstance(expected, list):
        assert [record.fields for record in found] == expected
    elif error:
        assert 1 <= line_of(error) <= len(content.splitlines()) + 1


def attempt(function, *arguments, **options):
    """Its result, or the message of its `DataError`."""
    try:
        return function(*arguments, **options), None
    except dpd.DataError as error:
        return None, str(error)


@settings(max_examples=200)
@given(PAIRS, EDITS, st.sampled_from([".csv", ".tsv"]))
def test_each_csv_row_is_its_cells_or_an_error_at_that_row(folder, records, edits, suffix):
    header, body = as_bytes(records, suffix).split(b"\n", 1)
    content = header + b"\n" + mangled(body, edits)
    (folder / f"a{suffix}").write_bytes(content)
    lines = [line.decode(errors="surrogateescape") + "\n" for line in lines_in(content)]
    parser = csv.reader(lines, strict=True, delimiter=chr(header[1]))
    next(parser)
    expected, next_line = [], 2
    found, error = attempt(records_of, folder / f"a{suffix}", **QA)
    try:
        for cells in parser:
            if "".join(cells).strip():
                is_good = len(cells) >= 2 and not "".join(cells[2:]).strip() and all(map(is_text, cells))
                expected.append((range(next_line, parser.line_num + 1), cells[:2] if is_good else None))
            next_line = parser.line_num + 1
    except csv.Error:
        assert line_of(error) == next_line
        return
    assert [None if record.error else list(record.fields.values()) for record in found] == [row for _, row in expected]
    assert all(line_of(record.location) in span for record, (span, _) in zip(found, expected, strict=True))


@settings(max_examples=150)
@given(PAIRS, EDITS, st.sampled_from([".csv", ".parquet", ".arrow", ".feather", ".jsonl.zst", ".csv.xz"]))
def test_damage_anywhere_in_any_file_raises_nothing_but_an_error_that_names_it(folder, records, edits, suffix):
    (folder / f"a{suffix}").write_bytes(mangled(as_bytes(records, suffix), edits))
    found, error = attempt(records_of, folder / f"a{suffix}", **QA)
    if not edits:
        assert [record.fields for record in found] == records
    assert error is None or f"a{suffix}" in error


def documents_by_megatron(index, tokens):
    """Each document as its sequences, looked up one by one as Megatron does; None if the index makes no sense."""
    try:
        sequences, bounds = struct.unpack_from("<QQ", index, 18)
        arrays = struct.unpack_from(f"<{sequences}i{sequences}q{bounds}q", index, 34)
    except struct.error:
        return None
    spans = [(arrays[sequences + number] // 2, arrays[number]) for number in range(sequences)]
    pieces = [tokens[start : start + length] for start, length in spans]
    edges = list(arrays[2 * sequences :]) or [0]
    edges += range(max(edges[-1], 0) + 1, sequences + 1)
    return [[token for piece in pieces[start:stop] for token in piece] for start, stop in itertools.pairwise(edges)]


@settings(max_examples=120)
@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=2, max_size=5),
    st.lists(st.tuples(st.integers(0, 10**4), st.sampled_from([0, 1, 2, 3, 4, 127, 255])), max_size=2),
    st.sampled_from([0, 0, 0, 0, 1, 8]),
)
def test_an_index_gives_every_token_once_in_its_document_or_an_error_that_names_it(folder, lengths, changes, cut):
    counter = iter(range(1, 100))
    sequences = [[next(counter) for _ in range(length)] for document in lengths for length in document]
    bounds = [sum(map(len, lengths[:count])) for count in range(len(lengths) + 1)]
    tokens = [token for sequence in sequences for token in sequence]
    index = megatron_files(folder / "a", sequences, bounds).with_suffix(".idx")
    content = bytearray(index.read_bytes())
    for place, byte in changes:
        # Most bytes are the high ones of a number, so half of the changes aim at a low one.
        content[place % len(content) if place % 2 else 18 + place * 2 % (len(content) - 18) // 4 * 4] = byte
    content = content[: len(content) - cut]
    index.write_bytes(content)
    for packing in ("none", "concatenate"):
        found, error = attempt(corpus, folder, index, 64, packing=packing, validation=0.3)
        if error:
            assert changes or cut
            assert "a.idx" in error
            continue
        rows = [[token for token in row["input_ids"].tolist() if token] for row in (*found.train, *found.validation)]
        assert [token for row in rows for token in row] == tokens
        assert packing == "concatenate" or rows == list(filter(None, documents_by_megatron(content, tokens)))


def rows_in_every_format(folder, records, tokenizer=TOKENIZER, suffixes=SUFFIXES):
    paths = [write(folder / f"same{suffix}", records) for suffix in suffixes]
    return [as_lists(corpus(folder, path, 2048, tokenizer, packing="none").train) for path in paths]


@settings(max_examples=5)
@given(
    st.lists(st.fixed_dictionaries({"text": WORDS}), min_size=2, max_size=5)
    | st.lists(st.fixed_dictionaries({"instruction": WORDS, "output": WORDS}, optional={"input": TEXT}), min_size=2)
)
def test_texts_give_the_same_rows_in_every_format(folder, records):
    first, *others = rows_in_every_format(folder, records)
    assert others == [first] * len(others)
    for row, record in zip(first, records, strict=True):
        assert all(text in TOKENIZER.decode(row["input_ids"]) for text in record.values())


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


CHATS = [
    {
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "", "tool_calls": [call("weather", city="Oslo"), call("add", a=1, b=2)]},
            {"role": "tool", "content": "rain", "name": "weather"},
            {"role": "assistant", "content": "Rain."},
        ],
        "tools": [tool("weather", city={"type": "string"}), tool("add", a={"type": "integer", "minimum": 0})],
    },
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
]
# It writes out every key that it is given.
TEMPLATE = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def without_empty_columns(records):
    return [{name: value for name, value in record.fields.items() if value is not None} for record in records]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".feather"])
def test_a_table_gives_back_conversations_without_the_keys_that_it_filled_in(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    path = write(tmp_path / "set" / f"train{suffix}", CHATS)
    assert json.dumps(without_empty_columns(records_of(path, messages="messages"))) == json.dumps(CHATS)
    if suffix == ".parquet":
        for streaming in (False, True):
            found = records_of(path.parent, messages="messages", format="hub", streaming=streaming)
            assert without_empty_columns(found) == CHATS


def test_columns_of_json_and_of_maps_keep_their_own_nulls_and_order(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    records = [{"messages": [{"b": None, "a": 1}]}, {"messages": [{"a": "x", "b": 2.5}]}]
    dataset = datasets.Dataset.from_list(records, datasets.Features({"messages": datasets.List(datasets.Json())}))
    dataset.to_parquet(tmp_path / "set" / "train.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for name, more in [
        ("set", {}),
        ("saved", {}),
        ("set", {"format": "hub"}),
        ("set", {"format": "hub", "streaming": True}),
    ]:
        assert repr([record.fields for record in records_of(tmp_path / name, messages="messages", **more)]) == repr(
            records
        )
    maps = pyarrow.array([[[("b", 1), ("a", None)]]], pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.int8())))
    pyarrow.parquet.write_table(pyarrow.table({"messages": maps}), tmp_path / "maps.parquet")
    assert records_of(tmp_path / "maps.parquet", messages="messages")[0].fields == {"messages": [{"b": 1, "a": None}]}


def test_conversations_and_tokens_give_the_same_rows_in_every_format(tmp_path):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    tokens = [{"input_ids": [5, 6, 7], "attention_mask": [1, 1, 0]}, {"input_ids": [8, 9]}]
    for records in (tokens, CHATS):
        first, *others = rows_in_every_format(tmp_path, records, tokenizer)
        assert len(first) == 2
        assert others == [first] * len(others)


GOOD = b'{"q": "1", "a": "2"}\n'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", GOOD + b'{"q": "1", "a": \n' + GOOD, "this isn't JSON"),
        ("a.jsonl", GOOD + b'{"q": ' + b"[" * 5000 + b"\n" + GOOD, "this record is nested more than 100 levels"),
        ("a.jsonl", GOOD + b'{"q": ' + b"1" * 5000 + b"}\n" + GOOD, "this record has a number of more than 4,300"),
        ("a.jsonl", GOOD + b"[" * 500 + b"]" * 500 + b"\n" + GOOD, "a record must be an object"),
        ("a.jsonl", GOOD + b'{"q": "caf\xe9", "a": "2"}\n' + GOOD, "the byte 0xe9"),
        ("a.jsonl", GOOD + b'{"q": "' + b"x" * 30000 + b'"}\n' + GOOD, "the record is longer than the limit"),
        ("a.json", b"[" + GOOD + b",null," + GOOD + b"]", "a record must be an object"),
        ("a.csv", b"q,a\n1,2,3\n1,2\n1,2\n", "this row isn't valid CSV"),
        ("a.csv", b'q,a\n"caf\xe9\nau lait",2\n1,2\n1,2\n', "the byte 0xe9"),
    ],
    ids=range(9),
)
def test_a_bad_line_names_its_place_and_can_be_skipped(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 10_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(dpd.DataError, match=f"{name}, line 2: {cause}"):
        corpus(tmp_path, tmp_path / name, **QA)
    skipped = corpus(tmp_path, tmp_path / name, on_bad="skip", **QA)
    assert (skipped.counts["documents"], skipped.report.bad.count) == (2, 1)


def test_nesting_has_a_fixed_limit_and_a_json_file_of_lines_can_skip_as_json_lines(tmp_path):
    for depth, is_bad in ((99, False), (100, True)):
        (tmp_path / "a.jsonl").write_text('{"text": "[[", "x": ' + "[" * depth + "]" * depth + "}")
        assert bool(records_of(tmp_path / "a.jsonl")[0].error) == is_bad
    for bad in (b'{"q": ' + b"1" * 5000 + b"}\n", b'{"q": ' + b"[" * 5000 + b"\n"):
        (tmp_path / "a.json").write_bytes(GOOD + bad + GOOD)
        with pytest.raises(dpd.DataError, match=r"a\.json, line 2: .*`format: jsonl`"):
            corpus(tmp_path, tmp_path / "a.json", on_bad="skip", **QA)
        assert corpus(tmp_path, tmp_path / "a.json", on_bad="skip", format="jsonl", **QA).report.bad.count == 1


def test_a_parquet_row_that_is_not_text_is_the_only_one_lost(tmp_path):
    texts = pyarrow.array([b"one", b"caf\xe9", b"two"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    report = corpus(tmp_path, tmp_path / "a.parquet", on_bad="skip").report
    assert report.bad.count == 1
    assert "a.parquet, row 2: a value can't be read" in report.bad.places[0]


def test_csv_has_large_cells_and_optional_columns_in_any_case(tmp_path):
    large = [{"text": "a, b\n" * 100_000}]
    assert [record.fields for record in records_of(write(tmp_path / "large.csv", large))] == large
    (tmp_path / "a.csv").write_text("Instruction,Input,Output\n1,2,3\nInstruction,Input,Output\n4,,6\n")
    assert [record.fields for record in records_of(tmp_path / "a.csv", shape="alpaca")] == [
        {"instruction": "1", "input": "2", "output": "3"},
        {"instruction": "4", "output": "6"},
    ]


@pytest.mark.parametrize("suffix", [".arrow", ".feather", ".parquet", *(f".jsonl{suffix}" for suffix in COMPRESSORS)])
def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path, suffix):
    content = as_bytes(numbered(5), suffix)
    # Arrow's messages begin at multiples of 8.
    step = 1 if suffix.startswith(".jsonl") else 8
    for size in range(0, len(content), step):
        (tmp_path / f"a{suffix}").write_bytes(content[:size])
        with pytest.raises(dpd.DataError, match=f"a{suffix} can't be read"):
            records_of(tmp_path / f"a{suffix}")


def test_zstandard_frames_are_read_in_turn_whatever_their_window(tmp_path):
    stored = io.BytesIO()
    long_window = zstandard.ZstdCompressionParameters(window_log=28, compression_level=1)
    with zstandard.ZstdCompressor(compression_params=long_window).stream_writer(stored, closefd=False) as writer:
        writer.write(as_bytes(numbered(20_000), ".jsonl"))
    skippable = struct.pack("<II", 0x184D2A50, 4) + b"note"
    (tmp_path / "a.jsonl.zst").write_bytes(skippable + stored.getvalue() + as_bytes(numbered(2, 20_000), ".jsonl.zst"))
    assert [record.fields for record in records_of(tmp_path / "a.jsonl.zst")] == numbered(20_002)


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_compressed_file_is_never_held_whole(tmp_path, suffix):
    line = as_bytes([{"text": "word " * 20_000}], ".jsonl")
    (tmp_path / f"a.jsonl{suffix}").write_bytes(COMPRESSORS[suffix](line * 600))
    spec = CorpusSpec(str(tmp_path / f"a.jsonl{suffix}"))
    tracemalloc.start()
    try:
        count = sum(1 for _ in find_inputs(spec)[0].records(spec))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 600
    assert peak < 600 * len(line) / 2


def test_a_cell_that_spells_a_columns_name_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,kind\n1+1=,2,text\n2+2=,4,sum\n")
    (row,) = corpus(tmp_path, tmp_path / "a.csv", 12).train
    assert TOKENIZER.decode(row["input_ids"]) == "1+1=2<|end|>2+2=4<|end|>"
    (tmp_path / "a.csv").write_text("q,a,kind\n1+1=,2,text\n2+2=,4,sum\n")
    with pytest.raises(dpd.DataError, match="the header may be line 1, 'q,a,kind', or line 2"):
        corpus(tmp_path, tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("Exported,today\nid,text\n1,one\n")
    assert corpus(tmp_path, tmp_path / "a.csv", shape="text").counts["tokens"] == 4


@pytest.mark.parametrize(
    "content", [json.dumps(numbered(2)), json.dumps(numbered(2), indent=1), '{"text": "<0>"},\n{"text": "<1>"}']
)
def test_a_list_that_is_called_json_lines_says_which_format_to_set(tmp_path, content):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(dpd.DataError, match=r"line 1: .*set `format: json`"):
        corpus(tmp_path, tmp_path / "a.jsonl")
    assert texts_of(tmp_path / "a.jsonl", format="json") == ["<0>", "<1>"]
