"""What an override of `_prepare_dataset` gets, and what becomes of its result."""

import copy

import pytest
import trl
from datasets import Dataset

import arrowfeed
from tests.trainers.trl.both import build, examples, ours, rows_of, stock

TEXTS = [{"text": f"Number {number} is a secret."} for number in range(40)]
OTHERS = [{"text": f"Another secret is {number}."} for number in range(40)]


def overriding(function, base=arrowfeed.SFTTrainer):
    """`function` gets the trainer, the rows, and a function that calls `super()` with any arguments changed."""

    class Own(base):
        def _prepare_dataset(self, dataset, processing_class, args, packing, formatting_func, dataset_name):
            given = {"processing_class": processing_class, "args": args, "packing": packing}
            given |= {"formatting_func": formatting_func, "dataset_name": dataset_name}
            inherited = super()._prepare_dataset
            return function(self, dataset, lambda rows, **changed: inherited(rows, **given | changed))

    return Own


def marked(trainer, rows, prepare):
    prepared = prepare(rows.map(lambda row: {"text": "Once: " + row["text"].replace("secret", "riddle")}))
    return prepared.map(lambda row: {"input_ids": [*row["input_ids"], 7], "labels": [*row["labels"], 7]})


def mixture():
    sources = [{"path": Dataset.from_list(TEXTS), "alias": "a"}, {"path": Dataset.from_list(OTHERS), "alias": "b"}]
    return tuple(sources)


def test_what_it_does_before_and_after_super_is_done_once_to_every_row_of_every_set(small):
    evaluation = Dataset.from_list(TEXTS[:3])
    settings = {"test_split_size": 0.2, "dedup": "exact", "given": {"eval_dataset": evaluation}}
    trainer = ours(mixture(), small, trainer=overriding(marked), **settings)
    reference = stock(TEXTS + OTHERS, small, trainer=overriding(marked, trl.SFTTrainer))
    assert list(trainer.eval_dataset) == ["a", "b", "test"]
    everything = [
        example for rows in (trainer.train_dataset, *trainer.eval_dataset.values()) for example in examples(rows)
    ]
    assert sorted(everything) == sorted(examples(reference.train_dataset))


def test_it_sees_the_trainer_as_trl_has_set_it_up(small):
    seen = []

    def looking(trainer, rows, prepare):
        seen.append((trainer.padding_free, trainer.completion_only_loss, rows.column_names))
        return prepare(rows)

    ours(rows_of("text_pairs"), small, trainer=overriding(looking), test_split_size=4)
    assert seen == [(False, True, ["prompt", "completion"])]


def shorter(trainer, rows, prepare):
    args = trl.SFTConfig(use_cpu=True, bf16=False, max_length=5)
    return prepare(rows, args=args)


def whole_rows(trainer, rows, prepare):
    trainer.completion_only_loss = False
    return prepare(rows)


def other_end(trainer, rows, prepare):
    tokenizer = copy.deepcopy(trainer._tokenizer)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }};{% endfor %}"
    return prepare(rows, processing_class=tokenizer)


