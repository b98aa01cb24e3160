"""The map-style dataset: tokenized once into the cache, and masked afresh each time a row is read."""

import copy
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from arrowfeed.core.errors import DataError, warn
from arrowfeed.engine.entry import Entry
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import Run
from arrowfeed.engine.load import open_dataset
from arrowfeed.engine.report import Report
from arrowfeed.engine.store import open_store
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.io.compat import shards_of
from arrowfeed.io.origins import first_file
from arrowfeed.planning.compat import mixture_behind
from arrowfeed.tasks.mlm.corpus import TableCorpus
from arrowfeed.tasks.mlm.rows import MLMJob, RowFormat
from arrowfeed.tasks.mlm.shards import Builder, StoredRows
from arrowfeed.tasks.mlm.source import Source
from arrowfeed.tasks.mlm.vocabulary import open_tokenizer, read_vocabulary
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.training.mlm.items import Item, ItemMaker
from arrowfeed.training.mlm.masking import MaskRate, row_keys


class EpochIndex(NamedTuple):
    """An index that also says how far into the epoch its row is read, which a schedule of the mask rate needs."""

    row: int
    position: int


class BuiltRows(NamedTuple):
    """In the place of texts, for rows that a mixture has made or that a prepared folder holds."""

    dataset: Any
    report: Report
    name: str
    entries: Sequence[Entry] = ()


