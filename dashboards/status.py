"""Builds the panels that answer "is anything wrong?", about the models and about the monitor itself."""

from grafana_foundation_sdk.builders import stat, table

from dashboards.layout import PanelLine
from dashboards.panels import BAD, GOOD, MEASURED, NEUTRAL, WARNING, properties, stat_panel, value_mappings
from dashboards.promql import (
    BASIS,
    MATURE,
    MODEL,
    WINDOW,
    coverage,
    firing_alerts,
    first_match,
    max_by,
    series,
    total_rate,
    with_label,
)
from dashboards.tables import table_panel

# The limits of MonitorLagging and MonitorChecksStale in deploy/prometheus/rules/monitor.yml, and of RejectedEvents.
LAG_RECORDS = 10_000
STALE_SECONDS = 15 * 60
REJECTED_SHARE = 0.01

NOT_SCRAPED = "Unknown: the monitor is not scraped"
NO_MODEL = "No such model, or the monitor is not scraped"
NOT_MATURE = "No mature labels in this window"

STATES = {
    6: ("Critical alert", BAD),
    5: ("Warning", WARNING),
    4: ("Labels missing", WARNING),
    3: ("No traffic", WARNING),
    2: ("No mature labels", MEASURED),
    1: ("Baseline incomplete", MEASURED),
    0: ("No alert", GOOD),
}
STATE_HELP = (
    "The state is the first of these that applies to any version or window: a critical alert; a warning; labels "
    "missing, which pauses the metric alerts; no traffic; no mature labels yet; a baseline that is still being "
    "learned; no alert."
)
_ALERT_LABELS = {
    "alert": "Alert",
    "severity": "Severity",
    "model": "Model",
    "version": "Version",
    "metric": "Metric",
    "feature": "Feature",
    "segment": "Segment",
    "value": "Segment value",
    "window": "Window",
    "experiment": "Experiment",
    "file": "File",
}


def state() -> str:
    """Returns a query that gives each model's key in `STATES`."""
    known = series("model_info", MODEL)
    needs_labels = series("model_info", MODEL, 'task!="none"')
    mature = series("window_labelled", MODEL, 'basis="mature"')
    cases = {
        6: series("alert_active", MODEL, 'severity="critical"'),
        5: series("alert_active", MODEL, 'severity="warning"'),
        4: f"{series('metric_alerts_held', MODEL)} == 1",
        3: f"{known} unless on (model) " + series("window_predictions", MODEL, 'basis="provisional"'),
        2: f"{needs_labels} unless on (model) {mature} > 0",
        1: f"{series('baseline_progress', MODEL)} < 1",
        0: known,
    }
    return first_match(*cases.items(), labels="model")


def firing_count(labels: str = "") -> str:
    """Returns a query that counts warnings and critical alerts. It gives zero only while the monitor is scraped.

    The monitor's own alerts count in the total, and not under any model.
    """
    serious = 'severity!="info"'
    alerts = series("alert_active", MODEL, 'model!=""', serious) if labels else firing_alerts(serious)
    return f"count by ({labels}) (max by (model, id) ({alerts})) or 0 * {max_by(labels, 'alerts_firing', MODEL)}"


def model_state(title: str = "State") -> stat.Panel:
    return stat_panel(title, STATE_HELP, f"max({state()})", texts=STATES, empty=NO_MODEL)


def firing() -> stat.Panel:
    text = (
        "The number of warnings and critical alerts, for all versions. Zero does not prove that all is well: check "
        "the other panels in this row."
    )
    return stat_panel("Firing alerts", text, firing_count(), colours={0: GOOD, 1: BAD}, empty=NO_MODEL)


def alerts() -> table.Panel:
    colours = {"info": MEASURED, "warning": WARNING, "critical": BAD}
    quiet = with_label(
        with_label(f"{max_by('model', 'alerts_firing', MODEL)} == 0", "alert", "None"), "severity", "none"
    )
    ranked = [(rank, firing_alerts(f'severity="{name}"')) for rank, name in enumerate(colours, 1)]
    panel = table_panel(
        "What is firing",
        "One row for each firing alert, for all versions. A model without alerts shows None. For the figures and the "
        "suspected causes, open the daemon's page or run `model-monitor report`.",
        _ALERT_LABELS,
        f"{first_match(*ranked, labels=', '.join(_ALERT_LABELS))} or {quiet}",
        empty=NO_MODEL,
    )
    severities = {"mappings": value_mappings({name: (name, colour) for name, colour in colours.items()})}
    plain = {"custom.cellOptions": {"type": "color-text"}, "color": {"mode": "fixed", "fixedColor": NEUTRAL}}
    return panel.override_by_name("Severity", properties(severities | plain)).height(5)


