"""The doctor under a real launcher, with a rank on each device."""

import json
import subprocess
import sys

import devices
import pytest

pytestmark = pytest.mark.accelerator
WORLD = devices.COUNT if devices.IS_CHOSEN else 2
CHECKS = 13


def test_the_doctor_passes(tmp_path, environment):
    # Unlike `deepspeed --num_gpus`, torchrun keeps to the GPUs that CUDA_VISIBLE_DEVICES names.
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORLD}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={environment['MASTER_PORT']}", "-m", "ds_pipeline_data.doctor", "run"]
    command += ["--json-file=report.json", "--timeout=60"]
    # As in a user's shell.
    for name in ("CUBLAS_WORKSPACE_CONFIG", "PYTORCH_NVML_BASED_CUDA_CHECK"):
        environment.pop(name, None)
    environment["DS_ACCELERATOR"] = devices.KIND
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]

    report = json.loads((tmp_path / "report.json").read_text())
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    setup = report["setup"]
    assert len(statuses) == CHECKS
    assert statuses.pop("zero_bubble") == ("pass" if setup["stages"] > 1 else "not_applicable")
    assert statuses.pop("bf16") == ("pass" if setup["has_bf16"] else "not_applicable")
    assert set(statuses.values()) == {"pass"}
    assert (setup["accelerator"], setup["world_size"]) == (devices.KIND, WORLD)
    assert (setup["backend"], setup["has_streams"]) == (("nccl", True) if devices.IS_GPU else ("gloo", False))
    assert not (tmp_path / "run").exists()
