"""Data states of format 1, which releases 29c6cda and 2c519e0 saved, as states of format 2.

Both formats have the same positions. Format 1 gained keys from one release to the next, and has no content keys. What a
resume has to know about such a state is left in it as two marks, which the next save drops: `row_rules`, which `rows`
explains, and `digest_caveats`.
"""

import enum
from collections.abc import Mapping
from typing import Any

from .rows import rules_of

Json = dict[str, Any]

_DROPPED_KEYS = ("row_versions", "joins_leftovers", "seeds_held_generators", "walks_all_containers")


class Caveat(enum.StrEnum):
    """A reason why unchanged data may give other batches than it did in the run that saved its state."""

    JOINED_LEFTOVERS = enum.auto()
    SEEDED_TRANSFORMS = enum.auto()
    UNSEEDED_GENERATORS = enum.auto()
    NESTED_EPOCHS = enum.auto()
    GETITEMS_BY_EPOCH = enum.auto()

    @property
    def explanation(self) -> str:
        """The reason as a clause, for the warning at a resume."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Caveat.JOINED_LEFTOVERS: (
        "the release that saved this state dropped the rows of short batches. They are now trained on"
    ),
    Caveat.SEEDED_TRANSFORMS: (
        "the release that saved this state didn't seed the generators of its transforms and its collate_fn"
    ),
    Caveat.UNSEEDED_GENERATORS: (
        "it holds a generator that the release which saved this state may have seeded for its name, and that is now "
        "left alone"
    ),
    Caveat.NESTED_EPOCHS: (
        "the release that saved this state didn't call set_epoch on datasets in a wrapper's tuple or dict"
    ),
    Caveat.GETITEMS_BY_EPOCH: (
        "the release that saved this state called __getitems__ once for such a batch, under the epoch of its first "
        "row. Each row is now read under its own epoch"
    ),
}

# The same for map-style data, where it is the state's digests that show which release saved it.
UNSEEDED_IN_A_PACKAGE = (
    "the data uses a module's or a class's generator, which the release that saved the state didn't seed in an "
    "installed package"
)
UNSEEDED_IN_THE_DATASET = "they depend on a generator that wasn't seeded then, so a change of the data can't be noticed"
EPOCH_NOT_SET = "the release that saved it didn't call set_epoch on datasets inside a wrapper, as this one does"


def migrate_state(stored: Mapping[str, Any]) -> Json:
    """Return a data state of format 1 in format 2. `stored` isn't changed."""
    history = [{**entry, "source": _history_source(entry["source"])} for entry in stored["history"]]
    return {**stored, "format": 2, "history": history, "source": migrate_source(stored["source"])}


def migrate_source(stored: Mapping[str, Any]) -> Json:
    """Return the state of a source of any kind, as format 1 has it, in format 2."""
    kind = stored["kind"]
    if kind == "mix":
        return {**stored, "parts": {name: migrate_source(part) for name, part in stored["parts"].items()}}
    if kind == "shards":
        return {**stored, "shards": {index: migrate_source(shard) for index, shard in stored["shards"].items()}}
    source = {key: value for key, value in stored.items() if key not in _DROPPED_KEYS}
    source["row_rules"] = rules_of(stored)
    if kind == "indexed":
        source["digest_caveats"] = [Caveat.GETITEMS_BY_EPOCH]
    elif kind == "sampled":
        source.setdefault("length", None)
        source["digest_caveats"] = [] if stored.get("joins_leftovers") else [Caveat.JOINED_LEFTOVERS]
    elif kind == "stream":
        source.setdefault("next_batches", [None] * len(stored["next"]))
        source["digest_caveats"] = _stream_caveats(stored)
        source["snapshot"] = _snapshot(stored["snapshot"], stored["settings"])
    return source


def _history_source(stored: Mapping[str, Any]) -> Json:
    """Return a position in the history in format 2. It is never resumed from, so it needs no marks."""
    if stored["kind"] == "mix":
        return {**stored, "parts": {name: _history_source(part) for name, part in stored["parts"].items()}}
    return {key: value for key, value in stored.items() if key not in _DROPPED_KEYS}


def _stream_caveats(stored: Mapping[str, Any]) -> list[Caveat]:
    joins = stored.get("joins_leftovers", False)
    seeds = stored.get("seeds_held_generators", False)
    applies = {
        Caveat.JOINED_LEFTOVERS: not joins,
        Caveat.SEEDED_TRANSFORMS: not seeds,
        # Generators were chosen by their names until leftovers were joined.
        Caveat.UNSEEDED_GENERATORS: seeds and not joins,
        Caveat.NESTED_EPOCHS: not stored.get("walks_all_containers", False),
    }
    return [caveat for caveat, is_due in applies.items() if is_due]


def _snapshot(stored: Json | None, settings: Mapping[str, Any]) -> Json | None:
    """Return a stream's snapshot with the batches that each worker had given, or None if those can't be inferred."""
    workers = settings["num_workers"]
    if stored is None or not workers or "worker_batches" in stored:
        return stored
    # Not at the top, since it imports torch, which looking at a run's folder has no need of.
    from ..upstream import stateful_loader_progress

    progress = stateful_loader_progress(stored["state"]) if isinstance(stored["state"], dict) else None
    if progress is None or progress.batches_since_report or progress.stream_lacks_state:
        return None
    # Workers take strict turns until one runs out, which a loader records only if it does the batching.
    if progress.some_worker_ended or settings["batch_size"] is None:
        return None
    batches = stored["mark"][1]
    return {**stored, "worker_batches": [len(range(worker, batches, workers)) for worker in range(workers)]}
