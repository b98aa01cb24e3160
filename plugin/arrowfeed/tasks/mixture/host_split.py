"""The held-out rows of a dataset that TRL prepares itself.

No job reads such rows, so their gists are found here. Text and chats get those that they have on arrowfeed's own path.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.tables import values_of
from arrowfeed.engine.formatting import FormattingFunc
from arrowfeed.engine.streams import Batch, table_of_batch
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.rows.held_out import draws_of, held_out_draws
from arrowfeed.rows.identity import batch_hashes, gists_of
from arrowfeed.schema.columns.first_rows import holds_messages
from arrowfeed.schema.content import content_of, is_bookkeeping
from arrowfeed.schema.examples import Texts
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape, shape_of
from arrowfeed.schema.values import TEXT
from arrowfeed.tasks.mixture.look_ahead import BATCH_ROWS, GistBatch, StreamSplit, split_streams

_IMAGES = ("image", "images")


@dataclass(frozen=True, kw_only=True)
class HostGists:
    """Call it with a batch of rows, as `datasets` gives them."""

    kind: str
    text_field: str
    formatting_func: FormattingFunc | None = None
    shape: Any = None
    """None for rows in no known shape. All their columns then count, except those that only number them."""

    def fitted_to(self, first: Batch) -> "HostGists":
        with suppress(DataError):
            shaped = replace(self, shape=self._detect(table_of_batch(first)[0][:16]))
            # Where all rows say the same, as the prompts of an environment may, their other columns tell them apart.
            if len(np.unique(shaped(first))) > 1 or self.kind != "grpo":
                return shaped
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

    def __call__(self, batch: Batch) -> np.ndarray:
        if self.formatting_func is not None and (self.shape is None or self.shape.kind == "text"):
            examples = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
            return gists_of(content_of(Texts(pa.array(map(self.formatting_func, examples), TEXT))))
        if self.shape is None:
            return batch_hashes(batch, [name for name in batch if not is_bookkeeping(name)])
        notes, rows = Notes(), len(next(iter(batch.values())))
        gists, readable = np.zeros(rows, np.uint64), np.zeros(rows, bool)
        with suppress(DataError):
            table, _ = table_of_batch({name: [None] * rows for name in self.shape.columns} | batch)
            gists, readable = gists_of(content_of(self.shape.read(table, notes), core=True)), notes.usable(rows)
        if not readable.all():  # TRL may still read them, as it does a message with an image.
            gists = np.where(readable, gists, batch_hashes(batch, self.shape.columns))
        return gists + batch_hashes(batch, _IMAGES)


def split_for_host(data: Any, gists: HostGists, size: float, seed: int) -> tuple[Any, Dataset]:
    """Return the training rows in their order, and the held-out rows."""
    if isinstance(data, IterableDataset):
        return _split_stream(data, gists, size, seed)
    batches = partial(_stored_batches, data)
    gists = gists.fitted_to(next(batches()))
    draws = draws_of(np.concatenate([gists(batch) for batch in batches()]), seed)
    is_held = np.isin(draws, held_out_draws([draws], size))
    train, test = (data.select(np.flatnonzero(flags), keep_in_memory=True) for flags in (~is_held, is_held))
    return train, test


def _stored_batches(dataset: Dataset) -> Iterator[Batch]:
    """No transform is applied and no image is decoded."""
    rows = DatasetRows(dataset)
    for start in range(0, len(rows), BATCH_ROWS):
        table = rows.read(start, min(start + BATCH_ROWS, len(rows)))
        yield {name: values_of(table[name]) for name in table.column_names}


def _split_stream(stream: IterableDataset, gists: HostGists, size: float, seed: int) -> tuple[Any, Dataset]:
    """The rest is a filter on the stream, which so keeps its shards and its state. Both see the same values."""
    plain = stream.with_format(None)
    gists = gists.fitted_to(next(iter(plain.iter(BATCH_ROWS))))

    def read() -> Iterator[GistBatch]:
        for batch in plain.iter(BATCH_ROWS):
            own = gists(batch)
            yield batch, own, np.ones(len(own), bool)

    [split], [test] = split_streams([stream], [read()], size, seed)
    return plain.filter(partial(_is_trained, gists, split), batched=True, batch_size=BATCH_ROWS), test


def _is_trained(gists: Callable[[Batch], np.ndarray], split: StreamSplit, batch: Batch) -> list[bool]:
    return (~split.holds_out(gists(dict(batch)))).tolist()
