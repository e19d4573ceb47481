"""Saving a checkpoint on all ranks, all or nothing."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from .. import upstream
from ..errors import DataError
from ..ranks.team import Team
from ..sources.encoding import encode
from ..sources.protocol import State
from ..sources.sharded import without_shards
from . import folder
from .files import sync
from .generators import capture_generators
from .index import Index, extras_file, merge_indexes, own_index

CLIENT_STATE = "ds_pipeline_data_client_state"
# A user's key of one of these names would overwrite the engine's entry, so it is kept only in our own.
_ENGINE_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler "
    "data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples dp_world_size "
    "mp_world_size ds_config ds_version num_experts universal_checkpoint_info checkpoint_parallel_dimensions".split()
)


def reader_file(replica: int) -> str:
    return f"{folder.OURS}/reader-{replica}.json"


def generators_file(member: int, replica: int) -> str:
    return f"{folder.OURS}/generators-{replica}.{member}.json"


class _Writer:
    """Stands in for the engine's checkpoint writer: syncs each file, notes its size, and holds back errors."""

    def __init__(self, staged: Path) -> None:
        self._staged = staged
        self.sizes: dict[str, int] = {}
        self.error: Exception | None = None

    def attempt(self, write: Callable[..., Any], *arguments: Any) -> None:
        try:
            if self.error is None:
                write(*arguments)
        except Exception as error:
            self.error = error

    def write(self, name: str, write: Callable[[Path], object]) -> None:
        path = self._staged / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
            sync(path)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise DataError(
                f"{path} could not be written ({cause}). The earlier checkpoints are unharmed. Free some space or "
                "mend the folder's permissions, and save again."
            ) from error
        self.sizes[name] = path.stat().st_size

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, lambda path: path.write_text(json.dumps(value, separators=(",", ":"))))

    # What the engine calls

    def save(self, state_dict: Any, path: str) -> None:
        def write(target: Path) -> None:
            # Through a Python file, which tells a full disk by its name.
            with target.open("wb") as file:
                torch.save(state_dict, file)

        self.attempt(self.write, os.path.relpath(path, self._staged), write)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self.attempt(lambda: os.makedirs(path, exist_ok=True))

    def create(self, info: Any) -> None:
        pass

    def commit(self, info: Any) -> bool:
        return True

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return True


def save_checkpoint(
    engine: Any,
    team: Team,
    state: State | None,
    dir: str | os.PathLike[str],
    tag: str | None,
    client_state: Mapping[str, Any] | None,
    keep: int | None,
    engine_options: dict[str, Any],
) -> None:
    """Every rank calls this; `state` is None on those that don't read."""
    layout, root = team.layout, Path(dir)
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    if len(names := team.agree({name}, set.union)) > 1:
        raise DataError(f"the ranks give different tags, {sorted(names)[:4]}. Pass the same one on every rank.")
    folder.check_tag(name)
    if engine.use_node_local_storage():
        raise DataError(
            "use_node_local_storage is set, but checkpoints need one folder that all hosts share. Unset it."
        )
    options = dict(engine_options)
    move_latest = options.pop("save_latest", True)
    writer = _Writer(root / folder.STAGING / name)

    def write() -> Index:
        users = dict(client_state or {})
        stored = {**{key: value for key, value in users.items() if key not in _ENGINE_KEYS}, CLIENT_STATE: users}
        with upstream.saving_through(engine, writer):
            engine.save_checkpoint(str(root / folder.STAGING), name, stored, save_latest=False, **options)
        if writer.error is not None:
            raise writer.error
        return _write_our_files(engine, team, writer, state, options.get("exclude_frozen_parameters", False))

    def publish() -> None:
        if state is None or not layout.speaks:
            return
        if problem := folder.missing_file(root / folder.STAGING / name, sizes):
            raise DataError(f"seen from rank {layout.rank}, {problem}. Save to a folder that all hosts share.")
        writer.write_json(folder.INDEX, index)
        shape = {"stages": layout.stages, "replicas": layout.replicas, "tensor_ranks": layout.tensor_ranks}
        manifest = {"step": state["step"], "layout": shape, "global_batch_size": engine.train_batch_size()}
        manifest.update(named_by_us=tag is None, files={**sizes, **writer.sizes})
        folder.publish(root, name, manifest, move_latest=move_latest, keep=keep)

    doing = f"saving {root / name}"
    try:
        team.together(lambda: folder.prepare(root, name) if layout.speaks else None, doing)
        own = team.together(write, doing)
        index, sizes = team.gather((own, writer.sizes), lambda a, b: (merge_indexes(a[0], b[0]), {**a[1], **b[1]}))
        team.together(publish, doing)
    except DataError:
        if layout.speaks:
            folder.discard_staging(root)
        raise


def _write_our_files(engine: Any, team: Team, writer: _Writer, state: State | None, exclude_frozen: bool) -> Index:
    layout = team.layout
    index, left_out = own_index(engine, layout, exclude_frozen)
    if left_out:
        writer.write(extras_file(next(iter(index))), lambda path: safetensors.torch.save_file(left_out, path))
    writer.write_json(generators_file(layout.member, layout.replica), encode(capture_generators()))
    if state is not None:
        shared = without_shards(state["source"])
        if shared != state["source"]:
            writer.write_json(reader_file(layout.replica), state["source"])
        if layout.speaks:
            writer.write_json(folder.STATE, {**state, "source": shared})
    return index
