"""Records the states in `states/` with the first release, and what that release does when it resumes each of them.

    python -m tests.system.upgrade.record [KIND...]

Each folder holds the database (`state.gz`), what Kafka knew (`kafka.json`) and the figures (`expected.json`).
"""

import gzip
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import sqlalchemy as sql
from kafka import KafkaConsumer, TopicPartition

from monitor.core.times import HOUR, MINUTE
from tests.services import programs
from tests.services.broker import Broker
from tests.services.postgres import Postgres
from tests.services.waiting import wait_for
from tests.system.upgrade.deployment import HOURS_SAVED, KINDS, SAVED, STATES, Deployment, traffic_around_the_save

RELEASE = "00fd193"


def unpack_release(folder):
    """Unpack the release with one threshold lowered, so that a small state has rows in both `buckets` and `changes`."""
    archive = subprocess.run(["git", "archive", RELEASE, "monitor"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    buckets = folder / "monitor/windows/buckets.py"
    buckets.write_text(buckets.read_text().replace("FOLD_AT_ROWS = 500_000", "FOLD_AT_ROWS = 2000"))
    return folder


def run_until_saved(deployment):
    """Run the daemon until its state holds every kind of stored data, and kill it."""
    daemon = deployment.daemon
    deployment.was_down.status, deployment.grafana.faults = 503, {"": (503, "down")}
    deployment.send_hours(range(HOURS_SAVED))
    deployment.start(SAVED - MINUTE)
    deployment.caught_up(SAVED - MINUTE)
    wait_for(lambda: deployment.notified.bodies and deployment.alertmanager.bodies, "the notifications")
    daemon.post("/v1/silences", {"for": "30d", "alert": "NoOutcomes", "comment": "known"}).raise_for_status()
    wait_for(lambda: not _query(deployment, "SELECT 1 FROM outbox WHERE receiver = 'notified'"), "the outbox")

    predictions, outcomes = traffic_around_the_save()
    deployment.send(predictions[:10], [])
    deployment.caught_up(SAVED - MINUTE)
    predictions = [*predictions[10:100], {"id": "broken", "ts": SAVED - MINUTE, "score": 7}]
    outcomes = outcomes[:80] + outcomes[100:]
    if deployment.kind == "cluster":
        _send_without_merging(deployment, predictions, outcomes)
    else:
        deployment.send(predictions, outcomes)
        deployment.caught_up(SAVED - MINUTE)
    daemon.process.kill()


def _send_without_merging(deployment, predictions, outcomes):
    """Send events so that the shards commit their outputs and the evaluator leaves them in the table `digests`.

    The evaluator takes an output once the slowest shard has passed it. An extra shard that never moves prevents that.
    """
    _query(deployment, f"INSERT INTO shards VALUES (99, '', {SAVED - HOUR})")
    joined = sum(deployment.daemon.series("shard_events_total")) + len(predictions) - 1 + len(outcomes)
    deployment.send(predictions, outcomes)
    wait_for(lambda: sum(deployment.daemon.series("shard_events_total")) >= joined, "the shards")
    rejected = "SELECT 1 FROM digests WHERE position('score'::bytea in body) > 0 AND position('rejects' in body) > 0"
    wait_for(lambda: _query(deployment, rejected), "the shards' commit")
    deployment.daemon.process.stop()
    _query(deployment, "DELETE FROM shards WHERE shard = 99")
    # A worker would relay requests to the recorded address, which belongs to no test.
    _query(deployment, "UPDATE charter SET evaluator = ''")


def _query(deployment, statement):
    with deployment.connect() as connection:
        result = connection.execute(sql.text(statement))
        rows = result.all() if result.returns_rows else []
        connection.commit()
        return rows


def dump_database(deployment, scratch):
    if deployment.kind == "sqlite":
        with deployment.connect() as connection:
            connection.connection.driver_connection.execute("VACUUM INTO ?", (str(scratch / "copy"),))
        return (scratch / "copy").read_bytes()
    pg_dump = [programs.postgres().with_name("pg_dump"), "--inserts", "--no-owner", deployment.state]
    lines = subprocess.run(pg_dump, check=True, capture_output=True).stdout.splitlines(keepends=True)
    # Comments, psql's own commands and session settings depend on the server's version.
    return b"".join(line for line in lines if not line.startswith((b"--", b"\\", b"SET ", b"\n")))


def describe_kafka(deployment):
    inputs = (deployment.predictions, deployment.outcomes)
    partitions = [TopicPartition(topic, n) for topic in inputs for n in range(deployment.partitions[topic])]
    group_offsets = []
    with KafkaConsumer(bootstrap_servers=deployment.broker.address, group_id=deployment.group) as consumer:
        offsets = [[*partition, offset] for partition, offset in consumer.end_offsets(partitions).items()]
        if deployment.kind == "cluster":
            for partition in partitions:
                committed = consumer.committed(partition, metadata=True)
                group_offsets.append([*partition, committed.offset, committed.metadata])
    for shard, body in _query(deployment, "SELECT shard, body FROM documents WHERE name = 'progress'"):
        offsets.append([deployment.shuffle, shard - 1, json.loads(body[:-8])["position"]])
    topic_ids = deployment.topic_ids()
    return {"sent": deployment.sent, "topic_ids": topic_ids, "offsets": sorted(offsets), "group_offsets": group_offsets}


def with_one_spelling(seen):
    """Add up the spellings of each value, as the migration does."""
    for version in (version for stage in seen.values() for version in stage["versions"].values()):
        for name in ("labelled by plan", "member shares"):
            sums = Counter()
            for text, number in version[name].items():
                sums[text.lower().removesuffix(".0")] += number
            version[name] = sums
    return seen


def main(*kinds):
    with tempfile.TemporaryDirectory() as scratch:

        def new_folder():
            return Path(tempfile.mkdtemp(dir=scratch))

        source = unpack_release(new_folder())
        with Postgres(new_folder()) as postgres, Broker(new_folder()) as first, Broker(new_folder()) as second:
            for kind in kinds or KINDS:
                (folder := STATES / kind).mkdir(exist_ok=True)
                with Deployment(kind, source, new_folder(), first, postgres) as deployment:
                    run_until_saved(deployment)
                    (folder / "state.gz").write_bytes(gzip.compress(dump_database(deployment, new_folder()), mtime=0))
                    (folder / "kafka.json").write_text(json.dumps(describe_kafka(deployment)) + "\n")
                with Deployment(kind, source, new_folder(), second, postgres) as deployment:
                    deployment.restore()
                    (folder / "expected.json").write_text(json.dumps(with_one_spelling(deployment.resume())) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
