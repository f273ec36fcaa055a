"""An experiment, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from monitor.core.times import SECOND, about
from monitor.experiments.results import Comparison, Result
from monitor.export.format import UNDEFINED, displayable, interval, literal, number, table

DAYS_SHOWN = 14
_COLOURS = {"winner": "green", "equivalent": "green", "invalid": "red"}


def experiment(name: str, result: Result, brief: bool) -> Iterator[RenderableType]:
    result = displayable(result)
    kind = "shadow deployment" if result["paired"] else "experiment"
    yield Group(
        literal(f"{name} ({kind} on {result['model']})", "bold underline"),
        literal(
            f"{result['verdict'].capitalize()}. {result['summary']}", f"bold {_COLOURS.get(result['verdict'], '')}"
        ),
        *map(literal, facts(result)),
    )
    for arm, metrics in result["arms"].items():
        columns = [result["control"], arm, "difference", "interval", "relative", "p", "fixed p†", "verdict"]
        yield table("", columns, (_row(metric, comparison) for metric, comparison in metrics.items()))
    if result["arms"] and result["verdict"] != "invalid":
        level = f"{100 * (1 - result['alpha']):.10g}%"
        yield Group(
            literal(f"p and the {level} intervals hold at any time, for all comparisons together.", "dim"),
            literal("† The classical test, uncorrected. It is valid only once, at an end planned ahead.", "dim"),
        )
    if result["consensus"]:
        rows = ([metric, number(rate["value"]), interval(rate)] for metric, rate in result["consensus"].items())
        yield table("", ["consensus", "95% interval"], rows)
    for arm, days in result["by_day"].items():
        if len(days) > 1 and not brief:
            shown = (
                [day["start"][:10], f"{day['n']:,}", number(day["value"]), interval(day)] for day in days[-DAYS_SHOWN:]
            )
            yield table(f"{arm} by day", ["cases", f"difference in {result['metrics'][0]}", "95% interval†"], shown)
    if result["warnings"]:
        yield Group(*(literal(warning["text"], "yellow") for warning in result["warnings"]))


def _row(metric: str, found: Comparison) -> list[str]:
    collecting = found["verdict"] == "collecting"
    return [
        metric,
        *map(number, (found["control"], found["value"], found["difference"])),
        interval(found),
        UNDEFINED if found["relative"] is None else f"{found['relative']:+.1%}",
        *(UNDEFINED if p is None else f"{p:.2g}" for p in (None if collecting else found["p"], found["fixed_p"])),
        found["verdict"] + ", equivalent" * found["equivalent"],
    ]


def facts(result: Result) -> Iterator[str]:
    traffic = result["traffic"]
    yield (
        "Predictions: "
        + ", ".join(
            f"{arm} {each['predictions']:,}" + f" from {each['units']:,} units" * (each["units"] != each["predictions"])
            for arm, each in traffic.items()
        )
        + f"; {sum(each['mature'] for each in traffic.values()):,} are mature."
    )
    if result["strata"] > 1:
        yield f"The arms' shares changed over time, so they are compared within {result['strata']} steady periods."
    if (ratio := result["sample_ratio"]) and not ratio["mismatch"] and any(ratio["units"].values()):
        yield f"The shares of {sum(ratio['units'].values()):,} units fit the planned split (p = {ratio['p']:.2g})."
    if result["aa"]["quiet"]:
        yield "A/A check: two random halves of the control show no difference."
    for arm, rate in (result["agreement"] or {}).items():
        if rate["value"] is not None:
            yield f"{arm} agrees with {result['control']} {rate['value']:.1%} of the time, on {rate['n']:,} ids."
    first = result["metrics"][0]
    detectable = [found for metrics in result["arms"].values() if (found := metrics[first]["detectable"])]
    if detectable and result["verdict"] == "running":
        left = f" About {about(round(seconds * SECOND))} to go." if (seconds := result["seconds_left"]) else ""
        yield f"So far it could detect a difference of {max(detectable):.2g} in {first}.{left}"
