"""The driver for stored data: the chosen rows of all sources, cut and packed from their cached tokens.

The chosen rows are divided into windows, and each window gives one shard of training rows. A shard is keyed by the
keys of its tokens and by how they are cut and packed, so another length tokenizes nothing again.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import groups_of, offsets_of
from arrowfeed.engine import chain, steps
from arrowfeed.engine.entry import Entry
from arrowfeed.engine.job import Job, Selection
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.load import open_dataset
from arrowfeed.engine.report import CUT_TOTALS, Report
from arrowfeed.engine.seen import RowKeys
from arrowfeed.engine.stage import Stage, Task
from arrowfeed.engine.window import StoredTokens, Tracer
from arrowfeed.engine.workers import WORKERS, Lazy
from arrowfeed.io.dataset_rows import Bounds, DatasetRows, cut
from arrowfeed.io.origins import locate_row
from arrowfeed.io.provenance import name_origins, origins_of_rows
from arrowfeed.planning.choosing import Choice, choose
from arrowfeed.planning.parts import ColumnMerger, SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.planning.tree_choice import in_final_form
from arrowfeed.rows.packing import Pieces
from arrowfeed.rows.tree_packing import FittedTrees
from arrowfeed.tasks.sft import SFTJob


@WORKERS.kept()
def run_stored(plan: SplitPlan) -> Outcome:
    """Prepare sources that are all Datasets. The result is memory-mapped from the store."""
    started = time.perf_counter()
    choice = choose(plan)
    plan = in_final_form(plan, choice.report, has_splits=lambda: choice.report.rows_added > 0)
    if not choice.report.tokens_masked:
        plan = replace(plan, parts=[replace(part, job=_without_labels(part.job)) for part in plan.parts])
    job, report, executor = plan.parts[0].job, choice.report, plan.run.executor
    chosen = _ChosenRows(plan, choice)
    windows = chosen.windows_of_all(report) if plan.takes_one_source_whole else chosen.windows_of_drawn(report)
    entries = executor.run(
        chosen.stage, chain.counts(windows), lambda at: chosen.task(windows[at]), plan.run.label("Arranging")
    )
    dataset = open_dataset(entries, plan.parts[0].source.dataset.features, chosen.aliases, executor)
    name_origins(dataset.info, chosen.origins)

    tokens = [entry for own in choice.tokens for entry in own.entries]
    report.add_shards(entries, tokens)
    report.lineage = chain.lineage_of(job, tokens)._replace(rows=chosen.key_without_places(entries))
    for alias, source in report.sources.items():
        report.lineage.settings.update({f"share_asked of {alias}": source.share_asked, f"rows of {alias}": source.rows})
    report.seconds = time.perf_counter() - started
    if plan.takes_one_source_whole:
        job.review(report)
    else:
        _warn_of_cuts(job, report)
    locate = None if job.has_trace or job.row_capacity else partial(chosen.place_of, windows, entries)
    return Outcome(dataset=dataset, report=report, held_out=held_out_rows(plan, choice), entries=entries, locate=locate)


def _without_labels(job: Job) -> Job:
    return job.training_every_token() if isinstance(job, SFTJob) else job


def held_out_rows(plan: SplitPlan, choice: Choice) -> dict[int, Dataset]:
    """Return the input rows that the choice holds out, by the number of their part."""
    sources = [part.source.dataset for part in plan.parts]
    return {at: sources[at].select(rows, keep_in_memory=True) for at, rows in choice.held_out.items()}


class _TracedRows:
    """What the trace needs of a source's input rows."""

    def __init__(self, part: SourceJob, *, is_alone: bool) -> None:
        dataset = part.inputs.dataset
        self._tracing, earlier = part.tracing(is_alone=is_alone)
        origins, self._places = origins_of_rows(dataset, part.source.alias, is_held_out=part.source.is_held_out)
        self.origins, self._settings = [*origins, *earlier], key_of(repr(self._tracing))
        self._rows = DatasetRows(dataset, self._tracing.columns_in(dataset.column_names))
        self._keys = RowKeys(self._rows, part.run.executor.store.seen) if self._rows.columns else None

    def key(self, rows: np.ndarray) -> Any:
        places = self._places.take(rows)
        columns = self._keys and self._keys.of(rows, partial(self._rows.take, rows))
        return [self._settings, table_key(pa.table([places.numbers, places.lines], ["origin", "line"])), columns]

    def tracer(self, rows: np.ndarray) -> Tracer:
        read = Lazy(partial(self._rows.take, rows) if self._keys else partial(pa.table, {}))
        return partial(self._tracing.trace, read, self._places.take(rows))


