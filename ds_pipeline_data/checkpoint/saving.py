"""Saving a checkpoint on all ranks, all or nothing: prepare the folder, write, then commit."""

import dataclasses
import operator
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..engines.protocol import Engine
from ..errors import DataError
from . import folder, names
from .commit import Manifest, commit
from .index import OptimizerShare, SavedStage, index_to_json
from .writing import DataFiles, RankReport, StagingWriter, write_rank_files

__all__ = ["DataFiles", "save_checkpoint"]


def save_checkpoint(
    engine: Engine,
    data: DataFiles | None,
    dir: str | os.PathLike[str],
    *,
    tag: str | None,
    client_state: Mapping[str, Any] | None,
    keep: int | None,
    engine_options: Mapping[str, Any],
) -> None:
    """Save the engine, the data's state and the random generators. Every rank calls this.

    Args:
        engine: This rank's engine.
        data: The data's state on a reader, and None on the other ranks.
        dir: The folder of checkpoints, which all hosts share.
        tag: The checkpoint's name; by default "global_step<n>".
        client_state: Anything picklable that the user wants back on loading.
        keep: Afterwards, delete all but this many of the checkpoints that were saved without a tag.
        engine_options: `save_latest`, and further arguments for the engine's own `save_checkpoint`.

    Raises:
        DataError: On every rank, if it fails on any. Earlier checkpoints are then unharmed.
    """
    team = engine.team()
    leads = engine.layout.speaks
    root = Path(dir)
    name = _agree_on_name(engine, tag)
    if engine.uses_node_local_storage:
        raise DataError(
            "use_node_local_storage is set, but checkpoints need one folder that all hosts share. Unset it."
        )
    options = dict(engine_options)
    move_latest = options.pop("save_latest", True)
    staged = folder.staged_path(root, name)

    def prepare() -> None:
        if leads:
            folder.prepare(root, name)

    def write() -> RankReport:
        return write_rank_files(engine, data, staged, client_state, options)

    def finish(reports: list[RankReport]) -> None:
        if not leads:
            return
        assert data is not None, "the rank that leads is a reader"
        layout = engine.layout
        manifest = Manifest(
            step=data.step,
            layout={"stages": layout.stages, "replicas": layout.replicas, "tensor_ranks": layout.tensor_ranks},
            global_batch_size=engine.global_batch_size,
            named_by_us=tag is None,
            files=_check_and_index(staged, reports, layout.rank),
        )
        commit(root, name, manifest, move_latest=move_latest, keep=keep)

    doing = f"saving {root / name}"
    try:
        team.together(prepare, doing)
        own_report = team.together(write, doing)
        reports = team.gather([own_report], operator.add)
        team.together(lambda: finish(reports), doing)
    except DataError:
        if leads:
            folder.discard_staging(root)
        raise


def _agree_on_name(engine: Engine, tag: str | None) -> str:
    """The checkpoint's name, once it is known to be valid and the same on every rank."""
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    all_names = engine.team().agree({name}, set.union)
    if len(all_names) > 1:
        raise DataError(f"the ranks give different tags, {sorted(all_names)[:4]}. Pass the same one on every rank.")
    folder.check_tag(name)
    return name


def _check_and_index(staged: Path, reports: list[RankReport], rank: int) -> dict[str, int]:
    """Check that this rank sees all ranks' files, and add the index. Returns the size of every file."""
    sizes: dict[str, int] = {}
    for report in reports:
        sizes.update(report.sizes)
    problem = folder.missing_file(staged, sizes)
    if problem:
        raise DataError(f"seen from rank {rank}, {problem}. Save to a folder that all hosts share.")
    writer = StagingWriter(staged)
    writer.write_json(names.INDEX, index_to_json(_saved_stages(reports)))
    return sizes | writer.sizes


def _saved_stages(reports: list[RankReport]) -> list[SavedStage]:
    """Each stage as replica 0 describes it, with every replica's share of its optimizer."""
    shares_by_member: dict[int, dict[int, OptimizerShare]] = defaultdict(dict)
    for report in reports:
        if report.share is not None:
            shares_by_member[report.layout.member][report.layout.replica] = report.share
    return [
        dataclasses.replace(report.stage, shares=shares_by_member[report.layout.member])
        for report in reports
        if report.stage is not None
    ]
