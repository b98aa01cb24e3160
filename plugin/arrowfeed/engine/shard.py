"""One shard through a job: cut into chunks, converted on threads, assembled."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Fault, Notes
from arrowfeed.core.parallel import map_in_threads
from arrowfeed.engine.job import Job, Run
from arrowfeed.io.dataset_rows import cut, row_sizes

CHUNK_BYTES = 2 * 2**20
SOURCE_ROW = "__source_row__"
"""A column that a job may add in `convert`. By `assemble` it counts from the shard's start, not the chunk's."""

Locate = Callable[[int], str]
"""Says where a row of the shard came from."""


def run_shard(
    table: pa.Table,
    job: Job,
    run: Run,
    notes: Notes,
    locate: Locate | None,
    on_rows: Callable[[int], None] = lambda rows: None,
) -> Iterator[pa.Table]:
    """Yield the prepared rows. Afterwards `notes` holds the counts, and the faults of the rows that were skipped.

    Without `locate`, every bad row is skipped.
    """

    def convert(bounds: tuple[int, int]) -> tuple[pa.Table, Notes]:
        chunk_notes = Notes()
        return job.convert(table.slice(bounds[0], bounds[1] - bounds[0]), chunk_notes), chunk_notes

    chunks = cut(row_sizes(table), CHUNK_BYTES)
    results = map_in_threads(convert, chunks, run.threads if len(chunks) > 1 else 1)
    converted = []
    for (start, stop), (rows, chunk_notes) in zip(chunks, results, strict=True):
        notes.add_counts(chunk_notes.counts)
        for row, fault in sorted(chunk_notes.faults.items()):
            if locate is not None and (run.on_bad_row == "error" or not fault.skippable):
                raise DataError(describe(locate(start + row), offering_to_skip(fault)))
            notes.faults[start + row] = fault
        converted.append(_renumbered(rows, start))
        on_rows(stop - start)
    notes.count("totals", "rows_in", len(table))
    notes.dropped("bad row", len(notes.faults))
    for rows in job.assemble(pa.concat_tables(converted), notes):
        notes.count("totals", "rows_out", len(rows))
        yield rows


def describe(where: str, fault: Fault) -> str:
    column = f", column {fault.column!r}" if fault.column else ""
    return f"{where}{column}: {fault.cause}. {fault.fix[:1].upper()}{fault.fix[1:]}."


def offering_to_skip(fault: Fault) -> Fault:
    return (
        replace(fault, fix=f'{fault.fix}. To leave such rows out, set on_bad_row="skip"') if fault.skippable else fault
    )


def _renumbered(rows: pa.Table, start: int) -> pa.Table:
    if SOURCE_ROW not in rows.column_names:
        return rows
    numbers = rows[SOURCE_ROW].to_numpy() + np.int64(start)
    return rows.set_column(rows.column_names.index(SOURCE_ROW), SOURCE_ROW, pa.array(numbers))
