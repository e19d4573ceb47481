"""Loading a checkpoint on any layout. Everything is checked on every rank before anything changes."""

import copy
import math
import os
from dataclasses import dataclass, fields
from typing import Any

from .. import upstream
from ..errors import DataError, ResumeError
from ..log import log
from ..ranks.layout import describe_layout
from ..ranks.team import Team
from ..sources.encoding import decode
from ..sources.protocol import State
from ..sources.sharded import joined
from .files import Pickled, read_json
from .folder import INDEX, Checkpoint, find_checkpoint
from .generators import restore_generators
from .index import SavedParts, precision_of, scheduler_name
from .live import live_optimizer, optimizer_name
from .optimizer_state import OptimizerPlan
from .saving import CLIENT_STATE, generators_file, reader_file
from .scheduler_state import SavedGroup, regrouped
from .weights import check_readable, load_weights, plan_weights


@dataclass(frozen=True)
class _Wanted:
    """The options of `engine.load_checkpoint`."""

    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False


def open_checkpoint(
    engine: Any, team: Team, dir: str | os.PathLike[str], tag: str | None, missing_ok: bool, options: dict[str, Any]
) -> "Loading | None":
    """Every rank calls this."""
    known = [field.name for field in fields(_Wanted)]
    if unknown := sorted(set(options) - set(known)):
        raise DataError(f"load_checkpoint has no option {unknown}. Those that it takes for the engine are {known}.")

    def choose() -> Checkpoint | None:
        if not team.layout.speaks:
            return None
        if (found := find_checkpoint(dir, None if tag is None else str(tag))) is None and not missing_ok:
            raise ResumeError(
                f"{os.fspath(dir)} has no checkpoint. Check the path, or pass missing_ok=True for a new run."
            )
        return found

    if (checkpoint := team.agree(team.together(choose))) is None:
        return None
    return team.together(lambda: Loading(engine, team, checkpoint, _Wanted(**options)), f"checking {checkpoint.path}")


