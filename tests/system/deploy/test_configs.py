"""Each configuration in `deploy/` passes the checker of the program that reads it."""

import pytest

from tests.running import command
from tests.services.packages import ROOT
from tests.system.deploy.tools import check


def test_prometheus_accepts_its_configuration_and_finds_the_rules(promtool):
    output = check(promtool, "check", "config", "deploy/prometheus/prometheus.yml")
    assert "rules/models.yml" in output
    assert "rules/monitor.yml" in output


@pytest.mark.parametrize("rules", ["models", "monitor", "cluster"])
def test_the_rules_fire_when_they_should(promtool, rules):
    check(promtool, "test", "rules", f"deploy/prometheus/tests/{rules}.yml")


def test_alertmanager_accepts_its_configuration(amtool):
    check(amtool, "check-config", "deploy/alertmanager/alertmanager.yml")


def test_the_daemon_accepts_its_configuration():
    done = command("check", ROOT / "deploy/monitor.yml")
    assert done.returncode == 0, done.stderr
