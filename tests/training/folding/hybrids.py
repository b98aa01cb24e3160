"""Tiny random models with recurrent or convolution layers, and every bias that could carry padding into a state."""

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, masking_utils

from tests.training.folding import models

LAYERS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
CONVOLUTIONS = LAYERS | {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = LAYERS | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_EXPERTS = DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "mamba_proj_bias": True}
LATENT = models.LATENT | EXPERTS | {"num_key_value_heads": 4, "num_local_experts": 4, "n_group": 1, "topk_group": 1}
ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"], "mamba_d_state": 8}
PURE = {"state_size": 8, "use_bias": True, "attn_implementation": "eager"}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "lfm2": CONVOLUTIONS,
    "qwen3_5_moe_text": DELTA_EXPERTS,
    "qwen3_next": DELTA_EXPERTS,
    "lara_mini": DELTA_EXPERTS,
    "olmo_hybrid": DELTA,
    "lfm2_moe": CONVOLUTIONS | EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
    "lfm3": CONVOLUTIONS,
    "kimi_linear": LAYERS | LATENT | {"linear_head_dim": 8, "linear_num_heads": 4},
    "bailing_hybrid": LAYERS | LATENT,
    "minimax": LAYERS | models.EXPERTS | {"block_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1], "num_hidden_layers": 3},
    "granitemoehybrid": LAYERS | MAMBA | models.EXPERTS | {"shared_intermediate_size": 16},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 32, "projectors_bias": True},
    "jamba": MAMBA | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "num_hidden_layers": 3},
    "nemotron_h": EXPERTS
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"], "use_bias": True}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 5},
    "zamba": ZAMBA | {"mamba_proj_bias": True, "attention_head_dim": 16, "head_dim": 16},
    "zamba2": ZAMBA | {"chunk_size": 16, "add_bias_linear": True},
    "zaya": {"num_experts": 4, "moe_intermediate_size": 16, "router_hidden_size": 8, "attention_bias": True},
    "mamba": PURE,
    "falcon_mamba": PURE,
    "mamba2": PURE | {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
}

needs_the_mixers_mask = pytest.mark.skipif(
    not hasattr(masking_utils, "create_recurrent_attention_mask"), reason="hybrid models are refused in this release"
)


def tiny_hybrid(family="qwen3_5_text", **changes):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    model = models.tiny(family, **HYBRIDS.get(family, {}) | changes)
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):  # They start at zero.
            torch.nn.init.normal_(weight, std=0.3)
    return model


def qwen3_5_with_vision(seed=0):
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
    torch.manual_seed(seed)
    config = transformers.Qwen3_5Config(text_config=models.SIZES | DELTA, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)
