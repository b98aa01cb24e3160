"""The import, the mixin and `enable()`, and what happens where arrowfeed leaves the work to TRL."""

import functools
import json
import re
import threading
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from transformers import LlamaForCausalLM

import arrowfeed
from arrowfeed.tokens import encoder
from tests.support import run_python
from tests.trainers.trl.both import assistant, build, examples, ours, rows_of, stock, user

SHAREGPT = [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}]


@pytest.fixture
def enabled():
    arrowfeed.enable()
    yield
    arrowfeed.disable()


def test_importing_arrowfeed_imports_nothing_heavy():
    loaded = run_python("-c", "import sys, arrowfeed; print(*sys.modules)").stdout.split()
    assert not {"torch", "trl", "numpy", "pyarrow", "datasets"} & set(loaded)


def test_every_public_name_exists():
    assert all(callable(getattr(arrowfeed, name)) for name in arrowfeed.__all__)


def test_the_stub_declares_the_same_names():
    declared = re.findall(r"from (\S+) import (\w+) as", Path(arrowfeed.__file__ + "i").read_text())
    assert set(declared) == {(getattr(arrowfeed, name).__module__, name) for name in arrowfeed.__all__}


def test_the_mixin_keeps_a_subclass_and_its_own_arguments(small):
    class Own(trl.SFTTrainer):
        def __init__(self, *args, flavour, **kwargs):
            super().__init__(*args, **kwargs)
            self.flavour = flavour

    class Fast(arrowfeed.FastPrepareMixin, Own):
        pass

    trainer = ours(rows_of("chat"), small, trainer=Fast, config=trl.SFTConfig, given={"flavour": "mint"})
    assert trainer.flavour == "mint"
    assert examples(trainer.train_dataset) == examples(stock(rows_of("chat"), small).train_dataset)


def test_the_mixin_does_not_bypass_a_subclass_with_its_own_preparation(small):
    class Own(trl.SFTTrainer):
        def _prepare_dataset(self, dataset, *args):
            return super()._prepare_dataset(dataset.select([0]), *args)

    trainer = build(trl, rows_of("text"), small, trainer=type("Fast", (arrowfeed.FastPrepareMixin, Own), {}))
    assert (len(trainer.train_dataset), trainer.prepare_reports["train"].path) == (1, "fast")


def test_the_mixin_after_the_trainer_is_an_error():
    with pytest.raises(TypeError, match="must come before"):
        type("Backwards", (trl.SFTTrainer, arrowfeed.FastPrepareMixin), {})


def test_enable_acts_on_the_flag_alone_until_it_is_undone(small, enabled):
    asking = {"dataset_kwargs": {"fast_prepare": True, "on_too_long": "drop"}, "max_length": 20}
    arrowfeed.enable()
    assert stock(rows_of("text"), small, **asking).prepare_reports["train"].dropped["longer than max_length"] > 0
    assert not hasattr(stock(rows_of("text"), small), "prepare_reports")
    assert ours(rows_of("text"), small).prepare_reports["train"].rows_in == 40
    arrowfeed.disable()
    assert len(stock(rows_of("text"), small, **asking).train_dataset) == 40


def test_fast_prepare_false_is_stock_trl(small, cache_dir):
    trainer = build(arrowfeed, SHAREGPT, small, fast_prepare=False)
    assert examples(trainer.train_dataset) == examples(stock(SHAREGPT, small).train_dataset)
    assert (trainer.prepare_reports["train"].path, cache_dir.exists()) == ("host", False)


def test_a_setting_that_the_host_ignores_is_warned_of(small):
    with pytest.warns(UserWarning, match="ignores on_too_long"):
        build(arrowfeed, rows_of("text"), small, fast_prepare=False, on_too_long="drop")


def test_skipping_preparation_is_reported(small):
    data = [{"input_ids": [5, 6, 7]}]
    trainer = build(arrowfeed, data, small, dataset_kwargs={"skip_prepare_dataset": True})
    assert trainer.train_dataset.to_list() == data
    assert trainer.prepare_reports["train"].reason == "the trainer skipped preparation"


