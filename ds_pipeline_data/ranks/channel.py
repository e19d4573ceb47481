"""Messages between the ranks of one small gloo group, apart from the engine's traffic and off the accelerator."""

import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import DataError

# Nearly every message fits one frame, so its length needn't travel first.
FRAME_BYTES = 512
_LENGTH_BYTES = 8
_MESSAGES, _TENSORS = 0, 1
# Kept for good, like torch's own groups: a forked worker would crash if its garbage collector freed one.
_groups: list[Any] = []


def frames(message: Any) -> list[torch.Tensor]:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    data = bytearray(len(body).to_bytes(_LENGTH_BYTES, "little") + body).ljust(FRAME_BYTES, b"\0")
    whole = torch.frombuffer(data, dtype=torch.uint8)
    return [whole] if len(data) == FRAME_BYTES else [whole[:FRAME_BYTES], whole[FRAME_BYTES:]]


class Channel:
    def __init__(self, store: dist.Store, name: str, member: int, size: int, connect: timedelta) -> None:
        self.size = size
        self.patience = connect
        self.messages_sent = self.bytes_sent = 0
        # Made without `new_group`, which every rank of the job would have to call for every group.
        self._group: Any = dist.ProcessGroupGloo(dist.PrefixStore(name, store), member, size, connect)
        _groups.append(self._group)

    def post(self, message: Any, member: int) -> list[Any]:
        """Begin to send. The result is for `wait`."""
        return [self._send(frame, member, _MESSAGES) for frame in frames(message)]

    def receive(self, member: int) -> Any:
        frame = self._receive_bytes(FRAME_BYTES, member)
        beyond = int.from_bytes(frame[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - FRAME_BYTES
        return pickle.loads(frame[_LENGTH_BYTES:] + (self._receive_bytes(beyond, member) if beyond > 0 else b""))

    def _receive_bytes(self, count: int, member: int) -> bytearray:
        data = bytearray(count)
        self.wait([self._start(self._group.recv, torch.frombuffer(data, dtype=torch.uint8), member, _MESSAGES)])
        return data

    def post_tensor(self, tensor: torch.Tensor, member: int) -> Any:
        return self._send(tensor.view(-1).view(torch.uint8), member, _TENSORS)

    def expect_tensor(self, tensor: torch.Tensor, member: int) -> Any:
        return self._start(self._group.recv, tensor.view(-1).view(torch.uint8), member, _TENSORS)

    def _send(self, data: torch.Tensor, member: int, tag: int) -> Any:
        self.messages_sent += 1
        self.bytes_sent += data.nbytes
        return self._start(self._group.send, data, member, tag)

    def _start(self, operation: Any, data: torch.Tensor, member: int, tag: int) -> Any:
        try:
            return operation([data], member, tag)
        except RuntimeError as error:
            raise _lost_contact(error) from None

    def wait(self, transfers: list[Any]) -> None:
        try:
            for transfer in transfers:
                transfer.wait(self.patience)
        except RuntimeError as error:
            raise _lost_contact(error) from None


def _lost_contact(error: RuntimeError) -> DataError:
    return DataError(
        "lost contact with another rank: it has ended, and its own error is the cause; or it didn't make a call that "
        f"every rank must make (steps, state_dict, save_checkpoint, evaluate). Gloo said: {str(error)[:300]}"
    )
