"""Runs a command that only prepares data without importing torch, which would take most of its time.

TRL's configs, template helpers and `_prepare_dataset` make no tensor, but their modules import torch, accelerate, peft
and transformers' models. After `begin`:

- Those packages look absent, so transformers and `datasets` load as they do on a machine without them.
- TRL's modules run from their own source. Each name that they import and that needs such a package is a stand-in,
  which is good enough for an annotation, a decorator or a base class.
- Nothing is computed with a stand-in. Its first real use, any import of such a package, and any error that their
  absence might explain all lead to `start_again`, which replaces the process by the same command with every import.

So a guess that is wrong costs the seconds spent so far, and never changes a result. It cannot be undone, and is
therefore only for a process that the command has to itself.
"""

import builtins
import importlib.util
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

SWITCH, STARTED_AGAIN = "ARROWFEED_IMPORT_TORCH", "again"
_HEAVY = ("torch", "torchvision", "torchaudio", "torchcodec", "torchao", "accelerate", "peft", "triton", "kernels")
# Ranks find each other through torch, and accelerate's variables change what a config does.
_OF_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "ACCELERATE_")
_state = SimpleNamespace(is_active=False, loading_trl=0, environment={}, folder="")


def is_possible() -> bool:
    """Not where the ordinary imports are needed, or have begun."""
    is_launched = any(name.startswith(_OF_LAUNCHERS) for name in os.environ)
    is_late = any(name in sys.modules for name in (*_HEAVY, "transformers", "datasets", "trl"))
    return os.name == "posix" and not (os.environ.get(SWITCH) or is_launched or is_late)  # Windows has no true exec.


def begin() -> None:
    if not is_possible():
        return
    vars(_state).update(is_active=True, environment=dict(os.environ), folder=os.getcwd())  # noqa: PTH109
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: None if _is_heavy(name) else find_spec(name, package)
    sys.meta_path.insert(0, _Finder())
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))


def is_active() -> bool:
    return _state.is_active


def start_again(reason: str) -> None:
    """Returns only if the process has its ordinary imports already."""
    if _state.is_active:
        sys.stdout.flush()
        print(f"arrowfeed: starting again with torch, for {reason}", file=sys.stderr, flush=True)
        os.chdir(_state.folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], _state.environment | {SWITCH: STARTED_AGAIN})


def start_again_unless_explained(error: BaseException) -> None:
    """An error stands if it is about a file, a server or a template, or is arrowfeed's word on the user's input."""
    cause: BaseException | None = error
    while cause is not None and _state.is_active:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        is_ours = bool(frames) and frames[-1].f_globals.get("__name__", "").startswith("arrowfeed.")
        is_in_template = type(cause).__module__.startswith("jinja2")
        is_explained = isinstance(cause, OSError) or is_in_template or (is_ours and isinstance(cause, ValueError))
        if isinstance(cause, ImportError | NameError | AttributeError) or (cause is error and not is_explained):
            start_again(f"an error that its absence may have caused ({type(cause).__name__})")
        cause = cause.__cause__ or cause.__context__


def _is_heavy(module: str) -> bool:
    return module.partition(".")[0] in _HEAVY


class _NeedsTorch(BaseException):
    """Not an ImportError, which the importing library might catch and work around."""


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if _is_heavy(name):
            if _state.loading_trl:
                raise _NeedsTorch
            start_again(f"an import of {name}")
        spec = PathFinder.find_spec(name, path) if name.startswith("trl.") else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _TRLLoader(name, spec.loader.path)
        return spec


class _TRLLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_for_trl}
        _state.loading_trl += 1
        try:
            super().exec_module(module)
        except _NeedsTorch:
            if _state.loading_trl == 1:  # Otherwise the importing module gets a stand-in for this one.
                start_again(module.__name__)
            raise
        finally:
            _state.loading_trl -= 1


def _import_for_trl(name: str, scope: Any = None, own: Any = None, names: Any = (), level: int = 0) -> Any:
    if not _state.loading_trl:  # A function that imports something is about to use it.
        return __import__(name, scope, own, names, level)
    package, module = name.partition(".")[0], None
    # A package that nothing else has loaded serves training, as wandb does.
    if level or package in ("transformers", "datasets", *sys.modules) or package in sys.stdlib_module_names:
        with suppress(_NeedsTorch):
            module = __import__(name, scope, own, (), level) if not names else _module(name, scope, level)
    if not names or "*" in names:
        return _StandIn(name) if module is None else module
    return SimpleNamespace(**{each: _member(module, each, f"{name}.{each}") for each in names})


def _module(name: str, scope: dict[str, Any], level: int) -> ModuleType:
    return import_module("." * level + name, scope["__package__"])


def _member(module: ModuleType | None, name: str, title: str) -> Any:
    with suppress(_NeedsTorch):
        if module is not None:
            value = getattr(module, name) if hasattr(module, name) else import_module(f"{module.__name__}.{name}")
            if not getattr(type(value), "is_dummy", False):  # What transformers gives for a class that needs torch.
                return value
    return _StandIn(title)


class _StandIn:
    def __init__(self, title: str) -> None:
        self._title = title

    def __getattr__(self, name: str) -> "_StandIn":
        if name.startswith("__") and name != "__version__":  # `typing` and `dataclasses` look for such names.
            raise AttributeError(name)
        return _StandIn(f"{self._title}.{name}")

    def __instancecheck__(self, value: Any) -> bool:
        return False  # A class that was never loaded has no instances.

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type("NotLoaded", (), {"__new__": lambda *_, **__: self._use()}),)

    def _derive(self, *_: Any, **__: Any) -> Any:
        return self if _state.loading_trl else self._use()

    def _use(self, *_: Any) -> Any:
        if _state.loading_trl:
            raise _NeedsTorch
        start_again(self._title)

    __call__ = __getitem__ = __or__ = __ror__ = _derive
    __bool__ = __iter__ = __contains__ = __str__ = _use
