"""The documented contract of StreamingMLMDataset, argument by argument."""

import inspect
import pickle
from itertools import chain
from types import SimpleNamespace

import pytest
import sentencepiece
import torch

from arrowfeed import DataError, StreamingMLMDataset
from arrowfeed.tokens.encoder import Encoder
from tests.support import fresh_tokenizer
from tests.training.mlm.tiny import BERT, MODERNBERT, hub_tokenizer, plain, rows_of, table, texts, write_parquet


def test_the_positional_arguments_are_those_of_the_contract():
    parameters = inspect.signature(StreamingMLMDataset).parameters.values()
    assert [(item.name, item.default) for item in parameters if item.kind != item.KEYWORD_ONLY][1:] == [
        ("max_length", 512),
        ("mlm_probability", 0.15),
        ("max_samples", 1_000_000),
        ("batch_size", 5000),
        ("num_workers", None),
        ("cache_dir", None),
        ("max_batch_in_memory", None),
        ("parallel_chunksize", 32),
        ("local_parquet_dir", None),
        ("prefer_local_cache", True),
        ("stream_local_parquet", True),
        ("join_temp_data_context_window", 0),
        ("join_temp_data_min_remainder_tokens", 128),
        ("apply_mlm_mask", True),
    ]


@pytest.mark.parametrize("name", [BERT, MODERNBERT])
def test_rows_are_the_tokenizers_own_for_stripped_texts_of_over_ten_characters(name):
    tokenizer = hub_tokenizer(name)
    given = [
        "  Padded with spaces.\n",
        "ten chars!",
        "eleven char",
        "  é é é é é\u3000",
        None,
        "A long text, 日本語. " * 20,
    ]
    dataset = StreamingMLMDataset(tokenizer, 24, dataset=table(given))
    kept = ["Padded with spaces.", "eleven char", given[-1].strip()]
    expected = tokenizer(kept, truncation=True, max_length=24, padding="max_length")
    assert rows_of(dataset) == tokenizer(kept, truncation=True, max_length=24).input_ids
    assert [item["attention_mask"].tolist() for item in dataset] == expected.attention_mask
    assert dataset[0]["input_ids"][-1] == tokenizer.pad_token_id
    assert {name: (values.dtype, values.shape) for name, values in dataset[-1].items()} == dict.fromkeys(
        ("input_ids", "attention_mask", "labels"), (torch.int64, (24,))
    )
    assert dataset.report.dropped == {"no text": 1, "text is under 11 characters": 2}
    assert (dataset.report.rows_cut, dataset.report.tokens_cut) == (1, len(tokenizer(kept[-1]).input_ids) - 24)
    assert not any(engine.startswith("reference") for engine in dataset.report.tokenizer)


def test_stats_and_attributes_describe_the_build(tokenizer, tmp_path):
    folder = write_parquet(tmp_path / "data" / "a.parquet", [*texts(34), "short"]).parent
    dataset = StreamingMLMDataset(tokenizer, 32, 0.2, 100, 10, 3, tmp_path / "own", local_parquet_dir=str(folder))
    assert dataset.get_stats() == {
        "total_examples": 34,
        "completed_batches": 4,
        "total_samples_processed": 35,
        "batch_size": 10,
        "num_workers": 3,
        "cache_dir": str(tmp_path / "own"),
        "data_source": str(folder),
        "prefer_local_cache": True,
        "local_parquet_dir": str(folder),
        "stream_local_parquet": True,
        "join_temp_data_context_window": 0,
        "join_temp_data_min_remainder_tokens": 128,
        "tokenizer_backend": "hf",
    }
    assert (dataset.tokenizer, dataset.max_length, dataset.mlm_probability) == (tokenizer, 32, 0.2)
    assert (dataset.max_samples, dataset.total_examples, len(dataset)) == (100, 34, 34)
    assert len(list((tmp_path / "own").rglob("rows.arrow"))) == 4


def test_max_samples_is_exact_and_stops_the_reading(tokenizer):
    dataset = StreamingMLMDataset(tokenizer, 32, max_samples=10, batch_size=8, dataset=table(texts(100)))
    expected = tokenizer(texts(10)).input_ids
    assert rows_of(dataset) == expected
    assert (dataset.report.rows_in, dataset.report.dropped) == (16, {"beyond max_samples": 6})
    assert dataset.report.tokens_out == sum(map(len, expected))


@pytest.mark.parametrize(
    ("settings", "tasks"),
    [
        ({"num_workers": 1}, [100]),
        ({"num_workers": 1, "max_batch_in_memory": 40}, [20, 40, 40]),
        ({"num_workers": 4, "parallel_chunksize": 1}, [25, 25, 25, 25]),
        ({"num_workers": 4, "parallel_chunksize": 60}, [40, 60]),
    ],
)
def test_work_is_divided_as_asked_and_gives_the_same_rows(tokenizer, monkeypatch, settings, tasks):
    sizes, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda self, texts, *args, **kw: sizes.append(len(texts)) or encode(self, texts, *args, **kw)
    )
    assert (
        rows_of(StreamingMLMDataset(tokenizer, 32, dataset=table(texts(100)), **settings))
        == tokenizer(texts(100)).input_ids
    )
    assert sorted(sizes) == tasks


