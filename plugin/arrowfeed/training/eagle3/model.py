"""The EAGLE-3 draft: one Llama-style layer that reads a token's embedding beside a state.

A slot's first state is a projection of three of the target's hidden states. Each step turns the state and the next
token into a new state, from which the head predicts the token after that. Parameters carry the names that SGLang,
vLLM and SpecForge load. The embedding is the target's and is not part of this module.

Inputs have no batch axis: the documents of a batch are laid end to end.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, PretrainedConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding, rotate_half

from arrowfeed.chat.compat import first_layers_config
from arrowfeed.training.eagle3.attention import UnrolledAttention, document_lengths
from arrowfeed.training.eagle3.loss import Scores, TargetOutputs, distillation_loss
from arrowfeed.training.eagle3.target import Target
from arrowfeed.training.eagle3.vocabulary import vocabulary_map
from arrowfeed.training.kernels import kernels_for_any_shape

DraftAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
Rotation = tuple[Tensor, Tensor]


class Eagle3Draft(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(3 * config.hidden_size, config.hidden_size, bias=False)
        self.midlayer = _Layer(config)
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
        self.rotary = LlamaRotaryEmbedding(config)
        for name, table in vocabulary_map(np.arange(config.draft_vocab_size), config.vocab_size).items():
            # vLLM refuses a map for a draft that has all of the target's tokens.
            # SpecForge needs the map, so it cannot load such a draft.
            self.register_buffer(name, table, persistent=config.draft_vocab_size < config.vocab_size)
        self.register_load_state_dict_pre_hook(_drop_needless_map)

    @classmethod
    def for_target(cls, target: Target, tokens: np.ndarray) -> "Eagle3Draft":
        """An untrained draft over these target tokens. Its head starts as the target's, so it need not relearn it."""
        draft = cls(draft_config(target.config, target.layers, len(tokens)))
        start = vocabulary_map(tokens, target.vocab_size)
        head = target.model.get_output_embeddings().weight
        if head.shape == (target.vocab_size, draft.config.hidden_size):  # A quantized head has another shape.
            start["lm_head.weight"] = head[torch.from_numpy(tokens).to(head.device)]
        draft.load_state_dict(start, strict=False)
        return draft

    @property
    def target_tokens(self) -> Tensor:
        """The target's id for each of the draft's tokens."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def step(self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: DraftAttention) -> Tensor:
        rotation = self.rotary(states, positions[None])
        with kernels_for_any_shape():
            return self.midlayer(embeddings.to(self.norm.weight.dtype), states, rotation, attend)

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(self.norm(states))

    def project(self, features: Tensor) -> Tensor:
        """The first state of each slot, from the target's three states there."""
        return self.fc(features.to(self.fc.weight.dtype))

    def unroll(self, features: Tensor, embeddings: Tensor, positions: Tensor, steps: int) -> list[Tensor]:
        """The training-time test: every slot's state after each step, where step k of slot i is fed token i + k + 1.

        A slot near the end of a document is fed the next one's tokens. No other slot sees that, and it is not trained.
        """
        attend = UnrolledAttention(document_lengths(positions))
        states = [self.project(features)]
        for step in range(steps):
            states.append(self.step(embeddings.roll(-step - 1, 0), states[-1], positions + step, attend))
        return states[1:]

    def forward(self, targets: TargetOutputs, step_weights: Sequence[float]) -> tuple[Tensor, Scores]:
        """The loss summed over the target's trained positions."""
        states = self.unroll(targets.features, targets.embeddings, targets.positions, len(step_weights))
        # Step k reaches position t from slot t - k - 1. Where that is outside the document, the loss drops it.
        slots = [(targets.trained - step - 1).clamp(min=0) for step in range(len(states))]
        outputs = self.norm(torch.stack([state[slot] for state, slot in zip(states, slots, strict=True)]))
        return distillation_loss(outputs, self.lm_head.weight, self.target_tokens, targets, step_weights)


class _Layer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = LlamaMLP(config)

    def forward(self, embeddings: Tensor, states: Tensor, rotation: Rotation, attend: DraftAttention) -> Tensor:
        joined = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], dim=-1)
        states = states + self.self_attn(joined, rotation, attend)
        return states + self.mlp(self.post_attention_layernorm(states))


class _Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.heads, self.head_size = config.num_attention_heads, config.head_dim
        self.q_proj = nn.Linear(2 * config.hidden_size, self.heads * self.head_size, bias=False)
        self.k_proj = nn.Linear(2 * config.hidden_size, config.num_key_value_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(2 * config.hidden_size, config.num_key_value_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(self.heads * self.head_size, config.hidden_size, bias=False)

    def forward(self, inputs: Tensor, rotation: Rotation, attend: DraftAttention) -> Tensor:
        query, key, value = (self._by_head(linear(inputs)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        cos, sin = rotation
        query, key = (part * cos + rotate_half(part) * sin for part in (query, key))
        return self.o_proj(attend(query, key, value).transpose(0, 1).flatten(1))

    def _by_head(self, flat: Tensor) -> Tensor:
        """[query heads, slots, head size]; a key or value head is repeated for each query head that shares it."""
        heads = flat.unflatten(1, (-1, self.head_size)).transpose(0, 1)
        return heads if len(heads) == self.heads else heads.repeat_interleave(self.heads // len(heads), dim=0)


def _drop_needless_map(draft: Eagle3Draft, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """arrowfeed 0.1.0 saved one whatever the size of the vocabulary."""
    if draft.config.draft_vocab_size == draft.config.vocab_size:
        for name in ("d2t", "t2d"):
            tensors.pop(prefix + name, None)


def draft_config(target: PretrainedConfig, layers: Sequence[int], draft_vocab_size: int) -> LlamaConfig:
    """The sizes of the target's first layer, as far as a Llama layer can have them."""
    first_layer = first_layers_config(target)

    def setting(name: str, default: Any = None) -> Any:
        value = getattr(first_layer, name, None)
        return default if value is None else value

    def size(name: str, default: int) -> int:
        return value[0] if isinstance(value := setting(name, default), list | tuple) else value

    width = target.hidden_size
    heads = size("num_attention_heads", max(1, width // 64))
    head_size, key_heads = size("head_dim", width // heads), size("num_key_value_heads", heads)
    if width % heads:  # The servers refuse that in a Llama config. A power of two also suits tensor parallelism.
        heads = math.gcd(width, 2 ** int(math.log2(heads)))
    rope = setting("rope_parameters", {})
    theta = rope.get("full_attention", rope).get("rope_theta", 10_000.0)
    return LlamaConfig(
        num_hidden_layers=1,
        hidden_size=width,
        intermediate_size=size("intermediate_size", 4 * width),
        num_attention_heads=heads,
        num_key_value_heads=math.gcd(heads, key_heads),
        head_dim=head_size,
        rms_norm_eps=setting("rms_norm_eps", 1e-6),
        # The draft learns its own use of positions, so it takes plain rotary, which all three loaders compute alike.
        rope_parameters={"rope_type": "default", "rope_theta": float(theta)},
        max_position_embeddings=setting("max_position_embeddings", 2048),
        vocab_size=target.vocab_size,
        draft_vocab_size=draft_vocab_size,
        eagle_aux_hidden_state_layer_ids=list(layers),
        tie_word_embeddings=False,
        **{name: setting(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    )
