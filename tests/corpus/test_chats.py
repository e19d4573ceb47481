"""From records of conversations to their tokens and masks: what is trained on, refused and warned of."""

import json
import re

import manual
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from toy_chats import (
    TEMPLATES,
    TOOLS,
    assistant,
    call,
    encode,
    example_of,
    result,
    smollm2,
    stretches,
    system,
    trained,
    trained_texts,
    user,
)
from toy_corpora import corpus, write_lines
from transformers import PreTrainedTokenizerFast

from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.corpus.chat.conversations import parse_conversation, parse_messages
from ds_pipeline_data.corpus.chat.encoding import ChatEncoder
from ds_pipeline_data.corpus.chat.stop_tokens import has_irregular_turn_ends, stop_tokens
from ds_pipeline_data.errors import DataError

EXCHANGE = [user("Hi"), assistant("Hello")]
LOOP = [user("Rain?"), assistant("", call("Oslo")), result("wet"), assistant("Yes.")]
QWEN_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo", "days": 1}}\n</tool_call><|im_end|>'
THOUGHTS = [user("A"), assistant("B", reasoning_content="b"), user("C"), assistant("D", reasoning_content="d")]
# Opening a corpus hashes the tokenizer, which takes a while for a real one.
QWEN3_ON_BYTES = load_tokenizer("bytes", TEMPLATES["qwen3"])
QWEN3_ON_BYTES.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)


def as_lists(example):
    return example.tokens.tolist(), example.targets.tolist()


def trained_in_file(tmp_path, path, tokenizer):
    rows = corpus(tmp_path, path, 2048, tokenizer, packing="none").train
    # A row's labels are its tokens, moved by one.
    return [stretches(tokenizer, row["labels"], row["labels"] >= 0) for row in rows]


def test_the_page_shows_what_its_record_trains_on(tmp_path):
    page = manual.page("chat.md")
    (record,) = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    path = write_lines(tmp_path / "a.jsonl", [json.loads(record)])
    assert trained_in_file(tmp_path, path, QWEN3_ON_BYTES) == [re.findall(r"```text\n(.*?)\n```", page, re.DOTALL)]


@pytest.mark.parametrize(
    "last",
    [
        assistant("D", reasoning_content="d"),
        assistant("D", thinking="d"),
        assistant("D", reasoning="d", reasoning_content=""),
        assistant("<think>\nd\n</think>\n\nD"),
        assistant([{"type": "text", "text": "<think>d</think>"}, {"type": "text", "text": "D", "image_url": None}]),
    ],
)
def test_reasoning_in_a_second_turn_is_trained_on(last):
    assert trained(smollm2("qwen3"), [*EXCHANGE, user("C"), last]) == [
        "Hello<|im_end|>",
        "<think>\nd\n</think>\n\nD<|im_end|>",
    ]


FUNCTION = call("Oslo")["function"]
AS_TEXT = {**FUNCTION, "arguments": json.dumps(FUNCTION["arguments"], separators=(",", ":"))}


@pytest.mark.parametrize(
    "turn",
    [
        assistant("", call("Oslo")),
        assistant(None, {"function": AS_TEXT, "id": None}, reasoning_content=None, weight=None),
        {"role": "assistant", "tool_calls": json.dumps([FUNCTION])},
        {"role": "assistant", "content": None, "function_call": AS_TEXT},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        assistant("", {"name": FUNCTION["name"], "args": FUNCTION["arguments"], "id": "1", "type": "tool_call"}),
        assistant("", {"name": FUNCTION["name"], "input": FUNCTION["arguments"], "type": "tool_use"}),
        assistant("", {"function": {"name": FUNCTION["name"]}, "arguments": FUNCTION["arguments"]}),
    ],
)
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_a_call_is_trained_on_however_it_is_written(name, turn):
    tokenizer = smollm2(name)
    example = example_of(tokenizer, [LOOP[0], turn, *LOOP[2:]], json.dumps(TOOLS))
    assert example.tokens.tolist() == tokenizer.apply_chat_template(LOOP, tools=TOOLS)["input_ids"]
    assert trained_texts(tokenizer, example)[0] == QWEN_CALL


