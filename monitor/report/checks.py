"""Writes the report's sections on the automatic checks: baselines, watched metrics, estimates and drift.

The figures come from the check runner as a `CheckFigures`. This module only arranges them by version, and adds familiar
distances, such as PSI, which no alert uses.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from monitor.aggregates.statistics import Stat
from monitor.baseline.counts import count_features
from monitor.baseline.period import Baseline
from monitor.baseline.placement import INPUTS, OUTCOMES, Baselines
from monitor.checks import embeddings
from monitor.checks.baseline_distance import TOLERATED_UNTIL_SD_KNOWN, DriftResult
from monitor.checks.comparison import MetricComparison
from monitor.checks.runner import CheckFigures
from monitor.core.arrays import Floats, ratio
from monitor.core.times import iso
from monitor.engine.pipeline import ModelPipeline
from monitor.join.binning import Binning
from monitor.join.embeddings import MIN_VECTORS
from monitor.join.features import FIRST_BIN, MISSING_BIN, OTHER_BIN, Feature
from monitor.report.schema import (
    BaselineReport,
    DriftReport,
    EstimatedWindow,
    ModelReport,
    VersionChecks,
    WatchedMetric,
)
from monitor.report.serialize import json_floats
from monitor.report.summaries import Summarizer
from monitor.stats import distances
from monitor.windows.view import ModelView, Window

_NOT_COMPARED: DriftReport = {
    "drifted": False,
    "distance": None,
    "limit": None,
    "psi": None,
    "jensen_shannon": None,
    "ks": None,
    "wasserstein": None,
    "missing_rate": None,
    "baseline_missing_rate": None,
    "unseen_rate": None,
    "window": None,
    "n": 0,
    "bins": [],
}

_NO_DISTANCE: Any = dict.fromkeys(("distance", "limit", "psi", "jensen_shannon"))


class CheckedVersions:
    """Arranges one model's check figures by version. `binning` has the samples of features that have no bins yet."""

    def __init__(self, view: ModelView, checks: CheckFigures, binning: Binning, summarize: Summarizer) -> None:
        self._view = view
        self._checks = checks
        self._binning = binning
        self._input_drift, self._label_drift = _by_version(checks.input_drift), _by_version(checks.label_drift)
        self._recent = count_features(view.window(max(view.timing.windows.values()), "provisional").stats.stored)
        self._watched = _watched_metrics(view, checks.drops)
        self._estimated = _estimated_windows(view, checks.estimated, summarize)

    def report(self, version: int) -> VersionChecks:
        view, checks = self._view, self._checks
        return {
            "watched": self._watched.get(version, {}),
            "held": version in checks.inhibited_versions,
            "estimated": self._estimated.get(version, {}),
            "drift": {name: self._feature_drift(version, name) for name in view.settings.features},
            # Field 0 is the prediction in the input drift, and the label in the label drift.
            "prediction_drift": _drift_report(self._input_drift[version], 0),
            "label_drift": _drift_report(self._label_drift[version], 0),
        }

    def _feature_drift(self, version: int, name: str) -> DriftReport:
        """Reports a feature's drift. An embedding has that of the field that is furthest against its limit."""
        features, (code, *components) = self._view.codebook.features, self._view.codebook.codes_of(name)
        own = _drift_report(self._input_drift[version], code) or self._not_compared(version, code)
        if not components:
            return own | _NO_DISTANCE if _is_unreadable(features[code], own) else own
        compared = {features[at].component: _drift_report(self._input_drift[version], at) for at in components}
        reports = {component: report for component, report in compared.items() if report}
        if not reports:
            # Usable vectors that cannot be compared must not read as unchanged.
            return own if own["drifted"] else own | _NO_DISTANCE
        component = max(reports, key=lambda each: _urgency(reports[each]))
        if _urgency(own) > _urgency(reports[component]):
            return own
        return reports[component] | {
            "component": component,
            "missing_rate": own["missing_rate"],
            "baseline_missing_rate": own["baseline_missing_rate"],
            "unseen_rate": own["unseen_rate"],
        }

    def _not_compared(self, version: int, feature: int) -> DriftReport:
        """Reports a feature that has no baseline to compare with. Only its missing rate is known."""
        recent = self._recent.of_version(version)
        counts = recent.counts * (recent.fields == feature)
        (rate,) = json_floats(ratio(counts[recent.bins == MISSING_BIN].sum(), counts.sum(keepdims=True)))
        if rate is None:
            rate = self._binning.sampled_missing_rate(feature, version)
        return {**_NOT_COMPARED, "missing_rate": rate}


def baseline_reports(model: ModelPipeline) -> dict[str, BaselineReport]:
    """Reports the period of each of a model's baselines, and how much of it is learned."""
    baselines = model.aggregator.baselines
    reports = {INPUTS: _baseline_report(baselines, baselines.inputs)}
    if model.settings.expects_outcomes:
        reports[OUTCOMES] = _baseline_report(baselines, baselines.outcomes)
    return reports


