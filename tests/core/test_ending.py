"""A command ends with its own exit code and loses nothing, whatever the threads of gloo and Arrow still do."""

import gzip
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support import ROOT, run_python

SCRIPT = Path(__file__).with_name("ending_script.py")
WRITTEN = ("open file", "log", "earlier handler", "later handler", "thread")


@pytest.mark.parametrize(
    ("library", "outcome", "code", "said"),
    [
        ("gloo", "success", 0, ""),
        ("gloo", "mistake", 1, "arrowfeed: error: a mistake"),
        ("arrow", "success", 0, ""),
        ("nothing", "crash", 1, "KeyError: 'a crash'"),
        ("nothing", "exit", 3, ""),
        ("nothing", "interrupt", 130, "interrupted"),
    ],
)
def test_the_exit_code_and_all_output_survive_a_late_thread(library, outcome, code, said, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "", "ARROWFEED_TRACEBACK": ""}
    result = run_python(SCRIPT, library, outcome, tmp_path, env=env, check=False, timeout=120)
    assert result.returncode == code and said in result.stderr, result.stderr
    assert result.stdout == "the output"
    assert {name: (tmp_path / name).read_text().strip() for name in WRITTEN} == dict.fromkeys(WRITTEN, "kept")
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"kept"
    assert pyarrow.parquet.read_table(tmp_path / "log.parquet").to_pydict() == {"log": ["kept"]}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_output_that_cannot_be_written_is_a_failure(tmp_path):
    env = {"PYTHONPATH": str(ROOT / "plugin")}
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, SCRIPT, "nothing", "success", tmp_path]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=env, text=True, timeout=120)
    assert result.returncode == 120 and "<stdout> was not written whole" in result.stderr
