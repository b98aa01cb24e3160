"""Files, and entries of the store, as a `datasets.Dataset`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, IterableDataset
from datasets.table import ConcatenationTable, InMemoryTable, MemoryMappedTable, Table

from arrowfeed.core.errors import DataError
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.entry import Entry, Facts, read_tables
from arrowfeed.engine.executor import Advance, Executor, Stage, Task
from arrowfeed.engine.keys import code_key, key_of
from arrowfeed.io.files import Paths, are_paths, find_files, is_saved_dataset, listed
from arrowfeed.io.origins import PLACE, Contents, open_traced
from arrowfeed.io.raw import BadLines
from arrowfeed.io.reader import DataFile, iter_batches
from arrowfeed.io.schemas import common_schema, conform, exact_features

MEMORY_BYTES = 128 * 2**20
"""Rows that take more than this go to the store, and are memory-mapped from there."""
FILE_BYTES_PER_SHARD = 64 * 2**20

Parts = Sequence[tuple[DataFile, range]]


def load_data(path_or_paths: Paths, *, on_bad_row: str = "error") -> Dataset:
    """The rows of files, folders and glob patterns, local or at a URL, in order and with no value changed.

    A line that cannot be read raises `DataError`. With `on_bad_row="skip"` it is left out, with a warning, and the
    report of a preparation lists it.
    """
    BadLines(on_bad_row)
    names = listed(path_or_paths)
    if len(names) == 1 and is_saved_dataset(names[0]):
        return _open_saved(names[0])
    load = _Load(find_files(names), on_bad_row)
    table, contents = load.in_memory() or load.through_the_store()
    where = load.files[0].path if len(load.files) == 1 else f"{load.files[0].path} and the files after it"
    if not table.num_columns:
        skipped = f" that can be read. The first skipped is {contents.skipped[0]}" if contents.skipped else ""
        raise DataError(f"There are no rows in {where}{skipped}. Check that it is the right file.")
    BadLines(on_bad_row, contents.skipped).warn()
    try:
        features = exact_features(Features.from_arrow_schema(table.schema))
    except ValueError as error:
        raise DataError(f"{where} has a column that a Dataset cannot hold ({error}). Convert or remove it.") from None
    return Dataset(table, DatasetInfo(features=features), fingerprint=key_of(code_key(), on_bad_row, load.keys)[:16])


def stream_data(paths: Paths, *, on_bad_row: str) -> IterableDataset:
    shards = {"files": [str(file) for file in find_files(paths)], "on_bad_row": on_bad_row}
    return IterableDataset.from_generator(_rows, gen_kwargs=shards)


def _rows(files: list[str], on_bad_row: str) -> Iterator[dict[str, Any]]:
    for _, batch in iter_batches(files, on_bad_row):
        yield from rows_from_table(batch.table)


def loaded_if_paths(data: Any, *, on_bad_row: str) -> Any:
    """What a trainer was given for a dataset: loaded if it is a path or a list of them, and otherwise as it is."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return load_data(paths, on_bad_row=on_bad_row) if are_paths(paths) else data


def open_dataset(
    entries: Sequence[Entry], source_features: Features | None = None, aliases: Mapping[str, str] | None = None
) -> Dataset:
    """Loader workers reopen it by path. Each of `aliases` is a further column that shares a stored one's bytes."""
    tables = [MemoryMappedTable(entry.read(), str(entry.file)) for entry in entries]
    pairs = (aliases or {}).items()
    blocks = [[table, *(table.select([old]).rename_columns([new]) for new, old in pairs)] for table in tables]
    table = ConcatenationTable.from_blocks(blocks) if len(blocks) > 1 or aliases else tables[0]
    fingerprint = key_of([entry.name for entry in entries], aliases)[:16]
    return Dataset(table, DatasetInfo(features=features_of(table.schema, source_features)), fingerprint=fingerprint)


def features_of(schema: pa.Schema, source_features: Features | None) -> Features:
    """Columns that kept their type keep what Arrow cannot say of them, such as class names."""
    features = Features.from_arrow_schema(schema.remove_metadata())
    if source_features is not None:
        for field in source_features.type:
            if field.name in features and field.type == schema.field(field.name).type:
                features[field.name] = source_features[field.name]
    return features


