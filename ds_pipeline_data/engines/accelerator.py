"""What we ask of DeepSpeed's accelerator: its streams and events."""

from contextlib import AbstractContextManager
from typing import Any, Protocol


class StreamAccelerator(Protocol):
    """An accelerator that can copy on one stream while it computes on another. Its streams are torch's."""

    def Stream(self) -> Any:
        """A new stream."""

    def Event(self, enable_timing: bool = False) -> Any:
        """A new event, which marks a place in a stream once it is recorded."""

    def current_stream(self) -> Any:
        """The stream on which work is being queued."""

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        """A context in which work is queued on `stream`."""


def _accelerator() -> Any:
    # Importing DeepSpeed takes seconds, which a program that only reads data or lists checkpoints shouldn't pay.
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def accelerator_with_streams() -> StreamAccelerator | None:
    """DeepSpeed's accelerator, or None if it has no streams, as on a CPU, and so nothing to pin memory for."""
    accelerator = _accelerator()
    if accelerator.is_synchronized_device() or accelerator.Stream is None:
        return None
    return accelerator
