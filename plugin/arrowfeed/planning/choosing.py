"""Which rows of stored data are held out and which are trained on. They are chosen from their cached sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.notes import Notes
from arrowfeed.engine import chain, steps
from arrowfeed.engine.entry import Facts
from arrowfeed.engine.report import CUT_TOTALS, DUPLICATE, Report, SourceReport
from arrowfeed.engine.stage import Advance, Stage, Task
from arrowfeed.engine.unread import account_for_unread
from arrowfeed.engine.window import StoredTokens
from arrowfeed.io.origins import skipped_lines
from arrowfeed.planning.earlier_weights import weighted_in_dataset
from arrowfeed.planning.parts import MixedSource, SourceJob
from arrowfeed.planning.plan import SplitPlan, naming_source
from arrowfeed.planning.removals import IN_EVALUATION, Removals, Screened
from arrowfeed.rows.held_out import split_of
from arrowfeed.rows.mixing import Pool, places_of, scale_for
from arrowfeed.settings.options import MixOptions

_SHARE_TOLERANCE = 0.005

Sizes = dict[str, np.ndarray]
"""What each input row counts for once it is cut, under each value of `share_of`."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    tokens: list[StoredTokens]
    """Those of each source."""
    picks: tuple[np.ndarray, np.ndarray] | None
    """`owners` and `rows`. It is None if one source is taken whole, so that no number is held for each of its rows."""
    held_out: dict[int, np.ndarray]
    report: Report

    @property
    def owners(self) -> np.ndarray:
        """The source of each row that is trained on, in their order."""
        return np.zeros(self.report.rows_in, np.int32) if self.picks is None else self.picks[0]

    @property
    def rows(self) -> np.ndarray:
        """The number of each in its source."""
        return np.arange(self.report.rows_in) if self.picks is None else self.picks[1]


def choose(plan: SplitPlan) -> Choice:
    """Tokenize each source, and say which of its rows are held out and which are trained on."""
    parts, evaluated, options, seed, run = plan.parts, plan.evaluated, plan.options, plan.seed, plan.run
    report = Report(name=run.name, row_capacity=parts[0].job.row_capacity)
    if plan.takes_one_source_whole:
        return Choice(tokens=[_tokenized(parts[0], plan, report)], picks=None, held_out={}, report=report)
    tokens, sizes = [], []
    for part in parts:
        with naming_source(part.source.alias, len(parts)):
            own = Report(name=part.run.name)
            tokens.append(_tokenized(part, plan, own))
            sizes.append(_sizes(part, tokens[-1], own))
            vars(own).update(dict.fromkeys(CUT_TOTALS, 0))  # Cuts are counted later, on the rows that are drawn.
            part.job.review(own)
        report.add_source(own)
    screened = [
        Screened(part, stored, own["rows"] > 0, _trained_extents(own))
        for part, stored, own in zip(parts, tokens, sizes, strict=True)
    ]
    removals = Removals(screened, list(map(_for_comparing, evaluated)), options, run)
    report.share_of, report.removed = options.share_of, removals
    stocks = [_Stock(part.source, sizes[at], *removals.of_source(at), seed) for at, part in enumerate(parts)]
    _check_that_rows_are_left(stocks, removals, run.name)
    if options.test_split_size:
        _hold_out(stocks, removals, options.test_split_size, seed)
    drawn, order = _draw(stocks, tokens, options, seed)
    for stock, rows in zip(stocks, drawn, strict=True):
        report.add_drawn(stock.source.alias, stock.report_on(rows))
    if removals.in_evaluation:
        _count_apart(report, removals.in_evaluation)
    _review(report)
    owners = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, drawn)))
    held_out = {at: stock.held_out for at, stock in enumerate(stocks) if len(stock.held_out)}
    return Choice(tokens=tokens, picks=(owners[order], np.concatenate(drawn)[order]), held_out=held_out, report=report)


def _tokenized(part: SourceJob, plan: SplitPlan, report: Report) -> StoredTokens:
    if not part.source.is_held_out:
        report.list_unreadable(skipped_lines(part.inputs.dataset))
    is_in_order = plan.takes_one_source_whole and plan.shuffle_seed is None
    tokens = chain.tokenized(part.inputs, part.job, part.run, report, scattered=not is_in_order)
    if part.source.loss_weight != 1:
        report.weighted = report.rows_in
    elif part.job.has_trace:
        report.weighted = max(report.weighted, weighted_in_dataset(part.inputs.dataset))
    account_for_unread(part.inputs.dataset, part.job, part.run, report, is_trained=plan.run.name == "train")
    return tokens


