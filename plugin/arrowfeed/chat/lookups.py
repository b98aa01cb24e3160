"""Shortcuts to the answers that Jinja's sandbox gives, where it spends half of a template's time."""

from typing import Any

_DICT_ATTRIBUTES = frozenset(dir(dict))


def add_shortcuts(environment: Any) -> None:
    look_up, is_safe = environment.getattr, environment.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def attribute(value: Any, name: str) -> Any:
        if type(value) is dict and name in value and name not in _DICT_ATTRIBUTES:
            return value[name]
        return look_up(value, name)

    def is_safe_attribute(value: Any, name: str, found: Any) -> bool:
        # The sandbox's rules look only at the value's type and the attribute's name.
        if (key := (type(value), name)) not in verdicts:
            verdicts[key] = is_safe(value, name, found)
        return verdicts[key]

    environment.getattr, environment.is_safe_attribute = attribute, is_safe_attribute
