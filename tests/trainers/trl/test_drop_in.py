"""Programs that were written for TRL: its quick starts, and configs with fields of the user's own."""

from dataclasses import dataclass, fields

import dill
import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainingArguments

import arrowfeed
from arrowfeed.settings.options import SFTOptions, read_setting, with_settings
from tests.schema.forms import write_jsonl
from tests.trainers.trl.both import QUIET, assistant, build, examples, rows_of, stock, user
from tests.training.folding.test_same_training import trainer_of

KINDS = ("SFT", "DPO", "KTO", "Reward", "GRPO")
# Each has one batch of TRL's default size.
PAIRS = [{"prompt": [user(f"{n}?")], "chosen": [assistant("yes")], "rejected": [assistant("no no")]} for n in range(8)]
ROWS = {
    "SFT": rows_of("chat", 8),
    "DPO": PAIRS,
    "KTO": [{"prompt": f"{n}?", "completion": " yes" * (n + 1), "label": n % 2 == 0} for n in range(8)],
    "Reward": PAIRS,
    "GRPO": [{"prompt": [user("Hi")]}],
}


def longer(completions, **_):
    return [float(len(str(completion))) for completion in completions]


def rewards(kind):
    return {"reward_funcs": longer} if kind == "GRPO" else {}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    """A trainer without a config saves below the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stock_defaults_work(monkeypatch):
    """Without an accelerator, TRL's default config is an error."""
    original = TrainingArguments.__post_init__

    def on_the_cpu(self):
        self.use_cpu = True
        original(self)

    monkeypatch.setattr(TrainingArguments, "__post_init__", on_the_cpu)


