"""The trainers of drafts and encoders, like TRL's, do not train on what `dedup` finds in their evaluation set."""

import pytest
from datasets import Dataset

import arrowfeed
from tests.schema.forms import write_jsonl
from tests.support import fresh_tokenizer
from tests.trainers.trl.both import QUIET, rows_of


@pytest.fixture(params=["Dataset", "path", "dict of paths"])
def as_given(request, tmp_path):
    def given(rows):
        if request.param == "Dataset":
            return Dataset.from_list(rows)
        path = str(write_jsonl(tmp_path / "held.jsonl", rows))
        return path if request.param == "path" else {"held": path}

    return given


def duplicates_in(trainer):
    return sum(source.duplicates for source in trainer.prepare_reports["train"].sources.values())


def test_a_draft(model_folder, as_given):
    rows, args = rows_of("chat", 12), arrowfeed.DraftConfig("unused", draft_vocab_size=50, dedup="exact", **QUIET)
    assert duplicates_in(arrowfeed.DraftTrainer(model_folder, args, Dataset.from_list(rows), as_given(rows[:3]))) == 3


def test_an_encoder(as_given):
    rows = [{"text": f"This is the text with the number {number}."} for number in range(12)]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    trainer = arrowfeed.MLMTrainer(
        {"model_type": "bert", **sizes},
        arrowfeed.MLMConfig("unused", dedup="exact", **QUIET),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=as_given(rows[:3]),
        processing_class=fresh_tokenizer("google-bert/bert-base-uncased"),
    )
    assert duplicates_in(trainer) == 3
