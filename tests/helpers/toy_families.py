"""Shrunken models of today's families, built by transformers alone: multimodal, hybrids and mixtures of experts."""

import copy

import torch
import transformers
from transformers import AutoConfig

VOCABULARY = 288
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
HEADS = {**TEXT, "head_dim": 8}
# With a factor large enough to show in the loss, and in its gradient.
AUXILIARY = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
DELTA_NET = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
# The last two layers, on the second of two stages, take their keys and values from the first two.
PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
GEMMA4 = {**HEADS, **WINDOWS, **PER_LAYER, "global_head_dim": 16}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5 = {**HEADS, **DELTA_NET, "rope_parameters": {**MROPE, "partial_rotary_factor": 1.0}}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
PICTURES = {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 4, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOKENS = {"image_token_id": 280, "video_token_id": 281, "vision_start_token_id": 282, "vision_end_token_id": 283}
SHARED = {"shared_expert_intermediate_size": 16}


def without(settings, name):
    return {key: value for key, value in settings.items() if key != name}


FAMILIES = {
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": QWEN_TOWER, **QWEN_TOKENS},
    "qwen3_5_moe": {
        "text_config": {**without(QWEN3_5, "intermediate_size"), **EXPERTS, **SHARED, **AUXILIARY},
        "vision_config": QWEN_TOWER,
        **QWEN_TOKENS,
    },
    "qwen3_next": {**HEADS, **DELTA_NET, **EXPERTS, **SHARED, **AUXILIARY},
    "qwen3_moe": {**HEADS, **EXPERTS, **AUXILIARY},
    "gemma3": {
        "text_config": {**HEADS, **WINDOWS},
        "vision_config": {**TOWER, **PICTURES},
        "mm_tokens_per_image": 1,
        "image_token_index": 280,
        "boi_token_index": 281,
        "eoi_token_index": 282,
    },
    "gemma4": {
        "text_config": {
            **GEMMA4,
            **without(EXPERTS, "num_experts_per_tok"),
            "enable_moe_block": True,
            "top_k_experts": 2,
        },
        "vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "image_token_id": 280,
        "video_token_id": 281,
        "audio_token_id": 282,
    },
    "gemma4_text": GEMMA4,
    "gemma3n_text": {**HEADS, **WINDOWS, **PER_LAYER, "laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "llama4": {
        "text_config": {
            **HEADS,
            **LOCAL_EXPERTS,
            "intermediate_size_mlp": 48,
            "floor_scale": 6,
            "attention_chunk_size": 8,
        },
        "vision_config": {
            **TOWER,
            **PICTURES,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
            "vision_output_dim": 16,
        },
        "image_token_index": 280,
    },
    "gpt_oss": {**HEADS, **WINDOWS, **LOCAL_EXPERTS, **AUXILIARY},
    "mixtral": {**TEXT, **LOCAL_EXPERTS, **AUXILIARY},
    "olmoe": {**TEXT, **without(EXPERTS, "moe_intermediate_size"), **AUXILIARY},
    "deepseek_v3": {**TEXT, **ROUTED, **LATENT, "num_key_value_heads": 4, "n_group": 2, "topk_group": 1},
    "glm4_moe": {**HEADS, **ROUTED},
    "granitemoehybrid": {
        **TEXT,
        **MAMBA,
        **LOCAL_EXPERTS,
        **AUXILIARY,
        "shared_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "falcon_h1": {**HEADS, **MAMBA, "mamba_d_ssm": 64},
    "bamba": {**TEXT, **MAMBA, "attn_layer_indices": [1, 3]},
    "minimax_m2": {**HEADS, **LOCAL_EXPERTS, **AUXILIARY},
    "qwen3_vl": {
        "text_config": {**HEADS, "rope_parameters": MROPE},
        "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [1]},
        **QWEN_TOKENS,
    },
    "mistral3": {
        "text_config": {**HEADS, "model_type": "mistral"},
        "vision_config": {**TOWER, **PICTURES, "model_type": "pixtral", "head_dim": 8},
        "image_token_index": 280,
    },
}

# With wrappers that have a weight of their own, and that ask for their own device.
ALL_FAMILIES = {
    **FAMILIES,
    "llava_next": {"text_config": HEADS, "vision_config": {**TOWER, **PICTURES}, "image_token_index": 280},
    "idefics3": {
        "text_config": HEADS,
        "vision_config": {**TOWER, **PICTURES},
        "image_token_id": 280,
        "pad_token_id": 0,
    },
}


def own_class(family):
    """The auto class for what a published checkpoint of the family holds."""
    is_multimodal = "text_config" in ALL_FAMILIES[family]
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def save_family(family, folder, changes=None, dtype=torch.float32, **options):
    """Save a model in which every weight has an effect, and return it as transformers loads it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy({**ALL_FAMILIES[family], **(changes or {})}))
    model = own_class(family).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    model.to(dtype).save_pretrained(folder, **options)
    return own_class(family).from_pretrained(folder)
