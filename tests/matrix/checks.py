"""What every cell of the matrix must give, wherever it ran."""

import functools
import json
import re
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.matrix.data import BAD_ROW, CHATS, EVALUATION, TABLE, TEST_QUESTION
from tests.matrix.kinds import KINDS
from tests.matrix.routes import ROUTES, TABLE_REPEATS
from tests.matrix.ways import by_function, observe
from tests.support import ROOT

_TOTALS = ("rows_in", "rows_added", "tokens_in", "tokens_out", "tokens_trained", "tokens_cut", "rows_cut", "images")
_SECTIONS = ("dropped", "repaired", "noticed", "unused")
_OF_A_SOURCE = ("rows_in", "duplicates", "contaminated", "held_out", "rows", "tokens", "trained_tokens")
_BATCH_SIZE = 8
_UNREADABLE = "unreadable line"


def listed_refusals():
    """Return the rows of the docs' table, each as its ways, its routes and a piece of its error."""
    table = (ROOT / "docs/mixtures.md").read_text().partition("## What is refused")[2]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")][1:]
    return [(ways.lower().split(", "), routes.lower().split(", "), says.strip('"')) for ways, routes, says, _ in rows]


def refusal_of(way, route_name):
    """Return a piece of the error with which the docs say that this cell is refused, or None."""
    for ways, routes, says in listed_refusals():
        if route_name in routes and (way in ways or ways == ["any"]):
            return says
    return None


@functools.cache
def baseline(workspace, name, route):
    """Return the cell with which the others must agree on what no reference decides, such as the held-out rows."""
    recipe = workspace.recipe(name, replace(route, is_streamed=False))
    seen = observe(by_function, recipe, Path(tempfile.mkdtemp(dir=workspace.folder)))
    assert seen.error is None
    return seen


def check_cell(workspace, seen, way, route_name, name):
    if says := refusal_of(way, route_name):
        assert says in (seen.error or "no error")
        return
    route = ROUTES[route_name]
    assert seen.error is None
    check_examples(workspace, seen, route, name)
    check_paths(seen, route, name)
    check_counts(seen, way, route, name)
    check_same_reports(seen, baseline(workspace, name, route), way, route)
    check_same_batches_and_cache(seen, baseline(workspace, name, route), route)
    if name == "kto":
        check_kl_completions(seen)
    assert set(seen.changed) <= set(workspace.changed_by_trl(name, route.is_streamed))


def _kept_chats(route):
    chats = [exchange for exchange in CHATS if TEST_QUESTION not in exchange.question]
    return (
        tuple(exchange for exchange in dict.fromkeys(chats) if exchange not in EVALUATION)
        if route.dedup
        else tuple(chats)
    )


def check_examples(workspace, seen, route, name):
    kind, evaluation = KINDS[name], dict(seen.evaluation)
    if route.evaluates:
        given = evaluation.pop("test" if route.is_mixed else "eval")
        assert Counter(given) == Counter(workspace.reference(name, EVALUATION))
    if route.is_mixed:
        assert _counted(evaluation) == _counted(baseline(workspace, name, route).evaluation, without="test")
        expected = Counter()
        for alias, exchanges, repeats in (("table", TABLE, TABLE_REPEATS), ("chats", _kept_chats(route), 1)):
            whole, held_out = Counter(workspace.reference(name, exchanges)), Counter(evaluation[alias])
            assert 0 < held_out.total() < whole.total() / 2
            assert held_out == Counter({example: whole[example] for example in held_out})
            expected.update({example: count * repeats for example, count in (whole - held_out).items()})
        assert Counter(seen.train) == expected
    else:
        expected = workspace.reference(name, CHATS, route.is_streamed)
        assert evaluation == {}
        assert seen.train == expected if kind.keeps_order else Counter(seen.train) == Counter(expected)
    assert (seen.rows < len(seen.train)) == kind.packs


def _counted(named, without=None):
    return {name: Counter(examples) for name, examples in named.items() if name != without}


def check_paths(seen, route, name):
    """The fast path ran for every set, and so did the sample check, for every source."""
    assert seen.reports.keys() == {"train", *seen.evaluation}
    assert {report["path"] for report in seen.reports.values()} == {"fast"}
    assert seen.reports["train"]["streamed"] == route.is_streamed
    if KINDS[name].checks_a_sample:
        assert len(re.findall("same .* on a sample", seen.reports["train"]["check"] or "")) == 1 + route.is_mixed


