"""Builds the Overview dashboard, which shows the state, main metric and traffic of every model."""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, status, variables
from dashboards.layout import build_dashboard, dashboard_url, page_url
from dashboards.panels import BAD, GOOD, properties
from dashboards.promql import MATURE, MODEL, VERSION, WINDOW, coverage, max_by, rate, series, with_label
from dashboards.tables import COUNT, PERCENT, SECONDS, Column, as_coloured_number, as_coloured_text, table_panel

DASHBOARD_OF_TASKS = {
    "classification": "binary|multiclass",
    "regression": "regression",
    "ranking": "ranking",
    "drift": "none",
}
GRAPHS_PER_LINE = 2
MAX_MODELS_IN_GRAPH = 20


def overview() -> Dashboard:
    selectors = [
        variables.tags(),
        variables.tagged_models(),
        variables.multi_select(variables.versions()),
        variables.windows(),
    ]
    numbers = [status.model_state("Worst state"), status.firing(), status.monitor_up(), status.backlog()]
    per_model = quality.main_metric("$model").repeat("model").repeat_direction("h").max_per_row(GRAPHS_PER_LINE)
    rows = {
        "Is anything wrong?": [
            [*numbers, status.last_check(), status.rejected()],
            [_models()],
            [status.alerts().filterable(True).height(7)],
        ],
        "Main metric against its baseline": [[_main_metrics()]],
        "Traffic and labels": [[quality.traffic(MAX_MODELS_IN_GRAPH), quality.label_coverage(MAX_MODELS_IN_GRAPH)]],
        # Grafana loads a graph only once it is scrolled to, so a fleet's many graphs come last.
        "Each model's main metric": [[per_model]],
    }
    return build_dashboard("overview", "The state, main metric, traffic and labels of every model.", selectors, rows)


def _models() -> table.Panel:
    dashboard_names = " or ".join(
        with_label(max_by("model", "model_info", MODEL, f'task=~"{tasks}"'), "dashboard", name)
        for name, tasks in DASHBOARD_OF_TASKS.items()
    )
    predictions = rate("model, version", "predictions_total", VERSION)
    learned = f"min by (model) ({series('baseline_progress', MODEL)})"
    columns = [
        Column(
            "State",
            f"({status.state()}) * on (model) group_left (dashboard) ({dashboard_names})",
            as_coloured_text(status.STATES),
        ),
        Column("Firing alerts", status.firing_count("model"), COUNT | as_coloured_number({0: GOOD, 1: BAD})),
        Column(
            "Predictions", f"sum by (model) ({predictions}) and {max_by('model', 'model_info', MODEL)}", {"unit": "cps"}
        ),
        Column("Label coverage", coverage("model", MATURE), PERCENT),
        Column(
            "Age of mature metrics", f"time() - {max_by('model', 'mature_until_timestamp_seconds', MODEL)}", SECONDS
        ),
        Column("Baseline learned", learned, PERCENT | {"decimals": 0}),
    ]
    panel = table_panel(
        "Models",
        "Models in the worst state come first. Click a name to open the model's page, or Details to open its "
        f"dashboard. Label coverage is for the mature window. {status.STATE_HELP}",
        {"model": "Model", "dashboard": "Details"},
        columns,
        order=["-State", "Model"],
        empty=status.NOT_SCRAPED,
    )
    url = (
        dashboard_url("${__data.fields.Details}")
        + "&var-model=${__data.fields.Model:percentencode}&${__url_time_range}"
    )
    page = {"title": "Open in the monitor's page", "url": page_url("__data.fields.Model"), "targetBlank": True}
    panel.override_by_name("Model", properties({"links": [page]}))
    panel.override_by_name("Details", properties({"links": [{"title": "Open", "url": url}]}))
    return panel.filterable(True).height(11)


def _main_metrics() -> table.Panel:
    labels = "model, version, metric"
    current = max_by(labels, "main_metric", MATURE)
    cases = max_by("model, version", "window_labelled", MATURE)
    columns = [
        Column("Mature", current),
        *(
            Column(bound.capitalize(), max_by(labels, "interval", MATURE, f'bound="{bound}"') + f" and {current}")
            for bound in ("low", "high")
        ),
        Column("Baseline", f"{max_by(labels, 'baseline', WINDOW)} and {current}"),
        Column("Change", status.main_change(labels)),
        Column("Labelled", f"group by ({labels}) ({current}) * on (model, version) group_left () {cases}", COUNT),
    ]
    return table_panel(
        "Main metric",
        "The main metric in the mature window. Low to High is its 95% confidence interval. If the baseline is inside "
        "that interval, the change may be noise. A version is listed only if it has mature labels in a window of the "
        "selected length.",
        {"model": "Model", "version": "Version", "metric": "Metric"},
        columns,
        empty=quality.NO_LABELS,
    ).filterable(True)
