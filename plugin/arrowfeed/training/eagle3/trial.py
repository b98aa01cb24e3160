"""A saved draft and its target, tried on some prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from arrowfeed.settings.options import check_at_least
from arrowfeed.training.eagle3.decoding import speculative_decode
from arrowfeed.training.eagle3.export import load_draft
from arrowfeed.training.eagle3.loading import TargetSource

Prompt = str | list[dict[str, Any]] | dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Trial:
    texts: list[str]
    """The target's greedy answer to each prompt."""
    round_lengths: list[list[int]]
    """For each prompt, the tokens that each pass of the target gave."""
    speculative_steps: int

    @property
    def accepted_length(self) -> float:
        """1 if every proposal fails, and at most `speculative_steps` + 1."""
        lengths = [length for own in self.round_lengths for length in own]
        return sum(lengths) / len(lengths) if lengths else float("nan")

    def __str__(self) -> str:
        tokens, rounds = sum(map(sum, self.round_lengths)), sum(map(len, self.round_lengths))
        if not rounds:
            return "No accepted length: every answer ended at its first token."
        return (
            f"Accepted length {self.accepted_length:.2f}, of at most {self.speculative_steps + 1}: "
            f"{tokens:,} tokens in {rounds:,} passes of the target"
        )


def try_draft(
    model: Any,
    draft_path: str | Path,
    prompts: str | Sequence[Prompt],
    *,
    max_new_tokens: int = 128,
    speculative_steps: int = 3,
    processing_class: Any = None,
    model_init_kwargs: dict[str, Any] | None = None,
) -> Trial:
    """Greedy speculative decoding. The result has `texts` and `accepted_length`, and prints as the latter.

    Args:
        model: The target: a loaded model, which is frozen, or a name, which is loaded onto any accelerator.
        draft_path: The folder of a saved draft.
        prompts: Each is a user's message, a list of messages, or a row with `messages` and perhaps `tools` and
            `chat_template_kwargs`. Without a chat template, a text is continued as it is.
        max_new_tokens: The longest answer.
        speculative_steps: Tokens that the draft proposes in each round.
        processing_class: The target's tokenizer, if its name does not lead to one.
        model_init_kwargs: For `from_pretrained`.
    """
    limits = SimpleNamespace(max_new_tokens=max_new_tokens, speculative_steps=speculative_steps)
    check_at_least(limits, max_new_tokens=2, speculative_steps=1)
    draft = load_draft(draft_path)
    source = TargetSource(model, model_init_kwargs, None, draft)
    tokenizer = processing_class or source.tokenizer()
    is_one = isinstance(prompts, str | dict) or any(isinstance(each, dict) and "role" in each for each in prompts)
    encoded = [_ids_of(prompt, tokenizer) for prompt in ([prompts] if is_one else prompts)]
    if not (encoded and all(encoded)):
        raise ValueError("There is no prompt, or an empty one. Give at least one, with some text.")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    target = source.load(getattr(model, "device", accelerator))
    draft.to(target.embedding.device)
    options = {"steps": speculative_steps, "max_new_tokens": max_new_tokens, "stop": target.stop_tokens(tokenizer)}
    decoded = [speculative_decode(target, draft, ids, **options) for ids in encoded]
    return Trial(
        texts=[tokenizer.decode(own.tokens, skip_special_tokens=True) for own in decoded],
        round_lengths=[own.round_lengths for own in decoded],
        speculative_steps=speculative_steps,
    )


def _ids_of(prompt: Any, tokenizer: Any) -> list[int]:
    if isinstance(prompt, str):
        if not (prompt and tokenizer.chat_template):
            return tokenizer(prompt).input_ids if prompt else []
        prompt = [{"role": "user", "content": prompt}]
    row = prompt if isinstance(prompt, dict) else {"messages": prompt}
    variables = {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})}
    return tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, **variables)["input_ids"]
