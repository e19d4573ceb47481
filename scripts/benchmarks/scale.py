"""What one rank sends and holds in a step, as the job grows."""

import functools
import gc
import json
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import local_ranks
import torch.distributed as dist
from torch import nn

import ds_pipeline_data as dpd
from ds_pipeline_data.distributed.collectives import Communicator
from ds_pipeline_data.distributed.heartbeat.board import Board
from ds_pipeline_data.distributed.heartbeat.exchange import beat_interval
from ds_pipeline_data.distributed.heartbeat.peer import Limits
from ds_pipeline_data.distributed.heartbeat.status import TRAIN_BATCH, RankStatus
from ds_pipeline_data.distributed.topology import Topology, children_of, parent_of
from ds_pipeline_data.distributed.transport.channel import frames
from ds_pipeline_data.engines.adapter import adapt
from ds_pipeline_data.feed.step.metadata import StepMetadata

from .engine import PER_STEP, SIZE, WIDTH, build, stepping
from .workloads import Cheap

STEPS = 10
STAGES = 8


def _held_after(start: Callable[[], Callable[[], Any]]) -> int:
    """Return the bytes of Python and numpy objects that our code holds after some steps."""
    tracemalloc.start()
    step = start()
    for _ in range(STEPS):
        step()
    gc.collect()
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/ds_pipeline_data/*")])
    tracemalloc.stop()
    return sum(trace.size for trace in ours.traces)


def _measured() -> tuple[float, float, int]:
    engine, dataset = build([nn.Linear(WIDTH, WIDTH) for _ in range(2)]), Cheap(10_000)
    dataset.x.zero_(), dataset.y.zero_()
    steps: list[Callable[[], Any]] = []
    held = _held_after(lambda: steps.append(stepping(engine, dpd.wrap(dataset, engine, seed=0))) or steps[0])
    channels = adapt(engine).communicator().channels
    for channel in channels:
        channel.messages_sent = channel.bytes_sent = 0
    for _ in range(STEPS):
        steps[0]()
    return sum(c.messages_sent for c in channels) / STEPS, sum(c.bytes_sent for c in channels) / STEPS, held


class _EchoingCommunicator(Communicator):
    """A reader's communicator, whose peers all echo its messages. It counts what the tree would send."""

    messages = bytes = 0

    def among_readers(self, value: Any, merge: Any) -> Any:
        topology = self.topology
        if not isinstance(value, StepMetadata):
            return value
        value = functools.reduce(merge, [value] * topology.replicas)
        links = len(children_of(topology.replica, topology.replicas)) + bool(topology.replica)
        self.messages, self.bytes = links * len(frames(value)), links * sum(frame.nbytes for frame in frames(value))
        return value


def _simulated(replicas: int) -> tuple[int, int, int, int]:
    """Return the busiest reader's messages to other readers, their bytes, its memory, and the tree's depth."""
    busiest = max(range(replicas), key=lambda replica: len(children_of(replica, replicas)) + bool(replica))
    comm, dataset = _EchoingCommunicator(Topology(replica=busiest, replicas=replicas, stages=2)), Cheap(10_000)

    def start() -> Callable[[], Any]:
        class OneOfMany(dpd.Rehearsal):
            def _make_communicator(self) -> Communicator:
                return comm

        return functools.partial(next, OneOfMany(dataset, SIZE, PER_STEP).steps())

    held, depth, replica = _held_after(start), 0, replicas - 1
    while replica:
        replica, depth = parent_of(replica), depth + 1
    return comm.messages, comm.bytes, held, depth


def _peers_of(rank: int, replicas: int) -> set[int]:
    """Return the ranks whose statuses one rank reads, in a job of `STAGES` stages. The readers' ranks come first."""
    replica = rank % replicas
    if rank != replica:
        return {replica, 0}
    stages = {replica + stage * replicas for stage in range(1, STAGES)}
    return stages | set(children_of(replica, replicas)) | {max(0, parent_of(replica)), 0}


def _store_load(world: int) -> tuple[float, int, float, float, float]:
    """Make every rank's beat against a real store, from this one process.

    Returns the seconds between beats, the most statuses that a rank reads, and for each second the requests, the bytes
    of statuses, and the server's CPU seconds.
    """
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    board = Board(dist.TCPStore("127.0.0.1", server.port))
    board.create_keys()
    status = RankStatus(0, "node-0123", beat=10**6, calls=10**6, call=TRAIN_BATCH, place="train.py:123", steps=10**5)
    peers = [_peers_of(rank, world // STAGES) for rank in range(world)]
    for rank in range(world):
        board.publish(status._replace(rank=rank))
    # The server has a thread of its own in this process.
    before = time.process_time() - time.thread_time()
    rounds = max(1, 20_000 // world)
    for rank in list(range(world)) * rounds:
        board.publish(status._replace(rank=rank))
        board.read(peers[rank])
    server_seconds = (time.process_time() - time.thread_time() - before) / rounds
    interval = beat_interval(world, Limits.from_environment().silence)
    size = len(json.dumps(status)) * (world + sum(map(len, peers)))
    return interval, max(map(len, peers)), 2 * world / interval, size / interval, server_seconds / interval


def traffic(quick: bool) -> None:
    print("measured, 2 stages; the most on any rank:  ranks  messages  bytes a step  KB held")
    for world in (2,) if quick else (2, 4, 8, 16):
        messages, sent, held = map(max, zip(*local_ranks.run(world, _measured), strict=True))
        print(f"{world:48} {messages:9.0f} {sent:13,.0f} {held / 1e3:8.0f}", flush=True)
    print("simulated, among readers; the busiest:  replicas  messages  bytes a step  KB held  depth")
    for replicas in (8, 64, 512, 4096):
        messages, sent, held, depth = _simulated(replicas)
        print(f"{replicas:48} {messages:9} {sent:13,} {held / 1e3:8.0f} {depth:6}")
    print(f"simulated, the store under {STAGES} stages:  ranks  beat  most read  requests/s   KB/s  of a core")
    for world in (64,) if quick else (64, 1024, 4096):
        interval, most, requests, sent, share = _store_load(world)
        print(f"{world:43} {interval:4.1f}s {most:10} {requests:11,.0f} {sent / 1e3:6,.0f} {share:10.1%}")
