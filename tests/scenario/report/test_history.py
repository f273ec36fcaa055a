"""Tests `GET /v1/history`: a metric in steps by the time of the prediction, against scikit-learn on the same rows."""

from datetime import datetime

import numpy as np
import pytest
from sklearn import metrics as sk

from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, floor, from_datetime, iso, now
from monitor.report import history
from tests.driver import START, Driver, version_of
from tests.scenario.report.samples import DRAW, TASKS, ask, binary, report_of, rows

SETTINGS = {"task": "binary", "segments": "city", "windows": ["1h"], "labels": {"mature_after": "30m"}}
BRIEF = {"task": "binary", "windows": ["1h"], "labels": {"wait": "1h", "grace": "0"}, "retention": "60d"}
END = START + 2 * HOUR


def traffic(size, start, end):
    rng = np.random.default_rng(0)
    others = {"version": rng.choice(["a", "b"], size), "city": rng.choice(["Faro", "a=b"], size)}
    return binary(size) | others | {"ts": rng.integers(start, end, size)}


def span(point):
    return tuple(from_datetime(datetime.fromisoformat(point[edge])) for edge in ("start", "end"))


def assert_equal_to_a_batch(points, columns, chosen=True, oracle=sk.brier_score_loss):
    assert points
    assert [point["start"] for point in points[1:]] == [point["end"] for point in points[:-1]]
    for point in points:
        start, end = span(point)
        mine = chosen & (columns["ts"] >= start) & (columns["ts"] < end)
        assert point["predictions"] == point["labelled"] == point["n"] == mine.sum()
        expected = pytest.approx(oracle(columns["label"][mine], columns["score"][mine])) if mine.any() else None
        assert point["value"] == expected


