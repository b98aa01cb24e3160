"""Supervised preparation: stock TRL, a do-it-yourself baseline, arrowfeed and the floor.

    python -m benchmarks.sft [--quick] [--chart FILE.svg] [WORKLOAD ...]

`--quick` leaves out the slow contestants, which take about twenty minutes on two cores.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import trl

import arrowfeed
from benchmarks import baselines, workloads
from benchmarks.harness import cold, print_table, stopwatch
from benchmarks.trainers import preparation, tokenizer_with

RUNS = 5
"""Of arrowfeed from an empty cache. The median counts."""


@dataclass(frozen=True)
class Workload:
    dataset: Callable[[], datasets.Dataset]
    settings: dict[str, Any]
    template: str | None = None
    file: Callable[[], Path] | None = None
    """Given, it is loaded in place of the dataset, and that is timed too."""


_PACKED = {"max_length": 2048, "packing": True}
_CHAT = _PACKED | {"assistant_only_loss": True}
WORKLOADS = {
    "text": Workload(workloads.text, _PACKED),
    "chat": Workload(workloads.chat, _CHAT),
    "chat-qwen3": Workload(workloads.chat, _CHAT, template="qwen3"),
    "prompt-completion": Workload(workloads.prompt_completion, {"max_length": 2048}),
    "text-10x": Workload(partial(workloads.text, 10), _PACKED),
    "chat-jsonl": Workload(workloads.chat, _CHAT, file=workloads.chat_file),
    "agent-jsonl": Workload(workloads.chat, _CHAT | {"max_length": 8192}, "qwen3", workloads.agent_file),
}


def _prepared(package: Any, workload: Workload, **settings: Any) -> tuple[float, Any]:
    dataset, tokenizer = workload.dataset(), tokenizer_with(workload.template)
    file = str(workload.file()) if workload.file else None
    with stopwatch() as loading:
        if file and package is arrowfeed:
            dataset = arrowfeed.load_data(file)
        elif file:
            dataset = datasets.load_dataset("json", data_files=file, split="train")
    seconds, trainer = preparation(package, "SFT", dataset, tokenizer, **workload.settings, **settings)
    return loading.seconds + seconds, trainer


def _tokens(trainer: Any) -> int:
    """Through the dataset's filters, which leave the stored table whole."""
    batches = trainer.train_dataset.select_columns("input_ids").with_format("arrow").iter(1000)
    return sum(len(chunk.flatten()) for batch in batches for chunk in batch["input_ids"].chunks)


def stock(workload: Workload, num_proc: int | None) -> tuple[float, int]:
    with arrowfeed.fork_safe(num_proc):
        seconds, trainer = _prepared(trl, workload, dataset_num_proc=num_proc)
    return seconds, _tokens(trainer)


def ours(workload: Workload) -> tuple[float, int]:
    seconds, trainer = _prepared(arrowfeed, workload)
    return seconds, _tokens(trainer)


def do_it_yourself(workload: Workload) -> float:
    return baselines.do_it_yourself(workload.dataset(), tokenizer_with(workload.template), **workload.settings)


def floor(workload: Workload) -> float:
    return baselines.floor(workload.dataset(), tokenizer_with(workload.template))


def measure(workload: Workload, quick: bool) -> dict[str, Any]:
    workload.dataset()
    (once, tokens), (warm, _) = cold(ours, workload, again=True)
    first = statistics.median([once, *(cold(ours, workload)[0] for _ in range(RUNS - 1))])
    row: dict[str, Any] = {"tokens": f"{tokens / 1e6:.1f}M"}
    if not quick:
        for name, num_proc in {"TRL": None, "TRL, 2 processes": 2}.items():
            row[name], their_tokens = cold(stock, workload, num_proc)
            # arrowfeed drops the few rows that have no target, where TRL packs them.
            if not 0.995 * their_tokens <= tokens <= their_tokens:
                raise RuntimeError(f"Not the same work: TRL has {their_tokens:,} tokens and arrowfeed {tokens:,}.")
        row["batched map"] = "" if workload.file else cold(do_it_yourself, workload)
        row["speed-up"] = f"{min(row['TRL'], row['TRL, 2 processes']) / first:.0f}x"
    least = "" if workload.file else statistics.median(cold(floor, workload) for _ in range(3))
    return row | {"arrowfeed": first, "warm": warm, "floor": least}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--chart", metavar="FILE")
    args = parser.parse_args()
    rows = {}
    for name in args.names or WORKLOADS:
        rows[name] = measure(WORKLOADS[name], args.quick)
        print(name, rows[name], file=sys.stderr)
    print_table(["workload", *next(iter(rows.values()))], [[name, *row.values()] for name, row in rows.items()])
    if args.chart:
        from benchmarks.chart import draw

        draw(rows, args.chart)


if __name__ == "__main__":
    main()
