"""A user's `formatting_func`, applied as rows are read.

The cache then keys on the function's output, so nothing the function depends on can change unnoticed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.formatting.formatting import PythonFormatter

from arrowfeed.core.errors import DataError
from arrowfeed.engine.load import locate_row
from arrowfeed.io.dataset_rows import DatasetRows

FormattingFunc = Callable[[dict[str, Any]], str]

_ROWS_AT_ONCE = 1000


class FormattedRows(DatasetRows):
    """Rows with the function's result in the column `text`: alone, or beside the others."""

    def __init__(self, dataset: Dataset, function: FormattingFunc, order: np.ndarray | None, *, alone: bool) -> None:
        super().__init__(dataset, order=order)
        self._function, self._alone = function, alone

    def read(self, start: int, stop: int) -> pa.Table:
        return self._formatted(super().read(start, stop), range(start, stop))

    def take(self, rows: np.ndarray) -> pa.Table:
        return self._formatted(super().take(rows), rows.tolist())

    def _formatted(self, table: pa.Table, rows: Sequence[int]) -> pa.Table:
        blocks = [
            self._texts(table.slice(start, _ROWS_AT_ONCE), rows[start : start + _ROWS_AT_ONCE])
            for start in range(0, len(table), _ROWS_AT_ONCE)
        ]
        others = {} if self._alone else dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(others | {"text": pa.chunked_array(blocks, pa.string())})

    def _texts(self, table: pa.Table, rows: Sequence[int]) -> pa.Array:
        batch = PythonFormatter(self.dataset.features).format_batch(table)
        examples = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
        return pa.array(list(map(self._text, examples, rows)), pa.string())

    def _text(self, example: dict[str, Any], row: int) -> bytes | None:
        try:
            text = self._function(example)
            if text is None or isinstance(text, str):
                return text if text is None else text.encode()
        except Exception as error:
            raise DataError(
                f"{self._locate(row)}: `formatting_func` failed with {error!r}. Mend it or the row."
            ) from error
        raise DataError(
            f"{self._locate(row)}: `formatting_func` returned a {type(text).__name__}. "
            "It is given one row, and must return one string."
        )

    def _locate(self, row: int) -> str:
        return locate_row(self.dataset, self.dataset_row(row))
