"""How tokenizer.json spells bytes: printable Latin-1 as itself, and the other bytes as U+0100 onwards, in order."""

from itertools import count

_spare = count(0x100)
CHARACTER_OF = "".join(
    chr(byte if chr(byte).isprintable() and not chr(byte).isspace() else next(_spare)) for byte in range(256)
)


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(CHARACTER_OF)
