"""Experiments as blocks of Prometheus series."""

from collections.abc import Iterator
from typing import get_args

from monitor.experiments.results import Comparison, Result
from monitor.experiments.state import Verdict
from monitor.export.format import displayable
from monitor.export.prometheus.budget import Block, Detail
from monitor.export.prometheus.series import Family, Labels, Series

VERDICT = Family("experiment_verdict", "1 for the experiment's verdict, and 0 for the others")
WINNER = Family("experiment_winner", "1 for the arm that has won")
TIME_LEFT = Family("experiment_time_left_seconds", "How much longer the experiment is expected to need")
WARNING = Family("experiment_warning", "1 for each kind of warning that the report has for the experiment")
QUIET = Family("experiment_aa_quiet", "1 while the two halves of the control show no difference")
CROSSED = Family("experiment_units_in_two_arms", "Units that were seen in more than one arm")
PREDICTIONS = Family("experiment_predictions", "The arm's predictions, mature or not")
UNITS = Family("experiment_units", "The units that were first seen in the arm")
PLANNED = Family("experiment_planned_share", "The share of units that the arm should have")
MISMATCH = Family("experiment_sample_ratio_mismatch", "1 while the arms' shares are not those planned")
MISMATCH_P = Family("experiment_sample_ratio_p", "The p-value of the arms' shares against the plan, valid at any time")
AGREEMENT = Family("experiment_agreement", "How often the arm and the control give the same answer")
CONSENSUS = Family("experiment_consensus", "A metric of the versions' vote or mean")
STANDING = Family("experiment_metric_verdict", "1 for the arm's verdict on the metric")
COMPARED = {
    "control": "The control's value of the metric",
    "value": "The arm's value of the metric",
    "difference": "The arm's value minus the control's",
    "low": "The lower end of the difference's interval, valid at any time",
    "high": "The upper end of the difference's interval, valid at any time",
    "relative": "The difference as a fraction of the control's value",
    "relative_low": "The lower end of that fraction's interval",
    "relative_high": "The upper end of that fraction's interval",
    "p": "The difference's p-value, valid at any time and corrected for all comparisons",
    "fixed_p": "The classical p-value, uncorrected, and valid only at a planned end",
    "detectable": "The smallest difference that the data so far would detect four times in five",
    "n": "The arm's mature cases in the metric's denominator",
}


def experiment_blocks(name: str, result: Result) -> Iterator[Block]:
    result = displayable(result)
    labels = {"model": result["model"], "experiment": name}
    yield Block(Detail.EXPERIMENTS, 1, 0, list(_of_whole(result, labels)))
    for arm, metrics in result["arms"].items():
        for at, (metric, comparison) in enumerate(metrics.items()):
            what = labels | {"arm": arm, "metric": metric, "role": "guardrail" if at else "decides"}
            yield Block(Detail.EXPERIMENTS, 0, -at, list(_of_comparison(comparison, what)))


def _of_whole(result: Result, labels: Labels) -> Iterator[Series]:
    for verdict in get_args(Verdict):
        yield Series(VERDICT, labels | {"verdict": verdict}, verdict == result["verdict"])
    if result["winner"] is not None:
        yield Series(WINNER, labels | {"arm": result["winner"]}, 1)
    yield Series(TIME_LEFT, labels, result["seconds_left"])
    yield Series(QUIET, labels, result["aa"]["quiet"])
    yield Series(CROSSED, labels, result["units_in_two_arms"])
    for kind in dict.fromkeys(warning["kind"] for warning in result["warnings"]):
        yield Series(WARNING, labels | {"kind": kind}, 1)
    for arm, traffic in result["traffic"].items():
        yield Series(PREDICTIONS, labels | {"arm": arm}, traffic["predictions"])
        yield Series(UNITS, labels | {"arm": arm}, traffic["units"])
    if ratio := result["sample_ratio"]:
        yield Series(MISMATCH, labels, ratio["mismatch"])
        yield Series(MISMATCH_P, labels, ratio["p"])
        yield from (Series(PLANNED, labels | {"arm": arm}, share) for arm, share in ratio["planned"].items())
    for arm, rate in (result["agreement"] or {}).items():
        yield Series(AGREEMENT, labels | {"arm": arm}, rate["value"])
    for metric, rate in (result["consensus"] or {}).items():
        yield Series(CONSENSUS, labels | {"metric": metric}, rate["value"])


def _of_comparison(comparison: Comparison, labels: Labels) -> Iterator[Series]:
    yield Series(STANDING, labels | {"verdict": comparison["verdict"]}, 1)
    for key, text in COMPARED.items():
        yield Series(Family(f"experiment_{key}", text), labels, dict(comparison)[key])  # type: ignore[arg-type]
