"""Builds the panels that show how well a model predicts. Several dashboards share them.

The names, units, directions and descriptions of metrics come from the tasks' definitions.
"""

from collections.abc import Iterable

from grafana_foundation_sdk.builders import table, timeseries

from dashboards import history
from dashboards.history import with_history, without_history
from dashboards.panels import DASHED, DOTTED, EARLY, MEASURED, NEUTRAL, REFERENCE, band, fixed_colour, time_series
from dashboards.promql import (
    BASIS,
    MATURE,
    MODEL,
    NOWCAST,
    VERSION,
    WINDOW,
    coverage,
    max_by,
    rate,
    selected,
    series,
    with_label,
)
from dashboards.tables import COUNT, DECIMAL, PERCENT, Column, table_panel
from monitor.baseline.nowcast import POINT_METRICS, RANGE_METRICS
from monitor.export.prometheus.series import PREFIX
from monitor.tasks.catalogue import TASKS, TaskName
from monitor.tasks.metric import Metric

WORST_SEGMENTS = 10
NO_LABELS = "No labels in this window yet. A mature window appears once the label delay is known"

_ACRONYMS = {"auc", "f1", "mae", "map", "mcc", "mrr", "ndcg", "rmse"}
_TITLES = {"median_ape": "Median percentage error", "r2": "R²"}
_DIRECTIONS = {"higher": " Higher is better.", "lower": " Lower is better.", None: ""}
_LINES = (
    f"{history.LINES} If labels are slow, a purple band replaces the dashed line. That band is the nowcast: the "
    "expected final value for the last week. Blue band: the 95% confidence interval. Dotted line: a classifier's "
    f"estimate without labels. Grey line: the baseline, if the metric is watched. {history.FALLBACK}"
)
_BASES = {
    "mature": fixed_colour(MEASURED),
    "provisional": fixed_colour(EARLY) | DASHED | {"custom.lineWidth": 1},
    "nowcast": fixed_colour(EARLY),
    "estimated": fixed_colour(EARLY) | DOTTED,
    "baseline": fixed_colour(REFERENCE) | DASHED,
}
BY_VERSION = {".* (provisional|nowcast)": DASHED | {"custom.lineWidth": 1}, ".* (estimated|baseline)": DOTTED}
"""Styles for a graph of several versions, whose legends end in the basis."""


def find_metric(task: TaskName, name: str) -> Metric:
    return {metric.name: metric for metric in TASKS[task].catalogue}[name]


def metric_title(metric: Metric) -> str:
    first, *rest = metric.name.split("_")
    return _TITLES.get(metric.name) or " ".join([first.upper() if first in _ACRONYMS else first.capitalize(), *rest])


def metric_unit(metric: Metric) -> str:
    if metric.binomial or metric.name == "median_ape":
        return "percentunit"
    return "none" if metric.unit == "share" else "short"


def metric_description(metric: Metric) -> str:
    unit = ", in the unit of the label" if metric.unit == "label" else ""
    direction = _DIRECTIONS[metric.better] if metric.nominal is None else " It should be near its nominal level."
    return f"{metric.help}{unit}.{direction}"


def metric_style(metric: Metric) -> dict:
    return PERCENT if metric_unit(metric) == "percentunit" else DECIMAL


def with_interval(metric: Metric) -> timeseries.Panel:
    """Graphs one version's metric on each basis, with its confidence interval and its baseline."""
    named = f'metric="{metric.name}"'
    baseline = with_label(max_by("", "baseline", WINDOW, named), "basis", "baseline")
    estimated = max_by("basis", metric.name, WINDOW, 'basis="estimated"')
    values = f"({without_history(max_by('basis', metric.name, WINDOW))} or {estimated})"
    bounds = without_history(max_by("bound", "interval", MATURE, named))
    if metric.name in POINT_METRICS + RANGE_METRICS:
        nowcast_range = max_by("bound", "interval", NOWCAST, named)
        values = _with_nowcast(values, max_by("basis", metric.name, NOWCAST), nowcast_range, "basis")
        bounds += f' or label_replace({nowcast_range}, "bound", "nowcast $1", "bound", "(.+)")'
    lines = {"{{basis}}": f"{values} or {baseline}", "{{bound}}": bounds}
    styles = _BASES | band("low", "high") | band("nowcast low", "nowcast high", EARLY)
    text = f"{metric_description(metric)} {_LINES}"
    if metric.nominal is not None:
        lines["nominal"], styles["nominal"] = max_by("", "nominal", MODEL, named), fixed_colour(NEUTRAL)
    empty = "Undefined in this time range: it has no labels, or the events lack what this metric needs"
    panel = time_series(metric_title(metric), text, lines, unit=metric_unit(metric), empty=empty, styles=styles)
    return with_history(
        panel, {"{{basis}}": history.values(VERSION, named), "{{stat}}": history.bounds(VERSION, named)}
    )


def _with_nowcast(values: str, nowcast: str, present: str, labels: str) -> str:
    """Replaces the provisional series of `values` with `nowcast`, where `present` has the same `labels`."""
    replaced = with_label(f"max by ({labels}) ({present})", "basis", "provisional")
    return f"({values} unless on ({labels}) {replaced} or {nowcast})"


