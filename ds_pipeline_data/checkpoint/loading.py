"""Loading a checkpoint on any layout. Everything is checked on every rank before anything changes."""

import dataclasses
import math
import operator
import os
from collections.abc import Mapping
from typing import Any

from ..engines.accelerator import restore_generators
from ..engines.protocol import Engine
from ..engines.records import LoadOptions
from ..errors import DataError, ResumeError
from ..log import log
from ..ranks.layout import Layout
from ..state.json_values import decode
from . import names
from .files import read_json
from .folder import Checkpoint, find_checkpoint
from .reshard.plan import EnginePlan


def open_checkpoint(
    engine: Engine,
    dir: str | os.PathLike[str],
    *,
    tag: str | None,
    missing_ok: bool,
    engine_options: Mapping[str, Any],
) -> "OpenCheckpoint | None":
    """Choose a checkpoint, and check that every rank can load it. Every rank calls this. It changes nothing.

    Args:
        engine: This rank's engine.
        dir: The folder of checkpoints.
        tag: The checkpoint's name; by default the one that `find_checkpoint` chooses.
        missing_ok: Whether a folder without any checkpoint gives None, and not an error.
        engine_options: Any of the fields of `LoadOptions`.

    Raises:
        DataError: If an option is unknown.
        ResumeError: On every rank, if the checkpoint is missing or damaged, or doesn't fit the engine on any.

    Example:
        checkpoint = open_checkpoint(engine, "run", tag=None, missing_ok=False, engine_options={})
        ...  # Move the data to checkpoint.data_state. If that is refused, the engine is still untouched.
        client_state = checkpoint.load_into_engine()
    """
    options = _load_options(engine_options)
    team = engine.team()

    # One rank chooses, because the others may see a shared folder a moment earlier or later.
    def choose() -> Checkpoint | None:
        if not engine.layout.speaks:
            return None
        found = find_checkpoint(dir, None if tag is None else str(tag))
        if found is None and not missing_ok:
            raise ResumeError(
                f"{os.fspath(dir)} has no checkpoint. Check the path, or pass missing_ok=True for a new run."
            )
        return found

    checkpoint = team.agree(team.together(choose))
    if checkpoint is None:
        return None
    return team.together(lambda: OpenCheckpoint(engine, checkpoint, options), f"checking {checkpoint.path}")


def _load_options(engine_options: Mapping[str, Any]) -> LoadOptions:
    known = [field.name for field in dataclasses.fields(LoadOptions)]
    unknown = sorted(set(engine_options) - set(known))
    if unknown:
        raise DataError(f"load_checkpoint has no option {unknown}. Those that it takes for the engine are {known}.")
    return LoadOptions(**engine_options)


class OpenCheckpoint:
    """A checkpoint that this rank has found it can load. `open_checkpoint` makes one.

    Attributes:
        data_state: On a reader, the data state that all readers share. None on the other ranks.
        shard_states: On a reader, the `DataFiles.own_shards` of each saved reader that had any of the shards which
            fall to this one. Empty if the source isn't sharded, and on the other ranks.
    """

    def __init__(self, engine: Engine, checkpoint: Checkpoint, options: LoadOptions) -> None:
        if engine.optimizer is not None and engine.optimizer.has_lost_groups:
            raise ResumeError(
                "the last step failed inside the optimizer, and ZeRO has dropped all but one of its parameter groups, "
                "so this engine can't train again. Start the job again, and load the checkpoint there."
            )
        layout = engine.layout
        self._engine = engine
        self._checkpoint = checkpoint
        self._plan = EnginePlan(engine, checkpoint, options)

        # A rank's generators mean nothing to a rank in another place.
        self._generators: dict[str, Any] | None = None
        if self._plan.same_grid and not options.load_module_only:
            file = names.generators_file(replica=layout.replica, member=layout.member)
            self._generators = decode(read_json(checkpoint.path / file))

        self.data_state: dict[str, Any] | None = None
        self.shard_states: list[dict[str, Any]] = []
        if layout.reads:
            self.data_state = checkpoint.data_state()
            self.shard_states = _read_shard_states(checkpoint, layout)

    def load_into_engine(self) -> dict[str, Any]:
        """Load the weights, optimizer, scheduler, counters and generators. Every rank calls this.

        What a failed step has left in the engine is cleared first.

        Returns:
            The `client_state` that was saved.

        Raises:
            DataError: On every rank, if it fails on any. The engine may then be partly loaded.
        """
        team = self._engine.team()
        # The engine's own loading is collective, so all ranks use it or none does.
        by_engine = team.agree(self._plan.needs_engine_loader, operator.or_)
        repartitioned = team.agree(not self._plan.same_layers, operator.or_)
        team.together(lambda: self._load(by_engine), f"loading {self._checkpoint.path}")
        if self._engine.layout.speaks:
            self._log_what_changed(repartitioned)
        return dict(self._plan.client_state)

    def _load(self, by_engine: bool) -> None:
        self._engine.discard_failed_step()
        self._plan.apply(by_engine)
        if self._generators is not None:
            restore_generators(self._generators)

    def _log_what_changed(self, repartitioned: bool) -> None:
        """One line on how this job differs from the one that saved, and on what doesn't carry over for that."""
        changes = list(self._plan.changes)
        lost = []
        if repartitioned and self._plan.same_grid:
            changes.append("one partition of the layers to another")
        if repartitioned or not self._plan.same_grid:
            lost.append("dropout's random stream")
        saved_batch_size = self._checkpoint.manifest["global_batch_size"]
        if saved_batch_size != self._engine.global_batch_size:
            changes.append(f"a global batch of {saved_batch_size} to {self._engine.global_batch_size}")
            lost.append("the grouping of samples into steps")

        sentences = [f"Loaded {self._checkpoint.path}."]
        if changes:
            sentences.append(f"Moved from {', and from '.join(changes)}.")
        if lost:
            sentences.append(f"Not carried over: {' and '.join(lost)}.")
        log.info("%s", " ".join(sentences))


def _read_shard_states(checkpoint: Checkpoint, layout: Layout) -> list[dict[str, Any]]:
    """The files of those saved readers that may have had a shard of this reader's."""
    if names.reader_file(0) not in checkpoint.manifest["files"]:
        return []
    saved_replicas = checkpoint.layout["replicas"]
    # Shard s belongs to replica s % replicas. So its saved and its present owner are equal modulo this.
    stride = math.gcd(saved_replicas, layout.replicas)
    owners = range(layout.replica % stride, saved_replicas, stride)
    return [read_json(checkpoint.path / names.reader_file(replica)) for replica in owners]
