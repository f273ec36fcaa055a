"""A report that cannot be built holds up no event, no alert and no other model."""

import pytest

from monitor.checks.isolation import CheckIsolation
from monitor.core.times import MINUTE, WallClock
from monitor.export.prometheus import report
from monitor.report import build
from monitor.runtime.daemon.snapshot import Snapshots
from tests.driver import Driver
from tests.running import LIMITS_ONLY, WATCHED, parse_series, positives, refresh
from tests.scenario.faults.inside import note, scored
from tests.services.waiting import wait_for

MODELS = {"bad": WATCHED | {"values": ["tip"]}, "good": WATCHED}


def predictions(daemon, model):
    versions = daemon.report()["models"][model]["versions"]
    return sum(each["total"]["predictions"] for each in versions.values())


def break_the_report_of_bad(patch):
    comparisons = build.Comparisons

    def failing(view, *others, **options):
        if view.settings.values:
            raise ZeroDivisionError
        return comparisons(view, *others, **options)

    patch.setattr(build, "Comparisons", failing)


def test_only_the_failing_model_is_stale_and_it_says_so(start_inside, start_webhook):
    webhook = start_webhook()
    daemon = start_inside({"models": MODELS, "notify": [{"webhook": webhook.url, "match": LIMITS_ONLY}]})
    daemon.predict(scored(["first"], model="bad"))
    wait_for(lambda: predictions(daemon, "bad") == 1, "the first report")
    with pytest.MonkeyPatch.context() as patch:
        break_the_report_of_bad(patch)
        daemon.predict(scored([2], model="good") + positives(0.1, model="bad"))
        wait_for(lambda: webhook.bodies, "the failing model's alert")
        assert note(daemon, "its figures are stale").startswith("bad: ")
        wait_for(lambda: predictions(daemon, "good") == 1, "the other model's report")
        assert (predictions(daemon, "bad"), daemon.report()["models"]["bad"]["failing_checks"]) == (1, ["report"])
        assert daemon.series("check_failures_total", model="bad", check="report")
        assert daemon.series("failed_commits_total") == [0]
    wait_for(lambda: predictions(daemon, "bad") == 41, "the report to recover")
    assert "stale" not in str(daemon.report()["notes"])


def test_the_daemon_starts_although_a_report_fails(start_inside, monkeypatch):
    break_the_report_of_bad(monkeypatch)
    daemon = start_inside({"models": MODELS})
    daemon.predict(scored([1], model="bad"))
    assert note(daemon, "its figures are missing").startswith("bad: ")
    assert (daemon.get("/").status_code, daemon.get("/", model="bad").status_code) == (200, 200)


def test_an_error_outside_the_models_leaves_the_last_report_and_says_so(start_inside, monkeypatch):
    daemon = start_inside({"models": MODELS})
    monkeypatch.setattr(build, "event_counts", lambda counts: 1 / 0)
    daemon.predict(scored([1], model="good"))
    note(daemon, "This report is stale")
    assert daemon.get("/-/ready").ok


def test_series_that_fail_cost_only_their_model_its_figures(start_inside, monkeypatch):
    check_blocks = report.check_blocks
    monkeypatch.setattr(report, "check_blocks", lambda *a: 1 / 0 if a[1]["model"] == "bad" else check_blocks(*a))
    daemon = start_inside({"models": MODELS})
    daemon.predict(scored([1], model="good") + scored([1], model="bad"))
    assert note(daemon, "the check 'series' is failing").startswith("bad: ")
    wait_for(lambda: daemon.series("predictions_total", model="good") == [1], "the other model's series")
    assert daemon.series("alerts_firing", model="bad") == [0]


def test_a_history_query_that_fails_costs_no_commit(start_inside, monkeypatch):
    daemon = start_inside({"models": MODELS})
    monkeypatch.setattr("monitor.report.history.QueryCursor", lambda engine, query: 1 / 0)
    assert daemon.get("/v1/history", model="good", metric="recall").status_code == 500
    assert (daemon.get("/-/ready").ok, daemon.series("failed_commits_total")) == (True, [0])


def test_a_stale_model_keeps_the_times_of_its_figures(tmp_path, monkeypatch):
    def clock_series():
        return parse_series(snapshots.latest.scrape().text().decode())["clock_timestamp_seconds"]

    with Driver(tmp_path, MODELS["bad"]) as driver:
        driver.feed([{"id": 1, "score": 0.9, "label": 1}])
        driver.engine.models["m"].isolation = CheckIsolation("m")
        snapshots = Snapshots(driver.engine, WallClock())
        before = clock_series()
        with monkeypatch.context() as patch:
            break_the_report_of_bad(patch)
            driver.advance(driver.now + MINUTE)
            refresh(snapshots)
            assert snapshots.latest.report["models"]["m"]["failing_checks"] == ["report"]
            assert clock_series() == before
        refresh(snapshots)
        assert clock_series() != before
