"""An experiment's state in a sentence or two."""

from collections.abc import Iterator

from monitor.experiments import contrast
from monitor.experiments.contrast import Lack
from monitor.experiments.look import Look, Split
from monitor.experiments.state import Verdict
from monitor.experiments.verdict import Judged

WAITING_FOR = {
    Lack.CASES: f"{contrast.FEWEST_CASES} mature cases in each arm",
    Lack.UNITS: "about 100 units in each arm, none with a quarter of its cases",
    Lack.CLASSES: f"{contrast.FEWEST_OF_A_CLASS} cases of each class in each arm",
    Lack.EVENTS: f"enough cases to expect {contrast.FEWEST_EVENTS} of the rarer outcome in each arm",
    Lack.DIFFERENCES: f"{contrast.FEWEST_DIFFERING} ids on which the versions differ",
    Lack.SPREAD: "values that vary",
}


def mismatch(split: Split, arms: list[str]) -> str:
    shares = zip(arms, split.units / split.units.sum(), split.planned, strict=True)
    listed = ", ".join(f"{arm} has {share:.1%} (planned {planned:.1%})" for arm, share, planned in shares)
    return (
        f"Of {split.units.sum():,.0f} units, {listed}. That is not chance, so there is no verdict. Look for an arm "
        "that loses events. After a roll-out, set `end` to when that began; after a ramp, a new `start` begins afresh."
    )


def decision(look: Look, verdict: Verdict, winner: str | None) -> str:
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
    return " ".join([lead, *(_difference(look, str(arm), 0) for arm in shown), *caveat])


def undecided(look: Look) -> str:
    """Once there is mature data."""
    if blocked := list(_blocked(look)):
        return " ".join(blocked[:3])
    first = [judged[0] for judged in look.judged.values()]
    name = look.design.settings.metrics[0]
    if all(each.standing == "collecting" for each in first):
        a, b = (round(side.rows.n[0]) for side in first[0].test.contrast.sides)
        lacking = first[0].test.contrast.lack[0] == Lack.CASES and look.mature.predictions.sum() > 4 * max(a + b, 100)
        cause = " Most mature predictions do not count for it, as when they lack a score or an outcome." * bool(lacking)
        return f"Waiting for {waiting_for(first[0])}, to test {name}. The arms have {a:,} and {b:,} cases.{cause}"
    return f"No verdict on {name} so far."


def waiting_for(judged: Judged) -> str | None:
    return WAITING_FOR[Lack(judged.test.contrast.lack[0])] if judged.standing == "collecting" else None


def _blocked(look: Look) -> Iterator[str]:
    for arm, judged in look.judged.items():
        for at in [at for at, each in enumerate(judged) if at and each.standing == "worse"][:1]:
            yield f"{arm} cannot win, since a guardrail is worse. {_difference(look, arm, at)}"


def _difference(look: Look, arm: str, metric: int) -> str:
    judged, settings = look.judged[arm][metric], look.design.settings
    c = judged.test.contrast
    d, margin = c.difference[0], judged.test.precision.margin(look.alpha_each)[0]
    interval = f", from {d - margin:+.3g} to {d + margin:+.3g}" if margin > 0 else ""
    return (
        f"{settings.metrics[metric]} is {c.value[0]:.4g} for {arm} and {c.control[0]:.4g} for {settings.control} "
        f"({d:+.3g}{interval}; p = {judged.p:.2g})."
    )
