"""Tests a cluster whose workers meet damaged index files."""

import sys
from random import Random

from tests.index_damage import FAULTS, damage, index_files
from tests.running import parse_series
from tests.services.waiting import wait_for
from tests.system.cluster.workers import SHARDS, clustered, report_after, settle

IDS = 600 * SHARDS


def rebuilds(worker):
    return {
        labels["reason"]: count
        for labels, count in parse_series(worker.get("/metrics").text)["shard_index_rebuilds_total"]
    }


def test_a_takeover_rebuilds_damaged_files_and_forget_deletes_them_all(
    start_daemon, postgres, kafka, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tests.running.COMMAND", [sys.executable, "-m", "tests.index_damage"])
    settings = clustered(kafka, postgres.database(), (kafka.topic(), kafka.topic()), models={"m": {"task": "binary"}})
    first = start_daemon(settings, fork=False)
    settle([first])
    predictions = [{"id": at, "score": 0.9} for at in range(IDS)]
    first.predict(predictions)
    report_after(first, IDS)
    first.process.kill()

    files, random = index_files(tmp_path), Random(0)
    assert len(files) >= SHARDS > len(FAULTS)
    for path, fault in zip(files, FAULTS, strict=False):
        damage(path, fault, random, older=files[-1].read_bytes())
    second = start_daemon(settings, fork=False)
    settle([second])
    second.predict(predictions)
    second.post("/v1/outcomes", [{"id": at, "label": 1} for at in range(IDS)]).raise_for_status()
    report = report_after(second, 3 * IDS)
    model = report["models"]["m"]
    total = model["versions"]["default"]["total"]
    assert (total["predictions"], total["labelled"], model["stored_ids"], report["events"]["duplicate"]) == (IDS,) * 4
    assert rebuilds(second) == {"missing": 1, "stale": 0, "damaged": 3}
    assert [path.exists() for path in files] == [at >= len(FAULTS) for at in range(len(files))]

    second.post("/v1/forget", {"model": "m", "all": True, "confirm": True}).raise_for_status()
    wait_for(lambda: not [*tmp_path.rglob("*.run")], "the files to go")
    assert "Traceback" not in first.log + second.log
