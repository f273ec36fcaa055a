"""A large batch of scores is binned through a table, which must agree with the stored edges."""

import numpy as np

from monitor.aggregates.bins import SCORE_EDGES, score_bin


def test_the_table_gives_the_bins_that_a_search_does():
    edges = np.concatenate([SCORE_EDGES, np.arange(2**16 + 1) / 2**16])
    scores = np.concatenate([edges, np.nextafter(edges, -1), np.nextafter(edges, 2), [np.nan, -0.0, np.inf]])
    assert np.array_equal(score_bin(scores), np.searchsorted(SCORE_EDGES, scores, side="right") - 1)
