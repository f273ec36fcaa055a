"""Tests what `forget` does with outcomes, old buckets, pooled versions and whole models, and what it refuses."""

import re

import pytest
import sqlalchemy as sql

from monitor.core.errors import UserError
from monitor.core.times import DAY, MINUTE, iso
from monitor.engine.forget.request import ForgetRequest
from monitor.store import schema
from tests.driver import MODEL, START, Driver, alike, values
from tests.scenario.forget.batches import LABELS, carry_out, figures, forget, hours, steady

PLAIN = {"task": "binary", "labels": LABELS, "windows": ["1h"], "check_every": "1h"}
SPENDING = PLAIN | {"values": {"spend": {"combine": "sum"}}}


def counts(driver):
    return {name: version["total"]["predictions"] for name, version in driver.model()["versions"].items()}


def test_outcomes_wait_again_for_a_whole_wait_and_grace(tmp_path):
    predictions = [{"id": at, "ts": START, "score": 0.9} for at in range(3)]
    with Driver(tmp_path, PLAIN) as driver:
        driver.feed(predictions, [{"id": at, "label": 1} for at in range(3)])
        driver.advance(hours(5.5))
        forget(driver, 0, 1)
        assert (driver.model()["waiting_outcomes"], driver.model()["versions"]) == (3, {})
        driver.advance(hours(11))
        driver.feed(predictions[:2])
        driver.advance(hours(12))
        assert (driver.total()["labelled"], driver.model()["unmatched_outcomes"]) == (2, 1)


def test_an_inline_outcome_goes_with_its_prediction(tmp_path):
    with Driver(tmp_path, SPENDING) as driver:
        driver.feed([{"id": 1, "ts": START, "score": 0.9, "label": 1, "spend": 500}])
        forget(driver, 0, 1)
        driver.feed([{"id": 1, "ts": START, "score": 0.9, "spend": 5}])
        assert (values(driver.total())["spend"], driver.total()["labelled"]) == (5, 0)


def test_wrong_outcomes_can_go_too_unless_another_version_has_them(tmp_path):
    predictions = [{"id": at, "ts": START, "score": 0.9, "version": "new"} for at in (1, 2)]
    with Driver(tmp_path, SPENDING) as driver:
        outcomes = [{"id": at, "event_id": f"order {at}", "spend": 500} for at in (1, 2)]
        driver.feed([*predictions, predictions[0] | {"version": "old"}], outcomes)
        forget(driver, version="new", with_outcomes=True)
        assert driver.model()["waiting_outcomes"] == 0
        assert driver.feed(predictions, [each | {"spend": 4} for each in outcomes]) == {"accepted": 3, "duplicate": 1}
        assert values(driver.total("new"))["spend"] == (500 + 4) / 2


def test_a_prediction_takes_the_outcome_of_a_forgotten_successor_that_has_expired(tmp_path):
    """The earlier prediction came late, so only a marker says where its span ends."""
    with Driver(tmp_path, PLAIN | {"labels": LABELS | {"join_on": "unit", "applies_to": "latest"}}) as driver:
        driver.feed([{"id": 2, "unit": "u", "ts": hours(1), "score": 0.9}], at=hours(1))
        driver.feed([{"id": 1, "unit": "u", "ts": hours(0), "score": 0.9}], at=hours(5))
        driver.feed(outcomes=[{"unit": "u", "ts": hours(2), "label": 1}])
        driver.advance(hours(8))
        assert forget(driver, 1, 2).remembered == 0
        assert (driver.total()["predictions"], driver.total()["labelled"]) == (1, 1)
        driver.feed(outcomes=[{"unit": "u", "ts": hours(2), "label": 0}])
        assert (driver.total()["labelled"], values(driver.total())["accuracy"]) == (1, 0)


def test_a_plan_and_a_kill_before_the_commit_remove_nothing(state):
    with Driver(state, PLAIN | {"experiments": {"x": {"control": "a", "metrics": ["accuracy"]}}}) as driver:
        for hour in (0, 8, 9):
            driver.feed(
                steady(8, hours(hour), arm="a", unit=hour) + steady(4, hours(hour), "b", arm="b"), at=hours(hour)
            )
        driver.restart()
        before = figures(driver)
        planned = forget(driver, 0, 9, confirm=False)
        assert (planned.predictions, planned.remembered, planned.experiments) == ({"default": 24}, 12, ["x"])
        assert forget(driver, 0, 9, commit=False) == planned
        assert counts(driver) == {"default": 12}
        driver.restart()
        assert figures(driver) == alike(before)
        assert driver.feed(steady(8, hours(0)) + steady(8, hours(8))) == {"late": 8, "duplicate": 8}

        forget(driver, 0, 9)
        driver.restart()
        assert driver.feed(steady(8, hours(0)) + steady(8, hours(8))) == {"accepted": 16}
        assert counts(driver) == {"default": 28}


