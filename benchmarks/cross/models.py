"""Tiny random models with real tokenizers. They are saved, because a command takes only a model's name."""

from pathlib import Path

from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

from benchmarks.mlm import TOKENIZERS
from benchmarks.trainers import tokenizer_with
from tests import images

_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
_LAYERS_FOR_A_DRAFT = 7


def save_model(name: str, folder: Path) -> None:
    if name == "vision":
        processing_class = images.processor_of("smolvlm")
        model = images.model_of("smolvlm", processing_class)
    elif name == "encoder":
        processing_class = AutoTokenizer.from_pretrained(TOKENIZERS["BERT"])
        model = BertForMaskedLM(BertConfig(vocab_size=len(processing_class), num_hidden_layers=1, **_SIZES))
    else:
        processing_class = tokenizer_with("qwen3" if name == "agent" else None)
        layers = _LAYERS_FOR_A_DRAFT if name == "target" else 1
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(processing_class), num_hidden_layers=layers, **_SIZES))
    model.save_pretrained(folder)
    processing_class.save_pretrained(folder)
