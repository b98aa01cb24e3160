"""The trainers that generate skip rows without a gradient and keep to a budget, and train as stock TRL does."""

import json
import random
from functools import partial

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.cli.main import main
from arrowfeed.training.folding import folding
from tests.schema.forms import write_jsonl
from tests.support import run_ranks, skip_before
from tests.trainers.trl.both import QUIET
from tests.training.folding import test_same_training
from tests.training.folding.models import tiny
from tests.training.folding.test_same_training import rows_for, trainer_of

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded")

LONGEST, END = 24, 2
SETTINGS = {"max_steps": 2, "gradient_accumulation_steps": 4, "max_completion_length": LONGEST, "learning_rate": 1e-3}
SHARE = "computed_token_share"


def by_its_start(completion_ids, is_flat, **_):
    """The groups of the prompts that are marked get equal rewards."""
    return [1.0 if flat else ids[0] ** 0.5 for ids, flat in zip(completion_ids, is_flat, strict=True)]


def write_completions(trainer):
    """Stand in for sampling, which is slow and gives a random model's completions one length. A third are cut off."""

    def generate(prompt_ids, *args, **kwargs):
        rng = random.Random(f"{trainer.state.global_step} {prompt_ids} {trainer.args.process_index}")
        lengths = [rng.randint(2, LONGEST + LONGEST // 2) for _ in prompt_ids]
        ids = [([rng.randrange(10, 2000) for _ in range(length - 1)] + [END])[:LONGEST] for length in lengths]
        return (ids, None, None) if isinstance(trainer, trl.GRPOTrainer) else ids

    trainer._generate_single_turn = generate


def marked_prompts(kind, is_flat):
    return Dataset.from_list(
        [row | {"is_flat": bool(is_flat(number))} for number, row in enumerate(rows_for(kind, 16))]
    )


def build(package, kind, tokenizer, folder, *, is_flat=lambda number: number % 2, given=dict, **settings):
    """Only our side gets our settings. `given` makes further arguments, anew for each side."""
    if package is trl:
        settings = {name: value for name, value in settings.items() if name not in ("max_batch_tokens", "fold_batches")}
    prompts = marked_prompts(kind, is_flat)
    data = {"train_dataset": prompts, "eval_dataset": prompts.take(4)}
    groups = {} if kind == "Distillation" else {"num_generations": 4, "shuffle_dataset": False}
    trainer = trainer_of(package, kind, tokenizer, folder, given=data | given(), **SETTINGS | groups | settings)
    if groups:
        trainer.reward_funcs = [by_its_start]
    write_completions(trainer)
    return trainer


def outcome(trainer, checkpoint=None):
    transformers.set_seed(0)  # TRL shuffles the completions, and the other side may have trained since this was made.
    return test_same_training.outcome(trainer, checkpoint)


def watch(model):
    """Return a list that gets the padded shape of each pass of the model, and whether it has gradients."""

    def note(module, args, kwargs):
        passes.append((tuple(kwargs["attention_mask"].shape), torch.is_grad_enabled()))

    passes = []
    decoder = (model.get_base_model() if isinstance(model, peft.PeftModel) else model).base_model
    decoder.register_forward_pre_hook(note, with_kwargs=True)
    return passes


def rows_trained(passes):
    return sum(shape[0] for shape, has_gradients in passes if has_gradients)


def tokens_embedded(trainer, monkeypatch):
    """Return a list that gets the tokens of each pass, but for those of sampling and of the folding's check."""

    def note(module, given):
        if not pauses:
            tokens.append(given[0].numel())

    def uncounted(function, *args, **kwargs):
        pauses.append(function)
        result = function(*args, **kwargs)
        pauses.pop()
        return result

    tokens, pauses = [], []
    for owner, name in ((trainer, "_generate_single_turn"), (folding, "problem_with")):
        monkeypatch.setattr(owner, name, partial(uncounted, getattr(owner, name)))
    for model in (trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()):
        if model is not None:
            model.get_input_embeddings().register_forward_pre_hook(note)
    return tokens


def assert_same(ours, stock):
    (logs, gradients), (their_logs, theirs) = ours, stock
    assert [entry["loss"] for entry in logs] == pytest.approx([entry["loss"] for entry in their_logs], abs=1e-4)
    assert theirs.norm() > 0
    assert ((gradients - theirs).norm(dim=1) <= 1e-4 * theirs.norm(dim=1)).all()


def compared(kind, *args, **settings):
    """Train both ways. Return our logs, and the share of stock's rows that we have trained on."""
    trainers = [build(package, kind, *args, **settings) for package in (arrowfeed, trl)]
    passes = [watch(each.model) for each in trainers]
    ours, stock = map(outcome, trainers)
    assert_same(ours, stock)
    return ours[0], rows_trained(passes[0]) / rows_trained(passes[1])


def lora():
    targets = ["q_proj", "v_proj"]
    return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets)}


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"])
def test_every_loss_type_skips_flat_groups_and_masked_rows(small, tmp_path, loss_type):
    settings = {"loss_type": loss_type, "mask_truncated_completions": True, "num_iterations": 2}
    assert compared("GRPO", small, tmp_path, **settings)[1] < 0.5