@pytest.mark.parametrize(("shard", "at_once"), [(1000, 1000), (7, 3), (20, 20), (1, 1)])
def test_joining_keeps_every_token_of_whole_texts_with_a_separator_between(tokenizer, shard, at_once):
    given = ["short", *texts(39, most_words=40)]
    cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
    joined = list(chain(*([sep, *ids] for ids in tokenizer(given[1:], add_special_tokens=False).input_ids)))[1:]
    expected = [[cls, *joined[start : start + 18], sep] for start in range(0, len(joined), 18)]
    rest = len(joined) % 18
    assert rest
    for least, rows in ((rest, expected), (rest + 1, expected[:-1])):
        dataset = StreamingMLMDataset(
            tokenizer,
            8,
            batch_size=shard,
            max_batch_in_memory=at_once,
            join_temp_data_context_window=20,
            join_temp_data_min_remainder_tokens=least,
            dataset=table(given),
        )
        assert rows_of(dataset) == rows
        assert dataset[-1]["labels"].shape == (20,)


def test_packing_keeps_each_document_whole_in_as_few_rows_as_best_fit_decreasing(tokenizer):
    dataset = StreamingMLMDataset(tokenizer, 64, apply_mlm_mask=False, dataset=table(texts(500)), packing=True)
    documents = [
        item["input_ids"][item["document_ids"] == number].tolist()
        for item in dataset
        for number in range(1, item["document_ids"].max() + 1)
    ]
    assert sorted(documents) == sorted(tokenizer(texts(500)).input_ids)
    assert dataset.report.fill == sum(map(len, documents)) / (64 * len(dataset))
    free = []
    for length in sorted(map(len, documents), reverse=True):
        tightest = min((space for space in free if space >= length), default=None)
        free.append(64 - length if tightest is None else free.pop(free.index(tightest)) - length)
    assert len(dataset) == len(free)


def test_a_split_text_loses_no_token(tokenizer):
    given = texts(20, most_words=60)
    rows = rows_of(StreamingMLMDataset(tokenizer, 16, dataset=table(given), split_long_texts=True))
    pieces = [
        ids[at : at + 14]
        for ids in tokenizer(given, add_special_tokens=False).input_ids
        for at in range(0, len(ids), 14)
    ]
    assert rows == [[tokenizer.cls_token_id, *piece, tokenizer.sep_token_id] for piece in pieces]


def test_causal_rows_need_no_mask_token_and_are_their_own_labels():
    gpt2 = fresh_tokenizer("openai-community/gpt2")
    with pytest.raises(ValueError, match="no mask token"):
        StreamingMLMDataset(gpt2, dataset=table(texts(3)))
    [item] = plain(StreamingMLMDataset(gpt2, 32, apply_mlm_mask=False, dataset=table(texts(1))))
    ids = gpt2(texts(1)[0]).input_ids
    assert item["input_ids"] == ids + [gpt2.eos_token_id] * (32 - len(ids))
    assert item["labels"] == ids + [-100] * (32 - len(ids))


def test_sentencepiece_is_taken_as_a_processor_a_path_or_an_object_with_a_path(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(200)),
        model_prefix=str(tmp_path / "pieces"),
        vocab_size=45,
        user_defined_symbols=["[MASK]", "[CLS]", "[SEP]"],
        minloglevel=2,
    )
    path = tmp_path / "pieces.model"
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    mask, cls, sep = processor.piece_to_id(["[MASK]", "[CLS]", "[SEP]"])
    for given in (processor, str(path), SimpleNamespace(model_path=path)):
        dataset = StreamingMLMDataset(given, 80, dataset=table(texts(30)), whole_word_masking=True)
        assert rows_of(dataset) == [[cls, *ids, sep] for ids in processor.encode(texts(30))]
        assert any(mask in item["input_ids"] for item in dataset)
        assert dataset.get_stats()["tokenizer_backend"] == "spm"


def test_a_pickle_holds_paths_and_not_rows(tokenizer):
    dataset = StreamingMLMDataset(tokenizer, 32, dataset=table(texts(5000)))
    dataset.set_epoch(3)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < dataset.report.tokens_out
    assert plain([pickle.loads(pickled)[4321]]) == plain([dataset[4321]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mlm_probability": 15}, "mlm_probability is 15"),
        ({"max_length": 2}, "max_length is 2"),
        ({"max_samples": 0}, "max_samples is 0"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"join_temp_data_context_window": 16, "packing": True}, "turn off packing"),
        ({"on_bad_row": "ignore"}, "on_bad_row"),
        ({"dataset": None}, "Say which texts"),
        ({"dataset": iter(["a text that is read once"])}, "more than once"),
    ],
)
def test_bad_settings_are_named(tokenizer, settings, message):
    with pytest.raises(ValueError, match=message):
        StreamingMLMDataset(tokenizer, **{"dataset": table(texts(3))} | settings)


def test_a_source_without_usable_texts_says_why(tokenizer):
    with pytest.raises(DataError, match=r"gives no rows\. Dropped 2: text is under 11 characters"):
        StreamingMLMDataset(tokenizer, dataset=table(["a", "b"]), packing=True)
