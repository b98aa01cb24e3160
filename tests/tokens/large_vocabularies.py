"""Exactness with vocabularies of real size. Only `make test-vocabularies` collects this file, which takes minutes."""

import json
import unicodedata
from collections import Counter

import pytest

from arrowfeed.tokens.guards import UNSAFE_FILE
from arrowfeed.tokens.sweep import BESIDE_EACH_CLASS, BESIDE_MARKS, all_code_points
from benchmarks import vocabularies, workloads
from tests.tokens.families import AWKWARD, checked_ids, checked_masks, texts

NEW = "reference: character new to Unicode"
NOT_NFC = "reference: text is not NFC"
IRREGULAR = "reference: token offsets are irregular"
UNSAFE = {
    kind: {point for first, last in json.loads(UNSAFE_FILE.read_text())[kind] for point in range(first, last + 1)}
    for kind in ("regex", "nfc")
}


@pytest.fixture(scope="module", params=vocabularies.STAND_INS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(name):
    return vocabularies.load(name)


def unsafe_for(name):
    return {"qwen": UNSAFE["regex"] | UNSAFE["nfc"], "o200k": UNSAFE["regex"], "gemma": set()}[name]


def path_for_masks(name, row):
    """Both guards are for rows whose tokens' widths do not add up to their length."""
    if name == "qwen" and not unicodedata.is_normalized("NFC", row):
        return NOT_NFC
    return IRREGULAR if name == "gemma" and "▁" in row else "gigatoken"


def check(name, tokenizer, rows):
    """Ids and masks are the reference's, and gigatoken made them for every row that no known guard holds back."""
    unsafe = set(map(chr, unsafe_for(name)))
    for_ids = Counter("gigatoken" if unsafe.isdisjoint(row) else NEW for row in rows)
    for_masks = Counter(path_for_masks(name, row) if unsafe.isdisjoint(row) else NEW for row in rows)
    # In batches, since the reference makes several Python objects for each token.
    batches = [rows[start : start + 2000] for start in range(0, len(rows), 2000)]
    ids = sum((checked_ids(tokenizer, batch) for batch in batches), Counter())
    masks = sum((checked_masks(tokenizer, batch, seed) for seed, batch in enumerate(batches)), Counter())
    assert (ids, masks) == (for_ids, for_masks)
    assert masks["gigatoken"]


def test_a_stand_in_has_its_size_and_its_chat_tokens(name, tokenizer):
    stand_in = vocabularies.STAND_INS[name]
    assert len(tokenizer) == stand_in.size
    for token in f"{stand_in.special} {stand_in.ordinary}".split():
        assert tokenizer.tokenize(token) == [token]


def test_awkward_texts(name, tokenizer):
    check(name, tokenizer, texts(1, 20_000, [*AWKWARD, *tokenizer.get_added_vocab()]))


def test_the_benchmark_chats(name, tokenizer):
    check(name, tokenizer, tokenizer.apply_chat_template(workloads.chat()[:]["messages"], tokenize=False))


def test_every_code_point(name, tokenizer):
    # A row that a guard holds back would take its other code points along, so those that could be stand alone.
    unsafe = unsafe_for(name)
    alone = {ord("▁")} | {
        point
        for point in all_code_points()
        if point in unsafe or not unicodedata.is_normalized("NFC", BESIDE_EACH_CLASS.format(chr(point)))
    }
    others = [point for point in all_code_points() if point not in alone]
    groups = [[point] for point in sorted(alone)] + [others[at : at + 32] for at in range(0, len(others), 32)]
    rows = ["".join(BESIDE_EACH_CLASS.format(chr(point)) for point in group) for group in groups]
    check(name, tokenizer, rows)
    if name == "qwen":
        marked = ["".join(BESIDE_MARKS.format(chr(point)) for point in group) for group in groups]
        assert checked_ids(tokenizer, marked)["gigatoken"] == sum(map(unsafe.isdisjoint, groups))
