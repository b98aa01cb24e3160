"""Preference preparation on 10,000 conversational pairs, against stock TRL."""

import statistics
from importlib import import_module

import arrowfeed
from benchmarks import workloads
from benchmarks.harness import cold, print_table
from benchmarks.trainers import preparation, tokenizer_with


def run(package: str, kind: str, num_proc: int | None = None) -> tuple[float, int]:
    settings = {"max_length": 2048, "dataset_num_proc": num_proc}
    with arrowfeed.fork_safe(num_proc):
        seconds, trainer = preparation(
            import_module(package), kind, workloads.preference(), tokenizer_with(), **settings
        )
    return seconds, len(trainer.train_dataset)


def main() -> None:
    workloads.preference()
    rows = []
    for kind in ("DPO", "KTO", "Reward"):
        (one, their_rows), (two, _) = (cold(run, "trl", kind, num_proc) for num_proc in (None, 2))
        times, (our_rows, *_) = zip(*(cold(run, "arrowfeed", kind) for _ in range(3)), strict=True)
        ours = statistics.median(times)
        rows.append([kind, f"{their_rows:,} / {our_rows:,}", one, two, ours, f"{min(one, two) / ours:.0f}x"])
    print_table(["trainer", "rows, TRL / arrowfeed", "TRL", "TRL, 2 processes", "arrowfeed", "speed-up"], rows)


if __name__ == "__main__":
    main()
