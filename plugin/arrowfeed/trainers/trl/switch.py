"""`enable()` and `disable()`: stock TRL trainers that honour a config flag, and SpecForge on arrowfeed's builder."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from arrowfeed.core.compat import once_imported
from arrowfeed.settings.options import read_setting
from arrowfeed.trainers import specforge
from arrowfeed.trainers.trl.construction import arguments_of, construct
from arrowfeed.trainers.trl.state import TRL_KINDS
from arrowfeed.trainers.trl.trainers import METHOD_HOOKS, FastPrepareMixin

_patches = ExitStack()


def enable() -> None:
    """Make TRL's own trainers use arrowfeed when their config asks for it, and rebind SpecForge's dataset builder.

    A config asks with `dataset_kwargs={"fast_prepare": True}`, or, where it has no `dataset_kwargs`, with the attribute
    `config.fast_prepare = True`. Other trainers stay as they are.
    """
    disable()
    for name, kind in TRL_KINDS.items():
        _patches.enter_context(once_imported(f"trl.trainer.{kind.title.lower()}_trainer", partial(_changes, name)))
    _patches.enter_context(once_imported(specforge.MODULE, specforge.changes))


def disable() -> None:
    """Undo `enable()`."""
    _patches.close()


def _changes(name: str, module: Any) -> list[tuple[Any, str, Any]]:
    stock = getattr(module, name)
    hooks = {method: hook for method, hook in METHOD_HOOKS.items() if hasattr(stock, method)}
    methods = {method: _hooked(getattr(stock, method), hook) for method, hook in hooks.items()}
    return [(stock, *item) for item in (methods | {"__init__": _constructing(stock.__init__)}).items()]


def _constructing(original: Any) -> Callable[..., None]:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        call = arguments_of(original, self, args, kwargs)
        if read_setting(call.get("args"), "fast_prepare", False) and not isinstance(self, FastPrepareMixin):
            construct(self, original, call)
        else:
            original(self, *args, **kwargs)

    return __init__


def _hooked(original: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "_arrowfeed" in vars(self) and not isinstance(self, FastPrepareMixin):
            return hook(self, original.__get__(self), args, kwargs)
        return original(self, *args, **kwargs)

    return method
