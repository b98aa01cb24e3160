"""Writes a feature's inputs, and has a server time its cells."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cross.checkouts import started
from benchmarks.cross.features import BASELINE, FEATURES

GROWTH = 10
"""The large input is this many times the small one."""
_MOST_RETRIES = 2

Job = dict[str, Any]


@dataclass
class Timing:
    """Each list has a value for the small input, and one for the large."""

    feature: str
    interface: str
    seconds: list[float] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)

    @property
    def growth(self) -> float:
        return self.seconds[1] / self.seconds[0]


class Server:
    def __init__(self, process: subprocess.Popen, folder: Path, paragraphs: Sequence[str], megabytes: float) -> None:
        self._process, self._folder, self._paragraphs = process, folder, paragraphs
        self._sizes = (megabytes, megabytes * GROWTH)

    @contextmanager
    def inputs(self, name: str) -> Iterator[list[Job]]:
        """Yield a job for the small input and one for the large. Their files are then removed."""
        feature, jobs = FEATURES[name], []
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            for megabytes in self._sizes:
                (folder := Path(scratch, str(megabytes))).mkdir()
                data, model = feature.write(self._paragraphs, megabytes, folder), str(self._folder / feature.model)
                jobs.append(
                    {"feature": name, "folder": str(folder), "data": data, "megabytes": megabytes, "model": model}
                )
                self.ask(jobs[-1], None)
            yield jobs

    def ask(self, job: Job, interface: str | None) -> Any:
        print(json.dumps(job | {"interface": interface}), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "The server has ended."}')
        if "error" in answer:
            raise RuntimeError(f"{job['feature']} fails by {interface or 'its set-up'}:\n{answer['error']}")
        return answer["result"]

    def timing(self, jobs: list[Job], interface: str) -> Timing:
        """Noise only adds time. So the baseline, and a large input that seems too slow, get the best of a few runs."""
        seconds, digests = zip(*(self.ask(job, interface) for job in jobs), strict=True)
        timing = Timing(jobs[0]["feature"], interface, list(seconds), list(digests))
        for _ in range(_MOST_RETRIES):
            if timing.feature == BASELINE or timing.growth > GROWTH:
                timing.seconds[1] = min(timing.seconds[1], self.ask(jobs[1], interface)[0])
        return timing


@contextmanager
def server(plugin: Path, paragraphs: Sequence[str], megabytes: float) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, started("benchmarks.cross.server", plugin) as process:
        yield Server(process, Path(folder), paragraphs, megabytes)