def main_metric(title: str, versions: str = VERSION) -> timeseries.Panel:
    """Graphs the main metric of one model, for the versions that the matchers `versions` select."""
    matchers, legend = f"{versions}, {selected('window')}", "{{version}} {{metric}} {{basis}}"
    scraped = max_by("version, metric, basis", "main_metric", matchers)
    nowcast = max_by("version, metric, basis", "main_metric", NOWCAST)
    current = _with_nowcast(without_history(scraped), nowcast, nowcast, "version, basis")
    baseline = f"{max_by('version, metric', 'baseline', matchers)} and on (version, metric) ({scraped} or {nowcast})"
    panel = time_series(
        title,
        f"{history.LINES} If labels are slow, the dashed line is the nowcast: the expected final value for the last "
        f"week. Dotted line: the baseline. {history.FALLBACK}",
        {legend: f"{current} or {with_label(baseline, 'basis', 'baseline')}"},
        unit="short",
        empty="No labels in this time range, or the model has no window of this length",
        styles=BY_VERSION,
    )
    return with_history(panel, {legend: history.values(versions, 'main="true"')})


def only_when_mature(expr: str, labels: str) -> str:
    """Hides `expr` unless the mature basis is selected, since a baseline applies only to a mature window."""
    mature = series("window_labelled", BASIS, 'basis="mature"')
    return f"{expr} and on ({labels}) {mature} > 0"


def interval_columns(labels: str, *matchers: str) -> list[Column]:
    return [
        Column(bound.capitalize(), max_by(labels, "interval", BASIS, f'bound="{bound}"', *matchers))
        for bound in ("low", "high")
    ]


def every_metric(tasks: Iterable[TaskName], patterns: Iterable[str] = ()) -> table.Panel:
    """Lists the tasks' metrics, and those that settings add if their names match one of the `patterns`."""
    families = "|".join(dict.fromkeys(metric.name for task in tasks for metric in TASKS[task].catalogue))
    custom = f'label_replace({series("custom_metric", BASIS)}, "metric", "$1", "name", "(.+)")'
    families = "|".join([families, *patterns])
    # From the family and its k to the name that `interval` uses: accuracy_at_k and 3 make accuracy_at_3.
    selector = f'{{__name__=~"{PREFIX}({families})", {BASIS}}}'
    stems = f'label_replace({selector}, "metric", "$1$2", "__name__", "{PREFIX}(?:(.+_at_)k|(.+))")'
    for point in ("fpr", "top"):
        stems = f'label_replace({stems}, "k", "_$1", "{point}", "(.+)")'
    columns = [
        Column("Measured", f'max by (metric) (label_join({stems}, "metric", "", "metric", "k") or {custom})'),
        *interval_columns("metric"),
        Column("Baseline", only_when_mature(max_by("metric", "baseline", WINDOW), "")),
        Column("Detectable drop", only_when_mature(max_by("metric", "detectable_drop", WINDOW), "")),
        Column("Trivial predictor", max_by("metric", "trivial", BASIS)),
    ]
    return table_panel(
        "Every metric",
        "Low to High is the 95% confidence interval. In the mature window, a watched metric also has a baseline and "
        "a detectable drop, which is the smallest drop that would raise an alert. If the detectable drop is large or "
        "missing, the model could get worse without an alert. A model should beat the trivial predictor, which "
        "ignores its input. With over 50 models, a window with under 500 labels has no interval or trivial predictor "
        "for minor metrics.",
        {"metric": "Metric"},
        columns,
        empty=NO_LABELS,
    ).height(12)


def worst_segments(metric: Metric) -> table.Panel:
    title, has_cutoff = metric_title(metric), metric.name.endswith("_at_k")
    labels = {"version": "Version", "segment": "Segment", "value": "Segment value"} | ({"k": "k"} if has_cutoff else {})
    selector = max_by(", ".join(labels), f"segment_{metric.name}", BASIS)

    def joined_on(name: str, shared: str) -> str:
        return (
            f"group by ({', '.join(labels)}) ({selector}) * on ({shared}) group_left () {max_by(shared, name, BASIS)}"
        )

    columns = [
        Column(title, selector, metric_style(metric)),
        Column("In all traffic", joined_on(metric.name, "version, k"), metric_style(metric)),
        Column("Labelled", joined_on("segment_window_labelled", "version, segment, value"), COUNT),
    ]
    return table_panel(
        f"Worst segments by {title}",
        f"The {WORST_SEGMENTS} segment values with the worst metric in the window. A segment with few labels is "
        "noisy, and some segments are always hard. An alert tells you when a segment has really got worse.",
        labels,
        columns,
        order=[f"-{title}" if metric.better == "lower" else title],
        max_rows=WORST_SEGMENTS,
        empty="No segment has labels in this window, none is configured, or max_series left them out",
    )


def _of_busiest(expr: str, max_models: int | None) -> str:
    """Keeps the series of the models with the most predictions in the time range, if a maximum is given."""
    if max_models is None:
        return expr
    busiest = f"topk({max_models}, sum by (model) (increase({series('predictions_total', VERSION)}[$__range] @ end())))"
    return f"({expr}) and on (model) {busiest}"


def _busiest_note(max_models: int | None) -> str:
    return f" Only the {max_models} busiest of the selected models are drawn." if max_models else ""


def traffic(max_models: int | None = None) -> timeseries.Panel:
    return time_series(
        "Predictions",
        "Predictions accepted per second. This is above the real rate while the daemon reads a backlog."
        + _busiest_note(max_models),
        {"{{model}} {{version}}": _of_busiest(rate("model, version", "predictions_total", VERSION), max_models)},
        unit="cps",
        empty="No predictions yet",
    ).min(0)


def label_coverage(max_models: int | None = None) -> timeseries.Panel:
    panel = time_series(
        "Label coverage",
        "The share of the window's predictions that have a label, among those that can get one. The dashed, "
        "provisional line is normally lower. A fall in the mature line means that labels are going missing."
        + _busiest_note(max_models),
        {"{{model}} {{version}} {{basis}}": _of_busiest(coverage("model, version, basis", WINDOW), max_models)},
        unit="percentunit",
        empty="No predictions in this window",
        styles=BY_VERSION,
    )
    return panel.min(0).max(1)