def test_a_masked_row_of_rloo_has_no_gradient_but_still_counts_in_the_loss(small, tmp_path):
    logs, rows = compared("RLOO", small, tmp_path, mask_truncated_completions=True, num_iterations=2)
    assert rows < 0.5 and abs(logs[0]["loss"]) < 1e-5  # All advantages together are zero, and those that ran are not.


@pytest.mark.parametrize(("generated", "accumulated", "iterations"), [(2, 4, 1), (8, 4, 1), (3, 2, 2), (2, 3, 2)])
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.slow(every=3)
def test_each_step_keeps_its_rows_however_generations_fall(small, tmp_path, kind, generated, accumulated, iterations):
    settings = {"steps_per_generation": generated, "gradient_accumulation_steps": accumulated, "max_steps": 3}
    assert compared(kind, small, tmp_path, num_iterations=iterations, **settings)[1] < 0.7


def test_with_a_kl_term_only_masked_rows_are_skipped(small, tmp_path):
    settings = {"given": lora, "beta": 0.5, "gradient_checkpointing": True, "learning_rate": 1.0}
    assert compared("GRPO", small, tmp_path, **settings)[1] == 1
    assert 0.5 < compared("GRPO", small, tmp_path, mask_truncated_completions=True, **settings)[1] < 1


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coef": 0.1},
        {"top_entropy_quantile": 0.5},
        {"family": "mixtral", "router_aux_loss_coef": 1.0},
        {"fold_batches": False},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_no_row_is_skipped_where_it_counts_or_skipping_is_off(small, tmp_path, settings):
    assert compared("GRPO", small, tmp_path, max_steps=1, **settings)[1] == 1


@pytest.mark.parametrize("method", ["compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"])
def test_a_loss_of_ones_own_gets_every_row_and_no_budget(small, tmp_path, method):
    class Own(arrowfeed.GRPOTrainer):
        pass

    setattr(Own, method, lambda self, *args, **kwargs: getattr(super(Own, self), method)(*args, **kwargs))
    package = type("Package", (), {"GRPOTrainer": Own, "GRPOConfig": arrowfeed.GRPOConfig})
    trainer = build(package, "GRPO", small, tmp_path, max_steps=1)
    passes = watch(trainer.model)
    trainer.train()
    assert rows_trained(passes) == 16
    with pytest.raises(ValueError, match="max_batch_tokens cannot be used here: the trainer has a loss of your own"):
        build(package, "GRPO", small, tmp_path, max_batch_tokens=200)


