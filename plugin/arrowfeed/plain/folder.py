"""A folder of JSON Lines files, local or at a URL, with a card from which `load_dataset` takes their splits and types.

The card also says which files are arrowfeed's. All are first written in a hidden place. Then the earlier ones are
removed, the card is replaced, and the new ones are moved in with the training set last. So a kill never leaves the
training set of one run beside the held-out rows of another.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Features
from xxhash import xxh3_128

from arrowfeed.core.errors import printable
from arrowfeed.engine.disk import explaining_no_room, local_cache
from arrowfeed.engine.export import card_with, names_in, read_card, scratch_beside
from arrowfeed.io.compat import features_for_a_card
from arrowfeed.io.files import is_url
from arrowfeed.io.objects import remove_object, request

_SECTION = "arrowfeed_settings"
_FILE_NAME = re.compile(r"\w[\w.-]*\.jsonl")
_CARD = f"""
Rows that arrowfeed has chosen and cleaned, as JSON Lines. `datasets.load_dataset` reads this folder by its name.

Under `{_SECTION}`, the header has the settings of TRL's config with which they were prepared. Rows that differ in
their shape or their loss are configs of their own.
"""


@dataclass(frozen=True, kw_only=True)
class PlainConfig:
    """Files whose rows have one form."""

    name: str
    files: Mapping[str, str]
    """By split, beginning with the training set."""
    features: Features
    settings: Mapping[str, Any]


def check_plain_destination(folder: Path) -> None:
    """The leftovers of a write that was killed do not count."""
    names = [name for name in names_in(folder) if not name.startswith(".")]
    if names and _SECTION not in read_card(folder)[0]:
        raise ValueError(
            f"{printable(str(folder))} already exists, and is not the output of `arrowfeed prepare --format messages`. "
            "Choose another folder."
        )


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Give an empty local folder, in which to write the files that are then published.

    It is hidden inside `folder`, which may be a disk of its own. From beside it, files would be copied and not renamed.
    """
    place = local_cache() if is_url(folder) else folder.resolve()
    fix = "choose another folder, then run again"
    with explaining_no_room(str(place), fix), scratch_beside(place / "messages") as scratch:
        (new := scratch / "new").mkdir()
        yield new


def publish_files(scratch: Path, folder: Path, configs: Sequence[PlainConfig], order: Sequence[str]) -> None:
    """Replace an earlier export by the files of these configs, which arrive in `order`. The user's own files stay."""
    check_plain_destination(folder)
    present = names_in(folder)  # Before the card is read, since another rank may be publishing the same files.
    earlier_configs, earlier = _listed_on(read_card(folder)[0])
    if in_the_way := present.intersection(order).difference(earlier):
        raise FileExistsError(
            f"{printable(str(folder / min(in_the_way)))} is in the way, and arrowfeed did not write it. "
            "Move it, or choose another folder."
        )
    (scratch / "README.md").write_bytes(card_with(folder, _sections(configs, scratch), earlier_configs, _CARD))
    for name in earlier:
        if is_url(folder):
            remove_object(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    for name in ("README.md", *order):
        _move(scratch / name, folder / name)


def _listed_on(header: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the configs and the files of an earlier export. A card cannot name a file outside its folder."""
    entries = [entry for entry in header.get(_SECTION) or () if isinstance(entry, dict)]
    files = [str(name) for entry in entries for name in entry.get("files") or ()]
    return [str(entry.get("config_name")) for entry in entries], list(filter(_FILE_NAME.fullmatch, files))


def _sections(configs: Sequence[PlainConfig], scratch: Path) -> dict[str, list[dict[str, Any]]]:
    sections: dict[str, list[dict[str, Any]]] = {"configs": [], "dataset_info": [], _SECTION: []}
    for config in configs:
        name, files = {"config_name": config.name}, config.files
        sections["configs"].append(name | {"data_files": [{"split": own, "path": files[own]} for own in files]})
        # `load_dataset` keeps its copy of a local folder for as long as the header stays the same.
        description = f"Rows with the digest {_digest([scratch / own for own in files.values()])}"
        features = features_for_a_card(config.features)
        sections["dataset_info"].append({**name, "description": description, "features": features})
        sections[_SECTION].append({**name, "files": list(files.values()), **config.settings})
    return sections


def _digest(files: Sequence[Path]) -> str:
    digest = xxh3_128()
    for file in files:
        with file.open("rb") as opened:
            while block := opened.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def _move(file: Path, target: Path) -> None:
    if is_url(target):
        request(target, lambda files, name: files.put_file(str(file), name), "Writing")
    else:
        file.replace(target)
