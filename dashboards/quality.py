"""Panels on how well a model predicts. Names, units, directions and meanings come from the metric catalogue."""

from collections.abc import Iterable

from grafana_foundation_sdk.builders import table, timeseries

from dashboards.panels import DASHED, DOTTED, EARLY, MEASURED, REFERENCE, band, coloured, graph
from dashboards.promql import BASIS, MATURE, VERSION, WINDOW, by, coverage, labelled, rate, series
from dashboards.tables import COUNT, FIGURE, PERCENT, Column, listing
from monitor.export.prometheus.series import PREFIX
from monitor.tasks.catalogue import CATALOGUE, Metric, Task

WORST_SEGMENTS = 10
NO_LABELS = "No labels in this window yet. A mature window appears once the label delay is known"

_ACRONYMS = {"auc", "f1", "mae", "map", "mcc", "mrr", "ndcg", "rmse"}
_TITLES = {"median_ape": "Median percentage error", "r2": "R²"}
_DIRECTIONS = {"higher": " Higher is better.", "lower": " Lower is better.", None: ""}
_LINES = (
    "Solid: the newest window whose labels are in, with its 95% interval, drawn when it was scraped and so later than "
    "its predictions. Dashed purple: the window that ends now, with the labels so far. Dotted: a classifier's estimate "
    "without labels. Grey: the baseline, if the metric is watched."
)
_BASES = {
    "mature": coloured(MEASURED),
    "provisional": coloured(EARLY) | DASHED | {"custom.lineWidth": 1},
    "estimated": coloured(EARLY) | DOTTED,
    "baseline": coloured(REFERENCE) | DASHED,
}
BY_VERSION = {".* provisional": DASHED | {"custom.lineWidth": 1}, ".* (estimated|baseline)": DOTTED}
"""Styles for a graph of several versions, whose legends end in the basis."""


def metric_of(task: Task, name: str) -> Metric:
    return {metric.name: metric for metric in CATALOGUE[task]}[name]


def title_of(metric: Metric) -> str:
    first, *rest = metric.name.split("_")
    return _TITLES.get(metric.name) or " ".join([first.upper() if first in _ACRONYMS else first.capitalize(), *rest])


def unit_of(metric: Metric) -> str:
    if metric.binomial or metric.name == "median_ape":
        return "percentunit"
    return "none" if metric.unit == "share" else "short"


def meaning_of(metric: Metric) -> str:
    return f"{metric.help}{', in the unit of the label' * (metric.unit == 'label')}.{_DIRECTIONS[metric.better]}"


def style_of(metric: Metric) -> dict:
    return PERCENT if unit_of(metric) == "percentunit" else FIGURE


def with_interval(metric: Metric) -> timeseries.Panel:
    """For one version."""
    named = f'metric="{metric.name}"'
    usual = labelled(by("", "baseline", WINDOW, named), "basis", "baseline")
    lines = {"{{basis}}": f"{by('basis', metric.name, WINDOW)} or {usual}"}
    lines |= {"{{bound}}": by("bound", "interval", MATURE, named)}
    text, styles = f"{meaning_of(metric)} {_LINES}", _BASES | band("low", "high")
    empty = "Undefined in this window: it has no labels, or the events lack what this metric needs"
    return graph(title_of(metric), text, lines, unit=unit_of(metric), empty=empty, styles=styles)


def main_metric(title: str, matchers: str = WINDOW) -> timeseries.Panel:
    """For one model, and any number of its versions."""
    now = by("version, metric, basis", "main_metric", matchers)
    usual = f"{by('version, metric', 'baseline', matchers)} and on (version, metric) {now}"
    return graph(
        title,
        "Solid: the newest window whose labels are in, drawn when it was scraped and so later than its predictions. "
        "Dashed: the window that ends now, with the labels so far. Dotted: the baseline.",
        {"{{version}} {{metric}} {{basis}}": f"{now} or {labelled(usual, 'basis', 'baseline')}"},
        unit="short",
        empty="No labels in this window, or the model has no window of this length",
        styles=BY_VERSION,
    )