def test_sharegpt_gives_the_same_example():
    turns = [("system", "S"), ("human", "Rain?"), ("function_call", json.dumps([AS_TEXT])), ("observation", "wet")]
    sharegpt = json.dumps([{"from": role, "value": text} for role, text in [*turns, ("GPT", "Yes.")]])
    tokenizer = smollm2("qwen3")
    assert as_lists(example_of(tokenizer, sharegpt, TOOLS)) == as_lists(
        example_of(tokenizer, [system("S"), *LOOP], TOOLS)
    )


def test_a_tools_result_may_be_any_json():
    for value in ({"rain": "é"}, [{"type": "rain"}], 3):
        assert parse_messages([result(value)])[0]["content"] == json.dumps(value, ensure_ascii=False)


def test_a_record_gives_the_same_row_from_parquet(tmp_path):
    other = {
        "type": "function",
        "function": {"name": "now", "parameters": {"properties": {"zone": {"type": "string"}}}},
    }
    records = [
        {"messages": [LOOP[0], assistant(None, {"function": AS_TEXT}), *LOOP[2:]], "tools": TOOLS},
        {"messages": [user("A"), assistant("B", weight=0), *THOUGHTS[2:]], "tools": [other]},
        {"messages": EXCHANGE, "tools": None},
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    paths = [write_lines(tmp_path / "a.jsonl", records), tmp_path / "a.parquet"]
    from_json, from_parquet = (corpus(tmp_path, path, 2048, QWEN3_ON_BYTES, packing="none").train for path in paths)
    assert len(from_json) == 3
    for column in ("input_ids", "labels"):
        assert [row[column].tolist() for row in from_parquet] == [row[column].tolist() for row in from_json]


@pytest.mark.parametrize(
    "weight", [{"weight": 0}, {"loss_mask": 0}, {"weight": 0.0}, {"weight": 1, "loss_mask": False}]
)
def test_a_turn_without_weight_is_context(weight):
    tokenizer = load_tokenizer("bytes")
    messages = [user("A"), assistant("B", **weight), user("C"), assistant("D", weight=1)]
    example = example_of(tokenizer, messages)
    assert tokenizer.decode(example.tokens) == "user: A<|end|>assistant: B<|end|>user: C<|end|>assistant: D<|end|>"
    assert trained_texts(tokenizer, example) == ["D<|end|>"]


def test_the_answers_in_a_prompt_are_context():
    tokenizer = load_tokenizer("bytes")
    conversation = parse_conversation([*EXCHANGE, user("C")], [assistant("D")], None, None)
    (example,) = ChatEncoder(tokenizer, False).encode([conversation])
    assert trained_texts(tokenizer, example) == ["D<|end|>"]


@pytest.mark.parametrize(
    ("messages", "extra", "problem"),
    [
        ([user("A"), assistant("B", weight=0.5)], {}, "weight of 0.5. Use 1"),
        ([user("A"), assistant("B", weight=0)], {}, "every answer has a weight of 0"),
        ([user([{"type": "image_url", "image_url": {}}]), assistant("B")], {}, "part of the type 'image_url'"),
        ([*LOOP[:2], result([{"type": "image"}])], {}, "part of the type 'image'"),
        ([user("A"), assistant([{"type": "text", "text": "B", "train": False}])], {}, "whole or not at all"),
        ([user("A"), assistant(None)], {}, "must be a list of"),
        ([user(3.5), assistant("B")], {}, "content is 3.5, not text"),
        ([user("A"), assistant("", {"name": "f", "arguments": "{oops"})], {}, "arguments of the call to 'f'"),
        ([user("A"), assistant("", {"arguments": {}})], {}, "a tool call is"),
        ([user("A", tool_calls=[FUNCTION]), assistant("B")], {}, "role 'user' has tool calls"),
        ([user("A"), assistant("B", thinking="x", reasoning="y")], {}, "different texts"),
        ([user("A"), assistant("B", thinking=["x"])], {}, "'thinking' is"),
        ("[" * 100_000, {}, "must be a list of"),
        (EXCHANGE, {"tools": "get_weather"}, "the tools are 'get_weather'"),
        (EXCHANGE, {"tokenize": True}, "'tokenize', which is no variable"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_says_what_is_wrong(messages, extra, problem):
    with pytest.raises(DataError, match=problem):
        example_of(load_tokenizer("bytes"), messages, **extra)


@pytest.mark.parametrize(
    ("name", "messages", "tools", "problem", "another"),
    [
        ("smollm2", LOOP, None, "tool call of message 2", "qwen3"),
        ("smollm2", EXCHANGE, TOOLS, "tools", "qwen3"),
        ("gptoss", [user("A"), assistant("", call("Oslo"), call("Rome", 2))], TOOLS, "tool call of message 2", "qwen3"),
        ("gptoss", [*EXCHANGE, system("S"), *EXCHANGE], None, r"content of message 3 \(system: 'S'\)", "qwen3"),
        ("llama3_1", [user("A"), assistant("So", call("Oslo")), *LOOP[2:]], TOOLS, "content of message 2", "qwen3"),
        ("qwen2_5", [*THOUGHTS[:3], assistant("D")], None, "reasoning of message 2", "qwen3_training"),
        ("deepseek_r1_distill", [user("A"), assistant("<think>b</think>B")], None, "reasoning of message 2", "qwen3"),
        ("qwen3", [{"role": "narrator", "content": "N"}, *EXCHANGE], None, "content of message 1", "smollm2"),
    ],
)
def test_what_a_template_drops_is_refused(name, messages, tools, problem, another):
    with pytest.raises(DataError, match=f"chat template drops the {problem}"):
        example_of(smollm2(name), messages, tools)
    assert trained(smollm2(another), messages, tools)


def test_tools_can_be_described_in_the_system_message_and_arguments_be_text():
    tokenizer = smollm2("deepseekv3_v2")
    with pytest.raises(DataError, match="describe them in the system message"):
        example_of(tokenizer, LOOP, TOOLS)
    first, second = trained(tokenizer, [system(json.dumps(TOOLS)), *LOOP])
    assert 'get_weather\n```json\n{"city": "Oslo", "days": 1}\n```' in first
    assert second.startswith("Yes.<")


def test_an_error_stands_in_its_records_place():
    tokenizer = smollm2("gemma3")
    records = [EXCHANGE, [user("A"), *EXCHANGE], [user("\ud800"), assistant("B")], [user("<eos>"), assistant("C")]]
    conversations = [parse_conversation([], messages, None, None) for messages in records]
    first, second, third, fourth = ChatEncoder(tokenizer, False).encode(conversations)
    assert trained_texts(tokenizer, first) + trained_texts(tokenizer, fourth) == [
        "Hello<end_of_turn>",
        "C<end_of_turn>",
    ]
    assert "roles must alternate" in str(second)
    assert "surrogate" in str(third)


PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}END\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("chatml", "drops the messages: a question and its answer become 'chatml'"),
        ("templates/chat.jinja", "drops the messages"),
        ("{{ messages[-1].content }}<|end|>", "drops the messages"),
        ("{% for %}", "fails on a plain question and answer"),
        (PLAIN, "would never learn to stop"),
        ("", "has no chat template"),
        ({"rag": PLAIN}, "none is the default"),
    ],
)
def test_a_useless_template_is_refused_at_once(template, problem):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = template
    with pytest.raises(DataError, match=problem):
        ChatEncoder(tokenizer, False)


def test_a_template_without_a_stop_token_is_mended_as_advised():
    template = PLAIN + "{% if add_generation_prompt %}assistant: {% endif %}"
    assert trained(load_tokenizer("bytes", template.replace("END", "{{ eos_token }}")), EXCHANGE) == ["Hello<|end|>"]
    tokenizer = load_tokenizer("bytes", template)
    tokenizer.add_tokens(["END"])
    assert trained(tokenizer, EXCHANGE) == ["HelloEND"]


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (PLAIN.replace("END", "<|end|>") + "{% if add_generation_prompt %}Bot: {% endif %}", "generation prompt is"),
        (PLAIN.replace("END", "{{ eos_token if loop.last and m.role != 'user' }}"), "2 with none of its stop"),
        (PLAIN.replace("END", "({{ m.content | length }})<|end|>"), "rewrites these messages"),
    ],
)
def test_a_template_that_hides_the_answers_is_refused(template, problem):
    with pytest.raises(DataError, match=problem):
        example_of(load_tokenizer("bytes", template), EXCHANGE * 2)


