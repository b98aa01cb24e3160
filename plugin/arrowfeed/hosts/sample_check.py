"""A few rows through TRL's own preparation, so that a TRL release that differs costs speed, not correctness.

Rows that needed no repair go to TRL as they are. Repaired rows go in their clean form.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.chat.batch import END_MARKER
from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.chat.fitting import NOT_IN_PARTS, PROCESSOR_ROLE
from arrowfeed.chat.history import PROMPT_KEPT
from arrowfeed.chat.markers import KEPT_AS_TEXT
from arrowfeed.core.errors import printable, warn
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import Row, rows_from_table
from arrowfeed.engine.chain import prepare_sample
from arrowfeed.engine.job import Job, Run
from arrowfeed.hosts.compat import alone
from arrowfeed.hosts.fallback import Clean
from arrowfeed.io.compat import stream_of
from arrowfeed.io.dataset_rows import DatasetRows, row_sizes
from arrowfeed.planning.parts import SourceJob

_BEYOND_TRL = {END_MARKER, NOT_IN_PARTS, KEPT_AS_TEXT, PROCESSOR_ROLE, PROMPT_KEPT}
_SPREAD_ROWS = 5
# TRL needs about a millisecond per kB, so the longest rows stay out.
_LARGEST_BYTES = 16 * 2**10


class Mismatch(Exception):
    """TRL prepares the sample differently."""


class NothingToCompare(Exception):
    """The sample has no result on one side, or holds a listed difference that no input to TRL can express."""


class TRLFails(Exception):
    """TRL raises on a sample that it should be able to prepare."""


@contextmanager
def calling_trl() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TRLFails(printable(f"{type(error).__name__}: {str(error)[:200]}")) from error


def outcome_of(compare: Callable[[], str], name: str) -> str:
    """Return the report's line for a comparison, also if it could not be made. `Mismatch` is passed on."""
    try:
        return compare()
    except NothingToCompare as reason:
        return f"skipped, because {reason}"
    except TRLFails as error:
        warn(
            f"TRL fails on a sample of the {name} dataset ({error}), so arrowfeed's result could not be "
            "compared with TRL's. `arrowfeed inspect` shows what will be trained."
        )
        return f"skipped, because TRL fails on the sample: {error}"


def sample_rows(sizes: np.ndarray) -> np.ndarray:
    """Rows spread over the dataset, and a long one to meet the length limit."""
    small = np.flatnonzero(sizes <= max(_LARGEST_BYTES, sizes.min()))
    spread = small[np.linspace(0, len(small) - 1, _SPREAD_ROWS).astype(np.int64)]
    return np.unique([*spread, small[sizes[small].argmax()]])


def sample_of(part: SourceJob, *, with_other_columns: bool = False) -> pa.Table:
    """Return the `sample_rows` of a stored source, or those among the first rows of a stream."""
    if not isinstance(part.inputs, DatasetRows):
        return part.head.take(sample_rows(row_sizes(part.head)))
    rows = DatasetRows(part.inputs.dataset) if with_other_columns else part.inputs
    return rows.take(sample_rows(part.inputs.sizes()))


class SampleCheck:
    def __init__(self, sample: pa.Table, job: Any, run: Run, clean: Clean, *, always_clean: bool = False) -> None:
        self._ours, self.report, usable = prepare_sample(sample, job, run)
        if listed := sorted(_BEYOND_TRL & self.report.repaired.keys()):
            sample = sample.filter([_trl_can_match(sample.slice(row, 1), job, run) for row in range(len(sample))])
            if len(sample) == 0:
                raise NothingToCompare(f"TRL cannot give the same result here ({listed[0]})")
            self._ours, self.report, usable = prepare_sample(sample, job, run)
        if not usable.any():
            raise NothingToCompare("every sampled row is bad")
        self._sample, self._job, self._run = sample, job, run
        reading, good = Notes(), sample if usable.all() else sample.filter(usable)
        examples = job.read(good, reading)
        self.cleaned = always_clean or not job.shape.native or bool(reading.counts["repaired"])
        self.given = clean(examples) if self.cleaned else rows_from_table(good)
        self.tokens_repaired = bool(self.report.repaired.keys() - reading.counts["repaired"].keys())
        """Whether something was repaired that clean rows cannot express, so that the results differ on purpose."""

    def through(self, job: Job) -> list[Row]:
        return self._ours if job is self._job else prepare_sample(self._sample, job, self._run)[0]

    def through_trl(
        self, stock: Callable[..., Any], call: dict[str, Any], known_columns: Sequence[str], **settings: Any
    ) -> list[Row]:
        """TRL's result, with `settings` changed in its config."""
        args = copy.copy(call["args"])
        vars(args).update(settings)
        stream = stream_of(lambda: enumerate(copy.deepcopy(self.given)))  # It spares TRL its slow fingerprinting.
        with calling_trl(), alone(sys.modules[stock.__module__], quiet=True):
            theirs = list(stock(**call | {"dataset": stream, "args": args}))
        if theirs and (new := theirs[0].keys() - self.given[0].keys() - set(known_columns)):
            raise Mismatch(f"TRL adds the columns {sorted(new)}")
        return theirs

    def passed(self, compared: str) -> str:
        return f"same {compared} as TRL on a sample of {len(self.given)}"


def _trl_can_match(row: pa.Table, job: Job, run: Run) -> bool:
    return _BEYOND_TRL.isdisjoint(prepare_sample(row, job, run)[1].repaired)


def require_equal(ours: Sequence[Row], theirs: Sequence[Row], columns: Sequence[str]) -> None:
    if len(ours) != len(theirs):
        raise Mismatch(f"TRL gives {len(theirs)} rows and arrowfeed {len(ours)}")
    for our_row, their_row in zip(ours, theirs, strict=True):
        for column in columns:
            if our_row[column] != their_row.get(column):
                raise Mismatch(f"the {column} differ")


def with_single_ends(rows: Sequence[Row], processing_class: Any) -> list[Row]:
    """With a repeated BOS or EOS written once."""
    tokenizer = tokenizer_of(processing_class)
    ends = {tokenizer.bos_token_id, tokenizer.eos_token_id}

    def single(ids: list[int]) -> list[int]:
        return [token for value, run in groupby(ids) for token in ([value] if value in ends else run)]

    return [{name: single(value) if name.endswith("_ids") else value for name, value in row.items()} for row in rows]
