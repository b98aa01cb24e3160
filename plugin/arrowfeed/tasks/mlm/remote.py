"""A stream as a corpus: a dataset on the Hub, an IterableDataset, or anything else that yields texts or rows.

A plain `datasets` stream has a shard for each file, and Parquet a part for each row group. A stream that was shuffled,
interleaved, skipped or cut would give other rows if it were split, so it is one part.
"""

import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from arrowfeed.core.tables import array_from_values
from arrowfeed.io.hub import explaining_a_refusal, is_transient
from arrowfeed.tasks.mlm.corpus import PART_ROWS, Corpus

RETRY_SECONDS = (1.0, 4.0, 16.0, 60.0)
"""The wait before each new attempt at a part."""

_SPLITTABLE_STEPS = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
}
_AT_A_COMMIT = re.compile(r"hf://datasets/(?P<dataset>[^@]+)@(?P<commit>[0-9a-f]{40})/")


def open_stream(name: str, config: str | None, split: str, revision: str | None, token: Any = None) -> Any:
    with explaining_a_refusal(name):
        return datasets.load_dataset(name, config, split=split, revision=revision, token=token, streaming=True)


class StreamCorpus(Corpus):
    is_costly_to_read = True

    def __init__(self, name: str, stream: Any, column: str, on_bad_row: str) -> None:
        super().__init__(column, on_bad_row)
        self.name, self._splits = name, False
        self._reopen: Callable[[str], Any] | None = None
        if isinstance(stream, datasets.IterableDataset):
            if stream._distributed is not None:
                raise ValueError("The stream is already split between ranks. Pass it before split_dataset_by_node.")
            self._splits, self.version = _can_split(stream._ex_iterable), _version_of(stream._ex_iterable)
            if self.version:
                self.origin, self._reopen = _origin_of(stream._ex_iterable), _reopener(stream)
            self.shard_count = stream.num_shards if self._splits else 1
            if column in (stream.column_names or ()):  # So that images and audio are not decoded.
                stream = stream.select_columns([column])
        self._stream, self.outline = stream, self.version or self.shard_count
        self._opened: tuple[int, Any] | None = None

    def at_commit(self, commit: str) -> Corpus | None:
        if self._reopen is None:
            return None
        return StreamCorpus(self.name, self._reopen(commit), self.column, self.bad.policy)

    def part_count(self, shard: int) -> int:
        return self._parts_of(shard).num_shards if self._splits else 1

    def read(self, shard: int, part: int) -> Iterator[pa.LargeStringArray]:
        done = 0

        def locate(row: int) -> str:
            where = f"shard {shard} part {part} " if self._splits else ""
            return f"{self.name}, {where}row {done + row}"

        source = self._parts_of(shard).shard(self.part_count(shard), part) if self._splits else self._stream
        for values in self._retried(partial(self._values, source)):
            yield self._texts(pa.table({self.column: array_from_values(values)}), locate)
            done += len(values)

    def _parts_of(self, shard: int) -> Any:
        if self._opened is None or self._opened[0] != shard:
            whole = self._stream.shard(self.shard_count, shard)
            # It reads the file's footer, so it too may have to be tried again.
            [[parts]] = self._retried(lambda done: iter([[whole.reshard()]]))
            self._opened = shard, parts if parts.num_shards == 1 or _reshards_correctly() else whole
        return self._opened[1]

    def _values(self, source: Any, skip: int) -> Iterator[list[Any]]:
        rows = islice(self._rows(source), skip, None)
        while values := list(islice(rows, PART_ROWS)):
            yield values

    def _rows(self, source: Any) -> Iterator[Any]:
        if isinstance(source, datasets.IterableDataset):
            # `iter` is quicker than `__iter__`, and does not divide the rows between loader workers once more.
            for batch in source.with_format(None).iter(PART_ROWS):
                yield from self._cell(batch)
        else:
            rows = source if hasattr(source, "__iter__") else map(source.__getitem__, range(len(source)))
            yield from (self._cell(row) if isinstance(row, dict) else row for row in rows)

    def _cell(self, row: dict[str, Any]) -> Any:
        if self.column not in row:
            raise self._no_column(self.name, list(row))
        return row[self.column]

    def _retried(self, attempt: Callable[[int], Iterator[list[Any]]]) -> Iterator[list[Any]]:
        """`attempt` is told how many values it has to pass over, because an earlier one gave them."""
        done, waits = 0, iter(RETRY_SECONDS)
        while True:
            try:
                with explaining_a_refusal(self.origin["dataset"] if self.origin else self.name):
                    for values in attempt(done):
                        done, waits = done + len(values), iter(RETRY_SECONDS)
                        yield values
                return
            except Exception as error:
                if not is_transient(error):
                    raise
                problem = f"Reading {self.name} failed ({type(error).__name__}: {error})"
                if (wait := next(waits, None)) is None:
                    raise ConnectionError(
                        f"{problem}, and so did {len(RETRY_SECONDS)} more attempts. Check the connection and run "
                        "again: finished shards and checkpoints are kept."
                    ) from error
                warnings.warn(f"{problem}. Trying again in {wait:g} s.", stacklevel=2)
                time.sleep(wait)


def _can_split(step: Any) -> bool:
    source = getattr(step, "ex_iterable", None)
    return type(step).__name__ in _SPLITTABLE_STEPS and (source is None or _can_split(source))


@cache
def _reshards_correctly() -> bool:
    """Older releases of `datasets` read the whole file when asked for one row group, which would repeat its rows."""
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"row": [0, 1]}), file := f"{folder}/probe.parquet", row_group_size=1)
        parts = datasets.IterableDataset.from_parquet(file, "train", cache_dir=folder).reshard()
        return [batch["row"] for batch in parts.iter(4)] == [[0, 1]]


def _version_of(step: Any) -> list[Any] | None:
    """Known only for files at a commit of the Hub, read with no step of the user's."""
    builder = _builder_of(step)
    if not isinstance(builder, datasets.DatasetBuilder) or not builder.config.data_files:
        return None
    files = [file for split in builder.config.data_files.values() for file in split]
    if not (own := _files_of(step)) or not all(map(_AT_A_COMMIT.match, files)):
        return None
    return [datasets.__version__, builder.name, builder.config_id, own, step.kwargs.get("row_groups_list")]


def _origin_of(step: Any) -> dict[str, str] | None:
    match = _AT_A_COMMIT.match(_files_of(step)[0])
    return None if match is None else match.groupdict()


def _reopener(stream: Any) -> Callable[[str], Any] | None:
    """Opens the stream at a given commit. None unless it is a whole split, as the dataset's own config has it."""
    builder, split = _builder_of(stream._ex_iterable), str(stream.split)
    is_whole = _files_of(stream._ex_iterable) == list(builder.config.data_files.get(split, ()))
    if not (is_whole and builder.repo_id and builder.config_id == builder.config.name):
        return None
    return partial(open_stream, builder.repo_id, builder.config.name, split, token=builder.token)


def _builder_of(step: Any) -> Any:
    return getattr(getattr(step, "generate_tables_fn", None), "__self__", None)


def _files_of(step: Any) -> list[str]:
    """Those of this split, or of the share of it that `shard` left."""
    return [file for file in step.kwargs.get("files") or step.kwargs.get("base_files") or () if isinstance(file, str)]
