"""A sample of a draft's data is compared with SpecForge's parser, or with the tokenizer."""

from dataclasses import replace

import pytest
from datasets import Dataset

from arrowfeed import DataError, build_eagle3_dataset, prepare_dataset
from arrowfeed.hosts import specforge
from arrowfeed.hosts.compat import RULES
from arrowfeed.tokens.encoder import Encoder
from tests.training.eagle3.chats import dataset_of, random_chats, rows_of, specforges, tokenizer_with, turns


def other_ids(ids, mask):
    return replace(ids, values=ids.values ^ 1), mask


def end_untrained(ids, mask):
    return ids, mask & (ids.values != ids.values[mask][-2])


@pytest.fixture(params=[other_ids, end_untrained])
def fault(request, monkeypatch):
    encode = Encoder.encode_with_spans
    monkeypatch.setattr(Encoder, "encode_with_spans", lambda *given: request.param(*encode(*given)))


@pytest.fixture
def check_of(monkeypatch, tmp_path):
    def check(dataset, tokenizer, name=None, **options):
        reports = []
        monkeypatch.setattr(specforge, "_tell", reports.append)
        build_eagle3_dataset(dataset, tokenizer, name, cache_dir=str(tmp_path), **options)
        return reports[0].check

    return check


def test_the_report_says_what_was_compared(small, check_of):
    dataset, marked = dataset_of(random_chats(3)), tokenizer_with("qwen3_training")
    assert check_of(dataset, small, "qwen") == "same ids and masks as SpecForge on a sample of 3"
    assert check_of(dataset, small) == "same ids as the tokenizer on a sample of 3"
    assert check_of(dataset, marked).endswith("as the tokenizer on a sample of 3")
    texts = Dataset.from_dict({"text": [small.apply_chat_template(turns("A", "B"), tokenize=False)]})
    assert check_of(texts, small, is_preformatted=True) == "same ids as the tokenizer on a sample of 1"


def test_what_differs_on_purpose_is_not_compared(smollm, check_of):
    chats = [turns("Hi", "\n\n    x = 1"), turns("Say <|im_end|>", "No"), turns("A", None), []]
    assert check_of(dataset_of(chats), smollm, "qwen") == "same ids and masks as SpecForge on a sample of 1"
    weighted = [[each | {"weight": int(each["content"] != "B")} for each in turns("A", "B", "C", "D")]]
    assert check_of(dataset_of(weighted), smollm, "qwen") == "same ids as SpecForge on a sample of 1"


def test_the_check_leaves_the_tokenizer_as_it_was(check_of):
    tokenizer = tokenizer_with("qwen2_5")
    tokenizer.pad_token, tokenizer.unk_token = None, tokenizer.eos_token
    assert check_of(dataset_of(random_chats(2)), tokenizer, "qwen").startswith("same")
    assert (tokenizer.pad_token, tokenizer.backend_tokenizer.truncation) == (None, None)


@pytest.mark.usefixtures("fault")
def test_after_a_difference_the_builder_gives_specforges_rows(small, tmp_path):
    dataset = dataset_of(random_chats(8))
    with pytest.warns(UserWarning, match="prepare a sample differently"):
        ours = build_eagle3_dataset(dataset, small, "qwen", cache_dir=str(tmp_path))
    assert rows_of(ours) == rows_of(specforges(dataset, small, "qwen"))


@pytest.mark.usefixtures("fault")
@pytest.mark.parametrize("streamed", [False, True])
def test_after_a_difference_the_route_gives_specforges_rows(small, tmp_path, streamed):
    dataset = dataset_of(random_chats(8))
    source = dataset.to_iterable_dataset() if streamed else dataset
    with pytest.warns(UserWarning, match="prepare a sample of the train dataset differently"):
        prepared = prepare_dataset(
            source, small, "draft", chat_template="qwen", packing=False, prepare_cache_dir=str(tmp_path)
        )
    ours = prepared.dataset
    theirs = rows_of(specforges(dataset, small, "qwen"))
    assert sorted((list(row["input_ids"]), list(row["loss_mask"])) for row in ours) == sorted(
        (row["input_ids"][0], row["loss_mask"][0]) for row in theirs
    )


@pytest.mark.usefixtures("fault")
def test_a_difference_from_the_tokenizer_is_an_error(tmp_path):
    if RULES.masks_by_end_characters:
        pytest.skip("this release of transformers has masks that cannot be compared")
    with pytest.raises(DataError, match="arrowfeed and the tokenizer prepare a sample"):
        build_eagle3_dataset(dataset_of(random_chats(3)), tokenizer_with("qwen3_training"), cache_dir=str(tmp_path))


def test_specforges_parser_is_given_no_answer_of_weight_zero():
    chats = [[each | {"weight": int(each["content"] != "B")} for each in turns("A", text, "C", "D")] for text in "BE"]
    with pytest.warns(UserWarning, match="1 bad rows were left out.*SpecForge's parser would train on it"):
        assert len(build_eagle3_dataset(dataset_of(chats), tokenizer_with("glm5_2", "<|user|>"), "glm-5.2")) == 1
