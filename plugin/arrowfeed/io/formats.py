"""One file, in any format, as batches of bounded size."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from arrowfeed.core.errors import DataError
from arrowfeed.io import raw
from arrowfeed.io.csv_files import read_csv
from arrowfeed.io.files import FORMAT_OF_SUFFIX, format_of
from arrowfeed.io.json_files import read_json
from arrowfeed.io.raw import NOT_UTF8, BadLines, Batch

_FORMAT_OF_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\x00": "arrow", b"\xff\xff\xff\xff": "arrow"}
_NOT_DATA_OF_MAGIC = {
    b"PK\x03\x04": "is a ZIP archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Parquet's sizes are those before dictionaries are expanded, so they alone cannot bound a batch.
_MOST_PARQUET_ROWS = 4096


def read_file(path: Path, bad: BadLines) -> Iterator[Batch]:
    with closing(raw.read_chunks(path)) as source:
        head = next(source, b"")
        chunks = chain([head], source)
        format = _find_format(path, head)
        if format in ("parquet", "arrow"):
            yield from _read_columnar(path, chunks, format)
        elif format == "json":
            yield from read_json(path, raw.as_utf8(path, chunks), bad)
        elif format == "text":
            yield from read_text(path, raw.as_utf8(path, chunks), bad)
        else:
            yield from read_csv(path, raw.as_utf8(path, chunks), bad, "\t" if format == "tsv" else ",")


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


def read_text(path: Path, chunks: Iterator[bytes], bad: BadLines) -> Iterator[Batch]:
    """A row for each line that is not blank."""
    for first, lines in raw.line_blocks(path, chunks):
        try:
            texts = pa.array(lines, pa.binary()).cast(pa.string())
        except pa.ArrowInvalid:
            texts = pa.array([_decoded(path, number, line, bad) for number, line in enumerate(lines, first)])
        texts = pc.ascii_rtrim(texts, "\r\n")
        filled = pc.and_not(pc.not_equal(texts, ""), pc.utf8_is_space(texts)).to_numpy(zero_copy_only=False)
        if filled.any():
            yield Batch(pa.table({"text": texts.filter(filled)}), first + np.flatnonzero(filled))


def _decoded(path: Path, number: int, line: bytes, bad: BadLines) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        bad.reject(path, number, *NOT_UTF8)
        return ""


def _read_columnar(path: Path, chunks: Iterator[bytes], format: str) -> Iterator[Batch]:
    row = 0
    with _seekable(path, chunks) as file:
        try:
            for batch in _parquet_batches(file) if format == "parquet" else _arrow_batches(file):
                batch.validate(full=True)  # Neither reader checks offsets or UTF-8, and the kernels trust both.
                if len(set(batch.column_names)) < batch.num_columns:
                    raise DataError(f"{path} has two columns of one name: {batch.column_names}. Rename one of them.")
                if len(batch):
                    yield Batch(pa.Table.from_batches([batch]), np.arange(row, row + len(batch)), unit="row")
                row += len(batch)
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            problem = " ".join(str(error).split())
            raise DataError(
                f"{path} is not a sound {format.title()} file ({problem}). Copy or save it again."
            ) from None


@contextmanager
def _seekable(path: Path, chunks: Iterator[bytes]) -> Iterator[pa.NativeFile]:
    if raw.compression_of(path) is None:
        with pa.OSFile(str(path)) as file:
            yield file
        return
    with tempfile.NamedTemporaryFile() as unpacked:
        unpacked.writelines(chunks)
        unpacked.flush()
        with pa.OSFile(unpacked.name) as file:
            yield file


def _parquet_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=raw.BLOCK_BYTES, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = 4 * raw.BLOCK_BYTES * group.num_rows // max(1, group.total_byte_size)
        yield from parquet.iter_batches(min(max(1, rows), _MOST_PARQUET_ROWS), [index], use_threads=False)


def _arrow_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_footer:
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(pa.ipc.open_stream(file))
