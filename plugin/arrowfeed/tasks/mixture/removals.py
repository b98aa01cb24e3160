"""The rows of a stored mixture that contain a test question, or that repeat an earlier row or an evaluation row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from arrowfeed.core.ragged import offsets_of
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import CONTAMINATED, DUPLICATE, Removal
from arrowfeed.engine.window import StoredTokens
from arrowfeed.io.origins import locate_row
from arrowfeed.rows.identity import combined
from arrowfeed.tasks.mixture.comparing import Compared, find_duplicates
from arrowfeed.tasks.mixture.parts import SourceJob
from arrowfeed.tasks.mixture.screening import Screen, column_of, has_prompts, shape_kind, trained_column_hashes
from arrowfeed.tasks.options import MixOptions

IN_EVALUATION = "duplicate of an evaluation row"


@dataclass(frozen=True)
class Screened:
    """A source whose tokens are stored. Each array has a flag for each of its rows."""

    part: SourceJob
    tokens: StoredTokens
    usable: np.ndarray
    """Only these rows are looked at, so a row that is dropped anyway takes no other with it."""
    trains: np.ndarray
    """Whether the row has a token to train on."""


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
        self._gists = np.empty(0, np.uint64)
        if not screen.is_needed:
            return
        for each in sources:
            screen.check(each.part.job)
        marks = [entry for each in sources for entry in screen.stored_marks(each.part, each.tokens)]
        usable = np.concatenate([each.usable for each in everything])
        if screen.benchmarks:
            questions = column_of(marks, "question", run.executor)
            self._contaminated = np.flatnonzero(usable[: len(questions)] & (questions >= 0))
            self._questions, usable[self._contaminated] = questions[self._contaminated], False
        if options.dedup == "off" and not screen.holds_out:
            return
        gists = column_of(marks, "gist", run.executor)
        columns = np.concatenate([trained_column_hashes(each.part, each.tokens) for each in everything])
        # Where all rows have one prompt, as for an environment, their other columns are what they say.
        said = gists[usable[: len(gists)]]
        contents = columns * np.uint64(sources[0].part.job.kind == "grpo" and (said == said[:1]).all())
        self._gists = gists + contents[: len(gists)] if screen.holds_out else self._gists
        if options.dedup == "off":
            return
        for each in evaluated:
            marks += replace(screen, benchmarks=None).stored_marks(each.part, each.tokens)
        rows = self._in_order_of_preference(np.flatnonzero(usable))
        trains = np.concatenate([each.trains for each in everything]).astype(np.uint64)
        manners = combined([columns, trains, self._for_each_row(_have_other_losses(everything)).astype(np.uint64)])
        compared = Compared(
            rows=rows,
            evaluated=int(np.count_nonzero(rows >= self._training_rows)),
            manners=manners[rows],
            contents=contents[rows],
            are_prompts=self._for_each_row([has_prompts(each.part.job) for each in everything])[rows],
        )
        found = find_duplicates(marks, compared, options, run)
        self._duplicates, self._originals, self._alike = (column.to_numpy() for column in found.columns)

    def _in_order_of_preference(self, rows: np.ndarray) -> np.ndarray:
        """Evaluation rows always stay. A source with a share of 0 is not trained on, so its copy is the last choice."""
        is_unused = self._for_each_row([source.share == 0 for source in self._sources])[rows]
        return rows[np.lexsort((is_unused, rows < self._training_rows))]

    def _for_each_row(self, flags: Sequence[bool]) -> np.ndarray:
        return np.repeat(flags, np.diff(self._firsts))

    @property
    def in_evaluation(self) -> int:
        """How many rows are removed because an evaluation set has them."""
        return int(np.count_nonzero(self._originals >= self._training_rows))

    def gists_of(self, owner: int) -> np.ndarray:
        """Those of a source's rows, if any are to be held out."""
        return self._gists[slice(*self._firsts[owner : owner + 2])]

    def of_source(self, owner: int) -> tuple[np.ndarray, np.ndarray]:
        """Its duplicates and its contaminated rows, counted from its first."""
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


def _have_other_losses(sources: Sequence[Screened]) -> list[bool]:
    """For each source, whether it trains prompts where the first source of its shape does not, or the reverse.

    Between shapes this is no difference, since there it follows from the format and not from the user's choice.
    """
    firsts: dict[str, bool] = {}
    differ = []
    for each in sources:
        kind, settings = shape_kind(each.part.job), each.part.job.token_settings()
        is_masked = settings.get("assistant_only_loss") and kind.startswith("chat")
        is_masked = bool(is_masked or (settings.get("completion_only_loss") and kind.endswith("pairs")))
        differ.append(firsts.setdefault(kind, is_masked) != is_masked)
    return differ
