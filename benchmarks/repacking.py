"""What stored tokens allow: how full rows get at each length, the cost of a new length, and planning at scale."""

import os
import statistics
import tempfile
import warnings
from itertools import pairwise

import datasets
import numpy as np
import trl

import arrowfeed
from arrowfeed.engine import chain
from arrowfeed.io.dataset_rows import SLAB_ROWS, cut
from arrowfeed.rows.packing import TRL_BATCH_ROWS, Pieces, pack
from benchmarks import sft, workloads
from benchmarks.harness import cold, print_table, stopwatch
from benchmarks.scale import anonymous_bytes
from benchmarks.trainers import tokenizer_with

LENGTHS = (2048, 8192, 32_768, 131_072)


def long_documents() -> datasets.Dataset:
    """The large text, in documents of 1 to 60 of its usual ones."""
    texts, rng = workloads.text(large=True)["text"][:], np.random.default_rng(0)
    ends = np.cumsum(rng.integers(1, 60, len(texts) // 31))
    return datasets.Dataset.from_dict({"text": ["\n\n".join(texts[a:b]) for a, b in pairwise(ends)]})


def fills(long: bool) -> list[str]:
    """TRL packs the same tokens, in its batches of 1,000 examples."""
    warnings.simplefilter("ignore")
    data, tokenizer, cells = long_documents() if long else workloads.text(large=True), tokenizer_with(), []
    whole = arrowfeed.prepare_dataset(data, tokenizer, max_length=None, print_report=False).dataset
    for length in LENGTHS:
        ours = arrowfeed.prepare_dataset(data, tokenizer, packing=True, max_length=length, print_report=False).report
        theirs = len(trl.pack_dataset(whole.select_columns("input_ids"), length))
        cells.append(f"{ours.tokens_out / theirs / length:.2%} / {ours.fill:.2%}")
    return cells


def seconds(name: str, cache: str, max_length: int) -> float:
    os.environ["ARROWFEED_CACHE"] = cache
    workload = sft.WORKLOADS[name]
    return sft.ours(sft.Workload(workload.dataset, workload.settings | {"max_length": max_length}))["seconds"]


def cold_and_repacked(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        return [cold(seconds, name, cache, max_length) for max_length in (2048, 4096)]


def planning(examples: int, max_length: int) -> tuple[float, str, str]:
    """The chain's windows and packing on made-up lengths, with four bytes to a token and no tokens to gather."""
    rng, tokens, rows = np.random.default_rng(0), 0, 0
    window = max(chain.SHARD_BYTES, 4 * chain.PACKED_ROWS * max_length)
    levels = [anonymous_bytes()]
    with stopwatch() as watch:
        for first in range(0, examples, SLAB_ROWS):
            lengths = 1 + rng.lognormal(5.6, 0.9, min(SLAB_ROWS, examples - first)).astype(np.int64)
            for start, stop in cut(4 * lengths, window, TRL_BATCH_ROWS, strict=True):
                pieces = Pieces.limited(lengths[start:stop], max_length, "bfd")
                rows += sum(map(len, pack(pieces, lambda pieces: {}, max_length, "bfd")))
                tokens += int(pieces.lengths.sum())
                levels.append(anonymous_bytes())
    return watch.seconds, f"{(max(levels) - levels[0]) / 1e6:.0f} MB", f"{tokens / rows / max_length:.2%}"


def main() -> None:
    workloads.text(large=True)
    rows = [[name, *cold(fills, long)] for name, long in (("usual documents", False), ("long documents", True))]
    print_table(["fill, TRL / arrowfeed", *map(str, LENGTHS)], rows)
    rows = []
    for name in ("text", "chat", "text-350mb"):
        first, again = map(statistics.median, zip(*(cold_and_repacked(name) for _ in range(3)), strict=True))
        rows.append([name, first, again, f"{again / first:.0%}"])
    print_table(["workload", "cold", "new length", "share"], rows)
    sizes = [(examples, length) for length in (32_768, 131_072) for examples in (4_000_000, 100_000_000)]
    rows = [[f"{examples:,}", length, *cold(planning, examples, length)] for examples, length in sizes]
    print_table(["examples", "max_length", "seconds", "added memory", "fill"], rows)


if __name__ == "__main__":
    main()
