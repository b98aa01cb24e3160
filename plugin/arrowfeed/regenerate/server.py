"""Answers from the server. Each is stored under its request as it arrives, so a second run asks only for the rest."""

import json
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arrowfeed.chat.template import Message
from arrowfeed.engine.keys import key_of
from arrowfeed.regenerate.replies import NoAnswer, message_in
from arrowfeed.settings.options import check_at_least, setting

try:
    import openai
except ImportError as error:
    raise ImportError("Regenerating answers needs the openai client: pip install 'arrowfeed[regenerate]'") from error

REPLY_FORMAT = 1
MOST_OUTAGES = 100
"""Requests in a row that fail, at which a run stops by default."""
_VARIABLES = "chat_template_kwargs"
_EFFORTS_OF_GPT_OSS = ("low", "medium", "high")
_GO_ON = "The answers so far are kept, and the same command goes on from them."


class _TimedOut(NoAnswer):
    pass


@dataclass
class ServerOptions:
    base_url: str = setting(None, "The server's address, such as http://localhost:8000/v1.")
    model_name_or_path: str = setting(None, "The name under which the server offers the target.")
    concurrency: int = setting(64, "Requests that are open at once.")
    max_retries: int = setting(5, "Further tries of a request that fails for a passing reason.")
    timeout: float = setting(1800.0, "Seconds to wait for one answer.")
    max_failures: int | None = setting(None, "Failed requests in a row at which the run stops. By default 100.")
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
        if self.max_failures is not None:
            check_at_least(self, max_failures=1)
        self.sampling = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p")}
        self.sampling = {name: value for name, value in self.sampling.items() if value is not None}
        given: Any = self.extra_body or {}  # A YAML file gives it parsed.
        try:
            self.sampling |= {**(json.loads(given) if isinstance(given, str) else given)}
        except (TypeError, ValueError):
            raise ValueError(f'extra_body is {self.extra_body!r}, but must be JSON such as {{"top_k": 20}}.') from None
        if not isinstance(variables := self.sampling.get(_VARIABLES) or {}, dict):
            example = '{"enable_thinking": false}'
            raise ValueError(f"{_VARIABLES} in extra_body is {variables!r}, but must be an object such as {example}.")


