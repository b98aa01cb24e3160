"""Rows that the user tokenized: ids, with labels or masks, perhaps padded."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from arrowfeed.core.exact_json import kind_of
from arrowfeed.core.names import IGNORED
from arrowfeed.core.ragged import INT32_MAX, Ragged
from arrowfeed.core.tables import is_valid, items_of, lengths_of, plain, values_of
from arrowfeed.schema import repairs
from arrowfeed.schema.examples import Tokenized
from arrowfeed.schema.values import FILL_IT_IN, BadValue, Reading, read_lists

MASKS = ("assistant_masks", "completion_mask", "loss_mask")


def read_tokenized(reading: Reading, names: Mapping[str, str], new_masks: Collection[str]) -> Tokenized:
    """`new_masks` are those among `names` that stock TRL would ignore."""
    columns = {key: _read_numbers(reading, name) for key, name in names.items()}
    lengths = columns["input_ids"].lengths
    for key, column in columns.items():
        for row in np.flatnonzero(column.lengths != lengths).tolist():
            cause = f"it has {len(column[row])} values for {lengths[row]} tokens"
            reading.reject(np.array([row]), names[key], cause, "give it one value per token")
        if key in ("input_ids", "labels"):
            _check_ids(reading, names[key], column, allow_ignored=key == "labels")
    if reading.notes.faults:
        kept_lengths = lengths * reading.usable
        columns = {key: column.slice_rows(0, kept_lengths) for key, column in columns.items()}
    if "attention_mask" in columns:
        columns = _without_padding(reading, columns)

    ids = columns["input_ids"]
    for key in new_masks:
        reading.repair(repairs.SUPPLIED_MASK, columns[key].count_nonzero() < ids.lengths)
    masks = [columns[key].values != 0 for key in MASKS if key in columns]
    return Tokenized(
        ids.with_values(ids.values.astype(np.int32, copy=False)),
        labels=columns["labels"].values.astype(np.int32, copy=False) if "labels" in columns else None,
        trained=np.logical_and.reduce(masks) if masks else None,
    )


def _read_numbers(reading: Reading, name: str) -> Ragged:
    lists = read_lists(reading, name, "integers")
    reading.reject(~is_valid(lists), name, "the list is null", FILL_IT_IN)
    items = plain(items_of(lists))
    if items.null_count or not any(is_kind(items.type) for is_kind in _NUMBER_KINDS):
        rows = reading.each(name, values_of(lists), range(reading.rows), _numbers)
        return Ragged.from_arrow(pa.array(rows, pa.list_(pa.float64())))
    return Ragged.from_lengths(items.to_numpy(zero_copy_only=False), lengths_of(lists))


_NUMBER_KINDS = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_floating)


def _numbers(values: list[Any] | None) -> list[float]:
    for value in values or []:
        if not isinstance(value, int | float):
            raise BadValue(f"an item of the list is {kind_of(value)}", "make it one flat list of integers")
    return [float(min(max(value, -(2**40)), 2**40)) for value in values or []]


def _check_ids(reading: Reading, name: str, column: Ragged, *, allow_ignored: bool) -> None:
    values = column.values
    wrong = (values < 0) | (values > INT32_MAX)
    if allow_ignored:
        wrong &= values != IGNORED
    if values.dtype.kind == "f":
        wrong |= values != np.floor(values)
    if wrong.any():
        rows = column.with_values(wrong).count_nonzero() > 0
        fix = f"use token ids, or {IGNORED} for no loss" if allow_ignored else "use the tokenizer's ids"
        reading.reject(rows, name, "it holds a number that is not a token id", fix)


def _without_padding(reading: Reading, columns: dict[str, Ragged]) -> dict[str, Ragged]:
    attention = columns["attention_mask"]
    lengths = attention.count_nonzero()
    padded = lengths < attention.lengths
    if not padded.any():
        return columns
    reading.repair(repairs.TOKEN_PADDING, padded)
    real = attention.values != 0
    return {key: Ragged.from_lengths(column.values[real], lengths) for key, column in columns.items()}
