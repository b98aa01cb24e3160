"""Users' text made safe to print."""


def printable(text: str, keep: str = "") -> str:
    """With every character that could move the cursor, recolour or reorder a terminal written as an escape."""
    return "".join(
        character if character.isprintable() or character in keep else character.encode("unicode_escape").decode()
        for character in text
    )
