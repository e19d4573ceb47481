"""Loading the whole of one rank's engine: weights, optimizer, scheduler and counters."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ...distributed.topology import describe_layout
from ...engines.protocol import Engine, Scheduler, StageOptimizer
from ...engines.records import Counters, LoadOptions, OptimizerLayout
from ...errors import Conflict, ResumeError
from ...log import log
from ...migration.checkpoint import predates_checksums, warn_of_drift, warn_of_unscaled_gradients
from ..files import CheckpointFiles
from ..folder import Checkpoint
from ..index import SavedStage, read_index
from .client_state import join_client_states
from .deepspeed_files import OptimizerFiles, StageEntries
from .groups import SavedGroup, scheduled_groups
from .optimizer import OptimizerPlan
from .rates import set_rates, settings_of
from .scheduler import GroupSchedule, regroup
from .shared_state import saved_attributes
from .stages import SavedStages
from .tied_copies import copy_distances
from .weights import WeightsPlan


class EnginePlan:
    """The plan for loading this rank's engine. Making one changes nothing, and needs no other rank.

    With `starts_run`, the checkpoint is another run's, whose schedule and other replicas mean nothing to this one.

    Attributes:
        same_grid: Whether the job has as many stages and replicas as the one that saved.
        same_layers: Whether a saved stage had exactly this rank's layers.
        changes: How grid, ZeRO stage and precision differ from the saved ones, each as "<saved> to <live>".
        needs_engine_loader: Whether the optimizer's state can't be read by name, so that the engine must load it.
        client_state: What the user saved with the stages that had this rank's layers.

    Raises:
        ResumeError: If the checkpoint doesn't fit the engine, or a file can't be read.
    """

    def __init__(
        self, engine: Engine, checkpoint: Checkpoint, files: CheckpointFiles, options: LoadOptions, starts_run: bool
    ) -> None:
        _check_tensor_ranks(engine, checkpoint)
        if options.load_module_strict:
            _check_model_settings(engine, checkpoint)
        topology = engine.topology
        self._engine = engine
        self._checkpoint = checkpoint
        self._files = files
        self._options = options
        self._saved = SavedStages(read_index(self._files), topology.tensor_rank, engine.model)
        # Other replicas than those that saved all take the buffers of replica 0.
        replica = topology.replica if checkpoint.layout["replicas"] == topology.replicas and not starts_run else 0
        self._weights = WeightsPlan(engine.model, self._saved, self._files, options.load_module_strict, replica)
        self._entries = StageEntries.read(self._files, self._saved.nearest)

        saved_grid = checkpoint.layout
        self.same_grid = saved_grid["stages"] == topology.stages and saved_grid["replicas"] == topology.replicas
        self.same_layers = self._saved.same_layers
        self.changes = _changes(engine, checkpoint, self._saved.nearest)
        self.client_state = self._read_client_state() if options.load_client_state else {}

        self.needs_engine_loader = False
        self._optimizer: OptimizerPlan | None = None
        self._scheduler_state: dict[str, Any] | None = None
        self._attributes: dict[str, Any] | None = None
        # For each parameter group, what to give `set_rates`. None if loading the optimizer sees to them.
        self._rates: list[dict[str, Any]] | None = None
        if engine.optimizer is not None and not options.load_module_only:
            self._plan_optimizer_and_scheduler(engine.optimizer, starts_run)
        self._check_weights_and_read_state()

    def _plan_optimizer_and_scheduler(self, optimizer: StageOptimizer, starts_run: bool) -> None:
        options = self._options
        live = optimizer.layout()
        files = OptimizerFiles(self._files)
        stages = self._stages_that_trained(live)
        is_placeholder = live is not None and not live.groups
        if not is_placeholder:
            self._optimizer = self._plan_optimizer(optimizer, live, stages, files)
        if not is_placeholder and options.load_optimizer_states:
            self.needs_engine_loader = self._optimizer is None
            saved_replicas = self._checkpoint.layout["replicas"]
            self._attributes = saved_attributes(self._engine, self._saved, self._files, saved_replicas)

        # None if the optimizer's groups can't be matched to saved ones.
        groups = None
        if live is not None and (is_placeholder or self._optimizer is not None):
            groups = scheduled_groups(live, self._saved)
        scheduler = self._engine.scheduler
        if scheduler is not None and options.load_lr_scheduler_states:
            self._scheduler_state = self._plan_scheduler(scheduler, stages[0], groups, is_placeholder)
        had_scheduler = any(stage.scheduler_name is not None for stage in self._saved.all)
        if self._scheduler_state is None and (scheduler is not None or (starts_run and had_scheduler)):
            self._rates = [settings_of(group) for group in optimizer.param_groups]
        elif groups is not None and (self._scheduler_state is not None or options.load_optimizer_states):
            self._rates = [{} if group is None else _saved_settings(group, files) for group in groups]
        files.check_readable()

    def _read_client_state(self) -> dict[str, Any]:
        nearest, *others = self._saved.overlapping
        by_stage = {nearest.stage: self._entries.client_state}
        by_stage |= {stage.stage: StageEntries.read(self._files, stage).client_state for stage in others}
        return dict(join_client_states(by_stage))

    def _stages_that_trained(self, live: OptimizerLayout | None) -> list[SavedStage]:
        """Return the saved stages whose optimizers this rank's continues. A placeholder isn't one."""
        names = [] if live is None else [name for group in live.groups for name in group]
        stages = [stage for stage in self._saved.holding_any(names) if stage.groups != []]
        return stages or [self._saved.nearest]

    def _check_weights_and_read_state(self) -> None:
        """Side by side, because the first mostly waits for the storage, and the second for the processor."""
        with ThreadPoolExecutor(max_workers=1) as executor:
            checking = executor.submit(self._weights.check_readable)
            if self._optimizer is not None:
                self._optimizer.read_state_early()
            checking.result()

    def _plan_optimizer(
        self, optimizer: StageOptimizer, live: OptimizerLayout | None, stages: list[SavedStage], files: OptimizerFiles
    ) -> OptimizerPlan | None:
        """Plan the optimizer's load. Return None if the saved or the live one can't be laid out by name."""
        with_state = self._options.load_optimizer_states
        for stage in stages:
            if with_state and stage.optimizer_name != optimizer.name:
                raise ResumeError(
                    f"it was saved with the optimizer {stage.optimizer_name}, and this engine has {optimizer.name}. "
                    "Use the same one, or pass load_optimizer_states=False to start the optimizer afresh.",
                    Conflict.OPTIMIZER,
                )
        if live is not None and all(stage.groups is not None for stage in stages):
            return OptimizerPlan(self._engine, live, self._saved, files, with_state)
        if with_state and (self.changes or not self.same_layers):
            raise ResumeError(
                f"the state of {optimizer.wrapper_name} over {optimizer.name} can't be laid out by "
                "parameter name, as with fp16 without ZeRO, elastic_checkpoint, a state_dict of its own "
                "making, or parameters outside the stage. Resume on the layout that saved it, or pass "
                "load_optimizer_states=False.",
                Conflict.OPTIMIZER,
            )
        return None

    def _plan_scheduler(
        self, scheduler: Scheduler, stage: SavedStage, groups: list[SavedGroup | None] | None, is_placeholder: bool
    ) -> dict[str, Any] | None:
        """Return the state to give the scheduler, which continues that of `stage`, for these groups."""
        if stage.scheduler_name != self._engine.scheduler_name:
            if is_placeholder:
                # It schedules nothing, so it is no reason to refuse.
                return None
            raise ResumeError(
                f"it was saved with the scheduler {stage.scheduler_name}, and this engine has "
                f"{self._engine.scheduler_name}. Use the same one, or pass load_lr_scheduler_states=False."
            )
        state = self._entries.scheduler_state
        if stage is not self._saved.nearest:
            state = StageEntries.read(self._files, stage).scheduler_state
        if groups is None:
            return state
        return regroup(state, scheduler.state_dict(), [self._schedule_of(group) for group in groups])

    def _schedule_of(self, group: SavedGroup | None) -> GroupSchedule | None:
        if group is None or group.stage.scheduler_name != self._engine.scheduler_name:
            return None
        state = StageEntries.read(self._files, group.stage).scheduler_state
        return GroupSchedule(state, group.number, group_count=len(group.stage.groups or []))

    def apply(self, by_engine: bool) -> None:
        """Load the engine.

        Args:
            by_engine: Whether any rank `needs_engine_loader`. If so, this is collective.
        """
        if by_engine:
            # The engine's loader can't resize a buffer.
            self._weights.load_shared_weights()
            # The engine's loader would miss the frozen weights. The plan has checked all names already.
            is_strict = self._options.load_module_strict and not self._weights.lacks_frozen
            self._engine.load(self._files.folder(), dataclasses.replace(self._options, load_module_strict=is_strict))
        # After the engine's loader too, which knows nothing of the tensors that it left out.
        self._weights.apply()
        if not by_engine:
            self._load_optimizer_and_scheduler()
        if self._engine.optimizer is not None and self._attributes is not None:
            self._engine.optimizer.load_attributes(self._attributes)
        if not self._options.load_module_only:
            self._set_rates()
            self._load_gradient_scaler()
            self._engine.restore_counters(self._counters())
        if self._weights.merged and self._engine.topology.replica == 0:
            log.warning(
                "The saved stages had different values of %s, which tied_weight_attr doesn't name. They share one "
                "module on this layout, which has the first stage's.",
                ", ".join(self._weights.merged),
            )
        if self._engine.topology.is_main_rank and predates_checksums(self._checkpoint.manifest):
            self._warn_of_unpatched_training()

    def _warn_of_unpatched_training(self) -> None:
        path, stage = self._checkpoint.path, self._saved.nearest
        for found in copy_distances(self._files, self._saved.all, self._engine.model.tied_names()):
            warn_of_drift(path, *found)
        if self._options.load_optimizer_states and not self._options.load_module_only:
            warn_of_unscaled_gradients(path, stage.precision, stage.zero_stage)

    def _load_optimizer_and_scheduler(self) -> None:
        # Even if only the module is loaded, or the next step would overwrite its weights with the old masters.
        if self._engine.optimizer is not None:
            self._engine.optimizer.refresh_masters()
        if self._optimizer is not None:
            self._optimizer.apply()
        if self._engine.scheduler is not None and self._scheduler_state is not None:
            self._engine.scheduler.load_state_dict(self._scheduler_state)

    def _set_rates(self) -> None:
        optimizer, scheduler = self._engine.optimizer, self._engine.scheduler
        rates = self._rates
        if rates is None and self._scheduler_state is not None and not self._options.load_optimizer_states:
            # The saved groups can't be read, but torch's schedulers remember the rates that they set.
            if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
                rates = [{"lr": rate} for rate in scheduler.get_last_lr()]
        if optimizer is not None and rates is not None:
            for group, source in zip(optimizer.param_groups, rates, strict=False):
                set_rates(group, source)

    def _load_gradient_scaler(self) -> None:
        scaler, state = self._engine.gradient_scaler, self._entries.gradient_scaler_state
        if scaler is not None and state and self._options.load_optimizer_states:
            scaler.load_state_dict(state)

    def _counters(self) -> Counters:
        return Counters(
            global_steps=self._entries.global_steps,
            global_samples=self._entries.global_samples,
            skipped_steps=self._entries.skipped_steps,
            forward_passes=self._saved.nearest.forward_passes,
        )


def _saved_settings(group: SavedGroup, files: OptimizerFiles) -> dict[str, Any]:
    return files.any_of(group.stage).group_settings(group.number)


def _check_tensor_ranks(engine: Engine, checkpoint: Checkpoint) -> None:
    saved = checkpoint.layout["tensor_ranks"]
    live = engine.topology.tensor_ranks
    if saved != live:
        raise ResumeError(
            f"it was saved with a tensor-parallel degree of {saved}, and this job has {live}. "
            "Only the model knows how its tensors are split: resume with the same degree."
        )


def _check_model_settings(engine: Engine, checkpoint: Checkpoint) -> None:
    """Refuse weights that would mean something else in this model, which no name or shape shows."""
    live = engine.model.settings
    for name, saved in checkpoint.model_settings.items():
        if name in live and live[name] != saved:
            raise ResumeError(
                f"its weights were trained with {name}={saved!r}, and this model has {live[name]!r}. Build the model "
                "as it was, or pass load_module_strict=False.",
                Conflict.MODEL,
            )


def _changes(engine: Engine, checkpoint: Checkpoint, stage: SavedStage) -> list[str]:
    saved = [describe_layout(**checkpoint.layout), f"ZeRO-{stage.zero_stage}", stage.precision]
    live = [str(engine.topology), f"ZeRO-{engine.zero_stage}", engine.precision]
    return [f"{before} to {after}" for before, after in zip(saved, live, strict=True) if before != after]
