"""A random ModernBERT-base and a random SmolVLM-256M, with their tokenizer and processor."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from benchmarks.made_up import own_tokenizer
from benchmarks.random_models import TOKEN_IDS, shipped_template

_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def encoder_tokenizer() -> Any:
    tokenizer = own_tokenizer()
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"})
    ends = [("[CLS]", tokenizer.cls_token_id), ("[SEP]", tokenizer.sep_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="[CLS] $A [SEP]", special_tokens=ends)
    return tokenizer


def encoder(tokenizer: Any, *, is_tiny: bool, family: str = "modernbert") -> Any:
    """A config's defaults are the sizes of its family's base model."""
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos", "cls", "sep")}
    sizes = _TINY | {"vocab_size": 1024} if is_tiny else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **ids)
    return transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="sdpa")


@dataclass(frozen=True)
class ImageModel:
    is_tiny: bool

    @property
    def _tile(self) -> int:
        return 32 if self.is_tiny else 512

    @property
    def _patch(self) -> int:
        return 4 if self.is_tiny else 16

    def processor(self) -> Any:
        tokenizer = own_tokenizer()
        tokenizer.chat_template = None
        tokenizer.add_tokens(["<global-img>"], special_tokens=True)
        kind = getattr(transformers, "Idefics3ImageProcessorPil", None) or transformers.Idefics3ImageProcessor
        size = {"longest_edge": self._tile}
        return transformers.Idefics3Processor(
            kind(size=size, max_image_size=size, do_image_splitting=False),
            tokenizer,
            image_seq_len=(self._tile // self._patch // 4) ** 2,
            chat_template=shipped_template("idefics3"),
        )

    def build(self, device: str, dtype: torch.dtype, attention: str = "sdpa", **_: Any) -> Any:
        text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
        text |= {"num_key_value_heads": 3, "vocab_size": 49_280}
        tower = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
        if self.is_tiny:
            text, tower = _TINY | {"vocab_size": 1024}, _TINY
        config = transformers.Idefics3Config(
            text_config=text | TOKEN_IDS | {"model_type": "llama"},
            vision_config=tower | {"image_size": self._tile, "patch_size": self._patch},
            scale_factor=4,
            image_token_id=self.processor().image_token_id,
            pad_token_id=TOKEN_IDS["pad_token_id"],
        )
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForImageTextToText.from_config(
                config, dtype=dtype, attn_implementation=attention
            )