def test_paths_are_loaded(small, tmp_path):
    file = tmp_path / "chat.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows_of("chat")))
    trainer = ours(str(file), small, given={"eval_dataset": {"again": [file, file]}})
    assert examples(trainer.eval_dataset["again"]) == 2 * examples(stock(rows_of("chat"), small).train_dataset)


CHANGES = {
    "the input_ids differ": lambda row: {"input_ids": [7, *row["input_ids"][1:]]},
    "the labels differ": lambda row: {"labels": [*row["labels"][:-1], -100]},
    "adds the columns": lambda row: {"weights": 1.0},
}


@pytest.fixture
def another_trl(monkeypatch):
    def install(change):
        original = trl.SFTTrainer._prepare_dataset

        @functools.wraps(original)
        def changed(*args, **kwargs):
            return original(*args, **kwargs).map(change)

        monkeypatch.setattr(trl.SFTTrainer, "_prepare_dataset", changed)

    return install


@pytest.mark.parametrize("difference", CHANGES)
def test_a_trl_that_prepares_differently_is_followed_with_a_warning(small, another_trl, difference):
    another_trl(CHANGES[difference])
    with pytest.warns(UserWarning, match=difference):
        trainer = build(arrowfeed, rows_of("chat_pairs"), small)
    assert trainer.prepare_reports["train"].reason == "the sample check found a difference"
    assert trainer.train_dataset.to_list() == stock(rows_of("chat_pairs"), small).train_dataset.to_list()


def test_falling_back_keeps_the_repair_of_the_shape(small, another_trl):
    another_trl(CHANGES["the input_ids differ"])
    with pytest.warns(UserWarning, match="differently"):
        trainer = build(arrowfeed, SHAREGPT, small)
    clean = Dataset.from_list([{"messages": [user("Hi"), assistant("Yo")]}])
    assert examples(trainer.train_dataset) == examples(stock(clean, small).train_dataset)


def test_a_mistyped_setting_is_refused():
    with pytest.raises(ValueError, match="`on_too_long` is 'cut', but must be one of"):
        arrowfeed.SFTConfig(use_cpu=True, bf16=False, on_too_long="cut")


def test_with_a_new_cache_the_engine_loads_once_and_before_the_weights_are_there(small, model_folder, monkeypatch):
    loaded, load_engine, load_model = threading.Event(), encoder.engine_for, LlamaForCausalLM.from_pretrained
    events = []

    def engine_for(snapshot):
        events.append("engine")
        loaded.set()
        return load_engine(snapshot)

    def from_pretrained(*args, **kwargs):
        events.append("weights" if loaded.wait(20) else "waited in vain")
        return load_model(*args, **kwargs)

    monkeypatch.setattr(encoder, "engine_for", engine_for)
    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", from_pretrained)
    for _ in ("cold", "warm"):
        encoder._shared_engine.cache_clear()
        ours([{"text": "Hello"}], small, model=model_folder)
    assert events == ["engine", "weights", "weights"]


def test_a_mistyped_key_of_dataset_kwargs_gets_a_warning(small, enabled):
    with pytest.warns(UserWarning, match="'executer', which is not a setting. Did you mean 'executor'") as caught:
        stock([{"text": "Hi"}], small, dataset_kwargs={"fast_prepare": True, "executer": "threads", "mine": 1})
    assert not any("mine" in str(each.message) for each in caught)


def test_trl_checks_plain_pairs_beside_chats_as_what_they_are(small):
    settings = {"assistant_only_loss": True, "completion_only_loss": True}
    pairs = rows_of("text_pairs")
    trainer = ours(rows_of("chat"), small, given={"eval_dataset": Dataset.from_list(pairs)}, **settings)
    assert examples(trainer.eval_dataset) == examples(stock(pairs, small).train_dataset)


def test_beside_a_packed_folder_of_pairs_only_completions_are_evaluated(small, tmp_path):
    pairs = Dataset.from_list(rows_of("text_pairs"))
    arrowfeed.prepare_dataset(pairs, small, packing=True).save(tmp_path / "packed")
    trainer = build(arrowfeed, str(tmp_path / "packed"), small, given={"eval_dataset": pairs}, eval_packing=False)
    assert examples(trainer.eval_dataset) == examples(stock(pairs, small).train_dataset)
