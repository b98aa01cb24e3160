"""Supervised preparation: arrowfeed against stock TRL, a pipeline on tokenizers 1.0, and the floor.

    python -m benchmarks.sft [--quick] [--runs N] [--traces FILE ...] [--chart FILE.svg] [TABLE or ROW ...]

The table `main` has 35 MB of text, `large` has 350 MB, and `agent` has tool calls under other templates.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets

import arrowfeed
from arrowfeed import SFTTrainer  # noqa: F401 - so that no run has to import a trainer
from benchmarks import baselines, vocabularies, workloads
from benchmarks.harness import counted, print_table
from benchmarks.trainers import preparation, tokenizer_with, with_stock
from benchmarks.turns import Figures, in_a_child, medians

STOCK, PEER, OURS = "TRL, 2 processes", "tokenizers 1.0", "arrowfeed"

Row = dict[str, Any]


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
_AGENT = _CHAT | {"max_length": 8192}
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
    "agent-jsonl": Workload(workloads.chat, _AGENT, "qwen3", workloads.agent_file),
}
LARGE = {
    "text-350mb": Workload(partial(workloads.text, large=True), _PACKED, stand_in="qwen"),
    "chat-350mb": Workload(partial(workloads.chat, large=True), _CHAT, stand_in="qwen"),
    # The peer takes the completion from the training template, which for Qwen3 writes other text than TRL trains here.
    "prompt-completion-350mb": Workload(
        partial(workloads.prompt_completion, large=True), _CUT, template="qwen2_5", stand_in="qwen"
    ),
}
AGENT = {
    f"agent-{template}": replace(MAIN["agent-jsonl"], template=template)
    for template in ("qwen3_5_think", "gptoss", "gemma4", "glm4moe")
}
WORKLOADS = MAIN | LARGE | AGENT


def _figures(seconds: float, counts: tuple[int, int]) -> Figures:
    return {"seconds": seconds, "tokens": counts[0], "trained tokens": counts[1]}


def stock(workload: Workload) -> Figures:
    seconds, trainer = with_stock("SFT", workload.source(), workload.tokenizer(), **workload.settings)
    return _figures(seconds, counted(trainer.train_dataset))


def peer(workload: Workload) -> Figures:
    return _figures(*baselines.peer(workload.source(), workload.tokenizer(), **workload.settings))


def ours(workload: Workload) -> Figures:
    # The others make one example of each conversation.
    settings = workload.settings | {"split_turns": False}
    seconds, trainer = preparation(arrowfeed, "SFT", workload.source(), workload.tokenizer(), **settings)
    return _figures(seconds, counted(trainer.train_dataset))


def _check_same_work(name: str, theirs: Figures, own: Figures) -> None:
    for what in ("tokens", "trained tokens"):
        # arrowfeed drops the few rows that have no target, where the others pack them.
        if not 0.995 * theirs[what] <= own[what] <= theirs[what]:
            raise RuntimeError(f"Not the same work: {name} has {theirs[what]:,} {what} and arrowfeed {own[what]:,}.")


def _warm(workload: Workload) -> float:
    with tempfile.TemporaryDirectory() as caches:
        in_a_child(partial(ours, workload), caches)
        return in_a_child(partial(ours, workload), caches)["seconds"]


def _make_inputs(workload: Workload) -> None:
    workload.source()
    workload.tokenizer()


def measured(workload: Workload, contestants: dict[str, Callable[[Workload], Figures]], runs: int) -> Row:
    in_a_child(partial(_make_inputs, workload))
    found = medians({name: partial(run, workload) for name, run in contestants.items()}, runs)
    row: Row = {"tokens": f"{found[OURS]['tokens'] / 1e6:.1f}M"} | {name: own["seconds"] for name, own in found.items()}
    for name in (name for name in found if name != OURS):
        _check_same_work(name, found[name], found[OURS])
        row[f"against {name}"] = f"{row[name] / row[OURS]:.3g}x"
    row["warm"] = _warm(workload)
    row["floor"] = (
        "" if workload.file else in_a_child(lambda: baselines.floor(workload.dataset(), workload.tokenizer()))
    )
    return row


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TABLE or ROW", help=f"the rows are {', '.join(WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="leave out stock TRL")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="of each contestant, in turns")
    parser.add_argument("--traces", nargs="+", type=Path, metavar="FILE", help="agent runs, for the row traces-jsonl")
    parser.add_argument("--chart", metavar="FILE", help="draw the main table")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    tables = {"main": dict(MAIN), "large": LARGE, "agent": AGENT}
    if args.traces:
        file = partial(workloads.traces_file, args.traces)
        tables["main"]["traces-jsonl"] = Workload(workloads.chat, _CHAT | {"max_length": 32_768}, "qwen3", file)
    names = set(args.names or tables)
    if unknown := names.difference(tables, *tables.values()):
        raise SystemExit(f"No table or row is called {', '.join(sorted(unknown))}.")
    contestants = ({} if args.quick else {STOCK: stock}) | {PEER: peer, OURS: ours}
    for table, members in tables.items():
        rows = {}
        for name in (name for name in members if names & {table, name}):
            rows[name] = measured(members[name], contestants, args.runs)
            print(name, rows[name], file=sys.stderr)
        if rows:
            header = ["workload", *next(iter(rows.values()))]
            print_table(header, [[name, *row.values()] for name, row in rows.items()])
        if rows and args.chart and table == "main":
            from benchmarks.chart import draw

            draw(rows, args.chart)


if __name__ == "__main__":
    main()
