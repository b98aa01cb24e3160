"""Lets a CPU take the attention paths of a GPU. Only the innermost kernel of each is replaced, by plain arithmetic."""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.nn.attention.flex_attention import create_mask
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations import flex_attention

from arrowfeed.training.folding import varlen
from arrowfeed.training.folding.cost import Estimate

TILE = 16


def attention(query, key, value, sees, scale, softcap=None):
    """The states are [tokens, heads, width]."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[-1] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, value.float()).to(query.dtype)


def variable_lengths(query, key, value, query_bounds, key_bounds, most_queries, most_keys, scale, left, softcap=None):
    """Like FlashAttention 3, it loads a tile of values past the end of each row, and gives them the weight zero."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (most_queries, most_keys)
    outputs = []
    for queries, (first, stop) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        own, loaded = query[slice(*queries)], slice(first, min(stop + TILE, len(key)))
        back = torch.arange(stop - len(own), stop)[:, None] - torch.arange(loaded.start, loaded.stop)
        sees = (back >= 0) & (back <= (left if left >= 0 else stop))
        outputs.append(attention(own, key[loaded], value[loaded], sees, scale, softcap))
    return torch.cat(outputs)


@contextmanager
def torch_kernel(monkeypatch, calls):
    """torch's own `varlen_attn` runs, down to the two operators that only a GPU has."""

    def forward(query, key, value, *sizes_and_flags, scale=None, window_size_left=-1, window_size_right=-1, **_):
        assert window_size_right == 0
        calls.append(len(query))
        output = variable_lengths(query, key, value, *sizes_and_flags[:4], scale, window_size_left)
        return output, *(torch.zeros(1) for _ in range(4))

    def backward(gradient, query, key, value, output, lse, *sizes_and_flags, scale=None, window_size_left=-1, **_):
        def run(*states):
            return variable_lengths(*states, *sizes_and_flags[:4], scale, window_size_left)

        return torch.func.vjp(run, query, key, value)[1](gradient)

    monkeypatch.setattr(varlen, "has_torch_kernel", lambda *_: True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield "sdpa"


@contextmanager
def flash_back_end(monkeypatch, calls):
    """transformers' own back end runs, down to the two functions of the package flash-attn."""

    def flash_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert causal
        calls.append(len(q))
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return variable_lengths(q, k, v, *sizes, softmax_scale, window_size[0], softcap)

    def flash_batch(q, k, v, **options):
        width = q.shape[1]
        bounds = torch.arange(len(q) + 1, dtype=torch.int32) * width
        flat = (states.flatten(0, 1) for states in (q, k, v))
        return flash_varlen(*flat, bounds, bounds, width, width, **options).view(q.shape)

    with_cache = [None] if hasattr(flash, "_flash_with_kvcache_fn") else []
    functions = flash_batch, flash_varlen, *with_cache, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    yield "flash_attention_2"


def pairs_of(block_mask):
    """Return [rows, queries, keys], as FlexAttention reads the mask: it asks `mask_mod` only in the partial blocks."""
    rows, _, queries, keys = block_mask.shape

    def spread(counts, numbers):
        is_listed = torch.arange(numbers.shape[-1]) < counts[..., None]
        blocks = torch.zeros_like(is_listed).scatter(-1, numbers.long(), is_listed)
        return blocks.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :queries, :keys]

    asked = create_mask(block_mask.mask_mod, rows, 1, queries, keys, device="cpu")
    partial = spread(block_mask.kv_num_blocks, block_mask.kv_indices)
    return (spread(block_mask.full_kv_num_blocks, block_mask.full_kv_indices) | (partial & asked))[:, 0]


@contextmanager
def flex(monkeypatch, calls):
    def compiled(query, key, value, *, block_mask, scale, **_):
        calls.append(query.shape[2])
        sees = pairs_of(block_mask)
        sees |= ~sees.any(-1, keepdim=True)  # Padding on the left sees nothing, and would become NaN.
        rows = zip(*(states.transpose(1, 2) for states in (query, key, value)), sees, strict=True)
        return torch.stack([attention(*row, scale) for row in rows]).transpose(1, 2)

    monkeypatch.setattr(flex_attention, "compile_friendly_flex_attention", compiled)
    with torch.compiler.set_stance("force_eager"):
        yield "flex_attention"


@contextmanager
def padded_batch(monkeypatch, calls):
    """As on a GPU that has no kernel for variable lengths."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def counted(query, *args, **options):
        calls.append(query.shape[2])
        return sdpa(query, *args, **options)

    monkeypatch.setattr(Estimate, "by_segment", False)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    yield "sdpa"


KERNELS = {each.__name__: each for each in (torch_kernel, flash_back_end, flex, padded_batch)}
