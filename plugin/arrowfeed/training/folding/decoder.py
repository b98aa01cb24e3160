"""One forward pass of a decoder on a folded batch, with its outputs spread back to the padded shape."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from arrowfeed.chat.compat import attention_of, first_layers_config, has_only_attention
from arrowfeed.core.compat import allow_more_compiling, forward_hooks_of
from arrowfeed.rows.folding import Fold
from arrowfeed.rows.forest import Forest
from arrowfeed.training.folding.attention import FLEX, accept_folded_masks, is_flash
from arrowfeed.training.folding.cost import Estimate, LayerSizes
from arrowfeed.training.folding.masks import MIXER_MASK_MAKER, making_folded_masks
from arrowfeed.training.folding.mixers import MixerMask, has_stray_convolution, possible_mixers
from arrowfeed.training.folding.mixers_on_rows import MixersOnRows
from arrowfeed.training.folding.mixers_on_runs import MixersOnRuns, can_hand_on_states, padding_leaves_no_state
from arrowfeed.training.folding.noise import Noise
from arrowfeed.training.folding.on_device import FoldOnDevice, ForestOnDevice, sent_to

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl", "deepspeed", "arrowfeed")
_KERNEL_LIBRARIES = ("bitsandbytes", "torchao", "liger_kernel", "fla", "mamba_ssm")

# These are values of a config's `layer_types`. The last of each set is from earlier releases of transformers.
_WITH_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding", "attention"}
_WITHOUT_ATTENTION = {"linear_attention", "conv", "mlp", "moe", "mamba"}
# What a mixer copies for a token is about this many times as wide as the model.
_COPIED_BY_A_MIXER = 8
_LAUNCHES_FOR_RUNS = 64  # The copies, and a few calls of a recurrence in the place of one.

_Plan = TypeVar("_Plan", bound=ForestOnDevice)


class Decoder:
    """The part of a model that lies below its head."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.module = _without_shell(model.base_model)
        self._config = model.config.get_text_config()
        self.files = _files_of(self.module)
        self.layers = _layers_of(self._text_model())
        """They are found before FSDP or a checkpoint wrapper takes their place in the model."""
        self._layer_types = set(getattr(self._config, "layer_types", None) or ())
        self._is_hybrid = not has_only_attention(model)
        self.mixers = possible_mixers(self._text_model()) if self._is_hybrid else []

    def obstacle(self) -> str | None:
        """Return why this model cannot be folded, in words that follow its name, or None if it can."""
        if unknown := self._layer_types - _WITH_ATTENTION - _WITHOUT_ATTENTION:
            return f"has layers of the type {min(unknown)!r}, which cannot be shown a folded row"
        if self._is_hybrid and not self._hands_its_mixers_a_mask():
            return "has recurrent or convolution layers that do not take transformers' mask for such layers"
        if getattr(self._config, "attn_temperature_tuning", False):
            return "scales its queries by their place in the row"
        if hasattr(self._config, "rel_extent"):
            return "biases its attention by distances in the row"
        if self.module is self.model or not self.layers or not hasattr(self._config, "hidden_size"):
            return "has a decoder that cannot be told from its head"
        if self._has_attention and not self._uses("create_causal_mask"):
            return "does not make its causal mask with transformers' function"
        if self._has_attention and not self._uses("eager_attention_forward"):
            return "does not attend through transformers' attention interface"
        return None

    def tree_obstacle(self) -> str | None:
        """Return why this model cannot run a tree, in words that follow its name, or None if it can."""
        if obstacle := self.obstacle():
            return obstacle
        implementation = attention_of(self._config)
        if implementation not in ("sdpa", "eager", FLEX) and not is_flash(implementation):
            return f"attends with {implementation!r}, which needs whole rows"
        if "chunked_attention" in self._layer_types or not getattr(self._config, "is_causal", True):
            return "has a mask that is neither causal nor a sliding window"
        if self._is_hybrid and not self._can_hand_on_states:
            return "has recurrent layers that cannot start a branch from its parent's state"
        return None

    def _uses(self, function: str) -> bool:
        return any(function in vars(file) for file in self.files)

    @property
    def _has_attention(self) -> bool:
        if self._layer_types:
            return bool(self._layer_types & _WITH_ATTENTION)
        return not self._is_hybrid or hasattr(first_layers_config(self._config), "num_attention_heads")

    def _hands_its_mixers_a_mask(self) -> bool:
        if not self.mixers or has_stray_convolution(self._text_model(), self.mixers):
            return False
        # A model without attention may hand on the mask that it was given.
        return self._uses(MIXER_MASK_MAKER) or not self._has_attention

    @cached_property
    def _can_hand_on_states(self) -> bool:
        return can_hand_on_states(self.mixers, self.files, self._layer_types)

    @cached_property
    def mixes_padded_rows(self) -> bool:
        """Whether the recurrent or convolution layers of a folded batch run on all of its rows."""
        return self._is_hybrid and not (self._can_hand_on_states and padding_leaves_no_state(self.mixers))

    @cached_property
    def noise(self) -> Noise:
        return Noise(self._text_model(), self.model.get_input_embeddings())

    @cached_property
    def sizes(self) -> LayerSizes:
        sizes = LayerSizes.of(self._config)
        if not self._is_hybrid:
            return sizes
        copied = _COPIED_BY_A_MIXER * self._config.hidden_size
        if self.mixes_padded_rows:
            return replace(sizes, spread_width=copied)
        return replace(sizes, copied_width=copied, added_launches=_LAUNCHES_FOR_RUNS)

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
        # Under ZeRO-3, reading a weight by its name gathers it, and not every rank gets here.
        return next(self.model.get_input_embeddings().parameters()).dtype

    def estimate(self, fold: Fold, device: torch.device) -> Estimate:
        return Estimate(fold, self.sizes, attention_of(self._config), device, self.precision(device))

    def plan(self, fold: Fold, device: torch.device, *, as_tree: bool = False) -> FoldOnDevice:
        by_segment = self.estimate(fold, device).by_segment
        return self._accepted(FoldOnDevice(fold, device, attention_of(self._config), by_segment, is_tree=as_tree))

    def _accepted(self, plan: _Plan) -> _Plan:
        if plan.implementation == FLEX:
            allow_more_compiling(self)  # Folded rows and the guard's batch are new shapes to FlexAttention.
        accept_folded_masks(plan, self.files)
        return plan

    def as_tree(
        self,
        forward: Callable[..., Any],
        forest: Forest,
        ids: Tensor,
        places: np.ndarray | None = None,
        /,
        **options: Any,
    ) -> Any:
        """Run a row whose tokens are this forest, or lie at these `places` in it. The outputs have the row's shape."""
        plan = self._accepted(ForestOnDevice(forest, ids.device, attention_of(self._config)))
        if places is None:
            return self.run(forward, plan, ids, torch.ones_like(ids), **options)
        [picks] = sent_to(ids.device, places)
        distinct = ids.new_empty(1, forest.size).index_copy_(1, picks, ids)
        outputs = self.run(forward, plan, distinct, torch.ones_like(ids), **options)
        return _spread(outputs, lambda states: states.index_select(0, picks.to(states.device))[None])

    def run(
        self, forward: Callable[..., Any], plan: ForestOnDevice, ids: Tensor, mask: Tensor, /, **options: Any
    ) -> Any:
        """Run the decoder's `forward` on the distinct tokens of a batch or of a tree, as one row."""
        row = plan.gather(ids)[None] if isinstance(plan, FoldOnDevice) else ids
        inputs = {"input_ids": row, "position_ids": plan.positions[None], "use_cache": False}
        if "cache_position" in inspect.signature(type(self.module).forward).parameters:
            inputs["cache_position"] = plan.positions
        mixer_mask = self._mixer_mask(plan) if self._is_hybrid else None
        if self._is_hybrid and not self._uses(MIXER_MASK_MAKER):
            options["attention_mask"] = mixer_mask
        with (
            making_folded_masks(plan, mask, self.files, mixer_mask),
            self.noise.as_for_rows_of(mask.shape[1], plan.forest.size),
        ):
            outputs = forward(**options | inputs)
        if self._has_attention and plan.calls == 0:
            raise RuntimeError("the model's attention does not go through transformers' attention interface")
        if mixer_mask is not None and mixer_mask.calls == 0:
            raise RuntimeError("the model's recurrent or convolution layers were not handed their mask")
        return outputs

    def _mixer_mask(self, plan: ForestOnDevice) -> MixerMask:
        if isinstance(plan, FoldOnDevice) and not plan.is_tree and self.mixes_padded_rows:
            return MixersOnRows(plan, self.mixers)
        return MixersOnRuns(plan, self.mixers, self.files)

    def folded(self, forward: Callable[..., Any], fold: Fold, ids: Tensor, mask: Tensor, /, **options: Any) -> Any:
        """Run the batch folded, and return the decoder's outputs in the batch's shape."""
        plan = self.plan(fold, ids.device)
        return _spread(self.run(forward, plan, ids, mask, **options), plan.spread)


