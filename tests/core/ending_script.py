"""Run by test_ending.py: a command that ends while a native thread is still freeing one of its objects."""

import atexit
import gzip
import io
import logging.handlers
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet

from arrowfeed.cli import env
from arrowfeed.cli.main import main

library, outcome, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
is_being_freed = threading.Event()


class SlowToFree:
    """The thread that frees it keeps asking for the GIL. On a busy machine, one late request has the same effect."""

    def __del__(self, sleep=time.sleep):
        assert threading.current_thread() is not threading.main_thread()
        is_being_freed.set()
        while True:
            sleep(0.0001)


def leave_to_gloo():
    import torch

    rank = int(os.fork() == 0)  # The fork spares the other rank the imports.
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    if rank == 1:
        try:
            store.wait(["dropped"])
            torch.distributed.all_reduce(torch.zeros(1))
            store.wait(["finished"])
        finally:
            os._exit(0)
    # The collective cannot finish before this thread has dropped the tensor, which gloo's worker therefore frees.
    tensor = torch.zeros(1)
    tensor.freed_with_it = SlowToFree()
    torch.distributed.all_reduce(tensor, async_op=True)
    del tensor
    store.set("dropped", "")
    is_being_freed.wait(60)
    store.set("finished", "")


def leave_to_arrow():
    import pyarrow.csv

    class SlowFile(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 100_000:  # Only the thread that reads ahead comes this far.
                SlowToFree()
            return super().read(size)

    global reader
    file = SlowFile(b"a\n" * 1_000_000)
    reader = pyarrow.csv.open_csv(file, pyarrow.csv.ReadOptions(block_size=20_000))


def command(argv):
    global left_open, compressed, parquet
    {"gloo": leave_to_gloo, "arrow": leave_to_arrow, "nothing": is_being_freed.set}[library]()
    assert is_being_freed.wait(60)
    print("the output", end="")
    left_open = (folder / "open file").open("w")
    left_open.write("kept")
    compressed = gzip.open(folder / "log.gz", "wt")  # noqa: SIM115
    compressed.write("kept")
    parquet = pyarrow.parquet.ParquetWriter(folder / "log.parquet", (table := pyarrow.table({"log": ["kept"]})).schema)
    parquet.write_table(table)
    logging.root.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler(folder / "log")))
    logging.warning("kept")
    atexit.register((folder / "later handler").write_text, "kept")
    threading.Timer(0.2, (folder / "thread").write_text, ["kept"]).start()
    errors = {"mistake": ValueError("a mistake"), "crash": KeyError("a crash"), "exit": SystemExit(3)}
    if error := (errors | {"interrupt": KeyboardInterrupt()}).get(outcome):
        raise error


atexit.register((folder / "earlier handler").write_text, "kept")
env.main = command
sys.argv = ["arrowfeed", "env"]
main()
