"""Compares each version with dummy predictors, with its reference file and with the other versions, for the report.

The labels that arrive first are a biased sample, so only mature data gets a verdict. This module also says which metric
is a model's main metric, for wherever an output has room for only one.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats, Ints
from monitor.report.schema import FoldSpread, Gap, OfflineComparison, RankedVersion, Summary, VersionRanking
from monitor.report.serialize import figures, verdict
from monitor.report.summaries import Summarizer
from monitor.stats.intervals import Estimate, difference
from monitor.tasks import dummy_predictors
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.view import ModelView

MIN_CASES_TO_JUDGE = 30
"""With fewer cases in a metric, no note says that a dummy predictor is as good."""
_UNDEFINED = Estimate(*np.array([[np.nan], [np.nan], [np.nan], [0], [np.nan]]))
"""The estimate of a single group that has no cases."""


def main_metric_candidates(settings: ModelSettings) -> list[str]:
    """Lists the candidates for the model's main metric, best first. The caller takes the first that has a value.

    There are several because, for example, a classifier that sends no scores has no AUC. For a model without a task,
    the candidates are its business values.
    """
    if settings.main_metric:
        return [settings.main_metric]
    return settings.ml_task.leading_metrics or list(settings.values)


def featured_metrics(settings: ModelSettings) -> list[str]:
    """Lists the metrics that the page shows first: the preferred one, the watched ones, and those with a limit.

    Fairness ratios are left out, since all traffic has none.
    """
    limited = [limit.metric for limit in settings.alerts]
    featured = dict.fromkeys([*main_metric_candidates(settings)[:1], *settings.watched, *limited])
    return [name for name in featured if name not in settings.ml_task.ratio_metrics]


class Comparisons:
    """The comparisons of one model.

    They use the model's *live* data: all of its mature data or, while no data is mature yet, all of its data.
    """

    def __init__(self, view: ModelView, has_times: bool, summarize: Summarizer) -> None:
        self._view = view
        self._has_times = has_times
        self._live = view.mature_total()
        self._metrics = {name: metric for name, metric in view.metrics.items() if not metric.compares_groups}
        self.mature: dict[int, Summary] = {}
        """The summary of each version's mature data, by the version's code."""
        if self._live.basis == "mature":
            summaries = summarize(view, self._live.stats)
            self.mature = {
                version: summaries.summary(version, segment=0) for version in self._live.stats.versions.tolist()
            }

    def offline(self, version: int) -> OfflineComparison | None:
        """Compares a version's live data and mature windows with its reference file, if it has one."""
        view = self._view
        reference = view.reference(view.codebook.versions[version].text)
        if reference is None:
            return None
        live = _select_version(self._live_estimates, self._live.stats, version)
        return {
            "source": reference.source,
            "predictions": reference.predictions,
            "labelled": reference.labelled,
            "rejected": len(reference.rejects),
            "metrics": {name: figures(estimate)[0] for name, estimate in reference.whole.items()},
            "folds": {name: _fold_spread(estimate.value) for name, estimate in reference.folds.items()} or None,
            "basis": self._live.basis,
            "live": {name: figures(estimate)[0] for name, estimate in live.items()},
            "gap": self._gaps(live, reference.whole),
            "window_gaps": {
                name: self._gaps(_select_version(estimates, stats, version), reference.whole)
                for name, (stats, estimates) in self._window_estimates.items()
            },
        }

    def ranking(self) -> VersionRanking | None:
        """Ranks the versions by the main metric. Returns None unless at least two versions have a value for it."""
        if len(self._live.stats) < 2:
            return None
        for name in main_metric_candidates(self._view.settings):
            metric, estimate = self._view.metrics[name], self._live_estimates[name]
            order = np.argsort(estimate.value if metric.better == "lower" else -estimate.value, kind="stable")
            order = order[np.isfinite(estimate.value[order])]
            if len(order) > 1:
                return {"metric": name, "basis": self._live.basis, "versions": self._ranked_versions(metric, order)}
        return None

    def notes(self) -> Iterator[str]:
        """Yields a note for each version that the reference lacks, or that does not beat a dummy predictor."""
        view = self._view
        for version in self._live.stats.versions.tolist():
            name = view.codebook.versions[version].text
            if view.references and not view.reference(name):
                yield f"`reference` has nothing for version {name}, only for {', '.join(view.references)}."
            if version in self.mature and (unbeaten := self._unbeaten_dummies(self.mature[version])):
                yield f"version {name} does not beat {'; nor '.join(unbeaten)}."

    @cached_property
    def _live_estimates(self) -> dict[str, Estimate]:
        return {name: self._view.estimate(self._live.stats, metric) for name, metric in self._metrics.items()}

    @cached_property
    def _window_estimates(self) -> dict[str, tuple[GroupedStats, dict[str, Estimate]]]:
        view = self._view
        if not self._has_times or view.mature_until is None:
            return {}
        windows = {name: view.window(length, "mature").stats for name, length in view.timing.windows.items()}
        return {name: (stats, stats.estimates(self._metrics)) for name, stats in windows.items()}

    def _gaps(self, live: dict[str, Estimate], offline: dict[str, Estimate]) -> dict[str, Gap]:
        return {name: self._gap(metric, live[name], offline[name]) for name, metric in self._metrics.items()}

    def _gap(self, metric: Metric, estimate: Estimate, benchmark: Estimate) -> Gap:
        """Returns `estimate` minus `benchmark`. While no data is mature, the verdict is never better or worse."""
        (figure,) = figures(difference(estimate, benchmark))
        judged = verdict(metric, figure, benchmark=0)
        return {**figure, "verdict": "unclear" if judged and self._live.basis != "mature" else judged}

    def _ranked_versions(self, metric: Metric, order: Ints) -> list[RankedVersion]:
        estimates = [self._live_estimates[metric.name].at(slice(group, group + 1)) for group in order.tolist()]
        names = [self._view.codebook.versions[code].text for code in self._live.stats.versions[order].tolist()]
        gaps = [None, *(self._gap(metric, estimate, estimates[0]) for estimate in estimates[1:])]
        return [
            {"version": name, "rank": rank, **figures(estimate)[0], "gap": gap}
            for rank, (name, estimate, gap) in enumerate(zip(names, estimates, gaps, strict=True), 1)
        ]

    def _unbeaten_dummies(self, summary: Summary) -> list[str]:
        """Describes each dummy predictor that the version is behind, or ahead of only within noise, on some metric."""
        if not dummy_predictors.labels_vary(summary.get("trivial", {}).values()):
            return []
        unbeaten: dict[str, list[str]] = {}
        for name, figure in summary["metrics"].items():
            metric, value, dummy = self._view.metrics[name], figure["value"], figure.get("trivial")
            if dummy is None or value is None or figure["n"] < MIN_CASES_TO_JUDGE:
                continue
            if dummy_predictors.is_perfect(metric, value) or dummy_predictors.is_perfect(metric, dummy["value"]):
                continue
            lead = value - dummy["value"] if metric.better == "higher" else dummy["value"] - value
            if lead <= 0 or (figure["low"] is not None and dummy["verdict"] != "better"):
                noise = ", within noise" if lead > 0 else ""
                comparison = f"{name} ({value:.4g} against {dummy['value']:.4g}{noise})"
                unbeaten.setdefault(dummy["description"], []).append(comparison)
        return [f"{description}, on {', '.join(metrics)}" for description, metrics in unbeaten.items()]


def _select_version(estimates: dict[str, Estimate], stats: GroupedStats, version: int) -> dict[str, Estimate]:
    """Narrows each estimate to all traffic of one version. The estimates are undefined if the version has no data."""
    group = stats.groups.get((version, 0))
    if group is None:
        return dict.fromkeys(estimates, _UNDEFINED)
    return {name: estimate.at(slice(group, group + 1)) for name, estimate in estimates.items()}


def _fold_spread(values: Floats) -> FoldSpread:
    """Summarises a metric over the folds in which it is defined."""
    values = values[np.isfinite(values)]
    if not len(values):
        return {"mean": None, "sd": None, "min": None, "max": None, "n": 0}
    return {
        "mean": float(values.mean()),
        "sd": float(values.std(ddof=1)) if len(values) > 1 else None,
        "min": float(min(values)),
        "max": float(max(values)),
        "n": len(values),
    }
