"""What happened to one batch of rows.

No stage removes rows. A stage that cannot use a row rejects it here and puts an empty value in its place, so row
numbers mean the same in every stage, and one place decides whether a bad row is an error.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from arrowfeed.core.errors import DataError

Locate = Callable[[int], str]
"""Tells a user where the row with this number is."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Why a row cannot be used. `cause` and `fix` are clauses without a full stop."""

    column: str | None
    cause: str
    fix: str
    skippable: bool = True
    is_wanted: bool = False
    """Whether the data itself asks for the row to be left out. It is then counted under its cause, and is no error."""

    def describe(self, where: str) -> str:
        column = f", column {self.column!r}" if self.column else ""
        return f"{where}{column}: {self.cause}. {self.fix[:1].upper()}{self.fix[1:]}."

    def error(self, where: str) -> DataError:
        return DataError(self.describe(where) + ' To leave such rows out, set on_bad_row="skip".' * self.skippable)


class Notes:
    """Counts by section and label, and the rejected rows. Labels are printed as they are in the report."""

    def __init__(self) -> None:
        self._marked: dict[tuple[str, str], np.ndarray] = {}
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.faults: dict[int, Fault] = {}

    def count(self, section: str, label: str, amount: int | np.integer) -> None:
        if amount:
            self.counts[section][label] += int(amount)

    def mark(self, section: str, label: str, rows: np.ndarray) -> None:
        """Count these rows, each once under this label however often it is marked."""
        if len(rows) == 0:
            return
        known = self._marked.get((section, label), np.empty(0, np.int64))
        self._marked[section, label] = np.union1d(known, rows)
        self.count(section, label, len(self._marked[section, label]) - len(known))

    def repaired(self, label: str, rows: int | np.integer) -> None:
        """Count rows whose result differs from stock TRL's on purpose. docs/differences.md lists each label."""
        self.count("repaired", label, rows)

    def dropped(self, reason: str, rows: int | np.integer) -> None:
        self.count("dropped", reason, rows)

    def reject(
        self, rows: Iterable[int] | np.ndarray, *, column: str | None, cause: str, fix: str, skippable: bool = True
    ) -> None:
        """Mark rows of the batch as bad. A row keeps its first fault."""
        fault = Fault(column=column, cause=cause, fix=fix, skippable=skippable)
        for row in rows:
            self.faults.setdefault(int(row), fault)

    def drop(self, rows: np.ndarray, reason: str) -> None:
        """Leave out rows of the batch because they ask for it."""
        for row in rows.tolist():
            self.faults.setdefault(row, Fault(column=None, cause=reason, fix="", is_wanted=True))

    def count_faults(self) -> None:
        for fault in self.faults.values():
            self.dropped(fault.cause if fault.is_wanted else "bad row", 1)

    def bad_rows(self) -> dict[int, Fault]:
        return {row: fault for row, fault in sorted(self.faults.items()) if not fault.is_wanted}

    def usable(self, rows: int) -> np.ndarray:
        """Return for a batch of this many rows whether each has no fault."""
        usable = np.ones(rows, bool)
        usable[list(self.faults)] = False
        return usable

    @contextmanager
    def only_faults(self, rows: np.ndarray | None = None) -> Iterator["Notes"]:
        """Give notes for a second look at the batch, or at `rows` of it, which must not count its rows again."""
        second = Notes()
        yield second
        for row, fault in second.faults.items():
            self.faults.setdefault(row if rows is None else int(rows[row]), fault)

    @contextmanager
    def of_pieces(self, owners: np.ndarray) -> Iterator["Notes"]:
        """Give notes for pieces that were made of the batch's rows. A piece's marks and fault go to its owner."""
        with self.only_faults(owners) as pieces:
            yield pieces
        for (section, label), rows in pieces._marked.items():
            pieces.counts[section].pop(label, None)
            self.mark(section, label, owners[rows])
        self.add_counts(pieces.counts)

    def add_counts(self, counts: Mapping[str, Mapping[str, int]]) -> None:
        for section, amounts in counts.items():
            self.counts[section].update(amounts)
