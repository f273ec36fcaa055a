"""Builds the terminal's tables about a model's versions. `report` chooses which to show, and in what order.

A function that yields gives nothing if the report has no data for its table. A long table shows only its most important
rows, and most tables then say how many more `--json` has.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table

from monitor.export.format import (
    ADJUSTED,
    NOWCAST,
    PROVISIONAL,
    THRESHOLD_GOALS,
    UNDEFINED,
    UNDEFINED_RATIO,
    bin_range,
    interval,
    literal,
    number,
    table,
    thousands,
    threshold_label,
    undefined_sentences,
)
from monitor.export.sentences import bias_sentence
from monitor.report.schema import (
    Bin,
    CalibrationBin,
    ClassFigures,
    DriftReport,
    Gap,
    ModelReport,
    OfflineComparison,
    Ratio,
    Summary,
    ThresholdRow,
    VersionRanking,
    VersionReport,
)
from monitor.report.summaries import COUNTS, TABLE_RATES
from monitor.tasks.fairness import RATIOS

MAX_ROWS = 12
"""The rows shown of a table of segment values, drifting fields or classes."""
MAX_MATRIX_CLASSES = 10
"""With more classes, the commonest mistakes are shown in place of the confusion matrix."""
MAX_MISTAKES = 8
MAX_BAR_LENGTH = 20
ADJUSTED_NOTE = f"‡ {ADJUSTED}"


class Column(NamedTuple):
    """A period in the table of metrics."""

    title: str
    summary: Summary
    is_provisional: bool

    @property
    def heading(self) -> str:
        title = starred(self.title, self.is_provisional)
        return f"{title}‡" if self.summary.get("adjusted") else title


def overall_column(version: VersionReport) -> Column:
    """Returns a version's figures over all time. While labels are arriving, the mature part replaces the total."""
    total, mature = version["total"], version["mature"]
    if not version["provisional"] or (mature and mature["predictions"] >= total["predictions"]):
        return Column("total", total, False)
    return Column("mature", mature, False) if mature else Column("total", total, True)


def footnotes(columns: Sequence[Column], metrics: Sequence[str] = ()) -> list[str]:
    """Explains the marks in the columns' headings, and says why some of `metrics`, by default all, are undefined."""
    notes = [PROVISIONAL] if any(column.is_provisional for column in columns) else []
    if any(column.summary.get("adjusted") for column in columns):
        notes.append(ADJUSTED_NOTE)
    return notes + undefined_sentences((column.summary for column in columns), metrics)


def bias_sentences(model: ModelReport, columns: Sequence[Column]) -> Iterator[str]:
    """Says whether a regression runs high or low over all mature time, and in the shortest window that shows either."""
    overall, *others = columns
    if not overall.is_provisional and (sentence := bias_sentence(model, overall.summary, "overall")):
        yield sentence
    windows = (column for column in others if not column.is_provisional)
    recent = (column for column in windows if column.summary["labelled"] < overall.summary["labelled"])
    sentences = (bias_sentence(model, column.summary, f"in the mature {column.title}") for column in recent)
    yield from islice(filter(None, sentences), 1)


def starred(title: str, is_provisional: bool) -> str:
    return f"{title}*" if is_provisional else title


def _with_provisional_note(content: RenderableType, is_provisional: bool) -> RenderableType:
    return Group(content, literal(PROVISIONAL, "dim")) if is_provisional else content


def _with_hidden_count(content: Table, total_rows: int, description: str) -> RenderableType:
    hidden = total_rows - MAX_ROWS
    return Group(content, f"and {hidden} {description}; see --json") if hidden > 0 else content


def metrics(version: str, columns: list[Column]) -> RenderableType:
    """Tabulates each metric by period. Only the first period gets its intervals and the dummy predictors' scores."""
    first, *others = (column.summary for column in columns)
    rows = [
        ["predictions", f"{first['predictions']:,}", "", "", *(f"{other['predictions']:,}" for other in others)],
        ["labelled", f"{first['labelled']:,}", "", "", *(f"{other['labelled']:,}" for other in others)],
    ]
    for name, figure in first["metrics"].items():
        dummy = number(figure["trivial"]["value"]) if "trivial" in figure else ""
        values = (number(other["metrics"][name]["value"]) for other in others)
        rows.append([name, number(figure["value"]), interval(figure), dummy, *values])
    first_title, *titles = (column.heading for column in columns)
    headings = [first_title, "95% interval", "trivial" if first.get("trivial") else "", *titles]
    return Group(table(f"version {version}", headings, rows), *(literal(note, "dim") for note in footnotes(columns)))


def nowcasts(version: VersionReport) -> Iterator[RenderableType]:
    # The report of an earlier release's daemon has no nowcasts.
    for window, nowcast in version.get("nowcast", {}).items():
        rows = ([name, number(figure["value"]), interval(figure)] for name, figure in nowcast["metrics"].items())
        yield Group(table("nowcast", [f"last {window}", "range"], rows), literal(NOWCAST, "dim"))


