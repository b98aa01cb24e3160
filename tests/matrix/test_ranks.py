"""The matrix on two ranks that share a cache. One launch runs all cells, and each test reads its own."""

import json

import pytest

from tests.matrix.checks import check_cell, check_error
from tests.matrix.ranks_script import CELLS, FAILING
from tests.matrix.ways import Seen
from tests.support import run_ranks


@pytest.fixture(scope="module")
def ranks(workspace, tmp_path_factory):
    output = tmp_path_factory.mktemp("ranks")
    run_ranks(2, "-m", "tests.matrix.ranks_script", workspace.folder, output, timeout=480)
    return [json.loads((output / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(("way", "route", "kind"), CELLS)
def test_each_rank_has_what_a_single_process_has(workspace, ranks, way, route, kind):
    first, second = (Seen(**seen[f"{way} {route} {kind} True"]) for seen in ranks)
    check_cell(workspace, first, way, route, kind)
    check_cell(workspace, second, way, route, kind)
    assert (first.train, first.evaluation) == (second.train, second.evaluation)


@pytest.mark.parametrize(("way", "route", "kind"), FAILING)
def test_a_bad_row_ends_each_rank_with_its_error(ranks, way, route, kind):
    for seen in ranks:
        check_error(Seen(**seen[f"{way} {route} {kind} False"]), way, route, kind)
