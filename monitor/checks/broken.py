"""The rule for FeatureBroken: a feature is suddenly missing, far out of its range, made of unseen values, or stuck.

Each *fault* is a share of the feature's cases, such as the share that is missing. Its *ceiling* is the highest that the
share has been in the feature's alert-free windows of the same length. A window fires if its share is clearly past the
ceiling by the fault's *margin*, which is a part of the way from the ceiling to 100%. With a ceiling of 20% and a margin
of 0.1, that is 28%. No distance is involved, so a feature that wanders is watched as well as a steady one.

An embedding is broken if its vectors cannot be used, if their norm is far out, or if their residual is stuck or is
above nearly all of the baseline's. Its other components have no faults.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from scipy.special import rel_entr

from monitor.baseline.bin_history import DAYS_IN_UNITS
from monitor.baseline.counts import unseen_share
from monitor.baseline.model import MIN_CASES
from monitor.baseline.past import Past
from monitor.baseline.period import RECENT_DAYS, REMEMBERED_DAYS
from monitor.checks import embeddings
from monitor.checks.readings import Reading, Sample, Symptom
from monitor.config.sections import Checks
from monitor.core.arrays import Bools, Floats, Ints
from monitor.core.times import ceil
from monitor.join.features import FIRST_BIN, MISSING_BIN, OTHER_BIN, Feature
from monitor.stats.projection import NORM, RESIDUAL

T = TypeVar("T")

LOST_MARGIN = 0.1
"""The margin of values that are missing, unreadable or far out of range."""
UNSEEN_MARGIN = 0.4
STUCK_SHARE, STILL_STUCK_SHARE = 0.95, 0.8
"""A feature is stuck once its commonest bin has gone 95% of the way from its ceiling to 100%.

It stays stuck while that bin is over its ceiling, and 80% of the way from its usual share to 100%.
"""
YOUNG_DAYS = 7
"""A past of n days has not shown all that is healthy. Its room above the stuck ceiling is divided by 1 + 7 / n."""
MAX_STUCK_CEILING = 0.98
"""If one bin has held more than this in a healthy window, the feature is never called stuck in such a window."""
OUTLYING_SHARE = 0.005
"""A feature's range leaves out this share of its past values at each end."""
FAR_RANGES = 1.5
"""A number is far out if it is beyond the feature's range by this many times the width of that range."""
CALENDAR_WORDS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
    *("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday", "weekday", "weekend"),
    *("spring", "summer", "autumn", "fall", "winter", "true", "false", "yes", "no"),
)


@dataclass(frozen=True)
class _Fault:
    """How much of one fault a feature has in one window."""

    symptom: Symptom
    share: float
    cases: float
    ceiling: float  # NaN if the past cannot tell whether the share is unusual
    margin: float
    may_persist: bool
    fires_from: float = 0  # the least share that fires, whatever the ceiling

    def fires(self, checks: Checks) -> bool:
        """Applies a G test to the share against its threshold."""
        threshold = self.ceiling + self.margin * (1 - self.ceiling)
        if not (self.share > threshold and self.share >= self.fires_from and self.cases >= MIN_CASES):
            return False
        divergence = rel_entr(self.share, threshold) + rel_entr(max(1 - self.share, 0), 1 - threshold)
        return bool(2 * self.cases * divergence > checks.z_threshold**2)

    @property
    def holds(self) -> bool:
        return self.share > self.ceiling + self.margin / 2 * (1 - self.ceiling)


def read_broken(sample: Sample, checks: Checks, watched: Bools, firing: Collection[int]) -> list[Reading]:
    """Returns a reading for each `watched` feature that fires, and for each of the `firing` that can be judged."""
    past, history = sample.past, sample.past.history
    if sample.start < history.start + history.day and not history.baseline.is_reference:
        return []
    readings = []
    for field in sorted({*np.flatnonzero(watched & _are_suspicious(sample)).tolist(), *firing}):
        gap = past.latest_gap(field) if field in firing else None
        window = _FeatureWindow(sample, field, past.settled(min(sample.start, gap.start) if gap else sample.start))
        if min(sample.cases[field], window.usual.sum()) < MIN_CASES:
            continue
        faults, of_window = [*window.faults()], (field, sample.start, sample.end, float(sample.cases[field]))
        fired = [fault for fault in faults if fault.fires(checks)]
        if shown := fired or [fault for fault in faults if fault.holds and field in firing]:
            may_persist = all(fault.may_persist for fault in shown)
            readings.append(Reading(*of_window, shown[0].symptom, bool(fired), shown[0].share, may_persist=may_persist))
        elif field in firing:
            # A fault that this window cannot judge, such as one weekday in an hour, leaves the alert to longer windows.
            readings.append(Reading(*of_window, detectable=np.inf if faults else 0))
    return readings


