"""The four canonical shapes of supervised examples. Each has one entry per input row, empty where it was rejected."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arrowfeed.base.ragged import Ragged
from arrowfeed.sources.conversations import Conversations


@dataclass(frozen=True)
class Texts:
    texts: pa.LargeStringArray


@dataclass(frozen=True)
class TextPairs:
    prompts: pa.LargeStringArray
    completions: pa.LargeStringArray


@dataclass(frozen=True)
class Chats:
    conversations: Conversations
    prompt_lengths: np.ndarray | None = None
    """For prompt-completion data, how many of each row's messages are the prompt."""


@dataclass(frozen=True)
class Tokenized:
    """Rows the user tokenized, with padding removed. `labels` and `trained` line up with `ids.values`."""

    ids: Ragged
    labels: np.ndarray | None = None
    """The supplied `labels` column, which overrides every mask."""
    trained: np.ndarray | None = None
    """Where all the supplied masks that apply are set."""


Examples = Texts | TextPairs | Chats | Tokenized
