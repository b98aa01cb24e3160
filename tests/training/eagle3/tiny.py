"""Tiny targets, drafts and batches."""

import os

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from arrowfeed.training.eagle3.model import Eagle3Draft
from arrowfeed.training.eagle3.target import Target

# Otherwise SpecForge's draft spends a minute compiling itself.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

VOCAB_SIZE = 200
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def tiny_model(family="llama", **overrides):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**SIZES, **overrides}))


def tiny_pair(model=None, draft_vocab_size=120):
    """A target and a draft whose norms differ from one another, so that mixing them up shows."""
    target = Target(model or tiny_model())
    tokens = np.sort(np.random.default_rng(0).choice(target.vocab_size, draft_vocab_size, replace=False))
    draft = Eagle3Draft.for_target(target, tokens)
    for name, weight in draft.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return target, draft


def random_documents(*lengths):
    """Pairs of ids and loss mask."""
    random = torch.Generator().manual_seed(1)
    return [
        (torch.randint(3, VOCAB_SIZE, (n,), generator=random), torch.rand(n, generator=random) < 0.7) for n in lengths
    ]


def packed_lesson(target, documents):
    ids, mask = (torch.cat(parts)[None] for parts in zip(*documents, strict=True))
    return target.outputs_for(ids, torch.cat([torch.arange(len(ids)) for ids, _ in documents])[None], mask)
