"""A target from its name: checked before any weight is read, then put on one device, or sharded over all."""

import copy
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.utils import find_adapter_config_file

from arrowfeed.core.errors import warn
from arrowfeed.training.eagle3.model import Eagle3Draft, draft_config
from arrowfeed.training.eagle3.sharding import ShardedLayers
from arrowfeed.training.eagle3.target import Target, checked_layers, decoder_of, layers_of, one_state_each

_FINDING = ("revision", "trust_remote_code", "cache_dir", "token", "subfolder", "local_files_only")
_NOT_FOR_CONFIG = ("config", "dtype", "torch_dtype", "quantization_config")


class TargetSource:
    """`model` is a model, or a name to load with `options`. Raises ValueError if no draft, or not `draft`, fits it."""

    def __init__(
        self, model: Any, options: Any, layers: Sequence[int] | None, draft: Eagle3Draft | None = None
    ) -> None:
        self._model, self._options = model, options or {}
        self._is_name = isinstance(model, str | os.PathLike)
        self._finding = {name: value for name, value in self._options.items() if name in _FINDING}
        if options and not self._is_name:
            warn("The target is already loaded, so `model_init_kwargs` is ignored.")
        self.config = self._read_config() if self._is_name else model.config
        self.text_config = self.config.get_text_config()
        self._maker: Any = _maker_of(self.config) if self._is_name else None
        if draft is not None:
            layers = _check_fit(draft.config, self.text_config, layers)
        self.layers = checked_layers(layers, self.text_config.num_hidden_layers)
        draft_config(self.text_config, self.layers, 1)
        if self._is_name:
            self._check_states()
        asked = self._options.get("quantization_config")
        is_undone = asked.get("dequantize") if isinstance(asked, dict) else getattr(asked, "dequantize", False)
        self._is_quantized = bool(asked or getattr(self.config, "quantization_config", None)) and not is_undone

    def _read_config(self) -> PretrainedConfig:
        """The one that `from_pretrained` will use."""
        if isinstance(given := self._options.get("config"), PretrainedConfig):
            return given
        options = {name: value for name, value in self._options.items() if name not in _NOT_FOR_CONFIG}
        place = {name: value for name, value in self._finding.items() if name != "trust_remote_code"}
        try:
            return AutoConfig.from_pretrained(given or self._model, **options)
        except (OSError, ValueError):
            if (adapter := find_adapter_config_file(str(self._model), **place)) is None:
                raise
        return AutoConfig.from_pretrained(json.loads(Path(adapter).read_bytes())["base_model_name_or_path"], **options)

    def tokenizer(self) -> Any:
        if not (name := self._model if self._is_name else self._model.name_or_path):
            raise ValueError("The target was not loaded by name, so give its tokenizer as `processing_class`.")
        return AutoTokenizer.from_pretrained(name, **self._finding)

    def load(self, device: torch.device) -> Target:
        # A quantized model is made on its device, and may not be moved.
        model = self._loaded({"device_map": {"": device}} if self._is_quantized else {})
        is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
        return Target(model if is_placed else model.to(device), self.layers)

    def check_sharding(self) -> None:
        if self._is_quantized or self._options.get("device_map") or getattr(self._model, "hf_device_map", None):
            raise ValueError(
                "shard_target takes a target that is not quantized and has no device_map. For one that is saved "
                "quantized, give model_init_kwargs a quantization_config with dequantize=True."
            )

    def load_sharded(self, args: Any) -> Target:
        """The ranks of a machine take turns, so that its memory holds the whole target at most once."""
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh(args.device.type, (args.world_size,))
        turns = torch.tensor(args.local_process_index + 1, device=args.device)
        torch.distributed.all_reduce(turns, torch.distributed.ReduceOp.MAX)
        for turn in range(int(turns)):
            if turn == args.local_process_index:
                shards = ShardedLayers(layers_of(decoder_of(model := self._loaded({}))), mesh)
                model.to(args.device)
            args.distributed_state.wait_for_everyone()
        return Target(model, self.layers, shards)

    def _loaded(self, defaults: dict[str, Any]) -> PreTrainedModel:
        return self._maker.from_pretrained(self._model, **defaults | self._options) if self._maker else self._model

    def _check_states(self) -> None:
        """Runs the target without weights, up to its first layer. One that cannot run so is checked once loaded."""
        seen = []

        def stop(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append(args[0] if args else kwargs["hidden_states"])
            raise StopIteration

        with suppress(Exception), torch.device("meta"):
            trust = self._finding.get("trust_remote_code", False)
            decoder = decoder_of(self._maker.from_config(copy.deepcopy(self.config), trust_remote_code=trust))
            layers_of(decoder)[0].register_forward_pre_hook(stop, with_kwargs=True)
            decoder(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False)
        for states in seen:
            one_state_each(states, self.text_config, 1)


def _check_fit(draft: PretrainedConfig, target: PretrainedConfig, layers: Sequence[int] | None) -> list[int]:
    """Returns the layers that the draft reads."""
    own = draft.eagle_aux_hidden_state_layer_ids
    saved, given = (
        (draft.hidden_size, draft.vocab_size, own),
        (target.hidden_size, target.vocab_size, [*(layers or own)]),
    )
    if saved != given:
        raise ValueError(
            f"The draft in draft_path is for a target whose width, vocabulary and target_layers are {saved}, "
            f"but these are {given}. Give the target that it was trained with, and leave out target_layers."
        )
    return own


def _maker_of(config: PretrainedConfig) -> Any:
    if not config.is_encoder_decoder:
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise ValueError(f"The target is a {config.model_type} model, but a draft needs a causal language model.")
