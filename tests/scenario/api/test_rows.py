"""Asks a running daemon for rows and slices, over HTTP and with the commands."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pyarrow.parquet as pq
import pytest
import requests

from monitor.api import rows as routes
from tests.running import command

MODEL = {"task": "binary", "segments": ["country"], "features": {"amount": "numeric"}}
EVENTS = [
    {"id": f"t{at}", "version": f"v{1 + at % 2}", "score": 0.9, "label": int(at % 2 == 0 or at % 4 == 1)}
    | {"country": "BR" if at < 8 else "DE", "amount": at}
    for at in range(12)
]


@pytest.fixture
def daemon(start_inside):
    daemon = start_inside({"models": {"m": MODEL}})
    daemon.predict(EVENTS)
    return daemon


def test_the_routes_filter_group_and_compare(daemon):
    answer = daemon.get("/v1/rows", model="m", where=["country=BR", "amount>=2"], order="loss", limit=2).json()
    assert (answer["sampled"], answer["matched"], {row["id"] for row in answer["rows"]}) == (False, 6, {"t3", "t7"})
    row = min(answer["rows"], key=lambda row: row["id"])
    expected = {"version": "v2", "score": 0.9, "label": 0, "row_weight": 1, "features": {"amount": 3, "country": "BR"}}
    assert (row | expected, row["outcome_ts"]) == (row, row["ts"])

    answer = daemon.get("/v1/slice", model="m", by=["country", "prediction"], version="v2", against_version="v1").json()
    found = [
        (group["by"]["country"], *(group[side]["metrics"]["precision"]["value"] for side in ("summary", "against")))
        for group in answer["groups"]
    ]
    assert (found, answer["basis"]) == ([("BR", 0.5, 1), ("DE", 0.5, 1)], "provisional")
    (group,) = daemon.get("/v1/slice", model="m", against_to="2020-01-01").json()["groups"]
    assert (group["by"], group["summary"]["predictions"], group["against"]["predictions"]) == ({}, 12, 0)

    for route, parameters, start in [
        ("rows", {"model": "x"}, "model: 'x' is not configured"),
        ("rows", {"by": "country"}, "'by' is not a parameter"),
        ("rows", {"limit": "0"}, "limit:"),
        ("rows", {"format": "xlsx"}, "format:"),
        ("rows", {"from": "2026-02-01", "to": "2026-01-01"}, "`from` must be before"),
        ("slice", {"by": ["country", "amount", "version"]}, "by:"),
        ("slice", {"by": "id"}, "by:"),
        ("slice", {"against_from": "soon"}, "against_from:"),
    ]:
        reply = daemon.get(f"/v1/{route}", **{"model": "m"} | parameters)
        assert (reply.status_code, reply.json()["detail"][: len(start)]) == (400, start)


def test_the_commands_need_the_token(start_inside, tmp_path):
    token, out = "a-long-enough-secret", tmp_path / "rows.parquet"
    daemon = start_inside({"token": token, "models": {"m": MODEL}})
    daemon.post("/v1/predictions", EVENTS, headers={"Authorization": f"Bearer {token}"}).raise_for_status()
    assert [daemon.get(route, model="m").status_code for route in ("/v1/rows", "/v1/slice")] == [401, 401]
    refused = command("rows", "m", "--out", out, "--url", daemon.url)
    assert (refused.returncode, "--token" in refused.stderr, out.exists()) == (2, True, False)

    access = "--url", daemon.url, "--token", token
    done = command("rows", "m", "--where", "amount<5", "--out", out, *access)
    assert (len(pq.read_table(out)), "Wrote 5 of 5 matching rows" in done.stderr) == (5, True)
    assert len(command("rows", "m", "--limit", 3, *access).stdout.splitlines()) == 4
    lines = command("slice", "m", "--by", "country", "--metric", "precision", *access).stdout.splitlines()
    assert [line.split()[:3] for line in lines if "BR" in line] == [["BR", "8", "0.7500"]]
    assert any(line.startswith("Provisional") for line in lines)
    assert json.loads(command("slice", "m", "--json", *access).stdout)["groups"][0]["summary"]["labelled"] == 12


def test_events_are_taken_during_a_query_and_too_many_queries_are_refused(daemon, monkeypatch):
    has_begun, may_end, measure = threading.Event(), threading.Event(), routes.measure_slice

    def slow(*arguments, **options):
        has_begun.set()
        assert may_end.wait(30)
        return measure(*arguments, **options)

    monkeypatch.setattr(routes, "measure_slice", slow)
    monkeypatch.setattr(routes, "MAX_WAITING", 1)
    with ThreadPoolExecutor() as threads:
        url = f"{daemon.url}/v1/slice?model=m"
        first = threads.submit(requests.get, url, timeout=30)
        assert has_begun.wait(30)
        daemon.predict([{"id": "late", "score": 0.1}])
        others = [threads.submit(requests.get, url, timeout=30) for _ in range(2)]
        assert next(as_completed(others)).result().status_code == 429
        may_end.set()
    answers = [each.result().json() for each in (first, *others) if each.result().ok]
    assert [answer["groups"][0]["summary"]["predictions"] for answer in answers] == [12, 13]
