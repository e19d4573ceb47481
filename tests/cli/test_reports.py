"""What `check`, `prepare` and `show` say of the data: the shape, the trained tokens, and what is cut and dropped."""

import dataclasses
import json

import pytest
import torch
from commands import QUICKSTART, ask
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from toy_corpora import TOKENIZER, megatron_files, write_lines
from transformers import PreTrainedTokenizerFast

from ds_pipeline_data.cli import summaries
from ds_pipeline_data.cli.main import main as command
from ds_pipeline_data.cli.passages import RowText
from ds_pipeline_data.corpus import CorpusSpec
from ds_pipeline_data.train.config.errors import ConfigError
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.config.settings import dump_config

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Yo"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings(tmp_path, records, *keys):
    write_lines(tmp_path / "a.jsonl", records)
    source = [f"data.sources.docs.{key}" for key in ("path=a.jsonl", *keys)]
    return [str(QUICKSTART), "data.cache_dir=cache", "data.sequence_length=32", *source]


def row_of(tokens, trained):
    tokens = torch.tensor(tokens)
    labels = torch.where(torch.tensor(trained), tokens, -100)
    return {"input_ids": tokens, "position_ids": torch.arange(len(tokens)), "labels": labels}


@pytest.mark.parametrize("streaming", [False, True])
def test_check_counts_and_places_what_is_trained_on_cut_and_dropped(tmp_path, capsys, streaming):
    pairs = [("Q1 ", "one"), ("Q" * 40, "lost"), ("Q3 ", "x" * 40), ("Q4 ", None)]
    records = [{"prompt": prompt, "completion": completion, "id": 1} for prompt, completion in pairs]
    arguments = settings(tmp_path, records, "on_bad=skip", "on_long=cut", f"streaming={streaming}")
    found = ask(capsys, "prepare", *arguments)["sources"]["docs"]
    assert found["shape"] == "prompt_completion"
    assert (found["trained_tokens"], found["counted_tokens"], found["counted_all"]) == (4 + 29, 7 + 32, True)
    assert (found["cut_tokens"], found["dropped"], found["unused_columns"]) == (12, 2, ["id"])
    places = {kind: [place[:15] for place in found[kind]["places"]] for kind in ("untrained", "cut", "bad")}
    assert places == {"untrained": ["a.jsonl, line 2"], "cut": ["a.jsonl, line 3"], "bad": ["a.jsonl, line 4"]}

    assert command(["check", *arguments, "train.micro_batch_size=1", "train.global_batch_size=1", "--steps=1"]) == 0
    printed = capsys.readouterr().out
    for part in ["docs: a prompt and a completion", "33 of 39 tokens, 84.6%", "line 2", "line 3", "line 4"]:
        assert part in printed
    assert "Q1 ⟦one<|end|>⟧" in printed or f"Q3 ⟦{'x' * 29}⟧" in printed


@pytest.mark.parametrize("streaming", [False, True])
def test_check_fails_when_nothing_is_trained_on(tmp_path, capsys, streaming):
    keys = ["prompt=q", "completion=a", f"streaming={streaming}", "on_long=cut"]
    arguments = settings(tmp_path, [{"q": "Q" * 40, "a": "lost"}] * 3, *keys)
    assert "is left to train on, in rows of 32 tokens" in ask(capsys, "check", *arguments, code=1)["error"]
    assert ask(capsys, "prepare", *arguments, "data.sequence_length=48")["sources"]["docs"]["trained_tokens"] == 15


@pytest.mark.parametrize("template", ["chatml", "absent/chat.jinja"])
def test_check_refuses_a_template_that_is_only_a_word(tmp_path, capsys, template):
    arguments = settings(tmp_path, [{"messages": [USER, ASSISTANT]}])
    assert (
        "path of a .jinja file" in ask(capsys, "check", *arguments, f"data.chat_template={template}", code=1)["error"]
    )


@pytest.mark.parametrize(
    ("record", "keys", "shape", "trained"),
    [
        ({"text": "Hi"}, "", "text", 2),
        ({"messages": [USER, ASSISTANT]}, "", "messages", 3),
        (
            {"messages": [USER, ASSISTANT], "text": "Hi", "functions": []},
            "shape: messages, tools: functions",
            "messages",
            3,
        ),
        ({"prompt": [USER], "completion": [ASSISTANT]}, "on_long: raise", "prompt_completion", 3),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, "", "alpaca", 3),
        ({"q": "Hi", "a": "Yo"}, "template: 'Q: {q} ', completion: a", "template", 3),
        ({"ids": [5, 6, 7], "y": [-100, -100, 7]}, "input_ids: ids, labels: y", "input_ids", 1),
    ],
)
def test_each_shape_works_for_an_evaluation_set_and_is_named(tmp_path, capsys, record, keys, shape, trained):
    sets = [f"eval.sets.{name}={{path: a.jsonl, streaming: {name == 'b'}, {keys}}}" for name in "ab"]
    arguments = settings(tmp_path, [record])
    found = ask(capsys, "prepare", *arguments, f"data.sources.docs={{{keys}}}", *sets)
    for each in [found["sources"]["docs"], *found["evaluation_sets"].values()]:
        assert (each["shape"], each["trained_tokens"]) == (shape, trained)


