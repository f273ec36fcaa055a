"""What the live page and its drill-down answer over HTTP. A browser's part is tested in tests/system/page."""

import html
import re
import time
from dataclasses import replace

import numpy as np
import pytest
import requests
from sklearn.metrics import accuracy_score

from monitor.core.times import MINUTE
from monitor.export.page.address import Address
from monitor.export.page.render import live_page, standalone_page
from tests.driver import MODEL
from tests.running import WATCHED, command, positives
from tests.scenario.checks.serving import Served, events
from tests.services.waiting import wait_for
from tests.system.page.pages import contents_of

KEY = {"Authorization": "Bearer sesame"}
MARKUP = '<img src=x onerror="alert(1)">&where=a'
HOURLY = {"windows": ["1h"], "labels": {"mature_after": "0"}, "segments": ["country"], "features": {"x": "numeric"}}


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def links_of(page):
    return [html.unescape(link) for link in re.findall(r'href="([^"]*)"', page)]


def send_two_hours(daemon, model, task="binary", **fields):
    """Returns the predictions that it sends, and a query of their second hour."""
    start, rows = int(time.time()) - 3 * 3600, events(np.random.default_rng(0), 1200, task)
    rows = [row | {"model": model, "ts": start + 6 * at} | fields for at, row in enumerate(rows)]
    daemon.predict(rows)
    wait_for(lambda: daemon.report()["models"][model]["versions"], "the predictions")
    return rows, {"model": model, "from": start + 3600, "to": start + 7200}


def test_the_drilldown_compares_a_slice_before_and_after_for_every_task(start_inside):
    tasks = {
        "binary": {"task": "binary"},
        "multiclass": {"task": "multiclass", "classes": ["a", "b", "c"]},
        "regression": {"task": "regression"},
        "ranking": {"task": "ranking", "k": [3]},
        "value": {"values": ["rating"]},
    }
    daemon = start_inside({"models": {name: own | HOURLY for name, own in tasks.items()} | {"bare": HOURLY}})
    for name in ["bare", *reversed(tasks)]:
        rows, query = send_two_hours(daemon, name, name if name in tasks else "regression")
        query["where"] = ["country=DE", "x>=0"]
        before, after = ([r for r in half if r["country"] == "DE" and r["x"] >= 0] for half in (rows[:600], rows[600:]))
        part = daemon.get("/-/drilldown", **query).text
        assert re.search(f"^{len(after)} rows from .* against {len(before)} before", text_of(part)), name
        assert f"They are {len(after) / 600:.1%} of all traffic, and were {len(before) / 600:.1%}" in text_of(part)
        (download,) = (link for link in links_of(part) if link.endswith("format=csv"))
        assert len(daemon.get(f"/{download}").text.splitlines()) == len(after) + 1
        assert "country = DE" in text_of(daemon.get("/", **query).text)
    shown = re.search(r"accuracy (\S+) \S+ to \S+ (\S+)", text_of(part.partition("Before and after")[2])).groups()
    truth = [accuracy_score([r["label"] for r in half], [r["score"] >= 0.5 for r in half]) for half in (before, after)]
    assert [*map(float, shown)] == pytest.approx(truth, abs=1e-4)


def test_a_new_kind_of_row_leads_its_breakdown_and_is_not_held_against_a_few_strays(start_inside):
    daemon, start = start_inside({"models": {"m": {"task": "binary"} | HOURLY}}), int(time.time()) - 3 * 3600
    rows = events(np.random.default_rng(0), 1200)
    daemon.predict([row | {"ts": start + 6 * at} | ({"x": None} if at >= 592 else {}) for at, row in enumerate(rows)])
    wait_for(lambda: daemon.report()["models"]["m"]["versions"], "the predictions")
    query = {"model": "m", "from": start + 3600, "to": start + 7200}
    breakdown = daemon.get("/-/drilldown", **query, by="x").text.partition("The rows by x")[2]
    assert "missing" in text_of(re.findall(r'<th scope="row">(.*?)</th>', breakdown)[0])
    part = daemon.get("/-/drilldown", **query, where="x=__missing__").text
    assert "too few such rows to compare with" in text_of(part)
    assert not re.search(r"accuracy \d", text_of(part.partition("Before and after")[2]))


def test_features_named_like_built_in_fields_hide_neither_the_history_nor_those_fields(start_inside):
    features = {"ts": "numeric", "score": "numeric", "id": "numeric"}
    daemon = start_inside({"models": {"m": {"task": "binary"} | HOURLY | {"features": features}}})
    rows, query = send_two_hours(daemon, "m", features=dict.fromkeys(features, 7))
    part = daemon.get("/-/drilldown", **query, where=["ts=7", "$score>=0.5"]).text
    assert text_of(part).startswith(f"{sum(row['score'] >= 0.5 for row in rows[600:])} rows")
    assert "rows-traffic" in part
    options = set(re.findall(r'<option value="([^"]*)"', part))
    assert {name for name in options if name.startswith("$")} == {"$ts", "$score", "$id"}
    assert {"$score", "score"} <= set(re.findall("<th>(.*?)</th>", part))


