"""A mixture's chosen rows, cut and packed from the cached tokens of its sources."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import groups_of
from arrowfeed.engine import chain, steps
from arrowfeed.engine.entry import Entry, Facts
from arrowfeed.engine.executor import Advance, Stage, Task
from arrowfeed.engine.job import Run, Selection
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.load import open_dataset
from arrowfeed.engine.report import CUT_TOTALS, Lineage, Report
from arrowfeed.engine.seen import RowKeys
from arrowfeed.engine.workers import WORKERS
from arrowfeed.io.dataset_rows import Bounds, DatasetRows, cut
from arrowfeed.planning.choosing import Choice, choose
from arrowfeed.planning.parts import ColumnMerger, SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan


@WORKERS.kept()
def run_stored(plan: SplitPlan) -> Outcome:
    """Prepare sources that are all Datasets, through the store."""
    first = plan.parts[0]
    if plan.takes_one_source_whole:
        seed = plan.shuffle_seed
        order = None if seed is None else np.random.default_rng(seed).permutation(len(first.inputs))
        dataset, report = chain.prepare(first.inputs, first.job, plan.run, order)
        return Outcome(dataset=dataset, report=report)
    stored = StoredMixture(plan.parts, choice := choose(plan))
    if plan.shuffle_seed is not None:
        stored.shuffle(plan.shuffle_seed)
    entries = stored.entries(plan.run)
    held_out = {
        at: plan.parts[at].source.dataset.select(rows, keep_in_memory=True) for at, rows in choice.held_out.items()
    }
    dataset = open_dataset(entries, first.source.dataset.features, stored.aliases, first.run.executor)
    return Outcome(dataset=dataset, report=choice.report, held_out=held_out, entries=entries)


class StoredMixture:
    def __init__(self, parts: Sequence[SourceJob], choice: Choice) -> None:
        self._parts, self._choice, self._job = parts, choice, parts[0].job
        self._rows = [DatasetRows(part.source.dataset) for part in parts]
        self._executor, none = parts[0].run.executor, choice.rows[:0].copy()
        self._merger = self._executor.call(
            lambda: ColumnMerger(parts, [self._select(at, none, Notes()) for at in range(len(parts))])
        )
        self.aliases = self._merger.aliases

    def shuffle(self, seed: int) -> None:
        order = np.random.default_rng(seed).permutation(len(self._choice.rows))
        if any(own.is_large for own in self._choice.tokens):
            order = order[np.argsort(self._spread_in_blocks(order, seed), kind="stable")]
        self._choice = replace(self._choice, owners=self._choice.owners[order], rows=self._choice.rows[order])

    def _spread_in_blocks(self, order: np.ndarray, seed: int) -> np.ndarray:
        """Each source's rows go a block of shards at a time, and are spread evenly among those of the others."""
        places = np.empty(len(order))
        for owner, at in groups_of(self._choice.owners[order]).items():
            blocks = self._choice.tokens[owner].blocks_of(self._choice.rows[order[at]], seed)
            places[at[np.argsort(blocks, kind="stable")]] = np.linspace(0, 1, len(at))
        return places

    def entries(self, run: Run) -> list[Entry]:
        """Counts what they hold in the choice's report."""
        choice, report, sizes = self._choice, self._choice.report, np.empty(len(self._choice.rows), np.int64)
        for owner, at in groups_of(choice.owners).items():
            rows = self._rows[owner] if self._job.keeps_columns else self._parts[owner].inputs
            sizes[at] = rows.sizes(0, len(rows))[choice.rows[at]]
        tokens = sum(source.tokens for source in report.sources.values())
        windows = chain.plan_windows(
            self._job,
            partial(cut, sizes),
            int(sizes.sum()),
            tokens,
            lambda bounds: self._executor.call(lambda: self._selection(bounds, Notes()).tokens),
        )
        settings = [[part.job.row_settings(), self._key_of_other_columns(at)] for at, part in enumerate(self._parts)]
        stage = Stage(self._job.kind, {"sources": settings, "columns": str(self._merger.schema)})
        entries = run.executor.run(
            stage, chain.counts(windows), lambda at: self._task(windows[at]), run.label("Mixing")
        )
        stored = [entry for own in choice.tokens for entry in own.entries]
        report.add_shards(entries, stored)
        self._warn_of_cuts(report)
        mixed = {
            f"{name} of {alias}": getattr(source, name)
            for alias, source in report.sources.items()
            for name in ("share_asked", "rows")
        }
        lineage = chain.lineage_of(self._job, stored)
        report.lineage = Lineage(lineage.input, lineage.settings | mixed, reordered=bool(self._job.row_capacity))
        return entries

    def _task(self, bounds: Bounds) -> Task:
        owners, rows = self._choice.owners[slice(*bounds)], self._choice.rows[slice(*bounds)]

        def parents() -> list[str]:
            own = [self._choice.tokens[owner].key(rows[at]) for owner, at in groups_of(owners).items()]
            return [table_key(pa.table([owners], ["source"])), *own]

        def build(facts: Facts, advance: Advance) -> Iterator[pa.Table]:
            selection = self._selection(bounds, notes := Notes())
            selection.count(notes)
            for table in steps.arrange(selection, self._job, notes):
                advance(0)
                yield table
            advance(len(rows))
            facts.update(counts=notes.counts)

        return Task(parents, build)

    def _selection(self, bounds: Bounds, notes: Notes) -> Selection:
        groups, rows = groups_of(self._choice.owners[slice(*bounds)]), self._choice.rows[slice(*bounds)]
        selections = [(owner, self._select(owner, rows[at], notes)) for owner, at in groups.items()]
        # A job may put its examples in another order than their rows, and they keep it.
        return self._merger.merged(selections, [np.sort(groups[owner][own.rows]) for owner, own in selections])

    def _select(self, owner: int, rows: np.ndarray, notes: Notes) -> Selection:
        """Only its cuts go to `notes`. What it drops has been counted for the whole source."""
        window = self._choice.tokens[owner].window(rows, partial(self._rows[owner].take, rows))
        selection = self._parts[owner].job.select(window, own := Notes())
        for name, amount in own.counts.get("totals", {}).items():
            if name in CUT_TOTALS:
                notes.count("totals", name, amount)
        return selection

    def _warn_of_cuts(self, report: Report) -> None:
        """The job warns of them, and is shown nothing else, since each source has been reviewed."""
        drawn = Report(name=report.name, rows_in=sum(source.rows for source in report.sources.values()))
        vars(drawn).update({name: getattr(report, name) for name in (*CUT_TOTALS, "tokens_out", "tokens_trained")})
        if drawn.tokens_cut and drawn.tokens_trained:
            self._job.review(drawn)

    def _key_of_other_columns(self, owner: int) -> str | None:
        dataset, read = self._parts[owner].source.dataset, self._parts[owner].inputs.columns
        others = DatasetRows(dataset, [name for name in dataset.column_names if name not in read])
        if not (self._job.keeps_columns and others.columns):
            return None
        keys = RowKeys(others, self._parts[owner].run.executor.store.seen)
        bounds = self._choice.tokens[owner].bounds
        return key_of(list(others.each(lambda own: keys.of(range(*own), partial(others.read, *own)), bounds)))
