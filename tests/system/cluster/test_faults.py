"""Compares a cluster, under load and faults, with a single daemon that reads the same topics."""

import signal

from tests.running import LIMITS_ONLY
from tests.services.waiting import wait_for
from tests.system.cluster.workers import TIMEOUT, Load, clustered, counts_of, report_after, report_when, settle

MODEL = {
    "task": "binary",
    "features": {"x": "numeric", "shop": "categorical"},
    "segments": {"shop": {"max": 1000}},
    "bucket": "2s",
    "windows": ["10s"],
    "baseline": "70s",
    "labels": {"mature_after": "2s"},
    "alerts": [{"metric": "recall", "below": 0.6}],
}
EXPERIMENT = {"model": "m", "control": "a", "metrics": ["accuracy"], "split": {"a": 0.5, "b": 0.5}}
WATCHING = {"models": {"m": MODEL}, "experiments": {"e": EXPERIMENT}}


def test_workers_come_go_die_and_freeze_and_count_as_one_daemon_does(
    own_kafka, own_postgres, start_daemon, start_webhook
):
    kafka = own_kafka
    topics, webhook = (kafka.topic(3), kafka.topic(4)), start_webhook()
    notify = [{"webhook": webhook.url, "match": LIMITS_ONLY}]
    settings = clustered(kafka, own_postgres.database(), topics, **WATCHING, notify=notify)

    with Load(kafka, topics, forecasts=False) as load:

        def goes_on(workers):
            evaluator = settle(workers)
            report_after(workers[-1], load.sent)
            return evaluator

        workers = [start_daemon(settings)]
        goes_on(workers)
        workers += [start_daemon(settings), start_daemon(settings)]
        goes_on(workers)
        load.recall = 0.2
        wait_for(lambda: webhook.bodies, "the notification", TIMEOUT)

        workers[2].process.stop()
        assert workers[2].process.exit_status == 0
        killed = goes_on(workers[:2])
        killed.process.kill()
        workers = [worker for worker in workers[:2] if worker is not killed]
        frozen = goes_on(workers)

        killed.process.start()
        goes_on([frozen, killed])
        frozen.process.signal(signal.SIGSTOP)
        goes_on([killed])
        frozen.process.signal(signal.SIGCONT)
        workers = [killed, frozen]
        assert goes_on(workers) is killed

        own_postgres.stop()
        wait_for(lambda: not any(worker.get("/-/ready").ok for worker in workers), "the outage to show")
        assert workers[0].series("kafka_up") == [1]
        own_postgres.process.start()
        goes_on(workers)

        kafka.stop()
        wait_for(lambda: all(worker.series("kafka_up") == [0] for worker in workers), "the outage to show")
        assert workers[0].post("/v1/predictions", {"id": "refused", "score": 1}).status_code == 503
        kafka.start()
        goes_on(workers)
        load.recall = 0.95
        wait_for(lambda: "resolved" in webhook.statuses, "the all-clear", TIMEOUT)
        drift = report_after(workers[0], load.sent)["models"]["m"]["versions"]["default"]["drift"]["x"]
        assert (drift["drifted"], drift["missing_rate"]) == (False, 0)

    def is_whole(report):
        if report["events"]["read"] < load.sent:
            return False
        total = report["models"]["m"]["versions"]["default"]["total"]
        arms = report["experiments"]["e"]["traffic"].values()
        return sum(arm["predictions"] for arm in arms) == total["predictions"]

    alone = start_daemon({"kafka": settings["kafka"] | {"group": "alone"}, **WATCHING})
    expected, found = (report_when(each, is_whole, "all events") for each in (alone, workers[0]))
    assert found["events"]["read"] == load.sent
    assert min(found["events"][status] for status in ("duplicate", "rejected")) > 0
    assert counts_of(found) == counts_of(expected)
    for arm, traffic in expected["experiments"]["e"]["traffic"].items():
        assert found["experiments"]["e"]["traffic"][arm]["units"] == traffic["units"]

    alerts = [alert for body in webhook.bodies for alert in body["alerts"]]
    assert len({(alert["fingerprint"], alert["startsAt"]) for alert in alerts}) == 1
    assert webhook.statuses == sorted(webhook.statuses)
    assert [alert["name"] for alert in found["alerts"]].count("MetricThreshold") == 1
    for worker in workers:
        assert "Traceback" not in worker.log
        assert own_postgres.password not in worker.log
