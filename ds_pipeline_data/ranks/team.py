"""Agreement among all ranks: within each pipeline, then along a tree of readers. No group grows with the job."""

import operator
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .. import upstream
from ..errors import DataError
from ..log import log
from .channel import Channel
from .faults import Fault, first_fault
from .layout import Layout, children_of, parent_of

T = TypeVar("T")
Merge = Callable[[T, T], T]

# The reader's number in its pipeline's channel, and a parent's in the channel that it shares with its children.
READER = 0
_PARENT = 0

_CONNECT = timedelta(seconds=25)
_LEAST_PATIENCE_MINUTES = 30
# How often the ranks tell each other that they are alive, during `Team.together`.
_HEARTBEAT_SECONDS = 5.0
# How long a rank's work may go on after another rank has died.
_GRACE_SECONDS = 5.0


class Needs(NamedTuple):
    """Which halves of a micro-batch the engine takes on one rank."""

    inputs: bool
    labels: bool

    @property
    def takes_data(self) -> bool:
        return self.inputs or self.labels


class _Heartbeat(NamedTuple):
    """Whether some ranks have all finished their work, and the first fault among them so far."""

    finished: bool
    fault: Fault | None

    def merge(self, other: "_Heartbeat") -> "_Heartbeat":
        return _Heartbeat(self.finished and other.finished, first_fault(self.fault, other.fault))


@dataclass
class _Progress:
    """This rank's work, as the heartbeat thread sees it. `fault` counts once `finished` is set."""

    finished: threading.Event = field(default_factory=threading.Event)
    fault: Fault | None = None


def keep_first(one: T, _: T) -> T:
    """The merge that leaves everyone with the value of replica 0's reader."""
    return one


