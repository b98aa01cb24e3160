"""The benchmark workloads, cut from 35 MB of text that does not repeat or, with `large`, from 350 MB."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, load_from_disk
from xxhash import xxh3_64_hexdigest

from arrowfeed.io.raw import read_chunks
from benchmarks import corpus
from benchmarks.corpus import FOLDER

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_OWN_TEXTS = ("content", "reasoning_content", "id", "tool_call_id")

Message = dict[str, str]


class Pieces:
    """Hands out consecutive paragraphs, in pieces of lognormal length."""

    def __init__(self, seed: int = 0, large: bool = False) -> None:
        self.remaining = corpus.large() if large else corpus.documentation()
        self.rng = np.random.default_rng(seed)

    def next(self, mean: float, sigma: float) -> str:
        """Empty once the text has run out."""
        wanted = self.rng.lognormal(mean, sigma)
        taken = []
        for paragraph in self.remaining:
            taken.append(paragraph)
            wanted -= len(paragraph)
            if wanted <= 0:
                break
        return "\n\n".join(taken)


def documents(large: bool = False) -> Iterator[str]:
    pieces = Pieces(large=large)
    return iter(lambda: pieces.next(6.9, 0.9), "")


def conversations(large: bool = False) -> Iterator[list[Message]]:
    pieces = Pieces(large=large)
    while True:
        messages = [{"role": "system", "content": "You are a careful assistant."}] if pieces.rng.random() < 0.3 else []
        for _ in range(pieces.rng.integers(1, 5)):
            messages.append({"role": "user", "content": pieces.next(4.3, 0.8)})
            messages.append({"role": "assistant", "content": pieces.next(6.0, 0.8)})
        if not messages[-1]["content"]:
            return
        yield messages


def text(large: bool = False) -> Dataset:
    return _saved("text", lambda: {"text": list(documents(large))}, large)


def chat(large: bool = False) -> Dataset:
    return _saved("chat", lambda: {"messages": list(conversations(large))}, large)


def chat_file() -> Path:
    return _written("chat.jsonl", chat)


def agent_file() -> Path:
    """The first 6,000 chats. Each has tools of its own, and calls them a few times after the first question."""
    rng, pieces = np.random.default_rng(0), Pieces(1)

    def some_text(characters: int) -> str:
        return pieces.next(np.log(characters), 0)[:characters]

    def tool() -> dict:
        names = [f"parameter_{number}" for number in rng.choice(300, rng.integers(1, 5), replace=False)]
        parameters = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
        function = {"name": f"tool_{rng.integers(5000)}", "description": some_text(120), "parameters": parameters}
        return {"type": "function", "function": function}

    def step(tools: list[dict]) -> list[dict]:
        arguments = {f"parameter_{number}": f"value {number}" for number in rng.choice(300, 2, replace=False)}
        function = {"name": tools[rng.integers(len(tools))]["function"]["name"], "arguments": arguments}
        call = {"reasoning_content": some_text(200), "tool_calls": [{"type": "function", "function": function}]}
        result = json.dumps({"result": some_text(150)})
        return [{"role": "assistant", "content": ""} | call, {"role": "tool", "content": result}]

    def rows() -> Iterator[dict]:
        for messages in islice(conversations(), 6000):
            tools, at = [tool() for _ in range(rng.integers(1, 6))], 1 + (messages[0]["role"] == "system")
            steps = [message for _ in range(rng.choice([1, 1, 2, 3, 5, 8])) for message in step(tools)]
            yield {"messages": messages[:at] + steps + messages[at:], "tools": json.dumps(tools)}

    return _written("agent.jsonl", rows)


def agent_pairs_file() -> Path:
    """The chats of `agent_file`, with their own last answer as chosen and the next one's as rejected."""

    def rows() -> Iterator[dict]:
        chats = list(map(json.loads, agent_file().read_bytes().splitlines()))
        for own, other in zip(chats, chats[1:] + chats[:1], strict=True):
            *prompt, chosen = own["messages"]
            yield {"prompt": prompt, "chosen": [chosen], "rejected": other["messages"][-1:], "tools": own["tools"]}

    return _written("agent-pairs.jsonl", rows)


def traces_file(paths: Sequence[Path], size: int = 20_000_000) -> Path:
    """The agent runs of these JSONL files, over and over until they have about this many bytes.

    Each round has texts and ids of its own, so that only the tools and the system prompts repeat, as in the files.
    """
    lines = [line for path in paths for line in b"".join(read_chunks(path)).splitlines()]

    def numbered(value: Any, number: int) -> Any:
        if isinstance(value, list):
            return [numbered(item, number) for item in value]
        if not isinstance(value, dict) or value.get("role") == "system":
            return value
        own = {key: f"{value[key]}{number}" for key in _OWN_TEXTS if value.get(key) and isinstance(value[key], str)}
        return {key: numbered(item, number) for key, item in value.items()} | own

    def rows() -> Iterator[dict]:
        for number in range(max(1, round(size / sum(map(len, lines))))):
            for row in map(json.loads, lines):
                yield {"messages": numbered(row["messages"], number), "tools": row.get("tools")}

    return _written(f"traces-{xxh3_64_hexdigest(b''.join(lines))}-{size}.jsonl", rows)


def _written(name: str, rows: Callable[[], Iterable[dict]]) -> Path:
    file = FOLDER / name
    if not file.exists():
        file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows()), encoding="utf-8")
    return file


def prompt_completion(large: bool = False) -> Dataset:
    def columns() -> dict[str, list]:
        chats = chat(large)[:]["messages"]
        return {"prompt": [turns[:-1] for turns in chats], "completion": [turns[-1:] for turns in chats]}

    return _saved("prompt-completion", columns, large)


def preference(pairs: int = 10_000) -> Dataset:
    """The first conversations, each with its own last answer as chosen and a later conversation's as rejected."""

    def columns() -> dict[str, list]:
        chats = list(conversations())
        own, other = chats[:pairs], chats[-pairs:]
        return {
            "prompt": [chat[:-1] for chat in own],
            "chosen": [chat[-1:] for chat in own],
            "rejected": [chat[-1:] for chat in other],
        }

    return _saved(f"preference-{pairs}", columns)


def _saved(name: str, columns: Callable[[], dict[str, list]], large: bool = False) -> Dataset:
    """Workloads are read from disk, as a user's data would be."""
    folder = FOLDER / (f"{name}-large" if large else name)
    if not (folder / "state.json").exists():
        Dataset.from_dict(columns()).save_to_disk(folder)
    return load_from_disk(folder)
