"""Every chat template of the trl package, against transformers' tokens and two oracles for the mask."""

import datetime
import re
from unittest import mock

import manual
import pytest
from toy_chats import (
    BAR,
    EOS,
    MARKER,
    TEMPLATES,
    TOOLS,
    assistant,
    call,
    encode,
    result,
    smollm2,
    stretches,
    system,
    trained_texts,
    user,
)

from ds_pipeline_data.corpus.chat.encoding import ChatEncoder
from ds_pipeline_data.errors import DataError

# Each text is unique and ends in a word of its own, by which the oracle finds it.
CASES = {
    "one turn": [user("Hi there"), assistant("Hello you")],
    "several turns": [user("Hi there"), assistant("Hello you"), user("How now"), assistant("Très bien")],
    "a system message": [system("Be brief"), user("Hi there"), assistant("Hello you")],
    "reasoning": [
        user("Hi there"),
        assistant("Hello you", reasoning_content="Greet them"),
        user("How now"),
        assistant("Très bien", reasoning_content="Say so"),
    ],
    "`<think>` in content": [user("Hi there"), assistant("<think>\nGreet them\n</think>\n\nHello you")],
    "tools": [
        user("Hi there"),
        assistant("", call("Oslo")),
        result('A "wet" day\nin Norway'),
        assistant("", call("Rome", 2)),
        result("Dry in Italy", 2),
        assistant("Go south"),
        user("How now"),
        assistant("", call("Lima", 3)),
    ],
    "tools with reasoning": [
        user("Hi there"),
        assistant("", call("Oslo"), reasoning_content="Look it up"),
        result("Wet in Norway"),
        assistant("", call("Rome", 2), reasoning_content="Once more"),
    ],
}

# Where each family stops, as its model card or its generation settings have it. The first that fits a name counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [f"<{BAR}end\u2581of\u2581sentence{BAR}>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>", "<|end|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "mistral": [EOS],
    "muse": ["<|eot|>"],
    "olmo": [EOS, "<|im_end|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "lfm2|nemotron|phi4|qwen|smollm2": ["<|im_end|>"],
}

# Where a template's marks and the library's mask differ, at a turn's edges. docs/reference/chat.md says why.
DIFFERENCES = {
    "phi3*": rf"\s*{re.escape(EOS)}$",
    "phi4_mini*": rf"{re.escape(EOS)}$",
    "muse_spark": r"^<\|start\|>assistant",
    "laguna_training": r"^(<think>\n[\w ]+\n</think>)?",
    "laguna_v2_training": r"^(<think>\n[\w ]+\n</think>)?",
    "laguna*": r"^(<assistant>|</?think>|\s)*",
    "lfm2_2_5_v3": "^<think>",
    "nemotron*": "^<think>",
    "qwen3_6_v2": r"^<think>\s*|^\s+",
    "qwen3_8_v2": r"^<think>\s*|^\s+",
    "qwen3_5_think*": r"^\s+",
    "qwen3_6*": r"^\s+",
    "qwen3_8*": r"^\s+",
    "qwen3_thinking_2507*": r"^\s+",
    "qwen3_5_nothink*": r"^[\w ]+\n</think>\n\n",
    "deepseekv4*": "^</think>",
    "gemma4*": r"^<\|channel>thought\n",
    "diffusion_gemma*": r"^<\|turn>model\n",
    "mistral_v2": "^ ",
}


def table(heading):
    """The rows of the first table under a heading of docs/reference/chat.md, each as its cells."""
    section = manual.section("chat.md", heading)
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def names(cell):
    return re.findall(r"`([\w*]+)`", cell)


def fits(name, pattern):
    return name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1]))


def listed(name, cell):
    return any(fits(name, pattern) for pattern in names(cell))


REFUSED = {name: reason.split("`")[1] for cell, reason in table("Templates that are refused") for name in names(cell)}
REFUSING = dict(table("Records that a template refuses"))


@pytest.fixture(autouse=True)
def on_the_fixed_day():
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2024, 7, 26)
        yield


def last_word(message):
    if "tool_calls" in message:
        return message["tool_calls"][-1]["function"]["arguments"]["city"]
    return " ".join(message["content"].split()[-2:])


