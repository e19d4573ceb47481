"""A row's tokens are those that transformers gives for its whole text, however the text is cut to be read."""

import base64
import pickle
import random

import numpy as np
import pytest
from toy_corpora import QA, corpus, write_lines
from toy_tokenizers import HAN, PROSE, llama, tokenizer_named

from ds_pipeline_data import DataError
from ds_pipeline_data.corpus import CorpusSpec, TextStream
from ds_pipeline_data.corpus.readers import passages, plain_text
from ds_pipeline_data.corpus.schemas.contents import Pair, Text
from ds_pipeline_data.corpus.tokenize import text_tokens
from ds_pipeline_data.corpus.tokenize.bare_tokenizer import BareTokenizer
from ds_pipeline_data.corpus.tokenize.text_tokens import TextEncoder

NAMES = ["gpt2", "smollm2", "llama", "legacy llama", "llama 2's file", "byte level"]
# A row that holds any of these documents, so that a stream has nothing to shuffle.
ONE_ROW = 2**18


def whole(tokenizer, text, parse=False):
    tokens = tokenizer(text, split_special_tokens=not parse, verbose=False)["input_ids"]
    return tokens if tokens[-1] == tokenizer.eos_token_id else [*tokens, tokenizer.eos_token_id]


def generated(chance, tokenizer, size):
    """Stretches of all that a tokenizer may be thrown by, of lengths around a margin's and a piece's."""
    special = tokenizer.eos_token
    kinds = [
        lambda length: PROSE[chance.randrange(len(PROSE) - length) :][:length],
        lambda length: base64.b64encode(chance.randbytes(length)).decode(),
        lambda length: chance.choice([" ", "-", "a", "ab", "\n", "0", "= ", "'s", "\u0301", "😀"]) * length,
        lambda length: "".join(chance.choices(HAN, k=length)),
        lambda length: "".join(chance.choices("0123456789", k=length)),
        lambda length: "".join(chance.choices("   \n\t\u00a0", k=length)),
        lambda length: "e" + "".join(chance.choices("\u0301\u0323\u0308", k=length)),
        lambda length: "".join(chance.choices(["e", "\u0301", "\u1100", "\u1161", "\u11a8", "👩", "\u200d"], k=length)),
        lambda length: "".join(chance.choices([special, special[:3], "x", "The"], k=length // 4)),
    ]
    text = "x"
    while len(text) < size:
        text += chance.choice(kinds)(chance.randrange(chance.choice([8, 150, 150, size // 5])))
    return text + "x"


def tokens_in(rows, count):
    """The rows' first tokens, after which there must be only padding."""
    rows = list(rows)
    tokens = np.concatenate([row["input_ids"] for row in rows])
    assert (np.concatenate([row["labels"] for row in rows])[count:] == -100).all()
    return tokens[:count].tolist()


def prepared(tmp_path, path, tokenizer, **settings):
    opened = corpus(tmp_path, path, ONE_ROW, tokenizer, **settings)
    return tokens_in((opened.train[row] for row in range(len(opened.train))), opened.counts["tokens"])


def pieces_of(path):
    records = plain_text.read_text(path, None, "file", "text")
    return [Text(each.fields["text"], each.begins_document, each.ends_document, each.excerpt) for each in records]


def pair_row(tmp_path, tokenizer, prompt, completion, **settings):
    """The example's tokens, and those of them that are trained on."""
    path = write_lines(tmp_path / "pairs.jsonl", [{"q": prompt, "a": completion}])
    row = corpus(tmp_path, path, 64, tokenizer, packing="none", **QA, **settings).train[0]
    return row["input_ids"].tolist(), [label for label in row["labels"].tolist() if label != -100]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_has_the_tokens_of_its_whole_text_prepared_or_streamed(tmp_path, name):
    tokenizer = tokenizer_named(name)
    parse = NAMES.index(name) % 2 == 1
    text = PROSE[:13_000].strip() + generated(random.Random(name), tokenizer, 40_000)
    path = tmp_path / "long.txt"
    path.write_text(text)
    expected = whole(tokenizer, text, parse)
    assert prepared(tmp_path, path, tokenizer, parse_special_tokens=parse) == expected
    stream = TextStream(CorpusSpec(str(path), streaming=True, parse_special_tokens=parse), tokenizer, ONE_ROW)
    assert tokens_in(stream, len(expected)) == expected


@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_pieces_equal_the_whole_wherever_the_cuts_fall(tmp_path, monkeypatch, name, parse):
    tokenizer = tokenizer_named(name)
    encoder = TextEncoder(tokenizer, parse)
    path = tmp_path / "long.txt"
    for seed in range(8):
        chance = random.Random(f"{name} {parse} {seed}")
        text = generated(chance, tokenizer, 4000)
        expected = whole(tokenizer, text, parse)
        path.write_text(text)
        monkeypatch.setattr(plain_text, "_CHUNK_CHARACTERS", chance.randrange(40, 400))
        pieces = pieces_of(path)
        # In two calls, as two shards of a stream would take them.
        examples = [None] * len(pieces)
        examples[::2] = encoder.documents(pieces[::2])
        examples[1::2] = encoder.documents(pieces[1::2])
        assert [token for example in examples for token in example.tokens] == expected, seed

        position = chance.randrange(len(text))
        pair = Pair(text[:position], text[position:])
        (at_once,) = encoder.pairs([pair])
        with monkeypatch.context() as patch:
            patch.setattr(text_tokens, "_LONG_RECORD", chance.randrange(200, 900))
            (in_passages,) = encoder.pairs([pair])
        assert at_once.tokens.tolist() == in_passages.tokens.tolist() == expected, seed
        assert at_once.targets.tolist() == in_passages.targets.tolist(), seed


def test_a_run_that_is_too_long_for_a_passage_is_refused_unless_the_cut_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "LONGEST_PASSAGE", 8192)
    path = tmp_path / "digits.txt"
    digits = "".join(random.Random(0).choices("0123456789", k=30_000))
    path.write_text(f"Pi:\n{digits}")
    assert prepared(tmp_path, path, tokenizer_named("bytes")) == [*path.read_bytes(), 256]
    tokenizer = tokenizer_named("byte level")
    with pytest.raises(DataError, match=r"digits.txt, line \d: .* Shorten the run, .* `documents: line`"):
        prepared(tmp_path, path, tokenizer)
    assert prepared(tmp_path, path, tokenizer, documents="line") == whole(tokenizer, "Pi:") + whole(tokenizer, digits)
    path.write_text(f"Pi:\n{digits[:8000]}")
    assert prepared(tmp_path, path, tokenizer) == whole(tokenizer, path.read_text())


def test_an_added_token_that_is_longer_than_the_margins_is_never_cut_silently(tmp_path):
    token = base64.b64encode(random.Random(0).randbytes(300)).decode()
    tokenizer = llama()
    tokenizer.add_tokens([token])
    text = base64.b64encode(random.Random(1).randbytes(2925)).decode() + token + "." * 9 + token[::-1]
    path = tmp_path / "long.txt"
    path.write_text(text)
    with pytest.raises(DataError, match="a token of over 128 characters"):
        prepared(tmp_path, path, tokenizer)
    assert prepared(tmp_path, path, tokenizer, documents="line") == whole(tokenizer, text)


def test_a_huge_record_goes_to_the_tokenizer_in_passages(tmp_path, monkeypatch):
    tokenizer = tokenizer_named("llama")
    text = PROSE[:200_000]
    lengths = []
    tokens = BareTokenizer.tokens

    def measured(self, texts):
        lengths.extend(map(len, texts))
        return tokens(self, texts)

    monkeypatch.setattr(BareTokenizer, "tokens", measured)
    assert prepared(tmp_path, write_lines(tmp_path / "a.jsonl", [{"text": text}]), tokenizer) == whole(tokenizer, text)
    assert sum(lengths) >= len(text) > 2 * max(lengths)


def test_a_template_is_not_filled_with_the_pieces_of_a_document(tmp_path):
    path = tmp_path / "long.txt"
    path.write_text(f"{'a' * 3000}\n{'b' * 3000}")
    tokenizer = tokenizer_named("bytes")
    with pytest.raises(DataError, match="Set `documents` to line"):
        prepared(tmp_path, path, tokenizer, template="[{text}]")
    tokens = prepared(tmp_path, path, tokenizer, template="[{text}]", documents="line")
    assert tokenizer.decode(tokens) == f"[{'a' * 3000}]<|end|>[{'b' * 3000}]<|end|>"


@pytest.mark.parametrize("name", ["llama", "legacy llama"])
def test_a_completion_gains_no_space(tmp_path, name):
    tokenizer = tokenizer_named(name)
    tokens, trained = pair_row(tmp_path, tokenizer, "returned?", "The first", separator="\n")
    assert tokens == whole(tokenizer, "returned?\nThe first")
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "returned?\nThe first"
    assert "".join(tokenizer.convert_ids_to_tokens(trained)) == "The▁first</s>"


@pytest.mark.parametrize("name", ["gpt2", "byte level"])
def test_a_token_that_spans_the_prompt_and_the_completion_is_trained_on(tmp_path, name):
    tokenizer = tokenizer_named(name)
    tokens, trained = pair_row(tmp_path, tokenizer, "It is in", "Paris", separator=" ")
    assert tokens == whole(tokenizer, "It is in Paris")
    assert tokenizer.convert_ids_to_tokens(trained) == ["ĠParis", tokenizer.eos_token]


@pytest.mark.parametrize(
    ("name", "prompt", "completion", "expected"),
    [
        ("bytes", "é", "a", ["<0x61>", "<|end|>"]),
        ("bytes", "a", "é", ["<0xC3>", "<0xA9>", "<|end|>"]),
        ("unigram", "a", "  b", ["▁", "b", "</s>"]),
        # Its post-processor trims the offsets of a token of spaces to nothing.
        ("byte level", "a", " \0", ["Ġ", "Ā", "</s>"]),
    ],
)
def test_the_mask_begins_with_the_completion(tmp_path, name, prompt, completion, expected):
    tokenizer = tokenizer_named(name)
    assert tokenizer.convert_ids_to_tokens(pair_row(tmp_path, tokenizer, prompt, completion)[1]) == expected


@pytest.mark.parametrize("text", ["The first", "<s>The first", "The first</s>", "<s>The first</s>", "<s>a</s>\n"])
@pytest.mark.parametrize("adds_end", [False, True])
def test_the_start_and_end_tokens_come_once(tmp_path, text, adds_end):
    tokenizer = llama(add_eos_token=adds_end)
    path = write_lines(tmp_path / "a.jsonl", [{"text": text}])
    tokens = prepared(tmp_path, path, tokenizer, parse_special_tokens=True)
    assert [token for token in tokens if token <= 2] == [1, 2]
    assert tokens[0] == 1
    of_pair, trained = pair_row(tmp_path, tokenizer, text[:4], text[4:], parse_special_tokens=True)
    assert of_pair == tokens
    assert 2 in trained


def test_an_end_token_across_the_last_cut_comes_once(tmp_path):
    path = tmp_path / "long.txt"
    path.write_text("a" * 4094 + "<|end|>")
    assert prepared(tmp_path, path, tokenizer_named("bytes"), parse_special_tokens=True) == [97] * 4094 + [256]


@pytest.mark.parametrize("name", ["llama", "byte level", "unigram"])
def test_text_that_spells_a_special_token_stays_text_in_a_worker_too(tmp_path, name):
    tokenizer = tokenizer_named(name)
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a</s>b</s>"}])
    stream = TextStream(
        CorpusSpec(str(path), packing="none", streaming=True, parse_special_tokens=False), tokenizer, 64
    )
    (tokens,) = [row["input_ids"].tolist() for row in stream]
    assert tokens.index(tokenizer.eos_token_id) == len(tokens) - 1
    assert "a</s>b</s></s>" in "".join(tokenizer.convert_ids_to_tokens(tokens))
    encoder = TextEncoder(tokenizer, parse_special_tokens=False)
    encoder.documents([Text("a")])
    assert pickle.loads(pickle.dumps(encoder)).documents([Text("a</s>b</s>")])[0].tokens.tolist() == tokens


def test_padding_and_truncation_that_a_tokenizer_was_left_with_are_ignored(tmp_path):
    tokenizer = llama(pad_token="<unk>")
    expected = whole(tokenizer, "The first is in Paris")
    encoder = TextEncoder(tokenizer, parse_special_tokens=False)
    tokenizer("a", truncation=True, padding="max_length", max_length=3)
    assert encoder.documents([Text("The first is in Paris")])[0].tokens.tolist() == expected


@pytest.mark.parametrize(("alphabet", "warnings"), [("abc ", 0), ("abc", 1)])
def test_a_unigram_tokenizer_warns_once_of_cuts_inside_words(tmp_path, caplog, alphabet, warnings):
    path = tmp_path / "long.txt"
    path.write_text("".join(random.Random(0).choices(alphabet, k=15_000)))
    tokenizer = tokenizer_named("unigram")
    assert prepared(tmp_path, path, tokenizer) == whole(tokenizer, path.read_text())
    assert sum("equal score" in message for message in caplog.messages) == warnings
