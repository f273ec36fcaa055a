"""Tests which arm wins, what blocks a winner, and the protections against the classic mistakes of A/B testing."""

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, iso
from tests.driver import START, printed
from tests.scenario.experiments.trials import conversions, rows

EVEN = {"a": 0.5, "b": 0.5}


def verdict(result):
    return result["verdict"], result["winner"]


@pytest.mark.parametrize(
    ("rate", "better", "expected"),
    [(0.4, "higher", "b"), (0.2, "higher", "a"), (0.2, "lower", "b"), (0.3, "higher", None)],
)
def test_the_first_metric_decides(start, random, rate, better, expected):
    trial = start({"values": {"sale": {"better": better}}})
    result = trial.hour(conversions(random, 4000, {"a": 0.3, "b": rate}))
    assert verdict(result) == ("winner" if expected else "running", expected)
    assert trial.compared()["verdict"] == {"a": "worse", "b": "better", None: "undecided"}[expected]
    assert result["aa"]["quiet"] is True
    assert result["warnings"] == []


def test_a_worse_guardrail_blocks_its_arm_and_the_next_best_wins(start, random):
    rates, kept = {"a": 0.3, "b": 0.5, "c": 0.4, "d": 0.3}, [0.8, 0.6, 0.8, 0.8]
    served = conversions(random, 10_000, rates, kept=kept)
    assert verdict(start(metrics=["sale"]).hour(served)) == ("winner", "b")
    assert verdict(start(metrics=["sale", "kept"]).hour(served)) == ("winner", "c")
    alone = start(metrics=["sale", "kept"], arms=["b"]).hour(served)
    assert verdict(alone) == ("running", None)
    assert alone["summary"].startswith("b cannot win, since a guardrail is worse. kept is")
    assert alone["outside"] == sum(row["version"] in "cd" for row in served)


def test_more_comparisons_raise_p_and_widen_the_interval(start, random):
    served = conversions(random, 6000, {"a": 0.3, "b": 0.37, "c": 0.3}, kept=[0.5] * 3)
    one, four = start(arms=["b"]), start(metrics=["sale", "kept"])
    for trial in (one, four):
        trial.hour(served)
    assert four.compared()["p"] == pytest.approx(4 * one.compared()["p"])
    assert four.compared()["fixed_p"] == one.compared()["fixed_p"]
    assert four.compared()["low"] < one.compared()["low"]


def test_equivalent_comes_once_the_interval_is_inside_the_minimum_effect(start, random):
    """The arms truly differ here, by half of the minimum effect."""
    trial, inside = start(min_effect=0.06), []
    for _ in range(12):
        result = trial.hour(conversions(random, 2000, {"a": 0.3, "b": 0.33}))
        inside.append(trial.compared()["low"] > -0.06 and trial.compared()["high"] < 0.06)
        assert (result["verdict"] == "equivalent") == any(inside)
    assert (inside[0], inside[-1], trial.compared()["verdict"]) == (False, True, "better")


def test_the_minimum_effect_becomes_detectable_about_when_predicted(start, random):
    trial, hours = start(min_effect=0.04), 0
    predicted = trial.hour(conversions(random, 1000, {"a": 0.3, "b": 0.3}))["seconds_left"] / 3600
    while trial.compared()["detectable"] > 0.04:
        trial.hour(conversions(random, 1000, {"a": 0.3, "b": 0.3}))
        hours += 1
    assert hours == pytest.approx(predicted, abs=1.5)
    assert hours > 5


@pytest.mark.parametrize(
    ("a", "b", "waiting_for"),
    [
        ([1], [0], "100 mature cases"),
        ([0] * 100, [0] * 100, "rarer outcome"),
        ([1] * 5000, [1] * 4990 + [0] * 10, "rarer outcome"),
        ([0] * 9900 + [1] * 100, [0] * 200, "rarer outcome"),
        ([0.1] * 300, [0.1] * 700, "values that vary"),
    ],
)
def test_no_verdict_before_the_guards_hold(start, a, b, waiting_for):
    trial = start()
    result = trial.hour(rows(version="a", sale=a) + rows(version="b", sale=b))
    comparison = trial.compared()
    assert (result["verdict"], comparison["verdict"], comparison["p"], comparison["low"]) == (
        "collecting",
        "collecting",
        1,
        None,
    )
    assert waiting_for in comparison["waiting_for"]
    assert waiting_for in printed(trial.report())


