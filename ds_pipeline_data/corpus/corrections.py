"""Which corpora may have had other rows under rules that have since been corrected.

A run that began under such rules goes on with today's rows, as `migration/rows.py` describes. Every condition here also
lets a real change of the data pass at that one resume, so each is as narrow as the correction that it stands for.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..migration.rows import ROW_VERSION_1, ROW_VERSION_2
from ..storage.remote_files import data_url
from .cache.local_paths import local_path
from .chat.stop_tokens import has_irregular_turn_ends
from .readers.inputs import Input
from .spec import CorpusSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def corrected_rules(spec: CorpusSpec, inputs: Sequence[Input], tokenizer: PreTrainedTokenizerFast) -> frozenset[str]:
    """Return the rules under which this corpus may have had other rows. The spec's columns must be named."""
    differs_from_version_2 = [
        may_have_had_other_files(spec, inputs),
        # Fewer kinds of record counted as bad.
        spec.on_bad == "skip",
        # Quotes that are text were read as quoting.
        any(part.format == "csv" and ".tsv" in part.name.lower() for part in inputs),
        # Padding was trained on, and the fields that keep documents apart were ignored.
        spec.input_ids is not None,
        any(part.array is not None and part.array.has_documents for part in inputs),
        # The loss ended at another token than generation does, and a folder's template for tools wasn't loaded.
        spec.has_answers and (has_irregular_turn_ends(tokenizer) or isinstance(tokenizer.chat_template, dict)),
        # A byte-order mark overruled it.
        spec.encoding is not None,
    ]
    return frozenset([ROW_VERSION_1, ROW_VERSION_2] if any(differs_from_version_2) else [ROW_VERSION_1])


def may_have_had_other_files(spec: CorpusSpec, inputs: Sequence[Input]) -> bool:
    """Return True if the corpus is in a folder, whose test split was trained on, and some data taken for metadata."""
    return spec.format != "hub" and any(_is_folder(path, inputs) for path in spec.paths)


def _is_folder(path: str, inputs: Sequence[Input]) -> bool:
    """Return True if one of a spec's paths names a folder, or is a glob that matches only folders."""
    url = data_url(path)
    if url is not None and not url.startswith("file://"):
        return any(part.name.startswith(f"{url.rstrip('/')}/") for part in inputs)
    local = local_path(path, "path").expanduser()
    matches = [str(local)] if local.exists() else glob.glob(str(local), recursive=True)
    return bool(matches) and all(map(os.path.isdir, matches))
