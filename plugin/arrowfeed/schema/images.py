"""Which images an example has, and where in its messages they stand.

An image is named in a part of a message, or in a column beside the messages. Those of a column take the places of the
parts that name none, or else of the `<image>` marks, or else they open the user's first message, as in TRL.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core import exact_json
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.core.notes import Notes
from arrowfeed.schema import repairs
from arrowfeed.schema.columns.first_rows import folded, unquoted
from arrowfeed.schema.examples import Chats, Conversations
from arrowfeed.schema.media import reference_in
from arrowfeed.schema.preferences import Preferred
from arrowfeed.schema.values import TEXT, BadValue

MARK = "<image>"
_NAMED_MARK = re.compile(r"<[^<>\s]+>")
_NUMBERED_MARK = re.compile(r"<image_\d+>")
IMAGE_PARTS = ("images", "image")
"""The keys of `dataset_columns` that name a column of images."""
_OTHER_MEDIA = {
    **{f"{kind}{plural}": kind for kind in ("audio", "video") for plural in ("", "s")},
    "rejectedimages": "other images for its rejected answer",
}

ImageSource = str | int
"""The reference that a part gives, or a place among the images of the row's columns."""
Given = int | list[str]
"""How many images a row's columns have, or -1 if there is no such column. Or the mark of each, if they are named."""


def image_columns(names: Sequence[str], mapping: Mapping[str, str] | None) -> list[str]:
    mapping = mapping or {}
    if mapped := [mapping[part] for part in IMAGE_PARTS if part in mapping]:
        return [name for name in names if name in mapped or name == IMAGE_REFS]
    return [
        name for name in names if (folded(name) in IMAGE_PARTS or name == IMAGE_REFS) and name not in mapping.values()
    ]


def other_media_columns(names: Sequence[str]) -> dict[str, str]:
    """Return the columns of media that cannot be trained, with what each holds."""
    return {name: _OTHER_MEDIA[folded(name)] for name in names if folded(name) in _OTHER_MEDIA}


def images_in_cell(value: Any) -> list[tuple[str, bool]]:
    """Return the reference of each image, and whether it is an object of `datasets`."""
    value = unquoted(value)
    if marks := marks_in_cell(value):
        value = [value[mark] for mark in marks]
    elif isinstance(value, dict) and any(value.values()) and not reference_in(value):
        cause = f"the images are an object with the keys {list(value)!r:.80}, of which none gives a path"
        raise BadValue(cause, "give a list of paths, or name each path by its mark in the text, such as <image_00>")
    items = value if isinstance(value, list) else [] if value is None else [value]
    found = [(reference_in(item), isinstance(item, dict)) for item in items]
    if isinstance(value, list) and not all(reference for reference, _ in found):
        raise BadValue("the list of images has an empty entry", "fill it in or remove it")
    return [(reference, is_object) for reference, is_object in found if reference]


def marks_in_cell(value: Any) -> list[str]:
    """Return the marks of a cell that maps each to its image, as MiniCPM-V's does. Any other cell has none."""
    value = unquoted(value)
    marks = [key for key, item in value.items() if item is not None] if isinstance(value, dict) else []
    return marks if all(map(_NAMED_MARK.fullmatch, marks)) else []


def read_with_images(
    shape: Any, table: pa.Table, given: Sequence[Given], notes: Notes
) -> tuple[Any, list[list[ImageSource]]]:
    """Return the examples, and each row's images in order."""
    examples = shape.read(table, notes, takes_images=True)
    if not isinstance(examples, Preferred):
        return _placed(examples, given, shape.columns[0], notes)
    chosen, sources = _placed(examples.chosen, given, shape.columns[0], notes)
    rejected, others = _placed(examples.rejected, given, shape.columns[0], notes)
    if isinstance(chosen, Chats) and chosen.prompt_lengths is not None:
        in_prompt = count_images(chosen.conversations.first(chosen.prompt_lengths))
        notes.reject(
            [row for row, own in enumerate(sources) if own != others[row] or len(own) != in_prompt[row]],
            column=None,
            cause="an image is not in the prompt that both answers share",
            fix="move it there",
        )
    return Preferred(chosen, rejected), sources


def count_images(conversations: Conversations) -> np.ndarray:
    counts = [sum(isinstance(part, dict) for part in parts or ()) for parts in _parts_of(conversations)]
    return conversations.count_per_row(np.array(counts, np.int64))


