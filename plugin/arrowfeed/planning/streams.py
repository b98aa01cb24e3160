"""A mixture with a stream among its sources, made a window at a time.

It gives the same rows each time it is read, so a run resumes by reading up to where it was.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Locate, Notes
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.job import CHUNK_BYTES, Selection
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.report import CONTAMINATED, Lineage, Removal, Report, SourceReport
from arrowfeed.engine.steps import arrange
from arrowfeed.engine.streams import StreamStep, head_of, prepare_stream, window_rows
from arrowfeed.io.compat import stream_of
from arrowfeed.io.dataset_rows import cut, row_sizes
from arrowfeed.planning.look_ahead import split_streams
from arrowfeed.planning.parts import ColumnMerger, SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.planning.screening import Screen
from arrowfeed.planning.stream_openings import HeldOutRows, marked_batches
from arrowfeed.rows.mixing import places_of
from arrowfeed.settings.options import MixOptions

NOT_EVALUATED = "held out, but beyond the rows that the evaluation set is taken from"


def run_streamed(plan: SplitPlan) -> Outcome:
    """Prepare sources that are all streams, a window at a time, while they are read."""
    parts = [_shuffled(part, plan.shuffle_seed) for part in plan.parts]
    if plan.takes_one_source_whole:
        [part] = parts
        stream, report = prepare_stream(part.inputs, part.head, part.job, plan.run, part.detect)
        return Outcome(dataset=stream, report=report)
    screen, found = Screen.of(plan.options), []
    for part in parts:
        screen.check(part.job)
    if size := plan.options.test_split_size:
        # The rows that the job reads must line up with the user's own, so they are not shuffled here.
        readers = {part.source.alias: partial(marked_batches, part, screen) for part in plan.parts}
        found = split_streams([part.source.dataset for part in parts], readers, size, plan.seed)
    held_out = [HeldOutRows(split, len(rows or ())) for split, rows in found]
    mixed = MixedStream(parts, [part.locate for part in parts], plan.options, plan.run.name, screen, held_out)
    evaluated = {at: rows for at, (_, rows) in enumerate(found) if rows is not None}
    return Outcome(dataset=stream_of(mixed), report=mixed.report, held_out=evaluated)


def _shuffled(part: SourceJob, seed: int | None) -> SourceJob:
    if seed is None:
        return part
    inputs = part.inputs.shuffle(seed=seed)
    return replace(part, inputs=inputs, head=head_of(inputs, part.run.name))


@dataclass(frozen=True)
class _Examples:
    """Of one source, each with its place on the mixture's scale."""

    owner: int
    selection: Selection
    places: np.ndarray

    def take(self, flags: np.ndarray) -> "_Examples":
        return _Examples(self.owner, self.selection.take(np.flatnonzero(flags)), self.places[flags])


