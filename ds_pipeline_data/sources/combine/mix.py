"""`mix`, the public function that describes a mixture of sources."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from ...errors import DataError
from ...order.mix_plan import WeightChange


@dataclass(frozen=True)
class Proportions:
    """How much a mixture draws from each part: by `weights` and their `changes`, or else by `passes`."""

    # At step 1. They add up to 1.
    weights: dict[str, Fraction] | None = None
    changes: tuple[WeightChange, ...] = ()
    # Over each part, in an epoch. Parts that get none are left out.
    passes: dict[str, Fraction] | None = None

    @property
    def drawn(self) -> set[str]:
        """The parts that are drawn from at some step."""
        amounts = [self.weights or self.passes or {}, *(change.weights for change in self.changes)]
        return {name for by_name in amounts for name, amount in by_name.items() if amount}


@dataclass(frozen=True)
class Mix:
    """The result of `mix`: a description that `wrap` and `evaluate` open."""

    sources: dict[str, Any]
    proportions: Proportions
    per: str


def mix(
    sources: Mapping[str, Any],
    weights: Mapping[str, float | Mapping[int, float]] | None = None,
    *,
    epochs: Mapping[str, float] | None = None,
    row_tokens: Mapping[str, float] | None = None,
    per: Literal["micro_batch", "step"] = "micro_batch",
) -> Mix:
    """Draw each micro-batch, or each whole step, from one of several sources: by weights, or by epochs of each.

    Each part repeats by itself and keeps its own position. At a resume the weights or epochs may change, parts may be
    added, and a run's only source may become one of the parts.

    Args:
        sources: The parts by name. Each is anything that `wrap` takes, except another mixture.
        weights: For each name a weight of 0 or more, or `{step: weight}` with each weight from that step on. A part of
            weight 0 isn't drawn from, and keeps its position. A mixture by weights has no epochs.
        epochs: In place of weights: for each name, the passes over it that make one epoch of the mixture. They are
            evenly spread, and may be a fraction. Each part must have a length.
        row_tokens: For each name, the mean number of trained tokens in a row. The weights are then shares of those
            tokens, and not of the micro-batches.
        per: "step" draws all of a step from one part, for parts whose shapes can't share a step.

    Raises:
        DataError: The names don't match, or an amount is negative or not finite, or at some step all are 0.

    Example:
        >>> data = wrap(mix({"books": books, "web": web}, {"books": 3, "web": 1}), engine, inputs="x", labels="y")
        >>> three_and_one = mix({"books": books, "web": web}, epochs={"books": 3, "web": 1})
        >>> ends_on_books = mix({"books": books, "web": web}, {"books": 1, "web": {1: 3, 9000: 0}})
    """
    if per not in ("micro_batch", "step"):
        raise DataError(f'per={per!r} is not known. Use "micro_batch" or "step".')
    if epochs is None and weights is not None:
        proportions = _by_weights(sources, weights, row_tokens)
        return Mix(dict(sources), proportions, per)
    if epochs is None or weights is not None:
        raise DataError(
            'mix takes either weights or epochs=. Pass one of them: mix(sources, {"a": 2, "b": 1}) for shares of the '
            'micro-batches, or mix(sources, epochs={"a": 2, "b": 1}) for passes over each.'
        )
    if row_tokens is not None:
        raise DataError("row_tokens= says what weights count, and a mixture by epochs= has none. Leave it out.")
    passes = {name: _exact(count, f"epochs[{name!r}]") for name, count in _by_name(sources, epochs, "epochs").items()}
    if not any(passes.values()):
        raise DataError(f"epochs={dict(epochs)} leaves nothing to draw from. Make at least one of them positive.")
    return Mix(dict(sources), Proportions(passes={name: count for name, count in passes.items() if count}), per)


def _by_name(sources: Any, given: Any, what: str) -> dict[str, Any]:
    """Return `given` in the order of `sources`, if both are dicts with the same names."""
    are_dicts = isinstance(sources, Mapping) and isinstance(given, Mapping)
    if not are_dicts or not all(isinstance(name, str) for name in sources):
        raise DataError(
            f"mix takes two dicts with strings as keys, the sources and their {what}, as in "
            f'mix({{"a": a, "b": b}}, {what}={{"a": 2, "b": 1}}). It has {what}={given!r:.100}.'
        )
    if set(sources) != set(given):
        unit = "weight" if what == "weights" else "number"
        raise DataError(f"mix has the sources {list(sources)} but {what} for {list(given)}. Give each one {unit}.")
    return {name: given[name] for name in sources}


def _by_weights(sources: Mapping[str, Any], weights: Any, row_tokens: Any) -> Proportions:
    weights = _by_name(sources, weights, "weights")
    sizes = dict.fromkeys(sources, 1) if row_tokens is None else _by_name(sources, row_tokens, "row_tokens")
    by_step: dict[int, dict[str, Fraction]] = defaultdict(dict)
    for name, given in weights.items():
        size = _exact(sizes[name], f"row_tokens[{name!r}]")
        if not size:
            raise DataError(f"row_tokens[{name!r}] is 0, so no number of its rows gives a token. Use a number above 0.")
        for step, weight in weights_by_step(given, f"the weight of {name!r}").items():
            by_step[step][name] = weight / size
    in_force: dict[str, Fraction] = {}
    for step in sorted({1, *by_step}):
        in_force |= by_step[step]
        if not any(in_force.values()):
            when = f" at step {step}" if len(by_step) > 1 else ""
            raise DataError(
                f"the weights {weights!r:.300} leave nothing to draw from{when}. Make at least one of them positive."
            )
    total = sum(by_step[1].values())
    first, *changes = (
        WeightChange(step, {name: weight / total for name, weight in by_step[step].items()}) for step in sorted(by_step)
    )
    return Proportions(first.weights, tuple(changes))


def weights_by_step(given: Any, what: str) -> dict[int, Fraction]:
    """Return a part's weight as `{step: weight}`, from step 1 on and in order. `what` is its name in messages."""
    if not isinstance(given, Mapping):
        return {1: _exact(given, what)}
    for step in given:
        if not isinstance(step, numbers.Integral) or isinstance(step, bool) or int(step) < 0:
            raise DataError(f"{what} has the key {step!r}. Its keys are steps, as in {{1: 3, 9000: 0}}.")
    if min(given, default=2) > 1:
        raise DataError(
            f"{what} is {dict(given)!r:.300}, which doesn't say what it is at first. Add its weight at step 1, as in "
            "{1: 0, 9000: 2} for a part that comes in later."
        )
    # Steps count from 1, so "from step 0 on" means the same.
    return {max(1, int(step)): _exact(given[step], f"{what} at step {step}") for step in sorted(given)}


def _exact(amount: Any, what: str) -> Fraction:
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
        raise DataError(f"{what} is {amount!r}. Use a finite number, 0 or more.")
    # Converted through a string, so that 0.1 is exactly a tenth. The unary plus turns a bool into a number.
    return Fraction(str(+amount))
