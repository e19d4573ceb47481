"""Opening a source on the readers, so that every rank learns what came of it."""

import weakref
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from ..errors import DataError
from ..ranks.team import Team
from ..sources.claims import differing
from ..sources.indexed import Indexed
from .device import accelerator_with_streams, pinned_copy
from .options import Options
from .reader import Reader


class Facts(NamedTuple):
    """Replica 0's."""

    description: str
    seed: int
    pinned: bool
    # The items in an epoch, where that is known.
    epoch_items: Fraction | None
    # Another replica's description, if one differs.
    dissent: str | None = None


def open_source(source: Any, engine: Any, options: Options, team: Team, once: bool) -> tuple[Reader | None, Facts]:
    """Every rank calls this. The reader is None on those that don't read."""
    if options.stall_timeout is not None:
        team.allow_silence(2 * options.stall_timeout)
    opened: list[Reader] = []

    def open_here() -> Facts | None:
        if not team.layout.reads:
            return None
        size = engine.train_micro_batch_size_per_gpu()
        opened.append(reader := Reader(source, options, team.layout, size, engine.micro_batches, once))
        seed = next(seed for seed in (options.seed, reader.stated_seed, torch.initial_seed()) if seed is not None)
        items = reader.source.epoch_items if isinstance(reader.source, Indexed) else None
        return Facts(reader.source.describe(), seed, reader.wants_pinning and not once, items)

    try:
        facts = team.agree(team.together(open_here, "opening the source"), _compared)
        assert facts is not None
        if facts.dissent is not None:
            raise DataError(f"{differing('')}\n  replica 0: {facts.description}\n  another: {facts.dissent}")
    except BaseException:
        for reader in opened:
            reader.close()
        raise
    facts = facts._replace(pinned=facts.pinned and accelerator_with_streams() is not None)
    # The reader is kept until it is closed, and mustn't keep the model alive.
    weak_engine = weakref.proxy(engine)
    for reader in opened:
        reader.fields.wants_raw = lambda: weak_engine.batch_fn is not None
        reader.fields.pin = pinned_copy if facts.pinned else None
    return (opened[0] if opened else None), facts


def _compared(one: Facts | None, other: Facts | None) -> Facts | None:
    if one is None or other is None:
        return one or other
    dissent = other.description if other.description != one.description else None
    return one._replace(dissent=one.dissent or other.dissent or dissent)
