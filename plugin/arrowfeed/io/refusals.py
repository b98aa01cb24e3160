"""Tells a store's refusal, which no further attempt will change, from a failure that may pass.

s3fs, gcsfs and adlfs each have errors of their own, and are optional. So an error is known by its HTTP status or by the
name of its class.
"""

import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from arrowfeed.core.errors import printable

_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
# S3 answers 400 to a request that was damaged or delayed on its way.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "ThrottlingException")
_OF_CREDENTIALS = re.compile(
    r"\w*Credentials\w*|ClientAuthenticationError|RefreshError|SSOError|LoginError|TokenRetrievalError|ProfileNotFound"
)
# gcsfs and adlfs raise built-in errors for these, and only their first words tell them from others.
_OPENINGS = {"Forbidden: ": 403, "Bad Request: ": 400, "unable to connect to account": 401}

_CHECK_CREDENTIALS = "Check that this machine has credentials for it, and that those may list, read and write there."
_CHECK_NAME = "Check the name of the bucket, its region and the endpoint."


class ServerResponse(NamedTuple):
    status: int
    code: str = ""
    """The store's own word for it, such as InvalidToken."""


def answer_in(error: BaseException) -> ServerResponse | None:
    """Return what the server answered, if the error comes from an answer."""
    for cause in _causes(error):
        response, library = getattr(cause, "response", None), type(cause).__module__.partition(".")[0]
        if isinstance(response, dict) and (status := response.get("ResponseMetadata", {}).get("HTTPStatusCode")):
            return ServerResponse(status, _word(response.get("Error", {}).get("Code")))
        if library == "azure" and (status := getattr(cause, "status_code", None)):
            return ServerResponse(status, _word(getattr(cause, "error_code", None)))
        if library == "gcsfs" and str(status := getattr(cause, "code", None)).isdecimal():
            return ServerResponse(int(str(status)))
        if library == "aiohttp" and (status := getattr(cause, "status", None)):
            return ServerResponse(status)
    if type(error) in (OSError, ValueError):
        return next(
            (ServerResponse(status) for words, status in _OPENINGS.items() if str(error).startswith(words)), None
        )
    return None


def refusal(error: BaseException, place: object, verb: str = "Reading") -> OSError | None:
    """Return the error to raise if the store has refused. That a file is missing, or is there already, is no refusal.

    The server's message is left out, since it may repeat the key that was sent.
    """
    if isinstance(error, FileNotFoundError | FileExistsError):
        return None
    opening, answer = f"{verb} {printable(str(place))} was refused", answer_in(error)
    if answer is None:
        if _is_about_credentials(error):
            return PermissionError(f"{opening} ({type(error).__name__}). {_CHECK_CREDENTIALS}")
        if type(error).__name__ == "ParamValidationError":  # botocore checks a bucket's name before it asks.
            return OSError(f"{opening} (it is not a valid name). {_CHECK_NAME}")
        return None
    if not _is_final(answer):
        return None
    said = f"{opening} ({f'HTTP {answer.status} {answer.code}'.strip()})."
    if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or re.search("Token|Auth", answer.code):
        return PermissionError(f"{said} {_CHECK_CREDENTIALS}")
    if answer.status == HTTPStatus.NOT_FOUND:
        return FileNotFoundError(f"{said} {_CHECK_NAME}")
    if answer.status == HTTPStatus.PRECONDITION_FAILED:
        return FileExistsError(f"{said} Another writer came first.")
    if answer.status == HTTPStatus.NOT_IMPLEMENTED:
        return Unsupported(f"{said} This store does not offer such a request.")
    return Unsupported(f"{said} {_CHECK_NAME} Check also that the credentials have not expired.")


class Unsupported(OSError):
    """The store finds fault with the request itself."""


def _is_final(answer: ServerResponse) -> bool:
    if answer.status in _BUSY or answer.code in _PASSING_CODES:
        return False
    return 400 <= answer.status < 500 or answer.status in (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.NOT_IMPLEMENTED)


def _is_about_credentials(error: BaseException) -> bool:
    if isinstance(error, PermissionError):  # One of a local file has a number, and one of ours names its URL.
        return error.errno is None and "://" not in str(error)
    names = (kind.__name__ for kind in type(error).__mro__)
    return any(map(_OF_CREDENTIALS.fullmatch, names)) and not getattr(error, "retryable", False)


def _word(code: object) -> str:
    """An answer without a body has only its status for a code."""
    text = str(getattr(code, "value", code) or "")
    return text if re.fullmatch("[A-Za-z][A-Za-z0-9]{0,63}", text) else ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
