"""EAGLE-3 training steps against SpecForge's model and loss: `python -m benchmarks.draft_steps`.

Both train the same draft for the same random target on the same conversations, with their default settings, and both
run the target in each step. SpecForge takes one conversation to a batch, so it has no padding. Its loss is a Triton
kernel, which a CPU cannot run, so the formula takes its place. It runs with torch.compile, as it ships, and without.
Each contestant has a new process, and an epoch to warm up in before the one that is timed.
"""

import argparse
import ctypes
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import workloads
from benchmarks.harness import cold, print_table, stopwatch

TARGET = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "num_attention_heads": 4}
CONTESTANTS = ("SpecForge", "SpecForge, compiled", "arrowfeed")


def trainer_in(folder: str, rows: int, *, packing: bool) -> Any:
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PrinterCallback

    from arrowfeed import DraftConfig, DraftTrainer

    tokenizer = AutoTokenizer.from_pretrained(workloads.TOKENIZER)
    torch.manual_seed(0)
    target = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **TARGET))
    quiet = {"report_to": "none", "disable_tqdm": True, "print_report": False, "logging_strategy": "no"}
    args = DraftConfig(folder, use_cpu=True, num_train_epochs=1, save_strategy="no", packing=packing, **quiet)
    trainer = DraftTrainer(target, args, workloads.chat().select(range(rows)), processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def specforge_epoch(trainer: Any) -> Callable[[], None]:
    import torch
    from safetensors.torch import load_file

    @torch.compile
    def soft_cross_entropy(logits: Any, teacher: Any, mask: Any) -> Any:
        return -(mask * teacher * logits.log_softmax(-1)).sum(-1).mean()

    sys.modules["specforge.core.loss"] = SimpleNamespace(LogSoftmaxLoss=SimpleNamespace(apply=soft_cross_entropy))
    from specforge.algorithms.eagle3.model import OnlineEagle3Model
    from specforge.modeling.auto import AutoDraftModelConfig
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
    from specforge.utils import padding

    trainer.save_model()
    args, target, folder = trainer.args, trainer.target, Path(trainer.args.output_dir)
    draft = LlamaForCausalLMEagle3(AutoDraftModelConfig.from_file(folder / "config.json"))
    draft.load_state_dict(load_file(folder / "model.safetensors"))
    draft.freeze_embedding()
    model, weights = OnlineEagle3Model(draft, args.ttt_length), [own for own in draft.parameters() if own.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.learning_rate, fused=True)

    def epoch() -> None:
        for row in trainer.train_dataset:
            ids, mask = torch.tensor([row["input_ids"]]), torch.tensor([row["loss_mask"]])
            with torch.no_grad():
                features, last = target.states(ids, use_cache=False)
                logits = padding(target.logits(last)[None], left=False)
            losses, *_ = model(padding(ids, left=False), torch.ones_like(ids), logits, mask[..., None], features[None])
            sum(weight * loss for weight, loss in zip(args.step_weights, losses, strict=True)).backward()
            torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name: str, rows: int) -> tuple[int, int, float, float]:
    """All tokens, the trained ones, seconds, and the most memory above what is held between steps."""
    import torch

    warnings.simplefilter("ignore")
    torch.compiler.set_stance("default" if name.endswith("compiled") else "force_eager")
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_in(folder, rows, packing=name == "arrowfeed")
        epoch = trainer.train if name == "arrowfeed" else specforge_epoch(trainer)
        epoch()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before = megabytes("VmRSS")
        with stopwatch() as watch:
            epoch()
    masks = list(trainer.train_dataset["loss_mask"])
    return sum(map(len, masks)), sum(map(sum, masks)), watch.seconds, megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8, help="conversations of the chat workload")
    rows = parser.parse_args().rows
    workloads.chat()
    results = {name: cold(measure, name, rows) for name in CONTESTANTS}
    [(tokens, trained)] = {result[:2] for result in results.values()}
    print(f"{rows} conversations, {tokens:,} tokens, {trained:,} of them trained\n")
    print_table(
        ["", "Trained tokens a second", "arrowfeed against it", "Peak memory of the steps"],
        [
            [name, f"{trained / seconds:.0f}", f"{seconds / results['arrowfeed'][2]:.1f}x", f"{peak:,.0f} MB"]
            for name, (_, _, seconds, peak) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
