"""Every seed that is derived from a run's seed.

Saved positions stand for the samples that these seeds give, so each string and constant here is part of the format.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .keys import draw, draws, key

_PREPARE_SALT = 0x9E3779B97F4A7C15


def part_seed(seed: int, name: str) -> int:
    """Return the seed of one part of a mixture."""
    return key(seed, "part", name)


def share_seed(batch_seed: int, reader: int) -> int:
    """Return the seed for collating one reader's share of a batch, so that the readers' noise differs."""
    return key(batch_seed, "share", reader)


def shard_seed(seed: int, shard: int | None) -> int:
    """Return the seed of one shard; for a source that isn't sharded, the seed itself."""
    if shard is None:
        return seed
    return key(seed, "shard", shard)


def worker_seed(seed: int, reader: int, *position: int) -> int:
    """Return torch's base seed for the workers that a reader starts at `position`. Only `worker_init_fn` uses it."""
    return key(seed, "workers", reader, *position)


def prepare_seed(batch_seed: int) -> int:
    """Return the seed for `prepare` and for functions that select fields. It differs from the collation's seed."""
    return batch_seed ^ _PREPARE_SALT


def generator_seed(pass_seed: int, index: int) -> int:
    """Return the seed, for one pass, of the `index`-th torch generator that the user's objects hold."""
    return key(pass_seed, "generator", index)


def held_generator_key(path: str) -> int:
    """Return the key of a generator that the user's objects hold, derived from the attribute path that leads to it."""
    return key(0, "held", path)


def held_generator_seed(seed: int, generator_key: int) -> int:
    """Return the seed of the held generator with `generator_key`, for when the global generators have `seed`."""
    return draw(seed ^ generator_key, 0)


def fingerprint_seed(seed: int) -> int:
    """Return the seed under which all readers load the samples that they compare. Nothing is trained on these."""
    return key(seed, "fingerprint")


# Map-style data ordered by the library


def sample_seeds(seed: int, positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return the seed of the sample at each position."""
    return draws(key(seed, "sample"), positions)


def batch_seeds(seed: int, first_positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return the seed for collating the batch that begins at each position."""
    return draws(key(seed, "batch"), first_positions)


def replacement_choice(sample_seed: int, attempt: int) -> int:
    """Return a random number that chooses the row to read in place of a bad sample. Attempts count from 1."""
    return draw(sample_seed, attempt)


def replacement_seed(choice: int) -> int:
    """Return the seed of the sample that a `replacement_choice` has chosen."""
    return draw(choice, 1)


# Map-style data in the order of the user's sampler


def sampler_pass_seed(seed: int, epoch: int) -> int:
    """Return the seed of one pass over a sampler. Shards share it, since they may shuffle and then take their share."""
    return key(seed, "sampler", epoch)


def sampler_block_seed(pass_seed: int, block: int) -> int:
    """Return the seed under which one block of a pass's indices is drawn."""
    return draw(pass_seed, block)


def sampled_batch_seeds(seed: int, epoch: int, offset: int, rows: int) -> list[int]:
    """Return a seed for each row of the batch at `offset` of a pass, followed by a seed for collating them."""
    batch_key = draw(key(seed, "sample", epoch), offset)
    return [draw(batch_key, index) for index in range(rows + 1)]


# Streams


@dataclass(frozen=True)
class StreamSeeds:
    """The seeds of one pass over a stream.

    A pass opens under a seed that all shards share, because a stream that shuffles its files and then takes its share
    needs the shards to agree. Later batches get the shard's own seed, so that their noise is independent.
    """

    opening: int
    later: int
    workers: int

    @staticmethod
    def of_pass(seed: int, epoch: int, shard: int | None, workers: int) -> "StreamSeeds":
        opening = key(seed, "stream", epoch)
        return StreamSeeds(opening, shard_seed(opening, shard), workers)

    def in_reader(self, offset: int) -> int:
        """Return the seed of the reader's own process while it takes the batch at `offset` of the pass."""
        if offset < max(1, self.workers):
            return draw(self.opening, offset)
        return draw(self.later, offset)

    def in_worker(self, worker: int, batches_made: int) -> int:
        """Return the seed of a worker's next batch. It depends only on that worker's own progress."""
        return self.in_reader(worker + batches_made * self.workers)

    def of_batch(self, offset: int) -> int:
        """Return the seed from which `prepare_seed` is derived for the batch at `offset` of the pass."""
        return draw(self.later ^ 1, offset)
