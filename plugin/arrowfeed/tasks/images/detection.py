"""Whether data has images. A column shows it at once, and a part of a message only if all rows are searched."""

import json
import re
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import warn
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import (
    is_json,
    is_list,
    is_string,
    is_valid,
    items_of,
    lengths_of,
    owners_of,
    plain,
    values_of,
)
from arrowfeed.engine.folders import record_of
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.engine.seen import RowKeys
from arrowfeed.engine.streams import table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.schema.columns.first_rows import holds_messages, quotes_messages, unquoted, wraps_messages
from arrowfeed.schema.images import IMAGE_PARTS, count_images, image_columns, other_media_columns
from arrowfeed.schema.media import kind_of_media
from arrowfeed.schema.messages import read_messages, unwrap
from arrowfeed.schema.values import Reading
from arrowfeed.settings.resolved import Settings

_STREAM_ROWS, _FIRST_ROWS = 256, 16
_WORDS = "(input_)?image(_url|_path|_binary|s)?|(inline|file)(Data|_data)"


def holds_images(dataset: Any, settings: Settings) -> bool:
    """Also if chats have audio or video beside them, which is then refused. Of a stream, the first rows are read."""
    is_plain = isinstance(dataset, IterableDataset) or (
        isinstance(dataset, Dataset) and dataset.format["type"] != "custom"
    )
    if not is_plain:  # What a transform makes of a row is not known ahead.
        return False
    mapping = settings.columns or {}
    if {*IMAGE_PARTS, IMAGE_REFS} & {*mapping, *(set(dataset.column_names or ()) - set(mapping.values()))}:
        return True
    if record_of(dataset):
        return False
    if isinstance(dataset, Dataset):
        table = DatasetRows(dataset).read(0, min(len(dataset), _FIRST_ROWS))
    else:
        rows = []
        for row in islice(dataset.with_format(None), _STREAM_ROWS):
            if {*IMAGE_PARTS, IMAGE_REFS} & row.keys():
                return True
            rows.append(row)
        table, _ = table_of_batch({name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))})
    chats = _chat_columns(table)
    # Such names are also those of metadata, so their values decide.
    named = [*image_columns(table.column_names, mapping), *(other_media_columns(table.column_names) if chats else ())]
    if named and any(_media_by_column(dataset, named).values()):
        return True
    if isinstance(dataset, Dataset):
        return _first_with_a_part(dataset, chats, settings) is not None
    return bool(settings.image_dir or _with_parts(table.select(chats)).any())


def warn_of_unread_images(dataset: Any, mapping: dict[str, str] | None, name: str) -> None:
    for column, kind in _media_by_column(dataset).items():
        is_known = column in (*image_columns([column], mapping), *other_media_columns([column]))
        if kind == "image" and not is_known and column not in (mapping or {}).values():
            warn(
                f"The column {column!r} of the {name} dataset holds images, which are not trained. To train on them, "
                f'add "images": {json.dumps(column)} to dataset_columns.'
            )


def _media_by_column(dataset: Any, names: Sequence[str] | None = None) -> dict[str, str | None]:
    """What the first filled cells of these columns seem to hold. Without names, the first rows of all columns."""
    if not isinstance(dataset, Dataset):
        rows = list(islice(dataset.with_format(None), _STREAM_ROWS if names else _FIRST_ROWS))
        cells = {name: [row.get(name) for row in rows] for name in names or dict.fromkeys(chain(*rows))}
    else:
        cells = {}
        for name in names or dataset.column_names:
            column = DatasetRows(dataset, [name])
            filled = _filled(column) if names else np.arange(min(len(dataset), _FIRST_ROWS))
            cells[name] = values_of(plain(column.take(filled[:_FIRST_ROWS])[name]))
    return {name: kind_of_media(list(map(unquoted, values))) for name, values in cells.items()}


def _filled(rows: DatasetRows) -> np.ndarray:
    return np.flatnonzero(rows.sizes() > 1 + len("[]"))


def first_image_row(dataset: Dataset, settings: Settings) -> int:
    """Or 0."""
    columns = image_columns(dataset.column_names, settings.columns)
    filled = _filled(DatasetRows(dataset, columns)) if columns else np.empty(0)
    chats = _chat_columns(DatasetRows(dataset).read(0, min(len(dataset), _FIRST_ROWS)))
    return int(filled[0]) if len(filled) else _first_with_a_part(dataset, chats, settings) or 0


def _chat_columns(head: pa.Table) -> list[str]:
    return [name for name in head.column_names if holds_messages(head, name) or quotes_messages(head, name)]


def _first_with_a_part(dataset: Dataset, chats: list[str], settings: Settings) -> int | None:
    rows, seen = DatasetRows(dataset, chats), settings.open_executor().store.seen

    def search() -> int | None:
        bounds = rows.cut(8 * CHUNK_BYTES, 1) if chats else []
        firsts = rows.each(lambda own: own[0] + np.flatnonzero(_with_parts(rows.read(*own)))[:1], bounds)
        return next((int(first[0]) for first in firsts if len(first)), None)

    whole = RowKeys(rows, seen).whole
    return seen.get(whole and ["first image", whole], search)


def _with_parts(table: pa.Table) -> np.ndarray:
    """Only the rows that mention an image are read, and those may turn out to hold a tool's records instead."""
    found = np.zeros(len(table), bool)
    for name in table.column_names:
        rows = np.flatnonzero(mentions_images(table[name]))
        reading = Reading(table.select([name]).take(rows), Notes(), takes_images=True)
        if len(rows):
            if wraps_messages(reading.table, name):
                unwrap(reading, name)
            found[rows] |= count_images(read_messages(reading, name)) > 0
    return found


def mentions_images(column: pa.ChunkedArray) -> np.ndarray:
    """Which cells may have an image part. It reads no message."""
    return np.concatenate([np.empty(0, bool), *(_mentions(chunk, is_cell=True) for chunk in column.chunks)])


def _mentions(array: pa.Array, *, is_cell: bool = False, is_type: bool = False) -> np.ndarray:
    array, found = plain(array), np.zeros(len(array), bool)
    if is_list(array.type):
        found[owners_of(lengths_of(array))[_mentions(items_of(array))]] = True
    elif pa.types.is_struct(array.type):
        for field, column in zip(array.type, array.flatten(), strict=True):
            found |= (
                is_valid(column)
                if re.fullmatch(_WORDS, field.name)
                else _mentions(column, is_type=field.name in ("type", "modality"))
            )
    elif is_json(array.type) or (is_string(array.type) and (is_cell or is_type)):
        pattern = f"^({_WORDS})$" if is_type and not is_json(array.type) else f"[\"']({_WORDS})[\"']"
        texts = array.storage if is_json(array.type) else array
        found = pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)
    return found
