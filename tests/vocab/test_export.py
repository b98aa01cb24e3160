import json
import math
import runpy

import pytest
from transformers import AutoTokenizer, BertConfig

from arrowfeed import train_tokenizer
from tests.support import ROOT, tiny_llama
from tests.vocab.corpora import ALGORITHMS, PROSE, awkward_texts


def exported(folder, algorithm="bpe", **settings):
    tokenizer = train_tokenizer(PROSE, algorithm, num_merges=70, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_export_is_lossless_and_has_the_same_ids(algorithm, tmp_path):
    ours, theirs = exported(tmp_path, algorithm, special_tokens=["<a tool>", "<日>"])
    texts = [*awkward_texts(2), *PROSE, "a , b <a tool> <日>"]
    rows = theirs(texts).input_ids
    assert len(theirs) == ours.vocab_size
    assert theirs.batch_decode(rows) == [ours.decode(ids) for ids in rows] == texts
    assert theirs.batch_decode(ours.encode_batch(texts)) == texts


def test_bpe_on_bytes_is_exported_exactly(tmp_path):
    ours, theirs = exported(tmp_path, unit="bytes")
    texts = [*awkward_texts(3, 300), *PROSE]
    assert theirs(texts).input_ids == ours.encode_batch(texts)
    assert json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]["type"] == "BPE"


@pytest.mark.parametrize("algorithm", ["bne", "boundless", "superbpe"])
def test_the_other_exports_never_need_more_tokens_than_the_merges(algorithm, tmp_path):
    ours, theirs = exported(tmp_path, algorithm)
    texts = [*awkward_texts(4, 300), *PROSE]
    for text, exact, ids in zip(texts, ours.encode_batch(texts), theirs(texts).input_ids, strict=True):
        assert len(ids) <= len(exact), text
    assert (theirs.tokenize(" of the") == ["ĠofĠthe"]) == (algorithm != "bne")


def test_a_pattern_that_the_format_cannot_hold_warns_and_stays_lossless(tmp_path):
    with pytest.warns(UserWarning, match="will not split words"):
        _, theirs = exported(tmp_path, pre_tokenizer=r"(?|(\w+)|(\s+))")
    assert theirs.batch_decode(theirs(PROSE).input_ids) == PROSE


def test_special_tokens_keep_their_roles(tmp_path):
    _, theirs = exported(tmp_path / "default", special_tokens=["<x>"])
    assert [theirs.pad_token_id, theirs.bos_token_id, theirs.eos_token_id, theirs.mask_token_id] == [0, 1, 2, 3]
    assert sorted(theirs.all_special_ids) == [0, 1, 2, 3, 4]
    ours, theirs = exported(tmp_path / "bert", named_tokens={"sep_token": "[SEP]", "cls_token": "[CLS]"})
    assert theirs("a", "b").input_ids == ours.encode("[CLS]a[SEP]b[SEP]")


@pytest.mark.parametrize("algorithm", ["bpe", "superbpe"])
def test_a_checkpoint_of_any_architecture_loads_the_same_tokenizer(algorithm, tmp_path):
    _, theirs = exported(tmp_path / "tokenizer", algorithm)
    theirs.save_pretrained(tmp_path / "checkpoint")
    BertConfig().save_pretrained(tmp_path / "checkpoint")
    assert AutoTokenizer.from_pretrained(tmp_path / "checkpoint")(PROSE).input_ids == theirs(PROSE).input_ids


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_sft_trainer_takes_the_export(algorithm, tmp_path):
    from datasets import Dataset

    from arrowfeed import SFTConfig, SFTTrainer

    _, theirs = exported(tmp_path / "tokenizer", algorithm)
    args = SFTConfig(tmp_path / "model", max_steps=1, use_cpu=True, bf16=False, save_strategy="no", report_to=[])
    trainer = SFTTrainer(
        tiny_llama(theirs), args, train_dataset=Dataset.from_dict({"text": PROSE}), processing_class=theirs
    )
    assert list(trainer.train_dataset["input_ids"]) == theirs([text + "<|eos|>" for text in PROSE]).input_ids
    assert trainer.train().training_loss > 0


def test_the_example_trains_an_encoder_on_its_new_tokenizer(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path("examples/tokenizer_then_encoder.py")
    assert example["trainer"].model.config.vocab_size == len(AutoTokenizer.from_pretrained("outputs/encoder")) == 600
    assert example["trainer"].evaluate()["eval_loss"] < math.log(600) - 0.3
