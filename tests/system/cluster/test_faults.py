"""Compares a cluster, under load and faults, with a single daemon that reads the same topics."""

import signal

from tests.driver import alike
from tests.running import LIMITS_ONLY
from tests.services.waiting import wait_for
from tests.system.cluster.workers import TIMEOUT, Load, clustered, counts_of, report_after, report_when, settle

MODEL = {
    "task": "binary",
    "features": {"x": "numeric", "shop": "categorical", "text": "embedding"},
    "segments": {"shop": {"max": 1000}},
    "fairness": {"shop": "s0"},
    # The square root fails on the rows whose x is under -2.
    "metrics": {"caught": {"mean": "predicted = 1", "where": "label = 1 AND shop <> 's1'", "weight": "sqrt(x + 2)"}},
    "bucket": "2s",
    "windows": ["10s"],
    "baseline": "70s",
    "labels": {"mature_after": "2s"},
    "alerts": [{"metric": "recall", "below": 0.6}],
}
FORECAST = {"task": "regression", "quantiles": [0.1, 0.5, 0.9], "bucket": "2s", "windows": ["10s"]}
EXPERIMENT = {
    "model": "m",
    "control": "a",
    "metrics": ["accuracy", "caught"],
    "covariates": {"accuracy": "past"},
    "split": {"a": 0.5, "b": 0.5},
}
WATCHING = {"models": {"m": MODEL, "f": FORECAST}, "experiments": {"e": EXPERIMENT}}


def _estimates(comparisons):
    """Leaves out what depends on when the experiment was looked at."""
    return {
        metric: [each[key] for key in ("n", "control_n", "difference", "fixed_p", "variance_saved")]
        + [value for key, value in (each["covariate"] or {}).items() if key != "balance_p"]
        for metric, each in comparisons.items()
    }


def _assert_has_every_kind_of_metric(report):
    """Two reports would also be equal if both lacked these figures."""
    binary, forecast = (report["models"][name]["versions"]["default"] for name in "mf")
    caught = binary["total"]["metrics"]["caught"]
    assert min(caught["value"], caught["failed"]) > 0
    assert binary["fairness"]["shop"]["s1"]["recall"]["ratio"] > 0
    assert min(forecast["total"]["metrics"][name]["value"] for name in ("pinball", "interval_coverage")) > 0
    assert report["models"]["f"]["irregular"]["crossed_quantiles"] > 0
    assert min(report["models"]["m"]["irregular"][kind] for kind in ("zero_embeddings", "embeddings_of_wrong_length"))
    covariate = report["experiments"]["e"]["arms"]["b"]["accuracy"]["covariate"]
    assert (covariate["applied"], covariate["missing"] > 0) == (True, True)


def test_workers_come_go_die_and_freeze_and_count_as_one_daemon_does(
    own_kafka, own_postgres, start_daemon, start_webhook
):
    kafka = own_kafka
    topics, webhook = (kafka.topic(3), kafka.topic(4)), start_webhook()
    notify = [{"webhook": webhook.url, "match": LIMITS_ONLY}]
    settings = clustered(kafka, own_postgres.database(), topics, **WATCHING, notify=notify)

    with Load(kafka, topics) as load:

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
        drift = report_after(workers[0], load.sent)["models"]["m"]["versions"]["default"]["drift"]
        assert [(drift[name]["drifted"], drift[name]["missing_rate"]) for name in ("x", "text")] == [(False, 0)] * 2
        assert drift["text"]["component"]

    def is_whole(report):
        if report["events"]["read"] < load.sent:
            return False
        total = report["models"]["m"]["versions"]["default"]["total"]
        arms = report["experiments"]["e"]["traffic"].values()
        return sum(arm["mature"] for arm in arms) == total["predictions"]

    alone = start_daemon({"kafka": settings["kafka"] | {"group": "alone"}, **WATCHING})
    expected, found = (report_when(each, is_whole, "all events") for each in (alone, workers[0]))
    assert found["events"]["read"] == load.sent
    assert min(found["events"][status] for status in ("duplicate", "rejected")) > 0
    assert counts_of(found) == counts_of(expected)
    for arm, traffic in expected["experiments"]["e"]["traffic"].items():
        assert found["experiments"]["e"]["traffic"][arm]["units"] == traffic["units"]
    ours, theirs = (_estimates(report["experiments"]["e"]["arms"]["b"]) for report in (found, expected))
    assert ours == alike(theirs)
    _assert_has_every_kind_of_metric(found)

    alerts = [alert for body in webhook.bodies for alert in body["alerts"]]
    assert len({(alert["fingerprint"], alert["startsAt"]) for alert in alerts}) == 1
    assert webhook.statuses == sorted(webhook.statuses)
    assert [alert["name"] for alert in found["alerts"]].count("MetricThreshold") == 1
    for worker in workers:
        assert "Traceback" not in worker.log
        assert own_postgres.password not in worker.log
