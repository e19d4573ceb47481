"""A source drawn from several, each of which repeats by itself."""

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from ..errors import DataError, MismatchError
from ..log import log
from ..order.keys import key
from ..order.mixing import Interleave, MixPlan
from .protocol import Evidence, Item, Reading, Source, State, expect_kind
from .sharded import Sharded


@dataclass(frozen=True)
class Mix:
    """What `mix` returns: a description, which `wrap` and `evaluate` open."""

    sources: dict[str, Any]
    weights: dict[str, Fraction]
    per: str


def mix(
    sources: Mapping[str, Any], weights: Mapping[str, float], *, per: Literal["micro_batch", "step"] = "micro_batch"
) -> Mix:
    """Draw each micro-batch, or each whole step, from one of `sources`, in proportion to `weights`.

    A mixture has no epochs. Weights may change at a resume, and a weight of 0 rests a part and keeps its place.
    """
    if per not in ("micro_batch", "step"):
        raise DataError(f'per={per!r} is not known. Use "micro_batch" or "step".')
    if (
        not isinstance(sources, Mapping)
        or not isinstance(weights, Mapping)
        or not all(isinstance(n, str) for n in sources)
    ):
        raise DataError('mix takes two dicts with strings as keys, as in mix({"a": a, "b": b}, {"a": 2, "b": 1}).')
    if set(sources) != set(weights):
        raise DataError(f"mix has the sources {list(sources)} but weights for {list(weights)}. Give each one weight.")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise DataError(f"the weight of {name!r} is {weight!r}. Use a finite number, 0 or more.")
    exact = {name: Fraction(str(+weight)) for name, weight in weights.items()}
    if not (total := sum(exact.values())):
        raise DataError(f"the weights {dict(weights)} leave nothing to draw from. Make at least one of them positive.")
    return Mix(dict(sources), {name: exact[name] / total for name in sources}, per)


def part_seed(seed: int, name: str) -> int:
    return key(seed, "part", name)


def saved_plan(state: State, seed: int, width: int) -> MixPlan:
    weights = {name: Fraction(weight) for name, weight in state["weights"].items()}
    return MixPlan(Interleave(weights, seed), width, state["picks"], state["open_part"], state["open_slots"])


class Mixture:
    kind = "mixture"
    name = ""

    def __init__(self, recipe: Mix, parts: dict[str, Source], reading: Reading) -> None:
        self._weights, self._parts, self._reading = recipe.weights, parts, reading
        self.per_step = recipe.per == "step" or reading.whole_steps

    def describe(self) -> str:
        parts = (f"{float(self._weights[name]):.1%} {name} ({part.describe()})" for name, part in self._parts.items())
        return f"mixture per {'step' if self.per_step else 'micro-batch'} of {'; '.join(parts)}"

    def _width(self) -> int:
        if self.per_step:
            return self._reading.items_per_step * self._reading.replicas
        # One micro-batch for every shard at each pick, or some shards would be read faster than others.
        return math.lcm(*(part.count for part in self._parts.values() if isinstance(part, Sharded)))

    def start(self, seed: int, turns: Iterator[int], state: State | None, lenient: bool) -> None:
        replica, replicas = self._reading.replica, self._reading.replicas
        self._plan = MixPlan(Interleave(self._weights, seed), self._width())
        if state is not None:
            self._check(state, lenient)
            still_open = (state["open_part"], state["open_slots"]) if state["open_part"] in self._parts else (None, 0)
            self._plan = MixPlan(self._plan.interleave, self._width(), state["picks"], *still_open)
        self._taken_once = Counter[str]()
        self._slot = (replica + self._plan.open_slots) % replicas
        for name, part in self._parts.items():
            own = (
                itertools.count(replica, replicas) if self._reading.once else self._plan.turns(name, replica, replicas)
            )
            part.start(part_seed(seed, name), own, state["parts"].get(name) if state else None, lenient)

    def _check(self, state: State, lenient: bool) -> None:
        expect_kind(state, "mix", self.name)
        if (missing := sorted(set(state["parts"]) - set(self._parts))) and not lenient:
            raise MismatchError(
                f"the state has the parts {missing}, which this mixture of {list(self._parts)} lacks. Keep them with "
                'weight 0, or pass on_mismatch="continue" to forget their places.'
            )
        if state["weights"] != self._stored_weights() and self._reading.replica == 0:
            log.info("The mixture's weights were %s and are now %s.", state["weights"], self._stored_weights())

    def _stored_weights(self) -> dict[str, str]:
        return {name: str(weight) for name, weight in self._weights.items()}

    def take(self, count: int) -> list[Item]:
        if self._reading.once:
            items: list[Item] = []
            for name, part in self._parts.items():
                if self._weights[name] and (taken := part.take(count - len(items))):
                    items += taken
                    self._taken_once[name] += len(taken)
            return items
        slots = range(self._slot, self._slot + count * self._reading.replicas, self._reading.replicas)
        self._slot = slots.stop
        order = [self._plan.part_at(slot) for slot in slots]
        queues = {name: iter(self._parts[name].take(wanted)) for name, wanted in Counter(order).items()}
        return [item for name in order if (item := next(queues[name], None)) is not None]

    def _with_use(self, used: int) -> Iterator[tuple[Source, int]]:
        for name, part in self._parts.items():
            once = self._taken_once[name] * self._reading.replicas
            yield part, once if self._reading.once else self._plan.count(name, used)

    def epoch(self, used: int) -> int:
        return 0

    def state(self, used: int) -> State:
        plan = self._plan.after(used)
        return {
            "kind": "mix",
            "per_step": self.per_step,
            "weights": self._stored_weights(),
            "picks": plan.picks,
            "open_part": plan.open_part,
            "open_slots": plan.open_slots,
            "parts": {name: part.state(self._plan.count(name, used)) for name, part in self._parts.items()},
        }

    def release(self, used: int) -> None:
        for part, part_used in self._with_use(used):
            part.release(part_used)

    def evidence(self, thorough: bool) -> list[Evidence]:
        return [found for name, part in self._parts.items() if self._weights[name] for found in part.evidence(thorough)]

    def witness(self, used: int) -> dict[str, int]:
        if self._reading.once:  # One part follows another, and readers reach the seam at different times.
            return {}
        return {
            name: seen for part, part_used in self._with_use(used) for name, seen in part.witness(part_used).items()
        }

    def close(self) -> None:
        for part in self._parts.values():
            part.close()
