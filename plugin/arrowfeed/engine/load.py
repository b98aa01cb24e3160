"""Files, and entries of the store, as a `datasets.Dataset`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import repeat, takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, IterableDataset, concatenate_datasets
from datasets.table import ConcatenationTable, InMemoryTable, MemoryMappedTable, Table

from arrowfeed.core.errors import DataError
from arrowfeed.core.mapped import mapped
from arrowfeed.core.names import PART_COLUMNS
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.entry import Entry, as_stream
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.folders import listing_of, open_prepared
from arrowfeed.engine.keys import code_key, key_of, table_key
from arrowfeed.engine.parsing import FileShards, build_shard, parse_extents, widen_shard
from arrowfeed.engine.stage import Stage, Task
from arrowfeed.engine.steps import has_varied_values, import_for_chats
from arrowfeed.engine.stored import ShardList, StoredDataset
from arrowfeed.engine.workers import WORTH_A_WORKER, Lazy
from arrowfeed.io.compat import stream_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.features import exact_features, features_of
from arrowfeed.io.files import Paths, are_paths, is_url, listed, reaching
from arrowfeed.io.listing import find_files, is_saved_dataset
from arrowfeed.io.origins import PLACE, Contents, open_traced, skipped_lines
from arrowfeed.io.raw import BadLines
from arrowfeed.io.reader import iter_batches
from arrowfeed.io.schemas import common_schema, conform

MEMORY_BYTES = 2**20
"""Rows that take more than this go to the store and are mapped from there, so that no later run parses them again."""
FILE_BYTES_PER_SHARD = 16 * 2**20

Operation = Callable[[pa.Table], Iterable[pa.Table]]

# On disk, each of many columns that are nearly all null takes room for every row.
_SPARSE_FACTOR = 128
_START_SECONDS, _BYTES_PER_WORKER = 0.4, 4 * 2**20


def load_data(path_or_paths: Paths, *, on_bad_row: str = "error") -> Dataset:
    """The rows of files, folders and glob patterns, local or at a URL, in order and with no value changed.

    A line that cannot be read raises `DataError`. With `on_bad_row="skip"` it is left out, with a warning, and the
    report of a preparation lists it.
    """
    return load_with(Executor(), path_or_paths, on_bad_row=on_bad_row)


def load_with(executor: Executor, given: Paths, *, on_bad_row: str) -> Dataset:
    BadLines(on_bad_row)
    with reaching(names := listed(given)):
        return _load(executor, names, on_bad_row)


def _load(executor: Executor, names: list[Path], on_bad_row: str) -> Dataset:
    prepared: list[Any] = list(takewhile(lambda own: own is not None, (open_prepared(own, executor) for own in names)))
    if prepared and len(prepared) == len(names) and all(own.features == prepared[0].features for own in prepared):
        return _joined(prepared) if names[1:] else prepared[0]
    if len(names) == 1 and is_saved_dataset(names[0]):
        return _open_saved(names[0])
    executor.store.patience_seconds = 1800  # A compressed file of any size is one part.
    paths = [path.absolute() if executor.is_remote else path for path in find_files(names)]  # Workers start elsewhere.
    files = FileShards(paths, FILE_BYTES_PER_SHARD, executor)
    stage = Stage("loaded", {"on_bad_row": on_bad_row}, start_seconds=_START_SECONDS)
    is_stored = executor.is_remote or executor.store.find(stage.name_for(files.keys[0]))
    small = None if is_stored else _in_memory(files, on_bad_row, executor)
    if small is None:
        entries, schema, contents = _through_the_store(files, stage, executor)
    else:
        table, contents = small
        schema = table.schema
    where = paths[0] if len(paths) == 1 else f"{paths[0]} and the files after it"
    if not schema:
        skipped = f" that can be read. The first skipped is {contents.skipped[0]}" if contents.skipped else ""
        raise DataError(f"There are no rows in {where}{skipped}. Check that it is the right file.")
    BadLines(on_bad_row, contents.skipped).warn()
    try:
        features = exact_features(Features.from_arrow_schema(schema))
    except ValueError as error:
        raise DataError(f"{where} has a column that a Dataset cannot hold ({error}). Convert or remove it.") from None
    info = DatasetInfo(features=features, download_checksums=listing_of(paths))
    fingerprint = key_of(code_key(), on_bad_row, files.keys)[:16]
    if executor.is_remote:
        rows = [sum(count for _, _, count in entry.facts["files"]) for entry in entries]
        return StoredDataset(ShardList(entries, rows, executor, contents=contents), info, fingerprint)
    return Dataset(table if small else traced_table(entries, contents), info, fingerprint=fingerprint)


def _joined(prepared: list[Dataset]) -> Dataset:
    """The result names the files of all the folders, so that each is checked against the trainer."""
    joined = concatenate_datasets([getattr(own, "downloaded", own) for own in prepared])
    joined.info.download_checksums = {
        file: facts for own in prepared for file, facts in own.info.download_checksums.items()
    }
    return joined


def sent_to_the_cluster(data: Any, executor: Executor) -> Any:
    """A Dataset of this machine's goes to the store, where Ray's workers can read it. Anything else stays."""
    if executor.is_remote and isinstance(data, StoredDataset) and not data.stored_shards.executor.is_remote:
        (shards := copy.copy(data.stored_shards)).executor = executor
        return StoredDataset(shards, data.info, data.identity, data.positions)
    is_local = isinstance(data, Dataset) and not isinstance(data, StoredDataset) and data.format["type"] != "custom"
    if not (executor.is_remote and is_local and len(data)):
        return data
    rows, here = DatasetRows(data), replace(executor, kind="threads", store=executor.store.for_a_cluster())
    bounds = rows.cut(FILE_BYTES_PER_SHARD, 1)

    entries = store_tables(here, Stage("loaded", {}), [partial(rows.read, *own) for own in bounds])
    counts = [stop - start for start, stop in bounds]
    shards = ShardList(entries, counts, executor, contents=Contents([], skipped_lines(data)), sent=data)
    return StoredDataset(shards, data.info.copy(), key_of([entry.name for entry in entries])[:16])


def store_tables(
    executor: Executor, stage: Stage, reads: Sequence[Callable[[], pa.Table]], change: Operation = lambda table: [table]
) -> list[Entry]:
    """Store what `change` makes of each table that is read, keyed by that table's content."""

    def task_of(at: int) -> Task:
        read = Lazy(reads[at])
        return Task(lambda: table_key(read()), lambda *_: change(read()))

    return executor.run(stage, [0] * len(reads), task_of)


