"""Saving a checkpoint on all ranks, all or nothing: prepare the folder, write, then commit."""

import dataclasses
import multiprocessing.util
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..distributed.collectives import Communicator
from ..distributed.faults import LostContactError
from ..engines.protocol import Engine
from ..errors import DataError, SaveError, explain
from ..log import log
from ..storage.checksums import FileSum
from ..storage.lease import Lease
from ..storage.locations import Location, identity, open_store
from ..storage.store import StorageError, Store
from . import commit, names
from .files import compact_json
from .folder import missing_file
from .index import OptimizerShare, SavedStage, index_to_json
from .lineage import Lineage, new_id
from .manifest import Labels, Manifest
from .snapshot import HostBuffers, Snapshot
from .writing import DataFiles, FileWriter, RankReport, StoreWriter, write_rank_files

__all__ = ["DataFiles", "SaveOptions", "Saver"]

_savers: "weakref.WeakKeyDictionary[Communicator, Saver]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of `PipelineData.save_checkpoint`."""

    dir: Location
    tag: str | None
    client_state: Mapping[str, Any] | None
    keep: int | None
    wait: bool
    engine_options: Mapping[str, Any]
    labels: Labels


@dataclass(frozen=True)
class _Save:
    """A save's data once the ranks' files are at hand. It holds no engine, which may be training by then."""

    root: Store
    tag: str
    named_by_us: bool
    keep: int | None
    move_latest: bool
    # Known only to readers.
    step: int | None
    global_batch_size: int
    model_settings: dict[str, Any]
    labels: Labels

    @property
    def doing(self) -> str:
        return f"saving {self.root.location}/{self.tag}"


@dataclass(frozen=True)
class _Written:
    """One rank's word to the rank that commits."""

    report: RankReport
    sums: dict[str, FileSum]