class Loading:
    """A checkpoint that this rank has found it can load."""

    def __init__(self, engine: Any, team: Team, checkpoint: Checkpoint, wanted: _Wanted) -> None:
        self._engine, self._team, self._checkpoint, self._wanted = engine, team, checkpoint, wanted
        layout, self._path = team.layout, checkpoint.path
        if checkpoint.layout["tensor_ranks"] != layout.tensor_ranks:
            raise ResumeError(
                f"it was saved with a tensor-parallel degree of {checkpoint.layout['tensor_ranks']}, and this job has "
                f"{layout.tensor_ranks}. Only the model knows how its tensors are split: resume with the same degree."
            )
        self._saved = SavedParts(
            read_json(self._path / INDEX), layout.tensor_rank, upstream.local_layers(engine.module)
        )
        self._same_grid = (checkpoint.layout["stages"], checkpoint.layout["replicas"]) == (
            layout.stages,
            layout.replicas,
        )
        self._weights = plan_weights(engine.module, self._saved, wanted.load_module_strict)
        check_readable(self._path, self._weights)
        self._entries = self._entries_of(self._saved.nearest)
        self._generators = None
        if self._same_grid and not wanted.load_module_only:
            self._generators = decode(read_json(self._path / generators_file(layout.member, layout.replica)))
        self._optimizer: OptimizerPlan | None = None
        self._left_to_engine = False
        self._scheduler_state = None
        if engine.optimizer is not None and not wanted.load_module_only:
            self._plan_optimizer()
            if engine.lr_scheduler is not None and wanted.load_lr_scheduler_states:
                self._plan_scheduler()

    def _entries_of(self, part: dict[str, Any]) -> dict[str, Any]:
        contents = Pickled(self._path / part["file"]).contents
        names = ("global_steps", "global_samples", "skipped_steps", "lr_scheduler", CLIENT_STATE)
        return copy.deepcopy({name: contents[name] for name in names})

    def _plan_optimizer(self) -> None:
        engine, part, state = self._engine, self._saved.nearest, self._wanted.load_optimizer_states
        if state and part["optimizer"] != optimizer_name(engine):
            raise ResumeError(
                f"it was saved with the optimizer {part['optimizer']}, and this engine has {optimizer_name(engine)}. "
                "Use the same one, or pass load_optimizer_states=False to start the optimizer afresh."
            )
        if (live := live_optimizer(engine)) is not None and part["groups"] is not None:
            self._optimizer = OptimizerPlan(engine, live, self._saved, self._path, self._team.layout.replica, state)
        elif state and (self._changes() or not self._saved.same_layers):
            raise ResumeError(
                f"the state of {type(engine.optimizer).__name__} over {optimizer_name(engine)} can't be laid out by "
                "parameter name, as with fp16 without ZeRO, elastic_checkpoint, experts, or parameters outside the "
                "stage. Resume on the layout that saved it, or pass load_optimizer_states=False."
            )
        else:
            self._left_to_engine = state

    def _plan_scheduler(self) -> None:
        engine, name = self._engine, self._saved.nearest["scheduler"]
        if name != scheduler_name(engine):
            raise ResumeError(
                f"it was saved with the scheduler {name}, and this engine has {scheduler_name(engine)}. "
                "Use the same one, or pass load_lr_scheduler_states=False."
            )
        self._scheduler_state = self._entries["lr_scheduler"]
        if self._optimizer is not None:
            groups = [
                origin
                and SavedGroup(self._entries_of(origin.part)["lr_scheduler"], origin.group, len(origin.part["groups"]))
                for origin in self._optimizer.origins
            ]
            self._scheduler_state = regrouped(engine.lr_scheduler.state_dict(), groups, self._scheduler_state)

    def data_state(self) -> State:
        """The shared state, and the shards that fall to this reader."""
        state, layout = self._checkpoint.data_state(), self._team.layout
        if reader_file(0) in self._checkpoint.manifest["files"]:
            before = self._checkpoint.layout["replicas"]
            stride = math.gcd(before, layout.replicas)
            for replica in range(layout.replica % stride, before, stride):
                state["source"] = joined(state["source"], read_json(self._path / reader_file(replica)))
        return state

    def load_engine(self) -> dict[str, Any]:
        """Every rank calls this. Returns the user's `client_state`."""
        team = self._team
        # DeepSpeed's own loading is collective, so all ranks use it or none does.
        by_engine, recut = team.agree(
            (self._left_to_engine, not self._saved.same_layers), lambda a, b: (a[0] or b[0], a[1] or b[1])
        )
        team.together(lambda: self._load(by_engine), f"loading {self._path}")
        if team.layout.speaks:
            self._report(recut)
        return dict(self._entries[CLIENT_STATE])

    def _load(self, by_engine: bool) -> None:
        engine = self._engine
        if by_engine:
            engine.load_checkpoint(str(self._path.parent), self._path.name, **vars(self._wanted))
        load_weights(engine.module, self._path, self._weights)
        if not by_engine:
            self._load_optimizer()
        if self._wanted.load_module_only:
            return
        for counter in ("global_steps", "global_samples", "skipped_steps"):
            setattr(engine, counter, self._entries[counter])
        engine.module.micro_offset = self._saved.nearest["micro_offset"]
        if self._generators is not None:
            restore_generators(self._generators)

    def _load_optimizer(self) -> None:
        engine = self._engine
        if hasattr(engine.optimizer, "refresh_fp32_params"):
            engine.optimizer.refresh_fp32_params()
        if self._optimizer is not None:
            self._optimizer.load_masters()
            if self._wanted.load_optimizer_states:
                self._optimizer.load_state()
        if self._scheduler_state is not None:
            engine.lr_scheduler.load_state_dict(self._scheduler_state)

    def _changes(self) -> list[str]:
        engine, part = self._engine, self._saved.nearest
        pairs = [
            (describe_layout(**self._checkpoint.layout), str(self._team.layout)),
            (f"ZeRO-{part['zero']}", f"ZeRO-{int(engine.zero_optimization_stage())}"),
            (part["precision"], precision_of(engine)),
        ]
        return [f"{before} to {now}" for before, now in pairs if before != now]

    def _report(self, recut: bool) -> None:
        changes, lost = self._changes(), []
        if recut and self._same_grid:
            changes.append("one partition of the layers to another")
        if recut or not self._same_grid:
            lost.append("dropout's random stream")
        if (before := self._checkpoint.manifest["global_batch_size"]) != (now := self._engine.train_batch_size()):
            changes.append(f"a global batch of {before} to {now}")
            lost.append("the grouping of samples into steps")
        moved = f" Moved from {', and from '.join(changes)}." if changes else ""
        log.info("Loaded %s.%s%s", self._path, moved, f" Not carried over: {' and '.join(lost)}." if lost else "")
