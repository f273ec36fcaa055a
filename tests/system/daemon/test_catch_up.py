"""A model that is added or put back catches up from a real broker, while the others go on."""

import time
from datetime import datetime

import numpy as np
import pytest
from kafka import KafkaAdminClient, TopicPartition

from monitor.config.settings import Settings
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.runtime.daemon.bookmarks import Bookmarks
from monitor.store import schema
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.running import produce
from tests.services.waiting import wait_for
from tests.system.cluster.workers import Load, counts_of

BINARY = {"task": "binary", "bucket": "1s", "windows": ["10s"]}
SLOW = {"fetch_min_bytes": 1 << 20, "fetch_max_wait_ms": 100, "max_partition_fetch_bytes": 10_000}
"""Options under which each fetch waits, and brings one small batch. So a catch-up takes seconds, and little CPU."""
HOUR_MS = 3_600_000


class Site:
    """A daemon on two shared topics, whose models are changed by a reload or over a restart."""

    def __init__(self, kafka, start_daemon, models, topics=None, notify=(), **more):
        self.kafka, self.topics = kafka, topics or (kafka.topic(2), kafka.topic(2))
        own = {"bootstrap_servers": kafka.address, "predictions": self.topics[0], "outcomes": self.topics[1]}
        self._settings = {"kafka": own | more, "notify": list(notify)}
        self.daemon = start_daemon(self._settings | {"models": models})
        self.settle()

    def run(self, models, restart=False):
        self.daemon.configure(self._settings | {"models": models})
        if restart:
            self.daemon.process.kill()
            self.daemon.process.start()
        else:
            self.daemon.post("/-/reload").raise_for_status()

    def send(self, model, ids, topic=None, **options):
        events = [{"model": model, "id": each, "score": 0.9} for each in ids]
        produce(self.kafka.address, topic or self.topics[0], events, **options)

    def settle(self):
        """Waits until every model has had all that was sent so far, and returns the report."""
        now = time.time()

        def is_settled():
            report = self.daemon.report()
            is_present = all(seconds(model["clock"]) >= now for model in report["models"].values())
            return is_present and not any("is catching up" in note for note in report["notes"]) and report

        return wait_for(is_settled, f"the models to reach the present (see {self.daemon.process.log})")

    def counters(self):
        statuses = ("accepted", "duplicate", "late", "rejected", "skipped")
        return {status: self.daemon.series("events_total", status=status)[-1] for status in statuses}

    def stopped_state(self):
        self.daemon.process.kill()
        return Database(self.daemon.config.parent / "state")


@pytest.fixture
def start_site(kafka, start_daemon):
    return lambda models, **more: Site(kafka, start_daemon, models, **more)


def seconds(text):
    return datetime.fromisoformat(text).timestamp() if text else 0


def predictions(report):
    models = report["models"].items()
    return {name: sum(each["total"]["predictions"] for each in model["versions"].values()) for name, model in models}


def statuses(report):
    return {status: count for status, count in report["events"].items() if count and status != "read"}


def reading(topic, **more):
    return BINARY | {"predictions": {"topics": topic, **more}}


