"""The choice of attention kernels, for folded batches and for drafts."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel


def kernels_for_any_shape() -> AbstractContextManager[None]:
    """For attention at ever new lengths. cuDNN would build a graph for each, and keep it."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
