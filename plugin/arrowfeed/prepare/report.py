"""What a preparation did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from arrowfeed.base.printable import printable

FAST = "fast"
UNREADABLE = "unreadable line"
TRAINING_TEMPLATE = "TRL's training template, not the model's own, which split_turns=True would use"
_SKIPPED_SHOWN, _LABELS_SHOWN = 5, 20


@dataclass(kw_only=True)
class Report:
    """Prints as a short table. A stream's counts grow as this process reads it."""

    name: str
    path: str = FAST
    """"fast", or "host" when the trainer's own preparation ran."""
    reason: str | None = None
    """Why the host's path was taken."""
    check: str | None = None
    """The outcome of comparing a sample with the host's own preparation."""
    streamed: bool = False
    rows_in: int = 0
    rows_added: int = 0
    """The examples beyond the first that a row gave: the pieces of a split conversation, or a pair's second answer."""
    rows_out: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_trained: int = 0
    tokens_cut: int = 0
    rows_cut: int = 0
    row_capacity: int | None = None
    """The length of a full row, when packing."""
    tokenizer: dict[str, int] = field(default_factory=dict)
    """Texts by the engine that encoded them."""
    training_template: bool = False
    """Whether TRL has put a training template in the place of the model's own."""
    template: dict[str, int] = field(default_factory=dict)
    """Conversations by how they were rendered."""
    dropped: dict[str, int] = field(default_factory=dict)
    repaired: dict[str, int] = field(default_factory=dict)
    noticed: dict[str, int] = field(default_factory=dict)
    """Rows that are prepared as TRL prepares them, but deserve a look."""
    skipped: list[str] = field(default_factory=list)
    """The bad rows that `on_bad_row="skip"` left out."""
    shards: int = 0
    shards_built: int = 0
    seconds: float = 0.0

    def add(self, counts: Mapping[str, Mapping[str, int]]) -> None:
        """The section "totals" adds to the fields that its labels name; each other section is a field."""
        for section, amounts in counts.items():
            target = vars(self) if section == "totals" else getattr(self, section)
            for label, amount in amounts.items():
                target[label] = target.get(label, 0) + amount

    def list_unreadable(self, lines: list[str]) -> None:
        """The lines that `load_data` skipped."""
        if lines:
            self.skipped[:0], self.dropped[UNREADABLE] = lines, len(lines)

    @property
    def share_trained(self) -> float | None:
        return self.tokens_trained / self.tokens_out if self.tokens_out else None

    @property
    def fill(self) -> float | None:
        return self.tokens_out / (self.rows_out * self.row_capacity) if self.row_capacity and self.rows_out else None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "share_trained": self.share_trained, "fill": self.fill}

    def __str__(self) -> str:
        lines = [
            f"  {label if position == 0 else '':<10} {printable(value)}"
            for label, values in self.lines().items()
            for position, value in enumerate(values)
        ]
        return "\n".join([f"arrowfeed: {printable(self.name)}", *lines])

    def lines(self) -> dict[str, list[str]]:
        """The lines of the table, under their labels."""
        filled = {label: [value for value in values if value] for label, values in self._lines().items()}
        return {label: values for label, values in filled.items() if values}

    def _lines(self) -> dict[str, list[str | None]]:
        path = f"{self.path} ({self.reason})" if self.reason else self.path
        so_far = " so far" if self.streamed else ""
        cut = f"{self.tokens_cut:,} tokens ({self.tokens_cut / max(self.tokens_in, 1):.1%}) from {self.rows_cut:,} rows"
        added = f"{self.rows_added:,} more by splitting, " if self.rows_added else ""
        unlisted = len(self.skipped) - _SKIPPED_SHOWN
        return {
            "path": [path + ", streamed" if self.streamed else path],
            "check": [self.check],
            "template": [TRAINING_TEMPLATE if self.training_template else None, *_shares(self.template)],
            "tokenizer": [*_shares(self.tokenizer)],
            "rows": [f"{self.rows_in:,} in, {added}{self.rows_out:,} out{so_far}" if self.rows_in else None],
            "tokens": [f"{self.tokens_in:,} in, {self.tokens_out:,} out{so_far}" if self.tokens_in else None],
            "trained": [f"{self.share_trained:.1%} of tokens" if self.tokens_trained else None],
            "cut": [cut if self.tokens_cut else None],
            "fill": [f"{self.fill:.2%}" if self.fill else None],
            "dropped": [*_amounts(self.dropped)],
            "repaired": [*_amounts(self.repaired)],
            "noticed": [*_amounts(self.noticed)],
            "skipped": [*self.skipped[:_SKIPPED_SHOWN], f"and {unlisted:,} more" if unlisted > 0 else None],
            "time": [f"{self.seconds:.2f} s{self._cache_use()}"],
        }

    def _cache_use(self) -> str:
        if self.shards_built == self.shards:
            return ""
        if self.shards_built == 0:
            return ", from the cache"
        return f", {self.shards - self.shards_built} of {self.shards} shards from the cache or other ranks"


def _amounts(counts: dict[str, int]) -> list[str]:
    lines = [f"{amount:,}: {label}" for label, amount in counts.items()]
    return (
        lines if len(lines) <= _LABELS_SHOWN else [*lines[:_LABELS_SHOWN], f"and {len(lines) - _LABELS_SHOWN:,} more"]
    )


def _shares(counts: dict[str, int]) -> list[str]:
    total = sum(counts.values())
    return [f"{amount / total:.1%} {label}" for label, amount in sorted(counts.items(), key=lambda item: -item[1])]
