"""One result of a stage on disk: a folder that appears by rename, and is checked before it is used.

CACHE/v1/KIND/KEY/rows.arrow    Arrow IPC, memory-mapped by readers. For the kind "tokens" it is tokens.arrows
CACHE/v1/KIND/KEY/entry.json    the format version, a checksum of everything, and the builder's own facts
"""

import json
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from xxhash import xxh3_128

from arrowfeed.core.errors import printable, warn_on_this_rank
from arrowfeed.core.mapped import backdate, mapped, stamp_of
from arrowfeed.engine import seen

ENTRY_FORMAT = 1
TOKENS = "tokens"
ENTRY_FILE = "entry.json"

Facts = dict[str, Any]
BuildEntry = Callable[[Facts], Iterable[pa.Table]]
"""Yields at least one table, and by its end has put what is worth keeping beside the rows into the dict."""
Write = Callable[[Path, BuildEntry], Facts]
"""`write_entry`, or a way to have it called elsewhere."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: Facts
    built_here: bool

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def file(self) -> Path:
        """Ask for it just before opening it: nothing keeps an entry from being pruned."""
        if not (file := data_file(self.folder)).exists():
            raise removed_error(self.folder)
        return file

    @property
    def rows(self) -> int:
        return sum(map(len, self.tables()))

    @property
    def schemas(self) -> list[pa.Schema]:
        return [table.schema for table in self.tables()]

    def tables(self) -> list[pa.Table]:
        return read_tables(self.file)

    def read(self) -> pa.Table:
        return pa.concat_tables(self.tables())


def data_file(folder: Path) -> Path:
    return folder / ("tokens.arrows" if folder.parent.name == TOKENS else "rows.arrow")


def read_tables(path: Path) -> list[pa.Table]:
    """Map the file's tables. There is one, unless the builder's tables changed their schema."""
    file = pa.BufferReader(mapped(path))
    return [pa.ipc.open_stream(file).read_all() for _ in iter(lambda: file.tell() < file.size(), False)]


def as_stream(table: pa.Table) -> pa.Buffer:
    """Return the table in Arrow's stream format. Unlike its pickle, that holds nothing of what it was cut from."""

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.tell()

    # It is measured first, because a buffer that grows may end up twice as large.
    stream = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(stream))
    return stream


def from_stream(stream: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def open_entry(folder: Path) -> Entry | None:
    try:
        record = json.loads((folder / ENTRY_FILE).read_bytes())
        if record["format"] != ENTRY_FORMAT or record["checksum"] != _checksum(folder, record["facts"]):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):  # The date of last use, for pruning. A read-only cache goes without.
        os.utime(folder / ENTRY_FILE)
    return Entry(folder, record["facts"], built_here=False)


def write_entry(scratch: Path, build: BuildEntry) -> Facts:
    facts: Facts = {}
    written = _write_rows(data_file(scratch), build(facts))
    backdate(data_file(scratch))
    # The checksum is taken from the file, so it would vouch for a file that lost rows.
    if (stored := sum(map(len, read_tables(data_file(scratch))))) != written:
        raise OSError(
            f"{printable(str(data_file(scratch)))} holds {stored:,} rows, but {written:,} were written, "
            "so it is not used. Run again, and if this recurs set ARROWFEED_CACHE to a folder on another file system."
        )
    return seal(scratch, json.loads(json.dumps(facts)))  # As every later reader will see them.


def seal(scratch: Path, facts: Facts) -> Facts:
    record = {"format": ENTRY_FORMAT, "checksum": _checksum(scratch, facts), "facts": facts}
    (scratch / ENTRY_FILE).write_text(json.dumps(record), encoding="utf-8")
    return facts


def _write_rows(path: Path, tables: Iterable[pa.Table]) -> int:
    """An Arrow stream has one schema, so each change of it starts another stream in the same file."""
    rows = 0
    with pa.OSFile(str(path), "wb") as file:
        for (schema, _), run in groupby(tables, lambda table: (table.schema, table.schema.metadata)):
            with pa.ipc.new_stream(file, schema) as writer:
                for table in run:
                    writer.write_table(table)
                    rows += len(table)
    return rows


def commit_entry(scratch: Path, folder: Path) -> Entry | None:
    """Rename the scratch folder into place, or return the sound entry that got there first."""
    try:
        scratch.rename(folder)
    except OSError:
        if not folder.exists():
            raise
        if entry := open_entry(folder):
            return entry
        warn_on_this_rank(f"The cached shard {folder} was damaged, and has been rebuilt.")
        # File by file, because the folder may also hold what `datasets` has derived from the rows.
        for name in (data_file(folder).name, ENTRY_FILE):
            (scratch / name).replace(folder / name)
    return None


def removed_error(folder: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{printable(str(folder))} was removed from the cache while this run needed it, by `arrowfeed cache prune` "
        "or another cleanup. Run again to build it anew, and prune only while no job uses the cache."
    )


def _checksum(folder: Path, facts: Facts) -> str:
    """Hash an entry. This also catches a file that a power cut left incomplete, so commits need no fsync.

    Such a file may keep its stamp, so it is read once more after each boot.
    """
    opening, path = json.dumps([folder.name.partition(".")[0], facts], sort_keys=True), data_file(folder)

    def read() -> str:
        checksum, block = xxh3_128(opening.encode()), memoryview(bytearray(2**18))
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(block):
                checksum.update(block[:size])
        return checksum.hexdigest()

    stamp = stamp_of(path)
    identity = stamp and stamp.size >= seen.WORTH_BYTES and [opening, stamp, socket.gethostname(), psutil.boot_time()]
    return seen.Seen(folder.parents[1] / seen.FOLDER).get(identity or None, read)
