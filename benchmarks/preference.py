"""Preference preparation against stock TRL on two processes: 10,000 chats in pairs, and 6,000 with tool calls."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import arrowfeed
from arrowfeed import DPOTrainer, KTOTrainer, RewardTrainer  # noqa: F401 - so that no run has to import a trainer
from benchmarks import workloads
from benchmarks.harness import print_table
from benchmarks.trainers import preparation, tokenizer_with, with_stock
from benchmarks.turns import Figures, in_a_child, medians


class Case(NamedTuple):
    kind: str
    source: Callable[[], Any] = workloads.preference
    template: str | None = None
    max_length: int = 2048


CASES = {
    "DPO": Case("DPO"),
    "KTO": Case("KTO"),
    "Reward": Case("Reward"),
    "DPO-tools": Case("DPO", workloads.agent_pairs_file, "qwen3", 8192),
}


def run(prepare: Callable[..., tuple[float, Any]], case: Case) -> Figures:
    seconds, trainer = prepare(case.kind, case.source(), tokenizer_with(case.template), max_length=case.max_length)
    return {"seconds": seconds, "rows": len(trainer.train_dataset)}


def row_of(case: Case, runs: int) -> list[Any]:
    in_a_child(lambda: bool(case.source()))
    sides = {"TRL": partial(run, with_stock, case), "arrowfeed": partial(run, partial(preparation, arrowfeed), case)}
    stock, ours = medians(sides, runs).values()
    rows = f"{stock['rows']:,.0f} / {ours['rows']:,.0f}"
    return [rows, stock["seconds"], ours["seconds"], f"{stock['seconds'] / ours['seconds']:.3g}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="of each side, in turns")
    args = parser.parse_args()
    header = ["case", "rows, TRL / arrowfeed", "TRL, 2 processes", "arrowfeed", "speed-up"]
    print_table(header, ([name, *row_of(CASES[name], args.runs)] for name in args.only))


if __name__ == "__main__":
    main()
