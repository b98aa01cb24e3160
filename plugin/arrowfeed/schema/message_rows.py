"""Which rows of a table with one message in each row make up each chat, and in what order.

Only the columns that name and number the messages are read for this. Where they leave the chats in doubt, the
table is refused, because a wrong guess would train answers to other chats' questions. A doubt about one chat makes
it a bad row.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import distinct_values, is_json, is_string, is_valid, plain, rows_from_table, values_of
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.schema.columns.first_rows import folded, role_of
from arrowfeed.schema.columns.logs import MessageColumns, plain_speakers
from arrowfeed.schema.message_order import beside_gaps, depths, directions, order_with_ties, ranks_of, repeats

# These names are `folded`.
_COUNTER = re.compile(
    r"(turn|step|message|msg|utterance)?(index|idx|number|num|no|order|seq|sequence|position)|(turn|step)(id)?"
)
_TIME = re.compile(r"timestamp|time|ts|created(at)?|sentat|createtime")
_PARENT = re.compile(r"parent(message|msg)?(id|uuid)")
_OWN_ID = re.compile(r"(message|msg)?(id|uuid)")
_OWNER = re.compile(r"(user|customer|client|account|tenant|owner|workspace|project|dataset)(id|uuid|name)?")

_ADD_IDS = "Add a column conversation_id that says which chat each row belongs to."
_SPARE_IDS = ("conversation_id", "session_id", "thread_id")
_LONG_CHAT = 200
_EARLIEST_TIME = 10**8  # A smaller number is rather a duration.
_SHORTEST_UNIQUE_ID = 12
_BYTES_AT_ONCE = 4 * 2**20
_ROLE = "U10"  # Only the usual roles are told apart.


@dataclass(frozen=True)
class ChatPlan:
    rows: np.ndarray
    """The table's rows, chat after chat."""
    offsets: np.ndarray
    """Where each chat starts in `rows`, and where the last one ends."""
    used: tuple[str, ...]
    """The columns that gave the chats and their order, and have nothing else to say."""
    speakers: pa.Array | None
    """The column of speakers, if some are renamed to their roles."""
    faults: dict[int, tuple[str, str]]
    """The cause and the fix for each chat that cannot be trained."""


