import importlib
import json
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

from arrowfeed.training.eagle3 import loss
from arrowfeed.training.eagle3.attention import UnrolledAttention
from arrowfeed.training.eagle3.export import load_draft, save_draft
from arrowfeed.training.eagle3.target import Target
from tests.training.eagle3.tiny import packed_lesson, random_documents, tiny_model, tiny_pair

WEIGHTS = [1.0, 0.8, 0.64, 0.512]


def specforge_draft(folder):
    from specforge.modeling.auto import AutoDraftModelConfig
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    reference = LlamaForCausalLMEagle3(AutoDraftModelConfig.from_file(folder / "config.json"))
    reference.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    return reference


def loss_and_gradients(draft, lessons):
    draft.zero_grad()
    total = sum(draft(targets, WEIGHTS)[0] for targets in lessons)
    total.backward()
    return total.detach(), {name: weight.grad.clone() for name, weight in draft.named_parameters()}


def shifted(tensor):
    return torch.cat([tensor[:, 1:], torch.zeros_like(tensor[:, :1])], dim=1)


@pytest.fixture
def specforge_loop(monkeypatch):
    """SpecForge's training loop, with its Triton kernel replaced by the formula that the kernel computes."""

    def soft_cross_entropy(logits, teacher, mask):
        return -(mask * teacher * logits.log_softmax(-1)).sum(-1).mean()

    kernel = types.SimpleNamespace(LogSoftmaxLoss=types.SimpleNamespace(apply=soft_cross_entropy))
    monkeypatch.setitem(sys.modules, "specforge.core.loss", kernel)
    with torch.compiler.set_stance("force_eager"):
        yield importlib.import_module("specforge.algorithms.eagle3.model").OnlineEagle3Model


@torch.no_grad()
def test_an_export_loads_strictly_into_specforge_and_gives_our_logits_at_every_step(tmp_path):
    target, draft = tiny_pair(tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 500.0}))
    save_draft(draft, target, tmp_path)
    reference = specforge_draft(tmp_path)
    [(ids, mask)] = random_documents(24)
    targets = packed_lesson(target, [(ids, mask)])

    states = reference.project_hidden_states(targets.features[None])
    causal = reference.prepare_decoder_attention_mask(torch.ones(1, 24), states, 1, 24, 0)
    tokens, cache = ids[None], [[], []]
    for step, ours in enumerate(draft.unroll(targets.features, targets.embeddings, targets.positions, 7)):
        tokens = shifted(tokens)
        with torch.compiler.set_stance("force_eager"):
            states = reference.backbone(
                reference.embed_input_ids(tokens), states, cache, causal, targets.positions[None]
            )
            expected = reference.compute_logits(states)[0]
        fed = 24 - step - 1
        torch.testing.assert_close(draft.logits(ours)[:fed], expected[:fed], atol=1e-5, rtol=0)


def test_losses_hits_and_gradients_are_those_of_specforges_training_loop(tmp_path, specforge_loop, monkeypatch):
    monkeypatch.setattr(loss, "BLOCK_POSITIONS", 16)
    target, draft = tiny_pair(draft_vocab_size=120)
    save_draft(draft, target, tmp_path)
    reference = specforge_draft(tmp_path)
    [(ids, mask)] = random_documents(200)
    targets = packed_lesson(target, [(ids, mask)])

    # SpecForge reads the mask one token earlier than we do, and divides by the row's length.
    losses, _, _, hits, *_ = specforge_loop(reference, length=len(WEIGHTS))(
        input_ids=shifted(ids[None]),
        attention_mask=torch.ones(1, 200),
        target=shifted(target.model(ids[None]).logits),
        loss_mask=shifted(mask[None, :, None].long()),
        hidden_states=targets.features[None],
    )
    sum(200 * weight * step for weight, step in zip(WEIGHTS, losses, strict=True)).backward()

    scores = draft(targets, WEIGHTS)[1]
    torch.testing.assert_close(scores.losses.sum(1), 200 * torch.stack(losses))
    assert scores.hits.sum(1).tolist() == [int(count) for count in hits]
    assert scores.hits.any()
    for name, gradient in loss_and_gradients(draft, [targets])[1].items():
        torch.testing.assert_close(gradient, reference.get_parameter(name).grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "one_pass"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("cohere", {}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 4}, False),
    ],
)
def test_packed_loss_and_gradients_equal_unpacked(family, settings, one_pass):
    target, draft = tiny_pair(tiny_model(family, **settings))
    assert target.isolates_documents == one_pass
    documents = random_documents(17, 1, 2, 30, 5)
    packed = loss_and_gradients(draft, [packed_lesson(target, documents)])
    alone = loss_and_gradients(draft, [packed_lesson(target, [document]) for document in documents])
    torch.testing.assert_close(packed, alone, atol=2e-4, rtol=1e-4)


