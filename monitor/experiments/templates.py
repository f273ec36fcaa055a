"""Describes an experiment's state in a sentence or two. The report and the alerts show this text as the summary."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from monitor.core.arrays import Bools
from monitor.core.times import about
from monitor.experiments.analysis import InterimAnalysis, TestResult
from monitor.experiments.cells import CONTROL
from monitor.experiments.contrast import (
    MIN_CASES,
    MIN_DIFFERING_IDS,
    MIN_EVENTS,
    MIN_PER_CLASS,
    InsufficientData,
    guarded_sizes,
)
from monitor.experiments.sample_ratio import SampleRatioTest
from monitor.experiments.state import Decision, ExperimentState

MAX_LISTED = 3
"""The most challengers, or guardrails, that a summary describes."""
MAX_PREDICTIONS_PER_CASE = 4
"""If a test lacks cases, and has more than this many mature predictions per case, the summary suggests a cause."""
WAITING_FOR = {
    InsufficientData.CASES: f"{MIN_CASES} mature cases in each arm",
    InsufficientData.UNITS: "about 100 units in each arm, with no unit making up a quarter of the arm's cases",
    InsufficientData.CLASSES: f"{MIN_PER_CLASS} cases of each class in each arm, also above any operating point",
    InsufficientData.EVENTS: f"enough cases to expect {MIN_EVENTS} of the rarer outcome in each arm",
    InsufficientData.DIFFERENCES: f"{MIN_DIFFERING_IDS} ids on which the versions differ",
    InsufficientData.SPREAD: "values that vary",
    InsufficientData.LABELS: "labels from every range of scores",
}


def summarize(analysis: InterimAnalysis, state: ExperimentState, learning_arms: list[int]) -> str:
    """Returns the verdict or, if there is none yet, the first reason why not.

    `learning_arms` are the arms whose label delay is not yet known.
    """
    if state.mismatch and analysis.sample_ratio and analysis.sample_ratio.is_mismatch(was_mismatch=True):
        return _mismatch(analysis.sample_ratio, analysis.arms)
    if (name := analysis.settings.metrics[0]) in state.incomparable:
        return f"No verdict on {name}. {why_incomparable([name])}"
    if state.decision:
        return _decision(analysis, state.decision)
    has_traffic = analysis.allocation.predictions.sum(axis=0) > 0
    if not (has_traffic[CONTROL] and has_traffic[1:].any()):
        return _missing_arms(analysis.arms, has_traffic, state.outside)
    if learning_arms:
        names = ", ".join(analysis.arms[arm] for arm in learning_arms)
        return f"Waiting until the label delay of {names} is learned. Set `labels.mature_after` to skip this."
    if analysis.edges and analysis.is_before_min_duration:
        left = about(analysis.settings.min_duration - analysis.shared_duration)
        return f"No verdict before `min_duration`: the arms need {left} more of mature traffic side by side."
    text = _undecided(analysis)
    if analysis.has_ended:
        text += " The experiment has ended. Its classical p-values are valid if the end was planned in advance."
    return text


def waiting_for(result: TestResult) -> str | None:
    """Returns the words that complete "Waiting for ...", or None if the test is past `collecting`."""
    if result.status != "collecting":
        return None
    return WAITING_FOR[InsufficientData(result.test.contrast.insufficient[0])]


def why_incomparable(metrics: Sequence[str]) -> str:
    """Says why selective or blocked labels keep these metrics from being tested, and what to do."""
    return (
        f"The model's score decides which cases get a label. That biases {', '.join(metrics)} in each arm, so the "
        "wrong arm could win. To fix this, label a random sample at every score, including blocked cases. Give each "
        "outcome a `weight` of 1 / (its probability of being labelled), and set a new `start`. You can also test a "
        "business value instead."
    )


def _missing_arms(arms: list[str], has_traffic: Bools, outside: int) -> str:
    missing, seen = ", ".join(compress(arms, ~has_traffic)), ", ".join(compress(arms, has_traffic))
    text = f"Waiting for predictions of {missing or f'an arm other than {seen}'}."
    if outside:
        text += f" {outside:,} predictions belong to arms that are not in the experiment."
    if missing and seen:
        text += f" The arms seen are {seen}."
    return text


def _mismatch(test: SampleRatioTest, arms: list[str]) -> str:
    shares = zip(arms, test.shares, test.planned, strict=True)
    listed = ", ".join(f"{arm} has {share:.1%} (planned {planned:.1%})" for arm, share, planned in shares)
    by_weight = "" if np.allclose(test.shares, test.units / test.units.sum()) else " by weight"
    return (
        f"Of {test.units.sum():,.0f} units{by_weight}, {listed}. This is too far from the planned split to be chance, "
        "so there is no verdict. Look for an arm that loses events. If you rolled out one arm, set `end` to when the "
        "rollout began. If you changed the split, set a new `start`."
    )


def _decision(analysis: InterimAnalysis, decision: Decision) -> str:
    settings, winner = analysis.settings, decision.winner
    if decision.verdict == "equivalent":
        headline = f"No arm beats {settings.control} by {settings.min_effect:g} or more in {settings.metrics[0]}."
    else:
        headline = f"The control {winner} wins." if winner == settings.control else f"{winner} wins."
    arms = [winner] if winner is not None and winner in analysis.results else list(analysis.results)[:MAX_LISTED]
    sentences = [headline, *(_difference(analysis, arm, metric=0) for arm in arms)]
    if winner != settings.control:
        sentences += _guardrail_caveats(analysis, arms)
    return " ".join(sentences)


def _guardrail_caveats(analysis: InterimAnalysis, arms: list[str]) -> list[str]:
    """Names the guardrails that are behind or untested. Neither blocks a verdict, but either may still be worse."""
    caveats = [
        f"A guardrail is behind, which may be chance: {_difference(analysis, arm, metric)}"
        for arm in arms
        for metric, result in _guardrails(analysis, arm)
        if result.status == "undecided" and result.gain < 0
    ][:MAX_LISTED]
    untested = {
        metric for arm in arms for metric, result in _guardrails(analysis, arm) if result.status == "collecting"
    }
    names, incomparable = analysis.settings.metrics, analysis.design.incomparable
    if thin := [names[metric] for metric in sorted(untested) if names[metric] not in incomparable]:
        caveats.append(f"There is too little data to check {', '.join(thin)}.")
    if incomparable:
        caveats.append(f"Labels depend on the score, so {', '.join(incomparable)} could not be checked.")
    return caveats


def _guardrails(analysis: InterimAnalysis, arm: str) -> Iterator[tuple[int, TestResult]]:
    """Yields the index and the result of each metric after the deciding one."""
    return enumerate(analysis.results[arm][1:], 1)


def _undecided(analysis: InterimAnalysis) -> str:
    blocked = []
    for arm in analysis.results:
        if worse := [metric for metric, result in _guardrails(analysis, arm) if result.status == "worse"]:
            blocked.append(f"{arm} cannot win, since a guardrail is worse. {_difference(analysis, arm, worse[0])}")
    if blocked:
        return " ".join(blocked[:MAX_LISTED])
    if not analysis.is_testable:
        return _collecting(analysis)
    name = analysis.settings.metrics[0]
    if any(_is_held_back(by_metric[0], analysis.alpha_per_test) for by_metric in analysis.results.values()):
        gap = f"The arms differ a little in the covariate {analysis.settings.covariates[name]}, possibly by chance."
        return f"No verdict on {name} so far. {gap} While they differ, the test without the covariate must agree too."
    return f"No verdict on {name} so far."


def _is_held_back(result: TestResult, alpha: float) -> bool:
    """Says whether the interval alone would give a verdict, if the covariate's adjustment were not doubtful."""
    test = result.test
    size, margin = abs(test.contrast.difference[0]), test.sequence.margin(alpha)[0]
    holds_difference = size > margin and test.p[0] > alpha
    holds_equivalence = size + margin < (test.min_effect or 0) and not test.shows_equivalence(alpha)
    return bool(test.contrast.adjustment and (holds_difference or holds_equivalence))


