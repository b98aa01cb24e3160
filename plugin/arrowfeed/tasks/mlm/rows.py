"""Texts to unmasked rows: one per text, packed, or joined into windows."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, groups_of
from arrowfeed.core.tables import as_one_array
from arrowfeed.engine.job import Job, Selection, count_cuts
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.io.dataset_rows import Bounds
from arrowfeed.rows.best_fit import plan_best_fit
from arrowfeed.rows.packing import Pieces
from arrowfeed.tasks.mlm.vocabulary import EncoderVocabulary, Wrapper
from arrowfeed.tokens.buffers import framed
from arrowfeed.tokens.encoder import Encoder

SHORTEST_TEXT = 11
BAD_ROW = "\0bad row"
"""Stands for the text of a bad row that is skipped. It is too short to be trained on."""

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
    def from_arrow(cls, batch: pa.RecordBatch | pa.Table) -> "UnmaskedRows":
        return cls(*map(Ragged.from_arrow, batch.columns))


@dataclass
class MLMJob(Job):
    """Joined rows run on from one window to the next, so `arrange` takes `leftover` and leaves the next one there."""

    encoder: Encoder
    layout: RowFormat
    texts_at_once: int = sys.maxsize
    """Packing is planned for this many texts at a time."""
    threads: int = 1
    smallest_chunk: int = 1
    leftover: Leftover = None
    is_last: bool = False

    kind = "mlm"
    unread = ()  # A corpus is read for its one column of text.

    def token_settings(self) -> dict[str, Any]:
        return {"tokenizer": self.encoder.identity}

    def row_settings(self) -> dict[str, Any]:
        settings = {"max_length" if name == "length" else name: value for name, value in asdict(self.layout).items()}
        return settings | ({"max_batch_in_memory": self.texts_at_once} if self.layout.packing else {})

    def drop_unwanted(self, chunk: pa.Table, notes: Notes) -> None:
        """The chunk has nothing but the texts."""

    def chunks(self, shard: pa.Table) -> list[Bounds]:
        size = max(self.smallest_chunk, -(-min(len(shard), self.texts_at_once) // self.threads))
        return list(pairwise([*range(0, max(1, len(shard)), size), len(shard)]))

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        stripped = pc.utf8_trim_whitespace(as_one_array(chunk["text"]))
        rows = np.flatnonzero(pc.utf8_length(stripped).fill_null(0).to_numpy() >= SHORTEST_TEXT)
        # The chain counts the rows that a mixture's job has rejected.
        usable = stripped.filter(notes.usable(len(chunk))) if notes.faults else stripped
        bad = pc.equal(usable, BAD_ROW).true_count
        notes.dropped("bad row", bad)
        notes.dropped("no text", usable.null_count)
        notes.dropped(f"text is under {SHORTEST_TEXT} characters", len(usable) - usable.null_count - bad - len(rows))
        ids = self.encoder.encode(stripped.take(rows), notes, add_special_tokens=False)
        notes.dropped("text gives no tokens", np.sum(ids.lengths == 0))
        return rows[ids.lengths > 0], {"ids": Ragged(ids.values, np.unique(ids.offsets))}

    def select(self, window: Window, notes: Notes) -> Selection:
        layout, lengths = self.layout, window.numbers("ids")
        texts = Pieces.limited(lengths, None if layout.joining or layout.split_long_texts else layout.room, None)
        notes.count("totals", "tokens_in", lengths.sum() + len(lengths) * len(layout.wrapper))
        count_cuts(notes, lengths - texts.lengths)

        def table(at: np.ndarray) -> pa.Table:
            return pa.table({"ids": window.lists("ids", texts.take(at)).to_arrow()})

        return Selection(window.rows, texts.lengths + len(layout.wrapper), np.zeros_like(lengths), table)

    def arrange(self, selection: Selection, notes: Notes) -> Iterator[pa.Table]:
        batches = list(groups_of(selection.rows // self.texts_at_once).values()) or [selection.rows]
        for at in batches:
            ids = Ragged.from_arrow(selection.gather(at)["ids"])
            if self.layout.joining:
                is_last = self.is_last and at is batches[-1]
                rows, self.leftover = _joined(ids, self.leftover, self.layout, notes, is_last=is_last)
            else:
                rows = _one_per_text(ids, self.layout, notes)
            # Special tokens were counted for each text, but joined and split texts get them for each row.
            notes.count("totals", "tokens_out", len(rows.ids.values) - selection.tokens[at].sum())
            yield rows.to_arrow()


def _one_per_text(ids: Ragged, layout: RowFormat, notes: Notes) -> UnmaskedRows:
    if layout.split_long_texts:
        notes.count("noticed", "long text split over several rows", (ids.lengths > layout.room).sum())
        ids = Ragged.from_lengths(ids.values, Pieces.limited(ids.lengths, layout.room, "bfd_split").lengths)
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
