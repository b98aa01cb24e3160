"""Training steps with folded batches against stock TRL's, and a simulation of balanced ranks.

    python -m benchmarks.steps --preferences FILE --labelled FILE [Reward DPO KTO GRPO ranks]

Each file may have any shape that arrowfeed reads. Both sides train SmolLM2-135M in float32 on the same batches.
"""

import argparse
import resource
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset

import arrowfeed
from arrowfeed.rows.balancing import deal
from arrowfeed.rows.passes import Limits, PassLayout, Planner
from arrowfeed.training.examples import RememberingCollator
from arrowfeed.training.folding import folding
from arrowfeed.training.folding.cost import LayerSizes
from benchmarks import workloads
from benchmarks.harness import cold, print_table

BATCH, MAX_LENGTH, CHECKED_STEPS = 4, 1024, 2
GENERATIONS, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 768, 64


class Clock(transformers.TrainerCallback):
    """Times each step, and within it the decoders' forward and backward passes. It leaves generation out."""

    def __init__(self) -> None:
        self.steps: list[defaultdict[str, float]] = []
        self._started: dict[str, float] = {}

    def start(self, name: str) -> None:
        self._started[name] = time.perf_counter()

    def stop(self, name: str, under: str | None = None) -> None:
        if name in self._started:
            self.steps[-1][under or name] += time.perf_counter() - self._started.pop(name)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(defaultdict(float))
        self.start("step")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.stop("step")

    def watch(self, decoder: Any) -> None:
        def after(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            self.stop("decoder", "generation" if kwargs.get("use_cache") else None)
            self.steps[-1]["tokens"] += 0 if kwargs.get("use_cache") else self.steps[-1]["embedded"]
            if output.last_hidden_state.requires_grad:
                output.last_hidden_state.register_hook(lambda _: self.start("decoder"))

        def count(module: Any, args: Any) -> None:
            self.steps[-1]["embedded"] = args[0].numel()

        decoder.embed_tokens.register_forward_pre_hook(count)
        decoder.register_forward_pre_hook(lambda *_: self.start("decoder"))
        decoder.register_forward_hook(after, with_kwargs=True)
        decoder.embed_tokens.weight.register_post_accumulate_grad_hook(lambda _: self.stop("decoder"))


def plain_rows(kind: str, file: str, tokenizer: Any) -> Dataset:
    """The file in the form that stock TRL reads."""
    from arrowfeed.core.notes import Notes
    from arrowfeed.schema.clean_rows import clean_preferences
    from arrowfeed.schema.preference_shapes import detect_preferences
    from arrowfeed.schema.shapes import ShapeSettings

    if kind == "GRPO":
        texts = (tokenizer(text).input_ids for text in workloads.text()["text"][:2000])
        prompts = [tokenizer.decode(ids[:PROMPT_TOKENS]) for ids in texts if len(ids) > PROMPT_TOKENS]
        return Dataset.from_dict({"prompt": [[{"role": "user", "content": prompt}] for prompt in prompts]})
    table = arrowfeed.load_data(file).data.table
    return Dataset.from_list(
        clean_preferences(detect_preferences(table, ShapeSettings(), kind.lower()).read(table, Notes()))
    )


def train(is_ours: bool, kind: str, file: str, steps: int) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    package, tokenizer, clock = (
        arrowfeed if is_ours else trl,
        transformers.AutoTokenizer.from_pretrained(workloads.TOKENIZER),
        Clock(),
    )
    transformers.set_seed(0)
    loader = transformers.AutoModelForSequenceClassification if kind == "Reward" else transformers.AutoModelForCausalLM
    models = [
        loader.from_pretrained(workloads.TOKENIZER, dtype=torch.float32, num_labels=1)
        for _ in range(1 + (kind in ("DPO", "KTO")))
    ]
    for model in models:
        clock.watch(model.model)
    given = {"ref_model": models[1]} if models[1:] else {}
    settings = {"per_device_train_batch_size": BATCH, "max_length": MAX_LENGTH}
    if kind == "GRPO":
        given = {"reward_funcs": lambda completions, **_: [float(len(str(each))) for each in completions]}
        settings = {
            "per_device_train_batch_size": GENERATIONS,
            "num_generations": GENERATIONS,
            "max_completion_length": COMPLETION_TOKENS,
        }
    quiet = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
    }
    plan = folding.plan_fold
    folding.plan_fold = lambda *args: (clock.start("planning"), plan(*args), clock.stop("planning"))[1]
    with tempfile.TemporaryDirectory() as folder:
        args = getattr(package, f"{kind}Config")(folder, max_steps=CHECKED_STEPS + steps, **quiet, **settings)
        data = plain_rows(kind, file, tokenizer)
        trainer = getattr(package, f"{kind}Trainer")(
            models[0], args=args, train_dataset=data, processing_class=tokenizer, callbacks=[clock], **given
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    logs, timed = trainer.state.log_history[CHECKED_STEPS:-1], clock.steps[CHECKED_STEPS:]
    seconds = {
        name: statistics.mean(step[name] for step in timed) for name in ("step", "decoder", "generation", "planning")
    }
    return seconds | {
        "first": statistics.mean(step["step"] - step["generation"] for step in clock.steps[:CHECKED_STEPS]),
        "losses": [entry["loss"] for entry in logs],
        "tokens": sum(step["tokens"] for step in timed),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def compared(kind: str, file: str, steps: int) -> list[Any]:
    stock, ours = (cold(train, is_ours, kind, file, steps) for is_ours in (False, True))
    if not np.allclose(ours["losses"], stock["losses"], atol=2e-3):
        raise RuntimeError(f"Not the same training: the losses are {ours['losses']} and {stock['losses']}.")
    for side in (stock, ours):
        side["step"] -= side["generation"]
    times = [
        f"{stock[name]:.1f} / {ours[name]:.1f} = {stock[name] / ours[name]:.2f}x"
        for name in ("decoder", "step", "first")
    ]
    planning, memory = f"{ours['planning'] / ours['step']:.3%}", f"{stock['memory']:.1f} / {ours['memory']:.1f}"
    return [kind, f"{stock['tokens'] / ours['tokens']:.2f}x", *times, planning, memory]


def slowest_over_mean(file: str, kind: str, ranks: int) -> list[str]:
    """Of the estimated costs, averaged over 200 steps of examples that are drawn at random."""
    warnings.simplefilter("ignore")
    settings = {"loss_type": "apo_zero_unpaired"} if kind == "kto" else {}
    prepared = arrowfeed.prepare_dataset(
        file, workloads.TOKENIZER, kind, max_length=MAX_LENGTH, print_report=False, **settings
    )
    sizes = LayerSizes.of(transformers.AutoConfig.from_pretrained(workloads.TOKENIZER))
    limits = Limits(layout=PassLayout.SHARED, break_even=sizes.weights / sizes.query_width)
    collate = RememberingCollator(prepared.collator.collate)
    costs = [Planner([collate([row]).drawn[0].example], limits).work[0] for row in prepared.dataset]
    steps = np.random.default_rng(0).choice(costs, (200, ranks * BATCH))
    totals = [steps.reshape(-1, ranks, BATCH).sum(2), np.array([step[deal(step, ranks)].sum(1) for step in steps])]
    return [f"{(each.max(1) / each.mean(1)).mean():.3f}" for each in totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["Reward", "DPO", "KTO", "GRPO", "ranks"])
    parser.add_argument("--preferences", default="examples/data/preferences.jsonl", help="pairs, for reward and DPO")
    parser.add_argument("--labelled", default="examples/data/kto.jsonl", help="examples with a label, for KTO")
    parser.add_argument("--steps", type=int, default=3, help="to time, after the two in which folding is checked")
    args = parser.parse_args()
    header = ["trainer", "token ratio", "decoder", "whole step", "each of the first two", "planning", "peak GiB"]
    for kind in (name for name in args.names if name != "ranks"):
        print_table(header, [compared(kind, args.labelled if kind == "KTO" else args.preferences, args.steps)])
    if "ranks" in args.names:
        cases = [
            (file, kind, ranks)
            for file, kind in ((args.preferences, "dpo"), (args.labelled, "kto"))
            for ranks in (8, 64)
        ]
        print_table(
            ["data", "ranks", "as drawn", "balanced"], [[*case[1:], *cold(slowest_over_mean, *case)] for case in cases]
        )


if __name__ == "__main__":
    main()
