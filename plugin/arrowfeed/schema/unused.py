"""Accounts for the filled fields that nothing used.

The report names each of them with its count. What a field holds decides whether it is also a warning: prose, messages,
tool schemas and media are, unless the example repeats them, and so is a flag that may mean "do not train this".
"""

import re
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, groups_of, offsets_of
from arrowfeed.core.tables import is_json, is_string, rows_where
from arrowfeed.schema.examples import KNOWN_NAMES, Conversations
from arrowfeed.schema.flat_fields import Field, fields_of_column, fields_of_values
from arrowfeed.schema.values import TEXT, Reading, read_flag


class Holds(Enum):
    """What makes an unused field worth a warning, in the warning's words."""

    MESSAGES = "messages"
    TOOLS = "tool schemas"
    CALLS = "tool calls"
    MEDIA = "images or other media"
    PROSE = "text"
    FLAG = "a flag"
    PART = "what may be a part of the example"


_PROSE = "|".join(
    (
        r"\pL[\pL\pN)\]\"'”]*[.?!。？！]\s*$",  # A sentence, however short.
        r"\pL[,;:]?( +[\p{Ll}\p{Lo}][\pL\pM'’]*[,;:]?){4}",  # A run of words, which a name or a title is not.
        r"\pL.*\n\s*\S",  # Several lines.
        r"^(\S+ +){3}.*[;{}=]",  # One line of code.
        r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}，、]{12}",  # Scripts without spaces.
    )
)
_MEDIA = r"(?i)\.(png|jpe?g|webp|gif|bmp|tiff?|wav|mp3|flac|mp4|webm)(\?\S*)?$|^data:(image|audio|video)/"
_ROLE = rf"(?i)^\s*({'|'.join(KNOWN_NAMES)})\s*$"
_SCHEMA = re.compile(r"(.*?)(\.function|\.toolSpec)?\.(parameters|input_schema|inputSchema)\.")
_CALL = re.compile(r"(.*?)(\.function)?\.(arguments|args|input)(\.|$)")
STRUCTURE = ("role", "from", "type")
"""The keys of a message that hold no text of it."""
_MARKUP_BYTES = 60  # What a template may add for each message. Its default system prompt counts as three.
_METADATA = re.compile(r"(.*[_-])?(title|topic|category|tags|licen[cs]e|authors?|agent)|url|.*(avatar|icon).*", re.I)
# What each name asks for, if its flag is true.
_LEAVE_OUT = re.compile(
    r"(is_?|should_?)?(masked|ignored?|skip(ped)?|excluded?|drop(ped)?|discard(ed)?)(_(loss|train.*|row|turn|message|sample|example|from_.*|in_.*))?",
    re.I,
)
_TAKE_IN = re.compile(r"(.*_)?(train(able|ed|ing)?|learn|keep|include|loss|weight)", re.I)
_FAULT = re.compile(r"(is_?|has_?)?(toxic|redacted|flagged|error|truncated|partial|hidden|deleted|refus(al|ed))", re.I)
_EITHER = re.compile(r"(.*_)?mask", re.I)
_ABOUT_LOSS = re.compile(r"(^|_)(train(able|ed)?|loss|mask(s|ed)?|weights)(_|$)", re.I)

_NAMES_TEXT = re.compile(
    r"(?!.*(_ids?|_count|_tokens|_type|_name|_index|_time|_ms|(finish|stop)_reason|signature|metadata|effort)$)"
    r".*(think|thought|reason|analysis|call|function|tool|result|response|text|content|refusal|^parts$|^value$)",
    re.IGNORECASE,
)
_is_name_of_text = lru_cache(maxsize=1024)(_NAMES_TEXT.match)


def names_text(key: str, value: Any) -> bool:
    """Return whether a message's key is one for text by its name, or holds such a key."""
    inner = value.items() if isinstance(value, dict) else ()
    return bool(_is_name_of_text(key)) or any(item and names_text(name, item) for name, item in inner)


