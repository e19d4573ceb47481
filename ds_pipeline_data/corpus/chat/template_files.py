"""Loading a chat template that the user gives as Jinja text, a file or a model's folder."""

from __future__ import annotations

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

# Where a model's folder without .jinja files keeps its template, in the order in which transformers prefers them.
_JSON_FILES = ("chat_template.json", "tokenizer_config.json")
# Of several templates, transformers picks only these by itself. Others, such as "rag", are kept for an export.
_NAMES_IN_USE = ("default", "tool_use")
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
        template = _read_path(os.fspath(given))
        called = f"the chat template in {given}"
    if isinstance(template, dict) and "default" not in template:
        raise DataError(f"{called} has the names {list(template)}, and none is 'default'. Give one that name.")
    by_name = template if isinstance(template, dict) else {"default": template}
    for name in _NAMES_IN_USE:
        if name in by_name:
            _require_messages_kept(tokenizer, by_name[name], called)
    tokenizer.chat_template = template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_path(given: str) -> ChatTemplate:
    """Return the template in the file or the folder `given`."""
    path = os.path.expanduser(given)
    # Unlike pathlib's, these tests don't raise for text that is too long to be a name.
    if os.path.isfile(path):
        return _read_template(Path(path))
    template = _read_folder(Path(path)) if os.path.isdir(path) else None
    if template is None:
        raise DataError(
            f"the chat template {given!r:.200} is no Jinja text, and no such file was found from {Path.cwd()}. "
            f"Templates have no names here. {_REMEDY}"
        )
    return template


def _read_folder(folder: Path) -> ChatTemplate | None:
    """Return the templates of a model's folder as transformers loads them, or None if it has no file for one."""
    from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

    files = {"default": folder / CHAT_TEMPLATE_FILE}
    files |= {file.stem: file for file in sorted((folder / CHAT_TEMPLATE_DIR).glob("*.jinja"))}
    by_name = {name: _read_text(file) for name, file in files.items() if file.is_file()}
    if list(by_name) == ["default"]:
        return by_name["default"]
    if by_name:
        return by_name
    return next((_read_template(folder / name) for name in _JSON_FILES if (folder / name).is_file()), None)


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
    """Return the "chat_template" of parsed JSON, or None. Several are stored as a list of names and templates."""
    stored = settings.get("chat_template") if isinstance(settings, dict) else None
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if isinstance(stored, dict) and all(isinstance(text, str) for text in stored.values()):
        return stored
    return stored if isinstance(stored, str) else None


def _read_text(path: Path) -> str:
    """Return a UTF-8 file's text without a byte-order mark, which would begin every conversation."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DataError(f"{path} has over 16 MiB, and so is no chat template. {_REMEDY}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"the chat template {path} can't be read: {error.strerror}. Check its permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line} isn't UTF-8. Save the chat template as UTF-8.") from None


def _require_messages_kept(tokenizer: PreTrainedTokenizerFast, template: str, called: str) -> None:
    """Raise `DataError` if the template is invalid, or drops a trial exchange both as strings and as content parts."""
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
