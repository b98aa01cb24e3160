"""The settings of masked language modelling."""

import json
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from arrowfeed.trainers.options import PrepareOptions, setting


@dataclass
class MLMConfig(PrepareOptions, TrainingArguments):
    """`TrainingArguments`, and how texts become masked rows."""

    dataset_type: str = setting(
        "streaming_mlm",
        "streaming_mlm prepares the texts first; iterable_mlm does it while training, and needs max_steps. "
        "MODULE:NAME imports MODULE, which registers your own type.",
    )
    dataset_text_field: str = setting("text", "The column that holds the text.")
    dataset_kwargs: dict[str, Any] | str | None = setting(None, "Further arguments for the training dataset.")
    max_length: int = setting(512, "Tokens per row.")
    max_samples: int | None = setting(None, "The most training rows that streaming_mlm prepares. By default all.")
    packing: bool = setting(False, "Fit several texts into each row, where they cannot see each other.")
    split_long_texts: bool = setting(False, "Split a text that is too long over several rows, instead of cutting it.")
    join_temp_data_context_window: int = setting(0, "If above 0, join all texts and cut them into rows of this length.")
    join_temp_data_min_remainder_tokens: int = setting(128, "Keep the last joined row only if it has this many tokens.")
    mlm_probability: float = setting(0.15, "The share of tokens to predict.")
    final_mlm_probability: float | None = setting(None, "Move from mlm_probability to this by the end of training.")
    whole_word_masking: bool = setting(False, "Choose all the tokens of a word together.")

    def __post_init__(self) -> None:
        if isinstance(self.dataset_kwargs, str):
            self.dataset_kwargs = json_object("dataset_kwargs", self.dataset_kwargs)
        super().__post_init__()


def json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f'`{name}` is {text!r}, but must be a JSON object, as in {{"key": 1}}.')
    return value
