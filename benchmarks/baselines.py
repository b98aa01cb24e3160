"""Hands a workload to the peer and to the floor, which run in processes of their own."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import trl.chat_template_utils
from datasets import Dataset

from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.native import Native
from benchmarks.corpus import FOLDER
from benchmarks.harness import cold_module

PEER_VERSION = "1.0.1"


def peer(
    source: Dataset | Path, tokenizer: Any, max_length: int, packing: bool = False, **_: Any
) -> tuple[float, tuple[int, int]]:
    """Return the seconds with the faster number of processes, and the counts of tokens."""
    files = [str(source)] if isinstance(source, Path) else [file["filename"] for file in source.cache_files]
    job = {
        "environment": str(_peer_environment()),
        "template": trl.chat_template_utils.get_training_chat_template(tokenizer, require_prefix_preservation=False),
        "special_tokens": tokenizer.special_tokens_map,
        "files": files,
        "max_length": max_length,
        "packing": packing,
    }

    def once(processes: int) -> tuple[float, tuple[int, int]]:
        with tempfile.TemporaryDirectory() as folder:
            # Not the published file: transformers rebuilds the pipeline when it loads one.
            file = f"{folder}/tokenizer.json"
            tokenizer.backend_tokenizer.save(file, pretty=False)
            return cold_module("benchmarks.peer", **job, tokenizer_file=file, processes=processes, output=folder)

    # One process encodes on threads. Two also share the rendering, which is most of the work wherever there is any.
    choices = (1, 2) if isinstance(source, Dataset) and "text" in source.features else (2,)
    return min(map(once, choices))


def _peer_environment() -> Path:
    """Only tokenizers differs from the usual environment, so the folder holds nothing else."""
    folder = FOLDER / f"tokenizers-{PEER_VERSION}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", f"{scratch}/packages"]
            subprocess.run([*install, f"tokenizers=={PEER_VERSION}"], check=True)
            Path(scratch, "packages").rename(folder)
    return folder


def floor(dataset: Dataset, tokenizer: Any, runs: int = 3) -> float:
    """Return the median seconds."""
    texts = [text for batch in dataset.iter(1000) for text in _rendered(batch, tokenizer)]
    table = pa.table({"text": pa.array(texts, pa.large_string())})
    with tempfile.TemporaryDirectory() as folder:
        files = {"tokenizer_file": f"{folder}/tokenizer.json", "texts_file": f"{folder}/texts.arrow"}
        Path(files["tokenizer_file"]).write_bytes(_loadable_json(tokenizer))
        with pa.ipc.new_stream(files["texts_file"], table.schema) as writer:
            writer.write_table(table)
        return statistics.median(cold_module("benchmarks.floor", **files) for _ in range(runs))


def _rendered(batch: dict[str, list], tokenizer: Any) -> list[str]:
    if "text" in batch:
        return batch["text"]
    chats = batch.get("messages") or [a + b for a, b in zip(batch["prompt"], batch["completion"], strict=True)]
    return tokenizer.apply_chat_template(chats, tokenize=False)


def _loadable_json(tokenizer: Any) -> bytes:
    """gigatoken refuses SmolLM2's file, which lacks some bytes, so this is the one that arrowfeed gives it."""
    native: Native = Encoder(tokenizer)._engine()._fast._native
    return native._json
