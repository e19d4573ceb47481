"""Token files as row version 1 divided them into documents."""

from ..token_files import TokenFile


class FirstTokenFile(TokenFile):
    """It has only the documents that its index lists, which after a merge by GPT-NeoX aren't all."""

    @property
    def _unlisted_sequences(self) -> int:
        return 0
