"""Baselines, estimates and drift, for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from monitor.config.sections import BASELINE_STAGES
from monitor.export.format import UNDEFINED, literal, number, table
from monitor.report.schema import BaselineReport, DriftReport, ModelReport, VersionReport

DRIFTS_SHOWN = 12
CHECKS = {"inputs": "drift", "outcomes": "metric drops"}


def baselines(model: ModelReport) -> Iterator[str]:
    for name, found in model["baseline"].items() if model["versions"] and model["clock"] else ():
        yield f"The baseline for {CHECKS[name]} {_state(found)}."


def _state(found: BaselineReport) -> str:
    if found["source"] == "reference":
        return "is the reference file"
    if found["state"] == "complete":
        return f"runs from {found['start']} to {found['end']}, with {found['predictions']:,} predictions"
    use = "in use" if found["state"] == "growing" else f"used from {1 / BASELINE_STAGES:.0%}"
    return f"is learning: {found['progress']:.0%} done, and {use}"


def watched(found: VersionReport) -> Iterator[RenderableType]:
    if not found["watched"]:
        return
    window, of_longest = [*found["watched"].items()][-1]
    estimated = found["estimated"][window]["metrics"] if window in found["estimated"] else {}
    rows = [
        [
            name,
            number(figures["baseline"]),
            number(found["windows"][window]["metrics"][name]["value"]),
            number(estimated[name]["value"]) if name in estimated else "",
            *(number(each[name]["detectable_drop"]) for each in found["watched"].values()),
        ]
        for name, figures in of_longest.items()
    ]
    columns = ["baseline", window, "estimated now" * bool(estimated), *(f"{name}†" for name in found["watched"])]
    footnote = f"† The smallest drop that would raise an alert; {UNDEFINED} where there are too few cases for any."
    yield Group(table("watched", columns, rows), literal(footnote, "dim"))


def drift(found: VersionReport) -> Iterator[RenderableType]:
    every = [*found["drift"].items(), ("(prediction)", found["prediction_drift"]), ("(label)", found["label_drift"])]
    measured = [(name, each) for name, each in every if each and each["distance"] is not None]
    measured.sort(key=lambda each: -(each[1]["distance"] or 0) / (each[1]["limit"] or float("inf")))
    if measured:
        columns = ["window", "distance", "limit", "PSI", "missing", "unseen", ""]
        hidden = len(measured[DRIFTS_SHOWN:])
        shown = table("drift", columns, (_drift_row(*each) for each in measured[:DRIFTS_SHOWN]))
        yield Group(shown, *[f"and {hidden} further from their limits; see --json"] * bool(hidden))


def _drift_row(name: str, found: DriftReport) -> list[str]:
    figures = map(number, (found["distance"], found["limit"], found["psi"]))
    rates = (f"{rate or 0:.1%}" for rate in (found["missing_rate"], found["unseen_rate"]))
    return [name, found["window"] or "", *figures, *rates, "drifted" * found["drifted"]]
