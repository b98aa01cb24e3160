"""From the many ways to name the texts to one corpus."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from arrowfeed.core.errors import DataError
from arrowfeed.engine.load import load_data
from arrowfeed.io.files import are_paths, as_path, is_path, listed
from arrowfeed.io.listing import find_files, is_read_here, is_saved_dataset, splits_of
from arrowfeed.tasks.mlm.corpus import Corpus, FileCorpus, TableCorpus
from arrowfeed.tasks.mlm.remote import StreamCorpus, open_stream


@dataclass(frozen=True, kw_only=True)
class Source:
    dataset: Any
    config: str | None
    revision: str | None = None
    split: str
    column: str
    on_bad_row: str
    parquet_dir: str | os.PathLike[str] | None = None
    prefer_parquet_dir: bool = True
    whole_parquet: bool = False

    def open(self) -> Corpus:
        data = self.dataset
        if self.parquet_dir is not None and (self.prefer_parquet_dir or data is None):
            return self._files(str(self.parquet_dir), _parquet_under(as_path(self.parquet_dir)))
        if data is None:
            raise ValueError(
                "Say which texts to use, with local_parquet_dir or dataset (a path, a Hub name or a Dataset)."
            )
        if self.revision is not None and (not isinstance(data, str) or is_path(data)):
            raise ValueError("dataset_revision is for a dataset that is given by its name on the Hub. Leave it out.")
        if isinstance(data, str) and not is_read_here(data, self.config):
            stream = open_stream(data, self.config, self.split, self.revision)
            return StreamCorpus(data, stream, self.column, self.on_bad_row)
        if are_paths(data):
            return self._local(listed(data))
        return self._from_object(self._own_split(data, "The dataset") if isinstance(data, Mapping) else data)

    def _local(self, paths: list[Path]) -> Corpus:
        name = ", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else "")
        if len(paths) == 1 and paths[0].is_dir():
            splits = splits_of(paths[0], self.config)
            if len(splits) > 1:
                paths = self._own_split(splits, name)
            elif self.config is not None:
                [paths] = splits.values()
        if len(paths) == 1 and is_saved_dataset(paths[0]):
            corpus = self._from_object(load_data(paths))
            corpus.name = name
            return corpus
        return self._files(name, find_files(paths))

    def _files(self, name: str, files: list[Path]) -> Corpus:
        return FileCorpus(name, files, self.column, self.on_bad_row, whole=self.whole_parquet)

    def _own_split(self, splits: Mapping[str, Any], name: str) -> Any:
        if self.split not in splits:
            raise DataError(f"{name} has no split {self.split!r}, only {list(splits)}. Choose one with `split`.")
        return splits[self.split]

    def _from_object(self, data: Any) -> Corpus:
        if isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
            return TableCorpus(data, self.column, self.on_bad_row)
        if isinstance(data, Iterator) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
            raise ValueError(
                f"`dataset` is a {type(data).__name__}, but must be a path, a Hub name or a dataset that can be read "
                "more than once. Wrap a generator function in datasets.IterableDataset.from_generator."
            )
        return StreamCorpus(type(data).__name__, data, self.column, self.on_bad_row)


def _parquet_under(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DataError(f"local_parquet_dir {folder} is not a folder. Check the path, which starts from {Path.cwd()}.")
    if not (files := sorted(path for path in folder.rglob("*.parquet") if path.is_file())):
        raise DataError(f"local_parquet_dir {folder} holds no .parquet file. For other formats, pass it as `dataset`.")
    return files
