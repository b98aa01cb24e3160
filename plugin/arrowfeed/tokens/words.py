"""WordPiece, Unigram and others, by encoding each distinct word once.

Where whitespace is a hard boundary, a text's ids are its words' ids in order. Arrow splits the texts and finds the
distinct words, the reference encodes those not seen before, and Arrow gathers the result. Python works per distinct
word, never per occurrence. BERT's words are cut at punctuation and Chinese characters too, which leaves far fewer.
"""

import string
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken
from tokenizers.models import WordLevel

from arrowfeed.core.ragged import Ragged
from arrowfeed.tokens.buffers import Doubts, as_binary, from_binary, row_maxima, rows_matching
from arrowfeed.tokens.snapshot import Json, Snapshot, UnsupportedTokenizer

CACHE_BYTES = 128 << 20
_BYTES_PER_ENTRY = 130
_WORDS_PER_CALL = 256

_IS_PUNCTUATION = np.isin(np.arange(256), list(string.punctuation.encode()))
_BOUNDARIES = " \t\n\r"
# Arrow splits at these too, but normalizers delete them, which joins the words on either side.
_FALSE_BOUNDARY = r"[\v\f]"
# A charsmap rewrites whole graphemes, and these sets hold every character that forms one with a space.
_JOINS_PREVIOUS = r"\p{M}\p{Cf}\x{E33}\x{EB3}\x{FF9E}\x{FF9F}\x{1F3FB}-\x{1F3FF}"
_JOINS_NEXT = r"\p{Cf}\x{D4E}\x{111C2}-\x{11F02}"
_SPACE_IN_GRAPHEME = f" [{_JOINS_PREVIOUS}]|[{_JOINS_NEXT}] "

# Words are encoded many to a call, with this added token between them. No word contains \v.
_SEPARATOR = "\0\v\0"
_LOCAL_NORMALIZERS = {
    "BertNormalizer",
    "Lowercase",
    "NFC",
    "NFD",
    "NFKC",
    "NFKD",
    "Precompiled",
    "Strip",
    "StripAccents",
}


class WordCache:
    label = "word cache"

    def __init__(self, snapshot: Snapshot) -> None:
        if reason := next(_objections(snapshot), None):
            raise UnsupportedTokenizer(reason)
        self._has_charsmap = any(step["type"] == "Precompiled" for step in snapshot.steps("normalizer"))
        self._backend = snapshot.build()
        self._backend.post_processor = None
        self._backend.add_tokens([AddedToken(_SEPARATOR, normalized=False)])
        self._separator = self._backend.token_to_id(_SEPARATOR)
        if self._backend.model.id_to_token(self._separator) is not None:
            raise UnsupportedTokenizer("the vocabulary's ids have gaps")
        self._token_initials = _token_initials(snapshot)
        self._parts_chinese = any(step.get("handle_chinese_chars") for step in snapshot.steps("normalizer"))
        self._known: dict[str, bytes] = {}
        self._known_bytes = 0

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, Doubts]:
        split = pc.ascii_split_whitespace(texts)
        ids = _gathered(split.flatten(), split.offsets.to_numpy(), self._ids_of_words)
        doubts = {"control character between words": rows_matching(texts, _FALSE_BOUNDARY)}
        if self._has_charsmap:
            not_ascii = np.flatnonzero(row_maxima(Ragged.from_strings(texts)) > 0x7F)
            doubts["character that joins a space"] = rows_matching(texts, _SPACE_IN_GRAPHEME, not_ascii)
        return ids, doubts

    def _ids_of_words(self, words: pa.LargeStringArray) -> pa.LargeBinaryArray:
        if self._token_initials is None:
            return self._ids_of(words)
        return as_binary(_gathered(*_cut(words, self._token_initials, self._parts_chinese), self._ids_of))

    def _ids_of(self, words: pa.LargeStringArray) -> pa.LargeBinaryArray:
        known = pa.array(list(map(self._known.get, words.to_pylist())), pa.large_binary())
        if known.null_count == 0:
            return known
        is_new = known.is_null()
        new_words = words.filter(is_new)
        new_ids = as_binary(self._encode_words(new_words.to_pylist()))
        self._remember(new_words, new_ids)
        return pc.replace_with_mask(known, is_new, new_ids)

    def _encode_words(self, words: list[str]) -> Ragged:
        parts = []
        for start in range(0, len(words), _WORDS_PER_CALL):
            text = _SEPARATOR.join(words[start : start + _WORDS_PER_CALL]) + _SEPARATOR
            # A batch of one releases the GIL and is safe after a fork.
            parts.append(np.array(self._backend.encode_batch_fast([text])[0].ids, np.int32))
        ids = np.concatenate(parts)
        separators = ids == self._separator
        return Ragged.from_lengths(ids[~separators], np.diff(np.flatnonzero(separators), prepend=-1) - 1)

    def _remember(self, words: pa.Array, ids: pa.Array) -> None:
        """Threads share the cache without a lock: a race can only cost a word being encoded twice."""
        size = words.nbytes + ids.nbytes + _BYTES_PER_ENTRY * len(words)
        if self._known_bytes + size > CACHE_BYTES:
            self._known, self._known_bytes = {}, 0
        if size <= CACHE_BYTES:
            self._known_bytes += size
            self._known.update(zip(words.to_pylist(), ids.to_pylist(), strict=True))


