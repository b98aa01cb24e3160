"""A quick guess at whether a recipe for one of TRL's trainers has a mistyped setting, from the configs' source.

The guess only decides whether the flags are first parsed without torch. The parser alone says what is an error.
"""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

_SOURCES = {
    "transformers": ("training_args.py",),
    "trl": ("trainer/*config.py", "scripts/utils.py"),
    "arrowfeed": ("settings/options.py", "cli/splits.py", "cli/recipe.py"),
}
_FIELD = re.compile(rb"^    (\w+): ", re.MULTILINE)


def looks_mistyped(keys: Iterable[str], argv: list[str]) -> bool:
    known = {"config", "format", "env"}
    for package, patterns in _SOURCES.items():
        for folder in getattr(find_spec(package), "submodule_search_locations", None) or ():
            files = (file for pattern in patterns for file in Path(folder).glob(pattern))
            known.update(name.decode() for file in files for name in _FIELD.findall(file.read_bytes()))
    flags = (flag[2:].partition("=")[0].replace("-", "_") for flag in argv if flag.startswith("--"))
    return any(not {name, name.removeprefix("no_")} & known for name in (*keys, *flags))
