"""WordPiece, Unigram and others, by encoding each distinct word once.

Where whitespace is a hard boundary, a text's ids are its words' ids in order. Arrow splits the texts and finds the
distinct words, the reference encodes those not seen before, and Arrow gathers the result. Python works per distinct
word, never per occurrence. BERT's words are cut at punctuation and Chinese characters too, which leaves far fewer.
Most of those are plain letters and digits, and go straight to its model.
"""

import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from arrowfeed.core.ragged import Ragged
from arrowfeed.core.tables import as_mask
from arrowfeed.tokens.buffers import Doubts, as_binary, from_binary, row_maxima, rows_matching, rows_of
from arrowfeed.tokens.snapshot import Json, Snapshot, UnsupportedTokenizer

CACHE_BYTES = 128 << 20
_BYTES_PER_ENTRY = 130
_WORDS_PER_CALL = 256

_IS_PUNCTUATION = np.isin(np.arange(256), list(string.punctuation.encode()))
_BOUNDARIES = " \t\n\r"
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
        self._token_starts = _token_starts(snapshot)
        self._plain = None if self._token_starts is None else _PlainWords.of(snapshot, self._backend)
        self._parts_chinese = any(step.get("handle_chinese_chars") for step in snapshot.steps("normalizer"))
        self._known: dict[str, bytes] = {}
        self._known_bytes = 0

    def encode(self, texts: pa.LargeStringArray) -> tuple[Ragged, Doubts]:
        split = pc.ascii_split_whitespace(texts)
        ids = _gathered(split.flatten(), split.offsets.to_numpy(), self._ids_of_words)
        doubts = {"control character between words": _rows_with_a_false_boundary(texts)}
        if self._has_charsmap:
            not_ascii = np.flatnonzero(row_maxima(Ragged.from_strings(texts)) > 0x7F)
            doubts["character that joins a space"] = rows_matching(texts, _SPACE_IN_GRAPHEME, not_ascii)
        return ids, doubts

    def _ids_of_words(self, words: pa.LargeStringArray) -> pa.LargeBinaryArray:
        if self._token_starts is None:
            return self._ids_of(words)
        return as_binary(_gathered(*_cut(words, self._token_starts, self._parts_chinese), self._ids_of))

    def _ids_of(self, words: pa.LargeStringArray) -> pa.LargeBinaryArray:
        known = pa.array(list(map(self._known.get, words.to_pylist())), pa.large_binary())
        if known.null_count == 0:
            return known
        is_new = known.is_null()
        new_words = words.filter(is_new)
        new_ids = as_binary(self._encode_words(new_words))
        self._remember(new_words, new_ids)
        return pc.replace_with_mask(known, is_new, new_ids)

    def _encode_words(self, words: pa.LargeStringArray) -> Ragged:
        if self._plain is None or self._token_starts is None:
            return self._through_the_pipeline(words)
        is_plain = as_mask(pc.ascii_is_alnum(words)) & ~_may_hold_token(Ragged.from_strings(words), self._token_starts)
        parts = [self._through_the_pipeline(words.filter(~is_plain)), self._plain.encode(words.filter(is_plain))]
        return Ragged.concatenate(parts).take(np.argsort(np.argsort(is_plain, kind="stable")))

    def _through_the_pipeline(self, words: pa.LargeStringArray) -> Ragged:
        ids = _ids_in_turn(self._backend, words, _SEPARATOR)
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


@dataclass(frozen=True)
class _PlainWords:
    """Encodes words of ASCII letters and digits. BERT's pipeline does nothing to those but change their case."""

    bare: Tokenizer
    """The model alone, which is three times as fast as the whole pipeline."""
    lowers_case: bool
    continues: np.ndarray
    """By id, whether the token continues a word."""

    @classmethod
    def of(cls, snapshot: Snapshot, backend: Tokenizer) -> "_PlainWords | None":
        """Return None unless a word's first token can be told from its others by the id."""
        prefix = snapshot.model.get("continuing_subword_prefix")
        if snapshot.model["type"] != "WordPiece" or prefix != "##" or snapshot.model["unk_token"].startswith(prefix):
            return None
        vocabulary = backend.get_vocab(with_added_tokens=False)
        ids = np.fromiter(vocabulary.values(), np.int64, len(vocabulary))
        if not np.array_equal(np.sort(ids), np.arange(len(ids))):
            return None
        continues = np.zeros(len(ids), bool)
        continues[ids] = as_mask(pc.starts_with(pa.array(list(vocabulary), pa.string()), prefix))
        bare = Tokenizer(backend.model)
        bare.pre_tokenizer = WhitespaceSplit()
        return cls(bare, any(step["lowercase"] for step in snapshot.steps("normalizer")), continues)

    def encode(self, words: pa.LargeStringArray) -> Ragged:
        ids = _ids_in_turn(self.bare, pc.ascii_lower(words) if self.lowers_case else words, " ")
        return Ragged(ids, np.append(np.flatnonzero(~self.continues[ids]), len(ids)))


def _ids_in_turn(backend: Tokenizer, words: pa.LargeStringArray, separator: str) -> np.ndarray:
    """Return the ids of all the words, each of which is followed by the separator."""
    parts = [np.empty(0, np.int32)]
    for start in range(0, len(words), _WORDS_PER_CALL):
        text = separator.join(words[start : start + _WORDS_PER_CALL].to_pylist()) + separator
        # A batch of one releases the GIL and is safe after a fork.
        parts.append(np.array(backend.encode_batch_fast([text])[0].ids, np.int32))
    return np.concatenate(parts)


def _rows_with_a_false_boundary(texts: pa.LargeStringArray) -> np.ndarray:
    r"""Arrow splits at \v and \f too, but normalizers delete them, which joins the words on either side."""
    data = Ragged.from_strings(texts)
    return np.unique(rows_of(np.flatnonzero((data.values == ord("\v")) | (data.values == ord("\f"))), data))


def _gathered(parts: pa.Array, offsets: np.ndarray, ids_of: Callable[[pa.Array], pa.Array]) -> Ragged:
    """The joined ids of the parts between each pair of offsets. `ids_of` sees each distinct part once."""
    encoded = parts.dictionary_encode()
    by_part = from_binary(ids_of(encoded.dictionary).take(encoded.indices))
    return Ragged(by_part.values, by_part.offsets[offsets])


def _token_starts(snapshot: Snapshot) -> np.ndarray | None:
    """Whether each pair of bytes can start an added token. None unless punctuation is otherwise a hard boundary."""
    added = snapshot.pipeline["added_tokens"]
    kinds = {step["type"] for stage in ("normalizer", "pre_tokenizer") for step in snapshot.steps(stage)}
    if not kinds <= {"BertNormalizer", "BertPreTokenizer"} or any(token["normalized"] for token in added):
        return None
    starts = np.zeros((256, 256), bool)
    for token in added:
        starts[tuple(token["content"].encode()[:2])] = True
    return starts


def _may_hold_token(words: Ragged, token_starts: np.ndarray) -> np.ndarray:
    at = np.flatnonzero(np.logical_or.reduce(token_starts, axis=1)[words.values])
    found = np.zeros(len(words), bool)
    found[rows_of(at[token_starts[words.values[at], words.values.take(at + 1, mode="clip")]], words)] = True
    return found


def _cut(words: pa.LargeStringArray, token_starts: np.ndarray, at_chinese: bool) -> tuple[pa.Array, np.ndarray]:
    """The pieces of the words, and where each word's pieces begin. A word that may hold an added token stays whole."""
    data = Ragged.from_strings(words)
    may_cut = np.repeat(~_may_hold_token(data, token_starts), data.lengths)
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
