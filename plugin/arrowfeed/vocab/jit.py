"""Compiles the hot loops.

numba's disk cache notices changes only to a kernel's own file, so kernels that call each other share a file.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without numba's runtime, which counts references atomically at each call.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A function called from Python. It releases the GIL and checks no bounds."""
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # no writable folder for the cache
        return numba.njit(nogil=True, **_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """A function called only from kernels."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
