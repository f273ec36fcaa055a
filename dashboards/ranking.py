"""Builds the Ranking dashboard, which compares the versions of a recommender and shows any model's business values."""

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.dashboard import VariableHide

from dashboards import history, quality, status, variables
from dashboards.history import with_history, without_history
from dashboards.layout import build_dashboard
from dashboards.panels import time_series
from dashboards.promql import BASIS, MODEL, VERSION, WINDOW, max_by, selected, series, with_label
from dashboards.tables import Column, table_panel
from monitor.export.prometheus.series import PREFIX
from monitor.tasks.catalogue import TASKS
from monitor.tasks.metric import Metric

NO_LISTS = "Needs a ranking model, and outcomes in this window"
NO_VALUES = "The model has no `values` or `metrics`, or none has arrived in this window"


def ranking() -> Dashboard:
    rankers = variables.seen_in_range("model", series("model_info", 'task="ranking"'))
    models = variables.query_variable(
        "model", "Model", f"sort_desc({rankers} or 0 * {variables.seen_in_range('model', _means())})"
    )
    values = variables.multi_select(variables.label_variable("value", "Business value", _means(MODEL), "name"))
    selectors = [models, variables.multi_select(variables.versions()), variables.windows(), variables.basis()]
    precision, recall, ndcg, mean_precision, mrr, hit_rate = map(_by_k, TASKS["ranking"].catalogue)
    rows = {
        "Is anything wrong?": status.model_summary(),
        "Metrics by k": [[_table()], [ndcg, recall, hit_rate], [precision, mean_precision, mrr]],
        "Business values": [[_values()], [_value().repeat("value").repeat_direction("h").max_per_row(3)]],
        "Segments": [[quality.worst_segments(quality.find_metric("ranking", "ndcg_at_k"))]],
    }
    text = "How good a recommender's lists are at each cut-off, and what a model earns."
    return build_dashboard("ranking", text, [*selectors, values.hide(VariableHide.HIDE_VARIABLE)], rows)


def _by_k(metric: Metric) -> timeseries.Panel:
    stem = metric.name.removesuffix("k")
    named = f'metric=~"{stem}[0-9]+"'
    watched = series("baseline", WINDOW, named)
    baseline = f'max by (version, k) (label_replace({watched}, "k", "$1", "metric", "{stem}(.+)"))'
    scraped = without_history(max_by("version, k, basis", metric.name, BASIS))
    lines = f"{scraped} or {with_label(baseline, 'basis', 'baseline')}"
    panel = time_series(
        quality.metric_title(metric),
        f"{quality.metric_description(metric)} A line for each version and k. {history.LINES} "
        f"Dotted: the baseline, if it is watched. {history.FALLBACK}",
        {"{{version}} k={{k}} {{basis}}": lines},
        unit=quality.metric_unit(metric),
        empty=NO_LISTS,
        styles=quality.BY_VERSION,
    )
    return with_history(panel, {"{{version}} {{metric}} {{basis}}": history.values(VERSION, named)})


def _table() -> table.Panel:
    return table_panel(
        "Each metric by k",
        "Each metric's mean over the window's lists, counting only the first k items. Higher is better. A gap "
        "between versions may be noise: run an experiment to test it.",
        {"k": "k", "version": "Version"},
        [
            Column(quality.metric_title(metric), max_by("version, k", metric.name, BASIS))
            for metric in TASKS["ranking"].catalogue
        ],
        empty=NO_LISTS,
    ).height(7)


def _means(*matchers: str) -> str:
    """Selects the business values and the custom metrics, which both have the label `name`."""
    return "{" + ", ".join([f'__name__=~"{PREFIX}(value|custom_metric)"', *matchers]) + "}"


def _as_metric(matchers: str, labels: str) -> str:
    """Selects the business values with their name in the label `metric`, as their intervals and baselines have it."""
    return f'max by ({labels}) (label_replace({_means(matchers)}, "metric", "$1", "name", "(.*)"))'


def _values() -> table.Panel:
    labels = "version, metric"
    means = _as_metric(BASIS, labels)
    context = quality.interval_columns(labels)
    context.append(Column("Baseline", quality.only_when_mature(max_by(labels, "baseline", WINDOW), "version")))
    return table_panel(
        "Business values",
        "The mean of each value and each custom metric, with its 95% interval, and its baseline in the mature window.",
        {"metric": "Business value", "version": "Version"},
        [Column("Mean", means), *(Column(column.heading, f"{column.expr} and {means}") for column in context)],
        empty=NO_VALUES,
    ).height(6)


def _value() -> timeseries.Panel:
    current = f"max by (version, name, basis) ({_means(WINDOW, selected('value', 'name'))})"
    baseline = f'label_replace({max_by("version, metric", "baseline", WINDOW)}, "name", "$1", "metric", "(.*)")'
    context = with_label(f"max by (version, name) ({baseline}) and on (version, name) {current}", "basis", "baseline")
    panel = time_series(
        "Mean $value",
        f"The mean per prediction. {history.LINES} Dotted line: the baseline. {history.FALLBACK}",
        {"{{version}} {{basis}}": f"{without_history(current)} or {context}"},
        unit="short",
        empty=NO_VALUES,
        styles=quality.BY_VERSION,
    )
    return with_history(panel, {"{{version}} {{basis}}": history.values(VERSION, selected("value", "metric"))})
