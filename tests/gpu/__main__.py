"""The GPU suite: `python -m tests.gpu [WORD ...]`. docs/testing.md describes it."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from tests.gpu.runner import FAILED, NOT_RUN, Outcome, run_cases

_LANE_BYTES, _LANE_CORES = 19 * 2**30, 4
_TRACES_SHOWN, _TRACE_LINES = 5, 12
_LEGEND = """\
gradients  ours / stock's own distance from stock's float32 gradient; how attention ran; the guard's largest errors
time       stock / ours: a step; peak memory; each of the first two steps, which include compiling and the guard"""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--seconds", type=float, default=440, help="when to stop and print the table")
    parser.add_argument("--patience", type=float, default=180, help="the seconds that one case may take")
    parser.add_argument("--lanes", type=int, help="checks that run side by side. By default, as many as fit")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU gets tiny sizes")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu"), help="the folder for the table and the log")
    return parser.parse_args()


def _set_environment(scratch: str) -> None:
    """Nothing may wait for a network, or find the cache of an earlier run. Trainer would split batches over GPUs."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1", HF_DATASETS_CACHE=f"{scratch}/datasets")
    os.environ.update(ARROWFEED_CACHE=f"{scratch}/cache", ARROWFEED_TRACEBACK="1", PYTHONUNBUFFERED="1")
    os.environ.update(CUDA_VISIBLE_DEVICES=first_gpu, PYTHONWARNINGS="ignore:resource_tracker")
    os.environ.setdefault("OMP_NUM_THREADS", str(min(_LANE_CORES, os.cpu_count() or 1)))


def _device_and_lanes(device: str) -> tuple[str, int]:
    import torch

    if device == "cpu":
        return "CPU, tiny sizes", 1
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device. `--device cpu` runs the same cases with tiny sizes.")
    gpu = torch.cuda.get_device_properties(0)
    return gpu.name, max(1, min(gpu.total_memory // _LANE_BYTES, (os.cpu_count() or 1) // _LANE_CORES))


def _line(outcome: Outcome) -> str:
    return f"{outcome.status:<7} {outcome.name:<40} {outcome.seconds:>3.0f}s  {outcome.figures}".rstrip()


def _report(outcomes: list[Outcome], heading: str) -> str:
    """The table comes last, since the end of a long output is what is seen."""
    failed = [outcome for outcome in outcomes if outcome.trace][:_TRACES_SHOWN]
    traces = ["\n".join([f"--- {each.name}", *each.trace.splitlines()[-_TRACE_LINES:]]) for each in failed]
    table = [_line(outcome) for outcome in sorted(outcomes, key=lambda outcome: outcome.name.lower())]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in outcomes).items())
    return "\n".join([*traces, "", heading, _LEGEND, "", *table, "", counts, ""])


def main() -> None:
    started, args = time.monotonic(), _arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _set_environment(scratch)
        device, lanes = _device_and_lanes(args.device)
        from tests.gpu.bench import Bench  # The libraries read the environment when they are imported.
        from tests.gpu.cases import CASES

        cases = [case for case in CASES if not args.words or any(word in case.name for word in args.words)]
        if not cases:
            raise SystemExit(f"No case has any of {args.words} in its name. tests/gpu/cases.py lists them.")
        heading = "; ".join([device, *(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))])
        print(heading, flush=True)
        limits = {"seconds": args.seconds - (time.monotonic() - started), "patience": args.patience}
        open_bench = partial(Bench, args.device, Path(scratch))
        with suppress(KeyboardInterrupt):
            for outcome in run_cases(cases, open_bench, lanes=args.lanes or lanes, logs=Path(scratch), **limits):
                outcomes.append(outcome)
                print(f"[{time.monotonic() - started:>3.0f}s] {_line(outcome)}", flush=True)
        ended = {outcome.name for outcome in outcomes}
        outcomes += [Outcome(case.name, NOT_RUN, "interrupted") for case in cases if case.name not in ended]
        report = _report(outcomes, heading)
        print(report, flush=True)
        (args.output / "table.txt").write_text(report)
        logs = sorted(Path(scratch).glob("*.log"))
        (args.output / "log.txt").write_bytes(b"".join(log.read_bytes() for log in logs))
    needed = {case.name for case in cases if not case.is_extra}
    sys.exit(any(each.status == FAILED or (each.status == NOT_RUN and each.name in needed) for each in outcomes))


if __name__ == "__main__":
    main()
