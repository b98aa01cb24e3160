"""Stores the samples of the release that `import arrowfeed` finds. From the repository's root:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE/plugin python -m tests.released.make_samples
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import fsspec
import torch
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

import arrowfeed
from tests.chat_server import serving
from tests.released import runs

TEMPLATE = (
    "{% for m in messages %}<|bos|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|eos|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|eos|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|bos|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "max_position_embeddings": 128}
# Pickles stay out of the repository. The tokenizer is stored once for each model, not in each checkpoint.
NOT_KEPT = shutil.ignore_patterns("*.pt", "*.pth", "*.bin", "tokenizer*", "*.jinja", "README.md")


def make_models():
    arrowfeed.train_tokenizer(runs.sentences(0, 200), "bpe", vocab_size=300).save_pretrained("outputs/bpe")
    tokenizer = AutoTokenizer.from_pretrained("outputs/bpe", chat_template=TEMPLATE)
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    shared = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, "initializer_range": 0.2, **ids, **SIZES}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=7, **shared)).save_pretrained("model")
    BertForMaskedLM(BertConfig(num_hidden_layers=1, **shared, **no_dropout)).save_pretrained("encoder")
    for folder in ("model", "encoder"):
        tokenizer.save_pretrained(folder)


def make_checkpoint(name):
    step = runs.RESUMED[name][1]
    steps = runs.train(name, save_steps=step)
    shutil.copytree(f"outputs/{name}/checkpoint-{step}", f"checkpoints/{name}", ignore=NOT_KEPT)
    if name in ("sft-stream-of-datasets", "sft-stream-of-file"):
        late = AutoTokenizer.from_pretrained("model").convert_tokens_to_ids(runs.LATE)
        assert all(late in each["inputs"]["input_ids"] for each in steps[step - 1 : step + 1]), (
            "not in the second window"
        )
    batches = [each["batch"] for each in steps]
    return {"before": batches[:step], "after": batches[step:], "loss": steps[step]["loss"]}


def make_tokenizer():
    trained = arrowfeed.train_tokenizer(runs.sentences(0, 200), "superbpe", vocab_size=340, special_tokens=["<tool>"])
    trained.save_pretrained("tokenizer")
    texts = [*runs.sentences(5, 3), "<tool>Unseen 🙂\n<|eos|>"]
    return {"digest": trained.digest, "ids": {text: list(trained.encode(text)) for text in texts}}


def make_mlm_state():
    stream = runs.mlm_stream()
    rows = iter(stream)
    list(islice(rows, 60))
    return {"state": stream.state_dict(), "after": [runs.digest_of(row) for row in islice(rows, 30)]}


def make_prepared_folders():
    for name in runs.PREPARED:
        cache = "cache" if name in ("packed", "mixture") else "outputs/cache"
        runs.prepare(name, "--output_dir", f"prepared/{name}", "--prepare_cache_dir", cache)
    assert len(list(Path("prepared/shards/train").glob("*.arrow"))) > 1


def make_cache_at_a_url():
    runs.prepare("packed", "--prepare_cache_dir", "memory://cache")
    fsspec.filesystem("memory").get("memory://cache", "url-cache", recursive=True)


def make_stopped_regeneration():
    """Kill a run while it waits for an answer. Return the answers that it had got."""
    reached, killed, answers = threading.Event(), threading.Event(), []

    def reply(request):
        if request["messages"][-1]["content"] == "F":
            reached.set()
            killed.wait()
            return 503
        answers.append(f"stored {len(answers)}")
        return {"content": answers[-1]}

    with serving(reply) as server:
        line = runs.regenerate_line(server.server_port)
        with subprocess.Popen([sys.executable, "-m", "arrowfeed", *line.split()]) as process:
            try:
                assert reached.wait(300)
            finally:
                process.kill()
        killed.set()
    return answers


def make():
    runs.write_data()
    make_models()
    make_prepared_folders()
    make_cache_at_a_url()
    expected = {
        "versions": {name: version(name) for name in ("datasets", "tokenizers", "torch", "transformers", "trl")},
        "prepared": {name: runs.train_on_prepared(name) for name in runs.PREPARED},
        "splits": {name: runs.splits_of(name, arrowfeed.load_data) for name in runs.PREPARED},
        "resumed": {name: make_checkpoint(name) for name in runs.RESUMED},
        "tokenizer": make_tokenizer(),
        "mlm_state": make_mlm_state(),
        "specforge": runs.specforge_files(),
        "speculators": runs.speculators_files("outputs/speculators"),
        "regenerate": make_stopped_regeneration(),
        "inspect_keys": runs.inspect_keys(),
    }
    shutil.copytree("outputs/draft", "draft", ignore=lambda _, names: set(names) - {"config.json", "model.safetensors"})
    shutil.copytree("outputs/speculators", "speculators", ignore=NOT_KEPT)
    expected["draft_loss"] = runs.draft_loss(draft_path="draft")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    samples = Path(__file__).resolve().parent / "samples" / arrowfeed.__version__
    if samples.exists():
        raise SystemExit(f"{samples} exists. Remove it only if this is that release itself, and not later work.")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["ARROWFEED_CACHE"] = str(Path(scratch, "outputs", "cache"))
        make()
        for manifest in Path("prepared").glob("*/arrowfeed.json"):  # It names the source files by absolute paths.
            manifest.write_text(manifest.read_text().replace(str(Path.cwd()), "/samples"))
        shutil.copytree(".", samples, ignore=shutil.ignore_patterns("outputs", "*.jsonl", "*.yaml"))