def test_a_model_that_is_put_back_and_killed_midway_ends_like_one_that_never_left(kafka, start_site):
    own, random = kafka.topic(2), np.random.default_rng(0)
    kept = {"other": BINARY, "f": BINARY | {"task": "regression", "quantiles": [0.1, 0.5, 0.9]}}
    models = kept | {"m": BINARY | {"segments": ["arm"]}, "own": reading(own)}
    site = start_site(models, options=SLOW)

    def send(ids):
        scored = [{"model": "m", "id": f"g{each}", "score": random.random()} for each in ids]
        labels = [{"model": "m", "id": f"g{each - 50}", "label": each % 2} for each in ids]
        odd = [b"{", None, {"model": "nobody", "id": 1, "score": 0.5}, {"model": "m", "id": 1, "score": 7}, scored[0]]
        produce(kafka.address, site.topics[0], [*scored, *odd, {"model": "other", "id": ids[0], "score": 0.5}])
        produce(kafka.address, site.topics[1], labels)
        produce(kafka.address, own, [{"id": each, "score": 0.5} for each in ids[:300]] + odd[:2])

    send(range(100))
    site.settle()
    site.run(kept)
    send(range(100, 4000))
    away, counted = site.settle(), site.counters()
    assert away["events"]["rejected_by_reason"]["unknown_model"] > 7000

    with Load(kafka, site.topics):  # Events go on coming through the catch-up, the kill and the hand-over.
        site.run(models)
        wait_for(lambda: predictions(site.daemon.report())["m"] > 300, "some of the backlog")
        with site.stopped_state() as database:
            [bookmark] = StateStore(database).load("bookmarks", Bookmarks()).catching_up
        assert bookmark.models == ["m", "own"]
        assert 0 < sum(bookmark.offsets[site.topics[0]].values()) < 4000
        site.daemon.process.start()
        site.settle()
        send(range(4000, 4100))
    report = site.settle()

    never_left = start_site(models, topics=site.topics).settle()
    assert counts_of(report) == counts_of(never_left)
    assert not [note for note in report["notes"] if "lack the events" in note]
    assert report["events"]["rejected_by_reason"]["unknown_model"] == 3
    assert sum(site.counters().values()) == report["events"]["read"]
    assert all(site.counters()[status] >= count for status, count in counted.items())
    assert site.daemon.series("catching_up") == []


def test_a_new_model_reads_its_history_on_its_own_clock_and_tells_nobody(kafka, start_site, start_webhook):
    webhook, topics, now = start_webhook(), (kafka.topic(2), kafka.topic(2)), int(time.time() * 1000)
    times = [now - 20 * HOUR_MS, *range(now - 8 * HOUR_MS, now, 6000)]
    is_bad = [now - 6 * HOUR_MS < each < now - 5 * HOUR_MS for each in times]
    scored = [
        {"model": "new", "id": at, "ts": at, "score": 0.9 - 0.8 * bad} for at, bad in zip(times, is_bad, strict=True)
    ]
    others = [
        {"model": "old", "id": at, "ts": at, "score": 0.5} for at in range(times[1] - 3 * HOUR_MS, times[1], 60_000)
    ]
    labels = [{"model": "new", "id": at, "ts": at + 1000, "label": 1} for at in times[:-1]]
    produce(kafka.address, topics[0], [scored[0], *others, *scored[1:]], lambda event: event["ts"])
    produce(kafka.address, topics[1], labels, lambda event: event["ts"])
    old = {"old": {"task": "binary", "checks": {"disable": ["RejectedEvents"]}}}
    notify = [{"webhook": webhook.url}]
    site = start_site(old, topics=topics, notify=notify, options=SLOW)
    limit = {"metric": "recall", "below": 0.7}
    waits = {"wait": "20m", "grace": "10m", "mature_after": "1m"}
    new = {"task": "binary", "windows": ["30m"], "baseline": "12h", "expect_every": "30m", "labels": waits}

    site.run(old | {"new": new | {"alerts": [limit]}})
    wait_for(lambda: site.daemon.series("catch_up_lag_records", model="new"), "the progress")
    assert "Catching up" in site.daemon.get("/").text
    assert any(note.startswith("new: is catching up from Kafka") for note in site.daemon.report()["notes"])
    for model in ("old", "new"):
        reply = site.daemon.post("/v1/predictions", [{"model": model, "id": "posted", "score": 0.9}])
        assert reply.json()["accepted"] == 1

    report = site.settle()
    total = report["models"]["new"]["versions"]["default"]["total"]
    assert (total["predictions"], total["labelled"]) == (len(times), len(times) - 2)  # The first is too old.
    assert (report["events"]["late"], report["events"]["rejected"]) == (0, 2)
    alerts = [alert for alert in report["alerts"] if alert["model"] == "new"]
    assert {alert["name"] for alert in alerts} - {"MetricDrop", "PredictionDrift"} == {"MetricThreshold"}
    assert all(alert["ended"] for alert in alerts)
    assert [each for each in report["notifications"] if each["model"] == "new"] == []
    assert [body for body in webhook.bodies if body["commonLabels"].get("model") == "new"] == []


