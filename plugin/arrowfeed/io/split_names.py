"""Which split the name of each file in a folder gives it."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from arrowfeed.core.errors import warn

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# These also occur in the names of topics, as in dev_ops or unit_testing.
_EVERYDAY_WORDS = ("dev", "validation", "testing", "evaluation", "training")
_FILLERS = ("of", "set", "split", "data", "part", "shard")


def splits_by_name(folder: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Return the files of each split. All are "train" unless the names give several.

    A name surely gives a split if a folder or the file is called nothing else, or if another file has the same name
    but for that word. Any other file that is kept out of training, or might have been meant to be, gets a warning.
    """
    names = {path: _Name(PurePath(str(path.relative_to(folder)))) for path in paths}
    splits_of_topic: dict[tuple[str, ...], set[str]] = {}
    for name in names.values():
        splits_of_topic.setdefault(name.topic, set()).add(name.split)
    sure = {path for path, name in names.items() if name.is_plain or len(splits_of_topic[name.topic]) > 1}
    has_splits = any(names[path].word and names[path].split == "train" for path in sure)

    splits: dict[str, list[Path]] = {}
    topics, doubtful = [], []
    for path, name in names.items():
        is_in_doubt = name.split != "train" and path not in sure
        if is_in_doubt and not has_splits and name.word in _EVERYDAY_WORDS:
            topics.append(path)
            splits.setdefault("train", []).append(path)
            continue
        if is_in_doubt and not (has_splits and name.split == "test"):  # That one is evaluated, and so is reported.
            doubtful.append(path)
        splits.setdefault(name.split, []).append(path)

    if topics and len({name.split for name in names.values()}) > 1:
        warn(f"{_listed(topics)} is read as training data. If it is held out, put it in a folder called test.")
    if len(splits) == 1:
        return {"train": list(paths)}
    if doubtful:
        warn(
            f"{_listed(doubtful)} is taken for the split {names[doubtful[0]].split!r} by its name, and is not trained. "
            "To train on it, rename it, or name the files with a pattern."
        )
    return splits


class _Name:
    def __init__(self, path: PurePath) -> None:
        stem = re.sub(r"(\.(jsonl?|ndjson|parquet|pq|arrow|feather|[ct]sv|te?xt))(\.\w+)?$", "", path.name.lower())
        parts = [re.findall("[a-z]+", part.lower()) for part in (*path.parent.parts, stem)]
        parts = [[word for word in words if word not in _FILLERS] for words in parts]
        self.word = next((word for words in parts for word in words if word in _SPLIT_OF_WORD), "")
        self.split = _SPLIT_OF_WORD.get(self.word, "train")
        self.topic = tuple(word for words in parts for word in words if word != self.word)
        # The Hub's shards end in their number, the count and a hash.
        is_shard = bool(re.match(rf"{self.word}-\d+-of-\d+", stem))
        self.is_plain = [self.word] in parts or is_shard


def _listed(paths: list[Path]) -> str:
    return str(paths[0]) + f", like {len(paths) - 1} more," * (len(paths) > 1)
