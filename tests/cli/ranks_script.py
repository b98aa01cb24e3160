"""Run by test_ranks.py: two ranks of `arrowfeed prepare` for each case, with no launcher to end the survivor."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from arrowfeed.cli.main import main
from tests.support import ROOT, free_port

LIMIT_SECONDS = 25

with suppress(SystemExit):  # The command's own imports, in its own order, so that the ranks start at once.
    main(["prepare", "--no_such_flag"])
recipe, splits, _ = map(
    import_module, ["arrowfeed.cli.recipe", "arrowfeed.cli.splits", "arrowfeed.trainers.trl.trainers"]
)


def signalled(owner, name, number):
    setattr(owner, name, lambda *args, **kwargs: (time.sleep(0.1), signal.raise_signal(number)))


CASES = {
    "sound": {},
    "messages": {},
    "missing file": {1: lambda: Path("data.jsonl").unlink()},
    "output in the way": {1: lambda: Path("out").write_text("mine")},
    "interrupted": {1: lambda: signalled(splits, "all_splits", signal.SIGINT)},
    "interrupted between steps": {1: lambda: signalled(recipe.Recipe, "processing_class", signal.SIGINT)},
    "rank 1 killed": {1: lambda: signalled(splits, "all_splits", signal.SIGKILL)},
    "rank 0 killed": {0: lambda: signalled(splits, "all_splits", signal.SIGKILL)},
}


def be_rank(case, rank, port, folder):
    os.chdir(folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    Path("data.jsonl").symlink_to(ROOT / "examples/data/chat.jsonl")
    Path("model").symlink_to(sys.argv[2])
    seat = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in seat.items()}, MASTER_ADDR="127.0.0.1")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(LIMIT_SECONDS)
    CASES[case].get(rank, lambda: None)()
    timeout = ["--ddp_timeout", "1"] if case == "rank 1 killed" else []
    recipe = ["--model_name_or_path", "model", "--dataset_name", "data.jsonl", "--print_report", "false"]
    recipe += ["--format", "messages"] if case == "messages" else []
    main(["prepare", *recipe, "--output_dir", "out", *timeout])


def outcomes(case):
    port, children = free_port(), {}
    for rank in range(2):
        folder = Path(sys.argv[1], f"{case} {rank}")
        folder.mkdir()
        if (child := os.fork()) == 0:  # Only to spare each rank the imports.
            code = 0
            try:
                be_rank(case, rank, port, folder)
            except SystemExit as exit:
                code = exit.code if isinstance(exit.code, int) else print(exit.code, file=sys.stderr) or 1
            except BaseException:
                code = sys.excepthook(*sys.exc_info()) or 1
            sys.stderr.flush()
            os._exit(code)
        children[child] = folder
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    return [(code, (folder / "stderr").read_text()) for code, folder in zip(codes, children.values(), strict=True)]


print(json.dumps({case: outcomes(case) for case in CASES}))
