"""Business values, such as revenue.

A model of any task may have them. Each one is a metric under its own name: its mean per prediction.
"""

import numpy as np

from monitor.aggregates.bins import signed_bin
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import add_losses, value_loss
from monitor.aggregates.units import Probe, add_by_unit
from monitor.core.arrays import Floats
from monitor.stats import intervals, linearization
from monitor.stats.design_effects import Mean
from monitor.stats.intervals import Estimate, mean_of
from monitor.tasks.metric import Better, GroupedStats, Metric

VALUE = Statistic(code=14, bits={"code": 8, "bin": 16}, columns=("value", "squared"))
_BINS_MERGED = 32
"""A business value's bins are this many times as wide as an error's. Only the tail fit for the interval reads them."""


def add_values(builder: DeltaBuilder, code: int, value: Floats) -> None:
    """Counts one business value of each prediction. `code` is the value's number in the codebook."""
    bins = (signed_bin(value) + _BINS_MERGED // 2) // _BINS_MERGED
    builder.add(VALUE, code=code, bin=bins, value=value, squared=value**2)
    add_losses(builder, value_loss(code), value)
    add_by_unit(builder, Probe.FIRST_VALUE + code, value, is_bounded=False)


def value_metric(name: str, code: int, better: Better) -> Metric:
    """Returns the metric of one business value. All values share the Prometheus family `value`."""
    return Metric(
        name,
        better,
        "number",
        "Mean of a business value per prediction",
        lambda stats: _mean(stats, code),
        family="value",
        labels={"name": name},
        linearization=linearization.mean(lambda cases: cases.values[code]),
        unbounded_mean=True,
        is_amount=True,
        proxy=Mean(Probe.FIRST_VALUE + code),
    )


def _mean(stats: GroupedStats, code: int) -> Estimate:
    """Estimates the mean of one business value.

    A group whose values are never negative gets a skewed interval, since amounts like revenue tend to have a long tail.
    """
    every = stats.histogram(VALUE)
    chosen = every.where(every["code"] == code)
    moments = mean_of(chosen, chosen["value"], chosen["squared"])
    skewed = intervals.positive_mean(moments, chosen, chosen["value"])
    has_negatives = chosen.total(chosen["value"] < 0) > 0
    if not has_negatives.any():
        return skewed
    signed = intervals.signed_mean(moments, chosen)
    low, high = np.where(has_negatives, signed.low, skewed.low), np.where(has_negatives, signed.high, skewed.high)
    return signed.with_interval(lambda: (low, high))
