"""The number that each case adds to a metric that is a mean, or NaN where it does not count."""

import numpy as np

from monitor.core.arrays import Floats
from monitor.stats.linearization import Cases, share
from monitor.tasks import classifiers, regression


def right(c: Cases) -> Floats:
    return share(c.served == c.label, ~np.isnan(c.label))


def precision(c: Cases) -> Floats:
    return np.where(c.served == 1, c.label, np.nan)


def recall(c: Cases) -> Floats:
    return share(c.served == 1, c.label == 1)


def specificity(c: Cases) -> Floats:
    return share(c.served == 0, c.label == 0)


def error(c: Cases) -> Floats:
    found: Floats = c.output[:, 0] - c.label
    return found


def squared_error(c: Cases) -> Floats:
    return error(c) ** 2


def absolute_error(c: Cases) -> Floats:
    return np.abs(error(c))


def relative_error(c: Cases) -> Floats:
    return regression.relative_error(error(c), np.where(c.label == 0, np.nan, c.label))


def within(c: Cases, limit: float) -> Floats:
    relative = relative_error(c)
    return share(relative * regression.NUDGE <= limit, ~np.isnan(relative))


def _truth(c: Cases) -> Floats:
    """The probability that was given to the label."""
    given = np.column_stack([1 - c.output, c.output]) if c.output.shape[1] == 1 else c.output
    found = np.take_along_axis(given, np.nan_to_num(c.label).astype(np.int64)[:, None], axis=1)[:, 0]
    return np.where(np.isnan(c.label), np.nan, found)


def log_loss(c: Cases) -> Floats:
    return classifiers.log_loss(_truth(c))


def among_top(c: Cases, k: int) -> Floats:
    truth = _truth(c)
    return share(classifiers.rank_of_truth(c.output, truth[:, None], c.label[:, None]) < k, ~np.isnan(truth))
