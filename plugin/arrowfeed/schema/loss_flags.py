"""The keys by which a message, a part of it or a range of its text is kept out of the loss."""

from itertools import groupby
from typing import Any

from arrowfeed.schema.values import BadValue, read_flag

OPPOSITE_KEYS = ("masked", "ignore")
LOSS_KEYS = frozenset(
    (
        "weight",
        "loss",
        "loss_mask",
        "loss_weight",
        "loss_scale",
        "step_loss_mask",
        "train",
        "training",
        "trainable",
        *OPPOSITE_KEYS,
    )
)
RANGE_KEYS = ("train_detail", "training_detail")
UNWEIGHTED = {key: f"a message's {key} is neither 0 nor 1, and it is trained like any other" for key in LOSS_KEYS}

FlaggedTexts = list[tuple[str, bool]]
"""The stretches of a text in order, and whether each is trained."""


def take_loss_flags(holder: dict[str, Any], what: str, labels: set[str]) -> bool:
    """Remove the flags of an assistant's message or part, and return whether it is trained."""
    trained = True
    for key in sorted(LOSS_KEYS.intersection(holder)):
        given = holder.pop(key)
        flag = asks_for_loss(key, given)
        if flag is None and key == "weight":
            raise BadValue(f"{what}'s weight is {given!r:.40}", "use 0 to leave it out of the loss, or 1")
        if flag is None:  # The other names are also those of statistics about a message.
            labels.add(UNWEIGHTED[key])
        elif not flag:
            trained = False
    return trained


def asks_for_loss(key: str, value: Any) -> bool | None:
    """Return None for a value that is neither true nor false."""
    flag = read_flag(value)
    return not flag if flag is not None and key in OPPOSITE_KEYS else flag


def flagged_ranges(text: str, ranges: Any, key: str) -> FlaggedTexts:
    """Read axolotl's ranges of characters. As there, a range includes its end, and text in no range is not trained."""
    fix = 'write each range as {"begin_offset": ..., "end_offset": ..., "train": true or false}, in order'
    if not isinstance(ranges, list) or not all(isinstance(each, dict) for each in ranges):
        raise BadValue(f"a message's {key} is not a list of objects", fix)
    texts, done = [], 0
    for each in ranges:
        begin, end = each.get("begin_offset"), each.get("end_offset")
        flag = read_flag(each.get("train", each.get("weight")))
        if flag is None or type(begin) is not int or type(end) is not int or not done <= begin <= min(end, len(text)):
            raise BadValue(f"a message's {key} has the range {each!r:.80}, for a text of {len(text)} characters", fix)
        texts += [(text[done:begin], False), (text[begin : end + 1], flag)]
        done = end + 1
    return [*texts, (text[done:], False)]


def merged(texts: FlaggedTexts) -> FlaggedTexts:
    """Return the stretches with no empty one, and with neighbours of one flag as one."""
    runs = groupby((pair for pair in texts if pair[0]), key=lambda pair: pair[1])
    return [("".join(text for text, _ in run), trained) for trained, run in runs]
