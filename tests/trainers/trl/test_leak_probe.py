from contextlib import nullcontext

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny_llama
from tests.trainers.trl.both import ours, rows_of, stock

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA_LIKE = SIZES | {"intermediate_size": 16, "num_key_value_heads": 2}
JAMBA_SCAN = {"use_mamba_kernels": False, "initializer_range": 0.3}
ARCHITECTURES = {
    "bloom": SIZES,
    "mpt": SIZES,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "gpt2": SIZES,
    "qwen3": LLAMA_LIKE | {"head_dim": 8, "initializer_range": 0.3},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 2},
    # Its convolution is what leaks, and under the default initialization that layer adds next to nothing.
    "lfm2": LLAMA_LIKE | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.3},
    "jamba": LLAMA_LIKE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1} | JAMBA_SCAN,
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 0},
    "recurrent_gemma": LLAMA_LIKE | {"block_types": ["recurrent", "attention"], "lru_width": 16},
}
# The settings of the text model, and of the image encoder.
TOWER = SIZES | {"intermediate_size": 16}
WITH_IMAGES = {
    "gemma3": ({}, TOWER),
    "mistral3": ({}, TOWER),
    "qwen3_5": (
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    ),
}


def tiny(name, tokenizer):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name, vocab_size=len(tokenizer), **ARCHITECTURES[name])
    )


@pytest.mark.parametrize("name", ["bloom", "mpt", "mamba", "lfm2"])
def test_a_model_that_cannot_isolate_documents_is_refused_with_the_setting(small, name):
    with pytest.raises(ValueError, match=rf"(?s){name} models (let packed|cannot run).*Set packing=False"):
        ours(rows_of("text", 4), small, model=tiny(name, small), packing=True)


@pytest.mark.parametrize("settings", [{}, {"packing": True, "check_packing": False}])
def test_such_a_model_trains_unpacked_or_when_told_to(small, settings):
    assert len(ours(rows_of("text", 4), small, model=tiny("bloom", small), **settings).train_dataset) > 0


@pytest.mark.parametrize("run", ["train", "evaluate"])
def test_a_model_that_the_trainer_places_late_is_probed_then(small, run):
    model, calls, rows = tiny("rwkv", small), [], rows_of("text", 4)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer = ours(rows, small, model=model, packing=True, bf16_full_eval=True, loss_type="nll")
    trainer.eval_dataset = trainer.train_dataset
    assert calls == []
    with pytest.raises(ValueError, match="let packed documents see each other"):
        getattr(trainer, run)()
    assert trainer.state.global_step == 0


def test_a_late_probe_runs_once_and_leaves_training_as_it_was(small):
    def after(check_packing):
        model, calls = tiny("gpt2", small), []  # It has dropout.
        model.base_model.register_forward_pre_hook(lambda *_: calls.append(1))
        settings = {"packing": True, "bf16_full_eval": True, "max_steps": 2, "check_packing": check_packing}
        trainer = ours(rows_of("text", 4), small, model=model, **settings)
        return trainer.train().training_loss, trainer.predict(trainer.train_dataset).metrics["test_loss"], len(calls)

    *losses, calls = after(False)
    assert after(True) == (*losses, calls + 4)


def with_batch_wide_rounding(model):
    """As in LLM.int8, a column is kept exact for all tokens if any token has an outlier in it."""

    def rounded(module, inputs):
        (states,) = inputs
        outliers = (states.abs() > 2.5).flatten(0, -2).any(dim=0)
        return states.where(outliers, states.round())

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(rounded)
    return model


@pytest.mark.filterwarnings("error:arrowfeed cannot check")
def test_statistics_over_the_batch_are_not_a_leak_and_hide_none(small):
    isolating, leaking = (with_batch_wide_rounding(tiny(name, small)) for name in ("qwen3", "rwkv"))
    assert len(ours(rows_of("text", 4), small, model=isolating, packing=True).train_dataset) > 0
    with pytest.raises(ValueError, match="let packed documents see each other"):
        ours(rows_of("text", 4), small, model=leaking, packing=True)


def test_a_model_that_cannot_be_probed_gets_a_warning(small):
    def needs_a_mask(module, args, kwargs):
        return (), {"attention_mask": kwargs["attention_mask"]}

    model = tiny_llama(small)
    model.register_forward_pre_hook(needs_a_mask, with_kwargs=True)
    with pytest.warns(UserWarning, match="cannot check that packed documents.*KeyError"):
        ours(rows_of("text", 4), small, model=model, packing=True)


@pytest.mark.filterwarnings("error:arrowfeed cannot check")
@pytest.mark.parametrize("name", WITH_IMAGES)
def test_a_model_that_also_reads_images_is_judged_on_text(small, name):
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {name}")
    text, vision = WITH_IMAGES[name]
    text = LLAMA_LIKE | {"vocab_size": len(small), "head_dim": 32, "initializer_range": 0.3} | text
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, text_config=text, vision_config=vision))
    collate = stock(rows_of("text", 4), small, model=model, packing=True).data_collator
    ids = list(range(100, 120))
    batch = collate([{"input_ids": ids, "seq_lengths": [10, 10]}])
    del batch["labels"]
    try:
        packed = model.eval()(**batch, use_cache=False).logits[0, 10:20]
        isolates = torch.allclose(packed, model(torch.tensor([ids[10:]]), use_cache=False).logits[0], atol=1e-3)
    except ValueError:  # Recent releases refuse packed rows in recurrent layers that lack their GPU kernels.
        isolates = False
    with nullcontext() if isolates else pytest.raises(ValueError, match=f"{name} models (let packed|cannot run)"):
        ours(rows_of("text", 4), small, model=model, packing=True)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "mixtral"])
def test_a_model_that_isolates_documents_is_probed_and_left_as_it_was(small, name):
    def after(side):
        model, calls = tiny(name, small).train(), []
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        side(rows_of("text", 4), small, model=model, packing=True)
        return len(calls), all(module.training for module in model.modules()), torch.rand(1).item()

    assert after(ours) == (4, *after(stock)[1:])
