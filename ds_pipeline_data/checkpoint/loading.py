"""Loading a checkpoint on any layout. Every rank verifies and checks all that it reads before anything changes."""

import dataclasses
import itertools
import math
import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from ..distributed.topology import Topology
from ..engines.protocol import Engine
from ..engines.records import LoadOptions
from ..errors import DataError, ResumeError
from ..log import log
from ..state.json_values import decode
from ..storage.locations import Location, check_writable, identity, open_store
from ..storage.store import Store
from . import names
from .files import CheckpointFiles, DamageError
from .folder import Checkpoint, choose_checkpoint, list_checkpoints
from .lineage import Lineage
from .reshard.plan import EnginePlan
from .saving import Saver

T = TypeVar("T")


def open_checkpoint(
    engine: Engine,
    dir: Location,
    *,
    tag: str | None,
    missing_ok: bool,
    engine_options: Mapping[str, Any],
    starts_run: bool = False,
) -> "OpenCheckpoint | None":
    """Choose a checkpoint, and check that every rank can load it. Every rank calls this. It changes nothing.

    Args:
        engine: This rank's engine.
        dir: The folder of checkpoints.
        tag: The checkpoint's name; by default the first valid one in the order of `find_checkpoint`.
        missing_ok: Whether a folder without any checkpoint gives None, and not an error.
        engine_options: Any of the fields of `LoadOptions`.
        starts_run: Whether the engine begins a run of its own from it, and doesn't go on with the one that saved.

    Raises:
        DataError: If an option is unknown.
        ResumeError: On every rank, if the checkpoint is missing or damaged, or doesn't fit the engine on any.

    Example:
        with open_checkpoint(engine, "run", tag=None, missing_ok=False, engine_options={}) as checkpoint:
            ...  # Move the data to checkpoint.data_state. If that is refused, the engine is still untouched.
            client_state = checkpoint.load_into_engine()
    """
    options = _load_options(engine_options)
    comm = engine.communicator()
    root = comm.together(lambda: open_store(dir))
    # A save in flight may be the very checkpoint that is wanted.
    comm.together(lambda: Saver.finish_all_in(root))
    # One to another folder still reads the engine's lineage, which loading changes.
    comm.together(Saver.of(engine).finish)
    # By path, what is wrong with the checkpoints that have been tried.
    damage: dict[str, str] = {}

    # One rank chooses, because the others may see a shared folder a moment earlier or later.
    def choose() -> Checkpoint | None:
        if not engine.topology.is_main_rank:
            return None
        name = None if tag is None else str(tag)
        found = choose_checkpoint(root, name, lambda other: damage.get(str(other.path)) or other.incompleteness())
        if found is None and not missing_ok:
            raise ResumeError(
                f"{root.location} has no checkpoint. Check the path, or pass missing_ok=True for a new run."
            )
        return found

    while True:
        checkpoint = comm.agree(comm.together(choose))
        if checkpoint is None:
            comm.together(lambda: _check_for_new_run(root, engine.topology))
            return None
        try:
            return _open_if_valid(engine, root, checkpoint, options, starts_run)
        except DamageError as error:
            damage[str(checkpoint.path)] = str(error)


def _check_for_new_run(root: Store, topology: Topology) -> None:
    """Check that a new run can save to the folder where it has looked, so that it fails now if it can't."""
    location = root.location
    if not isinstance(location, Path):
        # On every rank, since each host has its own credentials. A bucket that doesn't exist lists as empty, too.
        check_writable(root)
        return
    nearest = next(folder for folder in (location.absolute(), *location.absolute().parents) if folder.exists())
    if topology.is_main_rank and not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        log.warning("%s has no checkpoint, and none can be saved there: %s can't be written.", location, nearest)


def _open_if_valid(
    engine: Engine, root: Store, checkpoint: Checkpoint, options: LoadOptions, starts_run: bool
) -> "OpenCheckpoint":
    """Every rank verifies what it will read. If any finds damage, all raise the same `DamageError`."""
    comm = engine.communicator()
    files = checkpoint.files()

    def on_all_ranks(work: Callable[[], T]) -> T:
        def holding_damage() -> tuple[T | None, str | None]:
            try:
                return work(), None
            except DamageError as error:
                return None, str(error)

        result, own_damage = comm.together(holding_damage, f"checking {checkpoint.path}")
        damage = comm.agree(own_damage, lambda one, other: one or other)
        if damage is not None:
            raise DamageError(damage)
        return cast(T, result)

    try:
        opened = on_all_ranks(lambda: OpenCheckpoint(engine, root, checkpoint, files, options, starts_run))
        if options.load_optimizer_states and not options.load_module_only:
            # Damage to a file that this layout doesn't need is a sign of more. They are few, and shared out.
            read_somewhere: set[str] = comm.agree(files.verified, set.union)
            unread = sorted(set(files.names) - read_somewhere)
            on_all_ranks(lambda: files.verify_all(unread[engine.topology.rank :: engine.topology.world_size]))
        # The engine's own loading is collective, so all ranks use it or none does.
        opened.by_engine = comm.agree(opened.by_engine, operator.or_)
        if opened.by_engine:
            on_all_ranks(files.folder)
    except BaseException:
        files.close()
        raise
    return opened


def _load_options(engine_options: Mapping[str, Any]) -> LoadOptions:
    known = [field.name for field in dataclasses.fields(LoadOptions)]
    unknown = sorted(set(engine_options) - set(known))
    if unknown:
        raise DataError(f"load_checkpoint has no option {unknown}. Those that it takes for the engine are {known}.")
    return LoadOptions(**engine_options)