def _collecting(analysis: InterimAnalysis) -> str:
    """Says what the first challenger's deciding metric is waiting for."""
    result, name = analysis.results[analysis.arms[1]][0], analysis.settings.metrics[0]
    contrast = result.test.contrast
    control, challenger = (round(estimate.rows[0]) for estimate in contrast.estimates)
    text = f"Waiting for {waiting_for(result)}, to test {name}. The arms have {control:,} and {challenger:,} cases."
    if any(estimate.has_uneven_weights[0] for estimate in contrast.estimates):
        effective = " and ".join(f"{size:,.0f}" for size in guarded_sizes(*contrast.estimates)[:, 0])
        text += f" Their weights are unequal, so they count as {effective}."
    many_predictions = MAX_PREDICTIONS_PER_CASE * max(control + challenger, MIN_CASES)
    lacks_cases = contrast.insufficient[0] == InsufficientData.CASES
    if lacks_cases and analysis.mature_allocation.predictions.sum() > many_predictions:
        text += f" Most mature predictions do not count towards {name}. They may lack a score or an outcome."
    return text


def _difference(analysis: InterimAnalysis, arm: str, metric: int) -> str:
    """Returns a sentence with one metric in a challenger and in the control, their difference and its p-value."""
    result, settings = analysis.results[arm][metric], analysis.settings
    contrast = result.test.contrast
    control, challenger, difference = contrast.control[0], contrast.challenger[0], contrast.difference[0]
    margin = result.test.sequence.margin(analysis.alpha_per_test)[0]
    interval = f", from {difference - margin:+.3g} to {difference + margin:+.3g}" if margin > 0 else ""
    relative = f"{difference / abs(control):+.1%}, or " if control else ""
    cases = " and ".join(f"{estimate.rows[0]:,.0f}" for estimate in reversed(contrast.estimates))
    name = settings.metrics[metric]
    if contrast.adjustment and contrast.adjustment.is_applied:
        name += f", adjusted for {settings.covariates[name]},"
    return (
        f"{name} is {challenger:.4g} for {arm} and {control:.4g} for {settings.control}, "
        f"on {cases} cases ({relative}{difference:+.3g}{interval}; p = {result.p:.2g})."
    )
