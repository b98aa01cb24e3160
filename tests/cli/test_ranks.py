"""Two real processes in one process group. One script runs every case, and each test reads its part."""

import json
import signal

import pytest

from tests.support import run_python


@pytest.fixture(scope="module")
def ended(tmp_path_factory, model_folder):
    """For each case and rank, the exit code and what was printed to stderr."""
    folder = tmp_path_factory.mktemp("ranks")
    env = {"ARROWFEED_CACHE": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(run_python("-m", "tests.cli.ranks_script", folder, model_folder, env=env).stdout)


@pytest.mark.parametrize("case", ["sound", "messages"])
def test_two_ranks_prepare_and_end(ended, case):
    assert [code for code, _ in ended[case]] == [0, 0]


ENDINGS = {
    "missing file": (0, 1, "No file or folder matches data.jsonl"),
    "output in the way": (0, 1, "Rank 1 failed: ValueError: out already exists"),
    "interrupted": (0, 130, "Rank 1 was interrupted"),
    "interrupted between steps": (0, 130, "Rank 1 was interrupted"),
    "rank 1 killed": (0, -signal.SIGKILL, "1 of 2 ranks have been silent for 1 s"),
    "rank 0 killed": (1, -signal.SIGKILL, "The connection to rank 0 was lost"),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_when_one_rank_ends_the_other_ends_with_one_line(ended, case):
    survivor, victims_code, message = ENDINGS[case]
    code, printed = ended[case][survivor]
    assert (code, ended[case][1 - survivor][0]) == (1, victims_code)
    assert printed.startswith(f"arrowfeed: error: {message}")
    assert printed.count("\n") == 1


def test_a_fault_in_the_data_names_the_rank_that_found_it(ended):
    assert ended["missing file"][0][1].endswith("(Found by rank 1.)\n")
