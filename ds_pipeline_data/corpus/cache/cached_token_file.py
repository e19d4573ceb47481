"""Token files in the cache, which are verified against their checksums as they are read and get them when written."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ...storage.checksums import checksum
from ..token_files.megatron import HEADER_BYTES, TokenFile, TokenFileWriter
from .block_sums import BlockSums, FolderWriter
from .block_verifier import BlockVerifier

# The size of an offset, and of a document bound, in the index.
_ENTRY_BYTES = 8
_VALUES = ".values"


class CachedTokenFile(TokenFile):
    """A `TokenFile` with checksums. `edges` and the `verify_` methods raise `CacheDamageError` for damaged bytes.

    Args:
        prefix: The files' path without a suffix.
        sums: The checksums of the files in their folder, by name.

    Attributes:
        content_key: A digest of the tokens, the index, any mask and any values, which is made from their checksums.
    """

    def __init__(self, prefix: Path, sums: dict[str, BlockSums]) -> None:
        names = [name for name in sums if Path(name).stem == prefix.name]
        verifiers = {Path(name).suffix: BlockVerifier(prefix.with_name(name), sums[name]) for name in names}
        self.content_key = checksum("".join(sums[name].checksums for name in sorted(names)).encode())
        self._verifiers = verifiers
        self._index_verifier = verifiers[".idx"]
        self._token_verifier = verifiers[".bin"]
        self._mask_verifier = verifiers.get(".mask")
        self._index_verifier.verify(0, HEADER_BYTES)
        try:
            super().__init__(prefix)
        except DataError:
            # The index's last entries give the size of the tokens, so damage there looks like a mismatched pair.
            self._index_verifier.verify(0, self._index_verifier.size)
            raise

    def _open(self, path: Path) -> BlockVerifier:
        return self._verifiers[path.suffix]

    def _open_mask(self, path: Path, tokens: int) -> BlockVerifier | None:
        # The checksums say whether there is one. A look at the folder may be answered from a stale cache.
        return self._mask_verifier

    def edges(self, start: int, stop: int) -> NDArray[np.int64]:
        # We write one sequence for each document, so both arrays are read at the documents' own numbers.
        documents = self.documents
        offsets_start = self._index.offsets_start
        bounds_start = self._index.bounds_start
        verifier = self._index_verifier
        verifier.notice_writes()
        verifier.verify(offsets_start + start * _ENTRY_BYTES, offsets_start + min(stop + 1, documents) * _ENTRY_BYTES)
        verifier.verify(bounds_start + start * _ENTRY_BYTES, bounds_start + (min(stop, documents) + 1) * _ENTRY_BYTES)
        edges = self._unchecked_edges(start, stop)
        # Packing goes through the whole index, whose pages would stay in memory with its map.
        verifier.release()
        return edges

    def verify_spans(self, spans: Sequence[slice]) -> None:
        token_bytes = self._index.dtype.itemsize
        self._token_verifier.notice_writes()
        for span in spans:
            self._token_verifier.verify(span.start * token_bytes, span.stop * token_bytes)
        if self._mask_verifier is not None:
            self._mask_verifier.notice_writes()
            for span in spans:
                self._mask_verifier.verify(span.start, span.stop)

    def values(self, span: slice, of_token: np.dtype[np.void]) -> NDArray[np.void]:
        """Return the verified `TokenValues` of a span of tokens. The file must have been written with them."""
        verifier = self._verifiers[_VALUES]
        start, stop = span.start * of_token.itemsize, span.stop * of_token.itemsize
        verifier.notice_writes()
        verifier.verify(start, stop)
        return verifier.content[start:stop].view(of_token)

    def verify_rows(self, rows: NDArray[np.int64], start: int, length: int) -> None:
        token_bytes = self._index.dtype.itemsize
        self._token_verifier.notice_writes()
        self._token_verifier.verify_rows(rows, start * token_bytes, length * token_bytes)


class CachedTokenFileWriter(TokenFileWriter):
    """A `TokenFileWriter` of the files called `name` in a new folder of the cache, which takes their checksums."""

    def __init__(
        self, folder: FolderWriter, name: str, vocabulary: int, *, with_targets: bool, with_values: bool = False
    ) -> None:
        self._folder = folder
        super().__init__(folder.path / name, vocabulary, with_targets=with_targets)
        self._values = self._create(_VALUES) if with_values else None

    def add_values(self, values: NDArray[np.void]) -> None:
        """Under `with_values`, append the `TokenValues` of the document that was added last."""
        assert self._values is not None
        self._values.write(values.tobytes())

    def __exit__(self, error: object, *others: object) -> None:
        if self._values is not None:
            self._values.close()
        super().__exit__(error, *others)

    def _create(self, suffix: str) -> IO[bytes]:
        return self._folder.create(f"{self._prefix.name}{suffix}")
