"""Inputs too large for memory, as a file that is written once and then memory-mapped.

    CACHE/v1/loaded/KEY/rows.arrow    an Arrow IPC stream
    CACHE/v1/loaded/KEY/entry.json    the format version, the stream's size and where its rows came from

The folder appears by rename. The lock only saves work: whoever writes a key writes the same rows.
"""

import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from arrowfeed.base.folders import cache_root
from arrowfeed.sources.origins import Contents
from arrowfeed.sources.schemas import common_schema, conform

FORMAT = 1
PATIENCE_SECONDS = 600
"""How long to wait for another process that is writing the same key, before writing it as well."""

_ROWS_FILE, _ENTRY_FILE = "rows.arrow", "entry.json"


class Spill:
    def __init__(self, key: str) -> None:
        self.folder = cache_root() / "v1" / "loaded" / key
        self.rows_file = self.folder / _ROWS_FILE

    def find(self) -> Contents | None:
        """None unless the whole entry is there."""
        try:
            record = json.loads((self.folder / _ENTRY_FILE).read_bytes())
            if record["format"] != FORMAT or record["size"] != self.rows_file.stat().st_size:
                return None
            contents = Contents(**record["facts"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        with suppress(OSError):  # The date of last use, for pruning.
            os.utime(self.folder / _ENTRY_FILE)
        return contents

    def write(self, tables: Iterable[pa.Table], contents: Contents) -> Contents:
        """`contents` must be complete once `tables` has run out. Returns those of whoever wrote the entry."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with self._scratch() as scratch:
                if found := self.find():
                    return found
                size = _write_rows(scratch, tables)
                record = {"format": FORMAT, "size": size, "facts": asdict(contents)}
                (scratch / _ENTRY_FILE).write_text(json.dumps(record), encoding="utf-8")
                self._publish(scratch)
        except OSError as error:
            if error.errno is None or (error.filename and not Path(error.filename).is_relative_to(cache_root())):
                raise
            message = f"Large inputs are unpacked into {self.folder.parent}, which failed ({error.strerror})"
            raise OSError(error.errno, f"{message}. Set ARROWFEED_CACHE to a writable folder with room") from error
        return contents

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        with ExitStack() as stack:
            owner = uuid.uuid4().hex
            with suppress(OSError, NotImplementedError):  # Out of patience, or a file system without locks.
                stack.enter_context(FileLock(f"{self.folder}.lock", timeout=PATIENCE_SECONDS, mode=0o666))
                owner = socket.gethostname()  # So that a rerun clears what a killed run left.
            scratch = Path(f"{self.folder}.{owner}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            scratch.mkdir()
            yield scratch

    def _publish(self, scratch: Path) -> None:
        if self.find() is None:
            shutil.rmtree(self.folder, ignore_errors=True)
        try:
            scratch.rename(self.folder)
        except OSError:
            if self.find() is None:
                raise


def _write_rows(folder: Path, tables: Iterable[pa.Table]) -> int:
    """A stream has one schema, so a table that widens it starts a new part, and the parts are joined at the end."""
    parts: list[Path] = []
    schema = None
    with ExitStack() as part:
        for table in tables:
            wider = common_schema(schema, table.schema)
            if schema is None or not wider.equals(schema, check_metadata=True):
                part.close()
                schema = wider
                parts.append(folder / f"{len(parts)}.arrow")
                writer = part.enter_context(_writing(parts[-1], schema))
            writer.write_table(conform(table, schema))
    if len(parts) == 1:
        parts[0].rename(folder / _ROWS_FILE)
    else:
        with _writing(folder / _ROWS_FILE, schema) as writer:
            for table in chain.from_iterable(map(_consumed, parts)):
                writer.write_table(conform(table, schema))
    with (folder / _ROWS_FILE).open("r+b") as file:
        os.fsync(file.fileno())  # Or a power cut could leave a file of the right size without its rows.
        return file.seek(0, os.SEEK_END)


@contextmanager
def _writing(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        yield writer


def _consumed(part: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(part)) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    part.unlink()