def watched(version: VersionReport) -> Iterator[RenderableType]:
    """Tabulates each watched metric beside its baseline in the longest window, and each window's detectable drop."""
    if not version["watched"]:
        return
    longest = [*version["windows"]][-1]
    by_metric = version["watched"][longest]
    estimated = version["estimated"][longest]["metrics"] if longest in version["estimated"] else {}
    rows = [
        [
            name,
            number(metric["baseline"]),
            number(version["windows"][longest]["metrics"][name]["value"]),
            number(estimated[name]["value"]) if name in estimated else "",
            *(number(window[name]["detectable_drop"]) for window in version["watched"].values()),
        ]
        for name, metric in by_metric.items()
    ]
    headings = ["expected", longest, "estimated now" if estimated else "", *(f"{name}†" for name in version["watched"])]
    footnote = "† The smallest drop that would raise an alert in all traffic. A segment needs a larger drop. "
    footnote += f"{UNDEFINED} means too few cases for any alert."
    yield Group(table("watched", headings, rows), literal(footnote, "dim"))


def drift(version: VersionReport) -> Iterator[RenderableType]:
    """Tabulates the fields that are compared with a baseline, by distance divided by limit, largest first."""
    outputs = [("(prediction)", version["prediction_drift"]), ("(label)", version["label_drift"])]
    fields = [*version["drift"].items(), *outputs]
    compared = [(name, report) for name, report in fields if report and report["distance"] is not None]
    compared.sort(key=lambda row: -(row[1]["distance"] or 0) / (row[1]["limit"] or inf))
    if compared:
        headings = ["window", "distance", "limit", "PSI", "missing", "unseen", ""]
        rows = (_drift_row(name, report) for name, report in compared[:MAX_ROWS])
        yield _with_hidden_count(
            table("drift", headings, rows), len(compared), "more, which are further from their limits"
        )


def _drift_row(name: str, report: DriftReport) -> list[str]:
    distances = map(number, (report["distance"], report["limit"], report["psi"]))
    rates = (f"{rate or 0:.1%}" for rate in (report["missing_rate"], report["unseen_rate"]))
    return [name, report["window"] or "", *distances, *rates, "drifted" if report["drifted"] else ""]


def confusion(summary: Summary) -> Iterator[RenderableType]:
    matrix = summary.get("confusion")
    if summary["labelled"] and matrix and len(matrix["classes"]) <= MAX_MATRIX_CLASSES:
        classes, counts = matrix["classes"], matrix["counts"]
        rows = ([name, *(f"{count:,}" for count in row)] for name, row in zip(classes, counts, strict=True))
        yield table("actual \\ predicted", classes, rows)
    elif pairs := summary.get("most_confused"):
        rows = ([pair["actual"], pair["predicted"], f"{pair['count']:,}"] for pair in pairs[:MAX_MISTAKES])
        yield table("most confused: actual", ["predicted", "cases"], rows)


def segments(title: str, summaries: dict[str, Summary], metric_names: list[str]) -> RenderableType:
    """Tabulates the values of one segment field, largest first. A second row gives each value's intervals."""
    # Whole numbers with equal traffic, such as a forecast's horizons, are in numeric order.
    largest_first = sorted(
        summaries.items(), key=lambda row: (-row[1]["predictions"], float(row[0]) if row[0].isdecimal() else inf)
    )
    rows = []
    for value, summary in largest_first[:MAX_ROWS]:
        figures = [summary["metrics"][name] for name in metric_names]
        rows.append([value, f"{summary['labelled']:,}", *(number(figure["value"]) for figure in figures)])
        if any(figure["low"] is not None for figure in figures):
            rows.append(["  95% interval", "", *map(interval, figures)])
    return _with_hidden_count(table(title, ["labelled", *metric_names], rows), len(summaries), "smaller segments")


def fairness(version: VersionReport, field: str, reference: str) -> RenderableType:
    """Tabulates the ratios of one field's groups to its reference group, the largest group first."""
    groups, segments = version["fairness"][field], version["segments"][field]
    names = sorted(groups.keys() - {reference}, key=lambda name: (-segments[name]["total"]["predictions"], name))
    rows = [[name, *map(_ratio_cell, groups[name].values())] for name in names[:MAX_ROWS]]
    content = table(f"{field}, ratio to {reference}", [rate.replace("_", " ") for rate in RATIOS], rows)
    notes = [literal(UNDEFINED_RATIO, "dim")] if any(UNDEFINED in row[1:] for row in rows) else []
    return Group(_with_hidden_count(content, len(names), "smaller groups"), *notes)


def _ratio_cell(ratio: Ratio) -> str:
    if ratio["ratio"] is None or ratio["low"] is None or ratio["high"] is None:
        return UNDEFINED
    return f"{ratio['ratio']:.3f} ({ratio['low']:.2f} to {ratio['high']:.2f})"


