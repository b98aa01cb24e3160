"""Whole objects at a URL, read and written with retries, and with words for what a bucket refuses.

Such places have neither locks nor renames. An object appears whole or not at all, and no listing is ever trusted,
because file systems keep those and another machine may have written since.
"""

import errno
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from arrowfeed.core.errors import printable
from arrowfeed.io.files import is_url
from arrowfeed.io.refusals import Unsupported, refusal
from arrowfeed.io.retries import retrying

_Value = TypeVar("_Value")


def request(url: Any, action: Callable[[Any, str], _Value], verb: str = "Reading") -> _Value:
    """`action` gets the file system and the path in it."""

    def attempt() -> _Value:
        own = type(url)(str(url), **url.storage_options)  # The connections of a forked parent are of no use.
        return action(own.fs, own.path)

    try:
        return retrying(str(url), verb, _may_pass)(attempt)
    except Exception as error:
        if refused := refusal(error, url, verb):
            raise refused from None
        raise


def _may_pass(error: BaseException) -> bool:
    """Each scheme's library has errors of its own for a busy server and a broken connection."""
    is_final = isinstance(error, FileNotFoundError | FileExistsError | PermissionError | ImportError | TypeError)
    is_local = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return isinstance(error, Exception) and not (is_final or is_local or refusal(error, ""))


def read_object(path: Path) -> bytes | None:
    """None if it is not there. The path may be local."""
    try:
        return request(path, lambda files, name: files.cat_file(name)) if is_url(path) else path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def write_object(path: Path, data: bytes | memoryview, *, mode: str = "overwrite") -> None:
    """Replace the object, or with the mode "create" raise FileExistsError if it is there."""

    def write(files: Any, name: str) -> None:
        if not files.async_impl:  # Buckets have no folders, and asking them for one would make a bucket.
            files.makedirs(name.rpartition("/")[0], exist_ok=True)
        files.pipe_file(name, bytes(data), **{"mode": mode} if mode != "overwrite" else {})

    if is_url(path):
        try:
            return request(path, write, "Writing")
        except FileNotFoundError:
            message = f"Writing {path} failed, because its bucket does not exist. Check the name of the bucket."
            raise FileNotFoundError(printable(message)) from None
    path.parent.mkdir(parents=True, exist_ok=True)
    (unfinished := path.with_name(f".{uuid.uuid4().hex}")).write_bytes(data)
    unfinished.replace(path)


def create_object(url: Path, data: bytes) -> None:
    """Raise FileExistsError if another writer came first.

    Not every store has conditional writes. Without them, two writers in the same instant both succeed.
    """
    try:
        write_object(url, data, mode="create")
    except Unsupported:
        if size_of_object(url) is not None:
            raise FileExistsError(printable(str(url))) from None
        write_object(url, data)


def check_bucket(url: Any) -> None:
    """Raise FileNotFoundError if the bucket does not exist. A listing of its objects would only be empty."""
    bucket = url.path.partition("/")[0]
    if not (url.fs.async_impl and bucket):
        return
    try:
        with suppress(PermissionError):  # Credentials may reach only a part of it.
            request(url, lambda files, name: files.info(bucket))
    except FileNotFoundError:
        raise FileNotFoundError(f"The bucket of {printable(str(url))} does not exist. Check its name.") from None


def size_of_object(url: Path) -> int | None:
    def size(files: Any, name: str) -> int:
        files.invalidate_cache(name)
        return files.info(name)["size"]

    try:
        return request(url, size)
    except FileNotFoundError:
        return None


def remove_object(url: Path) -> None:
    with suppress(FileNotFoundError):
        request(url, lambda files, name: files.rm_file(name), "Removing")


def objects_under(url: Path) -> dict[str, dict[str, Any]]:
    """What is known of each, by its path from there."""

    def find(files: Any, name: str) -> dict[str, Any]:
        files.invalidate_cache()
        found = files.find(name, detail=True).items()
        # s3fs lists the folder itself if another writer's first object appears while it looks.
        return {path.removeprefix(name.rstrip("/") + "/"): info for path, info in found if info["type"] == "file"}

    try:
        return request(url, find)
    except FileNotFoundError:
        return {}


def time_of(info: dict[str, Any]) -> float:
    """When the object was written. One of a scheme that does not say counts as new."""
    for value in filter(None, map(info.get, ("LastModified", "last_modified", "mtime", "updated", "created"))):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
        return value.timestamp() if isinstance(value, datetime) else float(value)
    return time.time()
