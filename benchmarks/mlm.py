"""Building and reading masked rows, against a batched `map` and `DataCollatorForLanguageModeling`.

python -m benchmarks.mlm
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from arrowfeed.core.parallel import thread_count
from arrowfeed.training.mlm.dataset import StreamingMLMDataset
from arrowfeed.training.mlm.stream import IterableMLMDataset
from benchmarks import workloads
from benchmarks.harness import cold, print_table, stopwatch

TOKENIZERS = {"ModernBERT": "answerdotai/ModernBERT-base", "BERT": "google-bert/bert-base-uncased"}
LENGTH, BATCH_ROWS = 512, 32


def stock(name: str) -> tuple[float, int, float]:
    """Tokenize, join and cut, as transformers' `run_mlm.py` does. Gives seconds, rows and tokens per second."""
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
    return watch.seconds, len(rows), tokens_per_second(loader)


def ours(name: str) -> tuple[float, int, float]:
    tokenizer, texts = AutoTokenizer.from_pretrained(name), workloads.text()
    with stopwatch() as watch:
        rows = StreamingMLMDataset(
            tokenizer, dataset=texts, join_temp_data_context_window=LENGTH, num_workers=thread_count()
        )
    return watch.seconds, len(rows), tokens_per_second(DataLoader(rows, BATCH_ROWS, shuffle=True))


def streamed(name: str) -> tuple[float, float]:
    """Seconds to the first batch, and tokens per second over a whole pass, tokenizing included."""
    tokenizer, texts = AutoTokenizer.from_pretrained(name), workloads.text()
    with stopwatch() as first:
        stream = IterableMLMDataset(tokenizer, dataset=texts, join_temp_data_context_window=LENGTH, epochs=1)
        batches = iter(DataLoader(stream, BATCH_ROWS))
        head = next(batches)
    with stopwatch() as rest:
        tokens = count_tokens(chain([head], batches))
    return first.seconds, tokens / (first.seconds + rest.seconds)


def tokens_per_second(loader: DataLoader) -> float:
    with stopwatch() as watch:
        tokens = count_tokens(loader)
    return tokens / watch.seconds


def count_tokens(batches: Iterable[Any]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def main() -> None:
    workloads.text()
    builds, reads, streams = [], [], []
    for label, name in TOKENIZERS.items():
        stock_seconds, stock_rows, stock_rate = cold(stock, name)
        seconds, rows, rate = sorted(cold(ours, name) for _ in range(3))[1]
        first, stream_rate = cold(streamed, name)
        builds.append([label, stock_seconds, seconds, f"{stock_seconds / seconds:.1f}x", f"{stock_rows:,} / {rows:,}"])
        reads.append([label, stock_rate / 1e6, rate / 1e6, f"{rate / stock_rate:.1f}x"])
        streams.append([label, first, stream_rate / 1e6])
    print_table(["Build", "batched map, s", "arrowfeed, s", "Speed-up", "Rows of each"], builds)
    print_table(["Shuffled, masked batches", "collator, M tokens/s", "arrowfeed, M tokens/s", "Speed-up"], reads)
    print_table(["Iterable form", "First batch, s", "M tokens/s"], streams)


if __name__ == "__main__":
    main()
