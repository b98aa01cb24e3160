"""Makes a request to a server again, for as long as its failure may pass."""

from collections.abc import Callable, Iterator
from typing import Any

import tenacity

from arrowfeed.core.errors import printable, warn_on_this_rank

RETRY_SECONDS = (1.0, 4.0, 16.0, 60.0)
"""The wait before each new attempt."""

_HTTP_LIBRARIES = ("aiohttp", "httpx", "httpcore", "requests", "urllib3")
_TIMEOUT, _TOO_MANY_REQUESTS = 408, 429


def retrying(
    name: str, verb: str = "Reading", may_pass: Callable[[BaseException], bool] | None = None
) -> tenacity.Retrying:
    """Return a caller that runs a function again, after a wait, for as long as its failure may pass."""

    def problem(state: Any) -> str:
        error = state.outcome.exception()
        return printable(f"{verb} {name} failed ({type(error).__name__}: {error})")

    def give_up(state: Any) -> None:
        raise ConnectionError(
            f"{problem(state)}, and so did {len(RETRY_SECONDS)} more attempts. Check the connection and run again: "
            "finished shards and checkpoints are kept."
        ) from state.outcome.exception()

    def warn(state: Any) -> None:
        warn_on_this_rank(f"{problem(state)}. Trying again in {state.next_action.sleep:g} s.")

    return tenacity.Retrying(
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_SECONDS)),
        stop=tenacity.stop_after_attempt(len(RETRY_SECONDS) + 1),
        retry=tenacity.retry_if_exception(may_pass or _is_transient),
        before_sleep=warn,
        retry_error_callback=give_up,
    )


def _is_transient(error: BaseException) -> bool:
    """Return whether another attempt may succeed. It will not if the server has found fault with the request."""
    if (status := http_status_of(error)) is not None and 400 <= status < 500:
        return status in (_TIMEOUT, _TOO_MANY_REQUESTS)
    return any(_is_from_http(cause) or isinstance(cause, ConnectionError | TimeoutError) for cause in _causes(error))


def http_status_of(error: BaseException) -> int | None:
    for cause in filter(_is_from_http, _causes(error)):
        if status := getattr(getattr(cause, "response", None), "status_code", getattr(cause, "status", None)):
            return status
    return None


def _is_from_http(error: BaseException) -> bool:
    return any(kind.__module__.startswith(_HTTP_LIBRARIES) for kind in type(error).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Libraries wrap such errors in others, even in FileNotFoundError, and some hide the cause with `from None`."""
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
