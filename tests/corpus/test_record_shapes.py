"""Common shapes of records are recognised, and each gives the tokens and the mask that it should."""

import csv
import json
import logging

import pytest
from toy_corpora import TOKENIZER, corpus, write_lines

from ds_pipeline_data import DataError
from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer

CHAT = "user: Q<|end|>assistant: [A<|end|>]"
USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
CASES = {
    "text": ({"text": "abc", "id": 1}, {}, "a[bc<|end|>]", None),
    "messages": ({"messages": [USER, ANSWER]}, {}, CHAT, "conversations, in messages"),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
        {},
        "system: S<|end|>" + CHAT,
        "ShareGPT",
    ),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A"}, {}, CHAT, "Alpaca"),
    "alpaca with input": (
        {"instruction": "Q", "input": "I", "output": "A", "history": [["q", "a"]]},
        {},
        "user: q<|end|>assistant: [a<|end|>]user: Q\n\nI<|end|>assistant: [A<|end|>]",
        "Alpaca",
    ),
    "alpaca beside text": ({"instruction": "Q", "output": "A", "text": "x"}, {"shape": "alpaca"}, CHAT, None),
    "strings": ({"prompt": "Q", "completion": "A"}, {"separator": "="}, "Q=[A<|end|>]", "a prompt and a completion"),
    "conversations": (
        {"prompt": [USER, ANSWER, USER], "completion": [ANSWER]},
        {},
        "user: Q<|end|>assistant: A<|end|>" + CHAT,
        "a prompt and a completion",
    ),
    "template": ({"a": "x", "b": 7}, {"template": "{{{a}}} {b}"}, "{[x} 7<|end|>]", None),
    "template of a prompt": (
        {"a": "{b}", "b": "y"},
        {"template": "Q: {a} ", "completion": "b"},
        "Q: {b} [y<|end|>]",
        None,
    ),
    "input_ids": ({"input_ids": [97, 98, 99]}, {"packing": "none"}, "a[bc]", "tokens"),
    "labels": (
        {"input_ids": [97, 98, 99, 0], "labels": [-100, -100, 99, -100], "attention_mask": [1, 1, 1, 0]},
        {},
        "ab[c]",
        "tokens",
    ),
    "TRL's masks": (
        {"input_ids": [97, 98, 99, 100], "completion_mask": [0, 0, 1, 1], "assistant_masks": [True, True, True, False]},
        {},
        "ab[c]",
        "tokens",
    ),
}


def marked(row, tokenizer=TOKENIZER):
    """A row as text without its padding, with brackets around what is predicted."""
    labels = row["labels"].tolist()
    trained = [index > 0 and label != -100 for index, label in enumerate(labels)]
    last = max(index for index, is_trained in enumerate(trained) if is_trained)
    text = ""
    for index, token in enumerate(row["input_ids"].tolist()[: last + 1]):
        opens = trained[index] and not trained[index - 1]
        closes = trained[index] and (index == last or not trained[index + 1])
        text += "[" * opens + tokenizer.decode([token]) + "]" * closes
    return text


@pytest.mark.parametrize("name", CASES)
def test_a_shape_is_recognised_and_gives_its_row_prepared_streamed_and_from_csv(tmp_path, caplog, name):
    record, settings, expected, taken_as = CASES[name]
    path = write_lines(tmp_path / "a.jsonl", [record])
    with caplog.at_level(logging.INFO, "ds_pipeline_data"):
        assert marked(corpus(tmp_path, path, 80, **settings).train[0]) == expected
    assert f"are taken as {taken_as}" in caplog.text if taken_as else "are taken as" not in caplog.text
    assert [marked(row) for row in TextStream(CorpusSpec(str(path), **settings), TOKENIZER, 80)] == [expected]

    # A prompt in a cell stays text, even if it spells a list.
    if name != "conversations":
        with open(tmp_path / "a.csv", "w", newline="") as file:
            cells = [json.dumps(value) if isinstance(value, list) else value for value in record.values()]
            csv.writer(file).writerows([record, cells])
        assert marked(corpus(tmp_path, tmp_path / "a.csv", 80, **settings).train[0]) == expected


def test_alpaca_without_a_chat_template_is_a_prompt_and_its_completion(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = None
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "Q", "input": "I", "output": "A"}])
    assert marked(corpus(tmp_path, path, tokenizer=tokenizer).train[0]) == "Q\n\nI\n\n[A<|end|>]"


