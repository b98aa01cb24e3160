"""A user's own `_prepare_dataset`, which gets the raw rows of every source before anything else reads them.

The rows that it passes to `super()` take the place of the source's. That call cannot return before the other sources
have been through the override too, so the calls are nested, and the innermost one prepares. Each call of `super()` then
returns the whole of its split, and what the override makes of that is trained.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import wraps
from inspect import signature
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.compat import replaced
from arrowfeed.core.errors import DataError
from arrowfeed.core.names import PART_COLUMNS, TREE_IDS
from arrowfeed.engine.job import CHUNK_BYTES
from arrowfeed.io.dataset_rows import DatasetRows
from arrowfeed.io.origins import traced_as
from arrowfeed.io.prepared import prepared_splits
from arrowfeed.route.fallback import beyond_joining
from arrowfeed.route.request import DataSplit, SplitResult
from arrowfeed.rows.identity import column_hashes
from arrowfeed.settings.resolved import Settings

_TOKEN_COLUMNS = {"input_ids", TREE_IDS, "chosen_ids", "completion_ids"}
_ROWS_COMPARED = 1000
_NOT_TEXT = ("input_ids", "label", "labels", "attention_mask", "assistant_masks", "completion_mask", "loss_mask")


@dataclass(frozen=True, kw_only=True)
class PrepareCall:
    """The arguments of a call of `_prepare_dataset`."""

    dataset: Any
    settings: Settings
    processing_class: Any
    name: str


Answer = Callable[[PrepareCall], Any]
Prepare = Callable[[Sequence[DataSplit]], list[SplitResult]]


@dataclass(frozen=True)
class _Seen:
    """What the override has made of one source."""

    call: PrepareCall
    """Its call of `super()`. If it made none, this has its result for a dataset."""
    has_called_super: bool
    reading: tuple[Any, ...]
    """All that must be the same for each source of a split."""


class Override:
    def __init__(self, run: Callable[[PrepareCall, Answer], Any], processing_class: Any) -> None:
        """`run` calls the user's method, and has its call of `super()` answered by the function that it is given."""
        self._run, self._processing_class = run, processing_class
        self._changes_prepared_rows: PrepareCall | None = None
        self._traced: list[object] = []

    def around(self, prepare: Prepare, splits: Sequence[DataSplit]) -> list[SplitResult]:
        """Prepare the splits, with each of their sources passed through the override."""
        places = [(at, source) for at, split in enumerate(splits) for source in split.sources]
        prepared: list[SplitResult] = []
        returned: dict[int, Any] = {}

        def enter(seen: list[_Seen]) -> None:
            if len(seen) == len(places):
                following.close()
                each = iter(seen)
                prepared[:] = prepare([_overridden(split, list(islice(each, len(split.sources)))) for split in splits])
                return
            at, source = places[len(seen)]
            split = splits[at]
            formats: list[Any] = []  # Of what each call of `super()` has returned, which may be changed in place.
            settings = split.settings.changed(formatting_func=split.settings_of(source).formatting_func)
            call = PrepareCall(
                dataset=source.dataset, settings=settings, processing_class=self._processing_class, name=split.name
            )

            def answer(passed: PrepareCall) -> Any:
                if formats and (len(places) > 1 or settings.change_rows):
                    raise ValueError(
                        "Your `_prepare_dataset` calls `super()` more than once, but each call prepares all the rows "
                        "that are mixed, held out or compared. Join your rows, and call it once."
                    )
                # The override may change the tokenizer again before these rows, or the held-out ones, are prepared.
                if source is split.sources[0] and (at < len(splits) - 1 or settings.test_split_size):
                    passed = replace(passed, processing_class=copy.deepcopy(passed.processing_class))
                enter([*seen, _seen(passed, has_called_super=True)])
                formats.append(getattr(prepared[at].dataset, "format", None))
                return prepared[at].dataset

            result = self._run(call, answer)
            if result is None:
                raise TypeError("Your `_prepare_dataset` returns None. Return the dataset.")
            if not formats:
                enter([*seen, _seen(replace(call, dataset=result), has_called_super=False)])
            elif result is not prepared[at].dataset or getattr(result, "format", None) != formats[-1]:
                returned[at] = result
                if split.name == "train":
                    self._changes_prepared_rows = call

        with ExitStack() as following:
            following.enter_context(self._following_maps())
            enter([])
        return [replace(rows, dataset=returned.get(at, rows.dataset)) for at, rows in enumerate(prepared)]

    def _following_maps(self) -> AbstractContextManager[None]:
        """`map` copies the rows, which would lose their files and lines."""
        stock = Dataset.map

        @wraps(stock)
        def following(dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
            mapped = stock(dataset, *args, **kwargs)
            given = signature(stock).bind(dataset, *args, **kwargs).arguments
            if len(mapped) == len(dataset) > 0 and (not given.get("batched") or _keeps_a_column(dataset, mapped)):
                self._traced.append(traced_as(mapped, dataset))
            return mapped

        return replaced(Dataset, "map", following)

    def finish(self, held_out: SplitResult) -> SplitResult:
        """Give held-out rows what the override does after `super()`. They have had what it does before."""
        if (call := self._changes_prepared_rows) is None:
            return held_out
        return replace(held_out, dataset=self._run(replace(call, name=held_out.name), lambda _: held_out.dataset))


def _keeps_a_column(given: Dataset, mapped: Dataset) -> bool:
    """A batch may come back in another order. A column of varied values that is as it was shows that it has not."""
    shared = [name for name in given.column_names if name in mapped.column_names]
    before, after = (DatasetRows(dataset, shared).read(0, _ROWS_COMPARED) for dataset in (given, mapped))
    return any(before[name].equals(after[name]) and _is_varied(before[name]) for name in shared)


def _is_varied(column: pa.ChunkedArray) -> bool:
    return 2 * len(np.unique(column_hashes({"values": column}, len(column)))) > len(column)


def _seen(call: PrepareCall, *, has_called_super: bool) -> _Seen:
    template = getattr(call.processing_class, "chat_template", None)
    end = getattr(tokenizer_of(call.processing_class), "eos_token", None)
    return _Seen(call, has_called_super, reading=(call.settings.changed(formatting_func=None), template, end))


def _overridden(split: DataSplit, seen: Sequence[_Seen]) -> DataSplit:
    first, sources = seen[0], []
    for source, own in zip(split.sources, seen, strict=True):
        if own.reading != first.reading:
            raise ValueError(
                f"Your `_prepare_dataset` has other settings or another chat template for the source {source.alias!r} "
                f"than for {split.sources[0].alias!r}. Keep them equal, and put a source's own settings in its entry."
            )
        _refuse_stale_tokens(source.dataset, own.call.dataset)
        entry = dict(source.settings)
        if own.call.settings.formatting_func is not first.call.settings.formatting_func or "formatting_func" in entry:
            entry["formatting_func"] = own.call.settings.formatting_func
        sources.append(replace(source, dataset=own.call.dataset, settings=entry))
    split = replace(
        split.with_sources(sources), settings=first.call.settings, processing_class=first.call.processing_class
    )
    if any(own.has_called_super for own in seen):
        return split
    # A result that can be trained as it is, is. Only what chooses among the rows needs them prepared.
    are_tokens = not beyond_joining(split) and all(_has_tokens(source.dataset) for source in sources)
    if are_tokens or split.settings.has_own_collator:
        return split.changed(unprepared="your _prepare_dataset does not call super()")
    return split


def _refuse_stale_tokens(given: Any, passed: Any) -> None:
    """A prepared folder may keep its texts, but only its token ids are trained."""
    if passed is given or not (prepared_splits(given) and isinstance(given, Dataset) and isinstance(passed, Dataset)):
        return
    shared = [name for name in given.column_names if name in passed.column_names]
    ids = [name for name in shared if name in _TOKEN_COLUMNS]
    texts = [name for name in shared if name in PART_COLUMNS and name not in _NOT_TEXT]
    if not (ids and texts) or (is_new := ~np.isin(_hashes(passed, texts), _hashes(given, texts))).sum() == 0:
        return
    if np.isin(_hashes(passed, ids), _hashes(given, ids))[is_new].any():
        raise DataError(
            "Your `_prepare_dataset` changes the text of a prepared folder's rows, but their token ids are what is "
            "trained, and those stay as they were. Give the source data, or change it before it is prepared."
        )


def _hashes(dataset: Dataset, columns: list[str]) -> np.ndarray:
    rows = DatasetRows(dataset, columns)
    tables = (rows.read(*bounds) for bounds in rows.cut(CHUNK_BYTES, 1))
    return np.concatenate([column_hashes({name: table[name] for name in columns}, len(table)) for table in tables])


def _has_tokens(dataset: Any) -> bool:
    return not _TOKEN_COLUMNS.isdisjoint(getattr(dataset, "column_names", None) or next(iter(dataset), ()))
