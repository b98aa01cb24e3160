"""The data that a command names: local files through `load_data`, anything else through `datasets`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import trl

from arrowfeed.sources.files import find_files, is_local, splits_of
from arrowfeed.sources.load import iter_tables, load_data
from arrowfeed.sources.tables import rows_from_table


@dataclass
class DataArguments(trl.ScriptArguments):
    eval_dataset_name: str | None = field(
        default=None,
        metadata={"help": "A file, glob or folder to evaluate on, in place of the dataset's test split."},
    )
    text_only: bool = field(
        default=False, metadata={"help": "For a model that also takes images: use its tokenizer, not its processor."}
    )


def find_splits(script_args: Any, on_bad_row: str, mixture: Any) -> dict[str, Any]:
    name = script_args.dataset_name
    if mixture is not None and mixture.datasets:
        with patch.object(datasets, "load_dataset", partial(_mixture_part, datasets.load_dataset, on_bad_row)):
            splits = dict(trl.get_dataset(mixture))
    elif name is None:
        raise ValueError("Say what to train on with --dataset_name: a file, a glob, a folder or a dataset on the Hub.")
    elif is_local(name) and script_args.dataset_config is None:
        wanted = (script_args.dataset_train_split, script_args.dataset_test_split)
        splits = _local_splits(name, wanted, script_args.dataset_streaming, on_bad_row)
    else:
        splits = dict(datasets.load_dataset(name, script_args.dataset_config, streaming=script_args.dataset_streaming))
    if eval_name := getattr(script_args, "eval_dataset_name", None):
        splits[script_args.dataset_test_split] = load_data(eval_name, on_bad_row=on_bad_row)
    return splits


def _local_splits(name: str, wanted: tuple[str, str], streaming: bool, on_bad_row: str) -> dict[str, Any]:
    folder = Path(name).expanduser()
    paths: dict[str, Any] = splits_of(folder) if folder.is_dir() else {"train": name}
    # The others stay unread, but are listed in the error for a split that does not exist.
    return {split: _read(path, streaming, on_bad_row) if split in wanted else None for split, path in paths.items()}


def _read(paths: Any, streaming: bool, on_bad_row: str) -> Any:
    if not streaming:
        return load_data(paths, on_bad_row=on_bad_row)
    shards = {"files": [str(file) for file in find_files(paths)], "on_bad_row": on_bad_row}
    return datasets.IterableDataset.from_generator(_rows, gen_kwargs=shards)


def _rows(files: list[str], on_bad_row: str) -> Iterator[dict[str, Any]]:
    for table in iter_tables(files, on_bad_row=on_bad_row):
        yield from rows_from_table(table)


def _mixture_part(load_dataset: Callable[..., Any], on_bad_row: str, path: str, **options: Any) -> Any:
    if not is_local(path) or any(options.get(key) for key in ("name", "data_dir", "data_files")):
        return load_dataset(path, **options)
    split = options["split"].partition("[")[0]
    splits = _local_splits(path, (split, split), options["streaming"], on_bad_row)
    if split not in splits:
        raise ValueError(f"{path} has no split {split!r}, only {list(splits)}.")
    if split == options["split"]:
        return splits[split]
    if options["streaming"]:
        raise ValueError(f"A stream cannot be sliced, as {options['split']!r} asks. Turn streaming off.")
    parts = datasets.ReadInstruction.from_spec(options["split"]).to_absolute({split: len(splits[split])})
    return splits[split].select([row for part in parts for row in range(part.from_, part.to)])
