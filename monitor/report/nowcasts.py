"""Reports each version's nowcast: what the metrics of its last week will be once their labels have come."""

from dataclasses import replace

import numpy as np

from monitor.aggregates.units import UNIT_SUMS
from monitor.baseline.equal_age import AgeReference, Cohorts, dispersion
from monitor.baseline.nowcast import Projector, YoungWindow
from monitor.baseline.young_units import young_design_effects
from monitor.core.times import MIN_TIME, format_duration, iso
from monitor.report.schema import NowcastWindow
from monitor.tasks.binary import PREDICTIONS
from monitor.windows.label_ages import window_totals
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
    end = min(view.clock, view.now)
    days = ages.read(end, not_before)
    if not (days.starts + days.day <= mature_until).any():
        return {}
    table = days.table()
    is_mature = table.starts + table.day <= mature_until
    reference = AgeReference.fit(table, is_mature, view.clock, mature_until)
    if not reference.is_complete:
        return {}
    absent_is_negative = view.settings.labels.absent == "negative"
    projector = Projector(view.task, reference, absent_is_negative, table.displaced, dispersion(table, is_mature))

    start = int(view.buckets.rounded(np.array([view.now - week]))[0])
    counted = days.cells.where(days.cells.holds(PREDICTIONS) & (days.cells.starts + days.day > start))
    nowcasts: dict[int, dict[str, NowcastWindow]] = {}
    cells = view.buckets.sliding_sum("nowcast", start, view.now)
    has_units = cells.holds(UNIT_SUMS).any()
    for version, (predictions, labels) in window_totals(cells).items():
        own = counted.where(counted.versions == version)
        if not len(own):
            continue
        # Whatever the later days do not hold is in the part of the first day that lies within the window.
        traffic = own.cases.weight.copy()
        traffic[0] = max(predictions.weight.sum() - traffic[1:].sum(), 0)
        cohorts = Cohorts.of_days(
            np.maximum(own.starts, start), np.minimum(own.starts + days.day, end), traffic, view.clock
        )
        effects = young_design_effects(view, version, start, view.now, _PROXIES_OF) if has_units else {}
        of_negatives = effects.pop("specificity", 1)
        widened = replace(
            projector, dispersion=max([projector.dispersion, *effects.values()]), negatives_design_effect=of_negatives
        )
        if projected := widened.nowcasts(YoungWindow(cohorts, predictions, labels), view.metrics):
            nowcasts[version] = {
                format_duration(week): {
                    "start": iso(start),
                    "end": iso(view.now),
                    "metrics": {
                        name: {
                            "value": None if np.isnan(each.value) else each.value,
                            "low": each.low,
                            "high": each.high,
                        }
                        for name, each in projected.items()
                    },
                }
            }
    return nowcasts
