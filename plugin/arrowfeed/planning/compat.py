"""The prepared rows as a step of a `datasets` stream, for which that library has no public class.

A batched `map` reads one source only, and a generator can neither seek nor learn of an epoch.
"""

import copy
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features, IterableDataset, Value
from datasets.formatting import get_formatter
from datasets.iterable_dataset import ExamplesIterable, _BaseExamplesIterable, shift_ex_examples_rngs

from arrowfeed.core.compat import replaced
from arrowfeed.core.tables import as_one_array
from arrowfeed.engine.streams import Batch
from arrowfeed.io.origins import PLACE
from arrowfeed.io.uniform_json import is_uniform

_START = {"window": None, "rows": 0}
# `datasets` loads only the keys that a state has, so it needs these to take one that 0.2.0 saved.
_KEYS_OF_0_2_0 = dict.fromkeys(
    [
        "type",
        "shard_idx",
        "shard_example_idx",
        "examples_iterable",
        "previous_state",
        "previous_state_example_idx",
        "num_examples_since_previous_state",
    ]
)


# The steps that `with_column` knows.
_CARRYING = {
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable", "SelectColumnsIterable"),
    *("RebatchedArrowExamplesIterable", "BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"),
    *("SkipExamplesIterable", "TakeExamplesIterable", "RepeatExamplesIterable", "StepExamplesIterable"),
    *("CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"),
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
KNOWN_STEPS = {*_CARRYING, "ExamplesIterable", "ArrowExamplesIterable"}
CALLING_STEPS = {"MappedExamplesIterable", "FilteredExamplesIterable"}
"""Those that call a function, which may be the user's."""


class PreparedRows(_BaseExamplesIterable):
    """Passes epochs, shards and positions between `datasets` and a `StreamDriver`."""

    def __init__(self, driver: Any, step: Any) -> None:
        """`step` is the last one of a source that keeps its shards. For a mixture it is one shard without rows."""
        super().__init__()
        self.driver, self.step = driver, step
        steps = [source.part.inputs._ex_iterable for source in driver.sources]
        self._sleep_on_threads_shutdown = any(getattr(each, "sleep_on_threads_shutdown", False) for each in steps)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = _START | _KEYS_OF_0_2_0
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        streams = [source.part.inputs for source in self.driver.sources]
        if self.driver.keeps_shards:
            streams = [_with_step(streams[0], self.step)]
            streams[0]._distributed = None  # The prepared stream is split between the ranks in its place.
        state = self._state_dict or dict(_START)
        state.update(_position_of_0_2_0(state) | _KEYS_OF_0_2_0)
        return enumerate(self.driver.rows(streams, state))

    @property
    def num_shards(self) -> int:
        return self.step.num_shards

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "PreparedRows":
        return PreparedRows(self.driver, self.step.shard_data_sources(num_shards, index, contiguous=contiguous))

    def reshard_data_sources(self) -> "PreparedRows":
        return PreparedRows(self.driver, self.step.reshard_data_sources())

    def shuffle_data_sources(self, generator: np.random.Generator) -> "PreparedRows":
        return PreparedRows(self.driver, self.step.shuffle_data_sources(generator))

    def shift_rngs(self, value: int) -> "PreparedRows":
        return PreparedRows(self.driver, shift_ex_examples_rngs(_copied(self.step), value))


def _position_of_0_2_0(state: dict[str, Any]) -> dict[str, Any]:
    """In that release a mixture was a generator, and any other stream was a batched `map` of its windows."""
    if state.get("type") == "ExamplesIterable":
        has_ended = state["shard_idx"] > 0
        return {"rows": sys.maxsize if has_ended else state["shard_example_idx"]}
    if state.get("type") == "MappedExamplesIterable":
        window = {"cursors": [[0, 0, state["previous_state_example_idx"]]]}
        return {"window": json.dumps(window), "rows": state["num_examples_since_previous_state"]}
    return {}


def stream_from(driver: Any) -> IterableDataset:
    if not driver.keeps_shards:
        return IterableDataset(PreparedRows(driver, ExamplesIterable(tuple, {})))
    source = driver.sources[0].part.inputs
    prepared = _with_step(source, PreparedRows(driver, source._ex_iterable))
    prepared.info.features = None
    return prepared


def mixture_behind(stream: Any) -> Any:
    """Return the `StreamDriver` of a streamed mixture, whatever steps follow it. Any other dataset gives None."""
    step = getattr(stream, "_ex_iterable", None) if isinstance(stream, IterableDataset) else None
    while step is not None:
        if not isinstance(step, PreparedRows):
            step = getattr(step, "ex_iterable", None)
        elif step.driver.is_mixture:
            return step.driver
        else:
            step = step.step  # A trainer has prepared a stream that may have been prepared before.
    return None


class BatchReader:
    """Reads a stream from a state on, with plain values and a position of its own.

    If the stream is made of tables, a column stays Arrow where its Python values would only become that column again.
    """

    def __init__(self, stream: IterableDataset, state: Any, known: pa.Schema) -> None:
        """`known` has the types that the values of the first rows were given."""
        stream = _with_step(stream, _copied(stream._ex_iterable))
        self.has_tables, self.known = bool(stream._prepare_ex_iterable_for_iteration().iter_arrow), known
        self.stream = stream.with_format("arrow") if self.has_tables else stream
        self.stream.load_state_dict(state)

    def batches(self, size: int) -> Iterator[Batch]:
        # Unlike plain iteration, `iter` does not divide the rows between loader workers once more.
        return map(self.batch_of, self.stream.iter(size)) if self.has_tables else self.stream.iter(size)

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def batch_of(self, table: pa.Table) -> Batch:
        known = dict(zip(self.known.names, self.known.types, strict=True)) | {PLACE: pa.int64()}
        typed = {own.name: as_one_array(table[own.name]) for own in table.schema if own.type == known.get(own.name)}
        kept = {name: column for name, column in typed.items() if is_uniform(pa.table({"column": column}))}
        formatter = get_formatter(None, features=self.stream.features)
        columns = kept | formatter.format_batch(table.drop_columns(list(kept)))
        return {name: columns[name] for name in table.column_names}


def kinds_of_steps(stream: IterableDataset) -> set[str]:
    kinds, steps = set(), [stream._ex_iterable]
    while steps:
        if (step := steps.pop()) is not None:
            kinds.add(type(step).__name__)
            steps += getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
    return kinds


def with_column(
    stream: IterableDataset, name: str, reader: Callable[[Any], Any], function: Callable[[Any, Any], Any]
) -> IterableDataset | None:
    """Return a stream of the same steps that has a further column of int64, or None if a step cannot carry one.

    Args:
        stream: It stays as it is.
        name: The column's.
        reader: Makes a function that reads a shard add the column.
        function: Adapts the function of a `map` or a filter. It is also given the step, if that is a batched `map`.
    """

    def widened(features: Features | None) -> Features | None:
        return features and Features({**features, name: Value("int64")})

    steps = [last := _copied(stream._ex_iterable)]
    while steps:
        step = steps.pop()
        kind = type(step).__name__
        if kind == "ExamplesIterable":
            step.generate_examples_fn = reader(step.generate_examples_fn)
            continue
        if kind == "ArrowExamplesIterable":
            step.generate_tables_fn = reader(step.generate_tables_fn)
            continue
        is_formatted = getattr(getattr(step, "formatting", None), "format_type", None) is not None
        if kind not in _CARRYING or is_formatted or inspect.iscoroutinefunction(getattr(step, "function", None)):
            return None
        if kind == "SelectColumnsIterable":
            step.column_names = [*step.column_names, name]
        if kind == "MappedExamplesIterable":
            step.function = function(step.function, step if step.batched else None)
        if kind == "FilteredExamplesIterable":
            step.function, step.mask_function = function(step.function, None), function(step.mask_function, None)
        if hasattr(step, "_features"):
            step._features = widened(step._features)
        steps += getattr(step, "ex_iterables", None) or [step.ex_iterable]
    changed = _with_step(stream, last)
    changed.info.features = widened(stream.features)
    return changed


def undivided(batches: Iterator[Any]) -> Iterator[Any]:
    """A generator may read another stream, which would give a loader worker only a portion of its rows."""
    loading = sys.modules.get("torch.utils.data")
    while True:
        with replaced(loading._utils.worker, "_worker_info", None) if loading else nullcontext():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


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
