"""A chat template from a file, added tokens, and the end token."""

import importlib.util
import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from toy_corpora import corpus, write_lines
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ds_pipeline_data import DataError
from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.corpus.tokenize.tokenizer import fingerprint, vocabulary_digest

TEMPLATE = "{% for m in messages %}\n«{{ m.role }}»\n{{ m.content }}{{ eos_token }}{% endfor %}\n"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
NAMED = [{"name": "tool_use", "template": "{{ tools }}" + TEMPLATE}, {"name": "default", "template": TEMPLATE}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("tokenizer_config.json", json.dumps({"eos_token": "x", "chat_template": TEMPLATE}, indent=1)),
        ("chat_template.json", json.dumps({"chat_template": NAMED}, ensure_ascii=False)),
    ],
    ids=["jinja", "config", "named"],
)
def test_a_template_is_read_from_a_file_however_it_was_saved(tmp_path, name, content, encoding, newline):
    (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    for given in (tmp_path / name, str(tmp_path / name), str(tmp_path)):
        tokenizer = load_tokenizer("bytes", given)
        assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "«user»\nHi<|end|>«assistant»\nYo<|end|>"
    if name != "chat_template.json":
        assert fingerprint(tokenizer) == fingerprint(load_tokenizer("bytes", TEMPLATE))


def test_a_folder_gives_all_the_templates_that_transformers_loads_from_it(tmp_path):
    saved = load_tokenizer("bytes")
    saved.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools }}" + TEMPLATE, "rag": "{{ documents }}"}
    saved.save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    assert load_tokenizer("bytes", tmp_path).chat_template == AutoTokenizer.from_pretrained(tmp_path).chat_template
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(DataError, match="none is 'default'"):
        load_tokenizer("bytes", tmp_path)


@pytest.mark.parametrize(
    ("given", "content", "message"),
    [
        ("chatml", None, "'chatml' is no Jinja text, and no such file.*path of a .jinja file"),
        ("templates/absent.jinja", None, "absent.jinja' is no Jinja text, and no such file"),
        ("", None, "no Jinja text"),
        (".", None, "no Jinja text"),
        ("word " * 2000, None, "no Jinja text"),
        ("{{ bos_token }}chatml", None, "drops the messages"),
        ("{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}", None, "drops the messages"),
        ("{{ messages[-1].content }}", None, "drops the messages"),
        ("{{ .Prompt }}", None, "isn't valid Jinja, in line 1"),
        ("a.jinja", b"chatml\n", "a.jinja is no Jinja: every conversation would become 'chatml"),
        ("a.jinja", b"", "a.jinja is no Jinja"),
        ("a.jinja", b"{{ messages }}\n{% for %}", "a.jinja isn't valid Jinja, in line 2"),
        ("a.jinja", b"{{ messages }}\ncaf\xe9", "line 2 isn't UTF-8"),
        ("a.jinja", TEMPLATE.encode("utf-16"), "line 1 isn't UTF-8. Save the chat template as UTF-8"),
        ("a.json", b"{{ messages }}", "isn't valid JSON.*name it .jinja"),
        ("a.json", b'{"chat_template": null}', 'has no "chat_template".*chat_template.jinja'),
        ("a.json", b"[1]", 'has no "chat_template"'),
        ("a.json", json.dumps({"chat_template": NAMED[:1]}).encode(), "none is 'default'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_would_drop_the_messages_is_refused(tmp_path, monkeypatch, given, content, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / given).write_bytes(content)
    with pytest.raises(DataError, match=message):
        load_tokenizer("bytes", given)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "gemma3", "llava_next"])
def test_published_templates_are_accepted(name):
    file = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    assert load_tokenizer("bytes", file).chat_template == file.read_text(encoding="utf-8")


def test_added_tokens_and_the_end_token_reach_the_rows_and_survive_saving(tmp_path):
    options = {"added_tokens": ["ab", "cd", "ab"], "added_special_tokens": ["<|end|>", "<eot>"], "end_token": "<eot>"}
    tokenizer = load_tokenizer("bytes", **options)
    tokenizer.save_pretrained(tmp_path / "saved")
    path = write_lines(tmp_path / "a.jsonl", [{"text": "abxcd<eot>"}])
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        row = corpus(tmp_path, path, 9, each, parse_special_tokens=False).train[0]
        assert row["input_ids"].tolist() == [257, 120, 258, *b"<eot>", 259]
        assert each.decode([257, 256, 259], skip_special_tokens=True) == "ab"
        assert len(each) == 260
    # The same options for the saved one change nothing.
    assert load_tokenizer(str(tmp_path / "saved"), **options).get_vocab() == tokenizer.get_vocab()
    # Only the end token differs here, and the cache must not serve the rows above.
    other = load_tokenizer("bytes", **{**options, "end_token": None})
    assert corpus(tmp_path, path, 9, other, parse_special_tokens=False).train[0]["input_ids"][-1] == 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"added_tokens": "<a>"}, "added_tokens is '<a>'. Give a list"),
        ({"added_tokens": {"a", "b"}}, "Give a list"),
        ({"added_special_tokens": [""]}, "none of them empty"),
        ({"added_tokens": ["<|end|>"]}, "is a special token"),
        ({"added_tokens": ["<a>"], "added_special_tokens": ["<a>"]}, "is a special token"),
        ({"end_token": "<eot>"}, r"such as \['<\|end\|>'\].*added_special_tokens"),
        ({"added_tokens": ["<eot>"], "end_token": "<eot>"}, "isn't one of the tokenizer's special tokens"),
    ],
)
def test_wrong_tokens_are_refused(options, message):
    with pytest.raises(DataError, match=message):
        load_tokenizer("bytes", **options)


def test_a_tokenizer_without_an_end_token_can_be_given_one(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(DataError, match="Name one of its special tokens as `end_token`"):
        load_tokenizer(str(tmp_path))
    assert load_tokenizer(str(tmp_path), end_token="<|end|>").eos_token_id == 256


def test_the_vocabulary_digest_follows_the_ids_and_nothing_else(tmp_path):
    # Run folders store it, so the value is pinned.
    assert vocabulary_digest(load_tokenizer("bytes")) == "d8d7005d231300d2"
    tokenizer = load_tokenizer("bytes", added_special_tokens=["<a>", "<b>"])
    tokenizer.save_pretrained(tmp_path)
    assert vocabulary_digest(load_tokenizer(str(tmp_path), TEMPLATE, end_token="<a>")) == vocabulary_digest(tokenizer)
    swapped = load_tokenizer("bytes", added_special_tokens=["<b>", "<a>"])
    assert vocabulary_digest(swapped) != vocabulary_digest(tokenizer)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma", "mbart"])
def test_a_models_folder_without_a_vocabulary_is_refused(tmp_path, family):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(DataError, match="has no vocabulary"):
        load_tokenizer(str(tmp_path))


def test_a_vocabulary_may_consist_of_added_tokens(tmp_path):
    bases = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), eos_token="<end>")
    bases.add_tokens(list("ACGT"))
    bases.save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path))("GATC")["input_ids"] == [3, 1, 4, 2]
