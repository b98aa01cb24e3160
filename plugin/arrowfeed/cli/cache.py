"""`arrowfeed cache`."""

import argparse
import re
import time
from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arrowfeed.engine.upkeep import Stored

_BYTES = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_SECONDS = {"M": 60, "H": 3600, "D": 86_400, "W": 604_800}


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    from arrowfeed.engine import upkeep
    from arrowfeed.engine.store import cache_root

    root = cache_root(args.cache_dir)
    stored = upkeep.stored_in(root)
    if args.action == "list":
        print(root)
        _print_kinds(stored)
        print(f"total: {_amount(stored)}")
    elif args.action == "size":
        print(sum(item.size for item in stored))
    else:
        chosen = upkeep.to_prune(stored, older_than=0 if args.all else args.older_than, max_size=args.max_size)
        removed = chosen if args.dry_run else [item for item in chosen if upkeep.remove(item)]
        print(f"{'Would remove' if args.dry_run else 'Removed'} {_amount(removed)}, of {_amount(stored)}.")
        if not args.all and args.older_than is None and args.max_size is None:
            print("That is what killed runs left. --older_than, --max_size and --all remove finished entries too.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="arrowfeed cache",
        description="List the cache, print its size in bytes, or prune it. Other files in its folder are left alone.",
    )
    parser.add_argument("action", nargs="?", choices=["list", "size", "prune"], default="list")
    parser.add_argument("--cache_dir", metavar="FOLDER", help="instead of ARROWFEED_CACHE or the default")
    parser.add_argument(
        "--older_than", metavar="AGE", type=_quantity(_SECONDS, "30d"), help="prune what is unused for 12h, 30d, 2w..."
    )
    parser.add_argument(
        "--max_size",
        metavar="SIZE",
        type=_quantity(_BYTES, "50GB"),
        help="prune the least recently used down to 50GB...",
    )
    parser.add_argument("--all", action="store_true", help="prune everything")
    parser.add_argument("--dry_run", action="store_true", help="only say what would be pruned")
    return parser


def _quantity(units: dict[str, int], example: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Z]*)", text.upper())
        if match is None or match[2] not in units:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number with a unit, such as {example}")
        return int(float(match[1]) * units[match[2]])

    return parse


def _print_kinds(stored: "list[Stored]") -> None:
    def label(item: "Stored") -> str:
        return item.kind if item.finished else "unfinished"

    for kind, group in groupby(sorted(stored, key=label), label):
        items = list(group)
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(item.last_used for item in items)))
        print(f"  {kind:<12} {_amount(items):<28} last used {last_used}")


def _amount(stored: "list[Stored]") -> str:
    size = sum(item.size for item in stored)
    unit = next(unit for unit in ("TB", "GB", "MB", "KB") if size >= _BYTES[unit] or unit == "KB")
    return f"{size / _BYTES[unit]:.1f} {unit} in {len(stored):,} {'entry' if len(stored) == 1 else 'entries'}"
