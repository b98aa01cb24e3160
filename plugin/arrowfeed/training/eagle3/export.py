"""A draft as a folder with `config.json` and `model.safetensors`, laid out for SGLang, vLLM and SpecForge."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, PretrainedConfig

from arrowfeed.core.errors import printable, warn
from arrowfeed.training.eagle3.model import Eagle3Draft
from arrowfeed.training.eagle3.target import Target

ARCHITECTURE = "LlamaForCausalLMEagle3"
_EMBEDDING = "embed_tokens.weight"
_LAYERS = "eagle_aux_hidden_state_layer_ids"
# Only these are written. Keys such as `norm_output` select other models, and not the same one in every loader.
_SETTINGS = (
    "model_type",
    "num_hidden_layers",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "rope_parameters",
    "max_position_embeddings",
    "vocab_size",
    "draft_vocab_size",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    _LAYERS,
)


def save_draft(draft: Eagle3Draft, target: Target, folder: str | Path, *, to_resume: bool = False) -> None:
    """Write the draft in the target's dtype, with the target's embedding.

    `to_resume` keeps the precision of training and leaves out the embedding, which the servers take from the target.
    """
    tensors = draft.state_dict()
    if not to_resume:
        tensors = {name: t.to(target.embedding.dtype) if t.is_floating_point() else t for name, t in tensors.items()}
        tensors[_EMBEDDING] = target.embedding.detach()
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_serving_config(draft.config, target), indent=2) + "\n")


def load_draft(folder: str | Path) -> Eagle3Draft:
    """Read what `save_draft` wrote, in float32."""
    settings = json.loads(file.read_text()) if (file := Path(folder, "config.json")).exists() else {}
    if settings.get("architectures") != [ARCHITECTURE] or not settings.keys() >= set(_SETTINGS):
        raise ValueError(
            f"{printable(str(folder))} does not hold a draft that arrowfeed saved. Give the output_dir of a draft run."
        )
    draft = Eagle3Draft(LlamaConfig(**{name: settings[name] for name in _SETTINGS}))
    tensors = load_file(Path(folder, "model.safetensors"))
    tensors.pop(_EMBEDDING, None)
    draft.load_state_dict(tensors)
    return draft


def warn_of_misread_layers(target: PretrainedConfig, layers: Sequence[int]) -> None:
    """For the families with DeepSeek's latent attention, SGLang guesses from the first id how layers are counted."""
    if layers[0] != 2 and getattr(target, "kv_lora_rank", None):
        warn(
            f"target_layers starts at {layers[0]}. For a {target.model_type} target, SGLang then feeds the draft other "
            "layers than it is trained on, and few tokens are accepted. To serve with SGLang, start at 2."
        )


def _serving_config(config: LlamaConfig, target: Target) -> dict[str, Any]:
    # The servers run the draft in the dtype named here, on the target's hidden states.
    dtype = str(target.embedding.dtype).removeprefix("torch.")
    return {
        "architectures": [ARCHITECTURE],
        **{name: getattr(config, name) for name in _SETTINGS},
        "dtype": dtype,
        # vLLM reads the list above, which counts layers by their input. SGLang and SpecForge count by their output.
        "eagle_config": {_LAYERS: [layer - 1 for layer in getattr(config, _LAYERS)], "use_aux_hidden_state": True},
        # The spellings that loaders built on transformers 4 read.
        "torch_dtype": dtype,
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_scaling": None,
    }
