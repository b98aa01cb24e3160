"""Real tokenizers, tiny models and real processes for the tests."""

import functools
import json
import os
import random
import signal
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from arrowfeed.core.names import TRACE

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = [
    "the",
    "a",
    "model",
    "learns",
    "from",
    "tokens",
    "1024",
    "café",
    "日本語",
    "🙂",
    "it's",
    "\n",
    "  ",
    "x=1;",
    "Hello,",
]


def fresh_tokenizer(name=SMOLLM):
    """From its downloaded folder, which needs no request, once that has both the tokenizer and its settings."""
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoTokenizer

    files = [try_to_load_from_cache(name, file) for file in ("tokenizer.json", "tokenizer_config.json")]
    is_whole = all(isinstance(file, str) for file in files)
    return AutoTokenizer.from_pretrained(str(Path(files[0]).parent) if is_whole else name)


def without_digit_split(tokenizer):
    """SmolLM2's file splits digits, a step that only early transformers 5 keeps and that gigatoken is not given."""
    from tokenizers import pre_tokenizers

    backend = tokenizer.backend_tokenizer
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence) and "Digits" in repr(backend.pre_tokenizer):
        backend.pre_tokenizer = backend.pre_tokenizer[1]
    return tokenizer


@functools.cache
def _small_vocabulary(size=2048):
    tokenizer = without_digit_split(fresh_tokenizer())
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    vocab = {token: number for token, number in spec["model"]["vocab"].items() if number < size}
    merges = [pair for pair in spec["model"]["merges"] if {*pair, "".join(pair)} <= vocab.keys()]
    spec["model"].update(vocab=vocab, merges=merges)
    return json.dumps(spec), tokenizer.chat_template


def small_tokenizer():
    """SmolLM2's tokenizer cut to its first 2,048 tokens, which makes models and fingerprints far quicker."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    spec, template = _small_vocabulary()
    specials = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(spec), chat_template=template, **specials)


def tiny_llama(tokenizer, seed=0, **overrides):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": len(tokenizer), **sizes, **overrides}))


def sentence(rng: random.Random, most_words=12):
    """Never blank, since a blank answer is a bad row."""
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, most_words)))
    return text if text.strip() else f"a{text}"


def without_trace(rows):
    """Rows that are alike but for where they are from."""
    return [{name: value for name, value in row.items() if name != TRACE} for row in rows]


def run_python(*args, timeout=240, env=None, cwd=ROOT, check=True):
    """Run Python in a process group of its own, all of which is ended on a timeout."""
    command = [sys.executable, *map(str, args)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "plugin"), str(ROOT)]), **(env or {})}
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert not check or process.returncode == 0, f"{stdout[-3000:]}\n{stderr[-6000:]}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_ranks(ranks, *args, **options):
    """Run a script, or `"-m", module`, under torchrun on the loopback interface."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    env = {"GLOO_SOCKET_IFNAME": "lo", **options.pop("env", {})}
    return run_python(*launcher, *address, "-m", "tests.as_rank", *args, env=env, **options)


def is_at_least(package, *release):
    return Version(version(package)).release >= release


def skip_before(package, *release, because):
    """`release` is one that is known to work, and need not be the first."""
    import pytest

    if not is_at_least(package, *release):
        pytest.skip(f"in {package} {version(package)}, {because}")
