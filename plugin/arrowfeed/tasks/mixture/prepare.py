"""A mixture through the chain, whatever the kind of training."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from datasets import Dataset

from arrowfeed.engine.entry import Entry
from arrowfeed.engine.load import open_dataset
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import in_stream
from arrowfeed.engine.workers import WORKERS
from arrowfeed.io.compat import stream_of
from arrowfeed.io.origins import locate_row
from arrowfeed.tasks.mixture.choosing import Choice, choose
from arrowfeed.tasks.mixture.evaluation import evaluation_parts
from arrowfeed.tasks.mixture.look_ahead import Reader, split_streams
from arrowfeed.tasks.mixture.parts import SourceJob
from arrowfeed.tasks.mixture.screening import Screen
from arrowfeed.tasks.mixture.sources import MixedSource, Mixture, mix_options, seed_of
from arrowfeed.tasks.mixture.stored import StoredMixture
from arrowfeed.tasks.mixture.stream_openings import HeldOutRows, marked_batches
from arrowfeed.tasks.mixture.streams import MixedStream
from arrowfeed.tasks.options import run_for

OpenPart = Callable[[MixedSource, Any], SourceJob]
"""Finds the job for a source, under a config that has the source's settings."""


@dataclass
class Mixing:
    mixture: Mixture
    open_part: OpenPart
    args: Any
    name: str

    def __post_init__(self) -> None:
        self._started, self._options = time.perf_counter(), mix_options(self.args, self.name)
        if self.mixture.is_streamed and self._options.dedup != "off":
            raise ValueError("`dedup` needs all rows at once, which a stream lacks. Turn it or streaming off.")
        self.mixture.held_out = {}
        self.parts: list[SourceJob] = []
        self._locates: list[Any] = []
        for source in self.mixture.sources:
            args, locate = self.mixture.args_of(source, self.args), in_stream
            if self.mixture.is_streamed and isinstance(rows := source.dataset, Dataset):
                rows = rows if source.share is None else rows.shuffle(seed_of(args), keep_in_memory=True)
                source, locate = replace(source, dataset=rows.to_iterable_dataset()), partial(locate_row, rows)
            elif self.mixture.sources[1:]:
                locate = partial(in_stream, name=source.alias)
            with self.mixture.naming(source):
                part = self.open_part(source, args)
            self.parts.append(
                replace(part, run=replace(part.run, name=source.alias if self.mixture.sources[1:] else self.name))
            )
            self._locates.append(locate)
        self._evaluated: list[SourceJob] = []
        if self._options.dedup != "off":
            self._evaluated = evaluation_parts(self.mixture.evaluation, self.parts, self.open_part, self.args)

    def prepare(self) -> tuple[Any, Report]:
        """A Dataset or a stream."""
        if self.mixture.is_streamed:
            screen = Screen.of(self._options)
            for part in self.parts:
                screen.check(part.job)
            held_out = self._split_streams(screen)
            stream = MixedStream(self.parts, self._locates, self._options, self.name, screen, held_out)
            return stream_of(stream), self._completed(stream.report)
        entries, aliases, report = self.stored()
        return open_dataset(entries, self.parts[0].source.dataset.features, aliases, self.parts[0].run.executor), report

    @WORKERS.kept()
    def stored(self) -> tuple[list[Entry], Any, Report]:
        """The shards of rows, and their job's `aliases`."""
        stored = StoredMixture(self.parts, choice := self.choose())
        if getattr(self.args, "shuffle_dataset", False) and self.parts[0].job.packing:
            stored.shuffle(self.args.seed)
        return stored.entries(run_for(self.args, self.name)), stored.aliases, self._completed(choice.report)

    def choose(self) -> Choice:
        run = run_for(self.args, self.name)
        choice = choose(self.mixture, self.parts, self._evaluated, self._options, seed_of(self.args), run)
        for at, rows in choice.held_out.items():
            self._evaluate_on(at, self.mixture.sources[at].dataset.select(rows, keep_in_memory=True))
        return choice

    def _split_streams(self, screen: Screen) -> list[HeldOutRows]:
        if not self._options.test_split_size:
            return []
        readers: dict[str, Reader] = {}
        for source, part in zip(self.mixture.sources, self.parts, strict=True):
            # The rows that the job reads must line up with the user's own, so they are not shuffled here.
            if getattr(args := self.mixture.args_of(source, self.args), "shuffle_dataset", False):
                args.shuffle_dataset = False
                part = self.open_part(part.source, args)
            readers[source.alias] = partial(marked_batches, part, screen)
        streams = [part.source.dataset for part in self.parts]
        found = split_streams(streams, readers, self._options.test_split_size, seed_of(self.args))
        for at, (_, dataset) in enumerate(found):
            if dataset is not None:
                self._evaluate_on(at, dataset)
        return [HeldOutRows(split, len(dataset or ())) for split, dataset in found]

    def _evaluate_on(self, owner: int, rows: Dataset) -> None:
        source = self.mixture.sources[owner]
        self.mixture.held_out[source.alias] = self.mixture.alone(source, self.args, rows)

    def _completed(self, report: Report) -> Report:
        checks = {part.source.alias: part.check for part in self.parts if part.check}
        named = [f"{alias}: {check}" if self.parts[1:] else check for alias, check in checks.items()]
        report.check, report.seconds = "\n".join(named) or None, time.perf_counter() - self._started
        report.mixing = self._options.asked()
        if (size := self._options.test_split_size) and report.lineage:
            report.lineage.settings.update({"test_split_size": size, "seed of the held-out rows": seed_of(self.args)})
        return report
