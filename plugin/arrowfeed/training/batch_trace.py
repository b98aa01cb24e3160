"""What a batch knows of its examples: where they are from, their weights, and which of its tokens are whose.

It is worked out where the collator runs, from the rows' column (`rows/trace.py`) and the collator's tensors. TRL's
collators put the tokens at known places. Those of any other collator are looked for, and may not be found.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from arrowfeed.core.errors import DataError
from arrowfeed.core.names import IGNORED, TRACE, TREE_IDS
from arrowfeed.core.ragged import offsets_of
from arrowfeed.core.tables import Row, owners_of
from arrowfeed.rows.trees import forest_of
from arrowfeed.training.collators import has_weights

NOBODY = -1

_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids")


@dataclass(frozen=True)
class BatchTrace:
    origins: np.ndarray
    lines: np.ndarray
    trained_tokens: np.ndarray
    rows: np.ndarray
    """Which of the collator's rows holds each example."""
    owners: np.ndarray | None = None
    """The example of each token of `input_ids`, and `NOBODY` for padding. It is None if that is unknown."""
    parts: np.ndarray | None = None
    """The `ChatPart` of each token, in SFT."""
    weights: np.ndarray | None = None
    """The weight of each token in SFT, and otherwise of each example. It is None if all are 1."""
    mean_weights: np.ndarray | float = 1.0
    """For the record, the mean of the weights that the data gives each example's trained tokens."""
    counts: bool = True
    """Whether the batch is trained on. A pass that is only tried, or that fills a step, is not."""

    def scaled(self, by_row: np.ndarray) -> BatchTrace:
        """Return an SFT batch's trace with the weights of each row's tokens multiplied by a factor."""
        factors = by_row.astype(np.float32)[self.rows][self.owners]
        return replace(self, weights=factors if self.weights is None else factors * self.weights)


def token_trace(rows: Sequence[Row], batch: Any, *, is_trls: bool, added_to_first: int = 0) -> BatchTrace:
    """Return the trace of an SFT batch. A collator of images may have added untrained tokens to the first row."""
    ids = batch.get("input_ids")
    if not all(_is_flat(_tokens_of(row)) for row in rows):  # The collator tokenizes them, as TRL's does for images.
        return _trace_of_whole_rows(rows, batch if is_trls and "attention_mask" in batch else None)

    sizes = np.array([len(_tokens_of(row)) for row in rows])
    traces = [_checked_trace(row, size) for row, size in zip(rows, sizes.tolist(), strict=True)]
    lengths = _joined(traces, "length", np.int64)
    origins, lines = _joined(traces, "origin", np.uint32), _joined(traces, "line", np.uint32)
    owners, holders = owners_of(lengths), owners_of(np.array([len(trace["length"]) for trace in traces]))
    places = None
    if _is_matrix(ids):
        are_as_given = is_trls and sizes.max() <= ids.shape[1]  # TRL's collator for images does not read `input_ids`.
        places = _trls_places(sizes, ids.shape, added_to_first) if are_as_given else _found_places(rows, ids.numpy())
    if places is None or (trained := _owners_of_trained(batch, owners, places)) is None:
        return BatchTrace(origins, lines, np.bincount(owners[_trained_in(rows)], minlength=len(lengths)), holders)

    def by_token(field: str, dtype: type) -> np.ndarray:
        values = np.repeat(_joined(traces, field, dtype), _joined(traces, "span_length", np.int64))
        return _laid_out(values, places, ids.shape, 0)

    counts, laid_out = np.bincount(trained, minlength=len(lengths)), _laid_out(owners, places, ids.shape, NOBODY)
    trace = BatchTrace(origins, lines, counts, holders, laid_out, by_token("span_part", np.int8))
    if not has_weights(rows):
        return trace
    weights = by_token("span_weight", np.float32)
    is_trained = (batch["labels"] != IGNORED).numpy() if batch.get("labels") is not None else laid_out != NOBODY
    sums = np.bincount(trained, weights[:, 1:][is_trained[:, 1:]], len(lengths))
    return replace(trace, weights=weights, mean_weights=np.where(counts > 0, sums / counts.clip(min=1), 1))


