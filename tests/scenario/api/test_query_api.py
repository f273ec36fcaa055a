"""Tests Prometheus's query API on the daemon's history, against `/v1/history` and against the rows themselves."""

import json
import time

import numpy as np
import pytest

from monitor.api import query_api
from tests.scenario.faults.inside import Inside
from tests.services.waiting import wait_for

API = "/prometheus/api/v1/"
MINUTE, HOUR = 60, 3600
START = int(time.time()) // HOUR * HOUR - 4 * HOUR
ODD = 'v1.0+"é"\\\n'
MODEL = {"task": "binary", "segments": ["city"], "check_every": "1s", "labels": {"mature_after": "150m"}}
ACCURACY = 'model_monitor_history{model="m", metric="accuracy", version="a", stat="value"%s}'


@pytest.fixture(scope="module")
def rows():
    """Three hours of labelled predictions, except for the second hour's first half."""
    random = np.random.default_rng(0)
    times = [at for at in range(START, START + 3 * HOUR, 5) if not HOUR <= at - START < 1.5 * HOUR]
    return [
        {"id": at, "ts": at, "score": random.random(), "label": int(random.random() < 0.5), "model": "m"}
        | {"version": ["a", "a", ODD][at % 3], "city": str(random.choice(["Faro", "Porto"]))}
        for at in times
    ]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, rows):
    daemon = Inside(tmp_path_factory.mktemp("daemon"), {"models": {"m": MODEL, "silent": MODEL}})
    daemon.start()
    daemon.predict(rows)
    wait_for(lambda: daemon.report()["models"]["m"]["mature_until"], "mature labels", 10)
    yield daemon
    daemon.stop()


def ask(daemon, query, start=START, end=START + 3 * HOUR, step=30 * MINUTE):
    reply = daemon.post(API + "query_range", data={"query": query, "start": start, "end": end, "step": step}).json()
    assert (reply["status"], reply["data"]["resultType"]) == ("success", "matrix")
    return [(each["metric"], {at: float(text) for at, text in each["values"]}) for each in reply["data"]["result"]]


def accuracy(rows, start, length, **fields):
    chosen = [row for row in rows if start <= row["ts"] < start + length and fields.items() <= row.items()]
    return pytest.approx(np.mean([(row["score"] >= 0.5) == row["label"] for row in chosen]))


def test_every_stat_of_every_version_equals_the_history(daemon):
    period = {"from": START, "to": START + 3 * HOUR, "step": "30m"}
    wanted = {
        (version, stat): {START + 30 * MINUTE * at: each[stat] for at, each in enumerate(points) if each["predictions"]}
        for version, points in daemon.get("/v1/history", model="m", metric="auc", **period).json()["versions"].items()
        for stat in ("value", "low", "high", "mature")
    }
    found = ask(daemon, 'model_monitor_history{metric="auc"}')
    assert {(labels["version"], labels["stat"]): values for labels, values in found} == wanted
    assert [sorted(labels) for labels, _ in found] == [["__name__", "metric", "model", "stat", "version"]] * 8
    assert set(wanted["a", "mature"].values()) == {True, False}


def test_a_step_without_predictions_is_a_gap_and_the_last_step_is_whole(daemon, rows):
    ((_, values),) = ask(daemon, ACCURACY % "", end=START + 2 * HOUR)
    starts = [START + 30 * MINUTE * at for at in (0, 1, 3, 4)]
    assert values == {start: accuracy(rows, start, 30 * MINUTE, version="a") for start in starts}


