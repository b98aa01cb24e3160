"""Datasets by name, and what a refusal by the Hub means for the user."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import datasets

from arrowfeed.core.errors import printable
from arrowfeed.io.files import Paths, as_path, reaching
from arrowfeed.io.listing import is_read_here, splits_of
from arrowfeed.io.retries import http_status_of

_REFUSALS = {
    401: "Log in with `hf auth login` or set HF_TOKEN, as an account that has access to it.",
    403: "Ask for access on the dataset's page, or log in (`hf auth login`) with a token that may read it.",
}


def find_splits(
    name: str, config: str | None, wanted: Collection[str], read: Callable[[Paths], Any], **hub_options: Any
) -> dict[str, Any]:
    """Return what `read` makes of each wanted split of files, or what `datasets` makes of any other name."""
    if not is_read_here(name, config):
        with explaining_a_refusal(name):
            return dict(datasets.load_dataset(name, config, **hub_options))
    with reaching([folder := as_path(name)]):
        paths = splits_of(folder, config) if folder.is_dir() else {"train": [folder]}
    # The others stay unread, but are listed in the error for a split that does not exist.
    return {split: read(own) if split in wanted else None for split, own in paths.items()}


@contextmanager
def explaining_a_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (status := http_status_of(error)) not in _REFUSALS:
            raise
        raise PermissionError(
            f"Reading {printable(name)} was refused (HTTP {status}): it is gated or private, or its name is mistyped. "
            f"{_REFUSALS[status]}"
        ) from error
