"""An idle model costs nothing between its checks, and yet reads exactly as if every step had run all of it."""

import gzip
from collections import Counter

import msgspec
import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, WallClock
from monitor.engine.pipeline import ModelPipeline
from monitor.export.prometheus.series import expose
from monitor.report import summary_cache
from monitor.runtime.daemon import parts, snapshot
from monitor.runtime.daemon.snapshot import Snapshots
from tests.driver import START, Driver
from tests.running import parse_series, refresh
from tests.series import report_series

LABELS = {"wait": "20m", "grace": "7m"}
SHORT = {"windows": ["5m", "30m"], "baseline": "14m", "labels": LABELS, "features": {"x": "numeric"}}
MODELS = {
    "often": SHORT | {"task": "regression", "segments": ["shop"], "expect_every": "10m"},
    "seldom": SHORT | {"task": "regression", "check_every": "15m", "expect_every": "10m"},
    "wide": {"task": "regression", "bucket": "10m", "windows": ["20m"], "labels": LABELS, "expect_every": "1h"},
    "never": {"task": "regression", "expect_every": "7m"},
}
FLEET = {"models": {f"m{number}": {"task": "regression"} for number in range(5)}}


def rows(model, random, count, **fields):
    def row(x):
        numbers = {"x": x, "prediction": x, "label": x + random.normal()}
        return {"model": model, "id": int(random.integers(2**60)), "shop": "ab"[int(x > 0)], **numbers, **fields}

    return [row(x) for x in random.normal(size=count).tolist()]


def step(driver, at, predictions=(), outcomes=()):
    """Takes a step as the daemon does, whose commit leaves out the resting models."""
    driver.feed(predictions, outcomes, at, commit=False)
    driver.engine.save(resting_too=False)
    driver.database.commit()


def refreshed(snapshots):
    refresh(snapshots)
    while snapshots.is_behind:
        refresh(snapshots, changed=False)
    return snapshots.latest


def assert_as_from_scratch(taken, driver):
    report, views = driver.report(), {name: model.view() for name, model in driver.engine.models.items()}
    assert taken.report == report
    assert taken.report_json == msgspec.json.encode(report)
    fresh = expose(report_series(report, views, driver.engine.firing))
    assert sorted(taken.scrape().text().splitlines()) == sorted(fresh.splitlines())


@pytest.fixture(autouse=True)
def every_change_gets_a_snapshot(monkeypatch):
    monkeypatch.setattr(snapshot, "BURST_SECONDS", 1e9)


@pytest.fixture
def clocks_always_move(monkeypatch):
    monkeypatch.setattr(snapshot, "IDLE_SECONDS", 0)


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each kind of work."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: counts.update([name]) or original(*given, **named))

    for name in ("_run", "check", "save"):
        count(ModelPipeline, name)
    for name in ("build_section", "state_series", "figure_series"):
        count(parts, name)
    count(summary_cache, "Summaries")
    return counts


def traffic(random):
    """Yields the steps of 16 minutes of traffic, and then of a silence in which all windows empty and ids expire."""
    now = START
    while now < START + 80 * MINUTE:
        now += int(random.choice([7 * SECOND, 23 * SECOND, MINUTE - now % MINUTE, 4 * MINUTE]))
        predictions, outcomes = [], []
        for model in ("often", "seldom", "wide") if now < START + 16 * MINUTE else ():
            if random.random() < 0.6:
                predictions += rows(model, random, 40, ts=now + int(random.integers(-MINUTE, MINUTE)))
                outcomes.append({"model": model, "id": f"unknown {now}", "label": 1})
        yield now, predictions, outcomes


@pytest.mark.usefixtures("clocks_always_move")
def test_reports_series_and_alerts_equal_those_of_an_engine_that_never_rests(tmp_path):
    settings, rested, seen = {"models": MODELS}, 0, set()
    with Driver(tmp_path / "a", settings, {"hook": {}}) as idle, Driver(tmp_path / "b", settings, {"hook": {}}) as busy:
        for model in busy.engine.models.values():
            model.rest = lambda times: False
        snapshots = Snapshots(idle.engine, WallClock())
        for now, predictions, outcomes in traffic(np.random.default_rng(0)):
            step(idle, now, predictions, outcomes)
            step(busy, now, predictions, outcomes)
            assert_as_from_scratch(refreshed(snapshots), busy)
            assert idle.notifications == busy.notifications
            rested += sum(model.is_resting for model in idle.engine.models.values())
            seen.add(snapshots.latest.report["models"]["often"]["baseline"]["outcomes"]["state"])
        report = snapshots.latest.report
    assert rested > 50
    assert "complete" in seen
    assert {alert["model"] for alert in report["alerts"] if alert["name"] == "NoPredictions"} == MODELS.keys()
    often = report["models"]["often"]
    assert (often["stored_ids"], often["versions"]["default"]["windows"]["30m"]["predictions"]) == (0, 0)
    assert often["unmatched_outcomes"] > 0


