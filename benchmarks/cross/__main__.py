"""Each feature through each interface, on a small input and on one ten times larger. It prints the worst gaps first.

It fails if the interfaces give different ids or labels, or if a cell's time grows faster than its input.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.cross.checkouts import PLUGIN, plugin_of
from benchmarks.cross.features import BASELINE, FEATURES, INTERFACES
from benchmarks.cross.gaps import by_feature, failures, gaps
from benchmarks.cross.rows import perl_manual
from benchmarks.cross.running import Timing, server
from benchmarks.harness import print_table

_GAPS_SHOWN = 25


def chosen_cells(words: Sequence[str]) -> dict[str, list[str]]:
    """Return the interfaces to time for each feature. The plain chat is always timed, as the measure of the others."""
    interfaces = [word for word in words if word in INTERFACES] or INTERFACES
    parts = [word for word in words if word not in INTERFACES] or [""]
    for part in parts:
        if not any(part in name for name in FEATURES):
            raise SystemExit(f"No feature has {part!r} in its name. They are {', '.join(FEATURES)}.")
    names = [name for name in FEATURES if name == BASELINE or any(part in name for part in parts)]
    cells = {name: [each for each in FEATURES[name].interfaces if each in interfaces] for name in names}
    return {name: own for name, own in cells.items() if own}


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cross", description=__doc__)
    parser.add_argument("words", nargs="*", help="interfaces, and parts of the names of features")
    parser.add_argument("--megabytes", type=float, default=0.5, help="the size of the small input")
    parser.add_argument("--trl", action="store_true", help="also time stock TRL on the small input, where it reads it")
    parser.add_argument("--against", metavar="REVISION", help="fail unless this revision gives the same ids and labels")
    return parser.parse_intermixed_args(argv)


def _print(timings: list[Timing], notes: dict[str, dict[str, str]]) -> None:
    worst = gaps(timings)[:_GAPS_SHOWN]
    print_table(["Gap", "Cell", "Against"], [(f"{gap.ratio:.2f}x", gap.cell, gap.against) for gap in worst])
    rows = []
    for name, own in by_feature(timings).items():
        seconds = {timing.interface: "{:.2f}, {:.2f}".format(*timing.seconds) for timing in own}
        cells = [*(seconds.get(interface, "") for interface in INTERFACES), own[0].digests[1]]
        rows.append([name, *cells, *(column.get(name, "") for column in notes.values())])
    print_table(["Seconds: small, large", *INTERFACES, "Digest", *notes], rows)


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    cells, paragraphs = chosen_cells(args.words), perl_manual()
    timings, problems, notes = [], [], {}
    with ExitStack() as running:
        ours = running.enter_context(server(PLUGIN, paragraphs, args.megabytes))
        if args.against:
            plugin = running.enter_context(plugin_of(args.against))
            theirs = running.enter_context(server(plugin, paragraphs, args.megabytes))
        for name, interfaces in cells.items():
            print(name, file=sys.stderr, flush=True)
            try:
                with ours.inputs(name) as jobs:
                    own = [ours.timing(jobs, interface) for interface in interfaces]
                    timings += own
                    if args.trl and FEATURES[name].trl_reads_it:
                        notes.setdefault("Stock TRL", {})[name] = f"{ours.ask(jobs[0], 'trl')[0]:.2f}"
                    if args.against:
                        earlier = theirs.timing(jobs, interfaces[0])
                        notes.setdefault(args.against, {})[name] = "{:.2f}, {:.2f}".format(*earlier.seconds)
                        if earlier.digests != own[0].digests:
                            problems.append(f"{name} gives other ids or labels than in {args.against}.")
            except RuntimeError as error:
                if name == BASELINE:
                    raise
                problems.append(str(error))
    _print(timings, notes)
    if problems := [*problems, *failures(timings)]:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
