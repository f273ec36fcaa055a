"""Tests what `forget` does to alerts, baselines and all else that a model has learned from the removed predictions."""

import msgspec
import numpy as np
import pytest
import sqlalchemy as sql

from monitor.baseline.variation import VariationState
from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.engine import commands
from monitor.engine.forget.request import ForgetRequest
from monitor.join.scope import Scope
from monitor.store import schema
from monitor.store.logs import add_to_outbox
from tests.driver import MODEL, START, Driver
from tests.scenario.checks.serving import Served, flip
from tests.scenario.forget.batches import LABELS, carry_out, forget, hours, steady

PLAIN = {"task": "binary", "labels": LABELS, "windows": ["1h"], "check_every": "1h"}


def exclusions(model):
    periods = model.engine.models[MODEL].aggregator.baselines.state.periods
    return [exclusion for period in periods.values() for exclusion in period.excluded]


def test_an_alert_on_a_bad_batch_ends_as_forgotten_and_stays_away(tmp_path):
    with Served.learned(tmp_path) as model:
        start = model.now
        model.serve(20 * MINUTE, flip(0.4))
        assert "MetricDrop" in model.names(firing=True)
        assert exclusions(model)
        request = ForgetRequest(MODEL, Scope(start, model.now))
        planned = carry_out(model, request, confirm=False).alerts
        assert {alert.id for alert in planned} == {alert["id"] for alert in model.alerts(firing=True)}

        carry_out(model, request)
        model.restart()
        model.serve(40 * MINUTE)
        assert {alert["ending"] for alert in model.alerts()} == {"forgotten"}
        assert (model.notified, exclusions(model)) == (["critical", "resolved"], [])


