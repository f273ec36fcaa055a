"""A request that gives two values for one thing is refused, so that neither is ignored."""

import pytest
import requests

from tests.running import command

MODEL = {"task": "binary", "segments": ["country", "device"]}
EVENT = {"id": 1, "score": 0.9, "label": 1, "country": "BR", "device": "iOS"}


@pytest.fixture
def daemon(start_inside):
    return start_inside({"models": {"a": MODEL, "b": MODEL}})


def test_a_repeated_parameter_is_refused_on_every_route(daemon):
    daemon.predict([EVENT | {"model": "a"}])
    assert daemon.get("/v1/history", model="a", metric="recall", segment="device=iOS").ok
    reply = daemon.get("/v1/history", model="a", metric="recall", segment=["country=BR", "device=iOS"])
    assert (reply.status_code, reply.json().get("detail", "").partition(":")[0]) == (400, "segment")
    for path, methods in daemon.get("/openapi.json").json()["paths"].items():
        for method in methods:
            reply = requests.request(method, f"{daemon.url}{path}?model=a&model=b", json={}, timeout=30)
            assert (reply.status_code, "more than once" in reply.text) == (400, True), path


@pytest.mark.parametrize("query", ["history=true&history=false", "history=True"])
def test_events_are_refused_and_counted_if_it_is_unclear_whether_they_are_history(daemon, query):
    assert daemon.post(f"/v1/predictions?{query}", EVENT | {"model": "a"}).status_code == 400
    assert daemon.series("http_refusals_total", reason="bad_parameter") == [1]


def test_a_silence_with_two_values_for_one_label_is_refused(daemon):
    body = '{"for": "1h", "segment": "country=BR", "segment": "device=iOS"}'
    reply = daemon.post("/v1/silences", data=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, "segment: the body has this key more than once" in reply.text) == (400, True)
    done = command("silence", "add", "--for", "1h", "--model", "a", "--model", "b", "--url", daemon.url)
    assert (done.returncode, "--model is given more than once" in done.stderr) == (2, True)
    assert daemon.get("/v1/silences").json() == {"silences": []}
