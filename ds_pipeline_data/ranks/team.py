"""Agreement among all ranks: within each pipeline, then along a tree of readers. No group grows with the job."""

import functools
import os
import socket
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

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

_CONNECT = timedelta(seconds=25)
_HEARTBEAT_SECONDS = 5.0
_GRACE_SECONDS = 5.0

_teams: "weakref.WeakKeyDictionary[Any, Team]" = weakref.WeakKeyDictionary()


def keep_first(one: T, _: T) -> T:
    return one


def _in_background(work: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Team:
    """One rank's links. With the default layout it is a team of one, and needs no process group."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.pipeline: Channel | None = None
        self._upward: Channel | None = None
        self._downward: Channel | None = None
        # On a reader: whether each member of its pipeline takes (inputs, labels).
        self.needs: list[tuple[bool, bool]] = []

    @staticmethod
    def of(engine: Any) -> "Team":
        """The engine's team, connected on first use. Every rank calls this."""
        layout = Layout.of(engine)
        if engine not in _teams:
            team = Team(layout)
            if layout.world_size > 1:
                team._connect(engine.device)
            _teams[engine] = team
        return _teams[engine]

    @property
    def channels(self) -> list[Channel]:
        return [channel for channel in (self.pipeline, self._upward, self._downward) if channel is not None]

    def _connect(self, device: torch.device) -> None:
        def largest(value: int) -> int:
            shared = torch.tensor([value], device=device)
            dist.all_reduce(shared, dist.ReduceOp.MAX)
            return int(shared.item())

        # The engine's own group waits for late ranks, so that the time limit below is about the network alone.
        name = f"ds_pipeline_data/{largest(int.from_bytes(os.urandom(7), 'little'))}"
        try:
            _in_background(lambda: self._handshake(name)).result(_CONNECT.total_seconds() + 10)
            cause = ""
        except Exception as error:
            cause = f" On {socket.gethostname()} gloo said: {str(error)[:300] or 'nothing, until the time was up'}"
        if largest(bool(cause)):
            raise DataError(
                "the ranks can't reach each other over gloo, which carries the labels even when the model uses NCCL. "
                "Set GLOO_SOCKET_IFNAME on every host to the interface by which the hosts reach each other (`ip -br "
                f"addr` lists them); here it is {os.environ.get('GLOO_SOCKET_IFNAME', 'not set')}.{cause}"
            )
        self.allow_silence(60 * max(30, int(os.environ.get("DEEPSPEED_TIMEOUT", "0"))), exactly=True)

    def _handshake(self, name: str) -> None:
        layout, store = self.layout, upstream.default_store()

        def family(head: int, member: int) -> Channel:
            return Channel(store, f"{name}/tree{head}", member, 1 + len(children_of(head, layout.replicas)), _CONNECT)

        if layout.pipeline_size > 1:
            self.pipeline = Channel(
                store, f"{name}/pipe{layout.replica}", layout.member, layout.pipeline_size, _CONNECT
            )
        if layout.reads and layout.replica:
            parent = parent_of(layout.replica)
            self._upward = family(parent, 1 + children_of(parent, layout.replicas).index(layout.replica))
        if layout.reads and children_of(layout.replica, layout.replicas):
            self._downward = family(layout.replica, 0)
        self.needs = self.collect([(layout.is_first, layout.is_last)], list.__add__)
        self.spread(self.among_readers(None, keep_first))

    def allow_silence(self, seconds: float, exactly: bool = False) -> None:
        """Wait at least this long for another rank before giving it up."""
        for channel in self.channels:
            channel.patience = timedelta(seconds=seconds if exactly else max(seconds, channel.patience.total_seconds()))

    def collect(self, value: T, merge: Merge[T]) -> T:
        """On a reader, its pipeline's values merged. The other ranks send theirs and get it back."""
        if self.layout.reads:
            return _merged(self.pipeline, value, merge)
        assert self.pipeline is not None
        self.pipeline.wait(self.pipeline.post(value, 0))
        return value

    def among_readers(self, value: T, merge: Merge[T]) -> T:
        """On a reader, all readers' values merged, replica 0's first. Other ranks take no part."""
        value = self._pass_up(value, merge)
        if self._upward is not None:
            value = self._upward.receive(0)
        _tell_all(self._downward, value)
        return value

    def _pass_up(self, value: T, merge: Merge[T]) -> T:
        value = _merged(self._downward, value, merge)
        if self._upward is not None:
            self._upward.wait(self._upward.post(value, 0))
        return value

    def gather(self, value: T, merge: Merge[T]) -> T:
        """Every rank's value merged, on replica 0's reader. Elsewhere the result is partial."""
        return self._pass_up(self.collect(value, merge), merge)

    def spread(self, value: T) -> T:
        """The reader's value, on every rank of its pipeline."""
        if self.layout.reads:
            _tell_all(self.pipeline, value)
            return value
        assert self.pipeline is not None
        return self.pipeline.receive(0)

    def agree(self, value: T, merge: Merge[T] = keep_first) -> T:
        """Every rank's value merged, on every rank."""
        return self.spread(self.among_readers(self.collect(value, merge), merge))

    def together(self, work: Callable[[], T], doing: str = "") -> T:
        """Run `work` on every rank, for as long as it takes, and raise on all of them if it fails on any.

        `work` must not use the team.
        """
        outcome: list[Fault | None] = []
        finished = threading.Event()

        def keep_in_touch() -> Fault | None:
            try:
                return self._wait_for_all(finished, outcome)
            except DataError as error:
                # The work may be stuck in one of the engine's collectives, and others in turn behind this rank.
                if not finished.wait(_GRACE_SECONDS):
                    log.error("%s is exiting: %s", self.layout.who, error)
                    os._exit(1)
                raise

        verdict = _in_background(keep_in_touch).result if self.channels else keep_in_touch
        cause = None
        try:
            result = work()
        except Exception as error:
            cause = error
        context = f"{self.layout.who}, while {doing}" if doing else ""
        outcome.append(None if cause is None else Fault.of(cause, self.layout.rank, context))
        finished.set()
        if (fault := verdict()) is not None:
            raise fault.error() from (None if isinstance(cause, DataError) else cause)
        return result

    def _wait_for_all(self, finished: threading.Event, outcome: list[Fault | None]) -> Fault | None:
        told = None
        while True:
            report = (True, outcome[0]) if finished.wait(_HEARTBEAT_SECONDS) else (False, None)
            done, fault = self.agree(report, lambda a, b: (a[0] and b[0], first_fault(a[1], b[1])))
            if done:
                return fault
            if fault is not None and fault != told and self.layout.speaks:
                told = fault
                log.error("Waiting for the other ranks to finish, after this: %s", fault.text)


def _merged(channel: Channel | None, value: T, merge: Merge[T]) -> T:
    if channel is None:
        return value
    return functools.reduce(merge, (channel.receive(member) for member in range(1, channel.size)), value)


def _tell_all(channel: Channel | None, value: Any) -> None:
    if channel is not None:
        channel.wait([sent for member in range(1, channel.size) for sent in channel.post(value, member)])
