"""How soon each command says something, finishes the example data, or names a mistake.

Every run is a new process with an empty arrowfeed cache. The tokenizer has been downloaded, and the bytecode compiled.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from arrowfeed.cli.main import COMMANDS
from benchmarks.harness import print_table

ROOT = Path(__file__).parents[1]
RECIPES = {
    "sft": "recipes/sft/lora.yaml",
    "dpo": "recipes/preference/dpo.yaml",
    "kto": "recipes/preference/kto.yaml",
    "reward": "recipes/preference/reward.yaml",
    "grpo": "recipes/grpo/lora.yaml",
    "rloo": "recipes/grpo/lora.yaml",
    "mlm": "recipes/mlm/cpu.yaml",
    "draft": "recipes/draft/smollm2_cpu.yaml",
}
FLOOR = """
import datasets, torch, transformers
transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
"""


class Times(NamedTuple):
    first_line: float
    total: float
    cpu: float


def run(arguments: list[str], *, error: str | None = None, until_first_line: bool = False) -> Times:
    """`error` is what the output of a run that is meant to fail must hold."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"ARROWFEED_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        cpu, start = _cpu_seconds(), time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **pipes) as process:
            output, first_line = process.stdout.readline(), time.perf_counter() - start
            if until_first_line:
                process.kill()
            output += process.stdout.read()
        times = Times(first_line, time.perf_counter() - start, _cpu_seconds() - cpu)
    if not until_first_line and (error not in output if error else process.returncode):
        raise RuntimeError(f"{arguments} did not end as expected:\n{output}")
    return times


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def command_line(command: str, *flags: str, kind: str = "sft") -> list[str]:
    if command in ("cache", "env"):
        own = []
    elif command == "train-tokenizer":
        own = ["--dataset_name", "examples/data/text.jsonl", "--output_dir", "outputs/tokenizer"]
    else:
        own = ["--config", RECIPES[command]] if command in RECIPES else ["--config", RECIPES[kind], "--format", kind]
    return ["-m", "arrowfeed", command, *own, *flags]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many runs")
    repeats = parser.parse_args().repeats

    def typical(arguments: list[str], **options) -> Times:
        return Times(*map(median, zip(*(run(arguments, **options) for _ in range(repeats)), strict=True)))

    run(command_line("inspect"))  # Downloads and compiles.
    rows = [["Floor: import datasets, torch and transformers, load the tokenizer", *typical(["-c", FLOOR])[1:]]]
    for command in ("inspect", "prepare"):
        for kind in ("sft", "dpo", "kto", "reward"):
            rows.append([f"`{command} --format {kind}`", *typical(command_line(command, kind=kind))[1:]])
    print_table(["Run", "Seconds", "CPU seconds"], rows)

    rows = []
    for command in COMMANDS:
        row = [f"`{command}`", typical(command_line(command), until_first_line=True).first_line, "", ""]
        if command in (*RECIPES, "inspect", "prepare", "compare", "train-tokenizer"):  # The others have no recipe.
            row[2] = typical(command_line(command, "--dataset_name", "missing.jsonl"), error="missing.jsonl").total
            row[3] = typical(command_line(command, "--wrong_key", "1"), error="--wrong_key").total
        rows.append(row)
    print_table(["Command", "First line (s)", "Missing file (s)", "Wrong key (s)"], rows)


if __name__ == "__main__":
    main()
