"""What a model will learn from a prepared dataset, as JSON values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle, groupby, islice, pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.names import IGNORED, IMAGE_REFS, IMAGE_TOKENS, TREE_IDS
from arrowfeed.engine.report import Report
from arrowfeed.images.files import name_of, thumbnail
from arrowfeed.inspection.limits import Cutting, joined_forest, limits_of, side_lengths, tree_sizes
from arrowfeed.inspection.sequences import TokenSequence, sequences_of
from arrowfeed.inspection.tree_runs import described_tree, run_edges
from arrowfeed.schema.values import BadValue

SUMMARY_VERSION = 1
_PACKED_ROWS_SHOWN, _REMOVED_SHOWN = 32, 10

Summary = dict[str, Any]


def summarize(
    prepared: Dataset,
    whole: Dataset,
    report: Report,
    tokenizer: Any,
    *,
    max_length: int | None,
    cutting: Cutting | None,
    samples: int,
    sources: Mapping[str, Dataset] | None = None,
    image_token: int | None = None,
) -> Summary:
    """`whole` holds the same examples, neither cut nor packed. Samples are of each of the `sources`, if any.

    `cutting` is None where another `max_length` would cut nothing.
    """
    lengths = side_lengths(whole.data.table).max(axis=0)
    packed = prepared.select(_spread(len(prepared), _PACKED_ROWS_SHOWN) if report.row_capacity else [])
    return {
        "version": SUMMARY_VERSION,
        "report": report.to_dict(),
        "max_length": max_length,
        "folding": None,
        "lengths": {
            "median": int(np.median(lengths)),
            "p95": int(np.percentile(lengths, 95)),
            "longest": int(lengths.max()),
            "histogram": _histogram(lengths),
        },
        "trees": _trees(whole) if TREE_IDS in prepared.column_names and TREE_IDS in whole.column_names else None,
        "limits": limits_of(whole.data.table, report, max_length, cutting) if cutting else [],
        "removed": [row._asdict() for row in islice(report.removed, _REMOVED_SHOWN)],
        "samples": [
            sample | ({"source": alias} if alias else {})
            for alias, dataset in (sources or {"": prepared}).items()
            for sample in _samples(dataset, samples, tokenizer, image_token)
        ],
        "packed_rows": [
            [_runs(item) for item in items] for _, items in groupby(sequences_of(packed), lambda item: item.row)
        ],
    }


def _trees(whole: Dataset) -> dict[str, int]:
    forest = joined_forest(whole.data.table)
    sizes = tree_sizes(forest)
    return {
        "count": len(sizes),
        "branches": len(forest.starts),
        "median": int(np.median(sizes)),
        "p95": int(np.percentile(sizes, 95)),
        "largest": int(sizes.max()),
    }


def _samples(dataset: Dataset, count: int, tokenizer: Any, image_token: int | None) -> Iterator[dict[str, Any]]:
    shown = _spread(len(dataset), count)
    for row, items in groupby(sequences_of(dataset.select(shown)), lambda item: item.row):
        own = dataset[shown[row]] if image_token is not None and IMAGE_REFS in dataset.column_names else {}
        # A row's documents have its images one after another, and both sides of a pair have them all.
        images = cycle(zip(own.get(IMAGE_REFS, ()), own.get(IMAGE_TOKENS, ()), strict=True))
        for item in items:
            own_images = _images_in(item.ids, image_token, images) if own else {}
            edges = _piece_edges(item, tokenizer, own_images)
            pieces = _pieces(item, edges, tokenizer, own_images)
            sample = {"row": shown[row], "title": item.title, "tokens": len(item.ids), "pieces": pieces}
            yield sample if item.tree is None else sample | {"tree": described_tree(item.tree, item.labels, edges)}


def _images_in(ids: np.ndarray, token: int | None, images: Iterator[tuple[str, int]]) -> dict[int, tuple[int, Any]]:
    """For the place of each image's first token, the place after its last, and what to show."""
    places, found = np.flatnonzero(ids == token), {}
    while len(places):
        reference, tokens = next(images)
        shown = {"name": name_of(reference).removeprefix("the image "), "tokens": tokens, "thumbnail": None}
        with suppress(BadValue):
            shown["thumbnail"] = thumbnail(reference)
        found[int(places[0])], places = (int(places[tokens - 1]) + 1, shown), places[tokens:]
    return found


