"""Weights a sample of predictions so that it stands for all of them, and finds the scores that it cannot stand for.

The predictions are in bins of rising score. Neighbouring bins form a *stratum*, and each sampled prediction gets the
weight (predictions of its stratum) / (sampled predictions of its stratum). If 20 of 1,000 were sampled, that is 50.
"""

import numpy as np

from monitor.aggregates.tally import Tally
from monitor.core.arrays import Bools, Floats, Ints, divide, group_sum, run_starts

STRATUM_SIZE = 20
"""A band is cut into strata of about this many sampled rows, since a rule for sampling may change within a band."""
MIN_GAP_SHARE = 0.01
"""A run of bins with no sampled row can be a gap only if it has this share of the predictions, or of their scores."""
MAX_GAP_P = 1e-6
"""Such a run is a gap if it is this unlikely to be empty when sampled as its neighbours are."""


def find_gaps(predictions: Floats, sampled: Floats, probability: Floats) -> Bools:
    """Marks the bins for which the sample has nothing to stand in. A few bins that are empty by chance are no gap."""
    is_sampled = sampled > 0
    at = np.flatnonzero(is_sampled)
    if not len(at):
        return ~is_sampled
    # Run r lies between the sampled bins r - 1 and r.
    run, runs = np.cumsum(is_sampled), len(at) + 1
    size, mass = (group_sum(run, each * ~is_sampled, runs) for each in (predictions, predictions * probability))
    matters = (size > MIN_GAP_SHARE * predictions.sum()) | (mass > MIN_GAP_SHARE * (predictions @ probability))
    if not matters.any():
        return np.zeros(len(sampled), bool)

    # On each side, the neighbours are the nearest STRATUM_SIZE sampled rows, with the predictions among them.
    rows, edge = np.append(0, sampled[at].cumsum()), np.arange(runs)
    through = predictions.cumsum()[at]
    before = through - predictions[at]
    first = np.maximum(rows.searchsorted(rows - STRATUM_SIZE, side="right") - 1, 0)
    last = np.minimum(rows.searchsorted(rows + STRATUM_SIZE), runs - 1)
    log_p = np.full(runs, -np.inf)
    for low, high in ((first, edge), (edge, last)):
        has_side = low < high
        low, high = low[has_side], high[has_side]
        around = through[high - 1] - before[low]
        log_p[has_side] = np.maximum(log_p[has_side], (rows[high] - rows[low]) * -np.log1p(size[has_side] / around))
    gaps: Bools = (matters & (log_p < np.log(MAX_GAP_P)))[run] & ~is_sampled
    return gaps


def stratum_weights(band: Ints, predictions: Floats, sampled: Floats) -> Floats:
    """Returns the weight of each bin's sampled rows. No stratum spans two bands, unless one has no sampled row.

    A stratum with no sampled row joins the neighbour that is sampled less often. It is likelier to be like that one,
    and the few heavy rows then widen the interval as they should.
    """
    stratum = np.cumsum(run_starts(band, (sampled.cumsum() - sampled) // STRATUM_SIZE)) - 1
    size, rows = np.bincount(stratum, predictions), np.bincount(stratum, sampled)
    filled = np.flatnonzero(rows > 0)
    if not len(filled):
        return np.ones(len(band))
    after = filled.searchsorted(np.arange(len(rows)))
    lower, upper = filled[np.maximum(after - 1, 0)], filled[np.minimum(after, len(filled) - 1)]
    weights = divide(size, rows)
    joined = np.where((rows == 0) & (weights[lower] > weights[upper]), lower, upper)
    by_bin: Floats = divide(group_sum(joined, size, len(rows)), rows)[joined[stratum]]
    return by_bin


def weights_include_hold_out(passed: Tally, blocked: Tally, blocked_share: Floats) -> bool:
    """Says whether the user's weights already let the rows that passed stand for the blocked rows.

    With a hold-out of 2%, such a row weighs 50 times as much as a blocked row. If the weight is only an amount, the two
    weigh about the same. The line is drawn halfway. Each bin counts by the share that is blocked around its score.
    """
    passed, blocked = (each.map(lambda by_bin: by_bin @ blocked_share) for each in (passed, blocked))
    return bool(passed.weight * blocked.count > blocked.weight * (passed.count + blocked.count / 2))


def weights_include_sampling(labels: Floats, weights: Floats, factors: Floats) -> bool:
    """Says whether the user's weights make up for some scores being labelled less often than others.

    Each stratum has a number of `labels`, their summed `weights`, and the factor that its labelled share calls for. If
    the rarely labelled strata need a factor 20 times that of the others, their weights must be over √20 times as large.
    """
    if not labels.any():
        return True
    logs = np.log(np.maximum(factors, 1))
    is_rare = logs > np.average(logs, weights=labels) + 1e-9
    rows, weight, needed = (group_sum(is_rare, each, 2) for each in (labels, weights, labels * factors))
    (common, rare), (for_common, for_rare) = divide(weight, rows), divide(needed, rows)
    return bool(rare**2 * for_common >= common**2 * for_rare)
