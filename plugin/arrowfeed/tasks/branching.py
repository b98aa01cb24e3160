"""Split conversations to tokens, as the branches of `rows/branches.py`.

Where the template allows it, each row is rendered abridged and only its new text is encoded, so the work grows with
the distinct text. Two rows of each conversation are compared with their whole text. If one differs, or has a fault, all
its rows are rendered and encoded whole. Either way, only a few MB of rows exist at a time.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from arrowfeed.chat.history import FEW_CUTS
from arrowfeed.chat.turns import Splits, Turns
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, common_lengths, groups_of, offsets_of
from arrowfeed.core.tables import owners_of
from arrowfeed.engine.window import SHARED, Tokens
from arrowfeed.rows.branches import Branches, shareable
from arrowfeed.rows.packing import Pieces
from arrowfeed.schema.examples import Chats
from arrowfeed.tasks.sft_labels import Labeller, with_mask
from arrowfeed.tasks.stitching import Stitched, along_paths, stitched
from arrowfeed.tasks.token_spans import Palette, without_starts
from arrowfeed.tokens.cuts import spans_of_pieces

ABRIDGED = "split turn by turn"
WHOLE = "each row of a split conversation whole"
NO_ANCHOR = "no added token of the template is known to part the tokens"
DIFFERS = "its rows are not made of their latest turns"

ROW_BYTES_AT_ONCE = 4 * 2**20

Owned = tuple[np.ndarray, Tokens]
"""The row of the chunk that each example is from, and their tokens."""
Encode = Callable[[Turns, np.ndarray, Notes], Tokens]
"""Gives the plain tokens of rows, given the row of the chunk that each is from."""


def branches_of(chats: Chats, rows: np.ndarray, labeller: Labeller, encode: Encode, notes: Notes) -> list[Owned]:
    """Return the examples of these rows. Those of one row are in order."""
    anchors = labeller.tokenizing.anchors(chats.conversations)
    splits = labeller.split(chats, rows, notes, abridges=bool(anchors))
    is_abridged = np.isin(splits.owners, splits.owners[splits.since > 0])
    failed = np.zeros(len(chats.conversations), bool)
    parts = _in_batches(splits.take(is_abridged), partial(_abridged, labeller, anchors, failed, notes))
    parts = [_taken(part, ~failed[part[0]]) for part in parts]
    others = splits.take(~is_abridged)
    if not anchors:
        has_many = np.bincount(others.owners)[others.owners] > FEW_CUTS
        others = replace(others, obstacles=np.where(has_many, NO_ANCHOR, ""))
    parts += _in_batches(others, partial(_whole, encode, notes))
    if failed.any():
        again = labeller.split(chats, np.flatnonzero(failed), notes, abridges=False)
        parts += _in_batches(replace(again, obstacles=np.full(len(again), DIFFERS)), partial(_whole, encode, notes))
    return parts


def in_row_order(parts: Sequence[Owned]) -> Owned:
    """Return all the examples, in the order of their rows."""

    def join(columns: list) -> Ragged | np.ndarray:
        return Ragged.concatenate(columns) if isinstance(columns[0], Ragged) else np.concatenate(columns)

    owners = np.concatenate([own for own, _ in parts])
    tokens = {name: join([own[name] for _, own in parts]) for name in parts[0][1]}
    return _taken((owners, tokens), np.argsort(owners, kind="stable"))


def _taken(part: Owned, chosen: np.ndarray) -> Owned:
    owners, tokens = part
    at = np.arange(len(owners))[chosen]
    return owners[at], {name: column.take(at) for name, column in tokens.items()}


def _in_batches(splits: Splits, tokenize: Callable[[Splits], Tokens]) -> list[Owned]:
    """A batch that begins inside a conversation also gets the row before it, whole, to branch from."""
    parts = []
    for at in _batches(splits):
        overlap = int(splits.starts[at[0]] > 0)
        batch = splits.take(np.arange(at[0] - overlap, at[-1] + 1))
        batch = replace(batch, since=np.append(0, batch.since[1:]))
        parts.append(_taken((batch.owners, tokenize(batch)), np.arange(overlap, len(batch))))
    return parts


def _batches(splits: Splits) -> Iterator[np.ndarray]:
    """Only a conversation that is larger than a batch is divided."""
    before = offsets_of(splits.sizes())[:-1]
    before_conversation = np.maximum.accumulate(before * (splits.starts == 0))
    numbers = before_conversation // ROW_BYTES_AT_ONCE + (before - before_conversation) // ROW_BYTES_AT_ONCE
    yield from groups_of(numbers).values()


def _whole(encode: Encode, notes: Notes, splits: Splits) -> Tokens:
    with notes.of_pieces(np.arange(len(splits.conversations))) as own:
        tokens = encode(splits.turns(), splits.owners, own)
        if obstacle := next(filter(None, splits.obstacles), ""):
            _name_path(own, f"{WHOLE}, since {obstacle}")
    ids, trained = tokens["input_ids"], tokens["trained"]
    assert isinstance(ids, Ragged)
    assert isinstance(trained, Ragged)
    shared = shareable(ids, trained.values.view(bool), splits.owners)
    return without_starts(tokens, shared) | {SHARED: shared}


def _abridged(labeller: Labeller, anchors: Sequence[str], failed: np.ndarray, notes: Notes, splits: Splits) -> Tokens:
    """Sets `failed` for the conversations that must be done whole. That also gives a fault its message's number."""
    with notes.of_pieces(splits.owners) as own:
        written, segments = labeller.render(splits.turns(), own)
        palette, spans = Palette.of(segments, trains_rest=False)
        texts = stitched(splits, written, spans, anchors)
        shared, ids, ranks = _encoded(texts, labeller, own)
        labeller.tokenizing.reject_image_tokens(ids, own)
        failed[splits.owners[texts.failed | ~own.usable(len(splits))]] = True
        own.faults.clear()
        _name_path(own, ABRIDGED)
    failed[_differing(splits, texts, labeller)] = True
    trained, columns = palette.labels(ids.with_values(ranks))
    more = _also_shared(shared, ids, ranks > 0, splits.owners)
    return without_starts(with_mask(ids, trained) | columns, more) | {SHARED: shared + more}


