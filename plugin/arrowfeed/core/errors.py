"""Errors and warnings about a user's data, which may quote any text of it and so are made safe to print."""

import warnings

from arrowfeed.core.ranks import is_first_to_say, speaks_for_all


class DataError(ValueError):
    """Bad input. The message names where it is, what is wrong and how to fix it."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message, keep="\n"))


def warn(message: str) -> None:
    """Warn of something that every rank finds alike. Only the first rank shows it."""
    if speaks_for_all(message):
        _show(message)


def warn_on_this_rank(message: str) -> None:
    """Warn of something that the other ranks may not see. Of several that do, the earliest shows it."""
    if is_first_to_say(message):
        _show(message)


def _show(message: str) -> None:
    warnings.warn(printable(message, keep="\n"), stacklevel=1)


def printable(text: str, keep: str = "") -> str:
    """Escape every character that could move the cursor, recolour or reorder a terminal."""
    return "".join(
        character if character.isprintable() or character in keep else character.encode("unicode_escape").decode()
        for character in text
    )
