import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from arrowfeed.core.errors import DataError
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Spans
from arrowfeed.tokens import encoder as encoder_module
from arrowfeed.tokens import native
from arrowfeed.tokens.encoder import Encoder, encode
from arrowfeed.tokens.reference import Copy
from arrowfeed.tokens.snapshot import Snapshot
from tests.support import fresh_tokenizer, without_digit_split
from tests.tokens.families import (
    AWKWARD,
    BYTE_LEVEL,
    PLAIN,
    SENTENCEPIECE,
    SPECIAL,
    backend,
    checked_ids,
    checked_masks,
    stand_in,
    strings,
    texts,
    wrapped,
)

REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
]


@pytest.fixture(autouse=True)
def no_shared_engines():
    encoder_module._shared_engine.cache_clear()


def ids_of(encoder, rows):
    return encoder.encode(strings(rows), Notes(), add_special_tokens=True).to_arrow().to_pylist()


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_take_gigatoken_and_give_the_reference_ids_and_masks(name):
    tokenizer = without_digit_split(fresh_tokenizer(name))
    ordinary = texts(1, pieces=[*PLAIN, tokenizer.eos_token or tokenizer.sep_token])
    assert checked_ids(tokenizer, ordinary) == checked_masks(tokenizer, ordinary) == {"gigatoken": 300}
    awkward = texts(2, pieces=[*AWKWARD, *tokenizer.all_special_tokens], most=12)
    checked_ids(tokenizer, awkward)
    checked_masks(tokenizer, awkward)


@pytest.mark.parametrize("family", BYTE_LEVEL + SENTENCEPIECE)
@pytest.mark.parametrize("split_special_tokens", [False, True])
def test_each_family_takes_gigatoken_and_gives_the_reference_ids(family, split_special_tokens):
    tokenizer = stand_in(family, split_special_tokens=split_special_tokens)
    assert checked_ids(tokenizer, texts(1, pieces=[*PLAIN, *SPECIAL, "<think>"])) == {"gigatoken": 300}
    checked_ids(tokenizer, texts(2), add_special_tokens=False)


def test_a_post_processor_that_repeats_the_text_goes_to_the_reference():
    tokenizer = backend("gpt2")
    tokenizer.post_processor = processors.TemplateProcessing("$A <s> $A", special_tokens=[("<s>", 1)])
    assert checked_ids(wrapped(tokenizer), texts(1, 20)) == {"reference: an unusual post-processor": 20}


def test_without_gigatoken_the_reference_does_the_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    tokenizer, rows = stand_in("llama3"), texts(1, 50)
    assert (
        checked_ids(tokenizer, rows) == checked_masks(tokenizer, rows) == {"reference: gigatoken is not installed": 50}
    )


def test_a_python_tokenizer_gives_ids_and_refuses_masks():
    tokenizer = ByT5Tokenizer()
    identity = Encoder(tokenizer).identity
    assert checked_ids(tokenizer, texts(1, 20)) == {"reference: the tokenizer has no Rust backend": 20}
    assert Encoder(tokenizer).identity == identity
    with pytest.raises(DataError, match="ByT5Tokenizer does not say where its tokens lie"):
        Encoder(tokenizer).encode_with_spans(strings(["ab"]), Spans(*np.array([[0], [0], [1]])), Notes())
    tokenizer.add_tokens(["model"])
    assert Encoder(tokenizer).identity != identity


class Shouting(PreTrainedTokenizerFast):
    def _encode_plus(self, text, **options):
        return super()._encode_plus(text.upper() if isinstance(text, str) else [row.upper() for row in text], **options)


def test_a_subclass_with_its_own_encoding_is_called_itself():
    tokenizer = Shouting(tokenizer_object=backend("gpt2"))
    assert checked_ids(tokenizer, texts(1, 20)) == {"reference: the tokenizer has its own encoding code": 20}