def while_mature(expr: str, labels: str) -> str:
    """A baseline is that of the mature window, so it stands beside no other."""
    mature = series("window_labelled", BASIS, 'basis="mature"')
    return f"{expr} and on ({labels}) {mature} > 0"


def interval_columns(labels: str, *matchers: str) -> list[Column]:
    return [
        Column(bound.capitalize(), by(labels, "interval", BASIS, f'bound="{bound}"', *matchers))
        for bound in ("low", "high")
    ]


def every_metric(tasks: Iterable[Task]) -> table.Panel:
    families = "|".join(dict.fromkeys(metric.name for task in tasks for metric in CATALOGUE[task]))
    # From the family and its k to the name that `interval` uses: accuracy_at_k and 3 make accuracy_at_3.
    found = f'{{__name__=~"{PREFIX}({families})", {BASIS}}}'
    stems = f'label_replace({found}, "metric", "$1$2", "__name__", "{PREFIX}(?:(.+_at_)k|(.+))")'
    columns = [
        Column("Measured", f'max by (metric) (label_join({stems}, "metric", "", "metric", "k"))'),
        *interval_columns("metric"),
        Column("Baseline", while_mature(by("metric", "baseline", WINDOW), "")),
        Column("Detectable drop", while_mature(by("metric", "detectable_drop", WINDOW), "")),
        Column("Trivial predictor", by("metric", "trivial", BASIS)),
    ]
    return listing(
        "Every metric",
        "With its 95% interval. A watched metric has a baseline in the mature window, and the smallest drop that "
        "would raise an alert: where that is large or missing, silence says little. A model should beat the trivial "
        "predictor, which ignores its input.",
        {"metric": "Metric"},
        columns,
        empty=NO_LABELS,
    ).height(12)


def worst_segments(metric: Metric) -> table.Panel:
    title, cut = title_of(metric), metric.name.endswith("_at_k")
    labels = {"version": "Version", "segment": "Segment", "value": "Segment value"} | ({"k": "k"} if cut else {})
    found = by(", ".join(labels), f"segment_{metric.name}", BASIS)

    def beside(name: str, shared: str) -> str:
        return f"group by ({', '.join(labels)}) ({found}) * on ({shared}) group_left () {by(shared, name, BASIS)}"

    columns = [
        Column(title, found, style_of(metric)),
        Column("In all traffic", beside(metric.name, "version, k"), style_of(metric)),
        Column("Labelled", beside("segment_window_labelled", "version, segment, value"), COUNT),
    ]
    return listing(
        f"Worst segments by {title}",
        f"The {WORST_SEGMENTS} segment values that do worst in the window. One with few labelled cases swings by "
        "chance, and one may always have been hard: an alert says when a segment has dropped.",
        labels,
        columns,
        order=[f"-{title}" if metric.better == "lower" else title],
        most=WORST_SEGMENTS,
        empty="No segment has labels in this window, none is configured, or max_series left them out",
    )


def traffic() -> timeseries.Panel:
    return graph(
        "Predictions",
        "Predictions accepted per second. It runs above the real rate while the daemon works off a backlog.",
        {"{{model}} {{version}}": rate("model, version", "predictions_total", VERSION)},
        unit="cps",
        empty="No predictions yet",
    ).min(0)


def label_coverage() -> timeseries.Panel:
    panel = graph(
        "Label coverage",
        "The share of the window's predictions that have a label. The dashed, provisional line is lower by nature; "
        "a fall in the mature line means that labels go missing.",
        {"{{model}} {{version}} {{basis}}": coverage("model, version, basis", WINDOW)},
        unit="percentunit",
        empty="No predictions in this window",
        styles=BY_VERSION,
    )
    return panel.min(0).max(1)