def _opens_the_file(way, route):
    """A stream that is given in Python has left out the line that cannot be read, and knows no file."""
    return not route.is_streamed or way == "command"


def check_counts(seen, way, route, name):
    """These follow from how the files were written."""
    kind, report = KINDS[name], seen.reports["train"]
    rows, opens_the_file = len(CHATS) + 1, _opens_the_file(way, route)
    assert (report["rows_in"], report["rows_out"]) == (rows + len(TABLE) * route.is_mixed, seen.rows)
    assert report["dropped"].get("bad row") == 1
    assert report["dropped"].get(_UNREADABLE, 0) == opens_the_file
    assert report["unused"] == ({"note": rows} if kind.reports_unused else {})
    assert report["repaired"].get("ShareGPT turns", 0) == len(CHATS) * kind.reads_chats
    lines = [line for line in report["skipped"] if f"chats.jsonl line {rows + 1}: " in line]
    assert (len(lines), len(report["skipped"])) == (opens_the_file, 1 + opens_the_file)
    check_bad_row(next(line for line in report["skipped"] if line not in lines), route, name)
    if route.is_mixed:
        removed = {alias: (source["duplicates"], source["contaminated"]) for alias, source in report["sources"].items()}
        assert removed == {"table": (0, 0), "chats": (2 * route.dedup, 1)}
        reasons = ("duplicate", "duplicate of an evaluation row", "contains a test question")
        assert [report["dropped"].get(reason, 0) for reason in reasons] == [route.dedup, route.dedup, 1]
        held_out = {alias: source["held_out"] for alias, source in report["sources"].items()}
        assert held_out == {alias: len(seen.evaluation[alias]) for alias in held_out}
    else:
        assert sum(report["dropped"].values()) == rows + opens_the_file - len(seen.train)


def check_same_reports(seen, expected, way, route):
    def counts(report):
        sources = {alias: [source[key] for key in _OF_A_SOURCE] for alias, source in report["sources"].items()}
        return {key: report[key] for key in (*_TOTALS, *_SECTIONS)} | {"sources": sources}

    reports = {name: counts(report) for name, report in expected.reports.items()}
    if not _opens_the_file(way, route):
        dropped = reports["train"]["dropped"]
        reports["train"]["dropped"] = {reason: rows for reason, rows in dropped.items() if reason != _UNREADABLE}
    for name, report in seen.reports.items():
        assert counts(report) == reports[name], name


def check_same_batches_and_cache(seen, expected, route):
    """Stored rows have one order, and each way in finds in the cache what another has stored."""
    assert bool(seen.batch) == bool(expected.batch)
    if route.is_streamed:
        assert seen.batch.keys() <= expected.batch.keys()
    else:
        assert seen.train == expected.train
        assert seen.batch.items() <= expected.batch.items()
        assert set() < set(expected.stored) <= set(seen.stored)


def check_kl_completions(seen):
    """As in TRL, each row gets the completion of the row before it, and the first of a batch that of the last."""
    completions = [json.loads(example)[1] for example in seen.train]
    batches = [completions[start : start + _BATCH_SIZE] for start in range(0, len(completions), _BATCH_SIZE)]
    assert seen.kl_completions == [completion for batch in batches for completion in (batch[-1], *batch[:-1])]


def check_warnings(said, name):
    assert ("'note' is filled but not read" in said) == KINDS[name].reports_unused


def check_bad_row(text, route, name):
    places = [f"chats.jsonl line {BAD_ROW + 1}", *[rf"row {BAD_ROW}( of the stream( 'chats')?)?"] * route.is_streamed]
    assert re.search(f"({'|'.join(places)}), {re.escape(KINDS[name].cause_and_fix)}", text), text


def check_error(seen, way, route_name, name):
    """Without `on_bad_row="skip"`, the bad row stops the run."""
    route = ROUTES[route_name]
    assert seen.error is not None
    assert seen.error.startswith("SystemExit: arrowfeed: error: " if way in ("command", "folder") else "DataError: ")
    check_bad_row(seen.error, route, name)
    assert 'To leave such rows out, set on_bad_row="skip".' in seen.error
    named = re.findall(r"(?:source|stream|evaluation set) '(\w+)'", seen.error)
    assert named == ["chats"] * route.is_mixed, seen.error
