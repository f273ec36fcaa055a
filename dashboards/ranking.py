"""The Ranking dashboard: the versions of a recommender side by side, and any model's business values."""

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.dashboard import VariableHide

from dashboards import quality, status, variables
from dashboards.layout import board
from dashboards.panels import graph
from dashboards.promql import BASIS, MODEL, WINDOW, by, chosen, labelled, series
from dashboards.tables import Column, listing
from monitor.tasks.catalogue import CATALOGUE, Metric

NO_LISTS = "Needs a ranking model, and outcomes in this window"
NO_VALUES = "The model has no `values`, or none has arrived in this window"


def ranking() -> Dashboard:
    rankers = variables.seen("model", series("model_info", 'task="ranking"'))
    models = variables.options(
        "model", "Model", f"sort_desc({rankers} or 0 * {variables.seen('model', series('value'))})"
    )
    values = variables.any_of(variables.names("value", "Business value", series("value", MODEL), "name"))
    selectors = [models, variables.any_of(variables.versions()), variables.windows(), variables.basis()]
    precision, recall, ndcg, mean_precision, mrr, hit_rate = map(_by_k, CATALOGUE["ranking"])
    rows = {
        "Is anything wrong?": status.of_one_model(),
        "Metrics by k": [[_table()], [ndcg, recall, hit_rate], [precision, mean_precision, mrr]],
        "Business values": [[_values()], [_value().repeat("value").repeat_direction("h").max_per_row(3)]],
        "Segments": [[quality.worst_segments(quality.metric_of("ranking", "ndcg_at_k"))]],
    }
    text = "How good a recommender's lists are at each cut-off, and what a model earns."
    return board("ranking", text, [*selectors, values.hide(VariableHide.HIDE_VARIABLE)], rows)


def _by_k(metric: Metric) -> timeseries.Panel:
    stem = metric.name.removesuffix("k")
    watched = series("baseline", WINDOW, f'metric=~"{stem}[0-9]+"')
    usual = f'max by (version, k) (label_replace({watched}, "k", "$1", "metric", "{stem}(.+)"))'
    lines = f"{by('version, k, basis', metric.name, BASIS)} or {labelled(usual, 'basis', 'baseline')}"
    return graph(
        quality.title_of(metric),
        f"{quality.meaning_of(metric)} A line for each version and k. Dotted: the baseline, if it is watched.",
        {"{{version}} k={{k}} {{basis}}": lines},
        unit=quality.unit_of(metric),
        empty=NO_LISTS,
        styles=quality.BY_VERSION,
    )


def _table() -> table.Panel:
    return listing(
        "Each metric by k",
        "The means over the window's lists, cut off after k places. Higher is better. A gap between versions may be "
        "noise: the Experiments dashboard tests it.",
        {"k": "k", "version": "Version"},
        [Column(quality.title_of(metric), by("version, k", metric.name, BASIS)) for metric in CATALOGUE["ranking"]],
        empty=NO_LISTS,
    ).height(7)


def _as_metric(matchers: str, labels: str) -> str:
    """The values under the label by which their intervals and baselines go."""
    return f'max by ({labels}) (label_replace({series("value", matchers)}, "metric", "$1", "name", "(.*)"))'


def _values() -> table.Panel:
    labels = "version, metric"
    means = _as_metric(BASIS, labels)
    beside = quality.interval_columns(labels)
    beside.append(Column("Baseline", quality.while_mature(by(labels, "baseline", WINDOW), "version")))
    return listing(
        "Business values",
        "The mean of each value per prediction, with its 95% interval, and its baseline in the mature window.",
        {"metric": "Business value", "version": "Version"},
        [Column("Mean", means), *(Column(each.heading, f"{each.expr} and {means}") for each in beside)],
        empty=NO_VALUES,
    ).height(6)


def _value() -> timeseries.Panel:
    now = by("version, name, basis", "value", WINDOW, chosen("value", "name"))
    usual = f'label_replace({by("version, metric", "baseline", WINDOW)}, "name", "$1", "metric", "(.*)")'
    beside = labelled(f"max by (version, name) ({usual}) and on (version, name) {now}", "basis", "baseline")
    return graph(
        "Mean $value",
        "Per prediction. Solid: the newest window whose outcomes are in. Dashed: the window that ends now, which "
        "lacks the late ones. Dotted: the baseline.",
        {"{{version}} {{basis}}": f"{now} or {beside}"},
        unit="short",
        empty=NO_VALUES,
        styles=quality.BY_VERSION,
    )
