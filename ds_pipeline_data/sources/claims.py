"""Judging, from all readers' evidence, what was claimed about sharding."""

from collections import defaultdict
from collections.abc import Iterable

from .protocol import Evidence


def differing(name: str) -> str:
    return (
        f"the replicas hold different data in {name or 'the source'}, but we are dealing it out as if each held the "
        "same, which would lose rows. If each replica has its own part, pass sharded=True (for one part of a mixture, "
        "sharded={name: True}). If not, build it the same way on every rank: no rank, clock or unseeded generator."
    )


def false_claim(evidence: Iterable[Evidence]) -> str | None:
    """What is wrong, if anything."""
    common: dict[str, list[Evidence]] = defaultdict(list)
    sharded: dict[str, list[Evidence]] = defaultdict(list)
    for found in evidence:
        if found.digests:
            (common if found.shard is None else sharded)[found.source].append(found)
    for name, group in common.items():
        fields = zip(*(found.digests for found in group), strict=False)
        if any(None not in field and len(set(field)) > 1 for field in fields):
            return differing(name)
    for name, group in sharded.items():
        if twins := _twins(group):
            return (
                f"{name or 'the source'} is said to be sharded, but shards {twins[0]} and {twins[1]} begin with the "
                "same data, so rows would be trained on twice. If every replica holds the same, pass sharded=False and "
                "we deal it out. If not, split it by data-parallel rank, or by shard.index and shard.count."
            )
    return None


def _twins(group: list[Evidence]) -> tuple[int | None, int | None] | None:
    # Only a stream's first batch is made under a seed that shards share, so noise can hide later likeness.
    if len(group) > 1 and len({found.digests[0] for found in group}) == 1:
        return group[0].shard, group[1].shard
    first_with: dict[tuple[int | None, ...], int | None] = {}
    for found in group:
        if first_with.setdefault(found.digests, found.shard) != found.shard:
            return first_with[found.digests], found.shard
    return None