def _parts_of(conversations: Conversations) -> list[Any]:
    parts = conversations.parts
    return [None] * len(conversations.roles) if parts is None else exact_json.loads_all(parts)


def _placed(examples: Any, given: Sequence[Given], column: str, notes: Notes) -> tuple[Any, list[list[ImageSource]]]:
    if not isinstance(examples, Chats):
        named = [row for row, own in enumerate(given) if isinstance(own, list)]
        cause = "the images are named by marks, which are read only in messages"
        notes.reject(named, column=column, cause=cause, fix="set as_chat=True, or give a list of images")
        return examples, [[] if isinstance(own, list) else list(range(own)) for own in given]
    conversations, sources, marked = examples.conversations, [], []
    roles, contents, parts = (
        conversations.roles.to_pylist(),
        conversations.contents.to_pylist(),
        _parts_of(conversations),
    )
    for row, (start, stop) in enumerate(pairwise(conversations.offsets.tolist())):
        own = [parts[at] or [contents[at] or ""] for at in range(start, stop)]
        try:
            by_marks = bool(own) and _give_places(own, roles[start:stop], given[row])
        except BadValue as bad:
            notes.reject([row], column=column, cause=bad.cause, fix=bad.fix)
            own, by_marks = [], False
        marked += [row] * by_marks
        count = given[row]
        places = iter(range(count if isinstance(count, int) else 0))
        images = [part["image"] for each in own for part in each if type(part) is dict]
        sources.append([next(places, -1) if image is None else image for image in images])
        if -1 in sources[-1]:
            cause = "a message has an image part without a path or URL, and there is no column of images"
            notes.reject(
                [row], column=column, cause=cause, fix='add the column "images", or name it in dataset_columns'
            )
            sources[-1] = []
        for at, each in enumerate(own, start):
            if any(type(part) is dict for part in each):  # A data URL goes no further.
                parts[at] = [{"image": None} if type(part) is dict else part for part in each]
    notes.mark("repaired", repairs.IMAGE_MARKS, np.array(marked, np.int64))
    written = exact_json.dumps_all(parts).cast(TEXT)
    return replace(examples, conversations=replace(conversations, parts=written)), sources


def _give_places(messages: list[list[Any]], roles: list[str], images: Given) -> bool:
    """Give each image a place among the parts of these messages. Return whether marks were the places."""
    if isinstance(images, list):
        _give_named_places(messages, images)
        return True
    if images < 0:
        return False
    named = [part["image"] for parts in messages for part in parts if type(part) is dict]
    marks = sum(part.count(MARK) for parts in messages for part in parts if type(part) is str)
    if named:
        if images and None not in named:
            raise BadValue("the row names images both in its messages and in a column", "keep one of the two")
        _check_count(named.count(None), "image parts without a path", images)
        return False
    if marks:
        _check_count(marks, f"{MARK} marks", images)
        for parts in messages:
            pieces = [piece for text in parts for piece in re.split(f"({MARK})", text) if piece]
            parts[:] = [{"image": None} if piece == MARK else piece for piece in pieces]
    elif images:
        if "user" not in roles:
            raise BadValue("the row has images, but no user's message", f"add one, or mark each image with {MARK}")
        messages[roles.index("user")][:0] = [{"image": None}] * images
    return bool(marks)


def _give_named_places(messages: list[list[Any]], marks: list[str]) -> None:
    """Put each image wherever its mark stands, in whatever order that is."""
    if any(type(part) is dict for parts in messages for part in parts):
        raise BadValue("the row names images both in its messages and in a column", "keep one of the two")
    pattern = re.compile(f"({'|'.join(map(re.escape, marks))}|{_NUMBERED_MARK.pattern})")
    used = {mark for parts in messages for text in parts for mark in pattern.findall(text)}
    if unmatched := used.symmetric_difference(marks):
        cause = f"the mark {min(unmatched)!r:.40} is not both in the messages and among the row's images"
        raise BadValue(cause, "give one image for each mark")
    for parts in messages:
        pieces = [piece for text in parts for piece in pattern.split(text) if piece]
        parts[:] = [{"image": marks.index(piece)} if piece in used else piece for piece in pieces]


def _check_count(places: int, what: str, images: int) -> None:
    if places != images:
        raise BadValue(f"the messages have {places} {what}, but the row has {images} images", "give one for each image")
