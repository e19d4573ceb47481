"""What we ask of DeepSpeed's accelerator: streams, and this rank's random generators."""

import random
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch


class StreamAccelerator(Protocol):
    """An accelerator that can copy on one stream while it computes on another. Its streams are torch's."""

    def Stream(self) -> Any:
        """A new stream."""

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


def capture_generators() -> dict[str, Any]:
    """The states of this rank's global generators: "python", "numpy", and torch's under each device type's name."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    accelerator = _accelerator()
    device_type = accelerator.device_name()
    if device_type != "cpu":
        states[device_type] = accelerator.get_rng_state(accelerator.current_device())
    return states


def restore_generators(states: dict[str, Any]) -> None:
    """Go back to what `capture_generators` gave. The state of another type of accelerator is passed over."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    accelerator = _accelerator()
    device_type = accelerator.device_name()
    if device_type != "cpu" and device_type in states:
        accelerator.set_rng_state(states[device_type], accelerator.current_device())
