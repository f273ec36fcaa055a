"""Builds the Monitor health dashboard, which shows whether the daemon's own numbers are current and complete."""

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, status, variables
from dashboards.layout import PanelLine, build_dashboard
from dashboards.panels import BAD, GOOD, MEASURED, REFERENCE, WARNING, fixed_colour, stat_panel, time_series
from dashboards.promql import MODEL, max_by, rate, series, total, total_rate
from dashboards.status import NOT_SCRAPED
from dashboards.tables import COUNT, Column, as_coloured_number, table_panel

NO_RECEIVER = "No receiver is configured under `notify`"
NO_REJECTS = "No event has been rejected, or the monitor is not scraped"
NO_DELAY = "The label delay is not known yet, or no model takes labels"
NO_CLUSTER = "Not a cluster, or not scraped"
STATUS_COLOURS = {"accepted": GOOD, "duplicate": MEASURED, "late": WARNING, "rejected": BAD, "skipped": REFERENCE}


def health() -> Dashboard:
    selectors = [
        variables.multi_select(variables.models()),
        variables.multi_select(variables.versions()),
        variables.windows(),
    ]
    undelivered = stat_panel(
        "Undelivered notifications",
        "Notifications that have not been delivered yet. If this stays above zero, alerts are not reaching a receiver.",
        f"sum({max_by('receiver', 'notifications_pending')})",
        colours={0: GOOD, 1: BAD},
        empty="No receiver, or not scraped",
    )
    numbers = [status.monitor_up(), status.kafka_up(), status.backlog(), status.last_check(), status.rejected()]
    rows = {
        "Is anything wrong?": [[*numbers, undelivered]],
        "Input, of all models": _input(),
        "Labels": _labels(),
        "The daemon": _daemon(),
        "KServe: for models that read its logger": [[_kserve()]],
        "The cluster: for several workers": _cluster(),
    }
    return build_dashboard("health", "Whether the monitor's own numbers are current and complete.", selectors, rows)


def _input() -> list[PanelLine]:
    events = time_series(
        "Events by status",
        "Events read per second. Each has one status, and most should be accepted.",
        {"{{status}}": total_rate("status", "events_total")},
        unit="cps",
        empty=NOT_SCRAPED,
        styles={name: fixed_colour(colour) for name, colour in STATUS_COLOURS.items()},
    )
    lag = time_series(
        "Lag by partition",
        "Records yet to be read. A line that keeps rising means that the daemon cannot keep up.",
        {"{{topic}} {{partition}}": max_by("topic, partition", "kafka_lag_records")},
        unit="short",
        empty="The daemon has no Kafka source, or cannot reach it",
    )
    rejects = time_series(
        "Rejects by reason",
        "Events rejected per second. A jump after a deployment usually means a fault in the producer. The very first "
        "event of each reason shows only in the table.",
        {"{{reason}}": total_rate("reason", "rejected_events_total")},
        unit="cps",
        empty=NO_REJECTS,
    )
    reasons = table_panel(
        "Reject reasons",
        "All events rejected since the daemon's state was created. GET /v1/rejects on the daemon lists the latest.",
        {"reason": "Reason"},
        [Column("Events", total("reason", series("rejected_events_total")), COUNT)],
        order=["-Events", "Reason"],
        empty=NO_REJECTS,
    )
    return [[events.min(0), lag.min(0)], [rejects.min(0), reasons]]


def _labels() -> list[PanelLine]:
    delay = time_series(
        "Label delay",
        "The age at which a prediction's labels count as complete: `mature_after`, or else the learned 99th "
        "percentile of the label delay. Mature metrics and their alerts lag by at least this much.",
        {"{{model}}": max_by("model", "mature_after_seconds", MODEL)},
        unit="s",
        empty=NO_DELAY,
    )
    maturity = time_series(
        "Age of mature metrics",
        "How long ago the mature window ended. It follows the label delay, and grows when outcomes stop.",
        {"{{model}}": f"time() - {max_by('model', 'mature_until_timestamp_seconds', MODEL)}"},
        unit="s",
        empty=NO_DELAY,
    )
    join = time_series(
        "Join state",
        "Stored ids should level off after `wait` plus `grace`. Waiting outcomes have no prediction yet. If their "
        "number keeps rising, predictions and outcomes probably use different ids.",
        {
            "{{model}} stored ids": max_by("model", "stored_ids", MODEL),
            "{{model}} waiting outcomes": max_by("model", "waiting_outcomes", MODEL),
        },
        unit="short",
        empty=NOT_SCRAPED,
    )
    unmatched = time_series(
        "Unmatched outcomes",
        "Outcomes per second that expired without meeting a prediction. They count in no metric.",
        {"{{model}}": rate("model", "unmatched_outcomes_total", MODEL)},
        unit="cps",
        empty=NOT_SCRAPED,
    )
    return [[delay.min(0), maturity.min(0), quality.label_coverage()], [join.min(0), unmatched.min(0)]]


