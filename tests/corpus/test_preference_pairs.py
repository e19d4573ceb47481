"""Preference pairs in the forms that people have them, and columns of numbers beside the tokens."""

import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from toy_chats import assistant, smollm2, system, user
from toy_corpora import TOKENIZER, corpus, write_lines
from toy_pairs import pairs

from ds_pipeline_data import DataError
from ds_pipeline_data.corpus import CorpusSpec, TextStream, open_corpus
from ds_pipeline_data.corpus.spec import SpecWithValues

PAIRED = {"chosen": "chosen", "rejected": "rejected"}
END = "<|end|>"
GOOD = {"prompt": "Q?", "chosen": " Yes", "rejected": " No"}
AS_TEXT = [(f"Q? Yes{END}", f" Yes{END}"), (f"Q? No{END}", f" No{END}")]
AS_CHAT = [(f"user: Q?{END}assistant: {answer}{END}", f"{answer}{END}") for answer in ("Yes", "No")]
EARLIER = [system("S"), user("Hi"), assistant("Ho"), user("Q?")]
AS_LONG_CHAT = [(f"system: S{END}user: Hi{END}assistant: Ho{END}{whole}", trained) for whole, trained in AS_CHAT]
ANSWERS = {"chosen": "Yes", "rejected": "No"}


def answers(before=(), form=lambda text: [assistant(text)]):
    return {column: [*before, *form(text)] if before else form(text) for column, text in ANSWERS.items()}


def share_gpt(role, text):
    return {"from": role, "value": text}


def texts(row, tokenizer=TOKENIZER):
    """Each answer's whole text, and the part that is trained on."""
    halves = zip(row["input_ids"], row["position_ids"], row["labels"], strict=True)
    return [
        (tokenizer.decode(ids[: positions.argmax() + 1]), tokenizer.decode(labels[labels >= 0]))
        for ids, positions, labels in halves
    ]


def save(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)
    else:
        write_lines(path, records)
    return path


FORMS = {
    "strings": (GOOD, {}, AS_TEXT),
    "question": (
        {"question": "Q?", **ANSWERS},
        {"separator": " "},
        [(whole, trained[1:]) for whole, trained in AS_TEXT],
    ),
    "named": ({"q": "Q?", "a": " Yes", "b": " No"}, {"prompt": "q", "chosen": "a", "rejected": "b"}, AS_TEXT),
    "template": ({"q": "Q", "chosen": " Yes", "rejected": " No"}, {"template": "{q}?"}, AS_TEXT),
    "whole_strings": ({"chosen": "Q? Yes", "rejected": "Q? No"}, {}, AS_TEXT),
    "blank_rejected": ({**GOOD, "rejected": ""}, {}, [AS_TEXT[0], (f"Q?{END}", END)]),
    "conversations": ({"prompt": [user("Q?")], **answers()}, {}, AS_CHAT),
    "string_prompt": ({"prompt": "Q?", **answers()}, {}, AS_CHAT),
    "string_answers": ({"prompt": EARLIER, **ANSWERS}, {}, AS_LONG_CHAT),
    "whole_conversations": (answers(EARLIER), {}, AS_LONG_CHAT),
    "ultrafeedback": (
        {"prompt": "Q?", **answers([user("Q?")]), "messages": [user("Q?"), assistant("Yes")], "score_chosen": 8.0},
        {},
        AS_CHAT,
    ),
    "orca": ({"system": "", "question": "Q?", **ANSWERS}, {"messages": "question"}, AS_CHAT),
    "repeated_prompt": ({"prompt": EARLIER, **answers(EARLIER)}, {}, AS_LONG_CHAT),
    "sharegpt": (
        {
            "system": "S",
            "conversations": [share_gpt("human", "Hi"), share_gpt("gpt", "Ho"), share_gpt("human", "Q?")],
            **answers(form=lambda text: share_gpt("gpt", text)),
        },
        {},
        AS_LONG_CHAT,
    ),
    "alpaca": (
        {"system": "S", "history": [["Hi", "Ho"]], "instruction": "Q?", "input": "", **ANSWERS},
        {},
        AS_LONG_CHAT,
    ),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_both_answers_with_the_loss_on_them_alone(tmp_path, form, suffix):
    record, settings, expected = FORMS[form]
    path = save(tmp_path / f"pairs{suffix}", [record])
    (row,) = corpus(tmp_path, path, 80, **{**PAIRED, **settings}).train
    assert texts(row) == expected
    (streamed,) = TextStream(CorpusSpec(str(path), **{**PAIRED, **settings}), TOKENIZER, 80)
    assert all(streamed[field].equal(row[field]) for field in row)


@pytest.mark.parametrize("template", ["qwen2_5", "llama3", "gemma"])
def test_a_pairs_answers_have_the_tokens_and_masks_that_they_have_as_chats(tmp_path, template):
    tokenizer = smollm2(template)
    prompt = EARLIER[1:]
    rests = {"chosen": [assistant("Yes"), user("Sure?"), assistant("Quite")], "rejected": [assistant("No")]}
    path = write_lines(tmp_path / "pairs.jsonl", [{column: prompt + rest for column, rest in rests.items()}])
    (row,) = corpus(tmp_path, path, 200, tokenizer, **PAIRED).train
    chats = write_lines(tmp_path / "chats.jsonl", [{"prompt": prompt, "completion": rest} for rest in rests.values()])
    for half, chat in enumerate(corpus(tmp_path, chats, 200, tokenizer, packing="none").train):
        whole = tokenizer.apply_chat_template(prompt + list(rests.values())[half], return_dict=False)
        assert row["input_ids"][half, : len(whole)].tolist() == whole
        assert row["labels"][half, : len(whole)].equal(chat["labels"])


def test_both_answers_are_scored_from_the_same_place_when_one_merges_with_the_prompts_end(tmp_path):
    tokenizer = smollm2("llama3")
    path = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "It is ", "chosen": "true", "rejected": "42"}])
    (row,) = corpus(tmp_path, path, 32, tokenizer, **PAIRED).train
    assert [trained.removesuffix(tokenizer.eos_token) for _, trained in texts(row, tokenizer)] == [" true", " 42"]


