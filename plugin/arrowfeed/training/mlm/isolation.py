"""Keeping the documents of a packed row from seeing each other in an encoder.

Positions restart at each document, and attention gets a block-diagonal additive mask of rows x length x length. It has
to be additive: eager attention adds a boolean mask as zeros and ones, without complaint.
"""

from dataclasses import dataclass
from typing import Any

import torch

from arrowfeed.chat.compat import attention_of, let_masks_through

POSITIONS_AFTER_PAD_ID = ("roberta", "xlm-roberta")


@dataclass(frozen=True, kw_only=True)
class Isolation:
    first_position: int
    sliding_window: int | None = None
    """ModernBERT takes one mask for each kind of layer, and leaves the window of its local layers to the caller."""

    @classmethod
    def known_for(cls, model: Any) -> "Isolation | None":
        """From the config alone. None for an architecture that has to be tried."""
        config = model.config
        if attention_of(config) not in ("sdpa", "eager"):
            raise ValueError(
                f"Packing needs attn_implementation 'sdpa' or 'eager', not {attention_of(config)!r}, which "
                "does not take the mask that keeps documents apart. Change it, or turn packing off."
            )
        if config.model_type == "bert":
            return cls(first_position=0)
        if config.model_type == "modernbert":
            isolation = cls(first_position=0, sliding_window=config.local_attention // 2)
            let_masks_through(model, holder=isolation)
            return isolation
        if config.model_type in POSITIONS_AFTER_PAD_ID:
            return cls(first_position=_after_pad_id(config))
        return None

    @classmethod
    def for_model(cls, model: Any, length: int, wrapped: Any = None) -> "Isolation":
        """How to isolate documents in this model. An unknown architecture is tried on a row of `length` tokens.

        A sharded model runs only as a whole, through the `wrapped` module, and every rank must make the call.
        """
        if known := cls.known_for(model):
            return known
        config, failures = model.config, []
        for candidate in (cls(first_position=0), cls(first_position=_after_pad_id(config))):
            if (failure := candidate.failure_in(model, length, wrapped)) is None:
                return candidate
            failures.append(failure)
        raise ValueError(
            f"Packed documents cannot be isolated in {config.model_type!r} models: {failures[0]}. "
            "Turn packing off, or fill rows with join_temp_data_context_window instead."
        )

    def inputs(self, document_ids: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """The model's `attention_mask` and `position_ids`, given each token's document, and 0 at padding."""
        columns = torch.arange(document_ids.shape[1], device=document_ids.device)
        starts = (document_ids != document_ids.roll(1, dims=1)) * columns
        positions = columns - starts.cummax(dim=1).values + self.first_position
        together = document_ids[:, None, :, None] == document_ids[:, None, None, :]
        mask: Any = _additive(together, dtype)
        if self.sliding_window is not None:
            near = (columns[:, None] - columns).abs() <= self.sliding_window
            mask = {"full_attention": mask, "sliding_attention": _additive(together & near, dtype)}
        return {"attention_mask": mask, "position_ids": positions}

    @torch.no_grad()
    def failure_in(self, model: Any, length: int, wrapped: Any = None) -> str | None:
        """Why a packed row gives this model other states than its documents do alone, or None if it does not."""
        generator = torch.Generator().manual_seed(0)
        vocab_size, cut = model.config.vocab_size, max(1, length // 3)
        ids, others = torch.randint(vocab_size // 2, vocab_size - 1, (2, 1, length), generator=generator).to(
            model.device
        )
        in_second = torch.arange(length, device=model.device)[None] >= cut
        isolated = self.inputs(in_second + 1, model.dtype)
        encoder, was_training = model.base_model if wrapped is None else wrapped, model.training
        model.eval()
        alone = torch.cat([encoder(input_ids=part)[0] for part in (ids[:, :cut], ids[:, cut:])], dim=1)
        try:
            packed = encoder(input_ids=ids, **isolated)[0]
            beside_another = encoder(input_ids=ids.where(in_second, others), **isolated)[0]
        except Exception as error:  # Each architecture has its own way to reject a mask it does not expect.
            return f"the model rejects the mask or the positions ({type(error).__name__}: {error})"
        finally:
            model.train(was_training)
        # Equal shapes round alike, so this finds a leak far smaller than the tolerance below.
        if not torch.equal(packed[:, cut:], beside_another[:, cut:]):
            return "one document changes the states of another"
        # A wrapper may compute in half precision, whatever the type of the weights.
        tolerance = 2e-3 if model.dtype == torch.float32 and wrapped is None else 5e-2
        if not (packed - alone).abs().max() <= tolerance * alone.abs().max():
            return "a packed document gets other states than it does alone"
        return None


def _after_pad_id(config: Any) -> int:
    return (getattr(config, "pad_token_id", None) or 0) + 1


def _additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)
