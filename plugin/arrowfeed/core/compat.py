"""Reaching into other libraries: the private names of torch and numba, and the one way to patch a library.

The private names of `datasets`, transformers and TRL are in the compat modules of io/, chat/, trainers/ and hosts/.
"""

import atexit
import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

NUMBA_WITHOUT_RUNTIME = {"_nrt": False}
_COMPILED_VERSIONS = 64


def default_store(distributed: Any) -> Any:
    """Return the key-value store of the process group. `distributed` is `torch.distributed`."""
    return distributed.distributed_c10d._get_default_store()


def run_exit_handlers() -> None:
    """Call all that was registered with `atexit`, as Python does when it ends."""
    atexit._run_exitfuncs()


def changes_to(tensor: Any) -> int:
    """Return how often the tensor has been changed in place."""
    return tensor._version


def forward_hooks_of(module: Any) -> Iterable[Any]:
    return module._forward_hooks.values()


def uses_tf32(device: Any) -> bool:
    """Return whether float32 products on the device may be rounded to fewer bits."""
    import torch

    if device.type == "cpu":
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading `allow_tf32` raises once the newer setting has been used.
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def allow_more_compiling(holder: Any) -> None:
    """Raise torch's limit on compiled versions of a function while `holder` exists. Past it, the function is slow."""
    import torch._dynamo

    config = torch._dynamo.config
    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    if (limit := getattr(config, name)) < _COMPILED_VERSIONS:
        setattr(config, name, _COMPILED_VERSIONS)  # `replaced` cannot undo a change to this kind of object.
        weakref.finalize(holder, setattr, config, name, limit)


def has_compiled_part(model: Any) -> bool:
    """Return whether `torch.compile` or `Module.compile` has been called on the model, or on a module in it."""
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl is not None for module in model.modules())


def is_sharded_inside(layer: Any) -> bool:
    """Return whether ZeRO-3 or FSDP gathers some weights of the layer only once its `forward` has begun."""
    import torch
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    for module in layer.modules():
        if isinstance(module, FullyShardedDataParallel) or (isinstance(module, FSDPModule) and module is not layer):
            return True
    return any(hasattr(weight, "ds_tensor") for weight in layer.parameters())


def hide_from_ddp(model: Any, names: list[str]) -> None:
    model._ddp_params_and_buffers_to_ignore = names


_INHERITED = object()


@dataclass(eq=False)
class _Patch:
    owner: Any
    name: str
    covered: Any
    """The value that this patch hides, or `_INHERITED` if the owner had none of its own."""


_PATCHES: list[_Patch] = []
_PATCHING = threading.RLock()  # The garbage collector can end a patch on any thread.


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute of a module, a class or an object another value inside the block.

    The attribute must exist, but may be inherited. Patches of the same attribute may end in any order.
    """
    if not hasattr(owner, name):
        raise RuntimeError(
            f"arrowfeed has to replace `{name}` of {getattr(owner, '__name__', type(owner).__name__)}, "
            "which the installed release does not have. Upgrade arrowfeed, or go back to an earlier release."
        )
    with _PATCHING:
        patch = _Patch(owner, name, covered=vars(owner).get(name, _INHERITED))
        setattr(owner, name, value)
        _PATCHES.append(patch)
    try:
        yield
    finally:
        with _PATCHING:
            _undo(patch)


def _undo(patch: _Patch) -> None:
    same = [other for other in _PATCHES.copy() if other.owner is patch.owner and other.name == patch.name]
    _PATCHES.remove(patch)
    if later := same[same.index(patch) + 1 :]:
        later[0].covered = patch.covered  # The later patch stays in force, and will put this value back.
    elif patch.covered is _INHERITED:
        delattr(patch.owner, patch.name)
    else:
        setattr(patch.owner, patch.name, patch.covered)


class _Wrapper(partial):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the owner would outlive the patch, so it gets the function as it was."""
        return copy.deepcopy(self.args[-1], memo)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function by `wrapper`, which gets the function as its first argument. It is never wrapped twice."""
    function = getattr(owner, name, None)
    is_wrapped = isinstance(function, partial) and function.func is wrapper
    return replaced(owner, name, function if is_wrapped else _Wrapper(wrapper, function))


def keep_while_alive(holder: Any, patch: AbstractContextManager[None]) -> None:
    """Apply a patch whose use no block encloses, and undo it when `holder` is freed."""
    undoing = ExitStack()
    undoing.enter_context(patch)
    weakref.finalize(holder, undoing.close)


@contextmanager
def once_imported(module: str, changes: Callable[[Any], Iterable[tuple[Any, str, Any]]]) -> Iterator[None]:
    """Replace the attributes that `changes` finds in the module, as soon as someone else has imported it."""
    import wrapt

    def change(imported: Any) -> None:
        if is_open:  # wrapt cannot take a hook back, so it may be called after the block.
            for owner, name, value in changes(imported):
                patches.enter_context(replaced(owner, name, value))

    is_open = True
    with ExitStack() as patches:
        try:
            wrapt.register_post_import_hook(change, module)
            yield
        finally:
            is_open = False
