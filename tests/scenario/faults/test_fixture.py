"""The committed state of each format is opened whole, and carried on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from monitor.checks.findings import Suspect
from monitor.store import migrations
from tests.driver import Driver, alike
from tests.scenario.checks.serving import flip
from tests.scenario.faults.fixture import RECEIVERS, SIZE, STATES, held, serve

FORMATS = sorted(path.stem for path in Path(migrations.__file__).parent.glob("versions/format_*.py"))


def flawless(columns):
    """Labels that leave no doubt, under scores as they were."""
    columns["x"] *= 100


@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_state_holds_all_that_it_did_and_goes_on(name, tmp_path):
    expected = json.loads((STATES / name / "expected.json").read_text())
    before = expected["held"]
    with Driver(shutil.copytree(STATES / name, tmp_path / "state"), expected["settings"], RECEIVERS) as driver:
        driver.now = expected["now"]
        assert held(driver) == alike(before)
        assert {part["state"] for part in before["baseline"].values()} == {"complete"}
        assert all(alert["incident"] for alert in driver.report()["alerts"])
        history = driver.report()["notifications"]
        assert [sent["status"] for sent in history] == ([] if name == "format_1" else ["firing"])
        assert "MetricDrop" in [alert for _, alert, _ in before["firing"]]

        late = [{"id": "early", "version": "v2", "score": 0.9}, {"id": "unlabelled", "version": "v2", "score": 0.9}]
        assert driver.feed(late, [{"id": "unlabelled", "label": 1}]) == {"accepted": 2, "duplicate": 1}
        after = held(driver)
        gained = np.subtract(after["versions"]["v2"]["confusion"], before["versions"]["v2"]["confusion"])
        assert (gained.tolist(), after["join"]["waiting_outcomes"]) == ([[0, 1], [0, 1]], 0)

        serve(driver, np.random.default_rng(1), flip(0.5))
        after = held(driver)
        assert all(alert in after["firing"] for alert in before["firing"])
        assert driver.notifications == []
        assert after["experiment"]["n"] == before["experiment"]["n"] + SIZE // 2 + 2

        for step in range(24):
            serve(driver, np.random.default_rng(2 + step), flawless)
        assert [sent.is_firing for sent in driver.notifications] == [False]
        *earlier, last = driver.report()["notifications"]
        assert (earlier, last["status"], last["incident"]) == (history, "resolved", driver.notifications[0].incident)


def test_an_upgrade_does_not_announce_the_cause_of_a_firing_incident_again(tmp_path):
    expected = json.loads((STATES / "format_1" / "expected.json").read_text())
    state = shutil.copytree(STATES / "format_1", tmp_path / "state")
    with Driver(state, expected["settings"], RECEIVERS) as driver:
        driver.now = expected["now"]
        (model,) = driver.engine.models.values()
        assert "MetricDrop" in [key.name for key in model.alerts.firing_alerts]
        model.alerts.revise(lambda alert: replace(alert, causes=(Suspect("country", "BR"),)))
        assert model.alerts.notify(driver.now).notifications == []