class Saver:
    """One rank's saves of one engine. At most one is in flight.

    Attributes:
        lineage: The engine's. Only the rank that commits keeps it up.
        folder: The identity of the folder that the last background save went to.
    """

    def __init__(self) -> None:
        self.lineage = Lineage()
        self.folder: str | None = None
        self._leases: dict[str, Lease] = {}
        self._buffers = HostBuffers()
        self._thread: threading.Thread | None = None
        self._join_at_exit: multiprocessing.util.Finalize[Any] | None = None
        # That of a background save, until it has been raised.
        self._error: SaveError | None = None

    @staticmethod
    def of(engine: Engine) -> "Saver":
        """Return the engine's one saver."""
        return _savers.setdefault(engine.communicator(), Saver())

    @property
    def has_failed(self) -> bool:
        """Whether a background save has failed, and `wait` has yet to say so. All ranks come to this soon."""
        return self._error is not None

    def save(self, engine: Engine, data: DataFiles | None, options: SaveOptions) -> None:
        """Save the engine, the data's state and the random generators. Every rank calls this.

        `data` is None on the ranks that don't read.

        Raises:
            SaveError: On every rank, if it fails on any, or if the last background save has failed.
            DataError: If an argument is wrong.
        """
        engine_options = dict(options.engine_options)
        save = _Save(
            root=engine.communicator().together(lambda: _anchored(open_store(options.dir))),
            tag=_agree_on_tag(engine, options.tag),
            named_by_us=options.tag is None,
            keep=options.keep,
            move_latest=engine_options.pop("save_latest", True),
            step=None if data is None else data.step,
            global_batch_size=engine.global_batch_size,
            model_settings=engine.model.settings,
            labels=options.labels,
        )
        if engine.uses_node_local_storage:
            raise DataError(
                "use_node_local_storage is set, but checkpoints need one folder that all hosts share. Unset it."
            )
        if engine.communicator().agree(engine.has_expert_layers, operator.or_):
            raise DataError(
                "the model has DeepSpeed's MoE layers, whose experts differ by replica, and save_checkpoint can't hold "
                "those. Use engine.save_checkpoint, with data.state_dict() in its client_state."
            )

        def write(writer: FileWriter) -> RankReport:
            return write_rank_files(engine, data, writer, options.client_state, engine_options)

        engine.communicator().together(lambda: Saver.finish_all_in(save.root))
        earlier_error = self._take_error_together(engine.communicator())
        try:
            if options.wait:
                self._store(engine.communicator(), save, write)
            else:
                self._begin_in_background(engine, save, write)
        except DataError as error:
            also = "" if earlier_error is None else f"\nThe save before it failed too: {earlier_error}"
            raise SaveError(f"{_as_save_error(error)}{also}") from error.__cause__
        # Only now, so that a failure costs no save but its own.
        if earlier_error is not None:
            outcome = "made" if options.wait else "begun"
            raise SaveError(f"{earlier_error} The save of {save.tag} has been {outcome} since.")

    def finish(self) -> None:
        """Return when this rank's part in any background save is over, whatever came of it."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if self._join_at_exit is not None:
            self._join_at_exit.cancel()

    @staticmethod
    def finish_all_in(root: Store) -> None:
        """`finish` all engines' saves to one folder. They share its lease, and would clear away each other's files."""
        for saver in list(_savers.values()):
            if saver.folder == identity(root):
                saver.finish()

    def wait_together(self, comm: Communicator) -> None:
        """`wait`, on every rank. All raise, even those that have had the error already."""
        error = self._take_error_together(comm)
        if error is not None:
            raise error

    def _take_error_together(self, comm: Communicator) -> SaveError | None:
        # Other ranks may take much longer over their part.
        comm.together(self.finish)
        own_text = None if self._error is None else str(self._error)
        self._error = None
        text = comm.agree(own_text, lambda one, other: one or other)
        return None if text is None else SaveError(text)

    def wait(self) -> None:
        """`finish`, and raise the `SaveError` of a background save that has failed. It needs no other rank."""
        self.finish()
        error = self._error
        self._error = None
        if error is not None:
            raise error

    def close(self) -> None:
        """`wait`, and give up the folders and the memory. Another save takes them again."""
        try:
            self.wait()
        finally:
            self._buffers.clear()
            while self._leases:
                _, lease = self._leases.popitem()
                lease.release()

    # In the background

    def _begin_in_background(self, engine: Engine, save: _Save, write: Callable[[FileWriter], RankReport]) -> None:
        comm = engine.communicator().background()
        snapshot = Snapshot(self._buffers)
        report = engine.communicator().together(lambda: write(snapshot), save.doing)

        def write_snapshot(writer: FileWriter) -> RankReport:
            snapshot.write_to(writer)
            return report

        self.folder = identity(save.root)
        # Not a daemon, so that a program which simply ends finishes its save.
        self._thread = threading.Thread(
            target=self._store_in_background, args=(comm, save, write_snapshot), name="ds_pipeline_data save"
        )
        self._thread.start()
        # A rank that is a multiprocessing child would give up its leases before it joined the thread.
        self._join_at_exit = multiprocessing.util.Finalize(None, self._thread.join, exitpriority=20)

    def _store_in_background(self, comm: Communicator, save: _Save, write: Callable[[FileWriter], RankReport]) -> None:
        try:
            with comm.call("a save in the background"):
                self._store(comm, save, write)
        except Exception as error:
            self._error = _as_save_error(error)
            if comm.topology.is_main_rank or isinstance(error, LostContactError):
                # The program may end without asking.
                log.error("A save in the background has failed: %s", self._error)

    # The steps of a save

    def _store(self, comm: Communicator, save: _Save, write: Callable[[FileWriter], RankReport]) -> None:
        leads = comm.topology.is_main_rank
        place = comm.agree(comm.together(lambda: self._prepare(save) if leads else None, save.doing))
        assert place is not None

        def write_own() -> _Written:
            writer = StoreWriter(save.root.child(place.folder_name))
            return _Written(write(writer), writer.sums)

        try:
            written = comm.gather([comm.together(write_own, save.doing)], operator.add)
            comm.together(lambda: self._commit(save, place, written) if leads else None, save.doing)
        except LostContactError:
            # Other ranks may be writing still, so the folder must stay marked as unfinished.
            raise
        except DataError:
            comm.together(lambda: self._discard(save) if leads else None)
            raise

    def _prepare(self, save: _Save) -> commit.Place:
        folder = identity(save.root)
        if folder not in self._leases:
            self._leases[folder] = Lease.acquire(save.root)
        self._leases[folder].confirm()
        return commit.prepare(save.root, save.tag, save.named_by_us, self.lineage)

    def _commit(self, save: _Save, place: commit.Place, written: list[_Written]) -> None:
        assert save.step is not None, "the rank that leads is a reader"
        reports = [rank.report for rank in written]
        topology = reports[0].topology
        manifest = Manifest(
            sequence=place.sequence,
            step=save.step,
            layout={"stages": topology.stages, "replicas": topology.replicas, "tensor_ranks": topology.tensor_ranks},
            global_batch_size=save.global_batch_size,
            tag=place.tag,
            named_by_us=save.named_by_us,
            finite=all(report.is_finite for report in reports),
            id=new_id(),
            run=self.lineage.run_in(identity(save.root)),
            ancestors=self.lineage.ancestors,
            files=_check_and_index(save.root.child(place.folder_name), written),
            model_settings=save.model_settings,
            labels=save.labels,
        )
        if not manifest.finite:
            _refuse_to_replace(save, place)
            log.warning(
                "The weights of %s aren't finite, so it doesn't become the latest, and nothing is deleted.", place.tag
            )
        self._leases[identity(save.root)].confirm()
        commit.commit(save.root, place, manifest, self.lineage, move_latest=save.move_latest and manifest.finite)
        try:
            commit.tidy(save.root, self.lineage, save.keep if manifest.finite else None, reports[0].scripts)
        except StorageError as error:
            log.warning("%s is saved, but the next save will have to tidy its folder: %s", place.tag, error)

    def _discard(self, save: _Save) -> None:
        try:
            self._leases[identity(save.root)].confirm()
        except DataError:
            # The folder is another job's by now, or out of reach.
            return
        commit.discard(save.root)


def _anchored(root: Store) -> Store:
    """Return the same folder, whatever the working directory becomes during a background save."""
    return open_store(root.location.absolute()) if isinstance(root.location, Path) else root


def _agree_on_tag(engine: Engine, tag: str | None) -> str:
    """Return the checkpoint's name, once it is known to be valid and the same on every rank."""
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    all_names = engine.communicator().agree({name}, set.union)
    if len(all_names) > 1:
        raise DataError(f"the ranks give different tags, {sorted(all_names)[:4]}. Pass the same one on every rank.")
    commit.check_tag(name)
    return name