class Team:
    """One rank's links to the others, and the collectives over them.

    Until `connect` is called it has no links, and needs no process group: `Team(Layout())` is a team of one.
    All ranks call a collective in the same order, with picklable values. It raises `DataError` if contact is lost.

    Attributes:
        layout: This rank's place in the job.
        pipeline: The channel among the ranks of this replica, or None if it has only one.
        needs: On a reader, what each member of its pipeline takes.

    Example:
        total_rows = team.agree(own_rows, operator.add)
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.pipeline: Channel | None = None
        self.needs: list[Needs] = []
        self._to_parent: Channel | None = None
        self._to_children: Channel | None = None

    @property
    def channels(self) -> list[Channel]:
        """The channels that this rank is a member of."""
        return [channel for channel in (self.pipeline, self._to_parent, self._to_children) if channel is not None]

    # Connecting

    def connect(self, device: torch.device) -> None:
        """Open the channels. Every rank of the job calls this, once.

        Args:
            device: Where tensors must be for a collective on the default process group.

        Raises:
            DataError: On every rank, if any can't reach the others over gloo.
        """
        if self.layout.world_size == 1:
            return
        # The default group waits for late ranks, so that the time limit below is about the network alone.
        own_number = int.from_bytes(os.urandom(7), "little")
        name = f"ds_pipeline_data/{_largest_on_any_rank(own_number, device)}"
        cause = ""
        try:
            _in_background(lambda: self._open_channels(name)).result(_CONNECT.total_seconds() + 10)
        except Exception as error:
            said = str(error)[:300] or "nothing, until the time was up"
            cause = f" On {socket.gethostname()} gloo said: {said}"
        if _largest_on_any_rank(bool(cause), device):
            raise DataError(
                "the ranks can't reach each other over gloo, which carries the labels even when the model uses NCCL. "
                "Set GLOO_SOCKET_IFNAME on every host to the interface by which the hosts reach each other (`ip -br "
                f"addr` lists them); here it is {os.environ.get('GLOO_SOCKET_IFNAME', 'not set')}.{cause}"
            )
        minutes = max(_LEAST_PATIENCE_MINUTES, int(os.environ.get("DEEPSPEED_TIMEOUT", "0")))
        self.allow_silence(60 * minutes, exactly=True)

    def _open_channels(self, name: str) -> None:
        """Join this rank's groups, whose names begin with `name`."""
        layout = self.layout
        store = upstream.default_store()

        def tree_channel(parent: int, member: int) -> Channel:
            size = 1 + len(children_of(parent, layout.replicas))
            return Channel(store, f"{name}/tree{parent}", member, size, _CONNECT)

        if layout.pipeline_size > 1:
            pipeline_name = f"{name}/pipe{layout.replica}"
            self.pipeline = Channel(store, pipeline_name, layout.member, layout.pipeline_size, _CONNECT)
        if layout.reads and layout.replica > 0:
            parent = parent_of(layout.replica)
            siblings = children_of(parent, layout.replicas)
            self._to_parent = tree_channel(parent, 1 + siblings.index(layout.replica))
        if layout.reads and children_of(layout.replica, layout.replicas):
            self._to_children = tree_channel(layout.replica, _PARENT)
        self.needs = self.collect([Needs(inputs=layout.is_first, labels=layout.is_last)], operator.add)
        # A message each way over every link, so that a broken one shows within the time limit.
        self.spread(self.among_readers(None, keep_first))

    def allow_silence(self, seconds: float, exactly: bool = False) -> None:
        """Wait at least this long for another rank before giving it up; with `exactly`, no longer either."""
        patience = timedelta(seconds=seconds)
        for channel in self.channels:
            if exactly or patience > channel.patience:
                channel.patience = patience

    # Collectives

    def collect(self, value: T, merge: Merge[T]) -> T:
        """On a reader, its pipeline's values merged in the order of members. The other ranks get their own back."""
        if self.layout.reads:
            return _merge_from_others(self.pipeline, value, merge)
        assert self.pipeline is not None
        self.pipeline.send(value, READER)
        return value

    def among_readers(self, value: T, merge: Merge[T]) -> T:
        """On a reader, all readers' values merged, replica 0's first. Other ranks take no part."""
        value = self._pass_up(value, merge)
        if self._to_parent is not None:
            value = self._to_parent.receive(_PARENT)
        _send_to_others(self._to_children, value)
        return value

    def _pass_up(self, value: T, merge: Merge[T]) -> T:
        """Merge in the values from below in the tree, and send the result to the parent."""
        value = _merge_from_others(self._to_children, value, merge)
        if self._to_parent is not None:
            self._to_parent.send(value, _PARENT)
        return value

    def gather(self, value: T, merge: Merge[T]) -> T:
        """Every rank's value merged, on replica 0's reader. Elsewhere the result is partial."""
        return self._pass_up(self.collect(value, merge), merge)

    def spread(self, value: T) -> T:
        """The reader's value, on every rank of its pipeline."""
        if self.layout.reads:
            _send_to_others(self.pipeline, value)
            return value
        assert self.pipeline is not None
        return self.pipeline.receive(READER)

    def agree(self, value: T, merge: Merge[T] = keep_first) -> T:
        """Every rank's value merged, on every rank. By default, the value of replica 0's reader."""
        of_pipeline = self.collect(value, merge)
        of_job = self.among_readers(of_pipeline, merge)
        return self.spread(of_job)

    # Long work that may fail

    def together(self, work: Callable[[], T], doing: str = "") -> T:
        """Run `work` on every rank, for as long as it takes, and raise on all of them if it fails on any.

        Meanwhile a thread keeps in touch with the other ranks, so that none times out. If it finds that a rank has
        died, and `work` doesn't end soon after, it ends this process.

        Args:
            work: This rank's part. It must not use the team, whose channels that thread is using.
            doing: What the work is, for the error message: "rank 2 (replica 0), while <doing>: ...".

        Returns:
            What `work` returned on this rank.

        Raises:
            DataError: The error of the lowest rank that failed. A `ResumeError` keeps its class.
        """
        progress = _Progress()
        heartbeats = None
        if self.channels:
            heartbeats = _in_background(lambda: self._keep_in_touch(progress))

        cause = None
        try:
            result = work()
        except Exception as error:
            context = f"{self.layout.who}, while {doing}" if doing else ""
            progress.fault = Fault.of(error, self.layout.rank, context)
            # Our own errors say all that there is to say.
            cause = None if isinstance(error, DataError) else error
        progress.finished.set()

        fault = self._keep_in_touch(progress) if heartbeats is None else heartbeats.result()
        if fault is not None:
            raise fault.error() from cause
        return result

    def _keep_in_touch(self, progress: _Progress) -> Fault | None:
        """Wait for all ranks to finish, and end the process if one is lost while this rank's work goes on."""
        try:
            return self._exchange_heartbeats(progress)
        except DataError as error:
            # The work may be stuck in one of the engine's collectives, and others in turn behind this rank.
            if not progress.finished.wait(_GRACE_SECONDS):
                log.error("%s is exiting: %s", self.layout.who, error)
                os._exit(1)
            raise

    def _exchange_heartbeats(self, progress: _Progress) -> Fault | None:
        """Agree on the state of the work until every rank has finished. Returns the first fault."""
        logged = None
        while True:
            if progress.finished.wait(_HEARTBEAT_SECONDS):
                own = _Heartbeat(finished=True, fault=progress.fault)
            else:
                own = _Heartbeat(finished=False, fault=None)
            job = self.agree(own, _Heartbeat.merge)
            if job.finished:
                return job.fault
            if job.fault is not None and job.fault != logged and self.layout.speaks:
                logged = job.fault
                log.error("Waiting for the other ranks to finish, after this: %s", job.fault.text)


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread. An executor's thread, if stuck, would keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _largest_on_any_rank(value: int, device: torch.device) -> int:
    """The maximum over the default process group."""
    shared = torch.tensor([value], device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared.item())


def _merge_from_others(channel: Channel | None, value: T, merge: Merge[T]) -> T:
    """On a channel's member 0: `value`, merged with one from each other member."""
    if channel is None:
        return value
    for member in range(1, channel.size):
        value = merge(value, channel.receive(member))
    return value


def _send_to_others(channel: Channel | None, value: Any) -> None:
    """On a channel's member 0: send `value` to all other members at once."""
    if channel is None:
        return
    transfers = []
    for member in range(1, channel.size):
        transfers += channel.post(value, member)
    channel.wait(transfers)
