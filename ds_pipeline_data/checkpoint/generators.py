"""One rank's random generators."""

import random
from typing import Any

import numpy as np
import torch


def _accelerator() -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()


def capture_generators() -> dict[str, Any]:
    accelerator = _accelerator()
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    if accelerator.device_name() != "cpu":
        states[accelerator.device_name()] = accelerator.get_rng_state(accelerator.current_device())
    return states


def restore_generators(states: dict[str, Any]) -> None:
    accelerator = _accelerator()
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if accelerator.device_name() != "cpu" and accelerator.device_name() in states:
        accelerator.set_rng_state(states[accelerator.device_name()], accelerator.current_device())
