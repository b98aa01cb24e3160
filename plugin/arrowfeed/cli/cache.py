"""`arrowfeed cache`."""

from __future__ import annotations

import argparse
import time
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING

import humanfriendly

from arrowfeed.core.errors import printable
from arrowfeed.engine.disk import ABANDONED_AFTER_SECONDS

if TYPE_CHECKING:
    from arrowfeed.engine.store import Stored


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    from arrowfeed.engine.store import open_store
    from arrowfeed.io.files import is_url

    store = open_store(args.cache_dir)
    stored = store.stored()
    if args.action == "list":
        is_missing = not is_url(store.location) and not store.location.exists()
        print(printable(str(store.location)) + (" does not exist" if is_missing else ""))
        _print_kinds(stored)
        print(f"total: {_amount(stored)}")
    elif args.action == "size":
        print(sum(item.size for item in stored))
    else:
        chosen = to_prune(stored, older_than=0 if args.all else args.older_than, max_size=args.max_size)
        removed = chosen if args.dry_run else [item for item in chosen if store.remove(item)]
        print(f"{'Would remove' if args.dry_run else 'Removed'} {_amount(removed)}, of {_amount(stored)}.")
        if not args.all and args.older_than is None and args.max_size is None:
            print("That is what killed runs left. --older_than, --max_size and --all remove finished entries too.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arrowfeed cache",
        description="List the cache, print its size in bytes, or prune it. Other files in its folder are left alone.",
    )
    parser.add_argument("action", nargs="?", choices=["list", "size", "prune"], default="list")
    parser.add_argument(
        "--cache_dir", metavar="FOLDER", help="a folder or a URL, instead of ARROWFEED_CACHE or the default"
    )
    parser.add_argument("--older_than", metavar="AGE", type=_age, help="prune what is unused for 12h, 30d, 2w...")
    parser.add_argument("--max_size", metavar="SIZE", type=_size, help="prune the least recently used down to 50GB...")
    parser.add_argument("--all", action="store_true", help="prune everything")
    parser.add_argument("--dry_run", action="store_true", help="only say what would be pruned")
    return parser


def _age(text: str) -> float:
    """A bare number is refused, since it could be days or seconds."""
    with suppress(humanfriendly.InvalidTimespan):
        if text[-1:].isalpha():
            return humanfriendly.parse_timespan(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number with a unit, such as 30d")


def _size(text: str) -> int:
    with suppress(humanfriendly.InvalidSize):
        return humanfriendly.parse_size(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number with a unit, such as 50GB")


def to_prune(stored: list[Stored], *, older_than: float | None = None, max_size: int | None = None) -> list[Stored]:
    """What killed runs left, what has been unused for `older_than` seconds, and the oldest beyond `max_size`."""
    chosen, size, now = [], sum(item.size for item in stored), time.time()
    for item in stored:
        age = now - item.last_used
        unwanted = (older_than is not None and age >= older_than) or (max_size is not None and size > max_size)
        # A builder that gave up waiting for a lock holds none, so age has to show that its scratch folder is dead.
        if unwanted if item.finished else age > ABANDONED_AFTER_SECONDS:
            chosen.append(item)
            size -= item.size
    return chosen


def _print_kinds(stored: list[Stored]) -> None:
    def label(item: Stored) -> str:
        return item.folder.parent.name if item.finished else "unfinished"

    for kind, group in groupby(sorted(stored, key=label), label):
        items = list(group)
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(item.last_used for item in items)))
        print(f"  {printable(kind):<12} {_amount(items):<28} last used {last_used}")


def _amount(stored: list[Stored]) -> str:
    size = humanfriendly.format_size(sum(item.size for item in stored))
    return f"{size} in {len(stored):,} {'entry' if len(stored) == 1 else 'entries'}"
