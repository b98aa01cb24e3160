"""The sample check for supervised data. Where arrowfeed's labels differ from TRL's on purpose, it compares the ids."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import IGNORED
from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import Run
from arrowfeed.hosts.sample_check import NothingToCompare, Row, SampleCheck, require_equal, with_single_ends
from arrowfeed.schema import repairs
from arrowfeed.schema.clean_rows import clean_rows
from arrowfeed.tasks.sft import Lengths, SFTJob

_COLUMNS = ("input_ids", "labels")
_TRL_COLUMNS = (*_COLUMNS, "seq_lengths", "completion_mask", "assistant_masks", "messages")
# Enough for some to be abridged. All the rows of a long conversation would take TRL minutes.
_ROWS_OF_A_CONVERSATION = 5


def check_sft(sample: pa.Table, job: SFTJob, run: Run, stock: Callable[..., Any], call: dict[str, Any]) -> str:
    job = job.with_lengths(replace(job.lengths, on_too_long="truncate"))
    if not job.labeller.may_split:
        return _compare(sample, job, run, stock, call, is_split=False)
    job.labeller = copy.copy(job.labeller)
    job.labeller.most_rows = _ROWS_OF_A_CONVERSATION
    examples = job.labeller.tokenizing.with_markers_as_text(job.read(sample, Notes()), Notes())
    is_split = np.isin(np.arange(len(sample)), job.labeller.rows_to_split(examples))
    if is_split.all() or not is_split.any():
        return _compare(sample, job, run, stock, call, is_split=bool(is_split.any()))
    # The labels of the rows that are not split must be TRL's too.
    outcomes = []
    for kind, name in ((False, "whole"), (True, "split")):
        try:
            outcomes.append(f"{_compare(sample.filter(is_split == kind), job, run, stock, call, is_split=kind)} {name}")
        except NothingToCompare:
            if kind and not outcomes:
                raise
    return ", and ".join(outcomes)


def _compare(
    sample: pa.Table, job: SFTJob, run: Run, stock: Callable[..., Any], call: dict[str, Any], *, is_split: bool
) -> str:
    check = SampleCheck(sample, job, run, partial(_clean, job, is_split), always_clean=is_split)
    text_field = "text" if check.cleaned else job.shape.names.get("text", call["args"].dataset_text_field)
    settings: dict[str, Any] = {"shuffle_dataset": False, "dataset_text_field": text_field}
    call = call | {"formatting_func": None}
    if is_split or _differs_on_purpose(check, job):
        settings |= {"assistant_only_loss": False, "max_length": None}
        theirs = check.through_trl(stock, call | {"packing": False}, _TRL_COLUMNS, **settings)
        ours, tokenizer = check.through(job.with_lengths(Lengths())), call["processing_class"]
        require_equal(with_single_ends(ours, tokenizer), with_single_ends(theirs, tokenizer), ["input_ids"])
        return check.passed("ids")
    ours, theirs = check.through(job), check.through_trl(stock, call, _TRL_COLUMNS, **settings)
    if job.lengths.packing in ("bfd", "bfd_split"):
        ours, theirs = _documents(ours), [row for row in _documents(theirs) if set(row["labels"]) != {IGNORED}]
    require_equal(ours, theirs, _COLUMNS)
    return check.passed("ids and labels")


def _clean(job: SFTJob, is_split: bool, examples: Any) -> list[Row]:
    if not is_split:
        return clean_rows(examples, spell=job.labeller.tokenizing.spell)
    turns = job.labeller.split(examples, np.arange(len(examples.conversations)), Notes()).whole().turns()
    rows = clean_rows(turns, spell=job.labeller.tokenizing.spell)
    # None stands for the model's own template, where TRL would use its training template.
    return [
        row | {"chat_template_kwargs": {"chat_template": None} | row.get("chat_template_kwargs", {})} for row in rows
    ]


def _differs_on_purpose(check: SampleCheck, job: SFTJob) -> bool:
    return (
        check.tokens_repaired
        or repairs.WEIGHT in check.report.repaired
        or job.already_packed
        or (job.lengths.packing == "wrapped" and bool(check.report.dropped))
    )


def _documents(rows: list[Row]) -> list[Row]:
    return sorted((part for row in rows for part in _unpacked(row)), key=lambda row: [row[name] for name in _COLUMNS])


def _unpacked(row: Row) -> Iterator[Row]:
    for start, stop in pairwise(accumulate(row.get("seq_lengths", [len(row["input_ids"])]), initial=0)):
        yield {name: row[name if name in row else "input_ids"][start:stop] for name in _COLUMNS}
