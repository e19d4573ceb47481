"""Messages between the ranks of one small gloo group, apart from the engine's traffic and off the accelerator.

A send on one of the engine's groups, from inside `next()`, would hang or corrupt the engine's own transfers.
"""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import DataError

# Nearly every message fits one frame, so its length needn't travel first.
FRAME_BYTES = 512
_LENGTH_BYTES = 8
# Gloo keeps order within a tag. With a tag each, a message needn't wait behind tensors that are still on their way.
_MESSAGE_TAG = 0
_TENSOR_TAG = 1
# Kept for good, like torch's own groups: a forked worker would crash if its garbage collector freed one.
_groups: list[Any] = []


class LostContactError(DataError):
    """Another rank has ended, or doesn't answer. No collective can succeed after this."""


def frames(message: Any) -> list[torch.Tensor]:
    """A message as it is sent: one frame of `FRAME_BYTES` that begins with its length, and the rest in a second."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    length = len(body).to_bytes(_LENGTH_BYTES, "little")
    padded = bytearray(length + body).ljust(FRAME_BYTES, b"\0")
    whole = torch.frombuffer(padded, dtype=torch.uint8)
    if len(whole) == FRAME_BYTES:
        return [whole]
    return [whole[:FRAME_BYTES], whole[FRAME_BYTES:]]


class Channel:
    """This rank's end of a gloo group. Every method raises `DataError` if contact with the other rank is lost.

    Args:
        store: The job's store, through which the members find each other.
        name: The same on all members, and used for no other group.
        member: This rank's number in the group.
        size: The number of members.
        connect: How long to wait for the others to join.

    Attributes:
        patience: How long `wait` waits for one transfer.
        messages_sent: The count of frames and tensors sent, for measuring.
        bytes_sent: Their size.
    """

    def __init__(self, store: dist.Store, name: str, member: int, size: int, connect: timedelta) -> None:
        self.size = size
        self.patience = connect
        self.messages_sent = 0
        self.bytes_sent = 0
        # Made without `new_group`, which every rank of the job would have to call for every group.
        self._group: Any = dist.ProcessGroupGloo(dist.PrefixStore(name, store), member, size, connect)
        _groups.append(self._group)

    def post(self, message: Any, member: int) -> list[dist.Work]:
        """Begin to send a picklable message. Returns the transfers to `wait` for."""
        return [self._start_send(frame, member, _MESSAGE_TAG) for frame in frames(message)]

    def send(self, message: Any, member: int) -> None:
        """Send a picklable message, and wait until it has gone."""
        self.wait(self.post(message, member))

    def receive(self, member: int) -> Any:
        """Wait for the next message from `member`."""
        frame = self._receive_bytes(FRAME_BYTES, member)
        length = int.from_bytes(frame[:_LENGTH_BYTES], "little")
        body = frame[_LENGTH_BYTES:]
        if length > len(body):
            body += self._receive_bytes(length - len(body), member)
        return pickle.loads(body)

    def post_tensor(self, tensor: torch.Tensor, member: int) -> dist.Work:
        """Begin to send a contiguous tensor's memory. It mustn't change until the transfer is done."""
        return self._start_send(_as_bytes(tensor), member, _TENSOR_TAG)

    def expect_tensor(self, tensor: torch.Tensor, member: int) -> dist.Work:
        """Begin to fill `tensor` with the next one that `member` posts, which must be of the same size."""
        return _start(self._group.recv, _as_bytes(tensor), member, _TENSOR_TAG)

    def wait(self, transfers: list[dist.Work]) -> None:
        """Wait until these transfers are done."""
        try:
            for transfer in transfers:
                transfer.wait(self.patience)
        except RuntimeError as error:
            raise _lost_contact(error) from None

    def _receive_bytes(self, count: int, member: int) -> bytearray:
        data = bytearray(count)
        transfer = _start(self._group.recv, torch.frombuffer(data, dtype=torch.uint8), member, _MESSAGE_TAG)
        self.wait([transfer])
        return data

    def _start_send(self, data: torch.Tensor, member: int, tag: int) -> dist.Work:
        self.messages_sent += 1
        self.bytes_sent += data.nbytes
        return _start(self._group.send, data, member, tag)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _start(operation: Callable[..., dist.Work], data: torch.Tensor, member: int, tag: int) -> dist.Work:
    try:
        return operation([data], member, tag)
    except RuntimeError as error:
        raise _lost_contact(error) from None


def _lost_contact(error: RuntimeError) -> LostContactError:
    return LostContactError(
        "lost contact with another rank: it has ended, and its own error is the cause; or it didn't make a call that "
        f"every rank must make (steps, state_dict, save_checkpoint, evaluate). Gloo said: {str(error)[:300]}"
    )
