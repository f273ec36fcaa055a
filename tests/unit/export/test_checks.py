"""Tests baselines, estimates and drift in Prometheus and in the terminal."""

import subprocess

import pytest

from monitor.core.times import MINUTE
from monitor.export.prometheus.series import expose
from monitor.export.prometheus.sizing import expected_series
from tests.driver import printed
from tests.running import parse_series
from tests.scenario.checks.serving import Served
from tests.series import report_series

ODD = '"\\\n{é} [red]'


@pytest.fixture(scope="module")
def drifted(tmp_path_factory):
    def change(columns):
        columns["device"][::3] = ODD

    with Served(tmp_path_factory.mktemp("state"), segments=[]) as model:
        model.learn()
        model.serve(10 * MINUTE, change)
        report = model.report()
        yield model, report, expose(report_series(report, {"m": model.engine.models["m"].view()}, model.engine.alerts))


def test_the_series_say_what_the_report_says(drifted):
    _, report, scrape = drifted
    version, parsed = report["models"]["m"]["versions"]["default"], parse_series(scrape.decode())

    def value(name, **wanted):
        (found,) = (value for labels, value in parsed[name] if wanted.items() <= labels.items())
        return found

    assert value("auc", basis="estimated", window="30m") == version["estimated"]["30m"]["metrics"]["auc"]["value"]
    assert value("baseline", metric="recall", window="10m") == version["watched"]["10m"]["recall"]["baseline"]
    assert value("detectable_drop", metric="auc", window="30m") == version["watched"]["30m"]["auc"]["detectable_drop"]
    assert value("drift_distance", feature="device") > value("drift_limit", feature="device")
    assert value("drift_psi", of="label") == version["label_drift"]["psi"]
    assert value("drift_share", range=ODD, period="now") == value("drift_unseen_rate", feature="device") == 1 / 3
    assert value("alert_active", alert="FeatureDrift", feature="device") == value("baseline_progress", of="inputs") == 1


def test_promtool_finds_no_fault_and_check_expects_enough_series(drifted, promtool):
    model, _, scrape = drifted
    linted = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, b"")
    ((_, exported),) = parse_series(scrape.decode())["series_exported"]
    own, _ = expected_series(model.engine.models["m"].settings)
    assert 0.9 * own <= exported <= own


def test_the_terminal_leads_with_what_has_drifted(drifted):
    lines = printed(drifted[1]).splitlines()
    first = lines[next(at for at, line in enumerate(lines) if line.startswith("drift")) + 2].split()
    assert (first[0], first[-2:]) == ("device", ["33.3%", "drifted"])