def _gathered(parts: pa.Array, offsets: np.ndarray, ids_of: Callable[[pa.Array], pa.Array]) -> Ragged:
    """The joined ids of the parts between each pair of offsets. `ids_of` sees each distinct part once."""
    encoded = parts.dictionary_encode()
    by_part = from_binary(ids_of(encoded.dictionary).take(encoded.indices))
    return Ragged(by_part.values, by_part.offsets[offsets])


def _token_initials(snapshot: Snapshot) -> np.ndarray | None:
    """Whether each byte can start an added token. None unless punctuation is otherwise a hard boundary."""
    added = snapshot.pipeline["added_tokens"]
    kinds = {step["type"] for stage in ("normalizer", "pre_tokenizer") for step in snapshot.steps(stage)}
    if not kinds <= {"BertNormalizer", "BertPreTokenizer"} or any(token["normalized"] for token in added):
        return None
    return np.isin(np.arange(256), [token["content"].encode()[0] for token in added])


def _cut(words: pa.LargeStringArray, token_initials: np.ndarray, at_chinese: bool) -> tuple[pa.Array, np.ndarray]:
    """The pieces of the words, and where each word's pieces begin. A word that may hold an added token stays whole."""
    data = Ragged.from_strings(words)
    may_hold_token = row_maxima(data.with_values(token_initials[data.values]))
    may_cut = np.repeat(~may_hold_token, data.lengths)
    punctuation = _IS_PUNCTUATION[data.values] & may_cut
    is_cut = np.zeros(len(data.values) + 1, bool)
    is_cut[data.offsets] = True
    is_cut[:-1] |= punctuation
    is_cut[1:] |= punctuation
    if at_chinese:  # U+4E00 to U+9FFF, in three bytes each.
        starts = np.flatnonzero((data.values >= 0xE4) & (data.values <= 0xE9) & may_cut)
        starts = starts[(data.values[starts] > 0xE4) | (data.values[starts + 1] >= 0xB8)]
        is_cut[starts] = is_cut[starts + 3] = True
    cuts = np.flatnonzero(is_cut)
    return Ragged(data.values, cuts).to_strings(), np.searchsorted(cuts, data.offsets)


def splits_on_whitespace(snapshot: Snapshot) -> bool:
    steps = snapshot.steps("pre_tokenizer")
    return bool(steps) and steps[0]["type"] in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")


def _objections(snapshot: Snapshot) -> Iterator[str]:
    first_word_differs = any(step.get("prepend_scheme") == "first" for step in snapshot.steps("pre_tokenizer"))
    if not splits_on_whitespace(snapshot) or first_word_differs:
        yield "words are not independent in this pipeline"
    if snapshot.model.get("dropout"):
        yield "BPE dropout"
    if not all(map(_is_local, snapshot.steps("normalizer"))):
        yield "an unusual normalizer"
    normalizer = snapshot.around(WordLevel()).normalizer
    normalize = normalizer.normalize_str if normalizer else str
    if any(len(normalize(f"a{boundary}b").split()) != 2 for boundary in [*_BOUNDARIES, "\r\n"]):
        yield "the normalizer deletes whitespace"
    for token in snapshot.pipeline["added_tokens"]:
        spelling = token["content"] + (normalize(token["content"]) if token["normalized"] else "")
        if "\0" in spelling or any(map(str.isspace, spelling)):
            yield "an added token contains whitespace"


def _is_local(step: Json) -> bool:
    """Whether the normalizer treats a word the same whatever lies beyond the whitespace around it."""
    if step["type"] != "Replace":
        return step["type"] in _LOCAL_NORMALIZERS
    if "String" in step["pattern"]:
        return step["pattern"]["String"].split() == [step["pattern"]["String"]]
    return step["pattern"]["Regex"] == " {2,}" and step["content"] == " "
