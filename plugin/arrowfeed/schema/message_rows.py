"""Which rows of a table with one message in each row make up each chat, and in what order.

Only the columns that name and number the messages are read for this. Where they leave the chats in doubt, the
table is refused, because a wrong guess would train answers to other chats' questions.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import is_json, is_string, is_valid, plain, rows_from_table
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.schema.columns.first_rows import folded
from arrowfeed.schema.columns.logs import MessageColumns

# These names are `folded`.
_COUNTER = re.compile(
    r"(turn|step|message|msg|utterance)?(index|idx|number|num|no|order|seq|sequence|position)|(turn|step)(id)?"
)
_TIME = re.compile(r"timestamp|time|ts|created(at)?|sentat|createtime")
_PARENT = re.compile(r"parent(message)?(id|uuid)")

_ADD_IDS = "Add a column conversation_id that says which chat each row belongs to."
_LONG_CHAT = 200
_EARLIEST_TIME = 10**8  # A smaller number is rather a duration.
_SHORTEST_UNIQUE_ID = 12
_BYTES_AT_ONCE = 4 * 2**20


@dataclass(frozen=True)
class ChatPlan:
    rows: np.ndarray
    """The table's rows, chat after chat."""
    offsets: np.ndarray
    """Where each chat starts in `rows`, and where the last one ends."""
    used: tuple[str, ...]
    """The columns that gave the order, and have nothing else to say."""


