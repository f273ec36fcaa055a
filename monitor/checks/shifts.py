"""The rule for sudden drift: a field is further from its recent past than its own ups and downs explain.

A window fires if its distance D from its recent past is both of these:

- Beyond what sampling would give at a true distance of the tolerance plus the field's allowance (wander.py).
- Worth someone's time. For a feature, a score or a number, that is a shift of about 0.3 standard deviations. For the
  classes served and the labels' classes it is relative: a share has grown or shrunk by a factor of over 1.3.
"""

from collections.abc import Callable, Collection

import numpy as np

from monitor.baseline.bin_history import UNITS_PER_DAY
from monitor.baseline.past import Past, RecentPast
from monitor.baseline.period import SEARCHED_DAYS
from monitor.baseline.wander import Distances, usual_wander
from monitor.checks.baseline_distance import (
    DRIFT_RECOVERY_SHARE,
    TOLERATED_DISTANCE,
    TOLERATED_IN_UNSEEN_SEASON,
    false_drift_chance,
)
from monitor.checks.embeddings import describe_any_shift
from monitor.checks.readings import Reading, Sample, Symptom
from monitor.config.sections import Checks
from monitor.core.arrays import Bools, Floats
from monitor.core.times import ceil, floor
from monitor.join.features import FIRST_BIN, MISSING_BIN, OUTPUT
from monitor.stats import distances

WORTHWHILE_SHIFT = 0.3
WORTHWHILE_RESIDUAL_SHIFT = 0.15
"""An embedding's residual is about this far off once a fifth of its vectors have moved by 0.8 standard deviations.

A new topic moves only its own vectors, and the rest dilute it.
"""
UNSURE_DAYS = 2
"""A field that has been steady for only n days may yet wander, so its shift must be 1 + 2 / n times as large."""
TOLERATED_CLASS_CHANGE = 0.3
HOLDING_CHANCE = 0.02
"""A firing alert goes on while sampling would give its distance with less than this chance."""
MIXED_SHARE, MIN_MIXED_UNITS = 0.05, 3
"""Values are side by side if, in three units of a window, 5% of the cases are outside the unit's commonest bin."""
BURST_RATIO = 1.5
"""A window with this many times the cases of the day before has had rows added. A stuck feature only changes rows."""


