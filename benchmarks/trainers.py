"""Times a real trainer's `_prepare_dataset`, whole: for arrowfeed, the engine's loading and the sample check too.

arrowfeed begins to read a path and to load the engine earlier, so then the time starts at the call of the constructor.
"""

import time
import warnings
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset, load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

import arrowfeed
from benchmarks import vocabularies, workloads
from benchmarks.harness import stopwatch


def tokenizer_with(template: str | None = None, stand_in: str | None = None) -> Any:
    """`template` names one of TRL's. Without a stand-in, the vocabulary is SmolLM2's."""
    tokenizer = vocabularies.load(stand_in) if stand_in else AutoTokenizer.from_pretrained(workloads.TOKENIZER)
    if template is not None:
        tokenizer.chat_template = getattr(trl.chat_template_utils, f"{template}_chat_template")
    return tokenizer


def preparation(package: Any, kind: str, dataset: Any, tokenizer: Any, **settings: Any) -> tuple[float, Any]:
    """Return the seconds, and the trainer."""
    starts, ends = [], []

    class Timed(getattr(package, f"{kind}Trainer")):
        def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
            starts.append(time.perf_counter())
            prepared = super()._prepare_dataset(*args, **kwargs)
            ends.append(time.perf_counter())
            return prepared

    warnings.simplefilter("ignore")
    quiet = {"print_report": False} if package is arrowfeed else {}
    args = getattr(package, f"{kind}Config")("outputs/benchmark", use_cpu=True, bf16=False, **quiet, **settings)
    references = {"ref_model": _tiny_model(kind, tokenizer)} if kind in ("DPO", "KTO") else {}
    model = _tiny_model(kind, tokenizer)
    if isinstance(dataset, str | Path):
        starts.append(time.perf_counter())
    trainer = Timed(model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **references)
    if package is arrowfeed and trainer.prepare_reports["train"].path != "fast":
        raise RuntimeError(f"The fast path did not run.\n{trainer.prepare_reports['train']}")
    return ends[-1] - starts[0], trainer


def with_stock(kind: str, source: Dataset | Path, tokenizer: Any, **settings: Any) -> tuple[float, Any]:
    """Like `preparation`, for stock TRL on two processes. It takes no path, so the time to load a file is added."""
    with stopwatch() as loading:
        dataset = load_dataset("json", data_files=str(source), split="train") if isinstance(source, Path) else source
    with arrowfeed.fork_safe(2):
        seconds, trainer = preparation(trl, kind, dataset, tokenizer, dataset_num_proc=2, **settings)
    return loading.seconds + seconds, trainer


def _tiny_model(kind: str, tokenizer: Any) -> Any:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), num_labels=1, **sizes)
    return (LlamaForSequenceClassification if kind == "Reward" else LlamaForCausalLM)(config)
