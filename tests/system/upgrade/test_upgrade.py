"""States that the first release wrote, in format 1, go on under this one as they would have under that release."""

import json
from pathlib import Path

import pytest
import sqlalchemy as sql

import monitor
from tests.driver import alike
from tests.system.upgrade.deployment import KINDS, STATES, Deployment
from tests.unit.store.killed_migration import kill_migrations


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_state_survives_killed_migrations_and_goes_on_whole(kind, tmp_path, kafka, postgres):
    expected = json.loads((STATES / kind / "expected.json").read_text())
    with Deployment(kind, Path(monitor.__file__).parents[1], tmp_path, kafka, postgres) as deployment:
        deployment.restore()
        with deployment.connect() as connection:
            assert connection.scalar(sql.text("SELECT version_num FROM alembic_version")) == "1"
            filled = ["journal", "buckets", "changes", "offsets", "outbox", "ended_alerts"]
            # The cluster's one reject is still in a shard's output.
            filled += ["shards", "digests"] if kind == "cluster" else ["rejects"]
            for table in filled:
                assert connection.scalar(sql.text(f"SELECT count(*) FROM {table}")), table

        kill_migrations(deployment.state)
        seen = json.loads(json.dumps(deployment.resume()))

    for stage, figures in expected.items():
        for name, value in figures.items():
            assert (stage, name, seen[stage][name]) == (stage, name, alike(value))


@pytest.mark.parametrize("kind", KINDS)
def test_the_recorded_figures_cover_all_that_a_state_holds(kind):
    opened, joined, recovered = json.loads((STATES / kind / "expected.json").read_text()).values()
    assert opened["join"]["waiting_outcomes"] > joined["join"]["waiting_outcomes"] > 0
    assert (joined["events"]["duplicate"], recovered["events"]["rejected"]) == (1, 1)
    assert {part["state"] for part in opened["baseline"].values()} == {"complete"}
    assert {ended is None for _, _, _, ended, _ in opened["alerts"]} == {True, False}
    assert all(opened[name] for name in ("silences", "rejects", "annotations", "firing in alertmanager"))
    assert all(None not in points for points in opened["history"].values())
    assert recovered["experiment"]["n"] > opened["experiment"]["n"] > 0
    assert [status for status, _ in recovered["notified"]] == ["resolved"]
    assert [status for status, _ in recovered["was down"]] == ["firing", "resolved"]
