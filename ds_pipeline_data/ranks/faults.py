"""An error on one rank, in a form that every rank can raise."""

from typing import NamedTuple

from ..errors import DataError, MismatchError, ResumeError
from ..sources.protocol import explain


class Fault(NamedTuple):
    rank: int
    text: str
    kind: type[DataError] = DataError

    @staticmethod
    def of(error: BaseException, rank: int, context: str = "") -> "Fault":
        kind = next((kind for kind in (MismatchError, ResumeError) if isinstance(error, kind)), DataError)
        return Fault(rank, f"{context}: {explain(error)}" if context else explain(error), kind)

    def error(self) -> DataError:
        return self.kind(self.text)


def first_fault(one: Fault | None, other: Fault | None) -> Fault | None:
    if one is None or other is None:
        return one or other
    return other if other.rank < one.rank else one
