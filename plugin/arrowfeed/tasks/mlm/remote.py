"""A stream as a corpus: a dataset on the Hub, an IterableDataset, or anything else that yields texts or rows.

A plain `datasets` stream has a shard for each file, and Parquet a part for each row group. A stream that was shuffled,
interleaved, skipped or cut would give other rows if it were split, so it is one part.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from arrowfeed.core.tables import array_from_values
from arrowfeed.io.compat import can_split, is_split_between_ranks, reader_of
from arrowfeed.io.hub import explaining_a_refusal
from arrowfeed.io.retries import retrying
from arrowfeed.tasks.mlm.corpus import PART_ROWS, Corpus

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
            if is_split_between_ranks(stream):
                raise ValueError("The stream is already split between ranks. Pass it before split_dataset_by_node.")
            self._splits, self.version = can_split(stream), _version_of(stream)
            if self.version and (origin := _AT_A_COMMIT.match(_files_of(stream)[0])):
                self.origin, self._reopen = origin.groupdict(), _reopener(stream)
            self.shard_count = stream.num_shards if self._splits else 1
            if column in (stream.column_names or ()):  # So that images and audio are not decoded.
                stream = stream.select_columns([column])
        self.stream, self.outline = stream, self.version or self.shard_count
        self._opened: tuple[int, Any] | None = None

    def at_commit(self, commit: str) -> Corpus | None:
        if self._reopen is None:
            return None
        return StreamCorpus(self.name, self._reopen(commit), self.column, self.bad.policy)

    def part_count(self, shard: int) -> int:
        return self._parts_of(shard).num_shards if self._splits else 1

    def read(self, shard: int, part: int) -> Iterator[pa.LargeStringArray]:
        done, rows = 0, None

        def next_values() -> list[Any]:
            nonlocal rows
            unread, rows = rows or islice(self._rows(source), done, None), None  # After a failure it is opened again.
            values, rows = list(islice(unread, PART_ROWS)), unread
            return values

        def locate(row: int) -> str:
            where = f"shard {shard} part {part} " if self._splits else ""
            return f"{self.name}, {where}row {done + row}"

        source = self._parts_of(shard).shard(self.part_count(shard), part) if self._splits else self.stream
        while values := self._retried(next_values):
            yield self._texts(pa.table({self.column: array_from_values(values)}), locate)
            done += len(values)

    def _parts_of(self, shard: int) -> Any:
        if self._opened is None or self._opened[0] != shard:
            whole = self.stream.shard(self.shard_count, shard)
            # It reads the file's footer, so it too may have to be tried again.
            parts = self._retried(whole.reshard)
            self._opened = shard, parts if parts.num_shards == 1 or _reshards_correctly() else whole
        return self._opened[1]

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

    def _retried(self, function: Callable[[], Any]) -> Any:
        with explaining_a_refusal(self.origin["dataset"] if self.origin else self.name):
            return retrying(self.name)(function)


@cache
def _reshards_correctly() -> bool:
    """Older releases of `datasets` read the whole file when asked for one row group, which would repeat its rows."""
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"row": [0, 1]}), file := f"{folder}/probe.parquet", row_group_size=1)
        parts = datasets.IterableDataset.from_parquet(file, "train", cache_dir=folder).reshard()
        return [batch["row"] for batch in parts.iter(4)] == [[0, 1]]


def _version_of(stream: Any) -> list[Any] | None:
    """Known only for files at a commit of the Hub, read with no step of the user's."""
    builder, arguments = reader_of(stream)
    if not isinstance(builder, datasets.DatasetBuilder) or not builder.config.data_files:
        return None
    files = [file for split in builder.config.data_files.values() for file in split]
    if not (own := _files_of(stream)) or not all(map(_AT_A_COMMIT.match, files)):
        return None
    return [datasets.__version__, builder.name, builder.config_id, own, arguments.get("row_groups_list")]


def _reopener(stream: Any) -> Callable[[str], Any] | None:
    """Opens the stream at a given commit. None unless it is a whole split, as the dataset's own config has it."""
    builder, split = reader_of(stream)[0], str(stream.split)
    is_whole = _files_of(stream) == list(builder.config.data_files.get(split, ()))
    if not (is_whole and builder.repo_id and builder.config_id == builder.config.name):
        return None
    return partial(open_stream, builder.repo_id, builder.config.name, split, token=builder.token)


def _files_of(stream: Any) -> list[str]:
    """Those of this split, or of the share of it that `shard` left."""
    arguments = reader_of(stream)[1]
    return [file for file in arguments.get("files") or arguments.get("base_files") or () if isinstance(file, str)]
