"""The one reader: a file of any format, local or at a URL, as batches of bounded size.

A file has parts, each of which can be read alone. Those of a Parquet file are its row groups, and those of plain JSON
Lines or text are ranges of bytes. Any other file, such as a compressed one, can be read only from its start, and is
one part.
"""

import codecs
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_128

from arrowfeed.core.errors import DataError
from arrowfeed.core.ranks import reading_own_rows
from arrowfeed.core.tables import plain
from arrowfeed.io import raw
from arrowfeed.io.csv_files import read_csv
from arrowfeed.io.files import FORMAT_OF_SUFFIX, Paths, format_of, is_url
from arrowfeed.io.json_files import read_json, read_json_lines
from arrowfeed.io.listing import find_files
from arrowfeed.io.raw import NOT_UTF8, BadLines, FileBatch

PART_BYTES = 2**20
"""Of a file of lines. The saved position of an MLM stream counts in these parts."""

LINES_SKIPPED_IN: dict[str, list[str]] = {}
"""For each file, the unreadable lines that `iter_batches` met in its latest reading. A stream's report lists them."""

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_FORMAT_OF_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\x00": "arrow", b"\xff\xff\xff\xff": "arrow"}
_NOT_DATA_OF_MAGIC = {
    b"PK\x03\x04": "is a ZIP archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Parquet's sizes are those before dictionaries are expanded, so only reading shows how large rows are.
_PARQUET_ROWS_AT_ONCE = 256
_PARQUET_BATCH_BYTES = 4 * 2**20


class DataFile:
    def __init__(self, path: Path, lines_before: int | None = None) -> None:
        """`lines_before` the parts that will be read spares counting them."""
        self.path, self._known_lines = path, lines_before
        self._digest = ""
        self._lines_in_block: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_footer"}  # It can take megabytes.

    @cached_property
    def part_sizes(self) -> list[int]:
        """About how many bytes each part has."""
        if self._layout == "parquet":
            return [self._footer.row_group(group).total_byte_size for group in range(self._footer.num_row_groups)]
        size = self.path.stat().st_size
        return np.diff([*range(0, size, PART_BYTES), size]).tolist() if self._layout == "lines" else [size]

    def scan(self, parts: range) -> tuple[str, int]:
        """A digest that changes whenever the rows of these parts do, and their lines if the file is cut at lines."""
        if self._layout == "lines":
            return _scan(raw.read_range(self.path, *self._bounds(parts)))
        self._digest = self._digest or _scan(raw.read_range(self.path))[0]
        return self._digest, 0

    def read(self, bad: BadLines, parts: range | None = None, column: str | None = None) -> Iterator[FileBatch]:
        """The rows of some parts, or of all. With `column`, other columns may be left unread."""
        if parts is None or self._layout == "whole":
            yield from self._read_whole(bad, column)
        elif self._layout == "parquet":
            with self._columnar("parquet") as file:
                first = sum(self._footer.row_group(group).num_rows for group in range(parts.start))
                yield from self._numbered(_parquet_batches(file, self._footer, parts, column), first)
        else:
            start, stop = self._bounds(parts)
            read = _read_text if format_of(self.path) == "text" else read_json_lines
            bad = replace(bad, lines_before=cache(partial(self._lines_before, start)))
            # Each stored batch costs every later start a little, so they are large.
            for batch in read(self.path, raw.read_range(self.path, start, stop, blocks=4), bad):
                yield replace(batch, lines_before=bad.lines_before)

    def read_around(self, places: np.ndarray, unit: str) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield the batches that may have these sorted places, each with the places of its rows.

        The unit "row" also counts the rows of a file of lines, as `datasets` does, while none is bad.
        """
        count, bad = 0, BadLines("skip")
        for batch in self._batches_around(places, unit, bad):
            own = np.add(batch.places, batch.lines_before())
            if batch.unit != unit:
                if unit == "line" or bad.skipped:
                    return
                own = np.arange(count, count := count + len(own))
            yield batch.table, own
            if own[-1] > places[-1]:
                return

    def _batches_around(self, places: np.ndarray, unit: str, bad: BadLines) -> Iterator[FileBatch]:
        if (self._layout, unit) not in (("lines", "line"), ("parquet", "row")):
            yield from self.read(bad)
            return
        before = 0
        for part in range(len(self.part_sizes)):
            parts = range(part, part + 1)
            count = self.scan(parts)[1] if unit == "line" else self._footer.row_group(part).num_rows
            if ((before <= places) & (places <= before + count + 1)).any():
                self._known_lines = before
                yield from self.read(bad, parts)
            if (before := before + count) > places[-1]:
                return

    def read_at_once(self, bad: BadLines, column: str) -> Iterable[FileBatch]:
        """For a file system on which many small reads of a Parquet file are slow."""
        if self._layout != "parquet":
            return self.read(bad)
        with self._columnar("parquet") as file:
            parquet = pq.ParquetFile(file)
            return list(self._numbered(parquet.read(_only(column, parquet), use_threads=False).to_batches(1000)))

    def first_columns(self) -> list[str]:
        return next((batch.table.column_names for batch in self.read(BadLines("skip"))), [])

    @cached_property
    def _layout(self) -> str:
        """Judged by the first line, which leaves out other encodings than UTF-8, and JSON documents."""
        head, format = b"".join(raw.read_range(self.path, 0, PART_BYTES + 1)), format_of(self.path)
        if head.startswith(b"PAR1") and format in ("parquet", None):
            return "parquet"
        line, has_end, _ = head[:PART_BYTES].partition(b"\n")
        is_plain = (
            has_end and b"\0" not in line and not (line.startswith(_BYTE_ORDER_MARKS) or raw.compression_of(head))
        )
        is_row = format == "text" or (format == "json" and line[:1] + line.rstrip()[-1:] == b"{}")
        return "lines" if len(head) > PART_BYTES and is_plain and is_row else "whole"

    @cached_property
    def _footer(self) -> pq.FileMetaData:
        with self._columnar("parquet") as file:
            return pq.read_metadata(file)

    def _bounds(self, parts: range) -> tuple[int, int]:
        """A line belongs to the part in which it starts."""
        return self._line_start(parts.start * PART_BYTES), self._line_start(parts.stop * PART_BYTES)

    def _line_start(self, offset: int) -> int:
        if offset == 0:
            return 0
        with raw.open_bytes(self.path) as file:
            file.seek(offset - 1)
            while (chunk := file.read(2**14)) and b"\n" not in chunk:
                continue
            return file.tell() - len(chunk.partition(b"\n")[2])

    def _lines_before(self, offset: int) -> int:
        def count(start: int, stop: int) -> int:
            return _scan(raw.read_range(self.path, self._line_start(start), self._line_start(stop)))[1]

        if self._known_lines is not None:
            return self._known_lines
        size, counts = 16 * PART_BYTES, self._lines_in_block
        counts += [count(block * size, (block + 1) * size) for block in range(len(counts), offset // size)]
        return sum(counts[: offset // size]) + count(offset // size * size, offset)

    def _read_whole(self, bad: BadLines, column: str | None) -> Iterator[FileBatch]:
        with closing(raw.read_chunks(self.path)) as source:
            path, head = self.path, next(source, b"")
            chunks, format = chain([head], source), _find_format(path, head)
            if format in ("parquet", "arrow"):
                is_packed = raw.compression_of(b"".join(raw.read_range(path, 0, 10)))
                with self._columnar(format, chunks if is_packed else None) as file:
                    batches = _parquet_batches(file, column=column) if format == "parquet" else _arrow_batches(file)
                    yield from self._numbered(batches)
            elif format in ("json", "text"):
                yield from (read_json if format == "json" else _read_text)(path, raw.as_utf8(path, chunks), bad)
            else:
                yield from read_csv(path, raw.as_utf8(path, chunks), bad, "\t" if format == "tsv" else ",")

    @contextmanager
    def _columnar(self, format: str, unpacked: Iterator[bytes] | None = None) -> Iterator[Any]:
        """The file, or else what it unpacks to, for a reader that seeks."""
        if unpacked is None:
            file = raw.open_bytes(self.path) if is_url(self.path) else pa.OSFile(str(self.path))
        else:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            file.writelines(unpacked)
            file.seek(0)
        try:
            with file:
                yield file
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            problem = f"is not a sound {format.title()} file ({' '.join(str(error).split())})"
            raise DataError(f"{self.path} {problem}. Copy or save it again.") from None

    def _numbered(self, batches: Iterable[pa.RecordBatch], row: int = 0) -> Iterator[FileBatch]:
        for batch in batches:
            batch.validate(full=True)  # Neither reader checks offsets or UTF-8, and the kernels trust both.
            if len(set(batch.column_names)) < batch.num_columns:
                raise DataError(f"{self.path} has two columns of one name: {batch.column_names}. Rename one of them.")
            if len(batch):
                yield FileBatch(pa.Table.from_batches([batch]), np.arange(row, row + len(batch)), unit="row")
            row += len(batch)


def iter_batches(
    paths: Paths, on_bad_row: str = "error", column: str | None = None
) -> Iterator[tuple[Path, FileBatch]]:
    """Files, folders and patterns, a few MB at a time. Each table has the columns and types of its own rows."""
    for path in find_files(paths):
        bad = BadLines(on_bad_row)
        LINES_SKIPPED_IN[str(path.absolute())] = bad.skipped
        try:
            yield from ((path, batch) for batch in DataFile(path).read(bad, column=column))
        finally:  # Also for a reader that stops early.
            with reading_own_rows():  # Each rank may have its own files of a stream.
                bad.warn()


def _scan(chunks: Iterable[bytes]) -> tuple[str, int]:
    """A line may end in LF, CRLF or CR, as for `line_blocks`."""
    digest, lines, last = xxh3_128(), 0, b""
    for chunk in chunks:
        digest.update(chunk)
        lines += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))  # Unlike `count`, frees the GIL.
        if b"\r" in chunk or last == b"\r":
            lines += _count_lone_returns(chunk) - (last + chunk[:1] == b"\r\n")
        last = chunk[-1:]
    return digest.hexdigest(), lines


def _count_lone_returns(chunk: bytes) -> int:
    data = np.frombuffer(chunk + b" ", np.uint8)
    return int(np.count_nonzero(data[np.flatnonzero(data == ord("\r")) + 1] != ord("\n")))


def _find_format(path: Path, head: bytes) -> str:
    for magic, problem in _NOT_DATA_OF_MAGIC.items():
        if head.startswith(magic):
            raise DataError(f"{path} {problem}.")
    by_content = next((format for magic, format in _FORMAT_OF_MAGIC.items() if head.startswith(magic)), None)
    if format := by_content or format_of(path):
        return format
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        return "json"
    raise DataError(f"The format of {path} is unknown. End its name in one of {', '.join(FORMAT_OF_SUFFIX)}.")


def _read_text(path: Path, chunks: Iterator[bytes], bad: BadLines) -> Iterator[FileBatch]:
    """A row for each line that is not blank."""
    for first, lines in raw.line_blocks(path, chunks):
        try:
            texts = lines.to_strings().view(pa.large_binary()).cast(pa.binary()).cast(pa.string())
        except pa.ArrowInvalid:
            texts = pa.array([_decoded(path, number, line, bad) for number, line in enumerate(lines.to_bytes(), first)])
        texts = pc.ascii_rtrim(texts, "\r\n")
        filled = pc.and_not(pc.not_equal(texts, ""), pc.utf8_is_space(texts)).to_numpy(zero_copy_only=False)
        if filled.any():
            yield FileBatch(pa.table({"text": texts.filter(filled)}), first + np.flatnonzero(filled))


def _decoded(path: Path, number: int, line: bytes, bad: BadLines) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        bad.reject(path, number, *NOT_UTF8)
        return ""


def _only(column: str | None, parquet: pq.ParquetFile) -> list[str | None] | None:
    """All columns if the file lacks this one, so that the error can name them."""
    return [column] if column in parquet.schema_arrow.names else None


def _parquet_batches(
    file: Any, footer: pq.FileMetaData | None = None, groups: range | None = None, column: str | None = None
) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file, metadata=footer, buffer_size=raw.BLOCK_BYTES, pre_buffer=False)
    for group in range(parquet.num_row_groups) if groups is None else groups:
        held, size = [], 0
        for batch in parquet.iter_batches(_PARQUET_ROWS_AT_ONCE, [group], _only(column, parquet), use_threads=False):
            if any(map(pa.types.is_dictionary, batch.schema.types)):
                columns = list(map(plain, batch.columns))
                batch = pa.record_batch(columns, names=batch.column_names, metadata=batch.schema.metadata)
            held.append(batch)
            if (size := size + batch.get_total_buffer_size()) >= _PARQUET_BATCH_BYTES:
                yield pa.concat_batches(held)
                held, size = [], 0
        if held:
            yield pa.concat_batches(held)


def _arrow_batches(file: Any) -> Iterator[pa.RecordBatch]:
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_footer:
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(pa.ipc.open_stream(file))
