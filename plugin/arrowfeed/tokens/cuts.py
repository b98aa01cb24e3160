"""Long texts as pieces that tokenize apart as they do together. The reference takes over 100 times a text's size.

Every pre-tokenizer that a fast engine accepts ends a word between a letter or digit and a separator, and none looks
back. Byte-fallback pipelines may have no words, and are not cut.
"""

import re

import numpy as np
import pyarrow as pa

from arrowfeed.core.ragged import Ragged, Spans, ranges
from arrowfeed.tokens.snapshot import Snapshot
from arrowfeed.tokens.words import splits_on_whitespace

PIECE_CHARACTERS = 2048
# Letters in every release of Unicode, which NFC neither changes nor joins to the character before.
_LETTER = (
    "[0-9A-Za-z\u03b1-\u03c9\u0410-\u044f\u05d0-\u05ea\u0627-\u063a\u0905-\u0928\u0e01-\u0e2e\u3041-\u3094"
    "\u4e00-\u9fa5\uac00-\ud7a3]"
)


def separators(snapshot: Snapshot, *, masks: bool) -> str:
    """The characters that may start a piece."""
    added, found = snapshot.pipeline["added_tokens"], set(" \n" if splits_on_whitespace(snapshot) else ' \n,."/，。')
    adds_space = any(step.get("add_prefix_space") for step in snapshot.steps("pre_tokenizer"))
    trimmers = [step for step in snapshot.steps("post_processor") if masks and step.get("trim_offsets")]
    # A charsmap that deletes a text's first character shifts all of its offsets.
    shifts = masks and any(step["type"] == "Precompiled" for step in snapshot.steps("normalizer"))
    # Offsets that are trimmed twice, or around an added space, can end up on a cut and belong to neither piece.
    if snapshot.model.get("byte_fallback") or shifts or (trimmers and (adds_space or len(trimmers) > 1)):
        return ""
    if adds_space:
        found &= {" "}
    swallowed = any(token["rstrip"] and re.match(_LETTER, token["content"][-1]) for token in added)
    # With `add_prefix_space`, a text's first token is trimmed less than the others.
    if swallowed or any(step["add_prefix_space"] for step in trimmers):
        found -= set(" \n")
    return "".join(found.difference(*(re.findall(f"(?s)(?<={_LETTER}).", token["content"]) for token in added)))


def cut_texts(texts: pa.LargeStringArray, separators: str) -> tuple[pa.LargeStringArray, np.ndarray]:
    """The pieces, none of which can be cut again, and where each text's pieces begin."""
    end = f"(?<={_LETTER})(?=[{separators}])|" if separators else ""
    piece = re.compile(rf"(?s).{{1,{PIECE_CHARACTERS}}}.*?(?:{end}\Z)")
    rows = pa.array([piece.findall(text) or [""] for text in texts.to_pylist()], pa.large_list(pa.large_string()))
    return rows.flatten(), rows.offsets.to_numpy()


def spans_of_pieces(spans: Spans, pieces: pa.LargeStringArray, firsts: np.ndarray) -> Spans:
    edges = Ragged.from_strings(pieces).offsets
    starts, stops = (edges[firsts[spans.rows]] + at for at in (spans.starts, spans.stops))
    first = np.minimum(np.searchsorted(edges, starts, "right"), firsts[spans.rows + 1]) - 1
    counts = np.maximum(np.searchsorted(edges, stops) - first, 1)
    rows = ranges(first, counts)
    starts, stops = (at.repeat(counts).clip(edges[rows], edges[rows + 1]) - edges[rows] for at in (starts, stops))
    return Spans(rows, starts, stops, spans.values.repeat(counts))
