"""Tells the `<think>` tags that enclose an answer's reasoning from those that its text only mentions."""

import re

from arrowfeed.core.breaks import broken

OPENING, CLOSING = "<think>", "</think>"

_TAG = re.compile(f"{OPENING}|{CLOSING}")
_FENCE = "```"


def parted(text: str) -> tuple[str | None, str]:
    """Return the reasoning that the text starts with, or None, and the rest of the text."""
    if (end := _end_of_block(text)) is None:
        return None, text
    return text[: end.start()].strip().removeprefix(OPENING).strip(), text[end.end() :].lstrip()


def never_ends(text: str) -> bool:
    """Return whether the text opens a block and does not close it."""
    return re.match(rf"\s*{OPENING}(?! [a-z])", text) is not None and CLOSING not in text


def without_tags(reasoning: str) -> str:
    """Return reasoning that was given under its own key without any tags around it."""
    block, rest = parted(f"{reasoning}\n{CLOSING}" if never_ends(reasoning) else reasoning)
    return reasoning if block is None or rest else block


def with_broken_mentions(text: str) -> str:
    """Break every tag but those of the first block. A second block stays, for the check of the answer to find."""
    end, tags = _end_of_block(text), list(_TAG.finditer(text))
    kept = [] if end is None else [end.start(), len(text) - len(text.lstrip())]
    rest = [tag for tag in tags if end is None or tag.start() > end.start()]
    openings = [tag.start() for tag in rest if tag[0] == OPENING and not _is_mention(tag)]
    closings = [tag.start() for tag in rest if tag[0] == CLOSING and not _is_mention(tag)]
    if openings and closings and openings[0] < closings[-1]:
        kept += openings + closings
    return _TAG.sub(lambda tag: tag[0] if tag.start() in kept else broken(tag[0]), text)


def _end_of_block(text: str) -> re.Match[str] | None:
    """A block may lack its opening, which many templates put in the prompt."""
    tags = list(_TAG.finditer(text))
    closings = [tag for tag in tags if tag[0] == CLOSING]
    if re.match(rf"\s*{OPENING}\s*{CLOSING}", text):
        return closings[0]
    end = next((tag for tag in closings if not _is_mention(tag)), None)
    if text.lstrip().startswith(OPENING):
        return end or next(iter(closings), None)
    opens_later = end is not None and any(tag[0] == OPENING and tag.start() < end.start() for tag in tags)
    return None if opens_later else end


def _is_mention(tag: re.Match[str]) -> bool:
    """Return whether the tag is quoted, in a code block or inside a sentence."""
    text, start, end = tag.string, tag.start(), tag.end()
    before, after = text[max(0, start - 16) : start], text[end : end + 16]
    if text.count(_FENCE, 0, start) % 2 and text.count(_FENCE, end) % 2:
        return True
    if re.search(r"""[`'"(\[]$""", before) and re.match(r"""(\\n)*[`'")\]]""", after):
        return True
    # A pair with nothing or a few dots between, as in "<think>...</think>".
    if re.search(rf"{OPENING}[ .…*?()]*$", before) or re.match(rf"[ .…*?()]*{CLOSING}", after):
        return True
    is_after_a_word = re.search(r"[^.?!\s] $", before) is not None
    return is_after_a_word and re.match(r" [a-z]|[.,;:?!]|\s*$", after) is not None
