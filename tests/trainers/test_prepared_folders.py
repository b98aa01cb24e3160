"""A prepared folder trains as it was prepared, or is refused with the setting that differs, by every way in."""

import json
from pathlib import Path

import pytest
import trl
import yaml
from datasets import Dataset, concatenate_datasets, load_dataset, load_from_disk
from transformers import TrainingArguments

import arrowfeed
from arrowfeed import DataError, load_data, prepare_dataset
from arrowfeed.cli.main import main
from arrowfeed.engine.load import stream_data
from tests.schema.forms import write_jsonl
from tests.support import fresh_tokenizer, small_tokenizer, tiny_llama
from tests.trainers.trl.both import QUIET, assistant, build, rows_of, with_template

pytestmark = pytest.mark.filterwarnings("ignore:max_length=")
OTHER_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}"
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [assistant("No.")]}
    for row in rows_of("chat_pairs", 8)
]


@pytest.fixture
def save(tmp_path, small):
    def prepared(shape="chat", tokenizer=small, name="ready", kind="sft", **settings):
        rows = Dataset.from_list(rows_of(shape, 12) if isinstance(shape, str) else shape)
        prepare_dataset(rows, tokenizer, kind, **settings).save(tmp_path / name)
        return str(tmp_path / name)

    return prepared


def train(data, tokenizer, **settings):
    """Unlike `build`, it takes a list of paths or entries."""
    given = settings.pop("given", {})
    args = arrowfeed.SFTConfig("unused", **QUIET, **settings)
    return arrowfeed.SFTTrainer(tiny_llama(tokenizer), args, train_dataset=data, processing_class=tokenizer, **given)


def edit_manifest(folder, without=(), **changes):
    file = Path(folder, "arrowfeed.json")
    record = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in record.items() if name not in without}))


def under_enable(folder, tokenizer, **settings):
    arrowfeed.enable()
    try:
        return build(trl, folder, tokenizer, dataset_kwargs={"fast_prepare": True}, **settings)
    finally:
        arrowfeed.disable()


def at_a_url(folder, tokenizer, **settings):
    import fsspec

    fsspec.filesystem("memory").put(folder, url := f"memory://{Path(folder).parent.name}/ready", recursive=True)
    return train([url, url], tokenizer, **settings)


def source_rows():
    return Dataset.from_list(rows_of("chat", 4))


