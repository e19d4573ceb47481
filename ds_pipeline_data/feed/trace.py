"""A rank's step as events of Chrome's trace format, which Perfetto opens."""

from typing import Any

from ..distributed.topology import Topology
from ..engines.timeline import Timeline

# Perfetto colours a slice by its name, so all micro-batches share one.
_NAMES = {
    "LoadMicroBatch": "load",
    "ForwardPass": "forward",
    "BackwardPass": "backward",
    "WeightPass": "weight gradients",
    "ReduceTiedGrads": "sum tied gradients",
    "ReduceGrads": "average gradients",
    "OptimizerStep": "optimizer",
}
_TRANSFERS = {
    "SendActivation": "send activations",
    "RecvActivation": "receive activations",
    "SendGrad": "send gradients",
    "RecvGrad": "receive gradients",
}
_ONCE_A_STEP = ("ReduceTiedGrads", "ReduceGrads", "OptimizerStep")
_MICROSECONDS = 1e6


def trace_events(timeline: Timeline, topology: Topology, step: int) -> list[dict[str, Any]]:
    """Return one rank's events. Its work and its transfers have a track each, so that waiting shows as a gap.

    Times are by the host's clock, so ranks on different hosts line up only as well as their clocks do.
    """
    # A pipeline is one process here, since Perfetto orders processes by how busy they are. It reserves the id 0.
    process = topology.replica + 1
    work_track = topology.replicas + 1 + 2 * topology.rank
    transfer_track = work_track + 1
    title = f"pipeline (replica {topology.replica})"
    events: list[dict[str, Any]] = [{"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}}]
    for track, name in ((work_track, "computes"), (transfer_track, "transfers")):
        name = f"stage {topology.stage} {name} (rank {topology.rank})"
        events.append({"ph": "M", "pid": process, "tid": track, "name": "thread_name", "args": {"name": name}})
    place = {"step": step, "stage": topology.stage}
    origin = round(timeline.began * _MICROSECONDS)
    for instruction, number, start, end in timeline.intervals():
        # Each boundary is rounded once, since Perfetto drops a slice that overlaps its neighbour.
        first, last = round(start * _MICROSECONDS), round(end * _MICROSECONDS)
        events.append(
            {
                "ph": "X",
                "pid": process,
                "tid": transfer_track if instruction in _TRANSFERS else work_track,
                "name": (_NAMES | _TRANSFERS).get(instruction, instruction),
                "ts": origin + first,
                "dur": last - first,
                "args": place if instruction in _ONCE_A_STEP else {**place, "micro_batch": number},
            }
        )
    return events
