"""A corpus into the cache, a shard at a time and no further than the rows that are wanted.

A shard's key is the settings plus its texts, so a rerun reads the source again but tokenizes nothing twice. Where the
corpus has a version, that and the shard's place stand in for the texts, and finished shards are not even read.
Processes that build the same corpus share the work through the cache's locks.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets.utils import are_progress_bars_disabled
from tqdm.auto import tqdm

from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import Run
from arrowfeed.engine.keys import key_of, table_key
from arrowfeed.engine.report import Report
from arrowfeed.engine.store import Cache, Entry, Facts
from arrowfeed.tasks.mlm.corpus import Corpus
from arrowfeed.tasks.mlm.reading import Block, Place, Reader
from arrowfeed.tasks.mlm.rows import Leftover, RowMaker, UnmaskedRows

KIND = "mlm"


class Builder:
    def __init__(self, corpus: Corpus, maker: RowMaker, run: Run, *, shard_texts: int, texts_at_once: int) -> None:
        self._corpus, self._maker, self._run = corpus, maker, run
        self._shard_texts, self._texts_at_once = shard_texts, texts_at_once
        self._cache = Cache(KIND, run.cache_dir)
        self._identity = key_of(maker.identity(), texts_at_once if maker.layout.packing else None)
        self._blocks: Iterator[Block] = iter(())
        self._next_place: Place | None = None

    def build(self, most_rows: int | None) -> tuple[list[Entry], Report]:
        """The shards may hold more than `most_rows`. The report counts those as dropped."""
        started = time.perf_counter()
        report = Report(name=self._run.name, row_capacity=self._maker.layout.capacity)
        entries = []
        hidden = not self._run.progress or are_progress_bars_disabled()
        with tqdm(desc=f"Preparing {report.name}", unit=" rows", delay=0.5, disable=hidden) as progress:
            for entry in self._entries():
                entries.append(entry)
                report.add(entry.facts["counts"])
                report.skipped += entry.facts["skipped"]
                progress.update(report.rows_out - progress.n)
                if most_rows is not None and report.rows_out >= most_rows:
                    break
        report.skipped = list(dict.fromkeys(report.skipped + self._corpus.bad.skipped))
        report.shards, report.shards_built = len(entries), sum(entry.built_here for entry in entries)
        report.seconds = time.perf_counter() - started
        return entries, report

    def _entries(self) -> Iterator[Entry]:
        place: Place | None = Place()
        leftover = None
        while place is not None:
            self._run.peers.raise_if_one_failed()
            read = cache(partial(self._read, place))
            key = key_of(self._identity, leftover, self._content(place, read))
            entry = self._cache.get(key, partial(self._fill, read, leftover), self._run.peers.raise_if_one_failed)
            yield entry
            # The same texts may have been cached from another place.
            after = entry.facts["after"] if self._corpus.version else read().after
            place, leftover = after and Place(*after), entry.facts["leftover"]

    def _content(self, place: Place, read: Callable[[], Block]) -> Any:
        corpus = self._corpus
        if corpus.version:
            return [corpus.version, corpus.column, corpus.bad.policy, place, self._shard_texts]
        return [table_key(pa.table({"text": read().texts})), read().after is None]

    def _read(self, place: Place) -> Block:
        if place != self._next_place:
            self._blocks = Reader(self._corpus).blocks(place, self._shard_texts)
        block = next(self._blocks)
        self._next_place = block.after
        return block

    def _fill(self, read: Callable[[], Block], leftover: Leftover, facts: Facts) -> Iterator[pa.Table]:
        skipped_before, notes = len(self._corpus.bad.skipped), Notes()
        texts, after = read()
        for start in range(0, max(1, len(texts)), self._texts_at_once):
            stop = start + self._texts_at_once
            is_last = after is None and stop >= len(texts)
            rows, leftover = self._maker.make(texts[start:stop], leftover, notes, is_last=is_last)
            yield rows.to_arrow()
        # Only a corpus with a version is first read here, and only it may never be read again.
        facts.update(
            counts=notes.counts, after=after, leftover=leftover, skipped=self._corpus.bad.skipped[skipped_before:]
        )


class StoredRows:
    """The rows of cache entries, memory-mapped. A pickle holds only their paths."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._parts = [UnmaskedRows.from_arrow(batch) for file in files for batch in _batches(file) if len(batch)]
        self._starts = list(accumulate(map(len, self._parts), initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files,)

    def __len__(self) -> int:
        return self._starts[-1]

    def find(self, row: int) -> tuple[UnmaskedRows, int]:
        part = bisect_right(self._starts, row) - 1
        return self._parts[part], row - self._starts[part]

    def tokens_from(self, row: int) -> int:
        pairs = zip(self._parts, self._starts, strict=False)
        return sum(int(part.ids.lengths[max(0, row - start) :].sum()) for part, start in pairs)


def _batches(file: Path) -> list[pa.RecordBatch]:
    # Closing frees the descriptor, of which a process has few. The mapping lasts as long as its buffers.
    with pa.memory_map(str(file)) as mapped:
        return list(pa.ipc.open_stream(mapped))
