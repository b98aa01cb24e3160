"""Written chats as segments of bytes, each of one message, with one part and one weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from arrowfeed.core.names import ChatPart
from arrowfeed.core.ragged import Spans

NO_MESSAGE = -1


@dataclass(frozen=True)
class Segments:
    """They are sorted, do not overlap and are not empty. Bytes are counted from the start of the row's text."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    messages: np.ndarray
    """The place of the answer among all the messages of the batch, or `NO_MESSAGE`."""
    parts: np.ndarray
    weights: np.ndarray
    spans: np.ndarray
    """The number of the template's span from which it was cut. An answer may have several."""

    @classmethod
    def joined(cls, groups: Sequence[Segments]) -> Segments:
        """Return the segments of all the groups in order, without any that is empty."""
        whole = cls(*(np.concatenate([getattr(group, item.name) for group in groups]) for item in fields(cls)))
        whole = whole.take(whole.starts < whole.stops)
        return whole.take(np.lexsort((whole.starts, whole.rows)))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray) -> Segments:
        return Segments(*(getattr(self, item.name)[chosen] for item in fields(self)))

    @property
    def are_first(self) -> np.ndarray:
        """Whether each segment is of another message than the one before it."""
        return (np.diff(self.rows, prepend=-1) != 0) | (np.diff(self.messages, prepend=-2) != 0)

    def as_spans(self) -> Spans:
        """Return spans in which the segments that touch are one again, if they were cut from one."""
        is_first = (np.diff(self.spans, prepend=-1) != 0) | (self.starts != np.roll(self.stops, 1))
        return Spans(self.rows[is_first], self.starts[is_first], self.stops[np.roll(is_first, -1)])

    def gaps(self, lengths: np.ndarray) -> Segments:
        """Return what lies around the segments in texts of these lengths, even if it is empty.

        A gap has the weight 1, and the message of the segment before it.
        """
        own = np.arange(len(lengths))
        order = np.argsort(rows := np.concatenate([own, self.rows]), kind="stable")
        starts = np.concatenate([np.zeros_like(own), self.stops])[order]
        stops = np.concatenate([self.starts, lengths])[np.argsort(np.concatenate([self.rows, own]), kind="stable")]
        messages = np.concatenate([np.full(len(own), NO_MESSAGE), self.messages])[order]
        parts = np.full(len(rows), ChatPart.OTHER, np.int8)
        return Segments(
            rows[order], starts, stops, messages, parts, np.ones(len(rows), np.float32), np.full(len(rows), -1)
        )
