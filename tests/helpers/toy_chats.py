"""Conversations, and the real chat templates of the trl package on a real vocabulary."""

import functools
import importlib.util
import re
from pathlib import Path

from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.corpus.chat.conversations import parse_conversation, parse_messages
from ds_pipeline_data.corpus.chat.encoding import ChatEncoder
from ds_pipeline_data.errors import DataError

# Found without importing trl, which takes seconds.
_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.jinja"))}
BAR = "\uff5c"
MARKER = re.compile(rf"<[|{BAR}/]?[\w\u2581]+[|{BAR}]?>|\[/?[A-Z_]{{3,}}\]")
EOS = "<|endoftext|>"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def _smollm2():
    # Not with local_files_only, which takes another process's half-finished download for a tokenizer without words.
    tokenizer = load_tokenizer(_SMOLLM2)
    # Its own are ChatML's markers, which would hide a mix-up of the two.
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": EOS})
    tokenizer.add_tokens(sorted(set(MARKER.findall("\n".join(TEMPLATES.values())))), special_tokens=True)
    return tokenizer


def smollm2(name):
    """The one tokenizer, with every template's markers added, and from now on with this template."""
    tokenizer = _smollm2()
    tokenizer.chat_template = TEMPLATES.get(name, name)
    return tokenizer


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, *calls, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def system(content):
    return {"role": "system", "content": content}


def call(city, number=1):
    function = {"name": "get_weather", "arguments": {"city": city, "days": number}}
    return {"type": "function", "id": f"call0000{number}", "function": function}


def result(content, number=1):
    return {"role": "tool", "name": "get_weather", "tool_call_id": f"call0000{number}", "content": content}


_PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": 'The "sky".', "parameters": _PARAMETERS}}
]


def encode(encoder, messages, tools=None, **options):
    """The example, or the error in its place."""
    (example,) = encoder.encode([parse_conversation([], parse_messages(messages), tools, options)])
    return example


def example_of(tokenizer, messages, tools=None, parse_special_tokens=False, **options):
    example = encode(ChatEncoder(tokenizer, parse_special_tokens), messages, tools, **options)
    if isinstance(example, DataError):
        raise example
    return example


def stretches(tokenizer, tokens, mask):
    """The text of each run of marked tokens."""
    runs = []
    for position, token in enumerate(tokens):
        if mask[position] and (position == 0 or not mask[position - 1]):
            runs.append([])
        if mask[position]:
            runs[-1].append(int(token))
    return [tokenizer.decode(run) for run in runs]


def trained_texts(tokenizer, example):
    return stretches(tokenizer, example.tokens, example.targets)


def trained(tokenizer, messages, tools=None, **options):
    return trained_texts(tokenizer, example_of(tokenizer, messages, tools, **options))
