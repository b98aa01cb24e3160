"""Real processors around the small tokenizer, and a tiny random model that takes images."""

import torch
import transformers

from tests.chat.reference import shipped
from tests.support import small_tokenizer


def _tokenizer(**special_tokens):
    tokenizer = small_tokenizer()
    tokenizer.chat_template = None  # As in many checkpoints, only the processor has one.
    tokenizer.add_special_tokens({"extra_special_tokens": list(special_tokens.values())})
    tokenizer._set_model_specific_special_tokens(special_tokens)
    return tokenizer


def gemma3_processor(template="gemma3"):
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = getattr(transformers, "Gemma3ImageProcessorPil", None) or transformers.Gemma3ImageProcessor
    size = {"height": 16, "width": 16}
    return transformers.Gemma3Processor(
        images(size=size), tokenizer, chat_template=shipped(template), image_seq_length=4
    )


def tiny_gemma3(processor):
    torch.manual_seed(0)
    tokenizer = processor.tokenizer
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**sizes, "vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 8},
        vision_config={**sizes, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def save_image_model(folder, template="gemma3"):
    processor = gemma3_processor(template)
    tiny_gemma3(processor).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
