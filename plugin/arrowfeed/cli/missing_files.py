"""Refuses a recipe that names a local file which is not there. It imports nothing slow, so that it can run first."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from arrowfeed.io.files import as_path, is_path
from arrowfeed.io.listing import find_files

_OF_DATA = ("dataset_name", "datasets", "eval_dataset_name", "eval_strategy", "decontaminate")
_OF_TRAINING = ("resume_from_checkpoint", "draft_path", "vocab_mapping_path")
SETTINGS = (*_OF_DATA, *_OF_TRAINING, "output_dir", "chat_template_path", "model_name_or_path")
"""All that `refuse_missing_files` reads."""


def refuse_missing_files(settings: Mapping[str, Any], *, trains: bool) -> None:
    """The values may be as the user wrote them. One of the wrong form is left to whatever reads it later."""
    for name in _data_names(settings):
        if _is_missing(name) and is_path(name):
            find_files(name)  # It may be a pattern.
    for setting, name in settings.items():
        if isinstance(name, str) and _must_exist(setting, name, trains) and _is_missing(name):
            fix = f"Check the path, which starts from {Path.cwd()}."
            raise FileNotFoundError(f"{setting} is {name!r}, which does not exist. {fix}")
    resumes, folder = str(settings.get("resume_from_checkpoint")).lower() == "true", settings.get("output_dir")
    if trains and resumes and isinstance(folder, str) and not any(as_path(folder).glob("checkpoint-*")):
        raise FileNotFoundError(f"{folder} holds no complete checkpoint to resume from.")


def _is_missing(name: Any) -> bool:
    return isinstance(name, str) and "://" not in name and not os.path.lexists(as_path(name))


def _must_exist(setting: str, name: str, trains: bool) -> bool:
    if setting == "chat_template_path":  # Any other name is a model's.
        return name.endswith((".jinja", ".j2"))
    if setting == "model_name_or_path":
        return name.startswith((".", "/", "~"))
    is_switch = setting == "resume_from_checkpoint" and name.lower() in ("true", "false", "none")
    return trains and setting in _OF_TRAINING and not is_switch


def _data_names(settings: Mapping[str, Any]) -> Iterator[Any]:
    name, sources = settings.get("dataset_name"), settings.get("datasets")
    if not sources:
        yield name
    # A prepared folder takes the place of the sources and benchmarks that it was made from.
    if not (isinstance(name, str) and ("://" in name or as_path(name).is_dir())):
        yield from _names_in(sources if isinstance(sources, list) else None)
        yield from _names_in(settings.get("decontaminate"))
    if settings.get("eval_strategy") in ("steps", "epoch"):
        named = settings.get("eval_dataset_name")
        yield from _names_in(list(named.values()) if isinstance(named, dict) else named)


def _names_in(given: Any) -> Iterator[str]:
    if isinstance(given, list):
        for each in given:
            yield from _names_in(each)
    elif isinstance(given, dict):
        yield from _names_in(given.get("path"))
    elif isinstance(given, str) and not given.lstrip().startswith(("{", "[")):  # JSON is checked once it is parsed.
        yield given
