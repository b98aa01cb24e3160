"""Distillation logs the losses and gets the gradients of stock TRL, on folded batches and from any source."""

import peft
import pytest
import trl
from datasets import Dataset

import arrowfeed
from tests.trainers.trl import generating
from tests.trainers.trl.generating import assert_as_in_trl, build, mixture, rows_in_last_pass, saved, sharegpt_file
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import assert_same_outcome, outcome, rows_for

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded")

KIND = "Distillation"


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_it_trains_as_trl(small, tmp_path, family):
    assert assert_as_in_trl(KIND, small, tmp_path, family=family).prepare_reports["train"].folding == "on"


def test_from_a_shape_that_trl_cannot_read(small, tmp_path):
    assert_as_in_trl(KIND, small, tmp_path, data=sharegpt_file(tmp_path / "chats.jsonl", rows_for(KIND)))


def test_from_a_mixture(small, tmp_path):
    assert_as_in_trl(KIND, small, tmp_path, data=mixture(tmp_path, KIND))


def test_through_the_command(small, tmp_path):
    teacher = saved(tmp_path / "teacher", small, seed=1)
    flags = ["--teacher_model_name_or_path", teacher]
    generating.assert_the_command_trains_as_trl("distill", KIND, small, tmp_path, flags, {"teacher_model": teacher})


def test_through_enable(small, tmp_path, request):
    stock = outcome(build(trl, KIND, small, tmp_path))
    request.addfinalizer(arrowfeed.disable)
    arrowfeed.enable()
    names = {"DistillationTrainer": trl.DistillationTrainer, "DistillationConfig": arrowfeed.DistillationConfig}
    assert_same_outcome(outcome(build(type("Package", (), names), KIND, small, tmp_path)), stock)


def test_through_a_resume(small, tmp_path):
    generating.assert_a_resumed_run_goes_on_as_in_trl(KIND, small, tmp_path)


def test_on_two_ranks_also_with_a_teacher_that_one_of_them_skips(tmp_path):
    assert "with_a_teacher_that_one_rank_skips" in generating.assert_two_ranks_train_as_trl(KIND, tmp_path)[0]


def test_the_student_and_the_teacher_are_both_folded_in_evaluation(small, tmp_path):
    teacher = tiny("mistral", seed=1)
    trainer = build(arrowfeed, KIND, small, tmp_path, given={"teacher_model": teacher})
    rows = [rows_in_last_pass(model) for model in (trainer.model, teacher)]
    loss = trainer.evaluate()["eval_loss"]
    assert rows == [[1], [1]]
    stock = build(trl, KIND, small, tmp_path, given={"teacher_model": tiny("mistral", seed=1)})
    assert loss == pytest.approx(stock.evaluate()["eval_loss"], abs=1e-4)


def test_each_row_gets_its_own_teacher_also_if_two_names_share_one(small, tmp_path):
    def given():
        shared = tiny(seed=1)
        teachers = {"first": shared, "second": shared, "third": tiny("qwen3", seed=2)}
        rows = [row | {"teacher_id": list(teachers)[number % 3]} for number, row in enumerate(rows_for(KIND))]
        return {"teacher_model": teachers, "train_dataset": Dataset.from_list(rows)}

    chats = [{"messages": row["prompt"], "teacher_id": row["teacher_id"]} for row in given()["train_dataset"]]
    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    assert_as_in_trl(KIND, small, tmp_path, data=Dataset.from_list(chats), given=given, **settings)


def test_lora_with_gradient_checkpointing(small, tmp_path):
    def lora():
        return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])}

    assert_as_in_trl(KIND, small, tmp_path, given=lora, gradient_checkpointing=True)


def test_a_student_with_dropout_is_folded_like_its_teacher(small, tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    trainer = build(arrowfeed, KIND, small, tmp_path, given={"peft_config": lora})
    student, teacher = rows_in_last_pass(trainer.model), rows_in_last_pass(trainer.teacher_models[None])
    trainer.train()
    assert (student, teacher) == ([1], [1])
    assert trainer.prepare_reports["train"].folding == "on"


def test_a_teacher_that_cannot_be_folded_is_named(small, tmp_path):
    def given():
        return {
            "teacher_model": tiny(
                "recurrent_gemma", seed=1, num_hidden_layers=3, lru_width=32, attn_implementation="eager"
            )
        }

    trainer = assert_as_in_trl(KIND, small, tmp_path, given=given, folded=False)
    assert trainer.prepare_reports["train"].folding.startswith("off, because the teacher has recurrent")
    with pytest.raises(ValueError, match="fold_batches is True, but the teacher has recurrent"):
        build(arrowfeed, KIND, small, tmp_path, given=given(), fold_batches=True)
