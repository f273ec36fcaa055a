"""Tests an experiment over time: restarts, edits, late and corrected outcomes, roll-ups, and notifications."""

import numpy as np
import pytest
import sqlalchemy as sql

from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.store import schema
from tests.driver import START, alike
from tests.scenario.experiments.trials import conversions, rows

WINNING = {"a": 0.3, "b": 0.5}
DECIDED, MISMATCH = "ExperimentDecided", "SampleRatioMismatch"


def test_a_verdict_survives_a_restart_and_is_sent_once(start, random):
    trial = start()
    before = trial.hour(conversions(random, 2000, WINNING))
    trial.restart()
    assert trial.result == alike(before)
    for _ in range(3):
        trial.hour(conversions(random, 5000, {"a": 0.31, "b": 0.29}))
    assert trial.compared()["p"] == before["arms"]["b"]["sale"]["p"]
    assert trial.compared()["low"] < 0
    assert trial.result["decided"] == before["decided"]
    assert trial.notified == [(DECIDED, True)]
    [alert] = [alert for alert in trial.report()["alerts"] if alert["experiment"]]
    assert (alert["severity"], alert["ending"]) == ("info", "announced")
    assert alert["summary"].startswith("Experiment e: b wins. sale is")


def test_a_verdict_reached_on_a_backlog_is_sent_once_that_is_read(start, random):
    trial, wall = start(), START + 2 * DAY
    for hour in range(6):
        trial.feed(conversions(random, 1000, WINNING), at=START + hour * HOUR, wall=wall)
    assert (trial.result["verdict"], trial.notified) == ("winner", [])
    trial.advance(wall)
    assert trial.notified == [(DECIDED, True)]


def test_a_verdict_that_a_guardrail_takes_back_is_sent_too(start, random):
    trial = start(metrics=["sale", "kept"])
    trial.hour(conversions(random, 1000, WINNING))
    assert "too little data to check kept" in trial.result["summary"]
    for _ in range(3):
        trial.hour(conversions(random, 2000, WINNING, kept=[0.8, 0.6]))
    assert (trial.result["verdict"], trial.notified) == ("running", [(DECIDED, True)] * 2)
    assert "withdrawn. b cannot win" in trial.notifications[-1].alerts[0].summary


def test_a_roll_out_is_a_mismatch_until_the_end_is_set(start, random):
    trial = start(split={"a": 1, "b": 1})
    first = trial.hour(conversions(random, 2000, {"a": 0.3, "b": 0.3}))
    for _ in range(3):
        assert trial.hour(conversions(random, 1000, {"b": 0.3}))["verdict"] == "invalid"
    assert trial.notified == [(MISMATCH, True)]
    trial.restart(trial.settings(end=iso(START + HOUR)))
    result = trial.hour()
    assert (result["verdict"], result["arms"]) == ("running", alike(first["arms"]))
    assert trial.notified == [(MISMATCH, True), (MISMATCH, False)]


@pytest.mark.parametrize(
    "change",
    [{"cap": {"sale": 5}}, {"metrics": ["sale", "kept"]}, {"control": "b"}, {"start": iso(START)}, {"arms": ["b"]}],
)
def test_a_changed_definition_inherits_nothing(start, random, change):
    trial = start()
    trial.hour(served := conversions(random, 2000, WINNING))
    trial.restart(trial.settings(**change))
    # Corrections to the earlier predictions must not reach the new experiment either.
    result = trial.hour(rows(version=["a", "b"], sale=1), [{"id": row["id"], "sale": 7} for row in served[:50]])
    [comparison] = [metrics["sale"] for metrics in result["arms"].values()]
    assert (result["verdict"], comparison["p"], comparison["n"], comparison["value"]) == ("collecting", 1, 1, 1)


def test_removing_an_experiment_deletes_its_state_a_day_later_and_leaves_the_others(start, random):
    trial = start()

    def owners():
        tables = schema.buckets, schema.changes, schema.journal
        return {name for table in tables for name in trial.database.connection.scalars(sql.select(table.c.model))}

    both = trial.model_settings | {"experiments": {"other": trial.experiment, "e": trial.experiment}}
    trial.restart(both)
    before = trial.hour([row | {"unit": row["id"]} for row in conversions(random, 2000, WINNING)])
    assert len(owners()) == 3
    trial.restart(trial.settings())
    assert trial.hour()["arms"] == alike(before["arms"])
    assert len(owners()) == 3
    trial.hour(length=DAY)
    assert trial.hour()["arms"] == alike(before["arms"])
    assert len(owners()) == 2
    trial.restart(both)
    trial.hour()
    assert trial.report()["experiments"]["other"]["traffic"]["a"]["predictions"] == 0


def test_an_experiment_added_to_a_running_model_says_what_it_missed(start, random):
    trial = start()
    trial.restart(trial.model_settings)
    trial.feed(rows(version=["a", "b"]), at=START + HOUR)
    trial.restart(trial.settings(start=iso(START)))
    assert trial.hour(conversions(random, 2000, WINNING))["winner"] == "b"
    assert iso(START + HOUR) in trial.warnings["started_late"]


