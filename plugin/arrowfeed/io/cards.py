"""The splits of a folder downloaded from the Hub. Its card says which files they are, and `datasets` interprets it.

`load_dataset_builder` would do all of this, but refuses a folder to which only some splits or configs were downloaded.
"""

import re
from glob import has_magic
from pathlib import Path
from typing import Any

import yaml
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs

from arrowfeed.core.errors import DataError, warn
from arrowfeed.io.compat import data_extensions
from arrowfeed.io.files import as_path

_FRONT_MATTER = re.compile(rb"\s*---[\r\n]+(.*?)[\r\n]---", re.DOTALL)
_ABOUT_SPLITS = re.compile(rb"^(configs|dataset_info):", re.MULTILINE)
_NOT_READER_OPTIONS = {"data_files", "data_dir", "default", "description", "version"}


def splits_on_card(card: Path, config: str | None) -> dict[str, list[Path]] | None:
    """None unless the card lists configs or splits. Splits that were not downloaded are left out."""
    try:
        if (configs := _configs_on(card)) is None:
            return None
        settings = _chosen(card, configs, config)
        base = str((card.parent / (settings.get("data_dir") or "")).absolute())
        patterns = sanitize_patterns(settings["data_files"]) if "data_files" in settings else get_data_patterns(base)
    except DataError:
        raise
    except (yaml.YAMLError, FileNotFoundError, ValueError, TypeError, AttributeError) as error:
        problem = " ".join(str(error).split())[:200]
        raise DataError(
            f"{card} does not say which files to read ({problem}). Correct it, or name the files."
        ) from None
    found = {split: {pattern: _matches(pattern, base) for pattern in own} for split, own in patterns.items()}
    present = {split: files for split, files in found.items() if any(files.values())}
    # As in `datasets`, one of a split's patterns may match nothing, but a file that is named has to exist.
    named = [pattern for files in present.values() for pattern in files if not (files[pattern] or has_magic(pattern))]
    if missing := named if present else [pattern for files in found.values() for pattern in files]:
        raise DataError(f"{card} lists {missing[0]}, which is not in the folder. Download it, or name the files.")
    return {split: [file for matches in files.values() for file in matches] for split, files in present.items()}


def _configs_on(card: Path) -> MetadataConfigs | None:
    header = _FRONT_MATTER.match(card.read_bytes())
    # The card of a dataset script describes what the script makes, not the files beside it.
    script = card.with_name(f"{card.parent.resolve().name}.py")
    if header is None or not _ABOUT_SPLITS.search(header[1]) or script.is_file():
        return None
    metadata = yaml.safe_load(header[1])
    if any(isinstance(config, str) for config in metadata.get("configs") or ()):  # Early cards list names, as tags.
        return None
    # With `dataset_info` alone, `datasets` finds the splits in the names of the files.
    return MetadataConfigs.from_dataset_card_data(metadata) or MetadataConfigs(default={})


def _chosen(card: Path, configs: MetadataConfigs, name: str | None) -> dict[str, Any]:
    settings = configs.get(configs.get_default_config_name() if name is None else name)
    if settings is None:
        problem = "none is the default" if name is None else f"not {name!r}"
        raise DataError(
            f"{card} lists the configs {list(configs)}, and {problem}. "
            "Choose one with dataset_config, or name the files."
        )
    if options := sorted(settings.keys() - _NOT_READER_OPTIONS):
        warn(
            f"{card} sets {', '.join(options)} for the reader of `datasets`, but the files are read as they are. "
            "To apply that, load the folder with datasets.load_dataset and pass the result."
        )
    return settings


def _matches(pattern: str, base: str) -> list[Path]:
    if "://" in pattern:  # Not in the folder, and so not to be requested.
        return []
    try:
        return list(map(as_path, resolve_pattern(pattern, base, data_extensions())))
    except FileNotFoundError:
        return []
