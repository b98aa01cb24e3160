"""Tokenizer training against other trainers and against the naive rule: `python -m benchmarks.vocab`.

Each timing is one call in a new process. Imports and reading the texts are left out. Loading our compiled code from
numba's cache is counted against the other trainers, but not against the naive rule, where it would be most of the time.
"""

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.harness import cold, print_table, stopwatch
from tests.vocab import naive

VOCAB_SIZE = 32_000
ALGORITHMS = ("bpe", "bne", "boundless", "superbpe")
NAIVE_MERGES = 500
NAIVE_BYTES = 60_000  # the naive rule takes minutes for each megabyte
HOLD_OUT_EVERY = 50

# Does the imports, and gives a call that trains and returns the number of ids.
Contestant = Callable[[list[str]], Callable[[], int]]


def ours(algorithm: str, texts: list[str]) -> Callable[[], int]:
    from arrowfeed import train_tokenizer

    return lambda: train_tokenizer(texts, algorithm, vocab_size=VOCAB_SIZE, named_tokens={}, progress=False).vocab_size


def with_rustbpe(texts: list[str]) -> Callable[[], int]:
    import rustbpe

    def train() -> int:
        tokenizer = rustbpe.Tokenizer()
        tokenizer.train_from_iterator(iter(texts), VOCAB_SIZE, pattern=naive.O200K)
        return tokenizer.vocab_size

    return train


def with_tokenizers(texts: list[str]) -> Callable[[], int]:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    def train() -> int:
        tokenizer = Tokenizer(models.BPE())
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = pre_tokenizers.Split(Regex(naive.O200K), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE, initial_alphabet=to_bytes.alphabet(), show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)
        return tokenizer.get_vocab_size()

    return train


def with_gigatoken(texts: list[str]) -> Callable[[], int]:
    from gigatoken import train_bpe

    for stream in sys.stdout, sys.stderr:  # it reports its progress to both
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    separator = "<|endoftext|>"
    data = separator.join(texts).encode()
    return lambda: len(train_bpe(data, VOCAB_SIZE, [], separator=separator.encode())[0])


def time_on_workload(contestant: Contestant) -> tuple[float, int]:
    """Seconds, and by how many megabytes training raised the process's peak memory."""
    train = contestant(list(workloads.text()["text"]))
    before = _peak_megabytes()
    with stopwatch() as watch:
        size = train()
    assert size == VOCAB_SIZE, size
    return watch.seconds, _peak_megabytes() - before


def _peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (10**6 if sys.platform == "darwin" else 10**3)


def time_first_call() -> float:
    from arrowfeed import train_tokenizer

    text = "".join(map(chr, range(0x4E00, 0x5E00)))  # enough pairs for the index to grow, so that every kernel runs
    with stopwatch() as watch:
        train_tokenizer([text], num_merges=2, progress=False).encode(text)
    return watch.seconds


def time_both_ways(texts: list[str], algorithm: str) -> tuple[float, float]:
    from arrowfeed import train_tokenizer

    time_first_call()
    with stopwatch() as fast:
        merges = train_tokenizer(texts, algorithm, num_merges=NAIVE_MERGES, progress=False).merges
    with stopwatch() as slow:
        expected = naive.train(texts, algorithm, NAIVE_MERGES)
    assert merges == expected
    return slow.seconds, fast.seconds


def first_run() -> None:
    """Also leaves the compiled code in the cache for what follows."""
    times = [cold(time_first_call) for _ in range(2)]
    print_table(["Tiny corpus", "Seconds"], list(zip(["first run, compiling", "later runs"], times, strict=True)))


def against_other_trainers() -> None:
    contestants: dict[str, Contestant] = {
        **{f"arrowfeed {algorithm}": partial(ours, algorithm) for algorithm in ALGORITHMS},
        "rustbpe": with_rustbpe,
        "tokenizers": with_tokenizers,
        "gigatoken (its own splitter)": with_gigatoken,
    }
    workloads.text()
    results = {name: cold(time_on_workload, contestant) for name, contestant in contestants.items()}
    rows = [[name, seconds, seconds / results["arrowfeed bpe"][0], peak] for name, (seconds, peak) in results.items()]
    print_table([f"Text workload to {VOCAB_SIZE:,} ids", "Seconds", "Time / our BPE's", "Added peak MB"], rows)


def against_naive(file: Path | None) -> None:
    if file is None:
        texts = list(workloads.text()["text"])
        texts = texts[: np.searchsorted(np.cumsum([len(text.encode()) for text in texts]), NAIVE_BYTES)]
    else:
        texts = [line for line in file.read_bytes().decode().split("\n") if line.strip()]
    rows: list[list[Any]] = []
    for algorithm in ("boundless", "superbpe"):
        slow, fast = cold(time_both_ways, texts, algorithm)
        rows.append([algorithm, slow, fast, f"{slow / fast:.0f}x"])
    megabytes = len("".join(texts).encode()) / 1e6
    print_table([f"{NAIVE_MERGES} merges on {megabytes:.2f} MB", "Naive, s", "arrowfeed, s", "Speed-up"], rows)


def exports() -> None:
    """How tokenizer.json differs from the merges, on text that training did not see."""
    from tokenizers import Tokenizer

    from arrowfeed import train_tokenizer

    texts = list(workloads.text()["text"])
    held_out = texts[::HOLD_OUT_EVERY]
    del texts[::HOLD_OUT_EVERY]
    rows = []
    for algorithm in ALGORITHMS:
        tokenizer = train_tokenizer(texts, algorithm, vocab_size=VOCAB_SIZE, progress=False)
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            exported = [row.ids for row in Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(held_out)]
        assert list(map(tokenizer.decode, exported)) == held_out
        exact = tokenizer.encode_batch(held_out)
        change = sum(map(len, exported)) / sum(map(len, exact)) - 1
        same = sum(map(list.__eq__, exported, exact)) / len(exact)
        rows.append([algorithm, tokenizer.bytes_per_token(held_out), f"{change:+.2%}", f"{same:.0%}"])
    print_table(["Algorithm", "Bytes per token", "Tokens from tokenizer.json", "Documents with equal ids"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--naive_text", type=Path, help="compare with the naive rule on this file's lines instead")
    parser.add_argument("--only", choices=["trainers", "naive", "exports"])
    args = parser.parse_args()
    parts = {"trainers": against_other_trainers, "naive": partial(against_naive, args.naive_text), "exports": exports}
    with tempfile.TemporaryDirectory() as compiled:
        os.environ["NUMBA_CACHE_DIR"] = compiled
        first_run()
        for name in [args.only] if args.only else parts:
            parts[name]()


if __name__ == "__main__":
    main()
