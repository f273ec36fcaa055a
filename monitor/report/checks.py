"""What the automatic checks see of each version now: baselines, estimates and drift.

How far a model's baselines have come.
"""

from collections.abc import Iterator

import numpy as np

from monitor.aggregates.statistics import Stat
from monitor.baseline.distributions import DriftResult
from monitor.baseline.period import Baseline
from monitor.baseline.placement import INPUTS, OUTCOMES, Baselines
from monitor.checks.drift import Drift, count_features
from monitor.core.arrays import Floats, ratio
from monitor.core.times import iso
from monitor.engine.pipeline import ModelPipeline
from monitor.join.features import FIRST_BIN, MISSING_BIN, Feature
from monitor.report.schema import (
    BaselineReport,
    DriftReport,
    EstimatedWindow,
    ModelReport,
    VersionChecks,
    WatchedMetric,
)
from monitor.report.serialize import figures, json_floats
from monitor.stats import distances
from monitor.windows.view import ModelView

_NOT_YET: DriftReport = {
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

_Shifts = list[tuple[str, DriftResult]]
"""With the window's name, the longest first."""


def baseline_reports(model: ModelPipeline) -> dict[str, BaselineReport]:
    baselines = model.watch.baselines
    found = {INPUTS: _report(baselines, baselines.inputs)}
    if model.settings.expects_outcomes:
        found[OUTCOMES] = _report(baselines, baselines.outcomes)
    return found


def baseline_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    for version, checked in model["versions"].items():
        if checked["held"]:
            yield f"the metric alerts of version {version} are held, since its mature windows lack labels."
    yield from _feature_notes(model, view)


def _feature_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    compared = [found for found in model["versions"].values() if found["prediction_drift"]]
    for name in view.settings.features:
        rates = {found["drift"][name]["missing_rate"] for found in model["versions"].values()} - {None}
        if rates == {1}:
            yield f"no recent prediction has the feature {name}. If it has another name there, say so in `fields`."
        elif any(_is_blunt(view, name, found["drift"][name]) for found in model["versions"].values()):
            yield (
                f"many values of the feature {name} are beyond its bins, so a further move would not show. "
                "`baseline reset` with no times fits them again."
            )
        elif compared and all(found["drift"][name]["distance"] is None for found in compared):
            yield f"the baseline lacks the feature {name}, so its drift is not checked. `baseline reset` takes it in."


def _is_blunt(view: ModelView, name: str, found: DriftReport) -> bool:
    feature = view.codebook.features[view.codebook.feature_codes[name]]
    shares = {each["bin"]: each["share"] for each in found["bins"]}
    return feature.has_outgrown(np.array([shares.get(at, 0) for at in range(feature.width)]))


def _report(baselines: Baselines, baseline: Baseline | None) -> BaselineReport:
    found: BaselineReport = {
        "state": "learning",
        "source": "reset" if baselines.state.was_reset else "first days",
        "progress": 0.0,
        "start": None,
        "end": None,
        "predictions": 0,
    }
    if baselines.uses_reference:
        cases = baseline.whole()[1].overall().select(Stat.PREDICTIONS).count.max(initial=0) if baseline else 0
        found.update({"state": "complete", "source": "reference", "progress": 1.0, "predictions": int(cases)})
    elif baseline:
        period = baseline.period
        found["state"] = "complete" if baseline.is_complete else "growing" if baseline.is_usable else "learning"
        found["progress"] = (baseline.until - period.start) / period.length
        found["predictions"] = int(baseline.total(Stat.PREDICTIONS))
        found["start"], found["end"] = iso(period.start), iso(period.end)
    return found


class CheckedVersions:
    def __init__(self, model: ModelPipeline, view: ModelView, timed: bool) -> None:
        self._model, self._view, watch = model, view, model.watch
        self._windows = view.timing.windows if timed else {}
        self._hold = watch.hold(view)
        run = watch.guard.run
        self._labels = run("label drift in the report", lambda: watch.label_drift(view))
        self._of_inputs = run("drift in the report", lambda: self._shifts(watch.drift(view))) or []
        self._of_labels = run("label shifts in the report", lambda: self._shifts(self._labels)) or []
        self._counted = count_features(view.window(max(view.timing.windows.values()), "provisional").sample.cells)
        self._watched = run("drops in the report", self._find_watched) or {}
        self._estimated = run("estimates in the report", self._find_estimated) or {}

    def of(self, version: int) -> VersionChecks:
        view, features = self._view, self._view.codebook.features
        codes = {name: view.codebook.feature_codes[name] for name in view.settings.features}
        shortest = view.window(view.timing.shortest, "mature")
        return {
            "watched": self._watched.get(version, {}),
            "held": bool(self._windows and self._hold.covers(shortest, np.array(version))),
            "estimated": self._estimated.get(version, {}),
            "drift": {
                name: _drifted(self._of_inputs, version, code, features[code]) or self._not_yet(version, code)
                for name, code in codes.items()
            },
            "prediction_drift": _drifted(self._of_inputs, version, 0, features[0]),
            "label_drift": _drifted(self._of_labels, version, 0, self._labels.features[0]) if self._labels else None,
        }

    def _shifts(self, drift: Drift | None) -> _Shifts:
        windows = reversed(self._view.timing.windows.items())
        return [(name, each) for name, length in windows for each in drift.measure(self._view, length)] if drift else []

    def _not_yet(self, version: int, code: int) -> DriftReport:
        counted = self._counted
        counts = counted.counts * ((counted.versions == version) & (counted.fields == code))
        (rate,) = json_floats(ratio(counts[counted.bins == MISSING_BIN].sum(), counts.sum(keepdims=True)))
        sampled = self._model.encoder.binning.sampled_missing_rate(code, version)
        return {**_NOT_YET, "missing_rate": sampled if rate is None else rate}

    def _find_watched(self) -> dict[int, dict[str, dict[str, WatchedMetric]]]:
        found: dict[int, dict[str, dict[str, WatchedMetric]]] = {}
        drops = self._model.watch.drops(self._view)
        for name, length in self._windows.items():
            if drops and (compared := drops.compare(self._view, length)):
                known = np.where(compared.usual_cases > 0, 1, np.nan)
                columns = compared.usual * known, compared.tolerance * known, compared.detectable()
                for group, version in enumerate(compared.now.versions.tolist()):
                    rows = zip(drops.metrics, *(json_floats(column[:, group]) for column in columns), strict=True)
                    found.setdefault(version, {})[name] = {
                        metric.name: {"baseline": usual, "tolerance": tolerance, "detectable_drop": drop}
                        for metric, usual, tolerance, drop in rows
                    }
        return found

    def _find_estimated(self) -> dict[int, dict[str, EstimatedWindow]]:
        found: dict[int, dict[str, EstimatedWindow]] = {}
        view, calibration = self._view, self._model.watch.calibration()
        if calibration is None:
            return found
        metrics = [metric for metric in view.metrics.values() if metric.estimable]
        for name, length in self._windows.items():
            window = view.window(length, "provisional")
            sample = view.sample(calibration(window.sample.cells))
            columns = {metric.name: figures(metric.estimate(sample)) for metric in metrics}
            for at, version in enumerate(sample.versions.tolist()):
                found.setdefault(version, {})[name] = {
                    "start": iso(window.start),
                    "end": iso(window.end),
                    "predictions": round(sample.labelled[at]),
                    "metrics": {metric: column[at] for metric, column in columns.items()},
                }
        return found


def _drifted(shifts: _Shifts, version: int, field: int, feature: Feature) -> DriftReport | None:
    """In the window where it is furthest past its limit, or else in the longest."""
    mine = [(name, each) for name, each in shifts if each.version == version and np.isfinite(each.distance[field])]
    if not mine:
        return None
    name, shift = max(mine, key=lambda each: np.fmax(each[1].distance[field] / each[1].limit[field], 1))
    now, usual = shift.of(field)
    distance, limit = json_floats(np.array([shift.distance[field], shift.limit[field]]))
    ks, wasserstein = _of_ranges(now, usual, feature)
    return {
        "drifted": bool(shift.distance[field] > shift.limit[field]),
        "distance": distance,
        "limit": limit,
        "psi": distances.psi(now, usual),
        "jensen_shannon": distances.jensen_shannon(now, usual),
        "ks": ks,
        "wasserstein": wasserstein,
        "missing_rate": float(now[MISSING_BIN]),
        "baseline_missing_rate": float(usual[MISSING_BIN]),
        "unseen_rate": float(now[shift.unseen(field)].sum()),
        "window": name,
        "n": int(shift.cases[field]),
        "bins": [
            {"bin": at, "name": feature.describe(at), "share": float(now[at]), "baseline": float(usual[at])}
            for at in np.flatnonzero(now + usual).tolist()
        ],
    }


def _of_ranges(now: Floats, usual: Floats, feature: Feature) -> tuple[float | None, float | None]:
    """KS and Wasserstein, over the values that are numbers."""
    now, usual = now[FIRST_BIN:], usual[FIRST_BIN:]
    if feature.kind != "numeric" or not now.any() or not usual.any():
        return None, None
    now, usual = now / now.sum(), usual / usual.sum()
    return distances.kolmogorov_smirnov(now, usual), distances.wasserstein(now, usual, np.array(feature.centres))
