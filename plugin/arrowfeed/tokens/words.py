"""WordPiece, Unigram and others, by encoding each distinct word once.

Where whitespace is a hard boundary, a text's ids are its words' ids in order. Arrow splits the texts and finds the
distinct words, the reference encodes those not seen before, and Arrow gathers the result. Python works per distinct
word, never per occurrence.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken
from tokenizers.models import WordLevel

from arrowfeed.base.ragged import Ragged
from arrowfeed.tokens.buffers import Doubts, as_binary, from_binary, row_maxima, rows_matching
from arrowfeed.tokens.snapshot import Json, Snapshot, Unsupported

CACHE_BYTES = 128 << 20
_BYTES_PER_ENTRY = 130
_WORDS_PER_CALL = 256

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
            raise Unsupported(reason)
        self._has_charsmap = any(step["type"] == "Precompiled" for step in snapshot.steps("normalizer"))
        self._backend = snapshot.build()
        self._backend.post_processor = None
        self._backend.add_tokens([AddedToken(_SEPARATOR, normalized=False)])
        self._separator = self._backend.token_to_id(_SEPARATOR)
        if self._backend.model.id_to_token(self._separator) is not None:
            raise Unsupported("the vocabulary's ids have gaps")
        self._known: dict[str, bytes] = {}
        self._known_bytes = 0

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, Doubts]:
        split = pc.ascii_split_whitespace(texts)
        words = split.flatten().dictionary_encode()
        by_word = from_binary(self._ids_of(words.dictionary).take(words.indices))
        ids = Ragged(by_word.values, by_word.offsets[split.offsets.to_numpy()])
        doubts = {"control character between words": rows_matching(texts, _FALSE_BOUNDARY)}
        if self._has_charsmap:
            not_ascii = np.flatnonzero(row_maxima(Ragged.from_strings(texts)) > 0x7F)
            doubts["character that joins a space"] = rows_matching(texts, _SPACE_IN_GRAPHEME, not_ascii)
        return ids, doubts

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
