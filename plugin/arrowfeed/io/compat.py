"""Every use of a private name of `datasets`. tests/test_compat.py fails when one of them goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # Importing it would double the time that a worker process needs to start.
    from datasets import Dataset, IterableDataset

# Steps of a stream that treat each row alone, so that the stream can be split and its `state_dict` is complete.
_ROW_BY_ROW = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
}
_SEEKABLE = {*_ROW_BY_ROW, "StepExamplesIterable", "VerticallyConcatenatedMultiSourcesExamplesIterable"}


FORMAT_TYPE = "_format_type"
"""The attribute of a Dataset that `set_format` sets."""


def data_extensions() -> list[str]:
    from datasets.packaged_modules import _ALL_ALLOWED_EXTENSIONS

    return _ALL_ALLOWED_EXTENSIONS


def indices_of(dataset: Dataset) -> Any:
    """The Arrow column of each row's position in the stored table, or None if the rows are as they are stored."""
    return None if dataset._indices is None else dataset._indices.column(0)


def saved_state(files: list[str], fingerprint: str) -> dict[str, Any]:
    """The state.json from which `load_from_disk` opens these Arrow files."""
    unset = dict.fromkeys(("_format_columns", FORMAT_TYPE, "_split"))
    listed = {"_data_files": [{"filename": file} for file in files], "_fingerprint": fingerprint}
    return listed | unset | {"_format_kwargs": {}, "_output_all_columns": False}


def shards_of(dataset: Any) -> Any:
    """Those of a `StoredDataset`, which downloads them all at any use of a private name. Otherwise None."""
    return getattr(dataset, "stored_shards", None)


def positions_of(dataset: Dataset) -> np.ndarray | None:
    if shards_of(dataset) is not None:
        return dataset.positions
    return None if (indices := indices_of(dataset)) is None else indices.to_numpy().astype(np.int64)


def mapped_files(dataset: Dataset) -> list[tuple[Path, int, int]]:
    """Return the file, first row and length of each block of the stored table, if all are mapped from lasting files."""
    from datasets.config import TEMP_CACHE_DIR_PREFIX

    found = []
    for block, *_ in getattr(dataset.data, "blocks", [[dataset.data]]):
        path, replays = getattr(block, "path", ""), getattr(block, "replays", ())
        if not path or TEMP_CACHE_DIR_PREFIX in path or any(name == "filter" for name, _, _ in replays):
            return []
        found.append((Path(path), sum(args[0] for name, args, _ in replays if name == "slice"), len(block)))
    return found


def fingerprint_of(dataset: Dataset) -> str:
    return dataset._fingerprint if shards_of(dataset) is None else dataset.identity


def set_fingerprint(dataset: Dataset, fingerprint: str) -> None:
    dataset._fingerprint = fingerprint


@contextmanager
def without_dataset_caching() -> Iterator[None]:
    """`datasets` then writes what it derives to a temporary folder."""
    import datasets

    enabled = datasets.is_caching_enabled()
    datasets.disable_caching()
    try:
        yield
    finally:
        if enabled:
            datasets.enable_caching()


def stream_of(rows: Callable[..., Iterator[tuple[Any, dict[str, Any]]]], **kwargs: Any) -> IterableDataset:
    """Unlike `from_generator`, this neither hashes the function nor makes a folder. A list gives the shards."""
    from datasets.iterable_dataset import ExamplesIterable, IterableDataset

    return IterableDataset(ExamplesIterable(rows, kwargs))


def format_type_of(stream: IterableDataset) -> str | None:
    return stream._formatting.format_type if stream._formatting else None


def is_split_between_ranks(stream: IterableDataset) -> bool:
    return stream._distributed is not None


def of_all_ranks(stream: IterableDataset) -> IterableDataset:
    """Return the stream as it was before `split_dataset_by_node`, without its format."""
    whole = stream.with_format(None)
    whole._distributed = None
    return whole


def set_own_epoch(stream: IterableDataset, epoch: int) -> None:
    """`set_epoch` writes to memory that all loader workers share. This changes it for the calling one alone."""
    stream._epoch = epoch


def can_split(stream: IterableDataset) -> bool:
    """A stream that was shuffled, interleaved, skipped or cut would give other rows if it were split."""
    return _has_only(_ROW_BY_ROW, stream._ex_iterable)


def can_seek(stream: IterableDataset) -> bool:
    """Whether its `state_dict` holds all it knows. A shuffle buffer's, for one, leaves out the rows in the buffer."""
    return _has_only({*_SEEKABLE, "PreparedRows"}, stream._ex_iterable)


def reader_of(stream: IterableDataset) -> tuple[Any, dict[str, Any]]:
    """The builder that reads the stream's files, and its arguments. None if a further step follows the reading."""
    step = stream._ex_iterable
    return getattr(getattr(step, "generate_tables_fn", None), "__self__", None), getattr(step, "kwargs", {})


def readers_of(stream: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Return the function and the arguments of each step that reads rows. Any other dataset has none."""
    found, steps = [], [vars(stream).get("_ex_iterable")] if hasattr(stream, "__dict__") else []
    while steps:
        step = steps.pop()
        if read := getattr(step, "generate_tables_fn", None) or getattr(step, "generate_examples_fn", None):
            found.append((read, step.kwargs))
        elif step is not None:
            steps += getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
    return found


def files_read_by(kwargs: Mapping[str, Any]) -> list[str]:
    """Return the file of each shard, from the arguments of a reader of files."""
    files = kwargs.get("base_files", kwargs.get("files"))
    return [file for file in files if isinstance(file, str)] if isinstance(files, list) else []


def datasets_read_by(read: Any, kwargs: Mapping[str, Any]) -> list[Dataset]:
    """Return the shards, if this is the reader that `to_iterable_dataset` makes."""
    from datasets import Dataset

    return kwargs["shards"] if read is Dataset._generate_tables_from_shards else []


def _has_only(kinds: set[str], step: Any) -> bool:
    sources = getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
    return type(step).__name__ in kinds and all(_has_only(kinds, source) for source in sources if source is not None)


def features_for_a_card(features: Any) -> list[dict[str, Any]]:
    """Return them as the header of a dataset's card lists them."""
    return features._to_yaml_list()