def _differing(splits: Splits, texts: Stitched, labeller: Labeller) -> np.ndarray:
    """Return the conversations whose last or middle row is not what the template writes for it whole."""
    _, firsts, counts = np.unique(splits.owners, return_index=True, return_counts=True)
    sample = np.union1d(firsts + counts // 2, firsts + counts - 1)
    sample = sample[splits.since[sample] > 0]
    whole = labeller.tokenizing.renderer.unchecked_turns(splits.take(sample).whole().turns())
    lengths = (texts.shared + texts.own.lengths)[sample]
    ours = Branches(texts.shared).ids(texts.own, Pieces(sample, np.zeros_like(sample), lengths))
    theirs = Ragged.from_strings(whole)
    return splits.owners[sample[common_lengths(ours, theirs) < np.maximum(lengths, theirs.lengths)]]


def _encoded(texts: Stitched, labeller: Labeller, notes: Notes) -> tuple[np.ndarray, Ragged, np.ndarray]:
    """Return the tokens that each row's shared bytes have, its own ids, and the values of their spans.

    A text is encoded in segments, which end wherever a later row branches from it.
    """
    rows = np.flatnonzero(texts.shared)
    parents = Branches(texts.shared).parents[rows]
    forks = texts.own.offsets[parents] + texts.shared[rows] - texts.shared[parents]
    edges = np.union1d(texts.own.offsets, forks)
    segments, firsts = Ragged(texts.own.values, edges).to_strings(), np.searchsorted(edges, texts.own.offsets)
    with notes.of_pieces(owners_of(np.diff(firsts))) as own:
        ids, mask = labeller.tokenizing.ids_and_mask(segments, spans_of_pieces(texts.spans, segments, firsts), own)
    steps = ids.offsets[np.searchsorted(edges, forks)] - ids.offsets[firsts[parents]]
    return along_paths(len(texts.shared), rows, parents, steps), Ragged(ids.values, ids.offsets[firsts]), mask


def _also_shared(shared: np.ndarray, ids: Ragged, trained: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return how many of its own tokens each row has in common with the row before, as `shareable` counts them."""
    rows = np.flatnonzero(owners[1:] == owners[:-1]) + 1
    places = np.append(np.flatnonzero(trained), len(trained))
    untrained = places[np.searchsorted(places, ids.offsets[rows])] - ids.offsets[rows]
    rest_before = (shared + ids.lengths)[rows - 1] - shared[rows]
    most = np.minimum.reduce([untrained, ids.lengths[rows] - 1, rest_before]).clip(0)
    before = Branches(shared).ids(ids, Pieces(rows - 1, shared[rows], shared[rows] + most))
    more = np.zeros(len(shared), np.int64)
    more[rows] = common_lengths(before, ids.take(rows))
    return more


def _name_path(notes: Notes, path: str) -> None:
    counts = notes.counts.pop("template", Counter())
    notes.add_counts({"template": {f"{label} ({path})": count for label, count in counts.items()}})
