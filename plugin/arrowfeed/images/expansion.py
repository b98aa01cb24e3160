"""The text that a processor puts in the place of an image's mark, found by giving it a blank image of that size.

That takes as long as processing a real image, and photos come in thousands of sizes. So once a few have been asked,
sizes share an answer if the processor's own counting methods say the same about them. Trials come first, which show
whether those methods agree with its processing, and whether they tell all that there is to know.
"""

import json
from contextlib import suppress
from functools import cached_property
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from arrowfeed.chat.compat import count_image_tokens, image_token_of
from arrowfeed.core.errors import printable
from arrowfeed.images.files import pillow
from arrowfeed.schema.values import BadValue

Size = tuple[int, int]
"""Width and height."""

BLANK_SIZE = (96, 64)
_OTHER_SIZE = (64, 160)
_TRIAL_SIZES = (BLANK_SIZE, _OTHER_SIZE, (1500, 400), (700, 700))
_FEW_SIZES = 6
_OF_EVERY_TEXT = ("input_ids", "attention_mask")


class UnknownProcessor(Exception):
    """It does more with an image than to replace its mark by a text that depends on its size."""


class Expansion(NamedTuple):
    text: str
    tokens: int
    """How many of its tokens the image's features fill."""
    before: int
    """How many other tokens open it."""
    after: int
    runs: int


class Layout(NamedTuple):
    """How a processor writes images."""

    mark: str
    type_keys: tuple[str, ...]
    """Its outputs that flag the tokens of images."""


def blank(size: Size) -> Any:
    # Not black, which some models take for padding.
    return pillow().Image.new("RGB", size, "white")


class Expander:
    """Safe to call from several threads."""

    def __init__(self, processor: Any) -> None:
        if (token := image_token_of(processor)) is None:
            raise UnknownProcessor("it has no image token")
        self.processor, self.token = processor, token
        self._lock, self._known = RLock(), dict[Any, Expansion]()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock())

    @property
    def identity(self) -> str:
        import transformers

        parts = (self.processor, self.processor.image_processor)
        settings = [[type(part).__qualname__, part.to_dict()] for part in parts]
        return json.dumps(
            [transformers.__version__, settings], sort_keys=True, default=lambda value: type(value).__name__
        )

    @cached_property
    def layout(self) -> Layout:
        """Raises UnknownProcessor."""
        problem = "it has no mark for an image"
        for mark in dict.fromkeys(getattr(self.processor, name, None) for name in ("boi_token", "image_token")):
            try:
                with self._lock:
                    return self._layout_under(str(mark or ""))
            except Exception as error:
                problem = printable(str(error)[:200])
        raise UnknownProcessor(problem)

    def of(self, size: Size) -> Expansion:
        """Raises BadValue for a size that the processor refuses."""
        with self._lock:
            if size not in self._known:
                mark = self.layout.mark
                try:
                    alike = self._counts(size) if len(self._known) >= _FEW_SIZES and self._counts_tell_all else size
                    found = self._known.get(alike) or self._ask(mark, size)
                except Exception as error:
                    cause = f"the processor refuses an image of {size[0]} x {size[1]} ({printable(str(error)[:200])})"
                    raise BadValue(cause, "resize or remove it") from None
                # An answer that the count did not foresee is for this size alone.
                self._known |= {size: found} | ({alike: found} if found.tokens == alike[1] and alike != size else {})
            return self._known[size]

    @cached_property
    def blank_ids(self) -> list[int]:
        """Return the ids of a message with a blank image. Some models know an image by the text around it."""
        processor, mark = self.processor, self.layout.mark
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}
        text = processor.apply_chat_template([message]) if processor.chat_template else mark
        text = (text if mark in text else mark).replace(mark, self.of(BLANK_SIZE).text)
        return processor.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _counts(self, size: Size) -> tuple[str, int, Any]:
        images, tiles = self.processor.image_processor, None
        with suppress(AttributeError):
            tiles = images.get_number_of_image_patches(size[1], size[0], {})
        return "counts", count_image_tokens(self.processor, *size), tiles

    @cached_property
    def _counts_tell_all(self) -> bool:
        with suppress(Exception):
            trials = [(self._counts(size), self._ask(self.layout.mark, size)) for size in _TRIAL_SIZES]
            # Several runs of image tokens can be arranged in several ways, unless the grid of tiles is known too.
            return all(
                tokens == found.tokens and (found.runs == 1 or isinstance(tiles, tuple))
                for (_, tokens, tiles), found in trials
            )
        return False

    def _ask(self, mark: str, size: Size) -> Expansion:
        if (found := self._known.get(size)) is not None:
            return found
        ids = np.asarray(self._process(mark, [size])["input_ids"][0])
        places = np.flatnonzero(ids == self.token)
        text = self.processor.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
        runs = 1 + int(np.count_nonzero(np.diff(places) > 1))
        found = self._known[size] = Expansion(text, len(places), int(places[0]), int(len(ids) - 1 - places[-1]), runs)
        return found

    def _process(self, text: str, sizes: list[Size]) -> Any:
        return self.processor(text=[text], images=[list(map(blank, sizes))], add_special_tokens=False)

    def _layout_under(self, mark: str) -> Layout:
        self._known.clear()
        sizes = [BLANK_SIZE, _OTHER_SIZE]
        output, (first, second) = (
            self._process(f"a{mark}b\n{mark}\nc", sizes),
            (self._ask(mark, size) for size in sizes),
        )
        ids = self.processor.tokenizer(f"a{first.text}b\n{second.text}\nc", add_special_tokens=False)["input_ids"]
        if list(output["input_ids"][0]) != ids:
            raise UnknownProcessor("what it writes for an image depends on more than the image's size")
        by_token = [key for key, value in output.items() if key not in _OF_EVERY_TEXT and _has_length(value, len(ids))]
        for key in by_token:
            if not np.array_equal(output[key][0], np.equal(ids, self.token)) and key != "labels":
                raise UnknownProcessor(f"it also gives `{key}` for each token")
        return Layout(mark, tuple(key for key in by_token if key != "labels"))


def _has_length(batch: Any, tokens: int) -> bool:
    with suppress(TypeError, IndexError):
        return len(batch) == 1 and len(batch[0]) == tokens
    return False
