import random
import sys

import numpy as np
import pyarrow as pa
import pytest

from arrowfeed.chat import kernels
from arrowfeed.chat.kernels import Column

ALPHABET = ["a", "a", "b", "ab", "é", "è", "©", "日", "🙂", "\0", "\u200b", "\u2020", *" \n\n\x1c\x85\xa0\u2003\u3000"]
NEEDLES = ["a", "aa", "aba", "\n\n", "é", "\0", "日a", " \u3000", "🙂"]


def column_of(texts):
    return Column.of(pa.array(texts, pa.large_string()))


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    return ["".join(rng.choices(ALPHABET, k=rng.randint(0, 6))) for _ in range(3000)]


def test_whitespace_is_all_that_python_strips():
    assert set(kernels.PYTHON_WHITESPACE) == {
        chr(point) for point in range(sys.maxunicode + 1) if not chr(point).strip()
    }


@pytest.mark.parametrize(
    ("kernel", "python"),
    [
        (kernels.contains, lambda text, needle: needle in text),
        (kernels.starts_with, str.startswith),
        (kernels.ends_with, str.endswith),
        (kernels.equals, str.__eq__),
        (kernels.is_start_of, lambda text, needle: needle.startswith(text) and text != needle),
    ],
)
def test_a_guard_answers_as_python_does(texts, kernel, python):
    column = column_of(texts)
    for needle in NEEDLES:
        assert kernel(column, needle).tolist() == [python(text, needle) for text in texts]


@pytest.mark.parametrize(
    ("kernel", "python"),
    [
        (kernels.before, lambda text, needle: text.partition(needle)[0]),
        (kernels.after, lambda text, needle: text.partition(needle)[2]),
        (kernels.remove_prefix, str.removeprefix),
        (kernels.lstrip, str.lstrip),
        (kernels.rstrip, str.rstrip),
    ],
)
def test_a_kernel_gives_the_text_that_python_does_also_on_its_own_result(texts, kernel, python):
    for needle in [*NEEDLES, kernels.PYTHON_WHITESPACE]:
        column, expected = column_of(texts), texts
        for _ in range(2):
            column, expected = kernel(column, needle), [python(text, needle) for text in expected]
            assert column.to_arrow().to_pylist() == expected


def test_lengths_are_in_characters(texts):
    assert kernels.has_at_least(column_of(texts), 3).tolist() == [len(text) >= 3 for text in texts]


@pytest.mark.parametrize("distance", [-2, 1])
def test_values_are_compared_with_their_neighbours(texts, distance):
    short = [text[:1] for text in texts]
    equal = kernels.equals_neighbour(column_of(short), column_of(short), distance)
    inner = range(2, len(short) - 2)
    assert equal[np.array(inner)].tolist() == [short[index] == short[index + distance] for index in inner]


def test_a_slice_of_an_array_with_nulls_is_read_from_its_offset():
    column = Column.of(pa.array(["skipped", " a ", None, "b"], pa.large_string())[1:])
    assert kernels.join("<", kernels.lstrip(column, " "), ">").to_arrow().to_pylist() == ["<a >", "<>", "<b>"]