def baseline_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Yields a note for each version whose alerts are inhibited, and for each feature whose drift cannot be seen."""
    versions = model["versions"]
    for name, version in versions.items():
        if version["held"] and version["mature"]:
            yield f"the metric alerts of version {name} are on hold, since its mature windows lack labels."
    compared = [version for version in versions.values() if version["prediction_drift"]]
    for name in view.settings.features:
        feature = view.codebook.features[view.codebook.feature_codes[name]]
        drifts = [version["drift"][name] for version in versions.values()]
        if {drift["missing_rate"] for drift in drifts} - {None} == {1}:
            remedy = "If the events use another name for it, map that name in `fields`."
            if view.settings.predictions.is_from_platform and not view.settings.predictions.columns:
                remedy += " If the inputs are sent without names, list their names in `predictions.columns`."
            yield f"no recent prediction has the feature {name}. {remedy}"
        elif any(_is_unreadable(feature, drift) for drift in drifts):
            yield (
                f"no value of the feature {name} can be read as {feature.kind}, so its drift is unknown. "
                "If its values are lists of numbers, give it the kind `embedding`."
            )
        elif feature.kind == "embedding" and not feature.projections:
            if compared:
                yield (
                    f"the embedding {name} has no directions (principal components) yet, so its drift is not checked. "
                    f"They are fitted after the first seventh of the baseline period, once {MIN_VECTORS} usable "
                    "vectors of one length have come."
                )
        elif feature.kind == "embedding" and embeddings.has_outgrown(view, name):
            yield (
                f"many vectors of the embedding {name} do not suit its directions (principal components), so further "
                "drift would not be detected. To fit the directions again, run `baseline reset` without `--from` and "
                "`--to`."
            )
        elif feature.kind != "embedding" and any(_has_outgrown_bins(feature, drift) for drift in drifts):
            yield (
                f"many values of the feature {name} are beyond its bins, so further drift would not be detected. If "
                "the new values are correct, run `baseline reset` without `--from` and `--to` to fit the bins again."
            )
        elif compared and all(version["drift"][name]["distance"] is None for version in compared):
            yield (
                f"the baseline lacks the feature {name}, so its drift is not checked. To add the feature to the "
                "baseline, run `baseline reset`."
            )


def _urgency(drift: DriftReport) -> tuple[bool, float]:
    """Orders the fields of an embedding. One that has no limit yet counts as having a young baseline's."""
    return drift["drifted"], (drift["distance"] or 0) / (drift["limit"] or TOLERATED_UNTIL_SD_KNOWN)


def _is_unreadable(feature: Feature, drift: DriftReport) -> bool:
    """Says whether a scalar feature has had values, and none that could be read, as when each is a list."""
    if feature.kind == "embedding" or feature.categories or drift["drifted"]:
        return False
    return max((entry["bin"] for entry in drift["bins"]), default=0) == OTHER_BIN


def _has_outgrown_bins(feature: Feature, drift: DriftReport) -> bool:
    shares = {entry["bin"]: entry["share"] for entry in drift["bins"]}
    return feature.has_outgrown(np.array([shares.get(at, 0) for at in range(feature.width)]))


def _baseline_report(baselines: Baselines, baseline: Baseline | None) -> BaselineReport:
    report: BaselineReport = {
        "state": "learning",
        "source": "reset" if baselines.state.was_reset else "first days",
        "progress": 0.0,
        "start": None,
        "end": None,
        "predictions": 0,
    }
    if baselines.uses_reference:
        cases = baseline.whole()[1].overall().select(Stat.PREDICTIONS).count.max(initial=0) if baseline else 0
        report.update({"state": "complete", "source": "reference", "progress": 1.0, "predictions": int(cases)})
    elif baseline:
        period = baseline.period
        report["state"] = "complete" if baseline.is_complete else "growing" if baseline.is_usable else "learning"
        report["progress"] = (baseline.until - period.start) / period.length
        report["predictions"] = int(baseline.total(Stat.PREDICTIONS))
        report["start"], report["end"] = iso(period.start), iso(period.end)
    return report


def _watched_metrics(
    view: ModelView, comparisons: Mapping[str, MetricComparison]
) -> dict[int, dict[str, dict[str, WatchedMetric]]]:
    """Returns each watched metric's baseline, tolerance and detectable drop, by version, window and metric.

    The week that the check adds to the configured windows is listed only if some metric is judged in no other window.
    """
    watched: dict[int, dict[str, dict[str, WatchedMetric]]] = {}
    for window_name, comparison in comparisons.items():
        expected, tolerance = np.where(
            comparison.expected_cases > 0, [comparison.expected, comparison.tolerance], np.nan
        )
        columns = expected, tolerance, comparison.detectable_drop()
        for group, version in enumerate(comparison.observed.versions.tolist()):
            rows = zip(comparison.metrics, *(json_floats(column[:, group]) for column in columns), strict=True)
            watched.setdefault(version, {})[window_name] = {
                metric.name: {"baseline": baseline, "tolerance": tolerated, "detectable_drop": drop}
                for metric, baseline, tolerated, drop in rows
                if not metric.compares_groups
            }
    unknown: WatchedMetric = {"baseline": None, "tolerance": None, "detectable_drop": None}
    for version, by_window in watched.items():
        configured = {
            name: by_window.get(name) or dict.fromkeys(_watched(view), unknown) for name in view.timing.windows
        }
        watched[version] = configured | by_window if _undetectable(view, configured) else configured
    return watched


