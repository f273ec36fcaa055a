"""Reports each version's nowcast: what the metrics of its last week will be once their labels have come."""

from dataclasses import replace

import numpy as np

from monitor.aggregates.units import UNIT_SUMS
from monitor.baseline.equal_age import AgeReference, Cohorts, dispersion
from monitor.baseline.nowcast import Nowcast, Projector, YoungWindow
from monitor.baseline.young_units import young_design_effects
from monitor.core.times import MIN_TIME, MINUTE, ceil, floor, format_duration, iso
from monitor.report.schema import NowcastFigure, NowcastWindow
from monitor.tasks.binary import PREDICTIONS
from monitor.windows.blocked_labels import is_knowable, knowable_metrics, sides_with_gaps, standing_in
from monitor.windows.corrections import is_weighted_by_score
from monitor.windows.label_ages import AgeCells, window_totals
from monitor.windows.view import ModelView

_PROXIES_OF = "recall", "precision", "specificity"
"""Repeated units widen the positives by the larger design effect of the first two, and the negatives by the third."""


def nowcast_windows(view: ModelView, not_before: int = MIN_TIME) -> dict[int, dict[str, NowcastWindow]]:
    """Returns the nowcasts by version and window. There are none unless labels are slow and some days are mature.

    Days before `not_before` have lost labels, and are no reference.
    """
    ages, mature_until, week = view.label_ages, view.mature_until, view.timing.week
    if not ages or mature_until is None or not ages.are_slow(view.now, mature_until):
        return {}
    if view.now - mature_until < view.timing.day:
        return {}  # Nearly all of the week is mature.
    # Ages are read at the end of the minute, so that an idle model's nowcast need not follow every second.
    view = replace(view, clock=max(view.clock, min(ceil(view.clock, MINUTE), view.now)))
    days = ages.read(min(view.clock, view.now), not_before)
    if not (days.starts + days.day <= mature_until).any():
        return {}
    table = days.table()
    is_mature = table.starts + table.day <= mature_until
    reference = AgeReference.fit(table, is_mature, view.clock, mature_until)
    if not reference.is_complete:
        return {}
    fills_each_bin = is_weighted_by_score(view)
    absent_is_negative = view.settings.labels.absent == "negative"
    projector = Projector(view.task, reference, absent_is_negative, table.displaced, fills_each_bin)
    knowable, usual_dispersion = knowable_metrics(view, table), dispersion(table, is_mature)

    start = int(view.buckets.rounded(np.array([view.now - week]))[0])
    nowcasts: dict[int, dict[str, NowcastWindow]] = {}
    cells = view.buckets.sliding_sum("nowcast", start, view.now)
    has_units = cells.holds(UNIT_SUMS).any()
    for version, totals in window_totals(cells).items():
        if not (cohorts := _cohorts(view, days, version, start, float(totals.predictions.weight.sum()))):
            continue
        blocked = totals.predictions.weight, totals.labellable, table.is_blocked
        effects = young_design_effects(view, version, start, view.now, _PROXIES_OF) if has_units else {}
        of_negatives, of_positives = effects.pop("specificity", 1), max([usual_dispersion, *effects.values()])
        labels = standing_in(totals.labels, *blocked)
        window = YoungWindow(cohorts, totals.predictions, labels, of_positives, of_negatives)
        metrics = {name: each for name, each in knowable.items() if is_knowable(each, sides_with_gaps(*blocked))}
        if figures := {name: _figure(each) for name, each in projector.nowcasts(window, metrics).items()}:
            nowcasts[version] = {format_duration(week): {"start": iso(start), "end": iso(view.now), "metrics": figures}}
    return nowcasts


def _cohorts(view: ModelView, days: AgeCells, version: int, start: int, total: float) -> Cohorts | None:
    """Returns the ages of a version's predictions since `start`, whose weights add up to `total`."""
    cells = days.cells.between(floor(start, days.day), days.end)
    own = cells.where(cells.holds(PREDICTIONS) & (cells.versions == version))
    if not len(own):
        return None
    # Whatever the later days do not hold is in the part of the first day that lies within the window.
    traffic = own.cases.weight.copy()
    traffic[0] = max(total - traffic[1:].sum(), 0)
    ends = np.minimum(own.starts + days.day, min(view.clock, view.now))
    return Cohorts.of_days(np.maximum(own.starts, start), ends, traffic, view.clock)


def _figure(nowcast: Nowcast) -> NowcastFigure:
    return {"value": None if np.isnan(nowcast.value) else nowcast.value, "low": nowcast.low, "high": nowcast.high}
