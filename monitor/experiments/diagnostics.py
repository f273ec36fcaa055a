"""Finds reasons to read an experiment's result with care. They are the report's `warnings`, and never change a verdict.

The module also breaks the effect down by day. The report shows those days, and one warning is based on them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.config.experiment import cappable
from monitor.core.arrays import Floats, Ints, divide
from monitor.core.times import DAY, MIN_TIME, floor, iso
from monitor.experiments.analysis import InterimAnalysis
from monitor.experiments.buckets import ExperimentBuckets
from monitor.experiments.cells import CONTROL, metric_statistic, version_codes_of_arm
from monitor.experiments.contrast import InsufficientData
from monitor.experiments.estimates import ArmEstimate, Strata, StratumWeights
from monitor.experiments.state import ExperimentState
from monitor.experiments.templates import why_incomparable
from monitor.stats.linearization import ZERO

CHANGE_Z = 3.5
"""The standard errors by which earlier and later days must differ. It is high because every split point is tried."""
EFFECT_Z = 2.0
"""An effect can fade or flip only if the earlier days differ from 0 by this many standard errors. For a flip, the later
days must do so too."""
MAX_FADED_SHARE = 0.5
"""An effect has faded if the later days keep at most this share of it."""
TAIL, MAX_TAIL_VARIANCE = 0.01, 0.5
"""Tails are heavy if the largest 1% of the values that are not zero make more than half of the variance."""
COVERAGE_GAP, COVERAGE_Z = 0.02, 4.0
"""Two arms' label coverage is uneven if it differs by over 2% of that coverage, and by over 4 standard errors."""
MAX_LEFT_OUT = 0.01
"""The share of mature predictions that may go uncompared without a warning."""
_TOO_SMALL_A_DAY = InsufficientData.CASES, InsufficientData.CLASSES, InsufficientData.EVENTS


class EffectChange(NamedTuple):
    kind: Literal["fades", "flips"]
    day: int  # the start of the first day after the change
    before: float  # the mean difference until then
    after: float


@dataclass(frozen=True)
class DailyEffect:
    """One challenger's difference from the control in the deciding metric, with an entry for each UTC day."""

    starts: Ints
    difference: Floats
    variance: Floats  # NaN on a day with too few cases
    n: Floats

    def change(self) -> EffectChange | None:
        """Detects an effect that has faded or flipped, as when users try a new feature and then lose interest.

        The days are split where the earlier and the later ones differ most. With enough cases, +0.14 followed by +0.03
        fades, +0.14 followed by -0.05 flips, and +0.14 followed by +0.10 is no change.
        """
        known = self.variance > 0
        weight, starts = 1 / self.variance[known], self.starts[known]
        if len(weight) < 2:
            return None
        # For each possible split point, the inverse-variance means of the days before and after it.
        weights, sums = np.cumsum(weight), np.cumsum(weight * self.difference[known])
        early_weight, late_weight = weights[:-1], np.cumsum(weight[::-1])[-2::-1]
        early, late = sums[:-1] / early_weight, (sums[-1] - sums[:-1]) / late_weight
        z = np.abs(early - late) / np.sqrt(1 / early_weight + 1 / late_weight)
        cut = int(z.argmax())
        had_effect = abs(early[cut]) * np.sqrt(early_weight[cut]) > EFFECT_Z
        kept_share = late[cut] / early[cut] if had_effect else 1
        if z[cut] < CHANGE_Z or kept_share > MAX_FADED_SHARE:
            return None
        flips = kept_share < 0 and abs(late[cut]) * np.sqrt(late_weight[cut]) > EFFECT_Z
        return EffectChange("flips" if flips else "fades", int(starts[cut + 1]), float(early[cut]), float(late[cut]))


