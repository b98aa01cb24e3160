"""Rows of random words with chosen lengths, and the tokenizer for which each word is one token."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.random_models import trained_tokenizer

EXAMPLES = Path(__file__).parent.parent / "examples" / "data"
Row = dict[str, Any]


def own_tokenizer() -> Any:
    """It leaves a tiny model's vocabulary room for a few more special tokens."""
    return trained_tokenizer((EXAMPLES / "chat.jsonl").read_text(encoding="utf-8").splitlines(), 1000)


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """Tokens in each part of a row. Those of a pair are the least and the most, and are drawn evenly between."""

    system: int = 0
    prompt: tuple[int, int]
    answer: tuple[int, int]
    turns: int = 1
    """Of a chat with reasoning. Each has a prompt, reasoning as long as an answer, and an answer."""

    def divided_by(self, divisor: int) -> "Lengths":
        prompt, answer = (tuple(max(1, bound // divisor) for bound in pair) for pair in (self.prompt, self.answer))
        return replace(self, system=self.system // divisor, prompt=prompt, answer=answer)

    def __str__(self) -> str:
        prompt, answer = (f"{low}" if low == high else f"{low}-{high}" for low, high in (self.prompt, self.answer))
        system = f"system prompt of {self.system}, " if self.system else ""
        return f"{system}prompts of {prompt}, answers of {answer} tokens"


def made_up_rows(kind: str, tokenizer: Any, lengths: Lengths, count: int) -> list[Row]:
    """Return rows for the trainer `kind`. The kind "text" has no template, and so nothing that its rows share."""
    random = np.random.default_rng(0)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [piece for piece in pieces if piece.startswith(" ") and piece.isascii() and piece[1:].isalpha()]
    words = [word for word in words if len(tokenizer.encode(word)) == 1]

    def text(least: int, most: int) -> str:
        return "".join(random.choice(words, random.integers(least, most + 1)))

    def answer() -> list[Row]:
        return [{"role": "assistant", "content": text(*lengths.answer)}]

    system = [{"role": "system", "content": text(lengths.system, lengths.system) or "Be brief."}]

    def turn() -> list[Row]:
        reasoning = {"reasoning_content": text(*lengths.answer)}
        return [{"role": "user", "content": text(*lengths.prompt)}, answer()[0] | reasoning]

    def row(number: int) -> Row:
        if kind == "reasoning":
            return {"messages": system + [message for _ in range(lengths.turns) for message in turn()]}
        if kind == "text":
            return {"text": text(*lengths.prompt) + text(*lengths.answer)}
        prompt = [*system, {"role": "user", "content": text(*lengths.prompt)}]
        if kind == "SFT":
            return {"prompt": prompt, "completion": answer()}
        if kind == "KTO":
            return {"prompt": prompt, "completion": answer(), "label": number % 2 == 0}
        if kind in ("DPO", "Reward"):
            return {"prompt": prompt, "chosen": answer(), "rejected": answer()}
        if kind == "chat":
            return {"messages": prompt + answer()}
        return {"prompt": prompt}

    return [row(number) for number in range(count)]