def test_a_template_may_respell_the_texts():
    template = (
        PLAIN.replace("m.content }}END", "m.content | replace('ß', 'ss') }}<|end|>")
        + "{{ 'assistant: ' if add_generation_prompt }}"
    )
    tokenizer = load_tokenizer("bytes", template)
    assert trained(tokenizer, [user("ß @#0#@"), assistant("Straße @#1#@")] * 2) == ["Strasse @#1#@<|end|>"] * 2


def test_a_tokenizers_template_for_tools_is_used_with_tools():
    tokenizer = smollm2("smollm2")
    tokenizer.chat_template = {"default": TEMPLATES["gemma3"], "tool_use": TEMPLATES["qwen2_5"]}
    assert trained(tokenizer, EXCHANGE) == ["Hello<end_of_turn>"]
    assert trained(tokenizer, LOOP, TOOLS) == [QWEN_CALL, "Yes.<|im_end|>"]
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer)) == ["<end_of_turn>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
        ("phi3", ["<|end|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
    ],
)
def test_the_stop_tokens_are_those_that_the_model_is_served_with(name, stops):
    tokenizer = smollm2(name)
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer)) == stops


def test_options_reach_the_template_and_its_prompt():
    assert trained(smollm2("qwen3"), EXCHANGE) == ["<think>\n\n</think>\n\nHello<|im_end|>"]
    assert trained(smollm2("qwen3"), EXCHANGE, enable_thinking=False) == ["Hello<|im_end|>"]
    messages = [user("Hi/nothink"), assistant("Hello"), user("So"), assistant("Yes")]
    assert trained(smollm2("glm4moe"), messages, enable_thinking=False) == ["\nHello<|user|>", "\nYes<|user|>"]


