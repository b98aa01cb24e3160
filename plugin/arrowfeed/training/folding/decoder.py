"""One forward pass of a decoder on a folded batch, with its outputs spread back to the padded shape."""

import inspect
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from arrowfeed.chat.compat import attention_of, has_only_attention
from arrowfeed.core.compat import allow_more_compiling, forward_hooks_of
from arrowfeed.rows.folding import Fold
from arrowfeed.training.folding.attention import FLEX, accept_folded_masks
from arrowfeed.training.folding.cost import Estimate, LayerSizes
from arrowfeed.training.folding.masks import making_folded_masks
from arrowfeed.training.folding.noise import Noise
from arrowfeed.training.folding.on_device import FoldOnDevice

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl", "deepspeed", "arrowfeed")
_KERNEL_LIBRARIES = ("bitsandbytes", "torchao", "liger_kernel", "fla", "mamba_ssm")


class Decoder:
    """The part of a model that lies below its head."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.module = model.base_model
        self._config = model.config.get_text_config()
        self.files = _files_of(self.module)
        self.layers = _layers_of(self._text_model())
        """They are found before FSDP or a checkpoint wrapper takes their place in the model."""

    def obstacle(self) -> str | None:
        """Return why this model cannot be folded, in words that follow its name, or None if it can."""
        if not has_only_attention(self.model):
            return "has recurrent or convolution layers, in which no mask keeps rows apart"
        if getattr(self._config, "attn_temperature_tuning", False):
            return "scales its queries by their place in the row"
        if self.module is self.model or not self.layers:
            return "has a decoder that cannot be told from its head"
        if not any("create_causal_mask" in vars(file) for file in self.files):
            return "does not make its causal mask with transformers' function"
        if not any("eager_attention_forward" in vars(file) for file in self.files):
            return "does not attend through transformers' attention interface"
        return None

    @cached_property
    def noise(self) -> Noise:
        return Noise(self._text_model(), self.model.get_input_embeddings())

    @cached_property
    def sizes(self) -> LayerSizes:
        return LayerSizes.of(self._config)

    def _text_model(self) -> nn.Module:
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
                if _package_of(hook.func if isinstance(hook, partial) else hook) not in _LIBRARIES:
                    return True
        return False

    def has_foreign_layers(self) -> bool:
        """Return whether any part of a layer is the user's own code, or code that came with the model."""
        packages = {_package_of(type(module)) for layer in self.layers for module in layer.modules()}
        return not packages <= {*_LIBRARIES, *_KERNEL_LIBRARIES}

    def precision(self, device: torch.device) -> torch.dtype:
        """Return the type in which a pass that starts now multiplies."""
        if torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        return self.model.get_input_embeddings().weight.dtype

    def estimate(self, fold: Fold, device: torch.device) -> Estimate:
        return Estimate(fold, self.sizes, attention_of(self._config), device, self.precision(device))

    def plan(self, fold: Fold, device: torch.device) -> FoldOnDevice:
        plan = FoldOnDevice(fold, device, attention_of(self._config), self.estimate(fold, device).by_segment)
        if plan.implementation == FLEX:
            allow_more_compiling(self)  # Folded rows and the guard's batch are new shapes to FlexAttention.
        accept_folded_masks(plan, self.files)
        return plan

    def run(self, forward: Callable[..., Any], plan: FoldOnDevice, ids: Tensor, mask: Tensor, /, **options: Any) -> Any:
        """Run the decoder's `forward` on the batch's distinct tokens, as one row."""
        inputs = {"input_ids": plan.gather(ids)[None], "position_ids": plan.positions[None], "use_cache": False}
        if "cache_position" in inspect.signature(type(self.module).forward).parameters:
            inputs["cache_position"] = plan.positions
        with making_folded_masks(plan, mask, self.files), self.noise.as_for_rows_of(ids.shape[1], len(plan.sources)):
            outputs = forward(**options | inputs)
        if plan.calls == 0:
            raise RuntimeError("the model's attention does not go through transformers' attention interface")
        return outputs

    def folded(self, forward: Callable[..., Any], fold: Fold, ids: Tensor, mask: Tensor, /, **options: Any) -> Any:
        """Run the batch folded, and return the decoder's outputs in the batch's shape."""
        plan = self.plan(fold, ids.device)
        outputs = self.run(forward, plan, ids, mask, **options)
        outputs["last_hidden_state"] = plan.spread(outputs["last_hidden_state"].squeeze(0))
        if outputs.get("hidden_states"):
            outputs["hidden_states"] = tuple(plan.spread(states.squeeze(0)) for states in outputs["hidden_states"])
        if outputs.get("router_logits"):  # The auxiliary loss then counts a shared prefix once for each row.
            spread = (plan.spread(logits.flatten(0, -2)).flatten(0, 1) for logits in outputs["router_logits"])
            outputs["router_logits"] = tuple(spread)
        return outputs


def _files_of(decoder: nn.Module) -> set[ModuleType]:
    """Return the Python modules that define this model, the models inside it, and their base classes."""
    models = [module for module in decoder.modules() if isinstance(module, PreTrainedModel)]
    return {sys.modules[base.__module__] for model in models for base in type(model).__mro__}


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the members of the model's largest list of modules."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda members: len(list(members.modules())), default=[]))


def _package_of(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]
