"""Remembering where the examples came from that may turn out to be longer than a row."""

import heapq

from ..omissions import MOST_PLACES
from .examples import Example

# Only a corpus that is sorted by length comes near this.
_MOST_KEPT = 20_000


class LikelyPlaces:
    """The file and line of each example that a report on long examples may have to name.

    A corpus is tokenized before the length of a row is known, and has too many places to keep all. Whatever the length,
    the first ten examples that exceed it were each among the ten longest when they came. So only their places are
    kept, and likewise those of the examples whose first trained token comes latest.

    Attributes:
        places: The places by the example's number, which is a string since it goes into JSON.
    """

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        self._longest: list[int] = []
        self._latest_first_targets: list[int] = []

    def note(self, number: int, example: Example, place: str) -> None:
        """Keep an example's place if it may be needed. Call this for each example in turn."""
        if not len(example.tokens):
            return
        is_likely = _joins_greatest(self._longest, example.length)
        if example.targets is not None:
            is_likely |= _joins_greatest(self._latest_first_targets, _first_target(example))
        if is_likely and len(self.places) < _MOST_KEPT:
            self.places[str(number)] = place


def _first_target(example: Example) -> int:
    assert example.targets is not None
    predicted = example.targets[1:]
    return int(predicted.argmax()) if predicted.any() else 2**62


def _joins_greatest(heap: list[int], value: int) -> bool:
    if len(heap) < MOST_PLACES:
        heapq.heappush(heap, value)
        return True
    return heapq.heappushpop(heap, value) < value
