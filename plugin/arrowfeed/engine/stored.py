"""A Dataset whose rows stay in their shards, in a bucket or on a cluster, until some are asked for.

Its length, its columns and a selection of its rows cost no download. `DatasetRows` reads it through the executor, so
a driver sees only what it asks for. Any other method of a Dataset works too, but first downloads every shard.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features
from datasets.formatting.formatting import PythonFormatter
from datasets.table import InMemoryTable
from xxhash import xxh3_128_hexdigest

from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.ragged import groups_of, offsets_of
from arrowfeed.engine.blobs import KEPT_SHARDS
from arrowfeed.engine.entry import Facts
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.keys import key_of
from arrowfeed.engine.stage import Advance, Stage, Task
from arrowfeed.io.compat import FORMAT_TYPE
from arrowfeed.io.dataset_rows import TableRows, row_sizes
from arrowfeed.io.origins import PLACE, Contents, Places, traced_as

_ROWS_AT_ONCE, _DOWNLOADS_AT_ONCE = 256, 8


class ShardList:
    """Each shard has `tables()`, and is an entry of a store or a blob."""

    sent: Dataset | None = None

    def __init__(
        self,
        shards: Sequence[Any],
        rows: Sequence[int],
        executor: Executor,
        *,
        aliases: Mapping[str, str] | None = None,
        contents: Contents | None = None,
        record: Mapping[str, Any] | None = None,
        sent: Dataset | None = None,
    ) -> None:
        """`contents` names the files that the rows were loaded from, and `record` is a prepared folder's.

        `sent` is the Dataset that the shards are a copy of. It knows the rows' places, and stays in this process.
        """
        self.shards, self.starts, self.executor = shards, offsets_of(np.array(rows, np.int64)), executor
        self.aliases, self.contents, self.record = aliases or {}, contents or Contents(), record or {}
        self.sent = sent

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("opened", "sent")}

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def opened(self) -> Any:
        """Gives a shard's rows by its number, on this machine."""

        @lru_cache(KEPT_SHARDS)
        def open_shard(number: int) -> TableRows:
            table = pa.concat_tables(self.shards[number].tables())
            for alias, name in self.aliases.items():
                table = table.append_column(alias, table[name])
            return TableRows(table)

        return open_shard

    def owners(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") - 1

    def gather(self, positions: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Read the rows at these positions on this machine."""
        groups = groups_of(self.owners(positions)) or {0: positions}
        tables = [
            self.opened(at).gather(positions[own] - self.starts[at]).select(columns) for at, own in groups.items()
        ]
        order = np.concatenate([*groups.values()])
        table = pa.concat_tables(tables)
        return table if (np.diff(order) > 0).all() or not columns else table.take(np.argsort(order))

    def places_at(self, positions: np.ndarray) -> Places:
        """Return where the loaded rows at these positions are from. No shard is read for that."""
        lines = np.empty(len(positions), np.int64)
        for owner, at in groups_of(self.owners(positions)).items():
            lines[at] = self.measures[owner].read()[PLACE].to_numpy()[positions[at] - self.starts[owner]]
        return self.contents.places(positions, lines)

    def sizes(self, start: int, stop: int, columns: Sequence[str]) -> np.ndarray:
        """Return the `row_sizes`, from a few bytes for each row that are stored beside the shards."""
        first, last = self.owners(np.array([start, max(start, min(stop, len(self)) - 1)])).clip(0, len(self.shards) - 1)

        def summed(entry: Any) -> np.ndarray:
            table = entry.read()
            return sum((table[name].to_numpy() for name in columns), np.ones(len(table), np.int64))

        sizes = np.concatenate(list(map_in_threads(summed, self.measures[first : last + 1], _DOWNLOADS_AT_ONCE)))
        return sizes[start - self.starts[first] :][: stop - start]

    @cached_property
    def measures(self) -> list[Any]:
        """For each shard, a small entry with its rows' places and the sizes of their values."""

        def build(number: int, facts: Facts, advance: Advance) -> list[pa.Table]:
            table = self.opened(number).table
            sizes = {name: (row_sizes(table.select([name])) - 1).astype(np.int32) for name in table.column_names}
            return [pa.table(sizes | ({PLACE: table[PLACE]} if PLACE in sizes else {}))]

        def task_of(number: int) -> Task:
            return Task(lambda: self.shards[number].name, partial(build, number))

        return self.executor.run(Stage("bytes", self.aliases), [0] * len(self.shards), task_of)


class ShardRows:
    """Some columns of a `ShardList`, with the methods of `TableRows`."""

    def __init__(self, shards: ShardList, columns: Sequence[str]) -> None:
        self._shards, self.columns = shards, list(columns)

    def __len__(self) -> int:
        return len(self._shards)

    def slice(self, start: int, stop: int) -> pa.Table:
        return self.gather(np.arange(start, min(stop, len(self))))

    def gather(self, positions: np.ndarray) -> pa.Table:
        return self._shards.executor.call(partial(self._shards.gather, positions, self.columns))

    def sizes(self, start: int, stop: int) -> np.ndarray:
        return self._shards.sizes(start, stop, self.columns)


class StoredDataset(Dataset):
    def __init__(
        self, shards: ShardList, info: DatasetInfo, fingerprint: str, positions: np.ndarray | None = None
    ) -> None:
        """Dataset's own attributes are missing, so that any use of one leads to `downloaded`."""
        self.stored_shards, self.positions, self.identity, self._own_info = shards, positions, fingerprint, info

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.downloaded, name)

    @cached_property
    def downloaded(self) -> Dataset:
        shards = self.stored_shards
        tables = map_in_threads(lambda at: shards.opened(at).table, range(len(shards.shards)), _DOWNLOADS_AT_ONCE)
        table = InMemoryTable(pa.concat_tables(own.select(self.column_names) for own in tables))
        whole = Dataset(table, copy.deepcopy(self.info), fingerprint=self.identity)
        self.origin = traced_as(whole, StoredDataset(shards, self.info, self.identity))
        return whole if self.positions is None else whole.select(self.positions, keep_in_memory=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredDataset, (self.stored_shards, self.info, self.identity, self.positions)

    def __deepcopy__(self, memo: dict[int, Any]) -> Dataset:
        """A Dataset begins each change of its columns or its format with such a copy."""
        return copy.deepcopy(self.downloaded, memo)

    def __del__(self) -> None:
        """Dataset's own method would download the rows in order to free them."""

    def __repr__(self) -> str:
        return f"StoredDataset(features={self.column_names}, num_rows={len(self)})"

    @property
    def info(self) -> DatasetInfo:
        return self._own_info

    @property
    def features(self) -> Features:
        return self.info.features

    @property
    def column_names(self) -> list[str]:
        return list(self.features)

    @property
    def cache_files(self) -> list[dict[str, str]]:
        return []

    @property
    def num_rows(self) -> int:
        return len(self.stored_shards if self.positions is None else self.positions)

    @property
    def format(self) -> dict[str, Any]:
        if self._is_formatted:
            return super().format
        return {"type": None, "format_kwargs": {}, "columns": self.column_names, "output_all_columns": False}

    @property
    def _is_formatted(self) -> bool:
        return FORMAT_TYPE in vars(self)

    def rows(self, columns: Sequence[str]) -> ShardRows:
        return ShardRows(self.stored_shards, columns)

    def positions_at(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        if len(rows) and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"A row is out of range for a dataset of {len(self)} rows.")
        return rows % max(1, len(self)) if self.positions is None else self.positions[rows]

    def take_here(self, rows: Any, columns: Sequence[str]) -> pa.Table:
        """Read these rows on this machine, even if Ray has made them. Only their shards are downloaded."""
        return self.stored_shards.gather(self.positions_at(rows), columns)

    def __getitem__(self, key: Any) -> Any:
        is_row = isinstance(key, int | np.integer) and not self._is_formatted
        return self.__getitems__([key])[0] if is_row else super().__getitem__(key)

    def __getitems__(self, keys: Sequence[int]) -> list[dict[str, Any]]:
        if self._is_formatted:
            return super().__getitems__(keys)
        table = self.take_here(keys, self.column_names)
        batch = PythonFormatter(self.features).format_batch(table)
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ROWS_AT_ONCE):  # The first alone, which is often all that is wanted.
            yield from self.__getitems__([start])
            yield from self.__getitems__(range(start + 1, min(start + _ROWS_AT_ONCE, len(self))))

    def select(self, indices: Any, *_: Any, **__: Any) -> "StoredDataset":
        positions = self.positions_at(indices if isinstance(indices, range | np.ndarray) else list(indices))
        return StoredDataset(
            self.stored_shards, self.info, key_of(self.identity, xxh3_128_hexdigest(positions.data))[:16], positions
        )

    def shuffle(self, seed: int | None = None, generator: Any = None, *_: Any, **__: Any) -> "StoredDataset":
        return self.select((generator or np.random.default_rng(seed)).permutation(len(self)))

    def select_columns(self, column_names: Any, *_: Any, **__: Any) -> "StoredDataset":
        names, info = [column_names] if isinstance(column_names, str) else column_names, copy.copy(self.info)
        info.features = Features({name: self.features[name] for name in names})
        return StoredDataset(self.stored_shards, info, self.identity, self.positions)

    def remove_columns(self, column_names: Any, *_: Any, **__: Any) -> "StoredDataset":
        names = [column_names] if isinstance(column_names, str) else column_names
        return self.select_columns([name for name in self.column_names if name not in names])
