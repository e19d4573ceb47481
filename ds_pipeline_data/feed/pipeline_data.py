"""The iterator that the engine is given."""

import multiprocessing.util
import operator
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from fractions import Fraction
from typing import Any, NamedTuple, Self

from ..checkpoint.loading import open_checkpoint
from ..checkpoint.manifest import Labels
from ..checkpoint.saving import SaveOptions, Saver
from ..checkpoint.starting import start_from
from ..distributed import timeouts
from ..distributed.faults import Fault
from ..distributed.heartbeat.status import STEPS
from ..distributed.transport.batches import BatchReceiver, BatchSender
from ..engines.accelerator import accelerator_with_streams
from ..engines.adapter import adapt
from ..engines.protocol import Pass
from ..engines.refusals import check_takes_loss_scale
from ..errors import DataError, SaveError
from ..log import log
from ..state.run import DataState
from ..storage.locations import Location
from .meter import Meter
from .opening import open_on_all_ranks
from .options import Options, check_seconds, optional_whole_number, whole_number
from .reader import Reader
from .resume.adopting import OldPosition, adopt
from .resume.loading import OnMismatch, resume
from .resume.saving import checkpoint_files, whole_state
from .step.device import PairQueue, PairsOnDevice, SideStream, pinned_copy
from .step.metadata import Step, StepHeader, StepMetadata, merge_metadata
from .step.planner import StepLimits, StepPlanner
from .step.read_time import ReadTime
from .stopping import SaveRequests, StopRequest, StopTriggers, Timer


class _EngineStep(NamedTuple):
    """Which of the engine's steps some micro-batches were made for."""

    global_steps: int
    micro_batches: int