def test_heads_run_only_at_trained_positions():
    target, draft = tiny_pair()
    rows = []
    target.model.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    ids, mask = torch.arange(3, 43), torch.arange(40) >= 35
    _, scores = draft(packed_lesson(target, [(ids, mask)]), WEIGHTS)
    assert rows == [5]
    assert scores.losses.shape == (4, 5)


def test_a_batch_with_nothing_trained_gives_every_weight_a_zero_gradient():
    target, draft = tiny_pair()
    total, gradients = loss_and_gradients(draft, [packed_lesson(target, [(torch.arange(9), torch.zeros(9))])])
    assert total == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_attention_in_bfloat16_stays_accurate_when_scores_are_large():
    torch.manual_seed(0)
    steps = (torch.randn(3, 3, 2, 40, 16) + torch.tensor([6.0, 6.0, 0.0]).view(3, 1, 1, 1)).bfloat16()
    exact, rounded = UnrolledAttention([25, 15]), UnrolledAttention([25, 15])
    for step in steps:
        torch.testing.assert_close(rounded(*step).float(), exact(*step.float()), atol=0.03, rtol=0)


def test_the_export_avoids_what_the_servers_misread(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    target, draft = tiny_pair(tiny_model(tie_word_embeddings=True, rope_parameters=rope).bfloat16())
    save_draft(draft, target, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = load_file(tmp_path / "model.safetensors")

    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["tie_word_embeddings"] is False
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]
    assert config["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": [1, 3, 4], "use_aux_hidden_state": True}
    assert (config["rope_theta"], config["rope_scaling"], config["rope_parameters"]) == (500, None, rope)
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"
    assert not {"norm_output", "norm_before_residual", "norm_before_fc", "fc_norm", "target_hidden_size"} & set(config)
    layer = ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    layer += [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    weights = ["embed_tokens", "fc", "norm", "lm_head", *(f"midlayer.{name}" for name in layer)]
    expected = {f"{name}.weight": torch.bfloat16 for name in weights} | {"d2t": torch.int64, "t2d": torch.bool}
    assert {name: tensor.dtype for name, tensor in tensors.items()} == expected


def test_a_draft_saved_to_resume_loads_back_exactly(tmp_path):
    target, draft = tiny_pair(tiny_model().bfloat16())
    save_draft(draft, target, tmp_path, to_resume=True)
    torch.testing.assert_close(load_draft(tmp_path).state_dict(), draft.state_dict(), atol=0, rtol=0)


def test_a_folder_with_another_model_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not hold a draft"):
        load_draft(tmp_path)


@pytest.mark.parametrize(("depth", "layers"), [(4, None), (8, [2, 2, 5]), (8, [2, 4]), (8, [2, 4, 8]), (8, [0, 1, 2])])
def test_layers_that_the_servers_could_not_read_are_refused(depth, layers):
    with pytest.raises(ValueError, match="three increasing numbers"):
        Target(tiny_model(num_hidden_layers=depth), layers)


def test_a_target_with_too_few_layers_is_told_how_many_it_needs():
    with pytest.raises(ValueError, match="has 2 layers, and a draft needs 4 or more"):
        Target(tiny_model(num_hidden_layers=2))


def test_a_target_whose_logits_are_not_its_heads_is_refused():
    model = tiny_model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    with pytest.raises(ValueError, match="does more than apply its head"):
        Target(model)