def test_a_few_units_are_few_cases_however_many_rows_they_have(start, random):
    store = np.arange(6000) % 6
    trial = start()
    trial.hour(rows(version=np.where(store < 3, "a", "b"), unit=store, sale=random.normal(store)))
    assert trial.compared()["waiting_for"].startswith("about 100 units")


def test_the_summary_says_which_arm_is_missing(start, random):
    trial = start(control="A")
    assert trial.result["summary"] == "Waiting for predictions of A."
    result = trial.hour(conversions(random, 10, {"a": 0.3}))
    assert result["summary"] == "Waiting for predictions of A. The arms seen are a."


def test_the_arm_field_comes_before_the_version(start):
    trial = start({"values": ["sale"], "fields": {"arm": "test.cell"}})
    served = [row | {"test": {"cell": "b"}} for row in rows(version="a", sale=[1] * 3)] + rows(
        version="a", sale=[1] * 2
    )
    assert {arm: each["predictions"] for arm, each in trial.hour(served)["traffic"].items()} == {"a": 2, "b": 3}


def test_a_mismatch_withholds_the_verdict(start, random):
    result = start(split=EVEN).hour(conversions(random, 8000, {"a": 0.3, "b": 0.5}, [0.55, 0.45]))
    assert (*verdict(result), result["sample_ratio"]["mismatch"]) == ("invalid", None, True)
    assert "(planned 50.0%)" in result["summary"]


def test_the_sample_ratio_counts_units_and_those_in_two_arms_are_reported(start, random):
    trial, user = start(split={"a": 50, "b": 50}), np.arange(2000)
    # The challenger's users come back three times as often.
    trial.hour(rows(version=np.where(user % 2, "b", "a"), unit=user, sale=0))
    trial.restart()
    trial.hour(rows(version="b", unit=np.tile(user[1::2], 2), sale=0))
    result = trial.hour(rows(version=["b", "b", "b", "a", "b"], unit=[0, 0, 2, "new", "new"], sale=0))
    assert (result["sample_ratio"]["mismatch"], result["sample_ratio"]["units"]) == (False, {"a": 1001, "b": 1000})
    assert result["units_in_two_arms"] == 3
    assert trial.warnings["units_in_two_arms"].startswith("3 units")


def test_the_controls_earlier_history_is_neither_compared_nor_a_mismatch(start, random):
    trial = start(split=EVEN)
    for _ in range(3):
        assert trial.hour(conversions(random, 1000, {"a": 0.1}))["verdict"] == "collecting"
    served = [conversions(random, 1000, {"a": 0.4, "b": 0.4}) for _ in range(3)]
    for part in served:
        result = trial.hour(part)
    assert (result["verdict"], result["strata"]) == ("running", 2)
    since = [row["sale"] for part in served for row in part if row["version"] == "a"]
    assert (trial.compared()["control"], trial.compared()["control_n"]) == (pytest.approx(np.mean(since)), len(since))
    assert trial.warnings["left_out"].startswith("3,000 of 6,000")


def test_a_ramp_during_a_trend_is_compared_period_by_period(start, random):
    trial, differences, weights, everything = start({"values": ["sale"], "bucket": "1m"}), [], [], []
    for share, rate in ((0.05, 0.1), (0.2, 0.2), (0.5, 0.4)):
        period = []
        for _ in range(4):
            period += (part := conversions(random, 1000, {"a": rate, "b": rate}, [1 - share, share]))
            trial.feed(part, at=trial.now + MINUTE)
        a, b = ([row["sale"] for row in period if row["version"] == arm] for arm in "ab")
        differences.append(np.mean(b) - np.mean(a))
        weights.append(len(a) * len(b) / len(period))
        everything += period
    result = trial.hour()
    assert (result["verdict"], result["strata"]) == ("running", 3)
    assert trial.compared()["difference"] == pytest.approx(np.average(differences, weights=weights))
    assert trial.total("b")["metrics"]["sale"]["low"] > trial.total("a")["metrics"]["sale"]["high"]


