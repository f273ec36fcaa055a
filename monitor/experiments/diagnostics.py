"""Finds reasons to read an experiment's result with care. These `warnings` never change a verdict."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.config.experiment import cappable
from monitor.core.arrays import divide
from monitor.core.times import MIN_TIME, iso
from monitor.experiments.analysis import InterimAnalysis
from monitor.experiments.cells import CONTROL, metric_statistic, version_codes_of_arm
from monitor.experiments.daily import DailyEffect
from monitor.experiments.estimates import ArmEstimate, Strata, StratumWeights
from monitor.experiments.state import ExperimentState
from monitor.experiments.templates import why_incomparable
from monitor.stats.linearization import ZERO

TAIL, MAX_TAIL_VARIANCE = 0.01, 0.5
"""Tails are heavy if the largest 1% of the values that are not zero make more than half of the variance."""
COVERAGE_GAP, COVERAGE_Z = 0.02, 4.0
"""Two arms' label coverage is uneven if it differs by over 2% of that coverage, and by over 4 standard errors."""
MAX_LEFT_OUT = 0.01
"""The share of mature predictions that may go uncompared without a warning."""


Diagnostics = Iterator[tuple[str, str]]
"""The kind and the text of each warning. docs/experiments.md lists the kinds."""


def diagnose(
    analysis: InterimAnalysis,
    state: ExperimentState,
    daily_effects: Mapping[str, DailyEffect] | None,
    mature: list[int],
    compared: list[int],
) -> Diagnostics:
    """Yields every warning that applies.

    `daily_effects` is None if the predictions have no timestamps. `mature` has each arm's mature predictions, and
    `compared` says how many of them are in a comparison.
    """
    settings = analysis.settings
    if daily_effects is None and (settings.start is not None or settings.end is not None or settings.min_duration):
        text = "The predictions have no ts, so `start`, `end` and `min_duration` cannot work. Leave them out."
        yield "no_times", text
    if state.incomparable:
        yield "selective_labels", why_incomparable(state.incomparable)
    yield from _setup_problems(analysis, state)
    yield from _unit_problems(analysis, state)
    yield from _left_out(analysis, mature, compared)
    yield from _heavy_tails(analysis)
    yield from _covariate_problems(analysis)
    if not settings.paired:
        yield from _uneven_outcomes(analysis)
    yield from _aa_failure(analysis)
    for arm, effect in (daily_effects or {}).items():
        if change := effect.change():
            figures = f"{change.before:+.3g} before {iso(change.day)[:10]}, {change.after:+.3g} since"
            text = f"The effect of {arm} on {settings.metrics[0]} {change.kind}: {figures}."
            yield f"effect_{change.kind}", f"{text} The difference shown is their average, and may not last."


def _setup_problems(analysis: InterimAnalysis, state: ExperimentState) -> Diagnostics:
    settings, model = analysis.settings, analysis.design.model
    if settings.start is not None and state.created_after > max(settings.start, MIN_TIME):
        text = f"The experiment was configured at {iso(state.created_after)}, and lacks the earlier predictions."
        yield "started_late", f"{text} To include them, run `replay` on files."
    changed = [
        arm
        for arm in analysis.arms
        if model.threshold_of(arm, model.threshold) != model.threshold_of(arm, state.thresholds)
    ]
    if changed:
        text = f"The threshold of {', '.join(changed)} has changed since the experiment began"
        yield "threshold_changed", f"{text}, so the results mix both. Set a new `start` to begin again."
    if settings.paired and (values := [name for name in settings.metrics if name in model.values]):
        text = (
            f"All versions that score an id share its {', '.join(values)}, so a paired test cannot find a difference."
        )
        yield "shared_values", text


def _unit_problems(analysis: InterimAnalysis, state: ExperimentState) -> Diagnostics:
    if not state.units_in_two_arms:
        return
    text = f"{state.units_in_two_arms:,} units were seen in more than one arm, which blurs the difference between arms."
    yield "units_in_two_arms", f"{text} Assign each unit by a hash of its id, and set `start` to when you began to."
    if (test := analysis.sample_ratio) and test.earlier_units > test.units.sum():
        text = f"The sample-ratio check uses only the {test.units.sum():,.0f} units that were first seen"
        yield "few_new_units", f"{text} after a challenger started. Set `start` to make it use all units."


def _left_out(analysis: InterimAnalysis, mature: list[int], compared: list[int]) -> Diagnostics:
    total, left_out = sum(mature), sum(mature) - sum(compared)
    if sum(count > 0 for count in mature) > 1 and left_out > MAX_LEFT_OUT * total:
        source = "ids that not every version scored" if analysis.settings.paired else "times when one arm ran alone"
        yield "left_out", f"{left_out:,} of {total:,} mature predictions are left out. They come from {source}."


def _heavy_tails(analysis: InterimAnalysis) -> Diagnostics:
    """Warns of a mean whose variance comes from a few huge values, since its test then needs far more cases."""
    design = analysis.design
    for metric, name in enumerate(analysis.settings.metrics):
        if not design.linearizations[metric].binning.is_mean or name in (*analysis.settings.cap, *design.incomparable):
            continue
        contrasts = [by_metric[metric].test.contrast for by_metric in analysis.results.values()]
        tails = [tail for contrast in contrasts for estimate in contrast.estimates if (tail := _heavy_tail(estimate))]
        if tails:
            share, cap = max(tails)
            text = f"{name} has heavy tails: the largest {TAIL:.0%} of cases make {share:.0%} of its variance."
            if name in cappable(design.model):
                text += f" A new test with `cap: {{{name}: {float(f'{cap:.2g}'):g}}}` would decide sooner."
            yield "heavy_tails", text


