"""What every file reader yields, and what it does with a line that it cannot read."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from arrowfeed.base.errors import DataError
from arrowfeed.base.printable import printable

NOT_UTF8 = "the text is not UTF-8", "save the file as UTF-8"


@dataclass(frozen=True)
class Batch:
    table: pa.Table
    places: Sequence[int] | np.ndarray
    """The line on which each row starts, counted from 1. In a file without lines, its row, counted from 0."""
    unit: str = "line"


@dataclass
class BadLines:
    """Raises for a line that cannot be read, or under the policy "skip" lists it."""

    policy: str = "error"
    skipped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.policy not in ("error", "skip"):
            raise ValueError(f"`on_bad_row` is {self.policy!r}, but must be 'error' or 'skip'.")

    def reject(self, path: Path, line: int, cause: str, fix: str) -> None:
        problem = printable(f"{path} line {line}: {cause}")
        if self.policy == "error":
            raise DataError(f'{problem}. {fix[0].upper()}{fix[1:]}, or skip such rows with on_bad_row="skip".')
        self.skipped.append(problem)

    def warn(self) -> None:
        if self.skipped:
            warnings.warn(
                f"Unreadable lines skipped: {len(self.skipped)}. The first is {self.skipped[0]}.", stacklevel=3
            )
