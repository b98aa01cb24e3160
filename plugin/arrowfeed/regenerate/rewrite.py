"""Chats with new answers, in the dataset's order.

Each answer is asked for after the new answers before it. The rest of a chat cannot follow an answer that was cut off,
or that makes other calls than those whose results the dataset holds. Such an answer ends a row, and the chat goes on
in another, from the dataset's own answer. All that comes before is context there, so no answer is trained twice.
"""

import asyncio
import json
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from arrowfeed.chat.template import Message
from arrowfeed.engine.keys import key_of
from arrowfeed.regenerate.chats import Chat, is_trained_answer
from arrowfeed.regenerate.replies import NoAnswer
from arrowfeed.regenerate.server import Server
from arrowfeed.schema.dialects.dialect import decoded_arguments

FAILED, CUT, SKIPPED = "failed", "hit the length limit", "skipped"
_AHEAD = 32
"""Chats that may wait behind a slow one, for each open request."""


@dataclass
class Rewritten:
    rows: list[dict[str, Any]] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """For each kind, where and what."""
    failure: NoAnswer | None = None


async def rewrite_all(chats: Iterable[Chat | str], server: Server, concurrency: int) -> AsyncGenerator[Rewritten, None]:
    """A text among the chats says why a row was skipped."""
    turns, seen = asyncio.Semaphore(concurrency), Counter[str]()
    pending: deque[asyncio.Task[Rewritten]] = deque()

    async def in_turn(chat: Chat | str) -> Rewritten:
        if isinstance(chat, str):
            return Rewritten(problems={SKIPPED: chat})
        # Repeats are numbered among themselves, so a row keeps its stored answers when others are added or removed.
        seen[key := key_of(chat.asked, chat.inputs)] += 1
        sample = f"{key} {seen[key]}"
        async with turns:
            return await rewrite(chat, server, sample)

    async def next_result() -> Rewritten:
        result = await pending.popleft()
        server.count_row(is_answered=bool(result.rows), reason=result.failure)
        return result

    try:
        for chat in chats:
            pending.append(asyncio.create_task(in_turn(chat)))
            if len(pending) > _AHEAD * concurrency:
                yield await next_result()
        while pending:
            yield await next_result()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def rewrite(chat: Chat, server: Server, sample: str) -> Rewritten:
    """A chat that ends with a question gets an answer. One that fails part of the way keeps its earlier answers."""
    result, history = Rewritten(), []
    is_open = bool(chat.messages) and chat.messages[-1]["role"] in ("user", "tool")

    def end_row(row: list[Message]) -> None:
        if ends := [at + 1 for at, message in enumerate(row) if is_trained_answer(message)]:
            result.rows.append(chat.others | {"messages": row[: ends[-1]]} | server.template_inputs(chat.inputs))

    messages: list[Message] = [*chat.messages, *[{"role": "assistant"}] * is_open]
    for old, following in pairwise([*messages, {}]):
        if not is_trained_answer(old):
            history.append(old)
            continue
        where = f"{chat.place}, message {len(history) + 1}"
        try:
            new, is_cut = await server.answer(history, chat.inputs, sample)
        except NoAnswer as reason:
            result.problems[FAILED], result.failure = f"{where}: {reason}", reason
            break
        new = new | {key: old[key] for key in old.keys() & {"weight"}}
        if is_cut:
            result.problems.setdefault(CUT, where)
        is_called_in_text = following.get("role") == "tool" and "tool_calls" not in old
        if is_cut or is_called_in_text or _calls_of(new) != _calls_of(old):
            end_row([*history, new])
            history = [each | {"weight": 0} if is_trained_answer(each) else each for each in [*history, old]]
        else:
            # The results that follow name the dataset's calls.
            for call, original in zip(new.get("tool_calls", ()), old.get("tool_calls", ()), strict=True):
                call["id"] = original["id"]
            history.append(new)
    end_row(history)
    if not (result.rows or result.problems):
        result.problems[SKIPPED] = f"{chat.place}: it has no answer that is trained, and no question at its end"
    return result


def _calls_of(message: Message) -> list[tuple[str, Any]]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], decoded_arguments(function["arguments"])) for function in functions]


def answers_in(file: Path) -> int:
    """Return how many trained answers an output has. A line that the user has rewritten counts as one."""
    answers = 0
    with file.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                answers += sum(map(is_trained_answer, json.loads(line)["messages"]))
            except (ValueError, LookupError, TypeError):
                answers += 1
    return answers


def as_line(row: dict[str, Any]) -> bytes:
    """A spare column may hold what JSON has no form for, such as a date."""
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
