"""Masks against a transformers that finds a span's tokens by its first and last character."""

import random

import numpy as np
import pytest
from tokenizers import processors

from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.tasks.sft_labels import SPAN_EDGE, count_misread_spans
from arrowfeed.tokens.encoder import Encoder
from tests.tokens.families import PLAIN, alternating, backend, masks_by_overlap, strings, wrapped


@pytest.mark.parametrize("family", ["gpt2", "trimmed", "llama2", "metaspace-always", "wordpiece"])
def test_a_mask_is_the_installed_transformers_unless_its_row_is_counted(family):
    tokenizer = backend("gpt2" if family == "trimmed" else family)
    if family == "trimmed":
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer, rng, different, counted = wrapped(tokenizer), random.Random(0), set(), set()
    encoder = Encoder(tokenizer)
    for row in range(300):
        pieces = ["".join(rng.choices([*PLAIN, " ", "\n", "\U00040000"], k=rng.randint(1, 2))) for _ in range(5)]
        edges, texts, notes = np.cumsum([len(piece.encode()) for piece in pieces]), strings(["".join(pieces)]), Notes()
        spans = Spans(np.zeros(2, np.int64), edges[[0, 2]], edges[[1, 3]])
        theirs = alternating(tokenizer, [{"role": "user", "content": piece} for piece in pieces])["assistant_masks"]
        ids, mask = encoder.encode_with_spans(texts, spans, notes)
        count_misread_spans(texts, spans, ids.with_values(mask), encoder, notes)
        different |= {row} if mask.tolist() != theirs else set()
        counted |= {row} if notes.counts["repaired"][SPAN_EDGE] else set()
    assert 0 < len(counted) < 250
    assert different == (set() if masks_by_overlap() else counted)
