"""`pack_dataset` against TRL's, and wrapping and truncation against a plain Python `map`."""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import chain

import datasets
import numpy as np
import pyarrow as pa
import trl
from datasets import Dataset

from arrowfeed import pack_dataset, truncate_dataset
from arrowfeed.core.ragged import offsets_of
from benchmarks.harness import cold, print_table, stopwatch

SHORT, LONG = 128, 2048


def rows_of_tokens(count: int) -> Dataset:
    rng = np.random.default_rng(0)
    offsets = offsets_of(np.maximum(rng.gamma(5, 20, count).astype(np.int64), 1)).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], np.int32))
    return Dataset(pa.table({"input_ids": ids}), fingerprint=f"gamma{count}")


def wrap_in_python(batch: dict[str, list]) -> dict[str, list]:
    tokens = list(chain.from_iterable(batch["input_ids"]))
    return {"input_ids": [tokens[start : start + SHORT] for start in range(0, len(tokens), SHORT)]}


def truncate_in_python(batch: dict[str, list]) -> dict[str, list]:
    return {"input_ids": [ids[:SHORT] for ids in batch["input_ids"]]}


def timed(operation: Callable[[Dataset], Dataset], count: int, runs: int) -> tuple[float, int, int]:
    """The median seconds, and the rows and tokens that come out."""
    dataset, times = rows_of_tokens(count), []
    for _ in range(runs):
        with stopwatch() as watch:
            result = operation(dataset)
        times.append(watch.seconds)
    return statistics.median(times), len(result), sum(len(chunk.flatten()) for chunk in result.data["input_ids"].chunks)


def batched_map(function: Callable[[dict], dict], dataset: Dataset) -> Dataset:
    return dataset.map(function, batched=True)


def trl_best_fit(dataset: Dataset) -> Dataset:
    return trl.pack_dataset(dataset, LONG)


def main() -> None:
    datasets.disable_progress_bars()
    wrapped = partial(pack_dataset, seq_length=SHORT, strategy="wrapped")
    cases = {
        "best fit, 1M rows": (trl_best_fit, partial(pack_dataset, seq_length=LONG), 1_000_000, 3),
        "wrapped, 10k rows": (partial(batched_map, wrap_in_python), wrapped, 10_000, 9),
        "truncation, 10k rows": (
            partial(batched_map, truncate_in_python),
            partial(truncate_dataset, max_length=SHORT),
            10_000,
            9,
        ),
    }
    rows = []
    for name, (peer, ours, count, runs) in cases.items():
        (slow, their_rows, their_tokens), (fast, our_rows, tokens) = (
            cold(timed, side, count, runs) for side in (peer, ours)
        )
        if their_tokens != tokens:
            raise RuntimeError(f"Not the same work: {their_tokens:,} tokens against {tokens:,}.")
        fill = f"{tokens / LONG / their_rows:.2%} / {tokens / LONG / our_rows:.2%}" if peer is trl_best_fit else ""
        rows.append([name, slow, fast, f"{slow / fast:.0f}x", fill])
    print_table(["operation", "peer", "arrowfeed", "speed-up", "fill, TRL / arrowfeed"], rows)


if __name__ == "__main__":
    main()
