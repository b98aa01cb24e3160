"""Every case of the GPU suite, the most important first.

Rows are random words, and the tokenizer is trained on the example chats.
"""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.made_up import Lengths
from benchmarks.random_models import GEMMA3_1B, LFM2_350M, QWEN3_06B, QWEN3_4B, QWEN35_08B, SMALL_MOE, Architecture
from tests.gpu import other_trainers
from tests.gpu.bench import Training, Trees
from tests.gpu.comparisons import gradients, no_false_alarm, planted_fault, step_times, weights_and_record
from tests.gpu.memory import too_large_a_budget, tree_against_plain_row
from tests.gpu.recipes import RECIPES, launch, recipe
from tests.gpu.runner import Case

PAIRS = Lengths(prompt=(128, 768), answer=(32, 384))
SYSTEM_PROMPT = Lengths(system=768, prompt=(16, 128), answer=(32, 256))
LONG_PROMPTS = Lengths(prompt=(512, 768), answer=(32, 128))
LONG_COMPLETIONS = Lengths(prompt=(32, 128), answer=(256, 1024))
GROUPS = {"num_generations": 8}
# With large weights and no norm on queries and keys, attention and routing are as sharp as in a trained model.
_SIZES = QWEN3_06B.sizes | {"num_hidden_layers": 12, "intermediate_size": 512, "initializer_range": 0.06}
TRAINED_LOOKING_MOE = Architecture("MoE", "mixtral", _SIZES | {"num_local_experts": 32, "num_experts_per_tok": 8})

DPO = Training("DPO", PAIRS)
DPO_4B = replace(DPO, model=QWEN3_4B, lora={"target_modules": "all-linear"})
HYBRID = replace(DPO, model=QWEN35_08B)
CONVOLUTIONS = replace(DPO, model=LFM2_350M)
KTO = Training("KTO", PAIRS, batch=8)
REWARD = Training("Reward", PAIRS)
SFT = Training("SFT", SYSTEM_PROMPT, batch=8)
EQUAL_ANSWERS = replace(SFT, lengths=replace(SYSTEM_PROMPT, answer=(128, 128)))
SFT_LORA = replace(SFT, lora={})
SFT_PACKED = Training("SFT", PAIRS, batch=8, settings={"packing": True, "max_length": 2048})
NOTHING_SHARED = Training("SFT", Lengths(prompt=(256, 256), answer=(256, 256)), rows_as="text", batch=8)
PLANNED = replace(SFT, batch=1, accumulation=16, max_batch_tokens=4096)
TOO_LARGE = replace(PLANNED, lengths=PAIRS, max_batch_tokens=32_768, settings={"gradient_checkpointing": False})
GRPO = Training("GRPO", LONG_PROMPTS, batch=8, accumulation=2, settings=GROUPS)
GRPO_HALF = replace(GRPO, lengths=LONG_COMPLETIONS, half_have_equal_rewards=True)
RLOO = replace(GRPO, kind="RLOO", lora={"lora_dropout": 0.0})
DISTILLATION = Training("Distillation", PAIRS)
FLEX = replace(DPO, attention="flex_attention")
FLASH = replace(DPO, attention="flash_attention")
WINDOW = replace(DPO, model=GEMMA3_1B.with_layers(12))
MOE = replace(DPO, model=SMALL_MOE)
SHARP_MOE = replace(DPO, model=TRAINED_LOOKING_MOE)
NO_VARLEN = replace(DPO, has_varlen=False)
TF32 = replace(DPO, dtype=torch.float32, settings={"tf32": True})
AUTOCAST = replace(DPO, dtype=torch.float32, settings={"bf16": True})

TURNS = Lengths(system=384, prompt=(16, 64), answer=(16, 128), turns=6)
TREES = Training("SFT", TURNS, trees=Trees(chats=4, max_length=4096), batch=4)
TREE_HYBRID = replace(TREES, model=QWEN35_08B)
ONE_LARGE_TREE = replace(TREES, lengths=replace(TURNS, turns=72), trees=Trees(chats=1, max_length=16_384))
LONG_CHATS = replace(TURNS, turns=16)
TREE_EPOCH = Training("SFT", LONG_CHATS, trees=Trees(chats=4, max_length=16_384, stock_packs=True), batch=1)


def _gradients(name: str, training: Training, *, folds: bool = True) -> Case:
    return Case(f"gradients: {name}", partial(gradients, training, folds=folds))


def _times(name: str, training: Training, *, folds: bool = True) -> Case:
    return Case(f"time: {name}", partial(step_times, training, folds=folds), alone=True)