def is_like_an_id(samples: Sequence[Sample], field: int) -> bool:
    """Says whether so few of a feature's values recur that no window would show their replacement."""
    windows = (_FeatureWindow(sample, field, sample.past.settled(sample.start)) for sample in samples)
    cases = [unseen_share(each.now[1:], each.usual[1:])[1] for each in windows if each.usual[1] >= MIN_CASES]
    return bool(cases) and bool(max(map(float, cases)) < MIN_CASES)


def _are_suspicious(sample: Sample) -> Bools:
    """Marks the features that may have a fault. This cheap test spares most features the full rule."""
    past, history, layout = sample.past, sample.past.history, sample.past.history.layout
    before = past.settled(sample.start)

    def odd_bins() -> tuple[Bools, Floats, Floats]:
        usual, _ = layout.shares(past.whole(before))
        is_odd = (usual <= OUTLYING_SHARE) | (history.bins < FIRST_BIN)
        commonest = np.maximum.reduceat(usual * (history.bins >= FIRST_BIN), layout.offsets)
        return is_odd, layout.total(usual * is_odd), 1 - commonest / np.maximum(1 - usual[layout.offsets], 1e-9)

    is_odd, usually_odd, usual_rest = past.remember(("odd bins", before // history.day % RECENT_DAYS), before, odd_bins)
    odd = layout.total(sample.counts * is_odd) / np.maximum(sample.cases, 1)
    values = sample.cases - sample.counts[layout.offsets]
    rest = values - np.maximum.reduceat(sample.counts * (history.bins >= FIRST_BIN), layout.offsets)
    may_be_stuck = (rest <= (1 - STUCK_SHARE) * usual_rest * values) & (usual_rest * values >= MIN_CASES / 3)
    has_odd_values = (odd > usually_odd + LOST_MARGIN / 2 * (1 - usually_odd)) | (usually_odd > 0.5)
    # An embedding's faults have bins of their own, which need not have been rare.
    fields = history.distributions.fields
    has_own_faults = past.remember("own faults", None, lambda: np.array([_has_own_faults(each) for each in fields]))
    suspicious: Bools = has_odd_values | may_be_stuck | has_own_faults
    return suspicious


def _has_own_faults(feature: Feature) -> bool:
    return feature.kind == "embedding" or feature.component == RESIDUAL


class _FeatureWindow:
    """One feature's counts in a window, and in its past up to `before`. MISSING_BIN and OTHER_BIN come first."""

    def __init__(self, sample: Sample, field: int, before: int) -> None:
        self._past: Past = sample.past
        self._history = history = sample.past.history
        self._field, self._before = field, before
        self._length = sample.end - sample.start
        self._columns = history.layout.bins(field)
        self._bins = history.bins[self._columns]
        self.feature: Feature = history.distributions.fields[field]
        self.now = sample.counts[self._columns]
        self.usual = self._past.whole(before)[self._columns]

    def faults(self) -> Iterator[_Fault]:
        """Yields each fault of which the window has more than usual, the most telling first."""
        if self.feature.is_of_embedding:
            yield from self._embedding_faults()
            return
        yield from self._lost("is missing", self._bins == MISSING_BIN)
        if self.usual[1:].sum() < MIN_CASES or not self.now[1:].any():
            return
        if self.feature.kind == "categorical":
            yield from self._unseen()
        else:
            yield from self._lost("is not a number", self._bins == OTHER_BIN)
            yield from self._lost("is far out of its range", self._remember("far", self._far_bins))
        yield from self._stuck()

    def _embedding_faults(self) -> Iterator[_Fault]:
        feature = self.feature
        if feature.kind == "embedding":
            for fault, phrase in embeddings.FAULTS.items():
                yield from self._lost(phrase, self._bins == fault, embeddings.advice(feature, fault))
        elif feature.component == NORM:
            far = self._remember("far", self._far_bins)
            yield from self._lost("has a norm far out of its range", far, embeddings.OTHER_ENCODER)
        elif feature.component == RESIDUAL:
            is_high = feature.fold(self._bins) == feature.width - 1
            yield from self._lost(embeddings.UNLIKE, is_high, embeddings.OTHER_ENCODER, UNSEEN_MARGIN)
            for stuck in self._stuck():
                yield replace(stuck, symptom=replace(stuck.symptom, phrase="is stuck at or near one vector"))

    def _lost(
        self, phrase: str, chosen: Bools, detail: str | None = None, margin: float = LOST_MARGIN
    ) -> Iterator[_Fault]:
        cases = float(self.now.sum())
        share, usual = float(self.now @ chosen) / cases, float(self.usual @ chosen / self.usual.sum())
        if share <= usual + margin / 2 * (1 - usual):
            return

        def highest() -> float:
            _, counts, _ = self._past_windows(self._length, DAYS_IN_UNITS)
            return float((counts @ chosen / counts.sum(axis=1)).max(initial=usual))

        # All that is lost in a unit may be lost in one part of it.
        ceiling = min(self._remember(phrase, highest) * ceil(self._length, self._history.unit) / self._length, 1)
        commonest = int((self.now * chosen).argmax())
        is_one_value = self.now[commonest] >= STUCK_SHARE * share * cases
        symptom = self._symptom(phrase, chosen, detail or "")
        if detail is None and self._bins[commonest] >= FIRST_BIN:
            values = self._name(commonest) if 2 * self.now[commonest] > share * cases else self._tail(chosen, commonest)
            symptom = replace(symptom, suspect=values, detail=f"Most often it is {values}.")
        yield _Fault(symptom, share, cases, ceiling, margin, may_persist=not is_one_value)

    def _tail(self, is_far: Bools, column: int) -> str:
        """Returns a range, such as "1000 or more", that covers the outliers on the same side as the bin `column`."""
        low, _, high = self.feature.extents(np.maximum(self._bins, FIRST_BIN))
        is_above = low > low[2 + self.usual[2:].argmax()]
        seen = is_far & (self.now > 0) & (is_above == is_above[column])
        return f"{low[seen].min():.6g} or more" if is_above[column] else f"under {high[seen].max():.6g}"

    def _unseen(self) -> Iterator[_Fault]:
        share, cases = map(float, unseen_share(self.now[1:], self.usual[1:]))
        if share <= UNSEEN_MARGIN / 2:
            return
        chosen = ((self.usual == 0) & (self._bins >= FIRST_BIN)) | (self._bins == OTHER_BIN)
        # A feature that has one value at a time, such as a month, may move on to a value that is written like the old.
        is_stepwise = not self.now[1] and self._past.is_constant_by_day(self._field, self._before)
        is_odd_step = is_stepwise and not self._are_spelled_as_usual(chosen)
        if (
            is_stepwise
            and not is_odd_step
            and all(_is_calendar_value(self._name(at)) for at in np.flatnonzero(self.now))
        ):
            return

        def highest() -> float:
            history, start = self._history, self._history.start
            ends, counts, days = self._past_windows(self._length, REMEMBERED_DAYS, persisted=True)
            # At first every value is new. A weekday is new for a week, so later on the whole first week is left out.
            settled = start + (history.week if self._before >= start + 3 * history.week else history.day)
            kept = ends - ceil(self._length, history.unit) >= settled
            if days[kept].sum() < 1:
                return 0 if history.baseline.is_reference or history.baseline.period.end <= start else np.nan
            earlier = history.totals(self._past.version, ends[kept] - self._length, self._columns)
            return float(unseen_share(counts[kept, 1:], earlier[:, 1:])[0].max())

        phrase = "has a value that is rare or was never seen" if self.usual[1] else "has a value that was never seen"
        detail = f"Most often it is {self._name(int((self.now * chosen).argmax()))}."
        symptom, ceiling = self._symptom(phrase, chosen, detail), self._remember("unseen", highest)
        if is_odd_step and ceiling > 0:
            ceiling = 0
        yield _Fault(symptom, share, cases, ceiling, UNSEEN_MARGIN, may_persist=True)

    def _are_spelled_as_usual(self, is_new: Bools) -> bool:
        old = {_spelling(self._name(column)) for column in np.flatnonzero(self.usual[2:]) + 2}
        return all(_spelling(self._name(column)) in old for column in np.flatnonzero(self.now * is_new))

    def _stuck(self) -> Iterator[_Fault]:
        if not self.now[2:].any():
            return
        commonest, cases = 2 + int(self.now[2:].argmax()), float(self.now[1:].sum())
        share, usual = float(self.now[commonest]) / cases, float(self.usual[2:].max() / self.usual[1:].sum())
        if share < usual + STILL_STUCK_SHARE * (1 - usual):
            return
        if self._may_be_constant():
            return
        ceiling, days = self._stuck_ceiling(self._length)
        if np.isnan(ceiling) and self._history.baseline.is_reference:
            # With no live past, the feature is stuck if it has had this value ever since it was first served.
            live = self._history.totals(self._past.version, self._history.end, self._columns)
            if live[commonest] >= STUCK_SHARE * live[1:].sum():
                ceiling = usual
        elif self._length < self._history.unit:
            ceiling = np.nan  # The past does not show how often a part of a unit has only one value.
        symptom = self._symptom(f"is stuck at {self._name(commonest)}", np.arange(len(self.now)) == commonest)
        room = (1 - ceiling) / (1 + YOUNG_DAYS / days) if ceiling <= MAX_STUCK_CEILING else np.nan
        fires_from = ceiling + STUCK_SHARE * (1 - ceiling)
        yield _Fault(symptom, share, cases, 1 - room, margin=0, may_persist=False, fires_from=fires_from)

    def _may_be_constant(self) -> bool:
        """Says whether the feature has had one value for a healthy week, as a month has. A yes is kept for a week."""
        week = self._history.week

        def test() -> bool:
            return self._stuck_ceiling(max(self._length, week))[0] > MAX_STUCK_CEILING

        return self._past.remember(("may be constant", self._field), self._before // week, test) or test()

    def _stuck_ceiling(self, length: int) -> tuple[float, float]:
        """Returns the highest share that one bin has had in a window, and the days of past that this rests on."""

        def highest() -> tuple[float, float]:
            _, counts, days = self._past_windows(length, REMEMBERED_DAYS)
            if days.sum() >= 1:
                shares = counts[:, 2:].max(axis=1) / np.maximum(counts[:, 1:].sum(axis=1), 1)
                return float(shares.max()), float(days.sum())
            if self._before < self._history.start and length >= self._history.day:
                # The alert has outlasted the history, so only the baseline is left to judge by.
                return float(self.usual[2:].max() / self.usual[1:].sum()), np.inf
            return np.nan, np.inf

        return self._past.remember(("stuck", self._field, length), self._before, highest)

    def _far_bins(self) -> Bools:
        """Marks the bins that lie wholly beyond the past's range by FAR_RANGES times its width."""
        is_far = np.zeros(len(self._bins), bool)
        if not (self.feature.edges and self.usual[2:].any()):
            return is_far
        low, typical, high = self.feature.extents(self._bins[2:])
        order = np.argsort(low, kind="stable")
        shares = self.usual[2:][order].cumsum() / self.usual[2:].sum()
        first, last = order[shares.searchsorted([OUTLYING_SHARE, 1 - OUTLYING_SHARE])]
        # Python's floats overflow without a warning. A feature that has been constant has its own size, or 1, as width.
        width = float(typical[last]) - float(typical[first]) or max(abs(float(typical[first])), 1)
        lowest, highest = float(low[first]) - FAR_RANGES * width, float(high[last]) + FAR_RANGES * width
        is_far[2:] = (high <= lowest) | (low >= highest)
        return is_far

    def _past_windows(self, length: int, days: int, persisted: bool = False) -> tuple[Ints, Floats, Floats]:
        """Returns the ends and counts of the alert-free windows that have enough cases, and the days that each adds."""
        history, length = self._history, ceil(length, self._history.unit)
        ends, steps = history.edges[1:], np.diff(history.edges)
        kept = (ends <= self._before) & (ends > self._before - days * history.day) & history.covers(ends, length)
        ends, steps = ends[kept], steps[kept]
        counts = history.counts(self._past.version, ends - length, ends, self._columns)
        kept = (counts.sum(axis=1) >= MIN_CASES) & ~self._past.has_alert(
            ends - length, ends, lambda gap: persisted or not gap.persisted
        )[:, self._field]
        return ends[kept], counts[kept], steps[kept] / history.day * (1 + 1e-9)

    def _remember(self, what: str, compute: Callable[[], T]) -> T:
        return self._past.remember((what, self._field, self._length), self._before, compute)

    def _symptom(self, phrase: str, chosen: Bools, detail: str = "") -> Symptom:
        usual, now = (float(counts @ chosen / counts.sum()) for counts in (self.usual, self.now))
        return Symptom(phrase, self._bins[chosen], usual, now, self._name(int((self.now * chosen).argmax())), detail)

    def _name(self, column: int | np.integer) -> str:
        name = self.feature.describe(int(self._bins[column]))
        return f"at {self.feature.component} {name}" if self.feature.component else name


def _spelling(value: str) -> str:
    """Returns the pattern of a value's digits and words: "2026-03" and "2025-12" are both "9-9"."""
    return re.sub(r"[^\W\d_]+(?: [^\W\d_]+)*", "a", re.sub(r"\d+", "9", value))


def _is_calendar_value(value: str) -> bool:
    """Says whether a value may be a date, a part of one or a flag, such as "11", "Nov" or "true"."""
    return bool(re.search(r"\d", value)) or any(word.startswith(value.lower()) for word in CALENDAR_WORDS)
