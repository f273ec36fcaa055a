"""Tests the sort that adds up cells against numpy's own."""

from collections import defaultdict

import numpy as np
import pytest

from monitor.aggregates import keys
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.core.arrays import stable_order


@pytest.mark.parametrize("size", [0, 999, 1000, 1024, 5000])
@pytest.mark.parametrize("bits", [3, 50, 52, 53, 54, 62])
def test_the_order_is_that_of_a_stable_sort(size, bits):
    random = np.random.default_rng(0)
    numbers = random.choice(random.integers(1 << bits, size=50), size)
    assert np.array_equal(stable_order(numbers), np.argsort(numbers, kind="stable"))


@pytest.mark.parametrize("versions", [1, 3, keys.MAX_CODE])
@pytest.mark.parametrize("segments", [0, 5, keys.MAX_CODE])
def test_narrowed_keys_keep_their_order(versions, segments):
    random = np.random.default_rng(0)
    version, segment = (random.integers(most + 1, size=2000) for most in (versions, segments))
    packed = keys.with_segment(keys.with_version(random.integers(1 << 31, size=2000), version), segment)
    assert np.array_equal(np.argsort(keys.narrowed(packed), kind="stable"), np.argsort(packed, kind="stable"))


@pytest.mark.parametrize("versions", [[1], [5], [2, 3], [1, keys.MAX_CODE]])
@pytest.mark.parametrize("starts", [[0], [-120, 0, 60], [*range(0, 12_000, 60)], [0] * 999 + [7200, 60], [0, 1, 2**40]])
def test_combining_adds_up_as_a_dictionary_does(versions, starts):
    random = np.random.default_rng(0)
    packed = keys.with_version(random.choice(random.integers(1 << 30, size=20), 4000), random.choice(versions, 4000))
    rows = CellDeltas(
        random.choice(starts, 4000), keys.with_segment(packed, random.integers(99, size=4000)), random.random((4, 4000))
    )
    expected = defaultdict(float)
    for start, key, sums in zip(rows.starts.tolist(), rows.keys.tolist(), rows.sums.T, strict=True):
        expected[start, key] = expected[start, key] + sums + sums
    found = combine([rows, rows])
    assert list(zip(found.starts.tolist(), found.keys.tolist(), strict=True)) == sorted(expected)
    assert np.allclose(found.sums.T, [expected[cell] for cell in sorted(expected)])
