"""What arrowfeed knows of the inside of transformers: its processors, and every use of a private name but Trainer's.

Jinja's private names are here too. tests/test_compat.py fails when one of them goes.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator

from arrowfeed.core.compat import keep_while_alive, wrapped

ENCODING_METHODS = ("__call__", "_encode_plus")
"""A tokenizer that overrides one of these encodes in a way of its own."""
MACRO_BODY = "_func"
"""The function of a Jinja macro, which takes one value for each parameter."""


class OutputThroughEnvironment(CodeGenerator):
    """A template makes text with `environment.text_of` in the place of `str`, and `text_of_all` in that of `~`."""

    def _output_child_pre(self, node: Any, frame: Any, finalize: Any) -> None:
        self.write("environment.text_of(")

    def visit_Concat(self, node: nodes.Concat, frame: Any) -> None:
        self.write("environment.text_of_all(")
        self.visit(nodes.Tuple(node.nodes, "load"), frame)
        self.write(")")


_TEMPLATE_UTILS = "transformers.utils.chat_template_utils"
_imported_alone: list[ModuleType] = []


def import_template_utils_alone() -> None:
    """Import the one module that rendering needs. The `__init__` files above it take as long as all else in a worker.

    No trace stays in `sys.modules`, so transformers can still be imported whole. No other thread may be importing.
    """
    if "transformers" in sys.modules:
        return
    try:
        for package in ("transformers", "transformers.utils"):
            if (spec := find_spec(package)) is not None:
                sys.modules[package] = module_from_spec(spec)
        with suppress(ImportError):  # In this release it needs its packages, and so is imported with them later.
            _imported_alone.append(import_module(_TEMPLATE_UTILS))
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]


def _template_utils() -> Any:
    return _imported_alone[0] if _imported_alone else import_module(_TEMPLATE_UTILS)


def json_encoder() -> Callable[[Any], str]:
    """Return `json.dumps` with `ensure_ascii=False`. It keeps its encoder, which `JSONEncoder` makes on each call."""
    # The arguments: no check for cycles, no indent, the separators, unsorted and unskipped keys, and NaN allowed.
    in_pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
        None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ": ", ", ", False, False, True
    )
    return lambda value: "".join(in_pieces(value, 0))


def template_environment() -> Any:
    """The Jinja environment in which chat templates run."""
    return _template_utils()._compile_jinja_template("").environment


@cache
def message_rewrites() -> tuple[bool, Callable[[list], list]]:
    """Whether `apply_chat_template` drops null fields, and how it renames reasoning. Earlier releases do neither."""
    utils = _template_utils()
    return hasattr(utils, "_normalize_chat_messages"), getattr(utils, "_alias_reasoning_fields", list)


def attention_of(config: Any) -> str:
    return config._attn_implementation


def first_layers_config(config: Any) -> Any:
    """Return the config of the text model's first layer. Where layers differ in size, the model's own has no sizes."""
    config = config.get_text_config()
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def has_only_attention(model: Any) -> bool:
    """Return whether the model has no recurrent or convolution layer.

    Earlier releases mark a model that has one. Later ones list its layers, unless none of those is attention.
    """
    config = model.config.get_text_config()
    if getattr(model, "_is_stateful", False) or not hasattr(first_layers_config(config), "num_attention_heads"):
        return False
    layer_types = set(getattr(config, "layer_types", None) or ())
    return layer_types <= {"full_attention", "sliding_attention", "chunked_attention"}


def let_masks_through(model: Any, holder: Any) -> None:
    """Let ModernBERT take its two masks while `holder` exists. In transformers 5.0 it makes them from a 2-D one."""
    for module in model.modules():
        if hasattr(module, "_update_attention_mask"):
            keep_while_alive(holder, wrapped(module, "_update_attention_mask", _given_or_own_masks))


def _given_or_own_masks(make_masks: Callable[..., Any], mask: Any, **options: Any) -> Any:
    if isinstance(mask, dict):
        return mask["full_attention"], mask["sliding_attention"]
    return make_masks(mask, **options)


def parsing_as_json(field: str) -> Callable[[Any], Any]:
    """For a subclass of TrainingArguments with a further field that holds a dict, which a flag gives as text."""

    def add(config_type: Any) -> Any:
        config_type._VALID_DICT_FIELDS = [*config_type._VALID_DICT_FIELDS, field]
        return config_type

    return add


def is_processor(processing_class: Any) -> bool:
    # By name, because importing the class would import torch.
    return any(base.__name__ == "ProcessorMixin" for base in type(processing_class).__mro__)


def tokenizer_of(processing_class: Any) -> Any:
    return processing_class.tokenizer if is_processor(processing_class) else processing_class


def takes_images(processing_class: Any) -> bool:
    return is_processor(processing_class) and hasattr(processing_class, "image_processor")


def image_token_of(processor: Any) -> int | None:
    """The id that an image's features take the place of. Some processors give the same name to their mark."""
    token = getattr(processor.tokenizer, "image_token", None) or getattr(processor, "image_token", None)
    return None if token is None else processor.tokenizer.convert_tokens_to_ids(str(token))


def count_image_tokens(processor: Any, width: int, height: int) -> int:
    """As the processor counts them without pixels. Not every one can, and not every count is right."""
    return int(processor._get_num_multimodal_tokens(image_sizes=[[height, width]])["num_image_tokens"][0])


def has_own_method(processing_class: Any) -> bool:
    """Whether `apply_chat_template` may do more with text than run the template, on the class or on the instance."""
    if "apply_chat_template" in vars(processing_class):
        return True
    if (method := getattr(type(processing_class), "apply_chat_template", None)) is None:
        return False
    module = getattr(method, "__globals__", {}).get("__name__", "")  # `functools.wraps` copies `__module__`.
    if is_processor(processing_class):  # Those of transformers differ only in how they treat other media.
        return not module.startswith("transformers.")
    return module != "transformers.tokenization_utils_base"


def has_own_choice(tokenizer: Any) -> bool:
    """Whether `get_chat_template` is not transformers' own."""
    names = getattr(tokenizer.get_chat_template, "__globals__", {})
    return names.get("__name__") != "transformers.tokenization_utils_base"


def adds_special_tokens(processing_class: Any) -> bool:
    """Whether a call on plain text adds the tokenizer's own, which some processors turn off."""
    if not is_processor(processing_class):
        return True
    return list(processing_class(text="a")["input_ids"][0]) == processing_class.tokenizer("a")["input_ids"]