class _Stock:
    """The rows that one source has left to give."""

    def __init__(
        self, source: MixedSource, sizes: Sizes, duplicates: np.ndarray, contaminated: np.ndarray, seed: int
    ) -> None:
        self.source, self.sizes, self._removed = source, sizes, (len(duplicates), len(contaminated))
        self.is_left = np.ones(len(sizes["rows"]), bool)
        self.is_left[duplicates] = self.is_left[contaminated] = False
        self.rng = np.random.default_rng([seed, xxh3_64_intdigest(source.alias.encode())])
        # All rows are shuffled, so that a row's fate changes little with the others that are removed.
        order = self.rng.permutation(len(self.is_left))
        self.usable = order[(self.is_left & (sizes["rows"] > 0))[order]]
        """In the order in which they are drawn."""
        self.held_out = order[:0]

    def hold_out(self, flags: np.ndarray) -> None:
        """There is a flag for each usable row."""
        self.held_out, self.usable = np.sort(self.usable[flags]), self.usable[~flags]
        self.is_left[self.held_out] = False

    def amounts(self, unit: str) -> np.ndarray:
        return self.sizes[unit][self.usable].astype(np.int64)

    def report_on(self, drawn: np.ndarray) -> SourceReport:
        totals = {name: int(column[drawn].sum()) for name, column in self.sizes.items()}
        return SourceReport(
            rows_in=len(self.is_left),
            duplicates=self._removed[0],
            contaminated=self._removed[1],
            held_out=len(self.held_out),
            share_asked=self.source.share,
            repeats=totals["rows"] / max(1, len(self.usable)),
            **totals,
        )


def _draw(
    stocks: Sequence[_Stock], tokens: Sequence[StoredTokens], options: MixOptions, seed: int
) -> tuple[list[np.ndarray], Any]:
    """Return the rows of each source, and the order in which they all follow one another."""
    if not options.total_tokens and all(each.source.share is None and each.source.max_repeats == 1 for each in stocks):
        # The rows that will be dropped stay in, so that the batches which are packed are TRL's.
        return [np.flatnonzero(stock.is_left) for stock in stocks], slice(None)
    pools = _pools(stocks, options.share_of)
    scale = _scale(pools, stocks, options)
    drawn = [stock.usable[pool.draw(scale, stock.rng)] for stock, pool in zip(stocks, pools, strict=True)]
    for at, (stock, rows) in enumerate(zip(stocks, drawn, strict=True)):
        passes = np.arange(len(rows)) // max(1, len(stock.usable))
        drawn[at] = rows[np.lexsort((tokens[at].blocks_of(rows, seed), passes))] if tokens[at].is_large else rows
    amounts = [stock.sizes[options.share_of][rows] for stock, rows in zip(stocks, drawn, strict=True)]
    return drawn, np.argsort(np.concatenate([places_of(own, max(1, own.sum())) for own in amounts]), kind="stable")


def _sizes(part: SourceJob, tokens: StoredTokens, report: Report) -> Sizes:
    def build(index: int, facts: Facts, advance: Advance) -> list[pa.Table]:
        rows, notes = np.arange(*tokens.bounds[index]), Notes()
        kept = steps.select(tokens.window(rows), part.job, notes, chain.RowPlaces(part.inputs.dataset, rows))
        facts.update(counts=notes.counts)
        sums = [np.bincount(kept.rows, own, len(rows)).astype(np.int32) for own in (kept.tokens, kept.trained)]
        is_kept = np.isin(rows - rows[0], kept.rows).astype(np.int8)
        return [pa.table([is_kept, *sums], ["rows", "tokens", "trained_tokens"])]

    def task_of(index: int) -> Task:
        return Task(lambda: tokens.entries[index].name, partial(build, index))

    entries = part.run.executor.run(Stage("sizes", part.job.row_settings()), chain.counts(tokens.bounds), task_of)
    for entry in entries:
        report.add(entry.facts["counts"])
    table = pa.concat_tables(part.run.executor.map(lambda entry: entry.read(), entries))
    return {name: table[name].to_numpy() for name in table.column_names}


