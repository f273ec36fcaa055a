"""Is it better than guessing, is it what we saw offline, and which version is best? Judged on mature data."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from monitor.core.arrays import Floats, Ints
from monitor.report.schema import Gap, Offline, Ranked, Spread, Summary, VersionRanking
from monitor.report.serialize import figures, verdict
from monitor.report.summaries import Summaries
from monitor.stats.intervals import Estimate, difference
from monitor.tasks import dummy_predictors
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.view import ModelView

MIN_TO_JUDGE = 30


class Comparisons:
    def __init__(self, view: ModelView, timed: bool) -> None:
        self.view = view
        self.timed = timed
        self._live = view.mature_total()
        self.mature: dict[int, Summary] = {}  # by version
        if self._live.basis == "mature":
            summaries = Summaries(view, self._live.sample)
            self.mature = {version: summaries.of(version, 0) for version in self._live.sample.versions.tolist()}

    def offline(self, version: int) -> Offline | None:
        view = self.view
        reference = view.reference(view.codebook.versions[version].text)
        if reference is None:
            return None
        live = _of_version(self._of_live, self._live.sample, version)
        return {
            "source": reference.source,
            "predictions": reference.predictions,
            "labelled": reference.labelled,
            "rejected": len(reference.rejects),
            "metrics": {name: figures(estimate)[0] for name, estimate in reference.whole.items()},
            "folds": {name: _spread(estimate.value) for name, estimate in reference.folds.items()} or None,
            "basis": self._live.basis,
            "live": {name: figures(estimate)[0] for name, estimate in live.items()},
            "gap": self._gaps(live, reference.whole),
            "window_gaps": {
                name: self._gaps(_of_version(found, sample, version), reference.whole)
                for name, (sample, found) in self._of_windows.items()
            },
        }

    def ranking(self) -> VersionRanking | None:
        """None unless two versions have the main metric."""
        settings, sample = self.view.settings, self._live.sample
        choices = [settings.main_metric] if settings.main_metric else settings.ml_task.leading_metrics
        for name in (choices or settings.values) if len(sample) > 1 else ():
            metric, estimate = self.view.metrics[name], self._of_live[name]
            order = np.argsort(estimate.value if metric.better == "lower" else -estimate.value, kind="stable")
            order = order[np.isfinite(estimate.value[order])]
            if len(order) > 1:
                return {"metric": name, "basis": self._live.basis, "versions": self._ranked(metric, order)}
        return None

    def notes(self) -> Iterator[str]:
        view = self.view
        for version in self._live.sample.versions.tolist():
            text = view.codebook.versions[version].text
            if view.references and not view.reference(text):
                yield f"`reference` has nothing for version {text}, only for {', '.join(view.references)}."
            if version in self.mature and (unbeaten := self._unbeaten(self.mature[version])):
                yield f"version {text} does not beat {'; nor '.join(unbeaten)}."

    @cached_property
    def _of_live(self) -> dict[str, Estimate]:
        return self._live.sample.estimates(self.view.metrics)

    @cached_property
    def _of_windows(self) -> dict[str, tuple[GroupedStats, dict[str, Estimate]]]:
        lengths = self.view.timing.windows if self.timed and self.view.mature_until is not None else {}
        samples = {name: self.view.window(length, "mature").sample for name, length in lengths.items()}
        return {name: (sample, sample.estimates(self.view.metrics)) for name, sample in samples.items()}

    def _gaps(self, live: dict[str, Estimate], held_out: dict[str, Estimate]) -> dict[str, Gap]:
        return {name: self._gap(metric, live[name], held_out[name]) for name, metric in self.view.metrics.items()}

    def _gap(self, metric: Metric, estimate: Estimate, against: Estimate) -> Gap:
        """The labels that come first are no fair sample, so until some are mature nothing is better or worse."""
        (figure,) = figures(difference(estimate, against))
        found = verdict(metric, figure, 0)
        return {**figure, "verdict": "unclear" if found and self._live.basis != "mature" else found}

    def _ranked(self, metric: Metric, order: Ints) -> list[Ranked]:
        each = [self._of_live[metric.name].at(slice(at, at + 1)) for at in order.tolist()]
        names = [self.view.codebook.versions[code].text for code in self._live.sample.versions[order].tolist()]
        gaps = [None, *(self._gap(metric, own, each[0]) for own in each[1:])]
        return [
            {"version": name, "rank": rank, **figures(own)[0], "gap": gap}
            for rank, (name, own, gap) in enumerate(zip(names, each, gaps, strict=True), 1)
        ]

    def _unbeaten(self, summary: Summary) -> list[str]:
        if not dummy_predictors.labels_vary(summary.get("trivial", {}).values()):
            return []
        lost: dict[str, list[str]] = {}
        for name, figure in summary["metrics"].items():
            metric, value, best = self.view.metrics[name], figure["value"], figure.get("trivial")
            if best is None or value is None or figure["n"] < MIN_TO_JUDGE:
                continue
            mark = best["value"]
            if dummy_predictors.is_perfect(metric, value) or dummy_predictors.is_perfect(metric, mark):
                continue
            ahead = (value - mark) * (1 if metric.better == "higher" else -1)
            if ahead <= 0 or (figure["low"] is not None and best["verdict"] != "better"):
                noise = ", within noise" if ahead > 0 else ""
                lost.setdefault(best["description"], []).append(f"{name} ({value:.4g} against {mark:.4g}{noise})")
        return [f"{description}, on {', '.join(metrics)}" for description, metrics in lost.items()]


_UNDEFINED = Estimate(*np.array([[np.nan], [np.nan], [np.nan], [0], [np.nan]]))


def _of_version(of_all: dict[str, Estimate], sample: GroupedStats, version: int) -> dict[str, Estimate]:
    at = sample.groups.get((version, 0))
    return {name: _UNDEFINED if at is None else found.at(slice(at, at + 1)) for name, found in of_all.items()}


def _spread(values: Floats) -> Spread:
    """Over the folds in which the metric is defined."""
    values = values[np.isfinite(values)]
    if not len(values):
        return {"mean": None, "sd": None, "min": None, "max": None, "n": 0}
    sd = float(values.std(ddof=1)) if len(values) > 1 else None
    return {
        "mean": float(values.mean()),
        "sd": sd,
        "min": float(min(values)),
        "max": float(max(values)),
        "n": len(values),
    }
