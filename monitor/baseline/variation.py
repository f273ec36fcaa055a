"""Remembers a model's own *ups and downs*: how far below its recent past each metric has been on days with no alert.

For each day, window length, metric and segment it keeps three numbers: the day's largest drop beyond noise, and the
mean squares, in standard errors, of its falls and of all its changes. They reach back further than hourly buckets do,
so they are stored.

A drop of a loss is on the log scale here, so ln 2 means that the errors doubled.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from monitor.baseline.model import chance_factor, nan_median
from monitor.baseline.period import REMEMBERED_DAYS, Exclusion
from monitor.config.sections import BASELINE_STAGES
from monitor.core.arrays import Floats, Ints, ratio
from monitor.tasks.definitions import Definition

NOISE_Z = 3.5
"""The standard errors that are taken off a drop before it is recorded. Steady traffic seldom leaves anything."""
ALLOWANCE_FACTOR, ALLOWANCE_PRIOR_DAYS = 1.5, 14
"""From n days, the allowance is 1.5 (1 + 14 / n) times their largest drop, since a short record understates it."""
UNSETTLED_DAYS = 3
"""The latest days do not count, or a drop would excuse itself before it had fired."""
MIN_MEDIAN_DAYS = 5
_FREEDOM_PER_WINDOW = 0.4
"""The square of only the falls of a normal variable, doubled, varies like a chi-squared with this much freedom."""


class UpsAndDowns(NamedTuple):
    """What the remembered days say of each metric and segment. Each array has the shape (metrics, segments)."""

    allowance: Floats  # the drop that is still normal, beyond the tolerance
    dispersion: Floats  # how many times larger the drops' variance is than sampling explains; at least 1
    days: Floats  # how many days are behind these figures

    def of(self, columns: Ints) -> "UpsAndDowns":
        return UpsAndDowns(*(figure[:, columns] for figure in self))


class VariationTable(msgspec.Struct):
    """The remembered days of one check and one window length."""

    since: int  # the start of the baseline that the days belong to
    metrics: list[str]
    days: list[int] = []
    segments: list[int] = msgspec.field(default_factory=lambda: [0])  # ascending, so all traffic is first
    values: bytes = b""  # little-endian float32: the three numbers, by day, metric and segment. NaN is unknown
    incomplete: list[int] = []  # the days that were recorded before one of the metrics was watched

    def array(self) -> Floats:
        shape = 3, len(self.days), len(self.metrics), len(self.segments)
        return np.frombuffer(self.values, "<f4").reshape(shape).astype(np.float64)

    def add(self, day: int, segments: Ints, drops: Floats, errors: Floats) -> None:
        """Records a day. `drops` and their standard `errors` are by window, metric and group, and NaN where unknown.

        `segments` has each group's segment. The groups of a segment's versions are taken together.
        """
        old = self.array()
        kept = np.flatnonzero(np.array(self.days) != day)[1 - REMEMBERED_DAYS :]
        in_use = np.array(self.segments)[~np.isnan(old[0, kept]).all(axis=(0, 1))]
        codes = np.union1d(np.append(in_use, 0), segments)
        new = np.full((3, len(kept) + 1, len(self.metrics), len(codes)), np.nan)
        new[:, :-1][..., np.isin(codes, self.segments)] = old[:, kept][..., np.isin(self.segments, codes)]

        columns = codes.searchsorted(segments)
        np.fmax.at(new[0, -1].T, columns, np.fmax.reduce(drops - NOISE_Z * errors).T)
        z = drops / errors
        squares = np.nansum([2 * np.maximum(z, 0) ** 2, z**2], axis=1)
        sums = np.zeros(new[:, -1].shape)
        np.add.at(sums.T, columns, np.array([(~np.isnan(z)).sum(axis=0), *squares]).T)
        new[1:, -1] = ratio(sums[1:], sums[0])
        if day in self.incomplete and day in self.days:
            # The other metrics keep their figures, since the buckets behind those may be gone.
            known = np.full(new[:, -1].shape, np.nan)
            known[..., np.isin(codes, self.segments)] = old[:, self.days.index(day)][..., np.isin(self.segments, codes)]
            new[:, -1] = np.where(np.isnan(known), new[:, -1], known)
        self.incomplete = [each for each in self.incomplete if each > day]
        self.days, self.segments = [*(self.days[at] for at in kept.tolist()), day], codes.tolist()
        self.values = np.clip(new, -1e30, 1e30).astype("<f4").tobytes()

    def ups_and_downs(self, gaps: Sequence[Exclusion], today: int, length: int, day: int) -> UpsAndDowns:
        """Sums up the settled days that none of the alerts' periods, the `gaps`, touches.

        `length` is that of the table's windows. A segment gets at least the figures of all traffic.
        """
        numbers, codes = np.array(self.days, np.int64)[:, None], np.array(self.segments)
        is_settled = numbers < today - max(UNSETTLED_DAYS, length // day)
        is_remembered = (numbers >= today - REMEMBERED_DAYS) & (numbers < today)
        usable = (is_settled & is_remembered).repeat(len(codes), axis=1)
        in_median = is_remembered.repeat(len(codes), axis=1)
        for gap in gaps:
            # The day before an alert is left out too, since the onset may have been earlier than it seemed.
            is_touched = (numbers * day - length < gap.end) & ((numbers + 2) * day > gap.start)
            is_touched = is_touched & ((codes == gap.segment) | (gap.segment == 0))
            usable &= ~is_touched
            if gap.end - gap.start >= BASELINE_STAGES * day:
                in_median &= ~is_touched
        values = self.array()
        largest, falls = np.where(usable[:, None, :], values[:2], np.nan)
        days = (~np.isnan(largest)).sum(axis=0)
        factor = ALLOWANCE_FACTOR * (1 + ALLOWANCE_PRIOR_DAYS / np.maximum(days, 1))
        allowance = factor * np.fmax.reduce(largest, initial=0)
        # The mean sees rare bad days, and only falls count in it, or a better version would make the checks lenient.
        # The median includes short alerts. Without it, a model that pages for its normal days would never stop.
        recent = np.where(in_median[:, None, :], values[2], np.nan)
        count = np.isfinite(recent).sum(axis=0)
        median = np.where(count >= MIN_MEDIAN_DAYS, _beyond_chance(nan_median(recent), 2 * count), 1)
        mean = _beyond_chance(ratio(np.nansum(falls, axis=0), days), _FREEDOM_PER_WINDOW * days * day / length)
        dispersion = np.maximum(mean, median)
        return UpsAndDowns(np.maximum(allowance, allowance[:, :1]), np.maximum(dispersion, dispersion[:, :1]), days)

    def columns(self, segments: Ints) -> Ints:
        """Returns the column of each segment, or that of all traffic for a segment with no record."""
        return np.where(np.isin(segments, self.segments), np.searchsorted(self.segments, segments), 0)

    def keep_days(self, kept: Sequence[int]) -> None:
        """Keeps only the days at these positions."""
        self.values = self.array()[:, [*kept]].astype("<f4").tobytes()
        self.days = [self.days[at] for at in kept]

    def watch(self, metrics: Sequence[str]) -> None:
        """Changes the metrics. Those that stay keep their days, and the days become incomplete if a metric is new."""
        old = self.array()
        new = np.full((3, len(self.days), len(metrics), len(self.segments)), np.nan)
        for at, name in enumerate(metrics):
            if name in self.metrics:
                new[:, :, at] = old[:, :, self.metrics.index(name)]
        if not {*metrics} <= {*self.metrics}:
            self.incomplete = [*self.days]
        self.metrics, self.values = [*metrics], new.astype("<f4").tobytes()


def _beyond_chance(dispersion: Floats, freedom: Floats) -> Floats:
    """Returns 1 for a dispersion that chance explains, and the dispersion itself from half as much again."""
    weight = np.clip(2 * (dispersion / chance_factor(freedom) - 1), 0, 1)
    trusted: Floats = np.fmax(1 + weight * (dispersion - 1), 1)
    return trusted


class VariationState(msgspec.Struct):
    """The tables of one model, by check and window length. This is a stored document."""

    tables: dict[str, VariationTable] = {}
    definitions: dict[str, Definition | str] = {}  # `Task.meanings`, as of the last round of checks

    def forget_metrics(self, names: Collection[str]) -> None:
        for table in self.tables.values():
            if any(name in names for name in table.metrics):
                table.watch([name for name in table.metrics if name not in names])

    def forget(self, start: int, end: int, day: int) -> None:
        """Drops the days that have a window which overlaps a range of event time."""
        for name, table in self.tables.items():
            length = int(name.rpartition(" ")[2])
            days = enumerate(table.days)
            table.keep_days([at for at, number in days if (number + 1) * day <= start or number * day - length >= end])

    def table(self, check: str, length: int, since: int, metrics: Sequence[str]) -> VariationTable:
        """Returns a table of these metrics. It is empty if the baseline has moved, or has been reset."""
        table = self.tables.get(name := f"{check} {length}")
        if table is None or table.since != since:
            table = self.tables[name] = VariationTable(since, [*metrics])
        elif table.metrics != [*metrics]:
            table.watch(metrics)
        return table
