"""Says how many labels some young predictions should have by now, from what earlier predictions had at the same age.

Each band of ages has its own reference: the latest days whose predictions have all passed through that band. The young
bands therefore have a reference long before any day is mature.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.tally import Tally
from monitor.core.arrays import Bools, Floats, Ints, divide
from monitor.core.times import MIN_TIME
from monitor.windows.blocked_labels import standing_in
from monitor.windows.label_ages import BINS, IS_FLAGGED, AgeTable

REFERENCE_DAYS, MIN_REFERENCE_DAYS = 28, 2
SPEEDS = np.geomspace(1 / 4, 4, 33)
"""The factors by which labels may have become faster than in the reference."""
USUAL_SPEED = len(SPEEDS) // 2
MIN_POSITIVES_OF_A_DAY = 5
"""A day with fewer positive labels says nothing about how much the days differ."""
_WITHIN_A_DAY = np.array([1, 3, 5]) / 6
"""A day's predictions are taken to have been made at these shares of it."""


@dataclass(frozen=True)
class Cohorts:
    """Some predictions by their age."""

    ages: Floats
    weights: Floats

    @classmethod
    def of_days(cls, starts: Ints, ends: Ints, traffic: Floats, clock: int) -> "Cohorts":
        """Spreads each day's traffic evenly from its start to its end."""
        ages = (clock - starts)[:, None] - (ends - starts)[:, None] * _WITHIN_A_DAY
        return cls(np.maximum(ages, 0).ravel(), traffic.repeat(len(_WITHIN_A_DAY)) / len(_WITHIN_A_DAY))


@dataclass(frozen=True)
class ExpectedLabels:
    """The summed weights of the labels of one class that some predictions should have. Each array ends in the bins."""

    weight: Floats
    variance: Floats  # of `weight` as an estimate, from the size of the reference
    squares: Floats  # Σw² of those labels, which is the variance of the weight that really comes
    predictions: Floats  # the predictions, spread over the bins as in the reference

    def scaled(self, factor: Floats) -> "ExpectedLabels":
        """Returns what to expect if there were `factor` times as many labels."""
        return ExpectedLabels(self.weight * factor, self.variance * factor**2, self.squares * factor, self.predictions)


@dataclass(frozen=True)
class AgeReference:
    """The reference of each band, from the first band up to the last that has one."""

    edges: Ints
    predictions: Floats  # by band and bin
    labels: Tally  # by band, class and bin
    is_complete: bool  # whether every band has a reference

    @classmethod
    def fit(cls, table: AgeTable, usable: Bools, clock: int, mature_until: int | None) -> "AgeReference":
        """Adds up the `usable` days. A mature day has passed through every band."""
        ends = table.starts + table.day
        is_mature = ends <= (MIN_TIME if mature_until is None else mature_until)
        passed = (ends + table.edges[1:, None] <= clock) | is_mature
        passed[-1] = is_mature
        passed &= usable & table.has_ages & (table.traffic > 0)
        passed &= passed[:, ::-1].cumsum(axis=1)[:, ::-1] <= REFERENCE_DAYS
        bands = int(np.count_nonzero(passed.sum(axis=1) >= MIN_REFERENCE_DAYS))
        chosen, days = passed[:bands].astype(np.float64), len(ends)

        def add_up(each: Floats) -> Floats:
            return (chosen[:, None] @ each[:bands].reshape(bands, days, 2 * BINS)).reshape(bands, 2, BINS)

        predictions = chosen @ table.predictions.weight
        labels = standing_in(table.labels.map(add_up), predictions, chosen @ table.labellable, table.is_blocked)
        return cls(table.edges[: bands + 1], predictions, labels, bands == len(passed))

    @cached_property
    def traffic(self) -> Floats:
        traffic: Floats = self.predictions.sum(axis=1)
        return traffic

    @cached_property
    def rates(self) -> Floats:
        """The labels per prediction, by band and class."""
        return divide(self.labels.weight.sum(axis=2), self.traffic[:, None])

    def covers(self, cohorts: Cohorts) -> bool:
        """Says whether there is a reference for every band that the predictions have reached."""
        return self.is_complete or bool(cohorts.ages[cohorts.weights > 0].max(initial=1) <= self.edges[-1])

    def bands_passed(self, ages: Floats, label: int) -> Floats:
        """Returns how much of each band's labels have come by each age, from 0 to 1. The bands are the last axis.

        Between two edges, the labels so far are taken to grow as a power of the age.
        """
        low, high, so_far = self.edges[:-1], self.edges[1:], self.rates[:, label].cumsum()
        power = np.ones(len(low))
        known = np.flatnonzero(so_far[:-1] > 0) + 1
        power[known] = np.clip(np.log(so_far[known] / so_far[known - 1]) / np.log(high[known] / low[known]), 0.1, 4)
        band = np.minimum(high.searchsorted(ages), len(high) - 1)
        at_low = ((low / high) ** power)[band]
        position = band + (np.minimum(ages / high[band], 1) ** power[band] - at_low) / (1 - at_low)
        passed: Floats = np.clip(position[..., None] - np.arange(len(low)), 0, 1)
        return passed

    def exposures(self, cohorts: Cohorts, label: int) -> Floats:
        """Returns the predictions that have passed through each band, at each of SPEEDS."""
        exposures: Floats = cohorts.weights @ self.bands_passed(SPEEDS[:, None] * cohorts.ages, label)
        return exposures

    def expect(self, exposure: Floats, label: int, traffic: float) -> ExpectedLabels:
        """Returns the labels of one class that `traffic` should have. The last axis of `exposure` is the bands."""
        scale, labels = divide(exposure, self.traffic), self.labels[:, label]
        # The bands rest on different days. Each band's mix of scores counts by that band's share of the labels.
        by_band = exposure * self.rates[:, label]
        mix = divide(by_band, by_band.sum(axis=-1, keepdims=True)) @ divide(self.predictions, self.traffic[:, None])
        return ExpectedLabels(scale @ labels.weight, scale**2 @ labels.squares, scale @ labels.squares, mix * traffic)


def at_equal_count(exposures: Floats, rates: Floats, received: float) -> Floats:
    """Returns the exposure at the speed that explains the labels `received`, or else at the nearest speed."""
    totals = exposures @ rates
    # Where the total no longer grows with the speed, the slowest of those speeds is taken.
    above = int(np.clip(totals.searchsorted(min(received, totals[-1])), 1, len(totals) - 1))
    step = totals[above] - totals[above - 1]
    share = np.clip((received - totals[above - 1]) / step, 0, 1) if step > 0 else 0
    exposure: Floats = exposures[above - 1] * (1 - share) + exposures[above] * share
    return exposure


def dispersion(table: AgeTable, usable: Bools) -> float:
    """Returns the mean squared z score of recall between neighbouring days, or 1 if that is less.

    It is above 1 where labels come in clusters, as when a group cancels all its bookings at once.
    """
    positives = table.labels_so_far[:, 1]
    cases, found = positives.map(lambda each: each.sum(axis=1)), positives.weight[:, IS_FLAGGED].sum(axis=1)
    days = np.flatnonzero(usable & (cases.count >= MIN_POSITIVES_OF_A_DAY) & (cases.weight > 0))[-REFERENCE_DAYS:]
    weight, n, found = cases.weight[days], cases.effective[days], found[days]
    common = (found[1:] + found[:-1]) / (weight[1:] + weight[:-1])
    variance = common * (1 - common) * (1 / n[1:] + 1 / n[:-1])
    squares = divide(np.diff(found / weight) ** 2, variance)
    return max(float(squares.sum()) / max(int(np.count_nonzero(variance)), 1), 1)
