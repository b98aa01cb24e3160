"""Reaching into other libraries: the private names of torch and numba, and a way to replace any name for a while.

The private names of `datasets`, transformers and TRL are in the compat modules of io/, chat/, trainers/ and hosts/.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

NUMBA_WITHOUT_RUNTIME = {"_nrt": False}


def default_store(distributed: Any) -> Any:
    """The key-value store of the process group. `distributed` is `torch.distributed`."""
    return distributed.distributed_c10d._get_default_store()


def changes_to(tensor: Any) -> int:
    """How often it has been changed in place."""
    return tensor._version


def forward_hooks_of(module: Any) -> Iterable[Any]:
    return module._forward_hooks.values()


def hide_from_ddp(model: Any, names: list[str]) -> None:
    model._ddp_params_and_buffers_to_ignore = names


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of a module, a class or an object has another value inside the block."""
    is_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


@contextmanager
def once_imported(module: str, changes: Callable[[Any], Iterable[tuple[Any, str, Any]]]) -> Iterator[None]:
    """Replaces the attributes that `changes` finds in the module, as soon as someone else has imported that."""
    import wrapt

    def change(imported: Any) -> None:
        for owner, name, value in changes(imported) if is_open else ():
            originals.enter_context(replaced(owner, name, value))

    is_open = [True]
    with ExitStack() as originals:
        originals.callback(is_open.clear)  # A hook cannot be taken back, so it is left with nothing to do.
        wrapt.register_post_import_hook(change, module)
        yield
