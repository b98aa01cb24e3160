"""Text to token ids, equal to the reference tokenizer's."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from arrowfeed.base.notes import Notes
from arrowfeed.base.ragged import Ragged
from arrowfeed.base.spans import Spans


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def identity(self) -> str:
        if hasattr(self.tokenizer, "serialized_model_proto"):
            return xxhash.xxh3_128_hexdigest(self.tokenizer.serialized_model_proto())
        return xxhash.xxh3_128_hexdigest(self.tokenizer.backend_tokenizer.to_str().encode())

    def load(self) -> None:
        """Load the engine now."""

    def encode(self, texts: pa.LargeStringArray, notes: Notes, *, add_special_tokens: bool) -> Ragged:
        notes.count("tokenizer", "reference: no other engine", len(texts))
        if hasattr(self.tokenizer, "serialized_model_proto"):
            rows = self.tokenizer.encode(texts.to_pylist())
        else:
            rows = self._call(texts, add_special_tokens=add_special_tokens)["input_ids"]
        return Ragged.from_arrow(pa.array(rows, pa.large_list(pa.int32())))

    def _call(self, texts: pa.LargeStringArray, **options: bool) -> Any:
        return self.tokenizer(texts.to_pylist(), verbose=False, **options) if len(texts) else {"input_ids": []}

    def encode_with_spans(self, texts: pa.LargeStringArray, spans: Spans, notes: Notes) -> tuple[Ragged, np.ndarray]:
        ids = self.encode(texts, notes, add_special_tokens=False)
        encoded = self._call(texts, add_special_tokens=False, return_offsets_mapping=True)
        data, mask = Ragged.from_strings(texts), ids.with_values(np.zeros(len(ids.values), bool))
        for row, *bounds in zip(spans.rows, spans.starts, spans.stops, strict=True):
            start, stop = (len(data[row][:bound].tobytes().decode()) for bound in bounds)
            offsets = np.array(encoded["offset_mapping"][row]).reshape(-1, 2)
            mask[row][(offsets[:, 0] < stop) & (offsets[:, 1] > start)] = True
        return ids, mask.values

    def shared_prefix(
        self,
        prompts: pa.LargeStringArray,
        texts: pa.LargeStringArray,
        ids: Ragged,
        notes: Notes,
        *,
        add_special_tokens: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        own = self.encode(prompts, Notes(), add_special_tokens=add_special_tokens)
        shared = np.minimum(own.lengths, ids.lengths)
        for row, most in enumerate(shared):
            shared[row] = np.append(own[row][:most] != ids[row][:most], True).argmax()
        return shared, own.lengths


def encode(tokenizer: Any, texts: Any, add_special_tokens: bool = True) -> pa.Array:
    strings = pa.array(texts, pa.large_string())
    return Encoder(tokenizer).encode(strings, Notes(), add_special_tokens=add_special_tokens).to_arrow()
