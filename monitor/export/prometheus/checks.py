"""Turns the results of the checks and the experiments into blocks of Prometheus series.

The checks give baselines, estimates without labels, and drift. An experiment gives its verdicts and comparisons.
"""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from monitor.experiments.results import Comparison, Result
from monitor.experiments.state import Verdict
from monitor.export.format import displayable
from monitor.export.prometheus.series import Block, Detail, Family, Labels, Series
from monitor.report.build import ModelTimes
from monitor.report.schema import DriftReport, ModelReport, VersionReport
from monitor.tasks.metric import Metric

HELD = Family("metric_alerts_held", "1 while the version's metric alerts are paused because labels are missing")
WATCHED = {
    "baseline": Family("baseline", "The expected value of a metric in the mature window"),
    "detectable_drop": Family("detectable_drop", "The smallest drop from the expected value that would alert now"),
}
DRIFT = {
    "distance": "The distance of the distribution from its baseline, comparable to a shift in standard deviations",
    "limit": "The distance above which the distribution counts as drifted",
    "psi": "The population stability index against the baseline",
    "jensen_shannon": "The Jensen-Shannon distance from the baseline, from 0 to 1",
    "ks": "The Kolmogorov-Smirnov statistic against the baseline, at the edges of the bins",
    "wasserstein": "The Wasserstein distance from the baseline, between the bins, in the feature's unit",
    "missing_rate": "The share of values that are missing",
    "baseline_missing_rate": "The share of values that were missing in the baseline",
    "unseen_rate": "The share of values that never occurred in the baseline",
}
SHARE = Family("drift_share", "The share of the values in one bin, now or in the baseline")

VERDICT = Family("experiment_verdict", "1 for the experiment's current verdict, and 0 for every other verdict")
WINNER = Family("experiment_winner", "1 for the arm that has won")
TIME_LEFT = Family("experiment_time_left_seconds", "How much longer the experiment is expected to need")
WARNING = Family("experiment_warning", "1 for each kind of warning that the report has for the experiment")
AA_QUIET = Family("experiment_aa_quiet", "1 while the A/A test finds no difference between two halves of the control")
IN_TWO_ARMS = Family("experiment_units_in_two_arms", "Units that were seen in more than one arm")
PREDICTIONS = Family("experiment_predictions", "The arm's predictions, mature or not")
UNITS = Family("experiment_units", "The units that were first seen in the arm")
PLANNED = Family("experiment_planned_share", "The share of units that the arm should have")
ARM_SHARE = Family("experiment_share", "The arm's weighted share of the units in the sample-ratio check")
MISMATCH = Family("experiment_sample_ratio_mismatch", "1 while the arms' shares differ from the planned split")
MISMATCH_P = Family("experiment_sample_ratio_p", "The always-valid p-value of the sample-ratio check")
AGREEMENT = Family("experiment_agreement", "How often the arm and the control give the same answer")
CONSENSUS = Family("experiment_consensus", "A metric of the combined prediction (vote or mean) of all versions")
METRIC_VERDICT = Family("experiment_metric_verdict", "1 for the arm's verdict on the metric")
COMPARISON = {
    "control": "The control's value of the metric",
    "value": "The arm's value of the metric",
    "difference": "The arm's value minus the control's",
    "low": "The lower bound of the difference's always-valid confidence interval",
    "high": "The upper bound of the difference's always-valid confidence interval",
    "relative": "The difference as a fraction of the control's value",
    "relative_low": "The lower bound of the relative difference's confidence interval",
    "relative_high": "The upper bound of the relative difference's confidence interval",
    "p": "The difference's always-valid p-value, corrected for multiple comparisons",
    "fixed_p": "The classical, uncorrected p-value. It is valid only at the experiment's planned end",
    "detectable": "The smallest difference that the data so far would detect with 80% power",
    "n": "The arm's mature cases in the metric's denominator",
    "variance_saved": "The share of the difference's variance that the metric's covariate removes",
}


def check_blocks(
    model: ModelReport, model_labels: Labels, metrics: Mapping[str, Metric], times: ModelTimes
) -> Iterator[Block]:
    """Yields what the checks see of each version of a model."""
    for name, version in model["versions"].items():
        labels = model_labels | {"version": name}
        if any(summary["predictions"] for summary in version["windows"].values()):
            yield Block(Detail.METRICS, priority=0, size=0, series=[Series(HELD, labels, version["held"])])
        yield from _window_blocks(version, labels, metrics, times)
        for feature, drift in version["drift"].items():
            yield from _drift_blocks(drift, labels | {"of": "feature", "feature": feature})
        if prediction_drift := version["prediction_drift"]:
            yield from _drift_blocks(prediction_drift, labels | {"of": "prediction"})
        if label_drift := version["label_drift"]:
            yield from _drift_blocks(label_drift, labels | {"of": "label"})


