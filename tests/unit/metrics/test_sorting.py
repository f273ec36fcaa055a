"""Tests the sort that adds up cells against numpy's own."""

import numpy as np
import pytest

from monitor.aggregates import keys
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
