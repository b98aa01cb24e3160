"""The rows of a stored mixture that contain a test question, or that repeat an earlier row or an evaluation row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.engine.entry import Entry
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import CONTAMINATED, DUPLICATE, Removal
from arrowfeed.engine.window import StoredTokens
from arrowfeed.io.origins import locate_row
from arrowfeed.planning.comparing import Compared, find_duplicates
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.screening import Screen, column_of, hashes_of, task_columns, trained_columns
from arrowfeed.rows.identity import column_hashes, combined, task_hashes, weight_hashes, with_added
from arrowfeed.schema.columns.extras import row_weights
from arrowfeed.settings.options import MixOptions

IN_EVALUATION = "duplicate of an evaluation row"


@dataclass(frozen=True)
class Screened:
    """A source whose tokens are stored. Each array has a value for each of its rows."""

    part: SourceJob
    tokens: StoredTokens
    usable: np.ndarray
    """Only these rows are looked at, so a row that is dropped anyway takes no other with it."""
    trains: np.ndarray
    """0, 1 or 2, for a row in which no token, some or all are trained."""


class Removals:
    """Rows are numbered through all sources. Iterating says where each removed row is, and what it matched."""

    def __init__(
        self, sources: Sequence[Screened], evaluated: Sequence[Screened], options: MixOptions, run: Run
    ) -> None:
        everything, screen = [*sources, *evaluated], Screen.of(options)
        self._sources, self._benchmarks = [each.part.source for each in everything], screen.benchmarks
        self._firsts = offsets_of(np.array([len(each.usable) for each in everything]))
        self._training_rows = int(self._firsts[len(sources)])
        self._contaminated = self._questions = self._duplicates = self._originals = self._alike = np.empty(0, np.int64)
        self.openings: list[Ragged] = []
        """Those of each source's rows, if any are to be held out."""
        if not screen.is_needed:
            return
        for each in sources:
            screen.check(each.part.job)
        by_source = [screen.stored_marks(each.part, each.tokens) for each in sources]
        marks = [entry for entries in by_source for entry in entries]
        usable = np.concatenate([each.usable for each in everything])
        if screen.benchmarks:
            questions = column_of(marks, "question", run.executor)
            self._contaminated = np.flatnonzero(usable[: len(questions)] & (questions >= 0))
            self._questions, usable[self._contaminated] = questions[self._contaminated], False
        if screen.holds_out:
            self.openings = list(map(_openings, sources, by_source))
        if options.dedup == "off":
            return
        for each in evaluated:
            marks += replace(screen, benchmarks=None).stored_marks(each.part, each.tokens)
        rows = self._in_order_of_preference(np.flatnonzero(usable))
        trains = np.concatenate([each.trains for each in everything]).astype(np.uint64)
        columns = list(map(_trained_column_hashes, everything))
        compared = Compared(
            rows=rows,
            evaluated=int(np.count_nonzero(rows >= self._training_rows)),
            manners=combined([np.concatenate(columns), trains])[rows],
            contents=_comparable_tasks(sources, evaluated)[rows],
        )
        found = find_duplicates(marks, compared, options, run)
        self._duplicates, self._originals, self._alike = (column.to_numpy() for column in found.columns)

    def _in_order_of_preference(self, rows: np.ndarray) -> np.ndarray:
        """Evaluation rows always stay. A source with a share of 0 is not trained on, so its copy is the last choice."""
        is_unused = np.repeat([source.share == 0 for source in self._sources], np.diff(self._firsts))[rows]
        return rows[np.lexsort((is_unused, rows < self._training_rows))]

    @property
    def in_evaluation(self) -> int:
        """How many rows are removed because an evaluation set has them."""
        return int(np.count_nonzero(self._originals >= self._training_rows))

    def of_source(self, owner: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a source's duplicates and its contaminated rows, counted from its first row."""
        first, stop = self._firsts[owner : owner + 2]
        repeats, found = (
            rows[(first <= rows) & (rows < stop)] - first for rows in (self._duplicates, self._contaminated)
        )
        return repeats, found

    def __iter__(self) -> Iterator[Removal]:
        for row, question in zip(self._contaminated.tolist(), self._questions.tolist(), strict=True):
            yield Removal(*self._locate(row), CONTAMINATED, self._benchmarks.locate(question))  # type: ignore[union-attr]
        for row, original, similarity in zip(
            *(own.tolist() for own in (self._duplicates, self._originals, self._alike)), strict=True
        ):
            alias, place = self._locate(original)
            matched = f"{alias} {place}" if place.startswith("row ") else place
            reason = DUPLICATE if original < self._training_rows else IN_EVALUATION
            yield Removal(*self._locate(row), reason, matched, round(float(similarity), 3))

    def _locate(self, row: int) -> tuple[str, str]:
        owner = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return self._sources[owner].alias, locate_row(self._sources[owner].dataset, row - self._firsts[owner])


def _openings(source: Screened, marks: Sequence[Entry]) -> Ragged:
    part = source.part
    shards = part.run.executor.gather(lambda entry: Ragged.from_arrow(entry.read()["openings"]), marks)
    names = task_columns(part.job, part.source.dataset.column_names)
    return with_added(Ragged.concatenate(shards), hashes_of(part, source.tokens, names, task_hashes))


def _comparable_tasks(sources: Sequence[Screened], evaluated: Sequence[Screened]) -> np.ndarray:
    """A column that only one side has cannot tell a training row from an evaluation row."""

    def names_in(side: Sequence[Screened]) -> set[str]:
        return {name for each in side for name in task_columns(each.part.job, each.part.source.dataset.column_names)}

    names = names_in(sources) & names_in(evaluated)
    return np.concatenate([hashes_of(each.part, each.tokens, names, task_hashes) for each in (*sources, *evaluated)])


def _trained_column_hashes(source: Screened) -> np.ndarray:
    """Hash each row's weight, and its other columns that training reads. A weight of 1 is the same as none."""

    def of_weights(columns: dict[str, Any], rows: int) -> np.ndarray:
        [column] = columns.values()
        return weight_hashes(row_weights(column).astype(np.float32))

    part = source.part
    weight = part.job.shape.applied if part.job.has_trace else ()
    others = hashes_of(part, source.tokens, set(trained_columns(part.job)).difference(weight), column_hashes)
    return others + hashes_of(part, source.tokens, weight, of_weights)
