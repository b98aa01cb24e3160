"""Texts to unmasked rows: one per text, packed, or joined into windows."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.parallel import map_in_threads
from arrowfeed.core.ragged import Ragged, ranges
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.tasks.mlm.vocabulary import EncoderVocabulary, Wrapper
from arrowfeed.tokens.buffers import framed
from arrowfeed.tokens.encoder import Encoder

SHORTEST_TEXT = 11
_REVISION = 1
"""Raise it when the rows made from the same texts change."""

Leftover = list[int] | None
"""When joining, the tokens that did not fill a row. None before the first text, which needs no separator."""


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    """How texts become rows of at most `length` tokens."""

    length: int
    wrapper: Wrapper
    joining: bool
    min_remainder: int
    packing: bool
    split_long_texts: bool

    def __post_init__(self) -> None:
        if self.joining and (self.packing or self.split_long_texts):
            raise ValueError("join_temp_data_context_window fills every row: turn off packing and split_long_texts.")
        if self.joining and not self.wrapper.after:
            raise ValueError("Joining texts needs a tokenizer with a SEP or EOS token to put between them.")
        if self.min_remainder < 0:
            raise ValueError(f"join_temp_data_min_remainder_tokens is {self.min_remainder}, but must be at least 0.")
        if self.room < 1:
            name = "join_temp_data_context_window" if self.joining else "max_length"
            raise ValueError(
                f"{name} is {self.length}, but must be above the {len(self.wrapper)} special tokens of a row."
            )

    @classmethod
    def choose(cls, vocabulary: EncoderVocabulary, max_length: int, window: int, **settings: Any) -> "RowFormat":
        if window < 0:
            raise ValueError(f"join_temp_data_context_window is {window}, but must be a row length, or 0 for off.")
        wrapper = vocabulary.joined_wrapper if window else vocabulary.text_wrapper
        return cls(length=window or max_length, wrapper=wrapper, joining=window > 0, **settings)

    @property
    def room(self) -> int:
        return self.length - len(self.wrapper)

    @property
    def capacity(self) -> int | None:
        """For the report, which shows how full the rows are if they are meant to be."""
        return self.length if self.joining or self.packing else None


@dataclass(frozen=True)
class UnmaskedRows:
    ids: Ragged
    document_lengths: Ragged | None = None
    """Only for packed rows."""

    def __len__(self) -> int:
        return len(self.ids)

    def to_arrow(self) -> pa.Table:
        columns = {"input_ids": self.ids, "document_lengths": self.document_lengths}
        return pa.table({name: rows.to_arrow() for name, rows in columns.items() if rows is not None})

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "UnmaskedRows":
        return cls(*map(Ragged.from_arrow, batch.columns))


@dataclass(frozen=True, kw_only=True)
class RowMaker:
    encoder: Encoder
    layout: RowFormat
    threads: int = 1
    smallest_task: int = 1

    def identity(self) -> list[Any]:
        return [_REVISION, self.encoder.identity, asdict(self.layout)]

    def make(
        self, texts: pa.Array, leftover: Leftover, notes: Notes, *, is_last: bool
    ) -> tuple[UnmaskedRows, Leftover]:
        """The rows, and what to pass as `leftover` with the texts that follow."""
        ids = self._encode(_usable(texts, notes), notes)
        if self.layout.joining:
            rows, leftover = _joined(ids, leftover, self.layout, notes, is_last=is_last)
        else:
            rows = _one_per_text(ids, self.layout, notes)
        totals = {"rows_in": len(texts), "rows_out": len(rows), "tokens_out": len(rows.ids.values)}
        notes.add_counts({"totals": totals | {"tokens_in": len(ids.values) + len(ids) * len(self.layout.wrapper)}})
        return rows, leftover

    def _encode(self, texts: pa.Array, notes: Notes) -> Ragged:
        def encode(task: pa.Array) -> tuple[Ragged, Notes]:
            own = Notes()
            return self.encoder.encode(task, own, add_special_tokens=False), own

        size = max(self.smallest_task, -(-len(texts) // self.threads))
        tasks = [texts[start : start + size] for start in range(0, len(texts), size)] or [texts]
        parts = []
        for ids, own in map_in_threads(encode, tasks, len(tasks)):
            parts.append(ids)
            notes.add_counts(own.counts)
        ids = Ragged.concatenate(parts)
        notes.dropped("text gives no tokens", np.sum(ids.lengths == 0))
        return Ragged(ids.values, np.unique(ids.offsets))


def _usable(texts: pa.Array, notes: Notes) -> pa.Array:
    stripped = pc.utf8_trim_whitespace(texts)
    kept = stripped.filter(pc.greater_equal(pc.utf8_length(stripped), SHORTEST_TEXT))
    notes.dropped("no text", texts.null_count)
    notes.dropped(f"text is under {SHORTEST_TEXT} characters", len(texts) - texts.null_count - len(kept))
    return kept


def _one_per_text(ids: Ragged, layout: RowFormat, notes: Notes) -> UnmaskedRows:
    room, too_long = layout.room, ids.lengths > layout.room
    if layout.split_long_texts:
        notes.count("noticed", "long text split over several rows", too_long.sum())
        pieces = -(-ids.lengths // room)
        starts = np.repeat(ids.offsets[:-1], pieces) + room * ranges(np.zeros_like(pieces), pieces)
        ids = Ragged(ids.values, np.append(starts, len(ids.values)))
    else:
        notes.count("totals", "rows_cut", too_long.sum())
        notes.count("totals", "tokens_cut", np.sum(ids.lengths[too_long] - room))
        ids = ids.slice_rows(0, room)
    documents = _wrapped(ids, layout.wrapper)
    return _packed(documents, layout.length) if layout.packing else UnmaskedRows(documents)


def _packed(documents: Ragged, length: int) -> UnmaskedRows:
    plan = plan_best_fit(documents.lengths, length, seed=0)
    ordered = documents.take(plan.values)
    return UnmaskedRows(
        Ragged(ordered.values, ordered.offsets[plan.offsets]), plan.with_values(ordered.lengths.astype(np.int32))
    )


def _joined(
    ids: Ragged, leftover: Leftover, layout: RowFormat, notes: Notes, *, is_last: bool
) -> tuple[UnmaskedRows, Leftover]:
    separated = framed(ids, list(layout.wrapper.after), []).values
    tokens = separated[1:] if leftover is None else np.concatenate([np.array(leftover, np.int32), separated])
    offsets = np.arange(0, len(tokens) + 1, layout.room)
    rest = tokens[offsets[-1] :]
    if is_last and len(rest) >= max(1, layout.min_remainder):
        offsets = np.append(offsets, len(tokens))
    elif is_last:
        notes.dropped("tokens of a last joined row that is too short", len(rest))
    rows = UnmaskedRows(_wrapped(Ragged(tokens[: offsets[-1]], offsets), layout.wrapper))
    return rows, rest.tolist() if len(ids) else leftover


def _wrapped(ids: Ragged, wrapper: Wrapper) -> Ragged:
    return framed(ids, list(wrapper.before), list(wrapper.after))
