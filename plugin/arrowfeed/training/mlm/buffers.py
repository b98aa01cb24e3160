"""The rows of the iterable dataset, a buffer of texts at a time. The next is made while the current one trains."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
from datasets import IterableDataset

from arrowfeed.core.notes import Notes
from arrowfeed.engine.job import Run
from arrowfeed.engine.steps import assemble, tokenize, whole_window
from arrowfeed.planning.stream_ahead import Ahead, made_ahead
from arrowfeed.planning.stream_safety import ahead_in, are_read_silently
from arrowfeed.tasks.mlm.corpus import Corpus, FileCorpus
from arrowfeed.tasks.mlm.reading import Block, CorpusReader, Place
from arrowfeed.tasks.mlm.remote import StreamCorpus
from arrowfeed.tasks.mlm.rows import Leftover, MLMJob, UnmaskedRows


class MadeBuffer(NamedTuple):
    rows: UnmaskedRows
    notes: Notes
    skipped: list[str]
    """The bad rows that were met while its texts were read."""
    after: Place | None
    leftover: Leftover


def buffers(reader: CorpusReader, start: Place, size: int, job: MLMJob) -> Iterator[MadeBuffer]:
    """`job` has the tokens that were left over before `start`."""

    def read() -> Iterator[tuple[Block, list[str]]]:
        for block in reader.blocks(start, size):
            skipped = reader.corpus.bad.skipped.copy()
            reader.corpus.bad.skipped.clear()
            yield block, skipped

    def made(item: tuple[Block, list[str]]) -> MadeBuffer:
        nonlocal job
        (texts, after), skipped = item
        job, notes = replace(job, is_last=after is None), Notes()
        tokens = tokenize(pa.table({"text": texts}), job, Run(), notes, locate=None)
        [rows] = assemble(whole_window(tokens, len(texts)), job, notes, locate=None)
        return MadeBuffer(UnmaskedRows.from_arrow(rows), notes, skipped, after, job.leftover)

    return made_ahead(made, read(), Ahead.NOTHING if job.encoder.own_code else _ahead_in(reader.corpus))


def _ahead_in(corpus: Corpus) -> Ahead:
    if isinstance(corpus, StreamCorpus):
        return ahead_in(corpus.stream) if isinstance(corpus.stream, IterableDataset) else Ahead.NOTHING
    return Ahead.NOTHING if isinstance(corpus, FileCorpus) and not are_read_silently(corpus.paths) else Ahead.ALL
