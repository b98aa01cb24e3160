"""What a model will learn from a prepared dataset, as JSON values."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby, islice, pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from arrowfeed.core.names import IGNORED, IMAGE_REFS, IMAGE_TOKENS
from arrowfeed.engine.report import Report
from arrowfeed.images.files import name_of, thumbnail
from arrowfeed.inspection.limits import ANSWER_COLUMNS, Cutting, limits_of, side_lengths
from arrowfeed.schema.values import BadValue

_COLUMNS = ("input_ids", "labels", "loss_mask", "seq_lengths", "prompt_ids", *ANSWER_COLUMNS, "label")


@dataclass(frozen=True)
class TokenSequence:
    """What the model reads in one piece: an example, a document of a packed row, or one side of a pair."""

    row: int
    title: str
    ids: np.ndarray
    labels: np.ndarray


def sequences_of(dataset: Dataset) -> Iterator[TokenSequence]:
    tokens = dataset.select_columns([name for name in _COLUMNS if name in dataset.column_names])
    for number, row in enumerate(tokens.with_format("numpy")):
        yield from _documents(number, row) if "input_ids" in row else _answers(number, row)


def _documents(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    ids, labels = row["input_ids"], row.get("labels", row["input_ids"])
    labels = np.where(row["loss_mask"], ids, IGNORED) if "loss_mask" in row and "labels" not in row else labels
    lengths = row.get("seq_lengths", [len(ids)])
    for position, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0)), start=1):
        title = f"document {position} of {len(lengths)}" if "seq_lengths" in row else ""
        yield TokenSequence(number, title, ids[start:stop], labels[start:stop])


def _answers(number: int, row: dict[str, Any]) -> Iterator[TokenSequence]:
    prompt = np.asarray(row.get("prompt_ids", []), np.int64)
    if row.keys().isdisjoint(ANSWER_COLUMNS):
        yield TokenSequence(number, "prompt", prompt, np.full(len(prompt), IGNORED))
    for name in ANSWER_COLUMNS:
        if name in row:
            answer = np.asarray(row[name], np.int64)
            title = name.removesuffix("_ids") if name != "completion_ids" else "good" if row["label"] else "bad"
            ignored = np.full(len(prompt), IGNORED)
            yield TokenSequence(number, title, np.concatenate([prompt, answer]), np.concatenate([ignored, answer]))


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


def _samples(dataset: Dataset, count: int, tokenizer: Any, image_token: int | None) -> Iterator[dict[str, Any]]:
    shown = _spread(len(dataset), count)
    for row, items in groupby(sequences_of(dataset.select(shown)), lambda item: item.row):
        own = dataset[shown[row]] if image_token is not None and IMAGE_REFS in dataset.column_names else {}
        # A row's documents have its images one after another, and both sides of a pair have them all.
        images = cycle(zip(own.get(IMAGE_REFS, ()), own.get(IMAGE_TOKENS, ()), strict=True))
        for item in items:
            pieces = _pieces(item, tokenizer, _images_in(item.ids, image_token, images) if own else {})
            yield {"row": shown[row], "title": item.title, "tokens": len(item.ids), "pieces": pieces}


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


def _pieces(item: TokenSequence, tokenizer: Any, images: Mapping[int, tuple[int, Any]]) -> list[dict[str, Any]]:
    """Runs of tokens that are alike, with each special token alone, and each image as one piece."""
    special_ids = [
        *tokenizer.all_special_ids,
        *(id for id, token in tokenizer.added_tokens_decoder.items() if token.special),
    ]
    trained, special = item.labels != IGNORED, np.isin(item.ids, special_ids)
    begins = np.concatenate([[True], (trained[1:] != trained[:-1]) | special[1:] | special[:-1], [False]])
    for first, (end, _) in images.items():
        begins[first:end], begins[[first, end]] = False, True
    return [
        {
            "text": _text(item.ids, start, start + 1 if start in images else stop, tokenizer),
            "trained": bool(trained[start]),
            "special": bool(special[start]),
        }
        | ({"image": images[start][1]} if start in images else {})
        for start, stop in pairwise([*np.flatnonzero(begins).tolist(), len(item.ids)])
        if stop > start
    ]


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
