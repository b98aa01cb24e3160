"""The sample check for supervised data.

Rows that needed no repair go to TRL as they are, and ids and labels must be equal. Repaired rows go in their clean
form. Where arrowfeed's labels differ from TRL's on purpose, only the ids are compared.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import pyarrow as pa

from arrowfeed.base.notes import Notes
from arrowfeed.prepare.job import Run
from arrowfeed.prepare.pipeline import prepare_sample
from arrowfeed.prepare.sft import Lengths, SFTJob
from arrowfeed.rows.labels import IGNORED
from arrowfeed.sources.clean_rows import clean_rows
from arrowfeed.sources.tables import rows_from_table
from arrowfeed.trainers.sample_check import Row, require_equal, require_no_new_columns, skipped, through_the_host

_COLUMNS = ("input_ids", "labels")
_HOST_COLUMNS = (*_COLUMNS, "seq_lengths", "completion_mask", "assistant_masks")


def check_sft(sample: pa.Table, job: SFTJob, run: Run, host: Callable[..., Any], call: dict[str, Any]) -> str:
    job = job.with_lengths(replace(job.lengths, on_too_long="truncate"))
    ours, report, usable = prepare_sample(sample, job, run)
    if not usable.any():
        return "skipped, because every sampled row is bad"
    reading = Notes()
    examples = job.shape.read(sample.filter(usable), reading)
    repaired = not job.shape.native or bool(reading.counts["repaired"])
    given = clean_rows(examples) if repaired else rows_from_table(sample.filter(usable))
    text_field = "text" if repaired else job.shape.names.get("text", call["args"].dataset_text_field)
    settings: dict[str, Any] = {"shuffle_dataset": False, "dataset_text_field": text_field}
    call = call | {"formatting_func": None}

    ids_only = (
        bool(report.repaired.keys() - reading.counts["repaired"].keys())
        or job.labeller.loss.last_turn_only
        or job.already_packed
        or any(message.get("weight") == 0 for row in given for message in _messages(row))
        or (job.lengths.packing == "wrapped" and bool(report.dropped))
    )
    if ids_only:
        ours = prepare_sample(sample, job.with_lengths(Lengths()), run)[0]
        settings |= {"assistant_only_loss": False, "max_length": None}
        call["packing"] = False
    try:
        theirs = through_the_host(host, call, given, **settings)
    except Exception as error:
        return skipped(error)
    require_no_new_columns(given, theirs, _HOST_COLUMNS)
    if ids_only:
        ends = {call["processing_class"].bos_token_id, call["processing_class"].eos_token_id}
        require_equal([_single(row, ends) for row in ours], [_single(row, ends) for row in theirs], ["input_ids"])
    elif job.lengths.packing in ("bfd", "bfd_split"):
        require_equal(documents_of(ours), [row for row in documents_of(theirs) if _has_target(row)], _COLUMNS)
    else:
        require_equal(ours, theirs, _COLUMNS)
    return f"{len(given)} sampled rows have TRL's {'ids' if ids_only else 'ids and labels'}"


def documents_of(rows: list[Row]) -> list[Row]:
    """The documents of packed rows, sorted."""
    return sorted((part for row in rows for part in _unpacked(row)), key=lambda row: [row[name] for name in _COLUMNS])


def _unpacked(row: Row) -> Iterator[Row]:
    for start, stop in pairwise(accumulate(row.get("seq_lengths", [len(row["input_ids"])]), initial=0)):
        yield {name: row.get(name, row["input_ids"])[start:stop] for name in _COLUMNS}


def _has_target(row: Row) -> bool:
    return any(label != IGNORED for label in row["labels"])


def _messages(row: Row) -> list[Row]:
    return [
        message
        for name in ("messages", "prompt", "completion")
        if isinstance(row.get(name), list)
        for message in row[name]
    ]


def _single(row: Row, ends: set[int]) -> Row:
    """With a repeated BOS or EOS written once."""
    runs = ([token] if token in ends else run for token, run in groupby(row["input_ids"]))
    return {"input_ids": [token for run in runs for token in run]}
