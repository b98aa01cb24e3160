"""Attention over all segments of a folded batch, each with its own keys, under a causal mask at the bottom right.

On a GPU this is one call of a flash kernel. `by_segment` takes the same tensors, and makes one call for each segment.
All take states of [1, heads, tokens, width], and return [1, tokens, heads, width], as transformers' back ends do.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from transformers.integrations import sdpa_attention

from arrowfeed.core.compat import replaced
from arrowfeed.training.folding.on_device import SegmentKeys
from arrowfeed.training.kernels import kernels_for_any_shape

try:
    from torch.nn.attention.varlen import varlen_attn

    _VARLEN_OPTIONS = set(inspect.signature(varlen_attn).parameters)
except ImportError:  # Before torch 2.10.
    _VARLEN_OPTIONS = set()

Attend = Callable[..., tuple[Tensor, Any]]
"""One of transformers' attention back ends."""


def by_flash_back_end(attend: Attend, keys: SegmentKeys, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The back end applies the layer's own window, softcap, sinks and dropout."""
    output, _ = attend(
        query,
        keys.pick(key),
        keys.pick(value),
        None,
        cu_seq_lens_q=keys.query_bounds.to(query.device),
        cu_seq_lens_k=keys.key_bounds.to(query.device),
        max_length_q=max(keys.query_lengths),
        max_length_k=max(keys.key_lengths),
    )
    return output


def has_torch_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this torch has a kernel for variable lengths that runs on the device, in this precision."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return False
    return {"scale", "window_size"} <= _VARLEN_OPTIONS and torch.cuda.get_device_capability(device) >= (8, 0)


def fits_torch_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not has_torch_kernel(query.device, query.dtype) or query.shape[-1] % 8 != 0:
        return False
    mask, dropout, is_causal, has_grouped_heads = None, 0.0, False, True
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, mask, dropout, is_causal, has_grouped_heads))


def by_torch_kernel(
    keys: SegmentKeys, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None, window: int | None
) -> Tensor:
    query, key, value = (states.transpose(1, 2).squeeze(0) for states in (query, keys.pick(key), keys.pick(value)))
    options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
    if "enable_gqa" in _VARLEN_OPTIONS:
        options["enable_gqa"] = True
    else:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    bounds = keys.query_bounds.to(query.device), keys.key_bounds.to(query.device)
    output = varlen_attn(query, key, value, *bounds, max(keys.query_lengths), max(keys.key_lengths), **options)
    return output[None].contiguous()  # The kernel copies the query's strides, and a model may `view` its output.


@contextmanager
def lean_sdpa(device: torch.device) -> Iterator[None]:
    """Keep SDPA from the kernel that holds all scores, where the flash kernel cannot run, as on a T4 or in float32.

    Without a mask, transformers leaves grouped heads to SDPA. On a GPU only those two kernels take them.
    """
    repeats_heads = replaced(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False)
    with kernels_for_any_shape(), nullcontext() if device.type == "cpu" else repeats_heads:
        yield


def by_segment(
    attend: Attend, keys: SegmentKeys, query: Tensor, key: Tensor, value: Tensor, *, is_sdpa: bool, window: int | None
) -> Tensor:
    # One split has one gradient, where each slice would have its own, of the full size.
    queries = query.split(keys.query_lengths, dim=2)
    own_keys, own_values = (keys.pick(states).split(keys.key_lengths, dim=2) for states in (key, value))
    attend_once = partial(_one_segment, attend, is_sdpa, window)
    with lean_sdpa(query.device):
        outputs = list(map(attend_once, queries, own_keys, own_values))
    return torch.cat(outputs, dim=1)


def _one_segment(
    attend: Attend, is_sdpa: bool, window: int | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    earlier = keys - queries
    if is_sdpa and earlier < queries and (window is None or window >= keys):
        # Without a mask, SDPA skips the upper half of the square. That saves more than the added queries cost.
        output, _ = attend(torch.nn.functional.pad(query, (0, 0, earlier, 0)), key, value, None)
        return output[:, earlier:]
    output, _ = attend(query.flip(2), key, value, _mask_for_reversed_queries(query, keys, window))
    return output.flip(1)


def _mask_for_reversed_queries(query: Tensor, keys: int, window: int | None) -> Tensor:
    """With the last query first, each row of the mask is the one above it moved by one. All are views of one line."""
    queries = query.shape[2]
    line = query.new_full((queries + keys,), torch.finfo(query.dtype).min)
    line[max(0, keys - (window or keys)) : keys] = 0
    return line.as_strided((1, 1, queries, keys), (0, 0, 1, 1))