def test_the_page_says_why_rows_are_absent_and_keeps_text_as_text(start_inside):
    binary = {"task": "binary"} | HOURLY
    models = {"all": binary, "few": binary | {"rows": {"per_day": 100}}, "none": binary | {"rows": "off"}}
    daemon = start_inside({"models": models})
    queries = {name: send_two_hours(daemon, name, country=MARKUP)[1] for name in models}

    def said(route, name, **changes):
        page = daemon.get(route, **queries[name] | changes).text
        assert "<img" not in page
        return text_of(page)

    assert "none keeps no rows" in said("/", "none")
    assert "These rows are a sample" in said("/-/drilldown", "few")
    assert "have expired" in said("/-/drilldown", "all", **{"from": "2020-01-01", "to": "2020-01-02"})
    assert "the rows have no field" in said("/-/drilldown", "all", where=MARKUP)
    assert "from must be before to" in said("/-/drilldown", "all", to="2020-01-01")
    for start, end in (("0001-01-01", "9999-12-31"), ("1970-01-02", "2200-01-01"), ("9999-12-31", ""), ("soon", "")):
        assert daemon.get("/-/drilldown", model="all", to=end, **{"from": start}).status_code == 200, start
    assert f'There is no incident "{MARKUP}"' in said("/", "all", incident=MARKUP)
    (narrower,) = (link for link in links_of(daemon.get("/-/drilldown", **queries["all"]).text) if "country" in link)
    assert text_of(daemon.get(f"/-/drilldown{narrower}").text).startswith("600 rows")
    assert requests.get(f"{daemon.url}/-/drilldown?model=all", headers={"Host": "other.test"}).status_code == 403


def test_rows_and_undo_need_the_token_and_the_page_cannot_be_framed(start_inside):
    daemon = start_inside({"token": "sesame", "models": {"m": WATCHED | {"windows": ["10m"]}}})
    daemon.post("/v1/predictions", positives(0.1), headers=KEY)
    (alert,) = wait_for(lambda: daemon.report()["alerts"], "the alert")
    page = daemon.get("/", incident=alert["incident"])
    assert page.headers["Content-Security-Policy"] == "frame-ancestors 'none'"
    assert "Rows need the daemon's token" in text_of(page.text)
    assert daemon.get("/-/drilldown", model="m").status_code == 401
    part = requests.get(f"{daemon.url}/-/drilldown?incident={alert['incident']}", headers=KEY)
    assert text_of(part.text).startswith("40 rows")

    for incident, status in (("gone", 400), (alert["incident"], 200)):
        reply = daemon.post("/v1/silences", {"for": "1h", "incident": incident, "comment": MARKUP}, headers=KEY)
        assert reply.status_code == status
    assert reply.json()["firing"] == 1
    assert daemon.post("/v1/baseline/reset", {"model": "m"}, headers=KEY).json()["reset"] == 1
    saved = daemon.get("/report.html").text
    assert MARKUP in text_of(saved.partition("<main")[2].partition("</main>")[0])
    assert "<button" not in saved.partition("<script")[0]
    for route in ("/-/token", "/v1/baseline/undo"):
        assert daemon.post(route, {"model": "m"}, auth=("anyone", "sesame")).status_code == 401
    undo = "baseline", "undo", "m", "--url", daemon.url, "--token", "sesame"
    assert [command(*undo).returncode for _ in range(2)] == [0, 2]


def test_a_saved_file_has_an_incidents_evidence_and_a_live_page_links_to_its_rows(tmp_path):
    def fault(columns):
        columns["flipped"] |= (columns["country"] == "DE") & (columns["device"] == "ios")

    with Served.learned(tmp_path) as model:
        model.serve(20 * MINUTE, fault)
        contents = contents_of(model)
    alert = next(alert for alert in contents.report["alerts"] if alert["slices"])
    saved = standalone_page(contents).partition("<script")[0]
    assert re.search(f"country = DE.* of the added loss .*{alert['examples'][0]}", text_of(saved))
    assert not [link for link in links_of(saved) if "where=" in link or "incident=" in link]

    address = Address(alert["incident"], MODEL, where=("x>=0", "country=US"))
    links = links_of(live_page(replace(contents, address=address), MODEL, None, all_time=False))
    stacked = {"where=x%3E%3D0", "where=country%3DDE", "where=device%3Dios"}
    assert stacked in [set(re.findall("where=[^&#]*", link)) for link in links]

    assert any(f"where=id%3D{alert['examples'][0]}" in link for link in links)
    settings = contents.settings[MODEL]
    shadowed = settings.model_copy(update={"features": settings.features | {"id": "numeric"}})
    links = links_of(live_page(replace(contents, settings={MODEL: shadowed}), MODEL, None, all_time=False))
    assert any(f"where=%24id%3D{alert['examples'][0]}" in link for link in links)
