"""`enable()` and `disable()`: stock TRL trainers that honour a config flag, and SpecForge on arrowfeed's builder."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import trl

from arrowfeed.core.compat import replaced
from arrowfeed.tasks.options import read_setting
from arrowfeed.tasks.trl.compat import PREPARE
from arrowfeed.trainers import specforge
from arrowfeed.trainers.trl import construction
from arrowfeed.trainers.trl.trainers import FastPrepareMixin

_HOOKS = {PREPARE: construction.prepare_dataset, "evaluate": construction.evaluate, "predict": construction.predict}
_patches = ExitStack()


def enable() -> None:
    """Make TRL's own trainers use arrowfeed when their config asks for it, and rebind SpecForge's dataset builder.

    A config asks with `dataset_kwargs={"fast_prepare": True}`, or, where it has no `dataset_kwargs`, with the attribute
    `config.fast_prepare = True`. Other trainers stay as they are.
    """
    disable()
    for name in construction.ADAPTERS:
        stock = getattr(trl, name)
        _patches.enter_context(replaced(stock, "__init__", _constructing(stock.__init__)))
        for method, hook in _HOOKS.items():
            _patches.enter_context(replaced(stock, method, _hooked(getattr(stock, method), hook)))
    _patches.enter_context(specforge.rebinding())


def disable() -> None:
    """Undo `enable()`."""
    _patches.close()


def _constructing(original: Any) -> Callable[..., None]:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = original.__get__(self)
        asked = read_setting(construction.argument(bound, "args", args, kwargs), "fast_prepare", False)
        if asked and not isinstance(self, FastPrepareMixin):
            construction.construct(self, bound, args, kwargs)
        else:
            bound(*args, **kwargs)

    return __init__


def _hooked(original: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "prepare_reports") and not isinstance(self, FastPrepareMixin):
            return hook(self, original.__get__(self), args, kwargs)
        return original(self, *args, **kwargs)

    return method