CASES = [
    _gradients("DPO", DPO),
    _gradients("DPO, Qwen3.5", HYBRID),
    _gradients("trees, Qwen3.5", TREE_HYBRID),
    _gradients("trees", TREES),
    _gradients("SFT", SFT),
    Case("planted fault: DPO", partial(planted_fault, DPO)),
    Case("gradients: weights, SFT", partial(weights_and_record, EQUAL_ANSWERS)),
    Case("gradients: weights, DPO", partial(weights_and_record, DPO)),
    _gradients("SFT, LoRA with dropout", SFT_LORA),
    _gradients("GRPO", GRPO),
    _gradients("GRPO, half the groups equal", GRPO_HALF),
    _gradients("DPO, mixture of experts", MOE),
    Case("guard: sharp mixture of experts", partial(no_false_alarm, SHARP_MOE)),
    _gradients("DPO, without varlen", NO_VARLEN),
    _gradients("DPO, sliding window", WINDOW),
    _gradients("SFT, max_batch_tokens", PLANNED),
    _gradients("DPO, tf32 without autocast", TF32),
    _gradients("DPO, float32 with autocast", AUTOCAST),
    _times("DPO", DPO),
    _times("trees", TREE_EPOCH),
    _times("SFT, nothing to share", NOTHING_SHARED, folds=False),
    _times("SFT, LoRA with dropout", SFT_LORA),
    _times("GRPO, half the groups equal", GRPO_HALF),
    _times("DPO, 4B with LoRA", DPO_4B),
    _times("DPO, Qwen3.5", HYBRID),
    _times("DPO, short rows", replace(DPO, lengths=PAIRS.divided_by(4))),
    _times("DPO, batch of 16", replace(DPO, batch=16)),
    # FlexAttention compiles for long, so it starts while there is much to run beside it.
    _gradients("DPO, FlexAttention", FLEX),
    _gradients("trees, FlexAttention", replace(TREES, attention="flex_attention")),
    _gradients("DPO, 4B with LoRA", DPO_4B),
    Case("launch: accelerate/fsdp2", partial(launch, "fsdp2")),
    Case("launch: accelerate/single_gpu", partial(launch, "single_gpu")),
    _gradients("DPO, FlashAttention", FLASH),
    _gradients("GRPO, FlashAttention", replace(GRPO, attention="flash_attention")),
    _gradients("DPO, window, FlashAttention", replace(WINDOW, attention="flash_attention")),
    _gradients("trees, FlashAttention", replace(TREES, attention="flash_attention")),
    Case("memory: a tree", partial(tree_against_plain_row, ONE_LARGE_TREE)),
    Case("memory: a tree, Qwen3.5", partial(tree_against_plain_row, replace(ONE_LARGE_TREE, model=QWEN35_08B))),
    _gradients("trees by default, LoRA", replace(TREES, trees=replace(TREES.trees, packs=False), batch=2, lora={})),
    _gradients("trees, sliding window", replace(TREES, model=WINDOW.model)),
    _gradients("trees, mixture of experts", replace(TREES, model=SMALL_MOE, settings={"router_aux_loss_coef": 0.0})),
    _gradients("trees, without varlen", replace(TREES, has_varlen=False)),
    _gradients("DPO, LFM2", CONVOLUTIONS),
    Case("memory: too large a budget", partial(too_large_a_budget, TOO_LARGE)),
    _gradients("KTO", KTO),
    _gradients("reward", REWARD),
    _gradients("RLOO, LoRA", RLOO),
    _gradients("distillation", DISTILLATION),
    _gradients("SFT, packed", SFT_PACKED, folds=False),
    _gradients("SFT, nothing to share", NOTHING_SHARED, folds=False),
    Case("gradients: images", other_trainers.images),
    Case("gradients: MLM", other_trainers.mlm),
    Case("gradients: draft", other_trainers.draft),
    Case("kernels: a draft's attention", other_trainers.draft_attention),
    Case("kernels: packed encoders", other_trainers.encoders_isolate_documents),
    *(Case(f"recipe: {file.parent.name}/{file.stem}", partial(recipe, file)) for file in RECIPES),
]
_IF_TIME_IS_LEFT = [
    _times("SFT, max_batch_tokens", PLANNED),
    _times("GRPO, long prompts", GRPO),
    _times("DPO, without varlen", NO_VARLEN),
    _times("DPO, batch of 2", replace(DPO, batch=2)),
    _times("reward", REWARD),
    _times("KTO", KTO),
    _times("SFT, 4B with LoRA", replace(SFT_LORA, model=QWEN3_4B)),
    _times("DPO, FlashAttention", FLASH),
    _times("DPO, LFM2", CONVOLUTIONS),
    _times("DPO, sliding window", WINDOW),
    _times("DPO, mixture of experts", MOE),
    _times("RLOO, LoRA", RLOO),
    _times("distillation", DISTILLATION),
    _times("trees, Qwen3.5", replace(TREE_HYBRID, lengths=LONG_CHATS, trees=Trees(chats=1, max_length=16_384))),
    _times("DPO, FlexAttention", FLEX),
]
CASES += [replace(case, is_extra=True) for case in _IF_TIME_IS_LEFT]
