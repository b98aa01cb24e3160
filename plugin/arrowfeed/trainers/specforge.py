"""Puts arrowfeed's builder and vocabulary map in the place of SpecForge's, in this process.

SpecForge looks these functions up in their module each time it calls them, so rebinding them there is enough. That
module is never imported here: if it is not loaded yet, it is rebound when its user imports it.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import orjson
import torch
from datasets import Dataset
from torch import Tensor

from arrowfeed.core.ragged import Ragged
from arrowfeed.hosts.specforge import build_eagle3_dataset, masked_batches
from arrowfeed.training.eagle3.vocabulary import TokenCounts, vocabulary_map

MODULE = "specforge.data.preprocessing"


def changes(module: ModuleType) -> list[tuple[Any, str, Any]]:
    functions: list[Any] = [build_eagle3_dataset, generate_vocab_mapping_file, process_token_dict_to_mappings]
    return [(module, function.__name__, function) for function in functions]


def generate_vocab_mapping_file(
    dataset: Dataset,
    target_vocab_size: int,
    draft_vocab_size: int,
    cache_dir: str = "./cache/vocab_mapping",
    cache_key: str = "vocab_mapping",
) -> str:
    """Always counts afresh, since a file of that name may come from other data."""
    path = Path(cache_dir, f"{cache_key}.pt")
    tokens = TokenCounts.of(masked_batches(dataset), target_vocab_size).most_frequent(draft_vocab_size)
    save_vocabulary_map(tokens, target_vocab_size, path)
    return str(path)


def process_token_dict_to_mappings(
    token_dict: Mapping[int, int], draft_vocab_size: int, target_vocab_size: int
) -> tuple[Tensor, Tensor]:
    tokens = TokenCounts.from_counter(token_dict, target_vocab_size).most_frequent(draft_vocab_size)
    tables = vocabulary_map(tokens, target_vocab_size)
    return tables["d2t"], tables["t2d"]


def save_prompts(batches: Iterable[tuple[Ragged, np.ndarray]], path: Path) -> None:
    """JSON Lines for `data.prompts_path`. The rows must not be packed: SpecForge would attend across documents."""
    with _replacing(path) as file:
        for ids, trained in batches:
            masks = ids.with_values(trained.view(np.uint8))
            for row in range(len(ids)):
                record = {"input_ids": ids[row], "loss_mask": masks[row]}
                file.write(orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))


def save_vocabulary_map(tokens: np.ndarray, vocab_size: int, path: Path) -> None:
    """For `model.vocab_mapping_path`, which takes only `torch.save` files. This one loads with `weights_only`."""
    with _replacing(path) as file:
        torch.save(vocabulary_map(tokens, vocab_size), file)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with scratch.open("wb") as file:
            yield file
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