WAYS_IN = {
    "path": train,
    "split": lambda folder, *rest, **own: train(f"{folder}/train", *rest, **own),
    "pattern": lambda folder, *rest, **own: train(f"{folder}/train/*.arrow", *rest, **own),
    "list": lambda folder, *rest, **own: train([folder, folder], *rest, **own),
    "list at a URL": at_a_url,
    "list with a file": lambda folder, *rest, **own: train(
        [write_jsonl(Path(folder).with_name("more.jsonl"), rows_of("chat", 4)), folder], *rest, **own
    ),
    "mixture": lambda folder, *rest, **own: train([{"path": source_rows()}, {"path": folder}], *rest, **own),
    "load_from_disk": lambda folder, *rest, **own: train(load_from_disk(folder)["train"], *rest, **own),
    "load_dataset": lambda folder, *rest, **own: train(
        load_dataset(folder, split="train", cache_dir=Path(folder).with_name("hf")), *rest, **own
    ),
    "filtered": lambda folder, *rest, **own: train(load_data(folder).filter(bool).map(dict), *rest, **own),
    "stream": lambda folder, *rest, **own: train(stream_data(folder, on_bad_row="error"), *rest, max_steps=1, **own),
    "evaluation": lambda folder, *rest, **own: train(source_rows(), *rest, given={"eval_dataset": folder}, **own),
    "predict": lambda folder, *rest, **own: train(source_rows(), *rest, **own).predict(folder),
    "skipped": lambda folder, *rest, **own: train(folder, *rest, dataset_kwargs={"skip_prepare_dataset": True}, **own),
    "left to TRL": lambda folder, *rest, **own: train(folder, *rest, fast_prepare=False, **own),
    "enable": under_enable,
    "prepare_dataset": prepare_dataset,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_other_loss_settings_and_another_template_are_refused(save, small, way):
    folder = save()
    WAYS_IN[way](folder, small)
    with pytest.raises(DataError, match=r"prepared with assistant_only_loss=False, but this run has .*=True"):
        WAYS_IN[way](folder, small, assistant_only_loss=True)
    with pytest.raises(DataError, match="another chat template"):
        WAYS_IN[way](folder, with_template(OTHER_TEMPLATE))


@pytest.mark.parametrize(
    ("shape", "prepared", "asked", "named"),
    [
        ("chat", {"assistant_only_loss": True}, {"last_turn_only": True}, "last_turn_only=False"),
        ("chat", {"assistant_only_loss": True}, {"split_turns": True}, "split_turns='auto'"),
        ("chat", {"last_turn_only": True}, {"assistant_only_loss": True}, "last_turn_only=True"),
        ("chat", {"last_turn_only": True}, {"dataset_kwargs": {"last_turn_only": False}}, "last_turn_only=True"),
        ("text_pairs", {}, {"completion_only_loss": False}, "completion_only_loss=True"),
        ("text_pairs", {"completion_only_loss": False}, {"completion_only_loss": True}, "completion_only_loss=False"),
        ("text_pairs", {}, {"as_chat": True}, "as_chat=False"),
        ("text", {}, {"eos_token": "<|endoftext|>"}, "eos_token='<.im_end.>'"),
    ],
)
def test_the_error_names_the_setting(save, shape, prepared, asked, named):
    with pytest.raises(DataError, match=f"prepared with {named}"):
        train(save(shape, **prepared), small_tokenizer(), **asked)


def test_settings_that_give_the_same_labels_are_accepted(save, small):
    for shape, asked in (("text_pairs", True), ("text", False)):
        folder = save(shape)
        assert train(folder, small, completion_only_loss=asked).train_dataset.to_list() == load_data(folder).to_list()
    assert len(train(folder, with_template(OTHER_TEMPLATE)).train_dataset) == 12  # Plain text owes it nothing.
    assert len(train([{"path": folder}, {"path": source_rows()}], small, assistant_only_loss=True).train_dataset) == 16


def test_an_entry_of_a_mixture_that_turns_a_setting_off_is_refused(save, small):
    entries = [{"path": save(assistant_only_loss=True), "assistant_only_loss": False}, {"path": source_rows()}]
    with pytest.raises(DataError, match="prepared with assistant_only_loss=True"):
        train(entries, small)


def test_a_folder_whose_ids_were_removed_is_source_data(save, small):
    rows = load_data(save()).remove_columns(["input_ids", "labels"])
    assert train(rows, small, assistant_only_loss=True).prepare_reports["train"].share_trained < 1


def test_a_config_at_its_defaults_takes_the_folders_settings_and_evaluation_set(save, small, recwarn):
    long = rows_of("chat", 300)
    folder = save(long, last_turn_only=True, packing=True, max_length=2048, eval_dataset=source_rows())
    args = arrowfeed.SFTConfig("unused", **QUIET)
    trainer = arrowfeed.SFTTrainer(tiny_llama(small), args, train_dataset=folder, processing_class=small)
    assert trainer.train_dataset.to_list() == load_data(f"{folder}/train").to_list()
    assert trainer.eval_dataset.to_list() == load_data(f"{folder}/test").to_list()
    assert (trainer.args.packing, trainer.args.max_length, args.packing, args.max_length) == (True, 2048, False, 1024)
    assert "last_turn_only=True" in str(trainer.prepare_reports["train"])
    assert prepare_dataset(folder, small).dataset.to_list() == trainer.train_dataset.to_list()
    assert not [each for each in recwarn if "prepared with" in str(each.message)]


@pytest.mark.parametrize("config", [None, TrainingArguments])
def test_a_trainer_needs_only_a_model_and_the_folders_name(save, model_folder, monkeypatch, tmp_path, config):
    monkeypatch.chdir(tmp_path)
    folder = save(assistant_only_loss=True, packing=True, max_length=256, eval_dataset=source_rows())
    trainer = arrowfeed.SFTTrainer(model_folder, config and config("out", **QUIET), train_dataset=folder)
    assert (trainer.args.max_length, trainer.train_dataset.to_list()) == (256, load_data(f"{folder}/train").to_list())
    assert trainer.evaluate()["eval_loss"] > 0


def test_the_collator_of_dpo_does_not_cut_what_the_folder_kept(save, small):
    trainer = build(arrowfeed, save(PAIRS, kind="dpo", max_length=4096), small, kind="DPO", given=with_reference(small))
    assert trainer.args.max_length == 4096


def with_reference(tokenizer):
    return {"ref_model": tiny_llama(tokenizer)}


def test_dpo_refuses_another_template(save):
    folder, other = save(PAIRS, kind="dpo"), with_template(OTHER_TEMPLATE)
    with pytest.raises(DataError, match="another chat template"):
        build(arrowfeed, folder, other, kind="DPO", given=with_reference(other))


def test_a_draft_checks_its_own_folders_and_those_for_sft(save, small, model_folder):
    folder = save(kind="draft", max_length=300, eval_dataset=source_rows())
    args = arrowfeed.DraftConfig("unused", draft_vocab_size=50, **QUIET)
    trainer = arrowfeed.DraftTrainer(model_folder, args, folder)
    assert (trainer.args.max_length, len(trainer.eval_dataset)) == (300, 4)
    with pytest.raises(DataError, match="prepared with train_only_last_turn=False"):
        prepare_dataset(folder, small, "draft", train_only_last_turn=True)
    with pytest.raises(DataError, match="has been added since"):
        prepare_dataset(save(assistant_only_loss=True, name="sft"), with_tokens("<a>"), "draft")


def test_an_encoder_takes_the_folders_packing_and_evaluation_set(save):
    tokenizer, texts = fresh_tokenizer("google-bert/bert-base-uncased"), Dataset.from_list(rows_of("text", 4))
    folder = save("text", tokenizer, kind="mlm", max_length=64, packing=True, eval_dataset=texts)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    args = arrowfeed.MLMConfig("unused", **QUIET)
    trainer = arrowfeed.MLMTrainer({"model_type": "bert", **sizes}, args, None, folder, processing_class=tokenizer)
    assert (trainer.args.packing, trainer.args.max_length) == (True, 64)
    assert trainer.evaluate()["eval_loss"] > 0
    tokenizer.add_tokens(["<a>"])
    with pytest.raises(DataError, match="has been added since"):
        prepare_dataset(folder, tokenizer, "mlm")


def test_a_recipe_whose_source_has_changed_its_loss_is_refused(tmp_path, model_folder):
    def run(command, *flags, **own):
        entries = [{"path": str(chats), **own}, {"path": str(texts)}]
        (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"model_name_or_path": model_folder, "datasets": entries}))
        main([command, "--config", str(tmp_path / "mix.yaml"), *map(str, flags)])

    chats, texts = (write_jsonl(tmp_path / f"{shape}.jsonl", rows_of(shape, 8)) for shape in ("chat", "text"))
    run("prepare", "--output_dir", tmp_path / "ready", assistant_only_loss=True)
    run("inspect", "--dataset_name", tmp_path / "ready", assistant_only_loss=True)
    run("inspect", "--dataset_name", tmp_path / "ready", "--assistant_only_loss")
    with pytest.raises(SystemExit, match="assistant_only_loss=True, but this run has assistant_only_loss=False"):
        run("inspect", "--dataset_name", tmp_path / "ready", "--assistant_only_loss", assistant_only_loss=False)
    with pytest.raises(SystemExit, match=r"source 'chat' of .* but this run has last_turn_only=True"):
        run("sft", "--dataset_name", tmp_path / "ready", last_turn_only=True)