class MixedStream:
    """Call it for the numbered rows. `report` counts those of the latest reading in this process."""

    def __init__(
        self,
        parts: Sequence[SourceJob],
        locates: Sequence[Locate],
        options: MixOptions,
        name: str,
        screen: Screen,
        held_out: Sequence[HeldOutRows],
    ) -> None:
        """`held_out` is empty, or has an item for each part."""
        self._steps = [StreamStep.of(part.head, part.job, part.run, part.detect) for part in parts]
        # As their steps have it: a process group cannot be pickled for loader workers.
        self._parts = [replace(part, run=step.run) for part, step in zip(parts, self._steps, strict=True)]
        self._locates, self._options, self._held_out = locates, options, held_out
        self._screen = replace(screen, holds_out=False)
        for part in parts:
            if part.source.max_repeats % 1:
                raise ValueError(f"A stream repeats only whole, so give {part.source.alias!r} a whole max_repeats.")
        if options.total_tokens and parts[1:] and parts[0].source.share is None:
            raise ValueError("With total_tokens, streams would be taken from the first alone. Give each a `share`.")
        job = parts[0].job
        self.report = Report(name=name, streamed=True, row_capacity=job.row_capacity, share_of=options.share_of)
        shares = {f"share_asked of {part.source.alias}": part.source.share for part in parts}
        mixing = {"share_of": options.share_of, "total_tokens": options.total_tokens, **shares}
        inputs = key_of(
            [table_key(part.head) for part in parts], self._screen.benchmarks and self._screen.benchmarks.key
        )
        self.report.lineage = Lineage(inputs, job.token_settings() | job.row_settings() | mixing)
        self._merger = ColumnMerger(
            parts,
            [step.select(part.head, 0, locate) for part, step, locate in zip(parts, self._steps, locates, strict=True)],
        )
        self._start()

    def _start(self) -> None:
        self._removed: list[Removal] = []
        self._out = Notes()
        self.report.removed = self._removed
        for part, step in zip(self._parts, self._steps, strict=True):
            vars(step.report).update(vars(Report(name=step.report.name)))
            self.report.sources[part.source.alias] = SourceReport(share_asked=part.source.share)
        for source, held_out in zip(self.report.sources.values(), self._held_out, strict=False):
            source.held_out = held_out.evaluated

    def __call__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        self._start()
        aliases, numbers, left = self._merger.aliases, count(), self._options.total_tokens or np.inf
        started = time.perf_counter()
        for window in self._in_turn() if self._parts[0].source.share is None else self._by_share():
            window = _at_most(window, left)
            left -= sum(each.selection.tokens.sum() for each in window)
            tables = self._arranged(window)
            self.report.seconds += time.perf_counter() - started
            for table in tables:
                for bounds in cut(row_sizes(table), CHUNK_BYTES):
                    for row in rows_from_table(table[slice(*bounds)]):
                        yield next(numbers), row | {alias: row[stored] for alias, stored in aliases.items()}
            if left <= 0:
                return
            started = time.perf_counter()
        if left < np.inf:
            warn(
                f"total_tokens is {self._options.total_tokens:,}, but the streams allow only "
                f"{self.report.tokens_out:,}. A trainer that needs more reads the mixture again from its start."
            )

    def _arranged(self, window: Sequence[_Examples]) -> list[pa.Table]:
        ends = np.cumsum([len(each.places) for each in window])[:-1]
        ranks = np.argsort(np.argsort(np.concatenate([each.places for each in window]), kind="stable"))
        selection = self._merger.merged([(each.owner, each.selection) for each in window], np.split(ranks, ends))
        selection.count(self._out)
        tables = list(arrange(selection, self._parts[0].job, self._out))
        for each in window:
            source = self.report.sources[self._parts[each.owner].source.alias]
            source.rows += len(np.unique(each.selection.rows))
            source.tokens += int(each.selection.tokens.sum())
            source.trained_tokens += int(each.selection.trained.sum())
        self.report.recount([step.report for step in self._steps], self._out.counts)
        return tables

    def _in_turn(self) -> Iterator[list[_Examples]]:
        return ([examples] for owner in range(len(self._parts)) for examples in self._read(owner, 1))

    def _by_share(self) -> Iterator[list[_Examples]]:
        """Each window is an equal stretch of the scale. The last one ends where a source does."""
        shares = {owner: part.source.share for owner, part in enumerate(self._parts) if part.source.share}
        readers = {owner: self._read(owner, share) for owner, share in shares.items()}
        waiting = [next(reader) for reader in readers.values()]
        reached = {each.owner: each.places[-1] for each in waiting}
        stretch, end = max(reached[owner] * share for owner, share in shares.items()), np.inf
        for stop in (stretch * number for number in count(1)):
            for owner, reader in readers.items():
                while reached[owner] < min(stop, end):
                    if (more := next(reader, None)) is None:
                        end = reached[owner]
                    else:
                        reached[owner] = more.places[-1]
                        waiting.append(more)
            if waiting:
                yield [each.take(each.places <= min(stop, end)) for each in waiting]
            if end <= stop:
                return
            waiting = [each.take(each.places > stop) for each in waiting if each.places[-1] > stop]

    def _read(self, owner: int, share: float) -> Iterator[_Examples]:
        """At least one window, and none that is empty."""
        part, before, unit = self._parts[owner], 0.0, self._options.share_of
        for repeat in range(int(part.source.max_repeats)):
            self.report.sources[part.source.alias].repeats = repeat + 1
            for selection in self._windows(owner, is_first_pass=repeat == 0):
                by_unit = {"tokens": selection.tokens, "trained_tokens": selection.trained}
                amounts = by_unit[unit] if unit in by_unit else 1 / np.bincount(selection.rows)[selection.rows]
                if amounts.any():
                    yield _Examples(owner, selection, places_of(amounts, share, before))
                before += amounts.sum()
            if not before:
                part.job.review(self._steps[owner].report)
                raise DataError(f"The source {part.source.alias!r} gives no {unit.replace('_', ' ')}. Remove it.")

    def _windows(self, owner: int, *, is_first_pass: bool) -> Iterator[Selection]:
        part, step, locate = self._parts[owner], self._steps[owner], self._locates[owner]
        step = step if is_first_pass else replace(step, report=Report(name=step.report.name))
        size, source = window_rows(part.head, part.job), self.report.sources[part.source.alias]
        evaluated = source.held_out  # How many of the held-out rows to come are in the evaluation set.
        # Unlike plain iteration, `iter` does not split the source between loader workers. Only one reads the mixture.
        for first, batch in zip(count(0, size), part.inputs.with_format(None).iter(size)):
            table, _ = step.table_of(batch)
            selection = step.select(table, first, locate)
            if is_first_pass:
                step.review(len(table))
                source.rows_in += len(table)
            if benchmarks := self._screen.benchmarks:
                questions = self._screen.marks(table, step.job_for(table, first))["question"].to_numpy()
                selection = selection.take(np.flatnonzero(questions[selection.rows] < 0))
                for row in np.flatnonzero(questions >= 0).tolist() * is_first_pass:
                    matched = benchmarks.locate(questions[row])
                    self._removed.append(Removal(part.source.alias, locate(first + row), CONTAMINATED, matched))
                    source.contaminated += 1
            if self._held_out:
                is_held = self._held_out[owner].among(table, step.job_for(table, first))[selection.rows]
                rows = len(np.unique(selection.rows[is_held]))
                selection = selection.take(np.flatnonzero(~is_held))
                if is_first_pass:
                    self._out.dropped(NOT_EVALUATED, max(0, rows - evaluated))
                    evaluated = max(0, evaluated - rows)
            yield selection


def _at_most(window: list[_Examples], tokens: float) -> list[_Examples]:
    """Up to the example that reaches this many tokens."""
    places, sizes = (
        np.concatenate([each.places for each in window]),
        np.concatenate([each.selection.tokens for each in window]),
    )
    order = np.argsort(places)
    last = int(np.searchsorted(np.cumsum(sizes[order]), tokens))
    return window if last == len(order) else [each.take(each.places <= places[order[last]]) for each in window]
