"""Answers from the server. Each is stored under its request as it arrives, so a second run asks only for the rest."""

import json
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arrowfeed.engine.keys import key_of
from arrowfeed.tasks.options import check_at_least, setting
from arrowfeed.tasks.regenerate.chats import Message

try:
    import openai
except ImportError as error:
    raise ImportError("Regenerating answers needs the openai client: pip install 'arrowfeed[regenerate]'") from error

FORMAT = 1
MOST_OUTAGES = 100
"""Requests in a row that fail by the server's own fault, at which a run stops."""
_GO_ON = "The answers so far are kept, and the same command goes on from them."


class NoAnswer(Exception):
    """The server gave none to one request, and may well answer others."""


@dataclass
class ServerOptions:
    base_url: str = setting(None, "The server's address, such as http://localhost:8000/v1.")
    model_name_or_path: str = setting(None, "The name under which the server offers the target.")
    concurrency: int = setting(64, "Requests that are open at once.")
    max_retries: int = setting(5, "Further tries of a request that fails for a passing reason.")
    timeout: float = setting(1800.0, "Seconds to wait for one answer.")
    max_tokens: int | None = setting(None, "The longest answer. By default the server's limit.")
    temperature: float | None = setting(None, "0 is greedy. By default the server's.")
    top_p: float | None = setting(None, "By default the server's.")
    extra_body: str | None = setting(None, 'Further fields of each request, as in {"top_k": 20}.')

    def __post_init__(self) -> None:
        if not str(self.base_url).startswith(("http://", "https://")):
            raise ValueError(f"base_url is {self.base_url!r}, but must be an address such as http://localhost:8000/v1.")
        if not self.model_name_or_path:
            raise ValueError("Name the target with --model_name_or_path, as the server knows it.")
        check_at_least(self, concurrency=1, max_retries=0, timeout=0.001)
        self.sampling = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p")}
        self.sampling = {name: value for name, value in self.sampling.items() if value is not None}
        given: Any = self.extra_body or {}  # A YAML file gives it parsed.
        try:
            self.sampling |= {**(json.loads(given) if isinstance(given, str) else given)}
        except (TypeError, ValueError):
            raise ValueError(f'extra_body is {self.extra_body!r}, but must be JSON such as {{"top_k": 20}}.') from None


class Server:
    def __init__(self, options: ServerOptions, client: openai.AsyncOpenAI, answers: sqlite3.Connection) -> None:
        self._options, self._client, self._answers = options, client, answers
        self.asked = self.reused = self._outages = 0

    async def answer(self, messages: list[Message], inputs: dict[str, Any], sample: str) -> tuple[Message, bool]:
        """The next message, and whether the length limit cut it. Each `sample` of one request has its own."""
        body = self._options.sampling | inputs
        if variables := self._options.sampling.get("chat_template_kwargs"):
            body["chat_template_kwargs"] = variables | inputs.get("chat_template_kwargs", {})
        request = {"model": self._options.model_name_or_path, "messages": list(map(_as_sent, messages))}
        key = key_of(request, body, sample)
        if stored := self._answers.execute("SELECT message, is_cut FROM answers WHERE key = ?", [key]).fetchone():
            self.reused, self._outages = self.reused + 1, 0
            return json.loads(stored[0]), bool(stored[1])
        message, is_cut = await self._ask(request, body)
        self._answers.execute("INSERT INTO answers VALUES (?, ?, ?)", [key, json.dumps(message), is_cut])
        self.asked, self._outages = self.asked + 1, 0
        return message, is_cut

    async def _ask(self, request: dict[str, Any], body: dict[str, Any]) -> tuple[Message, bool]:
        try:
            reply = await self._client.chat.completions.create(**request, extra_body=body)
        except openai.APITimeoutError:
            raise NoAnswer(f"no answer within the timeout of {self._options.timeout:g} s") from None
        except openai.APIConnectionError as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise ConnectionError(f"{self._options.base_url} does not answer: {cause}. {_GO_ON}") from None
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise PermissionError(f"The server says {_said(error)}. Put its key in OPENAI_API_KEY.") from None
        except openai.NotFoundError as error:
            fix = "Check --model_name_or_path, and --base_url, which usually ends in /v1."
            raise ValueError(f"The server says {_said(error)}. {fix}") from None
        except openai.APIStatusError as error:
            self._outages += isinstance(error, openai.InternalServerError | openai.RateLimitError)
            if self._outages >= MOST_OUTAGES:  # As from a proxy whose server is gone.
                raise ConnectionError(f"The server keeps saying {_said(error)}. {_GO_ON}") from None
            raise NoAnswer(f"the server says {_said(error)}") from None
        if not getattr(reply, "choices", None):
            raise NoAnswer(f"the reply is no chat completion: {str(reply)[:100]!r}")
        choice = reply.choices[0]
        if choice.finish_reason in ("abort", "error", "content_filter"):
            raise NoAnswer(f"the server broke off the answer ({choice.finish_reason})")
        return _as_stored(choice.message.to_dict(warnings=False)), choice.finish_reason in ("length", "repetition")


@asynccontextmanager
async def connected(options: ServerOptions, file: Path) -> AsyncIterator[Server]:
    with closing(sqlite3.connect(file, isolation_level=None, timeout=0)) as answers:
        try:
            # An exclusive lock keeps a second run out, and lets the log work on a network disk.
            answers.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = 1")
            if (found := answers.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise ValueError(f"{file} has format {found}, and this arrowfeed reads {FORMAT}. Use a newer one.")
            answers.execute("CREATE TABLE IF NOT EXISTS answers (key PRIMARY KEY, message, is_cut)")
            answers.execute(f"PRAGMA user_version = {FORMAT}")
        except sqlite3.Error as error:
            raise OSError(f"{file} cannot be used: {error}. Is another run writing the same --output_file?") from None
        key = os.environ.get("OPENAI_API_KEY") or "none"
        limits: dict[str, Any] = {"max_retries": options.max_retries, "timeout": options.timeout}
        async with openai.AsyncOpenAI(base_url=options.base_url, api_key=key, **limits) as client:
            yield Server(options, client, answers)


def _said(error: openai.APIStatusError) -> str:
    return f"{error.status_code}, {' '.join(error.response.text.split()):.300}"


def _as_sent(message: Message) -> Message:
    """vLLM knows earlier reasoning as `reasoning`, and SGLang as `reasoning_content`."""
    sent = {key: value for key, value in message.items() if key != "weight"}
    return sent | ({"reasoning": sent["reasoning_content"]} if "reasoning_content" in sent else {})


def _as_stored(given: dict[str, Any]) -> Message:
    calls = [
        {"id": call.get("id"), "type": "function", "function": call["function"]}
        for call in given.get("tool_calls") or ()
    ]
    parts = {"reasoning_content": given.get("reasoning_content") or given.get("reasoning"), "tool_calls": calls}
    parts = {name: value for name, value in parts.items() if value}
    if not (parts or given.get("content")):
        raise NoAnswer("the answer is empty")
    try:
        for call in calls:
            json.loads(call["function"]["arguments"] or "{}")
    except (TypeError, ValueError):
        raise NoAnswer("the arguments of a tool call are not JSON") from None
    return {"role": "assistant", "content": given.get("content") or ""} | parts
