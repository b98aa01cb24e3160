"""Local files as a corpus.

A Parquet file's parts are its row groups, and those of plain JSON Lines or text are ranges of bytes. Any other file,
such as a compressed one, can be read only from its start, and is one part.
"""

import codecs
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from arrowfeed.core.errors import DataError
from arrowfeed.io import raw
from arrowfeed.io.files import format_of
from arrowfeed.io.formats import read_file, read_text
from arrowfeed.io.json_files import read_json
from arrowfeed.io.raw import BadLines, Batch
from arrowfeed.tasks.mlm.corpus import PART_ROWS, Corpus

PART_BYTES = 2**20
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class FileCorpus(Corpus):
    def __init__(self, name: str, files: list[Path], column: str, on_bad_row: str, *, whole: bool = False) -> None:
        """With `whole`, each Parquet file is one part, read at once."""
        super().__init__(column, on_bad_row)
        self.name, self.shard_count = name, len(files)
        self.outline = [whole, [(file.name, file.stat().st_size) for file in files]]
        self._files, self._whole = [file.absolute() for file in files], whole
        self._lines = _LineCounter()
        self._footer: tuple[Path, pq.FileMetaData] | None = None

    def part_count(self, shard: int) -> int:
        path = self._files[shard]
        if _is_parquet(path):
            return 1 if self._whole else self._metadata(path).num_row_groups
        return -(-path.stat().st_size // PART_BYTES) if _has_a_row_per_line(path) else 1

    def read(self, shard: int, part: int) -> Iterator[pa.LargeStringArray]:
        path = self._files[shard]
        if _is_parquet(path):
            yield from self._read_parquet(path, part)
            return
        start = _line_start(path, part * PART_BYTES) if part else 0
        lines_before = partial(self._lines.before, path, start)
        bad = _LaterBadLines(self.bad.policy, self.bad.skipped, lines_before)
        if _has_a_row_per_line(path):
            read = read_text if format_of(path) == "text" else read_json
            batches = read(path, iter([_bytes(path, start, _line_start(path, (part + 1) * PART_BYTES))]), bad)
        else:
            batches = read_file(path, bad)
        for batch in batches:
            # Rows of JSON may lack a key. That is a mistaken name only if the file's first rows all do.
            if self.column not in batch.table.column_names and self.column in _first_columns(path):
                yield pa.nulls(len(batch.table), pa.large_string())
            else:
                yield self._texts(batch.table, partial(_locate, path, lines_before, batch))

    def _metadata(self, path: Path) -> pq.FileMetaData:
        if self._footer is None or self._footer[0] != path:
            try:
                self._footer = path, pq.read_metadata(path)
            except (OSError, pa.ArrowException) as error:
                raise _unsound(path, error) from None
        return self._footer[1]

    def _read_parquet(self, path: Path, part: int) -> Iterator[pa.LargeStringArray]:
        metadata, done = self._metadata(path), 0

        def locate(row: int) -> str:
            return f"{path} row {sum(metadata.row_group(group).num_rows for group in range(part)) + done + row}"

        try:
            with pq.ParquetFile(path, metadata=metadata, buffer_size=raw.BLOCK_BYTES, pre_buffer=False) as file:
                if self.column not in file.schema_arrow.names:
                    raise self._no_column(str(path), file.schema_arrow.names)
                for table in self._tables(file, part):
                    table.validate(full=True)  # The reader does not check UTF-8, and the kernels trust it.
                    yield self._texts(table, locate)
                    done += len(table)
        except (OSError, pa.ArrowException) as error:
            raise _unsound(path, error) from None

    def _tables(self, file: pq.ParquetFile, part: int) -> Iterator[pa.Table]:
        if self._whole:
            batches = file.read([self.column], use_threads=False).to_batches(PART_ROWS)
        else:
            batches = file.iter_batches(PART_ROWS, [part], [self.column], use_threads=False)
        return (pa.Table.from_batches([batch]) for batch in batches)


class _LineCounter:
    """A reader that starts in the middle of a file needs the lines before it only to name a bad one."""

    def __init__(self) -> None:
        self._in_block: defaultdict[Path, list[int]] = defaultdict(list)

    def before(self, path: Path, offset: int) -> int:
        block, size, counts = offset // raw.BLOCK_BYTES, raw.BLOCK_BYTES, self._in_block[path]
        for index in range(len(counts), block):
            counts.append(_bytes(path, index * size, (index + 1) * size).count(b"\n"))
        return sum(counts[:block]) + _bytes(path, block * size, offset).count(b"\n")


@dataclass
class _LaterBadLines(BadLines):
    lines_before: Callable[[], int] = lambda: 0

    def reject(self, path: Path, line: int, cause: str, fix: str) -> None:
        super().reject(path, self.lines_before() + line, cause, fix)


def _locate(path: Path, lines_before: Callable[[], int], batch: Batch, row: int) -> str:
    return f"{path} {batch.unit} {lines_before() + batch.places[row]}"


def _first_columns(path: Path) -> list[str]:
    return next((batch.table.column_names for batch in read_file(path, BadLines("skip"))), [])


def _is_parquet(path: Path) -> bool:
    return _bytes(path, 0, 4) == b"PAR1" and format_of(path) in ("parquet", None)


def _has_a_row_per_line(path: Path) -> bool:
    """Judged by the first line. It leaves out compressed files, other encodings than UTF-8, and JSON documents."""
    with path.open("rb") as file:
        line = file.readline(PART_BYTES)
    if not line.endswith(b"\n") or b"\0" in line or line.startswith(_BYTE_ORDER_MARKS) or raw.compression_of(path):
        return False
    return format_of(path) == "text" or (format_of(path) == "json" and line[:1] + line.rstrip()[-1:] == b"{}")


def _line_start(path: Path, offset: int) -> int:
    """Of the first line that starts at `offset` or later."""
    with path.open("rb") as file:
        file.seek(offset - 1)
        while (rest := file.readline(raw.BLOCK_BYTES)) and not rest.endswith(b"\n"):
            continue
        return file.tell()


def _bytes(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def _unsound(path: Path, error: Exception) -> DataError:
    return DataError(f"{path} is not a sound Parquet file ({' '.join(str(error).split())}). Copy or save it again.")
