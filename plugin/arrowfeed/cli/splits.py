"""The data that a command names: files through `load_data`, anything else through `datasets`."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import datasets
import trl

from arrowfeed.core.compat import replaced
from arrowfeed.core.tables import rows_from_table
from arrowfeed.engine.load import load_data
from arrowfeed.io.files import find_files, is_path, is_read_here
from arrowfeed.io.hub import explaining_a_refusal, find_splits
from arrowfeed.io.reader import iter_batches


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
        if self.dataset_revision is not None and (self.dataset_name is None or is_path(self.dataset_name)):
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


def named_splits(data: DataArguments, on_bad_row: str, mixture: Any) -> dict[str, Any]:
    if mixture is not None and mixture.datasets:
        with replaced(datasets, "load_dataset", partial(_mixture_part, datasets.load_dataset, on_bad_row)):
            splits = dict(trl.get_dataset(mixture))
    elif data.dataset_name is None:
        raise ValueError("Say what to train on with --dataset_name: a file, a glob, a folder or a dataset on the Hub.")
    else:
        streaming, wanted = data.dataset_streaming, (data.dataset_train_split, data.dataset_test_split)
        read, options = (
            partial(_read, streaming, on_bad_row),
            {"revision": data.dataset_revision, "streaming": streaming},
        )
        splits = find_splits(data.dataset_name, data.dataset_config, wanted, read, **options)
    if data.eval_dataset_name:
        splits[data.dataset_test_split] = data.evaluation_data(partial(load_data, on_bad_row=on_bad_row))
    return splits


def _read(streaming: bool, on_bad_row: str, paths: Any) -> Any:
    if not streaming:
        return load_data(paths, on_bad_row=on_bad_row)
    shards = {"files": [str(file) for file in find_files(paths)], "on_bad_row": on_bad_row}
    return datasets.IterableDataset.from_generator(_rows, gen_kwargs=shards)


def _rows(files: list[str], on_bad_row: str) -> Iterator[dict[str, Any]]:
    for _, batch in iter_batches(files, on_bad_row):
        yield from rows_from_table(batch.table)


def _mixture_part(load_dataset: Callable[..., Any], on_bad_row: str, path: str, **options: Any) -> Any:
    if options.get("data_dir") or options.get("data_files") or not is_read_here(path, options.get("name")):
        with explaining_a_refusal(path):
            return load_dataset(path, **options)
    split = options["split"].partition("[")[0]
    splits = find_splits(path, options.get("name"), [split], partial(_read, options["streaming"], on_bad_row))
    if split not in splits:
        raise ValueError(f"{path} has no split {split!r}, only {list(splits)}.")
    if split == options["split"]:
        return splits[split]
    if options["streaming"]:
        raise ValueError(f"A stream cannot be sliced, as {options['split']!r} asks. Turn streaming off.")
    parts = datasets.ReadInstruction.from_spec(options["split"]).to_absolute({split: len(splits[split])})
    return splits[split].select([row for part in parts for row in range(part.from_, part.to)])
