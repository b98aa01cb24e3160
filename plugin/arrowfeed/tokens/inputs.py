"""A user's texts as one Arrow array, or an error that names the bad row."""

from typing import Any

import pyarrow as pa

from arrowfeed.base.errors import DataError


def as_strings(texts: Any) -> pa.LargeStringArray:
    if isinstance(texts, str | bytes):
        raise DataError("`texts` must be a list of strings, not one string. Pass `[text]`.")
    array = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else _from_python(list(texts))
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise DataError(f"`texts` must hold strings, not {array.type}. Pass the column that has the text.")
    array = array.cast(pa.large_string())
    if array.null_count:
        row = array.is_null().to_numpy(zero_copy_only=False).argmax()
        raise DataError(f"Row {row} of `texts` is null. Remove it, or replace it with an empty string.")
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _from_python(texts: list[Any]) -> pa.Array:
    for row, text in enumerate(texts):
        if text is not None and not isinstance(text, str):
            raise DataError(f"Row {row} of `texts` has type {type(text).__name__}. Pass only strings.")
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError as error:
        row = texts.index(error.object)
        raise DataError(f"Row {row} of `texts` has half of a surrogate pair. Remove that character.") from error
