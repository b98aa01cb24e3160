"""What earlier runs found out by reading files, kept under the files' stamps so that no later run has to read them.

CACHE/v1/seen/KEY    one JSON value. Losing or damaging it only costs the reading.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from arrowfeed.core.mapped import reference_to
from arrowfeed.engine.keys import code_key, key_of, table_key
from arrowfeed.io.dataset_rows import DatasetRows

_Value = TypeVar("_Value")

FOLDER = "seen"
WORTH_BYTES = 2**16
"""Less than this is as quickly read again."""
_OWN_NAME = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Seen:
    folder: Path

    def get(self, identity: Any, find_out: Callable[[], _Value]) -> _Value:
        """`identity` holds the stamps of all that the value depends on. With None, nothing is remembered."""
        if identity is None:
            return find_out()
        file = self.folder / key_of(identity)
        if os.environ.get("ARROWFEED_FULL_CHECK", "0") in ("", "0"):
            with suppress(OSError, ValueError, TypeError):
                value, checksum = json.loads(file.read_bytes())
                if checksum == key_of(file.name, value):
                    return value
        value = find_out()
        with suppress(OSError):  # A read-only cache goes without.
            self.folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps([value, key_of(file.name, value)]), encoding="utf-8")
        return value

    def clear(self) -> None:
        with suppress(OSError):
            for file in () if self.folder.is_symlink() else self.folder.iterdir():
                if _OWN_NAME.fullmatch(file.name):
                    file.unlink(missing_ok=True)


class RowKeys:
    """The `table_key` of parts of a dataset. Of one that is mapped from files, each part is read only once ever."""

    def __init__(self, rows: DatasetRows, seen: Seen) -> None:
        table, positions = rows.table_and_positions() or (None, None)
        is_worth_it = table is not None and table.get_total_buffer_size() >= WORTH_BYTES
        reference = reference_to(table) if is_worth_it else None
        self._seen, self.are_remembered = seen, reference is not None
        self.whole = reference and [code_key(), xxh3_128_hexdigest(reference), _digest(positions)]

    def of(self, rows: range | np.ndarray, read: Callable[[], pa.Table]) -> str:
        part = repr(rows) if isinstance(rows, range) else _digest(rows)
        return self._seen.get(self.whole and [self.whole, part], lambda: table_key(read()))


def _digest(numbers: np.ndarray | None) -> str | None:
    return None if numbers is None else xxh3_128_hexdigest(np.ascontiguousarray(numbers, np.int64).data)