@pytest.mark.usefixtures("clocks_always_move")
def test_a_nowcast_follows_the_clock_of_an_idle_model(tmp_path):
    random = np.random.default_rng(0)
    settings = {"task": "binary", "bucket": "1h", "windows": ["24h"], "labels": {"wait": "7d", "absent": "negative"}}
    with Driver(tmp_path, settings | {"checks": {"disable": ["MetricDrop", "MetricDecay", "EarlyDrop"]}}) as driver:
        for day in range(30):
            predictions = [{"id": f"{day} {at}", "score": score} for at, score in enumerate(random.random(100))]
            earlier = [(day - age, at) for age in range(1, min(day, 6) + 1) for at in range(age, 100, 15)]
            step(driver, START + day * DAY, predictions, [{"id": f"{of} {at}", "label": 1} for of, at in earlier])
        snapshots, nowcasts = Snapshots(driver.engine, WallClock()), []
        for wait in (5 * HOUR + SECOND, 20 * SECOND, 39 * SECOND, SECOND):
            step(driver, driver.now + wait)
            assert_as_from_scratch(refreshed(snapshots), driver)
            assert snapshots.latest.report["models"]["m"]["versions"]["default"]["estimated"]["24h"]
            nowcasts.append(snapshots.latest.report["models"]["m"]["versions"]["default"]["nowcast"])
    assert nowcasts[0] == nowcasts[2] != nowcasts[3]


def test_a_crash_after_any_step_repeats_no_alert_and_loses_no_expiry(tmp_path):
    settings = {"models": {name: MODELS[name] for name in ("seldom", "never")}}
    random, matches, is_behind = np.random.default_rng(0), {"hook": {}}, False
    with Driver(tmp_path / "a", settings, matches) as crashing, Driver(tmp_path / "b", settings, matches) as steady:
        events = rows("seldom", random, 50)
        for now in range(START, START + 35 * MINUTE, 47 * SECOND):
            for driver in (crashing, steady):
                step(driver, now, events if now == START else ())
            crashing.restart()
            stored = crashing.engine.models["seldom"].clock.time
            step(crashing, now)
            assert now - stored < MINUTE
            assert crashing.engine.models["seldom"].join_stats == steady.engine.models["seldom"].join_stats
            is_behind |= stored < now
        assert is_behind
        for driver in (crashing, steady):
            assert [(each.alerts[0].model, each.status) for each in driver.notifications] == [
                ("never", "firing"),
                ("seldom", "firing"),
            ]


@pytest.fixture
def fleet(tmp_path):
    """Five models whose only rows are in the middle of every window, and their snapshots."""
    random = np.random.default_rng(0)
    with Driver(tmp_path, FLEET) as driver:
        step(driver, START + SECOND, [row for name in FLEET["models"] for row in rows(name, random, 120)])
        step(driver, START + 3 * MINUTE + SECOND)
        yield driver, Snapshots(driver.engine, WallClock())


def test_one_event_runs_saves_reports_and_renders_only_its_own_model(fleet, calls, monkeypatch):
    monkeypatch.setattr(snapshot, "IDLE_SECONDS", 1e9)
    driver, snapshots = fleet
    step(driver, driver.now + SECOND, rows("m2", np.random.default_rng(1), 1))
    assert refreshed(snapshots).report["models"]["m2"]["stored_ids"] == 121
    del calls["Summaries"]
    assert calls == dict.fromkeys(["_run", "save", "build_section", "state_series", "figure_series"], 1)


@pytest.mark.usefixtures("clocks_always_move")
def test_a_check_that_finds_the_same_cells_summarises_and_renders_nothing(fleet, calls):
    driver, snapshots = fleet
    figures = snapshots.latest.figures
    step(driver, driver.now + MINUTE)
    assert refreshed(snapshots).figures is figures
    assert (calls["check"], calls["Summaries"], calls["figure_series"]) == (5, 0, 0)


def test_the_models_that_time_has_changed_are_built_a_few_at_a_time(fleet, calls, monkeypatch):
    driver, snapshots = fleet
    monkeypatch.setattr(snapshot, "monotonic", lambda: calls["build_section"] * snapshot.SLICE_SECONDS * 0.6)
    monkeypatch.setattr(snapshots, "_taken_at", 0)
    step(driver, driver.now + MINUTE)
    refresh(snapshots)
    assert (calls["build_section"], snapshots.is_behind) == (2, True)
    assert_as_from_scratch(refreshed(snapshots), driver)


def test_each_family_is_in_one_place_and_the_compressed_scrape_is_the_same_text(fleet):
    scrape = fleet[1].latest.scrape()
    for tail in (b"first 1.0\n", b"second 2.0\n"):
        assert gzip.decompress((scrape + tail).gzipped()) == scrape.text() + tail
    lines = scrape.text().decode().splitlines()
    family, headers = None, []
    for line in lines:
        if line.startswith("# TYPE"):
            headers.append(family := line.split()[2])
        elif not line.startswith("#"):
            assert line.split("{")[0] == family
    assert len(headers) == len(set(headers))
    assert len(parse_series("\n".join(lines))["rmse"]) == 5 * 8
