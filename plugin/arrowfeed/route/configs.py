"""The values of a kind's config, for a preparation that has only keywords."""

import difflib
from dataclasses import MISSING, fields
from types import SimpleNamespace
from typing import Any

import arrowfeed
from arrowfeed.route.kinds import Kind
from arrowfeed.settings.options import json_object
from arrowfeed.settings.templates import locate_shipped_template
from arrowfeed.settings.written import WRITTEN


def config_type_of(kind: Kind) -> Any:
    return getattr(arrowfeed, f"{kind.title}Config")


def with_defaults(kind: Kind, settings: dict[str, Any]) -> Any:
    """A config itself is not made, because that would claim devices and start a process group."""
    config_type = config_type_of(kind)
    known = {item.name: item for item in fields(config_type)}
    for name in settings.keys() - known.keys():
        hint = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(name, known, n=1))
        raise TypeError(f"{config_type.__name__} has no setting {name!r}.{hint}")
    defaults = {
        name: item.default if item.default_factory is MISSING else item.default_factory()
        for name, item in known.items()
    }
    config = SimpleNamespace(**defaults | settings | {WRITTEN: list(settings)})
    if isinstance(getattr(config, "dataset_kwargs", None), str):
        config.dataset_kwargs = json_object("dataset_kwargs", config.dataset_kwargs)
    if getattr(config, "packing_strategy", None) == "bfd-requeue":  # Its earlier name, which TRL still takes.
        config.packing_strategy = "bfd_split"
    locate_shipped_template(config)
    return config