def test_reasoning_that_the_prompt_opens_is_trained_from_there():
    assert trained(smollm2("olmo3_think"), [user("A"), assistant("<think>b</think>B")]) == ["b</think>B<|endoftext|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "llama3_1_v2", "phi3"])
def test_answers_may_come_first_follow_each_other_and_be_empty(name):
    tokenizer = smollm2(name)
    stop = tokenizer.decode(stop_tokens(tokenizer))
    messages = [assistant("A"), assistant("B"), user(""), assistant(""), user("C")]
    assert trained(tokenizer, messages) == [f"A{stop}", f"B{stop}", stop]


def test_parallel_calls_and_empty_results():
    messages = [
        user("A"),
        assistant("So.", call("Oslo"), call("Rome", 2)),
        result("wet"),
        result("", 2),
        assistant("B"),
    ]
    calls, answer = trained(smollm2("glm4moe"), messages, TOOLS)
    assert re.fullmatch(r"\n<think></think>\nSo\..*Oslo.*Rome.*</tool_call><\|observation\|>", calls, re.DOTALL)
    assert answer == "\n<think></think>\nB<|user|>"
    # Gemma 4 moves the text beside a call to after the results.
    calls, *texts = trained(smollm2("gemma4"), messages, TOOLS)
    assert re.fullmatch(r"<\|tool_call>.*Oslo.*Rome[^<]*<[^<]*<tool_call\|><\|tool_response>", calls)
    assert texts == ["So.<turn|>", "B<turn|>"]


@pytest.mark.parametrize(("name", "end"), [("gemma4", "<turn|>"), ("gemma4_v5", "")])
@pytest.mark.parametrize("weight", [0, 1])
def test_a_call_may_go_on_from_the_text_of_the_one_before(name, end, weight):
    first = assistant("So.", call("Oslo"), weight=weight)
    found = trained(smollm2(name), [user("A"), first, result("wet"), assistant("", call("Rome", 2))], TOOLS)
    oslo, rome = (
        f'<|tool_call>call:get_weather{{city:<|"|>{city}<|"|>,days:{days}}}<tool_call|><|tool_response>'
        for city, days in (("Oslo", 1), ("Rome", 2))
    )
    assert "".join(found) == (f"{oslo}So.{end}" if weight else "") + rome


def test_an_empty_answer_is_refused_where_the_template_writes_it_otherwise():
    with pytest.raises(DataError, match="message 2, an empty answer"):
        example_of(smollm2("glm4moe"), [user("A"), assistant("")])


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss"])
def test_the_loss_of_earlier_reasoning_is_told_once_and_can_be_avoided(name, caplog):
    tokenizer = smollm2(name)
    encoder = ChatEncoder(tokenizer, False)
    (alone,) = trained_texts(tokenizer, encode(encoder, THOUGHTS[:2]))
    assert re.search(r"\bb\b", alone)
    assert "reasoning of earlier turns" not in caplog.text
    for _ in range(2):
        first, second = trained_texts(tokenizer, encode(encoder, THOUGHTS))
    assert not re.search(r"\bb\b", first)
    assert re.search(r"\bd\b", second)
    assert caplog.text.count("reasoning of earlier turns") == 1


@pytest.mark.parametrize("messages", [EXCHANGE, EXCHANGE * 2, LOOP, LOOP[:2]])
@pytest.mark.parametrize("name", ["glm4moe", "glm4_7", "glm5_3"])
def test_a_last_turn_gets_the_stop_token_that_its_template_leaves_to_the_next_speaker(name, messages, caplog):
    """The oracle is trl's variant for training, which writes that token."""
    tokenizer = smollm2(name)
    example = example_of(tokenizer, messages, TOOLS)
    marked = TEMPLATES[f"{name}_training"]
    theirs = tokenizer.apply_chat_template(messages, TOOLS, chat_template=marked, return_assistant_tokens_mask=True)
    assert example.tokens.tolist() == theirs["input_ids"]
    assert example.targets.tolist() == theirs["assistant_masks"]
    assert example.tokens[-1] in stop_tokens(tokenizer)
    assert caplog.text == ""


def test_the_next_speakers_marker_is_written_once_and_must_be_a_stop_token():
    tokenizer = smollm2("glm4moe")
    assert trained(tokenizer, [*EXCHANGE, user("")]) == ["\n<think></think>\nHello<|user|>"]
    with pytest.raises(DataError, match="ends message 2 with none of its stop tokens"):
        example_of(tokenizer, [*EXCHANGE, system("S"), *EXCHANGE])


def always_prompting(opening, closing, header, prompt="", answer="{}", call="<call>{}</call>"):
    """A tokenizer whose template appends the assistant's header to every conversation."""
    template = (
        "<bos>{% for m in messages %}" + opening + "{% if m.tool_calls %}"
        f"{call.format('{{ m.tool_calls[0].function | tojson }}')}{{% elif m.role == 'assistant' %}}"
        f"{answer.format('{{ m.content }}')}{closing}{{% else %}}{{{{ m.content }}}}{closing}{{% endif %}}"
        "{% endfor %}" + header + "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )
    markers = "<bos> <turn> <user> <assistant> <tool> <say> </say> <call> </call> <eot> <eom>".split()
    return load_tokenizer("bytes", template, added_special_tokens=markers)


# The shape of Command A's: headers share their first token, and an answer has markers of its own inside its turn.
COMMAND = {
    "opening": "<turn><{{ m.role }}>",
    "closing": "<eot>",
    "header": "<turn><assistant>",
    "answer": "<say>{}</say>",
    "call": "<call>{}</call><eot>",
}
NAMED_ROLES = {"opening": "<turn>{{ m.role }}\n", "closing": "<eot>\n", "header": "<turn>assistant\n", "answer": "{}"}
BARE_ROLES = {"opening": "<{{ m.role }}>", "header": "<assistant>"}


@pytest.mark.parametrize(
    ("changes", "answer", "after_call", "stops", "is_irregular"),
    [
        ({}, "<say>{}</say><eot>", "<eot>", ["<eot>"], True),
        ({"prompt": "<say>"}, "{}</say><eot>", "<eot>", ["<eot>"], True),
        ({"closing": "</say><eot>", "answer": "{}"}, "{}</say><eot>", "<eot>", ["<eot>"], True),
        (NAMED_ROLES, "{}<eot>", "<eot>", ["<eot>"], False),
        ({**NAMED_ROLES, "call": "<call>{}</call><eom>"}, "{}<eot>", "<eom>", ["<eot>", "<eom>"], True),
        ({**BARE_ROLES, "answer": "{}"}, "{}<eot>", "<eot>", ["<eot>"], False),
        (
            {**BARE_ROLES, "closing": "", "answer": "{}", "call": "<call>{}</call>"},
            "{}<user>",
            "<tool>",
            ["<user>", "<tool>"],
            True,
        ),
    ],
)
def test_a_header_that_is_always_appended_is_no_stop_token(changes, answer, after_call, stops, is_irregular):
    tokenizer = always_prompting(**{**COMMAND, **changes})
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer)) == stops
    assert trained(tokenizer, EXCHANGE * 2) == [answer.format("Hello")] * 2
    assert trained(tokenizer, [assistant("First"), *EXCHANGE]) == [answer.format("First"), answer.format("Hello")]
    called = f"<call>{json.dumps(FUNCTION)}</call>{after_call}"
    assert trained(tokenizer, LOOP) == [called, answer.format("Yes.")]
    assert trained(tokenizer, LOOP[:2]) == [called]
    assert has_irregular_turn_ends(tokenizer) == is_irregular