class PipelineData:
    """The iterator for `engine.train_batch`, which `wrap` returns. It also tracks the run's position in the data.

    Call its methods on every rank, unless they say otherwise. They raise `DataError` on all ranks or on none.
    """

    def __init__(self, source: Any, engine: Any, options: Options) -> None:
        self._engine = adapt(engine)
        self._comm = self._engine.communicator()
        self._topology = self._comm.topology
        with self._comm.call("wrap()"), ExitStack() as stack:
            stack.enter_context(self._comm.open(self._engine.device, options.heartbeat))
            self._engine.prepare_for_training(options.pipeline_schedule)
            if options.loss_terms is not None:
                check_takes_loss_scale(self._engine)
            opening = open_on_all_ranks(source, self._engine, options, Reader.open_for_training)
            self._connection = stack.pop_all()
        self._read_time = ReadTime.of(options.stall_timeout, self._engine.micro_batches)
        timeouts.extend_by(self._read_time.in_bare_loop)
        self._seed = opening.facts.seed
        (self._description,) = opening.facts.descriptions
        self._side_stream: SideStream | None = None
        accelerator = accelerator_with_streams() if opening.facts.pin_memory else None
        if accelerator is not None:
            self._side_stream = SideStream(accelerator, self._engine.device, self._topology)
        # These two are None on a rank that doesn't read.
        self._planner: StepPlanner | None = None
        self._close_reader: multiprocessing.util.Finalize[Any] | None = None
        if opening.reader is not None:
            # Unlike atexit, this also runs in a rank that is a multiprocessing child, and before it joins the workers.
            self._close_reader = multiprocessing.util.Finalize(self, opening.reader.close, exitpriority=10)
            (opened,) = opening.sources
            if self._side_stream is not None:
                opened.prefetch.pin = pinned_copy
            self._planner = StepPlanner(
                opening.reader, opened, options, self._comm, self._engine, self._seed, logs=self._topology.is_main_rank
            )
        self._sender = BatchSender(self._comm)
        self._stop_triggers = StopTriggers(self._topology.rank)
        self._saver = Saver.of(self._engine)
        self._save_requests = SaveRequests()
        # What is left of the present step, and the engine's step that it is for.
        self._pairs: PairQueue = deque()
        self._pairs_are_for: _EngineStep | None = None
        # Whether the user's code is in the body of a loop over `steps()`.
        self._is_under_steps = False
        self._is_closed = False
        self._seconds_waited = 0.0
        self._seconds_read_ahead = 0.0
        if self._engine.has_run_forward:
            # The engine's buffers are sized for other data.
            self._engine.reset_activation_shapes()

    # The engine's side

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._require_training()
        began = time.perf_counter()
        if self._pairs_are_for != self._engine_step():
            self._begin_bare_step()
        if not len(self._pairs):
            raise DataError(
                f"more than the {self._engine.micro_batches} micro-batches of one step were asked for. Give the engine "
                "this iterator itself, with nothing between that reads ahead. After a step that failed on every rank, "
                "load a checkpoint; after one that failed on some, start the job again."
            )
        pair = self._pairs.popleft()
        if self._planner is not None:
            self._hand_over(self._planner)
        self._seconds_waited += time.perf_counter() - began
        return pair

    def _require_training(self) -> None:
        """Raise `DataError` unless the caller is `engine.train_batch`.

        The position is the count of steps trained on, so nothing else may take a micro-batch.
        """
        if self._engine.current_pass is None:
            raise DataError(
                "next(data) was called outside engine.train_batch, which would take a micro-batch that is never "
                "trained on. To look at the next one, use data.peek()."
            )
        if self._engine.current_pass is Pass.EVALUATION:
            raise DataError(
                "engine.eval_batch was given the training data, which would use up rows that are never trained on. "
                "Use ds_pipeline_data.evaluate(engine, source)."
            )

    def _hand_over(self, planner: StepPlanner) -> None:
        began = time.perf_counter()
        planner.hand_over(read_ahead=self._seconds_read_ahead < self._read_time.read_ahead)
        self._seconds_read_ahead += time.perf_counter() - began

    def _engine_step(self) -> _EngineStep:
        return _EngineStep(self._engine.global_steps, self._engine.micro_batches)

    def _begin_bare_step(self) -> None:
        """Begin a step from inside the engine, where middle stages can't take part."""
        metadata = StepMetadata()
        if self._topology.is_reader and not self._is_under_steps:
            reason = self._stop_triggers.poll()
            if reason is not None:
                metadata.fault = Fault(
                    self._topology.rank,
                    f"a stop was requested by {reason}, but a bare loop can't end on all ranks at once. "
                    "Use data.steps().",
                )
            elif self._saver.has_failed:
                metadata.fault = self._failed_save_as_fault()
        fault = self._begin_step(None, metadata).fault
        if fault is not None:
            if self._topology.is_reader:
                # At once, before the other stages report their broken connections.
                log.error("%s", fault.text)
            raise fault.error()

    def _failed_save_as_fault(self) -> Fault | None:
        try:
            self._saver.wait()
        except SaveError as error:
            return Fault.of(error, self._topology.rank)
        return None

    def _begin_step(self, limits: StepLimits | None, metadata: StepMetadata) -> StepHeader:
        """Plan and send the next step on a reader, or receive it on another rank. `limits` is None in a bare loop."""
        self._drop_step()
        self._seconds_read_ahead = 0.0
        takes_whole_batches = self._engine.has_batch_fn
        if limits is not None:
            metadata = self._comm.collect(metadata, merge_metadata)
        if self._planner is not None:
            header, pairs = self._planner.plan(limits, metadata)
            self._sender.send(header, pairs, everyone_listens=limits is not None, whole=takes_whole_batches)
            self._pairs = deque(pairs)
        else:
            receiver = BatchReceiver(self._comm, pinned=self._side_stream is not None)
            header = receiver.header
            self._pairs = receiver
        if self._side_stream is not None and not takes_whole_batches:
            self._pairs = PairsOnDevice(self._pairs, self._side_stream)
        if header.step is not None and header.step.loss_terms is not None:
            self._engine.accept_scaled_batches()
        if header.new_shapes:
            self._engine.reset_activation_shapes()
        if header.step is not None:
            self._pairs_are_for = self._engine_step()
        return header

    def _drop_step(self) -> None:
        self._require_open()
        self._pairs.clear()
        self._pairs_are_for = None

    def _require_open(self) -> None:
        if self._is_closed:
            raise DataError("this data has been closed. Call wrap again.")

    def _call(self, name: str, loop: int | None = None) -> AbstractContextManager[None]:
        """Return the context for a method that every rank must call."""
        self._require_open()
        return self._comm.call(name, loop)

    # The loop

    def steps(
        self, *, max_steps: int | None = None, epochs: int | None = None, save_every_seconds: float | None = None
    ) -> Iterator[Step]:
        """Yield the same steps on every rank. Call `engine.train_batch(data_iter=data)` once for each.

        Args:
            max_steps: End after the step of this number. Both limits count from the start of the run.
            epochs: End with the step that holds the last sample of this many epochs.
            save_every_seconds: Set `step.save_due` whenever this much time has passed.

        Raises:
            DataError: On every rank, before the step that a reader can't give. The run can then be saved, or the
                data fixed and `steps` called again.
            SaveError: On every rank, before the next step after a background save has failed. Call `steps` again to
                go on with that step.

        Example:
            >>> for step in data.steps(max_steps=1000):
            ...     loss = engine.train_batch(data_iter=data)
        """
        check_seconds("save_every_seconds", save_every_seconds)
        limits = StepLimits(
            optional_whole_number("max_steps", max_steps, 0), optional_whole_number("epochs", epochs, 0)
        )
        # One clock decides for all.
        save_timer = Timer(save_every_seconds if self._topology.is_main_rank else None)
        return self._steps(limits, save_timer)

    def _steps(self, limits: StepLimits, save_timer: Timer) -> Iterator[Step]:
        with self._comm.loop() as loop, timeouts.extended_by(self._read_time.under_steps):
            while True:
                with self._call(STEPS, loop):
                    step = self._agree_on_step(limits, save_timer)
                if step is None:
                    break
                self._is_under_steps = True
                try:
                    yield step
                finally:
                    self._is_under_steps = False
                self._require_trained(step)
                if step.is_last:
                    break
        # The job may be about to end or be killed, and no later step would raise a failure.
        self._saver.wait()

    def _agree_on_step(self, limits: StepLimits, save_timer: Timer) -> Step | None:
        """Return the next step, ready for the engine, or None at a limit."""
        began = time.perf_counter()
        stop = self._stop_triggers.poll()
        metadata = StepMetadata(
            stop_reason=None if stop is None else stop.reason,
            stop_kind=None if stop is None else stop.kind,
            save_due=self._save_requests.poll() or save_timer.is_due,
            save_has_failed=self._saver.has_failed,
        )
        problem = self._engine.step_problem()
        if problem is not None:
            metadata.fault = Fault(self._topology.rank, problem)
        header = self._begin_step(limits, metadata)
        self._seconds_waited += time.perf_counter() - began
        if header.fault is not None:
            raise header.fault.error()
        step = header.step
        if step is None:
            return None
        if header.save_has_failed:
            self._drop_step()
            self._saver.wait_together(self._comm)
        if step.save_due:
            save_timer.restart()
            self._save_requests.grant()
        if step.stop_reason is not None:
            self._stop_triggers.clear_request()
            if self._topology.is_main_rank:
                log.info("Stopping after step %d, because of %s.", step.number, step.stop_reason)
        return step

    def _require_trained(self, step: Step) -> None:
        # Loading or restarting inside the loop drops the step, and is no mistake.
        if self._pairs_are_for is not None and self._pairs_are_for.global_steps == self._engine.global_steps:
            raise DataError(
                f"step {step.number} was not trained on. Call engine.train_batch(data_iter=data) once for each "
                "step; to leave some out, use data.skip_steps()."
            )

    def request_stop(self) -> None:
        """Make the next step the last on all ranks. Any one rank may call it, from a signal handler too."""
        self._stop_triggers.request("request_stop()")

    def request_save(self) -> None:
        """Give the next step `save_due` on all ranks. Any one rank may call it, from a signal handler too."""
        self._save_requests.make()

    def stop_on(
        self, *, signals: Iterable[int | str] = (), file: Location | None = None, after_seconds: float | None = None
    ) -> None:
        """Request a stop when this rank gets a signal, sees a file, or runs out of time.

        Call it before loading or training, so that the workers outlive the signals too.

        Args:
            signals: Numbers or names, such as "SIGTERM". `close` restores their previous handlers.
            file: A path or URL that doesn't exist yet. It is left in place, so remove it before the next start.
            after_seconds: A time limit, counted from now.
        """
        self._stop_triggers.watch(signals, file, after_seconds)

    def pending_stop(self) -> StopRequest | None:
        """Return the `kind` and the `reason` of any rank's request for a stop, for long work between steps.

        The request stands, so the next step is still the last.
        """
        own = self._stop_triggers.poll()
        with self._call("pending_stop()"):
            requests = self._comm.agree([] if own is None else [own], operator.add)
        return min(requests, default=None)

    def meter(self) -> Meter:
        """Return a `Meter`, which reads each step's gradient norm, its parts' losses, its times and the peak memory."""
        return Meter(self._engine, self._planner, is_mixture=self._description.kind == "mixture")

    def peek(self) -> Any:
        """Return a copy of a reader's next micro-batch without consuming it, or None on a rank that doesn't read.

        Any rank may call it alone.
        """
        self._require_open()
        return None if self._planner is None else self._planner.peek()

    @property
    def seconds_waited(self) -> float:
        """The time that this rank has spent waiting for data, or for the other ranks as a step begins."""
        return self._seconds_waited

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps in an epoch at the engine's current batch size. None without a length, or for weights."""
        return self._description.steps_per_epoch(self._engine.micro_batches, self._topology.replicas)

    @property
    def epoch_steps(self) -> Fraction | None:
        """`steps_per_epoch` before rounding up. Several epochs take at most this many times as many, rounded up."""
        return self._description.epoch_steps(self._engine.micro_batches, self._topology.replicas)

    # Position

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last step trained on: JSON-safe, and the same on every rank.

        Raises:
            ResumeError: The engine is at another step than the data.
        """
        with self._call("state_dict()"):
            return whole_state(self._comm, self._comm.together(self._own_state))

    def _own_state(self) -> DataState | None:
        if self._planner is None:
            return None
        return self._planner.progress.state(self._engine.global_steps, self._engine.micro_batches)

    def load_state_dict(self, state: Mapping[str, Any], *, on_mismatch: OnMismatch = "raise") -> None:
        """Resume from a state, on any layout. The engine must be at the state's step, or at step 0.

        Args:
            state: What `state_dict` returned.
            on_mismatch: If the source isn't the one that the state was saved from, "continue" keeps the position,
                and "restart" begins the data afresh.

        Raises:
            ResumeError: The data can't resume exactly. Its position is then unchanged.
        """
        with self._call("load_state_dict()"):
            self._resume(state, [], on_mismatch)

    def _resume(self, state: Any, shard_states: list[Any], on_mismatch: OnMismatch) -> None:
        self._drop_step()
        progress = None if self._planner is None else self._planner.progress
        resume(self._comm, progress, self._engine, state, on_mismatch, shard_states)
        # The state may say that whole steps are shared, which changes the number of steps in an epoch.
        own = [self._planner.description] if self._planner is not None and self._topology.replica == 0 else []
        (self._description,) = self._comm.agree(own, operator.add)

    def adopt(
        self,
        *,
        steps: int | Fraction | None = None,
        samples: int | None = None,
        epoch: int | None = None,
        allow_repeats: bool = False,
    ) -> None:
        """Continue a run that began without this library. Call it after `engine.load_checkpoint`.

        The source must be in the old run's order. From then on, save and load with `save_checkpoint` and
        `load_checkpoint`, on any layout.

        Args:
            steps: The number of steps trained on, each with the engine's present batch sizes and replicas.
            samples: Instead of `steps`: the number of samples trained on, over all replicas. It is refused unless
                the source's batches are known to have as many samples as the engine counts for them.
            epoch: The number of finished epochs. `steps` or `samples` then counts from the start of the present one.
            allow_repeats: Continue even if the source is in another order than the old run's, so that the rest of
                this epoch repeats some rows and misses others.

        Raises:
            ResumeError: The source can't resume from there, or would repeat rows. Its position is then unchanged.

        Example:
            >>> engine.load_checkpoint("old_run")
            >>> data.adopt(steps=engine.global_steps)
        """
        old = OldPosition.of(steps, samples, epoch, allow_repeats)
        with self._call("adopt()"):
            self._drop_step()
            progress = None if self._planner is None else self._planner.progress
            adopt(self._comm, progress, self._engine, self._description, old)

    def restart(self) -> None:
        """Begin the data afresh, at whatever step the engine is."""
        self._drop_step()
        if self._planner is not None:
            self._planner.progress.restart(self._seed, self._engine.global_steps)

    def skip_steps(self, first: int, last: int) -> None:
        """Leave out the data of these steps: step `first` gets what step `last + 1` would have.

        The skip is saved with the state, and still applies when this object loads an earlier one.

        Raises:
            DataError: Step `first` has been trained on already.
        """
        first = whole_number("first", first, 1)
        last = whole_number("last", last, first)

        def plan_skip() -> None:
            if self._planner is not None:
                self._planner.progress.plan_skip(first, last, self._engine.global_steps)

        with self._call("skip_steps()"):
            self._comm.together(plan_skip)
            self._drop_step()

    def cancel_skips(self) -> None:
        """Cancel the calls of `skip_steps` whose steps are yet to come, including those in a loaded state."""
        self._drop_step()
        if self._planner is not None:
            self._planner.progress.cancel_skips(self._engine.global_steps)

    def save_checkpoint(
        self,
        dir: Location,
        *,
        tag: str | None = None,
        client_state: Mapping[str, Any] | None = None,
        keep: int | None = None,
        wait: bool = True,
        metadata: Mapping[str, Any] | None = None,
        also_keep_step: int | None = None,
        **engine_options: Any,
    ) -> None:
        """Save the engine, the data position and the random generators, all or nothing.

        Args:
            dir: A folder that all hosts share, or an fsspec URL. No other job can save there until `close`.
            tag: The checkpoint's name; by default `global_step` and the engine's step.
            client_state: Anything of your own, which `load_checkpoint` returns.
            keep: Afterwards, delete all but this many of this run's checkpoints that have default tags.
            wait: If false, return once the state is copied to host memory, and write it while training goes on.
                A save that is in flight is finished first.
            metadata: A little JSON of your own, which `Checkpoint.metadata` gives without an engine.
            also_keep_step: For as long as this checkpoint is kept, `keep` spares the one of that step too.
            **engine_options: `save_latest` and `exclude_frozen_parameters`, as in DeepSpeed.

        Raises:
            SaveError: Some rank couldn't write, or another job writes to the folder. The earlier checkpoints are
                unharmed. The failure of the last background save is raised too, after this save is made or begun.
        """
        keep = optional_whole_number("keep", keep, 1)
        labels = Labels.of(metadata, optional_whole_number("also_keep_step", also_keep_step, 0))
        with self._call("save_checkpoint()" if wait else "save_checkpoint(wait=False)"):
            files = checkpoint_files(self._comm, self._comm.together(self._own_state))
            options = SaveOptions(dir, tag, client_state, keep, wait, engine_options, labels)
            self._saver.save(self._engine, files, options)

    def wait_for_save(self) -> None:
        """Wait until no save is in flight.

        Raises:
            SaveError: The last background save has failed, and that hasn't been raised yet.
        """
        self._saver.wait()

    def weights_are_finite(self) -> bool:
        """Return True if all weights, buffers and optimizer state are finite.

        If they aren't, a save neither moves `latest` nor deletes any checkpoint.
        """
        own = self._engine.is_finite()
        with self._call("weights_are_finite()"):
            return bool(self._comm.agree(own, operator.and_))

    def load_checkpoint(
        self,
        dir: Location,
        *,
        tag: str | None = None,
        missing_ok: bool = False,
        on_mismatch: OnMismatch = "raise",
        **engine_options: Any,
    ) -> dict[str, Any] | None:
        """Load the engine, the data position and the random generators, on any layout.

        Args:
            dir: The folder or URL that was given to `save_checkpoint`.
            tag: The checkpoint's name. By default the latest; if that is damaged, the newest valid one, with a warning.
            missing_ok: Whether a folder without checkpoints means a new run.
            on_mismatch: What to do if the source has changed, as for `load_state_dict`.
            **engine_options: `load_module_strict`, `load_optimizer_states`, `load_lr_scheduler_states` and
                `load_module_only`, as in DeepSpeed; and `load_client_state`.

        Returns:
            The `client_state` of the saved stages that had this rank's layers, joined by key. None if there is no
            checkpoint.

        Raises:
            ResumeError: The run can't resume exactly. Nothing has then been changed.
        """
        with self._call("load_checkpoint()"):
            checkpoint = open_checkpoint(
                self._engine, dir, tag=tag, missing_ok=missing_ok, engine_options=engine_options
            )
            if checkpoint is None:
                return None
            with checkpoint:
                # The data first, since it can still refuse, and can then be put back.
                self._resume(checkpoint.data_state, checkpoint.shard_states, on_mismatch)
                return checkpoint.load_into_engine()

    def start_from(self, dir: Location, *, tag: str | None = None, with_optimizer: bool = False) -> None:
        """Load another run's weights, on any layout. The step, the scheduler, the data and the generators stay new.

        Args:
            dir: The other run's checkpoint folder or URL, as for `load_checkpoint`.
            tag: The checkpoint's name, as for `load_checkpoint`.
            with_optimizer: Whether to take the optimizer's state too, and with it its groups' settings. If either run
                has a scheduler, the learning rates stay this run's.

        Raises:
            ResumeError: The engine has trained already, or the checkpoint doesn't fit it.
        """
        with self._call("start_from()"):
            start_from(self._engine, dir, tag, with_optimizer)

    def close(self) -> None:
        """Finish a save in flight, and end all that `wrap` began: workers, threads, connections and signal handlers.

        Any rank may call it alone, and more than once. It raises what `wait_for_save` would.
        """
        self._is_closed = True
        self._pairs_are_for = None
        with self._connection:
            try:
                # First, so that a second signal can't end the process in mid-save.
                self._saver.close()
            finally:
                if self._close_reader is not None:
                    self._close_reader()
                self._stop_triggers.close()
                # Their transfers would keep gloo's group alive.
                self._sender = BatchSender(self._comm)
                self._pairs = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except SaveError:
            # The failed save has been logged, and mustn't hide the error that is ending the program.
            if kind is None:
                raise
