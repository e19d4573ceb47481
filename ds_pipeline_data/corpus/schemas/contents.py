"""What a record holds, whatever its file's format and its columns' names."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..readers.passages import Excerpt

# A "role" and what was said, as chat templates take them.
Message = dict[str, Any]


class Text(NamedTuple):
    """A document, or a piece of a long one, all of which is trained on."""

    text: str
    begins_document: bool = True
    ends_document: bool = True
    # For a piece: where it lies in the text that decides its tokens.
    excerpt: Excerpt | None = None


class Pair(NamedTuple):
    """Text that the model is given, separator and all, and the text that it is trained to go on with."""

    prompt: str
    completion: str


class Conversation(NamedTuple):
    """What a chat template is given, and which of the messages are trained on."""

    messages: list[Message]
    # For each message. Only an assistant's can be.
    is_trained: list[bool]
    tools: list[Any] | None = None
    # Further variables for the template, such as `enable_thinking`.
    template_options: dict[str, Any] | None = None


class Tokens(NamedTuple):
    """A record that is tokenized already."""

    tokens: NDArray[np.int64]
    # None where all are trained on.
    targets: NDArray[np.bool_] | None


class Preference(NamedTuple):
    """A better and a worse answer to one prompt. Each comes with the prompt, and both are of one kind."""

    chosen: Pair | Conversation
    rejected: Pair | Conversation
    # The prompt as text of any layout, by which all pairs that share it are held out together.
    prompt: str


Content = Text | Pair | Conversation | Tokens | Preference
