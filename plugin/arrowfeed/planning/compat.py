"""The prepared rows as a step of a `datasets` stream, for which that library has no public class.

A batched `map` reads one source only, and a generator can neither seek nor learn of an epoch.
"""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from datasets import IterableDataset, iterable_dataset
from datasets.iterable_dataset import StepExamplesIterable, _BaseExamplesIterable, shift_ex_examples_rngs

from arrowfeed.io.compat import can_shard

_SHARDS_IN_A_WORKER = 1009
"""It exceeds any number of loader workers. As it is a prime, ranks take turns by row, as they do without workers."""
_SHARDS_FOR_EACH = 16
"""With fewer shards for each reader, one that is shorter than the others would end that reader's mixture early."""
_KEEPS_ITS_ORDER: Any = getattr(iterable_dataset, "DataSourcesShufflingDisallowed", ())
"""Later releases raise it for a source that was cut with `skip` or `take`. A mixture still shuffles the others."""


class Portion(NamedTuple):
    """Which of several readers this is."""

    reader: int = 0
    readers: int = 1


class PreparedRows(_BaseExamplesIterable):
    """Passes epochs, shards and positions between `datasets` and a `StreamDriver`.

    A source that is taken whole keeps its shards. A mixture has one shard, so every rank sees the same rows, but each
    loader worker can have a portion of it.
    """

    def __init__(self, driver: Any, steps: Sequence[Any], portion: Portion | None = None) -> None:
        """`steps` has the last step of each source. `portion` is None until the stream is divided."""
        super().__init__()
        self.driver, self.steps, self.portion = driver, steps, portion
        self._sleep_on_threads_shutdown = any(getattr(step, "sleep_on_threads_shutdown", False) for step in steps)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"window": None, "rows": 0}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        driver, portion = self.driver, self.portion or Portion()
        streams = [source.part.inputs for source in driver.sources]
        if driver.has_one_reader:
            portion = Portion()
        else:
            streams = list(map(_with_step, streams, self.steps))
        if not driver.is_mixture:
            streams[0]._distributed = None  # The prepared stream is split between the ranks in its place.
        return enumerate(driver.rows(streams, portion, self._state_dict or {"window": None, "rows": 0}))

    @property
    def num_shards(self) -> int:
        if not self.driver.is_mixture:
            return self.steps[0].num_shards
        loading = sys.modules.get("torch.utils.data")
        is_in_worker = loading is not None and loading.get_worker_info() is not None
        return _SHARDS_IN_A_WORKER if is_in_worker and self.portion is None and not self.driver.has_one_reader else 1

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "PreparedRows":
        steps, (reader, readers) = self.steps, self.portion or Portion()
        if not self.driver.is_mixture:
            steps = [steps[0].shard_data_sources(num_shards, index, contiguous=contiguous)]
        # `shuffle` asks for the whole as one of one, and the workers must still be able to divide that.
        is_whole = num_shards == 1 and self.num_shards == 1
        portion = self.portion if is_whole else Portion(reader + readers * index, readers * num_shards)
        return PreparedRows(self.driver, steps, portion)

    def reshard_data_sources(self) -> "PreparedRows":
        return PreparedRows(self.driver, [step.reshard_data_sources() for step in self.steps], self.portion)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "PreparedRows":
        steps = list(self.steps)
        refusal: Any = _KEEPS_ITS_ORDER if self.driver.is_mixture else ()
        for at, step in enumerate(steps):
            with suppress(refusal):
                steps[at] = step.shuffle_data_sources(generator)
        return PreparedRows(self.driver, steps, self.portion)

    def shift_rngs(self, value: int) -> "PreparedRows":
        """Each epoch and each worker shifts the seeds, but workers that take turns by row must see one order."""
        if self.driver.is_mixture and self.portion is not None:
            return self
        steps = [shift_ex_examples_rngs(_copied(step), value) for step in self.steps]
        return PreparedRows(self.driver, steps, self.portion)


def stream_from(driver: Any) -> IterableDataset:
    streams = [source.part.inputs for source in driver.sources]
    rows = PreparedRows(driver, [stream._ex_iterable for stream in streams])
    if driver.is_mixture:
        return IterableDataset(rows)
    prepared = _with_step(streams[0], rows)
    prepared.info.features = None
    return prepared


def mixture_behind(stream: Any) -> Any:
    """Return the `StreamDriver` of a streamed mixture, whatever steps follow it. Any other dataset gives None."""
    step = getattr(stream, "_ex_iterable", None) if isinstance(stream, IterableDataset) else None
    while step is not None and not isinstance(step, PreparedRows):
        step = getattr(step, "ex_iterable", None)
    return step.driver if step is not None and step.driver.is_mixture else None


def portion_of(stream: IterableDataset, portion: Portion) -> tuple[IterableDataset, range]:
    """Return a reader's own rows of a source, as plain values, and the numbers that they have in it."""
    reader, readers = portion
    step, numbers = stream._ex_iterable, range(sys.maxsize)
    if readers > 1 and step.num_shards >= _SHARDS_FOR_EACH * readers and can_shard(stream):
        step = step.shard_data_sources(readers, reader, contiguous=False)
    elif readers > 1:
        step, numbers = StepExamplesIterable(step, readers, reader), numbers[reader::readers]
    return _with_step(stream, _copied(step)), numbers


def _with_step(stream: IterableDataset, step: Any) -> IterableDataset:
    changed = stream.with_format(None)
    changed._ex_iterable = step
    return changed.with_format(None)  # A new stream has the state of its own steps.


def _copied(step: Any) -> Any:
    """Each step holds its own position, so two readers must not share one."""
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _copied(step.ex_iterable)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(_copied, step.ex_iterables))
    return step
