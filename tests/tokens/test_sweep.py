import json

import pytest

from arrowfeed.tokens.guards import UNSAFE_FILE
from arrowfeed.tokens.sweep import as_ranges, unsafe_in_nfc, unsafe_in_regex

SAMPLE = [*range(0x180), *range(0x300, 0x370), *range(0x7F0, 0x900), *range(0x2000, 0x2070), *range(0x105C0, 0x105F0)]


@pytest.mark.parametrize(
    ("kind", "sweep"), [("regex", lambda sample: unsafe_in_regex(sample, ["gpt2", "o200k"])), ("nfc", unsafe_in_nfc)]
)
def test_the_packaged_list_holds_what_a_sweep_finds(kind, sweep):
    listed = {point for first, last in json.loads(UNSAFE_FILE.read_text())[kind] for point in range(first, last + 1)}
    assert set() < sweep(SAMPLE) <= listed


def test_neighbouring_code_points_become_one_range():
    assert as_ranges({9, 1, 2, 3, 7, 10}) == [[1, 3], [7, 7], [9, 10]]
