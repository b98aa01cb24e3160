import numpy as np
import pyarrow as pa
import pytest

from arrowfeed.core.ragged import INT32_MAX, Ragged


def random_rows(rng):
    return [rng.integers(0, 3, rng.integers(0, 150)).tolist() for _ in range(rng.integers(1, 12))]


@pytest.mark.parametrize("seed", range(10))
def test_operations_equal_those_on_python_lists(seed):
    rng = np.random.default_rng(seed)
    rows = random_rows(rng)
    ragged = Ragged.from_arrow(pa.array([[9], *rows], pa.list_(pa.int32()))[1:])
    chosen = rng.integers(0, len(rows), 20)
    assert ragged.take(chosen).to_arrow().to_pylist() == [rows[row] for row in chosen]
    assert ragged.slice_rows(3, 70).to_arrow().to_pylist() == [row[3:70] for row in rows]
    assert ragged.count_nonzero().tolist() == [len(row) - row.count(0) for row in rows]


def test_a_stretch_outside_the_buffer_is_refused():
    with pytest.raises(IndexError):
        Ragged.from_lengths(np.arange(4), np.array([4])).gather(np.array([2]), np.array([5]))


def test_offsets_widen_past_32_bits():
    # Zeros that are never touched take no memory.
    rows = Ragged.from_lengths(np.zeros(INT32_MAX + 9, np.int8), np.array([INT32_MAX, 9]))
    assert rows.to_arrow()[1].as_py() == [0] * 9
    assert rows.take(np.array([1])).lengths.tolist() == [9]
