"""The driver for streams. It makes their rows a window at a time, while they are read, and stores nothing.

A position says where each source's current window begins, and how many rows have been given since. Resuming therefore
costs one seek and one window of tokenizing for each source.

Where a mixture ends depends on the tokens of all its rows, so it has one reader, however many loader workers there are.
"""

import json
import time
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import IterableDataset, concatenate_datasets

from arrowfeed.core.errors import warn
from arrowfeed.core.names import TRACE
from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import Selection
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.report import Lineage, Report
from arrowfeed.engine.steps import arrange, tokenize
from arrowfeed.engine.streams import head_of, in_stream
from arrowfeed.io.compat import is_split_between_ranks, of_all_ranks
from arrowfeed.io.provenance import Origin, name_origins
from arrowfeed.planning.compat import stream_from
from arrowfeed.planning.look_ahead import split_streams
from arrowfeed.planning.parts import ColumnMerger, SourceJob
from arrowfeed.planning.plan import Outcome, SplitPlan
from arrowfeed.planning.screening import Screen
from arrowfeed.planning.stream_places import with_places
from arrowfeed.planning.stream_source import Cursor, StreamSource, WindowExamples
from arrowfeed.planning.stream_values import python_rows
from arrowfeed.planning.tree_choice import in_final_form
from arrowfeed.rows.mixing import places_of

_MOST_TOKENS_HELD = 2**25
_OTHER_FORM = {
    True: (
        "The stream's position counts plain rows, but its rows are now trees. Resume with tree_rows=False. "
        "If release 0.2.0 saved it without split_turns, also set split_turns=False."
    ),
    False: "The stream's position counts trees, but its rows are now plain. Resume with the settings that saved it.",
}


def run_streamed(plan: SplitPlan) -> Outcome:
    """Prepare sources that are all streams, a window at a time, while they are read."""
    given = plan.parts
    plan = _joined(plan) if _is_joined_by_trl(plan) else replace(plan, parts=list(map(with_places, given)))
    for part in plan.parts:
        if part.source.max_repeats % 1:
            raise ValueError(f"A stream repeats only whole, so give {part.source.alias!r} a whole max_repeats.")
    if plan.options.total_tokens and plan.parts[1:] and plan.parts[0].source.share is None:
        raise ValueError("With total_tokens, streams would be taken from the first alone. Give each a `share`.")
    screen = Screen.of(plan.options)
    for part in plan.parts:
        screen.check(part.job)
    driver, held_out = StreamDriver(plan, screen), {}
    if size := plan.options.test_split_size:
        # The rows that the job reads must line up with the user's own, so these sources are not shuffled.
        readers = {part.source.alias: StreamSource(part, screen, driver.report).marked_batches for part in given}
        found = split_streams([part.source.dataset for part in plan.parts], readers, size, plan.seed)
        for source, (split, rows) in zip(driver.sources, found, strict=True):
            source.split, source.evaluated = split, len(rows or ())
        held_out = {at: rows for at, (_, rows) in enumerate(found) if rows is not None}
    driver.start_counting()
    stream = stream_from(driver)
    name_origins(stream.info, (origin for source in driver.sources for origin in source.origins))
    return Outcome(dataset=stream, report=driver.report, held_out=held_out)


def _is_joined_by_trl(plan: SplitPlan) -> bool:
    """Return whether the plan is a mixture that TRL also takes: streams of text that are alike, with no settings."""
    first = plan.parts[0]
    if len(plan.parts) == 1 or plan.options.change_rows or first.job.kind not in ("sft", "dpo", "kto", "reward"):
        return False
    for part in plan.parts:
        if part.was_stored or part.source.settings or part.source.share is not None or not part.source.is_as_given:
            return False
        if part.head.schema != first.head.schema or part.job.image_keys(part.head) is not None:
            return False
        if TRACE in part.head.column_names:  # Each source gives its own alias to rows that were prepared before.
            return False
    return True


def _joined(plan: SplitPlan) -> SplitPlan:
    """Make one source of all, which has TRL's rows in TRL's order, and keeps their shards for ranks and workers."""
    placed = list(map(with_places, plan.parts))
    if any(own.inputs is part.inputs for own, part in zip(placed, plan.parts, strict=True)):
        placed = list(plan.parts)  # Joined streams need the same columns.
    streams = [part.inputs for part in placed]
    inputs = concatenate_datasets(streams)
    if not any(stream.features for stream in streams):
        inputs.info.features = None  # They were guessed from a few rows, and would drop any key that comes later.
    inputs.info.download_checksums = dict(ChainMap(*(stream.info.download_checksums or {} for stream in streams)))
    head = head_of(inputs, plan.run.name)
    origins = [Origin(""), *(origin for part in placed for origin in part.origins)]
    joined = replace(plan.parts[0], inputs=inputs, head=head, run=plan.run, locate=in_stream, origins=origins)
    return replace(plan, parts=[joined])


