"""Time, memory and disk as text grows, up to more than 2^31 tokens. Needs Linux and about 20 GB of disk.

Memory is the peak of anonymous resident memory above what the imports took, so mapped files do not count.
"""

import os
import tempfile
import threading
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset

import arrowfeed
from arrowfeed.core.ragged import Ragged
from benchmarks import workloads
from benchmarks.harness import cold, print_table
from benchmarks.trainers import preparation, tokenizer_with

CASES = [("prose", 100), ("prose", 1000), ("random words", 100), ("random words", 1000), ("random words", 3600)]
_BATCH_ROWS = 1000


def prose() -> Iterator[pa.Array]:
    """The workload's text over and over, in another order each time, so that no shard repeats."""
    documents = pa.array(workloads.text()["text"], pa.string())
    for seed in count():
        order = np.random.default_rng(seed).permutation(len(documents))
        yield from (documents.take(order[start : start + _BATCH_ROWS]) for start in range(0, len(order), _BATCH_ROWS))


def random_words() -> Iterator[pa.Array]:
    """Nearly every word is new, which is the worst case for a tokenizer that remembers words."""
    rng, alphabet = (
        np.random.default_rng(0),
        np.frombuffer(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOP     ", np.uint8),
    )
    while True:
        lengths = rng.integers(500, 2500, _BATCH_ROWS)
        letters = alphabet[rng.integers(0, len(alphabet), lengths.sum(), np.uint8)]
        yield Ragged.from_lengths(letters, lengths).to_strings().cast(pa.string())


def write(source: str, megabytes: int, file: Path) -> None:
    batches, size = prose() if source == "prose" else random_words(), 0
    with pa.ipc.new_stream(str(file), pa.schema({"text": pa.string()})) as writer:
        while size < megabytes * 10**6:
            texts = next(batches)
            writer.write_table(pa.table({"text": texts}))
            size += texts.nbytes


def anonymous_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["RssAnon"].split()[0])


def run(file: Path) -> list:
    dataset, tokenizer = Dataset.from_file(str(file)), tokenizer_with()
    arrowfeed.SFTTrainer  # noqa: B018
    levels, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            levels.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    seconds, trainer = preparation(arrowfeed, "SFT", dataset, tokenizer, max_length=2048, packing=True)
    done.set()
    prepared, tokens = trainer.train_dataset, trainer.prepare_reports["train"].tokens_out
    stored = sum(int(chunk.flatten().to_numpy().sum()) for chunk in prepared.data["seq_lengths"].chunks)
    if stored != tokens or len(prepared[-1]["input_ids"]) != sum(prepared[-1]["seq_lengths"]):
        raise RuntimeError("The prepared rows do not add up to the report.")
    disk = sum(path.stat().st_size for path in Path(os.environ["ARROWFEED_CACHE"]).rglob("*") if path.is_file())
    final = prepared.data["input_ids"].nbytes + prepared.data["seq_lengths"].nbytes
    return [f"{tokens:,}", seconds, f"{(max(levels) - levels[0]) / 1e6:,.0f} MB", f"{disk / final:.3f}x"]


def main() -> None:
    rows = []
    for source, megabytes in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(source, megabytes, Path(folder, "text.arrow"))
            rows.append([f"{megabytes:,} MB of {source}", *cold(run, Path(folder, "text.arrow"))])
    print_table(["input", "tokens", "seconds", "memory", "disk / final data"], rows)


if __name__ == "__main__":
    main()
