"""The rows that repeat an earlier one or contain a test question, found by what they say and before any template.

One stage keeps a few numbers for each row of a shard. A second finds the duplicates among those of all sources.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, groups_of, offsets_of
from arrowfeed.core.tables import joined
from arrowfeed.engine.chain import counts
from arrowfeed.engine.entry import Entry, Facts
from arrowfeed.engine.executor import Advance, Stage, Task
from arrowfeed.engine.job import Job, Run
from arrowfeed.engine.keys import table_key
from arrowfeed.engine.report import CONTAMINATED, DUPLICATE, Removal
from arrowfeed.engine.window import StoredTokens
from arrowfeed.io.dataset_rows import Bounds, cut, row_sizes
from arrowfeed.io.origins import locate_row
from arrowfeed.rows import duplicates
from arrowfeed.rows.words import Folded
from arrowfeed.schema.content import content_of
from arrowfeed.tasks.mixture.benchmarks import Benchmarks
from arrowfeed.tasks.mixture.parts import SourceJob
from arrowfeed.tasks.options import MixOptions

_KIND = "screening"
_CHUNK_BYTES = 2**19  # Each hash function passes over a chunk's words, which should stay in the processor's cache.
_PAIR_BYTES = 2**20


@dataclass(frozen=True)
class Screen:
    dedup: str
    benchmarks: Benchmarks | None

    @classmethod
    def of(cls, options: MixOptions) -> "Screen":
        return cls(options.dedup, Benchmarks(options.decontaminate) if options.decontaminate else None)

    def check(self, job: Job) -> None:
        shape = getattr(job.shape, "sides", [job.shape])[0]
        if self.benchmarks and getattr(shape, "kind", None) == "tokenized":
            raise DataError("`decontaminate` reads text, but the rows are token ids. Give the text, or turn it off.")

    def marks(self, table: pa.Table, job: Job) -> pa.Table:
        """For each row, those of its `identity`, its `signature` and its `question` that the settings need."""
        content, columns = content_of(job.examples(table, Notes())), {}
        # Rows with other images are no duplicates, however alike their words.
        salts = np.zeros(len(table), np.uint64) if (keys := job.image_keys(table)) is None else keys
        if self.dedup == "exact":
            columns["identity"] = duplicates.exact_hashes(content) + salts
        if self.dedup == "near" or self.benchmarks:
            folded = Folded(content)
        if self.dedup == "near":
            signatures = duplicates.signatures_of(duplicates.shingles_of(words := duplicates.words_of(folded)))
            columns["identity"] = duplicates.row_hashes(words) + salts
            signatures = signatures if keys is None else duplicates.salted(signatures, keys)
            columns["signature"] = pa.FixedSizeListArray.from_arrays(signatures.ravel(), duplicates.HASHES)
        if self.benchmarks:
            columns["question"] = self.benchmarks.questions.found_in(folded.letters())
        return pa.table(columns)

    def stored_marks(self, part: SourceJob, tokens: StoredTokens) -> list[Entry]:
        def task_of(index: int) -> Task:
            def build(facts: Facts, advance: Advance) -> Iterator[pa.Table]:
                table = part.inputs.read(*tokens.bounds[index])
                chunks = [table[slice(*bounds)] for bounds in cut(row_sizes(table), _CHUNK_BYTES)]
                yield pa.concat_tables(part.run.executor.map(lambda chunk: self.marks(chunk, part.job), chunks))
                advance(len(table))

            return Task(lambda: tokens.entries[index].facts["input"], build)

        questions = self.benchmarks and self.benchmarks.key
        shape = part.job.token_settings()["shape"]
        stage = Stage(_KIND, {"shape": shape, "job": part.job.kind, "dedup": self.dedup, "questions": questions})
        return part.run.executor.run(stage, counts(tokens.bounds), task_of, part.run.label("Screening"))


class Removals:
    """Rows are numbered through all sources. Iterating says where each removed row is, and what it matched."""

    def __init__(
        self,
        parts: Sequence[SourceJob],
        tokens: Sequence[StoredTokens],
        usable: np.ndarray,
        options: MixOptions,
        run: Run,
    ) -> None:
        """Only the `usable` rows are looked at, so a row that is dropped anyway takes no other with it."""
        self._sources, screen = [part.source for part in parts], Screen.of(options)
        self._firsts, self._benchmarks = offsets_of(np.array([len(part.inputs) for part in parts])), screen.benchmarks
        self._contaminated = self._questions = self._duplicates = self._originals = self._alike = np.empty(0, np.int64)
        if options.dedup == "off" and not screen.benchmarks:
            return
        for part in parts:
            screen.check(part.job)
        entries = [entry for part, own in zip(parts, tokens, strict=True) for entry in screen.stored_marks(part, own)]
        if screen.benchmarks:
            questions = np.concatenate(run.executor.gather(lambda entry: entry.read()["question"].to_numpy(), entries))
            self._contaminated = np.flatnonzero(usable & (questions >= 0))
            self._questions, usable = questions[self._contaminated], usable & (questions < 0)
        if options.dedup != "off":
            parents = [[entry.name for entry in entries], table_key(pa.table([usable], ["usable"]))]
            found = _Duplicates(parts, self._firsts, options.dedup_threshold)

            def build(facts: Facts, advance: Advance) -> list[pa.Table]:
                marks = pa.concat_tables(entry.read() for entry in entries)
                return [found.among(marks, np.flatnonzero(usable), advance)]

            task = Task(lambda: parents, build)
            [entry] = run.executor.run(Stage(_KIND, {"threshold": options.dedup_threshold}), [0], lambda _: task)
            self._duplicates, self._originals, self._alike = (column.to_numpy() for column in entry.read().columns)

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
            yield Removal(*self._locate(row), DUPLICATE, matched, round(float(similarity), 3))

    def _locate(self, row: int) -> tuple[str, str]:
        owner = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return self._sources[owner].alias, locate_row(self._sources[owner].dataset, row - self._firsts[owner])


@dataclass(frozen=True)
class _Duplicates:
    parts: Sequence[SourceJob]
    firsts: np.ndarray
    threshold: float

    def among(self, marks: pa.Table, rows: np.ndarray, advance: Advance) -> pa.Table:
        """Each of these rows that repeats an earlier one, with that one and their similarity."""
        originals = rows[duplicates.first_equal(marks["identity"].to_numpy()[rows])]
        similarities, distinct = np.ones(len(rows)), np.flatnonzero(originals == rows)
        if "signature" in marks.column_names:
            signatures = joined(marks["signature"]).flatten().to_numpy().reshape(-1, duplicates.HASHES)[rows[distinct]]
            later, earlier = (distinct[side] for side in duplicates.candidates(signatures, self.threshold))
            # A row's further candidates are read only if its likeliest one fails.
            for at in groups_of(np.arange(len(later)) - np.searchsorted(later, later)).values():
                at = at[originals[later[at]] == rows[later[at]]]
                found = self._similarities(rows[later[at]], rows[earlier[at]], advance)
                at, found = at[found >= self.threshold], found[found >= self.threshold]
                originals[later[at]], similarities[later[at]] = rows[earlier[at]], found
        repeats = originals != rows
        return pa.table({"row": rows[repeats], "original": originals[repeats], "similarity": similarities[repeats]})

    def _similarities(self, rows: np.ndarray, others: np.ndarray, advance: Advance) -> np.ndarray:
        def of(bounds: Bounds) -> np.ndarray:
            advance(0)
            needed, which = np.unique([rows[slice(*bounds)], others[slice(*bounds)]], return_inverse=True)
            return duplicates.similarities(self._shingles(needed), *which.reshape(2, -1))

        if not len(rows):
            return np.empty(0)
        sizes = np.concatenate([part.inputs.sizes(0, len(part.inputs)) for part in self.parts])
        batches = cut(sizes[rows] + sizes[others], _PAIR_BYTES)
        return np.concatenate(list(self.parts[0].run.executor.map(of, batches)))

    def _shingles(self, rows: np.ndarray) -> Ragged:
        """`rows` ascends."""
        texts: list[Any] = []
        for owner, at in groups_of(np.searchsorted(self.firsts, rows, side="right") - 1).items():
            part = self.parts[owner]
            texts.append(content_of(part.job.examples(part.inputs.take(rows[at] - self.firsts[owner]), Notes())))
        return duplicates.shingles_of(duplicates.words_of(Folded(pa.concat_arrays(texts))))
