"""Datasets by name, and what a failed request to the Hub, or to another server, means for the user."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import tenacity

from arrowfeed.core.errors import printable, warn_on_this_rank
from arrowfeed.io.files import Paths, as_path, is_read_here, reaching, splits_of

RETRY_SECONDS = (1.0, 4.0, 16.0, 60.0)
"""The wait before each new attempt."""

_HTTP_LIBRARIES = ("aiohttp", "httpx", "httpcore", "requests", "urllib3")
_TIMEOUT, _TOO_MANY_REQUESTS = 408, 429
_REFUSALS = {
    401: "Log in with `hf auth login` or set HF_TOKEN, as an account that has access to it.",
    403: "Ask for access on the dataset's page, or log in (`hf auth login`) with a token that may read it.",
}


def find_splits(
    name: str, config: str | None, wanted: Collection[str], read: Callable[[Paths], Any], **hub_options: Any
) -> dict[str, Any]:
    """What `read` makes of each wanted split of files, or what `datasets` makes of any other name."""
    if not is_read_here(name, config):
        import datasets  # Workers come here only for `retrying`.

        with explaining_a_refusal(name):
            return dict(datasets.load_dataset(name, config, **hub_options))
    with reaching([folder := as_path(name)]):
        paths = splits_of(folder, config) if folder.is_dir() else {"train": [folder]}
    # The others stay unread, but are listed in the error for a split that does not exist.
    return {split: read(own) if split in wanted else None for split, own in paths.items()}


def retrying(
    name: str, verb: str = "Reading", may_pass: Callable[[BaseException], bool] | None = None
) -> tenacity.Retrying:
    """Calls a function again, after a wait, for as long as its failure may pass."""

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

    waits, attempts = tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_SECONDS)), len(RETRY_SECONDS) + 1
    when = {
        "stop": tenacity.stop_after_attempt(attempts),
        "retry": tenacity.retry_if_exception(may_pass or _is_transient),
    }
    return tenacity.Retrying(wait=waits, before_sleep=warn, retry_error_callback=give_up, **when)  # type: ignore[arg-type]


@contextmanager
def explaining_a_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (status := _status_of(error)) not in _REFUSALS:
            raise
        raise PermissionError(
            f"Reading {printable(name)} was refused (HTTP {status}): it is gated or private, or its name is mistyped. "
            f"{_REFUSALS[status]}"
        ) from error


def _is_transient(error: BaseException) -> bool:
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
