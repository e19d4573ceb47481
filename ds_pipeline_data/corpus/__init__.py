"""Text, chats and token files as map-style datasets, and as streams for corpora too large to prepare."""

from .cache import Corpus, open_corpus
from .rows import TokenRows
from .spec import CorpusSpec
from .streaming import TextStream
from .token_files import TokenFile, TokenFileWriter
from .tokenizer import load_tokenizer

__all__ = [
    "Corpus",
    "CorpusSpec",
    "TextStream",
    "TokenFile",
    "TokenFileWriter",
    "TokenRows",
    "load_tokenizer",
    "open_corpus",
]
