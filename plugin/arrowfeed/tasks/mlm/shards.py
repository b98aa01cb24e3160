"""Prepares a corpus a few shards at a time and no further than the rows that are wanted.

A shard's tokens are keyed by its texts, so a rerun reads the source again but tokenizes nothing twice. Where the
corpus has a version, that and the shard's place stand in for the texts, and finished shards are not even read.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa
from datasets import Dataset

from arrowfeed.core.tables import lengths_of
from arrowfeed.engine.chain import lineage_of, token_stage
from arrowfeed.engine.entry import Entry, Facts
from arrowfeed.engine.executor import progress_bar
from arrowfeed.engine.job import Run
from arrowfeed.engine.report import UNREADABLE, Report
from arrowfeed.engine.stage import Advance, Stage, Task
from arrowfeed.engine.steps import assembling, select_from, tokenizing, whole_window
from arrowfeed.engine.stored import StoredDataset
from arrowfeed.io.compat import positions_of
from arrowfeed.io.dataset_rows import Bounds, DatasetRows
from arrowfeed.tasks.mlm.corpus import Corpus
from arrowfeed.tasks.mlm.reading import CORPUS_BLOCK_BYTES, Block, CorpusReader, Place
from arrowfeed.tasks.mlm.rows import Leftover, MLMJob, UnmaskedRows

# Ranks divide this many shards between them at most, since each holds the texts of all.
_MOST_AT_ONCE = 8

TokenShard = tuple[Entry, bool]
"""A shard of tokens, and whether it is the corpus's last."""


