"""A packed stream of chats from a JSONL file: read to its end, and read by steps that take time.

    python -m benchmarks.streams [--quick] [--runs N] [--only {end,steps}]

A simulated step sleeps, as a trainer does while it waits for its device.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import trl
from datasets import IterableDataset, load_dataset

import arrowfeed
from arrowfeed import SFTTrainer  # noqa: F401 - so that no run has to import a trainer
from benchmarks import workloads
from benchmarks.harness import print_table, stopwatch
from benchmarks.trainers import preparation, tokenizer_with
from benchmarks.turns import Figures, in_a_child, medians

SETTINGS = {"packing": True, "assistant_only_loss": True, "max_length": 2048, "max_steps": 1}
STEP_ROWS, STEP_SECONDS = 32, 0.02


def from_a_file() -> IterableDataset:
    return load_dataset("json", data_files=str(workloads.chat_file()), split="train", streaming=True)


def with_a_map() -> IterableDataset:
    return from_a_file().map(lambda row: row)


def from_a_generator() -> IterableDataset:
    return IterableDataset.from_generator(lambda: iter(from_a_file()))


def _prepared(package: Any, stream: IterableDataset) -> tuple[float, IterableDataset]:
    seconds, trainer = preparation(package, "SFT", stream, tokenizer_with(), **SETTINGS)
    return seconds, trainer.train_dataset


def to_the_end(package: Any) -> Figures:
    seconds, stream = _prepared(package, from_a_file())
    with stopwatch() as reading:
        rows = sum(1 for _ in stream)
    return {"seconds": seconds + reading.seconds, "rows": rows}


def token_counts(package: Any) -> tuple[int, int]:
    """Return all tokens and the trained ones. This is not timed, since a stream would work on during the counting."""
    tokens = trained = 0
    for row in _prepared(package, from_a_file())[1]:
        tokens += len(row["input_ids"])
        trained += len(row["labels"]) - row["labels"].count(-100)
    return tokens, trained


def in_steps(package: Any, source: Callable[[], IterableDataset]) -> Figures:
    rows, waits = iter(_prepared(package, source())[1]), []
    while True:
        with stopwatch() as watch:
            batch = list(islice(rows, STEP_ROWS))
        waits.append(watch.seconds)
        if not batch:
            break
        time.sleep(STEP_SECONDS)
    first, *later = waits
    return {"first": first, "later": sum(later), "longest": max(later)}


def _check_same_work() -> None:
    stock, ours = (in_a_child(partial(token_counts, package)) for package in (trl, arrowfeed))
    for what, theirs, own in zip(("tokens", "trained tokens"), stock, ours, strict=True):
        # arrowfeed drops the few rows that have no target, where TRL packs them.
        if not 0.995 * theirs <= own <= theirs:
            raise RuntimeError(f"Not the same work: TRL has {theirs:,} {what} and arrowfeed {own:,}.")


def end_table(packages: dict[str, Any], runs: int) -> None:
    if trl in packages.values():
        _check_same_work()
    found = medians({name: partial(to_the_end, package) for name, package in packages.items()}, runs)
    ours = found["arrowfeed"]["seconds"]
    rows = [
        [name, own["seconds"], f"{own['seconds'] / ours:.1f}x", f"{own['rows']:,.0f}"] for name, own in found.items()
    ]
    print_table(["Read to its end", "Seconds", "Against arrowfeed", "Rows"], rows)


def steps_table(packages: dict[str, Any], runs: int) -> None:
    contestants = {f"{name}, a file": partial(in_steps, package, from_a_file) for name, package in packages.items()}
    contestants["arrowfeed, with a `map`"] = partial(in_steps, arrowfeed, with_a_map)
    contestants["arrowfeed, a generator"] = partial(in_steps, arrowfeed, from_a_generator)
    title = f"Steps of {STEP_ROWS} rows and {STEP_SECONDS * 1000:g} ms"
    rows = [[name, *own.values()] for name, own in medians(contestants, runs).items()]
    print_table([title, "The first waits, s", "All others, s", "The longest of those, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="leave out stock TRL")
    parser.add_argument("--runs", type=int, default=3, metavar="N")
    parser.add_argument("--only", choices=("end", "steps"), help="print one of the two tables")
    args = parser.parse_args()
    in_a_child(workloads.chat_file)
    packages = ({} if args.quick else {"TRL": trl}) | {"arrowfeed": arrowfeed}
    for name, table in (("end", end_table), ("steps", steps_table)):
        if args.only in (None, name):
            table(packages, args.runs)


if __name__ == "__main__":
    main()