class ExampleText:
    """What each row of a batch says, for finding out whether a field only repeats it. White space does not count."""

    def __init__(self, rows: int, pieces: Callable[[], Sequence[Field]]) -> None:
        """`pieces` is called only if a field needs it. A piece may be JSON, which is searched as it is written."""
        self._rows, self._read_pieces = rows, pieces

    @classmethod
    def of_columns(cls, table: pa.Table, names: Sequence[str]) -> "ExampleText":
        rows = np.arange(len(table))
        present = [name for name in names if name in table.column_names]
        return cls(len(table), lambda: [each for name in present for each in _texts_in(name, table[name], rows)])

    @classmethod
    def of_conversations(cls, sides: Sequence[Conversations], rows: int) -> "ExampleText":
        def pieces() -> list[Field]:
            columns = [(side, column) for side in sides for column in (side.contents, side.reasoning)]
            return [Field("", side.owners, column.fill_null("")) for side, column in columns if column is not None]

        return cls(rows, pieces)

    @cached_property
    def _pieces(self) -> Sequence[Field]:
        return self._read_pieces()

    @cached_property
    def _joined(self) -> list[Ragged]:
        """Return for each piece all its bytes in each row."""
        joined = []
        for piece in self._pieces:
            data = Ragged.from_strings(piece.values.cast(TEXT))
            joined.append(Ragged(data.values, data.offsets[offsets_of(np.bincount(piece.rows, minlength=self._rows))]))
        return joined

    def lacks(self, field: Field, *, may_be_a_copy: bool = True) -> np.ndarray:
        """Return the rows in which the field has a text that the example lacks.

        A column such as `text` often holds the whole conversation, written with some template. That is a copy.
        """
        data, lacking = Ragged.from_strings(field.values.cast(TEXT)), []
        for row, places in groups_of(field.rows).items():
            example = _squeezed(b"".join(piece[row].tobytes() for piece in self._joined))
            texts = (_squeezed(data[place].tobytes()) for place in places)
            new = next((text for text in texts if text not in example), None)
            if new is not None and not (may_be_a_copy and 4 * len(new) > len(example) and self._is_copy(row, new)):
                lacking.append(row)
        return np.array(lacking, np.int64)

    def _is_copy(self, row: int, squeezed: bytes) -> bool:
        texts = []
        for piece in self._pieces:
            start, stop = np.searchsorted(piece.rows, [row, row + 1])
            for field in fields_of_column(piece.path, piece.values[start:stop], piece.rows[start:stop]):
                if is_string(field.values.type) and field.key not in STRUCTURE:
                    texts += [_squeezed(text.encode()) for text in field.values.to_pylist()]
        markup = len(squeezed) - sum(map(len, texts))
        return markup <= _MARKUP_BYTES * (len(texts) + 3) and bool(texts) and all(text in squeezed for text in texts)


def _texts_in(path: str, column: Any, rows: np.ndarray) -> list[Field]:
    """Return the column's fields of text. JSON stays text, since parsing agent data once more would be slow."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if is_json(values.type):
        return [Field(path, rows, values.storage.fill_null(""))]
    if isinstance(values.type, pa.ListType | pa.LargeListType):
        return _texts_in(path, values.flatten(), rows[pc.list_parent_indices(values).to_numpy()])
    texts = [field for field in fields_of_column(path, values, rows) if is_string(field.values.type)]
    return [_by_row(field) for field in texts if field.key not in STRUCTURE]


def _by_row(field: Field) -> Field:
    if (np.diff(field.rows) >= 0).all():
        return field
    order = np.argsort(field.rows, kind="stable")
    return Field(field.path, field.rows[order], field.values.take(order))


def _squeezed(text: bytes) -> bytes:
    """Remove white space and JSON's escapes of it."""
    return text.replace(b"\\n", b"").replace(b"\\t", b"").replace(b"\\r", b"").translate(None, b" \n\t\r\\")


def account(fields: Sequence[Field], example: ExampleText, notes: Notes, *, is_part: bool = False) -> dict[Holds, Any]:
    """Name the fields of one column or key in the report. Return the rows that deserve a warning, by what they hold.

    `is_part` says that its name is one for a part of an example, so that even a short value matters.
    """
    # A whole that is one of these is named as one field. The first that fits a path counts.
    wholes = dict.fromkeys(_prefixes_of_messages(fields), Holds.MESSAGES)
    for pattern, holds in ((_SCHEMA, Holds.TOOLS), (_CALL, Holds.CALLS)):
        wholes = wholes | {path: holds for path in _prefixes_of_functions(fields, pattern) if path not in wholes}
    found: dict[Holds, list[np.ndarray]] = {}
    for field in fields:
        whole = next((path for path in wholes if field.path.startswith(f"{path}.")), None)
        notes.mark("unused", whole or field.path, field.rows)
        if whole is None:
            findings = _findings(field, example, is_part)
        elif wholes[whole] is Holds.CALLS:  # Its words may well stand in the chat, but the call does not.
            findings = {Holds.CALLS: field.rows}
        elif is_string(field.values.type) and field.key not in STRUCTURE:
            findings = {wholes[whole]: example.lacks(field)}
        else:
            findings = {}
        for kind, rows in findings.items():
            found.setdefault(kind, []).append(rows)
    joined = {kind: np.unique(np.concatenate(found[kind])) for kind in Holds if kind in found}
    return {kind: rows for kind, rows in joined.items() if len(rows)}


