"""What the timings show: gaps, the worst first, and failures."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from benchmarks.cross.features import BASELINE
from benchmarks.cross.running import GROWTH, Timing


class Gap(NamedTuple):
    ratio: float
    cell: str
    against: str


def by_feature(timings: Sequence[Timing]) -> dict[str, list[Timing]]:
    return {name: list(own) for name, own in groupby(timings, lambda timing: timing.feature)}


def gaps(timings: Sequence[Timing]) -> list[Gap]:
    """A feature's fastest interface is compared with the plain chat's, and its other interfaces with that one."""
    features, found = by_feature(timings), []
    fastest = {name: min(own, key=lambda timing: timing.seconds[1]) for name, own in features.items()}
    for timing in timings:
        best, cell = fastest[timing.feature], f"{timing.feature} by {timing.interface}"
        if timing is not best:
            found.append(Gap(timing.seconds[1] / best.seconds[1], cell, f"the same by {best.interface}"))
        elif timing.feature != BASELINE:
            found.append(Gap(timing.seconds[1] / fastest[BASELINE].seconds[1], cell, "plain chats of the same size"))
        if timing.growth > GROWTH:
            found.append(Gap(timing.growth / GROWTH, cell, "growing as its input does"))
    return sorted(found, reverse=True)


def failures(timings: Sequence[Timing]) -> Iterator[str]:
    for name, own in by_feature(timings).items():
        if any(timing.digests != own[0].digests for timing in own):
            digests = {timing.interface: timing.digests for timing in own}
            yield f"{name} gives other ids or labels by another interface: {digests}"
    for timing in timings:
        if timing.growth > GROWTH:
            yield f"{timing.feature} by {timing.interface} takes {timing.growth:.1f} times as long on the large input."
