"""The prompt that two whole answers share, cut where TRL's `extract_prompt` cuts it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged, offsets_of, ranges
from arrowfeed.core.tables import as_mask
from arrowfeed.schema import repairs
from arrowfeed.schema.examples import Conversations, TextPairs
from arrowfeed.schema.values import Reading

_SPACE = ord(" ")


def split_texts(reading: Reading, chosen: pa.LargeStringArray, rejected: pa.LargeStringArray) -> list[TextPairs]:
    """A space before the first difference goes with the answers, as it does in their first token."""
    sides = [Ragged.from_strings(chosen), Ragged.from_strings(rejected)]
    shorter = np.minimum(sides[0].lengths, sides[1].lengths)
    first, second = (side.slice_rows(0, shorter) for side in sides)
    cuts = _first_difference(first.values != second.values, shorter)
    differs = cuts < shorter
    cuts = np.minimum(cuts, np.maximum(shorter - 1, 0))
    for _ in range(3):  # Back to the first byte of a character.
        cuts -= _byte_at(first, cuts) & 0xC0 == 0x80
    # TRL looks at the character before the first, which for Python is the last.
    reading.repair(repairs.COMMON_PREFIX, differs & (cuts == 0) & (_byte_at(sides[0], sides[0].lengths - 1) == _SPACE))
    cuts -= differs & (_byte_at(first, cuts - 1) == _SPACE)
    prompts = first.slice_rows(0, cuts).to_strings()
    return [TextPairs(prompts, side.slice_rows(cuts, side.lengths).to_strings()) for side in sides]


def shared_messages(chosen: Conversations, rejected: Conversations) -> np.ndarray:
    """Return how many messages of each row are the prompt. Each side keeps at least one."""
    shared = np.maximum(np.minimum(chosen.lengths, rejected.lengths) - 1, 0)
    first, second = (side.with_messages(ranges(side.offsets[:-1], shared), shared) for side in (chosen, rejected))
    differs = np.zeros(shared.sum(), bool)
    for name in ("roles", "contents", "reasoning"):
        differs |= _differs(first.texts(name), second.texts(name))
    for place in np.flatnonzero(_differs(first.texts("extras"), second.texts("extras"))).tolist():
        differs[place] |= _extras(first, place) != _extras(second, place)  # The order of keys does not count.
    return _first_difference(differs, shared)


def _first_difference(differs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return where the first true flag is in each row of these lengths, or else the row's length."""
    offsets = offsets_of(lengths)
    # Only the starts of runs are listed, since nearly every byte differs once two texts have parted.
    run_starts = np.append(np.flatnonzero(differs[1:] > differs[:-1]) + 1, len(differs))
    firsts = run_starts[np.minimum(np.searchsorted(run_starts, offsets[:-1]), len(run_starts) - 1)]
    at_once = np.append(differs, False)[offsets[:-1]]
    return np.where(at_once, 0, np.minimum(firsts - offsets[:-1], lengths))


def _byte_at(texts: Ragged, positions: np.ndarray) -> np.ndarray:
    """Return zero for a position outside its row."""
    inside = (positions >= 0) & (positions < texts.lengths)
    found = np.zeros(len(texts), np.uint8)
    found[inside] = texts.values[(texts.offsets[:-1] + positions)[inside]]
    return found


def _differs(left: pa.Array, right: pa.Array) -> np.ndarray:
    return as_mask(pc.coalesce(pc.not_equal(left, right), pc.xor(left.is_null(), right.is_null())))


def _extras(conversations: Conversations, place: int) -> object:
    text = None if conversations.extras is None else conversations.extras[place].as_py()
    return json.loads(text or "{}")