def suggested(refusal):
    return re.findall(r"from (\S+Z) to (\S+Z)", str(refusal.value))


def test_a_period_that_splits_a_bucket_is_refused_with_the_nearest(tmp_path):
    with Driver(tmp_path, PLAIN | {"baseline": "1d"}) as driver:
        for hour in (0.25, 0.75, 1.25, 2.25, 2.75, 71.25, 71.75):
            driver.feed(steady(4, hours(hour)), at=hours(hour))
        with pytest.raises(UserError, match=r"to: .* splits a stored bucket of 1m") as refusal:
            forget(driver, 71, 71.51)
        assert suggested(refusal)[0] == (iso(hours(71)), iso(hours(71) + 31 * MINUTE))
        with pytest.raises(UserError, match=r"from: .* splits a stored bucket of 1h") as refusal:
            forget(driver, 0.5, 2.5)
        assert suggested(refusal) == [(iso(hours(0)), iso(hours(3))), (iso(hours(1)), iso(hours(2)))]
        # Nothing is stored in hour 30, so that edge splits nothing.
        assert forget(driver, 1, 30.5).predictions == {"default": 12}
        assert forget(driver, 71.5, 72).predictions == {"default": 4}
        view = driver.engine.models[MODEL].view()
        by_day = [view.stats_by_group(view.between(START + at * DAY, START + (at + 1) * DAY)) for at in range(3)]
        assert [each.predictions.sum() for each in by_day] == [8, 0, 4]
        assert counts(driver) == {"default": 12}


@pytest.fixture
def past_retention(tmp_path):
    """A model with four predictions of each of two versions on each of 9 days, and the buckets of days 5 to 8."""
    with Driver(tmp_path, PLAIN | {"retention": "3d", "baseline": "1d", "check_every": "6h"}) as driver:
        for hour in range(1, 9 * 24, 24):
            driver.feed(steady(4, hours(hour), version="a") + steady(4, hours(hour), "b", version="b"), at=hours(hour))
        yield driver


def test_totals_whose_buckets_have_expired_go_whole_or_not_at_all(past_retention):
    driver = past_retention
    with pytest.raises(UserError, match="past `retention`") as refusal:
        forget(driver, 2 * 24, 7 * 24)
    assert suggested(refusal) == [(iso(START), iso(START + 7 * DAY)), (iso(START + 5 * DAY), iso(START + 7 * DAY))]
    assert forget(driver, version="b").predictions == {"b": 36}
    assert forget(driver, 0, 7 * 24).predictions == {"a": 28}
    assert counts(driver) == {"a": 8}
    assert driver.feed(steady(4, hours(1), version="a")) == {"accepted": 4}


def test_a_batch_with_dates_far_in_the_past_is_removed_while_the_join_remembers_it(past_retention):
    driver = past_retention
    before = driver.version("a")["total"]
    driver.feed(steady(5, hours(-2000), version="a", score=0.1))
    assert forget(driver, -2400, -1200).predictions == {"a": 5}
    assert driver.version("a")["total"] == alike(before)


def test_a_pooled_version_is_refused_and_its_period_can_be_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr("monitor.join.records.MAX_VERSIONS", 2)
    with Driver(tmp_path, PLAIN) as driver:
        for version in "abc":
            driver.feed(steady(4, START, version, version=version))
        driver.feed(steady(4, hours(3), version="c"), at=hours(3))
        assert counts(driver) == {"a": 4, "b": 4, "c": 4, "__other__": 4}
        with pytest.raises(UserError, match="no version '__other__' has metrics of its own"):
            forget(driver, version="__other__")
        with pytest.raises(UserError, match="some predictions of c may be pooled"):
            forget(driver, version="c")
        assert forget(driver, 3, 4, "c", confirm=False).predictions == {"c": 4}
        assert forget(driver, 0, 1).predictions == {"a": 4, "b": 4, "__other__": 4}
        assert counts(driver) == {"c": 4}


