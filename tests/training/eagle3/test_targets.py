"""Targets as people have them: of every common family, quantized, or sharded."""

import json
import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from arrowfeed import DataError, DraftConfig, DraftTrainer, try_draft
from arrowfeed.cli.main import main
from arrowfeed.training.eagle3 import loss
from arrowfeed.training.eagle3.export import load_draft, save_draft
from arrowfeed.training.eagle3.loading import TargetSource
from tests.support import run_ranks
from tests.training.eagle3.families import TEXT, WITH_IMAGES, config_of
from tests.training.eagle3.test_trainer import CHATS, PLAIN_SGD, QUIET, SMALL
from tests.training.eagle3.tiny import VOCAB_SIZE, packed_lesson, random_documents, tiny_model, tiny_pair

IDS = Dataset.from_dict({"input_ids": [list(range(10, 22)), list(range(30, 37))]})


def trainer_for(folder, data=IDS, **settings):
    settings = {**QUIET, **SMALL, "draft_vocab_size": 2000, "max_steps": 1, "save_strategy": "no", **settings}
    return DraftTrainer(str(folder), DraftConfig(str(folder / "draft"), **settings), data)


def saved(family, folder, tokenizer, *, weights=True):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    torch.manual_seed(0)
    config = config_of(family, len(tokenizer)) if weights else AutoConfig.for_model(family)
    maker = AutoModelForImageTextToText if family in WITH_IMAGES else AutoModelForCausalLM
    (maker.from_config(config) if weights else config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*TEXT, *WITH_IMAGES])