def _spread(outputs: Any, spread: Callable[[Tensor], Tensor]) -> Any:
    """Give a folded pass's outputs the batch's shape. `spread` turns an axis of tokens into rows and columns."""
    outputs["last_hidden_state"] = spread(outputs["last_hidden_state"].squeeze(0))
    if outputs.get("hidden_states"):
        outputs["hidden_states"] = tuple(spread(states.squeeze(0)) for states in outputs["hidden_states"])
    if outputs.get("router_logits"):  # The auxiliary loss then counts a shared prefix once for each row.
        by_row = (spread(logits.flatten(0, -2)).flatten(0, 1) for logits in outputs["router_logits"])
        outputs["router_logits"] = tuple(by_row)
    return outputs


def model_in(wrapped: nn.Module) -> PreTrainedModel | None:
    """Return transformers' model inside any wrappers, or None if there is none."""
    return next((module for module in wrapped.modules() if isinstance(module, PreTrainedModel)), None)


def _without_shell(base: nn.Module) -> nn.Module:
    """OPT's base model only holds the decoder, and its head calls that directly."""
    parts = dict(base.named_children())
    return parts["decoder"] if parts.keys() == {"decoder"} and isinstance(parts["decoder"], PreTrainedModel) else base


def _files_of(decoder: nn.Module) -> set[ModuleType]:
    """Return the Python modules that define this model, the models inside it, and their base classes."""
    models = [module for module in decoder.modules() if isinstance(module, PreTrainedModel)]
    return {sys.modules[base.__module__] for model in models for base in type(model).__mro__}


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the members of the model's largest list of modules, and the others of their classes in any stack."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    largest: Any = max(lists, key=lambda members: len(list(members.modules())), default=[])
    classes = {type(layer) for layer in largest}
    return [module for members in lists for module in members if type(module) in classes]


def _package_of(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]
