"""Tests a cluster's workers on a real broker and a real PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import requests
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition

from tests.running import LIMITS_ONLY, WATCHED, command, positives, produce, send_until
from tests.services.waiting import wait_for
from tests.system.cluster.workers import TIMEOUT, clustered, report_after, report_when, settle

MODELS = {"m": {"task": "binary", "bucket": "1s", "windows": ["10s"]}}


def scored(ids):
    return [{"id": each, "score": 0.9} for each in ids]


def labelled(ids):
    return [{"id": each, "label": 1} for each in ids]


def total(report, model="m"):
    return report["models"][model]["versions"]["default"]["total"]


def test_any_worker_takes_events_and_answers_and_only_one_exports_the_models(kafka, postgres, start_daemon):
    topics, token = (kafka.topic(2), kafka.topic()), {"Authorization": "Bearer open-sesame"}
    settings = clustered(kafka, postgres.database(), topics, models=MODELS, token="open-sesame")
    workers = [start_daemon(settings), start_daemon(settings)]
    evaluator = settle(workers)
    [other] = [worker for worker in workers if worker is not evaluator]

    reply = other.post("/v1/predictions", [*scored([1, 2, 3, 3]), {"id": 4}], headers=token).json()
    assert (reply["accepted"], reply["rejected"], reply["rejects"][0]["reason"]) == (4, 1, "missing_output")
    evaluator.post("/v1/outcomes", labelled([1]), headers=token).raise_for_status()
    produce(kafka.address, topics[1], [*labelled([2]), None])
    report = report_after(other, 8)
    assert [report["events"][status] for status in ("accepted", "duplicate", "rejected", "skipped")] == [5, 1, 1, 1]
    assert (total(report)["predictions"], total(report)["labelled"]) == (3, 2)
    assert (evaluator.series("predictions_total"), other.series("predictions_total")) == ([3], [])

    silence = {"model": "m", "for": "1h"}
    assert other.post("/v1/silences", silence).status_code == 401
    other.post("/v1/silences", silence, headers=token).raise_for_status()
    assert len(other.get("/v1/silences").json()["silences"]) == 1
    assert other.get("/v1/silences").json() == evaluator.get("/v1/silences").json()
    assert other.get("/v1/rejects").status_code == 401
    rejects = requests.get(f"{other.url}/v1/rejects", headers=token, timeout=30).json()["rejects"]
    assert rejects[0]["reason"] == "missing_output"
    assert other.get("/v1/history", model="m", metric="recall").json()["versions"].keys() == {"default"}
    assert other.get("/v1/history", model="no such & co").status_code == 400
    assert other.get("/").headers["content-type"].startswith("text/html")
    assert other.get("/nothing").status_code == 404


def test_the_newest_settings_are_in_force_until_their_worker_is_gone(kafka, postgres, start_daemon):
    topics = kafka.topic(), kafka.topic()
    settings = clustered(kafka, postgres.database(), topics, models=MODELS)
    old = start_daemon(settings)
    produce(kafka.address, topics[0], [each | {"shop": "a"} for each in scored(range(10))])
    report_after(old, 10)

    wider = settings | {"models": {"m": MODELS["m"] | {"segments": ["shop"], "features": {"shop": "categorical"}}}}
    new = start_daemon(wider)
    settle([new])
    assert "stands by" in old.get("/-/ready").text
    assert old.post("/v1/predictions", scored([0])).status_code == 503
    produce(kafka.address, topics[0], [each | {"shop": "a"} for each in scored(range(10, 15))])
    produce(kafka.address, topics[1], labelled(range(5, 15)))
    report = report_after(old, 25)
    assert total(report)["labelled"] == 10
    assert report["models"]["m"]["versions"]["default"]["segments"]["shop"]["a"]["total"]["labelled"] == 5

    new.process.stop()
    settle([old])
    produce(kafka.address, topics[1], labelled(range(5)))
    assert total(report_after(old, 30))["labelled"] == 15

    for change, remedy in [
        ({"cluster": settings["cluster"] | {"shards": 7}}, "requires a restart"),
        ({"models": {"m": {"task": "regression"}}}, "cannot be continued"),
        ({"kafka": settings["kafka"] | {"group": "other"}}, "Change `kafka.group` and `cluster.topic` back"),
    ]:
        old.configure(settings | change)
        assert remedy in old.post("/-/reload").text
    old.configure(wider)
    assert old.post("/-/reload").ok
    settle([old])
    assert "shop" in report_after(old, 30)["models"]["m"]["versions"]["default"]["segments"]

    old.process.stop()
    for change, remedy in [
        ({"cluster": {"shards": 7}}, "has 6 shards, and `cluster.shards` is 7. Change that back"),
        ({"cluster": None}, "belongs to a cluster. Add `cluster`"),
    ]:
        old.configure(settings | change)
        done = command("run", old.config)
        assert (done.returncode, remedy in done.stderr) == (2, True)


def test_a_daemon_moves_up_with_its_waiting_ids_offsets_alert_and_silence(kafka, postgres, start_daemon, start_webhook):
    topics, webhook = (kafka.topic(2), kafka.topic(2)), start_webhook()
    shared = {"models": {"m": WATCHED}, "notify": [{"webhook": webhook.url, "match": LIMITS_ONLY}]}
    settings = clustered(kafka, postgres.database(), topics, **shared)
    alone = start_daemon(shared | {"kafka": settings["kafka"]})
    send_until(alone.predict, 0.1, lambda: webhook.bodies, "the alert")
    produce(kafka.address, topics[0], scored(f"waits {n}" for n in range(50)))
    produce(kafka.address, topics[1], labelled(f"early {n}" for n in range(30)))
    alone.post("/v1/silences", {"model": "m", "alert": "NoOutcomes", "for": "1h"}).raise_for_status()
    report_when(alone, lambda report: report["models"]["m"]["waiting_outcomes"] == 30, "the outcomes")
    before = report_when(alone, lambda r: total(r)["predictions"] - total(r)["labelled"] == 50, "the predictions")
    alone.process.stop()

    worker = start_daemon(settings, start=False)
    assert command("move", alone.config, worker.config).returncode == 0
    produce(kafka.address, topics[0], scored(f"early {n}" for n in range(20)))
    produce(kafka.address, topics[1], labelled(f"waits {n}" for n in range(50)))
    worker.process.start()
    after = report_after(worker, before["events"]["read"] + 70)
    assert after["events"] == before["events"] | {key: before["events"][key] + 70 for key in ("read", "accepted")}
    assert total(after)["labelled"] == total(after)["predictions"] == total(before)["predictions"] + 20
    assert after["models"]["m"]["waiting_outcomes"] == 10
    assert after["models"]["m"]["baseline"]["inputs"]["start"] == before["models"]["m"]["baseline"]["inputs"]["start"]
    assert len(worker.get("/v1/silences").json()["silences"]) == 1

    settle([worker])
    wait_for(lambda: (worker.predict(positives(0.9)), "resolved" in webhook.statuses)[1], "the all-clear", TIMEOUT)
    assert len({(alert["fingerprint"], alert["startsAt"]) for body in webhook.bodies for alert in body["alerts"]}) == 1


def test_a_new_cluster_reads_history_despite_a_daemons_offsets_and_then_new_partitions(kafka, postgres, start_daemon):
    topics = kafka.topic(), kafka.topic()
    settings = clustered(kafka, postgres.database(), topics, models=MODELS)
    produce(kafka.address, topics[0], scored(range(10)))
    alone = start_daemon({key: value for key, value in settings.items() if key != "cluster"})
    with KafkaConsumer(bootstrap_servers=kafka.address, group_id=topics[0], enable_auto_commit=False) as group:
        wait_for(lambda: group.committed(TopicPartition(topics[0], 0)) == 10, "the group's offset")
    alone.process.stop()

    alone.configure(settings)
    done = command("run", alone.config)
    assert (done.returncode, "belongs to a single daemon" in done.stderr, "model-monitor move" in done.stderr) == (
        2,
        True,
        True,
    )
    worker = start_daemon(settings | {"state": postgres.database()})
    assert report_after(worker, 10)["events"]["accepted"] == 10

    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.create_partitions({topics[0]: 4})
    wait_for(lambda: len(worker.series("kafka_lag_records", topic=topics[0])) == 4, "the new partitions", TIMEOUT)
    produce(kafka.address, topics[0], scored(range(10, 50)))
    assert report_after(worker, 50)["events"]["accepted"] == 50


def test_the_largest_outcome_goes_through_and_no_request_is_left_hanging_by_a_reload(kafka, postgres, start_daemon):
    topics = kafka.topic(), kafka.topic()
    worker = start_daemon(clustered(kafka, postgres.database(), topics, models={"m": {"task": "ranking", "k": [3]}}))
    settle([worker])
    grades = dict(enumerate(np.random.default_rng(0).random(100_000).tolist()))
    assert worker.post("/v1/outcomes", {"id": 0, "relevance": grades}).json()["accepted"] == 1

    with ThreadPoolExecutor(9) as pool:
        reload = pool.submit(worker.post, "/-/reload")

        def send_until_reloaded(sender):
            statuses = []
            while not reload.done():
                statuses.append(worker.post("/v1/predictions", {"id": sender, "items": [1, 2]}).status_code)
            return statuses

        statuses = {status for some in pool.map(send_until_reloaded, range(8)) for status in some}
    assert reload.result().ok
    assert statuses <= {200, 503}
    settle([worker])
    worker.predict({"id": 0, "items": [1, 2]})
    report_when(worker, lambda report: report["models"]["m"]["versions"] and total(report)["labelled"], "the join")


def test_the_clusters_topic_that_cannot_be_made_is_cut_short_or_is_deleted(kafka, postgres, start_daemon):
    topics = kafka.topic(), kafka.topic()
    settings = clustered(kafka, postgres.database(), topics, models=MODELS)
    name = settings["cluster"]["topic"] = f"{topics[0]}.own"
    # Kafka refuses two names that differ only in a dot or an underscore.
    kafka.create(in_the_way := name.replace(".", "_"))
    worker = start_daemon(settings)
    wait_for(lambda: f"--create --topic {name} --partitions 6" in worker.get("/-/ready").text, "the command")

    def noted(words):
        return report_when(worker, lambda report: any(words in note for note in report["notes"]), words)

    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.delete_topics([in_the_way])
        produce(kafka.address, topics[0], scored(range(10)))
        report_after(worker, 10)

        worker.process.stop()
        produce(kafka.address, name, [b"unread"])
        admin.delete_records({TopicPartition(name, partition): -1 for partition in range(6)})
        worker.process.start()
        noted(f"The cluster's topic {name} lost")
        assert worker.series("kafka_lost_records_total") > [0]

        admin.delete_topics([name])
        noted(f"The cluster's topic {name} was deleted")
    settle([worker])
    produce(kafka.address, topics[1], labelled(range(10)))
    assert total(report_after(worker, 20))["labelled"] == 10