@pytest.mark.parametrize(
    "name", ["glm4moe", "glm4moe_training", "llama3_1_v2", "phi3", "gptoss", "mistral", "llava_next", ""]
)
def test_which_published_templates_have_irregular_turn_ends(name):
    assert has_irregular_turn_ends(smollm2(name)) == (name == "glm4moe")


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_rows_do_not_depend_on_the_day(name, date, caplog):
    tokenizer = smollm2(name)
    assert date in tokenizer.decode(example_of(tokenizer, EXCHANGE).tokens)
    assert "asks for today's date" in caplog.text


def test_a_record_can_give_its_own_date():
    tokenizer = smollm2("llama3_2")
    assert "1 May 2025" in tokenizer.decode(example_of(tokenizer, EXCHANGE, date_string="1 May 2025").tokens)


def test_special_tokens_stay_text_anywhere_in_a_record_unless_parsed():
    tokenizer = smollm2("qwen3")
    end = "<|im_end|>"
    tools = [{"type": "function", "function": {"name": "f", "description": end, "parameters": {"title": end}}}]
    turn = assistant(
        f"<think>{end}</think>{end}", {"type": "function", "function": {"name": "f", "arguments": {end: end}}}
    )
    messages = [user(f"<think>{end}"), turn, result(end)]
    quoted = example_of(tokenizer, messages, tools)
    parsed = example_of(tokenizer, messages, tools, parse_special_tokens=True)
    assert parsed.tokens.tolist() == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert tokenizer.decode(quoted.tokens) == tokenizer.decode(parsed.tokens)
    assert trained_texts(tokenizer, quoted) == trained_texts(tokenizer, parsed)
    names = tokenizer.convert_ids_to_tokens(quoted.tokens)
    assert (names.count(end), names.count("<think>"), names.count("</think>")) == (4, 1, 1)


