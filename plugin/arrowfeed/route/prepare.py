"""`prepare_splits`, which every trainer, every command and `prepare_dataset` call.

For each split, a user's override sees the raw rows first. Then each source gets a host, which builds its job and checks
a sample, and one of the two drivers prepares them together. Whatever cannot be prepared exactly is left to the hosts.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.parallel import cheap_allocation
from arrowfeed.engine.chain import start_workers
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import in_stream
from arrowfeed.engine.workers import WORKERS
from arrowfeed.hosts.host import Host
from arrowfeed.hosts.prepared import add_earlier_report
from arrowfeed.hosts.sample_check import Mismatch
from arrowfeed.io.origins import locate_row
from arrowfeed.io.prepared import prepared_splits
from arrowfeed.planning.earlier_weights import weighted_in_dataset
from arrowfeed.planning.parts import SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan, naming_place, naming_source
from arrowfeed.planning.stored import run_stored
from arrowfeed.planning.streams import run_streamed
from arrowfeed.route.compared import parts_to_compare
from arrowfeed.route.examine import examined, with_a_source_for_each_shape, with_turn_losses_for_chats
from arrowfeed.route.fallback import MISMATCH, left_to_the_host, mixed_by_the_host, with_sources_joined
from arrowfeed.route.kinds import Kind
from arrowfeed.route.override import Override
from arrowfeed.route.request import DataSplit, Request, SplitResult
from arrowfeed.settings.options import publish
from arrowfeed.settings.resolved import Settings

NO_DEDUP_FOR_STREAMS = "`dedup` needs all rows at once, which a stream lacks. Turn it or streaming off."


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    train: SplitResult | None
    evaluation: dict[str | None, SplitResult]
    """By the keys that the trainer gives its sets. A single set has the key None."""
    settings: Settings
    """For any evaluation set that is prepared later."""

    @property
    def splits(self) -> list[SplitResult]:
        return [rows for rows in (self.train, *self.evaluation.values()) if rows is not None]

    @property
    def eval_dataset(self) -> Any:
        """What a trainer takes as its `eval_dataset`."""
        datasets = {key: rows.dataset for key, rows in self.evaluation.items()}
        return datasets.get(None, datasets or None)


@WORKERS.kept()
@cheap_allocation()
def prepare_splits(
    request: Request, processing_class: Any, reports: dict[str, Report], override: Override | None = None
) -> PreparedRequest:
    """Prepare the training set, the rows that are held out of it and the evaluation sets. `reports` gets each one's."""
    route = _Route(request, processing_class, reports)

    def run(splits: list[DataSplit]) -> list[SplitResult]:
        if override is None:
            return route.prepare(splits)
        return override.around(route.prepare, list(map(with_a_source_for_each_shape, splits)))

    waiting, train, given = dict(request.evaluation), None, {}
    if request.train is not None:
        # `dedup` compares with the evaluation sets, so their rows must have been through the override as well.
        compared = list(waiting) if request.train.settings.dedup != "off" else []
        train, *others = run([request.train, *map(waiting.pop, compared)])
        given = dict(zip(compared, others, strict=True))

    raw, held_out = train.held_out if train else {}, {}
    if both := raw.keys() & request.evaluation.keys():
        raise ValueError(f"{min(both)!r} names both a source and an evaluation set. Rename one of them.")
    for alias, split in raw.items():
        is_only_set = len(raw) == 1 and not request.evaluation
        with naming_place(f"the rows that test_split_size holds out of {alias!r}"):
            [rows] = route.prepare([replace(split, name="eval") if is_only_set else split])
        held_out[None if is_only_set else alias] = rows if override is None else override.finish(rows)

    given |= {key: run([split])[0] for key, split in waiting.items()}
    settings = request.settings.without_mixing().changed(trains_completions_only=route.completion_only)
    return PreparedRequest(train=train, evaluation=held_out | given, settings=settings)