def test_a_pipeline_with_a_python_component_is_called_itself():
    class Lowering:
        def normalize(self, text):
            text.lowercase()

    tokenizer, rows = stand_in("gpt2"), texts(1, 20)
    tokenizer.backend_tokenizer.normalizer = normalizers.Normalizer.custom(Lowering())
    expected = {"reference: the pipeline has a Python component": 20}
    assert checked_ids(tokenizer, rows) == checked_masks(tokenizer, rows) == expected
    assert Encoder(tokenizer).identity != Encoder(tokenizer).identity


def test_a_sentencepiece_processor_keeps_its_options():
    model, rows = io.BytesIO(), texts(1, 50)
    corpus = iter(texts(0, pieces=PLAIN))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=corpus, model_writer=model, vocab_size=100, minloglevel=2
    )
    plain, with_bos = (
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue(), add_bos=bos) for bos in (False, True)
    )
    assert encode(with_bos, rows).to_pylist() == with_bos.encode(rows) != plain.encode(rows)
    assert encode(with_bos, rows, add_special_tokens=False).to_pylist() == plain.encode(rows)
    assert ids_of(pickle.loads(pickle.dumps(Encoder(with_bos))), rows) == with_bos.encode(rows)
    assert Encoder(plain).identity == Encoder(plain).identity != Encoder(with_bos).identity


@pytest.mark.parametrize("kind", [PreTrainedTokenizerFast, Shouting])
def test_leftover_truncation_and_padding_are_ignored_and_left_in_place(kind):
    tokenizer, rows = kind(tokenizer_object=backend("llama3"), pad_token="</s>"), texts(1, 50)
    expected = tokenizer(rows).input_ids
    tokenizer(rows, truncation=True, padding="max_length", max_length=4)
    before = tokenizer.backend_tokenizer.to_str()
    assert ids_of(Encoder(tokenizer), rows) == expected
    assert tokenizer.backend_tokenizer.to_str() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["learns"]),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("<think>", lstrip=True, normalized=False)]),
        lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "post_processor", None),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.NFC()),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel()),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer.model, "dropout", 1.0),
    ],
)
def test_a_changed_tokenizer_gets_a_new_identity_and_spares_earlier_encoders(change):
    tokenizer, rows = stand_in("llama3"), texts(1, 100)
    before, expected = Encoder(tokenizer), tokenizer(rows).input_ids
    identity = before.identity
    change(tokenizer)
    assert Encoder(tokenizer).identity != identity
    assert ids_of(before, rows) == expected != tokenizer(rows).input_ids
    checked_ids(tokenizer, rows)


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend.model, "dropout", 1.0),
        lambda backend: backend.train_from_iterator(["another text"], trainers.BpeTrainer(show_progress=False)),
    ],
)
def test_the_reference_shares_the_users_model_only_until_that_changes(change):
    tokenizer, text = stand_in("llama3"), " ".join(texts(1, 20))
    reference, expected = Copy(Snapshot.of(tokenizer)), tokenizer(text).input_ids
    assert list(reference.encode(pa.array([text]), add_special_tokens=True)[0]) == expected and reference._shares_model
    change(tokenizer.backend_tokenizer)
    assert (
        list(reference.encode(pa.array([text]), add_special_tokens=True)[0]) == expected and not reference._shares_model
    )


def test_equal_tokenizers_share_one_engine_that_loads_on_first_use(monkeypatch):
    loads = count_calls(monkeypatch, encoder_module, "engine_for")
    tokenizer = stand_in("qwen2")
    tokenizer(["a"], truncation=True, max_length=4)
    encoders = [Encoder(tokenizer), *(Encoder(stand_in("qwen2")) for _ in range(3))]
    assert len({encoder.identity for encoder in encoders}) == 1
    assert loads == []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Encoder.load, encoders))
    assert len(loads) == 1


