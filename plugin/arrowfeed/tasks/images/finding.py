"""The images of each row, found and measured while the row is read.

The result is a column like any other, so the key of a shard covers its images, and a replaced or restored file is
noticed. Headers are remembered under their files' stamps, so that a later run only asks for those.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core import exact_json
from arrowfeed.core.mapped import stamp_of
from arrowfeed.core.notes import Notes
from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.tables import values_of
from arrowfeed.engine.keys import code_key
from arrowfeed.engine.seen import Seen
from arrowfeed.engine.streams import Batch, table_of_batch
from arrowfeed.images.files import ALPHA, SLICE, Header, header_of, name_of, reference_to_object, with_slices
from arrowfeed.io.dataset_rows import SLAB_ROWS, DatasetRows
from arrowfeed.io.files import as_path
from arrowfeed.io.origins import files_of_rows
from arrowfeed.schema.columns.first_rows import unquoted
from arrowfeed.schema.images import (
    Given,
    ImageSource,
    image_columns,
    images_in_cell,
    marks_in_cell,
    other_media_columns,
    read_with_images,
)
from arrowfeed.schema.media import kind_of_media
from arrowfeed.schema.values import BadValue
from arrowfeed.tasks.images.detection import mentions_images

FOUND = "__arrowfeed_images__"
"""For each row, as JSON: the count or the marks of its columns' images, their references and sizes, and any fault."""

_WEB = re.compile(r"(^|::)(https?|ftps?)://", re.IGNORECASE)
_REQUESTS_AT_ONCE, _WORTH_REMEMBERING = 32, 64
_BYTES_OF_AN_IMAGE = 4096  # About what it adds to a row's text.

Cells = dict[str, list[Any]]


@dataclass(frozen=True, kw_only=True)
class Finder:
    shape: Any
    mapping: dict[str, str] | None
    folders: tuple[str, ...]
    """Where a relative path may start, for a row whose own file is not known."""
    fetches: bool
    keeps_alpha: bool
    """Whether the processor gets the images of `datasets` with their transparency, as it does from TRL."""
    seen: Seen

    def media_columns(self, names: Sequence[str]) -> list[str]:
        others = other_media_columns(names) if self.shape.is_conversational else ()
        return [*image_columns(names, self.mapping), *others]

    def __call__(self, batch: Batch) -> Batch:
        """For a stream."""
        cells = {name: list(map(_without_objects, batch[name])) for name in self.media_columns(list(batch))}
        rows = len(next(iter(batch.values())))
        table, _ = table_of_batch({name: batch.get(name, [None] * rows) for name in self.shape.columns})
        return {FOUND: self.found(table, cells, [self.folders] * rows).to_pylist()}

    def found(self, table: pa.Table, cells: Cells, folders: Sequence[Sequence[str]]) -> pa.Array:
        notes = Notes()
        given, counts = self._in_columns(cells, len(table), notes)
        column = next(iter(cells), self.shape.columns[0])
        reading, sources = Notes(), [list[ImageSource](range(len(own))) for own in given]
        has_parts = (mentions_images(table[name]).any() for name in self.shape.columns if name in table.column_names)
        if any(isinstance(count, list) for count in counts) or any(has_parts):
            _, sources = read_with_images(self.shape, table, counts, reading)
        images: list[list[tuple[str, bool]]] = [[] for _ in sources]
        for row in np.flatnonzero(notes.usable(len(table)) & reading.usable(len(table))).tolist():
            named = [given[row][each] if isinstance(each, int) else (each, False) for each in sources[row]]
            try:
                images[row] = [(self._resolved(reference, folders[row]), is_object) for reference, is_object in named]
            except BadValue as bad:
                notes.reject([row], column=column, cause=bad.cause, fix=bad.fix)
        headers = self._headers(list(dict.fromkeys(reference for own in images for reference, _ in own)))

        def entry(row: int) -> list[Any]:
            sized = []
            for reference, is_object in images[row]:
                if not isinstance(header := headers[reference], Header):
                    notes.reject([row], column=column, cause=header[0], fix=header[1])
                    break
                has_alpha = header.is_transparent and is_object and self.keeps_alpha
                sized.append([ALPHA * has_alpha + reference, header.width, header.height])
            fault = notes.faults.get(row)
            return [counts[row], [] if fault else sized, fault and [fault.column, fault.cause, fault.fix]]

        return exact_json.dumps_all(list(map(entry, range(len(table)))), exact_json.dumps_escaped)

    def _in_columns(self, cells: Cells, rows: int, notes: Notes) -> tuple[list[list[tuple[str, bool]]], list[Given]]:
        given: list[list[tuple[str, bool]]] = [[] for _ in range(rows)]
        others, marks = other_media_columns(list(cells)), [list[str]() for _ in range(rows)]
        for name, values in cells.items():
            for row, value in enumerate(values):
                try:
                    if name not in others:
                        given[row] += images_in_cell(value)
                        marks[row] += marks_in_cell(value)
                        if marks[row] and len(marks[row]) != len(given[row]):
                            raise BadValue("only some of the row's images are named by marks", "name all, or none")
                    elif kind_of_media(unquoted(value)):
                        raise BadValue(f"the row has {others[name]}", "remove that column, which cannot be trained")
                except BadValue as bad:
                    notes.reject([row], column=name, cause=bad.cause, fix=bad.fix)
        if not cells.keys() - others.keys():
            return given, [-1] * rows
        return given, [named or len(own) for named, own in zip(marks, given, strict=True)]

    def _resolved(self, reference: str, folders: Sequence[str]) -> str:
        if reference.startswith("data:"):
            return reference
        if len(folders) == 1 and "://" in folders[0] and "://" not in reference and reference[0] not in "/~":
            reference = f"{folders[0]}/{reference.removeprefix('./')}"
        if _WEB.search(reference.removeprefix(ALPHA)) and not self.fetches:
            raise BadValue(f"{name_of(reference)} is on the web", "download it, or set fetch_images=True")
        if "://" in reference or reference.startswith(("/", "~", ALPHA)):
            return reference
        # Windows writes backslashes. TRL starts at the current folder, so that is tried last.
        spellings = dict.fromkeys([reference, reference.replace("\\", "/")])
        for places in (folders, [Path.cwd()]):
            paths = [as_path(folder) / each for folder in places for each in spellings]
            if len(existing := list(filter(_exists, paths))) > 1:
                cause = f"{name_of(reference)} could be {existing[0]} or {existing[1]}"
                raise BadValue(cause, "give its whole path, or set image_dir")
            if existing:
                return str(existing[0])
        return str(as_path(folders[0]) / reference) if folders else str(Path.cwd() / reference)

    def _headers(self, references: list[str]) -> dict[str, Any]:
        """A header, or the clauses of a fault."""

        def read() -> list[Any]:
            are_remote = any("://" in reference[:64] for reference in references)
            return list(map_in_threads(_header_or_fault, references, _REQUESTS_AT_ONCE if are_remote else 1))

        stamps = _stamps(references) if len(references) >= _WORTH_REMEMBERING else None
        found = self.seen.get(stamps and [code_key(), references, stamps], read)
        # A fault may pass, as when a limit is raised.
        found = [
            each if len(each) == 3 or not stamps else _header_or_fault(references[at]) for at, each in enumerate(found)
        ]
        return {name: Header(*each) if len(each) == 3 else each for name, each in zip(references, found, strict=True)}


