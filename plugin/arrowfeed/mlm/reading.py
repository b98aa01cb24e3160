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

from arrowfeed.mlm.corpus import Corpus

# With fewer than this many each, one shard or part more or less would make a reader's share clearly uneven.
SHARDS_PER_READER, PARTS_PER_READER = 4, 16


class Place(NamedTuple):
    """`shard` and `part` count along the reader's own order; `row` counts every row of the part."""

    shard: int = 0
    part: int = 0
    row: int = 0


@dataclass(frozen=True)
class Reader:
    corpus: Corpus
    index: int = 0
    readers: int = 1
    shuffle_seed: tuple[int, ...] | None = None
    """The same for all readers, which is what keeps their shares apart."""

    def blocks(self, start: Place, size: int) -> Iterator[tuple[pa.Array, Place]]:
        """Every `size` rows, with the place after them. The last block is shorter, and may be empty."""
        held: list[pa.Array] = []
        wanted, after = size, start
        for texts, first, step in self._runs(start):
            while len(texts):
                taken, texts = texts[:wanted], texts[wanted:]
                held.append(taken)
                wanted -= len(taken)
                after = first._replace(row=first.row + (len(taken) - 1) * step + 1)
                first = first._replace(row=first.row + len(taken) * step)
                if wanted == 0:
                    yield pa.concat_arrays(held), after
                    held, wanted = [], size
        yield pa.concat_arrays([pa.array([], pa.large_string()), *held]), after

    def _runs(self, start: Place) -> Iterator[tuple[pa.Array, Place, int]]:
        """This reader's texts as they arrive, with the place of the first and the distance between them."""
        shards = self.corpus.shard_count
        teams = self.readers if shards >= SHARDS_PER_READER * self.readers else math.gcd(shards, self.readers)
        (seat, team), team_size = divmod(self.index, teams), self.readers // teams
        for shard_place, shard in list(enumerate(self._order(shards)[team::teams]))[start.shard :]:
            parts = self._order(self.corpus.part_count(shard), shard)
            step = 1 if len(parts) >= PARTS_PER_READER * team_size else team_size
            own_parts = parts[seat::team_size] if step == 1 else parts
            for part_place in range(start.part, len(own_parts)):
                part, row = own_parts[part_place], start.row
                for texts in self.corpus.read(shard, part, row):
                    offset = (seat + shard + part - row) % step
                    yield texts[offset::step], Place(shard_place, part_place, row + offset), step
                    row += len(texts)
                start = Place()
            start = Place()

    def _order(self, count: int, *context: int) -> list[int]:
        if self.shuffle_seed is None:
            return list(range(count))
        return np.random.default_rng([*self.shuffle_seed, len(context), *context]).permutation(count).tolist()