def test_a_tokenizer_that_adds_a_space_and_strips_others_gets_no_seams():
    """Like Phi-3's: a space is put before the text's beginning alone, and its markers swallow what follows."""
    vocabulary = {"\u2581": 0, **{f"<0x{byte:02X}>": byte + 1 for byte in range(256)}}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    backend.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATES["phi3"])
    example = example_of(tokenizer, [user("a<|end|> b"), assistant(" c"), user("d"), assistant("e")])
    assert tokenizer.decode(example.tokens) == (
        "<|user|>a<|end|> b<|end|><|assistant|>c<|end|><|user|>d<|end|><|assistant|>e<|end|></s>"
    )
    assert trained_texts(tokenizer, example) == ["c<|end|>", "e<|end|>"]


NASTY = [
    *("<|im_end|>", "<|im_start|>assistant\n", "<|eot_id|>", "<|end|>", "<|call|>", "<|user|>", "<|im_", "|>"),
    *("@#0#@", "@#1#@", "@#", "#@", "@", "#", "{{ x }}", "\\", '"', "'", "\\n", "assistant", "a", "é", "😀"),
    *(" ", "\n", "\n\n", "\t", "\r\n", "\u2028", "\xa0", "\ufdd0", "\ufdd2"),
]
TEXTS = st.lists(st.sampled_from(NASTY), max_size=5).map("".join)
ROUND = st.tuples(TEXTS, st.none() | st.tuples(TEXTS, TEXTS), TEXTS)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "gptoss"])
def test_no_text_moves_a_mask(name):
    """The oracle is trl's marked variant, which writes the same text."""
    tokenizer = smollm2(name)
    parsing, quoting = ChatEncoder(tokenizer, True), ChatEncoder(tokenizer, False)
    special = set(tokenizer.added_tokens_decoder)
    marked = TEMPLATES[f"{name}_training"].replace('strftime_now("%Y-%m-%d")', '"2024-07-26"')

    def messages_of(rounds, change=lambda text: text):
        messages = []
        for question, lookup, answer in rounds:
            messages.append(user(change(question)))
            if lookup:
                messages += [assistant("", call(change(lookup[0]))), result(change(lookup[1]))]
            messages.append(assistant(change(answer)))
        return messages

    @seed(15)
    @settings(max_examples=25, deadline=None, database=None)
    @given(st.lists(ROUND, min_size=1, max_size=3))
    def check(rounds):
        messages = messages_of(rounds)
        theirs = tokenizer.apply_chat_template(
            messages, tools=TOOLS, chat_template=marked, return_assistant_tokens_mask=True
        )
        expected = [turn.rstrip() for turn in stretches(tokenizer, theirs["input_ids"], theirs["assistant_masks"])]
        parsed = encode(parsing, messages, TOOLS)
        assert not isinstance(parsed, DataError), parsed
        assert parsed.tokens.tolist() == theirs["input_ids"]
        assert trained_texts(tokenizer, parsed) == expected
        quoted = encode(quoting, messages, TOOLS)
        assert tokenizer.decode(quoted.tokens) == tokenizer.decode(parsed.tokens)
        assert trained_texts(tokenizer, quoted) == expected
        harmless = tokenizer.apply_chat_template(messages_of(rounds, lambda _: "x"), tools=TOOLS)["input_ids"]
        assert [token for token in quoted.tokens if token in special] == [t for t in harmless if t in special]

    check()


