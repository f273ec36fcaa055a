"""Tests the forwarders, shards and evaluator on a real PostgreSQL. The tests carry the messages between them."""

import json
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest

from monitor.checks.disk import DiskWatch
from monitor.config.load import validated
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, WallClock, floor, iso, now
from monitor.engine import commands
from monitor.engine.engine import Engine
from monitor.ingest.batch import Batch, Records
from monitor.ingest.decoder import Decoder
from monitor.report.build import build_report
from monitor.rows.reader import RowSelection
from monitor.runtime.cluster.config import ClusterConfig, register
from monitor.runtime.cluster.evaluator import ShardSource
from monitor.runtime.cluster.messages import ControlData, ShuffleMessage, WatermarkMessage, shuffle_messages
from monitor.runtime.cluster.shard import Shard
from monitor.runtime.cluster.shared_encoder import SharedEncoder
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.state import DaemonContext, LoadedState
from monitor.store.cluster import Fenced, read_metadata
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.driver import alike
from tests.system.cluster.workers import counts_of, odd_vector

SHARDS, INPUT = 3, ("predictions", 0)
START = floor(now(), DAY) - 30 * DAY


class Cluster:
    """The stages of a cluster, without threads. Its two forwarders take turns."""

    def __init__(self, opened, url, broker, clock=None, **watching):
        clock = clock or WallClock()
        kafka = {"bootstrap_servers": broker.address, "predictions": broker.topic(), "outcomes": broker.topic()}
        cluster = {"shards": SHARDS, "session_timeout": "10m"}
        self.config = ClusterConfig.from_settings(
            validated({"state": url, "kafka": kafka, "cluster": cluster, **watching}, "the test")
        )
        register(self.config, clock)
        context = DaemonContext(opened(self.config.connect()), clock, Health(clock), DiskWatch(""), ShardSource, None)
        self.evaluator = LoadedState(self.config.settings, {}, context)
        self.encoders = [SharedEncoder(self.config, opened(self.config.connect())) for _ in range(2)]
        self.database = opened(self.config.connect())
        self.shards = [self.claim(number, "first") for number in range(1, SHARDS + 1)]

    def claim(self, number, owner):
        codebooks = {
            name: self.config.load_codebook(name, StateStore(self.database, name))
            for name in self.config.settings.models
        }
        shard = Shard(self.database.for_shard(number), owner, codebooks)
        self.database.commit()
        return shard

    def messages(self, batch, watermark):
        self.encoders.reverse()
        encoded, control = self.encoders[0].encode(batch), ControlData(batch.rejects, batch.skipped)
        return list(
            shuffle_messages(
                read_metadata(self.database).id, SHARDS, encoded, control, WatermarkMessage([INPUT], [INPUT], watermark)
            )
        )

    def join(self, messages, partitions=range(SHARDS)):
        for partition in partitions:
            mine = [msgspec.msgpack.decode(message, type=ShuffleMessage) for at, message in messages if at == partition]
            self.shards[partition].process(mine, None, [])
        self.database.commit()

    def report(self):
        self.evaluator.catch_up()
        self.evaluator.commit()
        return build_report(self.evaluator.engine)


@pytest.fixture
def start_cluster(postgres, kafka):
    with ExitStack() as stack:
        yield lambda **watching: Cluster(stack.enter_context, postgres.database(), kafka, **watching)


def batch_of(models, arrival, predictions=(), outcomes=()):
    batch, decoder = Batch(), Decoder(models)
    for kind, events in {"prediction": predictions, "outcome": outcomes}.items():
        payloads = [json.dumps(event).encode() for event in events]
        batch.extend(
            decoder.decode(Records(kind, payloads, np.arange(len(events)), str, np.full(len(events), arrival)))
        )
    return batch


def rows_of(engine):
    rows = engine.models["m"].rows.read(details=True)
    grades = np.bincount(rows.grades.row, rows.grades.grade, len(rows))
    columns = rows.id, rows.version, rows.ts, rows.output, np.nan_to_num(rows.label, nan=-1), grades, rows.outcome_ts
    inputs = *rows.features.values(), *rows.segments.values()
    return sorted(zip(*(column.tolist() for column in (*columns, *inputs)), strict=True))