def _findings(field: Field, example: ExampleText, is_part: bool) -> dict[Holds, np.ndarray]:
    kind = field.values.type
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return {Holds.MEDIA: field.rows} if field.key == "bytes" or is_part else {}
    findings = {Holds.FLAG: _rows_flagged_out(field)}
    if is_string(kind) and not _METADATA.fullmatch(field.key):
        findings[Holds.PROSE] = example.lacks(field.matching(_PROSE), may_be_a_copy=not is_part)
        findings[Holds.MEDIA] = field.matching(_MEDIA).rows
    if is_part and not pa.types.is_boolean(kind):
        rows = example.lacks(field, may_be_a_copy=False) if is_string(kind) else field.rows
        findings[Holds.PART] = np.setdiff1d(rows, np.concatenate(list(findings.values())))
    return findings


def _rows_flagged_out(field: Field) -> np.ndarray:
    """Return the rows in which the field, by its name and its value, may ask to be left out of the loss."""
    patterns = {_LEAVE_OUT: [True], _TAKE_IN: [False], _EITHER: [True, False]}
    unwanted = next((flags for pattern, flags in patterns.items() if pattern.fullmatch(field.key)), None)
    if pa.types.is_nested(field.values.type):  # A list of numbers, which may say which turns to train.
        return field.rows if _ABOUT_LOSS.search(field.key) else field.rows[:0]
    if unwanted is None:
        return field.rows[:0]
    return field.rows[rows_where(field.values, lambda value: read_flag(value) in unwanted)]


def agrees_with_training(key: str, flag: bool) -> bool:
    """Return whether a flag plainly says that nothing is wrong with its turn."""
    return bool(_TAKE_IN.fullmatch(key) if flag else _LEAVE_OUT.fullmatch(key) or _FAULT.fullmatch(key))


def _prefixes_of_messages(fields: Sequence[Field]) -> list[str]:
    speakers = [field for field in fields if field.key in ("role", "from") and "." in field.path]
    return [field.path.rpartition(".")[0] for field in speakers if len(field.matching(_ROLE).rows)]


def _prefixes_of_functions(fields: Sequence[Field], pattern: re.Pattern[str]) -> list[str]:
    """Return the paths of the objects that have a name beside the parameters or arguments that the pattern finds."""
    paths = {field.path for field in fields}
    schemas = filter(None, map(pattern.match, paths))
    return sorted({schema[1] for schema in schemas if f"{schema[1]}{schema[2] or ''}.name" in paths})


def account_for_left_out(reading: Reading, sides: Sequence[Conversations]) -> None:
    """Account for the keys that the readers of messages dropped."""
    by_path: dict[str, list[tuple[int, str, Any]]] = {}
    for item in reading.left_out:
        by_path.setdefault(item[1], []).append(item)
    example = ExampleText.of_conversations(sides, reading.rows)
    for path, items in by_path.items():
        for holds, rows in account(fields_of_values(items), example, reading.notes).items():
            label = f"the key {path!r} is filled but not read, and holds {holds.value}. {ADVICE_FOR_KEYS[holds]}"
            reading.notes.mark("noticed", label, rows)


_INTO_THE_CONTENT = 'If the model is to see it, move it to "content" or "reasoning_content"'
ADVICE_FOR_KEYS = dict.fromkeys(Holds, _INTO_THE_CONTENT) | {
    Holds.TOOLS: "If the model is to see them, move them to a column `tools`",
    Holds.CALLS: 'To train them, move them to "tool_calls"',
    Holds.MEDIA: "To train on an image, give a processor, and write it as a part of the content",
    Holds.FLAG: 'The turn is trained. To keep it out of the loss, give it "weight": 0',
}