def _daemon() -> list[PanelLine]:
    times = time_series(
        "Check and commit time",
        "The mean time to run one model's checks, and to store one batch. Input waits during both, so checks should "
        "take only a small part of `check_every`.",
        {step: _mean(f"{step}_duration_seconds") for step in ("check", "commit")},
        unit="s",
        empty="No check or commit in 5 minutes, or the monitor is not scraped",
    )
    disk = time_series(
        "Disk used",
        "The size of the daemon's state. It grows with the stored ids, and with history up to `retention`.",
        {"{{instance}}": max_by("instance", "disk_used_bytes")},
        unit="bytes",
        empty=NOT_SCRAPED,
    )
    failed = time_series(
        "Failed commits",
        "The approximate number of times in 5 minutes that the daemon rolled back to its last commit. If it is above "
        "zero, read the daemon's log.",
        {"{{instance}}": _recent_increase("instance", "failed_commits_total")},
        unit="short",
        empty=NOT_SCRAPED,
    )
    delivery = time_series(
        "Delivery failures",
        "Undelivered notifications, and the approximate number of failed attempts in 5 minutes. Both should be zero.",
        {
            "{{receiver}} failures": _recent_increase("receiver", "notification_failures_total"),
            "{{receiver}} pending": max_by("receiver", "notifications_pending"),
        },
        unit="short",
        empty=NO_RECEIVER,
    )
    dropped = f"sum by (model) ({max_by('model, detail', 'series_dropped', MODEL)})"
    budget = table_panel(
        "Series budget",
        "Dropped counts the series that were left out to stay within `max_series`. If it is above zero, some of the "
        "model's tables and curves are empty or incomplete. Its alerts and its report are not affected.",
        {"model": "Model"},
        [
            Column("Exported", max_by("model", "series_exported", MODEL), COUNT),
            Column("Dropped", dropped, COUNT | as_coloured_number({0: GOOD, 1: WARNING})),
        ],
        order=["-Dropped", "Model"],
        empty=NOT_SCRAPED,
    )
    return [[times.min(0), disk.min(0), failed.min(0)], [delivery.min(0), budget]]


def _kserve() -> timeseries.Panel:
    return time_series(
        "Unpaired and refused KServe events",
        "Events per second. All lines should be at zero. An unpaired request got no response in time, and is not "
        "counted. An unpaired response counts without its features. A refused event got an HTTP error and is lost, "
        "because KServe's logger does not retry. Refusals are for all models.",
        {
            "{{model}} unpaired {{half}}s": rate("model, half", "lone_halves_total", MODEL),
            "refused with HTTP {{code}}": total_rate("code", "kserve_refusals_total"),
        },
        unit="cps",
        empty="No model has `format: kserve`, or the monitor is not scraped",
    ).min(0)


def _cluster() -> list[PanelLine]:
    workers = stat_panel(
        "Workers",
        "The number of workers that Prometheus can scrape.",
        f"count({series('cluster_evaluator')})",
        empty=NO_CLUSTER,
    )
    shards = max_by("", "cluster_shards")
    unowned = stat_panel(
        "Shards without an owner",
        "Shards that no worker is processing. This is briefly above zero when a worker starts or stops. Metrics and "
        "checks wait until every shard has a worker.",
        f"{shards} - (count({max_by('shard', 'shard_events_total')}) or 0 * {shards})",
        colours={0: GOOD, 1: BAD},
        empty=NO_CLUSTER,
    )
    forwarded = time_series(
        "Events read by worker",
        "Events read per second. Workers divide the input by partition, so some workers read nothing if there are "
        "more workers than partitions.",
        {"{{instance}}": rate("instance", "cluster_forwarded_events_total")},
        unit="cps",
        empty=NO_CLUSTER,
    )
    lag = time_series(
        "Lag by shard",
        "Messages of the cluster's internal topic that each shard has not read yet. One message has many events. A "
        "line that keeps rising means that the shard's worker cannot keep up.",
        {"{{shard}}": max_by("shard", "shard_lag_records")},
        unit="short",
        empty=NO_CLUSTER,
    )
    return [[workers, unowned], [forwarded.min(0), lag.min(0)]]


def _mean(histogram: str) -> str:
    seconds, count = (f"sum(rate({series(f'{histogram}_{part}')}[5m]))" for part in ("sum", "count"))
    return f"{seconds} / ({count} > 0)"


def _recent_increase(label: str, counter: str) -> str:
    return f"ceil(max by ({label}) (increase({series(counter)}[5m])))"
