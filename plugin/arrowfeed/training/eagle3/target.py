"""The frozen model that a draft learns to predict.

Two shortcuts are taken, and each is checked on a few tokens when the target is wrapped. Packed documents share one
forward pass if restarting the positions really isolates them; otherwise each runs alone. Logits are computed from the
last hidden state, and only where they are needed.
"""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PretrainedConfig, PreTrainedModel

from arrowfeed.chat.compat import has_only_attention
from arrowfeed.training.eagle3.attention import document_lengths
from arrowfeed.training.eagle3.loss import TargetOutputs
from arrowfeed.training.eagle3.sharding import ShardedLayers
from arrowfeed.training.eagle3.vocabulary import check_fits_target
from arrowfeed.training.kernels import kernels_for_any_shape

PASS_TOKENS = 4096
"""Documents share a forward pass up to this length. Most attention kernels isolate them by a mask of its square."""


class Target:
    """`layers` are the three layers whose inputs the draft reads; layer 0's input is the embedding."""

    def __init__(
        self, model: PreTrainedModel, layers: Sequence[int] | None = None, shards: ShardedLayers | None = None
    ) -> None:
        self.model, self._shards = model.eval().requires_grad_(False), shards
        self.decoder = decoder_of(model)
        self.config = model.config.get_text_config()
        self.layers = checked_layers(layers, self.config.num_hidden_layers)
        self.embedding = model.get_input_embeddings().weight
        self.vocab_size = self.config.vocab_size
        self._check_logits()
        self.isolates_documents = self._isolates_documents()

    @torch.no_grad()
    def outputs_for(self, input_ids: Tensor, position_ids: Tensor, loss_mask: Tensor) -> TargetOutputs:
        """For documents laid end to end. One starts wherever the position is 0."""
        ids, positions = input_ids.flatten(), position_ids.flatten()
        check_fits_target(int(ids.max()), self.vocab_size)
        sizes = _pass_sizes(document_lengths(positions), PASS_TOKENS if self.isolates_documents else 0)
        passes = zip(ids[None].split(sizes, dim=1), positions[None].split(sizes, dim=1), strict=True)
        with self.together():
            runs = [self.states(tokens, position_ids=places, use_cache=False) for tokens, places in passes]
        features, last = (torch.cat(parts) for parts in zip(*runs, strict=True))
        return TargetOutputs(
            features=features,
            embeddings=self.embed(ids),
            positions=positions,
            trained=is_trained(position_ids, loss_mask).flatten().nonzero()[:, 0],
            target_logits=lambda indices: self.logits(last[indices]),
        )

    def together(self) -> AbstractContextManager[None]:
        """Every rank of a sharded target enters this, and may then make as many passes as it needs."""
        if self._shards is None:
            return nullcontext()
        return self._shards.together(partial(self.decoder, input_ids=self._probe([5]), use_cache=False))

    def states(self, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        """The draft's features and the last hidden state of every token, without the batch axis."""
        # Given a list, recent releases of transformers keep only those layers' states; earlier ones keep them all.
        outputs = self._run(self.decoder, input_ids=input_ids, output_hidden_states=list(self.layers), **inputs)
        states = [*(outputs.hidden_states[layer] for layer in self.layers), outputs.last_hidden_state]
        *features, last = (one_state_each(own, self.config, input_ids.numel()).to(input_ids.device) for own in states)
        return torch.cat(features, dim=-1), last

    def stop_tokens(self, tokenizer: Any) -> set[int]:
        ends = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def embed(self, ids: Tensor) -> Tensor:
        """Rows of the table as the servers read it, without the factor that some families apply."""
        return self.embedding[ids.to(self.embedding.device)].to(ids.device)

    def logits(self, last_states: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(last_states).to(last_states.device)
        if scale := getattr(self.config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):  # Gemma
            logits = (logits / cap).tanh() * cap
        return logits

    def _run(self, module: nn.Module, **inputs: Any) -> Any:
        with kernels_for_any_shape():
            return module(**inputs) if self._shards is None else self._shards.run(partial(module, **inputs))

    def _isolates_documents(self) -> bool:
        """Whether a packed document's states stay the same when the document before it changes."""
        positions = self._probe([0, 1, 2, 0, 1, 2])
        first, second = (
            self.states(self._probe([*before, 5, 6, 7]), position_ids=positions, use_cache=False)[1][3:]
            for before in ([8, 9, 10], [11, 12, 13])
        )
        return torch.allclose(first, second, rtol=1e-5, atol=1e-6)

    def _check_logits(self) -> None:
        ids = self._probe([5, 6, 7])
        expected = self._run(self.model, input_ids=ids, use_cache=False).logits[0].float()
        found = self.logits(self.states(ids, use_cache=False)[1]).float()
        if found.shape != expected.shape or (found - expected).norm() > 0.02 * expected.norm():
            raise ValueError(
                f"{type(self.model).__name__} does more than apply its head to its last hidden state, "
                "so arrowfeed cannot train a draft for it."
            )

    def _probe(self, values: list[int]) -> Tensor:
        return torch.tensor([values], device=self.embedding.device)


class TargetSequence:
    """One sequence that the target extends, and from which rejected tokens can be taken back."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ids: list[int] = []
        # A recurrent state cannot be wound back, so such a model reads the whole sequence each time.
        # Made without a config, the cache also keeps what has left a sliding window.
        self.cache = DynamicCache() if has_only_attention(target.model) else None
        renamed = "cache" in inspect.signature(target.decoder.forward).parameters
        self.inputs = {"cache" if renamed else "past_key_values": self.cache, "use_cache": self.cache is not None}

    def extend(self, ids: list[int]) -> tuple[Tensor, Tensor]:
        """The features and last hidden states of the new tokens."""
        self.ids += ids
        unread = torch.tensor([self.ids if self.cache is None else ids], device=self.target.embedding.device)
        features, last = self.target.states(unread, **self.inputs)
        return features[-len(ids) :], last[-len(ids) :]

    def take_back(self, count: int) -> None:
        if count:
            del self.ids[-count:]
            if self.cache is not None:
                self.cache.crop(-count)


def decoder_of(model: PreTrainedModel) -> nn.Module:
    """The text layers, without the head and any tower for images."""
    decoder = model.get_decoder()
    decoder = model.base_model if isinstance(decoder, nn.Linear) else decoder  # Some call their head the decoder.
    return decoder.model if decoder is model and hasattr(model, "model") else decoder


def layers_of(decoder: nn.Module) -> nn.ModuleList:
    lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def one_state_each(states: Tensor, config: PretrainedConfig, tokens: int) -> Tensor:
    """[tokens, width]. Gemma 3n stacks several streams, of which its layers compute one."""
    if states.ndim == 4 and hasattr(config, "altup_active_idx"):
        states = states[config.altup_active_idx]
    if states.shape != (1, tokens, config.hidden_size):
        raise ValueError(
            f"A {config.model_type} model has states of {states.numel() // tokens:,} numbers for each token, "
            f"where an EAGLE-3 draft needs them all to have its width, {config.hidden_size:,}. "
            "arrowfeed cannot train a draft for it."
        )
    return states[0]


def is_trained(position_ids: Tensor, loss_mask: Tensor) -> Tensor:
    """A document's first token has no slot before it to predict from.

    A position counts when the draft's input there is an answer token, as in serving. SpecForge's mask lags by one.
    """
    return loss_mask.bool() & (position_ids > 0)


def _pass_sizes(lengths: list[int], limit: int) -> list[int]:
    """Neighbouring documents joined, as long as they stay within the limit."""
    sizes = lengths[:1]
    for length in lengths[1:]:
        if sizes[-1] + length <= limit:
            sizes[-1] += length
        else:
            sizes.append(length)
    return sizes


def checked_layers(layers: Sequence[int] | None, depth: int) -> tuple[int, ...]:
    if depth < 4:
        raise ValueError(f"The target has {depth} layers, and a draft needs 4 or more: it reads three after the first.")
    chosen = (2, depth // 2, depth - 3) if layers is None else tuple(layers)
    if len(chosen) != 3 or not 0 < chosen[0] < chosen[1] < chosen[2] < depth:
        origin = "defaults to" if layers is None else "is"
        raise ValueError(
            f"target_layers {origin} {list(chosen)}, but the target has {depth} layers. "
            f"Set it to three increasing numbers from 1 to {depth - 1}."
        )
    return chosen
