"""Imported once by the fork server, so that each rank starts in a fraction of a second."""

import contextlib
import importlib

for name in [
    "deepspeed",
    "torch._dynamo",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "ds_pipeline_data",
    "datasets",
    "pytest",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
