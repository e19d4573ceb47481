"""Text, chats and token files as map-style datasets, and as streams for corpora too large to prepare.

Text passes through four forms on its way to the model:

1. A *record* is what a file holds: a JSON object, a CSV line, or a chunk of plain text (`readers`).
2. An *entry* is a record reduced to its content, checked, and assigned to training or validation (`schemas`).
3. An *example* is an entry's tokens, with a mask of those that are trained on (`tokenize`, `chat`).
4. A *row* is one sample for the model: examples joined, cut or packed to the sequence length (`packing`).

`open_corpus` does this once and keeps the result in a cache. `TextStream` does it while training.
"""

from typing import TYPE_CHECKING, Any

from ..lazy_names import import_names
from .report import CorpusReport
from .spec import CorpusSpec

# These import torch, which a look at a run's folder has no need of.
_LAZY_NAMES = {
    "Corpus": ".prepare",
    "open_corpus": ".prepare",
    "TokenRows": ".packing.rows",
    "TextStream": ".streaming",
    "TokenFile": ".token_files.megatron",
    "TokenFileWriter": ".token_files.megatron",
    "load_tokenizer": ".tokenize.tokenizer",
}

if TYPE_CHECKING:
    from .packing.rows import TokenRows
    from .prepare import Corpus, open_corpus
    from .streaming import TextStream
    from .token_files.megatron import TokenFile, TokenFileWriter
    from .tokenize.tokenizer import load_tokenizer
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