@pytest.fixture(scope="module")
def recent(tmp_path_factory):
    columns = traffic(3000, START, END)
    with Driver(tmp_path_factory.mktemp("recent"), SETTINGS) as driver:
        driver.feed(rows(columns), at=END - 1)
        driver.advance(END)
        yield driver, columns


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Minutes are kept for 14 hours, hours for 30 days, and days for 60."""
    columns = traffic(3000, START - 80 * DAY, START)
    columns["ts"][:1000] = np.linspace(START - DAY, START - 1, 1000)
    with Driver(tmp_path_factory.mktemp("old"), BRIEF) as driver:
        driver.feed(rows(columns, version="a"), at=START - 1)
        driver.advance(START)
        yield driver, columns


@pytest.mark.parametrize("city", [None, "Faro", "a=b"])
def test_points_equal_a_batch_over_the_same_rows(recent, city):
    driver, columns = recent
    found = ask(driver, "auc", start=START - 25 * MINUTE, step=25 * MINUTE, segment=city and f"city={city}")
    assert list(found) == ["a", "b"]
    for version, points in found.items():
        chosen = (columns["version"] == version) & (city is None or columns["city"] == city)
        assert_equal_to_a_batch(points, columns, chosen, sk.roc_auc_score)
        assert all(point["low"] < point["value"] < point["high"] for point in points[1:])
        assert [point["mature"] for point in points] == [True] * 4 + [False] * 2
        assert span(points[-1]) == (START + 100 * MINUTE, END)


def test_by_default_the_longest_window_in_buckets(recent):
    driver, columns = recent
    ((version, points),) = ask(driver, "brier", version="b").items()
    assert (version, len(points), span(points[0])) == ("b", 60, (END - HOUR, END - 59 * MINUTE))
    assert_equal_to_a_batch(points, columns, columns["version"] == "b")


def test_times_and_steps_grow_to_whole_buckets(recent):
    points = ask(recent[0], start=START + SECOND, end=START + 3 * MINUTE + SECOND, step=61 * SECOND)["a"]
    assert [*map(span, points)] == [(START, START + 2 * MINUTE), (START + 2 * MINUTE, START + 4 * MINUTE)]


@pytest.mark.parametrize("task", TASKS)
def test_every_metric_of_every_task_equals_the_reports(tmp_path, task):
    events = rows(DRAW[task](100))
    expected = version_of(report_of(TASKS[task], events))["total"]["metrics"]
    with Driver(tmp_path, TASKS[task]) as driver:
        driver.feed(events)
        for name, figure in expected.items():
            before, point = ask(driver, name, start=START - MINUTE, end=START + MINUTE)["default"]
            assert (before["value"], point["value"]) == (None, pytest.approx(figure["value"]))


def test_late_labels_and_corrections_revise_the_point_of_their_prediction(tmp_path):
    def first():
        point = ask(driver, start=START, step=HOUR)["default"][0]
        return point["predictions"], point["labelled"], point["value"]

    with Driver(tmp_path, SETTINGS) as driver:
        driver.feed(rows({"score": [0.9, 0.9]}), at=START + SECOND)
        assert first() == (2, 0, None)
        driver.feed(outcomes=rows({"label": [1, 0]}), at=START + 3 * HOUR)
        assert first() == (2, 2, 0.5)
        driver.feed(outcomes=[{"id": 1, "label": 1}], at=START + 2 * DAY)
        driver.restart()
        assert first() == (2, 2, 1)


def test_an_absent_label_is_negative_only_in_mature_time(tmp_path):
    with Driver(tmp_path, SETTINGS | {"labels": {"absent": "negative", "wait": "1h"}}) as driver:
        driver.feed(rows({"score": [0.9, 0.9], "label": [1, None]}))
        driver.feed(rows({"score": [0.9, 0.9], "label": [1, None]}, "young"), at=START + HOUR)
        driver.advance(START + 90 * MINUTE)
        points = ask(driver, start=START, step=30 * MINUTE)["default"]
        assert [(point["mature"], point["value"]) for point in points] == [(True, 0.5), *[(False, None)] * 2]
        assert [point["labelled"] for point in points] == [2, 0, 1]
        assert ask(driver, start=START, step=DAY)["default"][0]["labelled"] == 3


@pytest.mark.parametrize(("age", "step"), [(5 * HOUR, 7 * MINUTE), (3 * DAY, HOUR), (45 * DAY, DAY)])
def test_older_time_has_coarser_steps(old, age, step):
    driver, columns = old
    points = ask(driver, "brier", start=START - age + 5 * MINUTE, step=7 * MINUTE)["a"]
    start, end = span(points[0])
    assert end - start == step
    assert start <= START - age + 5 * MINUTE < end
    assert_equal_to_a_batch(points, columns)


@pytest.mark.parametrize("step", [None, 7 * DAY, 365 * DAY])
def test_what_is_no_longer_kept_is_left_out_and_nothing_else(old, step):
    driver, columns = old
    points = ask(driver, "brier", start=0, step=step)["a"]
    assert (span(points[0])[0], span(points[-1])[1]) == (START - 60 * DAY, START)
    assert_equal_to_a_batch(points, columns)
    assert not any(ask(driver, start=START - 80 * DAY, end=START - 61 * DAY, step=step).values())


@pytest.mark.parametrize("step", [7 * MINUTE, 101 * MINUTE, 499 * MINUTE, 365 * DAY])
def test_a_round_step_may_reach_back_into_coarser_time(old, step):
    driver, columns = old
    points = ask(driver, "brier", end=START - 13 * HOUR, step=step)["a"]
    assert span(points[0])[0] <= START - 14 * HOUR
    assert_equal_to_a_batch(points, columns)


@pytest.mark.parametrize("query", [{}, {"start": START - DAY}, {"start": 0, "end": START}, {"step": HOUR}], ids=str)
def test_no_data_yet(tmp_path, query):
    with Driver(tmp_path, SETTINGS) as driver:
        assert ask(driver, **query) == {}
        driver.advance(START)
        assert ask(driver, **query) == {}


def test_too_many_points_are_refused(recent):
    assert len(ask(recent[0], start=END - 2000 * MINUTE, step=MINUTE)["a"]) == 2000
    with pytest.raises(UserError, match="Steps of 1m make 2,001 points"):
        ask(recent[0], start=END - 2001 * MINUTE, step=MINUTE)


WRONG = [
    ({"model": None}, "model: missing; the models are m"),
    ({"model": "x"}, "model: 'x' is not configured; the models are m"),
    ({"metric": None}, "metric: missing; m has accuracy"),
    ({"metric": "rmse"}, "metric: m has no metric 'rmse'; it has accuracy"),
    ({"from": "now-1h"}, "from: 'now-1h' is not a time like 2026-03-01T12:00:00Z"),
    ({"from": "NaN"}, "from: 'NaN' is not a time"),
    ({"to": "9999-01-01"}, "to: 9999-01-01 00:00:00 is not between"),
    ({"from": "2026-03-02", "to": "2026-03-01"}, "`from` must be before `to`"),
    ({"step": "60"}, "step: '60' is not a duration"),
    ({"step": "0s"}, "step: 0s is too short"),
    ({"step": "9" * 400 + "d"}, "step: "),
    ({"from": iso(now() - 3 * DAY), "step": "1m"}, "Ask for a longer `step`"),
    ({"version": "c"}, "version: m has no version 'c'; it has a, b"),
    ({"segment": "city"}, "segment: write field=value; the fields are city"),
    ({"segment": "shop=1"}, "segment: write field=value; the fields are city"),
    ({"segment": "city=Oslo"}, "segment: no prediction of m has had the city 'Oslo'"),
    ({"verison": "a"}, "'verison' is not a parameter. The parameters are model, metric, from, to, step, version"),
]


def test_over_http(start_daemon):
    def get(**parameters):
        return daemon.get("/v1/history", **{"model": "m", "metric": "brier"} | parameters)

    daemon = start_daemon({"models": {"m": SETTINGS}})
    assert get().json()["versions"] == {}
    end = floor(now(), MINUTE)
    start = end - (2 * history.STEP_BATCH_SIZE + 7) * MINUTE
    columns = traffic(1500, start, end)
    daemon.post("/v1/predictions", rows({name: column for name, column in columns.items() if name != "label"}))
    asked = {"from": iso(start), "to": end // SECOND, "step": "1m", "version": "a", "segment": "city=a=b"}
    assert {point["value"] for point in get(**asked).json()["versions"]["a"]} == {None}

    daemon.post("/v1/outcomes", rows({"label": columns["label"]}))
    answer = get(**asked).json()
    assert [answer[key] for key in ("model", "metric", "segment", "step_seconds")] == ["m", "brier", "city=a=b", 60]
    ((version, points),) = answer["versions"].items()
    assert (version, span(points[0])[0], span(points[-1])[1]) == ("a", start, end)
    assert_equal_to_a_batch(points, columns, (columns["version"] == "a") & (columns["city"] == "a=b"))

    for parameters, words in WRONG:
        refused = get(**parameters)
        assert refused.status_code == 400, parameters
        assert words in refused.json()["detail"]
    for edge in ("1900-01-01", "8999-12-31"):
        assert [get(**{name: edge}).status_code for name in ("from", "to")] == [200, 200]
    assert daemon.get("/-/ready").status_code == 200
