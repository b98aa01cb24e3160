"""The way back to the host's own preparation, for a split that arrowfeed does not or cannot prepare exactly."""

import re
from collections.abc import Sequence
from dataclasses import replace

from datasets import Dataset, concatenate_datasets

from arrowfeed.core.ragged import groups_of
from arrowfeed.engine.report import Report
from arrowfeed.hosts.fallback import refuse_weights
from arrowfeed.hosts.held_out import HostOpenings, split_for_host
from arrowfeed.hosts.prepared import add_earlier_report
from arrowfeed.hosts.trl import shuffled_as_trl
from arrowfeed.planning.choosing import choose
from arrowfeed.planning.earlier_weights import weighted_in_dataset
from arrowfeed.planning.parts import MixedSource
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.planning.stored import held_out_rows
from arrowfeed.route.kinds import Kind
from arrowfeed.route.request import DataSplit

MISMATCH = "the sample check found a difference"

_TOKEN_COLUMN = re.compile(r".*_(ids|masks?)|labels?|seq_lengths|margin")


def with_sources_joined(split: DataSplit, reason: str) -> DataSplit:
    """Return the split with its sources joined into one, as TRL would join them."""
    if split.takes_one_source_whole:
        return split
    if needed := beyond_joining(split):
        raise ValueError(
            f"Only arrowfeed's own preparation applies {', '.join(needed)}, and it is not used here ({reason}). "
            "Leave such settings out."
        )
    datasets = [source.dataset for source in split.sources]
    dataset = concatenate_datasets(datasets) if len(datasets) > 1 else datasets[0]
    return split.with_sources([MixedSource(alias="held_out", dataset=dataset)])


def beyond_joining(split: DataSplit) -> list[str]:
    """Return the names of the settings for which it is not enough to join the sources."""
    names = [name for name in split.settings.asked() if name in ("total_tokens", "decontaminate", "dedup")]
    for source in split.sources:
        names += source.settings
        if source.share is not None:
            names.append("share")
        if source.max_repeats != 1:
            names.append("max_repeats")
        if source.loss_weight != 1:
            names.append("loss_weight")
    return list(dict.fromkeys(names))


def left_to_the_host(split: DataSplit, kind: Kind, reason: str) -> Outcome:
    """Prepare a split whose sources are joined. Its rows are still held out by their content."""
    [source], held_out = split.sources, {}
    settings, report = split.settings_of(source), Report(name=split.name, path="host", reason=reason)
    if size := settings.test_split_size:
        openings = HostOpenings(
            kind=kind.host.kind, text_field=settings.dataset_text_field, formatting_func=settings.formatting_func
        )
        train, test = split_for_host(source.dataset, split.name, openings, size, settings.mixing_seed)
        source, held_out = replace(source, dataset=train), {} if test is None else {0: test}
    weighted = weighted_in_dataset(source.dataset)
    if settings.unprepared:
        report.weighted = weighted
        return Outcome(dataset=source.dataset, report=report, held_out=held_out)
    host = kind.host_of(source, settings, split.processing_class, split.name)
    if weighted:
        refuse_weights(split.name, reason)
    dataset = host.fall_back(report, host.part() if reason == MISMATCH else None)
    add_earlier_report(report, source.dataset)
    return Outcome(dataset=dataset, report=report, held_out=held_out)


def mixed_by_the_host(split: DataSplit, kind: Kind, plan: SplitPlan) -> Outcome:
    """After a failed sample check, arrowfeed still chooses the stored rows, and the host prepares each source's."""
    choice, prepared = choose(plan), []
    if choice.report.weighted:
        refuse_weights(split.name, MISMATCH)
    for owner, at in groups_of(choice.owners).items():
        source = split.sources[owner]
        chosen = replace(source, dataset=source.dataset.select(choice.rows[at], keep_in_memory=True))
        host = kind.host_of(chosen, split.settings_of(source), split.processing_class, split.name)
        prepared.append(host.fall_back(Report(name=split.name, reason=MISMATCH), host.part()))
    dataset, report = shuffled_as_trl(_concatenated(prepared, plan.parts[0].kept), plan.seed), choice.report
    report.path, report.reason, report.rows_out = "host", MISMATCH, len(dataset)
    return Outcome(dataset=dataset, report=report, held_out=held_out_rows(plan, choice))


def _concatenated(prepared: list[Dataset], kept: Sequence[str]) -> Dataset:
    """The sources' other columns need not fit together."""
    shared = [name for name in prepared[0].column_names if all(name in own.column_names for own in prepared)]
    tokens = [name for name in shared if _TOKEN_COLUMN.fullmatch(name) or name in kept]
    features = prepared[0].select_columns(tokens).features
    return concatenate_datasets([own.select_columns(tokens).cast(features) for own in prepared])
