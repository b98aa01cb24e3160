"""The `arrowfeed` command: finds the subcommand, and turns a user's mistake into one line."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from arrowfeed import __version__
from arrowfeed.cli.training import check_early
from arrowfeed.core.ending import whole_program
from arrowfeed.core.errors import printable
from arrowfeed.engine.peers import Peers, RankError, announcing_failure

COMMANDS = {
    "sft": ("train:sft", "fine-tune on text, conversations or prompt-completion pairs"),
    "dpo": ("train:dpo", "train on preference pairs"),
    "kto": ("train:kto", "train on examples labelled good or bad"),
    "reward": ("train:reward", "train a reward model"),
    "grpo": ("train:grpo", "train by reinforcement, with reward functions or a reward model"),
    "rloo": ("train:rloo", "the same, with each completion's baseline from the others of its prompt"),
    "distill": ("train:distill", "train a student on its own completions, as a teacher scores them"),
    "mlm": ("mlm:main", "pre-train or adapt an encoder"),
    "draft": ("draft:main", "train an EAGLE-3 draft model"),
    "try-draft": ("try_draft:main", "generate with a target and its draft, and print the accepted length"),
    "regenerate": ("regenerate:main", "write a dataset's answers again with a draft's target"),
    "train-tokenizer": ("train_tokenizer:main", "train a tokenizer"),
    "inspect": ("inspect:main", "show what the model will learn, or the losses and examples of a run"),
    "prepare": ("prepare:main", "prepare data ahead of training, without model weights"),
    "compare": ("compare:main", "prepare your data with stock TRL and with arrowfeed"),
    "cache": ("cache:main", "list and prune the cache"),
    "env": ("env:main", "print versions and settings, for a bug report"),
}
_WITHOUT_RECIPE = ("train-tokenizer", "cache", "env")
_STATUS = {
    "cache": "reading the cache",
    "env": "reading versions and devices",
    "regenerate": "loading libraries and the data",
    "train-tokenizer": "loading libraries and reading the texts",
    **dict.fromkeys(("inspect", "prepare", "compare"), "loading libraries, the tokenizer and the data"),
}
_USERS_ERRORS = (ValueError, OSError, ImportError, RankError)
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> None:
    is_program = argv is None and _is_the_program()
    with whole_program() if is_program else nullcontext(), _errors_in_one_line():
        name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
        if name in ("--help", "-h", "--version"):
            print(__version__ if name == "--version" else _help())
        else:
            _run(name, arguments, is_program=is_program)


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        with warnings.catch_warnings(), announcing_failure():
            warnings.showwarning = _show_warning
            yield
    except KeyboardInterrupt:
        print("\narrowfeed: interrupted. Finished shards, checkpoints and answers are kept.", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        in_template = type(error).__module__.startswith("jinja2")
        if os.environ.get("ARROWFEED_TRACEBACK") or not (in_template or isinstance(error, _USERS_ERRORS)):
            raise
        raise SystemExit(f"arrowfeed: error: {'The chat template fails: ' * in_template}{_safe(error)}") from None


def _run(name: str, arguments: list[str], *, is_program: bool) -> None:
    command = _command(name)
    if {"--help", "-h"} & set(arguments) or not (arguments or name in ("cache", "env")):
        return command(arguments)
    if is_program and Peers().rank == 0:
        status = _STATUS.get(name, "loading libraries, the data and the model")
        if name == "inspect" and any(argument.partition("=")[0] == "--run" for argument in arguments):
            status = "reading the run's examples"
        print(f"arrowfeed {name}: {status}", file=sys.stderr, flush=True)
    if name not in _WITHOUT_RECIPE and "--help-all" not in arguments:
        check_early(name, arguments)
    return command(arguments)


def _is_the_program() -> bool:
    """Return whether the process was started as `arrowfeed` or as `python -m arrowfeed`."""
    return Path(sys.argv[0].removesuffix("__main__.py")).stem == "arrowfeed"


def _command(name: str) -> Any:
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        fix = f"Did you mean {close[0]}?" if close else "`arrowfeed --help` lists them."
        raise ValueError(f"There is no command {name!r}. {fix}")
    module, function = COMMANDS[name][0].split(":")
    return getattr(import_module(f"arrowfeed.cli.{module}"), function)


def _help() -> str:
    commands = "\n".join(f"  {name:<16} {about}" for name, (_, about) in COMMANDS.items())
    return f"usage: arrowfeed COMMAND [flags]\n\n{commands}\n\n`arrowfeed COMMAND --help` says more."


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {_safe(message)}", file=sys.stderr)


def _safe(message: Any) -> str:
    return printable(str(message), keep="\n")