ALIKE = {"chosen": "The one", "rejected": "The other"}
BAD = {
    "identical": ({**GOOD, "rejected": " Yes"}, "are identical"),
    "identical_conversations": ({"prompt": "Hi", "chosen": EARLIER[:3], "rejected": EARLIER[:3]}, "are identical"),
    "too_long": ({**GOOD, "rejected": "x" * 40}, "longer than a row of 32"),
    "blank_chosen": ({**GOOD, "chosen": " "}, "'chosen' is blank"),
    "missing": ({"prompt": "Q?", "chosen": "Yes"}, "no column 'rejected'"),
    "null": ({**GOOD, "rejected": None}, "'rejected' is None"),
    "no_prompt": (ALIKE, "no column 'prompt'"),
    "null_prompt": ({"prompt": None, **ALIKE}, "'prompt' is None"),
    "empty_prompt": ({"prompt": "", **ALIKE}, "the prompt is blank"),
    "two_prompts": ({**GOOD, "question": "R?"}, "in 'prompt' or in 'question'"),
    "other_prompts": (
        {"prompt": "Q?", "chosen": [user("Q?"), assistant("Yes")], "rejected": [user("R?"), assistant("No")]},
        "part at message 1",
    ),
    "prompt_left_out": ({"prompt": "R?", **answers([user("Q?")])}, "don't hold the prompt"),
    "system_of_strings": ({**GOOD, "system": "S"}, "column 'system'.*prompt's column as `messages`"),
    "margin": ({**GOOD, "margin": 2}, "column 'margin'"),
    "spelt_messages": ({"prompt": "Q", **answers(form=lambda text: f'{{"from": "gpt", "value": "{text}"}}')}, "spell"),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_pair_is_refused_with_its_place_or_skipped_whole_and_counted(tmp_path, case, streaming):
    record, cause = BAD[case]
    path = write_lines(tmp_path / "pairs.jsonl", [GOOD, record, GOOD])

    def read(**settings):
        if streaming:
            stream = TextStream(CorpusSpec(str(path), **PAIRED, **settings), TOKENIZER, 32)
            return list(stream), stream.report
        opened = corpus(tmp_path, path, **PAIRED, **settings)
        assert opened.counts["documents"] == opened.counts["rows"]
        return list(opened.train), opened.report

    with pytest.raises(DataError, match=cause) as refusal:
        read()
    assert "pairs.jsonl, line 2" in str(refusal.value)
    assert "`on_bad: skip`" in str(refusal.value)
    rows, report = read(on_bad="skip")
    assert [texts(row) for row in rows] == [AS_TEXT] * 2
    assert (report.bad.count, report.dropped, report.trained_tokens) == (1, 1, 18)
    assert "pairs.jsonl, line 2: " in report.bad.places[0]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize(
    ("record", "cause"), [(ANSWERS, "have no prompt"), ({"query": "Q?", **ALIKE}, "among .'query'")]
)
def test_strings_arent_taken_for_whole_texts_if_their_prompt_may_be_elsewhere(tmp_path, record, cause, suffix):
    with pytest.raises(DataError, match=cause):
        corpus(tmp_path, save(tmp_path / f"pairs{suffix}", [record]), **PAIRED)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_pairs_that_are_read_as_text_are_refused_with_the_key_to_set(tmp_path, suffix):
    path = save(tmp_path / f"pairs{suffix}", [GOOD])
    with pytest.raises(DataError, match=r"objective\.type"):
        corpus(tmp_path, path)
    assert texts(corpus(tmp_path, path, **PAIRED).train[0]) == AS_TEXT


def test_texts_that_all_repeat_their_prompt_are_refused_with_a_remedy_that_works(tmp_path):
    repeating = {"prompt": "Q?", "chosen": "Q? Yes", "rejected": "Q? No"}
    path = write_lines(tmp_path / "pairs.jsonl", [repeating])
    with pytest.raises(DataError, match=r"trained on twice. Set `ignore_columns: \[prompt\]`"):
        corpus(tmp_path, path, **PAIRED)
    assert texts(corpus(tmp_path, path, ignore_columns="prompt", **PAIRED).train[0]) == AS_TEXT
    assert len(corpus(tmp_path, write_lines(path, [repeating, GOOD]), **PAIRED).train) == 2


def test_pairs_that_share_a_prompt_are_held_out_together_and_have_ids_of_their_own(tmp_path):
    records = [{**record, "rejected": answer} for record in pairs(60) for answer in (" No", " Never")]
    opened = corpus(tmp_path, write_lines(tmp_path / "pairs.jsonl", records), 64, validation=0.3, **PAIRED)
    trained, held_out = ({texts(row)[0][0] for row in part} for part in (opened.train, opened.validation))
    assert (len(trained & held_out), len(trained | held_out)) == (0, 60)
    assert len({int(row["pair_id"]) for row in [*opened.train, *opened.validation]}) == 120


VALUES = {"weight": "float32", "others": ("int64", 2)}


def with_values(tmp_path, records, length=8, **settings):
    spec = SpecWithValues(str(write_lines(tmp_path / "values.jsonl", records)), values=VALUES, **settings)
    return spec, open_corpus(spec, TOKENIZER, length, cache_dir=tmp_path / "cache").train


@pytest.mark.parametrize("settings", [{}, {"packing": "none"}, {"on_long": "cut", "length": 4}])
def test_values_stay_with_their_tokens_however_those_are_packed_or_cut(tmp_path, settings):
    documents = [list(range(10 * size, 11 * size)) for size in (2, 5, 3, 6, 4)]
    records = [{"input_ids": ids, "weight": len(ids) / 2, "others": [[n, -n] for n in ids]} for ids in documents]
    spec, rows = with_values(tmp_path, records, **settings)
    for row in [*rows, *TextStream(spec, TOKENIZER, settings.get("length", 8))]:
        assert row["others"].equal(torch.stack([row["input_ids"], -row["input_ids"]], dim=1))
        assert row["weight"].equal(row["input_ids"] // 10 / 2)


def test_a_pairs_value_is_at_each_token_of_both_answers(tmp_path):
    _, (row,) = with_values(tmp_path, [{**GOOD, "weight": 3, "others": [1, 2]}], **PAIRED)
    assert row["weight"].tolist() == [[3] * 7, [3] * 6 + [0]]
    assert row["others"].shape == (2, 7, 2)
    with pytest.raises(DataError, match=r"no column 'others'.*The objective reads it"):
        with_values(tmp_path, [{**GOOD, "weight": 3}], **PAIRED)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight": [1, 2]}, "2 values for 3 tokens"),
        ({"weight": None}, "a finite number"),
        ({"weight": "heavy"}, "a finite number"),
        ({"weight": 1e300}, "a finite number"),
        ({"others": [1.5, 2]}, r"\[2\] whole numbers"),
        ({"others": [[1, 2], [3]]}, r"\[2\] whole numbers"),
    ],
)
def test_wrong_values_are_bad_records(tmp_path, changes, cause):
    with pytest.raises(DataError, match=f"line 1: column .*{cause}"):
        with_values(tmp_path, [{"text": "ab", "weight": 1, "others": [1, 2], **changes}])
