"""The iterable dataset, for corpora too large to prepare first.

Each loader worker of each rank is a reader with a share of its own. It takes `shuffle_buffer` texts at a time, from
shards and parts in shuffled order, and hands their rows out in shuffled order. So its position is only where the
current buffer began and how many of its rows are used, and resuming costs one seek and the tokenizing of one buffer.
"""

import copy
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from arrowfeed.core.errors import DataError, warn_on_this_rank
from arrowfeed.core.notes import Notes
from arrowfeed.engine.report import UNREADABLE, Lineage, Report
from arrowfeed.planning.compat import mixture_behind
from arrowfeed.tasks.mlm.corpus import Corpus
from arrowfeed.tasks.mlm.reading import CorpusReader, Place
from arrowfeed.tasks.mlm.rows import Leftover, MLMJob, RowFormat, UnmaskedRows
from arrowfeed.tasks.mlm.source import Source
from arrowfeed.tasks.mlm.vocabulary import open_tokenizer, read_vocabulary
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.training.mlm.buffers import buffers
from arrowfeed.training.mlm.dataset import check_positive
from arrowfeed.training.mlm.items import Item, ItemMaker
from arrowfeed.training.mlm.masking import MaskRate, row_keys, row_seeds
from arrowfeed.training.mlm.positions import POSITION_VERSION, keys_of_version_1, position_key

_ROWS_MASKED_AT_ONCE = 64


@dataclass
class _Position:
    epoch: int = 0
    place: Place = Place()  # noqa: RUF009 (a tuple)
    leftover: Leftover = None
    used: int = 0
    """Rows of the buffer that begins at `place`."""
    seen: int = 0
    """Rows of all buffers and epochs."""
    ids: str | None = None
    """A hash of the rows of the buffer, once some are used."""
    reads_all: bool = False
    """Whether the reader takes the whole corpus in this epoch, because its own share gave no row."""


