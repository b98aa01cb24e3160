"""What a preparation did, and what to warn the user of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from arrowfeed.core.errors import DataError, printable, warn
from arrowfeed.engine.entry import Entry
from arrowfeed.schema.repairs import SPLIT

FAST = "fast"
UNREADABLE = "unreadable line"
DUPLICATE, CONTAMINATED = "duplicate", "contains a test question"
TRAINING_TEMPLATE = "TRL's training template, not the model's own"
_TWO_TEMPLATES = "the model's own for split conversations, and TRL's training template for any others"
_NO_SPLIT_AT_FIRST = "no conversation is split in the stream's first rows. Set tree_rows=True"
_NOTHING = ("", "0", "0.0%", "0.00")
_SKIPPED_SHOWN, _LABELS_SHOWN = 5, 20
CUT_TOTALS = ("tokens_cut", "trained_cut", "rows_cut", "images_cut")
_TOTALS_IN = ("rows_in", "rows_added", "tokens_in", "tokens_masked", "weighted", *CUT_TOTALS)
TOKENS_OUT = ("tokens_out", "tokens_trained", "tree_tokens", "tokens_shareable")
_TOTALS_OUT = ("rows_out", *TOKENS_OUT, "images", "image_tokens")
WORTH_SHARING = 0.25
"""The report recommends `tree_rows=True` if that would save more than this share of the tokens."""
_SECTIONS = ("tokenizer", "template", "dropped", "repaired", "noticed", "unused")


class Lineage(NamedTuple):
    """What rows were made from, so that a resumed run can say what has changed."""

    input: str
    settings: dict[str, Any]
    rows: str = ""
    """A key of the stored rows. Unlike the names of their shards, it stays the same when the source files move."""


class Removal(NamedTuple):
    """A row that `dedup` or `decontaminate` took out."""

    source: str
    row: str
    reason: str
    matched: str
    """The place of the earlier row, or of the test question."""
    similarity: float | None = None


@dataclass(kw_only=True)
class SourceReport:
    """One source of a mixture. `rows` and its tokens are those that are trained on, with their repeats."""

    rows_in: int = 0
    duplicates: int = 0
    contaminated: int = 0
    held_out: int = 0
    rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    share_asked: float | None = None
    share_got: float = 0.0
    repeats: float = 0.0
    """How often its rows are used on average. For a stream, the pass that it is in."""

    def cells(self) -> dict[str, str]:
        counts = {name.replace("_", " "): f"{value:,}" for name, value in list(vars(self).items())[:7]}
        asked = "" if self.share_asked is None else f"{self.share_asked:.1%}"
        return counts | {"asked": asked, "share": f"{self.share_got:.1%}", "repeats": f"{self.repeats:.2f}"}


@dataclass(kw_only=True)
class Report:
    """Prints as a short table. A stream's counts grow as this process reads it."""

    name: str
    path: str = FAST
    """"fast", or "host" when the trainer's own preparation ran."""
    reason: str | None = None
    """Why the trainer's own preparation ran."""
    check: str | None = None
    """The outcome of comparing a sample with the trainer's own preparation."""
    streamed: bool = False
    rows_in: int = 0
    rows_added: int = 0
    """The examples beyond the first that a row gave: the pieces of a split conversation, or a pair's second answer."""
    rows_out: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    """Those of the examples as plain rows."""
    tokens_trained: int = 0
    weighted: int = 0
    """The input rows that have a weight other than 0 and 1."""
    tree_rows: bool = False
    """Whether the rows are trees."""
    tree_tokens: int = 0
    """Those that SFT's examples have as trees, or would have."""
    tokens_shareable: int = 0
    """An estimate of how many of `tree_tokens` packing with `tree_rows=True` would save."""
    tree_obstacle: str | None = None
    """Why the rows cannot be trees."""
    tokens_cut: int = 0
    """Those that the examples which are trained on have lost. A dropped example counts under `dropped` alone."""
    trained_cut: int = 0
    """Those of `tokens_cut` that would have been trained, and those of a kept conversation's dropped turns."""
    rows_cut: int = 0
    images: int = 0
    image_tokens: int = 0
    """Those of `tokens_out` that the images' features fill."""
    images_cut: int = 0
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
    unused: dict[str, int] = field(default_factory=dict)
    """Rows by the filled columns and keys that nothing used."""
    skipped: list[str] = field(default_factory=list)
    """The bad rows that `on_bad_row="skip"` left out."""
    folding: str | None = None
    """Whether the trainer folds its batches, and why not."""
    sources: dict[str, SourceReport] = field(default_factory=dict)
    """Of a mixture, by alias. What came in or was dropped is then counted over the whole sources."""
    share_of: str | None = None
    shards: int = 0
    shards_built: int = 0
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self.lineage: Lineage | None = None
        self.removed: Iterable[Removal] = ()
        """The rows that `dedup` and `decontaminate` took out."""
        self.mixing: dict[str, Any] = {}
        """The settings that chose the rows."""
        self.tokens_masked = 0
        """Those of `tokens_in` that SFT does not train."""
        self._tokens_were_stored = False

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], name: str) -> Report:
        """Return the report of rows that an earlier run prepared."""
        known = {item.name: saved[item.name] for item in fields(cls) if item.name in saved}
        sources = {alias: SourceReport(**source) for alias, source in saved.get("sources", {}).items()}
        own: dict[str, Any] = {
            "name": name,
            "sources": sources,
            "reason": "prepared earlier",
            "shards": 0,
            "shards_built": 0,
            "seconds": 0.0,
        }
        return cls(**known | own)

    def add_source(self, source: Report) -> None:
        """Add a source's counts, except those of what comes out, of which a mixture takes more or less."""
        self.add({"totals": {name: getattr(source, name) for name in _TOTALS_IN}})
        self.add({section: getattr(source, section) for section in _SECTIONS})
        self.skipped = list(dict.fromkeys(self.skipped + source.skipped))

    def clear_counts(self) -> None:
        """Start again from nothing, when a stream is read anew."""
        empty, self.removed = Report(name=self.name), []
        vars(self).update({name: getattr(empty, name) for name in (*_TOTALS_IN, *_TOTALS_OUT, *_SECTIONS, "skipped")})

    def take_inputs_from(self, mixture: Report) -> None:
        """For rows that are made of a mixture's texts: what came in is what the mixture has read."""
        vars(self).update({name: getattr(mixture, name) for name in (*_TOTALS_IN, "sources", "share_of", "removed")})
        self.dropped, self.skipped = self.dropped | mixture.dropped, list(mixture.skipped)

    def add_drawn(self, alias: str, drawn: SourceReport) -> None:
        self.sources[alias], removed = drawn, {DUPLICATE: drawn.duplicates, CONTAMINATED: drawn.contaminated}
        self.add({"dropped": {reason: rows for reason, rows in removed.items() if rows}})
        self.update_shares()

    def update_shares(self) -> None:
        total = sum(getattr(source, str(self.share_of)) for source in self.sources.values())
        for source in self.sources.values():
            source.share_got = getattr(source, str(self.share_of)) / max(1, total)

    def add_shards(self, rows: Sequence[Entry], tokens: Sequence[Entry]) -> None:
        """Count the entries of rows, and what they hold. `tokens` are those that they were made from."""
        for entry in rows:
            selected = entry.facts["selected"]
            if self.sources:  # What comes in or is dropped has been counted over the whole sources.
                totals = selected.get("totals", {})
                selected = {"totals": {name: totals.get(name, 0) for name in (*CUT_TOTALS, *_TOTALS_OUT)}}
            self.add(selected)
            self.add(entry.facts["counts"])
        self.shards, self.shards_built = len(rows), sum(entry.built_here for entry in rows)
        self._tokens_were_stored = not any(entry.built_here for entry in tokens)

    def add(self, counts: Mapping[str, Mapping[str, int]]) -> None:
        """The section "totals" adds to the fields that its labels name; each other section is a field."""
        for section, amounts in counts.items():
            target = vars(self) if section == "totals" else getattr(self, section)
            for label, amount in amounts.items():
                target[label] = target.get(label, 0) + amount

    def list_unreadable(self, lines: list[str]) -> None:
        """Add the lines that `load_data` skipped."""
        if lines:
            self.skipped[:0], self.dropped[UNREADABLE] = lines, len(lines)

    def warning_of(self, label: str) -> str:
        """Return the sentence for one of the things that were noticed."""
        return f"For {self.noticed[label]:,} rows of the {self.name} dataset, {label}."

    @property
    def tokens_in_rows(self) -> int:
        """Return how many tokens the training rows hold, in the form that they have."""
        return self.tree_tokens if self.tree_rows else self.tokens_out

    @property
    def share_trained(self) -> float | None:
        return self.tokens_trained / self.tokens_in_rows if self.tokens_in_rows else None

    @property
    def share_cut(self) -> float:
        return self.tokens_cut / max(self.tokens_out + self.tokens_cut, 1)

    @property
    def share_trained_cut(self) -> float:
        return self.trained_cut / max(self.tokens_trained + self.trained_cut, 1)

    @property
    def cut_of_trained(self) -> str:
        """A prompt is seldom cut, so the answers can lose a much larger share than the whole examples."""
        share = self.share_trained_cut
        return f", and {share:.1%} of the tokens to train on" if self.trained_cut and share != self.share_cut else ""

    @property
    def fill(self) -> float | None:
        room = self.rows_out * (self.row_capacity or 0)
        return self.tokens_in_rows / room if room else None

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
        """Return the lines of the table, under their labels."""
        filled = {label: [value for value in values if value] for label, values in self._lines().items()}
        return {label: values for label, values in filled.items() if values}

    def _lines(self) -> dict[str, list[str | None]]:
        path = f"{self.path} ({self.reason})" if self.reason else self.path
        so_far = " so far" if self.streamed else ""
        images = f"{self.images:,}, in {self.image_tokens:,} tokens ({self.image_tokens / max(self.tokens_out, 1):.1%})"
        added = f"{self.rows_added:,} more by splitting, " if self.rows_added else ""
        unlisted = len(self.skipped) - _SKIPPED_SHOWN
        swapped = _TWO_TEMPLATES if SPLIT in self.repaired or self.tree_rows else TRAINING_TEMPLATE
        whose = "the trees' " if self.tree_rows else ""
        return {
            "path": [path + ", streamed" if self.streamed else path],
            "check": [*(self.check or "").split("\n")],
            "template": [swapped if self.training_template else None, *_shares(self.template)],
            "tokenizer": [*_shares(self.tokenizer)],
            "rows": [f"{self.rows_in:,} in, {added}{self.rows_out:,} out{so_far}" if self.rows_in else None],
            "tokens": [f"{self.tokens_in:,} in, {self.tokens_out:,} out{so_far}" if self.tokens_in else None],
            "trees": [*self._tree_lines()],
            "trained": [f"{self.share_trained:.1%} of {whose}tokens" if self.tokens_trained else None],
            "weighted": [f"{self.weighted:,} rows" if self.weighted else None],
            "images": [images if self.images else None],
            "cut": [self._cut_line(), f"{self.images_cut:,} images" if self.images_cut else None],
            "fill": [f"{self.fill:.2%}" if self.fill else None],
            "dropped": [*_amounts(self.dropped)],
            "repaired": [*_amounts(self.repaired)],
            "noticed": [*_amounts(self.noticed)],
            "unused": [*_amounts(dict(sorted(self.unused.items())))],
            "skipped": [*self.skipped[:_SKIPPED_SHOWN], f"and {unlisted:,} more" if unlisted > 0 else None],
            "sources": [*self._source_lines()],
            "time": [f"{self.seconds:.2f} s{self._cache_use()}"],
            "folding": [self.folding],
        }

    def _cut_line(self) -> str | None:
        if self.tokens_cut:
            return f"{self.tokens_cut:,} tokens ({self.share_cut:.1%}) from {self.rows_cut:,} rows{self.cut_of_trained}"
        if self.trained_cut:
            return f"{self.share_trained_cut:.1%} of the tokens to train on, in turns that are dropped whole"
        return None

    def _tree_lines(self) -> list[str]:
        lines = []
        if self.tree_tokens and (self.tree_rows or self.tree_tokens < self.tokens_out):
            lines.append(
                f"{self.tokens_out:,} tokens as plain rows, {self.tree_tokens:,} as trees "
                f"({self.tokens_out / self.tree_tokens:.1f}x fewer), {self.tokens_trained:,} trained"
            )
            if not self.tree_rows:
                lines.append(f"the rows are plain: {self.tree_obstacle or _NO_SPLIT_AT_FIRST}")
        elif self.tree_rows:  # A stream has counted nothing yet.
            lines.append("on")
        if self.tokens_shareable > WORTH_SHARING * self.tree_tokens:
            share = 1 - (self.tree_tokens - self.tokens_shareable) / self.tokens_in_rows
            lines.append(f"tree_rows=True with packing would save {share:.0%} of the tokens, estimated from a sample")
        return lines

    def _source_lines(self) -> list[str]:
        """Return a table of the sources, without the columns that are empty."""
        rows = [{"": alias} | source.cells() for alias, source in self.sources.items()]
        names = [name for name in (rows[0] if rows else ()) if any(row[name] not in _NOTHING for row in rows)]
        table = [{name: name for name in names}, *rows]
        widths = {name: max(len(row[name]) for row in table) for name in names}
        return [
            "  ".join(row[name].rjust(widths[name]) if name else row[name].ljust(widths[name]) for name in names)
            for row in table
        ]

    def _cache_use(self) -> str:
        if self.shards_built == self.shards:
            return ", with tokens from the cache" if self._tokens_were_stored else ""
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