def test_a_period_leaves_the_total_that_its_version_was_merged_into(tmp_path, monkeypatch):
    monkeypatch.setattr("monitor.join.records.MAX_VERSIONS", 1)
    with Driver(tmp_path, PLAIN | {"check_every": "6h"}) as driver:
        for day, version in enumerate("aabbbbbb"):
            driver.feed(steady(4, START + day * DAY, version=version), at=START + day * DAY)
        assert counts(driver) == {"__other__": 8, "b": 24}
        assert forget(driver, 0, 24).predictions == {"__other__": 4}
        assert counts(driver) == {"__other__": 4, "b": 24}

        driver.feed(steady(4, START + 8 * DAY, version="a"), at=START + 8 * DAY)
        with pytest.raises(UserError, match="early predictions of the version a are pooled"):
            forget(driver, 24, 48)


def test_an_old_version_leaves_an_experiment_only_if_it_has_arms_of_its_own(tmp_path):
    with Driver(tmp_path, PLAIN | {"experiments": {"x": {"control": "a", "metrics": ["accuracy"]}}}) as driver:
        for version, arm in (("v1", "a"), ("v2", "a"), ("v3", "b")):
            driver.feed(steady(4, START, version, version=version, arm=arm))
        driver.advance(hours(7))
        with pytest.raises(UserError, match="The experiment x has summed the version v2 together with other versions"):
            forget(driver, version="v2")
        forget(driver, version="v3")
        arms = driver.report()["experiments"]["x"]["traffic"]
        assert {name: arm["predictions"] for name, arm in arms.items()} == {"a": 8}


def owners(driver):
    tables = [table for table in schema.metadata.sorted_tables if "model" in table.c]
    return {name for table in tables for name in driver.database.connection.scalars(sql.select(table.c.model))} - {""}


def test_a_whole_model_starts_afresh_even_with_another_task(tmp_path):
    experiments = {"x": {"control": "a", "metrics": ["accuracy"]}}
    with Driver(tmp_path, PLAIN | {"experiments": experiments}) as driver:
        driver.feed(steady(4, START, arm="a", unit="u"), [{"id": "stray", "label": 1}])
        forgotten = carry_out(driver, ForgetRequest(MODEL))
        assert (forgotten.predictions, forgotten.rows, forgotten.experiments) == ({"default": 4}, 4, ["x"])
        assert (driver.model()["versions"], driver.model()["stored_ids"], owners(driver)) == ({}, 0, {MODEL})
        driver.restart({"task": "regression"})
        assert driver.feed([row | {"prediction": 1} for row in steady(4, START)]) == {"accepted": 4}


def test_a_model_that_has_left_the_configuration_can_be_forgotten(tmp_path):
    experiments = {"x": {"control": "a", "metrics": ["accuracy"]}}
    with Driver(tmp_path, {"models": {MODEL: PLAIN, "kept": PLAIN}, "experiments": experiments}) as driver:
        driver.feed(steady(4, START, model=MODEL, arm="a", unit="u") + steady(3, START, model="kept"))
        driver.restart({"models": {"kept": PLAIN}})
        driver.advance(hours(1))
        with pytest.raises(UserError, match=r"has left the configuration\. Forget all of it"):
            forget(driver, 0, 1)
        assert carry_out(driver, ForgetRequest(MODEL)).predictions == {"default": 4}
        assert owners(driver) == {"kept"}
        with pytest.raises(UserError, match="There is no model 'm'; the models are kept"):
            carry_out(driver, ForgetRequest(MODEL))


def test_an_id_leaves_the_rows_for_good_and_the_metrics_alone(tmp_path):
    predictions = [{"id": name, "ts": START, "score": 0.9} for name in ("ann", "bob")]
    with Driver(tmp_path, PLAIN) as driver:
        driver.feed(predictions)
        assert carry_out(driver, ForgetRequest(MODEL, ids=frozenset({"ann", "nobody"}))).rows == 1
        driver.restart()
        driver.feed(predictions, [{"id": name, "label": 1} for name in ("ann", "bob")])
        assert (figures(driver)["rows"], driver.total()["labelled"]) == ([("bob", START, 1)], 2)
