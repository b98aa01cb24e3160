"""A trained tokenizer: exact encoding and decoding, saving and loading.

Ids are the special tokens, then the 256 bytes, then the merged tokens in order, so more merges change no earlier id.
Encoding replays the merges over a batch of texts with the engine that learned them.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from arrowfeed.core.errors import DataError
from arrowfeed.core.ragged import Ragged
from arrowfeed.io.files import local_path
from arrowfeed.io.objects import write_object
from arrowfeed.vocab.corpus import WordCounts
from arrowfeed.vocab.engine import Merger
from arrowfeed.vocab.export import build_config, build_tokenizer
from arrowfeed.vocab.jit import require_numba
from arrowfeed.vocab.layout import lay_out, read_documents
from arrowfeed.vocab.specials import NO_TOKEN, Specials
from arrowfeed.vocab.splitting import SplitText, Splitting
from arrowfeed.vocab.texts import TextSource, byte_count, text_batches
from arrowfeed.vocab.vocabulary import Merge, Vocabulary

MERGES_FILE = "arrowfeed_merges.json"
FORMAT_VERSION = 1


class TrainedTokenizer:
    """What `train_tokenizer` returns."""

    def __init__(
        self, vocabulary: Vocabulary, splitting: Splitting, specials: Specials, connected_from: int | None
    ) -> None:
        self._vocabulary = vocabulary
        self._splitting = splitting
        self._specials = specials
        # The first step that could merge across words, if there was one.
        self._connected_from = None if connected_from is None or connected_from >= len(self.merges) else connected_from
        self._merge_ids = vocabulary.merge_ids()
        self._longest_merge = vocabulary.longest_merge
        self._bytes_of = dict(enumerate([*map(str.encode, specials.tokens), *vocabulary.tokens]))

    def __repr__(self) -> str:
        return f"TrainedTokenizer(vocab_size={self.vocab_size}, merges={len(self.merges)}, digest={self.digest!r})"

    @property
    def merges(self) -> list[Merge]:
        return list(self._vocabulary.merges)

    @property
    def vocab_size(self) -> int:
        return len(self._bytes_of)

    @property
    def digest(self) -> str:
        """A short hash of the merges alone, for comparing runs."""
        return hashlib.sha256("\n".join(self._merge_lines()).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        """The ids that applying the merges in order gives. Nothing is added around them."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one string, not {text!r:.60}. For several, use encode_batch.")
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: TextSource, *, text_field: str = "text") -> list[list[int]]:
        """`encode` for each text, and much faster than calling it for each."""
        rows = []
        for _, ids in self._encode_batches(texts, text_field):
            rows += [ids.values[start:stop].tolist() for start, stop in pairwise(ids.offsets)]
        return rows

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`. Ids that cut a character in two give U+FFFD there."""
        try:
            return b"".join([self._bytes_of[int(each)] for each in ids]).decode(errors="replace")
        except KeyError as error:
            raise ValueError(f"{error} is not a token id: they run from 0 to {self.vocab_size - 1}.") from None

    def bytes_per_token(self, texts: TextSource, *, text_field: str = "text") -> float:
        """How well the texts compress. Give it text that training did not see."""
        size = tokens = 0
        for batch, ids in self._encode_batches(texts, text_field):
            size += byte_count(batch)
            tokens += len(ids.values)
        if not tokens:
            raise DataError("There is no text to measure bytes per token on: every row is empty.")
        return size / tokens

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `AutoTokenizer` loads, and that `from_pretrained` restores exactly.

        Only plain BPE fits tokenizer.json. For the others `AutoTokenizer` splits text into the same vocabulary, but not
        always as `encode` does, so give a model the ids of one of the two throughout.
        """
        pre_tokenizer, unit = (
            rule if isinstance(rule, str) else None for rule in (self._splitting.pre_tokenizer, self._splitting.unit)
        )
        exact = {
            "format_version": FORMAT_VERSION,
            "digest": self.digest,
            "pre_tokenizer": pre_tokenizer,
            "unit": unit,
            "named_tokens": dict(self._specials.named),
            "special_tokens": list(self._specials.extra),
            "connected_from": self._connected_from,
            "merges": self._merge_lines(),
        }
        word_pattern = pre_tokenizer if self._connected_from is None else None
        files = {
            MERGES_FILE: json.dumps(exact, indent=1),
            "tokenizer.json": build_tokenizer(self._vocabulary, self._specials, word_pattern).to_str(pretty=True),
            "tokenizer_config.json": json.dumps(build_config(self._specials), indent=1),
        }
        for name, contents in files.items():
            write_object(local_path(folder, "The folder") / name, f"{contents}\n".encode())

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        *,
        pre_tokenizer: str | SplitText | None = None,
        unit: str | SplitText | None = None,
    ) -> TrainedTokenizer:
        """Load what `save_pretrained` wrote. Functions are not saved: pass again any that training was given."""
        path = Path(folder, MERGES_FILE)
        if not path.is_file():
            raise DataError(f"{folder} has no {MERGES_FILE}. Give a folder that a trained tokenizer was saved to.")
        try:
            saved = json.loads(path.read_bytes())
            if saved["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format {saved['format_version']!r}, and this release reads {FORMAT_VERSION}")
            if saved["connected_from"] not in (None, *range(len(saved["merges"]))):
                raise ValueError(f"its connected_from is {saved['connected_from']!r}, which is no merge's number")
            loaded = cls(
                Vocabulary([*map(bytes.fromhex, line.split())] for line in saved["merges"]),
                Splitting(
                    same_rule("pre_tokenizer", saved["pre_tokenizer"], pre_tokenizer),
                    same_rule("unit", saved["unit"], unit),
                ),
                Specials(saved["named_tokens"], saved["special_tokens"]),
                saved["connected_from"],
            )
            if loaded.digest != saved["digest"]:
                raise ValueError("its merges do not match its digest, so it has been changed since it was saved")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise DataError(f"Cannot load {path}: {problem}") from None
        return loaded

    def _merge_lines(self) -> list[str]:
        return [" ".join(part.hex() for part in merge) for merge in self._vocabulary.merges]

    def _encode_batches(self, texts: TextSource, text_field: str) -> Iterator[tuple[pa.LargeStringArray, Ragged]]:
        require_numba()
        for batch in text_batches(texts, text_field):
            stretches, following = self._specials.cut(batch)
            layout = lay_out(WordCounts.from_texts(stretches, self._splitting), self._splitting)
            Merger(layout, self._longest_merge, self._connected_from).replay(self._merge_ids, self._vocabulary.results)
            tokens = read_documents(layout, most_tokens=byte_count(stretches))
            yield batch, _join_stretches(tokens.with_values(tokens.values + len(self._specials.tokens)), following)


def same_rule(name: str, trained_with: str | SplitText | None, given: str | SplitText | None) -> str | SplitText:
    """The rule to go on with. `trained_with` is None for a function that could not be saved."""
    if isinstance(trained_with, str):
        if given is not None and given != trained_with:
            raise ValueError(f"the merges were learned with another {name} than {given!r}. Leave {name} out.")
        return trained_with
    rule = trained_with if given is None else given
    if not callable(rule):
        raise ValueError(f"the merges were learned with a function as {name}. Pass it again as {name}=.")
    return rule


def _join_stretches(stretches: Ragged, following: np.ndarray) -> Ragged:
    """Undo `Specials.cut`."""
    special = following != NO_TOKEN
    stops = stretches.offsets[1:]
    values = np.insert(stretches.values, stops[special], following[special])
    return Ragged(values, np.append(0, (stops + np.cumsum(special))[~special]))