class ChatPlanner:
    """`files` numbers each row's file, `lines` has its place there, and `locate` says both in words."""

    def __init__(
        self,
        rows: DatasetRows,
        columns: MessageColumns,
        files: np.ndarray,
        lines: np.ndarray,
        locate: Callable[[int], str],
    ) -> None:
        self._rows, self._columns, self._files, self._lines, self._locate = rows, columns, files, lines, locate
        self._used = list(columns.ids)
        self._faults: dict[int, tuple[str, str]] = {}

    def plan(self, unreadable: Sequence[tuple[int, int]]) -> ChatPlan:
        """`unreadable` has the file and the number of each line that was skipped."""
        chats, lacks_id = self._chat_numbers()
        if self._columns.ids:
            self._check_that_ids_are_unique(chats)
        else:
            self._check_that_each_file_is_one_chat(chats)
        if lacks_id.any():
            self._reject(chats[lacks_id], f"the message has no {self._columns.ids[0]!r}, as others do", "fill it in")
        order = self._order(chats)
        if unreadable or lacks_id.any():
            self._reject_beside_lost_messages(chats, order[~lacks_id[order]], np.flatnonzero(lacks_id), unreadable)
        return ChatPlan(order, offsets_of(np.bincount(chats)), tuple(self._used), self._speakers, self._faults)

    def _reject(self, chats: np.ndarray, cause: str, fix: str) -> None:
        for chat in np.unique(chats).tolist():
            self._faults.setdefault(chat, (cause, fix))

    def _chat_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Number the chats in the order of their first rows. A row that lacks the id that others have stands alone."""
        keys = [_codes(_as_texts(self._column(name))) for name in self._columns.ids]
        has_id = np.any([np.zeros(len(self._rows), bool), *(key >= 0 for key in keys)], axis=0)
        lacks_id = ~has_id & np.isin(self._files, self._files[has_id])
        # Files that start with the same short id number their own chats. Others are shards, and a chat may span two.
        are_shards = bool(keys) and not (self._ids_are_short and _start_alike(ranks_of(keys), self._files))
        keys += [np.where(has_id & are_shards, -1, self._files), np.cumsum(lacks_id) * lacks_id]
        _, firsts, numbers = np.unique(ranks_of(keys), return_index=True, return_inverse=True)
        return np.argsort(np.argsort(firsts))[numbers], lacks_id

    @cached_property
    def _ids_are_short(self) -> bool:
        first = self._column(self._columns.ids[0]).drop_null()[:1].to_pylist()
        return all(len(str(each)) < _SHORTEST_UNIQUE_ID for each in first)

    def _check_that_ids_are_unique(self, chats: np.ndarray) -> None:
        """Short ids may be counted anew for each user, or for each of the tables that were joined to make this one."""
        for name in self._rows.columns if self._ids_are_short else ():
            if name not in (*self._columns.keys, *self._columns.ids) and self._has_own_ids(name, chats):
                spare = next((each for each in _SPARE_IDS if each not in self._rows.columns), "episode_id")
                raise DataError(
                    f"The data has one message in each row, and one {self._columns.ids[0]!r} occurs with several "
                    f"values of {name!r}. If those are different chats, rename {name!r} to {spare}. If not, remove it."
                )

    def _has_own_ids(self, name: str, chats: np.ndarray) -> bool:
        is_owner, head = _OWNER.fullmatch(folded(name)), plain(self._rows.read(0, min(2, len(chats)))[name])
        if not _may_be_key(head) or not (is_owner or head[0] == head[-1]):  # So a column of texts is not read.
            return False
        codes = _codes(self._column(name))
        if is_owner:
            asked = (self._roles == "user") & (codes >= 0)
            return len(repeats(chats[asked], codes[asked])) < len(repeats(chats[asked], chats[asked]))
        is_in_blocks = (np.diff(codes) >= 0).all() and len(np.unique(ranks_of([codes, chats]))) > codes.max() + 1
        return bool(is_in_blocks) and _start_alike(chats, codes) and self._divides_into_chats(name, chats)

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
        """Return whether it has several values in one file, each on both a question and an answer."""
        column = self._column(name)
        is_order = folded(name).startswith(("turn", "step")) or _TIME.fullmatch(folded(name))
        if is_order or column.null_count or not _may_be_key(column):
            return False
        codes = _codes(column)
        _, groups = np.unique(chats * (codes.max() + 1) + codes, return_inverse=True)
        asked, answered = (np.bincount(groups, self._roles == role) > 0 for role in ("user", "assistant"))
        return len(asked) > chats.max() + 1 and 2 * int(np.count_nonzero(asked & answered)) > len(asked)

    def _order(self, chats: np.ndarray) -> np.ndarray:
        """A whole chain of parents decides. Otherwise all the columns that give an order must give the same."""
        keys, parents = self._sort_keys(chats), self._parents(chats)
        ranks = ranks_of(list(keys.values())) if keys else np.arange(len(chats))
        depth = depths(parents)
        is_chained = (np.bincount(chats, parents < 0) == 1) & (np.bincount(chats, depth < 0) == 0)
        ranks = np.where(is_chained[chats], depth, ranks)
        order = np.lexsort([ranks, chats])
        for numbers in list(keys.values())[1:]:
            cause = f"the columns {list(keys)} give different orders"
            falls = directions(chats, numbers, order)[1] & ~is_chained
            self._reject(np.flatnonzero(falls), cause, "remove the column that does not order the messages")
        if len(repeats(chats, ranks)):
            order, is_unsure = order_with_ties(chats, ranks, self._roles)
            cause = f"some messages have the same {list(keys)[-1]!r}, and their order is in doubt"
            self._reject(np.flatnonzero(is_unsure), cause, "add a column `seq` that numbers each chat's messages")
        is_misplaced = (parents[order] >= 0) & (parents[order] != np.append(-1, order[:-1]))
        cause = "a message does not follow its parent, and the parents do not form one chain"
        self._reject(chats[order[is_misplaced]], cause, "give each message but the first the one before it as parent")
        return order

    def _sort_keys(self, chats: np.ndarray) -> dict[str, np.ndarray]:
        counters = self._numbers_in(_COUNTER)
        times = {name: numbers for name, numbers in self._numbers_in(_TIME).items() if numbers.min() >= _EARLIEST_TIME}
        if not (counters or times) and (unsorted := self._named(_COUNTER) + self._named(_TIME)):
            warn(
                f"The data has one message in each row, and {unsorted[0]!r} does not give a number or an ISO time for "
                "each. The messages are taken in the order of the rows."
            )
        for name, numbers in counters.items():
            self._check_counter(chats, name, numbers)
        self._used += [*counters, *times]
        return counters | times

    def _check_counter(self, chats: np.ndarray, name: str, numbers: np.ndarray) -> None:
        """A question and its answer may share a number, but then the chat's rows must be sorted by it."""
        order = np.argsort(chats, kind="stable")
        falls = order[1:][(np.diff(numbers[order]) < 0) & (np.diff(chats[order]) == 0)]
        also_rises = directions(chats, numbers, order)[0][chats[falls]]
        if len(falls := falls[also_rises & np.isin(chats[falls], chats[repeats(chats, numbers)])]):
            raise DataError(
                f"{self._locate(falls[0])}: the data has one message in each row, and {name!r} starts again here. "
                "Give each chat a conversation_id of its own, and keep its rows in order."
            )

    def _parents(self, chats: np.ndarray) -> np.ndarray:
        """Return the row of each message's parent, or -1."""
        for name in self._named(_PARENT):
            wanted = _as_texts(self._column(name))
            codes = _codes(wanted)
            if len(twins := repeats(chats, codes)) and len(twins := twins[codes[twins] >= 0]):
                raise DataError(
                    f"{self._locate(twins[0])}: the data has one message in each row, and this one has the same "
                    f"{name!r} as another, so its chat has branches. Keep one branch, or write each as its own chat."
                )
            for own in self._named(_OWN_ID):
                parents = _rows_with(chats, _as_texts(self._column(own)), wanted)
                if (parents >= 0).any():
                    self._used += [name, own]
                    # The first message may name a root that is no message.
                    is_broken = np.bincount(chats, parents < 0) > 1
                    orphans = chats[(parents < 0) & (codes >= 0) & is_broken[chats]]
                    self._reject(orphans, f"the {name!r} of a message is not in its chat", "restore that message")
                    return parents
        return np.full(len(chats), -1)

    def _reject_beside_lost_messages(
        self, chats: np.ndarray, kept: np.ndarray, without_id: np.ndarray, unreadable: Sequence[tuple[int, int]]
    ) -> None:
        """`kept` has the other rows, in order."""
        lost_rows = zip(self._files[without_id], self._lines[without_id], strict=True)
        files, lines = np.array([*unreadable, *lost_rows], np.int64).T
        stride = max(self._lines.max(), lines.max()) + 1
        written = self._files[kept].astype(np.int64) * stride + self._lines[kept]
        # The file's number is added, so that the last message of a file is no neighbour of the next file's first.
        places = np.argsort(np.argsort(written)) + self._files[kept]
        gaps = np.searchsorted(np.sort(written), files * stride + lines) + files
        # A chat is whole as far as it goes, if what is lost after it starts with a question.
        asks = np.append(np.zeros(len(unreadable), bool), np.isin(self._roles[without_id], ("user", "system")))
        gaps, firsts = np.unique(gaps, return_index=True)
        found = beside_gaps(chats[kept], places, self._roles[kept], gaps, asks[firsts])
        for chat, gap in set(zip(chats[kept][found >= 0].tolist(), firsts[found[found >= 0]].tolist(), strict=True)):
            lost = f"the unreadable line {lines[gap]}"
            if gap >= len(unreadable):
                lost = f"the message without an id at {self._locate(without_id[gap - len(unreadable)])}"
            self._faults.setdefault(chat, (f"{lost} may belong to this chat, which then lacks it", "repair that line"))

    def _numbers_in(self, pattern: re.Pattern[str]) -> dict[str, np.ndarray]:
        """Return the columns of such a name by which all rows can be sorted."""
        found = {name: _as_numbers(self._column(name)) for name in self._named(pattern)}
        return {name: numbers for name, numbers in found.items() if numbers is not None}

    def _named(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self._rows.columns if pattern.fullmatch(folded(name))]

    def _column(self, name: str) -> pa.Array:
        return plain(DatasetRows(self._rows.dataset, [name]).read(0, len(self._rows))[name])

    @cached_property
    def _speakers(self) -> pa.Array | None:
        if self._columns.speaker is None or not is_string((column := self._column(self._columns.speaker)).type):
            return None
        distinct = column.dictionary_encode()
        names = distinct.dictionary.to_pylist()
        roles = plain_speakers(names)
        return pa.array([roles.get(name, name) for name in names]).take(distinct.indices) if roles else None

    @cached_property
    def _roles(self) -> np.ndarray:
        column = self._speakers
        if column is None and self._columns.speaker:
            column = self._column(self._columns.speaker)
        if column is not None and is_string(column.type) and not column.null_count:
            names, places = distinct_values(column)
            return np.array([role_of({"role": name}) for name in names], _ROLE)[places]
        tables = (self._rows.read(*bounds) for bounds in self._rows.cut(_BYTES_AT_ONCE, 1))
        return np.array([self._columns.role_in(row) or "" for each in tables for row in rows_from_table(each)], _ROLE)


