"""Puts arrowfeed's builder and vocabulary map in the place of SpecForge's, in this process.

SpecForge looks these functions up in their module each time it calls them, so rebinding them there is enough.
"""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import Tensor

from arrowfeed.draft.dataset import build_eagle3_dataset, masked_batches
from arrowfeed.draft.specforge_files import save_vocabulary_map
from arrowfeed.draft.vocabulary import TokenCounts, vocabulary_map

_MODULE = "specforge.data.preprocessing"
_originals: dict[str, Any] = {}


def install() -> None:
    """Does nothing when SpecForge is absent, or when called again."""
    if _originals or find_spec("specforge") is None:
        return
    module = import_module(_MODULE)
    for function in (build_eagle3_dataset, generate_vocab_mapping_file, process_token_dict_to_mappings):
        _originals[function.__name__] = getattr(module, function.__name__)
        setattr(module, function.__name__, function)


def uninstall() -> None:
    while _originals:
        setattr(import_module(_MODULE), *_originals.popitem())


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
