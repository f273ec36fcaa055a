"""An experiment's state in a sentence or two."""

from collections.abc import Iterator
from itertools import compress

from monitor.core.arrays import Bools
from monitor.core.times import about
from monitor.experiments import contrast
from monitor.experiments.analysis import InterimAnalysis, SampleRatioTest, TestResult
from monitor.experiments.arm_cells import CONTROL
from monitor.experiments.contrast import InsufficientData
from monitor.experiments.state import ExperimentState, Verdict

WAITING_FOR = {
    InsufficientData.CASES: f"{contrast.MIN_CASES} mature cases in each arm",
    InsufficientData.UNITS: "about 100 units in each arm, none with a quarter of its cases",
    InsufficientData.CLASSES: f"{contrast.MIN_OF_A_CLASS} cases of each class in each arm",
    InsufficientData.EVENTS: f"enough cases to expect {contrast.MIN_EVENTS} of the rarer outcome in each arm",
    InsufficientData.DIFFERENCES: f"{contrast.MIN_DIFFERING} ids on which the versions differ",
    InsufficientData.SPREAD: "values that vary",
}


def summary(look: InterimAnalysis, state: ExperimentState, learning: list[int]) -> str:
    """`learning` has the arms whose label delay is not known yet."""
    if state.mismatch and look.split and look.split.is_off(True):
        return _mismatch(look.split, look.arms)
    if state.decision:
        return _decision(look, state.decision.verdict, state.decision.winner)
    sending = look.allocation.predictions.sum(axis=0) > 0
    if not (sending[CONTROL] and sending[1:].any()):
        return _silent(look.arms, sending, state.outside)
    if learning:
        whose = ", ".join(look.arms[arm] for arm in learning)
        return f"Waiting until the label delay of {whose} is learned. Setting `labels.mature_after` skips that."
    if look.edges and look.is_too_soon:
        left = about(look.design.settings.min_duration - look.span)
        return f"No verdict before `min_duration`: the arms need {left} more of mature time side by side."
    ended = " It has ended, so the classical tests are valid if that end was planned." if look.has_ended else ""
    return _undecided(look) + ended


def _silent(arms: list[str], sending: Bools, outside: int) -> str:
    silent, seen = (", ".join(compress(arms, chosen)) for chosen in (~sending, sending))
    return (
        f"Waiting for predictions of {silent or f'an arm other than {seen}'}."
        + f" {outside:,} predictions are of other arms." * bool(outside)
        + f" The arms seen are {seen}." * bool(silent and seen)
    )


def _mismatch(split: SampleRatioTest, arms: list[str]) -> str:
    shares = zip(arms, split.units / split.units.sum(), split.planned, strict=True)
    listed = ", ".join(f"{arm} has {share:.1%} (planned {planned:.1%})" for arm, share, planned in shares)
    return (
        f"Of {split.units.sum():,.0f} units, {listed}. That is not chance, so there is no verdict. Look for an arm "
        "that loses events. After a roll-out, set `end` to when that began; after a ramp, a new `start` begins afresh."
    )


def _decision(look: InterimAnalysis, verdict: Verdict, winner: str | None) -> str:
    """For `winner` and `equivalent`."""
    settings = look.design.settings
    if verdict == "equivalent":
        lead = f"No arm beats {settings.control} by {settings.min_effect:g} or more in {settings.metrics[0]}."
    else:
        lead = f"The control {winner} wins." if winner == settings.control else f"{winner} wins."
    shown = [winner] if winner in look.judged else list(look.judged)[:3]
    guarded = [] if winner == settings.control else [look.judged[str(arm)] for arm in shown]
    unchecked = [
        name
        for at, name in enumerate(settings.metrics)
        if at and any(each[at].standing == "collecting" for each in guarded)
    ]
    caveat = [f"There is too little data to check {', '.join(unchecked)}."] * bool(unchecked)
    doubts = [] if winner == settings.control else [text for arm in shown for text in _in_doubt(look, str(arm))]
    return " ".join([lead, *(_difference(look, str(arm), 0) for arm in shown), *doubts[:3], *caveat])


def _in_doubt(look: InterimAnalysis, arm: str) -> Iterator[str]:
    """A guardrail that does not block may still be worse."""
    for at, judged in enumerate(look.judged[arm]):
        if at and judged.standing == "undecided" and judged.gain < 0:
            yield f"A guardrail is behind, which may be chance: {_difference(look, arm, at)}"


def _undecided(look: InterimAnalysis) -> str:
    if blocked := list(_blocked(look)):
        return " ".join(blocked[:3])
    first = [judged[0] for judged in look.judged.values()]
    name = look.design.settings.metrics[0]
    if not look.is_testable:
        a, b = (round(side.rows.n[0]) for side in first[0].test.contrast.sides)
        lacking = first[0].test.contrast.lack[0] == InsufficientData.CASES and look.mature.predictions.sum() > 4 * max(
            a + b, 100
        )
        cause = " Most mature predictions do not count for it, as when they lack a score or an outcome." * bool(lacking)
        return f"Waiting for {waiting_for(first[0])}, to test {name}. The arms have {a:,} and {b:,} cases.{cause}"
    return f"No verdict on {name} so far."


def waiting_for(judged: TestResult) -> str | None:
    return WAITING_FOR[InsufficientData(judged.test.contrast.lack[0])] if judged.standing == "collecting" else None


def _blocked(look: InterimAnalysis) -> Iterator[str]:
    for arm, judged in look.judged.items():
        for at in [at for at, each in enumerate(judged) if at and each.standing == "worse"][:1]:
            yield f"{arm} cannot win, since a guardrail is worse. {_difference(look, arm, at)}"


def _difference(look: InterimAnalysis, arm: str, metric: int) -> str:
    judged, settings = look.judged[arm][metric], look.design.settings
    c = judged.test.contrast
    d, margin = c.difference[0], judged.test.precision.margin(look.alpha_each)[0]
    interval = f", from {d - margin:+.3g} to {d + margin:+.3g}" if margin > 0 else ""
    relative = f"{d / abs(c.control[0]):+.1%}, or " if c.control[0] else ""
    cases = " and ".join(f"{side.rows.n[0]:,.0f}" for side in reversed(c.sides))
    return (
        f"{settings.metrics[metric]} is {c.value[0]:.4g} for {arm} and {c.control[0]:.4g} for {settings.control}, "
        f"on {cases} cases ({relative}{d:+.3g}{interval}; p = {judged.p:.2g})."
    )