def test_maturity_is_that_of_the_slowest_arm_however_small(start, random):
    trial, coming = start({"task": "binary", "labels": {"wait": "2d"}}, metrics=["accuracy"]), {}
    for hour in range(14):
        served = rows(version=["b"] * 9 + ["a"] * 991, score=np.full(1000, 0.9))
        for at, row in enumerate(served):
            coming.setdefault(hour + 6 * (row["version"] == "b"), []).append({"id": row["id"], "label": at % 2})
        trial.feed(served)
        trial.feed(outcomes=coming.pop(hour), at=trial.now + MINUTE)
        trial.advance(START + (hour + 1) * HOUR)
    assert trial.model()["mature_until"] >= iso(trial.now - 2 * HOUR)
    assert (trial.result["mature_until"], trial.compared()["verdict"]) == (iso(START + 10 * HOUR), "collecting")
    assert "label delay of b" in trial.result["summary"]
    for hour in range(14, 36):
        served = rows(version=["b"] * 4 + ["a"] * 96, score=np.full(100, 0.9))
        for at, row in enumerate(served):
            coming.setdefault(hour + 6 * (row["version"] == "b"), []).append({"id": row["id"], "label": at % 2})
        result = trial.hour(served, coming.pop(hour))
    assert result["mature_until"] == iso(trial.now - 7 * HOUR)
    assert trial.compared()["n"] == result["traffic"]["b"]["mature"] == 9 * 14 + 4 * 15


def test_an_absent_outcome_is_zero_only_once_mature(start):
    trial = start({"values": {"sale": {"combine": "sum"}}, "labels": {"mature_after": "2h"}})
    served = rows(version=["a", "a", "b", "b"])
    trial.hour(served, [{"id": served[0]["id"], "sale": amount} for amount in (3, 4)])
    assert trial.compared()["control"] is None
    trial.hour(length=2 * HOUR)
    assert (trial.compared()["control"], trial.compared()["value"]) == (3.5, 0)


def test_a_novelty_that_wears_off_within_the_minimum_duration_wins_nothing(start, random):
    hasty, patient = start(), start(min_duration="7d")
    for day in range(7):
        served = conversions(random, 1500, {"a": 0.3, "b": 0.44 if day == 0 else 0.28})
        for trial in (hasty, patient):
            trial.feed(served[:20])
            trial.advance(trial.now + 23 * HOUR)
            trial.hour(served[20:])
        if day == 0:
            assert patient.compared()["verdict"] == "better"
            assert patient.result["summary"].startswith("No verdict before `min_duration`: the arms need 6d")
    assert (verdict(hasty.result), verdict(patient.result)) == (("winner", "b"), ("running", None))
    assert patient.notified == []
    assert "before 2026-01-02" in hasty.warnings["effect_fades"]
    days = hasty.result["by_day"]["b"]
    assert [day["start"] for day in days] == [iso(START + day * DAY) for day in range(7)]
    assert days[0]["low"] > 0 > days[1]["low"]


def test_an_effect_that_reverses_loses_its_verdict_and_is_warned_of(start, random):
    trial = start()
    assert verdict(trial.hour(conversions(random, 3000, {"a": 0.3, "b": 0.5}), length=DAY)) == ("winner", "b")
    assert verdict(trial.hour(conversions(random, 12_000, {"a": 0.3, "b": 0.2}), length=DAY)) == ("winner", "a")
    assert "effect_flips" in trial.warnings


def test_heavy_tails_are_warned_of_and_the_cap_that_is_suggested_narrows_the_interval(start, random):
    spend = random.lognormal(2, 2.5, 8000)
    served, plain = rows(version=["a", "b"] * 4000, sale=spend), start()
    plain.hour(served)
    cap = float(plain.warnings["heavy_tails"].split("{sale: ")[1].split("}")[0])
    assert cap == pytest.approx(np.quantile(spend, 0.99), rel=0.35)
    capped = start(cap={"sale": cap})
    assert capped.hour(served)["warnings"] == []
    assert capped.compared()["value"] == pytest.approx(np.minimum(spend[1::2], cap).mean())
    assert capped.compared()["detectable"] < plain.compared()["detectable"] / 2


def test_an_arm_that_loses_outcomes_is_warned_of(start, random):
    trial, arm = start(), np.arange(4000) % 2
    trial.hour(rows(version=np.take(["a", "b"], arm), sale=np.where(random.random(4000) < 0.9 - arm / 5, 1, np.nan)))
    assert "of the predictions of b have sale" in trial.warnings["uneven_outcomes"]


def test_only_predictions_from_the_start_to_the_end_count(start, random):
    trial = start(start=iso(START + HOUR), end=iso(START + 3 * HOUR))
    for hour in range(4):
        result = trial.hour(rows(version=["a", "b"] * 100, sale=random.normal(hour, size=200)))
        assert result["ended"] == (hour >= 2)
    assert (trial.compared()["n"], trial.compared()["control"]) == (200, pytest.approx(1.5, abs=0.3))
    assert "The experiment has ended" in result["summary"]


