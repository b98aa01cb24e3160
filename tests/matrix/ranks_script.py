"""Run by test_ranks.py on two processes. Each runs every cell, and writes what it saw to OUTPUT/RANK.json."""

import gc
import json
import sys
from dataclasses import asdict
from pathlib import Path

from torch import distributed

from tests.matrix.kinds import KINDS
from tests.matrix.routes import ROUTES, Workspace
from tests.matrix.ways import WAYS, exists, observe


def _cells():
    """A mixture takes every step that ranks share, so each way has that. The trainer also has the other routes."""
    for name, kind in KINDS.items():
        yield from ((way, "mixture", name) for way in WAYS if exists(way, kind))
        yield "trainer", "stored", name
        if name != "mlm":  # Its stream gives each rank other rows.
            yield "trainer", "streamed mixture", name


CELLS = list(_cells())
FAILING = [(way, route, name) for way, route, name in CELLS if name == "sft" or (way, route) == ("trainer", "mixture")]


def main(workspace, output):
    gc.freeze()
    distributed.init_process_group("gloo")
    seen = {}
    for cells, skips in ((CELLS, True), (FAILING, False)):
        for way, route, name in cells:
            key = f"{way} {route} {name} {skips}"
            (folder := output / key).mkdir(exist_ok=True)
            distributed.barrier()
            seen[key] = asdict(observe(WAYS[way], workspace.recipe(name, ROUTES[route], skips=skips), folder))
    (output / f"{distributed.get_rank()}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Workspace(Path(sys.argv[1])), Path(sys.argv[2]))
