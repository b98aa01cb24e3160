import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.trainers.both import ours, rows_of, stock

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA_LIKE = SIZES | {"intermediate_size": 16, "num_key_value_heads": 2}
ARCHITECTURES = {
    "bloom": SIZES,
    "mpt": SIZES,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "gpt2": SIZES,
    "qwen3": LLAMA_LIKE | {"head_dim": 8},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 2},
    # Its convolution is what leaks, and under the default initialization that layer adds next to nothing.
    "lfm2": LLAMA_LIKE | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.3},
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


def test_a_sharded_model_is_judged_by_its_name_and_never_run(small, monkeypatch):
    monkeypatch.setattr("arrowfeed.trainers.leak_probe._is_sharded", lambda trainer: True)
    model, calls = tiny("bloom", small), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(ValueError, match="let packed documents see each other"):
        ours(rows_of("text", 4), small, model=model, packing=True)
    assert calls == []


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "mixtral"])
def test_a_model_that_isolates_documents_is_probed_and_left_as_it_was(small, name):
    def after(side):
        model, calls = tiny(name, small).train(), []
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        side(rows_of("text", 4), small, model=model, packing=True)
        return len(calls), all(module.training for module in model.modules()), torch.rand(1).item()

    assert after(ours) == (4, *after(stock)[1:])
