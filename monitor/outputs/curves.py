"""A window's curves, thresholds and histograms as Prometheus series."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from monitor.outputs.cells import bin_range, step_name
from monitor.outputs.series import Family, Labels, Series
from monitor.report.details import COUNTS, TABLE_RATES
from monitor.report.schema import Details

CASES = Family("threshold_cases", "Labelled predictions that would be tp, fp, fn or tn at the threshold")
AT_THRESHOLD = {
    name: Family(f"threshold_{name}", f"The {name} if every score at or above the threshold were positive")
    for name in TABLE_RATES
}
ON_CURVE = {
    name: Family(f"curve_{name}", f"The {name.replace('_', ' ')} at a point of the ROC and precision-recall curves")
    for name in ("threshold", "precision", "recall", "false_positive_rate")
}
BEST = Family("best_threshold", "The threshold that does best for the goal")
BEST_VALUE = Family("best_threshold_value", "The F1, F-beta or cost per prediction at that threshold")
MEAN_SCORE = Family("calibration_mean_score", "The mean score in a tenth of the score's range")
POSITIVE_RATE = Family("calibration_positive_rate", "The share of positive labels in a tenth of the score's range")
CALIBRATION_CASES = Family("calibration_cases", "Labelled predictions in a tenth of the score's range")
DISTRIBUTION = Family("distribution", "Labelled predictions in one bin of a histogram of scores or errors")


def curve_series(found: Details, labels: Labels) -> Iterator[Series]:
    """A curve's points are numbered. Their thresholds move with the data, and as labels would make ever new series."""
    steps: Sequence[Mapping[str, Any]] = found.get("thresholds", [])
    curve: Sequence[Mapping[str, Any]] = found.get("curve", [])
    for row in steps:
        at = labels | {"threshold": step_name(row["threshold"])}
        yield from (Series(CASES, at | {"outcome": name}, row[name]) for name in COUNTS)
        yield from (Series(family, at, row[name]) for name, family in AT_THRESHOLD.items())
    for point, row in enumerate(curve):
        yield from (Series(family, labels | {"point": f"{point:02}"}, row[name]) for name, family in ON_CURVE.items())
    for goal, best in found.get("best_thresholds", {}).items():
        yield Series(BEST, labels | {"goal": goal}, best["threshold"])
        yield Series(BEST_VALUE, labels | {"goal": goal}, best["value"])
    for tenth in found.get("calibration", []):
        at = labels | {"start": f"{tenth['start']:.1f}"}
        yield Series(MEAN_SCORE, at, tenth["mean_score"])
        yield Series(POSITIVE_RATE, at, tenth["positive_rate"]["value"])
        yield Series(CALIBRATION_CASES, at, tenth["positive_rate"]["n"])
    for name, bins in found.get("histograms", {}).items():
        for place, each in enumerate(bins):
            at = labels | {"of": name, "bin": f"{place:02}", "range": bin_range(each)}
            yield Series(DISTRIBUTION, at, each["count"])
