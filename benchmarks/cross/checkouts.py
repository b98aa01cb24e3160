"""Runs a benchmark's module on this checkout's plugin, or on that of another revision."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLUGIN = ROOT / "plugin"


@contextmanager
def plugin_of(revision: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", revision, "plugin"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder, "plugin")


def started(module: str, plugin: Path) -> subprocess.Popen:
    """Start the module with pipes for its input and its output."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", plugin], check=True)
    # TRL's trainers would otherwise report to the Hub, on a thread, while they are timed.
    environment = os.environ | {"PYTHONPATH": f"{plugin}{os.pathsep}{ROOT}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", module], env=environment, **pipes)
