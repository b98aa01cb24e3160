"""Which settings of a config the user wrote, since a prepared folder may fill in only the others."""

from collections.abc import Iterable
from typing import Any

WRITTEN = "arrowfeed_written"
RECIPE_ENTRIES = "arrowfeed_entries"
"""The settings of each of a recipe's `datasets` by alias, if a prepared folder stands in their place."""


class RemembersWritten:
    """A base of arrowfeed's configs. It notes the constructor's keywords, and what is assigned later."""

    def __new__(cls, *args: Any, **given: Any) -> Any:
        config = super().__new__(cls)
        # A parser or `dataclasses.replace` passes the defaults too, and a user's subclass may pass on settings unseen.
        is_by_hand = 2 * len(given) < len(getattr(cls, "__dataclass_fields__", ()))
        if is_by_hand and cls.__module__.startswith("arrowfeed."):
            mark_written(config, given)
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        written = written_in(self)
        if written is not None and name in vars(self):
            mark_written(self, {*written, name})
        super().__setattr__(name, value)


def mark_written(args: Any, names: Iterable[str]) -> None:
    vars(args)[WRITTEN] = sorted(names)


def written_in(args: Any) -> list[str] | None:
    """Return the names, or None for a config that cannot tell them from its defaults, such as TRL's own."""
    return getattr(args, WRITTEN, None)
