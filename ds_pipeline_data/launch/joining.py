"""Making this process a rank of the job that its launcher has started."""

import logging
import os

import torch

from .. import upstream


def join_ranks() -> None:
    """Set up the process group and choose this rank's device. Without a launcher, the process is the only rank."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        upstream.skip_shared_memory_op()
        _share_cores_among_local_ranks()
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        backend = accelerator.communication_backend_name()
        # A store in memory needs no port.
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed()


def _share_cores_among_local_ranks() -> None:
    """Keep the ranks on one host from each starting a thread for every core, unless the user has chosen a number."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    # torchrun sets the first, and DeepSpeed's launcher the second.
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
