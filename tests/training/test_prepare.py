"""`prepare_dataset` gives what the trainers train on, with no model and no trainer."""

import json

import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict, load_from_disk

import arrowfeed
from tests.schema.forms import write_jsonl
from tests.support import fresh_tokenizer, run_python, small_tokenizer, tiny_llama
from tests.trainers.trl.both import QUIET, ours, rows_of
from tests.training.mlm.tiny import plain, table, texts, wordpiece

pytestmark = pytest.mark.filterwarnings("ignore:max_length=")

PAIRS = [{"prompt": f"{number}?", "chosen": " yes", "rejected": " no no"} for number in range(12)]
CASES = {
    "chat": ("SFT", rows_of("chat"), {"assistant_only_loss": True, "packing": True, "max_length": 128}),
    "pairs": ("SFT", rows_of("text_pairs"), {"shuffle_dataset": True, "seed": 3, "eos_token": "<|endoftext|>"}),
    "split": ("SFT", rows_of("chat"), {"split_turns": True}),
    "in kwargs": ("SFT", rows_of("chat"), {"dataset_kwargs": {"last_turn_only": True}}),
    "cloned template": ("SFT", rows_of("chat"), {"chat_template_path": "other"}),
    "template file": ("SFT", rows_of("chat"), {"chat_template_path": "other/chat_template.jinja"}),
    "dpo": ("DPO", PAIRS, {"max_length": 7}),
    "kto": ("KTO", PAIRS, {"per_device_train_batch_size": 5}),
    "reward": ("Reward", PAIRS, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_trainer_finds_the_same_rows_in_the_cache_and_makes_the_same_batches(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = small_tokenizer()
    other.add_special_tokens({"eos_token": "<end>"})
    other.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    other.save_pretrained("other")
    kind, rows, settings = CASES[case]
    with monkeypatch.context() as forbidden:
        for built in (transformers.Trainer, transformers.TrainingArguments, torch.nn.Module):
            forbidden.setattr(built, "__init__", lambda *_, **__: pytest.fail("It was built."))
        made = arrowfeed.prepare_dataset(Dataset.from_list(rows), small_tokenizer(), kind.lower(), **settings)
    assert made.report.check.startswith("same ids") and made.eval_datasets == {}

    tokenizer = small_tokenizer()
    model = tiny_llama(tokenizer, num_labels=1)
    given = {"ref_model": tiny_llama(tokenizer)} if kind in ("DPO", "KTO") else {}
    model = transformers.LlamaForSequenceClassification(model.config) if kind == "Reward" else model
    trainer = ours(rows, tokenizer, kind=kind, model=model, given=given, **settings)
    assert trainer.train_dataset.to_list() == made.dataset.to_list()
    assert trainer.prepare_reports["train"].shards_built == 0
    first = made.dataset.to_list()[:3]
    mine, theirs = made.collator(first), trainer.data_collator(first)
    assert all(torch.equal(torch.as_tensor(mine[name]), torch.as_tensor(theirs[name])) for name in theirs)


@pytest.mark.parametrize("packing", [False, True])
def test_a_plain_loop_sees_each_document_alone(small, packing):
    made = arrowfeed.prepare_dataset(Dataset.from_list(rows_of("text", 6)), small, packing=packing, max_length=256)
    model, batch = tiny_llama(small, initializer_range=0.5), made.collator(list(made.dataset))
    real = (batch["labels"] != -100) | (batch["position_ids"] == 0)
    together = model(**batch).logits[real]
    rows = [torch.tensor(row["input_ids"]).split(row.get("seq_lengths", 256)) for row in made.dataset]
    alone = torch.cat([model(document[None]).logits[0] for row in rows for document in row])
    assert all(any(torch.allclose(logits, other, atol=1e-3) for other in together) for logits in alone[::7])
    assert len(made.dataset) == 6 or packing


def test_drafts_and_mlm_get_the_rows_of_their_trainers(small, model_folder, tmp_path):
    chats = Dataset.from_list(rows_of("chat"))
    made = arrowfeed.prepare_dataset(chats, model_folder, "draft", eval_dataset=chats, max_length=128)
    trainer = arrowfeed.DraftTrainer(
        model_folder, arrowfeed.DraftConfig(tmp_path, max_length=128, **QUIET), chats, chats
    )
    assert made.dataset.to_list() == trainer.train_dataset.to_list()
    assert made.eval_datasets["eval"].to_list() == trainer.eval_dataset.to_list()
    assert "position_ids" in made.collator([made.dataset[0]])

    made = arrowfeed.prepare_dataset(table(texts(9)), wordpiece(), "mlm", max_length=32, max_samples=5)
    assert plain(made.dataset) == plain(
        arrowfeed.StreamingMLMDataset(wordpiece(), 32, dataset=table(texts(5)), seed=42)
    )
    made.save(tmp_path / "mlm")
    assert load_from_disk(tmp_path / "mlm")["train"]["input_ids"][:] == wordpiece()(texts(5)).input_ids


def test_splits_are_found_named_and_saved(small, tmp_path):
    (tmp_path / "set").mkdir()
    train, test = (
        write_jsonl(tmp_path / f"set/{name}.jsonl", rows_of("text", n)) for name, n in [("train", 9), ("test", 4)]
    )
    both = DatasetDict(train=arrowfeed.load_data(train), test=arrowfeed.load_data(test))
    for source, given in ((tmp_path / "set", None), (both, None), ([train], test)):
        made = arrowfeed.prepare_dataset(source, small, eval_dataset=given)
        assert (len(made.dataset), len(made.eval_datasets["eval"]), made.reports["eval"].rows_in) == (9, 4, 4)
    made.save(tmp_path / "ready")
    assert load_from_disk(tmp_path / "ready")["test"].to_list() == made.eval_datasets["eval"].to_list()
    assert json.loads((tmp_path / "ready/arrowfeed.json").read_text())["reports"]["test"]["rows_in"] == 4
    named = arrowfeed.prepare_dataset(train, small, eval_dataset={"math": test, "train": test})
    assert list(named.eval_datasets) == ["math", "eval_train"]


def test_a_saved_folder_is_refused_by_another_trainer_or_tokenizer_and_needs_no_mapping(small, tmp_path):
    sums, mapping = [{"question": "1+1?", "answer": "2"}], {"dataset_columns": "prompt=question,completion=answer"}
    arrowfeed.prepare_dataset(Dataset.from_list(sums), small, packing=True, **mapping).save(tmp_path / "sft")
    assert len(ours(tmp_path / "sft", small, packing=True, **mapping).train_dataset) == 1
    with pytest.raises(arrowfeed.DataError, match="holds the ids of another tokenizer"):
        arrowfeed.prepare_dataset(tmp_path / "sft", fresh_tokenizer("answerdotai/ModernBERT-base"))
    arrowfeed.prepare_dataset(Dataset.from_list(PAIRS), small, "dpo").save(tmp_path / "dpo")
    with pytest.raises(arrowfeed.DataError, match="was prepared for dpo, not reward"):
        arrowfeed.prepare_dataset(tmp_path / "dpo", small, "reward")


def test_mistakes_are_named(small, tmp_path):
    data = Dataset.from_list(rows_of("text", 3))
    with pytest.raises(TypeError, match=r"SFTConfig has no setting 'max_lenght'\. Did you mean max_length"):
        arrowfeed.prepare_dataset(data, small, max_lenght=8)
    with pytest.raises(ValueError, match="`kind` is 'ppo', but must be one of"):
        arrowfeed.prepare_dataset(data, small, "ppo")
    with pytest.raises(TypeError, match="is a list, but must be a Dataset"):
        arrowfeed.prepare_dataset(data.to_list(), small)
    with pytest.raises(arrowfeed.DataError, match="has the column 'image'"):
        arrowfeed.prepare_dataset(data.add_column("image", ["a.png"] * 3), small)
    with pytest.raises(ValueError, match="is a stream"):
        arrowfeed.prepare_dataset(data.to_iterable_dataset(), small).save(tmp_path / "out")


ALONE = """
import torch, accelerate, arrowfeed
from tests.support import small_tokenizer
for kind, file in {"sft": "chat", "dpo": "preferences", "kto": "kto", "reward": "preferences"}.items():
    print(arrowfeed.prepare_dataset(f"examples/data/{file}.jsonl", small_tokenizer(), kind).report.check)
arrowfeed.prepare_dataset("examples/data/text.jsonl", small_tokenizer(), fast_prepare=False)
assert not accelerate.state.PartialState._shared_state
"""


def test_it_leaves_accelerate_for_the_user_to_set_up():
    assert run_python("-c", ALONE).stdout.count("same ids") == 4