class _Source:
    """The stored tokens of one source, and the columns of its own that stay beside them."""

    def __init__(self, part: SourceJob, tokens: StoredTokens, *, is_alone: bool) -> None:
        self.job, self.tokens = part.job, tokens
        dataset = part.inputs.dataset
        unread = [name for name in dataset.column_names if name not in part.inputs.columns]
        self._others = DatasetRows(dataset, unread) if self.job.keeps_columns and unread else None
        self._other_keys = None if self._others is None else RowKeys(self._others, part.run.executor.store.seen)
        self.rows = part.inputs if self._others is None else DatasetRows(dataset)
        self.traced = _TracedRows(part, is_alone=is_alone) if self.job.has_trace else None

    def key(self, rows: np.ndarray) -> Any:
        """The key of the tokens covers the columns that the job reads, so only the others are hashed here."""
        keys = [self.tokens.key(rows), self.traced and self.traced.key(rows)]
        if self._others is not None and self._other_keys is not None:
            keys += [self.rows.columns, self._other_keys.of(rows, partial(self._others.take, rows))]
        return keys

    def selecting(self, rows: np.ndarray, *, traces: bool = False) -> steps.Select:
        """Return a function that drops and cuts the examples of these rows. It can be sent to a worker."""
        own_columns = Lazy(partial(self.rows.take, rows) if self.job.keeps_columns else partial(pa.table, {}))
        window = partial(
            self.tokens.window, rows, own_columns, self.traced.tracer(rows) if self.traced and traces else None
        )
        return partial(steps.select_from, window, self.job, chain.RowPlaces(self.rows.dataset, rows))


