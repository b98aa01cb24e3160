"""The supervised fine-tuning job: label, limit the length, drop what has no target, pack."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.names import IGNORED
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.engine.job import Job, carried
from arrowfeed.engine.report import PIECE_WITHOUT_TARGET, TOO_LONG, Report, review_outcome
from arrowfeed.engine.shard import SOURCE_ROW
from arrowfeed.rows.packing import check_packing, pack_table, split_ranges
from arrowfeed.rows.truncation import check_truncation, kept_range
from arrowfeed.schema.examples import Examples
from arrowfeed.schema.shapes import ExampleShape
from arrowfeed.tasks.sft_labels import Labeller

TOO_LONG_POLICIES = ("truncate", "drop", "error")
NO_TARGET = "no token to train on"
NO_TARGET_LEFT = "no token to train on within max_length"
WRAPPED = 'wrapped packing lets documents see each other, which packing_strategy="bfd_split" prevents'

_REVISION = 2


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """How examples become rows."""

    max_length: int | None = None
    truncation_mode: str = "keep_start"
    on_too_long: str = "truncate"
    packing: str | None = None
    """The strategy."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.on_too_long not in TOO_LONG_POLICIES:
            raise ValueError(f"`on_too_long` is {self.on_too_long!r}, but must be one of {TOO_LONG_POLICIES}.")
        if self.packing is not None:
            check_packing(self.max_length, self.packing)
        elif self.max_length is not None:
            check_truncation(self.max_length, self.truncation_mode)


