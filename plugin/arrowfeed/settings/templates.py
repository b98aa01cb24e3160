"""Chat templates that TRL ships, named so that a recipe needs no path into an installation."""

import difflib
from importlib.resources import files
from typing import Any

_SHIPPED = "trl:"


def locate_shipped_template(config: Any) -> None:
    """Replace a `chat_template_path` such as "trl:qwen3" by the path of that file, which TRL then reads as usual."""
    source = getattr(config, "chat_template_path", None)
    if not isinstance(source, str) or not source.startswith(_SHIPPED):
        return
    folder, name = files("trl") / "chat_templates", source.removeprefix(_SHIPPED)
    shipped = {file.name.removesuffix(".jinja"): file for file in folder.iterdir() if file.name.endswith(".jinja")}
    if name not in shipped:
        hint = "".join(f" Did you mean {_SHIPPED}{word}?" for word in difflib.get_close_matches(name, shipped, n=1))
        raise ValueError(f"`chat_template_path` is {source!r}, but {folder} has no {name}.jinja.{hint}")
    vars(config)["chat_template_path"] = str(shipped[name])
