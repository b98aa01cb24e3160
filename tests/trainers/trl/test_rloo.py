"""RLOO logs the losses and gets the gradients of stock TRL, on folded batches and from any source."""

import peft
import pytest
import trl

import arrowfeed
from tests.trainers.trl import generating
from tests.trainers.trl.generating import assert_as_in_trl, build, mixture, rows_in_last_pass, saved, sharegpt_file
from tests.training.folding.test_same_training import (
    assert_same_outcome,
    by_length,
    outcome,
    prompts_in_each_micro_batch,
    rows_for,
)

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded")

GROUPS = {"num_generations": 4, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_it_trains_as_trl(small, tmp_path, family):
    assert assert_as_in_trl("RLOO", small, tmp_path, family=family).prepare_reports["train"].folding == "on"


def test_from_a_shape_that_trl_cannot_read(small, tmp_path):
    assert_as_in_trl("RLOO", small, tmp_path, data=sharegpt_file(tmp_path / "chats.jsonl", rows_for("RLOO")))


def test_from_a_mixture(small, tmp_path):
    assert_as_in_trl("RLOO", small, tmp_path, data=mixture(tmp_path, "RLOO"))


def test_through_the_command(small, tmp_path):
    flags = ["--reward_funcs", f"{by_length.__module__}.by_length"]
    generating.assert_the_command_trains_as_trl("rloo", "RLOO", small, tmp_path, flags, {})


def test_through_enable(small, tmp_path, request):
    stock = outcome(build(trl, "RLOO", small, tmp_path))
    request.addfinalizer(arrowfeed.disable)
    arrowfeed.enable()
    package = type("Package", (), {"RLOOTrainer": trl.RLOOTrainer, "RLOOConfig": arrowfeed.RLOOConfig})
    assert_same_outcome(outcome(build(package, "RLOO", small, tmp_path)), stock)


def test_through_a_resume(small, tmp_path):
    generating.assert_a_resumed_run_goes_on_as_in_trl("RLOO", small, tmp_path)


def test_on_two_ranks(tmp_path):
    generating.assert_two_ranks_train_as_trl("RLOO", tmp_path)


def test_the_reference_model_is_folded_too(small, tmp_path):
    model = saved(tmp_path / "model", small)
    trainer = assert_as_in_trl("RLOO", small, tmp_path, given=lambda: {"model": model}, beta=0.5)
    rows = rows_in_last_pass(trainer.ref_model)
    assert trainer.evaluate()["eval_computed_token_share"] < 0.9
    assert rows == [1]


def test_lora_with_its_base_as_the_reference_and_gradient_checkpointing(small, tmp_path):
    def lora():
        return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])}

    assert_as_in_trl("RLOO", small, tmp_path, given=lora, beta=0.5, gradient_checkpointing=True)


@pytest.mark.parametrize("steps_per_generation", [2, 4, 8])
def test_a_prompts_completions_are_put_together_within_each_step(small, tmp_path, steps_per_generation):
    settings = GROUPS | {"steps_per_generation": steps_per_generation, "num_iterations": 4, "max_steps": 4}
    assert_as_in_trl("RLOO", small, tmp_path, **settings)
    ours, stock = (
        prompts_in_each_micro_batch(build(side, "RLOO", small, tmp_path, **settings)) for side in (arrowfeed, trl)
    )
    assert sum(ours) < sum(stock)


def test_the_routers_auxiliary_loss_keeps_trls_micro_batches(small, tmp_path):
    assert_as_in_trl("RLOO", small, tmp_path, family="mixtral", router_aux_loss_coef=5.0, **GROUPS)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_with_dropout_rows_share_their_prompt_unless_a_kl_term_joins_them(small, tmp_path, beta):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    trainer = build(arrowfeed, "RLOO", small, tmp_path, given={"peft_config": lora}, beta=beta, **GROUPS)
    logs, _ = outcome(trainer)
    assert ("shares no prefix" in trainer.prepare_reports["train"].folding) == (beta > 0)
    assert (logs[0]["computed_token_share"] < 0.5) == (beta == 0)


def test_balancing_is_refused(small, tmp_path):
    with pytest.raises(ValueError, match=r"balance_ranks cannot be used here: .*not known ahead"):
        build(arrowfeed, "RLOO", small, tmp_path, balance_ranks=True)
