"""Random models with the sizes of published ones, and a tokenizer for them. Nothing is downloaded."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}

_TINY_SIZES = {
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 16,
    "sliding_window_pattern": 2,
    "full_attention_interval": 2,
    "full_attn_idxs": [1],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    sizes: dict[str, Any]

    def resized(self, **sizes: Any) -> "Architecture":
        return replace(self, sizes=self.sizes | sizes)

    def with_layers(self, layers: int) -> "Architecture":
        """Keep the layers' sizes. The vocabulary is cut in proportion, so the head keeps its share of the work."""
        vocab_size = self.sizes["vocab_size"] * layers // self.sizes["num_hidden_layers"] // 64 * 64
        shorter = self.resized(num_hidden_layers=layers, vocab_size=vocab_size)
        return replace(shorter, name=f"{self.name}, {layers} of {self.sizes['num_hidden_layers']} layers")

    def tiny(self) -> "Architecture":
        """Its weights are large enough for a wrong position to show."""
        sizes = {name: size for name, size in _TINY_SIZES.items() if name in self.sizes}
        return replace(self.resized(**sizes, initializer_range=0.1), name=f"tiny {self.family}")

    def config(self, **settings: Any) -> Any:
        return AutoConfig.for_model(self.family, **self.sizes | TOKEN_IDS | settings)

    def build(self, device: str, dtype: torch.dtype, attention: str = "sdpa", *, scores: bool = False, seed: int = 0):
        """With `scores`, it is a reward model. The weights are drawn on the device, which takes a GPU no time."""
        loader = AutoModelForSequenceClassification if scores else AutoModelForCausalLM
        torch.manual_seed(seed)
        with torch.device(device):
            return loader.from_config(self.config(num_labels=1), dtype=dtype, attn_implementation=attention)


QWEN3_06B = Architecture(
    "Qwen3-0.6B",
    "qwen3",
    {
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
)
QWEN3_4B = Architecture(
    "Qwen3-4B",
    "qwen3",
    QWEN3_06B.sizes
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
)
QWEN35_08B = Architecture(
    "Qwen3.5-0.8B",
    "qwen3_5_text",
    {
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
)
LFM2_350M = Architecture(
    "LFM2-350M",
    "lfm2",
    {
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
)
GEMMA3_1B = Architecture(
    "Gemma 3 1B",
    "gemma3_text",
    {
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
    },
)
# Qwen3's own mixtures of experts are too large to compare in float32 on one device.
SMALL_MOE = Architecture(
    "Qwen3 MoE, 0.8B",
    "qwen3_moe",
    QWEN3_06B.sizes
    | {"num_hidden_layers": 12, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
)


def shipped_template(name: str) -> str:
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def trained_tokenizer(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerFast:
    """Return a byte-level BPE of at most this size, with Qwen2.5's chat template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=shipped_template("qwen2_5"),
    )
