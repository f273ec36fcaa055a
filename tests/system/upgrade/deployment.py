"""One deployment of the daemon with its topics and receivers, which any release can run.

Everything goes through public interfaces: the command, Kafka, HTTP and the receivers. So `record.py` can run the same
steps with the first release, and `test_upgrade.py` can compare what the two releases do with the same state.

The story has one step an hour. The model is healthy, breaks for two hours, recovers and breaks again. The state is
saved at `SAVED`, with the second incident open.
"""

import gzip
import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import sqlalchemy as sql
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from xxhash import xxh3_64_digest

from monitor.core.times import HOUR, MINUTE, SECOND, iso
from monitor.store.sqlite import FILE_NAME
from tests.driver import START
from tests.running import Daemon, Webhook, produce
from tests.scenario.grafana.stand_in import TOKEN, StandIn
from tests.services.process import Process, answers
from tests.services.waiting import wait_for
from tests.system.cluster.workers import TIMEOUT, report_after

STATES = Path(__file__).with_name("states")
KINDS = ("sqlite", "postgres", "cluster")
SHARDS = 3
MODEL = {
    "task": "binary",
    "bucket": "1h",
    "windows": ["2h", "6h"],
    "baseline": "24h",
    "features": {"x": "numeric", "member": "categorical"},
    "segments": ["plan"],
    "labels": {"mature_after": "0", "wait": "4h", "grace": "2h"},
}
HOURS_SAVED, HOURS_TO_RECOVER = 42, 14
BROKEN_HOURS = {26, 27, 39, 40, 41}
EVENTS_PER_HOUR = 120
SAVED = START + HOURS_SAVED * HOUR + MINUTE
"""A run takes far less than a bucket, so no metric depends on how long it takes."""
RESUMED = SAVED + 27 * SECOND
"""Ids expire in steps of 43.2 seconds. One has just passed here, so the number of stored ids holds until the next."""


def hour_of_traffic(hour):
    """Return the predictions and outcomes of one hour. Format 1 stores `2` and `2.0`, and `true` and `True`, apart."""
    random, predictions, outcomes = np.random.default_rng(hour), [], []
    for number in range(EVENTS_PER_HOUR):
        shared = {"id": f"{hour}-{number}", "ts": START + hour * HOUR + number * SECOND}
        label = int(random.random() < 0.5)
        predicted = label if random.random() < (0.5 if hour in BROKEN_HOURS else 0.95) else 1 - label
        fields = {"x": int(random.integers(4)), "plan": str(random.choice(["2", "2.0", "3"]))}
        fields |= {"member": str(random.choice(["true", "True", "false"])), "version": f"v{number % 2 + 1}"}
        # Few distinct numbers keep the recorded states small.
        score = (0.1, 0.4, 0.6, 0.9)[2 * predicted + random.integers(2)]
        predictions.append(shared | fields | {"score": score, "unit": number})
        outcomes.append(shared | {"label": label})
    return predictions, outcomes


def traffic_around_the_save():
    """Return the predictions and outcomes of the hour in which the state is saved, all stamped with its start."""
    ts = START + HOURS_SAVED * HOUR
    return ([event | {"ts": ts} for event in events] for events in hour_of_traffic(HOURS_SAVED))


