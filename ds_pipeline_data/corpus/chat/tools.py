"""Parsing a record's tools and tool calls into the form that transformers' chat templates take."""

from typing import Any

from ...errors import DataError
from .values import from_json, without_nones

# In a JSON schema, only these may be null.
_MAY_BE_NULL = ("default", "const", "enum", "example", "examples")
# OpenAI's word for a call's arguments, Llama's, LangChain's and Gemini's, and Anthropic's.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# In a call without arguments, any other key may be what holds them.
_KEYS_OF_A_BARE_CALL = ("function", "name", "type", "id", "call_id", "tool_call_id", "index")


def parse_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return the tools as a list of JSON schemas, or None if there are none. Raise `DataError` for anything else."""
    tools = from_json(value)
    if tools in (None, "", []):
        return None
    if isinstance(tools, dict):
        tools = [tools]
    if isinstance(tools, list):
        tools = [from_json(tool) for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise DataError(
            f'the tools are {value!r:.80}. Make them a list of {{"type": "function", "function": {{"name": ...}}}}, '
            "or that list as JSON."
        )
    try:
        return [_schema(tool) for tool in tools]
    except RecursionError:
        raise DataError("the tools are nested too deeply. Fix or remove the record.") from None


def _schema(value: Any) -> Any:
    """Return a JSON schema without the nulls that Parquet or Arrow have added."""
    if isinstance(value, list):
        return [_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if name in _MAY_BE_NULL:
            kept[name] = item
        elif item is not None:
            kept[name] = _schema(item)
    return kept


def parse_calls(value: Any) -> list[dict[str, Any]]:
    """Return each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}, with its other keys."""
    calls = from_json(value)
    if calls == "":
        return []
    if not isinstance(calls, list):
        calls = [calls]
    return [_call(from_json(call)) for call in calls]


def _call(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _not_a_call(value)
    call = without_nones(value)
    if "function" not in call:
        outer: dict[str, Any] = {name: call.pop(name) for name in ("id", "type") if name in call}
        call = {**outer, "function": call}
    function = from_json(call["function"])
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise _not_a_call(value)
    function = without_nones(function)
    _gather_arguments(call, function)
    function["arguments"] = _arguments(function)
    return {"type": "function", **call, "function": function}


def _gather_arguments(call: dict[str, Any], function: dict[str, Any]) -> None:
    """Move a call's arguments to the function's "arguments". Anywhere else, the call would be taught without them."""
    for holder in (function, call):
        for key in _ARGUMENT_KEYS:
            if key in holder:
                function["arguments"] = holder.pop(key)
                return
    unknown = [key for key in (*function, *call) if key not in _KEYS_OF_A_BARE_CALL]
    if unknown:
        raise DataError(
            f"the call to {function['name']!r:.40} has no 'arguments', but has {unknown[0]!r:.40}. Put its arguments "
            "under 'arguments', as {} if there are none."
        )


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments as a dictionary. OpenAI stores JSON text, which most templates would encode twice."""
    given = function.get("arguments", "")
    arguments = {} if given == "" else from_json(given)
    if not isinstance(arguments, dict):
        raise DataError(
            f"the arguments of the call to {function['name']!r:.40} are {given!r:.80}. Make them a JSON object, or "
            "remove the record."
        )
    return arguments


def _not_a_call(value: Any) -> DataError:
    return DataError(f'a tool call is {value!r:.80}. Make it {{"function": {{"name": ..., "arguments": {{...}}}}}}.')
