"""Stand-ins for the models that the large recipes name: their sizes, with no weights and no download."""

from pathlib import Path
from typing import Any

from ds_pipeline_data.corpus import load_tokenizer

_QWEN = {"vocab_size": 151_936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 40_960}

# By the recipe's name.
SIZES: dict[str, dict[str, Any]] = {
    "qlora_70b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    },
    "full_8b": {
        "model_type": "qwen3",
        **_QWEN,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "experts_30b": {
        "model_type": "qwen3_moe",
        **_QWEN,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}


def stand_in(recipe: str, folder: Path) -> str:
    """Write a config.json and a tokenizer to `folder`, and return the override that names it."""
    from transformers import AutoConfig

    AutoConfig.for_model(**SIZES[recipe]).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return f"model.name={folder}"
