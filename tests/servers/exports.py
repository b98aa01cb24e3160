"""Exported drafts in vLLM, SGLang and speculators. Only `make test-servers` collects this file, which takes minutes."""

import functools
import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from arrowfeed import DraftConfig, DraftTrainer
from arrowfeed.training.eagle3.decoding import speculative_decode
from arrowfeed.training.eagle3.export import load_draft
from arrowfeed.training.eagle3.target import Target
from tests.servers.environments import run_in
from tests.support import ROOT
from tests.training.eagle3.tiny import VOCAB_SIZE, tiny_model

STEPS, NEW_TOKENS = 3, 16
# The draft is trained on a part of the answer to the first, so that proposals are accepted as well as refused.
PROMPTS = [[100, 101, 102, 103], [7, 150, 33, 9, 61, 18]]
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

# None of these is a default of LlamaConfig, to which a loader would fall back if it missed the key.
SHAPE = {"head_dim": 32, "rms_norm_eps": 1e-3}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
ODD_WIDTH = {"num_attention_heads": 6, **ROTARY}
# SGLang's kernels for experts are compiled ones.
DENSE = {"first_k_dense_replace": 8, "moe_layer_freq": 1}
GEMMA = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 4}
# On a CPU, SGLang takes no other rotary for DeepSeek.
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128, "mscale": 1, "mscale_all_dim": 1}
DEEPSEEK = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32)
DEEPSEEK |= {"num_key_value_heads": 4, "max_position_embeddings": 256, "rope_parameters": YARN, **DENSE}
DEEPSEEK["rms_norm_eps"] = 1e-6  # The norms inside its attention have this one in transformers, whatever the config.
# The target's family, its settings and those of the draft.
CASES = {
    "reduced-vocabulary": ("llama", ROTARY, {}),
    "whole-vocabulary": ("llama", {"tie_word_embeddings": True, **ROTARY}, {"draft_vocab_size": VOCAB_SIZE}),
    "chosen-layers": ("qwen3", ROTARY, {"target_layers": [1, 3, 7]}),
    "odd-width-seed": ("seed_oss", ODD_WIDTH, {}),
    "odd-width-glm": ("glm4_moe", {**ODD_WIDTH, **DENSE}, {}),
    # vLLM gives the draft Gemma 3's scaled embedding. With a real model's epsilon, the norm removes the scale.
    "gemma3": ("gemma3_text", {**GEMMA, "rms_norm_eps": 1e-6}, {}),
    "gemma4": ("gemma4_text", {**GEMMA, "global_head_dim": 64, "hidden_size_per_layer_input": 0}, {}),
    "deepseek": ("deepseek_v3", DEEPSEEK, {"target_layers": [2, 4, 6]}),
    "deepseek-from-3": ("deepseek_v3", DEEPSEEK, {"target_layers": [3, 4, 6]}),
}
RELEASED = "released-0.1.0"
IN_BOTH = ["reduced-vocabulary", "whole-vocabulary", "chosen-layers", "gemma4", RELEASED]
SERVED = [("vllm", case) for case in (*IN_BOTH, "odd-width-seed", "gemma3")]
SERVED += [("sglang", case) for case in (*IN_BOTH, "odd-width-glm", "deepseek")]
# vLLM's own Gemma 3 cannot hand over its states.
OPTIONS = {("vllm", "gemma3"): {"model_impl": "transformers"}}


