"""One forward pass of a decoder on a folded batch, with its outputs spread back to the padded shape."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from arrowfeed.chat.compat import attention_of, has_only_attention
from arrowfeed.core.compat import forward_hooks_of, wrapped
from arrowfeed.rows.folding import Fold
from arrowfeed.training.folding.attention import FoldedMask, FoldOnDevice, accept_folded_masks

# A model's file imports those that it needs.
MASK_MAKERS = (
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_masks_for_generate",  # Models that take images use it for every pass.
)
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "peft.", "trl.", "deepspeed.", "arrowfeed.")
_NOISE = ("dropout", "pdrop", "layerdrop", "jitter", "neftune")


class Decoder:
    """The part of a model that lies below its head."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.module = model.base_model
        self._config = model.config.get_text_config()
        self._files = _files_of(self.module)

    def obstacle(self) -> str | None:
        """Return why this model cannot be folded, in words that follow its name, or None if it can."""
        if not has_only_attention(self.model):
            return "has recurrent or convolution layers, in which no mask keeps rows apart"
        if getattr(self._config, "attn_temperature_tuning", False):
            return "scales its queries by their place in the row"
        if self.module is self.model:
            return "has a decoder that cannot be told from its head"
        if not any("create_causal_mask" in vars(file) for file in self._files):
            return "does not make its causal mask with transformers' function"
        return None

    @cached_property
    def noise(self) -> str | None:
        """Return the name of a setting that makes a training pass random, or None if there is none."""
        for name, module in self._text_layers().named_modules():
            if isinstance(module, nn.Dropout) and module.p > 0:
                return "lora_dropout" if "lora" in name else "dropout"
            for setting, value in vars(module).items():
                if isinstance(value, int | float) and value > 0 and any(word in setting for word in _NOISE):
                    return setting
        return None

    def _text_layers(self) -> nn.Module:
        """Leave out the towers of a model that takes images, which do not run on text."""
        for module in self.module.modules():
            if getattr(module, "config", None) is self._config:
                return module
        return self.module

    def has_foreign_hooks(self) -> bool:
        """Return whether a user's hook gets an inner module's output, which a folded pass gives in another shape."""
        _, *inner_modules = self.module.modules()
        for module in inner_modules:
            for hook in forward_hooks_of(module):
                function = hook.func if isinstance(hook, partial) else hook
                if not getattr(function, "__module__", "").startswith(_LIBRARIES):
                    return True
        return False

    def folded(
        self,
        forward: Callable[..., Any],
        fold: Fold,
        ids: Tensor,
        mask: Tensor,
        by_segment: bool | None = None,
        /,
        **options: Any,
    ) -> Any:
        """Run the decoder's `forward` on the batch's distinct tokens, and return its outputs in the batch's shape."""
        plan = FoldOnDevice(fold, ids.device, attention_of(self._config), by_segment)
        accept_folded_masks(plan, self._files)
        positions = plan.sources % ids.shape[1]
        inputs = {"input_ids": ids.flatten()[plan.sources][None], "position_ids": positions[None], "use_cache": False}
        if "cache_position" in inspect.signature(type(self.module).forward).parameters:
            inputs["cache_position"] = positions
        with ExitStack() as patches:
            for file, name in product(self._files, MASK_MAKERS):
                if name in vars(file):
                    patches.enter_context(wrapped(file, name, partial(_folded_mask, plan, mask, name)))
            outputs = forward(**options | inputs)
        if plan.calls == 0:
            raise RuntimeError("the model's attention does not go through transformers' attention interface")
        outputs["last_hidden_state"] = plan.spread(outputs["last_hidden_state"][0])
        if outputs.get("hidden_states"):
            outputs["hidden_states"] = tuple(plan.spread(states[0]) for states in outputs["hidden_states"])
        if outputs.get("router_logits"):  # The auxiliary loss then counts a shared prefix once for each row.
            spread = (plan.spread(logits.flatten(0, -2)).flatten(0, 1) for logits in outputs["router_logits"])
            outputs["router_logits"] = tuple(spread)
        return outputs


def _files_of(decoder: nn.Module) -> set[ModuleType]:
    """Return the Python modules that define this model, the models inside it, and their base classes."""
    models = [module for module in decoder.modules() if isinstance(module, PreTrainedModel)]
    return {sys.modules[base.__module__] for model in models for base in type(model).__mro__}


def _folded_mask(
    plan: FoldOnDevice, padding: Tensor, name: str, make: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for the mask maker `name`. The model calls it for the folded row, and `make` gets the padded batch."""
    given = dict(zip(inspect.signature(make).parameters, args, strict=False)) | kwargs
    if isinstance(given.get("attention_mask"), FoldedMask):  # An outer model has made it already.
        return given["attention_mask"]
    make_padded = partial(make, **_for_the_padded_batch(given, plan, padding))
    if name != "create_masks_for_generate":
        return FoldedMask(plan, make_padded, is_causal=name == "create_causal_mask" and _is_plain_causal(given))

    def folded(mask: Any) -> FoldedMask:
        return FoldedMask(plan, lambda: mask, is_causal=False)

    masks = make_padded()
    return {kind: folded(mask) for kind, mask in masks.items()} if isinstance(masks, dict) else folded(masks)


def _for_the_padded_batch(given: dict[str, Any], plan: FoldOnDevice, padding: Tensor) -> dict[str, Any]:
    """Return the arguments that a mask maker would have got without folding."""
    columns = torch.arange(padding.shape[1], device=padding.device)
    embeddings = "input_embeds" if "input_embeds" in given else "inputs_embeds"  # transformers has renamed it.
    padded = given | {"attention_mask": padding, embeddings: given[embeddings].new_empty(*padding.shape, 0)}
    if "position_ids" in given:
        padded["position_ids"] = columns[None]
    if "cache_position" in given:
        padded["cache_position"] = columns
    if isinstance(given.get("block_sequence_ids"), Tensor):  # It says which image each token belongs to.
        padded["block_sequence_ids"] = plan.spread(given["block_sequence_ids"][0])
    return padded


def _is_plain_causal(given: dict[str, Any]) -> bool:
    if any(given.get(name) is not None for name in ("or_mask_function", "and_mask_function", "block_sequence_ids")):
        return False
    return getattr(given["config"], "is_causal", True)
