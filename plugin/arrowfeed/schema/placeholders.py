"""Finds the marks that stand for an image, a sound or a box in another tool's data, where they are left as text.

Text about HTML has `<video>` too. So a mark counts only if the row has a column that would fill it, or if it stands
where those formats put it: at the start or the end of a message.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, where_equal
from arrowfeed.core.tables import has_match
from arrowfeed.schema.columns.first_rows import folded
from arrowfeed.schema.flat_fields import fields_of_column
from arrowfeed.schema.values import Reading

_KINDS = {"image": "image", "video": "video", "audio": "audio", "bbox": "object", "ref-object": "object"}
# Qwen-VL writes an image's path inside its mark.
_MARK = re.compile(rf"<\|?({'|'.join(_KINDS)})(?:[_ ]?\d+)?\|?>|<img>[^<>\s]+</img>")
_STARTS = ["img", *(start[:3] for kind in _KINDS for start in (kind, f"|{kind}"))]
_FIXES = {
    "image": 'remove it, or give a processor and name the column of images with dataset_columns={"images": ...}',
    "video": "remove the row, since videos are not trained",
    "audio": "remove the row, since sound is not trained",
    "object": "write the names and boxes of `objects` into the text, in the form that the model uses",
}


def filling_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that by their names hold what a mark stands for."""
    return tuple(name for name in columns if folded(name).startswith(tuple(_FIXES)))


def reject_placeholders(
    reading: Reading,
    texts: pa.LargeStringArray,
    owners: np.ndarray,
    columns: Sequence[str],
    *,
    is_asked: np.ndarray | None,
) -> None:
    """`owners` has the row of each text, and `columns` are the unread ones that `filling_columns` gave.

    `is_asked` tells a prompt from an answer, and is None for plain text.
    """
    if (not columns and is_asked is None) or len(places := _places_with_marks(texts)) == 0:
        return
    filled = {kind: np.zeros(reading.rows, bool) for kind in _FIXES}
    for name in columns:
        kind = next(kind for kind in _FIXES if folded(name).startswith(kind))
        for field in fields_of_column(name, reading.column(name), np.arange(reading.rows)):
            filled[kind][field.rows] = True
    for place, text in zip(places.tolist(), texts.take(places).to_pylist(), strict=True):
        for mark in _MARK.finditer(text):
            kind, row = _KINDS.get(mark[1], "image"), owners[place]
            if mark[1] == "image" and reading.takes_images:  # Those marks are matched with the images later.
                continue
            is_in_place = is_asked is not None and (is_asked[place] or kind == "object") and _stands_alone(mark)
            if filled[kind][row] or is_in_place:
                cause = f"the placeholder {mark[0][:40]} would be trained as text"
                reading.notes.reject([row], column=None, cause=cause, fix=_FIXES[kind])


def _stands_alone(mark: re.Match[str]) -> bool:
    before, after = mark.string[: mark.start()], mark.string[mark.end() :]
    if mark[1] is None:
        return True
    if f"</{mark[1]}>" in after:  # An element of HTML or XML.
        return False
    is_first = not before.strip() and not re.match(r" +(is|tags?|elements?|in|and|or|vs)\b", after)
    is_last = not after.strip() and re.search(r"[\n.?!:。？！] *$", before) is not None
    return is_first or is_last


def _places_with_marks(texts: pa.LargeStringArray) -> np.ndarray:
    """Few texts have a mark, so the pattern is run only on those with "<" and a mark's next three bytes."""
    data = Ragged.from_strings(texts)
    found = where_equal(data.values[:-3], ord("<"))
    following = sum(data.values[found + 1 + at].astype(np.int64) << (8 * at) for at in range(3))
    found = found[np.isin(following, [int.from_bytes(start.encode(), "little") for start in _STARTS])]
    places = np.unique(np.searchsorted(data.offsets, found, side="right") - 1)
    return places[has_match(texts.take(places), _MARK.pattern)]
