"""In a cluster, a model leaves a removed neighbour's events alone until that neighbour is forgotten."""

from itertools import count

from tests.running import produce
from tests.services.waiting import wait_for
from tests.system.cluster.workers import clustered, report_after, report_when


def test_a_model_does_not_take_the_events_of_a_removed_one(start_daemon, postgres, kafka):
    topics, ids = (kafka.topic(), kafka.topic()), count()
    model = {"task": "binary", "predictions": {"topics": topics[0]}}
    settings = clustered(kafka, postgres.database(), topics) | {"cluster": {"shards": 1, "session_timeout": "6s"}}
    worker = start_daemon(settings | {"models": {"a": model, "b": model}})

    def send(*names):
        produce(kafka.address, topics[0], [{"model": name, "id": next(ids), "score": 0.9} for name in names])
        return report_after(worker, next(sent))

    sent = count(2, 2)
    send("a", "b")
    worker.configure(settings | {"models": {"a": model}})
    worker.post("/-/reload").raise_for_status()
    report_when(worker, lambda report: "b" not in report["models"], "the new settings")
    events = send("a", "b")["events"]
    assert (events["accepted"], events["rejected_by_reason"]) == (3, {"unknown_model": 1})

    worker.post("/v1/forget", {"model": "b", "all": True, "confirm": True}).raise_for_status()
    wait_for(lambda: send("b", "b")["events"]["accepted"] > 3, "a to take the events")