@pytest.mark.parametrize(("start", "expected"), [("earliest", 4), ("1h", 3), ("latest", 2)])
def test_a_new_model_starts_by_kafka_start_and_counts_what_nobody_has_read(kafka, start_site, start, expected):
    topics, own = (kafka.topic(), kafka.topic()), kafka.topic()
    for topic in (topics[0], own):
        produce(kafka.address, topic, [{"model": "b", "id": 1, "score": 0.9}], lambda _: int(time.time() - 7200) * 1000)
    site = start_site({"a": BINARY}, topics=topics, start=start)
    for topic in (topics[0], own):
        site.send("b", [2], topic)
    site.settle()
    site.run({"a": BINARY, "b": BINARY | {"predictions": {"topics": [topics[0], own]}}})
    site.send("b", [3, 4])
    report = site.settle()
    assert predictions(report)["b"] == expected
    assert statuses(report) == {
        "earliest": {"accepted": 4, "duplicate": 2},
        "1h": {"accepted": 3, "duplicate": 1},
        "latest": {"accepted": 2, "rejected": 1, "rejected_by_reason": {"unknown_model": 1}},
    }[start]  # fmt: skip


def test_models_come_back_at_different_times_and_leave_again_midway(kafka, start_site):
    topic = kafka.topic(2)
    models = {name: reading(topic) for name in "ab"} | {"c": reading(topic, where={"model": "c"})}
    site = start_site(models, options=SLOW)

    def send(ids):
        produce(kafka.address, topic, [{"model": name, "id": each, "score": 0.9} for each in ids for name in "abc"])

    site.run({name: models[name] for name in "ac"})
    send(range(1500))
    site.settle()
    site.run({"a": models["a"]}, restart=True)
    send(range(1500, 2000))
    report = site.settle()
    assert predictions(report) == {"a": 2000}, "a model does not take the events of one that ran beside it"
    assert (report["events"]["skipped"], report["events"]["rejected"]) == (1500, 1000)

    site.run({name: models[name] for name in "ab"})
    wait_for(lambda: predictions(site.daemon.report())["b"], "some of the backlog")
    site.run({name: models[name] for name in "ac"})
    send(range(2000, 2100))
    site.run(models)
    report = site.settle()
    assert predictions(report) == dict.fromkeys("abc", 2100)
    assert statuses(report) == {"accepted": 6300}
    assert sum(site.counters().values()) == 6300


def test_what_kafka_has_lost_meanwhile_is_reported_and_a_new_partition_is_read(kafka, start_site):
    shared, remade = kafka.topic(), kafka.topic()
    models = {"a": BINARY, "b": BINARY, "c": reading(remade)}
    site = start_site(models, topics=(shared, kafka.topic()))
    site.send("c", range(5), remade)
    site.settle()
    site.run({"a": BINARY})
    site.send("b", range(10))
    site.send("c", range(5, 8), remade)
    site.settle()
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.delete_records({TopicPartition(shared, 0): 4})
        admin.create_partitions({shared: 3})
        admin.delete_topics([remade])
        wait_for(lambda: remade not in admin.list_topics(), "the deletion")
    kafka.create(remade)
    site.send("b", range(10, 100))
    site.send("c", range(8, 20), remade)

    site.run(models)
    site.daemon.wait_until_read(117)
    report = site.settle()
    assert predictions(report) == {"a": 0, "b": 96, "c": 17}
    assert statuses(report) == {"accepted": 113, "rejected": 4, "rejected_by_reason": {"unknown_model": 4}}
    assert site.daemon.series("kafka_lost_records_total") == [4]
    losses = [note.partition(" before it had")[0] for note in report["notes"] if " before it had caught up" in note]
    assert losses == [
        "b: Kafka deleted 4 records of its topics",
        f"c: the topic {remade} was deleted and created again",
    ]


def test_a_model_that_was_away_for_too_long_passes_over_the_oldest_records(start_site):
    brief = BINARY | {"windows": ["1s"], "baseline": "2h", "labels": {"wait": "1h", "grace": "1h"}}
    site = start_site({"a": BINARY, "b": brief})
    site.run({"a": BINARY})
    site.send("b", range(7), timestamp_ms=lambda _: int(time.time() * 1000) - 5 * HOUR_MS)
    site.send("b", range(7, 10))
    site.settle()
    with site.stopped_state() as database:
        store = StateStore(database)
        bookmarks = store.load("bookmarks", Bookmarks())
        bookmarks.removed[0].since -= 6 * HOUR_MS * 1000
        store.save({"bookmarks": bookmarks})
        database.commit()
    site.run({"a": BINARY, "b": brief}, restart=True)
    report = site.settle()
    assert predictions(report)["b"] == 3
    assert any(note.startswith("b: the catch-up skipped 7 old records") for note in report["notes"])