def _for_comparing(part: SourceJob) -> Screened:
    """An evaluation set is tokenized as it will be later, which finds those tokens in the cache."""
    tokens = chain.tokenized(part.inputs, part.job, part.run, Report(name=part.run.name), scattered=False)
    usable = np.ones(len(part.inputs), bool)
    for (start, _), entry in zip(tokens.bounds, tokens.entries, strict=True):
        usable[[start + row for row, _ in entry.facts["faults"]]] = False
    return Screened(part, tokens, usable, usable)


def _trained_extents(sizes: Sizes) -> np.ndarray:
    return np.select([sizes["trained_tokens"] == 0, sizes["trained_tokens"] < sizes["tokens"]], [0, 1], 2)


def _hold_out(stocks: Sequence[_Stock], removals: Removals, size: float, seed: int) -> None:
    openings = {stock.source.alias: removals.openings[at].take(stock.usable) for at, stock in enumerate(stocks)}
    split = split_of(openings, size, seed)
    for stock in stocks:
        stock.hold_out(split.holds_out(openings[stock.source.alias]))


def _check_that_rows_are_left(stocks: Sequence[_Stock], removals: Removals, name: str) -> None:
    if any(len(stock.usable) for stock in stocks):
        return
    if removals.in_evaluation:
        raise DataError(
            f"The {name} dataset has no rows left, since `dedup` removes those that the evaluation set has too. "
            "Evaluate on other rows, or hold some out with test_split_size."
        )
    raise DataError(
        f"The {name} dataset has no rows left, since all contain a test question. Check that "
        "`decontaminate` names the benchmarks and not the training data."
    )


def _count_apart(report: Report, in_evaluation: int) -> None:
    """Give the duplicates of evaluation rows their own line among the dropped rows."""
    others = report.dropped.pop(DUPLICATE) - in_evaluation
    report.dropped |= {DUPLICATE: others} if others else {}
    report.dropped[IN_EVALUATION] = in_evaluation


def _pools(stocks: Sequence[_Stock], unit: str) -> list[Pool]:
    """Without shares, each source has the share of all that it may give."""
    most, pools = [stock.amounts(unit).sum() * stock.source.max_repeats for stock in stocks], []
    for stock, own in zip(stocks, most, strict=True):
        source = stock.source
        share = own / max(1, sum(most)) if source.share is None else source.share
        if not own and (share or not any(most)):
            cause = f'it has no {unit.replace("_", " ")}. Set share_of to "tokens"'
            if not len(stock.usable):
                cause = "all its rows are duplicates, are held out or contain a test question. Remove it"
            raise DataError(f"The source {source.alias!r} cannot have a share, because {cause}.")
        amounts, tokens = stock.amounts(unit), stock.amounts("tokens")
        pools.append(Pool(amounts=amounts, tokens=tokens, share=share, max_repeats=source.max_repeats))
    return pools


def _scale(pools: Sequence[Pool], stocks: Sequence[_Stock], options: MixOptions) -> float:
    shortest = min(range(len(pools)), key=lambda at: pools[at].largest_scale)
    pool, source = pools[shortest], stocks[shortest].source
    if options.total_tokens is None:
        return pool.largest_scale
    if options.total_tokens > (most := round(sum(each.tokens_at(pool.largest_scale) for each in pools))):
        raise DataError(
            f"total_tokens is {options.total_tokens:,}, but the largest total possible is {most:,}: the source "
            f"{source.alias!r} has {pool.amounts.sum():,} {options.share_of.replace('_', ' ')} for a share of "
            f"{pool.share:.1%}, with max_repeats {source.max_repeats:g}. Lower total_tokens or that share, or raise "
            f"its max_repeats to {math.ceil(source.max_repeats * options.total_tokens / most)}."
        )
    return scale_for(pools, options.total_tokens)


def _review(report: Report) -> None:
    for alias, source in report.sources.items():
        if 2 * (removed := source.duplicates + source.contaminated) > source.rows_in:
            warn(
                f"{removed:,} of the {source.rows_in:,} rows of {alias!r} are removed as duplicates or for a test "
                "question. `arrowfeed inspect --removed FILE` lists what each matched."
            )
        if source.share_asked is not None and abs(source.share_got - source.share_asked) > _SHARE_TOLERANCE:
            warn(
                f"The source {alias!r} has a share of {source.share_got:.1%} where {source.share_asked:.1%} was asked "
                "for, because the mixture has too few rows to come closer."
            )
