"""A tiny config of each common family of targets, with the quirks of its real ones."""

from transformers import AutoConfig

from tests.training.eagle3.tiny import SIZES

EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
SHARED_EXPERTS = {**EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "head_dim": None, **SHARED_EXPERTS}
LINEAR = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
ODD_HEADS = {"num_attention_heads": 6}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 2048, "num_kv_shared_layers": 2}
PER_LAYER_INPUTS |= {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}

TEXT = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "phi3": {},
    "phi": {},
    "qwen3": {},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": {**LINEAR, **EXPERTS, "num_experts": 4, "intermediate_size": None},
    "gemma3_text": {"sliding_window": 8},
    "gemma3n_text": {**PER_LAYER_INPUTS, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 8},
    "gemma4_text": {**PER_LAYER_INPUTS, "global_head_dim": 16, "final_logit_softcapping": 30.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "glm4": {},
    "glm4_moe": {**SHARED_EXPERTS, **ODD_HEADS},
    "glm4_moe_lite": {**LATENT, **ODD_HEADS, "num_key_value_heads": 6},
    "seed_oss": ODD_HEADS,
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "llama4_text": {"intermediate_size_mlp": 48, "num_local_experts": 2},
}

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
WITH_IMAGES = {
    "gemma3": (TEXT["gemma3_text"], TOWER),
    "gemma4": (TEXT["gemma4_text"], TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}),
    "qwen2_5_vl": (MROPE, QWEN_TOWER),
    "qwen3_vl": (MROPE, QWEN_TOWER),
    "qwen3_5": (LINEAR, QWEN_TOWER),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
    "llava": ({"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
    "idefics3": ({"model_type": "llama"}, TOWER),
}


def config_of(family, vocab_size):
    text, tower = WITH_IMAGES.get(family) or (TEXT[family], None)
    text = {name: value for name, value in {**SIZES, "vocab_size": vocab_size, **text}.items() if value is not None}
    return AutoConfig.for_model(family, **{"text_config": text, "vision_config": dict(tower)} if tower else text)
