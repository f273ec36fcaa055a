"""Tests that a check which raises an error is isolated in the daemon, and stops any other run."""

import sqlite3

import pytest

from monitor.baseline.placement import Baselines
from monitor.checks.coverage import CoverageCheck
from monitor.checks.drift import InputDriftCheck, LabelDriftCheck
from monitor.checks.drops import DropCheck, EstimatedDropCheck
from monitor.checks.isolation import CheckIsolation
from monitor.experiments.allocation import Allocation
from tests.driver import version_of
from tests.running import LIMITS_ONLY, WATCHED, positives, send_until
from tests.scenario.checks.serving import Served
from tests.scenario.faults.inside import note
from tests.services.waiting import wait_for


def broken(*_):
    raise ZeroDivisionError


def test_events_and_the_other_checks_go_on(start_inside, start_webhook, caplog):
    """Each broken method is called by the checks, and again for the report."""
    webhook = start_webhook()
    settings = {"models": {"m": WATCHED}, "notify": [{"webhook": webhook.url, "match": LIMITS_ONLY}]}
    settings["experiments"] = {"e": {"model": "m", "control": "default", "metrics": ["recall"]}}
    with pytest.MonkeyPatch.context() as patch:
        for check in (CoverageCheck, DropCheck, EstimatedDropCheck, InputDriftCheck, LabelDriftCheck):
            patch.setattr(check, "source", broken)
        patch.setattr(Baselines, "label_estimator", broken)
        patch.setattr(Allocation, "strata", broken)
        daemon = start_inside(settings)
        send_until(daemon.predict, 0.1, lambda: webhook.bodies, "the fixed limit's alert")
        assert "(ZeroDivisionError)" in note(daemon, "m: the check 'drift' is failing")
        failing = daemon.report()["models"]["m"]["failing_checks"]
        assert {"coverage", "drift", "drops", "estimated drops", "experiment e", "label drift"} < {*failing}
        assert daemon.post("/-/reload").ok
        wait_for(lambda: daemon.series("check_failures_total", model="m", check="drift")[0] > 2, "more failures")
        send_until(daemon.predict, 0.9, lambda: "resolved" in webhook.statuses, "the alert's end")
        wait_for(lambda: "Check failing" in daemon.get("/").text, "the page to say so")
    wait_for(lambda: not daemon.report()["models"]["m"]["failing_checks"], "the checks to work again")
    report = daemon.report()
    assert version_of(report)["total"]["labelled"] == report["events"]["read"]
    assert "e" in report["experiments"]
    assert daemon.series("failed_commits_total") == [0]
    assert caplog.text.count("The check 'drift' of m failed") == 1


def test_the_alert_of_a_failing_check_neither_ends_nor_repeats(start_inside, start_webhook):
    webhook = start_webhook()
    daemon = start_inside({"models": {"m": WATCHED}, "notify": [{"webhook": webhook.url, "match": LIMITS_ONLY}]})
    send_until(daemon.predict, 0.1, lambda: webhook.bodies, "the alert")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("monitor.checks.thresholds.ThresholdCheck.evaluate", broken)
        send_until(daemon.predict, 0.9, lambda: sum(daemon.series("check_failures_total")) > 10, "ten checks")
        assert daemon.series("alert_active", alert="MetricThreshold") == [1]
    wait_for(lambda: (daemon.predict(positives(0.9)), "resolved" in webhook.statuses)[1], "its end")
    assert webhook.statuses == ["firing", "resolved"]


def test_outside_the_daemon_it_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("monitor.checks.thresholds.ThresholdCheck.evaluate", broken)
    with Served(tmp_path) as served, pytest.raises(ZeroDivisionError):
        served.learn()


def test_an_error_of_the_database_is_not_passed_over():
    with pytest.raises(sqlite3.OperationalError):
        CheckIsolation("m").run("drift", lambda: sqlite3.connect(":memory:").execute("SELECT * FROM buckets"))