@pytest.mark.parametrize("family", ["qwen2", "llama2", "wordpiece", "unigram"])
def test_an_encoder_serves_many_threads_and_survives_pickling(family):
    tokenizer, batches = stand_in(family), [texts(seed, 100) for seed in range(12)]
    encoder, expected = Encoder(tokenizer), [tokenizer(rows).input_ids for rows in batches]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda rows: ids_of(encoder, rows), batches)) == expected
    copy = pickle.loads(pickle.dumps(encoder))
    encoder_module._shared_engine.cache_clear()
    assert copy.identity == encoder.identity
    assert ids_of(copy, batches[0]) == expected[0]


def test_gigatoken_is_renewed_so_that_its_cache_stays_bounded(monkeypatch):
    loads = count_calls(monkeypatch, native, "_load")
    monkeypatch.setattr(native, "BYTES_PER_INSTANCE", 1000)
    tokenizer = stand_in("gpt2")
    for _ in range(5):
        assert checked_ids(tokenizer, ["the model " * 60]) == {"gigatoken": 1}
    assert len(loads) == 3


def test_threads_renew_gigatoken_only_while_it_is_idle(monkeypatch):
    borrowers, start = [], native.Native._start
    monkeypatch.setattr(native.Native, "_start", lambda self: borrowers.append(self._borrowers) or start(self))
    monkeypatch.setattr(native, "BYTES_PER_INSTANCE", 1_000_000)
    tokenizer, batches = stand_in("gpt2"), [[f"the model {seed} " * 60] * 500 for seed in range(24)]
    encoder = Encoder(tokenizer)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda rows: ids_of(encoder, rows), batches))
    assert found == [tokenizer(rows[:1]).input_ids * 500 for rows in batches]
    assert borrowers == [0] * 8


def test_gigatoken_is_renewed_once_the_process_has_grown(monkeypatch):
    loads, tokenizer = count_calls(monkeypatch, native, "_load"), stand_in("gpt2")
    tokenizer.add_tokens(["<grown>"])
    monkeypatch.setattr(native, "GROWTH_PER_INSTANCE", 32 << 20)
    monkeypatch.setattr(native, "GROWTH_PER_THREAD", 32 << 20)
    monkeypatch.setattr(native, "thread_count", lambda: 4)
    held, counts = [], []
    for megabytes in (0, 96, 128, 96, 128):
        held.append(b"x" * (megabytes << 20))
        checked_ids(tokenizer, ["the model"])
        counts.append(len(loads))
    assert counts == [1, 1, 2, 2, 3]


@pytest.mark.parametrize(
    "container",
    [
        list,
        iter,
        pa.array,
        lambda rows: pa.array(rows, pa.string_view()),
        lambda rows: pa.array(rows).dictionary_encode(),
        lambda rows: pa.chunked_array([rows[:7], [], rows[7:]], pa.string()),
        lambda rows: strings([None, *rows, None])[1:-1],
    ],
)
def test_encode_takes_strings_in_any_container(container, monkeypatch):
    monkeypatch.setattr(encoder_module, "_SMALLEST_CHUNK", 100)
    tokenizer, rows = stand_in("llama3"), texts(1, 60)
    result = encode(tokenizer, container(rows))
    assert result.type == pa.list_(pa.int32())
    assert result.to_pylist() == tokenizer(rows).input_ids


@pytest.mark.parametrize("family", ["llama3", "llama2", "wordpiece"])
@pytest.mark.parametrize("rows", [[], [""], ["", "", " "]])
def test_encode_takes_no_texts_and_empty_texts(family, rows):
    tokenizer = backend(family)
    assert encode(tokenizer, rows).to_pylist() == [tokenizer.encode(row).ids for row in rows]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("one text", "not one string"),
        (["a", None], "Row 1 of `texts` is null"),
        (["a", 3], "Row 1 of `texts` has type int"),
        (["a", b"b"], "Row 1 of `texts` has type bytes"),
        (["a", "\ud83d"], "Row 1 of `texts` has half of a surrogate pair"),
        (pa.array([1]), "must hold strings, not int64"),
    ],
)
def test_encode_says_what_is_wrong_with_bad_input(rows, message):
    with pytest.raises(DataError, match=message):
        encode(backend("gpt2"), rows)
