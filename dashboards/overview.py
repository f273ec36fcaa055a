"""The Overview dashboard: every model at a glance."""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, status, variables
from dashboards.layout import address, board
from dashboards.panels import BAD, GOOD, properties
from dashboards.promql import MATURE, MODEL, VERSION, WINDOW, by, coverage, labelled, rate, series
from dashboards.tables import COUNT, PERCENT, SECONDS, Column, in_colours, in_words, listing

DASHBOARD_OF_TASKS = {
    "classification": "binary|multiclass",
    "regression": "regression",
    "ranking": "ranking",
    "drift": "none",
}
GRAPHS_PER_LINE = 2


def overview() -> Dashboard:
    selectors = [variables.any_of(variables.models()), variables.any_of(variables.versions()), variables.windows()]
    numbers = [status.model_state("Worst state"), status.firing(), status.monitor_up(), status.backlog()]
    each = quality.main_metric("$model").repeat("model").repeat_direction("h").max_per_row(GRAPHS_PER_LINE)
    rows = {
        "Is anything wrong?": [
            [*numbers, status.last_check(), status.rejected()],
            [_models()],
            [status.alerts().height(7)],
        ],
        "Main metric against its baseline": [[_main_metrics()], [each]],
        "Traffic and labels": [[quality.traffic(), quality.label_coverage()]],
    }
    return board("overview", "The state, main metric, traffic and labels of every model.", selectors, rows)


def _models() -> table.Panel:
    homes = " or ".join(
        labelled(by("model", "model_info", MODEL, f'task=~"{tasks}"'), "dashboard", name)
        for name, tasks in DASHBOARD_OF_TASKS.items()
    )
    predictions = rate("model, version", "predictions_total", VERSION)
    learned = f"min by (model) ({series('baseline_progress', MODEL)})"
    columns = [
        Column("State", f"({status.state()}) * on (model) group_left (dashboard) ({homes})", in_words(status.STATES)),
        Column("Firing alerts", status.troubles("model"), COUNT | in_colours({0: GOOD, 1: BAD})),
        Column(
            "Predictions", f"sum by (model) ({predictions}) and {by('model', 'model_info', MODEL)}", {"unit": "cps"}
        ),
        Column("Label coverage", coverage("model", MATURE), PERCENT),
        Column("Age of mature metrics", f"time() - {by('model', 'mature_until_timestamp_seconds', MODEL)}", SECONDS),
        Column("Baseline learned", learned, PERCENT | {"decimals": 0}),
    ]
    panel = listing(
        "Models",
        "The worst first; Details opens the model's dashboard. Label coverage is that of the mature window. State: "
        f"{status.STATE_HELP}",
        {"model": "Model", "dashboard": "Details"},
        columns,
        order=["-State", "Model"],
        empty=status.NOT_SCRAPED,
    )
    url = address("${__data.fields.Details}") + "&var-model=${__data.fields.Model:percentencode}&${__url_time_range}"
    return panel.override_by_name("Details", properties({"links": [{"title": "Open", "url": url}]})).height(7)


def _main_metrics() -> table.Panel:
    labels = "model, version, metric"
    now = by(labels, "main_metric", MATURE)
    cases = by("model, version", "window_labelled", MATURE)
    columns = [
        Column("Mature", now),
        *(
            Column(bound.capitalize(), by(labels, "interval", MATURE, f'bound="{bound}"') + f" and {now}")
            for bound in ("low", "high")
        ),
        Column("Baseline", f"{by(labels, 'baseline', WINDOW)} and {now}"),
        Column("Change", status.main_change(labels)),
        Column("Labelled", f"group by ({labels}) ({now}) * on (model, version) group_left () {cases}", COUNT),
    ]
    return listing(
        "Main metric",
        "In the newest window whose labels are in, with its 95% interval. A baseline between Low and High means that "
        "the change may be noise. A version is missing if it has no mature labels in a window of the chosen length.",
        {"model": "Model", "version": "Version", "metric": "Metric"},
        columns,
        empty=quality.NO_LABELS,
    )
