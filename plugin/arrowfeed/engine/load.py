"""Local files to a `datasets.Dataset`, with no value changed."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features
from datasets.table import InMemoryTable, MemoryMappedTable, Table
from xxhash import xxh3_128

from arrowfeed.core.errors import DataError
from arrowfeed.engine.spill import KIND, Spill
from arrowfeed.engine.store import Facts
from arrowfeed.io.files import Paths, are_paths, find_files, is_local, is_saved_dataset, listed
from arrowfeed.io.formats import read_file
from arrowfeed.io.origins import PLACE, Contents, locate_row, open_traced, skipped_lines
from arrowfeed.io.raw import BadLines
from arrowfeed.io.schemas import common_schema, conform, exact_features

__all__ = ["is_local", "iter_tables", "load_data", "locate_row", "skipped_lines"]

MEMORY_BYTES = 128 * 2**20
"""Rows that take more than this go to the cache, and are memory-mapped from there."""

_REVISION = 1
"""Raise it when a reader's result changes."""


def load_data(path_or_paths: Paths, *, on_bad_row: str = "error") -> Dataset:
    """The rows of local files, folders and glob patterns, in order, with no value changed.

    A line that cannot be read raises `DataError`. With `on_bad_row="skip"` it is left out, with a warning, and the
    report of a preparation lists it.
    """
    bad = BadLines(on_bad_row)
    names = listed(path_or_paths)
    if len(names) == 1 and is_saved_dataset(names[0]):
        return _open_saved(names[0])
    files = find_files(names)
    stamps = _stamps(files)
    key = _key(files, on_bad_row)
    table, contents = _load(files, stamps, key, bad)
    BadLines(on_bad_row, contents.skipped).warn()
    try:
        features = exact_features(Features.from_arrow_schema(table.schema))
    except ValueError as error:
        raise DataError(
            f"{files[0]} has a column that a Dataset cannot hold ({error}). Convert or remove it."
        ) from None
    return Dataset(table, DatasetInfo(features=features), fingerprint=key[:16])


def loaded_if_paths(data: Any, *, on_bad_row: str) -> Any:
    """What a trainer was given for a dataset: loaded if it is a path or a list of them, and otherwise as it is."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return load_data(paths, on_bad_row=on_bad_row) if are_paths(paths) else data


def iter_tables(paths: Paths, *, on_bad_row: str = "error") -> Iterator[pa.Table]:
    """The same rows lazily, a few MB at a time. Each table has the columns and types of its own rows."""
    for file in find_files(paths):
        bad = BadLines(on_bad_row)
        try:
            yield from (batch.table for batch in read_file(file, bad))
        finally:  # Also for a reader that stops early.
            bad.warn()


def _load(files: list[Path], stamps: list[tuple[int, int]], key: str, bad: BadLines) -> tuple[Table, Contents]:
    spill = Spill(KIND)
    if (entry := spill.find(key)) is None:
        contents = Contents(skipped=bad.skipped)
        tables = _read(files, stamps, bad, contents)
        held: list[pa.Table] = []
        size = 0
        while size <= MEMORY_BYTES:
            if (table := next(tables, None)) is None:
                return InMemoryTable(open_traced(_as_stream(held), contents)), contents
            held.append(table)
            size += table.get_total_buffer_size()

        def build(facts: Facts) -> Iterator[pa.Table]:
            yield from chain(held, tables)
            facts.update(asdict(contents))

        entry = spill.get(key, build)
    stored = Contents(**entry.facts)
    with pa.memory_map(str(entry.rows_file)) as file:
        table = open_traced(file.read_buffer(), stored)
    return MemoryMappedTable(table, str(entry.rows_file), [("drop_columns", ([PLACE],), {})]), stored


def _read(files: list[Path], stamps: list[tuple[int, int]], bad: BadLines, contents: Contents) -> Iterator[pa.Table]:
    """Tables with a `PLACE` column. Fills `contents` in as it goes."""
    rows, has_columns = 0, False
    for file in files:
        for index, batch in enumerate(read_file(file, bad)):
            if index == 0:
                contents.files.append((str(file), batch.unit))
                contents.first_rows.append(rows)
            rows += len(batch.places)
            if any("\0" in name for name in batch.table.column_names):
                raise DataError(f"{file} has a column whose name holds a NUL character. Rename the column.")
            has_columns |= batch.table.num_columns > 0
            columns = dict(zip(batch.table.column_names, batch.table.columns, strict=True))
            yield pa.table(columns | {PLACE: pa.array(batch.places, pa.int64())}, metadata=batch.table.schema.metadata)
    where = files[0] if len(files) == 1 else f"{files[0]} and the files after it"
    if not has_columns:
        skipped = f" that can be read. The first skipped is {bad.skipped[0]}" if bad.skipped else ""
        raise DataError(f"There are no rows in {where}{skipped}. Check that it is the right file.")
    if _stamps(files) != stamps:
        raise DataError(f"The data in {where} changed while it was being read. Load it once it is complete.")


def _as_stream(tables: list[pa.Table]) -> pa.Buffer:
    schema = reduce(common_schema, (table.schema for table in tables), None)
    tables = [conform(table, schema) for table in tables]

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, schema) as writer:
            for table in tables:
                writer.write_table(table)
        return sink.tell()

    stream = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(stream))
    return stream


def _open_saved(folder: Path) -> Dataset:
    try:
        dataset = Dataset.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise DataError(f"{folder} is not a sound saved Dataset ({error}). Save it again.") from None
    dataset.info.features = exact_features(dataset.features)
    return dataset


def _key(files: list[Path], on_bad_row: str) -> str:
    """Made of the files' bytes, since neither a size nor a date has to change when they do."""
    key = xxh3_128(json.dumps([_REVISION, on_bad_row, [(str(file), file.stat().st_size) for file in files]]).encode())
    block = memoryview(bytearray(2**18))
    for file in files:
        with file.open("rb", buffering=0) as stream:
            while size := stream.readinto(block):
                key.update(block[:size])
    return key.hexdigest()


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
