"""The entries that name a mixture's sources: checked, and loaded. TRL's keys keep TRL's meaning."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from arrowfeed.core.errors import DataError
from arrowfeed.io.files import Paths, are_paths, as_path, has_secrets, without_secrets
from arrowfeed.io.hub import explaining_a_refusal, find_splits
from arrowfeed.io.listing import is_read_here

LOADING = ("path", "name", "data_dir", "data_files", "split", "columns", "revision")
MIXING = ("alias", "share", "max_repeats", "fraction", "loss_weight")
_TAKEN = ("train", "test", "eval", "all")
_SWITCH = re.compile(r"as_chat|fetch_images|is_preformatted|.*_(loss|only|turns?)")

MixtureEntry = dict[str, Any]


def checked_entry(given: Any, known: Sequence[str], where: str) -> MixtureEntry:
    """A path or a dataset alone is an entry too."""
    is_entry = isinstance(given, Mapping) and not isinstance(given, datasets.DatasetDict | datasets.IterableDatasetDict)
    entry = {str(key): value for key, value in given.items()} if is_entry else {"path": given}
    for key in entry.keys() - known:
        close = ["share, loss_weight or max_repeats, which is what axolotl means by it"] * (
            key == "weight"
        ) or difflib.get_close_matches(key, known, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"An entry takes {', '.join(known)}."
        raise ValueError(f"Unknown setting {key} in {where}. {fix}")
    path = entry.get("path")
    if not (isinstance(path, Dataset | IterableDataset | Mapping) or (path and are_paths(path))):
        raise ValueError(f"There is no path in {where}. Write it as `- path: NAME`, with a file or a Hub dataset.")
    if entry.get("name") and isinstance(path, str) and as_path(path).is_file():
        raise ValueError(f"`name` in {where} chooses a part of a dataset, which a file has not. Did you mean alias?")
    for key, value in entry.items():
        if _SWITCH.fullmatch(key) and not isinstance(value, bool | None):
            raise ValueError(f"`{key}` is {value!r} in {where}, but must be true or false.")
    if not (entry.get("formatting_func") is None or callable(entry["formatting_func"])):
        raise ValueError(f"`formatting_func` in {where} must be a function, so it can be given only in Python.")
    return entry | {key: _number(entry, key, where) for key in MIXING[1:] if entry.get(key) is not None}


def _number(entry: MixtureEntry, key: str, where: str) -> float:
    try:
        number = float(entry[key])  # YAML reads 1e-3 as text.
    except (TypeError, ValueError):
        number = -1
    if isinstance(entry[key], bool) or not 0 <= number < float("inf") or (key == "max_repeats" and number == 0):
        example = "above 0, such as 3" if key == "max_repeats" else "of at least 0, such as 0.25"
        raise ValueError(f"`{key}` is {entry[key]!r} in {where}, but must be a number {example}.")
    return number


def weights_of(entries: Sequence[MixtureEntry], key: str) -> list[float] | None:
    """The entries' `share` or `fraction`, scaled to add up to 1."""
    values: list[Any] = [entry.get(key) for entry in entries]
    if all(value is None for value in values):
        return None
    if None in values:
        raise ValueError(f"Entry {values.index(None) + 1} of the mixture has no `{key}`. Give one to all, or to none.")
    if not sum(values):
        raise ValueError(f"Every `{key}` of the mixture is 0. Raise one.")
    return [value / sum(values) for value in values]


def aliases_of(entries: Sequence[MixtureEntry]) -> Iterator[str]:
    """They name metrics and splits, so they are plain words."""
    given = [str(entry["alias"]) for entry in entries if entry.get("alias") is not None]
    for alias in given:
        if given.count(alias) > 1:
            raise ValueError(f"Several sources have the alias {alias!r}. Give each its own.")
        if alias in _TAKEN or not re.fullmatch(r"\w+", alias):
            raise ValueError(
                f"The alias {alias!r} cannot name a source. Give it a word of letters, digits and underscores, "
                f"other than {', '.join(_TAKEN)}."
            )
    taken = {*given, *_TAKEN}
    for entry in entries:
        if entry.get("alias") is not None:
            yield str(entry["alias"])
        else:
            yield unused_alias(_stem_of(entry), taken)


def unused_alias(name: str, taken: set[str]) -> str:
    """Adds it to `taken`."""
    name = without_secrets(name) if has_secrets(name) else name  # An alias reaches the log and a folder's card.
    word = re.sub(r"\W+", "_", re.sub(r"(\.[a-zA-Z]\w*)+$", "", PurePath(name).name)).strip("_") or "data"
    numbered = (f"{word}_{number}" for number in range(1 + (word not in _TAKEN), len(taken) + 3))
    taken.add(alias := next(each for each in (word, *numbered) if each not in (*taken, *_TAKEN)))
    return alias


def _stem_of(entry: MixtureEntry) -> str:
    path = entry["data_files"] if isinstance(entry.get("data_files"), str) else entry["path"]
    return str(path[0] if isinstance(path, list | tuple) else path) if are_paths(path) else "data"


def load_entry(
    entry: MixtureEntry, read: Callable[[Paths], Any], *, streaming: bool = False, usual: Iterable[str] = ("train",)
) -> Any:
    """Without a `split`, it is the first of the `usual` ones that the dataset has."""
    path, wanted = entry["path"], entry.get("split")
    names = [*usual] if wanted is None else [wanted.partition("[")[0]]
    if not isinstance(path, str | os.PathLike):
        splits = path if isinstance(path, Mapping) else {names[0]: read(path) if are_paths(path) else path}
    elif entry.get("data_dir") or entry.get("data_files") or not is_read_here(str(path), entry.get("name")):
        options = {key: entry.get(key) for key in ("name", "data_dir", "data_files", "revision")}
        with explaining_a_refusal(str(path)):
            found = datasets.load_dataset(str(path), split=wanted, streaming=streaming, **options)
        splits, wanted = found if wanted is None else {names[0]: found}, None
    else:
        splits = find_splits(str(path), entry.get("name"), names, read)
    if (name := next((name for name in names if name in splits), None)) is None:
        raise DataError(f"{_stem_of(entry)} has no split {names[0]!r}, only {list(splits)}. Choose one with `split`.")
    dataset = splits[name] if wanted in (None, name) else _sliced(splits[name], name, str(wanted))
    columns = [entry["columns"]] if isinstance(entry.get("columns"), str) else entry.get("columns")
    if missing := set(columns or ()) - set(dataset.column_names or columns or ()):
        raise DataError(f"`columns` names {min(missing)!r}, but {_stem_of(entry)} has {dataset.column_names}.")
    return dataset if columns is None else dataset.select_columns(columns)


def _sliced(dataset: Any, split: str, spec: str) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ValueError(f"A stream cannot be sliced, as {spec!r} asks. Turn streaming off.")
    parts = datasets.ReadInstruction.from_spec(spec).to_absolute({split: len(dataset)})
    return dataset.select([row for part in parts for row in range(part.from_, part.to)], keep_in_memory=True)
