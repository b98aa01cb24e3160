"""How many leading tokens a text shares with its prompt, without encoding the whole prompt again.

A tokenizer cuts text at its added tokens first and encodes the pieces apart. So where a text starts with its prompt,
both have the same ids up to the prompt's last such token, and only the prompt's tail can differ. In a chat, that tail
is the assistant's header.
"""

from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.chat.kernels import Column, occurrences
from arrowfeed.core.ragged import Ragged, where_equal
from arrowfeed.tokens.buffers import has_prefix
from arrowfeed.tokens.guards import can_hide
from arrowfeed.tokens.snapshot import Json, Snapshot

_MOST_CANDIDATES = 4


def settled(
    snapshot: Snapshot, prompts: pa.LargeStringArray, texts: pa.LargeStringArray, ids: Ragged
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a number of bytes of the prompt and the number of `ids` that they are certain to give."""
    known_bytes, known_ids = np.zeros((2, len(prompts)), np.int64)
    anchor = _anchor(snapshot, prompts, ids)
    if anchor is None:
        return known_bytes, known_ids
    data, prompt_bytes = Ragged.from_strings(texts), pc.binary_length(prompts).to_numpy()
    spelling = anchor["content"].encode()
    _, in_text = occurrences(Column.of(texts), anchor["content"])
    in_ids = where_equal(ids.values, anchor["id"])
    first_in_text, first_in_ids = np.searchsorted(in_text, data.offsets), np.searchsorted(in_ids, ids.offsets)
    in_prompt = np.searchsorted(in_text, data.offsets[:-1] + prompt_bytes - len(spelling), "right") - first_in_text[:-1]

    # The counts differ where the model itself produces the id, as it does for the unknown token.
    paired = np.diff(first_in_text) == np.diff(first_in_ids)
    rows = np.flatnonzero(paired & (in_prompt > 0) & has_prefix(texts, prompts))
    last = in_prompt[rows] - 1
    known_bytes[rows] = in_text[first_in_text[rows] + last] - data.offsets[rows]
    known_ids[rows] = in_ids[first_in_ids[rows] + last] - ids.offsets[rows]
    return known_bytes, known_ids


def _anchor(snapshot: Snapshot, prompts: pa.LargeStringArray, ids: Ragged) -> Json | None:
    """The added token nearest the end of the longest prompt, of those that are a token wherever they are spelled."""
    if len(prompts) == 0:
        return None
    row = int(pc.binary_length(prompts).to_numpy().argmax())
    prompt, present = prompts[row].as_py(), set(ids[row].tolist())
    candidates = [token for token in snapshot.added if token["id"] in present and token["content"] in prompt]
    candidates.sort(key=lambda token: prompt.rfind(token["content"]), reverse=True)
    return next((token for token in candidates[:_MOST_CANDIDATES] if _always_matches(token, snapshot)), None)


def _always_matches(token: Json, snapshot: Snapshot) -> bool:
    content = token["content"]
    if token["normalized"] or token["single_word"] or content[0].isspace():
        return False
    others = [other["content"] for other in snapshot.pipeline["added_tokens"] if not other["normalized"]]
    others.remove(content)
    return not can_hide([*others, content[1:]], [content])


@lru_cache(maxsize=16)
def anchors_in(snapshot: Snapshot, text: str) -> tuple[str, ...]:
    """Return the added tokens of this text before which any text can be cut, and its parts encoded apart."""
    present = (token for token in snapshot.added if token["content"] in text)
    # One kind takes the blanks before it, and a letter could decide whether the token before is a word of its own.
    apart = (token for token in present if not token["lstrip"] and not token["content"][0].isalnum())
    return tuple(token["content"] for token in apart if _always_matches(token, snapshot))
