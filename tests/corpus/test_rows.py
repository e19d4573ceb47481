"""From text, answers and chats to rows: packing, targets and the validation split."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_corpora import QA, TOKENIZER, corpus, numbered, write_lines

import ds_pipeline_data as dpd
import ds_pipeline_data.corpus
from ds_pipeline_data.corpus import (
    load_tokenizer,
)
from ds_pipeline_data.corpus.packing.best_fit import best_fit

END = "<|end|>"


def trained_text(row, tokenizer=TOKENIZER):
    return tokenizer.decode(row["labels"][row["labels"] >= 0])


def test_plain_text_is_concatenated_and_cut_with_nothing_lost(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "first one"}, {"text": " "}, {"text": f"a {END} b"}])
    rows = list(corpus(tmp_path, path, 8, parse_special_tokens=False).train)
    tokens = [token for row in rows for token in row["input_ids"].tolist()]
    assert tokens == [*b"first one", 256, *f"a {END} b".encode(), 256, 0, 0]
    assert rows[-1]["labels"].tolist()[-3:] == [256, -100, -100]
    assert corpus(tmp_path, path, 8, parse_special_tokens=True).counts["tokens"] == 16


def test_packed_answers_are_kept_apart_and_truncations_counted(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"q": "ab", "a": "c"}, {"q": "d", "a": "ef"}, {"q": "g", "a": "h" * 20}])
    packed = corpus(tmp_path, path, 12, separator=":", on_long="cut", **QA)
    assert packed.counts == {"documents": 3, "tokens": 22, "truncated": 1, "rows": 2, "slots": 24}
    row = pickle.loads(pickle.dumps(packed.train))[1]
    assert row["position_ids"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 0]
    assert (TOKENIZER.decode(row["input_ids"][:10]), trained_text(row)) == (f"ab:c{END}d:ef{END}", f"c{END}ef{END}")
    unpacked = corpus(tmp_path, path, 12, packing="none", on_long="cut", **QA)
    assert [len(row["labels"]) for row in unpacked.train] == [4, 4, 12]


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
    # The generation prompt doesn't give the "(now)", so the model has to.
    assert trained_text(row) == f"A tóken.{END}{'(now)' if template else ''}Yes{END}"
    assert row["input_ids"].tolist().count(256) == 5, "the one in the question stays text"


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"speaker": "gpt", "value": "x"}], "must be a list of"),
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
