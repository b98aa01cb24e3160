"""Makes a model's own calls of transformers' mask functions return a `FoldedMask` or a `MixerMask`."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.training.folding.attention import Causal, FoldedMask
from arrowfeed.training.folding.mixers import MixerMask
from arrowfeed.training.folding.on_device import ForestOnDevice

_FOR_ALL_LAYERS = "create_masks_for_generate"  # Models that take images use it for every pass.
_LAYER_TYPES = {
    "create_causal_mask": "full_attention",
    "create_sliding_window_causal_mask": "sliding_attention",
    "create_chunked_causal_mask": "chunked_attention",
}
MASK_MAKERS = (*_LAYER_TYPES, _FOR_ALL_LAYERS)
"""A model's file imports those that it needs."""
MIXER_MASK_MAKER = "create_recurrent_attention_mask"


@contextmanager
def making_folded_masks(
    plan: ForestOnDevice, padding: Tensor, model_files: Collection[ModuleType], mixer_mask: MixerMask | None
) -> Iterator[None]:
    with ExitStack() as patches:
        for file, name in product(model_files, MASK_MAKERS):
            if name in vars(file):
                patches.enter_context(wrapped(file, name, partial(_folded_mask, plan, padding, name)))
        for file in model_files:
            if mixer_mask is not None and MIXER_MASK_MAKER in vars(file):
                patches.enter_context(replaced(file, MIXER_MASK_MAKER, lambda *args, **kwargs: mixer_mask))
        yield


def _folded_mask(
    plan: ForestOnDevice, padding: Tensor, name: str, make: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for the mask maker `name`. The model calls it for the folded row, and `make` gets the padded batch."""
    given = dict(zip(inspect.signature(make).parameters, args, strict=False)) | kwargs
    if isinstance(given.get("attention_mask"), FoldedMask):  # An outer model has made it already.
        return given["attention_mask"]
    make_padded = cache(partial(make, **_for_the_padded_batch(given, padding)))
    if name != _FOR_ALL_LAYERS:
        return FoldedMask(plan, make_padded, _pattern(_LAYER_TYPES[name], given))

    def of_type(layer_type: str) -> FoldedMask:
        return FoldedMask(plan, lambda: make_padded()[layer_type], _pattern(layer_type, given))

    config = given["config"].get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        return {layer_type: of_type(layer_type) for layer_type in set(layer_types)}
    if getattr(config, "sliding_window", None):
        return FoldedMask(plan, make_padded, _pattern("sliding_attention", given))
    layer_type = "chunked_attention" if getattr(config, "attention_chunk_size", None) else "full_attention"
    return FoldedMask(plan, make_padded, _pattern(layer_type, given))


def _for_the_padded_batch(given: dict[str, Any], padding: Tensor) -> dict[str, Any]:
    """Return the arguments that a mask maker would have got without folding."""
    columns = torch.arange(padding.shape[1], device=padding.device)
    embeddings = "input_embeds" if "input_embeds" in given else "inputs_embeds"  # transformers has renamed it.
    padded = given | {"attention_mask": padding, embeddings: given[embeddings].new_empty(*padding.shape, 0)}
    if "position_ids" in given:
        padded["position_ids"] = columns[None]
    if "cache_position" in given:
        padded["cache_position"] = columns
    if isinstance(given.get("block_sequence_ids"), Tensor):  # It says which image each token belongs to: none.
        padded["block_sequence_ids"] = given["block_sequence_ids"].new_full(padding.shape, -1)
    return padded


def _pattern(layer_type: str, given: dict[str, Any]) -> Causal | None:
    """Return what the mask of such a layer is, or None if only the mask itself can tell."""
    config = given["config"].get_text_config()
    # A folded pass has no images, so `block_sequence_ids` puts no token in a block.
    if given.get("or_mask_function") or given.get("and_mask_function") or not getattr(config, "is_causal", True):
        return None
    if layer_type == "full_attention":
        return Causal()
    if layer_type == "sliding_attention":
        return Causal(config.sliding_window)
    return None
