"""Making the engine's transfers between stages keep to their group's present timeout, on gloo as on NCCL."""

from typing import Any

import torch
import torch.distributed as dist

from ..ranks.timeouts import group_timeout


def bind_transfers_to_group_timeout() -> None:
    """Gloo's `send` and `recv` would keep the timeout of their group's making, unless each wait is given another."""
    from deepspeed.comm import comm

    backend = comm.cdb
    if backend is None or "recv" in vars(backend) or dist.get_backend() != "gloo":
        return
    plain_send = backend.send
    plain_recv = backend.recv

    def send(tensor: torch.Tensor, dst: int, group: Any = None, tag: int = 0) -> Any:
        if group is not None or not tensor.is_cpu:
            return plain_send(tensor, dst, group, tag)
        _wait_for(dist.isend(tensor, dst, tag=tag))
        return None

    def recv(tensor: torch.Tensor, src: int | None = None, group: Any = None, tag: int = 0) -> Any:
        if group is not None or src is None or not tensor.is_cpu:
            return plain_recv(tensor, src, group, tag)
        _wait_for(dist.irecv(tensor, src, tag=tag))
        return src

    backend.send = send
    backend.recv = recv


def _wait_for(transfer: dist.Work | None) -> None:
    assert transfer is not None, "every rank is in the default group"
    assert dist.group.WORLD is not None
    transfer.wait(group_timeout(dist.group.WORLD))