def offline(comparison: OfflineComparison) -> RenderableType:
    """Tabulates each live metric against its value on the reference file."""
    folds, is_provisional = comparison["folds"], comparison["basis"] != "mature"
    headings = ["offline", starred("live", is_provisional), "gap", "95% interval", ""]
    if folds:
        headings.insert(1, f"mean ± sd of {max(spread['n'] for spread in folds.values())} folds")
    rows = []
    for name, figure in comparison["metrics"].items():
        row = [name, number(figure["value"])]
        if folds:
            row.append(f"{number(folds[name]['mean'])} ± {number(folds[name]['sd'])}")
        rows.append([*row, number(comparison["live"][name]["value"]), *_gap_cells(comparison["gap"][name])])
    title = literal(f"Live against {comparison['source']}, which has {comparison['labelled']:,} labelled rows:")
    return _with_provisional_note(Group(title, table("", headings, rows)), is_provisional)


def ranking(report: VersionRanking) -> RenderableType:
    is_provisional = report["basis"] != "mature"
    rows = (
        [f"{row['rank']}. {row['version']}", number(row["value"]), interval(row), *_gap_cells(row["gap"])]
        for row in report["versions"]
    )
    headings = [starred(report["metric"], is_provisional), "95% interval", "gap to the first", "95% interval", ""]
    return _with_provisional_note(table("versions", headings, rows), is_provisional)


def _gap_cells(gap: Gap | None) -> list[str]:
    if gap is None:
        return ["", "", ""]
    return [number(gap["value"]), interval(gap), "" if gap["verdict"] in (None, "unclear") else str(gap["verdict"])]


def details(summary: Summary) -> Iterator[RenderableType]:
    """Yields the tables that `--brief` leaves out."""
    if by_class := summary.get("by_class"):
        yield _classes(by_class)
    if dummies := summary.get("trivial"):
        names = [name for name in summary["metrics"] if any(name in scores for scores in dummies.values())]
        rows = ([name, *(number(scores.get(name)) for scores in dummies.values())] for name in names)
        yield table("trivial predictors", dummies, rows)
    if "thresholds" in summary:
        yield _thresholds(summary["thresholds"], summary["best_thresholds"])
    if calibration := summary.get("calibration"):
        headings = ["labelled", "mean score", "positive rate", "95% interval"]
        yield table("calibration: score", headings, map(_calibration_row, calibration))
    for name, bins in summary.get("histograms", {}).items():
        yield _histogram(name.replace("_", " "), bins)


def _classes(by_class: dict[str, ClassFigures]) -> RenderableType:
    worst_first = sorted(by_class.items(), key=lambda row: (row[1]["metrics"]["f1"]["value"], -row[1]["actual"]))
    rows = [
        [name, f"{figures['actual']:,}", *(number(figure["value"]) for figure in figures["metrics"].values())]
        for name, figures in worst_first[:MAX_ROWS]
    ]
    headings = ["labelled", *worst_first[0][1]["metrics"]]
    return _with_hidden_count(table("class", headings, rows), len(by_class), "with a better F1")


def _thresholds(thresholds: list[ThresholdRow], best: dict[str, ThresholdRow]) -> RenderableType:
    def cells(row: Mapping[str, Any]) -> list[str]:
        counts, rates = (thousands(row[name]) for name in COUNTS), (number(row[name]) for name in TABLE_RATES)
        return [threshold_label(row["threshold"]), *counts, *rates]

    lines = [
        f"Best {THRESHOLD_GOALS[goal]}: {number(row['value'])} at a threshold of {_exact(row['threshold'])}, "
        f"with precision {number(row['precision'])} and recall {number(row['recall'])}."
        for goal, row in best.items()
    ]
    return Group(table("threshold", [*COUNTS, *TABLE_RATES], map(cells, reversed(thresholds))), *map(literal, lines))


def _exact(threshold: float) -> str:
    """Formats a threshold precisely enough to be copied into the settings.

    A threshold just under 1 gets all its digits, since the digits that matter follow the nines.
    """
    return str(threshold) if 0.9999 <= threshold <= 1 else f"{threshold:.8g}"


def _calibration_row(tenth: CalibrationBin) -> list[str]:
    rate = tenth["positive_rate"]
    return [bin_range(tenth), f"{rate['n']:,}", number(tenth["mean_score"]), number(rate["value"]), interval(rate)]


def _histogram(title: str, bins: list[Bin]) -> RenderableType:
    """Draws the bins from the first to the last that is not empty."""
    counts = [histogram_bin["count"] for histogram_bin in bins]
    filled = [at for at, count in enumerate(counts) if count] or [0]
    max_count = max(counts) or 1
    rows = (
        [bin_range(bins[at]), thousands(counts[at]), "█" * round(MAX_BAR_LENGTH * counts[at] / max_count)]
        for at in range(filled[0], filled[-1] + 1)
    )
    histogram = table(title, ["cases", ""], rows)
    histogram.columns[-1].justify = "left"
    return histogram
