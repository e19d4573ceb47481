"""Taking over a run that began without us: from a count of samples to a position in the source."""

from dataclasses import dataclass, replace

from ..errors import DataError, ResumeError
from ..log import log
from ..ranks.team import Team
from ..sources.protocol import Description
from ..state import lookup
from ..state.records import IndexedState, Mark, ReplayState, SamplerState, ShardedState, SourceState
from ..state.run import RunState
from .planner import EngineView
from .progress import Progress

_OTHER_WAYS = (
    "To leave out the rest of this epoch, pass samples=0 and the next epoch's number as epoch=. To go on regardless, "
    "pass allow_repeats=True."
)
_NAME_THE_EPOCH = "Pass the number of finished epochs as epoch=, and as samples= those trained on since."


@dataclass(frozen=True)
class OldPosition:
    """Where the user says that the run stands. The fields are the arguments of `PipelineData.adopt`."""

    samples: int
    epoch: int | None
    allow_repeats: bool


def adopt(
    team: Team, progress: Progress | None, engine: EngineView, description: Description, old: OldPosition
) -> None:
    """Every rank calls this. If any reader can't go there, all raise `ResumeError`, and all stay put.

    Args:
        team: This rank's.
        progress: This rank's, or None if it doesn't read.
        engine: The engine, with the old run's checkpoint loaded.
        description: The source's.
        old: Where the run stands.
    """
    claims = team.agree({(engine.global_steps, old.samples, old.epoch, old.allow_repeats)}, set.union)
    if len(claims) > 1:
        raise ResumeError(
            f"the ranks differ in (the engine's step, samples, epoch, allow_repeats): {sorted(claims, key=str)[:4]}. "
            "Load the same checkpoint on every rank, and pass the same numbers, which count all replicas together."
        )
    if engine.global_steps == 0:
        raise ResumeError(
            "the engine is at step 0, so there is no run to adopt. Call engine.load_checkpoint first, and check its "
            "path: it only warns when it finds nothing."
        )
    bookmark = None if progress is None else progress.bookmark(engine.global_steps)

    def move() -> None:
        if progress is not None:
            _Adoption(progress, engine, description, team.layout.replicas, old).move()

    try:
        team.together(move, "adopting the run")
    except DataError as error:
        if progress is not None and bookmark is not None:
            progress.return_to(bookmark)
        raise ResumeError(str(error)) from error.__cause__
    if progress is not None and team.layout.speaks:
        place = lookup.position_in_words(progress.source_state())
        log.info("Adopted the run after step %d. The data goes on from %s.", engine.global_steps, place)


