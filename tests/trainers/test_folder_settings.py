"""A prepared folder is compared by what applied to each source, and gives way only to settings that were written."""

import copy
import dataclasses
import json
from pathlib import Path

import pytest
import trl
import yaml
from datasets import Dataset, load_dataset

import arrowfeed
from arrowfeed import DataError, load_data, prepare_dataset
from arrowfeed.cli.main import main
from tests.schema.forms import write_jsonl
from tests.support import fresh_tokenizer, tiny_llama
from tests.trainers.test_prepared_folders import OTHER_TEMPLATE, PAIRS, edit_manifest, train
from tests.trainers.trl.both import QUIET, rows_of, with_template

pytestmark = pytest.mark.filterwarnings("ignore:max_length=", "ignore:For .* rows")
ASSISTANT, LAST = {"assistant_only_loss": True}, {"last_turn_only": True}


@pytest.fixture
def save(tmp_path, small):
    def prepared(data, name="ready", **settings):
        prepare_dataset(data, small, **settings).save(tmp_path / name)
        return str(tmp_path / name)

    return prepared


@pytest.fixture
def long_folder(save):
    return save(Dataset.from_list([{"text": "a b " * 800}] * 2), max_length=4096)


def entry(shape, **settings):
    return {"path": Dataset.from_list(rows_of(shape, 12)), "alias": shape, **settings}


def longest(rows):
    return max(map(len, rows["input_ids"]))


def trained_with(args, folder, tokenizer):
    return arrowfeed.SFTTrainer(tiny_llama(tokenizer), args, train_dataset=folder, processing_class=tokenizer)


@pytest.mark.parametrize("beside", [(), ("text",)])
@pytest.mark.parametrize(
    ("shape", "top", "own", "right", "wrong"),
    [
        ("chat", {}, ASSISTANT, ASSISTANT, {"assistant_only_loss": False}),
        ("chat", ASSISTANT, {"assistant_only_loss": False}, {"assistant_only_loss": False}, ASSISTANT),
        ("chat", ASSISTANT, LAST, LAST, ASSISTANT),
        ("text_pairs", {}, *[{"completion_only_loss": False}] * 2, {"completion_only_loss": True}),
        ("text_pairs", {"as_chat": True}, {"as_chat": False}, {}, {"as_chat": True}),
        ("text_pairs", {}, {"as_chat": True}, {"as_chat": True}, LAST),
    ],
)
def test_a_source_is_compared_by_the_settings_that_applied_to_it(save, small, beside, shape, top, own, right, wrong):
    folder = save([entry(shape, **own), *(entry(other, as_chat=False) for other in beside)], **top)
    for settings in ({}, right):
        assert train(folder, small, **settings).train_dataset.to_list() == load_data(folder).to_list()
    with pytest.raises(DataError, match=f"source '{shape}' of .* was prepared with"):
        train(folder, small, **wrong)


def test_sources_with_different_losses_train_as_they_are_and_are_named(save, small):
    folder = save([entry("chat", **LAST), entry("chat") | {"alias": "more"}], **ASSISTANT)
    reason = train(folder, small).prepare_reports["train"].reason
    assert "last_turn_only=True and assistant_only_loss=True for chat, assistant_only_loss=True for more" in reason
    for settings, alias in ((ASSISTANT, "chat"), (LAST, "more")):
        with pytest.raises(DataError, match=f"source '{alias}'"):
            train(folder, small, **settings)


def test_an_evaluation_set_is_compared_by_its_own_settings(save, small):
    folder = save([entry("chat", **ASSISTANT)], eval_dataset=entry("chat")["path"])
    assert len(train(folder, small).eval_dataset) == len(train(f"{folder}/train", small, **ASSISTANT).train_dataset)
    with pytest.raises(DataError, match="assistant_only_loss=False"):
        train(folder, small, **ASSISTANT)


@pytest.mark.parametrize("beside", [(), ("text",)])
def test_a_folder_that_is_saved_again_keeps_its_loss_and_its_template(save, small, beside):
    def saved_twice(**settings):
        first = save([entry("chat")], "first", **settings)
        return {"path": save([{"path": first}, *map(entry, beside)], "second", max_length=90)}

    sources = train([saved_twice(**ASSISTANT), entry("chat")], small, **ASSISTANT).prepare_reports["train"].sources
    assert 0 < sources["second"].trained_tokens < sources["second"].tokens
    with pytest.raises(DataError, match="prepared with assistant_only_loss=False"):
        train([again := saved_twice(), entry("chat")], small, **ASSISTANT)
    with pytest.raises(DataError, match="another chat template"):
        train(again["path"], with_template(OTHER_TEMPLATE))


def test_the_config_that_an_earlier_release_recorded_for_a_mixture_is_not_taken_for_its_sources(save, small):
    folder = save([entry("chat", **ASSISTANT), entry("text")])
    edit_manifest(folder, ["labels"], settings={"assistant_only_loss": False})
    with pytest.warns(UserWarning, match="does not record whether it was prepared with assistant_only_loss"):
        train(folder, small, **ASSISTANT)


