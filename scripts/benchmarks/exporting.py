"""Peak memory while a model of ten shards is exported, against peft's merge and transformers' `save_pretrained`."""

import tempfile
from pathlib import Path
from typing import Any

import local_ranks
import torch

import ds_pipeline_data as dpd
from ds_pipeline_data.models import export_model, model_config, pipeline_module, split_model, trainable_groups

from .measure import peak_memory, reset_peak_memory

SHARDS = 10


def save_base(folder: Path, layers: int, width: int) -> int:
    """Save a Llama in bf16 whose layers fill `SHARDS` shards, and return the bytes of the largest."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 8, "vocab_size": 256}
    model = LlamaForCausalLM._from_config(LlamaConfig(num_hidden_layers=layers, **sizes), dtype=torch.bfloat16)
    total = sum(parameter.nbytes for parameter in model.parameters())
    model.save_pretrained(folder, max_shard_size=int(1.03 * total / SHARDS))
    shards = [file.stat().st_size for file in folder.glob("*.safetensors")]
    assert len(shards) == SHARDS, len(shards)
    return max(shards)


def save_checkpoint(root: Path, lora: dict[str, Any] | None) -> None:
    """On one rank: save the base, with new adapters or whole, as a checkpoint."""
    import deepspeed

    base = str(root / "base")
    module = pipeline_module(split_model(model_config(base)), 1, weights=base, dtype=torch.bfloat16, lora=lora)
    settings = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(trainable_groups(module)), config=settings)[0]
    tokens = torch.ones(1, 4, dtype=torch.long)
    with dpd.wrap(torch.utils.data.TensorDataset(tokens, tokens), engine, loss_terms=dpd.causal_lm_terms) as data:
        data.save_checkpoint(root / ("whole" if lora is None else "adapters"))


def export_peak(root: Path, lora: dict[str, Any] | None) -> int:
    """In a new process: the bytes that exporting that checkpoint as a whole model adds to the peak."""
    import peft  # noqa: F401 (so that its code doesn't count)

    config = model_config(str(root / "base"))
    split_model(config)
    name = "whole" if lora is None else "adapters"
    checkpoint = dpd.find_checkpoint(root / name)
    assert checkpoint is not None
    before = reset_peak_memory()
    export_model(checkpoint, config, root / f"{name}-export", lora=lora, merge=lora is not None)
    return peak_memory() - before


def _peft_peak(root: Path) -> int:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaForCausalLM

    before = reset_peak_memory()
    model = get_peft_model(LlamaForCausalLM.from_pretrained(root / "base"), LoraConfig(target_modules="all-linear"))
    model.merge_and_unload().save_pretrained(root / "by-peft")
    return peak_memory() - before


def peaks(quick: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        shard = save_base(root / "base", layers=20, width=512 if quick else 1024)
        found = {}
        for label, lora in (("export --merge", {}), ("export of a whole model", None)):
            local_ranks.run(1, save_checkpoint, root, lora)
            (found[label],) = local_ranks.run(1, export_peak, root, lora)
        (found["peft's merge_and_unload"],) = local_ranks.run(1, _peft_peak, root)
    for label, peak in found.items():
        print(f"{label}: peak {peak / 1e6:.0f} MB above the start, {peak / shard:.2f} shards of {shard / 1e6:.0f} MB")