def stream_data(paths: Paths, *, on_bad_row: str) -> IterableDataset:
    files = find_files(paths)
    stream = stream_of(file_rows, files=list(map(str, files)), on_bad_row=on_bad_row)
    stream.info.download_checksums = listing_of(files)
    return stream


def file_rows(files: list[str], on_bad_row: str) -> Iterator[tuple[tuple[str, int], dict[str, Any]]]:
    """Yield each row after its key, which is its unit and its place."""
    for _, batch in iter_batches(files, on_bad_row):
        yield from zip(zip(repeat(batch.unit), map(int, batch.places)), rows_from_table(batch.table), strict=True)


def loaded_if_paths(data: Any, load: Callable[[Paths], Dataset]) -> Any:
    """Load a path or a list of paths, and return any other data as it is."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return load(paths) if are_paths(paths) else data


def open_dataset(
    entries: Sequence[Entry],
    source_features: Features | None = None,
    aliases: Mapping[str, str] | None = None,
    executor: Executor | None = None,
) -> Dataset:
    """Return the entries as one Dataset, which loader workers reopen by path.

    Each of `aliases` is a further column that shares a stored one's bytes.
    """
    fingerprint = key_of([entry.name for entry in entries], aliases)[:16]
    if executor is not None and is_url(entries[0].folder):
        schema = entries[0].schemas[0]
        schema = pa.schema([*schema, *(schema.field(old).with_name(new) for new, old in (aliases or {}).items())])
        shards = ShardList(entries, [entry.rows for entry in entries], executor, aliases=aliases)
        return StoredDataset(shards, DatasetInfo(features=features_of(schema, source_features)), fingerprint)
    tables = [MemoryMappedTable(entry.read(), str(entry.file)) for entry in entries]
    pairs = (aliases or {}).items()
    blocks = [[table, *(table.select([old]).rename_columns([new]) for new, old in pairs)] for table in tables]
    table = ConcatenationTable.from_blocks(blocks) if len(blocks) > 1 or aliases else tables[0]
    return Dataset(table, DatasetInfo(features=features_of(table.schema, source_features)), fingerprint=fingerprint)


def _in_memory(files: FileShards, on_bad_row: str, executor: Executor) -> tuple[Table, Contents] | None:
    """Return None if the rows are too large for memory, which a compressed file shows only when it is read."""
    contents, tables, size, limit = Contents(versions=files.versions), [], 0, MEMORY_BYTES * _SPARSE_FACTOR
    for table in parse_extents(files.files, on_bad_row, contents) if files.size <= limit else ():
        tables.append(table)
        limit = limit if tables[1:] or _sparse_columns(table) else MEMORY_BYTES
        if max(files.size, size := size + table.get_total_buffer_size()) > limit:
            parts = (field for field in table.schema if field.name in PART_COLUMNS)
            if files.size >= WORTH_A_WORKER and has_varied_values(parts):
                executor.start_workers(files.size // _BYTES_PER_WORKER, import_for_chats)
            return None
    if not tables:
        return None
    schema = reduce(common_schema, (table.schema for table in tables), None)
    return InMemoryTable(_traced(pa.concat_tables(conform(table, schema) for table in tables), contents)), contents


def _through_the_store(files: FileShards, stage: Stage, executor: Executor) -> tuple[list[Entry], pa.Schema, Contents]:
    """Each shard is read and stored alone. Those that lack a column of the others are then stored once more."""

    def reading(at: int) -> Task:
        return Task(lambda: files.keys[at], partial(build_shard, files.shards[at], stage.settings["on_bad_row"]))

    read = executor.run(stage, [1] * len(files.shards), reading, "Reading" * executor.is_remote)
    schemas = [entry.schemas for entry in read]
    schema = reduce(common_schema, (own[-1] for own in schemas if own[-1].names != [PLACE]), None) or schemas[0][0]
    odd = [at for at, own in enumerate(schemas) if not own[0].equals(schema, check_metadata=True) or own[1:]]

    def widening(index: int) -> Task:
        return Task(lambda: read[odd[index]].name, partial(widen_shard, read[odd[index]], schema))

    stage = replace(stage, settings={"schema": schema.serialize().hex().decode()})
    widened = dict(zip(odd, executor.run(stage, [0] * len(odd), widening), strict=True))
    entries = [widened.get(at, entry) for at, entry in enumerate(read)]
    listed, skipped = ([item for entry in read for item in entry.facts[key]] for key in ("files", "skipped"))
    return entries, schema.remove(schema.get_field_index(PLACE)), Contents(listed, skipped, files.versions)


def traced_table(entries: Sequence[Entry], contents: Contents) -> Table:
    """Map the rows of entries that have a `PLACE` column, so that each row can be traced to its file and line."""
    paths = [str(entry.file) for entry in entries]
    tables = zip(open_traced(list(map(mapped, paths)), contents), paths, strict=True)
    blocks = [MemoryMappedTable(table, path, [("drop_columns", ([PLACE],), {})]) for table, path in tables]
    return ConcatenationTable.from_blocks(blocks) if blocks[1:] else blocks[0]


def _sparse_columns(table: pa.Table) -> list[str]:
    """Return the columns that are nearly all null, except the first few. In memory they share their buffers."""
    return [name for name in table.column_names if 16 * table[name].null_count > 15 * len(table)][16:]


def _traced(table: pa.Table, contents: Contents) -> pa.Table:
    """Tracing copies a column, so the sparse ones go without."""
    dense = table.drop_columns(sparse := _sparse_columns(table))
    [traced], schema = open_traced([as_stream(dense)], contents), table.drop_columns([PLACE]).schema
    return pa.table([(table if name in sparse else traced)[name] for name in schema.names], schema=schema)


def _open_saved(folder: Path) -> Dataset:
    try:
        dataset = Dataset.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise DataError(f"{folder} is not a sound saved Dataset ({error}). Save it again.") from None
    dataset.info.features = exact_features(dataset.features)
    return dataset
