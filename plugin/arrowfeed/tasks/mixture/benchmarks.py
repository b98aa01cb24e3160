"""The test questions that `decontaminate` names, from files or datasets of any shape."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import is_list, is_string, values_of
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row
from arrowfeed.rows.contamination import Questions
from arrowfeed.schema.columns.first_rows import holds_messages
from arrowfeed.schema.content import questions_of
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape, shape_of
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.mixture.entries import LOADING, checked, load_entry

_QUESTIONS = ("question", "problem", "question_stem", "problem_statement", "query")
_PROMPTS = ("prompt", "instruction", "input", "turns", "ctx", "goal", "sentence")
_SPLITS = ("test", "validation", "train")


class Benchmarks:
    def __init__(self, given: Sequence[Any]) -> None:
        self._datasets, self._names, self._texts = [], [], []
        for number, each in enumerate(given, 1):
            entry = checked(each, LOADING, where := f"entry {number} of `decontaminate`")
            dataset, name = load_entry(entry, "error", usual=_SPLITS), entry["path"]
            if not isinstance(dataset, Dataset):
                raise ValueError(f"There is a stream in {where}. Load the benchmark whole.")
            self._names.append(name if isinstance(name, str) else where)
            self._datasets.append(dataset)
            self._texts.append(_questions(dataset, self._names[-1], is_chosen="columns" in entry))
        self.key = key_of([table_key(pa.table([texts], ["question"])) for texts in self._texts])

    @cached_property
    def questions(self) -> Questions:
        return Questions(self._texts)

    def locate(self, question: int) -> str:
        firsts = offsets_of(np.array(list(map(len, self._texts))))
        owner = int(np.searchsorted(firsts, question, side="right")) - 1
        place = locate_row(self._datasets[owner], question - firsts[owner])
        return f"{self._names[owner]} {place}" if place.startswith("row ") else place


def _questions(dataset: Dataset, name: str, *, is_chosen: bool) -> pa.LargeStringArray:
    """`is_chosen` says that the user has named the columns."""
    table = DatasetRows(dataset).read(0, len(dataset))
    texts = _named(table, _QUESTIONS) if not is_chosen else None
    texts = _by_shape(table) if texts is None else texts
    texts = _named(table, _PROMPTS) if texts is None and not is_chosen else texts
    strings = [field.name for field in table.schema if is_chosen or is_string(field.type)]
    if texts is None and (is_chosen or len(strings) == 1):
        texts = pc.binary_join_element_wise(*map(partial(_texts_in, table), strings), pa.scalar("\n", TEXT))
    if texts is None or not (filled := np.count_nonzero(pc.binary_length(texts))):
        raise DataError(
            f"No test questions were found in {name}, whose columns are {table.column_names}. Name the column that "
            f"holds them, as in decontaminate: [{{path: {name}, columns: [COLUMN]}}]."
        )
    if filled < len(texts):
        warnings.warn(f"{len(texts) - filled:,} of the {len(texts):,} rows of {name} have no question.", stacklevel=2)
    return texts


def _named(table: pa.Table, words: Sequence[str]) -> pa.LargeStringArray | None:
    names = [name for word in words for name in table.column_names if name.strip().lower() == word]
    return _texts_in(table, names[0]) if names else None


def _by_shape(table: pa.Table) -> pa.LargeStringArray | None:
    for detect in (detect_shape, partial(detect_preferences, method="dpo")):
        with suppress(DataError):
            shape: Any = detect(table[:16], ShapeSettings())
            return questions_of(shape.read(table, Notes())).fill_null("")
    return None


def _texts_in(table: pa.Table, name: str) -> pa.LargeStringArray:
    """Of a conversation or a list of turns, the first."""
    if holds_messages(table, name):
        return questions_of(shape_of(table, {"messages": name}, ShapeSettings()).read(table, Notes()))
    values = values_of(table[name])
    values = [value[0] if value else None for value in values] if is_list(table[name].type) else values
    return pa.array([value if isinstance(value, str) else "" for value in values], TEXT)
