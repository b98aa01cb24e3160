"""Texts at known addresses. A corpus has shards, such as files, and each has parts that can be read alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_valid
from arrowfeed.engine.keys import table_key
from arrowfeed.io.dataset_rows import Bounds, DatasetRows
from arrowfeed.io.origins import locate_row, skipped_lines
from arrowfeed.io.raw import BadLines
from arrowfeed.io.reader import DataFile
from arrowfeed.schema.values import TEXT, Reading, read_texts
from arrowfeed.tasks.mlm.rows import BAD_ROW

PART_ROWS = 1000


class Corpus(ABC):
    name: str
    shard_count = 1
    outline: Any = None
    """Cheap JSON values that tell one corpus from another, so that a saved position is not used on the wrong one."""
    version: Any = None
    """JSON values that change whenever the texts do, if such are known without reading them."""
    origin: dict[str, str] | None = None
    """The `dataset` on the Hub and its `commit`, if the corpus is known to come from one."""
    is_costly_to_read = False
    first_texts_key = ""
    """For a corpus whose `outline` says nothing of its texts."""

    def __init__(self, column: str, on_bad_row: str) -> None:
        self.column, self.bad = column, BadLines(on_bad_row)
        self._bad_rows: set[str] = set()

    @abstractmethod
    def part_count(self, shard: int) -> int: ...

    @abstractmethod
    def read(self, shard: int, part: int) -> Iterator[pa.LargeStringArray]:
        """One text for each row. It is null where the row has none, and `BAD_ROW` where it is bad and skipped."""

    def at_commit(self, commit: str) -> "Corpus | None":
        """The same corpus as it was at another commit of its `origin`, if it can be opened again."""
        return None

    def count_unreadable(self, skipped: Iterable[str]) -> int:
        """Return how many of these entries of `bad.skipped` are lines that gave no row at all."""
        return len(set(skipped) - self._bad_rows)

    def _texts(self, table: pa.Table, locate: Callable[[int], str]) -> pa.LargeStringArray:
        if self.column not in table.column_names:
            raise self._no_column(locate(0), table.column_names)
        reading = Reading(table, Notes())
        texts = read_texts(reading, self.column, required=False)
        for row, fault in reading.notes.faults.items():
            if self.bad.policy == "error":
                raise fault.error(locate(row))
            self.bad.skipped.append(fault.describe(locate(row)))
            self._bad_rows.add(self.bad.skipped[-1])
        present = is_valid(reading.column(self.column))
        texts = texts if present.all() else pc.if_else(present, texts, pa.scalar(None, TEXT))
        return pc.if_else(reading.usable, texts, pa.scalar(BAD_ROW, TEXT)) if reading.notes.faults else texts

    def _no_column(self, where: str, columns: list[str]) -> DataError:
        return DataError(
            f"{where} has no column {self.column!r}, only {columns}. Name the one with the text in dataset_text_field."
        )


class FileCorpus(Corpus):
    def __init__(self, name: str, files: list[Path], column: str, on_bad_row: str, *, whole: bool = False) -> None:
        """With `whole`, each file is one part, and Parquet is read at once."""
        super().__init__(column, on_bad_row)
        self.name, self.shard_count = name, len(files)
        self.outline = [whole, [(file.name, file.stat().st_size) for file in files]]
        self.paths, self._whole = [file.absolute() for file in files], whole
        self._opened = DataFile(self.paths[0])

    def part_count(self, shard: int) -> int:
        return 1 if self._whole else len(self._file(shard).part_sizes)

    def read(self, shard: int, part: int) -> Iterator[pa.LargeStringArray]:
        file, column = self._file(shard), self.column
        for batch in (
            file.read_at_once(self.bad, column) if self._whole else file.read(self.bad, range(part, part + 1), column)
        ):
            # Rows of JSON may lack a key. That is a mistaken name only if the file's first rows all do.
            if column not in batch.table.column_names and column in file.first_columns():
                yield pa.nulls(len(batch.table), TEXT)
            else:
                yield self._texts(batch.table, partial(batch.locate, file.path))

    def _file(self, shard: int) -> DataFile:
        """Only the last one stays open, because a Parquet footer can take megabytes."""
        if self._opened.path != self.paths[shard]:
            self._opened = DataFile(self.paths[shard])
        return self._opened


class TableCorpus(Corpus):
    """A `datasets.Dataset`, through its shuffles and filters."""

    def __init__(self, dataset: Dataset, column: str, on_bad_row: str) -> None:
        super().__init__(column, on_bad_row)
        self.name, self.outline, self._dataset = "Dataset", len(dataset), dataset
        if column not in dataset.column_names:
            raise self._no_column("The dataset", dataset.column_names)
        self.bad.skipped += skipped_lines(dataset)
        self.first_texts_key = table_key(DatasetRows(dataset, [column]).read(0, PART_ROWS))
        self._rows: DatasetRows | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rows": None}  # The Dataset is pickled as its path, but these would be copied.

    def part_count(self, shard: int) -> int:
        return -(-len(self._dataset) // PART_ROWS)

    def read(self, shard: int, part: int) -> Iterator[pa.LargeStringArray]:
        yield self.texts(part * PART_ROWS, (part + 1) * PART_ROWS)

    def texts(self, start: int, stop: int) -> pa.LargeStringArray:
        self._rows = self._rows or DatasetRows(self._dataset, [self.column])
        return self._texts(self._rows.read(start, stop), lambda row: locate_row(self._dataset, start + row))

    def blocks(self, most_rows: int, most_bytes: int) -> Iterator[Bounds]:
        """Those that a `CorpusReader` would make, found without reading a text."""
        rows, start = DatasetRows(self._dataset, [self.column]), 0
        while start < len(rows):
            ends = np.cumsum(rows.sizes(start, start + most_rows) - 1)
            yield start, (start := start + min(len(ends), int(np.searchsorted(ends, most_bytes)) + 1))
