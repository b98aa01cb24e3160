"""Local files as a corpus.

A Parquet file's parts are its row groups, and those of plain JSON Lines or text are ranges of bytes. Any other file,
such as a compressed one, can be read only from its start, and is one part.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from arrowfeed.base.errors import DataError
from arrowfeed.mlm.corpus import PART_ROWS, Corpus
from arrowfeed.sources import raw
from arrowfeed.sources.batches import BadLines, Batch
from arrowfeed.sources.files import format_of
from arrowfeed.sources.formats import read_file, read_text
from arrowfeed.sources.json_files import read_json

PART_BYTES = 2**20
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class FileCorpus(Corpus):
    def __init__(self, name: str, files: list[Path], column: str, on_bad_row: str, *, whole: bool = False) -> None:
        """With `whole`, each Parquet file is one part, read at once."""
        super().__init__(column, on_bad_row)
        self.name, self.shard_count = name, len(files)
        self.outline = [whole, [(file.name, file.stat().st_size) for file in files]]
        self._files, self._whole = [file.absolute() for file in files], whole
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
        bad = _BadLinesFrom(self.bad.policy, self.bad.skipped, start)
        if _has_a_row_per_line(path):
            read = read_text if format_of(path) == "text" else read_json
            batches = read(path, iter([_bytes(path, start, _line_start(path, (part + 1) * PART_BYTES))]), bad)
        else:
            batches = read_file(path, bad)
        for batch in batches:
            yield self._texts(batch.table, partial(_locate, path, start, batch))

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


@dataclass
class _BadLinesFrom(BadLines):
    """For a reader that starts in the middle of a file. The lines before are counted only when one has to be named."""

    start: int = 0

    def reject(self, path: Path, line: int, cause: str, fix: str) -> None:
        super().reject(path, _lines_before(path, self.start) + line, cause, fix)


def _locate(path: Path, start: int, batch: Batch, row: int) -> str:
    return f"{path} {batch.unit} {_lines_before(path, start) + batch.places[row]}"


def _lines_before(path: Path, stop: int) -> int:
    starts = range(0, stop, raw.BLOCK_BYTES)
    return sum(_bytes(path, start, min(stop, start + raw.BLOCK_BYTES)).count(b"\n") for start in starts)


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