class ChatPlanner:
    """`files` numbers each row's file, and `locate` says where a row is."""

    def __init__(
        self, rows: DatasetRows, columns: MessageColumns, files: np.ndarray, locate: Callable[[int], str]
    ) -> None:
        self._rows, self._columns, self._files, self._locate = rows, columns, files, locate

    def plan(self) -> ChatPlan:
        chats = self._chat_numbers()
        if not self._columns.ids:
            self._check_that_each_file_is_one_chat(chats)
        for name in self._named(_PARENT):
            self._check_for_branches(chats, name)
        counters = self._numbers_in(_COUNTER)
        times = {name: numbers for name, numbers in self._numbers_in(_TIME).items() if numbers.min() >= _EARLIEST_TIME}
        if not (counters or times) and (unsorted := self._named(_COUNTER) + self._named(_TIME)):
            warn(
                f"The data has one message in each row, and {unsorted[0]!r} does not give a number or an ISO time for "
                "each. The messages are taken in the order of the rows."
            )
        for name, numbers in counters.items():
            self._check_counter(chats, name, numbers)
        order = np.lexsort([*reversed([*counters.values(), *times.values()]), chats])
        return ChatPlan(order, offsets_of(np.bincount(chats)), (*counters, *times))

    def _chat_numbers(self) -> np.ndarray:
        """Number the chats in the order of their first rows."""
        keys, has_id = [], np.zeros(len(self._rows), bool)
        for name in self._columns.ids:
            keys.append(_codes(self._column(name)))
            has_id |= keys[-1] >= 0
        if len(lost := np.flatnonzero(~has_id & np.isin(self._files, self._files[has_id]))):
            name = self._columns.ids[0]
            raise DataError(f"{self._locate(lost[0])}: the message has no {name!r}, as others do. Fill it in.")
        keys.append(np.where(has_id & ~self._ids_restart(keys), -1, self._files))
        _, firsts, numbers = np.unique(np.stack(keys, axis=1), axis=0, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(firsts))[numbers.ravel()]

    def _ids_restart(self, keys: list[np.ndarray]) -> np.bool_:
        """Whether each file numbers its own chats. Otherwise the files are shards, and a chat may span two."""
        _, firsts = np.unique(self._files, return_index=True)
        if not keys or len(np.unique(np.stack(keys, axis=1)[firsts], axis=0)) == len(firsts):
            return np.False_
        first_id = self._column(self._columns.ids[0])[0].as_py()
        return np.bool_(len(str(first_id)) < _SHORTEST_UNIQUE_ID)

    def _check_that_each_file_is_one_chat(self, chats: np.ndarray) -> None:
        roles = self._roles
        _, firsts, lengths = np.unique(chats, return_index=True, return_counts=True)
        opens_again = (roles[1:] == "system") & (roles[:-1] == "assistant") & (chats[1:] == chats[:-1])
        if len(again := np.flatnonzero(opens_again & (roles[firsts] == "system")[chats[1:]])):
            raise DataError(
                f"{self._locate(again[0] + 1)}: the data has one message in each row, and another chat seems to start "
                f"with this system message. {_ADD_IDS}"
            )
        for name in self._rows.columns:
            if name not in self._columns.keys and self._divides_into_chats(name, chats):
                raise DataError(
                    f"The data has one message in each row, and the column {name!r} may tell its chats apart. If it "
                    "does, rename it to conversation_id. If each file is one chat, remove it."
                )
        if lengths.max() > _LONG_CHAT:
            first = firsts[lengths.argmax()]
            warn(
                f"The {lengths.max()} rows from {self._locate(first)} on have one message each, and are read as one "
                "chat. If they are several, add a column conversation_id. If they are plain texts, name their column "
                'under "text" in dataset_columns.'
            )

    def _divides_into_chats(self, name: str, chats: np.ndarray) -> bool:
        """Whether it has several values in one file, each on both a question and an answer."""
        column = self._column(name)
        is_order = folded(name).startswith(("turn", "step")) or _TIME.fullmatch(folded(name))
        if is_order or column.null_count or not (is_string(column.type) or pa.types.is_integer(column.type)):
            return False
        codes = _codes(column)
        _, groups = np.unique(chats * (codes.max() + 1) + codes, return_inverse=True)
        asked, answered = (np.bincount(groups, self._roles == role) > 0 for role in ("user", "assistant"))
        return len(asked) > chats.max() + 1 and 2 * int(np.count_nonzero(asked & answered)) > len(asked)

    def _check_for_branches(self, chats: np.ndarray, name: str) -> None:
        parents = _codes(self._column(name))
        if len(repeats := _repeats(chats, parents)) and len(repeats := repeats[parents[repeats] >= 0]):
            raise DataError(
                f"{self._locate(repeats[0])}: the data has one message in each row, and this one has the same {name!r} "
                "as another, so its chat has branches. Keep one branch, or write each as a chat of its own."
            )

    def _check_counter(self, chats: np.ndarray, name: str, numbers: np.ndarray) -> None:
        """A question and its answer may share a number, but then only their order in the table tells which is first."""
        order = np.argsort(chats, kind="stable")
        falls = order[1:][(np.diff(numbers[order]) < 0) & (np.diff(chats[order]) == 0)]
        if len(falls := falls[np.isin(chats[falls], chats[_repeats(chats, numbers)])]):
            raise DataError(
                f"{self._locate(falls[0])}: the data has one message in each row, and {name!r} starts again here. "
                "Give each chat a conversation_id of its own, and keep its rows in order."
            )

    def _numbers_in(self, pattern: re.Pattern[str]) -> dict[str, np.ndarray]:
        """Return the columns of such a name by which all rows can be sorted."""
        found = {name: _as_numbers(self._column(name)) for name in self._named(pattern)}
        return {name: numbers for name, numbers in found.items() if numbers is not None}

    def _named(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self._rows.columns if pattern.fullmatch(folded(name))]

    def _column(self, name: str) -> pa.Array:
        return plain(DatasetRows(self._rows.dataset, [name]).read(0, len(self._rows))[name])

    @cached_property
    def _roles(self) -> np.ndarray:
        tables = (self._rows.read(*bounds) for bounds in self._rows.cut(_BYTES_AT_ONCE, 1))
        return np.array([self._columns.role_in(row) for table in tables for row in rows_from_table(table)], object)


def _codes(column: pa.Array) -> np.ndarray:
    """Return a number for each distinct value, and -1 for null."""
    column = column.storage if is_json(column.type) else column
    if pa.types.is_null(column.type) or pa.types.is_nested(column.type):
        return np.full(len(column), -1)
    return column.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)


def _repeats(chats: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the rows whose value an earlier row of the same chat has too."""
    order = np.lexsort([values, chats])
    return np.sort(order[1:][(np.diff(chats[order]) == 0) & (np.diff(values[order]) == 0)])


def _as_numbers(column: pa.Array) -> np.ndarray | None:
    """A CSV has numbers and times as text."""
    column = column.storage if is_json(column.type) else column
    if not is_valid(column).all():
        return None
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.int64()).to_numpy()
    for steps in (
        [pa.int64()],
        [pa.float64()],
        [pa.timestamp("ns", "UTC"), pa.int64()],
        [pa.timestamp("ns"), pa.int64()],
    ):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            numbers = reduce(pa.Array.cast, steps, column).to_numpy()
            return numbers if np.isfinite(numbers).all() else None
    return None
