"""The job for one source of a mixture of texts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import Selection
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.schema.examples import Texts
from arrowfeed.schema.values import Reading, read_texts
from arrowfeed.tasks.mlm.rows import MLMJob


@dataclass
class MixedTextJob(MLMJob):
    shape: str = "text"
    """The source's column."""
    output: str | None = None
    """If it is set, the job gives the chosen texts under this name, for a dataset that tokenizes them itself."""

    def __post_init__(self) -> None:
        self.keeps_columns = self.output is not None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.shape,)

    def token_settings(self) -> dict[str, Any]:
        return super().token_settings() | {"shape": self.shape}

    def row_settings(self) -> dict[str, Any]:
        return super().row_settings() | ({} if self.output is None else {"dataset_text_field": self.output})

    def examples(self, chunk: pa.Table, notes: Notes) -> Texts:
        return Texts(read_texts(Reading(chunk, notes), self.shape, required=False))

    def tokenize(self, chunk: pa.Table, notes: Notes) -> tuple[np.ndarray, Tokens]:
        return super().tokenize(pa.table({"text": self.examples(chunk, notes).texts}), notes)

    def select(self, window: Window, notes: Notes) -> Selection:
        selection = super().select(window, notes)

        def texts(at: np.ndarray) -> pa.Table:
            return pa.table({self.output: self.examples(window.source, Notes()).texts.take(selection.rows[at])})

        return selection if self.output is None else replace(selection, gather=texts)

    def arrange(self, selection: Selection, notes: Notes) -> Iterator[pa.Table]:
        if self.output is not None:
            return iter([selection.gather(np.arange(len(selection.rows)))])
        # Windows are built in any order, so joined rows end with each.
        return MLMJob.arrange(replace(self, leftover=None, is_last=True), selection, notes)