def _may_be_key(column: pa.Array) -> bool:
    return is_string(column.type) or pa.types.is_integer(column.type)


def _start_alike(values: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether two groups of rows have the same value in their first rows."""
    _, firsts = np.unique(groups, return_index=True)
    return len(np.unique(values[firsts])) < len(firsts)


def _as_texts(ids: pa.Array) -> pa.Array:
    """pandas makes floats of a column of numbers that has a null, and a CSV has an empty text for one."""
    if not _may_be_key(ids):
        ids = pa.array([None if each is None else str(each) for each in values_of(ids)], pa.string())
    texts = pc.replace_substring_regex(ids.cast(pa.large_string()), r"^(\d+)\.0$|^nan$", r"\1")
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _rows_with(chats: np.ndarray, ids: pa.Array, wanted: pa.Array) -> np.ndarray:
    """Return for each wanted id the row of the same chat that has it, or -1."""
    codes = _codes(pa.concat_arrays([ids, wanted])).reshape(2, -1)
    own, asked = (pa.array(each * len(chats) + chats, mask=each < 0) for each in codes)
    return pc.index_in(asked, own, skip_nulls=True).fill_null(-1).to_numpy().astype(np.int64)


def _codes(column: pa.Array) -> np.ndarray:
    """Return a number for each distinct value, and -1 for null."""
    column = column.storage if is_json(column.type) else column
    if pa.types.is_null(column.type) or pa.types.is_nested(column.type):
        return np.full(len(column), -1)
    return column.dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64)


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
