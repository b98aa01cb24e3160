"""Decode with SGLang's own scheduler on a CPU: `run_sglang.py TARGET DRAFT JOB.json RESULT.pt`.

Its compiled kernels are not installed. Attention, the draft's tree, verification and the cache's bookkeeping run as
SGLang's Triton kernels, interpreted, and the other layers take their plain torch form. No computation is ours.
"""

import json
import os
import sys
from array import array
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch

# It has to find torchvision missing before that gets a stand-in.
import transformers.image_processing_utils  # noqa: F401


class Absent(ModuleType):
    """Stands in for a package. Any name can be imported from it, but calling one is an error."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} is only a stand-in.")


class AbsentPackages:
    NAMES = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")

    def find_spec(self, name, *_):
        return ModuleSpec(name, self) if name.startswith(self.NAMES) else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def start(target, draft, job, rendezvous):
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=rendezvous.as_uri())
    sys.meta_path.insert(0, AbsentPackages())
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
    from sglang.srt.managers.scheduler import Scheduler, SpawnRanks, publish
    from sglang.srt.mem_cache import allocation
    from sglang.srt.server_args import PortArgs, ServerArgs
    from sglang.srt.speculative import eagle_utils

    # For Intel's GPUs these modules have a Triton form of each kernel that is compiled for a CPU.
    for module in (allocation, cache_locs, cache_move, eagle, eagle_utils, spec_tree):
        module._is_cpu, module._is_xpu = False, True
    # Gemma 4 chooses its kernels as it is imported. The modules that it shares with Gemma 3 must still see a CPU.
    import_module("sglang.srt.models.gemma3_causal")
    with patch("sglang.srt.utils.is_cpu", return_value=False):
        import_module("sglang.srt.models.gemma4_causal")
    args = ServerArgs(
        model_path=target,
        speculative_algorithm="EAGLE3",
        speculative_draft_model_path=draft,
        speculative_num_steps=job["steps"],
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=job["steps"] + 1,
        device="cpu",
        dtype="float32",
        attention_backend="triton",
        triton_attention_num_kv_splits=1,
        context_length=job["max_length"],
        max_total_tokens=4 * job["max_length"],
        max_running_requests=1,
        disable_radix_cache=True,
        disable_overlap_schedule=True,
        skip_tokenizer_init=True,
        watchdog_timeout=10**6,  # It would signal the parent, which here is pytest.
        **job["options"],
    )
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    return Scheduler(args, PortArgs.init_new(args))


def decode(scheduler, draft, prompt, count):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    features, logits, lengths = [], [], []
    settings = SamplingParams(temperature=0, max_new_tokens=count, ignore_eos=True)
    settings.normalize(None)
    request = Req(str(prompt), None, array("q", prompt), settings, vocab_size=draft.config.vocab_size)
    scheduler._add_request_to_queue(request)
    with (
        draft.model.fc.register_forward_hook(lambda _, inputs, output: features.append(inputs[0].clone())),
        draft.logits_processor.register_forward_hook(lambda *call: logits.append(call[-1].next_token_logits.clone())),
    ):
        while not request.finished():
            plan = scheduler.get_next_batch_to_run(scheduler.running_batch, scheduler.last_batch)
            scheduler.running_batch, scheduler.last_batch = plan.running_batch, plan.batch_to_run
            scheduler.process_batch_result(plan.batch_to_run, scheduler.run_batch(plan.batch_to_run))
            lengths.append(len(request.output_ids) - sum(lengths))
            # After a verification the draft reads the whole proposal, and goes on from the last accepted slot.
            logits[-1] = logits[-1][lengths[-1] - 1 :] if len(logits[-1]) > 1 else logits[-1]
    tokens, logits = list(request.output_ids), torch.stack([rows[0] for rows in logits])
    return {"features": features[0], "logits": logits, "tokens": tokens, "round_lengths": lengths[1:]}


@torch.no_grad()
def main(target, draft_folder, job_file, result_file):
    job = json.loads(Path(job_file).read_text())
    scheduler = start(target, draft_folder, job, Path(result_file).resolve().with_suffix(".rendezvous"))
    draft = scheduler.draft_worker.draft_worker.draft_runner.model
    weights = {name: weight.data for name, weight in draft.named_parameters()}
    if draft.hot_token_id is not None:
        weights["d2t"] = draft.hot_token_id - torch.arange(len(draft.hot_token_id))
    runs = [decode(scheduler, draft, prompt, job["new_tokens"]) for prompt in job["prompts"]]
    torch.save({"weights": weights, "runs": runs}, result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