def test_a_default_length_that_was_written_cuts_the_rows(long_folder, small, model_folder, tmp_path):
    assigned = arrowfeed.SFTConfig("unused", **QUIET)
    assert longest(trained_with(assigned, long_folder, small).train_dataset) > 1024
    assigned.max_length = 1024
    for args in (arrowfeed.SFTConfig("unused", max_length=1024, **QUIET), assigned, copy.deepcopy(assigned)):
        assert longest(trained_with(args, long_folder, small).train_dataset) == 1024
    assert longest(prepare_dataset(long_folder, small, max_length=1024).dataset) == 1024
    (recipe := tmp_path / "recipe.yaml").write_text("max_length: 1024")
    for flags in ([], ["--max_length", "1024"], ["--max-length=1024"], ["--config", str(recipe)]):
        places = [f"--dataset_name={long_folder}", f"--output_dir={tmp_path / 'again'}"]
        main(["prepare", f"--model_name_or_path={model_folder}", *places, *flags])
        assert (longest(load_data(tmp_path / "again")) == 1024) == bool(flags)


def configs_that_cannot_tell():
    parser = trl.TrlParser([arrowfeed.SFTConfig])
    parser.set_defaults(**QUIET)
    yield parser.parse_args_into_dataclasses(["--output_dir=unused"])[0]
    yield dataclasses.replace(arrowfeed.SFTConfig("unused", **QUIET), seed=1)
    yield trl.SFTConfig("unused", **QUIET)


def test_a_config_that_cannot_tell_keeps_its_length_and_warns(long_folder, small):
    for args in configs_that_cannot_tell():
        with pytest.warns(UserWarning, match="prepared with max_length=4096, but the config has 1024, which applies"):
            assert longest(trained_with(args, long_folder, small).train_dataset) == 1024


def test_a_loss_that_was_written_off_is_refused_and_a_config_that_cannot_tell_is_warned(save, small):
    folder = save([entry("chat")], **ASSISTANT)
    for way in (train, prepare_dataset):
        with pytest.raises(DataError, match="assistant_only_loss=True, but this run has assistant_only_loss=False"):
            way(folder, small, assistant_only_loss=False)
    train(folder, small, assistant_only_loss=False, dataset_kwargs={"skip_prepare_dataset": True})
    for args in configs_that_cannot_tell():
        with pytest.warns(UserWarning, match="prepared with assistant_only_loss=True, which the config does not have"):
            trained_with(args, folder, small)


def test_packing_that_was_written_off_gets_a_warning(save, small):
    with pytest.warns(UserWarning, match="packing=True, which cannot be undone"):
        assert train(save([entry("text")], packing=True), small, packing=False).args.packing


def test_what_a_folder_has_lost_stays_in_the_report_and_a_higher_limit_is_warned_of(save, small):
    rows = Dataset.from_list([{"text": "a b " * count} for count in (5, 20, 100)])
    folder = save(rows, max_length=64)
    with pytest.warns(UserWarning, match="max_length=64, and max_length=512 cannot bring back"):
        reports = {length: train(folder, small, max_length=length).prepare_reports["train"] for length in (512, 32)}
    for length, report in reports.items():
        direct = prepare_dataset(rows, small, max_length=min(length, 64)).report
        assert "prepared earlier" in str(report)
        for line in ("cut", "rows", "tokens"):
            assert report.lines()[line] == direct.lines()[line]


@pytest.mark.parametrize("shapes", [("chat", "text"), ("chat",)])
def test_a_command_evaluates_the_rows_that_a_folder_holds_out(tmp_path, model_folder, shapes):
    def losses(*flags):
        main(["sft", *model, "--max_steps=1", "--learning_rate=0", f"--output_dir={tmp_path / 'out'}", *flags])
        results = json.loads((file := Path(tmp_path, "out", "eval_results.json")).read_text())
        file.unlink()
        return {name: value for name, value in results.items() if name.endswith("loss")}

    entries = [{"path": str(write_jsonl(tmp_path / f"{shape}.jsonl", rows_of(shape, 20)))} for shape in shapes]
    entries[0] |= LAST
    recipe = tmp_path / "mix.yaml"
    recipe.write_text(yaml.safe_dump({"datasets": entries, "test_split_size": 4} | ASSISTANT))
    model, folder = [f"--model_name_or_path={model_folder}"], tmp_path / "ready"
    main(["prepare", *model, f"--config={recipe}", f"--output_dir={folder}"])
    expected = pytest.approx(losses(f"--config={recipe}"))
    assert losses(f"--dataset_name={folder}") == expected
    assert losses(f"--config={recipe}", f"--dataset_name={folder}") == expected


def test_the_command_for_an_encoder_evaluates_them_too(tmp_path):
    fresh_tokenizer("google-bert/bert-base-uncased").save_pretrained(tokenizer := tmp_path / "tokenizer")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = [f"--tokenizer_name_or_path={tokenizer}", f"--model_config={json.dumps({'model_type': 'bert'} | sizes)}"]
    texts, folder = write_jsonl(tmp_path / "text.jsonl", rows_of("text", 20)), tmp_path / "ready"
    held_out = [f"--dataset_name={texts}", "--test_split_size=4"]
    main(["prepare", "--format=mlm", *model, *held_out, f"--output_dir={folder}"])
    main(["mlm", *model, f"--dataset_name={folder}", "--max_steps=1", f"--output_dir={tmp_path / 'out'}"])
    assert json.loads((tmp_path / "out/eval_results.json").read_text())["eval_loss"] > 0


def test_a_copy_by_load_dataset_is_taken_as_prepared_like_the_folder(save, small, tmp_path):
    folder = save(Dataset.from_list(PAIRS), kind="dpo")
    prepared = prepare_dataset(load_dataset(folder, split="train", cache_dir=tmp_path / "hf"), small, "dpo")
    assert (prepared.dataset.to_list(), prepared.report.reason) == (load_data(folder).to_list(), "prepared earlier")
