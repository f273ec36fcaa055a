"""Arrays as the report's plain numbers."""

import numpy as np

from monitor.core.arrays import Floats
from monitor.report.schema import Figure, Verdict
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import Metric

NOTHING: Figure = {"value": None, "low": None, "high": None, "n": 0}


def plain(numbers: Floats) -> list[float | None]:
    """With None for what is undefined."""
    values: list[float | None] = np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()
    return values


def whole(counts: Floats) -> list[int]:
    numbers: list[int] = np.rint(counts).astype(np.int64).tolist()
    return numbers


def figures(estimate: Estimate) -> list[Figure]:
    columns = plain(estimate.value), plain(estimate.low), plain(estimate.high), whole(estimate.n)
    return [{"value": value, "low": low, "high": high, "n": n} for value, low, high, n in zip(*columns, strict=True)]


def verdict(metric: Metric, figure: Figure, mark: float) -> Verdict | None:
    """Where the whole interval stands against the mark. None for a metric with no value or no good direction."""
    if figure["value"] is None or metric.better is None:
        return None
    if figure["low"] is None or figure["high"] is None or figure["low"] <= mark <= figure["high"]:
        return "unclear"
    return "better" if (figure["low"] > mark) == (metric.better == "higher") else "worse"