CHANGES = {
    "config": (shorter, "text"),
    "attribute": (whole_rows, "text_pairs"),
    "tokenizer": (other_end, "chat"),
    "formatting": (lambda _, rows, prepare: prepare(rows, formatting_func=lambda row: row["text"].upper()), "text"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_all_that_it_passes_to_super_counts(small, change):
    function, shape = CHANGES[change]
    trainer = ours(rows_of(shape), small, trainer=overriding(function))
    reference = stock(rows_of(shape), small, trainer=overriding(function, trl.SFTTrainer))
    assert examples(trainer.train_dataset) == examples(reference.train_dataset)
    assert examples(trainer.train_dataset) != examples(stock(rows_of(shape), small).train_dataset)


def test_it_can_turn_packing_off(small):
    own = overriding(lambda _, rows, prepare: prepare(rows, packing=False))
    assert len(ours(TEXTS, small, trainer=own, packing=True).train_dataset) == len(TEXTS)


def test_without_super_its_raw_rows_are_prepared(small):
    own = overriding(lambda _, rows, prepare: rows.select(range(10)))
    trainer = ours(mixture(), small, trainer=own)
    assert examples(trainer.train_dataset) == examples(stock(TEXTS[:10] + OTHERS[:10], small).train_dataset)


def test_without_super_its_token_ids_are_trained_as_they_are(small):
    tokens = Dataset.from_dict({"input_ids": [[5] * 30]})
    trainer = build(arrowfeed, TEXTS, small, trainer=overriding(lambda *_: tokens), max_length=8)
    assert trainer.train_dataset is tokens
    assert "does not call super()" in trainer.prepare_reports["train"].reason


def test_two_calls_of_super_are_refused_where_each_would_prepare_other_rows_too(small):
    own = overriding(lambda _, rows, prepare: [prepare(rows.select([0])), prepare(rows)][1])
    assert len(build(arrowfeed, TEXTS, small, trainer=own).train_dataset) == len(TEXTS)
    with pytest.raises(ValueError, match="more than once"):
        build(arrowfeed, mixture(), small, trainer=own)


@pytest.mark.parametrize("way", ["subclass", "behind the mixin", "enable"])
def test_later_data_goes_through_it_once(small, way, request):
    own = overriding(marked, arrowfeed.SFTTrainer if way == "subclass" else trl.SFTTrainer)
    if way == "behind the mixin":
        own = type("Fast", (arrowfeed.FastPrepareMixin, own), {})
    reference = stock(TEXTS, small, trainer=overriding(marked, trl.SFTTrainer))
    if way == "enable":
        arrowfeed.enable()
        request.addfinalizer(arrowfeed.disable)
    trainer = ours(TEXTS, small, trainer=own)
    trainer.model.load_state_dict(reference.model.state_dict())
    later = Dataset.from_list(OTHERS[:4])
    expected = reference.evaluate(later)["eval_loss"]
    assert trainer.evaluate(later)["eval_loss"] == pytest.approx(expected)
    assert trainer.evaluate({"named": later})["eval_named_loss"] == pytest.approx(expected)
    calls = [each._prepare_dataset(later, small, each.args, False, None, "mine") for each in (trainer, reference)]
    assert examples(calls[0]) == examples(calls[1])
    assert trainer.prepare_reports["mine"].path == "fast"


def test_a_class_behind_the_mixin_may_change_what_reaches_trl(small):
    class Own(trl.SFTTrainer):
        def __init__(self, *args, train_dataset, **kwargs):
            super().__init__(*args, train_dataset=train_dataset.select(range(20)), **kwargs)

    constructor = trl.SFTTrainer.__init__
    trainer = ours(TEXTS, small, trainer=type("Fast", (arrowfeed.FastPrepareMixin, Own), {}), test_split_size=5)
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (15, 5)
    assert trl.SFTTrainer.__init__ is constructor


def test_with_trls_own_preparation_it_still_comes_before_rows_are_held_out(small):
    trainer = build(arrowfeed, TEXTS, small, trainer=overriding(marked), fast_prepare=False, test_split_size=5)
    reference = stock(TEXTS, small, trainer=overriding(marked, trl.SFTTrainer))
    everything = examples(trainer.train_dataset) + examples(trainer.eval_dataset)
    assert sorted(everything) == sorted(examples(reference.train_dataset))


@pytest.mark.parametrize("owner", [trl.SFTTrainer, arrowfeed.SFTTrainer])
def test_a_function_that_is_put_in_the_methods_place_is_an_override(small, monkeypatch, owner):
    original = owner._prepare_dataset

    def scrubbing(self, dataset, *args):
        return original(self, dataset.map(lambda row: {"text": row["text"].replace("secret", "riddle")}), *args)

    monkeypatch.setattr(owner, "_prepare_dataset", scrubbing, raising=False)
    trainer = build(arrowfeed, TEXTS, small, test_split_size=5)
    texts = [small.decode(ids) for ids, _ in examples(trainer.train_dataset) + examples(trainer.eval_dataset)]
    assert sum("riddle" in text for text in texts) == len(TEXTS)


def test_an_attribute_that_it_sets_holds_for_evaluation_too(small):
    rows, given = rows_of("text_pairs"), {"eval_dataset": Dataset.from_list(rows_of("text_pairs", seed=1))}
    trainer = ours(rows, small, trainer=overriding(whole_rows), given=given)
    reference = stock(rows, small, trainer=overriding(whole_rows, trl.SFTTrainer), given=given)
    assert examples(trainer.eval_dataset) == examples(reference.eval_dataset)


def test_a_template_that_it_sets_for_one_call_holds_for_those_rows_and_their_held_out_ones(small):
    def by_turns(trainer, rows, prepare):
        usual, mark = small.chat_template, "TRAIN" if len(rows) > 3 else "EVAL"
        small.chat_template = mark + usual
        try:
            return prepare(rows)
        finally:
            small.chat_template = usual

    given = {"eval_dataset": Dataset.from_list(rows_of("chat", 3, seed=1))}
    settings = {"dedup": "exact", "test_split_size": 5, "given": given}
    trainer = ours(rows_of("chat"), small, trainer=overriding(by_turns), **settings)
    sets = {"train": trainer.train_dataset, **trainer.eval_dataset}
    marks = {name: small.decode(rows[0]["input_ids"]).partition("<|")[0] for name, rows in sets.items()}
    assert (marks["train"], marks["data"], marks["test"][:4]) == ("TRAIN", "TRAIN", "EVAL")


def test_other_settings_for_one_source_are_refused(small):
    own = overriding(
        lambda trainer, rows, prepare: (shorter if "Number" in rows[0]["text"] else marked)(trainer, rows, prepare)
    )
    with pytest.raises(ValueError, match="other settings or another chat template for the source 'b'"):
        build(arrowfeed, mixture(), small, trainer=own)


def test_token_ids_that_it_returns_are_held_out_uncut(small):
    tokens = Dataset.from_dict({"input_ids": [[number] * 30 for number in range(20)]})
    trainer = build(arrowfeed, TEXTS, small, trainer=overriding(lambda *_: tokens), max_length=8, test_split_size=4)
    assert sorted([*trainer.train_dataset["input_ids"], *trainer.eval_dataset["input_ids"]]) == list(
        tokens["input_ids"]
    )


def test_a_class_behind_the_mixin_may_evaluate_on_raw_rows_of_its_own(small):
    class Own(trl.SFTTrainer):
        def evaluate(self, eval_dataset=None):
            return super().evaluate(Dataset.from_list(OTHERS[:4]))

    trainer = ours(TEXTS, small, trainer=type("Fast", (arrowfeed.FastPrepareMixin, Own), {}))
    assert trainer.evaluate()["eval_loss"] > 0
    assert trainer.prepare_reports["eval"].rows_out == 4


def test_a_change_to_the_text_of_a_prepared_folder_is_refused_but_a_filter_is_not(small, tmp_path):
    arrowfeed.prepare_dataset(Dataset.from_list(TEXTS), small).save(folder := str(tmp_path / "prepared"))
    with pytest.raises(arrowfeed.DataError, match="their token ids are what is trained"):
        build(arrowfeed, folder, small, trainer=overriding(marked))
    own = overriding(lambda _, rows, prepare: prepare(rows.filter(lambda row: "7" in row["text"])))
    assert len(build(arrowfeed, folder, small, trainer=own).train_dataset) == 4


def test_files_of_several_shapes_reach_it_one_shape_at_a_time(small, tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in {"texts": TEXTS, "chats": rows_of("chat")}.items():
        Dataset.from_list(rows).to_json(tmp_path / "data" / f"{name}.jsonl")
    seen = []
    own = overriding(lambda _, rows, prepare: seen.append(rows.column_names) or prepare(rows.map(lambda row: row)))
    assert len(ours(str(tmp_path / "data"), small, trainer=own).train_dataset) == 80
    assert seen == [["messages"], ["text"]]


def test_a_trainer_that_has_no_such_method_says_that_it_is_not_called(small, model_folder):
    given = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
    with pytest.warns(UserWarning, match="RLOOTrainer has no `_prepare_dataset`"):
        build(
            arrowfeed,
            TEXTS,
            small,
            kind="RLOO",
            trainer=overriding(marked, arrowfeed.RLOOTrainer),
            given=given,
            model=model_folder,
        )
