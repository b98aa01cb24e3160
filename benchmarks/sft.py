"""Supervised preparation: arrowfeed against stock TRL, a pipeline on tokenizers 1.0, and the floor.

    python -m benchmarks.sft [--quick] [--runs N] [--chart FILE.svg] [TABLE or ROW ...]

The table `main` has 35 MB of text, `large` has 350 MB, and `agent` compares tool calls with plain chats.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import trl

import arrowfeed
from benchmarks import baselines, vocabularies, workloads
from benchmarks.harness import cold, counted, print_table, stopwatch
from benchmarks.trainers import preparation, tokenizer_with

RUNS = 3
"""Of each contestant but stock TRL, from an empty cache. The median counts."""

Row = dict[str, Any]
Counts = Sequence[int]


@dataclass(frozen=True)
class Workload:
    dataset: Callable[[], datasets.Dataset]
    settings: dict[str, Any]
    template: str | None = None
    file: Callable[[], Path] | None = None
    """Given, it is loaded in place of the dataset, and that is timed too."""
    stand_in: str | None = None

    def source(self) -> datasets.Dataset | Path:
        return self.file() if self.file else self.dataset()

    def tokenizer(self) -> Any:
        return tokenizer_with(self.template, self.stand_in)


_CUT = {"max_length": 2048}
_PACKED = _CUT | {"packing": True}
_CHAT = _PACKED | {"assistant_only_loss": True}
MAIN = {
    "text": Workload(workloads.text, _PACKED),
    "chat": Workload(workloads.chat, _CHAT),
    "chat-qwen3": Workload(workloads.chat, _CHAT, template="qwen3"),
    "prompt-completion": Workload(workloads.prompt_completion, _CUT),
    **{
        f"chat-{name}-{stand_in.size // 1000}k": Workload(workloads.chat, _CHAT, stand_in=name)
        for name, stand_in in vocabularies.STAND_INS.items()
    },
    "chat-jsonl": Workload(workloads.chat, _CHAT, file=workloads.chat_file),
    "agent-jsonl": Workload(workloads.chat, _CHAT | {"max_length": 8192}, "qwen3", workloads.agent_file),
}
LARGE = {
    "text-350mb": Workload(partial(workloads.text, large=True), _PACKED),
    "chat-350mb": Workload(partial(workloads.chat, large=True), _CHAT),
    "prompt-completion-350mb": Workload(partial(workloads.prompt_completion, large=True), _CUT),
}
AGENT = {
    f"agent-{template}": replace(MAIN["agent-jsonl"], template=template)
    for template in ("qwen3", "qwen3_5_think", "gptoss", "gemma4", "glm4moe")
}
WORKLOADS = MAIN | LARGE | AGENT


def _prepared(package: Any, workload: Workload, **settings: Any) -> tuple[float, Counts]:
    source, tokenizer = workload.source(), workload.tokenizer()
    with stopwatch() as loading:
        if workload.file and package is arrowfeed:
            source = arrowfeed.load_data(str(source))
        elif workload.file:
            source = datasets.load_dataset("json", data_files=str(source), split="train")
    seconds, trainer = preparation(package, "SFT", source, tokenizer, **workload.settings, **settings)
    return loading.seconds + seconds, counted(trainer.train_dataset)


def stock(workload: Workload) -> tuple[float, Counts]:
    with arrowfeed.fork_safe(2):
        return _prepared(trl, workload, dataset_num_proc=2)


def ours(workload: Workload) -> tuple[float, Counts]:
    return _prepared(arrowfeed, workload)


def _for_the_same_work(name: str, result: tuple[float, Counts], our_counts: Counts) -> float:
    seconds, counts = result
    for what, theirs, own in zip(("tokens", "trained tokens"), counts, our_counts, strict=True):
        # arrowfeed drops the few rows that have no target, where the others pack them.
        if not 0.995 * theirs <= own <= theirs:
            raise RuntimeError(f"Not the same work: {name} has {theirs:,} {what} and arrowfeed {own:,}.")
    return seconds


def _peer(workload: Workload, runs: int, our_counts: Counts) -> float:
    result = baselines.peer(workload.source(), workload.tokenizer(), runs, **workload.settings)
    return _for_the_same_work("the peer", result, our_counts)


def main_row(workload: Workload, runs: int, quick: bool) -> Row:
    (once, counts), (warm, _) = cold(ours, workload, again=True)
    seconds = statistics.median([once, *(cold(ours, workload)[0] for _ in range(runs - 1))])
    row: Row = {"tokens": f"{counts[0] / 1e6:.1f}M"}
    if not quick:
        row["TRL, 2 processes"] = _for_the_same_work("TRL", cold(stock, workload), counts)
    row |= {"tokenizers 1.0": _peer(workload, runs, counts), "arrowfeed": seconds}
    if not quick:
        row["against TRL"] = f"{row['TRL, 2 processes'] / seconds:.0f}x"
    floor = "" if workload.file else baselines.floor(workload.dataset(), workload.tokenizer(), runs)
    return row | {"against 1.0": f"{row['tokenizers 1.0'] / seconds:.2f}x", "warm": warm, "floor": floor}


def large_row(workload: Workload, runs: int) -> Row:
    times, (counts, *_) = zip(*(cold(ours, workload) for _ in range(runs)), strict=True)
    seconds, peer = statistics.median(times), _peer(workload, runs, counts)
    floor = baselines.floor(workload.dataset(), workload.tokenizer(), runs)
    return {
        "tokens": f"{counts[0] / 1e6:.1f}M",
        "tokenizers 1.0": peer,
        "arrowfeed": seconds,
        "against 1.0": f"{peer / seconds:.2f}x",
        "floor": floor,
        "over the floor": f"{seconds / floor:.2f}x",
    }


def agent_row(workload: Workload, runs: int) -> Row:
    plain = replace(workload, file=workloads.chat_file)
    plain.source()
    # In turns, so that a slow minute of the machine falls on both.
    times = [(cold(ours, plain)[0], cold(ours, workload)[0]) for _ in range(runs)]
    chat, agent = map(statistics.median, zip(*times, strict=True))
    return {"chat.jsonl": chat, "agent.jsonl": agent, "ratio": f"{agent / chat:.2f}x"}


def _table(chosen: dict[str, Workload], measure: Callable[[Workload, int], Row], runs: int) -> dict[str, Row]:
    rows = {}
    for name, workload in chosen.items():
        # What is not cached yet is made here, so that no contestant's process has done other work first.
        workload.source(), workload.tokenizer()
        rows[name] = measure(workload, runs)
        print(name, rows[name], file=sys.stderr)
    if rows:
        print_table(["workload", *next(iter(rows.values()))], [[name, *row.values()] for name, row in rows.items()])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TABLE or ROW", help=f"the rows are {', '.join(WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="leave out stock TRL")
    parser.add_argument("--runs", type=int, default=RUNS, metavar="N")
    parser.add_argument("--chart", metavar="FILE", help="draw the main table")
    args = parser.parse_args()
    tables = {
        "main": (MAIN, partial(main_row, quick=args.quick)),
        "large": (LARGE, large_row),
        "agent": (AGENT, agent_row),
    }
    names = set(args.names or tables)
    if unknown := names.difference(tables, WORKLOADS):
        parser.error(f"no table or row is called {', '.join(sorted(unknown))}")
    for table, (members, measure) in tables.items():
        rows = _table({name: members[name] for name in members if names & {table, name}}, measure, args.runs)
        if rows and args.chart and table == "main":
            from benchmarks.chart import draw

            draw(rows, args.chart)


if __name__ == "__main__":
    main()
