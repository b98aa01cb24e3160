"""Examples with images to ids, as TRL's vision collators make them.

Marks are replaced in the rendered text and not in the ids, since what stands for an image can merge with the text
beside it. Those collators add no special token and no EOS, and encode a prompt and its answer apart.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from os.path import commonprefix
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from arrowfeed.core import exact_json
from arrowfeed.core.names import IMAGE_REFS, IMAGE_TOKENS
from arrowfeed.core.notes import Notes
from arrowfeed.core.ragged import Ragged, Spans, offsets_of
from arrowfeed.core.tables import owners_of, plain
from arrowfeed.engine.window import Tokens, Window
from arrowfeed.images.expansion import Expander, Expansion
from arrowfeed.rows.packing import Pieces
from arrowfeed.schema.examples import Chats, Conversations, TextPairs, Texts
from arrowfeed.schema.images import read_with_images
from arrowfeed.schema.values import TEXT, BadValue
from arrowfeed.tasks.images.finding import FOUND
from arrowfeed.tasks.plain_text import joined_texts
from arrowfeed.tasks.tokenizing import Tokenizing
from arrowfeed.tokens.buffers import after_bytes

STARTS, STOPS = "image_starts", "image_stops"
"""The stored bounds of the tokens that no cut may part."""
NO_IMAGES = {IMAGE_REFS: pa.scalar([], pa.list_(pa.string())), IMAGE_TOKENS: pa.scalar([], pa.list_(pa.int32()))}
TOOLS_WRITTEN = "tools and template variables written beside images"
WITHOUT_EOS = "plain text beside images gets no EOS, as in TRL. To learn where to stop, add it, or set as_chat=True"
_OTHER_PROCESSOR = "use the processor and the images that it was prepared with, or prepare the source data again"


@dataclass(frozen=True)
class Picture:
    reference: str
    expansion: Expansion


def found_in(chunk: pa.Table) -> list[Any]:
    return exact_json.loads_all(plain(chunk[FOUND]))


def read_examples(shape: Any, chunk: pa.Table, notes: Notes) -> Any:
    found = found_in(chunk)
    for row, (_, _, fault) in enumerate(found):
        if fault:
            notes.reject([row], column=fault[0], cause=fault[1], fix=fault[2])
    return read_with_images(shape, chunk, [count for count, _, _ in found], notes)[0]


def keys_of(chunk: pa.Table) -> np.ndarray:
    return np.array([xxh3_64_intdigest(repr(own).encode()) if own else 0 for _, own, _ in found_in(chunk)], np.uint64)


def pictures_of(chunk: pa.Table, expander: Expander, notes: Notes) -> list[list[Picture]]:
    pictures: list[list[Picture]] = []
    for row, (_, images, _) in enumerate(found_in(chunk)):
        try:
            pictures.append([Picture(reference, expander.of((width, height))) for reference, width, height in images])
        except BadValue as bad:
            notes.reject([row], column=None, cause=bad.cause, fix=bad.fix)
            pictures.append([])
    return pictures


class ImageTokenizing(Tokenizing):
    """Its texts have marks, and its ids have the images of the examples that `of` was given."""

    def __init__(self, tokenizing: Tokenizing, expander: Expander) -> None:
        vars(self).update(vars(tokenizing), _adds_specials=False, _plain=False)
        self.expander, self._pictures = expander, list[list[Picture]]()
        self.rules = replace(self.rules, masks_by_end_characters=False)
        self.settings = self.settings | {"processor": xxh3_64_intdigest(expander.identity.encode())}

    def of(self, pictures: list[list[Picture]]) -> "ImageTokenizing":
        (own := copy.copy(self))._pictures = pictures
        return own

    def anchors(self, conversations: Conversations) -> tuple[str, ...]:
        """Return none, since a row's images are counted from the start of its text."""
        return ()

    def texts(self, examples: Texts | TextPairs | Chats, notes: Notes) -> pa.LargeStringArray:
        if isinstance(examples, Chats):
            return super().texts(examples, notes)
        texts = examples.texts if isinstance(examples, Texts) else joined_texts(examples.prompts, examples.completions)
        eos = self.expander.processor.tokenizer.eos_token or ""
        notes.mark("noticed", WITHOUT_EOS, np.flatnonzero([not text.endswith(eos) for text in texts.to_pylist()]))
        return texts

    def ids(self, texts: pa.LargeStringArray, notes: Notes) -> Ragged:
        return super().ids(self._expanded(texts, notes), notes)

    def ids_and_mask(
        self, texts: pa.LargeStringArray, spans: Spans, notes: Notes, *, is_needed: bool = True
    ) -> tuple[Ragged, np.ndarray]:
        return super().ids_and_mask(self._expanded(texts, notes), self._moved(texts, spans), notes, is_needed=is_needed)

    def mask_where_known(self, texts: pa.LargeStringArray, ids: Ragged, spans: Spans) -> np.ndarray:
        return self.encoder.mask_where_known(self._expanded(texts, Notes()), ids, self._moved(texts, spans))

    def _moved(self, texts: pa.LargeStringArray, spans: Spans) -> Spans:
        """Return the spans in the expanded texts."""
        mark, data, moved = self.expander.layout.mark.encode(), Ragged.from_strings(texts).to_bytes(), []
        for edges in (spans.starts, spans.stops):
            pairs = zip(spans.rows.tolist(), edges.tolist(), strict=True)
            before = (self._pictures[row][: data[row].count(mark, 0, edge)] for row, edge in pairs)
            gained = [sum(len(each.expansion.text.encode()) - len(mark) for each in own) for own in before]
            moved.append(edges + np.array(gained, np.int64))
        return replace(spans, starts=moved[0], stops=moved[1])

    def prompt_tokens(
        self, prompts: pa.LargeStringArray, texts: pa.LargeStringArray, ids: Ragged, notes: Notes
    ) -> np.ndarray:
        return super().prompt_tokens(self._expanded(prompts, Notes()), self._expanded(texts, Notes()), ids, notes)

    def ids_apart(self, sides: Sequence[TextPairs | Chats], notes: Notes) -> tuple[Ragged, list[Ragged]]:
        """The ids of the prompt that all the sides start with, and those of what follows it in each."""
        texts = [self._expanded(self.texts(side, notes), notes) for side in sides]
        openings = self._expanded(self.prompts(sides[0], notes), Notes())
        rows = zip(*(column.to_pylist() for column in (openings, *texts)), strict=True)
        prompts = pa.array([_shared_start(*row) for row in rows], TEXT)
        lengths = Ragged.from_strings(prompts).lengths
        with notes.only_faults() as uncounted:
            answers = [Tokenizing.ids(self, after_bytes(own, lengths), uncounted) for own in texts]
        return Tokenizing.ids(self, prompts, notes), answers

    def _expanded(self, texts: pa.LargeStringArray, notes: Notes) -> pa.LargeStringArray:
        mark, expanded = self.expander.layout.mark, []
        for row, (text, pictures) in enumerate(zip(texts.to_pylist(), self._pictures, strict=True)):
            first, *rest = text.split(mark)
            if len(rest) != len(pictures):
                notes.reject(
                    [row],
                    column=None,
                    cause=f"the row has {len(pictures)} images, but its text has the mark {mark} {len(rest)} times",
                    fix="remove marks that stand for no image, and put images in messages for which the chat template "
                    "writes them. Plain text needs that mark for each image. For a prompt and its answer, as_chat=True "
                    "adds it",
                )
            shown = [each.expansion.text for each in pictures[: len(rest)]] + [mark] * (len(rest) - len(pictures))
            expanded.append("".join([first, *chain.from_iterable(zip(shown, rest, strict=True))]))
        return pa.array(expanded, TEXT)

    def image_columns(self, ids: Ragged, notes: Notes, *, were_given: bool = False) -> Tokens:
        """What is stored about the images of examples with these ids. Rejects those that have other image tokens."""
        places = np.flatnonzero(ids.values == self.expander.token)
        firsts = np.searchsorted(places, ids.offsets)
        needed = np.array([sum(each.expansion.tokens for each in own) for own in self._pictures], np.int64)
        for row in np.flatnonzero(needed != (held := np.diff(firsts))).tolist():
            cause = f"the example has {held[row]:,} image tokens, but its images fill {needed[row]:,}"
            fix = _OTHER_PROCESSOR if were_given else "remove the image token from its text"
            notes.reject([row], column=None, cause=cause, fix=fix, skippable=not were_given)
        pictures = [own if is_right else [] for own, is_right in zip(self._pictures, needed == held, strict=True)]
        counts = np.array(list(map(len, pictures)), np.int64)
        sizes = [(each.expansion.tokens, each.expansion.before, each.expansion.after) for each in chain(*pictures)]
        (tokens, before, behind), owners = np.array(sizes, np.int64).reshape(-1, 3).T, owners_of(counts)
        ends = offsets_of(tokens)
        at = firsts[owners] + ends[:-1] - ends[offsets_of(counts)[owners]]
        stops = np.minimum(places[at + tokens - 1] + 1 + behind, ids.offsets[owners + 1])
        # One token at least, since a template may open an image with a token of its own.
        starts = np.maximum(
            places[at] - np.maximum(before, 1), np.maximum(np.append(0, stops[:-1]), ids.offsets[owners])
        )
        numbers = {IMAGE_TOKENS: tokens, STARTS: starts - ids.offsets[owners], STOPS: stops - ids.offsets[owners]}
        names = exact_json.dumps_all([[each.reference for each in own] for own in pictures])
        columns = {name: Ragged.from_lengths(values.astype(np.int32), counts) for name, values in numbers.items()}
        return {IMAGE_REFS: Ragged.from_strings(names), **columns}