def assert_that_a_step_trains(trainer):
    before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
    trainer.args.max_steps = 1
    assert trainer.train().global_step == 1
    assert not all(map(torch.equal, before, trainer.model.parameters()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["import", "mixin"])
def test_a_models_name_and_a_dataset_are_enough_to_train(model_folder, way, kind):
    trainer_type = getattr(arrowfeed, f"{kind}Trainer")
    if way == "mixin":
        trainer_type = type("Mine", (arrowfeed.FastPrepareMixin, getattr(trl, f"{kind}Trainer")), {})
    trainer = trainer_type(model=model_folder, train_dataset=Dataset.from_list(ROWS[kind]), **rewards(kind))
    assert trainer.prepare_reports["train"].path == "fast"
    assert_that_a_step_trains(trainer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("asks", [False, True])
def test_the_quick_start_trains_after_enable(model_folder, stock_defaults_work, request, asks, kind):
    """Only a config can ask for arrowfeed there, so a trainer without one stays TRL's."""
    request.addfinalizer(arrowfeed.disable)
    arrowfeed.enable()
    given = rewards(kind)
    if asks:
        given["args"] = getattr(trl, f"{kind}Config")()
        given["args"].fast_prepare = True
    trainer = getattr(trl, f"{kind}Trainer")(model=model_folder, train_dataset=Dataset.from_list(ROWS[kind]), **given)
    assert trainer.prepare_reports["train"].path == "fast" if asks else not hasattr(trainer, "prepare_reports")
    assert_that_a_step_trains(trainer)


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_config_is_trls(model_folder, stock_defaults_work, kind):
    given = {"train_dataset": Dataset.from_list(ROWS[kind]), **rewards(kind)}
    ours, theirs = (getattr(package, f"{kind}Trainer")(model_folder, **given) for package in (arrowfeed, trl))
    assert (type(ours.args), ours.args.to_dict()) == (type(theirs.args), theirs.args.to_dict())
    if kind == "SFT":
        loaded = [package.SFTTrainer(theirs.model, **given).args.output_dir for package in (arrowfeed, trl)]
        assert loaded == [theirs.args.output_dir] * 2


def test_paths_and_mixtures_need_no_config_either(model_folder, tmp_path):
    chat, text = (str(write_jsonl(tmp_path / f"{shape}.jsonl", rows_of(shape, 8))) for shape in ("chat", "text"))
    assert len(arrowfeed.SFTTrainer(model_folder, None, None, chat).train_dataset) == 8
    trainer = arrowfeed.SFTTrainer(model_folder, train_dataset=[{"path": chat}, {"path": text}], eval_dataset=chat)
    assert len(trainer.train_dataset) == 16
    assert trainer.evaluate()["eval_loss"] > 0


def test_a_subclass_still_makes_its_own_default_config(model_folder):
    class Own(trl.SFTTrainer):
        def __init__(self, model, args=None, **others):
            super().__init__(model, args or trl.SFTConfig("own", max_length=5, **QUIET), **others)

    trainer = type("Mine", (arrowfeed.FastPrepareMixin, Own), {})(
        model_folder, train_dataset=Dataset.from_list(ROWS["SFT"])
    )
    assert trainer.prepare_reports["train"].path == "fast"
    assert set(map(len, trainer.train_dataset["input_ids"])) == {5}


@dataclass
class OwnFields(trl.SFTConfig):
    dedup: bool = True
    executor: str = "slurm"
    test_split_size: float = 0.5
    on_bad_row: str = "log"
    as_chat: str = "never"
    balance_ranks: int = 3
    num_generations: int = 4


class OwnArguments(trl.SFTConfig):
    total_tokens = 10

    def __init__(self, dedup="minhash", **others):
        super().__init__(**others)
        self.dedup = dedup


@pytest.mark.parametrize(("config", "dedup"), [(OwnFields, True), (OwnArguments, "minhash")])
def test_a_users_own_field_is_left_alone_even_if_it_is_named_like_a_setting(small, config, dedup):
    rows = rows_of("chat", 8) * 2
    expected = examples(stock(rows, small).train_dataset)
    trainer = build(arrowfeed, rows, small, config=config, max_steps=1)
    assert trainer.prepare_reports["train"].path == "fast"
    assert examples(trainer.train_dataset) == expected
    assert (trainer.eval_dataset, trainer.args.dedup) == (None, dedup)
    trainer.train()
    assert trainer.state.log_history[-1]["computed_token_share"] < 1


def test_the_setting_of_that_name_is_still_read_from_dataset_kwargs(small):
    trainer = build(arrowfeed, rows_of("chat", 8) * 2, small, config=OwnFields, dataset_kwargs={"dedup": "exact"})
    assert len(trainer.train_dataset) == 8


def test_a_copy_with_other_settings_keeps_the_users_fields():
    config = OwnFields(**QUIET, dataset_kwargs={"split_turns": True})
    own = with_settings(config, {"as_chat": True, "split_turns": False, "assistant_only_loss": True})
    assert (read_setting(own, "as_chat", None), read_setting(own, "split_turns", None)) == (True, False)
    assert (own.as_chat, own.assistant_only_loss) == ("never", True)
    assert (config.dataset_kwargs, config.assistant_only_loss) == ({"split_turns": True}, False)


def test_a_subclass_of_our_config_may_change_a_default(small):
    @dataclass
    class Mine(arrowfeed.SFTConfig):
        dedup: str = "exact"

    assert len(build(arrowfeed, rows_of("chat", 8) * 2, small, config=Mine).train_dataset) == 8


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_of_trls_is_named_like_a_setting(kind):
    ours, theirs = ({item.name for item in fields(each)} for each in (SFTOptions, getattr(trl, f"{kind}Config")))
    assert not ours & theirs


ALPACA = [{"instruction": "Greet me.", "input": "", "output": "Hello"}] * 8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("streamed", [False, True])
def test_rows_that_trl_cannot_read_are_an_error_that_names_fast_prepare(small, model_folder, kind, streamed):
    data = Dataset.from_list(ALPACA).to_iterable_dataset() if streamed else ALPACA
    settings = {"kind": kind, "model": model_folder, "given": rewards(kind), "fast_prepare": False, "max_steps": 1}
    said = (
        r"\(fast_prepare=False\).*cannot read the train dataset.*'instruction'.*looks for '\w+'.*Leave fast_prepare on"
    )
    with pytest.raises(arrowfeed.DataError, match=said):
        build(arrowfeed, data, small, **settings).train()


def test_an_error_of_a_formatting_function_stays_its_own(small):
    with pytest.raises(KeyError, match="mistyped"):
        build(arrowfeed, ALPACA, small, fast_prepare=False, given={"formatting_func": lambda row: row["mistyped"]})


def test_a_trainer_can_be_sent_to_another_process_as_trls_can(small, tmp_path):
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path)
    copy = dill.loads(dill.dumps(trainer))
    assert id(copy.train_dataset) in copy._arrowfeed.prepared
    assert copy.train().training_loss == pytest.approx(trainer.train().training_loss)
