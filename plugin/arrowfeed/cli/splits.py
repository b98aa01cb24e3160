"""The data that a command names: local files through `load_data`, anything else through `datasets`."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import trl

from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.load import iter_tables, load_data
from arrowfeed.io.files import find_files, is_local, is_read_here, splits_of
from arrowfeed.io.hub import explaining_a_refusal


@dataclass
class DataArguments(trl.ScriptArguments):
    dataset_revision: str | None = field(
        default=None, metadata={"help": "The branch, tag or commit of a dataset on the Hub."}
    )
    eval_dataset_name: str | None = field(
        default=None,
        metadata={
            "help": "A file, glob or folder to evaluate on, in place of the dataset's test split. For several sets, a "
            'name for each: {"math": "math.jsonl", "chat": "chat.jsonl"}.'
        },
    )
    text_only: bool = field(
        default=False, metadata={"help": "For a model that also takes images: use its tokenizer, not its processor."}
    )

    def __post_init__(self) -> None:
        if self.dataset_revision is not None and (self.dataset_name is None or is_local(self.dataset_name)):
            raise ValueError("dataset_revision is for a dataset on the Hub, named by dataset_name. Leave it out.")

    def evaluation_data(self, read: Callable[[list[str]], Any]) -> Any:
        """What `read` makes of the paths in `eval_dataset_name`, or a dict of that if they have names."""
        given: Any = self.eval_dataset_name
        if isinstance(given, str) and given.lstrip().startswith("{"):
            with suppress(ValueError):
                given = json.loads(given)
        named = given if isinstance(given, dict) else {"": given}
        paths = {str(name): value if isinstance(value, list) else [value] for name, value in named.items()}
        if not paths or not all(isinstance(path, str) and path[:1] != "{" for path in chain(*paths.values())):
            raise ValueError(
                f"eval_dataset_name is {self.eval_dataset_name!r}, but must be a path, or give a path for each name, "
                'as in {"math": "math.jsonl", "chat": "chat.jsonl"}.'
            )
        return {name: read(value) for name, value in paths.items()} if given is named else read(paths[""])


def find_splits(data: DataArguments, on_bad_row: str, mixture: Any) -> dict[str, Any]:
    name, config, streaming = data.dataset_name, data.dataset_config, data.dataset_streaming
    if mixture is not None and mixture.datasets:
        with patch.object(datasets, "load_dataset", partial(_mixture_part, datasets.load_dataset, on_bad_row)):
            splits = dict(trl.get_dataset(mixture))
    elif name is None:
        raise ValueError("Say what to train on with --dataset_name: a file, a glob, a folder or a dataset on the Hub.")
    elif is_read_here(name, config):
        splits = _local_splits(name, config, (data.dataset_train_split, data.dataset_test_split), streaming, on_bad_row)
    else:
        with explaining_a_refusal(name):
            splits = dict(datasets.load_dataset(name, config, revision=data.dataset_revision, streaming=streaming))
    if data.eval_dataset_name:
        splits[data.dataset_test_split] = data.evaluation_data(partial(load_data, on_bad_row=on_bad_row))
    return splits


def _local_splits(
    name: str, config: str | None, wanted: tuple[str, str], streaming: bool, on_bad_row: str
) -> dict[str, Any]:
    folder = Path(name).expanduser()
    paths: dict[str, Any] = splits_of(folder, config) if folder.is_dir() else {"train": name}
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
    if options.get("data_dir") or options.get("data_files") or not is_read_here(path, options.get("name")):
        with explaining_a_refusal(path):
            return load_dataset(path, **options)
    split = options["split"].partition("[")[0]
    splits = _local_splits(path, options.get("name"), (split, split), options["streaming"], on_bad_row)
    if split not in splits:
        raise ValueError(f"{path} has no split {split!r}, only {list(splits)}.")
    if split == options["split"]:
        return splits[split]
    if options["streaming"]:
        raise ValueError(f"A stream cannot be sliced, as {options['split']!r} asks. Turn streaming off.")
    parts = datasets.ReadInstruction.from_spec(options["split"]).to_absolute({split: len(splits[split])})
    return splits[split].select([row for part in parts for row in range(part.from_, part.to)])
