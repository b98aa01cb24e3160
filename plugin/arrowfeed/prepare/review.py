"""What to tell the user about a finished preparation, beyond its report."""

import warnings

from arrowfeed.base.errors import DataError
from arrowfeed.prepare.report import UNREADABLE, Report

TOO_LONG = "longer than max_length"
PIECE_WITHOUT_TARGET = "piece of a split row with no token to train on"

_MOST_DROPPED = 0.05
_MOST_NOTICES = 20


def warn_of_losses(report: Report) -> None:
    """Of what was noticed, and of a large share of dropped rows."""
    for label, rows in list(report.noticed.items())[:_MOST_NOTICES]:
        warnings.warn(f"For {rows:,} rows of the {report.name} dataset, {label}.", stacklevel=3)
    dropped = {reason: rows for reason, rows in report.dropped.items() if reason != PIECE_WITHOUT_TARGET}
    total = report.rows_in + report.rows_added + dropped.get(UNREADABLE, 0)
    if total and sum(dropped.values()) > _MOST_DROPPED * total:
        reasons = "; ".join(f"{rows:,}: {reason}" for reason, rows in dropped.items())
        warnings.warn(
            f"{sum(dropped.values()):,} of the {total:,} rows of the {report.name} dataset "
            f"({sum(dropped.values()) / total:.1%}) are dropped ({reasons}).",
            stacklevel=3,
        )


def review_outcome(report: Report, max_length: int | None, against_cutting: str) -> None:
    """Refuse a dataset with nothing to train on, and warn of what was noticed, dropped or cut, with that advice."""
    if report.tokens_trained == 0:
        raise DataError(f"The {report.name} dataset has nothing to train on. {_why_empty(report, max_length)}")
    warn_of_losses(report)
    if report.tokens_cut:
        warnings.warn(
            f"max_length={max_length} cuts {report.tokens_cut / report.tokens_in:.1%} of the tokens of the "
            f"{report.name} dataset, from {report.rows_cut:,} of {report.rows_in + report.rows_added:,} rows. "
            f"{against_cutting}.",
            stacklevel=2,
        )


def _why_empty(report: Report, max_length: int | None) -> str:
    reasons = "; ".join(f"{rows:,} dropped: {reason}" for reason, rows in report.dropped.items())
    account = f"Of its {report.rows_in:,} rows, {reasons or 'none has a token to train on'}."
    if max_length is not None and "max_length" in reasons:
        return f"{account} Raise `max_length`, which is {max_length}."
    if report.skipped:
        return f"{account} The first bad one is {report.skipped[0]}"
    return f"{account} Check its masks, labels and message weights."