def _spread(rows: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, rows - 1, min(count, rows)).astype(np.int64)).tolist()


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Bins end at powers of two, as the usual limits do, and halfway between them where there would be few."""
    edges = 2 ** np.arange(40)
    if lengths.max() < 64 * max(lengths.min(), 1):
        edges = np.unique([*edges, *(3 * edges)])
    edges = np.array([-1, *edges])
    first, last = np.searchsorted(edges, [lengths.min(), lengths.max()])
    counts = np.bincount(np.searchsorted(edges, lengths))
    return [
        {"from": int(edges[index - 1]) + 1, "to": int(edges[index]), "examples": int(counts[index])}
        for index in range(first, last + 1)
    ]


def _special_ids(tokenizer: Any) -> set[int]:
    return {*tokenizer.all_special_ids, *(id for id, token in tokenizer.added_tokens_decoder.items() if token.special)}


def _piece_edges(item: TokenSequence, tokenizer: Any, images: Mapping[int, tuple[int, Any]]) -> list[int]:
    """Return where each piece begins, and then the end. Its tokens are alike, or are one special token or one image."""
    trained, special = item.labels != IGNORED, np.isin(item.ids, list(_special_ids(tokenizer)))
    begins = np.ones(len(item.ids) + 1, bool)
    begins[1:-1] = (trained[1:] != trained[:-1]) | special[1:] | special[:-1]
    if item.weights is not None:
        begins[1:-1] |= trained[1:] & (item.weights[1:] != item.weights[:-1])
    for first, (end, _) in images.items():
        begins[first:end], begins[[first, end]] = False, True
    if item.tree is not None:
        begins[run_edges(item.tree)] = True
    return np.flatnonzero(begins).tolist()


def _pieces(
    item: TokenSequence, edges: Sequence[int], tokenizer: Any, images: Mapping[int, tuple[int, Any]]
) -> list[dict[str, Any]]:
    special_ids = _special_ids(tokenizer)
    return [
        {
            "text": _text(item.ids, start, start + 1 if start in images else stop, tokenizer),
            "trained": bool(item.labels[start] != IGNORED),
            "special": int(item.ids[start]) in special_ids,
        }
        | ({"image": images[start][1]} if start in images else {})
        | _weight_at(item, start)
        for start, stop in pairwise(edges)
    ]


def _weight_at(item: TokenSequence, token: int) -> dict[str, float]:
    if item.weights is None or item.weights[token] == 1 or item.labels[token] == IGNORED:
        return {}
    return {"weight": float(f"{item.weights[token]:.6g}")}


def _text(ids: np.ndarray, start: int, stop: int, tokenizer: Any) -> str:
    # Decoders drop the space before a first token, so the token before is decoded too, and taken off again.
    before, whole = (
        tokenizer.decode(ids[max(start - 1, 0) : end].tolist(), clean_up_tokenization_spaces=False)
        for end in (start, stop)
    )
    return whole.removeprefix(before.rstrip("\N{REPLACEMENT CHARACTER}"))


def _runs(item: TokenSequence) -> list[dict[str, Any]]:
    return [
        {"trained": trained, "tokens": len(list(run))} for trained, run in groupby((item.labels != IGNORED).tolist())
    ]


def shortened(text: str, limit: int | None) -> tuple[str, int, str]:
    """The start, how many characters are left out, and the end."""
    if limit is None or len(text) <= limit * 1.25:
        return text, 0, ""
    return text[: limit // 2], len(text) - 2 * (limit // 2), text[-(limit // 2) :]
