"""What the fork server of `local_ranks` does once, so that no rank has to."""

import contextlib
import importlib

from ds_pipeline_data.upstream import skip_shared_memory_op

for name in [
    "deepspeed",
    "torch._dynamo",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "datasets",
    "pytest",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "ds_pipeline_data.feed.wrapping",
    "ds_pipeline_data.train.main",
]:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
skip_shared_memory_op()
