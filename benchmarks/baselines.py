"""What a user could write instead of arrowfeed, and the least that any preparation must do."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import trl
from datasets import Dataset

from arrowfeed.core.ragged import Ragged
from arrowfeed.tokens.encoder import Encoder
from arrowfeed.tokens.native import Native, as_awkward
from benchmarks.harness import stopwatch


def do_it_yourself(dataset: Dataset, tokenizer: Any, max_length: int, packing: bool = False, **_: Any) -> float:
    """One batched `map` with the fast tokenizer on its own threads, then TRL's `pack_dataset`."""
    marked = trl.chat_template_utils.get_training_chat_template(tokenizer) if "messages" in dataset.features else None

    def tokenize(batch: dict[str, list]) -> dict[str, list]:
        if "text" in batch:
            ids = tokenizer([text + tokenizer.eos_token for text in batch["text"]])["input_ids"]
            return {"input_ids": ids, "labels": ids}
        if "messages" in batch:
            chats = tokenizer.apply_chat_template(
                batch["messages"], chat_template=marked, return_assistant_tokens_mask=True
            )
            ids, masks = chats["input_ids"], chats["assistant_masks"]
            return {
                "input_ids": ids,
                "labels": [np.where(mask, row, -100) for row, mask in zip(ids, masks, strict=True)],
            }
        prompts = tokenizer.apply_chat_template(batch["prompt"], add_generation_prompt=True)["input_ids"]
        ids = [row[:max_length] for row in tokenizer.apply_chat_template(_whole(batch))["input_ids"]]
        labels = [
            ([-100] * len(prompt) + row[len(prompt) :])[:max_length] for prompt, row in zip(prompts, ids, strict=True)
        ]
        return {"input_ids": ids, "labels": labels}

    with stopwatch() as watch:
        tokens = dataset.map(tokenize, batched=True, remove_columns=dataset.column_names)
        if packing:
            trl.pack_dataset(tokens, max_length)
    return watch.seconds


def floor(dataset: Dataset, tokenizer: Any) -> float:
    """Load gigatoken, encode text that is already rendered, and write the ids. No guard, label, packing or check."""
    import gigatoken

    columns = dataset.to_dict()
    texts = columns.get("text") or tokenizer.apply_chat_template(
        columns.get("messages") or _whole(columns), tokenize=False
    )
    strings = Ragged.from_strings(pa.array(texts, pa.large_string()))
    batch, loadable = as_awkward(strings), _loadable_json(tokenizer)
    with tempfile.TemporaryDirectory() as folder, stopwatch() as watch:
        ids = gigatoken.Tokenizer.from_json(loadable).encode_batch(batch).layout
        table = pa.table({"input_ids": pa.LargeListArray.from_arrays(ids.offsets.data, ids.content.data)})
        with pa.ipc.new_stream(str(Path(folder, "rows.arrow")), table.schema) as writer:
            writer.write_table(table)
    return watch.seconds


def _whole(pairs: dict[str, list]) -> list:
    return [prompt + completion for prompt, completion in zip(pairs["prompt"], pairs["completion"], strict=True)]


def _loadable_json(tokenizer: Any) -> bytes:
    """gigatoken refuses SmolLM2's file, which lacks some bytes, so this is the one that arrowfeed gives it."""
    native: Native = Encoder(tokenizer)._engine()._fast._native
    return native._json
