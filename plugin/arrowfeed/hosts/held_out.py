"""The held-out rows of a dataset that TRL prepares itself.

No job reads such rows, so their openings are found here. Text and chats get the same as on arrowfeed's own path.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import values_of
from arrowfeed.engine.formatting import FormattingFunc
from arrowfeed.engine.streams import Batch, table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.planning.look_ahead import BATCH_ROWS, MarkedBatch, split_streams
from arrowfeed.rows.held_out import Split, split_of
from arrowfeed.rows.identity import column_hashes, openings_of, task_hashes, with_added
from arrowfeed.schema.columns.first_rows import holds_messages
from arrowfeed.schema.content import is_bookkeeping
from arrowfeed.schema.examples import Texts
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape, shape_of
from arrowfeed.schema.values import TEXT

_IMAGES = ("image", "images")


@dataclass(frozen=True, kw_only=True)
class HostOpenings:
    """Call it with a batch of rows, as `datasets` gives them."""

    kind: str
    text_field: str
    formatting_func: FormattingFunc | None = None
    shape: Any = None
    """None for rows in no known shape. All their columns then count, except those that only number them."""

    def fitted_to(self, first: Batch) -> "HostOpenings":
        with suppress(DataError):
            return replace(self, shape=self._detect(table_of_batch(first)[0][:16]))
        return self

    def _detect(self, head: pa.Table) -> Any:
        settings = ShapeSettings(text_field=self.text_field)
        if self.kind == "sft":
            return detect_shape(head, settings)
        if self.kind != "grpo":
            return detect_preferences(head, settings, self.kind)  # type: ignore[arg-type]
        if "prompt" not in head.column_names:
            return None
        return shape_of(head, {"messages" if holds_messages(head, "prompt") else "text": "prompt"}, settings)

    def __call__(self, batch: Batch) -> Ragged:
        rows = len(next(iter(batch.values())))
        if self.formatting_func is not None and (self.shape is None or self.shape.kind == "text"):
            examples = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
            return openings_of(Texts(pa.array(map(self.formatting_func, examples), TEXT)))
        if self.shape is None:
            return _as_one_turn({name: batch[name] for name in batch if not is_bookkeeping(name)}, rows)
        hashes = column_hashes({name: batch[name] for name in _IMAGES if name in batch}, rows)
        if self.kind == "grpo":
            others = {name: batch[name] for name in batch if name not in (*self.shape.inputs, *_IMAGES)}
            hashes += task_hashes(others, rows)
        return with_added(self._of_shape(batch, rows), hashes)

    def _of_shape(self, batch: Batch, rows: int) -> Ragged:
        """TRL may read a row that arrowfeed cannot, such as a message with an image. Its plain values then count."""
        notes, columns = Notes(), {name: batch.get(name, [None] * rows) for name in self.shape.columns}
        try:
            openings = openings_of(self.shape.read(table_of_batch(columns | batch)[0], notes))
        except DataError:
            return _as_one_turn(columns, rows)
        if (readable := notes.usable(rows)).all():
            return openings
        return Ragged.concatenate([openings, _as_one_turn(columns, rows)]).take(np.arange(rows) + rows * ~readable)


def _as_one_turn(columns: Batch, rows: int) -> Ragged:
    return Ragged(column_hashes(columns, rows), np.arange(rows + 1))


def split_for_host(data: Any, name: str, read: HostOpenings, size: float, seed: int) -> tuple[Any, Dataset | None]:
    """Return the training rows in their order, and the held-out rows."""
    if isinstance(data, IterableDataset):
        return _split_stream(data, name, read, size, seed)
    read = read.fitted_to(next(_stored_batches(data)))
    openings = Ragged.concatenate(list(map(read, _stored_batches(data))))
    is_held = split_of({name: openings}, size, seed).holds_out(openings)
    train, test = (data.select(np.flatnonzero(flags), keep_in_memory=True) for flags in (~is_held, is_held))
    return train, test


def _stored_batches(dataset: Dataset) -> Iterator[Batch]:
    """No transform is applied and no image is decoded."""
    rows = DatasetRows(dataset)
    for start in range(0, len(rows), BATCH_ROWS):
        table = rows.read(start, min(start + BATCH_ROWS, len(rows)))
        yield {name: values_of(table[name]) for name in table.column_names}


def _split_stream(
    stream: IterableDataset, name: str, read: HostOpenings, size: float, seed: int
) -> tuple[Any, Dataset | None]:
    """The rest is a filter on the stream, which so keeps its shards and its state. Both see the same values."""
    plain = stream.with_format(None)
    read = read.fitted_to(next(iter(plain.iter(BATCH_ROWS))))

    def batches() -> Iterator[MarkedBatch]:
        for batch in plain.iter(BATCH_ROWS):
            openings = read(batch)
            yield batch, openings, np.ones(len(openings), bool)

    [(split, test)] = split_streams([stream], {name: batches}, size, seed)
    return plain.filter(partial(_is_trained, read, split), batched=True, batch_size=BATCH_ROWS), test


def _is_trained(read: HostOpenings, split: Split, batch: Batch) -> list[bool]:
    return (~split.holds_out(read(dict(batch)))).tolist()
