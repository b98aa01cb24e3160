"""Building and reading masked rows, against a batched `map` and `DataCollatorForLanguageModeling`.

python -m benchmarks.mlm [--quick] [--runs N] [--build-only]
"""

import argparse
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from arrowfeed.core.parallel import thread_count
from arrowfeed.training.mlm.dataset import StreamingMLMDataset
from arrowfeed.training.mlm.stream import IterableMLMDataset
from benchmarks import workloads
from benchmarks.harness import print_table, stopwatch
from benchmarks.turns import Figures, in_a_child, medians

TOKENIZERS = {"ModernBERT": "answerdotai/ModernBERT-base", "BERT": "google-bert/bert-base-uncased"}
LENGTH, BATCH_ROWS = 512, 32


def stock(name: str, *, reads: bool) -> Figures:
    """Tokenize, join and cut, as transformers' `run_mlm.py` does."""
    tokenizer, texts = AutoTokenizer.from_pretrained(name), workloads.text()

    def tokenize(batch: dict[str, list]) -> Any:
        return tokenizer(batch["text"], return_special_tokens_mask=True, verbose=False)

    def group(batch: dict[str, list]) -> dict[str, list]:
        joined = {column: list(chain.from_iterable(rows)) for column, rows in batch.items()}
        starts = range(0, len(joined["input_ids"]) - LENGTH + 1, LENGTH)
        return {column: [values[start : start + LENGTH] for start in starts] for column, values in joined.items()}

    with stopwatch() as watch:
        rows = texts.map(tokenize, batched=True, remove_columns=["text"]).map(group, batched=True)
    loader = DataLoader(rows, BATCH_ROWS, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer))
    return {"seconds": watch.seconds, "rows": len(rows)} | ({"rate": tokens_per_second(loader)} if reads else {})


def ours(name: str, *, reads: bool) -> Figures:
    tokenizer, texts = AutoTokenizer.from_pretrained(name), workloads.text()
    with stopwatch() as watch:
        rows = StreamingMLMDataset(
            tokenizer, dataset=texts, join_temp_data_context_window=LENGTH, num_workers=thread_count()
        )
    loader = DataLoader(rows, BATCH_ROWS, shuffle=True)
    return {"seconds": watch.seconds, "rows": len(rows)} | ({"rate": tokens_per_second(loader)} if reads else {})


def streamed(name: str) -> Figures:
    """Seconds to the first batch, and tokens per second over a whole pass, tokenizing included."""
    tokenizer, texts = AutoTokenizer.from_pretrained(name), workloads.text()
    with stopwatch() as first:
        stream = IterableMLMDataset(tokenizer, dataset=texts, join_temp_data_context_window=LENGTH, epochs=1)
        batches = iter(DataLoader(stream, BATCH_ROWS))
        head = next(batches)
    with stopwatch() as rest:
        tokens = count_tokens(chain([head], batches))
    return {"first": first.seconds, "rate": tokens / (first.seconds + rest.seconds)}


def tokens_per_second(loader: DataLoader) -> float:
    with stopwatch() as watch:
        tokens = count_tokens(loader)
    return tokens / watch.seconds


def count_tokens(batches: Iterable[Any]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="leave out the batched map and the collator")
    parser.add_argument("--runs", type=int, default=3, metavar="N")
    parser.add_argument("--build-only", action="store_true", help="read no batches")
    args = parser.parse_args()
    in_a_child(lambda: len(workloads.text()))
    sides = ({} if args.quick else {"transformers": stock}) | {"arrowfeed": ours}
    builds, reads, streams = [], [], []
    for label, name in TOKENIZERS.items():
        contestants = {side: partial(run, name, reads=not args.build_only) for side, run in sides.items()}
        found = medians(contestants | ({} if args.build_only else {"iterable": partial(streamed, name)}), args.runs)
        for side in sides:
            own, our = found[side], found["arrowfeed"]
            times = f"{own['seconds'] / our['seconds']:.1f}x"
            builds.append([f"{label}, {side}", own["seconds"], times, f"{own['rows']:,.0f}"])
            if not args.build_only:
                reads.append([f"{label}, {side}", own["rate"] / 1e6, f"{our['rate'] / own['rate']:.1f}x"])
        if not args.build_only:
            streams.append([label, found["iterable"]["first"], found["iterable"]["rate"] / 1e6])
    print_table(["Build", "Seconds", "Against arrowfeed", "Rows"], builds)
    if not args.build_only:
        print_table(["Shuffled, masked batches", "M tokens/s", "Time against arrowfeed"], reads)
        print_table(["Iterable form", "First batch, s", "M tokens/s"], streams)


if __name__ == "__main__":
    main()