def main_change(labels: str) -> str:
    """Returns a query for the mature main metric minus its baseline. `labels` must include `metric`."""
    return f"{max_by(labels, 'main_metric', MATURE)} - {max_by(labels, 'baseline', WINDOW)}"


def model_summary() -> list[PanelLine]:
    """Returns the top row of a model's dashboard."""
    name = "{{version}} {{metric}}"
    numbers = [
        stat_panel(
            "Main metric",
            "The main metric in the mature window, which is the newest window with complete labels. The graphs below "
            "show its confidence interval.",
            max_by("version, metric", "main_metric", MATURE),
            name=name,
            unit="short",
            empty=NOT_MATURE,
        ).decimals(3),
        stat_panel(
            "Change from baseline",
            "The main metric minus its baseline. For an error or a loss, above zero is worse. The change may be "
            "noise, so it has no colour. State says whether an alert is firing.",
            main_change("version, metric"),
            name=name,
            unit="short",
            empty="No baseline yet, or not a watched metric",
        ).decimals(3),
        stat_panel(
            "Labelled cases",
            "The number of labelled predictions behind the tables and curves below. With few labels, the confidence "
            "intervals are wide.",
            f"sum({max_by('version', 'window_labelled', BASIS)})",
            unit="locale",
            empty="No predictions in this window",
        ),
        stat_panel(
            "Label coverage",
            "The share of the mature window's predictions that have a label. The metrics describe only those.",
            coverage("", MATURE),
            unit="percentunit",
            empty="No mature window yet",
        ),
    ]
    return [[model_state(), firing(), *numbers], [alerts()]]


def monitor_up() -> stat.Panel:
    workers = series("cluster_evaluator")
    return stat_panel(
        "Monitor",
        "Whether Prometheus's last scrape of the job model-monitor succeeded. In a cluster, this is the scrape of "
        "the evaluator. While the monitor is down, most panels are empty.",
        f'min((up{{job="model-monitor"}} unless on (job) {workers}) or max by (job) ({workers}))',
        texts={0: ("Down", BAD), 1: ("Up", GOOD)},
        empty="No job named model-monitor",
    )


def kafka_up() -> stat.Panel:
    return stat_panel(
        "Kafka",
        "Whether the daemon can reach its Kafka brokers. Windows and checks are paused while it cannot.",
        f"min({series('kafka_up')})",
        texts={0: ("Down", BAD), 1: ("Up", GOOD)},
        empty="Not used, or not scraped",
    )


def backlog() -> stat.Panel:
    return stat_panel(
        "Backlog",
        "Records in Kafka that the daemon has not read yet. Metrics and alerts do not include them.",
        f"sum({max_by('topic, partition', 'kafka_lag_records')})",
        unit="short",
        colours={0: GOOD, LAG_RECORDS: WARNING},
        empty="No Kafka is being read",
    )


def last_check() -> stat.Panel:
    return stat_panel(
        "Since the last check",
        "Time since the daemon last evaluated its alerts. It should stay near `check_every`.",
        f"clamp_min(time() - min({series('last_check_timestamp_seconds')}), 0)",
        unit="s",
        colours={0: GOOD, STALE_SECONDS: BAD},
        empty="No check yet, or not scraped",
    )


def rejected() -> stat.Panel:
    def recent(*matchers: str) -> str:
        return total_rate("", "events_total", *matchers, span="5m")

    bad = recent('status="rejected"')
    return stat_panel(
        "Rejected events",
        "The share of the last five minutes' events that were rejected, for all models. GET /v1/rejects on the "
        "daemon lists the latest.",
        f"{bad} / ({recent()} > 0) and on () {series('events_total')}",
        unit="percentunit",
        colours={0: GOOD, REJECTED_SHARE: WARNING},
        empty="No events lately, or not scraped",
    )
