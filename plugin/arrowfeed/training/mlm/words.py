"""Where words start, from token ids alone, so that whole-word masking needs nothing stored beside the ids.

WordPiece marks its own continuations. For other vocabularies a word is a run of letters, marks and digits, and each Han
character stands alone, as in BERT. Two tables give the class of each token's first and last character; a token
continues the word before it when letter meets letter, when it begins inside a UTF-8 character, or after a lone space.
"""

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrowfeed.tasks.mlm.vocabulary import is_sentencepiece
from arrowfeed.vocab.vocabulary import CHARACTER_OF

LETTER, OTHER, INSIDE, SPACE = range(4)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]")


@dataclass(frozen=True)
class WordEdges:
    first: np.ndarray
    last: np.ndarray
    """INSIDE where the token only carries on a character that an earlier token began. SPACE only for a lone space."""

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        """For each token of a 2-D batch, the column at which its word starts."""
        columns = np.arange(ids.shape[1], dtype=np.uint32)
        first, last = self.first.take(ids), self.last.take(ids)
        if (last == INSIDE).any():
            last = np.take_along_axis(last, np.maximum.accumulate(columns * (last != INSIDE), axis=1), axis=1)
        continues = first == INSIDE
        continues[:, 1:] |= (first[:, 1:] == LETTER) & (last[:, :-1] == LETTER)
        continues[:, 1:] |= (first[:, 1:] != SPACE) & (last[:, :-1] == SPACE)
        return np.maximum.accumulate(columns * ~continues, axis=1)


def read_word_edges(tokenizer: Any, special: np.ndarray) -> WordEdges:
    edges = np.full((2, len(special)), OTHER, np.uint8)
    for index, classes in _classes_by_id(tokenizer).items():
        edges[:, index] = classes
    edges[:, special] = [[SPACE], [OTHER]]
    return WordEdges(*edges)


def _classes_by_id(tokenizer: Any) -> dict[int, tuple[int, int]]:
    if is_sentencepiece(tokenizer):
        pieces = tokenizer.id_to_piece(list(range(tokenizer.get_piece_size())))
        return {index: _classes(_piece_bytes(piece)) for index, piece in enumerate(pieces)}
    vocabulary = tokenizer.get_vocab().items()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    pipeline = json.loads(backend.to_str()) if backend else {}
    steps = json.dumps([pipeline.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")])
    if prefix := pipeline.get("model", {}).get("continuing_subword_prefix"):
        return {index: (INSIDE if token.startswith(prefix) else OTHER, OTHER) for token, index in vocabulary}
    if suffix := pipeline.get("model", {}).get("end_of_word_suffix"):
        return {index: (LETTER, OTHER if token.endswith(suffix) else LETTER) for token, index in vocabulary}
    if '"ByteLevel"' in steps:
        byte_of = {character: byte for byte, character in enumerate(CHARACTER_OF)}
        added = tokenizer.get_added_vocab()
        return {
            index: _classes(token.encode() if token in added else bytes(byte_of.get(char, 0) for char in token))
            for token, index in vocabulary
        }
    if any(token.startswith("▁") for token, _ in vocabulary):
        return {index: _classes(_piece_bytes(token)) for token, index in vocabulary}
    raise ValueError(
        f"whole_word_masking cannot tell where words start in {type(tokenizer).__name__}: it needs a WordPiece, "
        "byte-level or SentencePiece vocabulary. Turn it off for this tokenizer."
    )


def _piece_bytes(piece: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode()


def _classes(token: bytes) -> tuple[int, int]:
    if token == b" ":
        return SPACE, SPACE  # A lone space marker belongs to the word it introduces.
    started = token.lstrip(_CONTINUATION_BYTES)
    if not started:
        return INSIDE, INSIDE
    text = _completed(started)
    first = SPACE if text[0].isspace() else _class_of(text[0])
    return first if started == token else INSIDE, _class_of(text[-1])


def _completed(token: bytes) -> str:
    """A character that the token leaves unfinished is stood in for by one from the same Unicode range."""
    for filler in (b"", b"\xa0", b"\xa0\xa0", b"\xa0\xa0\xa0", b"\x80\x80"):
        try:
            return (token + filler).decode()
        except UnicodeDecodeError:
            continue
    return token.decode(errors="replace")


def _class_of(char: str) -> int:
    return LETTER if unicodedata.category(char)[0] in "LMN" and not _HAN.match(char) else OTHER
