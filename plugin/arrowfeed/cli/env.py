"""`arrowfeed env`."""

import argparse
import os
import platform
from importlib import metadata

from arrowfeed import __version__
from arrowfeed.core.errors import printable

_PACKAGES = "trl transformers datasets accelerate torch tokenizers gigatoken pyarrow numpy peft numba specforge"
_VARIABLES = ("TOKENIZERS_PARALLELISM", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="arrowfeed env", description="Print versions and settings.").parse_args(argv)
    from arrowfeed.core.parallel import thread_count
    from arrowfeed.engine.store import open_store
    from arrowfeed.engine.workers import worker_count

    lines = {
        "arrowfeed": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{name: _version(name) for name in _PACKAGES.split()},
        "devices": _devices(),
        "threads": thread_count(),
        "worker processes": worker_count(),
        "cache": open_store().location,
        **{name: os.environ.get(name, "not set") for name in _VARIABLES},
    }
    for name, value in lines.items():
        print(f"{name:<23} {printable(str(value))}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> str:
    import torch

    if torch.cuda.is_available():
        return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    return str(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else "CPU only"
