"""Keys of a message that other trainers act on. A plain switch for a whole answer is honoured, and the rest refused.

They come from the formats of OpenAI, axolotl, ms-swift, torchtune and Ollama.
"""

from collections.abc import Collection
from typing import Any

from ...errors import DataError
from ..schemas.contents import Message
from ..schemas.unread_columns import MEDIA, MEDIA_LINKS, how_to_ignore, is_empty, is_negative

# Under axolotl these can also put a question into the loss.
_TRAIN_KEYS = ("train", "training", "trainable")
# Each must be 0 or 1. This is the value that makes an answer context.
_SWITCHES = {**dict.fromkeys(("weight", "loss_mask", "loss_scale", *_TRAIN_KEYS), 0), "masked": 1}
# Only `false` counts, since these may also hold a measured loss, or the name of a class.
_FALSE_ONLY_SWITCHES = ("loss", "label")
_SPANS = ("train_detail", "training_detail", "reasoning_train_detail", "reasoning_training_detail")
_MEDIA = (*MEDIA.columns, *MEDIA_LINKS.columns)
_KEYS = frozenset([*_SWITCHES, *_FALSE_ONLY_SWITCHES, *_SPANS, *_MEDIA, "mask"])
_WHOLE_ANSWERS = "but an answer is trained on whole or not at all."


def is_trained(message: Message) -> bool:
    """Return True if `message` is an assistant's, and no switch makes it context."""
    return message["role"] == "assistant" and not _is_switched_off(message)


def _is_switched_off(fields: dict[str, Any]) -> bool:
    if _KEYS.isdisjoint(fields):
        return False
    if any(fields.get(key) is False for key in _FALSE_ONLY_SWITCHES):
        return True
    return any(fields.get(key) == off for key, off in _SWITCHES.items())


def without_ignored_keys(message: Message, column: str, ignored: Collection[str]) -> Message:
    """Return a message of `column` without the keys that `ignored` lists, in the form "messages.mask".

    A bare name stands for a column alone, so that ignoring a record's `weight` doesn't train on turns of weight 0.
    """
    if not ignored:
        return message
    return {key: value for key, value in message.items() if f"{column}.{key}" not in ignored}


def check_keys(message: Message, column: str) -> None:
    """Raise `DataError` if a message of `column` has a key whose meaning would be lost. Its role must be resolved."""
    for key, value in message.items():
        cause = _objection(key, value, is_answer=message["role"] == "assistant") if key in _KEYS else None
        if cause is not None:
            raise DataError(f"{cause} {how_to_ignore(f'{column}.{key}', 'key')}")


def check_part(part: dict[str, Any]) -> None:
    """Raise `DataError` if a part of an answer's content has a switch that would leave it out of the loss."""
    if _is_switched_off(part):
        raise DataError(
            f"a part of an answer is {part!r:.80}, which is not to be trained on, {_WHOLE_ANSWERS} Give the message a "
            "weight of 0, or take the switch off the part."
        )


def _objection(key: str, value: Any, is_answer: bool) -> str | None:
    """Return why a message can't be trained on without this key, or None if it can."""
    found = f"a message's {key!r} is {value!r:.60}"
    if key in _MEDIA and not is_empty(value):
        return f"{found}, {MEDIA.explanation}"
    if key in _SPANS:
        return f"{found}, which chooses the characters to train on, {_WHOLE_ANSWERS}"
    if not is_answer:
        asks_for_loss = key in _TRAIN_KEYS and value == 1
        return f"{found}, but only the assistant's messages are trained on. Make it false." if asks_for_loss else None
    if key in _SWITCHES and value not in (0, 1):
        off = _SWITCHES[key]
        return f"an answer has a {key} of {value!r:.40}. Use {1 - off} to train on it, or {off} to keep it as context."
    if key == "mask":
        return (
            f"{found}, and trainers differ on whether a mask keeps an answer in the loss or out of it. Give the "
            "answer a `weight` of 1 or 0 in its place."
        )
    if key == "label" and value is not False and is_negative(value):
        return f"{found}, which may mark an answer that the model is not to give. Make it false to keep it as context."
    return None