def _watched(view: ModelView) -> list[str]:
    """Returns the watched metrics that all traffic has."""
    return [name for name in view.settings.watched if name not in view.task.ratio_metrics]


def _undetectable(view: ModelView, watched: Mapping[str, Mapping[str, WatchedMetric]]) -> list[str]:
    """Returns the watched metrics in which no window could detect a drop."""
    return [
        name
        for name in _watched(view)
        if all(by_metric[name]["detectable_drop"] is None for by_metric in watched.values())
    ]


def drop_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Yields a note for each serving version with labels, if a drop in some metric could raise no alert."""
    if "MetricDrop" in view.settings.checks.disable or not view.settings.watched:
        return
    if model["baseline"]["outcomes"]["state"] != "complete" or view.mature_until is None:
        return
    longest, end = [*view.timing.judged_windows][-1], view.end("mature")
    codes = {entry.text: code for code, entry in view.codebook.versions.items() if code not in view.retired}

    @cache
    def with_labels() -> set[int]:
        recent = view.stats_by_group(view.between(end - view.timing.judged_windows[longest], end))
        return set(recent.versions[recent.labelled != 0].tolist())

    for name, version in model["versions"].items():
        known = (version["mature"] or version["total"])["metrics"]
        blind = [metric for metric in _undetectable(view, version["watched"]) if "reason" not in known[metric]]
        if name in codes and blind and codes[name] in with_labels():
            yield (
                f"MetricDrop cannot fire for {', '.join(blind)} of version {name}: no window up to {longest} has "
                "enough labelled cases and a stable history to compare them with. Adding a longer window to "
                "`windows` may help."
            )


def _estimated_windows(
    view: ModelView, windows: Mapping[str, Window], summarize: Summarizer
) -> dict[int, dict[str, EstimatedWindow]]:
    """Returns the metrics that are estimated without labels, by version and window."""
    estimated: dict[int, dict[str, EstimatedWindow]] = {}
    for window_name, window in windows.items():
        columns = summarize.estimates(view, window.stats)
        for group, version in enumerate(window.stats.versions.tolist()):
            estimated.setdefault(version, {})[window_name] = {
                "start": iso(window.start),
                "end": iso(window.end),
                "predictions": round(window.stats.labelled[group]),
                "metrics": {metric: column[group] for metric, column in columns.items()},
            }
    return estimated


def _by_version(by_window: Mapping[str, list[DriftResult]]) -> defaultdict[int, dict[str, DriftResult]]:
    by_version = defaultdict[int, dict[str, DriftResult]](dict)
    for window_name, results in by_window.items():
        for result in results:
            by_version[result.version][window_name] = result
    return by_version


def _drift_report(by_window: Mapping[str, DriftResult], field: int) -> DriftReport | None:
    """Reports the drift of one feature, or of the prediction or the label. Returns None if no window compares it.

    If the field has drifted, the window is the one in which it is furthest past its limit. Otherwise it is the first
    window that compares the field, which is the longest.
    """
    compared = [(name, result) for name, result in by_window.items() if np.isfinite(result.distance[field])]
    if not compared:
        return None
    window_name, result = max(compared, key=lambda pair: np.fmax(pair[1].distance[field] / pair[1].limit[field], 1))
    feature, (observed, expected) = result.fields[field], result.shares(field)
    distance, limit = json_floats(np.array([result.distance[field], result.limit[field]]))
    ks, wasserstein = _numeric_distances(observed, expected, feature)
    return {
        "drifted": bool(result.distance[field] > result.limit[field]),
        "distance": distance,
        "limit": limit,
        "psi": distances.psi(observed, expected),
        "jensen_shannon": distances.jensen_shannon(observed, expected),
        "ks": ks,
        "wasserstein": wasserstein,
        "missing_rate": float(observed[MISSING_BIN]),
        "baseline_missing_rate": float(expected[MISSING_BIN]),
        "unseen_rate": result.unseen_rate(field),
        "window": window_name,
        "n": int(result.cases[field]),
        "bins": [
            {"bin": at, "name": feature.describe(at), "share": float(observed[at]), "baseline": float(expected[at])}
            for at in np.flatnonzero(observed + expected).tolist()
        ],
    }


def _numeric_distances(observed: Floats, expected: Floats, feature: Feature) -> tuple[float | None, float | None]:
    """Returns the Kolmogorov-Smirnov and Wasserstein distances, over the values that are numbers."""
    p, q = observed[FIRST_BIN:], expected[FIRST_BIN:]
    if feature.kind != "numeric" or not p.any() or not q.any():
        return None, None
    p, q = p / p.sum(), q / q.sum()
    return distances.kolmogorov_smirnov(p, q), distances.wasserstein(p, q, np.array(feature.centres))
