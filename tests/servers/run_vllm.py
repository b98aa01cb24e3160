"""Decode with vLLM's own engine on a CPU: `run_vllm.py TARGET DRAFT JOB.json RESULT.pt`.

The wheel has no compiled CPU kernels. So paged attention and its cache write are the torch functions below, and the
other layers take their plain torch form. Configs, loading, scheduling, drafting and verification are all vLLM's.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
from vllm import LLM, SamplingParams, _cpu_ops


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, slots of a block, head size]. A negative slot marks padding."""
    used, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[used] // size, :, slots[used] % size] = new[used]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **_):
    """Plain causal attention, so a target's sliding window has to be longer than the text."""
    for start, end, length, blocks in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table, strict=False):
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        seen = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def start(target, draft, job):
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    return LLM(
        target,
        speculative_config={"method": "eagle3", "model": draft, "num_speculative_tokens": job["steps"]},
        dtype="float32",
        max_model_len=job["max_length"],
        max_num_seqs=1,
        kv_cache_memory_bytes=2**28,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        enforce_eager=True,
        distributed_executor_backend="uni",
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        **job["options"],
    ).llm_engine


def decode(engine, draft, prompt, count):
    features, logits, lengths = [], [], []
    settings = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    engine.add_request(str(prompt), {"prompt_token_ids": prompt}, settings)
    with (
        draft.model.fc.register_forward_hook(lambda _, inputs, output: features.append(inputs[0].clone())),
        draft.logits_processor.register_forward_hook(lambda _, inputs, output: logits.append(output[0].clone())),
    ):
        while engine.has_unfinished_requests():
            for request in engine.step():
                tokens = list(request.outputs[0].token_ids)
                lengths.append(len(tokens) - sum(lengths))
    return {"features": features[0], "logits": torch.stack(logits), "tokens": tokens, "round_lengths": lengths[1:]}


def main(target, draft_folder, job_file, result_file):
    job = json.loads(Path(job_file).read_text())
    engine = start(target, draft_folder, job)
    draft = engine.model_executor.driver_worker.worker.model_runner.speculator.model
    weights = {name.replace("draft_id_to_target_id", "d2t"): weight.data for name, weight in draft.named_parameters()}
    runs = [decode(engine, draft, prompt, job["new_tokens"]) for prompt in job["prompts"]]
    torch.save({"weights": weights, "runs": runs}, result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
