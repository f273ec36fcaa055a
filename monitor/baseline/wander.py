"""Measures how far windows are from their recent past, and how far each field has been from it by itself.

Two figures describe those ups and downs. Both come from the alert-free windows of the last 90 days, of which n days
have been seen. The *overdispersion* is how many times their nominal variance the distances of all fields have, as when
rows repeat. A field's *allowance* is 1.25 (1 + 14 / n) times its largest distance that such sampling does not explain.
Steady traffic has an overdispersion of 1 and allowances of 0.
"""

from dataclasses import dataclass

import numpy as np

from monitor.baseline.bin_history import BinHistory
from monitor.baseline.distributions import RARE_SHARE
from monitor.baseline.model import MIN_CASES, nan_median
from monitor.baseline.past import Past
from monitor.baseline.period import RECENT_DAYS, REMEMBERED_DAYS, SEARCHED_DAYS
from monitor.core.arrays import Bools, Floats, Ints
from monitor.core.times import ceil, floor
from monitor.join.features import OTHER_BIN
from monitor.stats import distances

ALLOWANCE_FACTOR = 1.25
MAX_WIDENING = 1.5
"""Alerts that are over widen the allowance by at most this factor. An allowance of 0 therefore stays 0."""
MAX_OVERDISPERSION = 10
"""Any further variation goes into the allowance."""
EXPLAINED_Z = 1.5
"""Sampling is taken to explain a distance of up to (√freedom + 1.5) / √size."""
WANDER_Z, WANDER_Z_WITH_REPEATS = 3.5, 2.5
"""A field is steady unless one of its windows, or their mean, is beyond sampling by this much.

Where rows repeat it takes less, since clumps of uneven size give far larger distances than their typical one suggests.
"""
REPEATS_FROM, REPEATS_MARGIN = 1.5, 1.25
"""An overdispersion counts from 1.5. It is then raised by a quarter, since the least of several estimates is low."""
WINDOWS_PER_LENGTH = 4
"""The past windows that the allowance is taken from end a quarter of their length apart, but at least a unit."""
COUNTS_PER_BATCH = 500_000


@dataclass(frozen=True)
class Distances:
    """The distances between some windows and their pasts, by field. They are NaN where there are too few cases."""

    distance: Floats
    freedom: Floats
    size: Floats  # the effective number of cases

    @classmethod
    def between(cls, history: BinHistory, now: Floats, past: Floats, class_factor: float = 1) -> "Distances":
        """Measures counts against each other. A class whose share is within `class_factor` adds no distance."""
        layout = history.layout
        (p, n), (q, m) = layout.shares(now), layout.shares(past)
        fewer, is_class = np.minimum(n, m), layout.per_bin(history.distributions.is_class)
        if class_factor > 1:
            q = np.where(is_class, np.clip(p, q / class_factor, q * class_factor), q)
        # Rare values count as one bin with OTHER_BIN, since a long tail of them would drown a change in noise.
        is_common = ((p + q >= 2 * RARE_SHARE) & (history.bins != OTHER_BIN)) | (is_class & (p + q > 0))
        rare_p, rare_q = layout.total(p * ~is_common), layout.total(q * ~is_common)
        squared = layout.total(distances.root_gaps(p, q, layout.per_bin(fewer)) * is_common)
        squared += distances.root_gaps(rare_p, rare_q, fewer)
        freedom = np.maximum(layout.total(is_common * 1.0) + (rare_p + rare_q > 0) - 1, 1)
        size = np.where(fewer >= MIN_CASES, n * m / np.maximum(n + m, 1), np.nan)
        return cls(np.where(np.isnan(size), np.nan, np.sqrt(squared)), freedom, size)

    def unexplained(self, overdispersion: float = 1) -> Floats:
        """Returns the part of each distance that sampling cannot explain."""
        explained = (np.sqrt(self.freedom) + EXPLAINED_Z) ** 2 * overdispersion / self.size
        return np.sqrt(np.maximum(self.distance**2 - explained, 0))


@dataclass(frozen=True)
class Wander:
    """How much each field varies by itself, in windows of one length."""

    allowance: Floats  # NaN until a day of windows has been recorded
    overdispersion: float
    days: Floats  # how many days of windows have been recorded


def usual_wander(past: Past, length: int, start: int) -> Wander:
    """Returns the ups and downs that the windows before `start` have shown."""
    history, before = past.history, past.settled(start)
    whole_length = ceil(length, history.unit)
    own = past.remember(("wander", whole_length), before, lambda: _fit(past, whole_length, before))
    allowance = own.allowance
    if whole_length < history.day:
        # Short windows are remembered for only a month. They move at least as much as whole days do.
        allowance = np.maximum(allowance, np.nan_to_num(usual_wander(past, history.day, start).allowance))
    # What varies between units, such as a burst from one client, may vary more between the parts of a unit.
    return Wander(allowance * np.sqrt(whole_length / length), own.overdispersion, own.days)


