"""The file and line of a stream's rows, as a column that only the driver sees.

The stream's readers add the column, and its steps carry it along, through shuffles, filters and the shards of ranks and
workers. No step is added and no function of the user's is shown the column, so rows and saved positions stay the same.
A place is one int64, with an origin's number in its upper half and the line in its lower half.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, repeat
from operator import is_
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.engine.load import file_rows
from arrowfeed.engine.streams import Batch
from arrowfeed.io.compat import datasets_read_by, files_read_by, fingerprint_of, readers_of
from arrowfeed.io.files import as_path, format_of, full_name, without_secrets
from arrowfeed.io.json_files import lines_of_objects
from arrowfeed.io.origins import PLACE
from arrowfeed.io.provenance import Origin, RowOrigins, origins_of_rows
from arrowfeed.io.versions import version_by_date
from arrowfeed.planning.compat import with_column
from arrowfeed.planning.parts import SourceJob

_Read = Callable[..., Iterator[tuple[Any, Any]]]
_FORMATS = ("json", "parquet", "arrow", "text", "csv")


def with_places(part: SourceJob) -> SourceJob:
    """Return the part with its origins, and with the column if all the stream's steps can carry it."""
    if not part.job.has_trace:
        return part
    shards = _Shards(part)
    inputs = with_column(part.inputs, PLACE, lambda read: partial(shards.read, read), shards.hiding)
    if inputs is None:
        return replace(part, origins=[shards.unknown])
    return replace(part, inputs=inputs, origins=shards.origins)


def taken_from(batch: Batch, unknown: Origin) -> RowOrigins:
    """Remove the column from a batch, and return its places."""
    given = batch.pop(PLACE) if PLACE in batch else [None] * len(next(iter(batch.values())))
    places = pa.array(given, pa.int64()).fill_null(_start_of(unknown)).to_numpy()
    return RowOrigins((places >> 32).astype(np.uint32), places.astype(np.uint32))


def own_reader(read: _Read) -> _Read:
    """Return a reader of shards as it was before `with_places`."""
    adds_places = isinstance(read, partial) and isinstance(getattr(read.func, "__self__", None), _Shards)
    return read.args[0] if adds_places else read  # type: ignore[attr-defined]


def _start_of(origin: Origin, **changes: str) -> int:
    """Return the place of an origin's line 0."""
    return int(np.uint32(replace(origin, **changes).number).view(np.int32)) << 32


