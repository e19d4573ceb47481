"""Keeping a run on the row versions that it began with."""

from collections.abc import Iterator
from typing import Any

from ..corpus import CorpusSpec
from ..corpus.spec import ROW_VERSION
from .schema import Config


def named_specs(config: Config) -> Iterator[tuple[str, CorpusSpec]]:
    """Each corpus of a config, with its key there."""
    for name, source in config.data.sources.items():
        yield f"data.sources.{name}", source
    for name, evaluation_set in config.eval.sets.items():
        yield f"eval.sets.{name}", evaluation_set


def row_versions(config: Config) -> dict[str, int]:
    """What a run that has this config records, by each corpus's key."""
    return {key: spec.row_version or ROW_VERSION for key, spec in named_specs(config)}


def keep_row_versions(config: Config, saved: Config, origin: dict[str, Any]) -> None:
    """Set the version of each corpus that a run has been reading, unless `config` chooses one.

    Args:
        config: The settings to go on with.
        saved: Those that the run last had.
        origin: What it recorded beside them. The first release recorded no versions, and had only one.
    """
    recorded = origin.get("row_versions") or {key: 1 for key, _ in named_specs(saved)}
    by_paths = {tuple(spec.paths): recorded.get(key, ROW_VERSION) for key, spec in named_specs(saved)}
    for key, spec in named_specs(config):
        # A corpus may have been given another name.
        version = recorded.get(key) or by_paths.get(tuple(spec.paths), ROW_VERSION)
        if spec.row_version is None and version != ROW_VERSION:
            spec.row_version = version
            spec.check(f"{key}.")
