"""The gists of a streamed source, as its job reads the rows. They equal those that the rows have when stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import Job
from arrowfeed.engine.streams import Batch, StreamStep, window_rows
from arrowfeed.rows.identity import column_hashes
from arrowfeed.tasks.mixture.look_ahead import BATCH_ROWS, GistBatch, StreamSplit
from arrowfeed.tasks.mixture.parts import SourceJob
from arrowfeed.tasks.mixture.screening import Screen, trained_columns
from arrowfeed.tasks.mixture.stream_rows import undecoded


@dataclass(frozen=True)
class HeldOutRows:
    split: StreamSplit
    columns: tuple[str, ...]
    """Further columns that count towards a row's gist."""

    def among(self, table: pa.Table, job: Job) -> np.ndarray:
        gists = Screen(holds_out=True).marks(table, job)["gist"].to_numpy()
        return self.split.holds_out(gists + column_hashes(table, self.columns))


class StreamGists:
    """Iterate over it for the source's batches with their gists."""

    def __init__(self, part: SourceJob, screen: Screen) -> None:
        self._screen = screen
        self._part, self._rows = part, min(BATCH_ROWS, window_rows(part.head, part.job))
        self.columns: tuple[str, ...] = ()
        """As in `HeldOutRows`. The first batch decides them."""

    def __iter__(self) -> Iterator[GistBatch]:
        part = self._part
        step = StreamStep.of(part.head, part.job, part.run, part.detect)
        for first, (given, read) in zip(count(0, self._rows), self._batches()):
            table, notes = step.table_of(read)[0], Notes()
            marks = self._screen.marks(table, step.job_for(table, first), notes)
            gists, usable = marks["gist"].to_numpy(), notes.usable(len(table))
            if self._screen.benchmarks:
                usable &= marks["question"].to_numpy() < 0
            # Where all rows have one prompt, as for an environment, their other columns are what they say.
            if first == 0 and part.job.kind == "grpo" and (gists == gists[0]).all():
                self.columns = trained_columns(part.job)
            yield given, gists + column_hashes(table, self.columns), usable

    def _batches(self) -> Iterator[tuple[Batch, Batch]]:
        """Yield each batch as the user gave it, and as the job reads it: formatted, or with its images found."""
        given, read = self._part.source.dataset, self._part.inputs
        batches = undecoded(given).iter(self._rows)
        if read is given:
            return ((batch, batch) for batch in batches)
        return zip(batches, read.with_format(None).iter(self._rows), strict=True)
