"""The data that a command names: files through `load_data`, anything else through `datasets`."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import trl
from datasets import IterableDataset

from arrowfeed.core.errors import DataError, warn
from arrowfeed.core.tables import values_of
from arrowfeed.engine.folders import is_prepared_folder, named_splits
from arrowfeed.engine.load import stream_data
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts.prepared_labels import note_entries
from arrowfeed.io.files import as_path, is_path, reaching
from arrowfeed.io.hub import find_splits
from arrowfeed.io.listing import find_files
from arrowfeed.io.prepared import prepared_splits
from arrowfeed.planning.stream_rows import dataset_of, undecoded
from arrowfeed.route.kinds import KINDS, Kind
from arrowfeed.route.mixtures import checked_entries, load_mixture
from arrowfeed.route.prepare import NO_DEDUP_FOR_STREAMS
from arrowfeed.route.request import Mixture
from arrowfeed.route.resolve import split_of_data
from arrowfeed.schema.preference_shapes import detect_preferences
from arrowfeed.schema.shapes import ShapeSettings, detect_shape
from arrowfeed.schema.values import read_flag
from arrowfeed.settings.options import setting
from arrowfeed.settings.resolved import Settings

_STREAM_ROWS = 10_000


@dataclass
class DataArguments(trl.ScriptArguments):
    dataset_revision: str | None = setting(None, "The branch, tag or commit of a dataset on the Hub.")
    eval_dataset_name: str | None = setting(
        None,
        "A file, glob or folder to evaluate on, in place of the dataset's test split. For several sets, a name for "
        'each: {"math": "math.jsonl", "chat": "chat.jsonl"}.',
    )
    text_only: bool = setting(False, "For a model that also takes images: use its tokenizer, not its processor.")
    processor_kwargs: str | None = setting(None, 'Settings for loading the processor, as in {"max_pixels": 200704}.')
    datasets: str | None = setting(None, "The sources of a mixture, in place of dataset_name. As a flag, their JSON.")
    streaming: bool = setting(False, "Stream the sources of `datasets`.")

    @property
    def is_streamed(self) -> bool:
        return self.dataset_streaming or (self.streaming and bool(self.datasets))

    def __post_init__(self) -> None:
        if isinstance(self.datasets, str):
            with suppress(ValueError):
                self.datasets = json.loads(self.datasets)
        if self.dataset_revision is not None and (self.dataset_name is None or is_path(self.dataset_name)):
            raise ValueError("dataset_revision is for a dataset on the Hub, named by dataset_name. Leave it out.")

    def processor_options(self) -> dict[str, Any]:
        given: Any = self.processor_kwargs or {}
        with suppress(TypeError, ValueError):
            given = json.loads(given)
        if not isinstance(given, dict):
            raise ValueError(f'processor_kwargs is {given!r}, but must be an object, as in {{"max_pixels": 200704}}.')
        return given

    def split_names(self, test: Any) -> dict[str, str]:
        """For a prepared folder. Named evaluation sets keep their own."""
        return {"train": self.dataset_train_split} | (
            {} if isinstance(test, dict) else {"eval": self.dataset_test_split}
        )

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


def load_splits(data: DataArguments, kind: str, args: Any) -> tuple[Any, Any]:
    """Return the training split, and the test split, the named evaluation sets or None."""
    with Peers.of_process_group().together():  # A file may be missing, or slow to read, on one node only.
        splits = all_splits(data, KINDS[kind], Settings.of(args))
    if data.dataset_train_split not in splits:
        raise ValueError(
            f"The dataset has no split {data.dataset_train_split!r}, only {list(splits)}. "
            "Choose one with --dataset_train_split."
        )
    train = splits[data.dataset_train_split]
    if data.datasets and not isinstance(train, Mixture):
        note_entries(args, checked_entries(data.datasets, KINDS[kind], "`datasets`"), kind)
    return train, splits.get(data.dataset_test_split)


def kind_of_data(data: Any, args: Any) -> str:
    """Return "kto" for answers that are labelled good or bad, "dpo" for data that is only pairs, or else "sft"."""
    split = split_of_data(data, KINDS["sft"], Settings.of(args), "train")
    source = split.sources[0]
    settings, head = split.settings_of(source), head_of(source.dataset, "train")
    reading = ShapeSettings(columns=settings.columns, text_field=settings.dataset_text_field)
    try:
        shape = detect_preferences(head, reading, method="kto")
    except DataError:
        return "sft"
    if not shape.is_paired:
        return "sft" if None in map(read_flag, values_of(head[shape.names["label"]])) else "kto"
    with suppress(DataError):
        if not set(detect_shape(head, reading).columns) <= set(shape.columns):
            return "sft"
    return "dpo"


def was_held_out(args: Any, train: Any) -> bool:
    """Return whether this is a prepared folder whose evaluation set was held out of it."""
    splits = prepared_splits(train)
    return any(args.test_split_size or "test_split_size" in split.record.get("mixing", ()) for split in splits)


def check_evaluation(data: Any, args: Any, test: Any) -> None:
    if args.eval_strategy != "no" and test is None and not args.test_split_size:
        raise ValueError(
            f"eval_strategy asks for evaluation, but the dataset has no split {data.dataset_test_split!r}. "
            "Give --eval_dataset_name, --dataset_test_split or --test_split_size."
        )


def first_rows_if_streamed(data: Any) -> Any:
    if isinstance(data, Mixture):
        sources = (replace(source, dataset=first_rows_if_streamed(source.dataset)) for source in data.sources)
        return replace(data, sources=tuple(sources))
    if not isinstance(data, IterableDataset):
        return data
    print(f"The data is a stream, so only its first {_STREAM_ROWS:,} rows are read.", file=sys.stderr)
    return dataset_of(list(undecoded(data).take(_STREAM_ROWS)), data)


def all_splits(data: DataArguments, kind: Kind, settings: Settings) -> dict[str, Any]:
    """A kind that reads its files itself gets their paths, and a stream of a dataset on the Hub."""
    if kind.reads_files and data.is_streamed and settings.dedup != "off":
        raise ValueError(NO_DEDUP_FOR_STREAMS)
    name, is_lazy = data.dataset_name, kind.reads_files and not settings.need_all_rows
    if name is not None and (not data.datasets or is_prepared_folder(name)):
        streaming, wanted = data.dataset_streaming, (data.dataset_train_split, data.dataset_test_split)
        read: Any = partial(stream_data, on_bad_row=settings.on_bad_row) if streaming else settings.loader()
        read = list if kind.reads_files and not is_prepared_folder(name) else read
        options = {"revision": data.dataset_revision, "streaming": streaming or is_lazy}
        splits = find_splits(name, data.dataset_config, wanted, read, **options)
        if data.dataset_test_split == "test" and isinstance(own := named_splits(name, None)[1], dict):
            splits["test"] = {split: read([path]) for split, path in own.items()}
    elif data.datasets:
        if name is not None and is_path(name):
            with reaching([path := as_path(name)]):
                find_files(path)  # A mistyped prepared folder must not start a preparation of all the sources.
        if name is not None:
            warn("The recipe has `datasets`, so dataset_name is not used.")
        streaming = data.is_streamed or (is_lazy and settings.config.dataset_type == "iterable_mlm")
        mixture = load_mixture(data.datasets, kind, settings, streaming=streaming, where="`datasets`")
        splits = {data.dataset_train_split: mixture}
    else:
        raise ValueError("Say what to train on with --dataset_name: a file, a glob, a folder or a dataset on the Hub.")
    if data.eval_dataset_name:
        splits[data.dataset_test_split] = data.evaluation_data(list if kind.reads_files else settings.loader())
    return splits
