"""Compiles the hot loops. numba is optional, so its absence is an error at first use, not at import.

numba's disk cache notices changes only to a kernel's own file, so kernels that call each other share a file.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from arrowfeed.core.compat import NUMBA_WITHOUT_RUNTIME

Function = TypeVar("Function", bound=Callable[..., Any])

_import_error: ImportError | None = None
try:
    import numba
except ImportError as error:
    _import_error = error

# Kernels allocate nothing, so they can do without numba's runtime, which counts references atomically at each call.
_OPTIONS = {**NUMBA_WITHOUT_RUNTIME, "error_model": "numpy", "no_cfunc_wrapper": True}


def require_numba() -> None:
    """Call this before any kernel."""
    if _import_error is not None:
        raise ImportError(
            f"Training a tokenizer, or encoding with its merges, needs numba ({_import_error}). "
            "Install the vocab extra: pip install 'arrowfeed[vocab]'"
        )


def kernel(function: Function) -> Function:
    """A function called from Python. It releases the GIL and checks no bounds."""
    try:
        return _compiled(function, cache=True, nogil=True)
    except RuntimeError:  # no writable folder for the cache
        return _compiled(function, nogil=True)


def inlined(function: Function) -> Function:
    """A function called only from kernels."""
    return _compiled(function, forceinline=True, no_cpython_wrapper=True)


def _compiled(function: Function, **options: bool) -> Function:
    return function if _import_error is not None else numba.njit(**options, **_OPTIONS)(function)