TOO_LONG = "longer than max_length"
PIECE_WITHOUT_TARGET = "piece of a split row with no token to train on"

_MOST_DROPPED = 0.05
_MOST_NOTICES = 20


def warn_of_losses(report: Report) -> None:
    """Warn of what was noticed, and of a large share of dropped rows."""
    for label in list(report.noticed)[:_MOST_NOTICES]:
        warn(report.warning_of(label))
    dropped = {reason: rows for reason, rows in report.dropped.items() if reason != PIECE_WITHOUT_TARGET}
    total = report.rows_in + report.rows_added + dropped.get(UNREADABLE, 0)
    if total and sum(dropped.values()) > _MOST_DROPPED * total:
        reasons = "; ".join(f"{rows:,}: {reason}" for reason, rows in dropped.items())
        warn(
            f"{sum(dropped.values()):,} of the {total:,} rows of the {report.name} dataset "
            f"({sum(dropped.values()) / total:.1%}) are dropped ({reasons})."
        )


def review_outcome(report: Report, max_length: int | str | None, against_cutting: str) -> None:
    """Refuse a dataset with nothing to train on, and warn of what was noticed, dropped or cut, with that advice."""
    warn_of_losses(report)  # First, since what was noticed can be why nothing is left.
    if report.tokens_trained == 0:
        raise DataError(f"The {report.name} dataset has nothing to train on. {_why_empty(report, max_length)}")
    if report.tokens_cut:
        dropped = sum(rows for reason, rows in report.dropped.items() if "max_length" in reason)
        besides = f" It also drops {dropped:,} rows, whose tokens are lost too." if dropped else ""
        so_far = " read so far" if report.streamed else ""
        warn(
            f"max_length={max_length} cuts {report.share_cut:.1%} of the tokens of the {report.name} dataset, from "
            f"{report.rows_cut:,} of {report.rows_in + report.rows_added:,} rows{so_far}{report.cut_of_trained}. "
            f"{against_cutting}.{besides}"
        )
    elif report.trained_cut:
        warn(
            f"max_length={max_length} cuts {report.share_trained_cut:.1%} of the tokens to train on of the "
            f"{report.name} dataset, in turns that are dropped whole. {against_cutting}."
        )


def _why_empty(report: Report, max_length: int | str | None) -> str:
    reasons = "; ".join(f"{rows:,} dropped: {reason}" for reason, rows in report.dropped.items())
    account = f"Of its {report.rows_in:,} rows, {reasons or 'none has a token to train on'}."
    if max_length is not None and "max_length" in reasons:
        return f"{account} Raise `max_length`, which is {max_length}."
    if report.skipped:
        return f"{account} The first bad one is {report.skipped[0]}"
    return f"{account} Check its masks, labels and message weights."
