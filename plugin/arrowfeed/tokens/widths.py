"""How many bytes of its text each token stands for.

A token's width is nearly always the length of its spelling, so one table look-up gives it. Two things break that, both
at the edges of segments (the stretches between added tokens): a space put in front of a segment, and whitespace that an
added token swallows. Those are corrected by finding the segments in the text and in the ids, and comparing them.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowfeed.core.ragged import Ragged, offsets_of
from arrowfeed.tokens.buffers import literal, look_up, rows_matching, rows_of
from arrowfeed.tokens.guards import BYTE_ALPHABET, BYTE_TOKENS, METASPACE, PREPEND
from arrowfeed.tokens.snapshot import Snapshot

# Unicode's White_Space property, which is what added tokens strip.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))

_ADDED, _LSTRIP, _RSTRIP, _ELUSIVE = 1, 2, 4, 8


class Widths:
    def __init__(self, snapshot: Snapshot, vocabulary: dict[str, int], size: int) -> None:
        self._byte_fallback = snapshot.model["byte_fallback"]
        self._contents = {token["id"]: token["content"] for token in snapshot.added}
        self._content_widths = np.zeros(size, np.int32)
        self._content_widths[list(self._contents)] = [len(content.encode()) for content in self._contents.values()]
        self._table = self._content_widths.copy()
        self._table[np.fromiter(vocabulary.values(), np.int64, len(vocabulary))] = self._spelled_widths(vocabulary)
        if self._byte_fallback:
            self._table[[vocabulary[token] for token in BYTE_TOKENS if token in vocabulary]] = 1
        else:
            # An added token in the vocabulary keeps the narrower, spelled width only if BPE can produce it too.
            raw = [token for token, content in self._contents.items() if not BYTE_ALPHABET.issuperset(content)]
            self._table[raw] = self._content_widths[raw]
        self._flags = _flags(snapshot, size)
        self.strips = bool((self._flags & (_LSTRIP | _RSTRIP)).any())
        self.adds_space = PREPEND in snapshot.steps("normalizer") or any(
            step.get("add_prefix_space") or step.get("prepend_scheme", "never") != "never"
            for step in snapshot.steps("pre_tokenizer")
        )
        schemes = [step["prepend_scheme"] for step in snapshot.steps("pre_tokenizer") if "prepend_scheme" in step]
        self._spaces_only_first = schemes == ["first"]
        is_plain = (self._flags <= _ADDED).all() and (self._table == self._content_widths)[self._flags > 0].all()
        self.may_be_too_wide = self.adds_space and not (self._byte_fallback and bool(is_plain))

    def _spelled_widths(self, vocabulary: dict[str, int]) -> np.ndarray:
        spellings = pa.array(list(vocabulary), pa.string())
        if self._byte_fallback:
            return pc.binary_length(pc.replace_substring(spellings, METASPACE, " ")).to_numpy()
        return pc.utf8_length(spellings).to_numpy()

    def narrowest(self, ids: Ragged) -> np.ndarray:
        """Return the widths if no token swallows whitespace, and a space was added wherever one can be.

        Unless they `may_be_too_wide`, they are right in each row whose length they sum to.
        """
        widths = look_up(self._table, ids.values)
        if self.adds_space:
            starts = ids.offsets[:-1][ids.lengths > 0]
            if not self._spaces_only_first:
                starts = np.append(starts, np.flatnonzero(look_up(self._flags, ids.values[:-1]) > 0) + 1)
            widths[starts[self._flags[ids.values[starts]] == 0]] -= 1  # A token that is named twice loses only one.
        return widths

    def corrected(self, texts: pa.LargeStringArray, ids: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """The widths, in which an added space counts for nothing, and the rows where they cannot be trusted."""
        widths, flags = look_up(self._table, ids.values), look_up(self._flags, ids.values)
        added = np.flatnonzero(flags > 0)
        widths[added] = self._content_widths[ids.values[added]]
        elusive = (flags[added] & _ELUSIVE) > 0
        segments = self._split(texts, np.unique(ids.values[added[~elusive]]))
        counts = pc.list_value_length(segments).to_numpy()
        regular = counts == np.diff(np.searchsorted(added, ids.offsets)) + 1
        regular[rows_of(added[elusive], ids)] = False
        if self._byte_fallback:
            regular[rows_matching(texts, METASPACE)] = False

        # Segment `i` of the regular rows is `strings[i]`, and tokens `starts[i]` up to `stops[i]` of row `owners[i]`.
        strings, rows = segments.filter(regular).flatten(), np.flatnonzero(regular)
        added = added[regular[rows_of(added, ids)]]
        starts = np.sort(np.concatenate([ids.offsets[rows], added + 1]))
        stops = np.sort(np.concatenate([ids.offsets[rows + 1], added]))
        owners = np.repeat(rows, counts[rows])
        before = offsets_of(widths)

        if self.strips:
            follows = np.flatnonzero(starts > ids.offsets[owners])
            strings = _strip(strings, follows, starts[follows] - 1, flags, _RSTRIP, widths)
            precedes = np.flatnonzero(stops < ids.offsets[owners + 1])
            strings = _strip(strings, precedes, stops[precedes], flags, _LSTRIP, widths)
        surplus = before[stops] - before[starts] - pc.binary_length(strings).to_numpy()
        spaced = (surplus == 1) & self.adds_space
        widths[starts[spaced]] -= 1
        regular[owners[surplus != spaced]] = False
        return widths, np.flatnonzero(~regular)

    def _split(self, texts: pa.LargeStringArray, present: np.ndarray) -> pa.ListArray:
        if len(present) == 0:
            return pa.ListArray.from_arrays(np.arange(len(texts) + 1, dtype=np.int32), texts)
        longest_first = sorted(map(self._contents.__getitem__, present.tolist()), key=len, reverse=True)
        return pc.split_pattern_regex(texts, "|".join(map(literal, longest_first)))


def _flags(snapshot: Snapshot, size: int) -> np.ndarray:
    """Normalized tokens are matched last and in rewritten text, so some elude a plain search of the original."""
    rewritten = snapshot.model["byte_fallback"] and bool(snapshot.steps("normalizer"))
    strips_first = any(token["lstrip"] and not token["normalized"] for token in snapshot.added)
    flags = np.zeros(size, np.uint8)
    for token in snapshot.added:
        elusive = token["normalized"] and (rewritten or (token["rstrip"] and strips_first))
        flags[token["id"]] = _ADDED | _LSTRIP * token["lstrip"] | _RSTRIP * token["rstrip"] | _ELUSIVE * elusive
    return flags


def _strip(
    strings: pa.Array, segments: np.ndarray, neighbours: np.ndarray, flags: np.ndarray, side: int, widths: np.ndarray
) -> pa.Array:
    """Move whitespace from the edge of `segments` into the width of each neighbouring token that strips on `side`."""
    stripping = (flags[neighbours] & side) > 0
    segments, chosen = segments[stripping], np.zeros(len(strings), bool)
    chosen[segments] = True
    trim = pc.utf8_ltrim if side == _RSTRIP else pc.utf8_rtrim
    stripped = pc.if_else(chosen, trim(strings, WHITESPACE), strings)
    lost = pc.subtract(pc.binary_length(strings), pc.binary_length(stripped)).to_numpy()
    widths[neighbours[stripping]] += lost[segments]
    return stripped
