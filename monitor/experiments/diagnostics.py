"""Reasons to read an experiment's result with care. None of them changes the verdict."""

from collections.abc import Iterator, Mapping

import numpy as np

from monitor.aggregates.statistics import Stat
from monitor.config.experiment import cappable
from monitor.config.model import ModelSettings
from monitor.core.times import MIN_TIME, iso
from monitor.experiments.analysis import InterimAnalysis
from monitor.experiments.arm_cells import code, metric_statistic
from monitor.experiments.contrast import HALVES
from monitor.experiments.days import Daily
from monitor.experiments.estimates import ArmEstimate
from monitor.experiments.results import ArmTraffic
from monitor.experiments.state import ExperimentState
from monitor.stats.linearization import ZERO

TAIL, TAIL_SHARE = 0.01, 0.5
"""Tails are heavy when this share of the values that are not zero holds that share of the variance."""
COVERAGE_GAP, COVERAGE_Z = 0.02, 4.0
MAX_LEFT_OUT = 0.01

Diagnostics = Iterator[tuple[str, str]]
"""Each with its kind."""


def cautions(
    look: InterimAnalysis,
    state: ExperimentState,
    days: Mapping[str, Daily] | None,
    traffic: Mapping[str, ArmTraffic],
) -> Diagnostics:
    """`days` is None where the predictions have no times."""
    settings, model = look.design.settings, look.design.model
    if days is None and (settings.start is not None or settings.end is not None or settings.min_duration):
        yield (
            "no_times",
            "The predictions have no ts, so `start`, `end` and `min_duration` cannot work. Leave them out.",
        )
    yield from _of_setup(look, state, model)
    yield from _of_traffic(look, state, traffic)
    yield from _heavy_tails(look, model)
    if not look.design.settings.paired:
        yield from _uneven_outcomes(look, model)
    names = look.design.settings.metrics
    if loud := [name for name, each in zip(names, look.halves, strict=True) if each.standing in ("better", "worse")]:
        chance = f"Chance does that in at most {look.design.settings.alpha:.0%} of experiments"
        text = (
            f"Two random halves of the control differ in {', '.join(loud)}. {chance}; else the test misfits this data."
        )
        yield "aa_failed", text
    for arm, daily in (days or {}).items():
        if change := daily.change():
            kind, time, early, late = change
            text = f"The effect of {arm} on {names[0]} {kind}: {early:+.3g} before {iso(time)[:10]}, {late:+.3g} since."
            yield f"effect_{kind}", f"{text} The difference shown is their average, and may not last."


def _of_setup(look: InterimAnalysis, state: ExperimentState, model: ModelSettings) -> Diagnostics:
    settings = look.design.settings
    if settings.start is not None and state.opened > max(settings.start, MIN_TIME):
        text = f"Predictions read before {iso(state.opened)}, when this definition took effect, are not in it."
        yield "started_late", f"{text} `replay` can test them from files."
    if moved := [
        arm
        for arm in look.arms
        if model.threshold_of(arm, model.threshold) != model.threshold_of(arm, state.thresholds)
    ]:
        text = (
            f"The threshold of {', '.join(moved)} has changed since the experiment began, so its results mix the two."
        )
        yield "threshold_changed", f"{text} Set `start` to begin again."
    if settings.paired and (shared := [name for name in settings.metrics if name in model.values]):
        yield "shared_values", f"An id has one {', '.join(shared)} whichever version scored it, so no pair can differ."


def _of_traffic(look: InterimAnalysis, state: ExperimentState, traffic: Mapping[str, ArmTraffic]) -> Diagnostics:
    if state.in_two_arms:
        text = f"{state.in_two_arms:,} units were seen in more than one arm, which blurs the difference between arms."
        yield "units_in_two_arms", f"{text} Assign each unit by a hash of its id, and set `start` if that began later."
        if look.split and look.split.earlier > look.split.units.sum():
            text = f"The sample-ratio check has only the {look.split.units.sum():,.0f} units that were new"
            yield "few_new_units", f"{text} once a challenger ran. With `start` set, it would have them all."
    mature = sum(arm["mature"] for arm in traffic.values())
    compared = sum(arm["compared"] for arm in traffic.values())
    if sum(arm["mature"] > 0 for arm in traffic.values()) > 1 and mature - compared > MAX_LEFT_OUT * mature:
        whose = "ids that not every version scored" if look.design.settings.paired else "times when one arm ran alone"
        yield "left_out", f"{mature - compared:,} of {mature:,} mature predictions are left out: they are of {whose}."


def _heavy_tails(look: InterimAnalysis, model: ModelSettings) -> Diagnostics:
    for at, name in enumerate(look.design.settings.metrics):
        sides = [side for judged in look.judged.values() for side in judged[at].test.contrast.sides]
        tails = [tail for side in sides if look.design.measures[at].binning.is_mean and (tail := _tail(side))]
        if tails and name not in look.design.settings.cap:
            share, bound = max(tails)
            text = f"{name} has heavy tails: the largest {TAIL:.0%} of cases make {share:.0%} of its variance."
            remedy = f" A new test with `cap: {{{name}: {float(f'{bound:.2g}'):g}}}` would decide sooner."
            yield "heavy_tails", text + remedy if name in cappable(model) else text


def _tail(side: ArmEstimate) -> tuple[float, float] | None:
    """The tail's share of the variance and where it starts, if it is heavy."""
    rows, mean = side.rows, side.value[0]
    squares = rows["squared"] - 2 * mean * rows["value"] + mean**2 * rows.count
    sizes = np.abs(rows.mean("value"))
    order = np.argsort(-sizes)
    in_tail = np.cumsum(rows.count[order]) <= TAIL * rows.count[rows.cell != ZERO].sum()
    if not in_tail.any() or squares[order[in_tail]].sum() <= TAIL_SHARE * squares.sum():
        return None
    return float(squares[order[in_tail]].sum() / squares.sum()), float(sizes[order[~in_tail][0]])


def _uneven_outcomes(look: InterimAnalysis, model: ModelSettings) -> Diagnostics:
    """An outcome that is there for more of one arm's predictions may be there for other kinds of them."""
    samples, names = look.samples, look.design.settings.metrics
    stats = {"a label": Stat.LABELLED} if model.labels.absent == "unknown" and {*names} - {*model.values} else {}
    stats |= {name: metric_statistic(at) for at, name in enumerate(names) if name in model.values}
    for arm, name in enumerate(look.arms[1:], 1):
        sides = HALVES, (code(arm),)
        weights = samples.weights(*sides)
        sizes = np.array([weight @ samples.by_piece(codes) for codes, weight in zip(sides, weights, strict=True)])
        for what, stat in stats.items() if sizes.all() else ():
            have = np.array([weight @ samples.by_piece(c, stat) for c, weight in zip(sides, weights, strict=True)])
            (control, own), pooled = have / sizes, min(have.sum() / sizes.sum(), 1)
            per_unit = look.allocation.predictions.sum() / max(look.allocation.units.sum(), 1)
            error = np.sqrt(pooled * (1 - pooled) * (1 / sizes).sum() * per_unit)
            if abs(own - control) > max(COVERAGE_GAP * pooled, COVERAGE_Z * error):
                text = f"{own:.1%} of the predictions of {name} have {what}, against {control:.1%} of the control's."
                yield "uneven_outcomes", f"{text} The arms may be compared on different kinds of case."