def _heavy_tail(estimate: ArmEstimate) -> tuple[float, float] | None:
    """Returns the tail's share of the variance and the size at which the tail begins, or None if it is not heavy."""
    histogram, mean = estimate.histogram, estimate.value[0]
    squares = histogram["squared"] - 2 * mean * histogram["value"] + mean**2 * histogram.weight
    squares = squares * histogram.cases.typical_weight
    sizes = np.abs(histogram.mean("value"))
    order = np.argsort(-sizes)
    in_tail = np.cumsum(histogram.weight[order]) <= TAIL * histogram.weight[histogram.cell != ZERO].sum()
    tail_squares = squares[order[in_tail]].sum()
    if not in_tail.any() or tail_squares <= MAX_TAIL_VARIANCE * squares.sum():
        return None
    return float(tail_squares / squares.sum()), float(sizes[order[~in_tail][0]])


def _covariate_problems(analysis: InterimAnalysis) -> Diagnostics:
    """Warns of a covariate that is not used, because it differs between the arms or because it explains nothing."""
    for name, field in analysis.settings.covariates.items():
        tested = {arm: each for arm, each in analysis.adjustments(name).items() if not np.isnan(each.balance_p[0])}
        if not tested:
            continue
        if name in analysis.design.unbalanced:
            arm = min(tested, key=lambda arm: tested[arm].balance_p[0])
            control, own = map(_describe_covariate, tested[arm].means[:, 0], tested[arm].missing[:, 0])
            text = (
                f"The covariate {field} differs between the arms, so {name} is tested without it. In {arm} it "
                f"{own}; in {analysis.settings.control} it {control}. Check that {field} is measured before a unit "
                "enters the experiment. If so, the arms get different traffic, which may bias the unadjusted test too."
            )
            yield "covariate_imbalance", text
        elif not any(each.varies[0] for each in tested.values()):
            is_absent = all(np.isnan(each.means).all() for each in tested.values())
            cause = "is missing from every mature prediction" if is_absent else "explains none of its variance"
            yield "covariate_unused", f"{name} is tested as if it had no covariate, since {field} {cause}."


def _describe_covariate(mean: float, missing: float) -> str:
    if np.isnan(mean):
        return "is always missing"
    return f"averages {mean:.4g}" + (f" and is missing for {missing:,.0f} predictions" if missing else "")


def _uneven_outcomes(analysis: InterimAnalysis) -> Diagnostics:
    """Warns if one arm has an outcome for a larger share of its predictions than the other.

    If 90% of the control's users leave a rating and 70% of the challenger's, the missing 20% may be the unhappy ones.
    The challenger's mean rating would then be higher although it is no better.

    The shares are by weight, so arms may be labelled at different rates if the outcomes' weights make up for that.
    """
    strata, names, model = analysis.strata, analysis.settings.metrics, analysis.design.model
    outcomes: dict[str, Statistic] = {}
    if model.labels.absent == "unknown" and any(name not in model.values for name in names):
        outcomes["a label"] = Stat.LABELLED
    outcomes |= {name: metric_statistic(metric) for metric, name in enumerate(names) if name in model.values}
    per_unit = analysis.allocation.predictions.sum() / max(analysis.allocation.units.sum(), 1)
    for arm, name in enumerate(analysis.arms[1:], 1):
        pair = version_codes_of_arm(CONTROL), version_codes_of_arm(arm)
        weights = strata.weights(*pair)
        predictions = _totals(strata, pair, weights, Stat.PREDICTIONS).weight
        if not predictions.all():
            continue
        for outcome, statistic in outcomes.items():
            present = _totals(strata, pair, weights, statistic)
            (control, own), pooled = present.weight / predictions, present.weight.sum() / predictions.sum()
            # A prediction's typical weight is 1 here. Without weights, `spread` is the binomial p (1 - p).
            typical = np.where(present.weight > 0, divide(present.squares, present.weight), 1)
            spread = np.maximum(pooled * typical - pooled**2 * (2 * np.minimum(typical, 1) - 1), 0)
            # To be safe, all predictions of a unit are taken to have or lack their outcomes together.
            error = np.sqrt((spread / predictions).sum() * per_unit)
            if abs(own - control) > max(COVERAGE_GAP * pooled, COVERAGE_Z * error):
                text = f"{own:.1%} of the predictions of {name} have {outcome}, against {control:.1%} of the control's"
                text += ", by weight." if present.is_weighted else "."
                yield "uneven_outcomes", f"{text} The arms may be compared on different kinds of case."


def _totals(
    strata: Strata, arms: Sequence[Sequence[int]], weights: Sequence[StratumWeights], statistic: Statistic
) -> Tally:
    """Returns a statistic's rows under the strata's weights, with an entry for each of two arms."""
    a, b = (own.apply(strata.cases(codes, statistic)) for codes, own in zip(arms, weights, strict=True))
    return a.map(lambda each: np.array([each.sum(), 0])) + b.map(lambda each: np.array([0, each.sum()]))


def _aa_failure(analysis: InterimAnalysis) -> Diagnostics:
    results = zip(analysis.settings.metrics, analysis.aa_results, strict=True)
    if failed := [name for name, result in results if result.is_significant]:
        text = f"Two random halves of the control differ in {', '.join(failed)}."
        chance = f"This happens by chance in at most {analysis.settings.alpha:.0%} of experiments."
        yield "aa_failed", f"{text} {chance} Otherwise the test does not suit this data, and its verdict may be wrong."
