"""The test questions that `decontaminate` names, from files or datasets of any shape."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import is_string, values_of
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.load import load_data
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row, rows_by_file
from arrowfeed.planning.entries import LOADING, checked_entry, load_entry
from arrowfeed.rows.contamination import Questions
from arrowfeed.schema.columns.first_rows import holds_messages
from arrowfeed.schema.content import questions_of
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape, shape_of
from arrowfeed.schema.values import TEXT

_QUESTIONS = ("question", "problem", "question_stem", "problem_statement", "query")
_PROMPTS = ("prompt", "instruction", "input", "turns", "ctx", "goal", "sentence")
_WITH_OPTIONS = r"(?s)^(?P<stem>.*?)(?:\n\W*(?:Options|Choices)\W*)?\s\(?[Aa][.):]\s.*\s\(?[Bb][.):]\s"
_SPLITS = ("test", "validation", "train")


class Benchmarks:
    def __init__(self, given: Sequence[Any]) -> None:
        self._texts: list[pa.LargeStringArray] = []
        self._places: list[tuple[str, Dataset, int]] = []
        """For each run of texts, the benchmark's name, its rows and the row at which the run starts."""
        for number, each in enumerate(given, 1):
            entry = checked_entry(each, LOADING, where := f"entry {number} of `decontaminate`")
            dataset = load_entry(entry, load_data, usual=_SPLITS)
            if not isinstance(dataset, Dataset):
                raise ValueError(f"There is a stream in {where}. Load the benchmark whole.")
            name = entry["path"] if isinstance(entry["path"], str) else where
            for file, rows in rows_by_file(dataset) or [(name, range(len(dataset)))]:
                table = DatasetRows(dataset).read(rows.start, rows.stop)
                found = _questions(table, file, is_chosen="columns" in entry)
                found += [stems for stems in map(_stems, found) if any(pc.binary_length(stems).to_numpy())]
                self._texts += found
                self._places += [(name, dataset, rows.start)] * len(found)
        self.key = key_of([table_key(pa.table([texts], ["question"])) for texts in self._texts])

    @cached_property
    def questions(self) -> Questions:
        return Questions(self._texts)

    def locate(self, question: int) -> str:
        firsts = offsets_of(np.array(list(map(len, self._texts))))
        owner = int(np.searchsorted(firsts, question, side="right")) - 1
        name, dataset, first = self._places[owner]
        place = locate_row(dataset, first + question - firsts[owner])
        return f"{name} {place}" if place.startswith("row ") else place


def _questions(table: pa.Table, name: str, *, is_chosen: bool) -> list[pa.LargeStringArray]:
    """`is_chosen` says that the user has named the columns, each of which then holds questions."""
    table = table.select([name for name in table.column_names if table[name].null_count < len(table)])
    if is_chosen:
        found = [_texts_in(table, column) for column in table.column_names]
    else:
        strings = [field.name for field in table.schema if is_string(field.type)]
        found = _named(table, _QUESTIONS) or _by_shape(table) or _named(table, _PROMPTS)
        if not found and len(strings) == 1:
            found = [_texts_in(table, strings[0])]
            warn(
                f"{name} has no filled column such as `question`, so its only text, {strings[0]!r}, is taken for the "
                f"test questions. If that is right, say so with `columns: [{strings[0]}]` in its entry."
            )
    if not (filled := np.count_nonzero(sum(pc.binary_length(texts).to_numpy() for texts in found))):
        raise DataError(
            f"No test questions were found in {name}, whose columns are {table.column_names}. Name the column that "
            f"holds them, as in decontaminate: [{{path: {name}, columns: [COLUMN]}}]."
        )
    if filled < len(table):
        warn(f"{len(table) - filled:,} of the {len(table):,} rows of {name} have no question.")
    return found


def _stems(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    """What stands before a question's options, which are often left out or written in another way."""
    return pc.struct_field(pc.extract_regex(texts, _WITH_OPTIONS), "stem").fill_null("")


def _named(table: pa.Table, words: Sequence[str]) -> list[pa.LargeStringArray]:
    names = [name for word in words for name in table.column_names if name.strip().lower() == word]
    return [_texts_in(table, name) for name in names[:1]]


def _by_shape(table: pa.Table) -> list[pa.LargeStringArray]:
    for detect in (detect_shape, partial(detect_preferences, method="dpo")):
        with suppress(DataError):
            shape: Any = detect(table[:16], ShapeSettings())
            return [questions_of(shape.read(table, Notes())).fill_null("")]
    return []


def _texts_in(table: pa.Table, name: str) -> pa.LargeStringArray:
    if holds_messages(table, name):
        return questions_of(shape_of(table, {"messages": name}, ShapeSettings()).read(table, Notes()))
    return pa.array(map(_text_of, values_of(table[name])), TEXT)


def _text_of(value: Any) -> str:
    """Of a list of turns the first, and of an object the longest text."""
    if isinstance(value, dict):
        return max((each for each in value.values() if isinstance(each, str)), key=len, default="")
    if isinstance(value, list):
        return _text_of(value[0]) if value else ""
    return value if isinstance(value, str) else ""
