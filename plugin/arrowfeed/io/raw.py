"""A file's bytes in bounded pieces (decompressed, in UTF-8, cut into lines), and the batches made of them."""

import codecs
import io
import json
import lzma
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError, printable, warn
from arrowfeed.core.ragged import Ragged

BLOCK_BYTES = 2**20
ROW_BYTES_LIMIT = 64 * 2**20

_CODEC_OF_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # The skippable frame that pzstd starts with.
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ\x00": "xz",
}


def open_bytes(path: Path) -> BinaryIO:
    file = path.open("rb")
    # memory:// hands every reader the same object, with one position.
    return io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else file


def read_range(path: Path, start: int = 0, stop: int = sys.maxsize, *, blocks: int = 1) -> Iterator[bytes]:
    """The bytes as they are stored, so many `blocks` at a time."""
    with open_bytes(path) as file:
        file.seek(start)
        while chunk := file.read(min(blocks * BLOCK_BYTES, stop - file.tell())):
            yield chunk


def compression_of(head: bytes) -> str | None:
    """By the first bytes, since browsers and tools unpack files without renaming them."""
    return next((codec for magic, codec in _CODEC_OF_MAGIC.items() if head.startswith(magic)), None)


def read_chunks(path: Path) -> Generator[bytes, None, None]:
    """The bytes, decompressed."""
    with open_bytes(path) as file:
        codec = compression_of(file.read(10))
        file.seek(0)
        try:
            stream = lzma.open(file) if codec == "xz" else pa.input_stream(file, codec) if codec else file  # noqa: SIM115
            while chunk := stream.read(BLOCK_BYTES):
                yield chunk
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid) as error:
            raise DataError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def as_utf8(path: Path, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Without a byte order mark. Bytes that are no text stay invalid, for the reader to report with their line."""
    first = next(chunks, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        yield from chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
        return
    try:
        for text in codecs.iterdecode(chain([first], chunks), encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} starts as {encoding.upper()} but is not ({error.reason}). Save it as UTF-8.") from None


def has_stray_bytes(text: str) -> bool:
    """Whether text decoded with "surrogateescape" came from bytes that are not UTF-8."""
    try:
        return not text.isascii() and not text.encode()
    except UnicodeEncodeError:
        return True


def line_blocks(path: Path, chunks: Iterable[bytes]) -> Iterator[tuple[int, Ragged]]:
    """Runs of whole lines with their endings (LF, CRLF or CR), each after the number of its first line."""
    number = 1
    unfinished: list[bytes] = []
    for chunk in chunks:
        unfinished.append(chunk)
        if b"\n" in chunk or b"\r" in chunk:
            lines = _lines_of(block := b"".join(unfinished))
            _check_size(path, number, lines.offsets[1])
            # A last line that ends in CR may yet get its LF.
            ends = lines.offsets if block.endswith(b"\n") else lines.offsets[:-1]
            unfinished = [block[ends[-1] :]]
            if ends[-1]:
                yield number, Ragged(lines.values[: ends[-1]], ends)
            number += len(ends) - 1
        _check_size(path, number, sum(map(len, unfinished)))
    if any(unfinished):
        yield number, _lines_of(b"".join(unfinished))


def _lines_of(block: bytes) -> Ragged:
    data = np.frombuffer(block, np.uint8)
    is_end = data == ord("\n")
    if b"\r" in block:
        is_end[:-1] |= (data[:-1] == ord("\r")) & ~is_end[1:]
    is_end[-1] = True
    return Ragged(data, np.append(0, np.flatnonzero(is_end) + 1))


def _check_size(path: Path, line: int, size: int) -> None:
    if size > ROW_BYTES_LIMIT:
        raise too_large(path, line)


def too_large(path: Path, line: int) -> DataError:
    limit = f"{ROW_BYTES_LIMIT / 2**20:g} MiB"
    return DataError(f"{path} line {line}: the row is larger than the limit of {limit}. Split it into several rows.")


NOT_UTF8 = "the text is not UTF-8", "save the file as UTF-8"


@dataclass(frozen=True)
class FileBatch:
    table: pa.Table
    places: Sequence[int] | np.ndarray
    """The line on which each row starts, counted from 1. In a file without lines, its row, counted from 0."""
    unit: str = "line"
    lines_before: Callable[[], int] = int
    """What `places` count from. A reader that starts in the middle of a file finds it out only when it is needed."""

    def locate(self, path: Path, row: int) -> str:
        return f"{path} {self.unit} {self.lines_before() + self.places[row]}"


@dataclass
class BadLines:
    """Raises for a line that cannot be read, or under the policy "skip" lists it."""

    policy: str = "error"
    skipped: list[str] = field(default_factory=list)
    lines_before: Callable[[], int] = int
    unit: str = "line"

    def __post_init__(self) -> None:
        if self.policy not in ("error", "skip"):
            raise ValueError(f"`on_bad_row` is {self.policy!r}, but must be 'error' or 'skip'.")

    def reject(self, path: Path, line: int, cause: str, fix: str) -> None:
        self.reject_row(f"{path} {self.unit} {self.lines_before() + line}", cause, fix)

    def reject_row(self, place: str, cause: str, fix: str) -> None:
        problem = printable(f"{place}: {cause}")
        if self.policy == "error":
            raise DataError(f'{problem}. {fix[0].upper()}{fix[1:]}, or skip such rows with on_bad_row="skip".')
        self.skipped.append(problem)

    def warn(self) -> None:
        if self.skipped:
            warn(f"Unreadable lines skipped: {len(self.skipped)}. The first is {self.skipped[0]}.")