class Server:
    def __init__(self, options: ServerOptions, client: openai.AsyncOpenAI, answers: sqlite3.Connection) -> None:
        self._options, self._client, self._answers = options, client, answers
        self.asked = self.reused = self._failures = 0

    def template_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return all that the target's template gets for a row: its own `inputs`, over those in `extra_body`."""
        extra = self._options.sampling
        effort = {"reasoning_effort": extra["reasoning_effort"]} if extra.get("reasoning_effort") else {}
        found = {
            "tools": inputs.get("tools") or extra.get("tools"),
            _VARIABLES: effort | (extra.get(_VARIABLES) or {}) | inputs.get(_VARIABLES, {}),
        }
        return {name: value for name, value in found.items() if value}

    async def answer(self, messages: list[Message], inputs: dict[str, Any], sample: str) -> tuple[Message, bool]:
        """The next message, and whether the length limit cut it. Each `sample` of one request has its own."""
        request = {"model": self._options.model_name_or_path, "messages": list(map(_as_sent, messages))}
        key = self._key_of(request, inputs, sample)
        if stored := self._answers.execute("SELECT message, is_cut FROM answers WHERE key = ?", [key]).fetchone():
            self.reused += 1
            return json.loads(stored[0]), bool(stored[1])
        message, is_cut = message_in(await self._ask(request, self._body_for(inputs)))
        self._answers.execute("INSERT INTO answers VALUES (?, ?, ?)", [key, json.dumps(message), is_cut])
        self.asked += 1
        return message, is_cut

    def _key_of(self, request: dict[str, Any], inputs: dict[str, Any], sample: str) -> str:
        """It is made of what the user gave, so that it stays the same if a release sends that in another way."""
        given = self._options.sampling | inputs
        if variables := self._options.sampling.get(_VARIABLES):
            given[_VARIABLES] = variables | inputs.get(_VARIABLES, {})
        return key_of(request, given, sample)

    def _body_for(self, inputs: dict[str, Any]) -> dict[str, Any]:
        body = self._options.sampling | self.template_inputs(inputs)
        effort = (body.get(_VARIABLES) or {}).get("reasoning_effort")
        if effort in _EFFORTS_OF_GPT_OSS:  # vLLM writes its prompts without the template, and reads only this field.
            body["reasoning_effort"] = effort
        elif effort != body.get("reasoning_effort"):  # The row's own wins, and a server might refuse it here.
            body.pop("reasoning_effort", None)
        return body

    async def _ask(self, request: dict[str, Any], body: dict[str, Any]) -> bytes:
        try:
            reply = await self._client.chat.completions.with_raw_response.create(**request, extra_body=body)
        except openai.APIConnectionError as error:
            raise self._without_a_reply(error) from None
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise PermissionError(f"The server says {_said(error)}. Put its key in OPENAI_API_KEY.") from None
        except openai.NotFoundError as error:
            fix = "Check --model_name_or_path, and --base_url, which usually ends in /v1."
            raise ValueError(f"The server says {_said(error)}. {fix}") from None
        except openai.APIStatusError as error:
            raise NoAnswer(f"the server says {_said(error)}") from None
        return reply.content

    def _without_a_reply(self, error: openai.APIConnectionError) -> Exception:
        """Return an error that stops the run if the server cannot be reached, and else one that fails the row."""
        # The cause is known by its name, because the client's HTTP library depends on its release.
        kind, cause = type(error.__cause__).__name__, (str(error.__cause__ or "") or str(error)).rstrip(".")
        if kind in ("ConnectError", "ConnectTimeout", "ProxyError"):
            return ConnectionError(f"{self._options.base_url} does not answer: {cause}. {_GO_ON}")
        if isinstance(error, openai.APITimeoutError):
            return _TimedOut(f"no answer within the timeout of {self._options.timeout:g} s")
        return NoAnswer(f"the connection broke off ({cause})")

    def count_row(self, *, is_answered: bool, reason: NoAnswer | None) -> None:
        """Stop the run at too many failures in a row. Call it in the dataset's order, since refusals arrive first."""
        if is_answered:
            self._failures = 0
        if reason is None:
            return
        # Each try of a request that timed out counts, since each took the whole timeout.
        self._failures += 1 + self._options.max_retries if isinstance(reason, _TimedOut) else 1
        if self._failures >= (self._options.max_failures or MOST_OUTAGES):
            raise ConnectionError(
                f"The server keeps saying no, or nothing: {self._failures:,} requests in a row have failed. For the "
                f"last, {reason}. {_GO_ON} If the rows themselves are the cause, raise --max_failures."
            ) from None


@asynccontextmanager
async def connected(options: ServerOptions, file: Path) -> AsyncIterator[Server]:
    with closing(sqlite3.connect(file, isolation_level=None, timeout=0)) as answers:
        try:
            # An exclusive lock keeps a second run out, and lets the log work on a network disk.
            answers.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = 1")
            if (found := answers.execute("PRAGMA user_version").fetchone()[0]) > REPLY_FORMAT:
                raise ValueError(
                    f"{file} has format {found}, and this arrowfeed reads {REPLY_FORMAT}. Use a newer one."
                )
            answers.execute("CREATE TABLE IF NOT EXISTS answers (key PRIMARY KEY, message, is_cut)")
            answers.execute(f"PRAGMA user_version = {REPLY_FORMAT}")
        except sqlite3.Error as error:
            raise OSError(f"{file} cannot be used: {error}. Is another run writing the same --output_file?") from None
        key = os.environ.get("OPENAI_API_KEY") or "none"
        # A plain number would also be the time to connect.
        timeout = openai.Timeout(options.timeout, connect=openai.DEFAULT_TIMEOUT.connect)
        limits: dict[str, Any] = {"max_retries": options.max_retries, "timeout": timeout}
        async with openai.AsyncOpenAI(base_url=options.base_url, api_key=key, **limits) as client:
            yield Server(options, client, answers)


def _said(error: openai.APIStatusError) -> str:
    return f"{error.status_code}, {' '.join(error.response.text.split()):.300}"


def _as_sent(message: Message) -> Message:
    """vLLM knows earlier reasoning as `reasoning`, and SGLang as `reasoning_content`."""
    sent = {key: value for key, value in message.items() if key != "weight"}
    return sent | ({"reasoning": sent["reasoning_content"]} if "reasoning_content" in sent else {})