def trained_draft(folder, tokenizer, family, target_settings, draft_settings):
    model = tiny_model(family, **{**SHAPE, **target_settings})
    model.save_pretrained(folder / "target")
    prompt = torch.tensor(PROMPTS[:1])
    ids = model.eval().generate(prompt, do_sample=False, max_new_tokens=10, eos_token_id=None)
    data = Dataset.from_dict({"input_ids": ids.tolist(), "loss_mask": [[0] * 4 + [1] * 10]})
    settings = {"max_steps": 60, "learning_rate": 0.02, "ttt_length": STEPS, "draft_vocab_size": 120, **draft_settings}
    args = DraftConfig(str(folder / "draft"), use_cpu=True, report_to="none", save_strategy="no", **settings)
    trainer = DraftTrainer(model, args, data, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return folder / "draft"


def released_draft(folder):
    """The sample has no target, so it gets a random one with its embedding."""
    draft = ROOT / "tests/released/samples/0.1.0/draft"
    model = tiny_model(vocab_size=300, hidden_size=8, **SHAPE)
    model.get_input_embeddings().weight.data = load_file(draft / "model.safetensors")["embed_tokens.weight"]
    model.save_pretrained(folder / "target")
    return draft


@pytest.fixture(scope="module")
def folders_of(tmp_path_factory, small):
    @functools.cache
    def target_and_draft(case):
        folder = tmp_path_factory.mktemp(case)
        draft = released_draft(folder) if case == RELEASED else trained_draft(folder, small, *CASES[case])
        return folder / "target", draft

    return target_and_draft


def our_pair(target_folder, draft_folder):
    draft = load_draft(draft_folder)
    model = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    return Target(model, draft.config.eagle_aux_hidden_state_layer_ids), draft


def our_tensors(draft_folder):
    tensors = load_file(Path(draft_folder, "model.safetensors"))
    return {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}


def served(server, target_folder, draft_folder, scratch, **changes):
    job = {"prompts": PROMPTS, "steps": STEPS, "new_tokens": NEW_TOKENS, "max_length": 128, "options": {}, **changes}
    (scratch / "job.json").write_text(json.dumps(job))
    run_in(server, f"run_{server}.py", target_folder, draft_folder, scratch / "job.json", scratch / "result.pt")
    return torch.load(scratch / "result.pt")


def check_weights(theirs, draft_folder):
    """Equal sets of names: no parameter of theirs is left as it began, and no tensor of ours is passed over."""
    ours = our_tensors(draft_folder)
    ours.pop("t2d", None)  # It says the same as d2t, and is for trainers.
    for fused, parts in FUSED.items():
        first = next(name for name in ours if parts[0] in name)
        ours[first.replace(parts[0], fused)] = torch.cat([ours.pop(first.replace(parts[0], part)) for part in parts])
    theirs = {name.removeprefix("model."): unpadded(weight) for name, weight in theirs.items()}
    torch.testing.assert_close(theirs, {name: unpadded(tensor) for name, tensor in ours.items()}, atol=0, rtol=0)


def unpadded(tensor):
    """The servers round some sizes up, and fill with zeros."""
    return tensor[tensor.any(1)][:, tensor.any(0)] if tensor.ndim == 2 else tensor


def check_run(run, prompt, target, draft):
    logits = []
    with draft.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output[0])):
        # Further than the server, since we shorten the proposals that would pass the end.
        ours = speculative_decode(target, draft, prompt, steps=STEPS, max_new_tokens=NEW_TOKENS + 2 * STEPS, stop=())
    assert run["tokens"][:NEW_TOKENS] == ours.tokens[:NEW_TOKENS]
    torch.testing.assert_close(run["features"], target.states(torch.tensor([prompt]))[0], **CLOSE)
    rounds = len(run["round_lengths"]) - 1  # The last one may be cut short.
    torch.testing.assert_close(run["logits"][: rounds * STEPS], torch.stack(logits[: rounds * STEPS]), **CLOSE)
    assert run["round_lengths"][:rounds] == ours.round_lengths[:rounds]


@pytest.mark.parametrize(("server", "case"), SERVED)
def test_a_server_loads_every_tensor_and_proposes_what_we_do(server, case, folders_of, tmp_path):
    target_folder, draft_folder = folders_of(case)
    result = served(server, target_folder, draft_folder, tmp_path, options=OPTIONS.get((server, case), {}))

    check_weights(result["weights"], draft_folder)
    for prompt, run in zip(PROMPTS, result["runs"], strict=True):
        check_run(run, prompt, *our_pair(target_folder, draft_folder))
    lengths = {length for run in result["runs"] for length in run["round_lengths"][:-1]}
    assert case == RELEASED or {1, STEPS + 1} <= lengths


@pytest.mark.parametrize("case", ["gemma3", "deepseek-from-3"])
def test_sglang_still_feeds_some_drafts_other_states_than_they_were_trained_on(case, folders_of, tmp_path):
    """Once this fails, the warning about that target can go."""
    target, _ = our_pair(*folders_of(case))
    (run,) = served("sglang", *folders_of(case), tmp_path, prompts=PROMPTS[:1], new_tokens=2)["runs"]
    features, last = target.states(torch.tensor(PROMPTS[:1]))

    assert run["tokens"][0] == target.logits(last[-1]).argmax()
    assert not torch.allclose(run["features"], features, atol=0.1)


@pytest.mark.parametrize("case", ["reduced-vocabulary", "whole-vocabulary", "odd-width-glm", RELEASED])
def test_speculators_converts_a_draft_to_one_with_the_same_logits(case, folders_of, tmp_path):
    target, draft = our_pair(*folders_of(case))
    ids = torch.tensor(PROMPTS[0] + PROMPTS[1])
    features, _ = target.states(ids[None])
    torch.save({"ids": ids, "features": features, "steps": STEPS}, tmp_path / "job.pt")
    run_in("speculators", "run_speculators.py", *folders_of(case), tmp_path / "job.pt", tmp_path / "result.pt")
    theirs = torch.load(tmp_path / "result.pt")

    torch.testing.assert_close(theirs["weights"], our_tensors(folders_of(case)[1]), atol=0, rtol=0)
    assert theirs["layers"] == list(target.layers)
    for step, states in enumerate(draft.unroll(features, target.embed(ids), torch.arange(len(ids)), STEPS)):
        slots = len(ids) - step - 1  # The others are fed tokens from beyond the end.
        torch.testing.assert_close(theirs["logits"][step][:slots], draft.logits(states[:slots]), **CLOSE)