@pytest.mark.parametrize("paired", [False, True])
def test_order_repeats_corrections_and_restarts_leave_the_same_sums(start, random, paired):
    ids = np.arange(1200) // (1 + paired)
    label = (random.random(1200) < 0.4)[ids]
    columns = {"id": ids, "version": ["a", "b"] * 600, "ts": START, "unit": ids % 400}
    served = rows(**columns, score=np.clip(random.normal(0.4 + label / 4, 0.2), 0, 1))
    right = rows(id=ids, ts=START + 2, label=label, sale=random.exponential(size=1200)[ids])
    wrong = rows(id=ids[::3], ts=START + 1, label=~label[::3], sale=1e15)
    clean, messy = (
        start({"task": "binary", "values": ["sale"]}, metrics=["auc", "log_loss", "f1", "sale"], paired=paired)
        for _ in range(2)
    )
    clean.hour(served, right)
    events = [(True, row) for row in served + served[:100]] + [(False, row) for row in right + wrong]
    for part in np.array_split(random.permutation(len(events)), 6):
        messy.feed(*([events[at][1] for at in part if events[at][0] == kind] for kind in (True, False)))
        messy.restart()
    assert messy.hour() == alike(clean.result)


def test_strata_and_days_stay_exact_after_minutes_and_hours_have_expired(start, random):
    labels = {"mature_after": "0", "wait": "1h", "grace": "0"}
    trial = start({"values": ["sale"], "bucket": "1m", "labels": labels, "retention": "1d"})
    trial.advance(START + 5 * HOUR)
    for minute in range(40):
        share = 0.1 if minute < 17 else 0.5
        trial.feed(conversions(random, 100, {"a": share, "b": share}, [1 - share, share]), at=trial.now + MINUTE)
    before = trial.hour()
    assert before["strata"] == 2
    trial.advance(START + 60 * DAY)
    # This many commits make the buckets delete their expired minutes and hours.
    for _ in range(210):
        trial.feed(rows(version=["a"], ts=START + 60 * DAY + 30 * MINUTE))
    trial.restart()
    after = trial.result
    assert [after["arms"], after["by_day"]] == alike([before["arms"], before["by_day"]])


def test_no_verdict_rests_on_history_that_is_half_sent(start, random):
    settings = {"values": {"sale": {"absent": "zero"}}, "bucket": "1m", "labels": {"mature_after": "1h"}}
    trial = start(settings)
    served = rows(version=["a", "b"] * 1000, ts=START - DAY)
    sales = [[{"id": row["id"], "ts": START - DAY, "sale": 1} for row in served[at::8]] for at in (0, 1)]
    trial.feed(served)
    for arm in sales:
        trial.feed(outcomes=arm, at=trial.now + MINUTE // 2)
        trial.advance(trial.now + MINUTE // 2)
        assert trial.result["verdict"] != "winner"
    assert (trial.hour()["verdict"], trial.compared()["p"], trial.notified) == ("running", 1, [])


def test_a_verdict_on_labels_that_were_then_corrected_is_withdrawn(start, random):
    trial, served = start(), conversions(random, 2000, {"a": 0.3, "b": 0.3})
    broken = [row | {"sale": 1} if row["version"] == "b" else row for row in served]
    assert trial.hour(broken)["winner"] == "b"
    result = trial.hour(outcomes=[{"id": row["id"], "sale": row["sale"]} for row in served])
    assert (result["verdict"], trial.notified) == ("running", [(DECIDED, True)] * 2)


@pytest.mark.parametrize("change", [{"end": iso(START + HOUR)}, {"min_duration": "3h"}])
def test_evidence_from_time_that_is_then_ruled_out_is_forgotten(start, random, change):
    trial = start()
    trial.hour(conversions(random, 400, {"a": 0.3, "b": 0.3}))
    assert trial.hour(conversions(random, 1000, WINNING))["winner"] == "b"
    trial.restart(trial.settings(**change))
    trial.hour(conversions(random, 20_000, {"a": 0.3, "b": 0.29}))
    assert trial.result["verdict"] == "running"


def test_a_changed_threshold_is_warned_of(start):
    trial = start({"task": "binary"}, metrics=["recall"])
    trial.hour(rows(version=["a", "b"], score=0.6, label=1))
    trial.restart(trial.settings() | {"threshold": {"b": 0.8}})
    assert trial.warnings["threshold_changed"].startswith("The threshold of b has")


def test_an_end_that_is_set_after_shipping_keeps_what_was_shown_before_it(start, random):
    trial = start()
    before = trial.hour(conversions(random, 1000, WINNING))
    trial.hour(conversions(random, 10_000, {"a": 0.3, "b": 0.29}))
    trial.hour(conversions(random, 1000, {"b": 0.3}))
    trial.restart(trial.settings(end=iso(START + 2 * HOUR)))
    assert (trial.hour()["decided"], trial.notified) == (before["decided"], [(DECIDED, True)])