class StreamingMLMDataset(torch.utils.data.Dataset):
    """Rows of `input_ids`, `attention_mask` and `labels` for masked language modelling.

    A row's mask depends only on `seed`, the epoch and the row's index. Call `set_epoch` before each epoch.
    docs/mlm.md describes each argument.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int = 512,
        mlm_probability: float = 0.15,
        max_samples: int | None = 1_000_000,
        batch_size: int = 5000,
        num_workers: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_batch_in_memory: int | None = None,
        parallel_chunksize: int = 32,
        local_parquet_dir: str | os.PathLike[str] | None = None,
        prefer_local_cache: bool = True,
        stream_local_parquet: bool = True,
        join_temp_data_context_window: int = 0,
        join_temp_data_min_remainder_tokens: int = 128,
        apply_mlm_mask: bool = True,
        *,
        dataset: Any = None,
        dataset_config: str | None = None,
        dataset_revision: str | None = None,
        split: str = "train",
        dataset_text_field: str = "text",
        on_bad_row: str = "error",
        packing: bool = False,
        split_long_texts: bool = False,
        whole_word_masking: bool = False,
        final_mlm_probability: float | None = None,
        schedule_rows: int | None = None,
        fixed_masks: bool = False,
        seed: int = 0,
    ) -> None:
        self.tokenizer, self.max_length, self.mlm_probability = tokenizer, max_length, mlm_probability
        self.max_samples, self.batch_size, self.parallel_chunksize = max_samples, batch_size, parallel_chunksize
        self.num_workers = min(8, max(1, (os.cpu_count() or 1) // 2)) if num_workers is None else num_workers
        self.max_batch_in_memory = min(batch_size, 2000) if max_batch_in_memory is None else max_batch_in_memory
        self.cache_dir, self.local_parquet_dir = open_store(cache_dir).location, local_parquet_dir
        self.prefer_local_cache, self.stream_local_parquet = prefer_local_cache, stream_local_parquet
        self.join_temp_data_context_window = join_temp_data_context_window
        self.join_temp_data_min_remainder_tokens = join_temp_data_min_remainder_tokens
        self.apply_mlm_mask, self.fixed_masks, self.seed = apply_mlm_mask, fixed_masks, seed
        for name in ("max_samples", "batch_size", "num_workers", "max_batch_in_memory", "parallel_chunksize"):
            check_positive(name, getattr(self, name))

        opened = open_tokenizer(tokenizer)
        vocabulary = read_vocabulary(opened)
        self._backend = vocabulary.backend
        self.layout = RowFormat.choose(
            vocabulary,
            max_length,
            join_temp_data_context_window,
            min_remainder=join_temp_data_min_remainder_tokens,
            packing=packing,
            split_long_texts=split_long_texts,
        )
        self.rate = MaskRate(start=mlm_probability, final=final_mlm_probability, rows=schedule_rows)
        self._items = ItemMaker.of(opened, vocabulary, self.layout, apply_mlm_mask, whole_word_masking)
        # In shared memory, so that `set_epoch` reaches persistent loader workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        source = Source(
            dataset=dataset,
            config=dataset_config,
            revision=dataset_revision,
            split=split,
            column=dataset_text_field,
            on_bad_row=on_bad_row,
            parquet_dir=local_parquet_dir,
            prefer_parquet_dir=prefer_local_cache,
            whole_parquet=not stream_local_parquet,
        )
        self._build(source, Encoder(opened))

    def _build(self, source: Source, encoder: Encoder) -> None:
        self._tokens: list[Entry] = []
        built = source.dataset if isinstance(source.dataset, BuiltRows) else self._built_from_texts(source, encoder)
        rows, report, name, self._entries = built
        self._rows, self.report, self.data_source = StoredRows(rows), report, name
        self.total_examples = min(len(rows), self.max_samples or len(rows))
        if beyond := len(rows) - self.total_examples:
            report.dropped["beyond max_samples"], report.rows_out = beyond, self.total_examples
            report.tokens_out -= self._rows.tokens_from(self.total_examples)
        if report.skipped:
            warn(f"Bad rows skipped: {len(report.skipped)}. The first is {report.skipped[0]}")
        if self.total_examples == 0:
            reasons = "".join(f" Dropped {amount:,}: {reason}." for reason, amount in report.dropped.items())
            raise DataError(f"{name} gives no rows.{reasons} Check the source and its text column.")

    def _built_from_texts(self, source: Source, encoder: Encoder) -> BuiltRows:
        """Texts that lie on a cluster are prepared there."""
        corpus, shards = source.open(), shards_of(source.dataset)
        if isinstance(corpus, TableCorpus) and shards is not None and shards.executor.is_remote:
            executor, name = shards.executor, first_file(source.dataset) or corpus.name
        else:
            executor, name = Executor(open_store(self.cache_dir), self.num_workers), corpus.name
        job = MLMJob(encoder, self.layout, self.max_batch_in_memory, self.num_workers, self.parallel_chunksize)
        run = Run(name=source.split, on_bad_row=source.on_bad_row, executor=executor)
        self._tokens, entries, report = Builder(corpus, job, run, shard_texts=self.batch_size).build(self.max_samples)
        if mixture := mixture_behind(source.dataset):
            report.take_inputs_from(mixture.report)
        return BuiltRows(open_dataset(entries, executor=executor), report, name, entries)

    def __len__(self) -> int:
        return self.total_examples

    def __getitem__(self, index: int | EpochIndex) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int | EpochIndex]) -> list[Item]:
        """A DataLoader calls this, so that a batch is masked in one piece."""
        rows = [self._row(index.row if isinstance(index, EpochIndex) else index) for index in indices]
        positions = np.array([index.position if isinstance(index, EpochIndex) else 0 for index in indices])
        epoch = 0 if self.fixed_masks else self.epoch
        rate = MaskRate(start=self.rate.start) if self.fixed_masks else self.rate
        keys, rates = row_keys(np.array(rows), self.seed, epoch), rate.after(epoch * len(self) + positions)
        return self._items.items([self._rows.find(row) for row in rows], lambda ids: keys, rates)

    def _row(self, index: int) -> int:
        if not -self.total_examples <= (row := operator.index(index)) < self.total_examples:
            raise IndexError(f"Row {row} is out of range for a dataset of {self.total_examples} rows.")
        return row % self.total_examples

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._epoch.share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def with_fixed_masks(self) -> "StreamingMLMDataset":
        """Return the same rows, with the same masks in every epoch, as evaluation needs."""
        fixed = copy.copy(self)
        fixed.fixed_masks, fixed._epoch = True, self._epoch.clone()
        return fixed

    def get_stats(self) -> dict[str, Any]:
        settings = (
            "batch_size",
            "num_workers",
            "data_source",
            "prefer_local_cache",
            "stream_local_parquet",
            "join_temp_data_context_window",
            "join_temp_data_min_remainder_tokens",
        )
        return {
            "total_examples": self.total_examples,
            "completed_batches": sum("rows_out" in entry.facts["counts"].get("totals", {}) for entry in self._entries),
            "total_samples_processed": self.report.rows_in,
            "cache_dir": str(self.cache_dir),
            "local_parquet_dir": None if self.local_parquet_dir is None else str(self.local_parquet_dir),
            "tokenizer_backend": self._backend,
        } | {name: getattr(self, name) for name in settings}

    def cleanup_cache(self) -> None:
        """Remove this dataset's shards from the cache, and nothing else."""
        own, store = {entry.name for entry in (*self._tokens, *self._entries)}, open_store(self.cache_dir)
        for stored in store.stored():
            if stored.name in own:
                store.remove(stored)


def unmasked(dataset: StreamingMLMDataset) -> Any:
    """Return its rows as a `datasets.Dataset`."""
    rows = dataset._rows.dataset
    return rows if len(rows) == len(dataset) else rows.select(range(len(dataset)))


def in_a_bucket(dataset: StreamingMLMDataset) -> Any:
    """Return its rows if they lie in a bucket, and otherwise None."""
    return unmasked(dataset) if isinstance(dataset._rows.dataset, StoredDataset) else None


class EpochSampler(torch.utils.data.Sampler):
    """A new order of the dataset for each of its epochs, whatever the batch size and the number of ranks."""

    def __init__(self, dataset: StreamingMLMDataset, seed: int, order: Any = None) -> None:
        """`order` is a sampler that gives the rows instead."""
        self._dataset, self._seed, self._order = dataset, seed, order

    def __len__(self) -> int:
        return len(self._order or self._dataset)

    def __iter__(self) -> Iterator[EpochIndex]:
        order = self._order or np.random.default_rng([self._seed, self._dataset.epoch]).permutation(len(self))
        return map(EpochIndex, map(int, order), range(len(order)))


def check_positive(name: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise ValueError(f"{name} is {value}, but must be at least 1.")
