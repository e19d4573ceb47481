"""After a bare `deepspeed.init_distributed()`, each rank works on the device that DeepSpeed will give it."""

import os
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from harness import launch
from toy_models import config_of
from toys import error_of

import ds_pipeline_data as dpd
from ds_pipeline_data.models import freeze_parameters, pipeline_module, split_model, trainable_groups
from ds_pipeline_data.models.tuning import Tuning

# As long as NCCL's own, which has its cause at the end.
NCCL_ERROR = f"NCCL error in: {'folder/' * 40}, unhandled cuda error\nLast error:\nCuda failure 101"


class NumberedDevices(CPU_Accelerator):
    """An accelerator with a current device, as CUDA has. torch takes "cpu:1" for the CPU, so all of them compute."""

    def __init__(self, count):
        super().__init__()
        self.count = count
        self.current = 0

    def device_name(self, device_index=None):
        return "numbered" if device_index is None else f"cpu:{device_index}"

    def device_count(self):
        return self.count

    def set_device(self, device_index):
        self.current = device_index

    def current_device_name(self):
        return self.device_name(self.current)


def own_module():
    return deepspeed.PipelineModule([torch.nn.Linear(2, 2) for _ in range(2)], num_stages=2)


FIRST_CALLS = {
    "pipeline_module": lambda: pipeline_module(split_model(config_of("llama")), stages=2),
    "trainable_groups": lambda: trainable_groups(own_module()),
    "freeze_parameters": lambda: freeze_parameters(own_module(), ["bias"]),
}


def devices_used_by(name):
    """The current device in each reduction, and the one that each layer would be quantized on."""
    accelerator = NumberedDevices(2)
    set_accelerator(accelerator)
    used = {"reductions": set(), "layers": set()}

    def all_reduce(*arguments, real=dist.all_reduce, **options):
        used["reductions"].add(accelerator.current_device_name())
        return real(*arguments, **options)

    def apply(tuning, name, module, seed, device, is_recomputed, real=Tuning.apply):
        used["layers"].add(device)
        return real(tuning, name, module, seed, device, is_recomputed)

    with mock.patch.object(dist, "all_reduce", all_reduce), mock.patch.object(Tuning, "apply", apply):
        FIRST_CALLS[name]()
    return used


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_the_first_call_selects_the_ranks_own_device_before_it_uses_any(name):
    for rank, used in enumerate(launch(2, devices_used_by, name).results):
        assert used["reductions"] == {f"cpu:{rank}"}
        assert used["layers"] == ({f"cpu:{rank}"} if name == "pipeline_module" else set())


def errors_without_a_device():
    set_accelerator(NumberedDevices(2))
    os.environ["LOCAL_RANK"] = "2"
    too_high = error_of(FIRST_CALLS["pipeline_module"])
    del os.environ["LOCAL_RANK"]
    return too_high, error_of(FIRST_CALLS["pipeline_module"])


def test_a_rank_without_a_device_is_told_why():
    too_high, unset = launch(1, errors_without_a_device).results[0]
    assert "LOCAL_RANK is 2" in too_high
    assert "sees 2 numbered devices" in too_high
    assert "LOCAL_RANK isn't set" in unset


def errors_when_the_backend_fails():
    failure = dist.DistBackendError(NCCL_ERROR)
    with mock.patch.object(dist, "all_reduce", side_effect=failure):
        in_first_collective = error_of(FIRST_CALLS["pipeline_module"])
    dist.barrier()
    deepspeed.comm.destroy_process_group()
    # The address is never used.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    with mock.patch.object(dist, "init_process_group", side_effect=failure):
        return in_first_collective, error_of(dpd.join_ranks)


def test_a_failure_of_the_devices_backend_is_reported_with_its_cause():
    for errors in launch(2, errors_when_the_backend_fails).results:
        for error in errors:
            assert "--gpus-per-node" in error
            assert error.endswith(NCCL_ERROR)
