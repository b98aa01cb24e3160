import pytest

from arrowfeed import DataError, train_tokenizer
from tests.support import run_python
from tests.vocab import naive
from tests.vocab.corpora import ALGORITHMS, PROSE


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_vocab_size_counts_every_id(algorithm):
    tokenizer = train_tokenizer(PROSE, algorithm, vocab_size=321, special_tokens=["<x>"])
    assert tokenizer.vocab_size == 321
    assert tokenizer.merges == naive.train(PROSE, algorithm, 321 - 256 - 5)


def test_a_merge_that_makes_an_existing_token_takes_no_id():
    start = [(b"a", b"b"), (b"b", b"c"), (b"ab", b"c"), (b"a", b"bc")]
    tokenizer = train_tokenizer(["xyz"], vocab_size=260, named_tokens={}, start_from=start)
    assert tokenizer.merges == [*start, (b"x", b"y")]


def test_bpe_continued_across_words_is_superbpe(tmp_path):
    first = train_tokenizer(PROSE, num_merges=30, special_tokens=["<x>"])
    first.save_pretrained(tmp_path)
    continued = train_tokenizer(PROSE, "boundless", num_merges=70, start_from=tmp_path)
    assert continued.merges == naive.train(PROSE, "superbpe", 70, disconnected_merges=30)
    earlier = range(first.vocab_size)
    assert [continued.decode([each]) for each in earlier] == [first.decode([each]) for each in earlier]


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("bpe", {"num_merges": 9}, "after 2 merges, 7 short of the goal. Give more text"),
        ("superbpe", {"num_merges": 9}, "Set disconnected_merges to 2 or less"),
        ("bpe", {"num_merges": 1, "n": 3}, "n is ignored"),
        ("bne", {"num_merges": 1, "disconnected_merges": 3}, "disconnected_merges is ignored"),
    ],
)
def test_a_missed_goal_or_an_ignored_setting_warns(algorithm, settings, message):
    with pytest.warns(UserWarning, match=message):
        train_tokenizer(["ab c"], algorithm, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "unigram"}, "one of bpe, bne, boundless, superbpe"),
        ({"num_merges": None}, "either num_merges or vocab_size"),
        ({"vocab_size": 300}, "and not both"),
        ({"num_merges": -1}, "num_merges must be a whole number"),
        ({"num_merges": 2.5}, "num_merges must be a whole number"),
        ({"num_merges": None, "vocab_size": 259}, "counts the 260 that training starts with"),
        ({"algorithm": "bne", "n": 1}, "n must be a whole number, 2 or more"),
        ({"unit": "words"}, "unit must be one of"),
        ({"pre_tokenizer": "("}, "must be a regular expression"),
        ({"pre_tokenizer": str.split}, "join up to the text"),
        ({"unit": str.lower}, "join up to the text"),
        ({"special_tokens": "<x>"}, "must be a list of strings"),
        ({"special_tokens": ["x"]}, "two or more bytes"),
        ({"special_tokens": ["<é>"]}, "Spell it in ASCII"),
        ({"named_tokens": {"pad": "<x>"}}, "must map some of pad_token"),
        ({"on_bad_row": "ignore"}, "must be 'error' or 'skip'"),
        ({"start_from": [("a", "b")]}, "Merge 0"),
        ({"start_from": [(b"a", b"b", b"c")]}, 'Continue with "bne" and n=3'),
        ({"start_from": [(b"a", b"b")], "special_tokens": ["ab"]}, "already make 'ab'"),
    ],
)
def test_a_bad_setting_is_an_error_that_gives_the_rule(settings, message):
    with pytest.raises(ValueError, match=message):
        train_tokenizer(PROSE, **{"num_merges": 5, **settings})


def test_continuing_cannot_change_how_the_existing_merges_apply():
    start = train_tokenizer(PROSE, "boundless", num_merges=30)
    with pytest.raises(ValueError, match="merges across words"):
        train_tokenizer(PROSE, "bpe", num_merges=40, start_from=start)
    with pytest.raises(ValueError, match="another unit"):
        train_tokenizer(PROSE, "boundless", num_merges=40, start_from=start, unit="bytes")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("texts", [[], [""], ["<|eos|>"]])
def test_no_text_is_an_error(algorithm, texts):
    with pytest.raises(DataError, match="no text to train on"):
        train_tokenizer(texts, algorithm, num_merges=5)


def test_progress_is_shown_on_request_and_not_in_a_log(capsys):
    train_tokenizer(PROSE, num_merges=5)
    assert capsys.readouterr().err == ""
    train_tokenizer(PROSE, num_merges=5, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_without_numba_the_name_imports_and_a_call_names_the_extra():
    script = """
import sys
sys.modules["numba"] = None
from arrowfeed import train_tokenizer
print(sorted({"torch", "trl", "datasets"} & set(sys.modules)))
train_tokenizer(["ab"], num_merges=1)
"""
    result = run_python("-c", script, check=False)
    assert result.stdout == "[]\n"
    assert result.stderr.splitlines()[-1].startswith("ImportError: Training a tokenizer")
    assert "pip install 'arrowfeed[vocab]'" in result.stderr
