"""Tests whether a rise in the mean loss is concentrated in a slice of the rows, or is spread evenly.

Say a slice has the share p of the rows and the mean loss m now, and had q and b in the past, when all rows had the mean
loss mu. The slice's *added loss* is p (m - mu) - q (b - mu). The added losses of a slice and of the rest sum to the
whole rise. So a slice adds loss by getting worse, or by being a bad slice that has grown.

An even fault adds loss to every slice. It may add the same to each row, or multiply each row's loss, or take a share of
each row's hits. A slice's *fair share* of the rise is the largest that any of those would give it. A feature that
merely drifts changes p, and its fair share with it, so its slices do not stand out.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.core.arrays import Bools, Floats, Ints, divide, group_sum

PAST, NOW = 0, 1
TESTED_LIFT = 1.5
"""The test asks whether a slice has added over this many times as much loss as the rest, each for its fair share."""
MIN_GAP = 1 / 3
"""A slice's mean loss must differ from that of the rest by this part of its own rise."""
MIN_PAST_ROWS = 20


class Moments(NamedTuple):
    """Sums over some rows of one period. The period's weights w sum to 1, and r is the loss less the past's mean."""

    w: Floats
    wr: Floats
    ww: Floats
    wwr: Floats
    wwrr: Floats

    @property
    def mean(self) -> Floats:
        return divide(self.wr, self.w)

    @property
    def effective(self) -> Floats:
        return divide(self.w**2, self.ww)

    def scatter(self, around: Floats) -> Floats:
        """Returns Σw²(r - around)²."""
        return self.wwrr - 2 * around * self.wwr + around**2 * self.ww

    def rebased(self, origin: Floats, factor: Floats | float = 1) -> "Moments":
        """Returns the moments of r - origin, with every weight multiplied by a factor."""
        first = factor * self.w, factor * (self.wr - origin * self.w)
        second = self.ww, self.wwr - origin * self.ww, self.scatter(origin)
        return Moments(*first, *(factor**2 * each for each in second))


@dataclass(frozen=True)
class Contrast:
    """How some slices compare with the rest of the rows. Each array has one entry per slice."""

    added: Floats
    whole: Floats  # the added loss of the slice and the rest together
    share: Floats  # of the rows now, by weight
    fair_share: Floats
    rows: Floats  # the slice's effective number of rows now
    is_apart: Bools  # False where the slice has merely come down to the rest, as when a model guesses everywhere
    z: Floats  # the standard errors by which the slice's lift exceeds TESTED_LIFT
    fit: Floats  # the root of the sum of squares that the slice explains, in units of a typical row's variance

    def has_lift(self, lift: float) -> Bools:
        """Marks the slices that have added `lift` times as much loss as the rest, each for its fair share."""
        return self.added * (1 - self.fair_share) >= lift * self.fair_share * (self.whole - self.added)