def _window_blocks(
    version: VersionReport, version_labels: Labels, metrics: Mapping[str, Metric], times: ModelTimes
) -> Iterator[Block]:
    """Yields each window's baselines, and its metrics as estimated without labels."""
    longest = max(times.windows.values())  # The drop check may add a week to the configured windows.
    for window, by_metric in version["watched"].items():
        watched: Mapping[str, Mapping[str, Any]] = by_metric
        series = [
            Series(family, version_labels | {"window": window, "metric": name}, values[key])
            for name, values in watched.items()
            for key, family in WATCHED.items()
        ]
        yield Block(Detail.COMPARISONS, priority=times.windows.get(window, longest), size=0, series=series)
    for window, estimated in version["estimated"].items():
        labels = version_labels | {"window": window, "basis": "estimated"}
        series = [
            Series(Family(metrics[name].family, metrics[name].help), labels, figure["value"])
            for name, figure in estimated["metrics"].items()
        ]
        yield Block(Detail.COMPARISONS, priority=times.windows[window], size=0, series=series)


def _drift_blocks(drift: DriftReport, labels: Labels) -> Iterator[Block]:
    """Yields a block of distances and a block of bins, for one feature or for the prediction or the label.

    The larger the distance is relative to its limit, the later these blocks are dropped.
    """
    permille_of_limit = round(1000 * (drift["distance"] or 0) / (drift["limit"] or 1))
    values: Mapping[str, Any] = drift
    series = [Series(Family(f"drift_{key}", text), labels, values[key]) for key, text in DRIFT.items()]
    yield Block(Detail.DRIFT, priority=0, size=permille_of_limit, series=series)
    shares = [
        Series(SHARE, labels | {"bin": f"{drift_bin['bin']:04}", "range": drift_bin["name"], "period": period}, share)
        for drift_bin in drift["bins"]
        for period, share in (("now", drift_bin["share"]), ("baseline", drift_bin["baseline"]))
    ]
    yield Block(Detail.DRIFT_BINS, priority=0, size=permille_of_limit, series=shares)


def experiment_blocks(name: str, result: Result) -> Iterator[Block]:
    """Yields an experiment's blocks. Its guardrails are dropped first, then its deciding metric, then its verdict."""
    result = displayable(result)
    labels = {"model": result["model"], "experiment": name}
    yield Block(Detail.EXPERIMENTS, priority=1, size=0, series=list(_experiment_series(result, labels)))
    for arm, comparisons in result["arms"].items():
        for rank, (metric, comparison) in enumerate(comparisons.items()):
            metric_labels = labels | {"arm": arm, "metric": metric, "role": "guardrail" if rank else "decides"}
            yield Block(
                Detail.EXPERIMENTS, priority=0, size=-rank, series=list(_comparison_series(comparison, metric_labels))
            )


def _experiment_series(result: Result, labels: Labels) -> Iterator[Series]:
    for verdict in get_args(Verdict):
        yield Series(VERDICT, labels | {"verdict": verdict}, verdict == result["verdict"])
    if result["winner"] is not None:
        yield Series(WINNER, labels | {"arm": result["winner"]}, 1)
    yield Series(TIME_LEFT, labels, result["seconds_left"])
    yield Series(AA_QUIET, labels, result["aa"]["quiet"])
    yield Series(IN_TWO_ARMS, labels, result["units_in_two_arms"])
    for kind in dict.fromkeys(warning["kind"] for warning in result["warnings"]):
        yield Series(WARNING, labels | {"kind": kind}, 1)
    for arm, traffic in result["traffic"].items():
        yield Series(PREDICTIONS, labels | {"arm": arm}, traffic["predictions"])
        yield Series(UNITS, labels | {"arm": arm}, traffic["units"])
    if ratio := result["sample_ratio"]:
        yield Series(MISMATCH, labels, ratio["mismatch"])
        yield Series(MISMATCH_P, labels, ratio["p"])
        yield from (Series(PLANNED, labels | {"arm": arm}, share) for arm, share in ratio["planned"].items())
        yield from (Series(ARM_SHARE, labels | {"arm": arm}, share) for arm, share in ratio["shares"].items())
    for arm, rate in (result["agreement"] or {}).items():
        yield Series(AGREEMENT, labels | {"arm": arm}, rate["value"])
    for metric, rate in (result["consensus"] or {}).items():
        yield Series(CONSENSUS, labels | {"metric": metric}, rate["value"])


def _comparison_series(comparison: Comparison, labels: Labels) -> Iterator[Series]:
    yield Series(METRIC_VERDICT, labels | {"verdict": comparison["verdict"]}, 1)
    values: Mapping[str, Any] = comparison
    for key, text in COMPARISON.items():
        yield Series(Family(f"experiment_{key}", text), labels, values[key])
