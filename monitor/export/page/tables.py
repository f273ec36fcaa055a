"""The order of the tables' rows, and the scales of the small bars in them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf

from monitor.experiments.results import Comparison
from monitor.export.page.focus import Period
from monitor.report.schema import AlertReport, ClassFigures, DriftReport, Figure, SegmentReport, Summary, VersionReport
from monitor.tasks.metric import Better


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    def place(self, value: float) -> float:
        """In percent of the bar."""
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(100 * min(max(share, 0), 1), 1)


@dataclass(frozen=True)
class SegmentRow:
    value: str
    summary: Summary
    alerting: bool


def scale_of(figures: Iterable[Figure]) -> Scale:
    """All the values, and room for a typical interval. A wider one runs off the bar."""
    defined = [figure for figure in figures if figure["value"] is not None]
    values = [figure["value"] or 0 for figure in defined] or [0]
    widths = sorted(
        each["high"] - each["low"] for each in defined if each["low"] is not None and each["high"] is not None
    )
    margin = max(0.6 * widths[len(widths) // 2] if widths else 0, 0.05 * (max(values) - min(values)))
    return Scale(min(values) - margin, max(values) + margin)


def scale_about_zero(found: Comparison) -> Scale:
    reach = 1.1 * max(abs(each or 0) for each in (found["low"], found["high"], found["difference"]))
    return Scale(-reach, reach)


def segment_rows(
    field: str,
    segments: Mapping[str, SegmentReport],
    period: Period,
    metric: str | None,
    better: Better | None,
    firing: Iterable[AlertReport],
) -> list[SegmentRow]:
    """Those with an alert, and then the worst. They go by the kind end of the interval, so that a handful of unlucky
    cases does not lead. Without a metric, the largest come first."""
    alerting = {(alert["segment"] or {}).get(field) for alert in firing}
    rows = [SegmentRow(value, _part(found, period), value in alerting) for value, found in segments.items()]

    def order(row: SegmentRow) -> tuple[bool, float, int]:
        figure = row.summary["metrics"][metric] if metric and better else None
        bound = figure and (figure["high"] if better == "higher" else figure["low"])
        at_best = inf if bound is None else bound if better == "higher" else -bound
        return not row.alerting, at_best, -row.summary["predictions"]

    return sorted((row for row in rows if row.summary["predictions"] or row.alerting), key=order)


def _part(found: SegmentReport, period: Period) -> Summary:
    if period.window is None:
        return (found["mature"] if period.part == "mature" else None) or found["total"]
    return (found["windows"] if period.part == "windows" else found["provisional"])[period.window]


def class_rows(by_class: Mapping[str, ClassFigures]) -> list[tuple[str, ClassFigures]]:
    """The lowest F1 first."""
    return sorted(by_class.items(), key=lambda each: (each[1]["metrics"]["f1"]["value"] or 0, -each[1]["actual"]))


def drift_rows(found: VersionReport) -> list[tuple[str, DriftReport]]:
    """The furthest towards its limit first, and last what is not compared."""
    own = {"(prediction)": found["prediction_drift"], "(label)": found["label_drift"]}
    rows = [*found["drift"].items(), *((name, each) for name, each in own.items() if each)]
    return sorted(rows, key=lambda row: (row[1]["distance"] is None, -of_limit(row[1])))


def of_limit(found: DriftReport) -> float:
    return (found["distance"] or 0) / (found["limit"] or inf)
