"""The frozen model that a draft learns to predict.

Two shortcuts are taken, and each is checked on a few tokens when the target is wrapped. Packed documents share one
forward pass if restarting the positions really isolates them; otherwise each runs alone. Logits are computed from the
last hidden state, and only where they are needed.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from arrowfeed.chat.compat import is_recurrent
from arrowfeed.training.eagle3.attention import document_lengths
from arrowfeed.training.eagle3.loss import TargetOutputs
from arrowfeed.training.eagle3.vocabulary import check_highest_id

PASS_TOKENS = 4096
"""Documents share a forward pass up to this length. Most attention kernels isolate them by a mask of its square."""


class Target:
    """`layers` are the three layers whose inputs the draft reads; layer 0's input is the embedding."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[int] | None = None) -> None:
        self.model = model.eval().requires_grad_(False)
        self.config = model.config.get_text_config()
        self.layers = _checked_layers(layers, self.config.num_hidden_layers)
        self.embedding = model.get_input_embeddings().weight
        self.vocab_size = self.config.vocab_size
        self._check_logits()
        self.isolates_documents = self._isolates_documents()

    @torch.no_grad()
    def outputs_for(self, input_ids: Tensor, position_ids: Tensor, loss_mask: Tensor) -> TargetOutputs:
        """For documents laid end to end. One starts wherever the position is 0."""
        ids, positions = input_ids.flatten(), position_ids.flatten()
        check_highest_id(int(ids.max()), self.vocab_size)
        sizes = _pass_sizes(document_lengths(positions), PASS_TOKENS if self.isolates_documents else 0)
        passes = zip(ids[None].split(sizes, dim=1), positions[None].split(sizes, dim=1), strict=True)
        runs = [self.states(tokens, position_ids=places, use_cache=False) for tokens, places in passes]
        features, last = (torch.cat(parts) for parts in zip(*runs, strict=True))
        return TargetOutputs(
            features=features,
            embeddings=self.embed(ids),
            positions=positions,
            trained=is_trained(position_ids, loss_mask).flatten().nonzero()[:, 0],
            target_logits=lambda indices: self.logits(last[indices]),
        )

    def states(self, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        """The draft's features and the last hidden state of every token, without the batch axis."""
        # Given a list, recent releases of transformers keep only those layers' states; earlier ones keep them all.
        outputs = self.model.base_model(input_ids=input_ids, output_hidden_states=list(self.layers), **inputs)
        features = [outputs.hidden_states[layer].to(input_ids.device) for layer in self.layers]
        return torch.cat(features, dim=-1).flatten(0, 1), outputs.last_hidden_state.to(input_ids.device).flatten(0, 1)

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
        expected = self.model(input_ids=ids, use_cache=False).logits[0].float()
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
        self.cache = DynamicCache() if _has_only_attention(target) else None
        renamed = "cache" in inspect.signature(target.model.base_model.forward).parameters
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


def is_trained(position_ids: Tensor, loss_mask: Tensor) -> Tensor:
    """A document's first token has no slot before it to predict from."""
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


def _has_only_attention(target: Target) -> bool:
    kinds = set(getattr(target.config, "layer_types", None) or ())
    return not is_recurrent(target.model) and kinds <= {"full_attention", "sliding_attention", "chunked_attention"}


def _checked_layers(layers: Sequence[int] | None, depth: int) -> tuple[int, ...]:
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
