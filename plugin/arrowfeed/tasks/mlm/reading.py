"""One reader's share of a corpus, in blocks of texts that can each be found again from a `Place`.

Readers get whole shards or parts where there are enough to keep their shares even, and otherwise take turns by row.
Returning to a place reads at most the one part it lies in.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged
from arrowfeed.tasks.mlm.corpus import Corpus

# With fewer than this many each, one shard or part more or less would make a reader's share clearly uneven.
SHARDS_PER_READER, PARTS_PER_READER = 4, 16
CORPUS_BLOCK_BYTES = 128 * 2**20


class Place(NamedTuple):
    """`shard` and `part` count along the reader's own order; `row` counts every row of the part."""

    shard: int = 0
    part: int = 0
    row: int = 0


class Block(NamedTuple):
    texts: pa.LargeStringArray
    after: Place | None
    """None at the end of the reader's share."""


@dataclass(frozen=True)
class CorpusReader:
    corpus: Corpus
    index: int = 0
    readers: int = 1
    shuffle_seed: tuple[int, ...] | None = None
    """The same for all readers, which is what keeps their shares apart."""

    def blocks(self, start: Place, size: int) -> Iterator[Block]:
        """Every `size` rows, or fewer where they are very long. The last block may be empty."""
        held: list[pa.Array] = []
        rows, room = size, CORPUS_BLOCK_BYTES
        for texts, first, step in self._runs(start):
            while len(texts):
                ends = Ragged.from_strings(texts[:rows]).offsets[1:]
                count = min(len(ends), int(np.searchsorted(ends, room)) + 1)
                held.append(texts[:count])
                texts, rows, room = texts[count:], rows - count, room - int(ends[count - 1])
                if rows == 0 or room <= 0:
                    yield Block(pa.concat_arrays(held), first._replace(row=first.row + (count - 1) * step + 1))
                    held, rows, room = [], size, CORPUS_BLOCK_BYTES
                first = first._replace(row=first.row + count * step)
        yield Block(pa.concat_arrays([pa.array([], pa.large_string()), *held]), None)

    def _runs(self, start: Place) -> Iterator[tuple[pa.Array, Place, int]]:
        """This reader's texts as they arrive, with the place of the first and the distance between them."""
        teams = self._teams()
        (member, team), team_size = divmod(self.index, teams), self.readers // teams
        shards = self._order(self.corpus.shard_count)[team::teams]
        for shard_place in range(start.shard, len(shards)):
            shard = shards[shard_place]
            parts = self._order(self.corpus.part_count(shard), shard)
            step = 1 if len(parts) >= PARTS_PER_READER * team_size else team_size
            own_parts = parts[member::team_size] if step == 1 else parts
            for part_place in range(start.part, len(own_parts)):
                part, row = own_parts[part_place], 0
                for texts in self.corpus.read(shard, part):
                    first = max(row, start.row)
                    first += (member + shard + part - first) % step
                    yield texts[first - row :][::step], Place(shard_place, part_place, first), step
                    row += len(texts)
                start = Place()
            start = Place()

    def _teams(self) -> int:
        """Each team of readers has shards of its own."""
        shards = self.corpus.shard_count
        if shards >= SHARDS_PER_READER * self.readers:
            return self.readers
        return math.gcd(shards, self.readers) if self.corpus.is_costly_to_read else 1

    def _order(self, count: int, *context: int) -> list[int]:
        if self.shuffle_seed is None:
            return list(range(count))
        return np.random.default_rng([*self.shuffle_seed, len(context), *context]).permutation(count).tolist()
