"""The reader's part in each step: cut it, check it, agree on it with the other readers, and keep the position."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..batches.loss import count_terms, loss_scale
from ..batches.micro_batch import MicroBatch
from ..batches.shapes import Padding, Shapes, changed_in_bare_loop, common_shapes, longest
from ..errors import DataError, ResumeError
from ..log import log
from ..ranks.faults import Fault
from ..ranks.team import Team
from ..sources.claims import differing
from ..sources.indexed import Indexed
from ..sources.lookup import advanced, is_seekable
from ..sources.mixture import Mixture
from ..sources.protocol import Item, Skip, State
from .ledger import Ledger
from .options import Options
from .reader import ItemError, Reader
from .sharding_check import check_sharding
from .votes import Limits, Notice, Step, Vote, merge, merge_longest


class EngineView(NamedTuple):
    """What a step needs to know of the engine."""

    global_steps: int
    micro_batch_size: int
    micro_batches: int
    # Whether activations cross stages in buffers that are sized once.
    fixed_shapes: bool


class Leader:
    def __init__(self, reader: Reader, options: Options, team: Team, seed: int) -> None:
        self.reader, self._options, self._team = reader, options, team
        self._padding = Padding(options.pad_side == "left", options.pad_multiple)
        self._shapes: Shapes | None = None
        self.announces = team.layout.speaks
        self.move_to(Ledger(seed), None, loaded=False)

    # Position

    def move_to(self, ledger: Ledger, source: State | None, *, loaded: bool) -> None:
        self.ledger, self._loaded = ledger, loaded
        self.reader.move_to(ledger.seed, source)
        self._checked = self._bound = False
        self._noted_size: tuple[int, int] | None = None
        self._skips: list[Skip] = []

    def way_back(self) -> Callable[[], None]:
        """A function that returns to the present position."""
        ledger, source, loaded = self.ledger, self.reader.resting_state(), self._loaded
        return lambda: self.move_to(ledger, source, loaded=loaded)

    def settle(self, engine_steps: int) -> None:
        """Count the step that was handed over, if the engine has finished it."""
        if self.reader.step_is_taken and engine_steps > self.ledger.step - self.ledger.engine_lag:
            self.ledger.step += 1
            self.ledger.skipped_samples += [_stored(self.ledger.step, skip) for skip in self._skips]
            self.reader.commit()

    def state(self, engine: EngineView) -> State:
        self.settle(engine.global_steps)
        lag = self._engine_lag(engine.global_steps)
        self.reader.resize(engine.micro_batches)
        self._note_history()
        return {**self.ledger.state(self.reader.state()), "engine_lag": lag}

    def _engine_lag(self, engine_steps: int) -> int:
        expected = self.ledger.step - self.ledger.engine_lag
        if engine_steps == expected:
            return self.ledger.engine_lag
        if self._bound:
            raise ResumeError(
                f"the engine is at step {engine_steps}, but the data is at step {expected}: the engine was loaded, or "
                "trained on something else, behind its back. Load the matching state with data.load_state_dict(), "
                "or begin the data afresh with data.restart()."
            )
        if not self._loaded:
            raise ResumeError(
                f"the engine is at step {engine_steps}, but no data state was loaded, so the first rows would be "
                "trained on again. Use data.load_checkpoint() or data.load_state_dict(); or call data.restart() to "
                "begin afresh."
            )
        if engine_steps:
            raise ResumeError(
                f"the engine is at step {engine_steps}, but the data state was saved at step {expected}. Load both "
                "from one checkpoint, or begin the data afresh with data.restart()."
            )
        return self.ledger.step

    def _note_history(self) -> None:
        size = self.reader.reading.item_rows, self.reader.step_items
        if size != self._noted_size:
            self.ledger.note(self.reader.state(), *size)
            self._noted_size = size

    def _pass_over_skipped_steps(self) -> None:
        reader = self.reader
        for planned in self.ledger.due_skips():
            first, last, _ = planned
            if is_seekable(state := reader.state()):
                moved = advanced(state, reader.seed, reader.reading.item_rows, reader.step_items, last - first + 1)
                reader.move_to(reader.seed, moved)
            else:
                for _ in range(first, last + 1):
                    reader.pass_over_step()
            planned[2], self._noted_size = True, None
            if self.announces:
                log.info("Passed over the data of steps %d to %d.", first, last)

    def peek(self, engine: EngineView) -> Any:
        self.settle(engine.global_steps)
        self.reader.resize(engine.micro_batches)
        self._pass_over_skipped_steps()
        batch = self.reader.next_step(items=1)[0][0]
        batch = self._padding.apply(batch, longest([batch]))
        return batch.with_tensors([tensor.clone() for tensor in batch.tensors]).for_engine()

    # Steps

    def plan(self, engine: EngineView, limits: Limits | None, vote: Vote) -> tuple[Notice, list[Any]]:
        """The next step and its micro-batches. `limits` is None in a bare loop. Every reader calls this."""
        self.settle(engine.global_steps)
        try:
            self._bind(engine, limits)
        except DataError as error:
            return Notice(fault=Fault.of(error, 0)), []
        number = self.ledger.step + 1
        if limits is not None and limits.max_steps is not None and number > limits.max_steps:
            return Notice(), []
        self.reader.resize(engine.micro_batches)
        if not self._checked:
            if fault := check_sharding(self.reader, self._team):
                return Notice(fault=fault), []
            self._checked = True
            self._announce()
        batches, shapes, vote = self._propose(engine, limits is None, vote)
        vote = self._team.among_readers(vote, merge)
        if limits is not None and limits.epochs is not None and limits.epochs <= vote.epoch < math.inf:
            return Notice(), []
        if fault := vote.fault or self._objection(vote):
            self.reader.rewind()
            return Notice(fault=fault), []
        new_shapes = shapes is not None and self._shapes is not None and shapes.shapes != self._shapes.shapes
        self._shapes, self._skips = shapes, sorted(vote.skips, key=lambda skip: skip[:2])
        for skip in self._skips if self._team.layout.speaks else ():
            where = f" of {skip.source}" if skip.source else ""
            log.warning("Step %d: row %s%s is replaced by row %s (%s).", number, skip.row, where, *skip[3:])
        counted = self._options.loss_terms is not None
        scale = loss_scale(len(batches) * self._team.layout.replicas, vote.terms) if counted else None
        return Notice(self._step(vote, limits), None, new_shapes), [batch.for_engine(scale) for batch in batches]

    def _bind(self, engine: EngineView, limits: Limits | None) -> None:
        """Checks that come out the same on every reader."""
        lag = self._engine_lag(engine.global_steps)
        if lag != self.ledger.engine_lag and self.announces:
            log.warning("The engine is at step 0, and the data goes on from step %d.", lag)
        self.ledger.engine_lag, self._bound = lag, True
        if engine.micro_batch_size != self.reader.micro_batch_size:
            raise DataError(
                f"the engine's micro-batch size has changed from {self.reader.micro_batch_size} to "
                f"{engine.micro_batch_size}. Take data.state_dict(), wrap a loader of the new size, and load it there."
            )
        if limits is not None and limits.epochs is not None and isinstance(self.reader.source, Mixture):
            raise DataError(f"epochs={limits.epochs} can't be used with a mixture, which has none. Use max_steps=.")

    def _propose(self, engine: EngineView, bare_loop: bool, vote: Vote) -> tuple[list[MicroBatch], Shapes | None, Vote]:
        reader, source = self.reader, self.reader.source
        batches: list[MicroBatch] = []
        items: list[Item] = []
        lengths, shapes = {}, None
        try:
            self._pass_over_skipped_steps()
            self._note_history()
            reader.start()
            vote = vote._replace(epoch=source.epoch(reader.used))
            batches, items = self._next_step(stopping=vote.stop is not None)
            lengths = longest(batches) if self._options.pad else {}
        except Exception as error:
            vote = vote._replace(fault=self._fault(error, items))
        if self._options.pad:
            lengths = self._team.among_readers(lengths, merge_longest)
        if vote.fault is not None:
            return [], None, vote
        try:
            if self._options.pad:
                batches = [self._padding.apply(batch, lengths) for batch in batches]
            if engine.fixed_shapes:
                shapes = common_shapes(batches)
                if bare_loop and self._shapes is not None and shapes.shapes != self._shapes.shapes:
                    raise changed_in_bare_loop(self._shapes, shapes)
            counter, end = self._options.loss_terms, reader.used + reader.step_items
            vote = vote._replace(
                terms=sum(count_terms(batch, counter) for batch in batches) if counter else 0.0,
                witness=source.witness(end),  # type: ignore[arg-type]
                next_epoch=source.epoch(end),
                skips=tuple(
                    skip for item in items if not (item.shared and reader.reading.replica) for skip in item.skips
                ),
            )
        except Exception as error:
            vote = vote._replace(fault=self._fault(error, items))
        return batches, shapes, vote

    def _next_step(self, stopping: bool) -> tuple[list[MicroBatch], list[Item]]:
        try:
            return self.reader.next_step()
        except ItemError:
            if not stopping:
                raise
        # The signal that asked us to stop may have killed the workers, and one more step is owed.
        self.reader.rewind()
        return self.reader.next_step()

    def _fault(self, error: Exception, items: list[Item]) -> Fault:
        context = f"{self._team.layout.who}, step {self.ledger.step + 1}"
        if items and not isinstance(error, ItemError):
            context += f" ({'; '.join(item.place for item in items[:8])}{'; ...' * (len(items) > 8)})"
        return Fault.of(error, self._team.layout.rank, context)

    def _objection(self, vote: Vote) -> Fault | None:
        at = f"step {self.ledger.step + 1}"
        for name, seen in (vote.witness or {}).items():
            if seen is None:
                return Fault(0, f"{at}: {differing(name)}")
        if vote.skips and (count := len(self.ledger.skipped_samples) + len(vote.skips)) > self._options.max_skips:
            skip = max(vote.skips, key=lambda skip: skip[:2])
            return Fault(
                0,
                f"{at}: {count} bad samples are more than max_skips={self._options.max_skips}. The latest is row "
                f"{skip.row} of {skip.source or 'the dataset'} ({skip.cause}). Mend the data, or raise max_skips.",
            )
        return None

    def _step(self, vote: Vote, limits: Limits | None) -> Step:
        number = self.ledger.step + 1
        reached = limits is not None and (
            number == limits.max_steps or (limits.epochs is not None and vote.next_epoch >= limits.epochs)
        )
        return Step(
            number,
            int(vote.epoch),
            ends_epoch=vote.next_epoch > vote.epoch,
            is_last=reached or vote.stop is not None,
            save_due=vote.save_due,
            stop_reason=vote.stop,
            loss_terms=None if self._options.loss_terms is None else vote.terms,
            skipped_samples=len(self.ledger.skipped_samples) + len(vote.skips),
        )

    def _announce(self) -> None:
        if not self.announces:
            return
        reader, layout = self.reader, self._team.layout
        rows = reader.micro_batch_size * reader.micro_batches * layout.replicas
        facts = [reader.source.describe(), str(layout), f"{rows} samples a step"]
        position = f"at step {self.ledger.step + 1}"
        if isinstance(source := reader.source, Indexed):
            facts.append(f"{math.ceil(source.epoch_items / reader.step_items):,} steps per epoch")
            position += f", sample {source.state(reader.used)['position']:,}"
        if not isinstance(source, Mixture):
            position += f", epoch {source.epoch(reader.used)}"
        log.info(
            "%s; seed %d; %s %s.", "; ".join(facts), reader.seed, "resuming" if self._loaded else "starting", position
        )


def _stored(step: int, skip: Skip) -> list[Any]:
    """A sampler's indices may be of any type, and the state is JSON."""
    return json.loads(json.dumps([step, *skip], default=str))
