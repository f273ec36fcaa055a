"""A summary's classes, thresholds, calibration and histograms, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType

from monitor.export.format import bin_range, interval, literal, number, step_name, table
from monitor.report.schema import Bin, ClassFigures, Summary, ThresholdRow
from monitor.report.summaries import COUNTS, TABLE_RATES

MATRIX_UP_TO = 10
CLASSES_SHOWN = 12
PAIRS_SHOWN = 8
LONGEST_BAR = 20
_GOALS = {"f1": "F1", "f_beta": "F-beta", "cost": "cost per prediction"}


def confusion(summary: Summary) -> Iterator[RenderableType]:
    if summary["labelled"] and (matrix := summary.get("confusion")) and len(matrix["classes"]) <= MATRIX_UP_TO:
        classes, counts = matrix["classes"], matrix["counts"]
        rows = ([name, *(f"{count:,}" for count in row)] for name, row in zip(classes, counts, strict=True))
        yield table("actual \\ predicted", classes, rows)
    elif pairs := summary.get("most_confused"):
        rows = ([pair["actual"], pair["predicted"], f"{pair['count']:,}"] for pair in pairs[:PAIRS_SHOWN])
        yield table("most confused: actual", ["predicted", "cases"], rows)


def details(summary: Summary) -> Iterator[RenderableType]:
    if by_class := summary.get("by_class"):
        yield _classes(by_class)
    if predictors := summary.get("trivial"):
        names = [name for name in summary["metrics"] if any(name in found for found in predictors.values())]
        rows = ([name, *(number(found.get(name)) for found in predictors.values())] for name in names)
        yield table("trivial predictors", predictors, rows)
    if "thresholds" in summary:
        yield _thresholds(summary["thresholds"], summary["best_thresholds"])
    if summary.get("calibration"):
        rows = (
            [bin_range(tenth), f"{rate['n']:,}", number(tenth["mean_score"]), number(rate["value"]), interval(rate)]
            for tenth in summary["calibration"]
            for rate in [tenth["positive_rate"]]
        )
        yield table("calibration: score", ["labelled", "mean score", "positive rate", "95% interval"], rows)
    for name, bins in summary.get("histograms", {}).items():
        yield _histogram(name.replace("_", " "), bins)


def _classes(by_class: dict[str, ClassFigures]) -> RenderableType:
    worst_first = sorted(by_class.items(), key=lambda c: (c[1]["metrics"]["f1"]["value"], -c[1]["actual"]))
    rows = [
        [name, f"{found['actual']:,}", *(number(figure["value"]) for figure in found["metrics"].values())]
        for name, found in worst_first[:CLASSES_SHOWN]
    ]
    hidden = len(by_class) - len(rows)
    more = [f"and {hidden} with a better F1; see --json"] * bool(hidden)
    return Group(table("class", ["labelled", *worst_first[0][1]["metrics"]], rows), *more)


def _thresholds(steps: list[ThresholdRow], best: dict[str, ThresholdRow]) -> RenderableType:
    def cells(name: str, row: Mapping[str, Any]) -> list[str]:
        return [name, *(f"{row[count]:,}" for count in COUNTS), *(number(row[rate]) for rate in TABLE_RATES)]

    rows = [cells(step_name(row["threshold"]), row) for row in reversed(steps)]
    lines = [
        f"Best {_GOALS[goal]}: {number(row['value'])} at a threshold of {_threshold(row['threshold'])}, "
        f"with precision {number(row['precision'])} and recall {number(row['recall'])}."
        for goal, row in best.items()
    ]
    return Group(table("threshold", [*COUNTS, *TABLE_RATES], rows), *map(literal, lines))


def _threshold(value: float) -> str:
    """Near 1, what tells thresholds apart comes after the nines."""
    return f"{value:.8g}" if not 0.9999 <= value <= 1 else str(value)


def _histogram(name: str, bins: list[Bin]) -> RenderableType:
    filled = [at for at, each in enumerate(bins) if each["count"]] or [0]
    most = max(each["count"] for each in bins) or 1
    rows = (
        [bin_range(each), f"{each['count']:,}", "█" * round(LONGEST_BAR * each["count"] / most)]
        for each in bins[filled[0] : filled[-1] + 1]
    )
    made = table(name, ["cases", ""], rows)
    made.columns[-1].justify = "left"
    return made