class _Shards:
    """Knows each shard of one source by its file, or by the fingerprint of its Dataset."""

    def __init__(self, part: SourceJob) -> None:
        self.unknown = Origin(part.source.alias)
        self.origins = [self.unknown, replace(self.unknown, unit="row")]
        self._files: dict[str, Origin] = {}
        self._stored: dict[str, np.ndarray] = {}
        # A row that has no file is known by its number only if all the rows are counted together.
        self._is_one = len(readers := readers_of(part.inputs)) == part.inputs.num_shards == 1
        for read, kwargs in readers:
            for name in files_read_by(kwargs) if read is file_rows or file_builder_of(read) else ():
                self._add_file(name)
            for dataset in datasets_read_by(read, kwargs):
                self._add_dataset(dataset, part.order)

    def _add_file(self, name: str) -> None:
        """A URL gets no version, which would take a request for each file."""
        file, version = without_secrets(name), ""
        if "://" not in name:
            with suppress(OSError):  # Reading the file says what is wrong with it.
                file, version = full_name(as_path(name)), version_by_date(as_path(name))
        self._files[name] = replace(self.unknown, file=file, version=version)
        self.origins += [replace(self._files[name], unit=unit) for unit in ("line", "row", "")]

    def _add_dataset(self, dataset: Dataset, order: np.ndarray | None) -> None:
        origins, found = origins_of_rows(dataset, self.unknown.source)
        own, numbered = found.take(np.arange(len(dataset))), _start_of(self.unknown, unit="row")
        starts = own.numbers.astype(np.int64) << 32
        places, has_no_file = starts + own.lines, starts == numbered
        if not self._is_one:
            places[has_no_file] = _start_of(self.unknown)
        elif order is not None:
            places[has_no_file] = numbered + order[has_no_file]
        self._stored[fingerprint_of(dataset)] = places
        self.origins += origins

    def read(self, read: _Read, /, **kwargs: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the rows or tables of one shard, with their places."""
        if read is file_rows:
            starts = {unit: _start_of(self._files[kwargs["files"][0]], unit=unit) for unit in ("line", "row")}
            for (unit, line), row in read(**kwargs):
                row[PLACE] = starts[unit] + line
                yield line, row
            return
        places = self._places_in(read, kwargs)
        for key, rows in read(**kwargs):
            if isinstance(rows, pa.Table):
                yield key, rows.append_column(PLACE, pa.array(np.fromiter(places, np.int64, len(rows))))
            else:
                yield key, {**rows, PLACE: next(places)}

    def _places_in(self, read: _Read, kwargs: Mapping[str, Any]) -> Iterator[int]:
        if datasets := datasets_read_by(read, kwargs):
            return iter(self._stored[fingerprint_of(datasets[0])])
        if (builder := file_builder_of(read)) is None:
            return count(_start_of(self.unknown, unit="row")) if self._is_one else repeat(_start_of(self.unknown))
        file, format = self._files[files_read_by(kwargs)[0]], builder.info.builder_name
        is_one_file = format_of(PurePath(file.file)) is not None  # An archive or a folder may hold several.
        if not (is_one_file and _gives_every_row(builder, kwargs)):
            return repeat(_start_of(file))
        if format == "text":
            return count(_start_of(file, unit="line") + 1)
        return _places_in_json(file) if format == "json" and file.version else count(_start_of(file, unit="row"))

    def hiding(self, function: Callable[..., Any], batch_step: Any) -> Callable[..., Any]:
        """Return a function of a filter or a `map` that is not shown the column. `batch_step` is a batched `map`."""
        if batch_step is None:
            return partial(_without_places, function)
        return _BatchFunction(function, batch_step.remove_columns or (), _start_of(self.unknown))


def file_builder_of(read: _Read) -> Any:
    """Return the builder of `datasets` that reads files of a plain format, or None for any other reader."""
    builder = getattr(read, "__self__", None)
    return builder if getattr(getattr(builder, "info", None), "builder_name", None) in _FORMATS else None


def _gives_every_row(builder: Any, kwargs: Mapping[str, Any]) -> bool:
    """The options for CSV files are too many to tell."""
    config = vars(builder.config)
    if builder.info.builder_name == "csv" or config.get("sample_by", "line") != "line":
        return False
    return config.get("field") is None and config.get("filters") is None and not any(kwargs.get("row_groups_list", ()))


def _places_in_json(file: Origin) -> Iterator[int]:
    """`datasets` does not say which lines it has read, but a second look at a local file is cheap."""
    has_lines = False
    for lines in lines_of_objects(as_path(file.file)):
        has_lines = True
        yield from (_start_of(file, unit="line") + lines).tolist()
    # A run's record cannot tell the lines of a file from its rows, so a file never has both.
    yield from repeat(_start_of(file)) if has_lines else count(_start_of(file, unit="row"))


def _without_places(function: Callable[..., Any], given: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`datasets` joins the result with a copy of the row that it has made before, so the column comes back."""
    if isinstance(given, dict):
        given.pop(PLACE, None)
    return function(given, *args, **kwargs)


@dataclass(frozen=True)
class _BatchFunction:
    """A batch may come back as other rows. They keep their places only if a column stays as it was."""

    function: Callable[..., Any]
    removed: Collection[str]
    unknown: int

    def __call__(self, given: Any, /, *args: Any, **kwargs: Any) -> Any:
        columns = given.items() if isinstance(given, dict) else ()  # With `input_columns`, it is the first of those.
        before = {name: list(values) for name, values in columns if name not in (PLACE, *self.removed)}
        result = _without_places(self.function, given, *args, **kwargs)
        if not result or any(name not in result or _shows_order(own, result[name]) for name, own in before.items()):
            return result
        result = result if result is given else dict(result)
        result[PLACE] = [self.unknown] * len(next(iter(result.values())))
        return result


def _shows_order(before: list[Any], after: Any) -> bool:
    """A column of few values, such as flags, may look the same in another order."""
    are_same = len(before) == len(after) and all(map(is_, before, after))
    return are_same and 2 * len(set(map(id, before))) > len(before)
