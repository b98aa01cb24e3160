"""A mixture through the chain, whatever the kind of training."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from datasets import Dataset

from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import in_stream
from arrowfeed.io.origins import locate_row
from arrowfeed.planning.choosing import Choice, choose
from arrowfeed.planning.evaluation import evaluation_parts
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.planning.sources import MixedSource, Mixture, mix_options, seed_of
from arrowfeed.planning.stored import run_stored
from arrowfeed.planning.streams import run_streamed
from arrowfeed.settings.options import run_for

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
        for source in self.mixture.sources:
            args = self.mixture.args_of(source, self.args)
            locate: Any = in_stream
            if self.mixture.is_streamed and isinstance(rows := source.dataset, Dataset):
                rows = rows if source.share is None else rows.shuffle(seed_of(args), keep_in_memory=True)
                source, locate = replace(source, dataset=rows.to_iterable_dataset()), partial(locate_row, rows)
            elif self.mixture.sources[1:]:
                locate = partial(in_stream, name=source.alias)
            with self.mixture.naming(source):
                part = self.open_part(source, args)
            self.parts.append(
                replace(
                    part,
                    locate=locate,
                    run=replace(part.run, name=source.alias if self.mixture.sources[1:] else self.name),
                )
            )
        self._evaluated: list[SourceJob] = []
        if self._options.dedup != "off":
            self._evaluated = evaluation_parts(self.mixture.evaluation, self.parts, self.open_part, self.args)

    def prepare(self) -> tuple[Any, Report]:
        outcome = self.outcome()
        return outcome.dataset, outcome.report

    def outcome(self) -> Outcome:
        outcome = (run_streamed if self.mixture.is_streamed else run_stored)(self._plan())
        for at, rows in outcome.held_out.items():
            self._evaluate_on(at, rows)
        self._completed(outcome.report)
        return outcome

    def choose(self) -> Choice:
        choice = choose(self._plan())
        for at, rows in choice.held_out.items():
            self._evaluate_on(at, self.mixture.sources[at].dataset.select(rows, keep_in_memory=True))
        return choice

    def _plan(self) -> SplitPlan:
        shuffles = getattr(self.args, "shuffle_dataset", False) and self.parts[0].job.packing
        return SplitPlan(
            parts=self.parts,
            run=run_for(self.args, self.name),
            options=self._options,
            seed=seed_of(self.args),
            shuffle_seed=self.args.seed if shuffles else None,
            evaluated=self._evaluated,
        )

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