class Deployment:
    """A daemon with its topics and receivers.

    `kind` is one of `KINDS`. `source` is the folder that holds the package `monitor` of the release to run.
    """

    def __init__(self, kind, source, folder, broker, postgres):
        self.kind, self.broker, self.sent = kind, broker, 0
        self._source, self._folder = source, folder
        self._opened = ExitStack()
        self.state = folder / "state" if kind == "sqlite" else postgres.database()
        self.predictions, self.outcomes, self.shuffle = (f"upgrade-{kind}-{name}" for name in ("p", "o", "shards"))
        self.group = f"upgrade-{kind}"
        self.partitions = {self.predictions: 2, self.outcomes: 1}
        if kind == "cluster":
            self.partitions[self.shuffle] = SHARDS
        for topic, count in self.partitions.items():
            broker.create(topic, count)
        self.notified, self.was_down, self.alertmanager = (self._webhook() for _ in range(3))
        self.grafana = self._opened.enter_context(closing(StandIn()))
        self.daemon = Daemon(folder, self._settings())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._opened.close()

    def _webhook(self):
        webhook = Webhook()
        self._opened.callback(webhook.server.server_close)
        self._opened.callback(webhook.server.shutdown)
        return webhook

    def _settings(self):
        topics = {"predictions": self.predictions, "outcomes": self.outcomes}
        settings = {
            "state": str(self.state),
            "kafka": {"bootstrap_servers": self.broker.address, "group": self.group, **topics},
            "models": {"m": MODEL},
            "experiments": {"e": {"model": "m", "control": "v1", "arms": ["v2"], "metrics": ["accuracy"]}},
            "notify": [
                {"name": "notified", "webhook": self.notified.url},
                {"name": "was-down", "webhook": self.was_down.url},
                {"name": "alertmanager", "alertmanager": self.alertmanager.url},
            ],
            "grafana": {"url": self.grafana.url, "token": TOKEN},
        }
        if self.kind == "cluster":
            settings["cluster"] = {"shards": SHARDS, "session_timeout": "30s", "topic": self.shuffle}
        return settings

    def start(self, clock):
        """Start the daemon with its system clock at `clock`."""
        launch = [sys.executable, Path(__file__).with_name("launch.py"), str(clock), "run", self.daemon.config]
        command = ["env", f"PYTHONPATH={self._source}", *launch]
        self.daemon.process = Process("daemon", command, self._folder, lambda: answers(f"{self.daemon.url}/-/ready"))
        self._opened.callback(self.daemon.process.kill)
        self.daemon.process.start(TIMEOUT)

    def send(self, predictions, outcomes):
        """Send events to Kafka. Each record has its event's `ts` as its timestamp."""
        for topic, events in ((self.predictions, predictions), (self.outcomes, outcomes)):
            produce(self.broker.address, topic, events, lambda event: event["ts"] // 1000)
            self.sent += len(events)

    def send_hours(self, hours):
        predictions, outcomes = zip(*map(hour_of_traffic, hours), strict=True)
        self.send(*([event for events in side for event in events] for side in (predictions, outcomes)))

    def caught_up(self, clock):
        """Wait until every event is read and the model's clock has reached `clock`, and return the report."""

        def report_at_clock():
            report = report_after(self.daemon, self.sent)
            return (report["models"]["m"]["clock"] or "")[:19] >= iso(clock)[:19] and report

        return wait_for(report_at_clock, f"the clock to reach {iso(clock)}", TIMEOUT)

    def connect(self):
        """Open the state with no code of the product, so that nothing migrates it."""
        if self.kind == "sqlite":
            url = f"sqlite:///{self.state / FILE_NAME}"
        else:
            url = self.state.replace("postgresql", "postgresql+psycopg", 1)
        return sql.create_engine(url, poolclass=sql.NullPool).connect()

    def topic_ids(self):
        with KafkaAdminClient(bootstrap_servers=self.broker.address) as admin:
            return {topic["name"]: str(topic["topic_id"]) for topic in admin.describe_topics([*self.partitions])}

    def restore(self):
        """Put the recorded state in place, and make the topics look as they did when it was saved."""
        saved = json.loads((STATES / self.kind / "kafka.json").read_text())
        new_ids = self.topic_ids()
        replaced_ids = {old: new_ids[topic] for topic, old in saved["topic_ids"].items()}
        self.sent = saved["sent"]
        self._restore_database(replaced_ids)

        # The records before the stored offsets are junk. A daemon that read them again would count them as rejected.
        with KafkaProducer(bootstrap_servers=self.broker.address, linger_ms=20) as producer:
            for topic, partition, offset in saved["offsets"]:
                for _ in range(offset):
                    producer.send(topic, b"read before", partition=partition, timestamp_ms=START // 1000)
        group_offsets = {}
        for topic, partition, offset, metadata in saved["group_offsets"]:
            metadata = metadata.replace(saved["topic_ids"][topic], new_ids[topic])
            group_offsets[TopicPartition(topic, partition)] = OffsetAndMetadata(offset, metadata, -1)
        if group_offsets:
            with KafkaConsumer(bootstrap_servers=self.broker.address, group_id=self.group) as consumer:
                consumer.commit(group_offsets)

    def _restore_database(self, replaced_ids):
        """Restore the recorded database with the new topics' ids, since Kafka chooses a topic's id.

        The last 8 bytes of a blob are its checksum, which is computed again.
        """
        dump = gzip.decompress((STATES / self.kind / "state.gz").read_bytes())
        if self.kind == "sqlite":
            self.state.mkdir()
            (self.state / FILE_NAME).write_bytes(dump)
        else:
            with self.connect() as connection:
                connection.connection.driver_connection.execute(dump)
                connection.connection.commit()
        with self.connect() as connection:
            for table in ("documents", "digests"):
                for stored in connection.scalars(sql.text(f"SELECT DISTINCT body FROM {table}")).all():
                    body = stored[:-8]
                    for old, new in replaced_ids.items():
                        body = body.replace(old.encode(), new.encode())
                    update = sql.text(f"UPDATE {table} SET body = :new WHERE body = :old")
                    connection.execute(update, {"new": body + xxh3_64_digest(body), "old": stored})
            connection.commit()

    def resume(self):
        """Carry on from the restored state until the model has recovered. Return what could be seen at each stage."""
        self.start(RESUMED)
        report = self.caught_up(RESUMED)
        self._wait_for_empty_outbox()
        wait_for(lambda: self.alertmanager.bodies, "the alerts that Alertmanager is to keep firing")
        seen = {"opened": self._figures(report) | self._deliveries()}

        # The state has the predictions 0 to 99, and the outcomes 0 to 79 and 100 to 119. Prediction 99 is a repeat.
        predictions, outcomes = traffic_around_the_save()
        corrections = [{"id": f"41-{number}", "label": 1, "ts": SAVED} for number in range(20)]
        self.send(predictions[99:110], outcomes[80:100] + corrections)
        seen["joined"] = self._figures(self.caught_up(RESUMED))

        self.daemon.process.stop()
        self.send_hours(range(HOURS_SAVED + 1, HOURS_SAVED + HOURS_TO_RECOVER))
        self.start(later := SAVED + HOURS_TO_RECOVER * HOUR)
        self.caught_up(later)
        wait_for(lambda: "resolved" in self.notified.statuses, "the notification of the recovery")
        self._wait_for_empty_outbox()
        seen["recovered"] = self._figures(self.daemon.report()) | self._deliveries()
        self.daemon.process.stop()
        return seen

    def _wait_for_empty_outbox(self):
        def is_empty():
            with self.connect() as connection:
                return not connection.scalar(sql.text("SELECT count(*) FROM outbox"))

        wait_for(is_empty, f"the outbox to empty (see {self.daemon.process.log})", TIMEOUT)

    def _figures(self, report):
        model, experiment = report["models"]["m"], report["experiments"]["e"]
        period = {"from": iso(START), "to": iso(START + HOURS_SAVED * HOUR), "step": "1h"}
        history = self.daemon.get("/v1/history", model="m", metric="accuracy", **period).json()["versions"]
        alerts = [[alert[key] for key in ("id", "name", "started", "ended", "silenced")] for alert in report["alerts"]]
        return {
            "events": report["events"],
            "join": {key: model[key] for key in ("stored_ids", "waiting_outcomes", "unmatched_outcomes")},
            "baseline": model["baseline"],
            "versions": {name: _version_figures(version) for name, version in model["versions"].items()},
            "history": {name: [point["value"] for point in points] for name, points in history.items()},
            "alerts": sorted(alerts),
            "silences": self.daemon.get("/v1/silences").json()["silences"],
            "rejects": [reject["reason"] for reject in self.daemon.get("/v1/rejects").json()["rejects"]],
            "experiment": {
                key: experiment["arms"]["v2"]["accuracy"][key] for key in ("control", "value", "n", "difference")
            },
            "experiment traffic": experiment["traffic"],
        }

    def _deliveries(self):
        def notifications(webhook):
            return [
                [body["status"], sorted([alert["fingerprint"], alert["startsAt"]] for alert in body["alerts"])]
                for body in webhook.bodies
            ]

        posted = [alert for body in self.alertmanager.bodies for alert in body]
        lease_ends = {json.dumps(alert["labels"], sort_keys=True): alert["endsAt"] for alert in posted}
        clock = self.daemon.report()["models"]["m"]["clock"]
        return {
            "notified": notifications(self.notified),
            "was down": notifications(self.was_down),
            "firing in alertmanager": {labels: end[:16] > clock[:16] for labels, end in lease_ends.items()},
            "annotations": sorted([mark["time"], mark["timeEnd"], mark["tags"]] for mark in self.grafana.annotations),
        }


def _version_figures(version):
    return {
        "predictions": version["total"]["predictions"],
        "confusion": version["total"]["confusion"]["counts"],
        "auc": version["total"]["metrics"]["auc"]["value"],
        "baseline accuracy": version["watched"]["6h"]["accuracy"]["baseline"],
        "baseline x": [part["baseline"] for part in version["drift"]["x"]["bins"]],
        "labelled by plan": {plan: part["total"]["labelled"] for plan, part in version["segments"]["plan"].items()},
        "member shares": {part["name"]: part["share"] for part in version["drift"]["member"]["bins"]},
    }
