"""The logger's events over HTTP, and the port that takes them without a token."""

import csv
from concurrent.futures import Future
from functools import partial

import pytest
import requests
from pydantic import ValidationError

from monitor.api import intake
from monitor.config.settings import Settings
from monitor.runtime.daemon.commands import Unavailable
from tests.services.waiting import free_port
from tests.unit.ingest.kserve_logger import as_bytes, headers, recorded, structured

TOKEN = {"Authorization": "Bearer sesame"}
KSERVE = {"task": "binary", "features": {"amount": "numeric"}, "predictions": {"format": "kserve"}}
MODELS = {"m": KSERVE, "plain": {"task": "binary"}, "events": KSERVE | {"predictions": {"format": "cloudevents"}}}
ROUTE = "/v1/predictions"
FORM = "application/x-www-form-urlencoded"


@pytest.fixture
def daemon(start_inside):
    address = f"127.0.0.1:{free_port()}"
    daemon = start_inside({"token": "sesame", "kserve_listen": address, "models": MODELS})
    daemon.open_url = f"http://{address}"
    return daemon


def log(url, half, body, content_type="application/json", more=None, **own):
    given = headers(half, content_type, **own) | (more or {})
    del given["ce-time"]
    return requests.post(url + ROUTE, as_bytes(body), headers=given, timeout=30)


def ids(daemon, model):
    reply = requests.get(f"{daemon.url}/v1/rows", {"model": model, "format": "csv"}, headers=TOKEN, timeout=30)
    assert reply.ok, reply.text
    return sorted(row["id"] for row in csv.DictReader(reply.content.decode("utf-8-sig").splitlines()))


def test_the_port_takes_the_loggers_events_with_any_content_type_and_tells_nothing(daemon):
    calls = {"a%20b": ("v1 score", FORM), "é": ("v1 score", None), "order-17": ("binary score", "binary/octet-stream")}
    for call_id, (name, content_type) in calls.items():
        for half, body in zip(("request", "response"), recorded(name), strict=False):
            reply = log(daemon.open_url, half, body, content_type, id=call_id.encode())
            assert (reply.status_code, reply.content) == (200, b"")
    assert log(daemon.open_url, "request", b"", None).ok
    assert daemon.report()["events"]["rejected"] == 0
    assert ids(daemon, "m") == [f"{call_id}:{row}" for call_id in sorted(calls) for row in range(3)]
    assert daemon.report()["models"]["m"]["halves"]["paired"] == len(calls)
    assert set(daemon.series("kserve_refusals_total")) == {0}


def test_the_port_serves_no_other_route_even_for_the_token(daemon):
    routes = requests.get(f"{daemon.url}/openapi.json", timeout=30).json()["paths"]
    assert {"/v1/outcomes", "/metrics", "/-/reload"} < routes.keys()
    for path in [*routes, f"{ROUTE}?history=true"]:
        for method in {"GET", "POST", "DELETE"} - ({"POST"} if path == ROUTE else set()):
            given = headers("response") | TOKEN | {"Host": daemon.address}
            assert requests.request(method, daemon.open_url + path, headers=given, timeout=30).status_code == 404
    plain = {"model": "plain", "id": "a", "score": 0.5}
    assert requests.post(daemon.open_url + ROUTE, json=plain, headers=TOKEN, timeout=30).status_code == 415
    assert log(daemon.open_url, "response", {"predictions": [1]}, more={"Origin": daemon.open_url}).status_code == 403
    assert daemon.report()["events"]["read"] == 0


def test_the_loggers_headers_get_no_event_to_a_model_of_another_format(daemon):
    for name in ("plain", "events", None):
        event = {"model": name, "id": "a", "score": 0.5, "label": 1}
        for body in (event, [event], {"specversion": "1.0", "id": "a", "data": event}):
            assert log(daemon.open_url, "response", body, inferenceservicename=name or "").ok
    counts = daemon.report()["events"]
    assert (counts["read"], counts["accepted"]) == (9, 0)


def test_the_usual_port_still_needs_the_token_and_a_form_needs_the_loggers_header(daemon):
    score = {"predictions": [0.5]}
    assert log(daemon.url, "response", score, more={"Host": daemon.open_url.removeprefix("http://")}).status_code == 401
    assert log(daemon.url, "response", score, FORM, TOKEN).ok
    post = partial(daemon.post, data=b'{"model": "plain", "id": "a", "score": 0.5, "label": 1}')
    for content_type in (FORM, "text/plain", "kserve"):
        assert post(ROUTE, headers=TOKEN | {"Content-Type": content_type}).status_code == 415
    assert post("/v1/outcomes", headers=TOKEN | headers("response", FORM)).status_code == 415


def test_each_refused_event_is_counted(daemon, monkeypatch):
    def unavailable(_):
        future = Future()
        future.set_exception(Unavailable("the database at db.internal is away"))
        return future

    send = partial(log, half="response", body={"predictions": [0.5]})
    replies = [send(daemon.url)]
    monkeypatch.setattr(daemon.service, "accept", unavailable)
    replies += [send(daemon.open_url), send(daemon.url, more=TOKEN)]
    monkeypatch.setattr(intake, "MAX_REQUESTS_WAITING", 0)
    replies += [send(daemon.open_url), daemon.post(ROUTE, [], headers=TOKEN)]
    assert [reply.status_code for reply in replies] == [401, 503, 503, 429, 429]
    assert "db.internal" not in replies[1].text
    assert [daemon.series("kserve_refusals_total", code=code) for code in ("401", "503", "429")] == [[1], [2], [1]]


def test_the_port_is_off_by_default_and_cannot_be_the_usual_one():
    assert Settings.model_validate({"models": MODELS}).kserve_listen is None
    for address in ("127.0.0.2:8077", "127.0.0.1:0"):
        with pytest.raises(ValidationError, match="other than that of `listen`"):
            Settings.model_validate({"models": MODELS, "kserve_listen": address})


def test_a_callers_body_cannot_pass_for_another_event_of_the_logger(daemon):
    body = structured("response", {"predictions": [0.5]}, id="own")
    for content_type in ("application/json", "application/cloudevents+json"):
        assert log(daemon.open_url, "request", body, content_type, inferenceservicename="other").ok
    report = daemon.report()
    assert (report["events"]["rejected"], report["models"]["m"]["halves"]["waiting_responses"]) == (2, 0)


def test_no_label_comes_in_with_a_call(daemon):
    outcome = {"label": 1, "values": {"label": 1}, "$defaults": {"label": 1}}
    headers = {"ce-label": "1", "ce-metadata": '{"label": ["1"]}'}
    assert log(daemon.open_url, "request", {"instances": [outcome]} | outcome, more=headers).ok
    assert log(daemon.open_url, "response", {"predictions": [{"prediction": 1} | outcome]} | outcome, more=headers).ok
    total = daemon.report()["models"]["m"]["versions"]["default"]["total"]
    assert (total["predictions"], total["labelled"]) == (1, 0)
