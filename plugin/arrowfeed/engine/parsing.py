"""Data files as shards of Arrow tables: which parts of which files each is made from, and under which key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.mapped import stamp_of
from arrowfeed.engine.entry import Entry, Facts
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.keys import code_key, key_of
from arrowfeed.engine.seen import WORTH_BYTES
from arrowfeed.engine.stage import Advance
from arrowfeed.io import raw
from arrowfeed.io.files import full_name, is_url
from arrowfeed.io.objects import request
from arrowfeed.io.origins import PLACE, Contents
from arrowfeed.io.raw import BadLines
from arrowfeed.io.reader import DataFile
from arrowfeed.io.schemas import common_schema, conform
from arrowfeed.io.versions import version_by_content

_MOST_SHARDS = 16_384  # Each takes one of a process's 65,530 memory maps.


class Extent(NamedTuple):
    """Some parts of a file, or all of it."""

    path: Path
    size_and_date: tuple[int, float]
    parts: range | None = None
    lines_before: int = 0


class FileShards:
    """Files are keyed by their bytes, which are read for that only if their stamps have not been seen before."""

    def __init__(self, paths: list[Path], shard_bytes: int, executor: Executor) -> None:
        looked_at = executor.gather(_look_at, paths) if executor.is_remote else list(map(_look_at, paths))
        self.files, stamps = map(list, zip(*looked_at, strict=True))
        # The names count too, because they decide the format, and so how a file is cut into parts.
        is_worth_it = all(stamps) and sum(file.size_and_date[0] for file in self.files) >= WORTH_BYTES
        identity = [code_key(), shard_bytes, list(map(str, paths)), stamps] if is_worth_it else None
        self.size, shards = executor.store.seen.get(identity, lambda: _scanned(paths, shard_bytes, executor))
        self.keys = [key_of([(str(paths[at]), *rest) for at, *rest in shard]) for shard in shards]
        digests: list[list[tuple[int, str]]] = [[] for _ in paths]
        for at, _, stop, _, digest in chain.from_iterable(shards):
            digests[at].append((stop, digest))
        self.versions = {
            str(file.path): (full_name(file.path), version_by_content(file.size_and_date[0], own))
            for file, own in zip(self.files, digests, strict=True)
        }
        self.shards = [
            [self.files[at]._replace(parts=range(start, stop), lines_before=lines) for at, start, stop, lines, _ in own]
            for own in shards
        ]


def _look_at(path: Path) -> tuple[Extent, Any]:
    """With its stamp. That of an object in a bucket is its version."""
    if not is_url(path):
        return Extent(path, _size_and_date(path)), stamp_of(path)
    info = request(path, lambda files, name: files.info(name))
    version = next(filter(None, map(info.get, ("ETag", "etag", "generation"))), None)
    return Extent(path, _size_and_date(path)), version and [str(version), info["size"]]


def _scanned(paths: list[Path], shard_bytes: int, executor: Executor) -> tuple[int, list[list[list]]]:
    """The size, and for each extent of each shard its file, first part, end, the lines before it and its digest."""

    def measured(file: DataFile) -> DataFile:
        file.scan(range(0))  # A file that has one digest for all its parts gets it now, and so only once.
        file.part_sizes  # noqa: B018
        return file

    files = executor.gather(measured, list(map(DataFile, paths)), "Measuring files")
    size = sum(sum(file.part_sizes) for file in files)
    extents = list(_extents(files, max(shard_bytes, size // _MOST_SHARDS)))
    scans = executor.gather(lambda extent: files[extent[1]].scan(extent[2]), extents, "Scanning")
    shards: dict[int, list[list]] = {}
    for at, group in groupby(zip(extents, scans, strict=True), lambda pair: pair[0][1]):
        own = list(group)
        before = accumulate((lines for _, (_, lines) in own), initial=0)
        for ((shard, _, parts), (digest, _)), lines in zip(own, before, strict=False):
            shards.setdefault(shard, []).append([at, parts.start, parts.stop, lines, digest])
    return size, list(shards.values())


def _extents(files: list[DataFile], shard_bytes: int) -> Iterator[tuple[int, int, range]]:
    """The shard, the file and the parts of each. Small files share a shard."""
    shard = size = 0
    for at, file in enumerate(files):
        start = 0
        for stop, part_size in enumerate(file.part_sizes, 1):
            if (size := size + part_size) >= shard_bytes:
                yield shard, at, range(start, stop)
                shard, size, start = shard + 1, 0, stop
        if start < len(file.part_sizes) or start == 0:
            yield shard, at, range(start, len(file.part_sizes))


def build_shard(extents: Sequence[Extent], on_bad_row: str, facts: Facts, advance: Advance) -> Iterator[pa.Table]:
    def tables() -> Iterator[pa.Table]:
        schema = None
        for table in parse_extents(extents, on_bad_row, contents):
            advance(0)
            yield conform(table, schema := common_schema(schema, table.schema))

    contents = Contents()
    yield from _with_small_ones_joined(tables())
    facts.update(asdict(contents))


def _with_small_ones_joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Every later step pays for each batch, and a folder may have a file for each row."""
    runs = groupby(tables, lambda own: (8 * own.nbytes < raw.BLOCK_BYTES, own.schema, own.schema.metadata))
    for (is_small, *_), run in runs:
        yield from _joined(run) if is_small else run


def _joined(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) >= raw.BLOCK_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def widen_shard(entry: Entry, schema: pa.Schema, facts: Facts, advance: Advance) -> Iterator[pa.Table]:
    batches = (batch for table in entry.tables() for batch in table.to_batches() or [table])
    return (conform(pa.table(batch), schema) for batch in batches)


def parse_extents(extents: Iterable[Extent], on_bad_row: str, contents: Contents) -> Iterator[pa.Table]:
    """At least one table, with a `PLACE` column. Fills `contents` in as it goes."""
    for path, size_and_date, parts, lines_before in extents:
        rows, unit = 0, ""
        for batch in DataFile(path, lines_before).read(BadLines(on_bad_row, contents.skipped), parts):
            if any("\0" in name for name in batch.table.column_names):
                raise DataError(f"{path} has a column whose name holds a NUL character. Rename the column.")
            rows, unit = rows + len(batch.places), batch.unit
            columns = dict(zip(batch.table.column_names, batch.table.columns, strict=True))
            places = pa.array(np.add(batch.places, batch.lines_before(), dtype=np.int64))
            yield pa.table(columns | {PLACE: places}, metadata=batch.table.schema.metadata)
        contents.files.append((str(path), unit, rows))
        if _size_and_date(path) != size_and_date:
            raise DataError(f"The data in {path} changed while it was being read. Load it once it is complete.")
    if not any(rows for _, _, rows in contents.files):
        yield pa.table({PLACE: pa.array([], pa.int64())})


def _size_and_date(path: Path) -> tuple[int, float]:
    return (status := path.stat()).st_size, status.st_mtime
