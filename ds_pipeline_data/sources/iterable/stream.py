"""A stream: anything that can be iterated again and again. A resume uses its own state if that proves correct."""

from collections.abc import Collection
from dataclasses import replace

from ...errors import DataError
from ...log import log
from ...migration.data_state import Caveat
from ...state import lookup
from ...state.records import Position, ReplayState, expect_kind
from ..context import ReadContext
from ..digest import digest
from ..epochs import STRADDLE_HINT, Batch, EpochCursor
from ..fingerprints import DataFingerprint, Probe
from ..protocol import Description, Item, SourceStart
from .replay import Digests, ReplayableSource, ReplaySettings
from .stream_passes import StreamPasses


class _StreamHandler:
    """A `BatchHandler` for batches of data."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context

    def digests(self, batch: Batch) -> Digests:
        return Digests(digest(batch.raw), self._context.batch_maker.quick_digest(batch.raw))

    def item(self, position: Position, batch: Batch) -> Item:
        item = Item([], str(position), self._context.name, hint=STRADDLE_HINT if position.straddles else "")
        return self._context.fill(item, batch.raw, batch.seed, owned=False)

    def prepared_digest(self, item: Item) -> int | None:
        return self._context.digest_of(item)


class StreamSource(ReplayableSource):
    """The source for a stream. `full_sizes` and `epochs` are as in `EpochCursor`."""

    def __init__(
        self,
        passes: StreamPasses,
        context: ReadContext,
        *,
        kind: str,
        full_sizes: Collection[int],
        epochs: int | None,
    ) -> None:
        description = Description(kind, kind, is_one_shot=passes.is_one_shot)
        settings = ReplaySettings(description, passes.batch_size, passes.workers, is_cheap=False)
        cursor = EpochCursor(passes, context.called, full_sizes, epochs, joiner=passes)
        super().__init__(cursor, _StreamHandler(context), settings, context)
        self._passes = passes
        self._began_at_start = True

    def reset(self, start: SourceStart) -> None:
        if start.state is None:
            self._began_at_start = True
            super().reset(start)
            return
        saved = expect_kind(start.state, ReplayState, self._context.name)
        self._context.require_no_function_states(lookup.function_states(start.state), start.tolerance)
        self._began_at_start = saved.position == Position(0, 0)
        self._passes.keep_to(saved)
        self._settings = replace(self._settings, num_workers=self._passes.workers)
        super().reset(replace(start, state=replace(saved, snapshot=self._passes.usable(saved.snapshot))))
        if self._passes.began_at_snapshot and self._passes.has_unseeded_workers and self._context.logs:
            log.warning(
                "%s goes on from its own state, in workers that it starts itself. The next batches are right, but "
                "until this pass ends, draws from the global generators there will differ from an uninterrupted run's.",
                self._context.called,
            )

    def _caveats_that_apply(self, saved: ReplayState) -> list[Caveat]:
        return [caveat for caveat in saved.digest_caveats if self._passes.is_affected_by(caveat)]

    def fingerprint(self, probe: Probe) -> DataFingerprint | None:
        """Return a fingerprint of a starting shard's first batches. Raises `DataError` if all workers give the same.

        An unsharded stream needs none: every reader sees every batch, and each step compares their digests.
        """
        if not self._began_at_start:
            return None
        self._refuse_repeating_workers()
        shard = self._context.shard
        if shard is None or shard.count == 1:
            return None
        digests = self.first_digests()
        # Without digests the stream is empty or has failed, which the step that needs it will report.
        if not digests:
            return None
        return DataFingerprint(self._context.name, shard.index, tuple(digests), self._passes.wholes)

    def _refuse_repeating_workers(self) -> None:
        workers = self._passes.workers
        if workers < 2 or not self._passes.must_split_among_workers:
            return
        digests = self.first_digests()[: workers + 1]
        # A stream whose batches are all alike isn't at fault.
        if len(set(digests[:workers])) == 1 and len(set(digests)) > 1:
            raise DataError(
                f"all {workers} workers of {self._context.name or 'the loader'} give the same batches, so each row "
                f"would be seen {workers} times a pass. Split the data by torch.utils.data.get_worker_info() in the "
                "dataset's __iter__, or use num_workers=1."
            )
