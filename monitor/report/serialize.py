"""Turns numpy arrays and estimates into the plain numbers of the report, which JSON can hold."""

import numpy as np

from monitor.core.arrays import Floats
from monitor.report.schema import Figure, Verdict
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import Metric

UNDEFINED_FIGURE: Figure = {"value": None, "low": None, "high": None, "n": 0}


def json_floats(numbers: Floats) -> list[float | None]:
    """Returns the numbers as a list, with None in place of NaN and infinity."""
    values: list[float | None] = np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()
    return values


def json_ints(counts: Floats) -> list[int]:
    """Rounds counts, which cells keep as floats, to integers."""
    numbers: list[int] = np.rint(counts).astype(np.int64).tolist()
    return numbers


def json_counts(counts: Floats) -> list[float]:
    """Returns sums of weights, as integers if they are all whole."""
    are_whole = not (counts % 1).any() and counts.max(initial=0) < 2**53
    numbers: list[float] = (counts.astype(np.int64) if are_whole else counts).tolist()
    return numbers


def figures(estimate: Estimate) -> list[Figure]:
    """Returns a figure for each group of the estimate."""
    columns = json_floats(estimate.value), json_floats(estimate.low), json_floats(estimate.high), json_ints(estimate.n)
    shown: list[Figure] = [
        {"value": value, "low": low, "high": high, "n": n} for value, low, high, n in zip(*columns, strict=True)
    ]
    if estimate.design_effect is not None:
        for at in np.flatnonzero((estimate.design_effect > 1) & np.isfinite(estimate.value)).tolist():
            shown[at]["design_effect"] = float(estimate.design_effect[at])
    return shown


def verdict(metric: Metric, figure: Figure, benchmark: float) -> Verdict | None:
    """Says whether the figure's whole interval is better or worse than `benchmark`.

    An accuracy of 0.82 to 0.86 is "better" than 0.80 and "unclear" against 0.82. The verdict is None if the figure has
    no value, or if neither higher nor lower is better for the metric.
    """
    if figure["value"] is None or metric.better is None:
        return None
    if figure["low"] is None or figure["high"] is None or figure["low"] <= benchmark <= figure["high"]:
        return "unclear"
    return "better" if (figure["low"] > benchmark) == (metric.better == "higher") else "worse"
