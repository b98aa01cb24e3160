"""Local files to a `datasets.Dataset`, with no value changed."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from datasets import Dataset

from arrowfeed.base.errors import DataError
from arrowfeed.sources import exact_json
from arrowfeed.sources.tables import rows_from_table, table_from_rows

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def load_data(path_or_paths: Paths, *, on_bad_row: str = "error") -> Dataset:
    """The rows of files, folders and glob patterns, in order."""
    tables = list(iter_tables(path_or_paths, on_bad_row=on_bad_row))
    if len(tables) > 1:
        tables = [table_from_rows([row for table in tables for row in rows_from_table(table)])]
    return Dataset(tables[0], fingerprint=os.urandom(8).hex())


def is_local(name: str | os.PathLike[str]) -> bool:
    return bool(find_files(name, missing_ok=True))


def find_files(paths: Paths, missing_ok: bool = False) -> list[Path]:
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = [Path(match) for name in names for match in sorted(glob.glob(os.fspath(name)))]  # noqa: PTH207
    if not found and not missing_ok:
        raise DataError(f"There is no file {paths}.")
    return [file for path in found for file in (sorted(path.iterdir()) if path.is_dir() else [path])]


def iter_tables(paths: Paths, *, on_bad_row: str = "error") -> Iterator[pa.Table]:
    for path in find_files(paths):
        if path.suffix == ".parquet":
            yield pyarrow.parquet.read_table(path)
        elif path.suffix == ".csv":
            yield pyarrow.csv.read_csv(path)
        elif path.suffix == ".txt":
            yield pa.table({"text": path.read_text().removesuffix("\n").split("\n")})
        elif (data := path.read_bytes()).lstrip().startswith(b"["):
            yield table_from_rows(exact_json.loads(data))
        else:
            yield table_from_rows([exact_json.loads(line) for line in data.splitlines() if line.strip()])


def locate_row(dataset: Dataset, row: int) -> str:
    return f"row {row}"


def skipped_lines(dataset: Dataset) -> list[str]:
    return []
