"""Baselines, estimates and drift as blocks of Prometheus series."""

from collections.abc import Iterator, Mapping

from monitor.config.base import period
from monitor.metrics.catalogue import Metric
from monitor.outputs.budget import Block, Detail
from monitor.outputs.series import Family, Labels, Series
from monitor.report.schema import Drifted, ModelReport, VersionReport

HELD = Family("metric_alerts_held", "1 while the version's mature windows lack too many labels to be judged")
WATCHED = {
    "baseline": Family("baseline", "What the baseline leads one to expect of a metric in the mature window"),
    "detectable_drop": Family("detectable_drop", "The smallest drop from that which would raise an alert now"),
}
DRIFT = {
    "distance": "How far the distribution is from its baseline; it reads as a shift in standard deviations",
    "limit": "The distance past which it has drifted",
    "psi": "The population stability index against the baseline",
    "jensen_shannon": "The Jensen-Shannon distance from the baseline, from 0 to 1",
    "ks": "The Kolmogorov-Smirnov statistic against the baseline, at the edges of the bins",
    "wasserstein": "The Wasserstein distance from the baseline, between the bins, in the feature's unit",
    "missing_rate": "The share of values that are missing",
    "baseline_missing_rate": "The share of values that were missing in the baseline",
    "unseen_rate": "The share of values that the baseline never had",
}
SHARE = Family("drift_share", "The share of the values in one bin, now or in the baseline")


def check_blocks(model: ModelReport, of_model: Labels, metrics: Mapping[str, Metric]) -> Iterator[Block]:
    for version, found in model["versions"].items():
        labels = of_model | {"version": version}
        if any(summary["predictions"] for summary in found["windows"].values()):
            yield Block(Detail.METRICS, 0, 0, [Series(HELD, labels, found["held"])])
        yield from _of_windows(found, labels, metrics)
        drifts = [({"of": "feature", "feature": name}, drifted) for name, drifted in found["drift"].items()]
        drifts += [({"of": "prediction"}, found["prediction_drift"]), ({"of": "label"}, found["label_drift"])]  # type: ignore[list-item]
        for what, drifted in drifts:
            if drifted:
                yield from _of_drift(drifted, labels | what)


def _of_windows(found: VersionReport, of_version: Labels, metrics: Mapping[str, Metric]) -> Iterator[Block]:
    for window, watched in found["watched"].items():
        series = [
            Series(family, of_version | {"window": window, "metric": name}, dict(figures)[key])  # type: ignore[arg-type]
            for name, figures in watched.items()
            for key, family in WATCHED.items()
        ]
        yield Block(Detail.COMPARISONS, period(window), 0, series)
    for window, estimated in found["estimated"].items():
        labels = of_version | {"window": window, "basis": "estimated"}
        series = [
            Series(Family(metrics[name].family, metrics[name].help), labels, figure["value"])
            for name, figure in estimated["metrics"].items()
        ]
        yield Block(Detail.COMPARISONS, period(window), 0, series)


def _of_drift(drifted: Drifted, labels: Labels) -> Iterator[Block]:
    """Those nearest their limit are the last to be dropped."""
    nearness = round(1000 * (drifted["distance"] or 0) / (drifted["limit"] or 1))
    figures = dict(drifted)
    series = [Series(Family(f"drift_{key}", text), labels, figures[key]) for key, text in DRIFT.items()]  # type: ignore[arg-type]
    yield Block(Detail.DRIFT, 0, nearness, series)
    shares = [
        Series(SHARE, labels | {"bin": f"{each['bin']:04}", "range": each["name"], "period": when}, share)
        for each in drifted["bins"]
        for when, share in (("now", each["share"]), ("baseline", each["baseline"]))
    ]
    yield Block(Detail.DRIFT_BINS, 0, nearness, shares)