def with_tokens(*tokens):
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(list(tokens))
    return tokenizer


@pytest.mark.parametrize(
    ("prepared", "trained", "cause"),
    [
        (["<a>", "<b>"], ["<b>", "<a>"], "was '<a>', and is now '<b>'"),
        (["<a>"], [], "past the vocabulary"),
        ([], ["<a>"], "'<a>' has been added since"),
        (
            ["<a>", "<b>", *map("<{}>".format, range(40))],
            ["<b>", "<a>", *map("<{}>".format, range(40))],
            "other tokens",
        ),
    ],
)
def test_other_added_tokens_are_refused(save, prepared, trained, cause):
    with pytest.raises(DataError, match=f"tokenizer.*{cause}"):
        prepare_dataset(save([{"text": "x <a> y"}], with_tokens(*prepared)), with_tokens(*trained))


def test_a_token_for_padding_may_be_added(save):
    (tokenizer := small_tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    assert len(train(save(), tokenizer).train_dataset) == 12


def test_every_folder_of_a_list_is_checked(save, small):
    first, second = save(), save(tokenizer=with_tokens("<a>"), name="other")
    joined = concatenate_datasets([load_data(first), load_data(second)])
    for data in ([first, second], [{"path": first}, {"path": second}], joined):
        with pytest.raises(DataError, match="other holds the ids of"):
            train(data, small)


def test_ids_past_the_vocabulary_or_the_embeddings_are_refused(save, small):
    folder = save([{"input_ids": [5, len(small) + 7]}])
    for without in ((), ("highest_id", "vocabulary")):
        edit_manifest(folder, without)
        with pytest.raises(DataError, match=f"holds the id {len(small) + 7}, but this tokenizer"):
            train(folder, small)
    larger = with_tokens("<a>")
    with pytest.raises(DataError, match="resize_token_embeddings"):
        build(arrowfeed, save([{"text": "x <a> y"}], larger), larger, model=tiny_llama(small))


def test_folders_of_earlier_releases_are_checked_as_far_as_their_record_allows(save, small):
    edit_manifest(folder := save(), without=["settings", "labels"])
    with pytest.raises(DataError, match="assistant_only_loss=False"):  # Its report shows that all is trained.
        train(folder, small, assistant_only_loss=True)
    edit_manifest(folder := save(last_turn_only=True), ["labels"], settings={"assistant_only_loss": True})
    with pytest.warns(UserWarning, match="does not record whether it was prepared with last_turn_only"):
        train(folder, small, last_turn_only=True)


@pytest.mark.parametrize("packing", [{}, {"packing": True}, {"packing": True, "packing_strategy": "wrapped"}])
@pytest.mark.filterwarnings("ignore:For .* rows")
def test_a_shuffled_folder_has_the_order_of_its_recipe(save, small, packing):
    settings = {"shuffle_dataset": True, "max_length": 200, **packing}
    expected = train(Dataset.from_list(rows_of("chat", 12)), small, **settings).train_dataset.to_list()
    assert train(save(**settings), small, **settings).train_dataset.to_list() == expected


def test_a_mixture_is_read_by_load_dataset_and_evaluated_by_source(small, tmp_path):
    entries = [{"path": write_jsonl(tmp_path / f"{shape}.jsonl", rows_of(shape, 60))} for shape in ("chat", "text")]
    made = prepare_dataset(entries, small, test_split_size=0.2)
    made.save(folder := str(tmp_path / "ready"))
    assert load_dataset(folder, split="train", cache_dir=tmp_path / "hf").to_list() == made.dataset.to_list()
    for alias, rows in made.eval_datasets.items():
        assert load_dataset(folder, alias, split=alias, cache_dir=tmp_path / "hf").to_list() == rows.to_list()
    assert list(train(folder, small).eval_dataset) == ["chat", "text"]
