"""What the ranks tell each other as a step begins, and what they are told."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..ranks.faults import Fault, first_fault
from ..sources.protocol import Skip


@dataclass(frozen=True)
class Step:
    """One optimizer step. It is the same on every rank."""

    number: int
    """Counted from 1, from the start of the run."""
    epoch: int
    """That of its first sample, counted from 0."""
    ends_epoch: bool
    is_last: bool
    save_due: bool = False
    """The time given as `steps(save_every_seconds=...)` has passed."""
    stop_reason: str | None = None
    """Why the run ends early, on the last step of one that does."""
    loss_terms: float | None = None
    """All replicas' together, with `loss_terms=`."""
    skipped_samples: int = 0
    """Replaced so far in the run, with `on_error="skip"`."""


@dataclass(frozen=True)
class Limits:
    max_steps: int | None
    epochs: int | None


class Vote(NamedTuple):
    """Its size doesn't grow as votes are merged, bad samples aside."""

    fault: Fault | None = None
    stop: str | None = None
    save_due: bool = False
    terms: float = 0.0
    # Those of this step's first sample and of the next step's: the least of any replica.
    epoch: float = math.inf
    next_epoch: float = math.inf
    # By source, a digest that all readers should share; None once two have differed.
    witness: dict[str, int | None] | None = None
    skips: tuple[Skip, ...] = ()


def merge(one: Vote, other: Vote) -> Vote:
    witness = one.witness or other.witness
    if one.witness and other.witness:
        witness = {name: seen if other.witness.get(name) == seen else None for name, seen in one.witness.items()}
    return Vote(
        first_fault(one.fault, other.fault),
        one.stop or other.stop,
        one.save_due or other.save_due,
        one.terms + other.terms,
        min(one.epoch, other.epoch),
        min(one.next_epoch, other.next_epoch),
        witness,
        one.skips + other.skips,
    )


def merge_longest(one: dict[int, int], other: dict[int, int]) -> dict[int, int]:
    return {index: max(one.get(index, 0), other.get(index, 0)) for index in one.keys() | other.keys()}


@dataclass(frozen=True)
class Notice:
    """The reader's word to its pipeline: a step, a fault, or with neither the end."""

    step: Step | None = None
    fault: Fault | None = None
    new_shapes: bool = False