class OpenCheckpoint:
    """A checkpoint that this rank has found it can load. `open_checkpoint` makes one; leaving `with` closes it.

    Attributes:
        data_state: On a reader, the data state that all readers share. None on the other ranks.
        shard_states: On a reader, the `DataFiles.own_shards` of each saved reader that had any of the shards which
            fall to this one. Empty if the source isn't sharded, and on the other ranks.
        by_engine: Whether the optimizer's state can't be read by name, so that DeepSpeed must load it.
    """

    def __init__(
        self,
        engine: Engine,
        root: Store,
        checkpoint: Checkpoint,
        files: CheckpointFiles,
        options: LoadOptions,
        starts_run: bool,
    ) -> None:
        if engine.optimizer is not None and engine.optimizer.has_lost_groups:
            raise ResumeError(
                "the last step failed inside the optimizer, and ZeRO has dropped all but one of its parameter groups, "
                "so this engine can't train again. Start the job again, and load the checkpoint there."
            )
        topology = engine.topology
        self._engine = engine
        self._checkpoint = checkpoint
        self._files = files
        self._plan = EnginePlan(engine, checkpoint, files, options, starts_run)
        self._starts_run = starts_run
        self.by_engine = self._plan.needs_engine_loader
        # A new run descends from none of the other's checkpoints, so `keep` never deletes them.
        self._lineage = Lineage()
        if topology.is_main_rank and not starts_run:
            self._lineage = Lineage.after_loading(checkpoint, identity(root), lambda: list_checkpoints(root.location))

        # A rank's generators mean nothing to a rank in another place.
        self._generators: dict[str, Any] | None = None
        if self._plan.same_grid and not options.load_module_only and not starts_run:
            file = names.generators_file(replica=topology.replica, member=topology.member)
            self._generators = decode(files.read_json(file))

        self.data_state: dict[str, Any] | None = None
        self.shard_states: list[dict[str, Any]] = []
        if topology.is_reader:
            self.data_state = files.read_json(names.STATE)
            self.shard_states = _read_shard_states(checkpoint, files, topology)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def load_into_engine(self) -> dict[str, Any]:
        """Load the weights, optimizer, scheduler, counters and generators. Every rank calls this.

        What a failed step has left in the engine is cleared first.

        Returns:
            The `client_state` that was saved.

        Raises:
            DataError: On every rank, if it fails on any. The engine may then be partly loaded.
        """
        comm = self._engine.communicator()
        repartitioned = comm.agree(not self._plan.same_layers, operator.or_)
        comm.together(self._load, f"loading {self._checkpoint.path}")
        Saver.of(self._engine).lineage.become(self._lineage)
        if self._engine.topology.is_main_rank:
            self._log_what_changed(repartitioned)
        return dict(self._plan.client_state)

    def _load(self) -> None:
        self._engine.discard_failed_step()
        self._plan.apply(self.by_engine)
        if self._generators is not None:
            self._engine.restore_generators(self._generators)

    def _log_what_changed(self, repartitioned: bool) -> None:
        """Log one line on how this job differs from the one that saved, and on what is lost by that."""
        changes = list(self._plan.changes)
        lost = []
        if repartitioned and self._plan.same_grid:
            changes.append("one partition of the layers to another")
        if repartitioned or not self._plan.same_grid:
            lost.append("dropout's random stream")
        saved_layout = self._checkpoint.layout
        if saved_layout["replicas"] != self._engine.topology.replicas and _has_replicas_buffers(self._checkpoint):
            lost.append("the buffers of replicas other than the first")
        saved_batch_size = self._checkpoint.manifest["global_batch_size"]
        if saved_batch_size != self._engine.global_batch_size:
            changes.append(f"a global batch of {saved_batch_size} to {self._engine.global_batch_size}")
            lost.append("the grouping of samples into steps")

        sentences = [f"Loaded {self._checkpoint.path}."]
        if changes:
            sentences.append(f"Moved from {', and from '.join(changes)}.")
        if lost and not self._starts_run:
            sentences.append(f"Not carried over: {' and '.join(lost)}.")
        log.info("%s", " ".join(sentences))


def _has_replicas_buffers(checkpoint: Checkpoint) -> bool:
    """Return True if a later replica's buffers differed from replica 0's."""
    stages, replicas, tensor_ranks = (checkpoint.layout[key] for key in ("stages", "replicas", "tensor_ranks"))
    return any(
        names.buffers_file(stage=stage, tensor_rank=tensor_rank, replica=replica) in checkpoint.manifest["files"]
        for stage, tensor_rank, replica in itertools.product(range(stages), range(tensor_ranks), range(1, replicas))
    )


def _read_shard_states(checkpoint: Checkpoint, files: CheckpointFiles, topology: Topology) -> list[dict[str, Any]]:
    """Read the files of the saved readers that may have had one of this reader's shards."""
    if names.reader_file(0) not in checkpoint.manifest["files"]:
        return []
    saved_replicas = checkpoint.layout["replicas"]
    # Shard s belongs to replica s % replicas. So its saved and its present owner are equal modulo this.
    stride = math.gcd(saved_replicas, topology.replicas)
    owners = range(topology.replica % stride, saved_replicas, stride)
    return [files.read_json(names.reader_file(replica)) for replica in owners]