def _shuffled(part: SourceJob, seed: int | None) -> SourceJob:
    if seed is None:
        return part
    inputs = part.inputs.shuffle(seed=seed)
    return replace(part, inputs=inputs, head=head_of(inputs, part.run.name))


def _begins_with_splits(parts: Sequence[SourceJob]) -> bool:
    """The first rows speak for a stream. They are the same for each rank and loader worker, and after a resume."""
    notes = Notes()
    for part in parts:
        if part.job.shape.is_conversational:
            is_divided = is_split_between_ranks(part.inputs)
            head = head_of(of_all_ranks(part.inputs), part.run.name) if is_divided else part.head
            tokenize(head, part.job, part.run, notes, locate=None)
    return bool(notes.counts["totals"].get("rows_added"))


_Position = dict[str, Any]
_Windows = Iterator[tuple[_Position, list[WindowExamples]]]
"""The examples that are arranged together, each time with the position from which they can be made again."""


class StreamDriver:
    """`report` counts the latest reading in this process."""

    def __init__(self, plan: SplitPlan, screen: Screen) -> None:
        self.report = Report(name=plan.run.name, streamed=True, row_capacity=plan.parts[0].job.row_capacity)
        plan = in_final_form(plan, self.report, partial(_begins_with_splits, plan.parts))
        parts, job = [_shuffled(part, plan.shuffle_seed) for part in plan.parts], plan.parts[0].job
        self.is_mixture, self._options = not plan.takes_one_source_whole, plan.options
        # Whether a row is held out follows from that row alone, so it does not matter who reads it.
        is_read_once = len(parts) == 1 and parts[0].source.max_repeats == 1
        self.keeps_shards = is_read_once and not (plan.options.total_tokens or plan.options.decontaminate)
        self.sources = [StreamSource(part, screen, self.report, is_alone=len(parts) == 1) for part in parts]
        inputs, settings = table_key(parts[0].head), job.token_settings() | job.row_settings()
        if any(part.job.token_settings().get("split_turns") == "auto" for part in parts):
            settings["split_turns"] = "auto"  # A resumed run must see that, whichever source has it.
        if self.is_mixture:
            ColumnMerger(parts, [source.first_examples() for source in self.sources])  # It refuses unlike forms.
            self.report.share_of = plan.options.share_of
            inputs = key_of([table_key(part.head) for part in parts], screen.benchmarks and screen.benchmarks.key)
            settings |= {"share_of": plan.options.share_of, "total_tokens": plan.options.total_tokens}
            settings |= {f"share_asked of {part.source.alias}": part.source.share for part in parts}
        self.report.lineage = Lineage(inputs, settings)

    def start_counting(self) -> None:
        self.report.clear_counts()
        for source in self.sources:
            source.start_counting()
            if self.is_mixture:
                self.report.sources[source.part.source.alias] = source.counts

    def rows(self, streams: Sequence[IterableDataset], state: dict[str, Any]) -> Iterator[dict]:
        """Yield the rows from `state` on, and keep that up to date."""
        if self.sources[0].is_whole(streams[0]):
            self.start_counting()
        start, given = json.loads(state["window"] or "{}"), state["rows"]
        if (start or given) and start.get("trees", False) != self.report.tree_rows:
            raise ValueError(_OTHER_FORM[self.report.tree_rows])
        form = {"trees": True} if self.report.tree_rows else {}
        has_shares = self.is_mixture and self.sources[0].part.source.share is not None
        windows = (self._by_share if has_shares else self._in_turn)(streams, start)
        firsts = [source.first_examples() for source in self.sources] if self.sources[1:] else []
        tokens, most = start.get("tokens", 0), self._options.total_tokens or np.inf
        started = time.perf_counter()
        for position, window in windows:
            window = _at_most(window, most - tokens)
            tables, aliases = self._arranged(window, firsts)
            self.report.seconds += time.perf_counter() - started
            state.update(window=json.dumps(position | form | {"tokens": tokens}), rows=given)
            for table in tables:
                for row in _as_rows(table[given:], window):
                    state["rows"] += 1
                    yield row | {alias: row[stored] for alias, stored in aliases.items()}
                given = max(0, given - len(table))
            tokens += sum(int(each.selection.tokens.sum()) for each in window)
            if tokens >= most:
                return
            started = time.perf_counter()
        if most < np.inf:
            warn(
                f"total_tokens is {self._options.total_tokens:,}, but the streams allow only "
                f"{tokens:,}. A trainer that needs more reads the mixture again from its start."
            )

    def _arranged(
        self, window: Sequence[WindowExamples], firsts: Sequence[Selection]
    ) -> tuple[Iterable[pa.Table], Any]:
        """Return the training rows of a window, and the names of the columns that repeat one of theirs."""
        job, notes = self.sources[0].part.job, Notes()
        selection, aliases = window[0].selection, job.aliases
        if self.is_mixture:
            # A source that has no example in this window still has its say in which columns are kept.
            owned = [(each.start.owner, each.selection) for each in window]
            owned += [(owner, first) for owner, first in enumerate(firsts) if owner not in dict(owned)]
            merger = ColumnMerger([self.sources[owner].part for owner, _ in owned], [own for _, own in owned])
            ends = np.cumsum([len(each.places) for each in window])[:-1]
            ranks = np.argsort(np.argsort(np.concatenate([each.places for each in window]), kind="stable"))
            selection = merger.merged(list(enumerate(each.selection for each in window)), np.split(ranks, ends))
            aliases = merger.aliases
        selection.count(notes)
        tables: Iterable[pa.Table] = arrange(selection, job, notes)
        if self.report.tree_rows or selection.tokens.sum() <= _MOST_TOKENS_HELD:
            tables = list(tables)
        else:  # The plain rows of split conversations can be huge, so they are counted now and made again when read.
            deque(tables, maxlen=0)
            tables = job.arrange(selection, Notes())
        self.report.add(notes.counts)
        for each in window:
            self.report.add({"totals": each.cuts()})
            counts = self.sources[each.start.owner].counts
            counts.rows += len(np.unique(each.selection.rows))
            counts.tokens += int(each.selection.tokens.sum())
            counts.trained_tokens += int(each.selection.trained.sum())
        self.report.update_shares()
        return tables, aliases

    def _in_turn(self, streams: Sequence[IterableDataset], start: _Position) -> _Windows:
        first = Cursor(*start["cursors"][0]) if start else Cursor(0)
        for cursor in (first, *map(Cursor, range(first.owner + 1, len(streams)))):
            for examples in self._read(streams[cursor.owner], cursor, 1):
                yield {"cursors": [examples.start]}, [examples]

    def _by_share(self, streams: Sequence[IterableDataset], start: _Position) -> _Windows:
        """Each window is an equal stretch of the scale. The last one ends where a source does."""
        shares = {owner: share for owner, source in enumerate(self.sources) if (share := source.part.source.share)}
        cursors = [Cursor(*saved) for saved in start["cursors"]] if start else map(Cursor, shares)
        readers = {at.owner: self._read(streams[at.owner], at, shares[at.owner]) for at in cursors}
        # It has each source's latest window, in the order in which they were read, since that decides ties.
        latest = {owner: next(reader) for owner, reader in readers.items()}
        stretch = start.get("stretch") or max(each.places[-1] * shares[owner] for owner, each in latest.items())
        for number in count(start.get("number", 0)):
            position = {"cursors": [each.start for each in latest.values()], "stretch": stretch, "number": number}
            begin, stop, end = stretch * number if number else -np.inf, stretch * (number + 1), np.inf
            window = [each.take(each.places > begin) for each in latest.values() if each.places[-1] > begin]
            for owner in shares:
                while latest[owner].places[-1] < min(stop, end):
                    if (more := next(readers[owner], None)) is None:
                        end = latest[owner].places[-1]
                    else:
                        del latest[owner]
                        latest[owner] = more
                        window.append(more)
            if window:
                yield position, [each.take(each.places <= min(stop, end)) for each in window]
            if end <= stop:
                return

    def _read(self, stream: IterableDataset, start: Cursor, share: float) -> Iterator[WindowExamples]:
        """Yield the windows of a source that are not empty, through all its repeats."""
        source, drawn = self.sources[start.owner], start.drawn
        unit = self._options.share_of if self.is_mixture else "rows"
        for repeat in range(start.repeat, int(source.part.source.max_repeats)):
            source.counts.repeats = repeat + 1
            first = start if repeat == start.repeat else Cursor(start.owner, repeat)
            for examples in source.windows(stream, first):
                selection, cursor = examples.selection, examples.start._replace(drawn=drawn)
                by_unit = {"tokens": selection.tokens, "trained_tokens": selection.trained}
                amounts = by_unit[unit] if unit in by_unit else 1 / np.bincount(selection.rows)[selection.rows]
                if amounts.any():
                    yield replace(examples, start=cursor, places=places_of(amounts, share, drawn))
                drawn += float(amounts.sum())
            if self.is_mixture and not drawn and source.is_whole(stream):
                source.refuse_as_empty(unit)


def _at_most(window: list[WindowExamples], tokens: float) -> list[WindowExamples]:
    """Cut the window after the example that reaches this many tokens."""
    places = np.concatenate([each.places for each in window])
    sizes = np.concatenate([each.selection.tokens for each in window])
    order = np.argsort(places)
    last = int(np.searchsorted(np.cumsum(sizes[order]), tokens))
    return window if last == len(order) else [each.take(each.places <= places[order[last]]) for each in window]


def _as_rows(table: pa.Table, window: Sequence[WindowExamples]) -> Iterator[dict[str, Any]]:
    objects: dict[str, dict[int, Any]] = {}
    for each in window:
        for name in each.objects.keys() & set(table.column_names):
            objects.setdefault(name, {}).update(each.objects[name])
    for row in python_rows(table):
        yield row | {name: by_id.get(row[name], row[name]) for name, by_id in objects.items()}
