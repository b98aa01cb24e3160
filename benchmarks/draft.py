"""`build_eagle3_dataset` against SpecForge's: `python -m benchmarks.draft`. Needs SpecForge installed.

Each builder runs in a new process with empty caches. Imports and loading the tokenizer are left out; loading
arrowfeed's engine is counted. SpecForge gets one worker process for each core.
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.parallel import thread_count
from benchmarks import workloads
from benchmarks.harness import cold, print_table, stopwatch

EXCHANGES = (14, 28, 55, 110)
COPIES = 100
"""Of each long conversation, for arrowfeed: one alone takes too little time to show a trend. Repeated text is quicker
to tokenize, so that table shows growth and is no speed-up."""


def builder(name: str) -> Callable[..., Dataset]:
    from specforge.data import preprocessing
    from transformers import AutoTokenizer

    import arrowfeed

    build = (preprocessing if name == "SpecForge" else arrowfeed).build_eagle3_dataset
    tokenizer = AutoTokenizer.from_pretrained(workloads.TOKENIZER)
    warnings.simplefilter("ignore")

    def quietly(dataset: Dataset, **options: Any) -> Dataset:
        with contextlib.redirect_stdout(io.StringIO()):
            return build(dataset, tokenizer, "qwen", **options)

    return quietly


def on_chat(name: str, rows: int | None) -> tuple[float, float, np.ndarray, np.ndarray]:
    """Seconds, CPU seconds, and all ids and masks."""
    from arrowfeed.hosts.specforge import masked_batches

    build, dataset = builder(name), workloads.chat().rename_column("messages", "conversations")
    dataset = dataset if rows is None else dataset.select(range(rows))
    before = cpu_seconds()
    with stopwatch() as watch:
        prepared = build(dataset, num_proc=thread_count())
    cpu = cpu_seconds() - before
    ids, masks = zip(*((ids.values, mask) for ids, mask in masked_batches(prepared)), strict=True)
    return watch.seconds, cpu, np.concatenate(ids), np.concatenate(masks)


def cpu_seconds() -> float:
    return sum(os.times()[:4])  # With the worker processes that have ended.


def on_long_conversations(name: str) -> list[float]:
    """CPU seconds for one conversation of each length."""
    build, copies = builder(name), COPIES if name == "arrowfeed" else 1
    pieces = workloads.Pieces()
    sizes = (("user", 4.3), ("assistant", 6.7))
    messages = [{"role": role, "content": pieces.next(size, 0.3)} for _ in range(110) for role, size in sizes]
    seconds = []
    for exchanges in (EXCHANGES[0], *EXCHANGES):  # The first run warms up.
        dataset = Dataset.from_dict({"conversations": [messages[: 2 * exchanges]] * copies})
        with tempfile.TemporaryDirectory() as empty:
            start = time.process_time()
            build(dataset, max_length=2**17, num_proc=None, cache_dir=empty, cache_key="rows")
            seconds.append((time.process_time() - start) / copies)
    return seconds[1:]


def chat(rows: int | None) -> None:
    workloads.chat()
    seconds, cpu, ids, mask = sorted((cold(on_chat, "arrowfeed", rows) for _ in range(3)), key=lambda run: run[0])[1]
    their_seconds, their_cpu, their_ids, their_mask = cold(on_chat, "SpecForge", rows)
    if not np.array_equal(ids, their_ids):
        raise SystemExit("The builders give different ids.")
    print_table(
        ["Chat workload", "SpecForge", "arrowfeed", "Speed-up"],
        [
            ["seconds", their_seconds, seconds, f"{their_seconds / seconds:.0f}x"],
            ["CPU seconds", their_cpu, cpu, f"{their_cpu / cpu:.0f}x"],
        ],
    )
    more, fewer = np.count_nonzero(mask & ~their_mask), np.count_nonzero(~mask & their_mask)
    print(
        f"All {len(ids):,} ids are equal. arrowfeed trains {more:,} that SpecForge does not; the reverse, {fewer:,}.\n"
    )


def turns() -> None:
    theirs, ours = (cold(on_long_conversations, name) for name in ("SpecForge", "arrowfeed"))
    print_table(
        ["Exchanges", "SpecForge, CPU ms per exchange", "arrowfeed, CPU ms per exchange"],
        [[n, 1000 * slow / n, 1000 * fast / n] for n, slow, fast in zip(EXCHANGES, theirs, ours, strict=True)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="use only this many conversations of the chat workload")
    parser.add_argument("--only", choices=["chat", "turns"])
    args = parser.parse_args()
    if args.only != "turns":
        chat(args.rows)
    if args.only != "chat":
        turns()


if __name__ == "__main__":
    main()
