"""The two files that let an unmodified SpecForge skip its own preparation. Each appears whole, by rename."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson
import torch

from arrowfeed.base.ragged import Ragged
from arrowfeed.draft.vocabulary import vocabulary_map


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