def _owners_of_trained(batch: Any, owners: np.ndarray, places: np.ndarray) -> np.ndarray | None:
    """Return the example of each trained token, or None if the collator trains tokens that are in no row."""
    shape, labels = batch["input_ids"].shape, batch.get("labels")
    predicted = _laid_out(owners, places, shape, NOBODY)[:, 1:]
    if labels is None:
        return predicted[predicted != NOBODY]
    if not _is_matrix(labels) or labels.shape != shape:
        return None
    trained = predicted[(labels != IGNORED).numpy()[:, 1:]]
    return None if NOBODY in trained else trained


def pair_trace(rows: Sequence[Row], batch: Any, *, is_trls: bool) -> BatchTrace:
    """Return the trace of a batch of pairs or of labelled answers."""
    has_tokens = _is_matrix(batch.get("input_ids")) and _is_matrix(batch.get("attention_mask"))
    is_known = has_tokens and (is_trls or _has_answers_in_order(rows, batch))
    trace = _trace_of_whole_rows(rows, batch if is_known else None)
    if not has_weights(rows):
        return trace
    weights = np.array([next(iter(row[TRACE]["span_weight"]), 1) if row.get(TRACE) else 1 for row in rows], np.float32)
    return replace(trace, weights=weights, mean_weights=weights)


def _trace_of_whole_rows(rows: Sequence[Row], batch: Any | None) -> BatchTrace:
    """Each row is one example. The batch has the first sequences of all, and then any second ones."""
    places = [(row[TRACE]["origin"][0], row[TRACE]["line"][0]) if row.get(TRACE) else (0, 0) for row in rows]
    origins, lines = np.array(places, np.uint32).T
    if batch is None:
        lengths = [sum(len(row[name]) for name in _ANSWERS if name in row) for row in rows]
        return BatchTrace(origins, lines, np.array(lengths), np.arange(len(rows)))
    is_real = (batch["attention_mask"] != 0).numpy()
    trained_tokens = _trained_by_sequence(batch).reshape(-1, len(rows)).sum(axis=0)
    owners = np.where(is_real, np.arange(len(is_real))[:, None] % len(rows), NOBODY)
    return BatchTrace(origins, lines, trained_tokens, np.arange(len(rows)), owners, np.zeros(owners.shape, np.int8))


def _trained_by_sequence(batch: Any) -> np.ndarray:
    """A user's collator may give these names to other things, such as a label for each pair."""
    mask = batch["attention_mask"]
    for name, untrained in (("completion_mask", 0), ("labels", IGNORED)):
        if _is_matrix(batch.get(name)) and batch[name].shape == mask.shape:
            return (batch[name] != untrained).numpy()[:, 1:].sum(axis=1)
    return (mask != 0).numpy().sum(axis=1)  # A reward model scores all of a sequence.


def _checked_trace(row: Row, size: int) -> dict[str, Any]:
    """Return the row's column with every list filled. Of a row that has changed since, keep only what still holds."""
    trace = row.get(TRACE)
    plain = {"span_length": [size], "span_part": [0], "span_weight": [1]}
    if trace and sum(trace["length"]) == size:
        if not len(trace["span_length"]):
            return {**trace, **plain}
        return dict(trace) if len(trace["span_weight"]) else {**trace, "span_weight": [1] * len(trace["span_length"])}
    if has_weights([row]):
        raise DataError(
            f"A row has {size:,} tokens, but its weights were prepared for {sum(row[TRACE]['length']):,}. Change the "
            "rows before they are prepared, and cut them with max_length."
        )
    if trace and len(trace["length"]) == 1:
        return {**trace, **plain, "length": [size]}
    lengths = _documents_of(row, size)
    return {**plain, "length": lengths, "origin": [0] * len(lengths), "line": [0] * len(lengths)}


