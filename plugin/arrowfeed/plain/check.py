"""Warnings about what another tool would train otherwise than arrowfeed, given the same rows as plain ones."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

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
from arrowfeed.plain.sources import PlainSource
from arrowfeed.planning.parts import MixedSource
from arrowfeed.schema.repairs import SPLIT
from arrowfeed.settings.resolved import Settings
from arrowfeed.tasks.sft import Lengths

_NOT_SAID = {
    SPLIT: "are trained here with each answer after the history that it is served with. They are written whole, so "
    "another tool leaves their earlier reasoning out, or shows it to later answers",
    KEPT_AS_TEXT: "spell a marker of the chat template in a message. It stays text here, but another tool may read it "
    "as that token",
}


def name_what_is_not_said(files: Sequence[str], chosen: PlainSet, layout: PlainLayout, prepared: Any) -> None:
    if files[1:]:
        warn(
            f"The training set is in {' and '.join(files)}, because its rows differ in their shape or their loss. "
            "Stock TRL reads one of those in a run. With as_chat=True and assistant_only_loss=True, prompts and chats "
            "fit in one file, and a prepared folder holds any mixture."
        )
    repaired = {label: prepared.report.repaired[label] for label in _NOT_SAID if label in prepared.report.repaired}
    for label, count in repaired.items():
        warn(f"{count:,} conversations {_NOT_SAID[label]}. A prepared folder has them as they are trained here.")
    if prepared.kind != "sft" or layout.dialect != "trl" or repaired:
        return
    for owner, at in groups_of(chosen.owners).items():
        source = chosen.sources[owner]
        rows = chosen.rows[at][sample_rows(chosen.sizes[at])]
        if problem := _difference_from_trl(source, rows, layout, prepared):
            warn(
                f"On a sample of what is written for {source.part.source.alias!r}, stock TRL {problem}. "
                "A prepared folder has the labels as they are trained here."
            )


def _difference_from_trl(source: PlainSource, rows: np.ndarray, layout: PlainLayout, prepared: Any) -> str | None:
    """A chat may have become several rows, so the trained tokens are compared, each with all that precedes it."""
    rows = rows[source.part.run.executor.call(partial(source.are_trained, rows))]
    if len(rows) == 0:
        return None
    ours = prepare_sample(source.part.inputs.take(rows), source.job.with_lengths(Lengths()), source.part.run)[0]
    written = list(chain.from_iterable(layout.rows(source, rows)))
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
