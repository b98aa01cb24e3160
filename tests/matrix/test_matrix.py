"""Every way in, by every route, for every kind of data."""

from itertools import product

import pytest

from tests.matrix.checks import check_cell, check_error, check_warnings, listed_refusals, refusal_of
from tests.matrix.kinds import KINDS
from tests.matrix.routes import ROUTES
from tests.matrix.ways import WAYS, exists, observe

CELLS = [(way, route, name) for name, route, way in product(KINDS, ROUTES, WAYS) if exists(way, KINDS[name])]
WORKING = [(way, route, name) for way, route, name in CELLS if not refusal_of(way, route)]


@pytest.mark.parametrize(("way", "route", "kind"), CELLS)
def test_a_cell_gives_the_references_examples_and_the_same_report_or_a_listed_refusal(
    workspace, tmp_path, way, route, kind
):
    seen = observe(WAYS[way], workspace.recipe(kind, ROUTES[route]), tmp_path)
    check_cell(workspace, seen, way, route, kind)
    if not refusal_of(way, route):
        check_warnings(seen.said, kind)


@pytest.mark.parametrize(("way", "route", "kind"), WORKING)
def test_a_bad_row_gives_the_same_error(workspace, tmp_path, way, route, kind):
    seen = observe(WAYS[way], workspace.recipe(kind, ROUTES[route], skips=False), tmp_path)
    check_error(seen, way, route, kind)


def test_the_docs_list_no_refusal_that_the_matrix_does_not_try():
    for ways, routes, _ in listed_refusals():
        assert set(ways) <= {*WAYS, "any"}
        assert set(routes) <= set(ROUTES)