def _fit(past: Past, length: int, before: int) -> Wander:
    history = past.history
    stride = max(floor(length // WINDOWS_PER_LENGTH, history.unit), history.unit)
    if length > history.day:
        stride = history.day
    first, month_ago = history.start + length, before - SEARCHED_DAYS * history.day
    ends = np.arange(ceil(max(month_ago, first), stride), before + 1, stride)
    days = np.full(len(ends), stride / history.day)
    if length >= history.day:
        oldest = ceil(max(before - REMEMBERED_DAYS * history.day, first), history.day)
        older = np.arange(oldest, month_ago, history.day)
        ends, days = np.append(older, ends), np.append(np.ones(len(older)), days)
    records = Distances(*_records(past, ends, length))
    is_free = ~past.has_alert(ends - length, ends, past.is_drift) & ~np.isnan(records.distance)
    recorded, overdispersion = np.round(days @ is_free, 6), _overdispersion(records, is_free)
    wanders = _wanders(records, is_free, overdispersion, recorded * history.day / length)
    unexplained = records.unexplained(overdispersion) * wanders
    largest = np.fmax.reduce(np.where(is_free, unexplained, 0), axis=0, initial=0)
    is_over = ~past.has_alert(ends - length, ends, lambda gap: gap.end >= before and not gap.persisted)
    with_alerts = np.fmax.reduce(np.where(is_over, unexplained, 0), axis=0, initial=0)
    largest = np.clip(with_alerts, largest, MAX_WIDENING * largest)
    allowance = ALLOWANCE_FACTOR * (1 + RECENT_DAYS / np.maximum(recorded, 1)) * largest
    return Wander(np.where(recorded >= 1, allowance, np.nan), overdispersion, recorded)


def _overdispersion(records: Distances, is_free: Bools) -> float:
    """Returns the least overdispersion among the fields with several bins. With one such field it is 1."""
    ratios = records.size * records.distance**2 / distances.chi_squared_median(records.freedom)
    by_field = nan_median(np.where(is_free & (records.freedom > 1), ratios, np.nan))
    by_field = by_field[~np.isnan(by_field)]
    if len(by_field) < 2 or by_field.min() < REPEATS_FROM:
        return 1
    return min(REPEATS_MARGIN * float(by_field.min()), MAX_OVERDISPERSION)


def _wanders(records: Distances, is_free: Bools, overdispersion: float, separate_windows: Floats) -> Bools:
    """Marks the fields that clearly move by more than sampling explains."""
    excess = np.where(is_free, records.distance * np.sqrt(records.size / overdispersion) - np.sqrt(records.freedom), 0)
    mean = excess.sum(axis=0) / np.maximum(is_free.sum(axis=0), 1)
    # Under pure sampling the mean is a little below 0. The margin keeps a slight error in the freedom from counting.
    margin = WANDER_Z / np.sqrt(2 * np.maximum(separate_windows, 1)) + 0.1
    z = WANDER_Z if overdispersion == 1 else WANDER_Z_WITH_REPEATS
    wanders: Bools = (excess.max(axis=0, initial=0) > z) | (mean > margin)
    return wanders


def _records(past: Past, ends: Ints, length: int) -> Floats:
    """Returns the distance, freedom and size of each past window against its recent past. Each is measured once."""
    history = past.history
    key = past.version, length, history.baseline.period.weekend_offset
    memo = history.memos.get(key, {})
    missing = np.array([end for end in ends.tolist() if end not in memo], np.int64)
    per_batch = max(COUNTS_PER_BATCH // (SEARCHED_DAYS * len(history.columns)), 1)
    for first in range(0, len(missing), per_batch):
        batch = missing[first : first + per_batch]
        recent = past.recent(batch, length)
        measured = Distances.between(history, history.counts(past.version, batch - length, batch), recent.counts)
        is_valid = recent.is_same_kind & history.covers(batch, length)[:, None]
        records = np.stack([np.where(is_valid, measured.distance, np.nan), measured.freedom, measured.size], axis=1)
        memo.update(zip(batch.tolist(), records, strict=True))
    kept = history.memos[key] = {end: memo[end] for end in ends.tolist()}
    return np.reshape([*kept.values()], (len(ends), 3, len(history.distributions.fields))).swapaxes(0, 1)
