"""Whether data has images. A column shows it at once, and a part of a message only if all rows are searched."""

import re
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import is_json, is_list, is_string, is_valid, items_of, lengths_of, owners_of, plain
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.engine.seen import RowKeys
from arrowfeed.engine.streams import table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.schema.columns.first_rows import holds_messages, quotes_messages, wraps_messages
from arrowfeed.schema.images import count_images, image_columns, other_media_columns
from arrowfeed.schema.messages import read_messages, unwrap
from arrowfeed.schema.values import Reading
from arrowfeed.tasks.options import column_mapping, read_setting, run_for

_STREAM_ROWS, _FIRST_ROWS = 256, 16
_WORDS = "(input_)?image(_url)?|(inline|file)(Data|_data)"


def has_images(dataset: Any, args: Any) -> bool:
    """Also if chats have audio or video beside them, which is then refused. Of a stream, the first rows are read."""
    mapping, rows = column_mapping(read_setting(args, "dataset_columns", None)), []
    if image_columns(dataset.column_names or (), mapping):
        return True
    if isinstance(dataset, Dataset):
        table = DatasetRows(dataset).read(0, min(len(dataset), _FIRST_ROWS))
    else:
        for row in islice(dataset.with_format(None), _STREAM_ROWS):
            if image_columns(list(row), mapping):
                return True
            rows.append(row)
        table, _ = table_of_batch({name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))})
    if (chats := _chat_columns(table)) and other_media_columns(table.column_names):
        return True
    if isinstance(dataset, Dataset):
        return _first_with_a_part(dataset, chats, args) is not None
    return bool(read_setting(args, "image_dir", None) or _with_parts(table.select(chats)).any())


def first_image_row(dataset: Dataset, args: Any) -> int:
    """Or 0."""
    columns = image_columns(dataset.column_names, column_mapping(read_setting(args, "dataset_columns", None)))
    rows = DatasetRows(dataset, columns)
    filled = np.flatnonzero(rows.sizes() > 1 + len("[]")) if columns else np.empty(0)
    chats = _chat_columns(DatasetRows(dataset).read(0, min(len(dataset), _FIRST_ROWS)))
    return int(filled[0]) if len(filled) else _first_with_a_part(dataset, chats, args) or 0


def _chat_columns(head: pa.Table) -> list[str]:
    return [name for name in head.column_names if holds_messages(head, name) or quotes_messages(head, name)]


def _first_with_a_part(dataset: Dataset, chats: list[str], args: Any) -> int | None:
    rows, seen = DatasetRows(dataset, chats), run_for(args, "").executor.store.seen

    def search() -> int | None:
        for start, stop in rows.cut(8 * CHUNK_BYTES, 1) if chats else ():
            if (found := _with_parts(rows.read(start, stop))).any():
                return start + int(found.argmax())
        return None

    whole = RowKeys(rows, seen).whole
    return seen.get(whole and ["first image", whole], search)


def _with_parts(table: pa.Table) -> np.ndarray:
    """Only the rows that mention an image are read, and those may turn out to hold a tool's records instead."""
    found = np.zeros(len(table), bool)
    for name in table.column_names:
        rows = np.flatnonzero(_mentions(plain(table[name]), is_cell=True))
        reading = Reading(table.select([name]).take(rows), Notes(), takes_images=True)
        if len(rows):
            if wraps_messages(reading.table, name):
                unwrap(reading, name)
            found[rows] |= count_images(read_messages(reading, name)) > 0
    return found


def _mentions(array: pa.Array, *, is_cell: bool = False, is_type: bool = False) -> np.ndarray:
    array, found = plain(array), np.zeros(len(array), bool)
    if is_list(array.type):
        found[owners_of(lengths_of(array))[_mentions(items_of(array))]] = True
    elif pa.types.is_struct(array.type):
        for field, column in zip(array.type, array.flatten(), strict=True):
            found |= (
                is_valid(column)
                if re.fullmatch(_WORDS, field.name)
                else _mentions(column, is_type=field.name == "type")
            )
    elif is_json(array.type) or (is_string(array.type) and (is_cell or is_type)):
        pattern = f"^({_WORDS})$" if is_type and not is_json(array.type) else f"[\"']({_WORDS})[\"']"
        texts = array.storage if is_json(array.type) else array
        found = pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)
    return found