class _Load:
    def __init__(self, paths: list[Path], on_bad_row: str) -> None:
        self.files, self._on_bad_row = list(map(DataFile, paths)), on_bad_row
        self._stamps = {path: _stamp(path) for path in paths}
        self._shards = list(_shards_of(self.files))
        self.keys: list[str] = []
        for parts in self._shards:
            before = self.keys[-1] if parts[0][1].start else None  # Line numbers depend on all that comes before.
            self.keys.append(
                key_of(before, [(str(file.path), own.start, own.stop, file.digest(own)) for file, own in parts])
            )
        self._stage, self._executor = Stage("loaded", {"on_bad_row": on_bad_row}), Executor(threads=1)
        self._executor.store.patience_seconds = 1800  # A compressed file of any size is one part.

    def in_memory(self) -> tuple[Table, Contents] | None:
        """None if the rows are too large for that, which a compressed file shows only when it is read."""
        size, first = sum(sum(file.part_sizes) for file in self.files), self._stage.name_for(self.keys[0])
        if size > MEMORY_BYTES or self._executor.store.find(first):
            return None
        contents, tables, size = Contents(), [], 0
        for table in self._read([(file, None) for file in self.files], contents):
            tables.append(table)
            if (size := size + table.get_total_buffer_size()) > MEMORY_BYTES:
                return None
        schema = reduce(common_schema, (table.schema for table in tables), None)
        return InMemoryTable(_traced(pa.concat_tables(conform(table, schema) for table in tables), contents)), contents

    def through_the_store(self) -> tuple[Table, Contents]:
        """Each shard is read and stored alone. Those that lack a column of the others are then stored once more."""
        unknown, run = [0] * len(self._shards), self._executor.run
        read = run(self._stage, unknown, lambda at: Task(lambda: self.keys[at], partial(self._build, self._shards[at])))
        schemas = [[table.schema for table in read_tables(entry.file)] for entry in read]
        schema = reduce(common_schema, (own[-1] for own in schemas if own[-1].names != [PLACE]), None) or schemas[0][0]
        odd = [at for at, own in enumerate(schemas) if not own[0].equals(schema, check_metadata=True) or own[1:]]

        def widening(index: int) -> Task:
            entry = read[odd[index]]
            batches = (batch for table in read_tables(entry.file) for batch in table.to_batches() or [table])
            return Task(lambda: entry.name, lambda *_: (conform(pa.table(batch), schema) for batch in batches))

        stage = Stage("loaded", {"schema": schema.serialize().hex().decode()})
        widened = dict(zip(odd, run(stage, [0] * len(odd), widening), strict=True))
        files = [str(widened.get(at, entry).file) for at, entry in enumerate(read)]
        contents = Contents(*([item for entry in read for item in entry.facts[key]] for key in ("files", "skipped")))
        tables = zip(open_traced(list(map(_mapped, files)), contents), files, strict=True)
        blocks = [MemoryMappedTable(table, file, [("drop_columns", ([PLACE],), {})]) for table, file in tables]
        return ConcatenationTable.from_blocks(blocks) if blocks[1:] else blocks[0], contents

    def _build(self, parts: Parts, facts: Facts, advance: Advance) -> Iterator[pa.Table]:
        contents, schema = Contents(), None
        for table in self._read(parts, contents):
            advance(0)
            yield conform(table, schema := common_schema(schema, table.schema))
        facts.update(asdict(contents))

    def _read(self, parts: Iterable[tuple[DataFile, range | None]], contents: Contents) -> Iterator[pa.Table]:
        """At least one table, with a `PLACE` column. Fills `contents` in as it goes."""
        for file, own in parts:
            rows, unit = 0, ""
            for batch in file.read(BadLines(self._on_bad_row, contents.skipped), own):
                if any("\0" in name for name in batch.table.column_names):
                    raise DataError(f"{file.path} has a column whose name holds a NUL character. Rename the column.")
                rows, unit = rows + len(batch.places), batch.unit
                columns = dict(zip(batch.table.column_names, batch.table.columns, strict=True))
                places = pa.array(np.add(batch.places, batch.lines_before(), dtype=np.int64))
                yield pa.table(columns | {PLACE: places}, metadata=batch.table.schema.metadata)
            contents.files.append((str(file.path), unit, rows))
            if _stamp(file.path) != self._stamps[file.path]:
                raise DataError(
                    f"The data in {file.path} changed while it was being read. Load it once it is complete."
                )
        if not any(rows for _, _, rows in contents.files):
            yield pa.table({PLACE: pa.array([], pa.int64())})


def _shards_of(files: list[DataFile]) -> Iterator[Parts]:
    """Runs of parts of about `FILE_BYTES_PER_SHARD`. Small files share a shard."""
    parts: list[tuple[DataFile, range]] = []
    size = 0
    for file in files:
        start = 0
        for stop, part_size in enumerate(file.part_sizes, 1):
            if (size := size + part_size) >= FILE_BYTES_PER_SHARD:
                yield [*parts, (file, range(start, stop))]
                parts, size, start = [], 0, stop
        if start < len(file.part_sizes) or start == 0:
            parts.append((file, range(start, len(file.part_sizes))))
    if parts:
        yield parts


def _traced(table: pa.Table, contents: Contents) -> pa.Table:
    """Tracing copies a column, so one that is nearly all null, and may share its buffers with others, goes without."""
    sparse = [name for name in table.column_names if 16 * table[name].null_count > 15 * len(table)]
    dense = table.drop_columns(sparse := sparse[16:])

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, dense.schema) as writer:
            writer.write_table(dense)
        return sink.tell()

    write(pa.FixedSizeBufferWriter(stream := pa.allocate_buffer(write(pa.MockOutputStream()))))
    [traced], schema = open_traced([stream], contents), table.drop_columns([PLACE]).schema
    return pa.table([(table if name in sparse else traced)[name] for name in schema.names], schema=schema)


def _mapped(path: str) -> pa.Buffer:
    with pa.memory_map(path) as file:
        return file.read_buffer()


def _stamp(path: Path) -> tuple[int, float]:
    return (status := path.stat()).st_size, status.st_mtime


def _open_saved(folder: Path) -> Dataset:
    try:
        dataset = Dataset.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise DataError(f"{folder} is not a sound saved Dataset ({error}). Save it again.") from None
    dataset.info.features = exact_features(dataset.features)
    return dataset
