"""The iterator that the engine is given."""

import inspect
import multiprocessing.util
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal, Self

from ..batches.selectors import Field, Selector
from ..checkpoint.loading import open_checkpoint
from ..checkpoint.saving import save_checkpoint
from ..errors import DataError
from ..log import log
from ..ranks.delivery import Courier, Delivery
from ..ranks.faults import Fault
from ..ranks.team import Team
from ..sources.protocol import State
from ..sources.sharded import joined
from .device import Batches, SideStream, accelerator_with_streams
from .leader import EngineView, Leader
from .opening import open_source
from .options import Options, check_seconds, whole_number
from .restoring import OnMismatch, restart, restore
from .stopping import Timer, Triggers
from .votes import Limits, Notice, Step, Vote, merge

Path = str | os.PathLike[str]


def wrap(
    source: Any,
    engine: Any,
    *,
    inputs: Selector | None = None,
    labels: Selector | None = None,
    seed: int | None = None,
    shuffle: bool | None = None,
    prepare: Callable[[Any], Any] | None = None,
    item: Literal["micro_batch", "step"] = "micro_batch",
    sharded: bool | Mapping[str, bool] | None = None,
    shards: int | None = None,
    pad: Mapping[Field, Any] | None = None,
    pad_side: Literal["right", "left"] = "right",
    pad_multiple: int = 1,
    varying: Collection[Field] = (),
    loss_terms: Callable[[Any], Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skips: int = Options.max_skips,
    stall_warning: float | None = Options.stall_warning,
    stall_timeout: float | None = Options.stall_timeout,
) -> "PipelineData":
    """Make `source` the iterator for `engine.train_batch(data_iter=...)`. Call it on every rank.

    `source` is ignored, and may be None, on ranks that don't read. The options are described in docs/api.md.
    """
    options = {name: value for name, value in locals().items() if name not in ("source", "engine")}
    return PipelineData(source, engine, Options(**options))


class PipelineData:
    """What `wrap` returns. Its methods are called on every rank, unless they say otherwise."""

    def __init__(self, source: Any, engine: Any, options: Options) -> None:
        self._engine, self._team = engine, Team.of(engine)
        layout = self._layout = self._team.layout
        reader, self._facts = open_source(source, engine, options, self._team, once=False)
        self._leader = Leader(reader, options, self._team, self._facts.seed) if reader else None
        self._whole_steps = options.item == "step"
        self._courier, self._triggers = Courier(self._team), Triggers(layout.rank)
        self._side_stream = None
        if self._facts.pinned:
            self._side_stream = SideStream(accelerator_with_streams(), engine.device, (layout.is_first, layout.is_last))
        self._batches: Batches = deque()
        # The engine's (global_steps, micro_batches) for which the batches were cut.
        self._cut_for: tuple[int, int] | None = None
        self._under_steps = self._closed = False
        self._seconds_waited = 0.0
        # Unlike atexit, this also runs in a rank that is a multiprocessing child, and before it joins our workers.
        self._close_reader = multiprocessing.util.Finalize(self, reader.close if reader else int, exitpriority=10)
        if engine.module.micro_offset:
            engine.reset_activation_shape()

    # The engine's side

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        _require_train_batch(inspect.currentframe())
        began, engine = time.perf_counter(), self._engine
        if self._cut_for != (engine.global_steps, engine.micro_batches):
            self._begin_bare_step()
        if not len(self._batches):
            raise DataError(
                f"more than the {engine.micro_batches} micro-batches of one step were asked for. Give the engine this "
                "iterator itself, with nothing between that reads ahead; after a step that failed, load a checkpoint."
            )
        batch = self._batches.popleft()
        if self._leader is not None:
            self._leader.reader.hand_over()
        self._seconds_waited += time.perf_counter() - began
        return batch

    def _begin_bare_step(self) -> None:
        vote = Vote()
        if self._layout.reads and not self._under_steps and (why := self._triggers.reason()):
            problem = (
                f"a stop was requested by {why}, but a bare loop can't end on all ranks at once. Use data.steps()."
            )
            vote = Vote(fault=Fault(self._layout.rank, problem))
        if (fault := self._begin_step(None, vote).fault) is not None:
            if self._layout.reads:
                # At once, before the other stages report their broken connections.
                log.error("%s", fault.text)
            raise fault.error()

    def _begin_step(self, limits: Limits | None, vote: Vote) -> Notice:
        self._drop_step()
        engine, whole = self._engine, self._engine.batch_fn is not None
        if limits is not None:
            vote = self._team.collect(vote, merge)
        if self._leader is not None:
            notice, batches = self._leader.plan(self._view(), limits, vote)
            self._courier.send(notice, batches, everyone_listens=limits is not None, whole=whole)
            self._batches = deque(batches)
        else:
            self._batches = delivery = Delivery(self._team, self._facts.pinned)
            notice = delivery.notice
        if self._side_stream is not None and not whole:
            self._batches = self._side_stream.over(self._batches)
        if notice.new_shapes:
            engine.reset_activation_shape()
        if notice.step is not None:
            self._cut_for = engine.global_steps, engine.micro_batches
        return notice

    def _require_open(self) -> None:
        if self._closed:
            raise DataError("this data has been closed. Call wrap again.")

    def _drop_step(self) -> None:
        self._require_open()
        self._batches.clear()
        self._cut_for = None

    def _view(self) -> EngineView:
        engine = self._engine
        fixed_shapes = self._layout.stages > 1 and not engine.dynamic_shape
        return EngineView(
            engine.global_steps, engine.train_micro_batch_size_per_gpu(), engine.micro_batches, fixed_shapes
        )

    # The loop

    def steps(
        self, *, max_steps: int | None = None, epochs: int | None = None, save_every_seconds: float | None = None
    ) -> Iterator[Step]:
        """The same steps on every rank, each for one `train_batch`. Limits count from the run's start."""
        check_seconds("save_every_seconds", save_every_seconds)
        limits = Limits(
            None if max_steps is None else whole_number("max_steps", max_steps, 0),
            None if epochs is None else whole_number("epochs", epochs, 0),
        )
        return self._steps(limits, Timer(save_every_seconds if self._layout.speaks else None))

    def _steps(self, limits: Limits, save_timer: Timer) -> Iterator[Step]:
        while True:
            began = time.perf_counter()
            notice = self._begin_step(limits, Vote(stop=self._triggers.reason(), save_due=save_timer.due))
            self._seconds_waited += time.perf_counter() - began
            if notice.fault is not None:
                raise notice.fault.error()
            if (step := notice.step) is None:
                return
            if step.save_due:
                save_timer.restart()
            if step.stop_reason is not None:
                self._triggers.requested = None
                if self._layout.speaks:
                    log.info("Stopping after step %d, because of %s.", step.number, step.stop_reason)
            self._under_steps = True
            try:
                yield step
            finally:
                self._under_steps = False
            # Loading or restarting inside the loop drops the step, and is no mistake.
            if self._cut_for is not None and self._cut_for[0] == self._engine.global_steps:
                raise DataError(
                    f"step {step.number} was not trained on. Call engine.train_batch(data_iter=data) once for each "
                    "step; to leave some out, use data.skip_steps()."
                )
            if step.is_last:
                return

    def request_stop(self) -> None:
        """Make the next step the last on all ranks. Any one rank may call it, from a signal handler too."""
        self._triggers.request("request_stop()")

    def stop_on(
        self, *, signals: Iterable[int | str] = (), file: Path | None = None, after_seconds: float | None = None
    ) -> None:
        """Request a stop when this rank gets one of `signals`, or sees `file`, or `after_seconds` from now."""
        self._triggers.arm(signals, file, after_seconds)

    def peek(self) -> Any:
        """On a rank that reads, a copy of its next micro-batch, which stays unconsumed; None on the others.

        Any rank may call it alone.
        """
        self._require_open()
        return self._leader and self._leader.peek(self._view())

    @property
    def seconds_waited(self) -> float:
        """The time that this rank has spent waiting for data, or for the other ranks as a step begins."""
        return self._seconds_waited

    @property
    def steps_per_epoch(self) -> int | None:
        """At the engine's present batch size. None for a source that orders itself, and for a mixture."""
        if self._facts.epoch_items is None:
            return None
        step_items = self._layout.replicas * (1 if self._whole_steps else self._engine.micro_batches)
        return int(-(-self._facts.epoch_items // step_items))

    # Position

    def state_dict(self) -> dict[str, Any]:
        """The position after the last step trained on: JSON-safe, and the same on every rank."""

        def join(one: State | None, other: State | None) -> State | None:
            return {**one, "source": joined(one["source"], other["source"])} if one and other else one or other

        state = self._team.agree(self._team.together(self._own_state), join)
        assert state is not None
        return state

    def _own_state(self) -> State | None:
        self._require_open()
        return self._leader.state(self._view()) if self._leader else None

    def load_state_dict(self, state: Mapping[str, Any], *, on_mismatch: OnMismatch = "raise") -> None:
        """Go on from a state, on any layout. If it is refused, the data stays where it was."""
        self._restore(lambda: state, on_mismatch)

    def _restore(self, read_state: Callable[[], Any], on_mismatch: OnMismatch) -> None:
        self._drop_step()
        restore(self._team, self._leader, self._view(), read_state, on_mismatch)

    def restart(self) -> None:
        """Begin the data afresh, at whatever step the engine is."""
        self._drop_step()
        if self._leader is not None:
            restart(self._leader, self._facts.seed, self._engine.global_steps)

    def skip_steps(self, first: int, last: int) -> None:
        """Leave out the data of these steps: step `first` gets what step `last + 1` would have."""
        first = whole_number("first", first, 1)
        last = whole_number("last", last, first)

        def plan() -> None:
            if self._leader is not None:
                self._leader.settle(self._engine.global_steps)
                self._leader.ledger.plan_skip(first, last)

        self._team.together(plan)
        self._drop_step()

    def save_checkpoint(
        self,
        dir: Path,
        *,
        tag: str | None = None,
        client_state: Mapping[str, Any] | None = None,
        keep: int | None = None,
        **engine_options: Any,
    ) -> None:
        """Save the engine, the data position and the generators, all or nothing."""
        keep = None if keep is None else whole_number("keep", keep, 1)
        state = self._team.together(self._own_state)
        save_checkpoint(self._engine, self._team, state, dir, tag, client_state, keep, engine_options)

    def load_checkpoint(
        self,
        dir: Path,
        *,
        tag: str | None = None,
        missing_ok: bool = False,
        on_mismatch: OnMismatch = "raise",
        **engine_options: Any,
    ) -> dict[str, Any] | None:
        """Load on any layout. Returns the saved `client_state`, or None if there is no checkpoint."""
        checkpoint = open_checkpoint(self._engine, self._team, dir, tag, missing_ok, engine_options)
        if checkpoint is None:
            return None
        self._restore(checkpoint.data_state, on_mismatch)
        return checkpoint.load_engine()

    def close(self) -> None:
        """End the workers, and give back the signals. Any rank may call it alone, and more than once."""
        self._closed, self._cut_for = True, None
        self._close_reader()
        self._triggers.disarm()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _require_train_batch(frame: FrameType | None) -> None:
    """The position is the count of steps trained on, so nothing else may take a micro-batch."""
    while frame is not None and frame.f_code.co_name not in ("train_batch", "eval_batch"):
        frame = frame.f_back
    if frame is None:
        raise DataError(
            "next(data) was called outside engine.train_batch, which would take a micro-batch that is never trained "
            "on. To look at the next one, use data.peek()."
        )
    if frame.f_code.co_name == "eval_batch":
        raise DataError(
            "engine.eval_batch was given the training data, which would use up rows that are never trained on. "
            "Use ds_pipeline_data.evaluate(engine, source)."
        )