def _header_or_fault(reference: str) -> Sequence[Any]:
    try:
        return header_of(reference)
    except BadValue as bad:
        return bad.cause, bad.fix


def _exists(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.exists()
    return False


def _stamps(references: list[str]) -> list[Any] | None:
    """None unless all are local files. A missing one has False."""
    stamps: dict[str, Any] = {}
    for reference in references:
        if not reference.startswith("/"):
            return None
        file = part[1] if (part := SLICE.fullmatch(reference)) else reference
        if file not in stamps:
            try:
                stamps[file] = stamp_of(Path(file))
            except (OSError, ValueError):
                stamps[file] = False
    return None if None in stamps.values() else list(stamps.values())


def _without_objects(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_objects, value))
    if marks := marks_in_cell(value) if isinstance(value, dict) else []:
        return {mark: _without_objects(value[mark]) for mark in marks}
    return {"url": reference_to_object(value)} if hasattr(value, "getbands") else value


def data_folders(dataset: Any) -> tuple[str, ...]:
    """Those of the files that it was loaded from, as far as it records them."""
    return tuple(dict.fromkeys(map(_folder_of, dataset.info.download_checksums or ())))


def _folder_of(file: str) -> str:
    return file.rpartition("/")[0] if "://" in file else str(Path(file).absolute().parent)


class ImageRows(DatasetRows):
    """The columns of text that a job reads, and `FOUND` in the place of the columns of images."""

    def __init__(self, dataset: Dataset, columns: Sequence[str], finder: Finder, *, starts_at_files: bool) -> None:
        self._finder, self._media = finder, finder.media_columns(dataset.column_names)
        super().__init__(dataset, [name for name in dataset.column_names if name in (*columns, *self._media)])
        files, self._files = files_of_rows(dataset)
        self._folders = [
            *((_folder_of(file),) if starts_at_files else finder.folders for file in files),
            finder.folders,
        ]

    def _as_read(self, table: pa.Table) -> pa.Table:
        for name in self._media:
            table = table.set_column(table.column_names.index(name), name, with_slices(table[name]))
        return table

    def table_and_positions(self) -> None:
        return None

    def sizes(self, start: int = 0, stop: int = SLAB_ROWS, order: np.ndarray | None = None) -> np.ndarray:
        return self._all_sizes[slice(start, stop) if order is None else order[start:stop]] + _BYTES_OF_AN_IMAGE

    def read(self, start: int, stop: int) -> pa.Table:
        return self.take(np.arange(start, min(stop, len(self))))

    def take(self, rows: np.ndarray) -> pa.Table:
        table = super().take(rows)
        cells = {name: [value for chunk in table[name].chunks for value in values_of(chunk)] for name in self._media}
        table, folders = table.drop_columns(self._media), [self._folders[file] for file in self._files[rows].tolist()]
        return table.append_column(FOUND, self._finder.found(table, cells, folders))
