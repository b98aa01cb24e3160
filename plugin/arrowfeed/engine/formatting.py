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
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import locate_row

FormattingFunc = Callable[[dict[str, Any]], str]

_ROWS_AT_ONCE = 1000


class FormattedRows(DatasetRows):
    """The function's result for each row, as the column `text`, beside the columns in `also`."""

    def __init__(self, dataset: Dataset, function: FormattingFunc, also: Sequence[str] = ()) -> None:
        super().__init__(dataset)
        self._function, self.columns = function, []
        self._also = DatasetRows(dataset, list(also)) if also else None

    def table_and_positions(self) -> None:
        return None

    def read(self, start: int, stop: int) -> pa.Table:
        return self.take(np.arange(start, min(stop, len(self))))

    def take(self, rows: np.ndarray) -> pa.Table:
        blocks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        texts = [self._texts(DatasetRows.take(self, block), block.tolist()) for block in blocks]
        column = pa.chunked_array(texts, pa.string())
        return pa.table({"text": column}) if self._also is None else self._also.take(rows).append_column("text", column)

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
                f"{locate_row(self.dataset, row)}: `formatting_func` failed with {error!r}. Mend it or the row."
            ) from error
        raise DataError(
            f"{locate_row(self.dataset, row)}: `formatting_func` returned a {type(text).__name__}. "
            "It is given one row, and must return one string."
        )