TASKS = {
    "binary": ({}, "auc", lambda r: {"score": r.random()}, lambda r: {"label": int(r.integers(2))}),
    "multiclass": (
        {"classes": ["a", "b", "c"]},
        "accuracy",
        lambda r: {"probabilities": r.dirichlet([1, 1, 1]).tolist()},
        lambda r: {"label": "abc"[r.integers(3)]},
    ),
    "regression": ({}, "mae", lambda r: {"prediction": r.normal()}, lambda r: {"label": r.normal()}),
    "ranking": (
        {"k": [3]},
        "ndcg_at_3",
        lambda r: {"items": r.permutation(6)[:3].tolist()},
        lambda r: {"relevance": r.permutation(6)[:2].tolist()},
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_days_of_traffic_give_the_report_of_one_engine(start_cluster, tmp_path, task):
    own, metric, output, outcome = TASKS[task]
    model = {"task": task, "bucket": "1h", "windows": ["1d"], "baseline": "2d", "segments": ["shop"], **own}
    model |= {"features": {"x": "numeric", "shop": "categorical"}, "labels": {"wait": "1d", "mature_after": "12h"}}
    experiment = {"model": "m", "control": "a", "arms": ["b"], "metrics": [metric], "paired": task == "regression"}
    cluster = start_cluster(models={"m": model}, experiments={"e": experiment})
    settings, random = cluster.config.settings, np.random.default_rng(0)
    with Database(tmp_path) as database:
        engine = Engine(settings.models, database, experiments=settings.experiments)
        for step in range(20):
            at = START + step * 6 * HOUR
            features = [{"x": random.normal(), "shop": f"s{random.integers(step + 1)}"} for _ in range(100)]
            predictions = [
                {"id": 60 * step + n % 60, "version": "ab"[random.integers(2)], "unit": n, **each, **output(random)}
                for n, each in enumerate(features)
            ]
            outcomes = [
                {"id": int(random.integers(60 * step - 400, 60 * step + 120)), **outcome(random)} for _ in range(90)
            ]
            batch = batch_of(settings.models, at, [*predictions, {"id": []}], outcomes)
            engine.ingest(batch, at + 6 * HOUR)
            cluster.join(cluster.messages(batch, at + 6 * HOUR))
            found = cluster.report()
        expected, expected_rows = build_report(engine), rows_of(engine)

    assert min(expected["events"][status] for status in ("duplicate", "late", "rejected")) > 0
    assert expected["models"]["m"]["unmatched_outcomes"] > 0
    assert counts_of(found) == counts_of(expected)
    assert rows_of(cluster.evaluator.engine) == expected_rows
    assert found["models"]["m"]["stored_rows"] == len(expected_rows)
    assert cluster.evaluator.engine.models["m"].rows.count(RowSelection(version="a")) == sum(
        row[1] == "a" for row in expected_rows
    )
    assert found["experiments"]["e"]["traffic"] == expected["experiments"]["e"]["traffic"]
    ours, theirs = (report["experiments"]["e"]["arms"]["b"][metric] for report in (found, expected))
    assert (ours["difference"], ours["fixed_p"]) == pytest.approx((theirs["difference"], theirs["fixed_p"]))
    for feature in ("x", "shop"):
        ours, theirs = (report["models"]["m"]["versions"]["a"]["drift"][feature] for report in (found, expected))
        assert ours["distance"] == pytest.approx(float(theirs["distance"]))


def test_outcomes_by_unit_give_the_report_of_one_engine(start_cluster, tmp_path):
    labels = {"wait": "1d", "mature_after": "12h", "join_on": "unit", "applies_to": "latest"}
    model = {"task": "regression", "bucket": "1h", "windows": ["1d"], "baseline": "2d", "labels": labels}
    experiment = {"model": "m", "control": "a", "arms": ["b"], "metrics": ["mae"], "paired": True}
    cluster = start_cluster(models={"m": model}, experiments={"e": experiment})
    settings, random = cluster.config.settings, np.random.default_rng(0)
    with Database(tmp_path) as database:
        engine = Engine(settings.models, database, experiments=settings.experiments)
        for step in range(16):
            at = START + step * 6 * HOUR
            times = (at - HOUR * random.integers(20, size=160)).tolist()
            predictions = [
                {
                    "id": step,
                    "unit": n % 40,
                    "version": "ab"[random.integers(2)],
                    "ts": ts,
                    "prediction": random.normal(),
                }
                for n, ts in enumerate(times[:100])
            ]
            outcomes = [{"unit": int(random.integers(45)), "ts": ts, "label": random.normal()} for ts in times[100:]]
            batch = batch_of(settings.models, at, predictions, outcomes)
            engine.ingest(batch, at + 6 * HOUR)
            cluster.join(cluster.messages(batch, at + 6 * HOUR))
            cluster.shards[step % SHARDS] = cluster.claim(step % SHARDS + 1, f"owner {step}")
            found = cluster.report()
        expected = build_report(engine)

    own = expected["models"]["m"]
    assert (
        min(expected["events"]["duplicate"], own["unmatched_outcomes"], own["versions"]["a"]["total"]["labelled"]) > 0
    )
    assert counts_of(found) == counts_of(expected)
    ours, theirs = (report["experiments"]["e"]["arms"]["b"]["mae"] for report in (found, expected))
    assert (ours["difference"], ours["fixed_p"]) == pytest.approx((float(theirs["difference"]), theirs["fixed_p"]))


def test_the_evaluator_goes_no_further_than_the_slowest_shard(start_cluster):
    cluster = start_cluster(models={"m": {"task": "binary"}})
    events = [{"id": number, "score": 0.5} for number in range(100)]
    messages = cluster.messages(batch_of(cluster.config.settings.models, START, events), START + HOUR)
    cluster.join(messages, [0, 1])
    report = cluster.report()
    assert (report["events"]["read"], report["models"]["m"]["clock"]) == (0, None)
    cluster.join(messages, [2])
    assert cluster.report()["events"]["read"] == 100


def test_an_event_from_far_ahead_of_the_clock_holds_nothing_back(start_cluster):
    cluster = start_cluster(models={"m": {"task": "binary"}})
    for step, arrival in enumerate([now(), START + HOUR]):
        events = [{"id": f"{step} {number}", "score": 0.5} for number in range(30)]
        batch = batch_of(cluster.config.settings.models, arrival, events)
        cluster.join(cluster.messages(batch, START + (step + 1) * HOUR))
    report = cluster.report()
    assert (report["events"]["accepted"], report["models"]["m"]["clock"]) == (60, iso(START + 2 * HOUR))


def test_a_worker_that_has_lost_a_shard_cannot_commit_to_it(start_cluster):
    cluster = start_cluster(models={"m": {"task": "binary"}})
    events = [{"id": number, "score": 0.5} for number in range(100)]
    messages = cluster.messages(batch_of(cluster.config.settings.models, START, events), START + HOUR)
    successor = cluster.claim(1, "second")
    with pytest.raises(Fenced):
        cluster.join(messages, [0])
    cluster.shards[0] = successor
    cluster.join(messages)
    assert [cluster.report()["events"][status] for status in ("accepted", "duplicate")] == [100, 0]


def test_wide_events_and_long_rejects_go_in_messages_that_a_broker_takes(start_cluster):
    classes, random = [f"c{n}" for n in range(500)], np.random.default_rng(0)
    cluster = start_cluster(models={"m": {"task": "multiclass", "classes": classes}})
    events = [{"id": n, "probabilities": random.dirichlet(np.ones(500)).tolist()} for n in range(1500)]
    broken = [{"id": n, "prediction": "é" * 2000} for n in range(1500)]
    messages = cluster.messages(batch_of(cluster.config.settings.models, START, events + broken), START + HOUR)
    sizes = [len(message) for _, message in messages]
    assert max(sizes) < 1_000_000 < sum(sizes) / SHARDS
    cluster.join(messages)
    assert [cluster.report()["events"][status] for status in ("accepted", "rejected")] == [1500, 1500]


def test_a_baseline_reset_that_refits_a_feature_reaches_the_forwarders(start_cluster):
    model = {"task": "binary", "features": {"x": "numeric"}, "bucket": "1h", "windows": ["6h"], "baseline": "1d"}
    cluster, random = start_cluster(models={"m": model}), np.random.default_rng(0)

    def hours(first, last, mean):
        for hour in range(first, last, 3):
            events = [{"id": f"{hour} {n}", "score": 0.5, "x": random.normal(mean)} for n in range(300)]
            batch = batch_of(cluster.config.settings.models, START + hour * HOUR, events)
            cluster.join(cluster.messages(batch, START + (hour + 3) * HOUR))
            report = cluster.report()
        return report["models"]["m"]["versions"]["default"]["drift"]["x"]["drifted"]

    assert (hours(0, 36, 0), hours(36, 66, 50)) == (False, True)
    cluster.evaluator.reset_baseline("m", None, None)
    cluster.evaluator.commit()
    cluster.shards = [cluster.claim(number, "again") for number in range(1, SHARDS + 1)]
    assert (hours(66, 108, 50), hours(108, 120, 52)) == (False, True)


def test_an_embedding_is_fitted_to_all_forwarders_vectors_and_again_after_a_reset(start_cluster, tmp_path):
    model = {"features": {"text": "embedding"}, "bucket": "1h", "windows": ["6h"], "baseline": "2d"}
    cluster, random = start_cluster(models={"m": model}), np.random.default_rng(0)
    models = cluster.config.settings.models

    def hours(first, last, scale):
        for hour in range(first, last, 3):
            vectors = ([scale * each for each in odd_vector(random, n)] for n in range(200))
            events = [{"id": f"{hour} {n}", "text": vector} for n, vector in enumerate(vectors)]
            batch = batch_of(models, START + hour * HOUR, events)
            engine.ingest(batch, START + (hour + 3) * HOUR)
            engine.commit()
            cluster.join(cluster.messages(batch, START + (hour + 3) * HOUR))
            found = cluster.report()
        ours, theirs = (each["models"]["m"]["versions"]["default"]["drift"] for each in (found, build_report(engine)))
        assert ours["text"] == alike(theirs["text"])
        return ours["text"]["drifted"]

    with Database(tmp_path) as database:
        engine = Engine(models, database)
        assert (hours(0, 54, 1), hours(54, 84, 50)) == (False, True)
        commands.reset_baseline(engine, "m", None, None)
        cluster.evaluator.reset_baseline("m", None, None)
        cluster.evaluator.commit()
        cluster.shards = [cluster.claim(number, "again") for number in range(1, SHARDS + 1)]
        assert (hours(84, 138, 50), hours(138, 150, 80)) == (False, True)


def test_a_cluster_names_all_that_it_lacks():
    experiments = {"e": {"model": "m", "control": "a", "metrics": ["auc"]}}
    with pytest.raises(UserError) as raised:
        validated({"models": {"m": {"task": "binary"}}, "experiments": experiments, "cluster": {}}, "the test")
    assert all(words in str(raised.value) for words in ("needs `kafka`", "postgresql://", "experiment e named"))
