"""What a failed request to the Hub, or to another server, means for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

_HTTP_LIBRARIES = ("aiohttp", "httpx", "httpcore", "requests", "urllib3")
_TIMEOUT, _TOO_MANY_REQUESTS = 408, 429
_REFUSALS = {
    401: "Log in with `hf auth login` or set HF_TOKEN, as an account that has access to it.",
    403: "Ask for access on the dataset's page, or log in (`hf auth login`) with a token that may read it.",
}


@contextmanager
def explaining_a_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (status := _status_of(error)) not in _REFUSALS:
            raise
        raise PermissionError(
            f"Reading {name} was refused (HTTP {status}): it is gated or private, or its name is mistyped. "
            f"{_REFUSALS[status]}"
        ) from error


def is_transient(error: BaseException) -> bool:
    """Whether another attempt may succeed. It will not where the server has found fault with the request."""
    if (status := _status_of(error)) is not None and 400 <= status < 500:
        return status in (_TIMEOUT, _TOO_MANY_REQUESTS)
    return any(_is_from_http(cause) or isinstance(cause, ConnectionError | TimeoutError) for cause in _causes(error))


def _status_of(error: BaseException) -> int | None:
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
