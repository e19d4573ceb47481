"""Text, chats and token files as map-style datasets, and as streams for corpora too large to prepare.

Text passes through four forms on its way to the model:

1. A *record* is what a file holds: a JSON object, a CSV line, or a chunk of plain text (`formats`, `inputs`).
2. An *entry* is a record reduced to its `contents`, checked, and assigned to training or validation (`entries`).
3. An *example* is an entry's tokens, with a mask of those that are trained on (`row_rules`).
4. A *row* is one sample for the model: examples joined, cut or packed to the sequence length (`rows`).

`open_corpus` does this once and keeps the result in a cache. `TextStream` does it while training.
"""

from typing import TYPE_CHECKING, Any

from ..lazy_names import import_names
from .report import CorpusReport
from .spec import CorpusSpec

# These import torch, which a look at a run's folder has no need of.
_LAZY_NAMES = {
    "Corpus": ".opening",
    "open_corpus": ".opening",
    "TokenRows": ".rows",
    "TextStream": ".streaming",
    "TokenFile": ".token_files",
    "TokenFileWriter": ".token_files",
    "load_tokenizer": ".tokenizer",
}

if TYPE_CHECKING:
    from .opening import Corpus, open_corpus
    from .rows import TokenRows
    from .streaming import TextStream
    from .token_files import TokenFile, TokenFileWriter
    from .tokenizer import load_tokenizer
else:

    def __getattr__(name: str) -> Any:
        return import_names(__name__, _LAZY_NAMES, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_NAMES})


__all__ = [
    "Corpus",
    "CorpusReport",
    "CorpusSpec",
    "TextStream",
    "TokenFile",
    "TokenFileWriter",
    "TokenRows",
    "load_tokenizer",
    "open_corpus",
]
