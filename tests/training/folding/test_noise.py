"""Under dropout and NEFTune, rows share a prefix only where the loss keeps its expectation."""

import peft
import pytest
import torch
import trl

import arrowfeed
from arrowfeed.training.folding.decoder import Decoder
from tests.training.folding.test_same_training import outcome, trainer_of

pytestmark = pytest.mark.filterwarnings("error:Batches are not folded")


def lora(kind):
    task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
    targets = ["q_proj", "v_proj", "down_proj"]
    config = peft.LoraConfig(task_type=task, target_modules=targets, lora_dropout=0.3, init_lora_weights=False)
    return {"given": {"peft_config": config}}


NOISES = {
    "lora_dropout": lambda: lora("SFT"),
    "attention_dropout": lambda: {"model": {"attention_dropout": 0.3}},
    "neftune_noise_alpha": lambda: {"neftune_noise_alpha": 5.0},
}


@pytest.mark.parametrize("noise", NOISES)
def test_the_mean_gradient_of_sft_is_stocks(small, tmp_path, noise):
    """The weights stand still and each step has all rows, so the steps are draws of the same gradient."""
    steps = 48

    def draws(package, **changes):
        settings = NOISES[noise]() | {"max_steps": steps, "per_device_train_batch_size": 8, "learning_rate": 0.0}
        logs, gradients = outcome(trainer_of(package, "SFT", small, tmp_path, **settings | changes))
        return logs, gradients.mean(0), gradients.var(0).sum()

    (logs, mine, my_variance), (_, theirs, their_variance) = draws(arrowfeed), draws(trl)
    chance = ((my_variance + their_variance) / steps).sqrt()
    assert (mine - theirs).norm() < 1.5 * chance < 0.75 * theirs.norm()
    assert 0.7 < my_variance / their_variance < 2.5  # Rows that share their noise average less of it away.
    assert logs[0]["computed_token_share"] < 0.6


def test_neftunes_noise_is_as_large_as_on_the_padded_batch(small, tmp_path):
    def largest_noise(package):
        trainer = trainer_of(package, "SFT", small, tmp_path, neftune_noise_alpha=5.0)
        embeddings, seen = trainer.model.get_input_embeddings(), {}
        embeddings.register_forward_hook(lambda module, inputs, output: seen.update(clean=output))
        trainer.model.model.layers[0].register_forward_pre_hook(
            lambda module, inputs: seen.update(noise=(inputs[0] - seen["clean"]).abs().max().item())
        )
        trainer.train()
        return seen["noise"], len(seen["clean"])

    (mine, my_rows), (theirs, _) = largest_noise(arrowfeed), largest_noise(trl)
    assert mine == pytest.approx(theirs, rel=0.01) and my_rows == 1


JOINED = {
    "two rows of a pair": ("DPO", {"disable_dropout": False}),
    "compares the two rows": ("Reward", {"disable_dropout": False}),
    "KL term": ("KTO", {"disable_dropout": False}),
    "KL term of one row": ("RLOO", {"beta": 0.1}),
    "entropy of one row": ("GRPO", {"top_entropy_quantile": 0.5}),
    "auxiliary loss": ("SFT", {"family": "mixtral", "model": {"attention_dropout": 0.1, "output_router_logits": True}}),
}


def folds_and_shares(trainer, monkeypatch):
    """Return whether the training passes were folded, and whether any of them shared a token."""
    folds, folded = [], Decoder.folded

    def watched(decoder, forward, fold, *args, **options):
        if torch.is_grad_enabled():
            folds.append(fold)
        return folded(decoder, forward, fold, *args, **options)

    monkeypatch.setattr(Decoder, "folded", watched)
    monkeypatch.setattr("arrowfeed.rows.folding._MOST_SHARE", 2)
    trainer.train()
    return bool(folds), any(segment.start > segment.first for fold in folds for segment in fold.segments)


@pytest.mark.parametrize("reason", JOINED)
def test_a_loss_that_joins_rows_only_leaves_out_the_padding(small, tmp_path, monkeypatch, reason):
    kind, settings = JOINED[reason]
    settings = settings if "model" in settings else settings | lora(kind)
    trainer = trainer_of(arrowfeed, kind, small, tmp_path, fold_batches=True, **settings)
    assert "shares no prefix" in (report := trainer.prepare_reports["train"].folding) and reason in report
    assert folds_and_shares(trainer, monkeypatch) == (True, False)


@pytest.mark.parametrize("kind", ["SFT", "GRPO", "RLOO", "DPO"])  # DPO turns dropout off.
def test_the_usual_lora_run_shares_prefixes(small, tmp_path, monkeypatch, kind):
    trainer = trainer_of(arrowfeed, kind, small, tmp_path, **lora(kind))
    assert trainer.prepare_reports["train"].folding == "on"
    assert folds_and_shares(trainer, monkeypatch) == (True, True)


def test_a_loss_that_is_set_after_the_trainer_is_made_shares_no_noise(small, tmp_path, monkeypatch):
    trainer = trainer_of(arrowfeed, "SFT", small, tmp_path, fold_batches=True, **lora("SFT"))
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    assert folds_and_shares(trainer, monkeypatch) == (True, False)


def test_a_resumed_run_draws_the_same_noise(small, tmp_path):
    """The guard runs again after a resume, and must not move the generator."""
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 3, "neftune_noise_alpha": 5.0}
    whole, resumed = (trainer_of(arrowfeed, "SFT", small, tmp_path, **settings, **lora("SFT")) for _ in range(2))
    assert torch.equal(outcome(whole)[1][-1], outcome(resumed, str(tmp_path / "checkpoint-3"))[1][-1])
