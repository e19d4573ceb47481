"""Keeping a run on the row versions that it began with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..corpus import CorpusSpec
from ..corpus.spec import ROW_VERSION
from ..state.codec import decode_state
from ..state.lookup import row_versions
from ..state.records import MixtureState, ShardedState
from .schema import Config

# Each corpus's row version, by its key in the config.
Versions = dict[str, int]


def named_specs(config: Config) -> Iterator[tuple[str, CorpusSpec]]:
    """Each corpus of a config, with its key there."""
    for name, source in config.data.sources.items():
        if source.factory is None:
            yield f"data.sources.{name}", source
    for name, evaluation_set in config.eval.sets.items():
        if evaluation_set.factory is None:
            yield f"eval.sets.{name}", evaluation_set


@dataclass(frozen=True)
class VersionHistory:
    """The row versions that a run has had. A checkpoint from before a change of version is still of the older one.

    Attributes:
        present: Those since the last change.
        earlier: For each change, oldest first: the last step before it, and the versions until then.
    """

    present: Versions
    earlier: list[tuple[int, Versions]]

    @staticmethod
    def from_origin(origin: dict[str, Any], saved: Config) -> "VersionHistory":
        """From a run's origin.json and its config. The first release recorded no versions, and had only one."""
        first = {key: 1 for key, spec in named_specs(saved) if spec.fits_first_version}
        earlier = [(step, versions) for step, versions in origin.get("earlier_row_versions", [])]
        return VersionHistory(origin.get("row_versions", first), earlier)

    def for_origin(self) -> dict[str, Any]:
        """The entries of origin.json."""
        return {"row_versions": self.present, "earlier_row_versions": self.earlier}

    def at(self, step: int | None) -> Versions:
        """Those of a step and of its checkpoint; with None, the present ones."""
        for last_step, versions in self.earlier:
            if step is not None and step <= last_step:
                return versions
        return self.present

    def going_on(self, step: int, config: Config) -> "VersionHistory":
        """The history of a run that goes on after `step` with this config. What came later is forgotten."""
        before = self.at(step)
        now = {key: spec.row_version or ROW_VERSION for key, spec in named_specs(config)}
        earlier = [change for change in self.earlier if change[0] < step]
        if any(before.get(key, version) != version for key, version in now.items()):
            earlier.append((step, before))
        # A corpus that has been left out may come back.
        return VersionHistory({**before, **now}, earlier)


def versions_in_state(state: dict[str, Any], config: Config) -> Versions:
    """Those that a checkpoint's data state shows, which has no evaluation sets, and may lack a stream's shards."""
    source = decode_state(state).source
    parts = source.parts if isinstance(source, MixtureState) else {next(iter(config.data.sources)): source}
    versions = {}
    for name, part in parts.items():
        for leaf in part.shards.values() if isinstance(part, ShardedState) else [part]:
            versions[f"data.sources.{name}"] = min(row_versions(leaf), default=1)
    return versions


def keep_row_versions(config: Config, saved: Config, versions: Versions) -> None:
    """Set the version of each corpus that a run has been reading, unless `config` chooses one.

    Args:
        config: The settings to go on with.
        saved: Those that the run last had.
        versions: Those of the checkpoint that it goes on from.
    """
    specs = dict(named_specs(config))
    renamed = {tuple(spec.paths): versions.get(key) for key, spec in named_specs(saved) if key not in specs}
    for key, spec in specs.items():
        version = versions.get(key)
        if version is None and spec.fits_first_version:
            version = renamed.get(tuple(spec.paths))
        if spec.row_version is None and version not in (None, ROW_VERSION):
            spec.row_version = version
            spec.check(f"{key}.")