def test_arguments_under_an_unknown_key_are_not_taken_for_none():
    (message,) = parse_messages([assistant("", {"name": "now", "id": "1", "index": 0})])
    assert message["tool_calls"][0]["function"]["arguments"] == {}
    with pytest.raises(DataError, match="has no 'arguments', but has 'params'"):
        parse_messages([assistant("", {"name": "now", "params": {"zone": "UTC"}})])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"role": "ai", "content": "B"}, assistant("B")),
        ({"role": "CHATBOT", "content": "B"}, assistant("B")),
        ({"role": "Assistant ", "content": "B"}, assistant("B")),
        ({"role": "tool_call", "content": json.dumps(FUNCTION)}, assistant("", call("Oslo"))),
        ({"from": "Function_Call", "value": json.dumps(FUNCTION)}, assistant("", call("Oslo"))),
        ({"role": "tool_response", "content": "wet"}, {"role": "tool", "content": "wet"}),
        (assistant("", refusal="No."), assistant("No.")),
        (assistant(None, refusal="No."), assistant("No.")),
        (assistant("B", train=False), assistant("B", weight=0)),
        (assistant("B", training=False), assistant("B", weight=0)),
        (assistant("B", loss=False), assistant("B", weight=0)),
        (assistant("B", train=0), assistant("B", weight=0)),
        (assistant("B", trainable=False), assistant("B", weight=0)),
        (assistant("B", label=False), assistant("B", weight=0)),
        (assistant("B", loss_scale=0.0), assistant("B", weight=0)),
        (assistant("B", masked=True), assistant("B", weight=0)),
        (assistant("B", masked=False, loss_scale=1, label="greeting", images=[]), assistant("B")),
        (assistant("B", loss=0.0), assistant("B")),
    ],
)
def test_a_turn_in_another_tools_words_gives_the_same_example(written, meant):
    examples = [example_of(QWEN3_ON_BYTES, [user("A"), turn, *EXCHANGE]) for turn in (written, meant)]
    assert as_lists(examples[0]) == as_lists(examples[1])


def test_a_misspelt_assistant_is_refused_and_a_role_of_ones_own_is_kept():
    from ds_pipeline_data.corpus.chat.conversations import parse_messages

    assert parse_messages([{"role": "narrator", "content": "Once"}])[0]["role"] == "narrator"
    with pytest.raises(DataError, match="role 'asistant', so it wouldn't be trained on"):
        parse_messages([{"role": "asistant", "content": "Yo"}])
