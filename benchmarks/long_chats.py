"""Prepares one file in a process that imports only what a user's script would. JSON goes in and comes out."""

import json
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from benchmarks.harness import stopwatch


def _peak_mb() -> float:
    """getrusage would give the parent's peak, if that is higher."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main(file: str, tokenizer_folder: str, settings: dict[str, Any]) -> None:
    from datasets import disable_progress_bars
    from transformers import AutoTokenizer

    from arrowfeed import SFTConfig, prepare_dataset  # noqa: F401 - so that no import is timed

    warnings.simplefilter("ignore")
    disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    before = _peak_mb()
    with tempfile.TemporaryDirectory() as cache, stopwatch() as watch:
        os.environ["ARROWFEED_CACHE"] = cache
        rows = len(prepare_dataset(file, tokenizer, print_report=False, **settings).dataset)
    print(json.dumps({"seconds": watch.seconds, "rows": rows, "before": before, "peak": _peak_mb()}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
