"""Runs a script, or `-m` and a module, and ends it as a command ends, so that gloo's threads cannot abort it."""

import runpy
import sys

from arrowfeed.core.ending import whole_program

if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 2 if is_module else 1]
    with whole_program():
        if is_module:
            kept = runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            kept = runpy.run_path(sys.argv[0], run_name="__main__")