class Builder:
    """Unlike `run_stored`, it never sees the whole source, so each shard of tokens is a window of its own."""

    def __init__(self, corpus: Corpus, job: MLMJob, run: Run, *, shard_texts: int) -> None:
        self._corpus, self._job, self._run, self._shard_texts = corpus, job, run, shard_texts
        self._token_stage = token_stage(job, run)
        self._blocks: Iterator[Block] = iter(())
        self._next_place: Place | None = None

    def build(self, most_rows: int | None) -> tuple[list[Entry], list[Entry], Report]:
        """Return the shards of tokens and of rows, which may hold more than `most_rows`, and their report."""
        started, made = time.perf_counter(), 0
        report, tokens, rows = Report(name=self._run.name, row_capacity=self._job.layout.capacity), [], []
        with progress_bar(None, self._run.label("Preparing"), " rows") as progress:
            for source, entry in self._assembled():
                tokens.append(source)
                rows.append(entry)
                report.add(source.facts["counts"])
                report.skipped += source.facts.get("skipped", [])
                progress.update(count := entry.facts["counts"].get("totals", {}).get("rows_out", 0))
                made += count
                if most_rows is not None and made >= most_rows:
                    break
        report.add_shards(rows, tokens)
        report.skipped = list(dict.fromkeys(report.skipped + self._corpus.bad.skipped))
        if unreadable := self._corpus.count_unreadable(self._corpus.bad.skipped):
            report.dropped[UNREADABLE] = unreadable
        report.lineage, report.seconds = lineage_of(self._job, tokens), time.perf_counter() - started
        return tokens, rows, report

    def _assembled(self) -> Iterator[tuple[Entry, Entry]]:
        """Yield each shard of tokens with its shard of rows. Joined rows run on, so those are made one at a time."""
        stage, leftover = Stage(self._job.kind, self._job.row_settings()), None
        waves = self._at_a_version if self._corpus.version else self._by_content
        for wave in self._on_the_cluster() if self._run.executor.is_remote else waves():
            for shards in [[shard] for shard in wave] if self._job.layout.joining else [wave]:
                tasks = [self._rows_task(*shard, leftover) for shard in shards]
                entries = self._run.executor.run(stage, [0] * len(tasks), tasks.__getitem__)
                leftover = entries[-1].facts["leftover"]
                yield from zip((tokens for tokens, _ in shards), entries, strict=True)

    def _by_content(self) -> Iterator[list[TokenShard]]:
        blocks, size = CorpusReader(self._corpus).blocks(Place(), self._shard_texts), self._run.executor.peers.size
        while wave := list(islice(blocks, min(size, _MOST_AT_ONCE))):
            tasks = [self._tokens_task(block.texts) for block in wave]
            entries = self._run.executor.run(self._token_stage, [0] * len(tasks), tasks.__getitem__)
            yield [(entry, block.after is None) for entry, block in zip(entries, wave, strict=True)]

    def _on_the_cluster(self) -> Iterator[list[TokenShard]]:
        """Each block of `_by_content` is read by a worker. Waves grow, so that few are made beyond `most_rows`."""
        corpus: Any = self._corpus
        bounds, size = list(corpus.blocks(self._shard_texts, CORPUS_BLOCK_BYTES)), _MOST_AT_ONCE

        def task_of(wave: list[Bounds], at: int) -> Task:
            known = len(corpus.bad.skipped)
            task = self._tokens_task(corpus.texts(*wave[at]))
            if skipped := corpus.bad.skipped[known:]:
                return Task(lambda: [task.parents(), skipped], _noting(task, lambda: {"skipped": skipped}).build)
            return task

        while wave := bounds[:size]:
            entries = self._run.executor.run(self._token_stage, [0] * len(wave), partial(task_of, wave))
            bounds, size = bounds[size:], 4 * size
            yield [(entry, not bounds and entry is entries[-1]) for entry in entries]

    def _at_a_version(self) -> Iterator[list[TokenShard]]:
        """Only a shard tells where the next begins. One process downloads it, and the others wait."""
        corpus, place = self._corpus, list(Place())
        while place is not None:
            address = [corpus.version, corpus.column, place, self._shard_texts]
            task = Task(address.copy, partial(self._download, Place(*place)))
            entry = self._run.executor.run_one(self._token_stage, task)
            place = entry.facts["after"]
            yield [(entry, place is None)]

    def _download(self, place: Place, facts: Facts, advance: Advance) -> Iterator[pa.Table]:
        if place != self._next_place:
            self._blocks = CorpusReader(self._corpus).blocks(place, self._shard_texts)
        known = len(self._corpus.bad.skipped)
        texts, self._next_place = next(self._blocks)
        yield from self._tokens_task(texts).build(facts, advance)
        facts.update(after=self._next_place, skipped=self._corpus.bad.skipped[known:])

    def _tokens_task(self, texts: pa.Array) -> Task:
        return tokenizing(self._job, self._run, partial(pa.table, {"text": texts}), None)

    def _rows_task(self, tokens: Entry, is_last: bool, leftover: Leftover) -> Task:
        job = replace(self._job, leftover=leftover, is_last=is_last)
        texts = tokens.facts["counts"].get("totals", {}).get("rows_in", 0)
        select = partial(select_from, lambda: whole_window(tokens.read(), texts), job, None)
        task = assembling(job, select, texts, lambda: [tokens.name, leftover, is_last])
        return _noting(task, lambda: {"leftover": job.leftover})


def _noting(task: Task, further: Callable[[], Facts]) -> Task:
    """Return a task that also stores these facts, which are asked for once its rows are made."""

    def build(facts: Facts, advance: Advance) -> Iterator[pa.Table]:
        yield from task.build(facts, advance)
        facts.update(further())

    return Task(task.parents, build)


class StoredRows:
    """The rows of a Dataset as flat buffers, found without a copy. Its shards may lie in a bucket."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self._positions = dataset, positions_of(dataset)
        batches = [] if isinstance(dataset, StoredDataset) else dataset.data.table.to_batches()
        self._parts = [UnmaskedRows.from_arrow(batch) for batch in batches if len(batch)]
        self._starts = list(accumulate(map(len, self._parts), initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        """A Dataset that is mapped from files is pickled as their paths."""
        return type(self), (self.dataset,)

    def find(self, row: int) -> tuple[UnmaskedRows, int]:
        if isinstance(self.dataset, StoredDataset):
            return UnmaskedRows.from_arrow(self.dataset.take_here([row], self.dataset.column_names)), 0
        position = row if self._positions is None else self._positions[row]
        part = bisect_right(self._starts, position) - 1
        return self._parts[part], position - self._starts[part]

    def tokens_from(self, row: int) -> int:
        rest = DatasetRows(self.dataset, ["input_ids"])
        [tokens] = rest.each(lambda start: int(lengths_of(rest.read(start, len(rest))["input_ids"]).sum()), [row])
        return tokens
