"""The preference trainers against the installed TRL's."""

import functools
import random

import pytest
import torch
import trl
from transformers import LlamaForSequenceClassification

import arrowfeed
from tests.support import fresh_tokenizer, sentence, tiny_llama
from tests.trainers.trl import both
from tests.trainers.trl.both import assistant, conversation, user

pytestmark = pytest.mark.filterwarnings("ignore:max_length=", "ignore:The `'keep_end'`", "ignore:The data has")

COLUMNS = {
    "DPO": ["prompt_ids", "chosen_ids", "rejected_ids"],
    "KTO": ["prompt_ids", "completion_ids", "label", "KL_completion_ids"],
    "Reward": ["chosen_ids", "rejected_ids"],
}


def trainer(side, kind, data, tokenizer, **settings):
    model, given = tiny_llama(tokenizer), {"ref_model": tiny_llama(tokenizer, seed=1)}
    if kind == "Reward":
        model.config.num_labels, given = 1, {}
        model = LlamaForSequenceClassification(model.config)
    return side(data, tokenizer, kind=kind, model=model, given=given, per_device_train_batch_size=3, **settings)


ours, stock = functools.partial(trainer, both.ours), functools.partial(trainer, both.stock)


def ids(trainer, kind):
    return [[row[name] for name in COLUMNS[kind]] for row in trainer.train_dataset]


def pairs(form, count=20, seed=0):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        prompt, chosen, rejected = sentence(rng) + ":", "Yes " + sentence(rng), "No " + sentence(rng)
        if "chat" in form:
            prompt, chosen, rejected = conversation(rng)[:-1], [assistant(chosen)], [assistant(rejected)]
        if "implicit" in form:
            rows.append({"chosen": prompt + chosen, "rejected": prompt + rejected})
        elif "labelled" in form:
            rows.append({"prompt": prompt, "completion": chosen, "label": rng.random() < 0.5})
        else:
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected, "margin": number / 2})
    return rows


FORMS = ["plain", "chat", "implicit plain", "implicit chat"]
CASES = [(kind, form) for kind in COLUMNS for form in FORMS] + [("KTO", "labelled plain"), ("KTO", "labelled chat")]


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_rows_and_their_order_are_trls(small, kind, form):
    theirs, mine = (side(kind, pairs(form), small, max_length=1024) for side in (stock, ours))
    assert ids(mine, kind) == ids(theirs, kind)
    assert set(mine.prepare_reports["train"].tokenizer) == {"gigatoken"}
    if "margin" in theirs.train_dataset.column_names:
        assert list(mine.train_dataset["margin"]) == list(theirs.train_dataset["margin"])


def test_pairs_are_unpaired_in_trls_order_across_its_batches(small):
    data = [{"prompt": f"{number}?", "chosen": " a", "rejected": " b"} for number in range(1100)]
    assert ids(ours("KTO", data, small), "KTO") == ids(stock("KTO", data, small), "KTO")


@pytest.mark.parametrize("kind", COLUMNS)
def test_training_has_trls_loss_at_every_step(small, kind):
    def losses(side, **settings):
        built = side(kind, pairs("chat", 6), small, max_steps=3, logging_steps=1, learning_rate=0.01, **settings)
        torch.manual_seed(0)
        built.train()
        return [entry["loss"] for entry in built.state.log_history if "loss" in entry]

    expected = losses(stock)
    assert losses(ours, fold_batches=False) == expected
    assert losses(ours) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("mode", "chosen", "rejected"), [("keep_start", "{}a", "{}b"), ("keep_end", " a{}", " b{}")], ids=["start", "end"]
)
def test_a_pair_that_is_identical_after_truncation_is_dropped_and_counted(small, mode, chosen, rejected):
    same = " the same" * 10
    data = [
        {"prompt": "Q", "chosen": chosen.format(same), "rejected": rejected.format(same)},
        {"prompt": "Q", "chosen": " a", "rejected": " b"},
    ]
    mine = ours("DPO", data, small, max_length=8, truncation_mode=mode)
    assert ids(mine, "DPO") == ids(stock("DPO", data[1:], small), "DPO")
    assert mine.prepare_reports["train"].dropped == {"chosen and rejected are the same within max_length": 1}


def test_an_implicit_prompt_is_the_true_common_prefix(small):
    (row,) = ids(ours("DPO", [{"chosen": "Yes ", "rejected": "No"}], small), "DPO")
    assert [small.decode(part) for part in row] == ["", "Yes <|im_end|>", "No<|im_end|>"]


def test_labelled_messages_give_the_ids_of_the_clean_form(small):
    data = [{"messages": [user("Hi"), assistant(text)], "label": text == "Yo"} for text in ("Yo", "No")]
    clean = [{"prompt": row["messages"][:1], "completion": row["messages"][1:], "label": row["label"]} for row in data]
    assert ids(ours("KTO", data, small), "KTO") == ids(stock("KTO", clean, small), "KTO")


def test_an_encoders_reward_rows_end_in_one_eos():
    tokenizer = fresh_tokenizer("FacebookAI/roberta-base")
    (row,) = ids(ours("Reward", [{"chosen": "Yes", "rejected": "No"}], tokenizer), "Reward")
    assert [tokenizer.decode(side) for side in row] == ["<s>Yes</s>", "<s>No</s>"]


def test_tokenized_reward_rows_pass_through(small):
    assert ids(ours("Reward", [{"chosen_ids": [5, 6], "rejected_ids": [7]}], small), "Reward") == [[[5, 6], [7]]]


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_bad_side_takes_its_whole_row_out(small, kind):
    data = [*pairs("plain", 3), {"prompt": "Q", "chosen": " a", "rejected": None, "margin": 0.0}]
    with pytest.raises(arrowfeed.DataError, match="row 3, column 'rejected'"):
        ours(kind, data, small)
    assert ids(ours(kind, data, small, on_bad_row="skip"), kind) == ids(stock(kind, data[:3], small), kind)


def test_unbalanced_labels_get_the_weight_to_set(small):
    data = [{"prompt": "Q", "completion": " a", "label": label} for label in (True, False, False)]
    with pytest.warns(UserWarning, match=r"desirable_weight between 2\.00 and 2\.67"):
        ours("KTO", data, small)


def test_a_trl_that_prepares_differently_is_followed_with_a_warning(small, monkeypatch):
    original = trl.DPOTrainer._prepare_dataset

    @functools.wraps(original)
    def changed(*args, **kwargs):
        return original(*args, **kwargs).map(lambda row: {"chosen_ids": row["chosen_ids"][:-1]})

    monkeypatch.setattr(trl.DPOTrainer, "_prepare_dataset", changed)
    with pytest.warns(UserWarning, match="the chosen_ids differ"):
        mine = trainer(functools.partial(both.build, arrowfeed), "DPO", pairs("chat", 3), small)
    assert ids(mine, "DPO") == ids(stock("DPO", pairs("chat", 3), small), "DPO")


def test_reference_log_probabilities_are_not_reused_under_other_settings(small):
    def reference(side, ld_alpha):
        built = side("DPO", pairs("plain", 3), small, precompute_ref_log_probs=True, ld_alpha=ld_alpha)
        return list(built.train_dataset["ref_rejected_logps"])

    assert [reference(ours, alpha) for alpha in (None, 0.0)] == [reference(stock, alpha) for alpha in (None, 0.0)]


def test_part_of_the_prepared_kto_data_can_be_evaluated(small):
    built = ours("KTO", pairs("labelled plain", 6), small, per_device_eval_batch_size=3)
    assert built.evaluate(built.train_dataset.select(range(3)))["eval_loss"] > 0
