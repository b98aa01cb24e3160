"""Finds the duplicates among the rows of all sources, from their stored marks. Rows are numbered through all shards.

Equal rows are found by the hashes of their tokens. For `near`, one stage first finds the text that many rows share,
and a second gives each row a signature of the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.core.tables import as_one_array
from arrowfeed.engine.entry import Entry, Facts
from arrowfeed.engine.executor import Executor
from arrowfeed.engine.job import Run
from arrowfeed.engine.keys import table_key
from arrowfeed.engine.stage import Advance, Stage, Task
from arrowfeed.io.dataset_rows import Bounds, TableRows, cut
from arrowfeed.planning.screening import KIND
from arrowfeed.rows import duplicates
from arrowfeed.rows.identity import first_equal
from arrowfeed.rows.shared_text import SharedText, distinct_runs, shared_runs
from arrowfeed.schema.content import PARTS
from arrowfeed.settings.options import MixOptions

_PAIR_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Compared:
    """The rows to compare, in the order in which they are preferred. Each array has a value for each of them."""

    rows: np.ndarray
    evaluated: int
    """How many of the first ones are rows of an evaluation set."""
    manners: np.ndarray
    """What tells training rows apart besides their marks."""
    contents: np.ndarray
    """What tells a training row from an evaluation row besides their marks."""

    def key(self) -> list[str | int]:
        arrays = [self.rows, self.manners, self.contents]
        return [self.evaluated, table_key(pa.table(arrays, ["rows", "manners", "contents"]))]


def find_duplicates(marks: Sequence[Entry], compared: Compared, options: MixOptions, run: Run) -> pa.Table:
    """Return each `row` that is to be removed, with the `original` that stays and their `similarity`."""
    shared, signatures = _signatures(marks, compared.rows, run) if options.dedup == "near" else (None, [])

    def build(facts: Facts, advance: Advance) -> list[pa.Table]:
        search = _Search(compared, marks, shared, signatures, options.dedup_threshold, run.executor, advance)
        return [search.duplicates()]

    task = Task(lambda: [[entry.name for entry in marks], compared.key()], build)
    return run.executor.run_one(Stage(KIND, {"threshold": options.dedup_threshold}), task).read()


def _signatures(marks: Sequence[Entry], rows: np.ndarray, run: Run) -> tuple[Entry, list[Entry]]:
    """Return the entry of the shared text, and an entry of signatures for each shard."""

    def find_shared(facts: Facts, advance: Advance) -> list[pa.Table]:
        table = pa.table({"runs": _shared_among(_joined(marks), rows, run.executor, advance)})
        facts["key"] = table_key(table)
        return [table]

    task = Task(lambda: [[entry.name for entry in marks], table_key(pa.table({"rows": rows}))], find_shared)
    shared = run.executor.run_one(Stage(KIND, {"step": "shared text"}), task)

    def sign(entry: Entry, facts: Facts, advance: Advance) -> list[pa.Table]:
        text = _shared_text(shared)

        def of(chunk: pa.RecordBatch) -> pa.Table:
            advance(0)
            are_prompts = chunk["is prompt"].to_numpy(zero_copy_only=False)
            signatures, are_copies = duplicates.signatures_of(_shingles(chunk["shingles"]), are_prompts, text)
            lists = pa.FixedSizeListArray.from_arrays(signatures.ravel(), duplicates.HASHES)
            return pa.table({"signature": lists, "is copy": are_copies})

        return list(run.executor.map(of, entry.read().to_batches()))

    def task_of(index: int) -> Task:
        return Task(lambda: [marks[index].name, shared.facts["key"]], partial(sign, marks[index]))

    return shared, run.executor.run(Stage(KIND, {"step": "signatures"}), [0] * len(marks), task_of)


def _shared_among(marks: pa.Table, rows: np.ndarray, executor: Executor, advance: Advance) -> np.ndarray:
    """The copies of a row count once, or a text that is often copied would pass for an instruction."""
    counts = np.zeros(len(marks), bool)
    counts[rows[first_equal(marks["words"].to_numpy()[rows])]] = True
    chunks = marks["shingles"].chunks
    firsts = offsets_of(np.array([len(chunk) for chunk in chunks]))

    def runs_of(bounds: Bounds) -> np.ndarray:
        advance(0)
        parts = Ragged.concatenate([_shingles(chunk) for chunk in chunks[slice(*bounds)]])
        counted = np.flatnonzero(counts[firsts[bounds[0]] : firsts[bounds[1]]])
        return distinct_runs(Ragged(parts.values, parts.offsets[::PARTS]).take(counted))

    sizes = np.array([chunk.nbytes for chunk in chunks])
    return shared_runs(executor.map(runs_of, cut(sizes, 4 * _PAIR_BYTES)), int(sizes.sum()) // 4)


@dataclass
class _Search:
    """Its methods number the rows by their places in `compared`."""

    compared: Compared
    marks: Sequence[Entry]
    shared: Entry | None
    signatures: Sequence[Entry]
    threshold: float
    executor: Executor
    advance: Advance

    def duplicates(self) -> pa.Table:
        rows, evaluated = self.compared.rows, self.compared.evaluated
        places = np.arange(len(rows))
        originals, similarities = places.copy(), np.ones(len(rows))
        tokens = self._mark("tokens") + self._mark("images")
        if evaluated:
            # A row gives an evaluation row away however it is trained, so here the manner does not count.
            matches, scores = self._near(places, self.compared.contents, evaluated)
            for hashes in (tokens, self._mark("content")):
                equals = first_equal(hashes + self.compared.contents)
                is_equal = equals < evaluated
                matches[is_equal], scores[is_equal] = equals[is_equal], 1
            gives_away = (matches < evaluated) & (places >= evaluated)
            originals[gives_away], similarities[gives_away] = matches[gives_away], scores[gives_away]
        left = np.flatnonzero(originals == places)[evaluated:]
        equals = left[first_equal((tokens + self._mark("label") + self.compared.manners)[left])]
        if self.shared is not None:
            distinct = left[equals == left]
            manners = self._mark("manner") + self.compared.manners
            matches, similarities[distinct] = self._near(distinct, manners[distinct])
            originals[distinct] = distinct[matches]
        originals[left], similarities[left] = originals[equals], similarities[equals]
        removed = np.flatnonzero(originals != places)
        removed = removed[np.argsort(rows[removed])]
        return pa.table(
            {"row": rows[removed], "original": rows[originals[removed]], "similarity": similarities[removed]}
        )

    def _near(self, places: np.ndarray, manners: np.ndarray, fixed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each of these rows, the one among them that it nearly repeats or else itself, and their similarity.

        With `fixed`, rows are near duplicates only of that many first ones.
        """
        originals, similarities = np.arange(len(places)), np.ones(len(places))
        if self.shared is None:
            return originals, similarities
        equals = first_equal(self._mark("words")[places] + manners)
        distinct = np.flatnonzero(equals == originals)
        signatures = (
            as_one_array(_joined(self.signatures)["signature"]).flatten().to_numpy().reshape(-1, duplicates.HASHES)
        )
        pairs = duplicates.candidates(
            signatures[self.compared.rows[places[distinct]]],
            (manners + self._mark("images")[places])[distinct],
            self.threshold,
            None if fixed is None else int(np.searchsorted(distinct, fixed)),
        )
        measure = partial(self._similarities, places[distinct])
        matches, similarities[distinct] = duplicates.originals_of(len(distinct), pairs, measure)
        originals[distinct] = distinct[matches]
        return originals[equals], similarities[equals]

    def _similarities(self, places: np.ndarray, later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Measure pairs of these rows, a batch at a time."""
        if not len(later):
            return np.empty(0)
        stored, rows, shared = self._stored_shingles, self.compared.rows, self._shared
        are_copies = _joined(self.signatures)["is copy"].to_numpy()[rows]
        are_prompts, end_in_answers = self._mark("is prompt"), self._mark("ends in answer")

        def of(bounds: Bounds) -> np.ndarray:
            self.advance(0)
            needed, which = np.unique(places[[later[slice(*bounds)], earlier[slice(*bounds)]]], return_inverse=True)
            shingles = _shingles(as_one_array(stored.gather(rows[needed])["shingles"]))
            comparison = duplicates.Comparison(
                shingles=shingles,
                are_prompts=are_prompts[needed],
                are_copies=are_copies[needed],
                end_in_answers=end_in_answers[needed],
                shared=shared,
                threshold=self.threshold,
            )
            return comparison.similarities(*which.reshape(2, -1))

        sizes = stored.sizes(0, len(stored))[rows[places]]
        return np.concatenate(list(self.executor.map(of, cut(sizes[later] + sizes[earlier], _PAIR_BYTES))))

    def _mark(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()[self.compared.rows]

    @cached_property
    def _table(self) -> pa.Table:
        return _joined(self.marks)

    @cached_property
    def _stored_shingles(self) -> TableRows:
        return TableRows(self._table.select(["shingles"]))

    @cached_property
    def _shared(self) -> SharedText:
        assert self.shared is not None
        return _shared_text(self.shared)


def _joined(entries: Sequence[Entry]) -> pa.Table:
    """The shards stay mapped from their files. An evaluation set has no mark for test questions."""
    return pa.concat_tables((entry.read() for entry in entries), promote_options="default")


def _shared_text(entry: Entry) -> SharedText:
    return SharedText(entry.read()["runs"].to_numpy())


def _shingles(rows: pa.FixedSizeListArray) -> Ragged:
    """Return five lists for each row, one for each of its parts."""
    return Ragged.from_arrow(rows.flatten())