def _documents_of(row: Row, size: int) -> Any:
    if TREE_IDS in row:
        forest = forest_of(row)
        return np.diff(forest.offsets[:-1][forest.starts == 0], append=size)
    lengths = row.get("seq_lengths")
    return lengths if lengths is not None and sum(lengths) == size else [size]


def _trls_places(sizes: np.ndarray, shape: Sequence[int], added_to_first: int) -> np.ndarray:
    """Return the place of each of the rows' tokens in the flattened batch. TRL pads on the right, or joins the rows."""
    firsts = offsets_of(sizes)[:-1]
    if shape[0] == len(sizes):
        starts = np.arange(len(sizes)) * shape[1]
    else:
        starts = firsts + added_to_first * (np.arange(len(sizes)) > 0)
    return np.arange(sizes.sum()) + np.repeat(starts - firsts, sizes)


def _found_places(rows: Sequence[Row], ids: np.ndarray) -> np.ndarray | None:
    """Return the same for a collator that pads on either side, joins the rows or cuts their ends, and else None.

    A token that was cut off has the place just after the batch.
    """
    sequences, width = [np.asarray(_tokens_of(row)) for row in rows], ids.shape[1]
    if len(ids) == 1:
        sequences = [np.concatenate(sequences)]
    if len(ids) != len(sequences):
        return None
    places = []
    for number, (own, collated) in enumerate(zip(sequences, ids, strict=True)):
        kept = min(len(own), width)
        found = [start for start in {0, width - kept} if np.array_equal(collated[start : start + kept], own[:kept])]
        if len(found) != 1:
            return None
        places += [number * width + found[0] + np.arange(kept), np.full(len(own) - kept, ids.size)]
    return np.concatenate(places)


def _has_answers_in_order(rows: Sequence[Row], batch: Any) -> bool:
    """Return whether the batch has the sequences that TRL's collator would give it. Either end may have been cut."""
    answers = [name for name in _ANSWERS if name in rows[0]]
    expected = [[*row.get("prompt_ids", ()), *row[name]] for name in answers for row in rows]
    ids, is_real = batch["input_ids"].numpy(), (batch["attention_mask"] != 0).numpy()
    if len(expected) != len(ids) or ids.shape != is_real.shape:
        return False
    for whole, collated, real in zip(expected, ids, is_real, strict=True):
        own = collated[real]
        if not (np.array_equal(own, whole[: len(own)]) or np.array_equal(own, whole[-len(own) :])):
            return False
    return True


def _laid_out(values: np.ndarray, places: np.ndarray, shape: Sequence[int], filler: int) -> np.ndarray:
    flat = np.full(shape[0] * shape[1] + 1, filler, values.dtype)
    flat[places] = values
    return flat[:-1].reshape(shape)


def _trained_in(rows: Sequence[Row]) -> np.ndarray:
    """Return which of the rows' tokens have a label that is predicted."""
    trained, start = [], 0
    for row in rows:
        tokens = _tokens_of(row)
        labels = np.asarray(row["labels"] if _is_flat(row.get("labels")) else tokens)[: len(tokens)]
        trained.append(start + 1 + np.flatnonzero(labels[1:] != IGNORED))
        start += len(tokens)
    return np.concatenate(trained)


def _tokens_of(row: Row) -> Any:
    return row.get(TREE_IDS, row.get("input_ids"))


def _joined(traces: Sequence[dict[str, Any]], field: str, dtype: type) -> np.ndarray:
    return np.concatenate([np.asarray(trace[field], dtype) for trace in traces])


def _is_flat(value: Any) -> bool:
    """Return whether a value of a row is a list of numbers. In rows that the user has made, it may be anything."""
    if isinstance(value, list):
        return not value or isinstance(value[0], Integral)
    return isinstance(value, np.ndarray | Tensor) and value.ndim == 1


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and value.is_cpu