class _ChosenRows:
    """The input rows in the order in which they are trained on. A window is a run of them."""

    def __init__(self, plan: SplitPlan, choice: Choice) -> None:
        self._job, self._executor = plan.parts[0].job, plan.run.executor
        self._sources = list(map(partial(_Source, is_alone=len(plan.parts) == 1), plan.parts, choice.tokens))
        traced = (source.traced.origins for source in self._sources if source.traced)
        self.origins = [origin for origins in traced for origin in origins]
        self._picks = choice.picks if plan.shuffle_seed is None else self._shuffled(choice, plan.shuffle_seed)
        self._merger = self._executor.call(partial(self._merger_of, plan.parts)) if plan.parts[1:] else None
        self.aliases = (self._merger or self._job).aliases
        settings = {
            "sources": [source.job.row_settings() for source in self._sources],
            "aliases": self.aliases,
            "columns": self._merger and self._merger.types,
        }
        # A worker would have to import `datasets` for the merger, so several sources are arranged on threads.
        self.stage = Stage(self._job.kind, settings, start_seconds=None if self._merger else chain.START_SECONDS)

    def windows_of_all(self, report: Report) -> list[Bounds]:
        """Plan the windows of one whole source. Its rows are measured a slab at a time, and none is selected yet."""
        [source], job = self._sources, self._job

        def lengths(bounds: Bounds) -> np.ndarray:
            whole = self._executor.call(lambda: source.tokens.window(self._between(bounds)[1]).numbers("input_ids"))
            return Pieces.limited(whole[whole > 0], job.row_capacity, job.packing).lengths

        cutting = partial(source.rows.cut, order=self._picks and self._picks[1])
        sizes = self._sizes_of_trees if report.tree_rows else lengths
        return chain.plan_windows(job, cutting, source.rows.size, report.tokens_in, sizes)

    def windows_of_drawn(self, report: Report) -> list[Bounds]:
        """Plan the windows of rows that were drawn, by what they hold once they are cut."""
        assert self._picks is not None
        owners, rows = self._picks
        sizes = np.empty(len(rows), np.int64)
        for owner, at in groups_of(owners).items():
            source = self._sources[owner]
            sizes[at] = source.rows.sizes(0, len(source.rows))[rows[at]]

        def lengths(bounds: Bounds) -> np.ndarray:
            return self._executor.call(lambda: self._selecting(bounds)(Notes()).tokens)

        tokens = sum(source.tokens for source in report.sources.values())
        packed = self._sizes_of_trees if report.tree_rows else lengths
        return chain.plan_windows(self._job, partial(cut, sizes), int(sizes.sum()), tokens, packed)

    def _sizes_of_trees(self, bounds: Bounds) -> np.ndarray:
        def sizes() -> np.ndarray:
            trees = self._selecting(bounds)(Notes()).trees
            assert trees is not None
            return FittedTrees(trees, self._job.row_capacity).sizes

        return self._executor.call(sizes)

    def task(self, bounds: Bounds) -> Task:
        def parents() -> list[Any]:
            owners, rows = self._between(bounds)
            keys = [self._sources[owner].key(rows[at]) for owner, at in groups_of(owners).items()]
            return [table_key(pa.table([owners], ["source"])), *keys]

        return steps.assembling(self._job, self._selecting(bounds, traces=True), bounds[1] - bounds[0], parents)

    def key_without_places(self, entries: Sequence[Entry]) -> str:
        """Return a key of the tokens in these shards of rows."""
        tokens = [[entry.name for entry in source.tokens.entries] for source in self._sources]
        picks = self._picks and table_key(pa.table(list(self._picks), ["source", "row"]))
        return key_of(tokens, picks, self.stage.settings, [entry.rows for entry in entries])

    def place_of(self, windows: Sequence[Bounds], entries: Sequence[Entry], row: int) -> str:
        """Return where a row that is not packed came from. Its window's examples are selected again to find out."""
        starts = offsets_of(np.array([entry.rows for entry in entries]))
        window = int(np.searchsorted(starts, row, side="right")) - 1
        selected = self._executor.call(lambda: self._selecting(windows[window])(Notes()).rows)
        owner, input_row = (numbers[selected[row - starts[window]]] for numbers in self._between(windows[window]))
        return locate_row(self._sources[owner].rows.dataset, input_row)

    def _between(self, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
        """Return the source of each row of a window, and the row's number in that source."""
        if self._picks is None:
            return np.zeros(bounds[1] - bounds[0], np.int32), np.arange(*bounds)
        owners, rows = self._picks
        return owners[slice(*bounds)], rows[slice(*bounds)]

    def _selecting(self, bounds: Bounds, *, traces: bool = False) -> steps.Select:
        owners, rows = self._between(bounds)
        if (merger := self._merger) is None:
            return self._sources[0].selecting(rows, traces=traces)

        def select(notes: Notes) -> Selection:
            groups = groups_of(owners)
            selections = [
                (owner, self._sources[owner].selecting(rows[at], traces=traces)(notes)) for owner, at in groups.items()
            ]
            # A job may put its examples in another order than their rows, and they keep it.
            return merger.merged(selections, [np.sort(groups[owner][own.rows]) for owner, own in selections])

        return select

    def _merger_of(self, parts: Sequence[SourceJob]) -> ColumnMerger:
        return ColumnMerger(
            parts, [source.selecting(np.empty(0, np.int64), traces=True)(Notes()) for source in self._sources]
        )

    def _shuffled(self, choice: Choice, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Where many shards are packed, each source's rows go a block of shards at a time, spread among the others'."""
        order = np.random.default_rng(seed).permutation(len(choice.rows))
        owners, rows = choice.owners[order], choice.rows[order]
        if not self._job.row_capacity or not any(tokens.is_large for tokens in choice.tokens):
            return owners, rows
        places = np.empty(len(rows))
        for owner, at in groups_of(owners).items():
            blocks = choice.tokens[owner].blocks_of(rows[at], seed)
            places[at[np.argsort(blocks, kind="stable")]] = np.linspace(0, 1, len(at))
        order = np.argsort(places, kind="stable")
        return owners[order], rows[order]


def _warn_of_cuts(job: Job, report: Report) -> None:
    """The job is shown only the cuts of the drawn rows, since each source has been reviewed as a whole."""
    drawn = Report(name=report.name, rows_in=sum(source.rows for source in report.sources.values()))
    drawn.add({"totals": {name: getattr(report, name) for name in (*CUT_TOTALS, "tokens_out", "tokens_trained")}})
    if (drawn.tokens_cut or drawn.trained_cut) and drawn.tokens_trained:
        job.review(drawn)
