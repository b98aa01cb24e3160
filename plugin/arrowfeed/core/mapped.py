"""Files as they are at one moment, and Arrow tables that are only views of such files.

A table that is memory-mapped can be named by where its buffers lie. That name is enough for another process to open the
same table, and for a later run to recognise it, and neither reads a byte of it.
"""

import io
import os
import pickle
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from arrowfeed.core.errors import printable

# File systems count time in ticks of a few milliseconds, or else in whole seconds or twice that.
_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * 10**9


class Stamp(NamedTuple):
    """Writing sets `changed`, which unlike `modified` no program can set back. Writing through a memory map may not."""

    inode: int
    size: int
    modified: int
    changed: int


def stamp_of(path: Path) -> Stamp | None:
    """Return None for a URL, and for a file so new that another write could get the same time."""
    if not isinstance(status := path.stat(), os.stat_result):
        return None
    is_new = time.time_ns() - status.st_mtime_ns < (_TICK_NS if status.st_mtime_ns % 10**9 else _COARSE_TICK_NS)
    return None if is_new else Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def backdate(path: Path) -> None:
    """Give a file that has just been finished a stamp at once."""
    with suppress(OSError):
        os.utime(path, ns=(then := time.time_ns() - 2 * _COARSE_TICK_NS, then))


def reference_to(table: pa.Table) -> bytes | None:
    """Return a pickle of the table without its data, or None unless all of that is mapped from unchanged files."""
    with suppress(_NotMapped, OSError):  # Only Linux lists a process's maps.
        _References(file := io.BytesIO()).dump(table)
        return file.getvalue()
    return None


def places_in_files(buffers: Sequence[pa.Buffer]) -> list[tuple[str, int]] | None:
    """Return each buffer's file and its start in it, or None unless all are mapped and have bytes."""
    with suppress(_NotMapped, OSError):
        references = _References(io.BytesIO())
        return [(path, start) for path, _, start in map(references.place_of, buffers)]
    return None


class _NotMapped(Exception):
    pass


class _References(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        self._maps = [line.split(maxsplit=5) for line in lines if b" r--" in line]
        self._starts = [int(fields[0].partition(b"-")[0], 16) for fields in self._maps]
        self._opened: dict[int, tuple[int, int, str, Stamp]] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, pa.Buffer):
            return NotImplemented
        if value.size == 0:
            return pa.py_buffer, (b"",)
        return _part_of_file, (*self.place_of(value), value.size)

    def place_of(self, value: pa.Buffer) -> tuple[str, Stamp, int]:
        if (index := bisect_right(self._starts, value.address) - 1) not in self._opened:
            self._opened[index] = self._file_at(index)
        origin, stop, path, stamp = self._opened[index]
        if value.address + value.size > stop:
            raise _NotMapped
        return path, stamp, value.address - origin

    def _file_at(self, index: int) -> tuple[int, int, str, Stamp]:
        """Return the address that the file's first byte would have, the end of the map, and the file."""
        if index < 0 or len(self._maps[index]) < 6:
            raise _NotMapped
        addresses, _, offset, _, inode, name = self._maps[index]
        # Another inode shows that the file has been replaced since it was mapped.
        if (stamp := stamp_of(Path(path := os.fsdecode(name)))) is None or stamp.inode != int(inode):
            raise _NotMapped
        return self._starts[index] - int(offset, 16), int(addresses.partition(b"-")[2], 16), path, stamp


def _part_of_file(path: str, stamp: Stamp, start: int, size: int) -> pa.Buffer:
    return _unchanged(path, stamp).slice(start, size)


@lru_cache(maxsize=2)
def _unchanged(path: str, stamp: Stamp) -> pa.Buffer:
    buffer = mapped(path)
    if stamp_of(Path(path)) != stamp:
        raise OSError(f"{printable(str(path))} has changed since it was opened.")
    return buffer


def mapped(path: Path | str) -> pa.Buffer:
    # Closing frees the descriptor, of which a process has few. The mapping lasts as long as its buffers.
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()