class DailyEffects:
    """Computes each challenger's `DailyEffect`. A day's figures are cached until its cells change."""

    def __init__(self, buckets: ExperimentBuckets) -> None:
        self._buckets = buckets
        self._cache: dict[tuple[int, int], tuple[list[Cells], list[float]]] = {}  # by day and arm

    def compute(self, analysis: InterimAnalysis) -> dict[str, DailyEffect]:
        # Split time at each day's first bucket and at each stratum's edge, so that each day is stratified too.
        starts = analysis.mature_allocation.starts
        edges = sorted({*starts[np.unique(starts // DAY, return_index=True)[1]].tolist(), *analysis.edges})
        ranges = zip(edges, self._buckets.read_between("days", edges, with_groups=False), strict=False)
        days = {day: [cells for _, cells in parts] for day, parts in groupby(ranges, lambda part: floor(part[0], DAY))}
        self._cache = {(day, arm): cached for (day, arm), cached in self._cache.items() if day in days}
        effects = {}
        for arm, (name, by_metric) in enumerate(analysis.results.items(), 1):
            figures = np.array([self._figures(analysis, day, arm, cells) for day, cells in days.items()])
            difference, independent_variance, n = figures.reshape(-1, 3).T
            defined = ~np.isnan(difference)
            # Unit groups are not read by day. Units and pairs are assumed to scale each day's variance by the same
            # factor as they scale the whole experiment's variance.
            whole = by_metric[0].test.contrast
            factor = whole.variance[0] / whole.independent_variance[0] if whole.independent_variance[0] > 0 else np.nan
            day_starts, variance = np.array([*days], np.int64), independent_variance * factor
            effects[name] = DailyEffect(day_starts[defined], difference[defined], variance[defined], n[defined])
        return effects

    def _figures(self, analysis: InterimAnalysis, day: int, arm: int, by_stratum: list[Cells]) -> list[float]:
        """Returns one day's difference, its variance if all cases were independent, and the challenger's cases."""
        cached_cells, figures = self._cache.get((day, arm), ([], []))
        # Cells that have not changed are the same objects. The cache keeps them alive, so their ids cannot be reused.
        if [*map(id, cached_cells)] != [*map(id, by_stratum)]:
            contrast = analysis.design.contrast(Strata.one_sample(by_stratum), metric=0, arm=arm)
            variance = np.nan if contrast.insufficient[0] in _TOO_SMALL_A_DAY else contrast.independent_variance[0]
            figures = [contrast.difference[0], variance, contrast.estimates[1].rows[0]]
            self._cache[day, arm] = by_stratum, figures
        return figures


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
        text = f"Predictions read before {iso(state.created_after)}, when this definition took effect, are not in it."
        yield "started_late", f"{text} `replay` can test them from files."
    changed = [
        arm
        for arm in analysis.arms
        if model.threshold_of(arm, model.threshold) != model.threshold_of(arm, state.thresholds)
    ]
    if changed:
        text = f"The threshold of {', '.join(changed)} has changed since the experiment began"
        yield "threshold_changed", f"{text}, so its results mix the two. Set `start` to begin again."
    if settings.paired and (values := [name for name in settings.metrics if name in model.values]):
        yield "shared_values", f"An id has one {', '.join(values)} whichever version scored it, so no pair can differ."


def _unit_problems(analysis: InterimAnalysis, state: ExperimentState) -> Diagnostics:
    if not state.units_in_two_arms:
        return
    text = f"{state.units_in_two_arms:,} units were seen in more than one arm, which blurs the difference between arms."
    yield "units_in_two_arms", f"{text} Assign each unit by a hash of its id, and set `start` if that began later."
    if (test := analysis.sample_ratio) and test.earlier_units > test.units.sum():
        text = f"The sample-ratio check has only the {test.units.sum():,.0f} units that were new"
        yield "few_new_units", f"{text} once a challenger ran. With `start` set, it would have them all."


def _left_out(analysis: InterimAnalysis, mature: list[int], compared: list[int]) -> Diagnostics:
    total, left_out = sum(mature), sum(mature) - sum(compared)
    if sum(count > 0 for count in mature) > 1 and left_out > MAX_LEFT_OUT * total:
        source = "ids that not every version scored" if analysis.settings.paired else "times when one arm ran alone"
        yield "left_out", f"{left_out:,} of {total:,} mature predictions are left out: they are of {source}."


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
                f"{own}; in {analysis.settings.control} it {control}. Check that it is fixed before a unit enters "
                "the experiment. If it is, the arms have different traffic, which may bias the unadjusted test too."
            )
            yield "covariate_imbalance", text
        elif not any(each.varies[0] for each in tested.values()):
            is_absent = all(np.isnan(each.means).all() for each in tested.values())
            cause = "is a number in no mature prediction" if is_absent else "explains none of its variance"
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
        chance = f"Chance does that in at most {analysis.settings.alpha:.0%} of experiments"
        yield "aa_failed", f"{text} {chance}; else the test misfits this data."
