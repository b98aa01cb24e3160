"""The parts and weights of prepared rows, as text."""

from itertools import groupby

import numpy as np

from arrowfeed.core.names import IGNORED, TRACE, ChatPart


def for_each_token(row):
    """Return each token's part, and its weight, which is 0 where it is not trained."""
    trace, count = row[TRACE], len(row["input_ids"])
    lengths = trace["span_length"] or [count]
    assert sum(lengths) == count
    weights = np.repeat(trace["span_weight"] or [1] * len(lengths), lengths)
    assert (weights > 0).all()
    return np.repeat(trace["span_part"] or [0], lengths), weights * (np.array(row["labels"]) != IGNORED)


def _runs(outcome, values_of):
    for row in outcome.rows:
        for value, run in groupby(zip(values_of(row), row["input_ids"], strict=True), key=lambda pair: pair[0]):
            yield value, outcome.tokenizer.decode([token for _, token in run])


def by_part(outcome):
    """Return the trained text of each part, in all the rows. A bar stands between its runs."""
    found = {part: [] for part in ChatPart}
    for part, text in _runs(outcome, lambda row: np.where((own := for_each_token(row))[1] > 0, own[0], -1)):
        if part >= 0:
            found[part].append(text)
    return {part: "|".join(texts) for part, texts in found.items()}


def by_weight(outcome):
    """Return the runs of one weight, as pairs of the weight and the text."""
    return [(float(weight), text) for weight, text in _runs(outcome, lambda row: for_each_token(row)[1])]


def weights_of(outcome, *words):
    """Return the weight with which each word is trained, or 0. No word may be trained twice."""
    runs = by_weight(outcome)
    assert all(any(word in text for _, text in runs) for word in words), runs
    trained = [[weight for weight, text in runs if weight and word in text] for word in words]
    assert all(len(own) <= 1 for own in trained), runs
    return [sum(own) for own in trained]