def _refuse_to_replace(save: _Save, place: commit.Place) -> None:
    """Weights that aren't finite may be kept for a look at them, but never in the place of others."""
    if place.folder_name != place.tag:
        raise DataError(
            f"the weights aren't finite, and saving them would replace {save.root.location}/{place.tag}. Load an "
            "earlier checkpoint; or, to keep these weights, save them under a new tag."
        )


def _as_save_error(error: Exception) -> SaveError:
    return SaveError(f"{explain(error)} The earlier checkpoints are unharmed.")


def _check_and_index(folder: Store, written: list[_Written]) -> dict[str, FileSum]:
    """Check that this rank sees all ranks' files, and add the index. Returns all files."""
    sums: dict[str, FileSum] = {}
    for rank in written:
        sums.update(rank.sums)
    problem = missing_file(folder, {name: file.size for name, file in sums.items()})
    if problem:
        raise DataError(f"seen from this rank, {problem}. Save to a folder that all hosts share, or to object storage.")
    writer = StoreWriter(folder)
    writer.write_bytes(names.INDEX, compact_json(index_to_json(_saved_stages([rank.report for rank in written]))))
    return sums | writer.sums


def _saved_stages(reports: list[RankReport]) -> list[SavedStage]:
    """Return each stage as replica 0 describes it, with every replica's share of its optimizer."""
    shares_by_member: dict[int, dict[int, OptimizerShare]] = defaultdict(dict)
    for report in reports:
        if report.share is not None:
            shares_by_member[report.topology.member][report.topology.replica] = report.share
    return [
        dataclasses.replace(report.stage, shares=shares_by_member[report.topology.member])
        for report in reports
        if report.stage is not None
    ]