class _Route:
    """Prepares the splits of one request, the training set first."""

    def __init__(self, request: Request, processing_class: Any, reports: dict[str, Report]) -> None:
        self._kind, self._processing_class, self._reports = request.kind, processing_class, reports
        self.completion_only = request.settings.trains_completions_only

    def prepare(self, splits: Sequence[DataSplit]) -> list[SplitResult]:
        """Prepare each of these. `dedup` compares the first with the others."""
        first, *others = (self._examined(split) for split in splits)
        return [self._published(first, others), *(self._published(split, ()) for split in others)]

    def _examined(self, split: DataSplit) -> DataSplit:
        if split.processing_class is None:
            split = replace(split, processing_class=self._processing_class)
        return examined(split, self._kind)

    def _published(self, split: DataSplit, compared: Sequence[DataSplit]) -> SplitResult:
        if split.is_plain:
            split = split.changed(trains_completions_only=self.completion_only)
        rows = _prepared(split, self._kind, compared)
        if split.name == "train":
            self.completion_only = rows.completion_only
        publish(self._reports, rows.report, split.name, split.settings.config)
        return rows


def _prepared(split: DataSplit, kind: Kind, compared: Sequence[DataSplit]) -> SplitResult:
    started = time.perf_counter()

    def by_the_host(reason: str) -> SplitResult:
        if not split.settings.skip_prepare_dataset:  # Otherwise the rows may be trees already.
            _check_trees(split, kind, f"TRL's own preparation is used ({reason})")
        one = with_sources_joined(split, reason)
        return _rows(one, hosts, left_to_the_host(one, kind, reason), started)

    hosts: list[Host] = []
    _check_weights(split, kind)
    if reason := split.settings.unprepared:
        return by_the_host(reason)
    split = with_turn_losses_for_chats(split, kind)
    hosts = [kind.host_of(each, split.settings_of(each), split.processing_class, split.name) for each in split.sources]
    for host in hosts:
        with naming_source(host.source.alias, len(hosts)):
            host.check_folder(is_mixed=not split.takes_one_source_whole)
    if split.takes_one_source_whole and (outcome := hosts[0].ready()):
        return _rows(split, hosts, outcome)
    for host in hosts:
        if reason := host.obstacle():
            return by_the_host(reason)

    plan = _plan(split, hosts, kind, compared)
    for part in () if split.is_streamed else plan.parts:
        start_workers(part.inputs, part.job, part.run)
    try:
        check = _checked(hosts, plan.parts)
    except Mismatch as mismatch:
        library = hosts[0].library
        warn(
            f"arrowfeed and this release of {library} prepare a sample of the {split.name} dataset differently "
            f"({mismatch}), so {library}'s own, slower preparation is used. A newer arrowfeed may know this release."
        )
        if split.is_streamed or split.takes_one_source_whole or split.settings.tree_rows is True:
            return by_the_host(MISMATCH)
        return _rows(split, hosts, mixed_by_the_host(split, kind, plan), started)

    outcome = run_streamed(plan) if split.is_streamed else run_stored(plan)
    report = outcome.report
    report.check, report.mixing = check, plan.options.asked()
    report.training_template = any(host.uses_training_template for host in hosts)
    if (size := plan.options.test_split_size) and report.lineage:
        report.lineage.settings.update({"test_split_size": size, "seed of the held-out rows": plan.seed})
    if plan.takes_one_source_whole:
        add_earlier_report(report, hosts[0].dataset)
    return replace(_rows(split, hosts, hosts[0].finish(outcome, plan), started), plan=plan)


