"""The one way in which a command's process ends.

While Python takes itself apart, it stops any thread that asks for the GIL, and a C++ thread that is stopped in this way
aborts the process. gloo's workers ask for it when they free the tensors of a finished collective, and Arrow's when they
free a Python file. Neither can be waited for. So the process does all that an exit owes to the outside, and then ends
without taking Python apart.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arrowfeed.core.compat import run_exit_handlers
from arrowfeed.core.ranks import distributed_if_in_a_group

_BUFFERING_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_FILES_WITH_AN_END = ("GzipFile", "BZ2File", "LZMAFile", "ZstdFile", "ZipFile", "ParquetWriter")
_OUTPUT_WAS_LOST = 120  # Python's own code for this.


@contextmanager
def whole_program() -> Iterator[None]:
    """Wrap all that a program does, so that no other thread can change its exit code afterwards.

    Python still prints the error, waits for its threads and runs the exit handlers.
    """
    code = 1
    try:
        yield
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise
    finally:
        # The handler that is registered last runs first. It runs the others itself, and does not return.
        atexit.register(_end, code)


def _end(code: int) -> None:
    try:
        distributed = distributed_if_in_a_group()
        # Were a DDP model the last to hold the group, it would wait with the GIL for workers that need the GIL.
        _held_to_the_end = distributed.group.WORLD if distributed else None
        atexit.unregister(_end)
        run_exit_handlers()
        if not _finish_open_files():
            code = code or _OUTPUT_WAS_LOST
        # NCCL finishes its queued work here. After a failure, that work may wait for a rank that is gone.
        if code == 0 and distributed and distributed.is_initialized():
            distributed.destroy_process_group()
    finally:
        os._exit(code)


def _finish_open_files() -> bool:
    """Write out the output and any log that was left open, and return whether all of it could be written.

    Other objects are not freed, because one of Arrow's would wait with the GIL for a thread that needs it.
    """
    objects, is_written = gc.get_objects(), True
    buffering = [each for each in objects if type(each) in _BUFFERING_FILES]
    flushes = [(each, "flush") for each in (sys.stdout, *buffering, sys.stderr) if each is not None]
    closes = [(each, "close") for each in objects if type(each).__name__ in _FILES_WITH_AN_END]
    # A compressed file may lie under one buffer and over another.
    for file, method in (*flushes, *closes, *flushes):
        try:
            with suppress(ValueError, BrokenPipeError):  # The file is closed, or its reader has seen enough.
                if method == "close" or file.writable():
                    getattr(file, method)()
        except OSError as error:
            if is_written:
                name = getattr(file, "name", "A file")
                print(f"arrowfeed: error: {name} was not written whole: {error}", file=sys.stderr, flush=True)
            is_written = False
    return is_written