def whole_text(tokenizer, name, messages, tools):
    """GLM's stock templates leave the stop token to the next speaker, so the last turn must be given it."""
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    if name.startswith("glm") and not name.endswith("_training"):
        return text + ("<|observation|>" if "tool_calls" in messages[-1] else "<|user|>")
    return text


def mask_by_prompts(tokenizer, name, messages, tools):
    """A turn runs from where the text parts from its generation prompt, through the first stop after its last word."""
    text = whole_text(tokenizer, name, messages, tools)
    stops = next(stops for family, stops in STOPS.items() if re.match(family, name))
    spans = []
    position = 0
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt = tokenizer.apply_chat_template(messages[:turn], tools=tools, add_generation_prompt=True, tokenize=False)
        word = last_word(messages[turn - 1])
        position = text.index(word, position)
        start = position
        for character in prompt[prompt.rindex(word) :]:
            if text[start] != character:
                break
            start += 1
        start = next((m.start() for m in MARKER.finditer(text, position) if m.start() < start < m.end()), start)
        position = text.index(last_word(message), start)
        ends = [text.index(stop, position) + len(stop) for stop in stops if stop in text[position:]]
        spans.append((start, min(ends, default=len(text))))
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [any(start < last and first < stop for start, stop in spans) for first, last in offsets]


def check_against_marks(tokenizer, name, messages, tools, example):
    """Returns whether the marks could be compared: trl's variant for training may write another text."""
    marked = name if "endgeneration" in TEMPLATES[name] else f"{name}_training"
    if marked not in TEMPLATES:
        return False
    theirs = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=TEMPLATES[marked], return_assistant_tokens_mask=True
    )
    if theirs["input_ids"] != example.tokens.tolist():
        return False
    difference = next((edge for pattern, edge in DIFFERENCES.items() if fits(name, pattern)), "(?!)")
    # Marks commonly take in the line break after the stop token, which is never generated.
    expected = [turn.rstrip() for turn in stretches(tokenizer, theirs["input_ids"], theirs["assistant_masks"])]
    found = trained_texts(tokenizer, example)
    assert [re.sub(difference, "", turn) for turn in found] == [re.sub(difference, "", turn) for turn in expected]
    return True


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.removesuffix("_training") not in REFUSED])
def test_tokens_are_transformers_and_masks_the_oracles(name):
    tokenizer = smollm2(name)
    encoder = ChatEncoder(tokenizer, parse_special_tokens=False)
    stock = name.removesuffix("_training")
    compared = []
    for case, messages in CASES.items():
        tools = TOOLS if "tools" in case else None
        example = encode(encoder, messages, tools)
        is_listed = listed(stock, REFUSING.get(case, ""))
        if case == "tools with reasoning":
            is_listed |= listed(stock, REFUSING["tools"])
        # A variant for training may show more than the stock template, and never less.
        assert isinstance(example, DataError) == is_listed or (name != stock and is_listed), (case, example)
        if isinstance(example, DataError):
            assert re.search("chat template (drops|refuses)", str(example))
            continue
        text = whole_text(tokenizer, name, messages, tools)
        assert example.tokens.tolist() == tokenizer.encode(text, add_special_tokens=False), case
        expected = mask_by_prompts(tokenizer, name, messages, tools)
        assert trained_texts(tokenizer, example) == stretches(tokenizer, example.tokens, expected), case
        assert example.targets.tolist() == expected, case
        compared.append(check_against_marks(tokenizer, name, messages, tools, example))
    assert compared
    assert all(compared) or "endgeneration" not in TEMPLATES[name]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name.removesuffix("_training") in REFUSED])
def test_the_refused_templates_are_refused_for_the_reason_given(name):
    with pytest.raises(DataError, match=REFUSED[name.removesuffix("_training")]):
        ChatEncoder(smollm2(name), parse_special_tokens=False)


def test_the_page_names_real_templates_and_every_difference():
    assert len(TEMPLATES) > 150
    assert set(REFUSING) <= set(CASES)
    named = [*REFUSED, *(name for cell in REFUSING.values() for name in names(cell))]
    assert [pattern for pattern in named if not any(fits(name, pattern) for name in TEMPLATES)] == []
    assert {name for row in table("Differences from templates' own marks") for name in names(row[0])} == {*DIFFERENCES}
    assert not {"llama3", "llama3_1", "qwen2_5", "qwen3", "gemma3", "phi3", "glm4moe", "gptoss"} & set(REFUSED)
