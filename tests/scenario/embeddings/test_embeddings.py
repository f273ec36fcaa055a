"""Tests the feature kind `embedding` from events to alerts, the report and the stored state."""

import csv
import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sql

from benchmarks import embeddings as benchmark
from monitor import evaluate
from monitor.client.client import _to_json_value
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.engine import commands
from monitor.engine.forget.request import ForgetRequest
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files
from monitor.ingest.tables import hash_ids
from monitor.join import vector_sample
from monitor.join.codebook import Codebook
from monitor.join.scope import Scope
from monitor.runtime.cluster import shared_encoder
from monitor.store.blocks import unpack_records
from monitor.store.database import Database
from monitor.store.schema import journal
from monitor.store.state import StateStore
from tests.driver import MODEL, START, Driver

SETTINGS = {"features": {"text": "embedding"}, "bucket": "1h", "check_every": "4h", "windows": ["4h", "24h"]}
STEP, ROWS = 8 * HOUR, 480
OLD, NEW = benchmark.Simulated(48, 1), benchmark.Simulated(32, 2)
SAME_LENGTH = SimpleNamespace(draw=lambda *args, **options: OLD.draw(*args, **options)[:, ::-1])


class Service(Driver):
    def __init__(self, folder, **settings):
        super().__init__(folder, SETTINGS | settings)
        self.random, self.rows = np.random.default_rng(0), ROWS

    def vectors(self, source, count=None):
        return source.draw(self.random.integers(12, size=count or self.rows), self.random, swapped=False)

    def send(self, vectors, version="default"):
        times = self.now + np.arange(len(vectors)) * (STEP // len(vectors))
        events = [
            {"id": f"{version}-{ts}", "ts": ts, "version": version, "features": {"text": vector}}
            for ts, vector in zip(times.tolist(), vectors, strict=True)
        ]
        return self.decoder.decode(Records("prediction", events, np.arange(len(events)), str, times))

    def serve(self, length, change=lambda vectors: vectors, **sources):
        for _ in range(length // STEP):
            batch, *others = (
                self.send(change(self.vectors(each)), name) for name, each in (sources or {"v1": OLD}).items()
            )
            for other in others:
                batch.extend(other)
            self.ingest(batch, self.now + STEP, self.now)

    def firing(self):
        return [
            (alert.key.name, alert.key.feature, alert.key.version) for alert in self.engine.alerts if alert.is_firing
        ]

    def summary(self):
        [alert] = self.report()["alerts"]
        return alert["summary"]

    def drift(self, version="v1"):
        return self.version(version)["drift"]["text"]

    def stored_vectors(self):
        blocks = self.database.connection.scalars(sql.select(journal.c.block).where(journal.c.kind.like("vectors%")))
        return [piece for block in blocks for piece in unpack_records(block) if piece["piece"] == 0]


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path) as service:
        yield service


def test_the_benchmarks_faults_each_raise_one_alert_and_healthy_traffic_raises_none():
    source = benchmark.Simulated(96, seed=1)
    with closing(benchmark.Run(source, benchmark.MIXES["steady"], rate=300, seed=1)) as run:
        run.feed(4 * 24)
        assert not run.engine.alerts
        alerts = [[each.key.name for each in run.trial(fault)] for fault in (benchmark.SWAP, benchmark.ZEROS)]
    assert alerts == [["FeatureBroken"], ["FeatureBroken"]]


def _in_a_fifth(vectors):
    is_new = np.arange(len(vectors))[:, None] % 5 == 0
    return np.where(is_new, vectors[:, ::-1] / np.linalg.norm(vectors, axis=1, keepdims=True), vectors)


@pytest.mark.parametrize(
    ("change", "name", "words"),
    [
        (_in_a_fifth, "FeatureDrift", "text has drifted: it is unlike the baseline's vectors"),
        (lambda vectors: vectors * 0.5, "FeatureDrift", "it has a small norm"),
        (lambda vectors: vectors * 8, "FeatureBroken", "it has a norm far out of its range"),
        (lambda vectors: vectors * np.nan, "FeatureBroken", "it is not a list of finite numbers"),
        (
            lambda vectors: [vectors[0] * 0 + OLD._centres[0] / np.linalg.norm(OLD._centres[0])] * ROWS,
            "FeatureBroken",
            "stuck",
        ),
    ],
)
def test_one_alert_says_what_moved_and_ends_with_it(service, change, name, words):
    if change is _in_a_fifth:
        service.rows = 2 * ROWS  # With half as many, a distance of 0.75 is only just beyond sampling.
    service.serve(4 * DAY)
    assert not service.drift()["drifted"]
    service.serve(DAY, change)
    assert service.firing() == [(name, "text", "v1")]
    assert words in service.summary()
    assert [*service.version("v1")["drift"]] == ["text"]
    assert service.drift()["drifted"]
    service.serve(2 * DAY)
    assert service.firing() == []


def test_a_new_length_alerts_and_a_reset_makes_it_normal_until_it_is_undone(service):
    service.serve(3 * DAY)
    service.serve(2 * STEP, v1=NEW)
    assert service.firing() == [("FeatureBroken", "text", "v1")]
    assert "has the wrong length" in service.summary()
    assert "48 numbers" in service.summary()
    assert service.model()["irregular"] == {"embeddings_of_wrong_length": 2 * ROWS}
    commands.reset_baseline(service.engine, MODEL, None, None)
    service.serve(3 * DAY, v1=NEW)
    assert service.firing() == []
    assert service.drift()["distance"] < service.drift()["limit"]
    assert service.model()["irregular"] == {"embeddings_of_wrong_length": 2 * ROWS}
    commands.undo_reset(service.engine, MODEL)
    service.serve(STEP, v1=NEW)
    assert service.model()["irregular"] == {"embeddings_of_wrong_length": 3 * ROWS}


@pytest.mark.parametrize("encoder", [NEW, SAME_LENGTH])
def test_a_second_encoder_alerts_for_its_version_and_gets_its_own_directions_by_a_reset(service, encoder):
    service.serve(3 * DAY)
    service.serve(2 * STEP, v1=OLD, v2=encoder)
    assert service.firing() == [("FeatureBroken", "text", "v2")]
    commands.reset_baseline(service.engine, MODEL, None, None)
    service.serve(3 * DAY, v1=OLD, v2=encoder)
    service.restart()
    # A later version may use either encoder, but a known one must keep to its own.
    service.serve(2 * STEP, v1=OLD, v2=encoder, v3=encoder)
    assert service.firing() == []
    service.serve(2 * STEP, v1=encoder, v2=encoder, v3=encoder)
    assert service.firing() == [("FeatureBroken", "text", "v1")]


def test_fresh_vectors_match_a_reference_although_directions_overfit_it(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "reference.parquet"
    pq.write_table(pa.table({"text": list(random.normal(size=(1200, 1024)))}), path)
    with Service(tmp_path / "state", reference=str(path)) as service:
        for _ in range(2):
            service.ingest(service.send(random.normal(size=(600, 1024))), service.now + STEP)
            assert service.drift("default")["distance"] < 0.35
            assert not service.stored_vectors()
            service.restart()
        assert service.firing() == []
        service.ingest(service.send(random.normal(size=(600, 1024)) + 3), service.now + STEP)
        assert service.drift("default")["distance"] > 2


def test_each_versions_reference_may_have_its_own_encoder(tmp_path):
    random, paths = np.random.default_rng(0), {}
    for version, source in {"v1": OLD, "v2": NEW}.items():
        paths[version] = str(tmp_path / f"{version}.parquet")
        pq.write_table(pa.table({"text": list(source.draw(np.arange(1500) % 12, random, False))}), paths[version])
    with Service(tmp_path / "state", reference={"v1": paths["v1"]}) as service:
        service.serve(2 * STEP)
        service.restart(SETTINGS | {"reference": paths})
        service.serve(2 * STEP, v1=OLD, v2=NEW)
        assert (service.firing(), service.model()["irregular"]) == ([], {})
        assert service.drift("v2")["distance"] < service.drift("v2")["limit"]


def test_the_sample_is_bounded_survives_restarts_and_is_deleted_once_it_has_served(tmp_path, monkeypatch):
    monkeypatch.setattr(vector_sample, "MAX_VECTORS", 400)
    fitted = []
    for restarts in (False, True):
        with Service(tmp_path / str(restarts)) as service:
            for _ in range(DAY // STEP):
                service.serve(STEP)
                assert 0 < len(service.stored_vectors()) < 1.5 * 400
                if restarts:
                    service.restart()
            service.serve(STEP)
            assert not service.stored_vectors()
            model = service.engine.models[MODEL]
            assert model.rows.read().features == {}
            fitted.append(model.codebook.features[1].projections)
    assert fitted[0] == fitted[1] != []


def test_forget_and_a_removed_setting_delete_sampled_vectors(service):
    service.serve(2 * STEP)
    commands.forget(service.engine, ForgetRequest(MODEL, Scope(START, START + STEP)), confirm=True)
    assert sorted(piece["ts"] for piece in service.stored_vectors()) == [*range(START + STEP, service.now, MINUTE)]
    gone = f"v1-{START + STEP}"
    commands.forget(service.engine, ForgetRequest(MODEL, ids=frozenset([gone])), confirm=True)
    service.serve(STEP)
    stored = [piece["id_hi"] for piece in service.stored_vectors()]
    assert len(stored) == 2 * ROWS - 1
    assert hash_ids([gone])[0][0] not in stored
    service.restart(SETTINGS | {"features": {}})
    service.engine.commit()
    assert not service.stored_vectors()


@pytest.mark.parametrize("days", [0, 2])
def test_every_unusable_value_is_counted_before_and_after_the_fit(service, days):
    service.serve(days * DAY)
    good = service.vectors(OLD, 20).tolist()
    wrong = [good[0][:-1], [*good[0], 1], [], [1] * 4097]
    unreadable = [[None] * 48, [*good[0][1:], "x"], [*good[0][1:], float("nan")], [1e39] * 48, [good[0]], "cat", 7, {}]
    values = [*good, *wrong, *unreadable, [0] * 48, None, ""]
    statuses = service.feed([{"id": at, "version": "v1", "text": value} for at, value in enumerate(values)])
    assert statuses == {"accepted": len(values)}
    counts = {"embeddings_of_wrong_length": len(wrong), "unreadable_embeddings": len(unreadable), "zero_embeddings": 1}
    assert service.model()["irregular"] == counts


@pytest.mark.parametrize("settings", [{"segments": [["city", "text"]]}, {"task": "binary", "fairness": {"text": "a"}}])
def test_an_embedding_is_refused_as_a_segment(settings):
    with pytest.raises(ValueError, match="text is an embedding"):
        ModelSettings.model_validate(SETTINGS | settings)


def test_every_format_decodes_to_the_same_numbers(tmp_path):
    model = ModelSettings(features={"text": "embedding"})
    vectors = [np.array([0.5, -2, 3], np.float32), None, np.array([1, 2, 4], np.float32)]
    lists = [None if vector is None else vector.tolist() for vector in vectors]
    kinds = pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 3)
    tables = [pa.table({"text": pa.array(lists, kind)}) for kind in kinds[:2]]
    tables += [pa.table({"features": [{"text": each, "other": 1} for each in lists]})]
    for at, table in enumerate(tables):
        pq.write_table(table.append_column("id", [["a", "b", "c"]]), tmp_path / f"{at}.parquet")
    with (tmp_path / "text.csv").open("w") as file:
        csv.writer(file).writerows(
            [("id", "text"), *zip("abc", (each and json.dumps(each) for each in lists), strict=True)]
        )
    lines = (json.dumps({"id": "a", "features": {"text": each}}, default=_to_json_value) for each in vectors)
    (tmp_path / "client.jsonl").write_text("\n".join(lines))
    for path in tmp_path.iterdir():
        [records] = Files([(path, "prediction")], Headers.for_models([model]).with_vectors([model])).read()
        [(_, events)] = Decoder({MODEL: model}).decode(records).events
        expected = [None if vector is None else vector.tobytes() for vector in vectors]
        assert events.predictions["feature_0"].to_pylist() == expected, path.name


@pytest.mark.parametrize("kind", ["embedding", "numeric"])
def test_a_shift_of_three_deviations_never_reads_as_no_distance(kind):
    vectors = np.random.default_rng(0).normal(size=(2700, 16))
    vectors[2400:] += 3
    times = START + np.arange(2700) * (DAY // 300)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 16)
    report = evaluate(pa.table({"ts": times, "text": column}), **SETTINGS | {"features": {"text": kind}})
    drift = report["models"]["model"]["versions"]["default"]["drift"]["text"]
    if kind == "embedding":
        assert drift["drifted"]
        assert drift["distance"] > 2
        assert "Rows by text" not in report.html
    else:
        assert drift["distance"] is None
        assert any("give it the kind `embedding`" in note for note in report["notes"])


def test_two_forwarders_share_one_sample_and_fit_what_a_single_daemon_does(tmp_path, monkeypatch):
    monkeypatch.setattr(vector_sample, "MAX_VECTORS", 400)
    metadata = SimpleNamespace(revision=0)
    monkeypatch.setattr(shared_encoder, "min_shard_watermark", lambda _: START)
    monkeypatch.setattr(shared_encoder, "update_metadata", lambda _, revision: setattr(metadata, "revision", revision))
    models = {MODEL: ModelSettings.model_validate(SETTINGS)}
    config = SimpleNamespace(
        settings=SimpleNamespace(models=models),
        agreed_metadata=lambda *_: metadata,
        load_codebook=lambda name, store: Codebook(name, models[name], store, 0),
    )
    with Service(tmp_path / "single") as single, closing(Database(tmp_path / "shared")) as shared:
        workers = [shared_encoder.SharedEncoder(config, shared) for _ in range(2)]
        for at in range(DAY // STEP + 2):
            batch = single.send(single.vectors(OLD))
            encoded = workers[at % 2].encode(batch)[MODEL]
            single.ingest(batch, single.now + STEP, single.now)
        fitted = config.load_codebook(MODEL, StateStore(shared, MODEL)).features
        assert fitted == single.engine.models[MODEL].codebook.features
        assert encoded.predictions["bins"][:, 1:].all()
        assert not shared.connection.scalar(sql.select(sql.func.count()).where(journal.c.kind.like("vectors%")))