@dataclass(frozen=True)
class LossChange:
    """The losses of the rows of two periods. Both periods must have some weight."""

    loss: Floats
    weight: Floats
    period: Ints  # PAST or NOW
    unit: Ints | None = None  # numbers each row's unit from 0
    bounds: tuple[float, ...] = (0,)  # the losses that an even fault may be proportional to the distance from

    @cached_property
    def shares(self) -> Floats:
        """Each row's share of the weight of its period."""
        return self.weight / group_sum(self.period, self.weight, 2)[self.period]

    @cached_property
    def usual(self) -> float:
        return float(group_sum(self.period, self.shares * self.loss, 2)[PAST])

    @cached_property
    def terms(self) -> Floats:
        """Each row's part of the `Moments`, in the shape (5, rows)."""
        w, r = self.shares, self.loss - self.usual
        return np.array([w, w * r, w * w, w * w * r, (w * r) ** 2])

    @cached_property
    def _typical_variances(self) -> Floats:
        whole = [Moments(*each) for each in self.sums(np.ones(len(self.loss), bool))]
        return np.array([divide(each.scatter(each.mean), each.ww) for each in whole])

    def sums(self, rows: Bools) -> Floats:
        """Returns both periods' moments of some rows, in the shape (2, 5, 1)."""
        return np.array([self.terms @ (rows & (self.period == period)) for period in (PAST, NOW)])[..., None]

    def contrast(self, inside: Floats, whole: Floats) -> Contrast:
        """Compares slices with the rest of `whole`. Both arguments are moments, in the shape (2, 5, slices).

        `whole` takes the place of all rows, if it has a past. Among hard cases, a slice that is no harder than the
        others then adds no loss by growing.
        """
        # Subtraction leaves a trace of rounding where the rest is empty.
        rest = np.where(whole[:, :1] - inside[:, :1] > 1e-12, whole - inside, 0)
        before = Moments(*whole[PAST])
        has_past = before.effective >= MIN_PAST_ROWS
        origin, growth = before.mean * has_past, np.where(has_past, divide(Moments(*whole[NOW]).w, before.w), 1)
        past, rest_past = (Moments(*each[PAST]).rebased(origin, growth) for each in (inside, rest))
        now, rest_now = (Moments(*each[NOW]).rebased(origin) for each in (inside, rest))
        added, variance, sizes = self._part(past, now, origin)
        added_by_rest, rest_variance, rest_sizes = self._part(rest_past, rest_now, origin)
        shares = divide(sizes, sizes + rest_sizes)
        # The part of the rise that is only a change of the mix is no fault's, so it is shared by rows alone.
        worsening = now.wr - now.w * past.mean + rest_now.wr - rest_now.w * rest_past.mean
        by_fault = np.where(added + added_by_rest > 0, divide(worsening, added + added_by_rest), 1).clip(0, 1)
        fair = shares[0] + by_fault * (shares.max(axis=0) - shares[0])
        tested = TESTED_LIFT * fair / (TESTED_LIFT * fair + 1 - fair)
        error = np.sqrt((1 - tested) ** 2 * variance + tested**2 * rest_variance)
        z = divide((1 - tested) * added - tested * added_by_rest, error)
        typical_error = np.sqrt(self._typical_variances[NOW] * ((1 - fair) ** 2 * now.ww + fair**2 * rest_now.ww))
        fit = divide((1 - fair) * added - fair * added_by_rest, typical_error)
        is_apart = np.abs(now.mean - rest_now.mean) > MIN_GAP * (now.mean - past.mean)
        return Contrast(added, added + added_by_rest, shares[0], fair, now.effective, is_apart, z, fit)

    def _part(self, past: Moments, now: Moments, origin: Floats) -> tuple[Floats, Floats, Floats]:
        """Returns the added loss, its variance, and the part's size under each even fault, by rows first."""
        # A good slice that has shrunk raises the mean loss too, but its rows are not where to look.
        counted = np.where((past.wr < 0) & (now.w < past.w), now.w, past.w)
        # A few rows can all be wrong by chance, so no part is taken to vary less than typical rows do.
        variance = sum(
            np.maximum(each.scatter(each.mean), typical * each.ww) + past.mean**2 * each.ww
            for each, typical in zip((past, now), self._typical_variances, strict=True)
        )
        sizes = [now.w, *(now.w * np.abs(self.usual + origin + past.mean - bound) for bound in self.bounds)]
        return now.wr - counted * past.mean, np.asarray(variance), np.array(sizes)

    def design_effect(self, inside: Bools, rest: Bools) -> float:
        """Returns how many times repeated units enlarge the variance, in the slice or in the rest if that is more.

        Each unit is compared with its own past, so units that always differ cancel out.
        """
        if self.unit is None:
            return 1
        effects = [1.0]
        for rows in (inside, rest):
            w, loss, period = self.shares[rows], self.loss[rows], self.period[rows]
            means = divide(group_sum(period, w * loss, 2), group_sum(period, w, 2))
            residuals = np.where(period == NOW, w, -w) * (loss - means[period])
            by_unit = group_sum(self.unit[rows], residuals, 0)
            effects.append(float(divide(by_unit @ by_unit, residuals @ residuals)))
        return max(effects)
