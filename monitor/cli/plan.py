"""Implements `plan`, which checks its options and asks `monitor.experiments.plan` for an experiment's sample size."""

import math
from dataclasses import asdict
from typing import Annotated

import typer

from monitor.cli.options import Json
from monitor.cli.printing import print_json, say
from monitor.core.errors import UserError
from monitor.experiments import plan as planning
from monitor.stats.sequential import POWER

Number = float | None


def plan(
    effect: Annotated[str, typer.Option(metavar="SIZE", help="The difference to detect: 0.01, or relative, as 5%.")],
    rate: Annotated[Number, typer.Option(help="The control's proportion, such as its accuracy or conversion.")] = None,
    mean: Annotated[Number, typer.Option(help="The control's mean; needed only for a relative effect.")] = None,
    sd: Annotated[Number, typer.Option(help="For a mean: the standard deviation of one case.")] = None,
    auc: Annotated[Number, typer.Option(help="The control's AUC.")] = None,
    positives: Annotated[Number, typer.Option(help="For AUC: the share of labels that are positive.")] = None,
    split: Annotated[str, typer.Option(metavar="A,B,...", help="The arms' shares, the control's first.")] = "50,50",
    metrics: Annotated[int, typer.Option(min=1, max=1000, help="The number of metrics, with guardrails.")] = 1,
    per_day: Annotated[Number, typer.Option(help="Cases a day, in all arms together.")] = None,
    alpha: Annotated[float, typer.Option(min=1e-9, max=0.5, help="The significance level.")] = 0.05,
    power: Annotated[float, typer.Option(min=0.5, max=0.9999, help="The chance of detecting the effect.")] = POWER,
    design_effect: Annotated[
        float, typer.Option(min=1, max=1e9, help="If users repeat: the design effect of an earlier test.")
    ] = 1,
    correlation: Annotated[float, typer.Option(help="The metric's correlation with its covariate, if any.")] = 0,
    tuned: Annotated[
        bool, typer.Option("--as-min-effect", help="Plan for an experiment whose `min_effect` is this effect.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Calculate how many cases and days an experiment needs to detect an effect."""
    if [rate, sd, auc].count(None) != 2:
        raise UserError("Describe the control with one of: --rate; --sd, and perhaps --mean; --auc and --positives.")
    size, shares = (
        _parse_effect(effect, next((value for value in (rate, auc, mean) if value is not None), None)),
        _parse_split(split),
    )
    if rate is not None:
        metric = planning.planned_proportion(
            _require_share("--rate", rate), _require_share("--rate plus --effect", rate + size) - rate
        )
    elif auc is not None:
        moved = _require_share("--auc plus --effect", _require_share("--auc", auc) + size) - auc
        metric = planning.planned_auc(auc, moved, _require_share("--positives", positives))
    else:
        variance = _require_positive("--sd", sd) ** 2
        metric = planning.PlannedMetric(variance, variance)
    if not abs(correlation) < 1:
        raise UserError(f"--correlation should be between -1 and 1, and is {correlation:g}.")
    comparisons = metrics * (len(shares) - 1)
    sizes = planning.sample_sizes(metric.adjusted(correlation), size, shares, alpha / comparisons, power, tuned)
    cases = {kind: math.ceil(count * design_effect) for kind, count in asdict(sizes).items()}
    daily = None if per_day is None else _require_positive("--per-day", per_day)
    days = {kind: count / daily for kind, count in cases.items()} if daily else None
    weeks = math.ceil(days["sequential"] / 7) if days else None
    if as_json:
        print_json({"effect": size, "comparisons": comparisons, "cases": cases, "days": days, "weeks": weeks})
        return

    def amount(kind: str) -> str:
        return f"{cases[kind]:,} cases" + (f" ({days[kind]:,.1f} days)" if days else "")

    family = f" over {comparisons} comparisons" if comparisons > 1 else ""
    say(
        f"To detect a difference of {size:+g} at alpha {alpha:g}{family}, all arms together need:",
        f"  {amount('sequential')} for {power:.0%} power, looking at any time;",
        f"  {amount('typical')} until half of such tests have decided;",
        f"  {amount('fixed')} for a classical test that is looked at once, at its end.",
    )
    if weeks:
        unit = "weeks" if weeks > 1 else "week"
        say(f"Allow {weeks} {unit} and the labels' delay. Run whole weeks, so that all weekdays count equally.")


def _parse_number(option: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise UserError(f"{option}: {text!r} is not a number.") from None
    _require_positive(f"The size of {option}", abs(number))
    return number


def _parse_effect(text: str, control: Number) -> float:
    """Returns the absolute effect: "5%" of a control of 0.2 is 0.01."""
    number = _parse_number("--effect", text.removesuffix("%"))
    if not text.endswith("%"):
        return number
    if not control:
        raise UserError("A relative --effect needs a --mean, other than 0.")
    return number / 100 * _require_positive("The size of --mean", abs(control))


def _parse_split(text: str) -> list[float]:
    """Returns shares that add up to 1: "90,10" and "9/1" both give `[0.9, 0.1]`."""
    shares = [
        _require_positive("--split", _parse_number("--split", part)) for part in text.replace("/", ",").split(",")
    ]
    if len(shares) < 2:
        raise UserError("--split: give a share for each arm, as in 90,10.")
    return [share / sum(shares) for share in shares]


def _require_positive(option: str, number: Number) -> float:
    if number is None or not 1e-30 < number < 1e30:
        raise UserError(f"{option} should be a number above 0, and below 1e30.")
    return number


def _require_share(option: str, number: Number) -> float:
    if number is None:
        raise UserError(f"Give {option} too.")
    if not 0 < number < 1:
        raise UserError(f"{option} should be between 0 and 1, and is {number:g}.")
    return number
