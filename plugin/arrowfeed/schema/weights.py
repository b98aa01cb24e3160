"""The keys that give a message, a part of it or a range of its text a weight in the loss."""

import math
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from arrowfeed.schema.values import BadValue, is_missing, read_flag

WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
OPPOSITE_KEYS = ("masked", "ignore")
FLAG_KEYS = ("loss", "loss_mask", "step_loss_mask", "train", "training", "trainable", *OPPOSITE_KEYS)
"""These are only true or false. A number under such a name is as often a statistic about the message."""
LOSS_KEYS = frozenset((*WEIGHT_KEYS, *FLAG_KEYS))
RANGE_KEYS = ("train_detail", "training_detail")
UNWEIGHTED = {
    key: f'a message\'s {key} is neither 0 nor 1, and it is trained like any other. To weight it, call that "weight"'
    for key in FLAG_KEYS
}
GIVE_A_NUMBER = "give a number from 0 up"

# Weights are stored in 32 bits, where a smaller one would become 0.
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Stretch(NamedTuple):
    """Some of an answer. Its weight is the part's times the message's."""

    kind: str
    """It is "reasoning", "text" or "call"."""
    text: str
    """It is empty for a call."""
    weight: float


def read_weight(value: Any) -> float:
    """Return NaN for a value that is no weight. An empty value is 1, and a number may be text, as in a CSV file."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return 1.0
    if (flag := read_flag(value)) is not None:
        return float(flag)
    try:
        weight = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return weight if weight == 0 or _SMALLEST <= weight <= _LARGEST else math.nan


def checked_weight(value: Any, what: str) -> float:
    if math.isnan(weight := read_weight(value)):
        raise BadValue(f"{what} is {value!r:.40}", GIVE_A_NUMBER)
    return weight


def take_weight(holder: dict[str, Any], what: str, labels: set[str]) -> float:
    """Remove the weights and the flags of a message, a part or a range, and return its weight."""
    factors = set()  # Data for several tools may give one weight under each tool's name.
    for key in sorted(LOSS_KEYS.intersection(holder)):
        if is_missing(given := holder.pop(key)):
            continue
        if key in WEIGHT_KEYS:
            factors.add(checked_weight(given, f"{what}'s {key}"))
        elif (flag := asks_for_loss(key, given)) is None:
            labels.add(UNWEIGHTED[key])
        else:
            factors.add(float(flag))
    return math.prod(factors, start=1.0)


def asks_for_loss(key: str, value: Any) -> bool | None:
    """Return None for a value that is neither true nor false."""
    flag = read_flag(value)
    return not flag if flag is not None and key in OPPOSITE_KEYS else flag


def weighed_ranges(text: str, ranges: Any, key: str) -> list[tuple[str, float]]:
    """Read axolotl's ranges of characters. As there, a range includes its end, and text in no range is not trained."""
    fix = 'write each range as {"begin_offset": ..., "end_offset": ..., "train": true or false}, in order'
    if not isinstance(ranges, list) or not all(isinstance(each, dict) for each in ranges):
        raise BadValue(f"a message's {key} is not a list of objects", fix)
    texts, done = [], 0
    for each in ranges:
        begin, end = each.get("begin_offset"), each.get("end_offset")
        given = {name: value for name, value in each.items() if name in LOSS_KEYS and not is_missing(value)}
        is_in_order = type(begin) is int and type(end) is int and done <= begin <= min(end, len(text))
        doubts: set[str] = set()
        weight = take_weight(given, "a range", doubts) if given else None
        if weight is None or doubts or not is_in_order:
            raise BadValue(f"a message's {key} has the range {each!r:.80}, for a text of {len(text)} characters", fix)
        texts += [(text[done:begin], 0.0), (text[begin : end + 1], weight)]
        done = end + 1
    return [*texts, (text[done:], 0.0)]


def merged(stretches: list[Stretch]) -> list[Stretch]:
    """Return the stretches with no empty text, and with neighbours of one kind and weight as one."""
    filled = (each for each in stretches if each.text or each.kind == "call")
    runs = groupby(filled, key=lambda each: (each.kind, each.weight))
    return [Stretch(kind, "".join(each.text for each in run), weight) for (kind, weight), run in runs]