def _plan(split: DataSplit, hosts: Sequence[Host], kind: Kind, compared: Sequence[DataSplit]) -> SplitPlan:
    settings, parts, is_one = split.settings, [], len(hosts) == 1
    if split.is_streamed and settings.dedup != "off":
        raise ValueError(NO_DEDUP_FOR_STREAMS)
    tree_obstacle = next(filter(None, (host.tree_obstacle() for host in hosts)), None)
    _check_trees(split, kind, tree_obstacle)
    for host in hosts:
        alias, rows, order = host.source.alias, host.dataset, None
        locate: Any = in_stream if is_one else partial(in_stream, name=alias)
        if was_stored := split.is_streamed and isinstance(rows, Dataset):
            if host.source.share is not None:  # It may use only the first rows, which are then a fair sample.
                order = np.random.default_rng(settings.mixing_seed).permutation(len(rows))
                rows = rows.select(order, keep_in_memory=True)
            host.source, locate = replace(host.source, dataset=rows.to_iterable_dataset()), partial(locate_row, rows)
        with naming_source(alias, len(hosts)):
            part = host.part()
        run = replace(part.run, name=split.name if is_one else alias)
        parts.append(replace(part, locate=locate, run=run, was_stored=was_stored, order=order))
    return SplitPlan(
        parts=parts,
        run=parts[0].run if is_one else settings.run(split.name),
        options=settings.mixing,
        seed=settings.mixing_seed,
        shuffle_seed=settings.seed if settings.shuffle_dataset and parts[0].job.packing else None,
        evaluated=parts_to_compare(compared, kind, parts),
        tree_rows=settings.tree_rows,
        tree_obstacle=tree_obstacle,
    )


def _check_weights(split: DataSplit, kind: Kind) -> None:
    for source in split.sources:
        if split.name == "train" and not kind.host.has_trace and weighted_in_dataset(source.dataset):
            raise DataError(f"The rows were prepared with weights, which {kind.title} cannot apply. Leave them out.")
        settings = split.settings_of(source)
        asked = {
            "loss_weight": source.loss_weight != 1,
            "a weight in dataset_columns": "weight" in (settings.columns or {}) and split.name == "train",
            "keep_columns": bool(settings.keep_columns) and not kind.host.has_trace,
        }
        for name in (name for name, is_asked in asked.items() if is_asked):
            if not kind.host.has_trace:
                raise ValueError(f"{kind.title} cannot apply {name}. Only SFT, DPO, KTO and reward training do.")
            if settings.unprepared:
                raise ValueError(
                    f"Only arrowfeed's own preparation applies {name}, and it is not used here ({settings.unprepared})."
                )


def _check_trees(split: DataSplit, kind: Kind, obstacle: str | None) -> None:
    if obstacle and kind.name == "sft" and split.settings.tree_rows is True:
        raise ValueError(
            f'tree_rows is True, but the {split.name} dataset cannot have trees: {obstacle}. Set it to "auto" or False.'
        )


def _checked(hosts: Sequence[Host], parts: Sequence[SourceJob]) -> str | None:
    """Return a line for each source that was compared with its host's library, or raise `Mismatch`."""
    lines = []
    for host, part in zip(hosts, parts, strict=True):
        with naming_source(part.source.alias, len(parts)):
            if line := host.check(part):
                lines.append(line if len(parts) == 1 else f"{part.source.alias}: {line}")
    return "\n".join(lines) or None


def _rows(split: DataSplit, hosts: Sequence[Host], outcome: Outcome, started: float | None = None) -> SplitResult:
    if started is not None:
        outcome.report.seconds = time.perf_counter() - started
    labels = [label for host in hosts for label in host.labels(None if split.is_plain else host.source.alias)]
    # TRL decides it by the first training row. Mixed rows and prepared ones have no such row.
    has_decided = split.is_plain and hosts and not prepared_splits(hosts[0].dataset)
    return SplitResult(
        name=split.name,
        dataset=outcome.dataset,
        report=outcome.report,
        held_out={split.sources[at].alias: split.held_out(at, rows) for at, rows in outcome.held_out.items()},
        labels=labels,
        completion_only=hosts[0].completion_only if has_decided else None,
        locate=outcome.locate if split.settings.max_batch_tokens else None,
    )
