"""The benchmark that crosses features with interfaces, on a few tiny cells."""

import random

import pytest

from benchmarks.cross import __main__ as cross
from benchmarks.cross.features import FEATURES
from benchmarks.cross.gaps import failures, gaps
from benchmarks.cross.running import Timing
from tests.support import sentence

PARAGRAPHS = [sentence(random.Random(seed), 40) for seed in range(300)]


def test_interfaces_and_formats_give_the_same_digest(monkeypatch, capsys):
    monkeypatch.setattr(cross, "perl_manual", lambda: PARAGRAPHS)
    cross.main(["--megabytes", "0.004", "function", "command", "file-parquet", "kto"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    digests = {row[0]: row[-1] for row in rows if row[0] in FEATURES}
    assert digests["chat"] == digests["file-parquet"] != digests["kto"]


def test_the_worst_gap_comes_first_and_growth_and_other_digests_fail():
    timings = [
        Timing("chat", "function", [0.2, 1.0], ["a", "b"]),
        Timing("chat", "command", [0.2, 1.5], ["a", "b"]),
        Timing("dpo", "function", [0.2, 4.0], ["c", "d"]),
        Timing("dpo", "trainer", [0.5, 4.4], ["c", "e"]),
    ]
    assert [gap.ratio for gap in gaps(timings)] == pytest.approx([4, 2, 1.5, 1.1])
    other_rows, growth = failures(timings)
    assert other_rows.startswith("dpo gives other ids") and growth.startswith("dpo by function takes 20.0 times")
    assert not list(failures(timings[:2]))
