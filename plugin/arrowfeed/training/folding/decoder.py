"""One forward pass of a decoder on a folded batch, with its outputs spread back to the padded shape."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from arrowfeed.chat.compat import attention_of, is_recurrent
from arrowfeed.core.compat import forward_hooks_of, replaced
from arrowfeed.rows.folding import Fold
from arrowfeed.training.folding.attention import FoldedMask, FoldOnDevice, accept_folded_masks

_MASK_MAKERS: tuple[str, ...] = (
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
)
_MASK_MAKERS += ("create_masks_for_generate",)  # Models that take images use it for every pass.
LIBRARIES = ("torch.", "transformers.", "accelerate.", "peft.", "trl.", "deepspeed.", "arrowfeed.")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_NOISE = ("dropout", "pdrop", "layerdrop", "jitter", "neftune")


class Decoder:
    """The part of a model that lies below its head."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.module, self._config = model, model.base_model, model.config.get_text_config()
        kinds = (
            kind
            for module in self.module.modules()
            if isinstance(module, PreTrainedModel)
            for kind in type(module).__mro__
        )
        self._files = {sys.modules[kind.__module__] for kind in kinds}

    def obstacle(self) -> str | None:
        """Why it can never be folded."""
        config = self._config
        if is_recurrent(self.model) or not set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS:
            return "the model has recurrent or convolution layers, in which no mask keeps rows apart"
        if getattr(config, "attn_temperature_tuning", False):
            return "the model scales its queries by their place in the row"
        if self.module is self.model:
            return "the model's decoder cannot be told from its head"
        if not any("create_causal_mask" in vars(file) for file in self._files):
            return "the model does not make its causal mask with transformers' function"
        return None

    @cached_property
    def noise(self) -> str | None:
        """The setting that makes a training pass random. A shared prefix would share its noise."""
        # The towers of a model that takes images do not run on text.
        text = next(
            (each for each in self.module.modules() if getattr(each, "config", None) is self._config), self.module
        )
        for name, module in text.named_modules():
            if isinstance(module, nn.Dropout) and module.p > 0:
                return "lora_dropout" if "lora" in name else "dropout"
            for setting, value in vars(module).items():
                if isinstance(value, int | float) and value > 0 and any(word in setting for word in _NOISE):
                    return setting
        return None

    def has_foreign_hooks(self) -> bool:
        """Whether a user's code is handed the output of an inner module, which a folded pass gives in another shape."""
        hooks = (hook for module in list(self.module.modules())[1:] for hook in forward_hooks_of(module))
        return any(not getattr(getattr(hook, "func", hook), "__module__", "").startswith(LIBRARIES) for hook in hooks)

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
        implementation = attention_of(self._config)
        plan = FoldOnDevice(fold, ids.device, implementation, by_segment)
        accept_folded_masks(implementation, self._files)
        positions = plan.sources % ids.shape[1]
        inputs = {"input_ids": ids.flatten()[plan.sources][None], "position_ids": positions[None], "use_cache": False}
        if "cache_position" in inspect.signature(type(self.module).forward).parameters:
            inputs["cache_position"] = positions
        with ExitStack() as masks:
            for file, name in ((file, name) for file in self._files for name in _MASK_MAKERS if name in vars(file)):
                masks.enter_context(replaced(file, name, partial(_folded_mask, vars(file)[name], plan, mask)))
            outputs = forward(**options | inputs)
        if plan.calls == 0:
            raise RuntimeError("the model's attention does not go through transformers' attention interface")
        outputs["last_hidden_state"] = plan.spread(outputs["last_hidden_state"][0])
        if outputs.get("hidden_states"):
            outputs["hidden_states"] = tuple(plan.spread(states[0]) for states in outputs["hidden_states"])
        if outputs.get("router_logits"):  # So that the auxiliary loss counts a shared prefix once for each row.
            spread = (plan.spread(logits.flatten(0, -2)).flatten(0, 1) for logits in outputs["router_logits"])
            outputs["router_logits"] = tuple(spread)
        return outputs


def _folded_mask(make: Callable[..., Any], plan: FoldOnDevice, padding: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(inspect.signature(make).parameters, args, strict=False)) | kwargs
    if isinstance(given.get("attention_mask"), FoldedMask):  # An outer model has made it already.
        return given["attention_mask"]
    embeddings = "input_embeds" if "input_embeds" in given else "inputs_embeds"
    columns = torch.arange(padding.shape[1], device=padding.device)
    padded = {
        embeddings: given[embeddings].new_empty(*padding.shape, 0),
        "position_ids": columns[None],
        "cache_position": columns,
    }
    if isinstance(blocks := given.get("block_sequence_ids"), Tensor):  # Which image each token belongs to.
        padded["block_sequence_ids"] = plan.spread(blocks[0])
    given |= {name: value for name, value in padded.items() if name in given} | {"attention_mask": padding}
    if make.__name__ == "create_masks_for_generate":
        masks = make(**given)
        by_kind = masks.items() if isinstance(masks, dict) else [(None, masks)]
        folded = {kind: FoldedMask(plan, partial(lambda made: made, mask), is_causal=False) for kind, mask in by_kind}
        return folded.get(None, folded)
    is_altered = any(
        given.get(name) is not None for name in ("or_mask_function", "and_mask_function", "block_sequence_ids")
    )
    is_causal = make.__name__ == "create_causal_mask" and not is_altered and getattr(given["config"], "is_causal", True)
    return FoldedMask(plan, partial(make, **given), is_causal=is_causal)
