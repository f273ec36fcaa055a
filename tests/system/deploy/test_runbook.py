"""Whatever can wake someone has a test, and an entry in the runbook that the alert points to."""

import re

import yaml

from monitor.alerting.receivers.grafana import GRAFANA
from monitor.api import kserve
from monitor.config.match import ALERT_NAMES
from monitor.core.times import WallClock
from monitor.export.prometheus import report
from monitor.export.prometheus.series import Family, Series, expose
from monitor.runtime.cluster import worker
from monitor.runtime.daemon import health
from tests.running import parse_series
from tests.services.packages import ROOT


def read(folder):
    return [yaml.safe_load(path.read_text()) for path in (ROOT / "deploy/prometheus" / folder).glob("*.yml")]


WITH_RECORDS = [rule for file in read("rules") for group in file["groups"] for rule in group["rules"]]
RULES = {rule["alert"]: rule for rule in WITH_RECORDS if "alert" in rule}


def test_the_runbook_has_an_entry_for_each_rule_and_alert_and_no_other():
    entries = re.findall(r"^### (.*)\n\n\w", (ROOT / "docs/runbook.md").read_text().replace("`", ""), re.MULTILINE)
    assert sorted(entries) == sorted([*RULES, *ALERT_NAMES])


def test_each_rule_points_to_its_entry():
    anchors = {name: name.lower() for name in RULES} | {"ModelAlert": "{{ $labels.alert | toLower }}"}
    assert {name: rule["annotations"]["runbook"] for name, rule in RULES.items()} == {
        name: f"docs/runbook.md#{anchor}" for name, anchor in anchors.items()
    }


def test_each_rule_is_seen_both_to_fire_and_to_keep_quiet():
    cases = [case for file in read("tests") for test in file["tests"] for case in test["alert_rule_test"]]
    seen = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert seen == {(name, fires) for name in RULES for fires in (True, False)}


def test_alertmanager_names_no_alert_that_does_not_exist():
    patterns = re.findall(r'alertname =~? "(.*?)"', (ROOT / "deploy/alertmanager/alertmanager.yml").read_text())
    assert set() < {name for pattern in patterns for name in pattern.split("|")} <= {*RULES, *ALERT_NAMES}


def test_the_rules_read_only_series_that_the_daemon_has():
    families = [
        each
        for module in (health, report, worker, kserve)
        for each in vars(module).values()
        if isinstance(each, Family)
    ]
    exposition = expose(Series(family, {}, 1) for family in families) + health.Health(WallClock()).expose(None, [])
    used = {name for rule in WITH_RECORDS for name in re.findall(r"model_monitor_(\w+)", rule["expr"])}
    assert set() < used <= parse_series(exposition.decode()).keys()
    assert f'receiver="{GRAFANA}"' in RULES["MonitorCannotAnnotate"]["expr"]
