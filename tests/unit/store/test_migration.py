"""Format 1 stored each spelling of a value apart. The upgrade merges them."""

import json
import shutil

import pytest
import sqlalchemy as sql

from monitor.core.times import MINUTE, iso
from monitor.store.schema import ended_alerts
from tests.driver import START, Driver
from tests.scenario.faults.fixture import STATES
from tests.unit.store.killed_migration import kill_migrations

SETTINGS = {
    "task": "binary",
    "bucket": "10m",
    "windows": ["10m"],
    "baseline": "1h",
    "labels": {"mature_after": "0"},
    "segments": ["plan"],
    "features": {"member": "categorical"},
    "alerts": [{"metric": "recall", "above": 0.5, "segment": "plan"}],
}
STORED = STATES / "format_1_spellings"
"""Eight buckets of 200 true positives, with ids from `0-0` to `7-199`. In turn, their plans were `2.0`, `2`, `3.0` and
`007`, and `member` was `True`, `true`, `False` and `False`. The limit fires on each plan, and `3.0` is silenced."""


@pytest.mark.parametrize("killed", [False, True], ids=["at the first try", "after killed migrations"])
def test_the_spellings_of_a_value_go_on_as_one(tmp_path, killed):
    def plans():
        return {
            plan: each["total"]["confusion"]["counts"] for plan, each in driver.version()["segments"]["plan"].items()
        }

    state = shutil.copytree(STORED, tmp_path / "state")
    if killed:
        kill_migrations(state)
    with Driver(state, SETTINGS) as driver:
        assert plans() == {"2": [[0, 0], [0, 800]], "3": [[0, 0], [0, 400]], "007": [[0, 0], [0, 400]]}

        live = [{"id": at, "score": 0.9, "label": 1, "plan": 2 + at % 2, "member": at % 2 == 0} for at in range(400)]
        corrections = [{"id": f"0-{at}", "label": 0} for at in range(3)]
        driver.feed(live, corrections, at=START + 80 * MINUTE)
        driver.advance(START + 90 * MINUTE)
        driver.restart()
        assert plans() == {"2": [[0, 2], [0, 998]], "3": [[0, 1], [0, 599]], "007": [[0, 0], [0, 400]]}
        drift = driver.version()["drift"]["member"]
        shares = {each["name"]: (each["baseline"], each["share"]) for each in drift["bins"]}
        assert (shares, drift["unseen_rate"]) == ({"true": (0.5, 0.5), "false": (0.5, 0.5)}, 0)
        assert "differ only" not in str(driver.report()["notes"])
        alerts = {each["segment"]["plan"]: (each["ending"], each["silenced"]) for each in driver.report()["alerts"]}
        assert alerts == {"2": (None, False), "2.0": ("retired", False), "3": (None, True), "007": ("retired", False)}
        assert {each["started"] for each in driver.report()["alerts"]} == {iso(START + 10 * MINUTE)}


def test_ended_alerts_that_overlapped_become_one_incident(tmp_path):
    state = shutil.copytree(STORED, tmp_path / "state")
    spans = [("m", 5, 10), ("m", 0, 30), ("n", 1, 2), ("m", 30, 40), ("m", 41, 50)]
    database = sql.create_engine(f"sqlite:///{state / 'monitor.sqlite'}")
    with database.begin() as connection:
        for model, start, end in spans:
            alert = {"id": f"{model}{start}", "model": model, "subject": {"name": "MetricDrop"}, "summary": ""}
            alert |= {"severity": "critical", "started": START + start, "ended": START + end, "ending": "recovered"}
            connection.execute(ended_alerts.insert().values(body=json.dumps(alert).encode()))
    database.dispose()

    with Driver(state, SETTINGS) as driver:
        alerts = driver.report()["alerts"]
    ended = {alert["id"]: alert["incident"] for alert in alerts if alert["name"] == "MetricDrop"}
    assert ended == {"m0": "m0", "m5": "m0", "m30": "m0", "n1": "n1", "m41": "m41"}
    firing = [alert for alert in alerts if not alert["ended"]]
    assert {alert["incident"] for alert in firing} <= {alert["id"] for alert in firing} != set()