class IterableMLMDataset(torch.utils.data.IterableDataset):
    """The items of `StreamingMLMDataset`, made while they are read.

    Unless `epochs` is given it never ends, so every rank can take the same number of steps. A row's mask depends only
    on `seed`, the epoch and the row's tokens. docs/mlm.md describes each argument.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int = 512,
        mlm_probability: float = 0.15,
        *,
        dataset: Any,
        dataset_config: str | None = None,
        dataset_revision: str | None = None,
        split: str = "train",
        dataset_text_field: str = "text",
        on_bad_row: str = "error",
        packing: bool = False,
        split_long_texts: bool = False,
        join_temp_data_context_window: int = 0,
        join_temp_data_min_remainder_tokens: int = 128,
        apply_mlm_mask: bool = True,
        whole_word_masking: bool = False,
        final_mlm_probability: float | None = None,
        schedule_rows: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        shuffle_buffer: int = 10_000,
        epochs: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_positive("shuffle_buffer", shuffle_buffer)
        check_positive("epochs", epochs)
        self.tokenizer, self.seed, self.epochs = tokenizer, seed, epochs
        self.shuffle, self.shuffle_buffer = shuffle, shuffle_buffer
        self.rank, self.world_size = _rank_and_size(rank, world_size)
        opened = open_tokenizer(tokenizer)
        vocabulary = read_vocabulary(opened)
        self.layout = RowFormat.choose(
            vocabulary,
            max_length,
            join_temp_data_context_window,
            min_remainder=join_temp_data_min_remainder_tokens,
            packing=packing,
            split_long_texts=split_long_texts,
        )
        self.rate = MaskRate(start=mlm_probability, final=final_mlm_probability, rows=schedule_rows)
        self._items = ItemMaker.of(opened, vocabulary, self.layout, apply_mlm_mask, whole_word_masking)
        self._job = MLMJob(encoder=Encoder(opened), layout=self.layout)
        source = Source(
            dataset=dataset,
            config=dataset_config,
            revision=dataset_revision,
            split=split,
            column=dataset_text_field,
            on_bad_row=on_bad_row,
        )
        self._corpus, self._mixture = source.open(), mixture_behind(dataset)
        self._key = self._key_of(self._corpus)
        self.data_source = self._corpus.name
        self.report = Report(name=split, streamed=True, row_capacity=self.layout.capacity)
        self.report.lineage = Lineage(self._corpus.first_texts_key, self._job.row_settings())
        self._position = _Position()
        self._resumes = False

    def __iter__(self) -> Iterator[Item]:
        """From the start, or from the state that was just loaded."""
        self._position, self._resumes = self._position if self._resumes else _Position(), False
        return self._epochs(self._position)

    def state_dict(self) -> dict[str, Any]:
        """This reader's position, as JSON values. Each loader worker has its own."""
        at = vars(self._position) | {"place": list(self._position.place)}
        state = {"version": POSITION_VERSION, "key": self._key, "reader": list(self._reader()), "position": at}
        return state | {"origin": self._corpus.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") not in (1, POSITION_VERSION):
            raise ValueError(
                f"The state has format {state.get('version')}, and this arrowfeed reads {POSITION_VERSION}."
            )
        self._return_to_commit(state)
        if not self._is_saved_for(state, self._corpus):
            raise ValueError(
                "The saved position belongs to other data, or another tokenizer, row layout, seed or shuffle_buffer. "
                "Resume with the same ones, or start the stream again (ignore_data_skip=True in a trainer)."
            )
        if tuple(state["reader"]) != self._reader():
            raise ValueError(
                "The position was saved by reader {} of {}, and this is reader {} of {}. Load it in the same rank and "
                "loader worker.".format(*state["reader"], *self._reader())
            )
        self._position = _Position(**state["position"] | {"place": Place(*state["position"]["place"])})
        self._resumes = True

    def _key_of(self, corpus: Corpus) -> str:
        return position_key(*self._what_is_read(corpus))

    def _what_is_read(self, corpus: Corpus) -> tuple[Any, dict[str, Any], list[Any]]:
        reading = [corpus.outline, corpus.column, self.seed, self.shuffle, self.shuffle_buffer]
        return open_tokenizer(self.tokenizer), asdict(self.layout), reading

    def _is_saved_for(self, state: dict[str, Any], corpus: Corpus) -> bool:
        if state["version"] == 1:
            return state["key"] in keys_of_version_1(*self._what_is_read(corpus))
        return state["key"] == (self._key if corpus is self._corpus else self._key_of(corpus))

    def _return_to_commit(self, state: dict[str, Any]) -> None:
        """A position holds only at the commit of a Hub dataset at which it was saved. Early states do not name it."""
        saved, now = state.get("origin"), self._corpus.origin
        if saved is None or now is None or saved == now or saved["dataset"] != now["dataset"]:
            return
        moved = f"The position was saved at commit {saved['commit']} of {now['dataset']}, not at {now['commit']}"
        if (corpus := self._corpus.at_commit(saved["commit"])) is None:
            raise ValueError(f"{moved}. Load the dataset with revision={saved['commit']!r}.")
        if self._is_saved_for(state, corpus):
            self._corpus, self._key = corpus, self._key_of(corpus)
            warn_on_this_rank(f"{moved}, so the stream goes on at the saved commit.")

    def _reader(self) -> tuple[int, int]:
        """Which this is, and how many there are."""
        info = torch.utils.data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return self.rank * workers + worker, self.world_size * workers

    def _epochs(self, at: _Position) -> Iterator[Item]:
        while self.epochs is None or at.epoch < self.epochs:
            had_rows = at.used > 0
            for item in self._rest_of_epoch(at):
                had_rows = True
                yield item
            if not had_rows and (at.reads_all or self._reader()[1] == 1):
                raise DataError(f"{self.data_source} gives no rows. Check its text column, or use more data.")
            # An endless stream must give every rank rows, or the others would wait for it.
            at.reads_all = not had_rows and self.epochs is None
            if at.reads_all:
                warn_on_this_rank("The stream is too short to give each reader rows of its own, so some share rows.")
            else:
                at.epoch += 1
            at.place, at.leftover, at.used = Place(), None, 0

    def _rest_of_epoch(self, at: _Position) -> Iterator[Item]:
        index, readers = (0, 1) if at.reads_all else self._reader()
        corpus = copy.copy(self._corpus)  # The thread of an earlier iterator may still have a file open.
        reader = CorpusReader(corpus, index, readers, (self.seed, at.epoch) if self.shuffle else None)
        for buffer in buffers(reader, at.place, self.shuffle_buffer, replace(self._job, leftover=at.leftover)):
            self._record(buffer.notes, buffer.skipped)
            yield from self._rest_of_buffer(buffer.rows, at, reader)
            if buffer.after is not None:
                at.place, at.leftover, at.used = buffer.after, buffer.leftover, 0

    def _rest_of_buffer(self, rows: UnmaskedRows, at: _Position, reader: CorpusReader) -> Iterator[Item]:
        def keys_of(ids: np.ndarray) -> np.ndarray:
            return row_keys(row_seeds(ids), self.seed, at.epoch)

        at.ids = self._checked_hash(rows, at)
        order = np.arange(len(rows))
        if self.shuffle:
            np.random.default_rng([self.seed, at.epoch, reader.index, *at.place]).shuffle(order)
        for start in range(at.used, len(rows), _ROWS_MASKED_AT_ONCE):
            picks = [(rows, row) for row in order[start : start + _ROWS_MASKED_AT_ONCE].tolist()]
            rates = self.rate.after((at.seen + np.arange(len(picks))) * self._reader()[1])
            for item in self._items.items(picks, keys_of, rates):
                at.used, at.seen = at.used + 1, at.seen + 1
                yield item

    def _checked_hash(self, rows: UnmaskedRows, at: _Position) -> str:
        """A position inside a buffer counts rows, so it holds only if the buffer is tokenized as it was."""
        digest = xxh3_64()
        for values in (rows.ids.lengths, rows.ids.values):
            digest.update(np.ascontiguousarray(values, np.int64).data)
        if at.used and at.ids not in (None, digest.hexdigest()):
            raise ValueError(
                "The texts at the saved position now give other token ids, so the tokenizer or the data has changed. "
                "Resume with the same ones, or start the stream again (ignore_data_skip=True in a trainer)."
            )
        return digest.hexdigest()

    def _record(self, notes: Notes, skipped: list[str]) -> None:
        known = set(self.report.skipped)
        if new := [problem for problem in skipped if problem not in known]:
            warn_on_this_rank(f"Bad rows skipped: {len(new)}. The first is {new[0]}")
            self.report.skipped += new
            notes.dropped(UNREADABLE, self._corpus.count_unreadable(new))
        self.report.add(notes.counts)
        if self._mixture is not None:
            self.report.take_inputs_from(self._mixture.report)


def _rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    if rank is None and size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or size is None or not 0 <= rank < size:
        raise ValueError(f"rank is {rank} and world_size is {size}. Give both, with rank from 0 to world_size - 1.")
    return rank, size
