"""Says in one sentence whether to ship an experiment's challenger. The page and the terminal both lead with it.

The report's verdict `winner` may name the control, and `running` may hide a challenger that a guardrail has blocked.
The advice tells those cases apart, and only a challenger that can be shipped gets the level `ok`. Changes are in
percent of the control's value.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from monitor.experiments.results import Comparison, Result
from monitor.export.format import duration_in_words, listed, percent

MAX_DESCRIBED = 3
"""The most challengers, or guardrails of one challenger, whose figures a sentence gives."""

_Comparisons = Mapping[str, Comparison]
"""One challenger's comparisons by metric, starting with the deciding metric."""


class Advice(NamedTuple):
    level: Literal["ok", "info", "unjudged", "warning", "critical"]  # also a CSS class of the page
    label: str  # a word or two, such as "Blocked"
    sentence: str


def shipping_advice(result: Result) -> Advice:
    """Returns what to do about an experiment, and why."""
    arms, control, winner = result["arms"], result["control"], result["winner"]
    if result["verdict"] == "invalid":
        reason = "the arms' shares are not the planned ones, so the arms cannot be compared"
        return Advice("critical", "Invalid", f"Do not ship on this result: {reason}.")
    losers = [arm for arm, comparisons in arms.items() if _has_lost(comparisons)]
    if winner == control:
        return Advice("warning", "Control wins", f"Keep {control}, and do not ship {_losses(arms, [*arms])}.")
    if winner is not None and winner in arms and winner not in losers:
        return _ship(winner, arms[winner])
    if arms and len(losers) == len(arms):
        label = "Blocked" if any(_guardrails_with(arms[arm], "worse") for arm in arms) else "Behind"
        return Advice("warning", label, f"Do not ship {_losses(arms, losers)}.")
    others = [arm for arm in arms if arm not in losers]
    advice = _equivalent(result, others) if result["verdict"] == "equivalent" else _undecided(result, others)
    if losers:
        return Advice("warning", advice.label, f"{advice.sentence[:-1]}; do not ship {_losses(arms, losers)}.")
    return advice


def _ship(arm: str, comparisons: _Comparisons) -> Advice:
    figures = _figures(comparisons)
    if untested := _guardrails_with(comparisons, "collecting"):
        return Advice("warning", f"Winner: {arm}", f"Check {listed(untested)} before you ship {arm}: {figures}.")
    return Advice("ok", f"Winner: {arm}", f"Ship {arm}: {figures}.")


def _equivalent(result: Result, arms: list[str]) -> Advice:
    gain = f"gains less than {result['min_effect']:g} in {result['metrics'][0]}"
    figures = _figures_of_each(result, arms)
    return Advice(
        "unjudged", "Equivalent", f"Ship {listed(arms, 'or')} only for other reasons, as it {gain}: {figures}."
    )


def _undecided(result: Result, arms: list[str]) -> Advice:
    deciding = result["metrics"][0]
    tested = [arm for arm in arms if result["arms"][arm][deciding]["verdict"] != "collecting"]
    names = listed(tested or arms, "or") or "anything"
    reason = _figures_of_each(result, tested) if tested else f"{deciding} cannot be tested"
    if result["ended"]:
        return Advice("unjudged", "No verdict", f"Do not ship {names} on this result, which has no verdict: {reason}.")
    if not tested:
        return Advice("unjudged", "Collecting", f"Do not ship {names} yet: {reason} so far.")
    left = f", with about {duration_in_words(seconds)} to go" if (seconds := result["seconds_left"]) else ""
    return Advice("info", "Running", f"Do not ship {names} yet, as there is no verdict{left}: {reason}.")


def _guardrails_with(comparisons: _Comparisons, verdict: str) -> list[str]:
    return [name for name in [*comparisons][1:] if comparisons[name]["verdict"] == verdict]


def _has_lost(comparisons: _Comparisons) -> bool:
    """Whether a guardrail is worse, or the deciding metric is worse by enough to matter."""
    deciding = next(iter(comparisons.values()))
    return bool(_guardrails_with(comparisons, "worse")) or (
        deciding["verdict"] == "worse" and not deciding["equivalent"]
    )


def _losses(arms: Mapping[str, _Comparisons], losers: list[str]) -> str:
    """Completes "do not ship ..." with the challengers that have lost, and what each is worse in."""
    reasons = {}
    for arm in losers:
        (deciding, comparison), *_ = arms[arm].items()
        worse = [f"the guardrail {_change(name, arms[arm][name])}" for name in _guardrails_with(arms[arm], "worse")]
        if not worse or comparison["verdict"] == "worse":
            worse.insert(0, _change(deciding, comparison))
        although = f", although {_change(deciding, comparison)}" if comparison["verdict"] == "better" else ""
        reasons[arm] = listed(worse) + although
    return f"{listed(losers, 'or')}: {_by_arm(reasons)}"


def _figures_of_each(result: Result, arms: list[str]) -> str:
    return _by_arm({arm: _figures(result["arms"][arm]) for arm in arms})


def _by_arm(clauses: Mapping[str, str]) -> str:
    """Joins a clause about each challenger. With several challengers, each clause says which one it is about."""
    if len(clauses) == 1:
        return next(iter(clauses.values()))
    return "; ".join(f"for {arm}, {clause}" for arm, clause in [*clauses.items()][:MAX_DESCRIBED])


def _figures(comparisons: _Comparisons) -> str:
    """Describes the deciding metric and the guardrails of a challenger that no guardrail blocks."""
    deciding, *guardrails = (
        _change(name, comparison, ", within noise" if at and comparison["verdict"] == "undecided" else "")
        for at, (name, comparison) in enumerate(comparisons.items())
    )
    if not guardrails:
        return deciding
    if len(guardrails) == 1:
        return f"{deciding}, and the guardrail {guardrails[0]}"
    return f"{deciding}, and of the guardrails {listed(guardrails)}"


def _change(metric: str, comparison: Comparison, remark: str = "") -> str:
    """Returns a clause such as "recall is up 4.0% (+1.2% to +6.9%)". A `remark` follows the interval.

    If the control's value is 0, or too near it for a percentage to have an interval, the metric's unit is used.
    """
    difference, low, high = comparison["difference"], comparison["low"], comparison["high"]
    if difference is None or comparison["verdict"] == "collecting":
        return f"{metric} is not tested yet"
    relative, relative_low, relative_high = (comparison[key] for key in ("relative", "relative_low", "relative_high"))
    size, bounds = f"{abs(difference):.3g}", ""
    if relative is not None and relative_low is not None and relative_high is not None:
        size = percent(abs(relative))
        bounds = f" ({percent(relative_low, '+')} to {percent(relative_high, '+')}{remark})"
    elif low is not None and high is not None:
        bounds = f" ({low:+.3g} to {high:+.3g}{remark})"
    if not difference:
        return f"{metric} is unchanged{bounds}"
    return f"{metric} is {'up' if difference > 0 else 'down'} {size}{bounds}"
