"""This checkout against an earlier revision: the time to prepare, the size of the rows, and the time of a step.

The two take turns, and the medians are compared. A difference of a few percent shows only in many runs, so each side
imports once, and then forks a process with empty caches for each run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.harness import print_table, stopwatch, use_caches_in
from benchmarks.random_models import shipped_template

ROOT = Path(__file__).parent.parent
QUIET = {"print_report": False, "disable_tqdm": True}
PACKED = {"packing": True, "max_length": 2048}
PREPARATIONS = {
    "text, packed": (workloads.text, PACKED),
    "chat, packed": (workloads.chat, PACKED),
    "chat, answers only, packed": (workloads.chat, PACKED | {"assistant_only_loss": True}),
    "prompt-completion": (workloads.prompt_completion, {"max_length": 2048}),
    "tool calls, packed": (workloads.agent_file, PACKED | {"max_length": 8192, "assistant_only_loss": True}),
    "DPO": (workloads.preference, {"kind": "dpo", "max_length": 2048}),
}
STEPS = {
    "SFT, packed": ("SFT", workloads.chat, {"packing": True, "max_length": 256, "per_device_train_batch_size": 1}),
    "DPO": ("DPO", workloads.preference, {"max_length": 128, "per_device_train_batch_size": 2}),
}
_STEPS_TIMED, _STEPS_TO_WARM_UP = 20, 3


def prepare(name: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    from arrowfeed import prepare_dataset

    source, settings = PREPARATIONS[name]
    data, tokenizer = source(), AutoTokenizer.from_pretrained(workloads.TOKENIZER)
    if source is workloads.agent_file:
        tokenizer.chat_template = shipped_template("qwen3")
    with stopwatch() as watch:
        rows = prepare_dataset(data, tokenizer, **settings, **QUIET).dataset
    files = {file["filename"] for file in rows.cache_files}
    return {"seconds": watch.seconds, "MB": sum(map(os.path.getsize, files)) / 1e6}


def step(name: str, output_dir: str) -> dict[str, float]:
    """The model is tiny, so that what a step costs besides the model shows."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

    import arrowfeed

    title, source, settings = STEPS[name]
    tokenizer, ends = AutoTokenizer.from_pretrained(workloads.TOKENIZER), []
    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 192, "num_hidden_layers": 4, "dtype": "float32"}
    config = AutoConfig.from_pretrained(workloads.TOKENIZER, **sizes)
    models = {key: AutoModelForCausalLM.from_config(config) for key in ("model", "ref_model")[: 1 + (title == "DPO")]}

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    run = {"max_steps": _STEPS_TO_WARM_UP + _STEPS_TIMED, "logging_steps": 10, "save_strategy": "no", "report_to": []}
    args = getattr(arrowfeed, f"{title}Config")(output_dir, use_cpu=True, bf16=False, **run, **settings, **QUIET)
    data = source().select(range(1000))
    getattr(arrowfeed, f"{title}Trainer")(
        **models, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]
    ).train()
    return {"seconds": (ends[-1] - ends[-1 - _STEPS_TIMED]) / _STEPS_TIMED}


def _compared(job: dict[str, str], sides: list[Any], runs: int) -> list[Any]:
    results: list[list[dict[str, float]]] = [[], []]
    for run in range(runs):
        for side in (run % 2, 1 - run % 2):
            print(json.dumps(job), file=sides[side].stdin, flush=True)
            results[side].append(json.loads(sides[side].stdout.readline()))
    cells: list[Any] = []
    for figure in results[0][0]:
        before, now = (statistics.median(each[figure] for each in own) for own in results)
        cells += [before, now, f"{now / before - 1:+.1%}"]
    return cells


def _started(source: Path) -> subprocess.Popen:
    command, environment = [sys.executable, "-m", "benchmarks.revisions"], os.environ | {"PYTHONPATH": str(source)}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="A commit or a tag of this repository.")
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("--only", default="", help="A part of the names of the workloads to run.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        archive = subprocess.run(["git", "archive", args.revision, "plugin"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        sources = [Path(folder, "plugin"), ROOT / "plugin"]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sources], check=True)
        sides = [running.enter_context(_started(source)) for source in sources]
        for work, names, figures in (("prepare", PREPARATIONS, ["Seconds", "MB"]), ("step", STEPS, ["Seconds"])):
            header = [cell for figure in figures for cell in (f"{figure} before", "Now", "Change")]
            chosen = (name for name in names if args.only in f"{work} {name}")
            rows = ([name, *_compared({"work": work, "name": name}, sides, args.runs)] for name in chosen)
            print_table([work.title(), *header], rows)


def _run_job(work: str, name: str) -> None:
    out, sys.stdout = sys.stdout, sys.stderr  # Trainer prints its log.
    with tempfile.TemporaryDirectory() as scratch:
        use_caches_in(scratch)
        print(json.dumps(prepare(name) if work == "prepare" else step(name, scratch)), file=out, flush=True)


def _serve() -> None:
    from arrowfeed import SFTTrainer, prepare_dataset  # noqa: F401

    for line in sys.stdin:
        (process := get_context("fork").Process(target=_run_job, kwargs=json.loads(line))).start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)


if __name__ == "__main__":
    if sys.argv[1:]:
        main()
    else:
        _serve()
