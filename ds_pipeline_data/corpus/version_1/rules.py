"""Row version 1 as `RowRules`, and the keys of its folders in the cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..entries import Entry
from ..examples import Example
from ..formats.record import Record
from ..omissions import Omissions
from ..spec import CorpusSpec
from .entries import entries
from .examples import ExampleEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_KEYED_SETTINGS = (
    *("format", "encoding", "subset", "split", "text", "prompt", "completion", "separator", "messages"),
    *("documents", "parse_special_tokens", "validation", "streaming"),
)


class FirstRules:
    """It skips no bad record, and counts no blank one."""

    def __init__(self, spec: CorpusSpec, tokenizer: PreTrainedTokenizerFast) -> None:
        self._spec = spec
        self._encoder = ExampleEncoder(spec, tokenizer)

    def entries(self, records: Iterable[Record], omissions: Omissions) -> Iterator[Entry]:
        return entries(records, self._spec)

    def encode(self, window: list[Entry], omissions: Omissions) -> list[Example]:
        return self._encoder.encode(window)


def keyed_settings(spec: CorpusSpec) -> dict[str, Any]:
    """The settings in a tokenized corpus's key, in their order. A subclass's own, such as a weight, are among them."""
    ours = {field.name for field in dataclasses.fields(CorpusSpec)}
    of_subclass = [field.name for field in dataclasses.fields(spec) if field.name not in ours]
    return {name: getattr(spec, name) for name in (*_KEYED_SETTINGS, *of_subclass)}
