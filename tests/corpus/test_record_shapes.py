"""Common shapes of records are recognised, and each gives the tokens and the mask that it should."""

import csv
import json
import logging

import numpy as np
import pytest
from toy_corpora import TOKENIZER, corpus, write_lines
from toy_files import write

from ds_pipeline_data import DataError
from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer
from ds_pipeline_data.corpus.schemas.shapes import recognised

CHAT = "user: Q<|end|>assistant: [A<|end|>]"
USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
PAIR = {"prompt": "Q", "completion": "A"}
TOKENS = {"input_ids": [97, 98, 99, 100]}
CASES = {
    "text": ({"text": "abc", "id": 1}, {}, "a[bc<|end|>]", None),
    "text with a class": ({"text": "abc", "label": 0, "labels": [0], "image_url": "a.png"}, {}, "a[bc<|end|>]", None),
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
    "loss_mask": (
        {**TOKENS, "loss_mask": [0, 0, 1, 0]},
        {"input_ids": "input_ids", "labels": "loss_mask"},
        "ab[c]",
        None,
    ),
    "the better answer": (
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "prompt", "completion": "chosen"},
        "Q[A<|end|>]",
        None,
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
    named = recognised(CorpusSpec(str(path), **settings))
    assert recognised(named) == named
    assert [marked(row) for row in TextStream(named, TOKENIZER, 80)] == [expected]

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
        ([{"text": {"0": "a", "1": "b"}}], {}, 'orient="records", lines=True'),
        ([{"messages": {"0": [USER, ANSWER]}}], {}, 'orient="records", lines=True'),
        ([{"a": None}], {"template": "{a}"}, "line 1: column 'a' is None"),
        ([{"a": "x"}], {"template": "{a"}, "can't be read"),
        ([{"a": "x"}], {"template": "{a!r}"}, "more or less than a name"),
        ([{"a": "x"}], {"template": "{a.__class__}"}, r"no column 'a\.__class__'"),
        ([{"a": "x"}], {"template": "plain"}, "names no column"),
        ([{**PAIR, "text": "x"}], {}, r"more than one shape.*`shape: text`.*`shape: prompt_completion`"),
        ([{"text": "x"}, {"text": "x", "messages": [ANSWER]}], {}, "more than one shape"),
        ([PAIR], {"packing": "concatenate"}, "would cut answers from their prompts"),
        ([{"messages": [ANSWER]}], {"tools": "tols"}, "`tools` is 'tols', but none"),
        ([PAIR], {"prompt": "prompt", "completion": "completion", "ignore_columns": "prompt"}, "a column to train on"),
        ([PAIR], {"ignore_columns": 1}, "Give a list of column names"),
        ([{"prompt": "Q", "chosen": "A", "rejected": "B"}], {}, "are preference pairs.*objective.type"),
        ([{**TOKENS, "attention_mask": [1, 1, 2, 2]}], {}, "line 1: .* several documents in one record"),
        ([{**TOKENS, "completion_mask": [0, 1, 2, 2]}], {}, "line 1: .* a mask has only 0 and 1"),
        ([{**PAIR, "completion": " \n"}], {}, "line 1: column 'completion' is blank"),
        ([{"instruction": "Q", "output": ""}], {}, "line 1: the answer in message 2 is blank"),
        ([{"messages": [USER, {**ANSWER, "content": ""}]}], {}, "line 1: the answer in message 2 is blank"),
        ([{"prompt": str([USER]), "completion": str([ANSWER])}], {}, "line 1: .* how Python prints a list"),
        ([{"messages": str([USER, ANSWER])}], {}, "line 1: .* how Python prints a list"),
        ([{"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}], {}, "line 1: .* as JSON text"),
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
    empty, incomplete = found.report.bad.places
    assert "a.jsonl: this file has no text" in empty
    assert "b.jsonl, line 1: there is no column 'completion'" in incomplete


@pytest.mark.parametrize(
    ("record", "column", "harmless", "harmful"),
    [
        (PAIR, "label", True, False),
        ({"messages": [USER, ANSWER]}, "kto_tag", True, False),
        (PAIR, "label", 1, -1),
        (PAIR, "label", "yes", "No"),
        (PAIR, "labels", [True, True], [True, False]),
        ({"messages": [USER, ANSWER]}, "documents", [], [{"text": "D"}]),
        ({"messages": [USER, ANSWER]}, "image_url", "", "cat.png"),
        ({"messages": [USER, ANSWER]}, "mask", "User", "Assistant"),
        (PAIR, "images", [], ["cat.png"]),
        ({"text": "abc"}, "audio", None, "cat.wav"),
        ({"messages": [USER, ANSWER]}, "videos", [], ["cat.mp4"]),
        ({"messages": [USER, ANSWER]}, "rejected_response", None, "B"),
        ({"messages": [USER, ANSWER]}, "functions", [], [{"name": "f"}]),
        (PAIR, "weight", 1.0, 0.5),
        (PAIR, "system", "", "S"),
        (PAIR, "history", [], [["q", "a"]]),
        (TOKENS, "position_ids", [0, 1, 2, 3], [0, 1, 0, 1]),
        (TOKENS, "seq_lengths", [4], [2, 2]),
        (TOKENS, "cu_seqlens", [0, 4], [0, 2, 4]),
        (TOKENS, "loss_mask", None, [0, 1, 1, 0]),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_column_that_other_trainers_act_on_is_refused_unless_it_is_ignored(
    tmp_path, record, column, harmless, harmful, suffix
):
    first = record if harmless is None else {**record, column: harmless}
    path = write(tmp_path / f"a{suffix}", [first, {**record, column: harmful}])
    stream = TextStream(CorpusSpec(str(path), on_bad="skip", packing="none"), TOKENIZER, 80)
    (row,) = stream
    (place,) = stream.report.bad.places
    assert f"column '{column}'" in place
    assert f"`ignore_columns: [{column}]`" in place
    ignoring = TextStream(CorpusSpec(str(path), ignore_columns=[column], packing="none"), TOKENIZER, 80)
    assert list(map(marked, ignoring)) == [marked(row)] * 2


@pytest.mark.parametrize(
    ("turn", "key", "value"),
    [
        (1, "train_detail", [{"begin_offset": 0, "end_offset": 0, "train": False}]),
        (1, "training_detail", [{"begin_offset": 0, "end_offset": 0, "train": False}]),
        (1, "loss_scale", 2.0),
        (1, "train", "false"),
        (1, "mask", True),
        (1, "mask", 0),
        (1, "label", -1),
        (0, "images", ["cat.png"]),
        (0, "train", True),
    ],
)
@pytest.mark.parametrize("column", ["messages", "completion"])
def test_a_key_of_a_message_that_other_trainers_act_on_is_refused_unless_it_is_ignored(
    tmp_path, column, turn, key, value
):
    messages = [dict(USER), dict(ANSWER)]
    messages[turn][key] = value
    record = {"messages": messages} if column == "messages" else {"prompt": messages[:1], "completion": messages[1:]}
    name = f"{'prompt' if (column, turn) == ('completion', 0) else column}.{key}"
    path = write_lines(tmp_path / "a.jsonl", [record])
    with pytest.raises(DataError, match=rf"line 1: .*{key}.*`ignore_columns: \[{name}\]`"):
        list(TextStream(CorpusSpec(str(path)), TOKENIZER, 80))
    assert list(map(marked, TextStream(CorpusSpec(str(path), ignore_columns=name), TOKENIZER, 80))) == [CHAT]


def test_ignoring_a_column_leaves_the_key_of_the_same_name_in_its_messages(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [USER, {**ANSWER, "weight": 0}, USER, ANSWER], "weight": 2}])
    assert marked(corpus(tmp_path, path, 80, ignore_columns="weight").train[0]).count("[") == 1


def test_an_ignored_column_is_absent_in_any_case_and_is_part_of_the_caches_key(tmp_path):
    (path := tmp_path / "a.csv").write_text("Prompt,Completion,Text,Label\nQ,A,note,False\n")
    ignoring = corpus(tmp_path, path, ignore_columns=["text", "label"])
    assert (marked(ignoring.train[0]), ignoring.report.unused_columns) == ("Q[A<|end|>]", [])
    with pytest.raises(DataError, match="column 'label' is 'False'"):
        corpus(tmp_path, path, ignore_columns="text")


def test_an_input_is_not_left_out_of_its_instruction_and_nan_is_no_input(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "Q", "input": float("nan"), "output": "A"}])
    assert marked(corpus(tmp_path, path, 80).train[0]) == CHAT
    write_lines(path, [{"instruction": "Q", "input": "I", "output": "A"}])
    with pytest.raises(DataError, match="column 'input' is 'I', which belongs to the instruction"):
        corpus(tmp_path, path, prompt="instruction", completion="output")


@pytest.mark.parametrize("record", [{"text": "a<|end|>b"}, {"prompt": "a<|end|>", "completion": "b"}])
def test_text_that_spells_a_special_token_asks_how_to_take_it(tmp_path, record):
    path = write_lines(tmp_path / "a.jsonl", [record])
    message = r"line 1: the text spells '<\|end\|>'.*`parse_special_tokens: true`"
    with pytest.raises(DataError, match=message):
        corpus(tmp_path, path)
    with pytest.raises(DataError, match=message):
        TextStream(CorpusSpec(str(path)), TOKENIZER, 32)
    for parse, tokens in ((True, [97, 256, 98, 256]), (False, [*b"a<|end|>b", 256])):
        (row,) = corpus(tmp_path, path, packing="none", parse_special_tokens=parse).train
        assert row["input_ids"].tolist() == tokens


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
        ([{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A", "tools": "[]"}], ["tools"]),
        ([{"prompt": [USER], "completion": [ANSWER], "system": "S"}], []),
        ([{"instruction": "Q", "output": "A"}, {"instruction": "Q", "context": "C", "output": "A"}], ["context"]),
    ],
)
def test_a_column_is_named_if_any_record_loses_it(tmp_path, records, unused):
    assert corpus(tmp_path, write_lines(tmp_path / "a.jsonl", records), 80).report.unused_columns == unused


def test_a_column_without_a_name_is_called_so(tmp_path):
    (tmp_path / "a.csv").write_text(",text\n0,words\n")
    assert corpus(tmp_path, tmp_path / "a.csv").report.unused_columns == ["(unnamed)"]


@pytest.mark.parametrize("value", [["a b", "it's"], np.array(["a b", "c"] * 600), b"it's \xff", [b"a"]])
def test_a_csv_column_of_printed_lists_or_bytes_is_refused_but_one_such_cell_is_text(tmp_path, value):
    printed = [{"text": str(value)}, {"text": "[]"}]
    path = write(tmp_path / "a.csv", printed)
    with pytest.raises(DataError, match=r'how Python prints a list or bytes.*`template: "\{text\}"`'):
        corpus(tmp_path, path)
    assert corpus(tmp_path, path, template="{text}").counts["documents"] == 2
    assert corpus(tmp_path, write(path, [*printed, {"text": "['a'] is a list"}])).counts["documents"] == 3


def test_a_csv_column_that_is_read_in_another_case_is_not_called_unused(tmp_path):
    (tmp_path / "a.csv").write_text("Instruction,Input,Output,Id\nQ,I,A,1\n")
    assert corpus(tmp_path, tmp_path / "a.csv", 80).report.unused_columns == ["Id"]


def test_places_name_a_moved_file_where_it_is_now(tmp_path):
    path = write_lines(tmp_path / "old.jsonl", [{"text": None}, {"text": " "}, {"text": "too long for a row"}])
    corpus(tmp_path, path, 8, on_bad="skip", on_long="cut", packing="none")
    moved = path.rename(tmp_path / "new.jsonl")
    report = corpus(tmp_path, moved, 8, on_bad="skip", on_long="cut", packing="none").report
    assert report.bad.places[0].startswith(f"{moved}, line 1: ")
    assert report.blank.places == [f"{moved}, line 2"]
    assert report.cut.places == [f"{moved}, line 3"]
