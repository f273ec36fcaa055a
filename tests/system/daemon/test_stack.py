"""Tests the daemon with real Kafka, Prometheus and Alertmanager, and the receivers behind them."""

import subprocess

import yaml

from monitor.simulate.traffic import CONFIGURATION
from tests.running import COMMAND, LIMITS_ONLY, WATCHED, produce, send_until
from tests.services.packages import ROOT
from tests.services.process import Process
from tests.services.waiting import wait_for


def test_a_drop_in_recall_reaches_a_webhook_directly_and_through_alertmanager(
    kafka, start_daemon, start_webhook, start_alertmanager, start_prometheus
):
    direct, routed, topic = start_webhook(), start_webhook(), kafka.topic(2)
    source = {"bootstrap_servers": kafka.address, "predictions": topic, "outcomes": kafka.topic()}
    notify = [{"webhook": direct.url, "match": LIMITS_ONLY}]
    daemon = start_daemon({"kafka": source, "models": {"fraud": WATCHED}, "notify": notify})
    prometheus = start_prometheus(daemon.address, start_alertmanager(routed.url, only="MetricThreshold"))

    def send(events):
        produce(kafka.address, topic, events)

    send_until(send, 0.9, lambda: prometheus.query('model_monitor_recall{basis="mature"} == 1'), "a healthy recall")
    assert direct.bodies == routed.bodies == []
    send_until(send, 0.1, lambda: direct.bodies and routed.bodies, "both notifications")
    wanted = {"alertname": "MetricThreshold", "model": "fraud", "metric": "recall", "severity": "critical"}
    for body in (direct.bodies[0], routed.bodies[0]):
        (alert,) = body["alerts"]
        assert wanted.items() <= alert["labels"].items()
    assert direct.bodies[0].keys() - {"notification"} == routed.bodies[0].keys() - {
        "notification_reason",
        "routeLabels",
    }
    assert "below the limit of 0.7" in direct.bodies[0]["commonAnnotations"]["summary"]

    send_until(send, 0.9, lambda: "resolved" in direct.statuses and "resolved" in routed.statuses, "both resolutions")
    assert direct.statuses == routed.statuses == ["firing", "resolved"]


def test_the_simulator_reaches_prometheus_through_kafka_in_a_clean_scrape(
    own_kafka, start_daemon, start_webhook, start_prometheus, promtool, tmp_path
):
    models = yaml.safe_load((ROOT / "deploy" / "monitor.yml").read_text())["models"]
    assert models == yaml.safe_load(CONFIGURATION.read_text())["models"]
    models["fraud"]["alerts"] = [{"metric": "recall", "below": 0.99}]
    source = {"bootstrap_servers": own_kafka.address}
    daemon = start_daemon({"kafka": source, "models": models, "notify": [{"webhook": start_webhook().url}]})
    prometheus = start_prometheus(daemon.address)
    simulator = Process("simulator", [*COMMAND, "simulate", "--kafka", own_kafka.address], tmp_path, lambda: True)
    simulator.start()
    try:
        measured = 'count by (model) (model_monitor_main_metric{basis="mature"})'
        wait_for(lambda: len(prometheus.query(measured)) == len(models), "each model's main metric", timeout=180)
        wait_for(lambda: prometheus.query("model_monitor_alert_active"), "the fixed limit's alert")
        scrape = daemon.get("/metrics").content
    finally:
        simulator.stop()
    assert simulator.exit_status == 0
    linted = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True)
    assert (linted.returncode, linted.stderr) == (0, b"")
    names = [line.rpartition(b" ")[0] for line in scrape.splitlines() if not line.startswith(b"#")]
    assert len(set(names)) == len(names)
    assert b"NaN" not in scrape
