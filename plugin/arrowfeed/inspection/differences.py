"""Every way in which two preparations of the same data differ."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from datasets import Dataset
from xxhash import xxh3_128_digest

from arrowfeed.core.names import IGNORED
from arrowfeed.inspection.sequences import TokenSequence, sequences_of, untangled

_TOKENS_SHOWN = 8

Pairs = list[tuple[TokenSequence, TokenSequence]]


def differences(stock: Dataset, ours: Dataset, tokenizer: Any, packing: str | None) -> Iterator[str]:
    """One line each. Packing spreads the same documents over other rows, which is no difference."""
    theirs, mine = (_read(dataset, packing) for dataset in (stock, ours))
    equal, theirs, mine = _matched(theirs, mine, lambda item: _digest(item.ids) + _digest(item.labels))
    relabelled, theirs, mine = _matched(theirs, mine, lambda item: _digest(item.ids))
    in_place = packing == "wrapped" or (packing is None and len(stock) == len(ours))
    changed, theirs, mine = _matched(theirs, mine, _place) if in_place else ([], theirs, mine)

    def text(ids: np.ndarray) -> str:
        return repr(tokenizer.decode(ids[:_TOKENS_SHOWN].tolist()))

    for their, my in relabelled:
        start = _first_difference(their.labels, my.labels)
        counts = f"TRL trains {_targets(their):,} tokens and arrowfeed {_targets(my):,}"
        yield f"{_place(my)}: {counts}. The labels first differ at token {start:,}, {text(my.ids[start:])}"
    for their, my in changed:
        start = _first_difference(their.ids, my.ids)
        texts = f"TRL has {text(their.ids[start:])} and arrowfeed {text(my.ids[start:])}"
        yield f"{_place(my)}: from token {start:,}, {texts}"
    for owner, items in (("TRL", theirs), ("arrowfeed", mine)):
        for item in items:
            size = f"{len(item.ids):,} tokens, {_targets(item):,} trained"
            yield f"only in {owner}'s {_place(item)}: {size}, starting {text(item.ids)}"
    if packing is None and (np.diff([my.row for _, my in equal]) < 0).any():
        yield "the rows are in another order"


def changes_by_splitting(unsplit: Dataset, ours: Dataset, packing: str | None) -> Iterator[str]:
    """Yield a line for each conversation that `ours` has in another form. A tree counts as its branches."""
    if packing == "wrapped":
        yield "split_turns changes conversations, and wrapped packing then moves all that follows them"
        return
    wholes = list(sequences_of(unsplit))
    unmatched = Counter(map(_as_trained, wholes))
    branches = tokens = trained = 0
    for item in untangled(sequences_of(ours)):  # They are many times the data, so none is kept.
        if unmatched[key := _as_trained(item)]:
            unmatched[key] -= 1
        else:
            branches, tokens, trained = branches + 1, tokens + len(item.ids), trained + _targets(item)
    for item in wholes:
        if unmatched[key := _as_trained(item)]:
            unmatched[key] -= 1
            size = f"{len(item.ids):,} tokens, {_targets(item):,} trained"
            yield f"{_place(item)}: changed by split_turns. Without it: {size}"
    if branches:
        yield (
            f"only with split_turns: {branches:,} branches, with {tokens:,} tokens as plain rows, {trained:,} trained. "
            "They train each answer as it is served, and split_turns=False turns that off"
        )


def _as_trained(item: TokenSequence) -> bytes:
    """No loss reads the first label, and a tree does not keep it."""
    return _digest(item.ids) + _digest(item.labels[1:])


def _read(dataset: Dataset, packing: str | None) -> list[TokenSequence]:
    items = list(sequences_of(dataset))
    if packing != "wrapped" or not items:
        return items
    ids, labels = np.concatenate([item.ids for item in items]), np.concatenate([item.labels for item in items])
    return [TokenSequence(0, "and all that follow", ids, labels)]


def _matched(
    theirs: list[TokenSequence], mine: list[TokenSequence], key: Callable[[TokenSequence], Any]
) -> tuple[Pairs, list[TokenSequence], list[TokenSequence]]:
    """Pairs with equal keys, and what is left on each side."""
    waiting: defaultdict[Any, deque[TokenSequence]] = defaultdict(deque)
    for item in mine:
        waiting[key(item)].append(item)
    pairs, unmatched = [], []
    for item in theirs:
        if partners := waiting[key(item)]:
            pairs.append((item, partners.popleft()))
        else:
            unmatched.append(item)
    return pairs, unmatched, sorted((item for rest in waiting.values() for item in rest), key=lambda item: item.row)


def _digest(values: np.ndarray) -> bytes:
    return xxh3_128_digest(np.ascontiguousarray(values, np.int64).tobytes())


def _place(item: TokenSequence) -> str:
    return f"row {item.row}, {item.title}" if item.title else f"row {item.row}"


def _targets(item: TokenSequence) -> int:
    return int((item.labels != IGNORED).sum())


def _first_difference(first: np.ndarray, second: np.ndarray) -> int:
    shared = min(len(first), len(second))
    return int(np.append(first[:shared] != second[:shared], True).argmax())
