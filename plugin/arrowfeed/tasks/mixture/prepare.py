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
from arrowfeed.tasks.mixture.parts import SourceJob
from arrowfeed.tasks.mixture.sources import MixedSource, Mixture, check_stream_options, mix_options, seed_of
from arrowfeed.tasks.mixture.stored import StoredMixture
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
        check_stream_options(self._options, is_streamed=self.mixture.is_streamed)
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

    def prepare(self) -> tuple[Any, Report]:
        """A Dataset or a stream."""
        if self.mixture.is_streamed:
            stream = MixedStream(self.parts, self._locates, self._options, self.name)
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
        choice = choose(self.mixture, self.parts, self._options, seed_of(self.args), run_for(self.args, self.name))
        sources = [(self.mixture.sources[at], rows) for at, rows in choice.held_out.items()]
        self.mixture.held_out = {
            source.alias: self.mixture.alone(source, self.args, source.dataset.select(rows, keep_in_memory=True))
            for source, rows in sources
        }
        return choice

    def _completed(self, report: Report) -> Report:
        checks = {part.source.alias: part.check for part in self.parts if part.check}
        named = [f"{alias}: {check}" if self.parts[1:] else check for alias, check in checks.items()]
        report.check, report.seconds = "\n".join(named) or None, time.perf_counter() - self._started
        report.mixing = self._options.asked()
        return report