def test_token_files_are_named_as_such(tmp_path, capsys):
    megatron_files(tmp_path / "tokens", [[5, 6, 7]], [0, 1])
    assert ask(capsys, "prepare", *settings(tmp_path, [], "path=tokens"))["sources"]["docs"]["shape"] == "token_files"


@pytest.mark.parametrize("place", ["data.sources.docs", "eval.sets.more"])
def test_every_field_of_a_spec_is_a_key_that_survives_the_saved_config(tmp_path, place):
    defaults = [f"{place}.{field.name}={_as_yaml(field)}" for field in dataclasses.fields(CorpusSpec)]
    spec = load_config(QUICKSTART, defaults).corpora[place]
    assert vars(spec).items() >= vars(CorpusSpec("a.jsonl")).items()
    keys = [f"{place}.{key}" for key in ("path=a/b", "revision=007", "data_files=[x, y]", "template=$ {q}: {{}}")]
    config = load_config(QUICKSTART, keys)
    spec = config.corpora[place]
    assert (spec.revision, spec.data_files, spec.template) == ("007", ["x", "y"], "$ {q}: {{}}")
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config


def _as_yaml(field):
    if field.name == "path":
        return "a.jsonl"
    return field.default if isinstance(field.default, str) else json.dumps(field.default)


@pytest.mark.parametrize(("value", "message"), [("[no]", "as False. Put quotes"), ("<a>", "must be a list")])
def test_a_token_that_yaml_misreads_is_refused(value, message):
    with pytest.raises(ConfigError, match=message):
        load_config(QUICKSTART, [f"data.added_tokens={value}"])


def test_a_long_stream_is_counted_only_at_its_beginning_unless_asked(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(summaries, "_COUNTED_TOKENS", 64)
    arguments = settings(tmp_path, [{"text": "x" * 31}] * 9, "streaming=true")
    assert command(["prepare", *arguments]) == 0
    assert "62 of its first 64 tokens, 96.9%. To count all of it, pass --read-all" in capsys.readouterr().out
    found = ask(capsys, "prepare", *arguments, "--read-all")["sources"]["docs"]
    assert (found["counted_tokens"], found["counted_all"]) == (9 * 32, True)


def test_another_weight_does_not_tokenize_again(tmp_path, capsys):
    arguments = settings(tmp_path, [{"text": "Hi"}])
    for weight in (1, 0.25, 7):
        ask(capsys, "prepare", *arguments, f"data.sources.docs.weight={weight}")
    assert len(list(tmp_path.glob("cache/tokens-*"))) == 1


def test_prepare_warns_and_goes_on_where_it_cannot_reach_the_run(tmp_path, capsys, caplog):
    assert ask(capsys, "prepare", *settings(tmp_path, [{"text": "Hi"}]), "output_dir=bogus://bucket/run")["sources"]
    assert "output_dir can't be read from here" in caplog.text


def test_a_row_that_cuts_a_character_loses_that_character_alone():
    tokens = list("é and 日本".encode())[1:-1]
    assert RowText(row_of(tokens, [True] * len(tokens)), TOKENIZER).facts()["text"] == "\ufffd and 日\ufffd"


def byte_level_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({name: token for token, name in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_level_tokenizer()], ids=["fallback", "byte level"])
@given(data=st.data(), text=st.text("a é日😀\n", min_size=3))
def test_each_character_is_marked_as_its_last_byte_is(tokenizer, data, text):
    tokens = tokenizer(text).input_ids
    trained = data.draw(st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens)))
    passages = RowText(row_of(tokens, trained), tokenizer).passages
    expected = [(character, trained[len(text[: at + 1].encode()) - 1]) for at, character in enumerate(text)]
    assert [(character, is_trained) for part, is_trained in passages for character in part] == expected


def test_a_passage_keeps_its_first_space_and_a_token_without_a_name_shows():
    backend = Tokenizer(models.WordLevel({"▁Say": 0, "▁Paris": 1}, "▁Say"))
    backend.decoder = decoders.Metaspace()
    text = RowText(row_of([0, 1, 9], [False, True, True]), PreTrainedTokenizerFast(tokenizer_object=backend))
    assert text.marked(full=True).plain == "Say⟦ Paris<id:9>⟧"


def test_a_shortened_row_still_shows_its_seams_and_marks_in_the_text_are_escaped():
    prompt, answer = ("⟦" + "p" * 900 + "?").encode(), b"A" + b"a" * 900 + b"."
    row = row_of([*prompt, *answer], [False] * len(prompt) + [True] * len(answer))
    marked = RowText(row, TOKENIZER).marked(full=False).plain
    assert len(marked) < 450
    assert (marked[:7], marked.count("⟦"), "p?⟦Aa" in marked, marked[-3:]) == ("\\u27e6p", 1, True, "a.⟧")
