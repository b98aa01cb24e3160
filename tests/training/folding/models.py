"""Tiny random models of many families, with weights large enough for a wrong mask or position to show."""

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 2048, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {},
    "gemma2": WINDOW | {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gemma3_text": WINDOW,
    "gemma4_text": WINDOW
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 2048},
    "gpt_oss": WINDOW | EXPERTS | {"attn_implementation": "eager"},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phi3": {"original_max_position_embeddings": 48, "max_position_embeddings": 512, "rope_parameters": LONG},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


def tiny(family="llama", *, scores=False, seed=0, **changes):
    if family not in CONFIG_MAPPING or (
        scores and CONFIG_MAPPING[family] not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    ):
        pytest.skip(f"this release of transformers has no such {family}")
    settings = SIZES | FAMILIES.get(family, {}) | changes
    loading = {"attn_implementation": settings.pop("attn_implementation", "sdpa")}
    torch.manual_seed(seed)
    kind = AutoModelForSequenceClassification if scores else AutoModelForCausalLM
    return kind.from_config(AutoConfig.for_model(family, num_labels=1, **settings), **loading)