def test_a_real_incident_outlasts_the_removal_of_a_later_part_of_it(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(40 * MINUTE, flip(0.4))
        firing = model.alerts("MetricDrop", firing=True)
        carry_out(model, ForgetRequest(MODEL, Scope(model.now - 5 * MINUTE, model.now)))
        model.serve(10 * MINUTE, flip(0.4))
        assert [alert["id"] for alert in model.alerts("MetricDrop", firing=True)] == [alert["id"] for alert in firing]
        assert model.notified == ["critical"]


def test_a_fault_that_goes_on_fires_again(tmp_path):
    with Served.learned(tmp_path) as model:
        start = model.now
        model.serve(20 * MINUTE, flip(0.4))
        carry_out(model, ForgetRequest(MODEL, Scope(start, start + 5 * MINUTE)))
        model.serve(10 * MINUTE, flip(0.4))
        assert model.notified == ["critical", "resolved", "critical"]


def test_an_id_leaves_the_examples_of_every_stored_alert(tmp_path):
    def stored():
        tables = schema.documents, schema.ended_alerts, schema.outbox
        return [b"".join(model.database.connection.scalars(sql.select(table.c.body))) for table in tables]

    with Served.learned(tmp_path) as model:
        model.serve(10 * MINUTE, flip(0.4))
        engine, alerts = model.engine, model.engine.models[MODEL].alerts
        alerts.revise(lambda alert: msgspec.structs.replace(alert, examples=("ann-7", "bob-8")))
        engine.alerting.notification_log.alertmanagers["pager"] = {alert.id: alert for alert in engine.firing}
        commands.reset_baseline(engine, MODEL, None, None)
        model.advance(model.now)
        add_to_outbox(model.database, "all", msgspec.json.encode(model.notifications[-1]))
        assert all(b"ann-7" in text for text in stored())

        carry_out(model, ForgetRequest(MODEL, ids=frozenset({"ann-7"})))
        assert all(b"ann-7" not in text and b"bob-8" in text for text in stored())
        assert {tuple(alert["examples"]) for alert in model.alerts()} == {("bob-8",)}
        carry_out(model, ForgetRequest(MODEL))
        assert not any(b"bob-8" in text for text in stored())


@pytest.mark.parametrize("stays", [True, False])
def test_the_examples_go_with_the_rows(tmp_path, stays):
    def has_id():
        tables = schema.documents, schema.ended_alerts
        bodies = (body for table in tables for body in model.database.connection.scalars(sql.select(table.c.body)))
        return any(b"ann-7" in body for body in bodies)

    with Served.learned(tmp_path) as model:
        model.serve(10 * MINUTE, flip(0.4))
        model.engine.models[MODEL].alerts.revise(lambda alert: msgspec.structs.replace(alert, examples=("ann-7",)))
        model.engine.commit()
        model.restart()
        model.advance(model.now)
        assert has_id()
        model.restart(model.settings | {"rows": "off"} if stays else {"models": {"other": PLAIN}})
        model.advance(model.now)
        assert {tuple(alert["examples"]) for alert in model.report()["alerts"]} == {()}
        assert not has_id()


def test_a_baseline_that_loses_its_start_moves_on_and_comes_back_with_the_batch(tmp_path):
    def baseline_start():
        return {period["start"] for period in driver.model()["baseline"].values()}

    with Driver(tmp_path, PLAIN | {"baseline": "7h"}) as driver:
        for hour in range(12):
            driver.feed(steady(200, hours(hour)), at=hours(hour))
        assert forget(driver, 0, 3).baselines == ["inputs", "outcomes"]
        driver.feed(steady(200, hours(12)), at=hours(12))
        assert baseline_start() == {iso(hours(3))}
        driver.feed([row for hour in range(3) for row in steady(200, hours(hour))])
        driver.advance(hours(13))
        assert baseline_start() == {iso(START)}


def test_a_bad_first_batch_leaves_no_baseline_bins_or_segment_values_behind(tmp_path):
    settings = PLAIN | {"baseline": "7h", "features": {"amount": "numeric"}, "segments": {"country": {"max": 2}}}

    def feed(driver, hour, factor, countries):
        rows = enumerate(steady(200, hours(hour)))
        driver.feed([row | {"amount": at * factor, "country": countries[at % 2]} for at, row in rows], at=hours(hour))

    with Driver(tmp_path / "forgetful", settings) as forgetful, Driver(tmp_path / "clean", settings) as clean:
        for hour in range(3):
            feed(forgetful, hour, 100, ("x", "y"))
        forget(forgetful, 0, 3)
        for driver in (forgetful, clean):
            for hour in range(20, 24):
                feed(driver, hour, 1, ("BR", "DE"))
        assert forgetful.version()["segments"]["country"].keys() == {"BR", "DE"}
        assert forgetful.model()["baseline"] == clean.model()["baseline"]
        assert forgetful.engine.models[MODEL].codebook.features == clean.engine.models[MODEL].codebook.features


def test_labels_are_no_longer_adjusted_once_the_selective_ones_are_forgotten(tmp_path):
    random = np.random.default_rng(0)

    def hour_of(hour, chance_of_label):
        scores = random.random(1500).tolist()
        rows = [{"id": f"{hour}-{at}", "ts": hours(hour), "score": score} for at, score in enumerate(scores)]
        return [
            row | {"label": int(random.random() < row["score"])}
            if random.random() < chance_of_label(row["score"])
            else row
            for row in rows
        ]

    with Driver(tmp_path, PLAIN) as driver:
        driver.feed(hour_of(0, lambda score: 0.5))
        driver.feed(hour_of(1, lambda score: 0.9 if 0.3 < score < 0.7 else 0.1), at=hours(1))
        driver.feed(hour_of(3, lambda score: 0.5), at=hours(3))
        driver.advance(hours(4))
        assert driver.version()["mature"].get("adjusted")
        forget(driver, 1, 2)
        assert not driver.version()["mature"].get("adjusted")


def test_the_ups_and_downs_lose_the_days_whose_windows_had_the_removed_time():
    state = VariationState()
    for length in (HOUR, 3 * DAY):
        table = state.table("drops", length, 0, ["accuracy"])
        for day in range(10):
            table.add(day, np.array([0]), np.full((1, 1, 1), day + 3.5), np.ones((1, 1, 1)))
    state.forget(4 * DAY + HOUR, 4 * DAY + 2 * HOUR, DAY)
    hourly, three_days = state.tables.values()
    assert hourly.days == hourly.array()[0].ravel().tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert three_days.days == three_days.array()[0].ravel().tolist() == [0, 1, 2, 3, 8, 9]


def test_a_verdict_that_rests_on_a_bad_batch_is_dropped(tmp_path):
    experiment = {"control": "a", "metrics": ["accuracy"], "min_duration": "0"}
    with Driver(tmp_path, PLAIN | {"experiments": {"x": experiment}}) as driver:
        for hour in range(4):
            broken = {"label": 0} if hour == 1 else {}
            driver.feed(
                steady(400, hours(hour), arm="a", **broken) + steady(400, hours(hour), "b", arm="b"), at=hours(hour)
            )
        driver.advance(hours(5))
        assert driver.report()["experiments"]["x"]["verdict"] == "winner"
        forget(driver, 1, 2)
        assert driver.report()["experiments"]["x"]["verdict"] == "running"
        driver.advance(hours(6))
        assert driver.report()["experiments"]["x"]["verdict"] == "running"
        assert "its verdict is withdrawn" in driver.report()["alerts"][-1]["summary"]
