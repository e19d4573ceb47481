"""What the fork server of `local_ranks` does once, so that no rank has to.

A process that has started CUDA can't fork one that uses it, and importing these packages may start it. So where ranks
may use a GPU, only torch is imported. DPD_PRELOAD=1 imports all of them anyway, and DPD_PRELOAD=0 never does.
"""

import contextlib
import gc
import importlib
import os
import sys

# A folder that a run has left in the working directory, such as wandb/, would pass for an installed package.
sys.path[:] = [folder for folder in sys.path if folder]

_has_gpu_driver = any(os.path.exists(path) for path in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))
_may_use_gpu = _has_gpu_driver and os.environ.get("DS_ACCELERATOR") != "cpu"

# Imports make millions of objects, and hardly any garbage.
gc.disable()
importlib.import_module("torch")
if os.environ.get("DPD_PRELOAD", "0" if _may_use_gpu else "1") == "1":
    for name in [
        "deepspeed",
        "torch._dynamo",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "deepspeed.module_inject.auto_ep_config",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.quantization.config",
        "datasets",
        "peft",
        "pytest",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "ds_pipeline_data.feed.wrapping",
        "ds_pipeline_data.train.main",
    ]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
# DeepSpeed collects garbage several times for each engine. A rank would go through all of this, and copy its pages.
gc.freeze()
gc.enable()
