"""From the daemon's gauge to a notification, through a real Prometheus and Alertmanager."""

from tests.services.waiting import wait_for

INCIDENT = """\
model_monitor_alert_active{alert="MetricThreshold",model="fraud",metric="recall",severity="critical",id="1"} 1
model_monitor_alert_active{alert="MetricDrop",model="fraud",metric="auc",severity="warning",id="2"} 1
"""


def test_an_incident_notifies_once_and_resolves_once_despite_a_restart(stand_in, start_alertmanager, start_prometheus):
    prometheus = start_prometheus(stand_in.url, start_alertmanager(stand_in.url))
    wait_for(lambda: prometheus.query("up == 1"), "the first scrape")

    stand_in.exposition = INCIDENT
    (firing,) = wait_for(lambda: stand_in.notifications, "the notification")
    assert firing["groupLabels"] == {"model": "fraud"}
    assert {alert["labels"]["alertname"]: alert["labels"]["severity"] for alert in firing["alerts"]} == {
        "MetricThreshold": "critical",
        "MetricDrop": "warning",
    }

    stand_in.exposition = None
    wait_for(lambda: prometheus.query("max_over_time(up[5s]) == 0"), "several failed scrapes")
    stand_in.exposition = INCIDENT
    wait_for(lambda: prometheus.query("min_over_time(up[3s]) == 1"), "several good scrapes")
    assert stand_in.notifications == [firing]

    stand_in.exposition = ""
    wait_for(lambda: len(stand_in.notifications) > 1, "the resolution")
    assert [notification["status"] for notification in stand_in.notifications] == ["firing", "resolved"]


def gauge(alert, **labels):
    listed = ",".join(f'{key}="{value}"' for key, value in ({"alert": alert, "model": "fraud"} | labels).items())
    return f"model_monitor_alert_active{{{listed}}} 1\n"


def said(stand_in):
    """Each notification's status and alerts, but for the witnesses'."""
    theirs = [each for each in stand_in.notifications if each["groupLabels"]["model"] == "fraud"]
    return [(each["status"], sorted(alert["labels"]["alertname"] for alert in each["alerts"])) for each in theirs]


def show(stand_in, *gauges):
    """Returns once Alertmanager has had its chance to notify: another model's alert has come and gone meanwhile."""
    # Each witness has a group of its own, so that no notification about an earlier one can pass for its news.
    witness = f"witness-{len(stand_in.notifications)}"

    def latest_status():
        return [each["status"] for each in stand_in.notifications if each["groupLabels"]["model"] == witness][-1:]

    stand_in.exposition = "".join(gauges) + gauge("NoPredictions", model=witness)
    wait_for(lambda: latest_status() == ["firing"], "the witness to fire")
    stand_in.exposition = "".join(gauges)
    wait_for(lambda: latest_status() == ["resolved"], "the witness to resolve")


def test_a_verdict_is_sent_once_and_never_resolved(stand_in, start_alertmanager, start_prometheus):
    alertmanager = start_alertmanager(stand_in.url)
    prometheus = start_prometheus(stand_in.url, alertmanager)
    verdict, withdrawal = (gauge("ExperimentDecided", experiment="v2", severity="info", id=at) for at in (1, 2))
    show(stand_in, verdict)
    stand_in.exposition = None
    wait_for(lambda: prometheus.query("max_over_time(up[2s]) == 0"), "failed scrapes")
    show(stand_in, verdict)
    assert said(stand_in) == [("firing", ["ExperimentDecided"])]
    show(stand_in, withdrawal)
    show(stand_in)
    assert alertmanager.alerts() == []
    assert said(stand_in) == [("firing", ["ExperimentDecided"])] * 2


def test_what_comes_and_goes_under_a_measured_drop_is_no_news(stand_in, start_alertmanager, start_prometheus):
    start_prometheus(stand_in.url, start_alertmanager(stand_in.url))
    drop = gauge("MetricDrop", version="v1", metric="auc", severity="critical")
    signs = [gauge(name, version="v1", severity="warning") for name in ("FeatureDrift", "EstimatedDrop")]
    segment = gauge("MetricDrop", version="v1", metric="recall", segment="country", value="BR", severity="critical")
    show(stand_in, drop)
    show(stand_in, drop, segment, *signs)
    show(stand_in, drop)
    assert said(stand_in) == [("firing", ["MetricDrop"])]
    show(stand_in, drop, gauge("FeatureDrift", version="v2", severity="warning"))
    assert said(stand_in)[1:] == [("firing", ["FeatureDrift", "MetricDrop"])]