def read_shifts(
    sample: Sample,
    checks: Checks,
    watched: Bools,
    firing: Collection[int],
    tests: int,
    design_effects: Callable[[], Floats],
) -> list[Reading]:
    """Returns a reading for each `watched` field that fires, and for each of the `firing` that can be judged.

    `design_effects` returns, by field, how much repeated units multiply the variance of a change.
    """
    past, history, length = sample.past, sample.past.history, sample.end - sample.start
    scale = np.where(history.distributions.is_class, 0, checks.tolerance_factor)
    tolerance = TOLERATED_DISTANCE * scale
    worthwhile = np.where(history.distributions.is_residual, WORTHWHILE_RESIDUAL_SHIFT, WORTHWHILE_SHIFT) * scale
    class_factor = 1 + TOLERATED_CLASS_CHANGE * checks.tolerance_factor
    is_firing = np.zeros(len(watched), bool)
    is_firing[list(firing)] = True

    # 1. Measure. Most windows end here, without the cost of the allowance.
    expected, at_least = _expected(sample)
    measured = Distances.between(history, sample.counts, expected, class_factor)
    is_candidate = (measured.unexplained() > np.maximum(tolerance, at_least)) & (measured.distance > worthwhile)
    stand_in = _stand_in(sample) if history.baseline.is_reference or np.isnan(measured.size[watched]).all() else None
    if stand_in is None and not (watched & (is_candidate | is_firing)).any():
        return []

    # 2. Find what is tolerated. Where the past is too short to tell, the baseline may stand in for it.
    usual, is_young = usual_wander(past, length, sample.start), np.zeros(len(watched), bool)
    tolerated = np.maximum(tolerance + usual.allowance, np.maximum(at_least, _movement_in_a_unit(sample)))
    if stand_in is not None and (lacks_past := np.isnan(tolerated + measured.size)).any():
        is_young = lacks_past & ~_has_persisted(past)
        expected = np.where(history.layout.per_bin(is_young), history.baseline_counts(past.version), expected)
        measured = Distances.between(history, sample.counts, expected, class_factor)
        tolerated = np.where(is_young, np.maximum(tolerance, stand_in), tolerated)
    worthwhile = np.where(is_young, worthwhile, worthwhile * (1 + UNSURE_DAYS / np.maximum(usual.days, 1)))
    fields = np.flatnonzero(watched & np.isfinite(measured.size + tolerated) & (is_firing | is_young | is_candidate))

    # 3. Turn that into limits, for firing and for holding.
    distance, freedom, size = measured.distance[fields], measured.freedom[fields], measured.size[fields]
    size = size / np.maximum(usual.overdispersion, design_effects()[fields])
    tolerated, worthwhile = tolerated[fields], worthwhile[fields]
    # A long window gets fewer separate looks. Classes are given that slack, since a rare one has few cases to show.
    chance = false_drift_chance(checks, tests) * np.where(
        scale[fields], 1, min(max(length // history.unit, 1), UNITS_PER_DAY)
    )
    limit = distances.limit(chance, freedom, size, tolerated)
    limit = np.maximum(limit, np.sqrt(worthwhile**2 + freedom / size))
    holding = distances.limit(HOLDING_CHANCE, freedom, size, DRIFT_RECOVERY_SHARE * tolerated)
    holding = np.maximum(holding, np.sqrt((DRIFT_RECOVERY_SHARE * worthwhile) ** 2 + freedom / size))
    true_size, true_holding = np.sqrt(np.maximum(np.array([distance, holding]) ** 2 - freedom / size, 0))

    readings = []
    for at, field in enumerate(fields.tolist()):
        fires = bool(distance[at] > limit[at]) and (is_young[field] or not _follows_the_calendar(sample, field))
        window = field, sample.start, sample.end, float(sample.cases[field])
        if fires or (is_firing[field] and distance[at] > holding[at]):
            symptom = _describe(
                sample, expected, field, f"The distance is {distance[at]:.3g} and its limit {limit[at]:.3g}."
            )
            wait = 0 if is_young[field] or is_firing[field] else _wait_for_fault(sample, expected, field, true_size[at])
            readings.append(Reading(*window, symptom, bool(fires), float(true_size[at]), wait=wait))
        elif is_firing[field]:
            readings.append(Reading(*window, detectable=float(true_holding[at] + 2 / np.sqrt(size[at]))))
    return readings


def _expected(sample: Sample) -> tuple[Floats, Floats]:
    """Returns the counts of a window's recent past, and the distance that each field may move at the least.

    A live window lies between two windows that end at edges, and is expected to be a blend of their pasts.
    """
    past, length = sample.past, sample.end - sample.start
    if not sample.is_live:
        recent = past.recent(np.array([sample.end]), length)
        return recent.counts[0], np.where(recent.is_same_kind[0], 0, TOLERATED_IN_UNSEEN_SEASON)
    later, recent = _neighbours(sample)
    is_same_kind = recent.is_same_kind[1] & recent.is_same_kind[2]
    return (1 - later) * recent.counts[1] + later * recent.counts[2], np.where(
        is_same_kind, 0, TOLERATED_IN_UNSEEN_SEASON
    )


def _neighbours(sample: Sample) -> tuple[float, RecentPast]:
    """Returns the pasts of four windows in a row, and how far the sample lies from the second towards the third."""
    past, unit, length = sample.past, sample.past.history.unit, sample.end - sample.start
    end = (sample.start + sample.end + ceil(length, unit)) // 2
    ends = floor(end, unit) + unit * np.arange(-1, 3)
    recent = past.remember(("neighbours", length), end // unit, lambda: past.recent(ends, ceil(length, unit)))
    return end % unit / unit, recent


def _movement_in_a_unit(sample: Sample) -> Floats:
    """Returns how far each field usually moves from one unit to the next, at the window's time of day.

    That much is always tolerated, since summer time moves the daily cycle by an hour.
    """
    history = sample.past.history
    if sample.end - sample.start >= history.day or not (history.is_seasonal or sample.is_live):
        return np.zeros(len(sample.cases))
    counts = _neighbours(sample)[1].counts
    movement: Floats = np.fmax.reduce(Distances.between(history, counts[1:], counts[:-1]).distance, initial=0)
    return movement


def _stand_in(sample: Sample) -> float | None:
    """Returns the least distance to tolerate from the baseline, if that may stand in for a missing recent past.

    A reference always may. The frozen baseline may after a month without traffic, as for a monthly batch.
    """
    history = sample.past.history
    if history.baseline.is_reference:
        return 0
    lately = history.counts(sample.past.version, sample.start - SEARCHED_DAYS * history.day, sample.start)
    is_after_pause = sample.end - sample.start >= history.day and not lately.any()
    return TOLERATED_IN_UNSEEN_SEASON if is_after_pause and history.baseline.is_complete_before(sample.start) else None


def _has_persisted(past: Past) -> Bools:
    gaps = (past.latest_gap(field) for field in range(len(past.history.distributions.fields)))
    return np.array([bool(gap and gap.persisted) for gap in gaps])


def _follows_the_calendar(sample: Sample, field: int) -> bool:
    """Says whether a feature has one value on most days, and still has only one at a time. A new month is no drift."""
    past, history = sample.past, sample.past.history
    if (feature := history.distributions.fields[field]).name == OUTPUT or feature.is_of_embedding:
        return False
    if not past.is_constant_by_day(field, past.settled(sample.start)):
        return False
    ends = np.arange(floor(sample.end, history.unit), sample.start, -history.unit)
    counts = history.counts(past.version, ends - history.unit, ends, history.layout.bins(field))
    return int((counts.max(axis=1) < (1 - MIXED_SHARE) * counts.sum(axis=1)).sum()) < MIN_MIXED_UNITS


def _wait_for_fault(sample: Sample, expected: Floats, field: int, distance: float) -> int:
    """Returns how long a shift must last to be drift, if it may be the start of a broken feature. Otherwise 0.

    A window that has only begun to fill with missing, unseen or stuck values is unchanged in all its other bins.
    """
    history, length = sample.past.history, sample.end - sample.start
    if (feature := history.distributions.fields[field]).name == OUTPUT:
        return 0
    if feature.component:
        # Another encoder moves every component, and FeatureBroken needs half a window to show that. Only a live window
        # waits: by the time that another one moves, the shift could be among the field's own ups and downs.
        return min(length, history.unit) // 2 if sample.is_live else 0

    def is_explained_by(bins: Bools) -> bool:
        rest = Distances.between(history, sample.counts * ~bins, expected * ~bins)
        return not rest.distance[field] ** 2 - rest.freedom[field] / rest.size[field] > (distance / 2) ** 2

    is_odd = (expected == 0) | (history.bins < FIRST_BIN)
    if is_explained_by(is_odd):
        # New categories count as broken only if they are most of the values, and then half a window shows that.
        is_new_category = feature.kind == "categorical" and not is_explained_by(history.bins == MISSING_BIN)
        return min(length // 2 if is_new_category else length, history.day)
    columns = history.layout.bins(field)
    day_before = history.counts(sample.past.version, sample.start - history.day, sample.end - history.day, columns)
    if length > 2 * history.unit and sample.cases[field] > BURST_RATIO * day_before.sum():
        return 0
    growth = history.layout.shares(sample.counts)[0] - history.layout.shares(expected)[0]
    is_odd[columns.start + growth[columns].argmax()] = True
    # A stuck feature shows only once it has filled a whole unit.
    return min(max(length, 2 * history.unit), history.day) if is_explained_by(is_odd) else 0


def _describe(sample: Sample, expected: Floats, field: int, detail: str) -> Symptom:
    history, columns = sample.past.history, sample.past.history.layout.bins(field)
    observed, usual = (counts[columns] / counts[columns].sum() for counts in (sample.counts, expected))
    return describe_any_shift(history.distributions.fields[field], history.bins[columns], observed, usual, detail)
