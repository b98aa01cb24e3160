"""Rows of each shape, cut from Perl's manual, which no other benchmark reads."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle
from typing import Any

from benchmarks import corpus

Row = dict[str, Any]


def perl_manual() -> list[str]:
    """8 MB of paragraphs."""
    if corpus._OWN:
        return list(corpus.documentation())
    return list(corpus._distinct(corpus._paragraphs(corpus._read(corpus._unpacked("perl", "perl-doc"), "*.pod"))))


class Text:
    """Hands out consecutive pieces of the paragraphs, and starts again when they run out."""

    def __init__(self, paragraphs: Sequence[str]) -> None:
        self.random = random.Random(0)
        self._paragraphs = cycle(paragraphs)

    def piece(self, usual_length: int) -> str:
        wanted = int(usual_length * self.random.lognormvariate(0, 0.7)) + 8
        text = next(self._paragraphs).strip()
        while len(text) < wanted:
            text += "\n\n" + next(self._paragraphs)
        return text[: 2 * wanted].strip()


Shape = Callable[[Text], Iterator[Row]]


def first_megabytes(rows: Iterable[Row], megabytes: float) -> list[Row]:
    """Return as many rows as fill this size as JSON Lines."""
    taken, size = [], 0
    for row in rows:
        taken.append(row)
        size += len(json.dumps(row))
        if size >= megabytes * 1e6:
            break
    return taken


def turn(role: str, content: Any, **others: Any) -> Row:
    return {"role": role, "content": content, **others}


def texts(text: Text) -> Iterator[Row]:
    while True:
        yield {"text": text.piece(900)}


def chats(text: Text) -> Iterator[Row]:
    system_prompts = [text.piece(150) for _ in range(5)]
    while True:
        messages = [turn("system", text.random.choice(system_prompts))] if text.random.random() < 0.4 else []
        for _ in range(text.random.choice([1, 1, 1, 2, 2, 3, 6])):
            messages += [turn("user", text.piece(80)), turn("assistant", text.piece(350))]
        yield {"messages": messages}


def weighted_chats(text: Text) -> Iterator[Row]:
    for row in chats(text):
        for message in row["messages"]:
            if message["role"] == "assistant":
                message["weight"] = text.random.choice([0.5, 1.0, 2.0])
        yield row | {"quality": text.random.choice([0.25, 0.5, 1.0])}


def chats_with_copies(text: Text) -> Iterator[Row]:
    """A tenth are copies of an earlier chat, and another tenth are copies with one more word."""
    earlier: list[Row] = []
    for row in chats(text):
        earlier.append(row)
        yield row
        *start, answer = text.random.choice(earlier)["messages"]
        if (chance := text.random.random()) < 0.25:
            yield {"messages": [*start, turn("assistant", answer["content"] + " Done." * (chance < 0.125))]}


def completions(text: Text) -> Iterator[Row]:
    for row in chats(text):
        yield {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}


def plain_completions(text: Text) -> Iterator[Row]:
    while True:
        yield {"prompt": text.piece(200) + "\n", "completion": text.piece(500)}


def alpaca(text: Text) -> Iterator[Row]:
    while True:
        given = text.piece(150) if text.random.random() < 0.4 else ""
        yield {"instruction": text.piece(80), "input": given, "output": text.piece(500)}


def tokenized(text: Text) -> Iterator[Row]:
    """Each byte stands for a token."""
    for row in texts(text):
        yield {"input_ids": [100 * byte for byte in row["text"].encode()]}


def pairs(text: Text) -> Iterator[Row]:
    for row in completions(text):
        yield {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [turn("assistant", text.piece(350))]}


def labelled(text: Text) -> Iterator[Row]:
    for row in completions(text):
        yield row | {"label": text.random.random() < 0.5}


def prompts(text: Text) -> Iterator[Row]:
    for row in completions(text):
        yield {"prompt": row["prompt"], "solution": row["completion"][0]["content"][:40]}


def with_images(shape: Shape) -> Shape:
    def rows(text: Text) -> Iterator[Row]:
        for number, row in zip(count(), shape(text)):
            yield row | {"images": [f"images/{number}.jpg"]}

    return rows


def sessions(text: Text) -> Iterator[Row]:
    """The logs of four agents, each with its own system prompt and tools. `dialects` writes them as messages."""
    agents = [{"system": text.piece(1200), "tools": [_tool(text) for _ in range(size)]} for size in (3, 5, 8, 12)]
    while True:
        agent = text.random.choice(agents)
        yield agent | {"tasks": [_task(text, agent["tools"]) for _ in range(text.random.choice([1, 1, 2, 3]))]}


def _tool(text: Text) -> Row:
    names = text.random.sample(["path", "query", "command", "limit", "pattern", "line"], text.random.randint(1, 3))
    types = {name: "integer" if name in ("limit", "line") else "string" for name in names}
    properties = {name: {"type": kind, "description": text.piece(25)} for name, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": names[:1]}
    return {"name": f"tool_{text.random.getrandbits(24):x}", "description": text.piece(90), "parameters": parameters}


def _task(text: Text, tools: list[Row]) -> Row:
    calls = [_call(text, text.random.choice(tools)) for _ in range(text.random.choice([0, 1, 2, 3, 5, 9]))]
    return {"question": text.piece(120), "calls": calls, "thought": text.piece(150), "answer": text.piece(250)}


def _call(text: Text, tool: Row) -> Row:
    arguments = {
        name: text.random.randrange(500) if schema["type"] == "integer" else text.piece(15)
        for name, schema in tool["parameters"]["properties"].items()
    }
    call = {"id": f"call_{text.random.getrandbits(48):x}", "name": tool["name"], "arguments": arguments}
    return call | {"thought": text.piece(120), "result": text.piece(300)}
