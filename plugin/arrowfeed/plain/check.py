"""Warnings about what another tool would train otherwise than arrowfeed, given the same rows as plain ones."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from arrowfeed.chat.batch import END_MARKER
from arrowfeed.chat.history import PROMPT_KEPT
from arrowfeed.chat.markers import KEPT_AS_TEXT
from arrowfeed.core.errors import warn
from arrowfeed.core.names import IGNORED
from arrowfeed.core.ragged import groups_of
from arrowfeed.core.tables import Row
from arrowfeed.engine.chain import prepare_sample
from arrowfeed.hosts.compat import alone
from arrowfeed.hosts.sample_check import TRLFails, calling_trl, sample_rows
from arrowfeed.hosts.sft import SFTHost
from arrowfeed.io.compat import stream_of
from arrowfeed.plain.sets import PlainLayout, PlainSet
from arrowfeed.plain.sources import PlainSource, RowFindings
from arrowfeed.planning.parts import MixedSource
from arrowfeed.schema.repairs import SPLIT
from arrowfeed.settings.resolved import Settings
from arrowfeed.tasks.plain_text import DOUBLED_BOS, DOUBLED_EOS
from arrowfeed.tasks.sft import Lengths
from arrowfeed.tasks.sft_labels import SPAN_EDGE

_NOT_SAID = {
    SPLIT: "conversations are trained here with each answer after the history that it is served with. They are written "
    "whole, so another tool leaves their earlier reasoning out, or shows it to later answers",
    KEPT_AS_TEXT: "conversations spell a marker of the chat template in a message. It stays text here, but another "
    "tool may read it as that token",
    **{
        label: f"rows have a repair that their text cannot hold ({label}), so another tool may train other tokens"
        for label in (END_MARKER, PROMPT_KEPT, SPAN_EDGE, DOUBLED_BOS, DOUBLED_EOS)
    },
}


def name_what_is_not_said(chosen: PlainSet, findings: RowFindings, layout: PlainLayout, prepared: Any) -> None:
    for label, words in _NOT_SAID.items():
        if count := prepared.report.repaired.get(label):
            warn(f"{count:,} {words}. A prepared folder has them as they are trained here.")
    if prepared.kind != "sft" or layout.dialect != "trl":
        return
    for owner, at in groups_of(chosen.owners).items():
        source = chosen.sources[owner]
        rows, alias = chosen.rows[at][sample_rows(chosen.sizes[at])], source.part.source.alias
        if (interrupted := findings.interrupted.get(alias)) is not None:
            rows = np.union1d(rows, [interrupted])
        if problem := _difference_from_trl(source, rows, layout, prepared):
            warn(
                f"On a sample of what is written for {alias!r}, stock TRL {problem}. "
                "A prepared folder has the labels as they are trained here."
            )


def _difference_from_trl(source: PlainSource, rows: np.ndarray, layout: PlainLayout, prepared: Any) -> str | None:
    """A chat may have become several rows, so the trained tokens are compared, each with all that precedes it."""
    part, job = source.part, source.job.with_lengths(Lengths())
    ours: list[Row] = []
    compared = []
    for row in rows[part.run.executor.call(partial(source.are_trained, rows))]:
        own, report, _ = prepare_sample(part.inputs.take(np.array([row])), job, part.run)
        if _NOT_SAID.keys().isdisjoint(report.repaired):  # The others have had their warning.
            ours += own
            compared.append(row)
    if not compared:
        return None
    written = list(chain.from_iterable(layout.rows(source, np.array(compared))))
    form = layout.form_of(source.form)
    settings = Settings.of(prepared.args).changed(
        **dict.fromkeys(("packing", "shuffle_dataset", "last_turn_only", "split_turns"), False),
        assistant_only_loss=form.assistant_only_loss,
        completion_only_loss=bool(form.completion_only_loss),
        max_length=None,
        dataset_text_field="text",
    )
    stream = MixedSource(alias="sample", dataset=stream_of(lambda: enumerate(written)))
    host = SFTHost(stream, settings, prepared.processing_class, "train")
    try:
        with calling_trl(), alone(sys.modules[host.stock.__module__], quiet=True):
            theirs = list(host.stock(**host.stock_call()))
    except TRLFails as error:
        return f"fails ({error})"
    mine, stock = _trained_runs(ours), _trained_runs(theirs)
    if mine == stock:
        return None
    counts = [sum(len(ids) - start for start, ids in runs) for runs in (stock, mine)]
    if counts[0] == counts[1]:
        return "gives other tokens than arrowfeed"
    return f"trains {counts[0]:,} tokens where arrowfeed trains {counts[1]:,}"


def _trained_runs(rows: Sequence[Row]) -> list[tuple[int, list[int]]]:
    """Return where each run of trained tokens starts, and the ids up to its end."""
    runs = []
    for row in rows:
        edges = np.flatnonzero(np.diff(np.array(row["labels"]) != IGNORED, prepend=False, append=False)).tolist()
        runs += [(start, row["input_ids"][:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return sorted(runs)