def test_a_stray_version_holds_up_nobody(start, random):
    trial = start({"task": "binary", "labels": {}}, metrics=["accuracy"])
    for hour in range(4):
        label, arm = random.random(600) < 0.5, np.arange(600) % 2
        served = rows(
            version=np.take(["a", "b"], arm), label=label, prediction=label ^ (random.random(600) < 0.3 - arm / 10)
        )
        result = trial.hour(served + rows(version=["canary"], score=0.5) * (hour == 0))
    assert (*verdict(result), result["mature_until"]) == ("winner", "b", iso(trial.now))


def test_history_whose_delays_cannot_be_learned_is_mature_after_the_wait(start, random):
    trial = start({"values": ["sale"], "labels": {"wait": "1d", "grace": "1h"}})
    trial.hour([row | {"ts": START - DAY} for row in conversions(random, 2000, {"a": 0.3, "b": 0.5})])
    assert trial.hour(length=20 * HOUR)["verdict"] == "collecting"
    assert trial.hour(length=5 * HOUR)["winner"] == "b"
    assert trial.model()["mature_after_seconds"] == 86_400


def test_a_sum_that_starts_at_zero_is_not_taken_as_complete(start, random):
    trial, coming = start({"values": {"sale": {"combine": "sum"}}, "labels": {"wait": "20h"}}), {}
    for hour in range(30):
        served = rows(version=["a", "b"] * 100, sale=0)
        for at in np.flatnonzero(random.random(200) < 0.5):
            coming.setdefault(hour + (2, 12)[at % 2], []).append({"id": served[at]["id"], "sale": 1})
        result = trial.hour(served, coming.pop(hour, []))
    assert (result["verdict"], trial.notified) == ("running", [])
    assert trial.compared()["value"] == pytest.approx(0.5, abs=0.05)


def test_the_minimum_duration_is_time_side_by_side(start, random):
    trial = start(min_duration="10h", split=EVEN)
    trial.feed(rows(version=["b"], sale=1))
    for _ in range(12):
        trial.hour(conversions(random, 200, {"a": 0.3}))
    verdicts = [trial.hour(conversions(random, 400, {"a": 0.3, "b": 0.5}))["verdict"] for _ in range(10)]
    assert verdicts[1:] == ["running"] * 8 + ["winner"]


def test_one_unit_with_much_of_an_arm_blocks_the_verdict(start, random):
    unit, trial = np.append(np.arange(2000), np.full(1500, 1)), start()
    trial.hour(rows(version=np.take(["a", "b"], unit % 2), unit=unit, sale=random.normal(3 * (unit == 1))))
    assert "no unit making up a quarter" in trial.compared()["waiting_for"]


def test_returning_users_from_before_the_challenger_are_said_to_blind_the_ratio_check(start):
    trial, user = start(split=EVEN), np.arange(1000)
    for versions in (["a", "a"], ["a", "b"], ["a", "b"]):
        trial.hour(rows(version=np.take(versions, user % 2), unit=user, sale=0))
    assert "only the 0 units" in trial.warnings["few_new_units"]


def test_equivalence_names_a_guardrail_that_could_not_be_checked(start, random):
    result = start(min_effect=0.2, metrics=["sale", "kept"]).hour(conversions(random, 2000, {"a": 0.3, "b": 0.3}))
    assert (result["verdict"], "too little data to check kept" in result["summary"]) == ("equivalent", True)


@pytest.mark.parametrize(("kept_by_b", "is_named"), [(1560, True), (1640, False)])
def test_a_winners_summary_names_a_guardrail_that_is_behind(start, random, kept_by_b, is_named):
    served = conversions(random, 5000, {"a": 0.3, "b": 0.5})
    for arm, size, kept in [("a", 2000, 1600), ("b", 2000, kept_by_b)]:
        for at, row in enumerate([row for row in served if row["version"] == arm][:size]):
            row["kept"] = int(at < kept)
    result = start(metrics=["sale", "kept"]).hour(served)
    assert verdict(result) == ("winner", "b")
    behind = "which may be chance: kept is 0.78 for b and 0.8 for a, on 2,000 and 2,000 cases (-2.5%, or -0.02, from"
    assert (behind in result["summary"], "kept" in result["summary"]) == (is_named, is_named)