class SFTJob(Job):
    kind = "sft"

    def __init__(
        self, shape: ExampleShape, labeller: Labeller, lengths: Lengths, *, already_packed: bool = False
    ) -> None:
        self.shape, self.labeller, self.lengths, self.already_packed = shape, labeller, lengths, already_packed
        self.row_capacity = lengths.max_length if lengths.packing else None
        self.runs_own_code = labeller.tokenizing.runs_own_code
        if shape.kind == "text" or (shape.kind == "text_pairs" and not labeller.loss.completion_only):
            self.aliases = {"labels": "input_ids"}

    def with_lengths(self, lengths: Lengths) -> "SFTJob":
        return SFTJob(self.shape, self.labeller, lengths, already_packed=self.already_packed)

    def identity(self) -> Any:
        return [_REVISION, asdict(self.shape), self.labeller.identity(), asdict(self.lengths), self.already_packed]

    def read(self, chunk: pa.Table, notes: Notes) -> Examples:
        return self.labeller.tokenizing.fit(self.shape.read(chunk, notes), notes)

    def convert(self, chunk: pa.Table, notes: Notes) -> pa.Table:
        examples, owners = self.labeller.split(self.read(chunk, notes), notes)
        with nullcontext(notes) if owners is None else notes.of_pieces(owners) as piece_notes:
            ids, flat_labels = self.labeller.label(examples, piece_notes)
        owners = np.arange(len(chunk)) if owners is None else owners
        if self.already_packed:
            self._check_packed(chunk, ids, notes)
        usable = notes.usable(len(chunk))
        notes.count("totals", "rows_added", usable[owners].sum() - usable.sum())
        notes.count("totals", "tokens_in", ids.lengths[usable[owners]].sum())
        kept = np.flatnonzero(self._within_policy(ids.lengths, usable[owners], owners, notes))
        ids, labels, kept = self._limited(ids, ids.with_values(flat_labels), kept, notes)
        rows = owners[kept]
        notes.count("totals", "tokens_out", len(ids.values))
        columns = {"input_ids": ids.to_arrow()} | ({} if self.aliases else {"labels": labels.to_arrow()})
        if self.lengths.packing:
            notes.count("noticed", WRAPPED, len(rows) * (self.lengths.packing == "wrapped"))
            return pa.table({**columns, SOURCE_ROW: rows})
        if "attention_mask" in chunk.column_names and self.shape.kind == "tokenized":
            columns["attention_mask"] = ids.with_values(np.ones(len(ids.values), np.int8)).to_arrow()
        replaced = ["input_ids", "labels", *(self.shape.columns if self.shape.kind == "tokenized" else ())]
        return pa.table(carried(chunk, rows, without=replaced) | columns)

    def assemble(self, shard: pa.Table, notes: Notes) -> Iterable[pa.Table]:
        if self.lengths.packing is None or self.row_capacity is None:
            return [shard]
        source_rows = shard[SOURCE_ROW].to_numpy()
        tokens = shard.drop_columns(SOURCE_ROW)
        return pack_table(tokens, self.row_capacity, self.lengths.packing, self.lengths.seed, source_rows)

    def review(self, report: Report) -> None:
        advice = 'Raise `max_length`, pack with packing_strategy="bfd_split", or set on_too_long to "drop" or "error"'
        review_outcome(report, self.lengths.max_length, advice)

    def _within_policy(self, lengths: np.ndarray, usable: np.ndarray, owners: np.ndarray, notes: Notes) -> np.ndarray:
        limit, policy = self.lengths.max_length, self.lengths.on_too_long
        if limit is None or policy == "truncate":
            return usable
        too_long = usable & (lengths > limit)
        if policy == "drop":
            notes.dropped(TOO_LONG, too_long.sum())
        elif too_long.any():
            first = int(too_long.argmax())
            notes.reject(
                [owners[first]],
                column=self.shape.columns[0],
                cause=f"it has {lengths[first]:,} tokens, and max_length is {limit:,}",
                fix='raise `max_length`, or set on_too_long to "truncate" or "drop"',
                skippable=False,
            )
        return usable & ~too_long

    def _limited(
        self, ids: Ragged, labels: Ragged, rows: np.ndarray, notes: Notes
    ) -> tuple[Ragged, Ragged, np.ndarray]:
        """The parts of `rows` that fit and have a target, and the row each came from. Copies at most once."""
        starts, stops, rows = self._stretches(ids, rows)
        if labels.values is ids.values:
            targets, targets_in_row = stops - starts, ids.lengths[rows]
        else:
            is_target = labels.with_values(labels.values != IGNORED)
            targets, targets_in_row = is_target.count_nonzero(starts, stops), is_target.count_nonzero()[rows]
        # Without a length limit TRL keeps every row.
        kept = (targets > 0) | (self.lengths.max_length is None)
        split = self.lengths.packing == "bfd_split"
        notes.dropped(NO_TARGET, len(np.unique(rows[~kept & (targets_in_row == 0)])))
        notes.dropped(PIECE_WITHOUT_TARGET if split else NO_TARGET_LEFT, (~kept & (targets_in_row > 0)).sum())
        notes.count("totals", "tokens_trained", targets.sum())
        starts, stops, rows = starts[kept], stops[kept], rows[kept]
        if not split:
            cut = ids.lengths[rows] - (stops - starts)
            notes.count("totals", "tokens_cut", cut.sum())
            notes.count("totals", "rows_cut", np.count_nonzero(cut))
        if (stops - starts).sum() == len(ids.values):
            offsets = offsets_of(stops - starts)
            return Ragged(ids.values, offsets), Ragged(labels.values, offsets), rows
        kept_ids = ids.gather(starts, stops)
        return kept_ids, kept_ids if labels.values is ids.values else labels.gather(starts, stops), rows

    def _stretches(self, ids: Ragged, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        limit, packing = self.lengths.max_length, self.lengths.packing
        row_starts, lengths = ids.offsets[rows], ids.lengths[rows]
        if limit is None or packing == "wrapped":
            return row_starts, row_starts + lengths, rows
        if packing == "bfd_split":
            owners, starts, stops = split_ranges(lengths, limit)
            return row_starts[owners] + starts, row_starts[owners] + stops, rows[owners]
        # TRL's best fit keeps the start, whatever the truncation mode.
        starts, stops = kept_range(lengths, limit, "keep_start" if packing else self.lengths.truncation_mode)
        return row_starts + starts, row_starts + stops, rows

    def _check_packed(self, chunk: pa.Table, ids: Ragged, notes: Notes) -> None:
        documents = Ragged.from_arrow(chunk["seq_lengths"])
        totals = np.diff(offsets_of(documents.values)[documents.offsets])
        notes.reject(
            np.flatnonzero(totals != ids.lengths),
            column="seq_lengths",
            cause="the lengths do not add up to the row's tokens",
            fix="remove the column, or pack the data again",
        )
        notes.reject(
            np.flatnonzero(ids.lengths > (self.lengths.max_length or np.inf)),
            column="input_ids",
            cause=f"the row is already packed, and is longer than max_length={self.lengths.max_length}",
            fix="set `max_length` to the length it was packed for",
            skippable=False,
        )