def test_advantages_that_only_rounding_has_made_are_trained_on(small, tmp_path):
    def gradients(package):
        trainer = build(package, "RLOO", small, tmp_path, max_steps=1, num_generations=2, per_device_train_batch_size=2)
        trainer.reward_funcs = [lambda prompts, **_: [1.0, 1.0 + 2**-22] * (len(prompts) // 2)]
        return outcome(trainer)

    ours, stock = gradients(arrowfeed), gradients(trl)
    assert_same(ours, stock)
    assert stock[1].norm() < 1e-3


def test_a_step_without_any_gradient_still_moves_the_weights_as_in_trl(small, tmp_path):
    settings = {"optim": "adamw_torch", "weight_decay": 0.5, "max_steps": 3, "adam_epsilon": 1e-3}
    ours, stock = (
        build(side, "GRPO", small, tmp_path, is_flat=lambda number: number >= 4, **settings)
        for side in (arrowfeed, trl)
    )
    passes, (logs, gradients) = watch(ours.model), outcome(ours)
    assert_same((logs, gradients), outcome(stock))
    assert not gradients[1:].any() and rows_trained(passes) == 16 + 1 + 1
    assert all(entry["entropy"] > 0 for entry in logs)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-4, rtol=0)


def test_a_model_that_cannot_be_folded_skips_rows_too(small, tmp_path):
    def given():
        return {"model": tiny(attn_temperature_tuning=True)}

    assert build(arrowfeed, "GRPO", small, tmp_path, given=given).prepare_reports["train"].folding.startswith("off")
    logs, rows = compared("GRPO", small, tmp_path, given=given)
    assert rows == 0.5 and all(entry[SHARE] < 0.6 for entry in logs)


def test_the_share_is_of_the_tokens_that_trl_computes_with_its_scoring(small, tmp_path, monkeypatch):
    def tokens_and_share(package):
        trainer = build(package, "RLOO", small, tmp_path, max_steps=1)
        tokens = tokens_embedded(trainer, monkeypatch)
        return outcome(trainer)[0][-1].get(SHARE), sum(tokens)

    (share, ours), (_, stock) = tokens_and_share(arrowfeed), tokens_and_share(trl)
    assert share == pytest.approx(ours / stock) and share < 0.5


@pytest.mark.parametrize("has_long_prompts", [True, False])
def test_a_prompts_rows_go_together_only_if_that_beats_trls_sorting(small, tmp_path, has_long_prompts):
    def given():
        prompts = [f"{number}" * (80 if has_long_prompts else 1) for number in range(8)]
        return {"train_dataset": Dataset.from_dict({"prompt": prompts, "is_flat": [False] * 8})}

    def padded_and_share(package):
        trainer = build(package, "GRPO", small, tmp_path, given=given, max_steps=1)
        passes = watch(trainer.model)
        [log], _ = outcome(trainer)
        return sum(rows * width for (rows, width), _ in passes), log.get(SHARE)

    (ours, share), (stock, _) = padded_and_share(arrowfeed), padded_and_share(trl)
    assert (ours > stock) == has_long_prompts, (ours, stock)
    assert share <= (0.5 if has_long_prompts else 1)


def short_prompts():
    prompts = Dataset.from_dict({"prompt": list("abcdefgh"), "is_flat": [False, True] * 4})
    return {"train_dataset": prompts, "eval_dataset": None}


def test_the_figures_are_trls_while_the_passes_are_its_micro_batches(small, tmp_path):
    settings = {"given": lambda: lora() | short_prompts(), "beta": 0.5, "learning_rate": 1.0, "num_iterations": 2}
    ours, stock = (outcome(build(side, "GRPO", small, tmp_path, **settings))[0][-1] for side in (arrowfeed, trl))
    del stock["step_time"]
    assert stock["kl"] > 0
    assert {name: ours[name] for name in stock} == pytest.approx(stock, rel=1e-3, abs=1e-6)


def test_longrope_has_its_rows_planned_while_a_batch_is_too_narrow_to_change_it(small, tmp_path):
    assert compared("GRPO", small, tmp_path, family="phi3", given=short_prompts)[1] == 0.5
    compared("RLOO", small, tmp_path, family="phi3", given=short_prompts, max_batch_tokens=60)
    assert compared("GRPO", small, tmp_path, family="phi3")[1] == 1


BUDGETS = {
    "GRPO with a reference": (
        "GRPO",
        {"given": lora, "beta": 0.5, "num_iterations": 2, "gradient_checkpointing": True},
    ),
    "GRPO without folding": ("GRPO", {"loss_type": "grpo", "fold_batches": False, "pad_to_multiple_of": 8}),
    "RLOO": ("RLOO", {"steps_per_generation": 2}),
    "distillation": ("Distillation", {}),
}


@pytest.mark.parametrize("case", BUDGETS)
def test_a_budget_bounds_every_pass_of_training_and_evaluation(small, tmp_path, monkeypatch, case):
    kind, settings = BUDGETS[case]
    settings = settings | {"max_batch_tokens": 170, "per_device_eval_batch_size": 16}
    ours, stock = (build(package, kind, small, tmp_path, **settings) for package in (arrowfeed, trl))
    tokens, their_tokens = tokens_embedded(ours, monkeypatch), tokens_embedded(stock, monkeypatch)
    assert_same(outcome(ours), outcome(stock))
    metrics, theirs = ours.evaluate(), stock.evaluate()
    for name in ("eval_loss", "eval_entropy"):
        assert metrics[name] == pytest.approx(theirs[name], abs=1e-4)
    assert max(tokens) <= 170 < min(their_tokens)


def test_the_fullest_pass_runs_in_the_first_step_even_if_its_rows_are_all_skipped(small, tmp_path, monkeypatch):
    trainer = build(arrowfeed, "GRPO", small, tmp_path, is_flat=lambda _: True, max_batch_tokens=300, max_steps=1)
    tokens = tokens_embedded(trainer, monkeypatch)
    trainer.train()
    assert 250 < max(tokens) <= 300


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"loss_type": "bnpo"}, "'bnpo' depends on who shares"),
        ({"entropy_coef": 0.1}, "entropy bonus"),
        ({"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ({"family": "mixtral", "router_aux_loss_coef": 1.0}, "auxiliary loss"),
        ({"family": "phi3"}, "rotary embedding changes for a whole batch at 48 tokens"),
        ({"max_completion_length": None}, "without max_completion_length"),
        ({"max_completion_length": 200}, "a completion alone can have 200 tokens"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused_before_training(small, tmp_path, settings, reason):
    with pytest.raises(ValueError, match=f"max_batch_tokens.*{reason}"):
        build(arrowfeed, "GRPO", small, tmp_path, max_batch_tokens=200, **settings)


def test_a_long_prompt_is_named_before_training_and_runs_alone_if_it_is_streamed(small, tmp_path):
    data = Dataset.from_dict({"prompt": ["a", "b " * 200 + "the long one", "c", "d"], "is_flat": [False] * 4})
    settings = {"max_batch_tokens": 200, "max_steps": 1}
    file = str(write_jsonl(tmp_path / "prompts.jsonl", data.to_list()))
    with pytest.raises(arrowfeed.DataError, match=r"1 of the train dataset's .*prompts\.jsonl line 2.*the long one"):
        build(arrowfeed, "GRPO", small, tmp_path, given=lambda: {"train_dataset": file}, **settings)
    with pytest.warns(UserWarning, match="more than max_batch_tokens=200"):
        compared("GRPO", small, tmp_path, given=lambda: {"train_dataset": data.to_iterable_dataset()}, **settings)


def test_a_budget_takes_the_padding_that_trl_leaves_open_on_some_gpus(small, tmp_path):
    args = arrowfeed.GRPOConfig(str(tmp_path), **QUIET, max_batch_tokens=1024)
    args.pad_to_multiple_of = "auto"  # The config leaves it so on an H100.
    trainer = arrowfeed.GRPOTrainer(tiny(), by_its_start, args, marked_prompts("GRPO", bool), processing_class=small)
    assert trainer.args.pad_to_multiple_of == 128


def test_a_batch_with_unknown_values_runs_as_trl_made_it(small, tmp_path):
    def with_a_further_value(package):
        trainer = build(package, "GRPO", small, tmp_path, max_steps=1, max_batch_tokens=200)
        generate = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda rows: generate(rows) | {"own": torch.arange(16)}
        return outcome(trainer)

    with pytest.warns(UserWarning, match="max_batch_tokens does not bound it"):
        assert_same(with_a_further_value(arrowfeed), with_a_further_value(trl))


def test_the_trial_does_not_clear_the_gradient_of_a_batch_that_ran_before_it(small, tmp_path):
    def with_a_further_value_at_first(package):
        further = [{}, {"own": torch.arange(8)}]
        trainer = build(package, "GRPO", small, tmp_path, max_steps=1, max_batch_tokens=200, steps_per_generation=2)
        generate = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda rows: generate(rows) | further.pop()
        return outcome(trainer)

    with pytest.warns(UserWarning, match="max_batch_tokens does not bound it"):
        assert_same(with_a_further_value_at_first(arrowfeed), with_a_further_value_at_first(trl))


def test_two_ranks_train_as_trl_also_when_one_or_both_skip_every_row(tmp_path):
    run_ranks(
        2, "-m", "tests.trainers.trl.completions_script", tmp_path, env={"ARROWFEED_CACHE": str(tmp_path / "cache")}
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for case in first:
        for ours, stock in (first[case], second[case]):
            assert_same(ours["outcome"], stock["outcome"])
        assert first[case][0]["passes"] == second[case][0]["passes"]
    assert [rank["FSDP2"][0]["rows"] for rank in (first, second)] == [12 + 1, 3 + 1]


@pytest.mark.parametrize("budget", [None, 170])
def test_a_run_that_stops_within_a_step_resumes_to_the_same_weights(small, tmp_path, budget):
    skip_before("transformers", 5, 27, because="TRL's own resumed run can differ from its whole one")

    class Crash(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 2:
                raise InterruptedError

    def trainer_in(folder):
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
        trainer = build(
            arrowfeed, "GRPO", small, tmp_path / folder, max_batch_tokens=budget, max_completion_length=6, **settings
        )
        del trainer._generate_single_turn  # Real sampling depends on the random state.
        return trainer

    whole, stopped, resumed = trainer_in("whole"), trainer_in("stopped"), trainer_in("stopped")
    outcome(whole)
    stopped.add_callback(Crash())
    with pytest.raises(InterruptedError):
        outcome(stopped)
    outcome(resumed, True)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_vllms_corrections_and_tool_masks_follow_their_rows(small, tmp_path):
    def as_with_vllm_and_tools(package):
        def with_more(rows):
            trainer.use_vllm = False
            batch = generate(rows)
            trainer.use_vllm, ids = True, batch["completion_ids"]
            return batch | {
                "tool_mask": (ids % 4 > 0).long(),
                "sampling_per_token_logps": -8 - ids % 7 / 10,
                "sampling_mask": torch.stack([ids, ids + 1, torch.full_like(ids, -1)], dim=-1),
            }

        settings = {"vllm_importance_sampling_mode": "token_truncate", "off_policy_mask_threshold": 0.5}
        trainer = build(package, "GRPO", small, tmp_path, max_steps=1, **settings)
        generate, trainer._generate_and_score_completions = trainer._generate_and_score_completions, with_more
        passes = watch(trainer.model)
        return outcome(trainer), rows_trained(passes)

    (ours, rows), (stock, their_rows) = as_with_vllm_and_tools(arrowfeed), as_with_vllm_and_tools(trl)
    assert_same(ours, stock)
    assert rows <= their_rows / 2


def test_each_row_keeps_its_teacher_under_a_budget(small, tmp_path):
    def given():
        rows = [
            row | {"teacher_id": "usual" if number else "rare"}
            for number, row in enumerate(rows_for("Distillation", 16))
        ]
        return {
            "teacher_model": {"usual": tiny(seed=1), "rare": tiny(seed=2)},
            "train_dataset": Dataset.from_list(rows),
        }

    [log], _ = compared("Distillation", small, tmp_path, given=given, max_batch_tokens=170, max_steps=1)
    assert log["teacher/rare/jsd"] > 0


def test_a_model_whose_own_code_adds_a_loss_gets_every_row(small, tmp_path):
    def given():
        model = tiny(aux_loss_alpha=0.001)
        model.config.__class__ = type("OwnConfig", (type(model.config),), {"__module__": "transformers_modules.own"})
        return {"model": model}

    assert compared("GRPO", small, tmp_path, given=given, max_steps=1)[1] == 1


@pytest.mark.parametrize("command", ["grpo", "rloo"])
def test_the_commands_take_a_budget(in_a_checkout, model_folder, tmp_path, command):
    flags = ["--config", "recipes/grpo/lora.yaml", "--max_steps", "1", "--max_completion_length", "4"]
    flags += ["--lora_dropout", "0"]
    with pytest.raises(SystemExit):
        main([command, *flags, "--max_batch_tokens", "8"])
    main(
        [
            command,
            *flags,
            "--max_batch_tokens",
            "1024",
            "--save_strategy",
            "steps",
            "--output_dir",
            str(tmp_path / "out"),
        ]
    )
    [log] = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"]
    assert log[SHARE] < 0.5
