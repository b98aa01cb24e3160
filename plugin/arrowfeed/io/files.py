"""Paths and URLs, and what a name says about the file that it stands for."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from arrowfeed.core.errors import DataError
from arrowfeed.io.refusals import refusal

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SECRET_IN_URL = re.compile(
    r"://[^/:@]+:(?!\d+/)[^@]*@|^https?://[^/]*@|[?&](x-amz-|x-goog-|[\w-]*(signature|sig|token|key|secret|password)=)",
    re.IGNORECASE,
)

_LOGIN = re.compile(r"(?<=://)[^/:@]+:(?!:|\d+/)[^@]*@|(?:(?<=http://)|(?<=https://))[^/]*@")

FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys((".txt", ".text"), "text"),
}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def as_path(name: Any) -> Path:
    """A URL of any scheme that fsspec knows becomes a UPath, which has the methods of a Path."""
    if "://" not in str(name) and isinstance(name, str | os.PathLike):
        return Path(name).expanduser()
    from upath import UPath

    if _SECRET_IN_URL.search(str(name)):  # It would reach keys and logs.
        raise ValueError(
            "A URL holds a password or a signature. Give those as its scheme's package takes them instead."
        )
    path = UPath(name)
    return Path(path.path) if path.protocol in ("file", "local") else path


def local_path(name: Any, setting: str) -> Path:
    """Return the path of an output that must be local. Taken for a path, a URL would become a folder such as `s3:`."""
    if is_url(path := as_path(name)):
        raise ValueError(f"{setting} is {str(name)!r}, but must be a local path. Write it locally, and copy it there.")
    return path


def full_name(path: Path) -> str:
    """Return a name that holds in any directory. A link keeps its own last part, since that gives the format."""
    return without_secrets(str(path)) if is_url(path) else str(path.parent.resolve() / path.name)


def without_secrets(url: str) -> str:
    """Return the URL without its login, and without a query, which may be a signature."""
    has_query = re.search(r"https?://", url) or _SECRET_IN_URL.search(url)  # In a bucket, "?" may be part of a name.
    return _LOGIN.sub("", url.partition("?")[0] if has_query else url)


def has_secrets(url: str) -> bool:
    return "://" in url and _SECRET_IN_URL.search(url) is not None


def is_url(path: object) -> bool:
    return bool(getattr(path, "protocol", None))


@contextmanager
def reaching(paths: Sequence[Any]) -> Iterator[None]:
    """Inside, buckets are listed afresh, and a refusal says where and why."""
    urls = list(filter(is_url, paths))
    for file_system in {url.fs for url in urls}:
        file_system.invalidate_cache()
    try:
        yield
    except Exception as error:
        place = f"one of {urls[0]} and the files after it" if urls[1:] else urls and urls[0]
        if urls and not isinstance(error, DataError) and (refused := refusal(error, place)):
            raise refused from None
        raise


def is_path(name: str | os.PathLike[str]) -> bool:
    """Return whether the name is meant as a path or a URL, even a mistyped one, and not as a dataset of the Hub."""
    text = str(name)
    looks_like_path = text.startswith((".", "/", "~")) or text.count("/") > 1 or bool(set(text) & set("*?[\\"))
    return looks_like_path or format_of(Path(text)) is not None or os.path.lexists(text)


def format_of(path: PurePath) -> str | None:
    """Return the format that the file's name gives, under any compression."""
    name = path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path
    return FORMAT_OF_SUFFIX.get(name.suffix.lower())


def are_paths(data: object) -> bool:
    """Return whether this is a path or a list of them. Strings in a list are paths and never texts."""
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike) or is_url(item) for item in items)


def listed(paths: Paths) -> list[Path]:
    return list(map(as_path, [paths] if isinstance(paths, str | os.PathLike) or is_url(paths) else paths))