def _shared_start(opening: str, *texts: str) -> str:
    return opening if all(text.startswith(opening) for text in texts) else commonprefix([opening, *texts])  # noqa: RUF071


@dataclass(frozen=True)
class KeptImages:
    """The images of some pieces: piece `i` has `counts[i]` of those of example `examples[i]`, from `firsts[i]` on."""

    window: Window
    examples: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray

    @classmethod
    def within(cls, window: Window, examples: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "KeptImages":
        own = window.lists(STARTS).take(examples)
        firsts, lasts = (
            own.with_values(own.values < np.repeat(edges, own.lengths)).count_nonzero() for edges in (starts, stops)
        )
        return cls(window, examples, firsts, lasts - firsts)

    def amounts(self) -> np.ndarray:
        """As `Selection.images`."""
        tokens = self._tokens(np.arange(len(self.examples)))
        return np.column_stack([self.counts, np.diff(offsets_of(tokens.values)[tokens.offsets])])

    def added_to(self, table: pa.Table, at: np.ndarray) -> pa.Table:
        """`table` has the pieces with these numbers."""
        examples, whole = self.examples[at], self.window.numbers(IMAGE_REFS)
        lists = self.window.lists(IMAGE_REFS, Pieces(examples, np.zeros_like(examples), whole[examples]))
        bounds = zip(exact_json.loads_all(lists.to_strings()), self.firsts[at], self.counts[at], strict=True)
        references = pa.array([own[first : first + count] for own, first, count in bounds], NO_IMAGES[IMAGE_REFS].type)
        return table.append_column(IMAGE_REFS, references).append_column(IMAGE_TOKENS, self._tokens(at).to_arrow())

    def _tokens(self, at: np.ndarray) -> Ragged:
        firsts = self.firsts[at]
        return self.window.lists(IMAGE_TOKENS, Pieces(self.examples[at], firsts, firsts + self.counts[at]))
