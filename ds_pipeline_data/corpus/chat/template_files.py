"""A chat template that the user gives: as Jinja text, or as a file that holds one."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Jinja text; or several by name, among which transformers chooses "default" or "tool_use".
ChatTemplate = str | dict[str, str]

# Where a model's folder keeps its template, in the order in which transformers prefers them.
_FILES_IN_FOLDER = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
# Anything larger is a data file that was named by mistake.
_MAX_BYTES = 2**24
_REMEDY = (
    "Give Jinja text that writes each message's content, or the path of a .jinja file, a tokenizer_config.json or a "
    "chat_template.json."
)
# Digits, which come through a template that changes case or escapes.
_QUESTION = "31415926"
_ANSWER = "27182818"


def use_chat_template(tokenizer: PreTrainedTokenizerFast, given: str | os.PathLike[str] | Mapping[str, str]) -> None:
    """Make `given` the tokenizer's template. Raises `DataError` if it can't be read, or if it drops the messages."""
    template: ChatTemplate
    if isinstance(given, Mapping):
        template = dict(given)
        called = "the chat template"
    elif isinstance(given, str) and _is_jinja(given):
        template = given
        called = f"the chat template {given!r:.60}"
    else:
        path = _template_file(os.fspath(given))
        template = _read_template(path)
        called = f"the chat template in {path}"
    if isinstance(template, dict) and "default" not in template:
        raise DataError(f"{called} has the names {list(template)}, and none is 'default'. Give one that name.")
    for text in template.values() if isinstance(template, dict) else [template]:
        _require_messages_kept(tokenizer, text, called)
    tokenizer.chat_template = template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template_file(given: str) -> Path:
    """The file that `given` names, or the one in that folder."""
    path = os.path.expanduser(given)
    # Unlike pathlib's, this test doesn't raise for text that is too long to be a name.
    for candidate in (path, *(os.path.join(path, name) for name in _FILES_IN_FOLDER)):
        if given and os.path.isfile(candidate):
            return Path(candidate)
    raise DataError(
        f"the chat template {given!r:.200} is no Jinja text, and no such file was found from {Path.cwd()}. Templates "
        f"have no names here. {_REMEDY}"
    )


def _read_template(path: Path) -> ChatTemplate:
    text = _read_text(path)
    if path.suffix.lower() != ".json":
        return text
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} isn't valid JSON ({error}). Fix it; or if it is Jinja, name it .jinja.") from None
    template = _template_in(settings)
    if template is None:
        raise DataError(
            f'{path} has no "chat_template". Newer models keep theirs in chat_template.jinja: give that file\'s path.'
        )
    return template


def _template_in(settings: Any) -> ChatTemplate | None:
    """transformers stores several templates as a list of `{"name": ..., "template": ...}`."""
    stored = settings.get("chat_template") if isinstance(settings, dict) else None
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if isinstance(stored, dict) and all(isinstance(text, str) for text in stored.values()):
        return stored
    return stored if isinstance(stored, str) else None


def _read_text(path: Path) -> str:
    """Without a byte-order mark, which would begin every conversation, and with plain line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise DataError(f"the chat template {path} can't be read: {error.strerror}. Check its permissions.") from None
    if len(data) > _MAX_BYTES:
        raise DataError(f"{path} has over 16 MiB, and so is no chat template. {_REMEDY}")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line} isn't UTF-8. Save the chat template as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _require_messages_kept(tokenizer: PreTrainedTokenizerFast, template: str, called: str) -> None:
    """Try one exchange, with its contents as strings and as lists of parts."""
    from jinja2 import TemplateSyntaxError

    if not _is_jinja(template):
        raise DataError(f"{called} is no Jinja: every conversation would become {template!r:.60}. {_REMEDY}")
    renderings = []
    for as_content in (str, lambda text: [{"type": "text", "text": text}]):
        messages = [
            {"role": "user", "content": as_content(_QUESTION)},
            {"role": "assistant", "content": as_content(_ANSWER)},
        ]
        try:
            renderings.append(str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)))
        except TemplateSyntaxError as error:
            raise DataError(f"{called} isn't valid Jinja, in line {error.lineno}: {error.message} Fix it.") from None
        except Exception:
            # It may insist on a system message or on tools. If it refuses the real records, that is said for each.
            continue
    if renderings and not any(_QUESTION in text and _ANSWER in text for text in renderings):
        raise DataError(
            f"{called} drops the messages: a user's {_QUESTION!r} and the assistant's {_ANSWER!r} become "
            f"{renderings[0]!r:.100}. {_REMEDY}"
        )
