"""Real processors around the small tokenizer, tiny random models that take images, and pictures."""

import random

import numpy as np
import torch
import transformers
from PIL import Image

from tests.chat.reference import shipped
from tests.support import sentence, small_tokenizer


def _tokenizer(**special_tokens):
    tokenizer = small_tokenizer()
    tokenizer.chat_template = None  # As in many checkpoints, only the processor has one.
    tokenizer.add_special_tokens({"extra_special_tokens": list(special_tokens.values())})
    tokenizer._set_model_specific_special_tokens(special_tokens)
    return tokenizer


def gemma3_processor(template="gemma3"):
    tokenizer = _tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    images = _pil("Gemma3ImageProcessor")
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


def _pil(name):
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def smolvlm_processor(template="idefics3"):
    """SmolVLM's own checkpoints have this processor and this model."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = _tokenizer(image_token="<image>")
    tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
    images = _pil("Idefics3ImageProcessor")(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=shipped(template))


class _WithoutVideo:
    """The video processor needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None if argument is None else super().check_argument_for_proper_class(name, argument)

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer", "video_processor"]

    def save_pretrained(self, folder, **options):
        return self.image_processor.save_pretrained(folder)


class Qwen2_5Processor(_WithoutVideo, transformers.Qwen2_5_VLProcessor):
    pass


class Qwen3Processor(_WithoutVideo, transformers.Qwen3VLProcessor):
    pass


def qwen_processor(template="qwen2_5_vl"):
    ends = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = _tokenizer(image_token="<|image_pad|>", video_token="<|video_pad|>", **ends)
    images = _pil("Qwen2VLImageProcessor")(patch_size=4, merge_size=2, min_pixels=64, max_pixels=1600)
    kind = Qwen3Processor if template == "qwen3_vl" else Qwen2_5Processor
    return kind(images, tokenizer, None, chat_template=shipped(template))


def llava_processor(template="llava_next"):
    images = _pil("CLIPImageProcessor")(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(
        images, _tokenizer(image_token="<image>"), chat_template=shipped(template), **options
    )


# Weights large enough for a wrong position or a leak to show far above rounding.
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES["initializer_range"] = 0.3
_TOWER = {**_SIZES, "image_size": 16, "patch_size": 4}


def _text(processor, **more):
    return {**_SIZES, "vocab_size": len(processor.tokenizer), "num_key_value_heads": 1, "pad_token_id": 2, **more}


def _smolvlm(processor):
    text = _text(processor, model_type="llama")
    config = transformers.Idefics3Config(
        text_config=text, vision_config=_TOWER, scale_factor=2, image_token_id=processor.image_token_id, pad_token_id=2
    )
    return transformers.Idefics3ForConditionalGeneration(config)


def _qwen(processor):
    names = ("image_token", "video_token", "vision_start_token", "vision_end_token")
    ids = {f"{name}_id": getattr(processor.tokenizer, f"{name}_id") for name in names}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = _text(processor, head_dim=16, rope_parameters=rope, bos_token_id=1, eos_token_id=2)
    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 4,
    }
    if isinstance(processor, Qwen3Processor):
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, **ids)
        return transformers.Qwen3VLForConditionalGeneration(config)
    tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, **ids)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def _gemma3(processor):
    tokenizer, layers = processor.tokenizer, ["sliding_attention", "full_attention"]
    config = transformers.Gemma3Config(
        text_config=_text(processor, head_dim=16, layer_types=layers, sliding_window=8),
        vision_config={**_TOWER, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    # It starts at zero, and then no image would count.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return model


def _llava(processor):
    config = transformers.LlavaConfig(
        text_config=_text(processor, model_type="llama"),
        vision_config={**_TOWER, "model_type": "clip_vision_model"},
        image_token_index=processor.image_token_id,
    )
    return transformers.LlavaForConditionalGeneration(config)


FAMILIES = {
    "smolvlm": (smolvlm_processor, _smolvlm),
    "qwen2_5_vl": (qwen_processor, _qwen),
    "qwen3_vl": (lambda: qwen_processor("qwen3_vl"), _qwen),
    "gemma3": (gemma3_processor, _gemma3),
    "llava": (llava_processor, _llava),
}


def processor_of(family):
    return FAMILIES[family][0]()


def model_of(family, processor):
    torch.manual_seed(0)
    return FAMILIES[family][1](processor)


def picture(seed, size=None, mode="RGB"):
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(12, 70, 2)
    return Image.fromarray(rng.integers(256, size=(height, width, 4), dtype=np.uint8)).convert(mode)


def image_chats(folder, count=12, seed=0):
    """In TRL's layout, with no image, one or two, which are saved in the folder and named by their whole paths."""
    rng, rows = random.Random(seed), []
    for row in range(count):
        paths = [folder / f"{seed}-{row}-{number}.png" for number in range((1, 2, 0, 1)[row % 4])]
        for number, path in enumerate(paths):
            picture([seed, row, number]).save(path)
        roles = ("user", "assistant") * rng.randint(1, 2)
        messages = [{"role": role, "content": f"{role[0]} {sentence(rng, 4)} {row}"} for role in roles]
        rows.append({"messages": messages, "images": list(map(str, paths))})
    return rows
