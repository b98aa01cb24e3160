"""The draft's reduced vocabulary: the target's tokens that are trained most often.

One pass of `bincount` and one sort of the vocabulary. The choice, ties included, is SpecForge's.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import Ragged
from arrowfeed.engine.executor import Executor
from arrowfeed.hosts.specforge import masked_batches
from arrowfeed.io.compat import shards_of
from arrowfeed.io.files import as_path
from arrowfeed.io.prepared import prepared_splits

STREAM_ROWS = 10_000

_NEVER = np.iinfo(np.int64).max
_ROWS_AT_ONCE = 50_000


class TokenCounts:
    """How often each token is trained, and the first row that trains it."""

    def __init__(self, vocab_size: int) -> None:
        self.counts = np.zeros(vocab_size, np.int64)
        self.first_rows = np.full(vocab_size, _NEVER)
        self._rows = 0

    @classmethod
    def of(cls, batches: Iterable[tuple[Ragged, np.ndarray]], vocab_size: int) -> "TokenCounts":
        """From batches of ids, each with the loss mask of its values."""
        counts = cls(vocab_size)
        for ids, trained in batches:
            counts._add(ids, trained)
        return counts

    @classmethod
    def from_counter(cls, counter: Mapping[int, int], vocab_size: int) -> "TokenCounts":
        """From counts whose keys are in the order in which the tokens were met."""
        counts, tokens = cls(vocab_size), list(counter)
        counts.counts[tokens], counts.first_rows[tokens] = list(counter.values()), np.arange(len(tokens))
        return counts

    def _add(self, ids: Ragged, trained: np.ndarray) -> None:
        check_fits_target(ids.values.max(initial=0), len(self.counts))
        tokens = ids.values[trained]
        self.counts += np.bincount(tokens, minlength=len(self.counts))
        rows = np.repeat(np.arange(self._rows, self._rows + len(ids)), ids.with_values(trained).count_nonzero())
        np.minimum.at(self.first_rows, tokens, rows)
        self._rows += len(ids)

    def most_frequent(self, size: int) -> np.ndarray:
        """In ascending order. Ties go to the token met in an earlier row, then to the lower id."""
        if not 0 < size <= len(self.counts):
            raise ValueError(f"draft_vocab_size is {size}, but must be from 1 to the target's {len(self.counts)}.")
        seen = np.flatnonzero(self.first_rows != _NEVER)
        if len(seen) >= size:
            return np.sort(np.lexsort((self.first_rows, -self.counts))[:size])
        # Any unseen tokens would fill the rest. A set's order, which is not always ascending, gives SpecForge's.
        unseen = list(set(range(size)) - set(seen.tolist()))
        return np.union1d(seen, unseen[: size - len(seen)])

    def coverage(self, tokens: np.ndarray) -> float:
        """The share of trained positions that hold one of these tokens."""
        return float(self.counts[tokens].sum() / max(1, self.counts.sum()))


def count_tokens(dataset: Any, vocab_size: int, rows: int | None) -> TokenCounts:
    """In this many first rows of prepared data. A stream needs the number."""
    if isinstance(dataset, IterableDataset):
        return TokenCounts.of(_streamed_batches(dataset, rows), vocab_size)
    if rows is not None and rows < len(dataset):
        return TokenCounts.of(masked_batches(dataset.select(range(rows))), vocab_size)
    splits = prepared_splits(dataset)
    saved = splits[0].record.get("token_counts") if len(splits) == 1 else None
    if saved is None and (shards := shards_of(dataset)) is not None:
        saved = counts_in(dataset, vocab_size, shards.executor)
    if not saved:
        return TokenCounts.of(masked_batches(dataset), vocab_size)
    check_fits_target(max(token for token, _ in saved), vocab_size)
    return TokenCounts.from_counter(dict(saved), vocab_size)


def _streamed_batches(stream: IterableDataset, rows: int | None) -> Iterator[tuple[Ragged, np.ndarray]]:
    wanted = islice(stream, rows)
    while batch := list(islice(wanted, 100)):
        ids, mask = (Ragged.from_arrow(pa.array([row[name] for row in batch])) for name in ("input_ids", "loss_mask"))
        yield ids, mask.values == 1


def read_draft_vocabulary(path: str, draft_vocab_size: int, vocab_size: int) -> np.ndarray:
    """The tokens of SpecForge's map, whatever their number, or the most frequent in speculators' counts."""
    try:
        with as_path(path).open("rb") as file:
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IsADirectoryError):
        saved = None
    if isinstance(saved, dict) and saved.keys() >= {"d2t", "t2d"}:
        if len(saved["t2d"]) != vocab_size:
            raise DataError(
                f"{path} is for a target with {len(saved['t2d']):,} tokens, but this one has {vocab_size:,}. "
                "Give a map that was made for this target."
            )
        return saved["d2t"].numpy() + np.arange(len(saved["d2t"]))
    if not (isinstance(saved, dict) and saved and all(isinstance(token, int) for token in saved)):
        raise DataError(
            f"{path} holds no vocabulary. Set vocab_mapping_path to SpecForge's vocab_mapping.pt or to speculators' "
            "token_freq.pt. `arrowfeed prepare` writes either."
        )
    check_fits_target(max(saved), vocab_size)
    return TokenCounts.from_counter(dict(sorted(saved.items())), vocab_size).most_frequent(draft_vocab_size)


def counts_in(dataset: Dataset, vocab_size: int, executor: Executor) -> list[tuple[int, int]]:
    """Each trained token and its count, in the order in which they are met."""

    def counted(start: int) -> np.ndarray:
        rows = dataset.select(range(start, min(start + _ROWS_AT_ONCE, len(dataset))))
        own = TokenCounts.of(masked_batches(rows), vocab_size)
        met = np.argsort(own.first_rows, kind="stable")[: np.count_nonzero(own.counts)]
        return np.column_stack([met, own.counts[met]])

    counts, met = np.zeros(vocab_size, np.int64), []
    for part in executor.gather(counted, range(0, len(dataset), _ROWS_AT_ONCE)):
        met += part[counts[part[:, 0]] == 0, 0].tolist()
        counts[part[:, 0]] += part[:, 1]
    return list(zip(met, counts[met].tolist(), strict=True))


def check_fits_target(highest: int, vocab_size: int) -> None:
    if highest >= vocab_size:
        raise DataError(
            f"The data holds token id {highest}, but the target has {vocab_size} tokens. "
            "Use the target's own tokenizer."
        )


def vocabulary_map(tokens: np.ndarray, vocab_size: int) -> dict[str, torch.Tensor]:
    """Draft token `j` is target token `j + d2t[j]`, and `t2d` flags the target tokens that the draft has."""
    members = np.zeros(vocab_size, bool)
    members[tokens] = True
    return {"d2t": torch.from_numpy(tokens - np.arange(len(tokens))), "t2d": torch.from_numpy(members)}
