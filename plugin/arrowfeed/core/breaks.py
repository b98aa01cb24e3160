"""How a marker in the data's text is hidden from the chat template and the tokenizer, so that it stays text."""

BREAK = "~7301984462551~"
"""No escaping, trimming or change of case in a template alters it. `tokens.literal` deletes it."""


def broken(marker: str) -> str:
    return marker[0] + BREAK + marker[1:]
