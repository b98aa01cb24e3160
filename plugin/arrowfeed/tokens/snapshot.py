"""A tokenizer's whole pipeline at one moment, as data.

It comes from the live backend and never from a file, because transformers rebuilds pipelines and users add tokens.
The vocabulary and merges, nearly all of the JSON, stay text until an engine needs them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import orjson
import tokenizers
from xxhash import xxh3_128

from arrowfeed.chat.compat import ENCODING_METHODS

Json = dict[str, Any]

# A quote inside a JSON string is escaped, so no token can spell one of these.
_MODEL, _VOCAB, _MERGES = b',"model":{"type":"', b',"vocab":', b',"merges":['
_STEPS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "post_processor": "processors"}
_ENTRY, _TAIL_BYTES = re.compile(rb'(?<=\d,)"[^"\\]+":\d+(?=[,}])'), 2000
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class UnsupportedTokenizer(Exception):
    """An engine would not be exact for this tokenizer. The message says why, for the report."""


@dataclass(frozen=True)
class Snapshot:
    pipeline: Json
    """Everything around the model that changes ids or offsets."""
    model_json: bytes
    split_special_tokens: bool
    live_model: Any = field(default=None, compare=False)
    """The user's own model. Sharing it saves up to seconds, for which loading a copy would hold the GIL."""

    @classmethod
    def of(cls, tokenizer: Any) -> Snapshot:
        backend, split_special_tokens = _backend(tokenizer)
        if getattr(backend.model, "alpha", None):
            raise UnsupportedTokenizer("the tokenizer samples")
        try:
            data = backend.to_str().encode()
        except Exception as error:  # tokenizers raises nothing more specific.
            raise UnsupportedTokenizer("the pipeline has a Python component") from error
        cut = data.index(_MODEL)
        head = orjson.loads(data[:cut] + b"}")
        # Truncation and padding are left out: transformers leaves them behind after any call that used them.
        pipeline = {key: head[key] for key in ("added_tokens", *_STEPS)}
        return cls(pipeline, data[data.index(b"{", cut) : -1], split_special_tokens, backend.model)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.pipeline, self.model_json, self.split_special_tokens)

    def __hash__(self) -> int:
        return hash(self.identity)

    @cached_property
    def identity(self) -> str:
        digest = xxh3_128(orjson.dumps([tokenizers.__version__, self.pipeline, self.split_special_tokens]))
        digest.update(self.model_json)
        return digest.hexdigest()

    @cached_property
    def model(self) -> Json:
        """The model's type and the options that precede its vocabulary."""
        return orjson.loads(self.model_json[: self.model_json.index(_VOCAB)] + b"}")

    def bpe_vocabulary(self) -> dict[str, int]:
        return orjson.loads(self.model_json[self._vocabulary_start : self.model_json.index(_MERGES)])

    @property
    def _vocabulary_start(self) -> int:
        return self.model_json.index(_VOCAB) + len(_VOCAB)

    @cached_property
    def added(self) -> list[Json]:
        """The added tokens that are recognised in text."""
        tokens = self.pipeline["added_tokens"]
        return [token for token in tokens if not (self.split_special_tokens and token["special"])]

    def steps(self, stage: str) -> list[Json]:
        """The normalizer, pre_tokenizer or post_processor, with sequences flattened."""

        def flattened(step: Json | None) -> list[Json]:
            if step and step["type"] == "Sequence":
                return [leaf for child in step[_STEPS[stage]] for leaf in flattened(child)]
            return [step] if step else []

        return flattened(self.pipeline[stage])

    def with_added(self, tokens: list[Json]) -> Snapshot:
        return replace(self, pipeline={**self.pipeline, "added_tokens": tokens})

    def with_vocabulary(self, extra: dict[str, int]) -> Snapshot:
        """With more entries in a BPE vocabulary."""
        if not extra:
            return self
        start = self._vocabulary_start
        entries = orjson.dumps(extra)[:-1] + b","
        return replace(self, model_json=self.model_json[:start] + entries + self.model_json[start + 1 :])

    def to_json(self) -> bytes:
        return orjson.dumps(self.pipeline)[:-1] + b',"model":' + self.model_json + b"}"

    def build(self) -> tokenizers.Tokenizer:
        """A private copy of the tokenizer."""
        if self.model["type"] == "Unigram":  # Nothing can change such a model.
            return self._with_added_tokens(self.live_model or self._exact_unigram())
        backend = tokenizers.Tokenizer.from_buffer(self.to_json())
        backend.encode_special_tokens = self.split_special_tokens
        return backend

    def sharing_the_model(self) -> tokenizers.Tokenizer | None:
        """Return the tokenizer around the user's BPE model, or None. It is right only while `model_is_unchanged`."""
        return self._with_added_tokens(self.live_model) if self.model_is_unchanged() else None

    def model_is_unchanged(self) -> bool:
        """Return whether the user's model is a BPE that has been given no other options, and not been trained anew."""
        live = self.live_model
        if not isinstance(live, tokenizers.models.BPE):
            return False
        has_options = all(getattr(live, name) == value for name, value in self.model.items() if name != "type")
        return has_options and all(live.token_to_id(token) == id for token, id in self._last_tokens.items())

    @cached_property
    def _last_tokens(self) -> dict[str, int]:
        stop = self.model_json.index(_MERGES)
        entries = _ENTRY.findall(self.model_json, max(self._vocabulary_start, stop - _TAIL_BYTES), stop)
        return orjson.loads(b"{" + b",".join(entries) + b"}")

    def _with_added_tokens(self, model: Any) -> tokenizers.Tokenizer:
        backend = self.around(model)
        backend.add_tokens(list(map(_added_token, self.pipeline["added_tokens"])))
        backend.encode_special_tokens = self.split_special_tokens
        return backend

    def around(self, model: Any) -> tokenizers.Tokenizer:
        """The pipeline around another model, without added tokens."""
        empty = b'{"type":"WordLevel","vocab":{},"unk_token":""}'
        backend = tokenizers.Tokenizer.from_buffer(replace(self.with_added([]), model_json=empty).to_json())
        backend.model = model
        return backend

    def _exact_unigram(self) -> Any:
        # tokenizers' own JSON parser can be off in a score's last bit, which breaks ties the other way.
        model = orjson.loads(self.model_json)
        return tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])

    @cached_property
    def frame(self) -> tuple[list[int], list[int]] | None:
        """The ids that the post-processor puts before and after a text, or None if it does anything else."""
        marker = 2**31 - 1
        probe = self.around(tokenizers.models.WordLevel({"x": marker}, unk_token="x"))
        probe.normalizer = probe.pre_tokenizer = None
        ids = probe.encode("x").ids
        if ids.count(marker) != 1 or probe.encode("x", add_special_tokens=False).ids != [marker]:
            return None
        return ids[: ids.index(marker)], ids[ids.index(marker) + 1 :]


def _added_token(token: Json) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS})


def _backend(tokenizer: Any) -> tuple[tokenizers.Tokenizer, bool]:
    """The Rust tokenizer that does all of the work, and whether special tokens are split."""
    if isinstance(tokenizer, tokenizers.Tokenizer):
        return tokenizer, tokenizer.encode_special_tokens
    if not isinstance(getattr(tokenizer, "backend_tokenizer", None), tokenizers.Tokenizer):
        raise UnsupportedTokenizer("the tokenizer has no Rust backend")
    for method in ENCODING_METHODS:
        module = getattr(getattr(tokenizer, method, None), "__module__", None) or ""
        if not module.startswith("transformers.tokenization_utils"):
            raise UnsupportedTokenizer("the tokenizer has its own encoding code")
    return tokenizer.backend_tokenizer, bool(tokenizer.split_special_tokens)