def test_columns_that_nothing_reads_are_named(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A", "context": "C"}])
    assert corpus(tmp_path, path).report.unused_columns == ["context"]


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([{"q": "Q"}], {}, r"line 1: there is no column 'text', only \['q'\]"),
        ([{"input_ids": [1, 2], "labels": [2, -100]}], {}, "line 1: .* If it is shifted"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "line 1: .* 1 numbers for 2 tokens"),
        ([{"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [-100, 2]}], {}, "line 2: .* would be ignored"),
        ([{"input_ids": [1, 999]}], {}, "line 1: .* tokens from 1 to 999"),
        ([{"input_ids": [1, 2.5]}], {}, "line 1: .* whole numbers"),
        ([{"a": None}], {"template": "{a}"}, "line 1: column 'a' is None"),
        ([{"a": "x"}], {"template": "{a"}, "can't be read"),
        ([{"a": "x"}], {"template": "{a!r}"}, "more or less than a name"),
        ([{"a": "x"}], {"template": "{a.__class__}"}, r"no column 'a\.__class__'"),
        ([{"a": "x"}], {"template": "plain"}, "names no column"),
        ([{"text": "x"}], {"shape": "alpaka"}, "Use one of text, input_ids"),
        ([{"text": "x"}], {"shape": "sharegpt"}, "no column 'conversations'"),
    ],
)
def test_what_fits_no_shape_is_refused(tmp_path, records, settings, message):
    with pytest.raises(DataError, match=message):
        corpus(tmp_path, write_lines(tmp_path / "a.jsonl", records), **settings)


@pytest.mark.parametrize("settings", [{}, {"shape": "prompt_completion"}])
def test_an_empty_file_or_a_bad_record_at_the_start_does_not_hide_the_shape(tmp_path, settings):
    write_lines(tmp_path / "a.jsonl", [])
    write_lines(tmp_path / "b.jsonl", [{"prompt": "lacks its completion"}, {"prompt": "Q", "completion": "A"}])
    found = corpus(tmp_path, tmp_path / "*.jsonl", on_bad="skip", **settings)
    assert marked(found.train[0]) == "Q[A<|end|>]"
    assert "b.jsonl, line 1: there is no column 'completion'" in found.report.bad.places[0]


def test_a_stray_quote_in_the_first_row_is_not_blamed_on_the_header(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Hi" he said\tA\n')
    with pytest.raises(DataError, match="line 2: this row isn't valid CSV"):
        corpus(tmp_path, tmp_path / "a.tsv")


def test_labels_are_recognised_in_any_case_in_csv(tmp_path):
    (tmp_path / "a.csv").write_text('Input_ids,Labels\n"[97,98,99]","[-100,-100,99]"\n')
    assert marked(corpus(tmp_path, tmp_path / "a.csv").train[0]) == "ab[c]"


@pytest.mark.parametrize(
    ("records", "unused"),
    [
        ([{"prompt": "Q", "completion": "A", "system": "S"}], ["system"]),
        ([{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A", "tools": "[]"}], ["tools"]),
        ([{"prompt": [USER], "completion": [ANSWER], "system": "S"}], []),
        ([{"instruction": "Q", "output": "A"}, {"instruction": "Q", "context": "C", "output": "A"}], ["context"]),
    ],
)
def test_a_column_is_named_if_any_record_loses_it(tmp_path, records, unused):
    assert corpus(tmp_path, write_lines(tmp_path / "a.jsonl", records), 80).report.unused_columns == unused


def test_a_csv_column_that_is_read_in_another_case_is_not_called_unused(tmp_path):
    (tmp_path / "a.csv").write_text("Instruction,Input,Output,Id\nQ,I,A,1\n")
    assert corpus(tmp_path, tmp_path / "a.csv", 80).report.unused_columns == ["Id"]


def test_places_name_a_moved_file_where_it_is_now(tmp_path):
    path = write_lines(tmp_path / "old.jsonl", [{"text": None}, {"text": " "}, {"text": "too long for a row"}])
    corpus(tmp_path, path, 8, on_bad="skip", packing="none")
    moved = path.rename(tmp_path / "new.jsonl")
    report = corpus(tmp_path, moved, 8, on_bad="skip", packing="none").report
    assert report.bad.places[0].startswith(f"{moved}, line 1: ")
    assert report.blank.places == [f"{moved}, line 2"]
    assert report.cut.places == [f"{moved}, line 3"]