class _Adoption:
    """One reader's way to the old run's position."""

    def __init__(
        self, progress: Progress, engine: EngineView, description: Description, readers: int, old: OldPosition
    ) -> None:
        self._progress = progress
        self._description = description
        self._readers = readers
        self._old = old
        self._run = RunState(progress.run.seed, engine.global_steps)
        self._micro_batches = engine.micro_batches
        self._item_rows = engine.micro_batch_size * (engine.micro_batches if description.whole_steps else 1)
        self._step_rows = engine.micro_batch_size * engine.micro_batches * readers

    def move(self) -> None:
        self._progress.resize(self._micro_batches)
        beginning = self._go_to(None)
        if self._description.whole_steps and self._items_are_for_all_replicas(beginning):
            self._item_rows = self._step_rows
        target = self._advanced(beginning, self._old.samples, self._step_rows)
        if self._old.samples and not self._old.allow_repeats and _marks(beginning):
            self._require_own_order()
        if _marks(self._go_to(target)) != _marks(target):
            self._require_end_of_pass(target)
        # So that a checkpoint which is saved at once has digests for its resume to check.
        self._progress.first_round()

    def _go_to(self, source: SourceState | None) -> SourceState:
        """Returns the state there, which for a mark beyond the end of its pass is the next pass's start."""
        self._progress.move_to(self._run, source, is_loaded=True)
        self._progress.start()
        return self._progress.source_state()

    def _items_are_for_all_replicas(self, beginning: SourceState) -> bool:
        if self._readers == 1 or not isinstance(beginning, SamplerState | ReplayState):
            return False
        if self._description.is_one_shot:
            raise DataError(
                "the source is an iterator of whole steps, whose size can't be learnt without using one up. Pass an "
                "object whose __iter__ starts afresh."
            )
        item = self._progress.first_round().item
        return item is not None and item.shared

    # From samples to a state

    def _advanced(self, beginning: SourceState, samples: int, step_rows: int) -> SourceState:
        """A source's state after its share of the samples, where it gives `step_rows` to each step."""
        if isinstance(beginning, IndexedState):
            return replace(beginning, position=self._position_in(beginning, samples, step_rows))
        if isinstance(beginning, ReplayState):
            mark = Mark(self._old.epoch or 0, self._whole(samples, beginning.batch_size or self._item_rows))
            return replace(beginning, mark=mark, digests=(), batch_digests=(), snapshot=None)
        if isinstance(beginning, SamplerState):
            indices = self._advanced(beginning.indices, samples, step_rows)
            assert isinstance(indices, ReplayState)
            return replace(beginning, indices=indices, batch_check=None)
        if isinstance(beginning, ShardedState):
            items_of_each = self._whole(samples, beginning.count * self._item_rows)
            shards = {
                index: self._advanced(shard, items_of_each * self._item_rows, self._item_rows)
                for index, shard in beginning.shards.items()
            }
            return replace(beginning, position=items_of_each * beginning.count, shards=shards)
        raise DataError(
            "the source is a mixture, whose order no other program has trained on. Adopt the run with its old source "
            "and save a checkpoint. A mixture that has this source as a part can then load it."
        )

    def _position_in(self, beginning: IndexedState, samples: int, step_rows: int) -> int:
        length = beginning.length
        rows = samples if beginning.batched else self._whole(samples, self._item_rows)
        if rows > length and self._old.epoch is not None:
            raise DataError(f"an epoch has fewer than samples={self._old.samples}. {_NAME_THE_EPOCH}")
        if rows > length and length % (step_rows if beginning.batched else step_rows // self._item_rows):
            raise DataError(
                f"samples={self._old.samples} is more than an epoch, and the dataset's {length} rows don't fill whole "
                f"steps, so the old loader may have dropped or repeated some in each epoch. {_NAME_THE_EPOCH}"
            )
        if beginning.shuffle and rows % length and not self._old.allow_repeats:
            raise DataError(
                "the source is shuffled by us, and not as the old run was, so the rest of this epoch would repeat some "
                "rows that are done and miss others. To keep the old order, give the loader a sampler of your own "
                f"that reproduces it, such as a subclass of DistributedSampler. {_OTHER_WAYS}"
            )
        return (self._old.epoch or 0) * length + rows

    def _whole(self, samples: int, rows: int) -> int:
        """The number of batches of `rows` that make up `samples`."""
        if samples % rows:
            raise DataError(
                f"samples={self._old.samples} ends inside a batch: this source moves {rows} samples at a time. Use the "
                "old run's batch size, and count the samples of all replicas together."
            )
        return samples // rows

    # Checks of a source that orders itself

    def _require_own_order(self) -> None:
        """We seed the generators that a source draws from. If its batches depend on that, they aren't the old run's."""
        if self._description.is_one_shot:
            # It can't be read twice.
            return
        seed = self._run.seed
        if not all(map(_same_batches, self._first_batches(seed), self._first_batches(seed ^ 1))):
            raise DataError(
                "the source gives other batches each time that it begins: it draws from random generators that we "
                "seed, and not as the old run did. If they decide its order, the rest of this epoch would repeat some "
                f"rows that are done and miss others; if they only augment, nothing is repeated. {_OTHER_WAYS}"
            )

    def _first_batches(self, seed: int) -> list[ReplayState]:
        """The states at the beginning, with the digests of the batches that follow under this seed."""
        self._progress.move_to(replace(self._run, seed=seed), None, is_loaded=True)
        return _replays(self._progress.first_round().state())

    def _require_end_of_pass(self, target: SourceState) -> None:
        """The source has run on into the next pass, which is right only if the batch before the target exists."""
        before = _one_batch_earlier(target)
        if _marks(self._go_to(before)) != _marks(before):
            raise DataError(f"an epoch has fewer than samples={self._old.samples}. {_NAME_THE_EPOCH}")
        self._go_to(target)


def _replays(state: SourceState) -> list[ReplayState]:
    """The states of the streams and samplers in a source."""
    if isinstance(state, ShardedState):
        return [replay for shard in state.shards.values() for replay in _replays(shard)]
    if isinstance(state, SamplerState):
        return [state.indices]
    return [state] if isinstance(state, ReplayState) else []


def _same_batches(one: ReplayState, other: ReplayState) -> bool:
    """As the source gives them; or else, since some field may be a timestamp, as the engine would be given them."""
    if one.digests == other.digests:
        return True
    return None not in one.batch_digests and one.batch_digests == other.batch_digests


def _marks(state: SourceState) -> list[tuple[int, int]]:
    return [(replay.mark.epoch, replay.mark.offset) for replay in _replays(state)]


def _one_batch_earlier(state: SourceState) -> SourceState:
    if isinstance(state, ShardedState):
        return replace(state, shards={index: _one_batch_earlier(shard) for index, shard in state.shards.items()})
    if isinstance(state, SamplerState):
        indices = _one_batch_earlier(state.indices)
        assert isinstance(indices, ReplayState)
        return replace(state, indices=indices)
    if isinstance(state, ReplayState):
        return replace(state, mark=Mark(state.mark.epoch, max(0, state.mark.offset - 1)))
    return state
