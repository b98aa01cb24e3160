"""The error for bad input, and users' text made safe to print."""


class DataError(ValueError):
    """Bad input. The message names where it is, what is wrong and how to fix it."""


def printable(text: str, keep: str = "") -> str:
    """With every character that could move the cursor, recolour or reorder a terminal written as an escape."""
    return "".join(
        character if character.isprintable() or character in keep else character.encode("unicode_escape").decode()
        for character in text
    )
