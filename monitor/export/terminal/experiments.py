"""Renders an experiment's result for a terminal: its verdict, a table for each arm, and the facts behind them."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from monitor.core.times import SECOND, about
from monitor.experiments.results import Comparison, Result
from monitor.export.advice import shipping_advice
from monitor.export.format import (
    LEVEL_COLOURS,
    UNDEFINED,
    day_label,
    displayable,
    interval,
    listed,
    literal,
    number,
    table,
)

MAX_DAYS = 14


def experiment(name: str, result: Result, brief: bool) -> Iterator[RenderableType]:
    """Renders one experiment. `brief` leaves out the differences by day."""
    result = displayable(result)
    advice = shipping_advice(result)
    kind = "shadow deployment" if result["paired"] else "experiment"
    yield Group(
        literal(f"{name} ({kind} on {result['model']})", "bold underline"),
        literal(advice.sentence, f"bold {LEVEL_COLOURS.get(advice.level, '')}"),
        literal(f"{advice.label.partition(':')[0]}. {result['summary']}"),
        *map(literal, experiment_facts(result)),
    )
    for arm, metrics in result["arms"].items():
        columns = [result["control"], arm, "difference", "interval", "relative", "p", "fixed p†", "verdict"]
        yield table("", columns, (_row(metric, comparison) for metric, comparison in metrics.items()))
    if result["arms"] and result["verdict"] != "invalid":
        level = f"{100 * (1 - result['alpha']):.10g}%"
        yield Group(
            literal(f"p and the {level} intervals are valid whenever you look, for all comparisons together.", "dim"),
            literal("† The classical test, uncorrected. It is valid only once, at an end planned ahead.", "dim"),
        )
    if result["consensus"]:
        rows = ([metric, number(rate["value"]), interval(rate)] for metric, rate in result["consensus"].items())
        yield table("", ["consensus", "95% interval"], rows)
    for arm, days in result["by_day"].items():
        if len(days) > 1 and not brief:
            rows = ([day_label(day), f"{day['n']:,}", number(day["value"]), interval(day)] for day in days[-MAX_DAYS:])
            yield table(f"{arm} by day", ["cases", f"difference in {result['metrics'][0]}", "95% interval†"], rows)
    if result["warnings"]:
        yield Group(*(literal(warning["text"], "yellow") for warning in result["warnings"]))


def _row(metric: str, comparison: Comparison) -> list[str]:
    """Returns one metric's table row. While the arm is still collecting, its sequential p-value is not shown."""
    collecting = comparison["verdict"] == "collecting"
    return [
        metric,
        *map(number, (comparison["control"], comparison["value"], comparison["difference"])),
        interval(comparison),
        UNDEFINED if comparison["relative"] is None else f"{comparison['relative']:+.1%}",
        *(
            UNDEFINED if p is None else f"{p:.2g}"
            for p in (None if collecting else comparison["p"], comparison["fixed_p"])
        ),
        f"{comparison['verdict']}, equivalent" if comparison["equivalent"] else comparison["verdict"],
    ]


def experiment_facts(result: Result) -> Iterator[str]:
    """Yields sentences on the experiment's traffic, its sanity checks and its sensitivity. The page shows these too."""
    arms = []
    for arm, traffic in result["traffic"].items():
        units = f" from {traffic['units']:,} units" if traffic["units"] != traffic["predictions"] else ""
        arms.append(f"{arm} {traffic['predictions']:,}{units}")
    mature = sum(traffic["mature"] for traffic in result["traffic"].values())
    yield f"Predictions: {', '.join(arms)}; {mature:,} are mature."
    if result["strata"] > 1:
        yield f"The arms' shares changed over time, so they are compared within {result['strata']} steady periods."
    if (ratio := result["sample_ratio"]) and not ratio["mismatch"] and any(ratio["units"].values()):
        yield f"The shares of {sum(ratio['units'].values()):,} units fit the planned split (p = {ratio['p']:.2g})."
    if result["aa"]["quiet"]:
        yield "A/A check: two random halves of the control show no difference."
    for arm, rate in (result["agreement"] or {}).items():
        if rate["value"] is not None:
            yield f"{arm} agrees with {result['control']} {rate['value']:.1%} of the time, on {rate['n']:,} ids."
    yield from _adjustments(result)
    deciding = result["metrics"][0]
    detectable = [size for metrics in result["arms"].values() if (size := metrics[deciding]["detectable"])]
    if detectable and result["verdict"] == "running":
        left = f" About {about(round(seconds * SECOND))} to go." if (seconds := result["seconds_left"]) else ""
        yield f"So far it could detect a difference of {max(detectable):.2g} in {deciding}.{left}"


def _adjustments(result: Result) -> Iterator[str]:
    """Yields a sentence for each metric that a covariate adjusts, with the variance saved."""
    for metric in result["metrics"]:
        savings, missing, field = [], dict[str, int](), ""
        for arm, metrics in result["arms"].items():
            covariate, saved = metrics[metric]["covariate"], metrics[metric]["variance_saved"]
            if covariate and covariate["applied"] and saved:
                savings.append(f"{saved:.0%}" if len(result["arms"]) == 1 else f"{saved:.0%} for {arm}")
                missing |= {result["control"]: covariate["control_missing"], arm: covariate["missing"]}
                field = covariate["field"]
        if savings:
            lacking = f" It is missing for {count:,} predictions." if (count := sum(missing.values())) else ""
            yield f"The figures of {metric} are adjusted for {field}. Variance saved: {listed(savings)}.{lacking}"
