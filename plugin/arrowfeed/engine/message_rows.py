"""A Dataset with one message in each row, as a Dataset with one chat in each row.

The chats are written to the store a shard at a time, each with the file and line of its first message.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features

from arrowfeed.core.errors import DataError, printable
from arrowfeed.core.tables import owners_of, plain, values_of
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.keys import key_of
from arrowfeed.engine.load import sent_to_the_cluster, store_tables, traced_table
from arrowfeed.engine.stage import Stage
from arrowfeed.io.dataset_rows import DatasetRows, cut
from arrowfeed.io.features import exact_features
from arrowfeed.io.origins import PLACE, Contents, InputFile, locate_row, places_of_rows, skipped_lines
from arrowfeed.schema.columns.first_rows import ROWS_LOOKED_AT, folded
from arrowfeed.schema.columns.logs import MessageColumns, message_columns
from arrowfeed.schema.message_rows import ChatPlan, ChatPlanner
from arrowfeed.schema.turns import FAULT
from arrowfeed.schema.values import is_filled

_SHARD_BYTES = 16 * 2**20
_SKIPPED_LINE = re.compile(r"(.*?) (?:line|row) (\d+): ")
# These names are `folded`. Any other column is a key of the message.
_ABOUT_THE_CHAT = frozenset(
    {"system", "systemprompt", "systeminstruction", "instructions", "tools", "functions", "toolconfig", "documents"}
    | {"chattemplatekwargs", "enablethinking", "split", "ktotag"}
)


def as_chats(
    data: Any, executor: Executor, mapping: Mapping[str, str] | None, text_field: str = "text", kept: Sequence[str] = ()
) -> Any:
    """Return the chats of a Dataset that has one message in each row, and any other data as it is."""
    if not isinstance(data, Dataset) or data.format["type"] == "custom" or not len(data):
        return data
    rows = DatasetRows(data)
    columns = message_columns(rows.read(0, min(len(data), ROWS_LOOKED_AT)), mapping, text_field)
    if columns is None or not columns.has_known_roles:
        return data

    places = places_of_rows(data)
    planner = ChatPlanner(rows, columns, places.owners, places.lines.astype(np.int64), partial(locate_row, data))
    plan = planner.plan(_unreadable_lines(data, places.files))
    named = {*(mapping or {}).values(), *kept}
    shared = [name for name in rows.columns if folded(name) in _ABOUT_THE_CHAT or name in named]
    firsts = plan.rows[plan.offsets[:-1]]
    sizes = np.add.reduceat(rows.sizes(0, len(data), plan.rows), plan.offsets[:-1])

    def table_of(start: int, stop: int) -> pa.Table:
        table = _chats(rows, plan, range(start, stop), columns, shared)
        return table.append_column(PLACE, pa.array(places.lines[firsts[start:stop]], pa.int64()))

    reads = [partial(table_of, *bounds) for bounds in cut(sizes, _SHARD_BYTES)]
    entries = store_tables(replace(executor, kind="threads"), Stage("loaded", {}), reads)
    runs = [(places.files[owner], len(list(run))) for owner, run in groupby(places.owners[firsts].tolist())]
    files = [(file.name, f"chat at {file.unit}", count) for file, count in runs]
    versions = {file.name: (file.path, file.version) for file in places.files}
    table = traced_table(entries, Contents(files, skipped_lines(data), versions))
    features = exact_features(Features.from_arrow_schema(table.schema))
    info = DatasetInfo(features=features, download_checksums=data.info.download_checksums)
    chats = Dataset(table, info, fingerprint=key_of([entry.name for entry in entries])[:16])
    return sent_to_the_cluster(chats, executor)


def _unreadable_lines(data: Dataset, files: Sequence[InputFile]) -> list[tuple[int, int]]:
    """Return the number of the file, and of the line, for each line that was skipped in one of these files."""
    numbers = {printable(file.name): number for number, file in enumerate(files)}
    places = filter(None, map(_SKIPPED_LINE.match, skipped_lines(data)))
    return [(numbers[place[1]], int(place[2])) for place in places if place[1] in numbers]


def _chats(rows: DatasetRows, plan: ChatPlan, own: range, columns: MessageColumns, shared: list[str]) -> pa.Table:
    """Return a row for each of these chats of the plan."""
    offsets = plan.offsets[own.start : own.stop + 1]
    positions = plan.rows[offsets[0] : offsets[-1]]
    table, offsets = rows.take(positions), offsets - offsets[0]
    fields = {name: plain(table[name]) for name in table.column_names if name not in (*plan.used, *shared)}
    if columns.speaker and plan.speakers is not None:
        fields[columns.speaker] = plan.speakers.take(positions)
    if plan.faults:
        faults = ["\n".join(plan.faults[chat]) if chat in plan.faults else None for chat in own]
        fields[FAULT] = pa.array(faults, pa.string()).take(owners_of(np.diff(offsets)))
    messages = pa.StructArray.from_arrays(fields.values(), [columns.keys.get(name, name) for name in fields])
    chats = {}
    for name in shared:
        column = plain(table[name])
        chosen = _filled_rows(column, name, offsets, lambda at: locate_row(rows.dataset, positions[at]))
        chats[name] = column.take(chosen)
    return pa.table(chats | {"messages": pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), messages)})


def _filled_rows(column: pa.Array, name: str, offsets: np.ndarray, locate: Callable[[int], str]) -> list[int]:
    """Return for each chat a row that has its value, which may stand in one of its rows or in all."""
    values, chosen = values_of(column), []
    for start, stop in pairwise(offsets.tolist()):
        filled = [at for at in range(start, stop) if is_filled(values[at])] or [start]
        for at in filled:
            if values[at] != values[filled[0]]:
                raise DataError(
                    f"{locate(at)}: the data has one message in each row, and {name!r} changes within this chat. "
                    "Give all its rows one value."
                )
        chosen.append(filled[0])
    return chosen
