"""The same rows in each form in which they reach a shape."""

import json

import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.tables import table_from_rows
from arrowfeed.engine.load import load_data

EXACT_FORMS = ("jsonl", "json", "stream")
ARROW_FORMS = ("dataset", "parquet", "sliced", "chunked", "large")
"""Arrow infers one type per column for these, and pads objects with each other's keys."""
FORMS = EXACT_FORMS + ARROW_FORMS


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def table_in(form, rows, folder):
    if form == "stream":
        return table_from_rows(rows)
    if form == "jsonl":
        return load_data(write_jsonl(folder / "rows.jsonl", rows)).data.table
    if form == "json":
        (folder / "rows.json").write_text(json.dumps(rows, indent=1))
        return load_data(folder / "rows.json").data.table
    columns = {key: [row.get(key) for row in rows] for row in rows for key in row}
    if form == "sliced":
        return pa.table({key: [values[-1], *values, values[0]] for key, values in columns.items()})[1:-1]
    table = Dataset.from_dict(columns).data.table
    if form == "parquet":
        Dataset(table, fingerprint="rows").to_parquet(folder / "rows.parquet")
        return load_data(folder / "rows.parquet").data.table
    if form == "chunked":
        return pa.concat_tables([table[:0], *(table[row : row + 1] for row in range(len(table)))])
    if form == "large":
        return table.cast(pa.schema({field.name: _large(field.type) for field in table.schema}))
    return table


def _large(type):
    if pa.types.is_list(type):
        return pa.large_list(_large(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct({field.name: _large(field.type) for field in type})
    return pa.large_string() if type == pa.string() else type
