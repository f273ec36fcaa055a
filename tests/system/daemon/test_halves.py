"""A daemon on PostgreSQL pairs KServe's requests and responses from two topics of a real broker."""

import json
import random
from dataclasses import replace

from kafka import KafkaProducer

from monitor.core.times import HOUR, now
from tests.calls import KSERVE, PLAIN, binary_mode, half_counts, make_calls, of_service, statuses, totals
from tests.running import produce
from tests.services.waiting import wait_for


def log(kafka, topics, halves, rng, timestamp_ms=None):
    """Sends each half in binary mode to any partition: requests to the first topic, and responses to the second."""
    with KafkaProducer(bootstrap_servers=kafka.address, linger_ms=20) as producer:
        for half in halves:
            body, headers = binary_mode(half, "ce_")
            producer.send(
                topics["predictions" in body],
                json.dumps(body).encode(),
                headers=[(name, text.encode()) for name, text in headers.items()],
                partition=rng.randrange(2),
                timestamp_ms=timestamp_ms,
            )


def test_halves_on_two_topics_give_the_plain_report_through_a_kill_and_a_catch_up(kafka, postgres, start_daemon):
    topics, plain_topic, outcomes_topic = (kafka.topic(2), kafka.topic(2)), kafka.topic(), kafka.topic()
    shared = {"outcomes": {"topics": outcomes_topic}}
    kserve = KSERVE | shared | {"predictions": of_service()["predictions"] | {"topics": list(topics)}}
    models = {"m": kserve, "plain": PLAIN | shared | {"predictions": {"topics": plain_topic}}}
    settings = {"kafka": {"bootstrap_servers": kafka.address}, "state": postgres.database()}
    rng, (alone, *calls) = random.Random(3), make_calls(201, now() - HOUR)
    firsts, seconds = zip(*(rng.sample([call.request, call.response], 2) for call in calls), strict=True)
    # This response's wait was over long before the daemon's start.
    log(kafka, topics, [alone.response], rng, alone.time // 1000)
    produce(kafka.address, plain_topic, [*alone.plain(False), *(event for call in calls for event in call.plain())])
    produce(kafka.address, outcomes_topic, [outcome for call in (alone, *calls) for outcome in call.outcomes])
    daemon = start_daemon(settings | {"models": models})

    def await_halves(model, **counts):
        wait_for(lambda: half_counts(daemon.report(), model) == counts, f"{counts} (see {daemon.process.log})")

    await_halves("m", lone_responses=1)
    # The broker's times lie together, however long the restart takes.
    moment = now() // 1000
    log(kafka, topics, [*firsts, *firsts[:20]], rng, moment)
    requests = sum("instances" in half["data"] for half in firsts)
    await_halves("m", lone_responses=1, waiting_requests=requests, waiting_responses=200 - requests)
    daemon.process.kill()
    log(kafka, topics, [*rng.sample(seconds, 200), *firsts[20:30], *seconds[:10]], rng, moment)
    daemon.process.start()
    await_halves("m", lone_responses=1, paired=200)

    rows = sum(len(call.rows) for call in (alone, *calls))
    repeated = sum(len(half["data"].get("predictions", [0])) for half in (*firsts[:30], *seconds[:10]))
    report = daemon.wait_until_read(4 * rows + 200 + repeated)
    assert statuses(report["events"]) == {"accepted": 4 * rows, "skipped": 200, "duplicate": repeated}
    assert totals(report) == totals(report, "plain")

    # No model takes these calls at first. Their rows get a new status when one catches up.
    others = [replace(call, service="other") for call in make_calls(10, now() - HOUR, prefix="other")]
    log(kafka, topics, [half for call in others for half in (call.response, call.request)], rng)
    other_rows = sum(len(call.rows) for call in others)
    daemon.wait_until_read(report["events"]["read"] + 10 + other_rows)
    other = KSERVE | {"predictions": KSERVE["predictions"] | {"topics": list(topics)}}
    daemon.configure(settings | {"models": models | {"added": kserve, "other": other}})
    daemon.post("/-/reload").raise_for_status()
    await_halves("added", lone_responses=1, paired=200)
    wait_for(lambda: totals(daemon.report(), "added") == totals(report, "plain"), "the added model's outcomes")
    await_halves("other", paired=10)
    wait_for(lambda: daemon.report()["events"]["accepted"] == 6 * rows + other_rows, "the rows of both models")
    assert daemon.report()["events"]["skipped"] == 210
