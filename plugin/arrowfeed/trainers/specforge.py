"""Puts arrowfeed's builder and vocabulary map in the place of SpecForge's, in this process.

SpecForge looks these functions up in their module each time it calls them, so rebinding them there is enough. That
module is never imported here: if it is not loaded yet, it is rebound when its user imports it.
"""

import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import orjson
import torch
from datasets import Dataset
from torch import Tensor

from arrowfeed.core.ragged import Ragged
from arrowfeed.tasks.draft.dataset import build_eagle3_dataset, masked_batches
from arrowfeed.training.eagle3.vocabulary import TokenCounts, vocabulary_map

_MODULE = "specforge.data.preprocessing"
_originals: list[tuple[ModuleType, str, Any]] = []


def install() -> None:
    if _MODULE in sys.modules:
        _rebind(sys.modules[_MODULE])
    if _RebindOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _RebindOnImport)


def uninstall() -> None:
    if _RebindOnImport in sys.meta_path:
        sys.meta_path.remove(_RebindOnImport)
    while _originals:
        setattr(*_originals.pop())


def _rebind(module: ModuleType) -> None:
    for function in (build_eagle3_dataset, generate_vocab_mapping_file, process_token_dict_to_mappings):
        if (original := getattr(module, function.__name__, function)) is not function:
            _originals.append((module, function.__name__, original))
            setattr(module, function.__name__, function)


class _RebindOnImport:
    """Lets the other finders find the module, and rebinds it once its code has run."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        if spec := next(filter(None, specs), None):
            spec.loader = _RebindingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RebindingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _rebind(module)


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
