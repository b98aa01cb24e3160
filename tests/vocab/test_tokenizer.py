import json

import pytest

from arrowfeed import DataError, train_tokenizer
from arrowfeed.vocab.tokenizer import MERGES_FILE, TrainedTokenizer
from tests.vocab.corpora import ALGORITHMS, PROSE, awkward_texts


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_decode_inverts_encode_on_any_text(algorithm):
    tokenizer, texts = train_tokenizer(PROSE, algorithm, num_merges=70), awkward_texts(0)
    rows = tokenizer.encode_batch(texts)
    assert [tokenizer.decode(ids) for ids in rows] == texts
    assert [tokenizer.encode(text) for text in texts] == rows


def test_ids_are_the_special_tokens_then_bytes_then_merges():
    tokenizer = train_tokenizer(["ab ab"], num_merges=1, named_tokens={"eos_token": "</s>"}, special_tokens=["</s>>"])
    assert tokenizer.vocab_size == 259
    assert tokenizer.encode("</s>ab</s>></s>c") == [0, 258, 1, 0, 2 + ord("c")]


def test_a_special_token_is_a_boundary_that_no_merge_sees():
    special = r"<|a.b\(日)|>"
    joined = train_tokenizer([special.join(PROSE)], "boundless", num_merges=70, special_tokens=[special])
    assert joined.merges == train_tokenizer(PROSE, "boundless", num_merges=70).merges


def test_bytes_per_token_counts_utf8_bytes():
    tokenizer = train_tokenizer(["é é"], num_merges=1)
    assert tokenizer.bytes_per_token(["éé", "", "a<|eos|>"]) == 12 / 4
    with pytest.raises(DataError, match="every row is empty"):
        tokenizer.bytes_per_token([""])


def test_the_digest_tells_merges_apart_even_when_they_make_the_same_tokens():
    def digest(last):
        return train_tokenizer(["x"], num_merges=3, start_from=[(b"a", b"b"), (b"b", b"c"), last]).digest

    assert digest((b"ab", b"c")) == digest((b"ab", b"c")) != digest((b"a", b"bc"))


def test_bad_ids_and_texts_are_named():
    tokenizer = train_tokenizer(["ab"], num_merges=1)
    with pytest.raises(ValueError, match="-100 is not a token id: they run from 0 to 260"):
        tokenizer.decode([5, -100])
    with pytest.raises(TypeError, match="use encode_batch"):
        tokenizer.encode(["a", "b"])
    assert tokenizer.decode(tokenizer.encode("é")[:1]) == "\ufffd"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_saved_tokenizer_comes_back_exactly(algorithm, tmp_path):
    settings = {"special_tokens": ["<tool>"], "unit": "characters", "pre_tokenizer": r" ?\w+"}
    tokenizer, texts = train_tokenizer(PROSE, algorithm, num_merges=70, **settings), [*awkward_texts(1), "a<tool>"]
    tokenizer.save_pretrained(tmp_path)
    loaded = TrainedTokenizer.from_pretrained(tmp_path)
    assert loaded.merges == tokenizer.merges
    assert loaded.encode_batch(texts) == tokenizer.encode_batch(texts)


def test_a_function_must_be_given_again_on_loading(tmp_path):
    def lines(text):
        return text.splitlines(keepends=True)

    tokenizer = train_tokenizer(PROSE, num_merges=50, pre_tokenizer=lines)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(DataError, match="Pass it again as pre_tokenizer="):
        TrainedTokenizer.from_pretrained(tmp_path)
    assert TrainedTokenizer.from_pretrained(tmp_path, pre_tokenizer=lines).encode(PROSE[0]) == tokenizer.encode(
        PROSE[0]
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: json.dumps(saved)[:50], "Cannot load"),
        (lambda saved: "[]", "Cannot load"),
        (lambda saved: "{}", "it has no 'format_version'"),
        (lambda saved: json.dumps(saved | {"format_version": 2}), "it has format 2, and this release reads 1"),
        (lambda saved: json.dumps(saved | {"merges": saved["merges"][:-1]}), "do not match its digest"),
        (lambda saved: json.dumps(saved | {"merges": ["6162 63"]}), "Merge 0"),
        (lambda saved: json.dumps(saved | {"connected_from": -1}), "connected_from"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, tmp_path):
    with pytest.raises(DataError, match=f"has no {MERGES_FILE}"):
        TrainedTokenizer.from_pretrained(tmp_path)
    train_tokenizer(PROSE, num_merges=5).save_pretrained(tmp_path)
    file = tmp_path / MERGES_FILE
    file.write_text(damage(json.loads(file.read_text())))
    with pytest.raises(DataError, match=message):
        TrainedTokenizer.from_pretrained(tmp_path)