@pytest.mark.parametrize(("offset", "step", "width"), [(0, 15, 60), (7.5, 60, 60), (20, 90, 120)])
def test_points_lie_on_the_grid_and_repeat_a_wider_bucket(daemon, rows, offset, step, width):
    ((_, values),) = ask(daemon, ACCURACY % "", START + offset, START + offset + 9 * step, step)
    grid = [offset + step * at for at in range(10)]
    assert values == {START + at: accuracy(rows, START + at // width * width, width, version="a") for at in grid}


def test_an_instant_query_gives_the_bucket_that_holds_its_time(daemon, rows):
    (found,) = daemon.get(API + "query", query=ACCURACY % "", time=START + 70).json()["data"]["result"]
    assert (found["value"][0], float(found["value"][1])) == (START + 70, accuracy(rows, START + 60, 60, version="a"))


def test_the_future_and_the_distant_past_have_no_points(daemon):
    ((_, values),) = ask(daemon, ACCURACY % "", START - 3000 * 24 * HOUR, START + 3000 * 24 * HOUR, "1d")
    assert 0 < len(values) <= 2
    assert ask(daemon, ACCURACY % "", START + 24 * HOUR, START + 48 * HOUR) == ask(daemon, ACCURACY % "", 0, 100) == []


def test_segments_appear_only_when_asked_for(daemon, rows, monkeypatch):
    monkeypatch.setattr(query_api, "TRACKS_PER_CURSOR", 1)
    found = {labels["value"]: values[START] for labels, values in ask(daemon, ACCURACY % ', segment="city"')}
    assert found == {city: accuracy(rows, START, 30 * MINUTE, version="a", city=city) for city in ("Faro", "Porto")}
    assert [labels.get("value") for labels, _ in ask(daemon, ACCURACY % ', value!="Faro"')] == [None, "Porto"]


def test_the_basis_splits_a_series_and_main_chooses_the_main_metric(daemon):
    ((_, whole),) = ask(daemon, ACCURACY % "")
    ((_, is_mature),) = ask(daemon, (ACCURACY % "").replace('"value"', '"mature"'))
    assert {labels["basis"]: values for labels, values in ask(daemon, ACCURACY % ', basis!=""')} == {
        "mature": {at: value for at, value in whole.items() if is_mature[at]},
        "provisional": {at: value for at, value in whole.items() if not is_mature[at]},
    }
    assert {(labels["metric"], labels["main"]) for labels, _ in ask(daemon, '{main="true"}')} == {("auc", "true")}


@pytest.mark.parametrize(
    ("matcher", "versions"),
    [
        (f"version={json.dumps(ODD)}", [ODD]),
        ('version=~`v1\\.0\\+"é"\\\\\n`', [ODD]),
        ("version=~'v1.*' # it's a \"comment\n", [ODD]),
        ('"version"!~"a|b"', [ODD]),
        ('version=~"v|.0"', []),
        ('version=~".*", version!="a", job=""', [ODD]),
        ('job="model-monitor"', []),
        ('__name__=~"other.*"', []),
    ],
)
def test_matchers_mean_what_they_do_in_prometheus(daemon, matcher, versions):
    assert [labels["version"] for labels, _ in ask(daemon, f'{{metric="auc", stat="value", {matcher}}}')] == versions


def test_a_pattern_that_would_backtrack_for_ever_is_answered(start_inside):
    daemon = start_inside({"models": {"a" * 60: MODEL}})
    assert ask(daemon, 'model_monitor_history{model=~"(a|a)*(a*)*b"}') == []


def test_what_grafanas_health_check_and_editor_ask(daemon):
    def data(route, **parameters):
        return daemon.get(API + route, **parameters).json()["data"]

    assert data("query", query="1+1", time=4) == {"resultType": "scalar", "result": [4, "2"]}
    assert data("label/__name__/values") == [*data("metadata")] == ["model_monitor_history"]
    assert data("label/version/values") == ["a", ODD]
    assert data("label/value/values", **{"match[]": '{segment="city"}'}) == ["Faro", "Porto"]
    assert data("label/job/values") == data("labels", **{"match[]": "up"}) == []
    assert {"model", "segment", "stat"} < set(data("labels"))
    selectors = [ACCURACY % "", ACCURACY % "", '{metric="auc", version="a", stat="low"}']
    listed = daemon.post(API + "series", data={"match[]": selectors}).json()["data"]
    assert listed == data("series", **{"match[]": selectors}) == [ask(daemon, each)[0][0] for each in selectors[1:]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"query": "max(model_monitor_history)"}, "only a plain selector"),
        ({"query": "model_monitor_history offset 1e30"}, "only a plain selector"),
        ({"query": "model_monitor_history[5m]"}, "only a plain selector"),
        ({"query": '{model="m" or model="n"}'}, "only a plain selector"),
        ({"query": 'model_monitor_history{model="m'}, "query: "),
        ({"query": "model_monitor_history{model=`"}, "query: "),
        ({"query": '{model=~"m)|(n"}'}, "query: model: Invalid regular expression"),
        ({"query": '{model=~"(a{1000}){1000}"}'}, "query: model: Invalid regular expression"),
        ({"query": "(" * 4000 + "1" + ")" * 4000}, "longer than 500"),
        ({"query": ACCURACY % (", a=''" * 2000)}, "longer than 10,000"),
        ({"query": ""}, "query: no expression"),
        ({"query": ["1", "2"]}, "more than once"),
        ({"query": "model_monitor_history", "step": 1}, "over 500,000 samples"),
        ({"step": 0.5}, "the maximum is 11,000"),
        *(({"step": step}, "step: ") for step in ("0", "-5", "soon", "inf", "1e30", "", "99999999999y")),
        *(({"start": start}, "start: ") for start in ("yesterday", "nan", "1e18", "")),
        ({"end": START - 1}, "before `start`"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_query_gets_prometheuss_error(daemon, change, words):
    sound = {"query": ACCURACY % "", "start": START, "end": START + 3 * HOUR, "step": 60}
    reply = daemon.post(API + "query_range", data=sound | change)
    assert (reply.status_code, reply.json()["status"], reply.json()["errorType"]) == (400, "error", "bad_data")
    assert words in reply.json()["error"]


def test_too_many_series_and_too_long_a_wait_are_errors(daemon, monkeypatch):
    monkeypatch.setattr(query_api, "MAX_SERIES", 7)
    assert "selects 8 series" in daemon.get(API + "query", query='{metric="auc"}').json()["error"]
    listed = daemon.get(API + "series", **{"match[]": '{metric="auc"}'}).json()
    assert (len(listed["data"]), len(listed["warnings"])) == (7, 1)
    assert daemon.post(API + "query", {"query": "1"}).status_code == 415
    monkeypatch.setattr(query_api, "TIMEOUT_SECONDS", 0)
    reply = daemon.get(API + "query", query=ACCURACY % "")
    assert (reply.status_code, reply.json()["errorType"]) == (503, "unavailable")