def test_a_common_family_trains_exports_and_decodes_as_its_target(family, small, tmp_path):
    trainer = trainer_for(saved(family, tmp_path, small), **PLAIN_SGD)
    before = trainer.model.fc.weight.clone()
    trainer.train()
    trainer.save_model()
    assert trainer.model.fc.weight.isfinite().all() and not torch.equal(trainer.model.fc.weight, before)

    config = AutoConfig.from_pretrained(tmp_path / "draft")  # As both servers read it.
    assert (
        config.hidden_size % config.num_attention_heads == 0 == config.num_attention_heads % config.num_key_value_heads
    )
    model, prompt = trainer.target.model, [{"role": "user", "content": "Hi"}]
    ids = small.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt").input_ids
    greedy = model.generate(input_ids=ids, do_sample=False, max_new_tokens=4, eos_token_id=small.eos_token_id)
    trial = try_draft(model, tmp_path / "draft", "Hi", max_new_tokens=4, processing_class=small)
    assert trial.texts == [small.decode(greedy[0, ids.shape[1] :], skip_special_tokens=True)]


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("deepseek_v4", "16,384 numbers for each token"),
        ("qwen4_text", "numbers for each token"),
        ("t5", "needs a causal language model"),
        ("modernbert", "needs a causal language model"),
    ],
)
def test_other_targets_are_refused_from_their_config_alone(family, message, small, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_for(saved(family, tmp_path, small, weights=False), "no/such/data.jsonl")


def test_the_early_checks_see_an_adapters_base_and_what_the_loading_options_change(small, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(saved("llama", tmp_path / "base", small))
    for part in (peft.get_peft_model(base, peft.LoraConfig()), small):
        part.save_pretrained(tmp_path / "adapter")
    assert trainer_for(tmp_path / "adapter").target.layers == (2, 4, 5)
    assert trainer_for(tmp_path / "base", model_init_kwargs={"num_hidden_layers": 7}).target.layers == (2, 3, 4)

    AutoConfig.for_model("gpt_oss", quantization_config={"quant_method": "mxfp4"}).save_pretrained(tmp_path / "mxfp4")
    with pytest.raises(ValueError, match="dequantize=True"):
        TargetSource(tmp_path / "mxfp4", {}, None).check_sharding()
    TargetSource(tmp_path / "mxfp4", {"quantization_config": Mxfp4Config(dequantize=True)}, None).check_sharding()


def test_layers_that_sglang_would_misread_are_warned_of_before_any_data_is_read(small, tmp_path):
    folder = saved("deepseek_v2", tmp_path, small, weights=False)
    with pytest.warns(UserWarning, match="SGLang then feeds"), pytest.raises(DataError, match="No file"):
        trainer_for(folder, "no/such/data.jsonl", target_layers=[3, 9, 20])


def test_a_draft_with_the_whole_vocabulary_is_saved_without_a_map_and_still_loads_with_one(tmp_path):
    target, draft = tiny_pair(draft_vocab_size=VOCAB_SIZE)
    save_draft(draft, target, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert not tensors.keys() & {"d2t", "t2d"}
    assert json.loads((tmp_path / "config.json").read_text())["draft_vocab_size"] == VOCAB_SIZE

    save_file(tensors | {"d2t": draft.d2t, "t2d": draft.t2d}, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_draft(tmp_path).state_dict(), draft.state_dict())
    assert load_draft(tmp_path).target_tokens.tolist() == list(range(VOCAB_SIZE))


def test_a_long_row_never_has_all_its_logits_and_no_attention_may_use_cudnn():
    (target, draft), rows, cudnn = tiny_pair(), [], []
    target.model.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].numel() // 32))
    for attention in (target.decoder.layers[0].self_attn, draft.midlayer.self_attn):
        attention.register_forward_hook(lambda *_: cudnn.append(torch.backends.cuda.cudnn_sdp_enabled()))
    [(ids, _)] = random_documents(loss.BLOCK_POSITIONS + 89)
    draft(packed_lesson(target, [(ids, torch.ones_like(ids))]), [1.0])
    assert rows == [loss.BLOCK_POSITIONS, 88]
    assert cudnn == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow(every=2)
@pytest.mark.parametrize("flag", ["--load_in_4bit", "--load_in_8bit"])
def test_a_quantized_target_teaches_nearly_what_the_whole_one_does(flag, small, tmp_path):
    tiny_model(
        vocab_size=len(small), hidden_size=64, head_dim=16, intermediate_size=64, initializer_range=0.05
    ).save_pretrained(tmp_path)
    small.save_pretrained(tmp_path)
    IDS.to_json(tmp_path / "ids.jsonl")

    def loss_with(name, *others):
        settings = {
            "model_name_or_path": tmp_path,
            "dataset_name": tmp_path / "ids.jsonl",
            "output_dir": tmp_path / name,
        }
        settings |= {"max_steps": 1, "logging_steps": 1, **QUIET, **SMALL}
        main(["draft", *(f"--{key}={value}" for key, value in settings.items()), *others])
        assert load_file(tmp_path / name / "model.safetensors")["lm_head.weight"].dtype == torch.float32
        return json.loads((tmp_path / name / "checkpoint-1/trainer_state.json").read_text())["log_history"][0]["loss"]

    whole, quantized = loss_with("whole"), loss_with("quantized", flag)
    assert quantized == pytest.approx(whole, rel=0.01) and quantized != whole
    with pytest.raises(SystemExit, match="not quantized"):
        loss_with("both", flag, "--shard_target")


def outcome(folder, batch, **settings):
    """Rows of one document and of several, so that the ranks make different numbers of passes."""
    settings |= {"max_steps": 2, "max_length": 200, "per_device_train_batch_size": batch, "logging_steps": 1}
    trainer = trainer_for(folder, CHATS, **settings, **PLAIN_SGD)
    trainer.train()
    metrics = trainer.evaluate(CHATS.select(range(3)))
    trainer.save_model(folder / f"saved{batch}")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer, [*losses, metrics["eval_loss"], metrics["eval_accepted_length"]]


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "llama", "gemma4", "gpt_oss"])
def test_a_target_sharded_over_two_processes_gives_the_losses_and_weights_of_one(family, small, tmp_path):
    _, expected = outcome(saved(family, tmp_path, small), 2)
    run_ranks(2, "-m", "tests.training.eagle3.test_targets", tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text()) == pytest.approx(expected, rel=1e-4)
    one, two = (load_file(tmp_path / f"saved{batch}/model.safetensors") for batch in (2, 1))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    trainer, scores = outcome(Path(sys.argv[1]), 1, shard_target=True, ddp_backend="gloo")
    weights = list(trainer.target.decoder.layers.parameters())
    assert sum(weight.to_local().numel() for weight in weights) < 0.55 * sum(weight.numel() for weight in weights)
    own = Dataset.from_dict({"input_ids": [[50 + int(os.environ["RANK"])] * 3]}).to_iterable_dataset()
    assert trainer_for(Path(sys.argv[1]), own, draft_vocab_size=1).model.target_tokens.tolist() == [50]
    if os.environ["RANK"] == "0":
        Path(sys.argv[1], "scores.json").write_text(json.dumps(scores))