def test_a_forgotten_model_does_not_read_its_past_again(kafka, start_site):
    own = kafka.topic()
    models = {"a": BINARY, "b": BINARY, "c": reading(own)}
    site = start_site(models)

    def send(ids):
        site.send("b", ids)
        site.send("c", ids, own)
        site.settle()

    send(range(5))
    site.run({"a": BINARY})
    send(range(5, 10))
    for model in "bc":
        site.daemon.post("/v1/forget", {"model": model, "all": True, "confirm": True}).raise_for_status()
    send(range(10, 13))
    site.run(models, restart=True)
    report = site.settle()
    assert predictions(report) == {"a": 0, "b": 3, "c": 3}
    assert not [note for note in report["notes"] if "lack" in note]


def test_a_state_without_bookmarks_goes_by_the_models_clocks(kafka, start_site):
    own = kafka.topic()
    models = {"a": BINARY, "b": BINARY, "c": reading(own)}
    site = start_site(models)

    def send(ids):
        for model in "ab":
            site.send(model, ids)
        site.send("c", ids, own)
        site.settle()

    send(range(5))
    site.run({"a": BINARY})
    send(range(5, 12))
    site.daemon.process.stop()
    with site.stopped_state() as database:  # Format 1 had none of these.
        database.connection.execute(schema.unclaimed.delete())
        added = schema.documents.c.name.in_(["bookmarks", "read ranges", "recounts"])
        database.connection.execute(schema.documents.delete().where(added))
        database.commit()
    site.run(models, restart=True)
    report = site.settle()
    assert predictions(report) == dict.fromkeys("abc", 12)
    assert statuses(report) == {"accepted": 36}


def test_the_backlog_of_a_models_new_topic_holds_up_no_other_model(kafka, start_site):
    before, after = kafka.topic(), kafka.topic()
    site = start_site({"a": BINARY, "b": reading(before)}, options=SLOW)
    site.send("b", [-1], before)
    site.send("b", range(4000), after, timestamp_ms=lambda _: int(time.time() * 1000) - 2 * HOUR_MS)
    site.settle()
    site.run({"a": BINARY, "b": reading([before, after])})
    now = time.time()
    site.send("b", [-2], before)
    site.send("a", [1])
    report = wait_for(lambda: seconds((found := site.daemon.report())["models"]["a"]["clock"]) > now and found, "a")
    assert predictions(report)["b"] < 4000
    site.settle()
    site.send("b", [-3], after)
    report = site.settle()
    assert (predictions(report), statuses(report)) == ({"a": 1, "b": 4003}, {"accepted": 4004})


def test_two_hundred_models_share_a_reader():
    def configure(main, names):
        kafka, models = {"bootstrap_servers": "127.0.0.1:1"}, {name: reading(name) for name in names}
        bookmarks.configure(Settings.model_validate({"kafka": kafka, "models": models}), main, 10**15)
        return [len(bookmark.models) for bookmark in bookmarks.catching_up]

    bookmarks, names = Bookmarks(), [f"m{number}" for number in range(400)]
    assert configure(SourceCheckpoint(), names[:200]) == []
    assert configure(SourceCheckpoint({}, dict.fromkeys([*names[:200], "outcomes"], "1")), names) == [200]


def test_the_only_model_can_be_replaced(kafka, start_site):
    site = start_site({"a": BINARY})
    produce(kafka.address, site.topics[0], [{"id": each, "score": 0.9} for each in range(5)])
    site.settle()
    site.run({"b": BINARY})
    site.settle()
    produce(kafka.address, site.topics[0], [{"id": 5, "score": 0.9}])
    assert predictions(site.settle()) == {"b": 6}
    assert site.daemon.get("/-/ready").ok
