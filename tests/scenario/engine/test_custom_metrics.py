"""Custom metrics through the engine, against pandas and against the built-in metrics that they can restate."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtri

import monitor
from benchmarks import coverage
from benchmarks import custom_metrics as benchmark
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.join.records import prediction_dtype
from tests.driver import MODEL, START, Driver, alike, printed, values
from tests.unit.export.test_outputs import scrape
from tests.unit.rows.querying import QUIET, summary

DOLLAR_RECALL = {"mean": "predicted = 1", "where": "label = 1", "weight": "amount", "better": "higher"}
RECALL = {"mean": "predicted = 1", "where": "label = 1"}
FRAUD = {"task": "binary", "features": {"amount": "numeric"}, "metrics": {"dollar_recall": DOLLAR_RECALL}}


def with_metrics(model, **metrics):
    return model | {"metrics": metrics}


def mean_of(rows, y, weight):
    """Returns the value and n that a metric should have, leaving out what is NULL."""
    kept = y.notna() & weight.notna()
    y, weight = y[kept].astype(float), (weight * rows.w)[kept]
    return {"value": float(np.average(y, weights=weight)) if weight.sum() else None, "n": int(kept.sum())}


def value_and_n(figure):
    return {key: figure[key] for key in ("value", "n")}


_amounts = st.none() | st.sampled_from([0.0, 0.01, 1e15]) | st.integers(1, 10**6).map(lambda cents: cents / 100)
_weights = st.sampled_from([1.0, 0.5, 40.0])
_outcomes = st.lists(st.none() | st.tuples(st.integers(0, 1), st.none() | _weights, st.none() | _amounts), max_size=3)
_rows = st.tuples(st.floats(0, 1), _amounts, st.sampled_from(["BR", "Côte", None]), _weights, _outcomes)


@settings(max_examples=12)
@given(st.lists(_rows, min_size=1, max_size=15))
def test_the_metrics_equal_their_oracles_under_corrections_retractions_weights_and_restarts(drawn):
    metrics = {
        "dollar_recall": DOLLAR_RECALL,
        "abroad": {"mean": "(score - label) * coalesce(amount, 7)", "where": "country != 'BR'"},
        "refunded": {"mean": "refund", "weight": "1 + (lower(country) = 'côte')::INT"},
    }
    model = FRAUD | QUIET | {"metrics": metrics, "weight": "w", "segments": {"country": {"max": 1}}}
    predictions, truth, rounds = [], [], [[], [], []]
    for number, (score, amount, country, own, outcomes) in enumerate(drawn):
        predictions.append({"id": number, "score": score, "amount": amount, "country": country, "w": own})
        label = refund = label_weight = refund_weight = None
        for at, outcome in enumerate(outcomes):
            event = {"id": number, "ts": START + (at + 1) * MINUTE}
            if outcome is None:
                label = refund = label_weight = refund_weight = None
                rounds[at].append(event | {"retract": True})
                continue
            label, label_weight = outcome[0], outcome[1] or label_weight
            if outcome[2] is not None:
                refund, refund_weight = outcome[2], outcome[1] or refund_weight
            rounds[at].append(event | dict(zip(("label", "w", "refund"), outcome, strict=True)))
        truth.append(predictions[-1] | {"label": label, "refund": refund, "w": label_weight or own})
        truth[-1]["refund_w"] = truth[-1]["w"] if truth[-1]["w"] != own else refund_weight or own
    rows = pd.DataFrame(truth).astype({"amount": float, "refund": float}).dropna(subset="label")
    frauds, abroad = rows[rows.label == 1], rows[rows.country == "Côte"]
    by_country = pd.Series([{"BR": 1, "Côte": 2}.get(each) for each in rows.country], rows.index, float)
    expected = {
        "dollar_recall": mean_of(frauds, frauds.score >= 0.5, frauds.amount),
        "abroad": mean_of(abroad, (abroad.score - abroad.label) * abroad.amount.fillna(7), abroad.w * 0 + 1),
        "refunded": mean_of(rows.assign(w=rows.refund_w), rows.refund, by_country),
    }
    with tempfile.TemporaryDirectory() as folder, Driver(Path(folder), model | {"values": ["refund"]}) as driver:
        driver.feed(outcomes=rounds[1], at=START + 5 * MINUTE)
        driver.feed([prediction | {"ts": START} for prediction in predictions], rounds[0])
        driver.restart()
        driver.feed(outcomes=rounds[2])
        for found in (driver.total(), summary(driver)):
            assert {name: value_and_n(found["metrics"][name]) for name in expected} == alike(expected)


def payments(size, seed=0):
    random = np.random.default_rng(seed)
    label = random.random(size) < 0.2
    score = 1 / (1 + np.exp(-random.normal(2.5 * label - 1.8, 1.2)))
    columns = {"id": np.arange(size), "ts": START, "score": score, "label": label * 1}
    return pd.DataFrame(columns | {"amount": random.lognormal(4, 1, size)})


def events(table, *columns):
    return table[[*columns] or table.columns].to_dict("records")


def test_a_share_with_sampling_weights_and_repeated_units_has_the_figure_of_the_built_in_metric(tmp_path):
    once = payments(400).assign(unit=lambda rows: rows.id, w=lambda rows: 1 + rows.id % 3)
    rows = pd.concat([once] * 5).assign(id=np.arange(2000))
    with Driver(tmp_path, with_metrics(FRAUD, caught=RECALL) | {"weight": "w"}) as driver:
        driver.feed(events(rows))
        figures = driver.total()["metrics"]
    del figures["recall"]["trivial"]
    assert figures["caught"] == alike(figures["recall"])
    assert figures["caught"]["design_effect"] > 3


@pytest.mark.parametrize(
    ("model", "outputs", "mean", "built_in"),
    [
        ({"task": "regression"}, {"prediction": 2.5}, "abs(prediction - label)", "mae"),
        ({"task": "multiclass", "classes": ["1", "0", "2"]}, {"prediction": "1"}, "label - predicted = 0", "accuracy"),
        ({"task": "multiclass", "classes": ["1", "0", "x"]}, {"prediction": "0"}, "label = '0'", "accuracy"),
        ({"values": {"tip": {"absent": "zero"}}}, {}, "tip", "tip"),
    ],
)
def test_other_tasks_have_their_own_columns(tmp_path, model, outputs, mean, built_in):
    labels = {"labels": {"wait": "1h", "mature_after": "1h"}}
    with Driver(tmp_path, with_metrics(model | labels, own={"mean": mean})) as driver:
        outcomes = [{"id": at, "label" if "task" in model else "tip": int(at % 3 == 0)} for at in range(40)]
        driver.feed([{"id": at, **outputs} for at in range(50)], outcomes)
        driver.advance(START + 2 * HOUR)
        for found in (driver.total(), driver.version()["mature"]):
            assert value_and_n(found["metrics"]["own"]) == alike(value_and_n(found["metrics"][built_in]))


def test_imputed_labels_and_values_count_only_once_mature(tmp_path):
    model = with_metrics(FRAUD, net={"mean": "amount * label - refund"}) | QUIET | {"check_every": "1h"}
    model |= {"labels": {"wait": "1h", "absent": "negative"}, "values": {"refund": {"absent": "zero"}}}
    with Driver(tmp_path, model) as driver:
        outcomes = [{"id": 0, "label": 1, "refund": 2}, {"id": 1, "label": 1}, {"id": 2, "refund": 6}]
        driver.feed([{"id": at, "score": 0.5, "amount": 10} for at in range(4)], outcomes)
        for found in (driver.total(), summary(driver)):
            assert value_and_n(found["metrics"]["net"]) == {"value": 8, "n": 1}
        driver.advance(START + 4 * HOUR)
        for found in (driver.version()["mature"], summary(driver)):
            assert value_and_n(found["metrics"]["net"]) == {"value": (8 + 10 - 6 + 0) / 4, "n": 4}


@pytest.mark.parametrize("held_out", [0.1, 0])
def test_a_hold_out_stands_for_the_blocked_payments_and_without_one_the_metric_is_undefined(tmp_path, held_out):
    rows = payments(12_000)
    rows["action"] = np.where((rows.score < 0.5) | (rows.id % 100 < 100 * held_out), "allow", "block")
    let_through = {"mean": "label = 1", "where": "amount > 0 AND predicted = 0", "weight": "amount"}
    model = with_metrics(FRAUD, dollar_recall=DOLLAR_RECALL, caught=RECALL, let_through=let_through) | QUIET
    model |= {
        "check_every": "1h",
        "labels": {"wait": "1h", "absent": "negative", "possible_where": {"action": "allow"}},
    }
    with Driver(tmp_path, model) as driver:
        chargebacks = rows[(rows.label == 1) & (rows.action == "allow")]
        driver.feed(events(rows, "id", "score", "amount", "action"), events(chargebacks, "id", "label"))
        driver.advance(START + 4 * HOUR)
        mature, of_rows = driver.version()["mature"], summary(driver)
    figures, frauds, passed = mature["metrics"], rows[rows.label == 1], rows[rows.score < 0.5]
    assert values(mature)["let_through"] == pytest.approx(np.average(passed.label, weights=passed.amount))
    assert values(of_rows) == alike(values(mature))
    if held_out:
        truth = np.average(frauds.score >= 0.5, weights=frauds.amount)
        assert figures["dollar_recall"]["low"] < truth < figures["dollar_recall"]["high"]
        is_flagged = chargebacks.score >= 0.5
        by_chance = np.average(is_flagged, weights=chargebacks.amount / np.where(is_flagged, held_out, 1))
        assert figures["dollar_recall"]["value"] == pytest.approx(by_chance, abs=0.02)
        # The built-in metrics divide a busy band of scores further.
        recall = {key: figures["recall"][key] for key in ("value", "low", "high", "n")}
        assert figures["caught"] == pytest.approx(recall, abs=0.002)
    else:
        assert figures["dollar_recall"]["value"] is None
        assert "can get a label" in figures["dollar_recall"]["reason"]


def test_failed_and_null_rows_are_counted_and_leave_the_others_alone(tmp_path):
    metric = {"mean": "code::INT / amount", "weight": "amount", "where": "label = 1"}
    model = with_metrics(FRAUD | QUIET, ratio=metric) | {"features": {"amount": "numeric", "code": "categorical"}}
    good, failed = [(2, 6), (4, 2)], [(2, "x"), (0, 1), (-1, 1), ("12 kg", 1), (2, "0" * 60)]
    nulls, rejected_by_where = [(None, 1), (2, None)], [(2, "x")]
    inputs = [*good, *failed, *nulls, *rejected_by_where]
    with Driver(tmp_path, model) as driver:
        predictions = [{"id": at, "score": 0.5, "amount": a, "code": code} for at, (a, code) in enumerate(inputs)]
        driver.feed(predictions, [{"id": at, "label": int(at < 9)} for at in range(10)])
        for found in (driver.total(), summary(driver)):
            figure = found["metrics"]["ratio"]
            assert [figure[key] for key in ("value", "n", "failed", "nulls")] == [pytest.approx(8 / 6), 2, 5, 2]
        driver.advance(START + MINUTE)
        series = scrape(driver)
        assert {(labels["name"], round(value, 3)) for labels, value in series["custom_metric"]} == {("ratio", 1.333)}
        left_out = {(labels["reason"], n) for labels, n in series["custom_metric_left_out"]}
        assert left_out == {("failed", 5), ("null", 2)}
        notes = " ".join(driver.report()["notes"])
        assert "ratio failed on 5 predictions" in notes
        assert "ratio is NULL for 2 predictions" in notes
        driver.feed(outcomes=[{"id": at, "label": 0} for at in range(2, 9)], at=START + MINUTE)
        assert driver.total()["metrics"]["ratio"].keys() == {"value", "low", "high", "n"}


def test_an_added_or_changed_definition_never_mixes_with_earlier_predictions(tmp_path):
    def scored(number, amount):
        return {"id": number, "score": 0.9, "amount": amount, "fee": amount / 10, "label": 1}

    def own():
        return value_and_n(driver.total()["metrics"]["own"])

    model = FRAUD | QUIET | {"features": {"amount": "numeric", "fee": "numeric"}}
    with Driver(tmp_path, with_metrics(model)) as driver:
        driver.feed([scored(0, 1000)])
        driver.restart(with_metrics(model, own={"mean": "amount * label"}))
        driver.feed([scored(1, 10), scored(2, 30)], [{"id": 0, "label": 0}], at=START + MINUTE)
        assert own() == {"value": 20, "n": 2}
        driver.restart(with_metrics(model, own={"mean": "fee * label"}))
        assert own() == {"value": None, "n": 0}
        driver.feed([scored(3, 70)], [{"id": 1, "label": 0}], at=START + 2 * MINUTE)
        assert own() == {"value": 7, "n": 1}
        assert value_and_n(summary(driver)["metrics"]["own"]) == {"value": 10 / 4, "n": 4}
        driver.restart(with_metrics(model, own={"mean": "amount*label -- as before", "better": "higher"}))
        assert own() == {"value": 15, "n": 2}


def test_a_changed_definition_ends_its_alert_and_starts_its_experiment_again(tmp_path):
    model = FRAUD | {"labels": {"mature_after": "0"}, "windows": ["1d"], "main_metric": "dollar_recall"}
    model |= {"alerts": [{"metric": "dollar_recall", "below": 0.99}]}
    model |= {"experiments": {"e": {"control": "a", "metrics": ["dollar_recall"]}}}

    def control_cases():
        return driver.report()["experiments"]["e"]["traffic"]["a"]["predictions"]

    with Driver(tmp_path, model) as driver:
        driver.feed(events(payments(600).assign(arm=lambda rows: np.where(rows.id % 2, "a", "b"))))
        driver.advance(START + HOUR)
        driver.restart()
        driver.advance(START + 2 * HOUR)
        (alert,) = (each for each in driver.report()["alerts"] if each["metric"] == "dollar_recall")
        assert (alert["ending"], control_cases()) == (None, 300)
        driver.restart(with_metrics(model, dollar_recall=DOLLAR_RECALL | {"weight": "sqrt(amount)"}))
        driver.advance(START + 3 * HOUR)
        (alert,) = (each for each in driver.report()["alerts"] if each["metric"] == "dollar_recall")
        assert alert["ending"] == "removed"
        assert not driver.engine.models[MODEL].experiments.experiments["e"].state.maturity


@pytest.mark.parametrize("is_removed", [False, True])
def test_an_experiment_follows_corrections_while_an_edit_of_its_metric_can_be_undone(tmp_path, is_removed):
    plain = with_metrics(FRAUD) | {"values": ["refund"], "labels": {"mature_after": "0"}}
    model = with_metrics(plain, lost={"mean": "amount * label - coalesce(refund, 0)", "better": "lower"})
    model |= {"experiments": {"e": {"control": "a", "metrics": ["lost"], "cap": {"lost": 100}}}}
    with Driver(tmp_path, model) as driver:
        driver.feed([{"id": at, "arm": "ab"[at % 2], "score": 0.9, "amount": 10, "label": 1} for at in range(4)])
        driver.restart(plain if is_removed else with_metrics(model, lost={"mean": "score", "better": "lower"}))
        unrecorded = {"id": 4, "arm": "a", "score": 0.9, "amount": 50, "label": 1}
        driver.feed([unrecorded], [{"id": 0, "label": 0}, {"id": 2, "refund": 3}], at=START + HOUR)
        driver.restart(model)
        driver.feed(outcomes=[{"id": 0, "label": 1}, {"id": 4, "label": 0}], at=START + 2 * HOUR)
        driver.advance(START + 4 * HOUR)
        report = driver.report()
    found = report["experiments"]["e"]["arms"]["b"]["lost"]
    assert (found["control"], found["control_n"]) == ((10 + 7) / 2, 2)
    assert any("the experiment e lacks 1 events" in note for note in report["notes"])


def test_a_drop_is_judged_only_against_the_same_definition(tmp_path):
    model = {"task": "regression", "bucket": "1h", "windows": ["1d"], "check_every": "1d", "rows": "off"}
    model |= {"labels": {"mature_after": "0"}, "checks": {"metrics": ["own"]}}
    random = np.random.default_rng(0)

    def run(days, mean, level):
        driver.restart(with_metrics(model, own={"mean": mean, "better": "higher"}))
        for day in days:
            labels = enumerate(random.normal(level, 0.5, 100).tolist())
            driver.feed([{"id": f"{day}-{at}", "prediction": 1, "label": y} for at, y in labels], at=START + day * DAY)
        return [alert["metric"] for alert in driver.report()["alerts"] if alert["name"] == "MetricDrop"]

    with Driver(tmp_path, with_metrics(model, own={"mean": "label", "better": "higher"})) as driver:
        assert run(range(9), "label", level=10) == []
        assert run(range(9, 13), "label / 10", level=10) == []
        assert run(range(13, 16), "label / 10", level=3) == ["own"]


@pytest.mark.parametrize("paired", [False, True])
def test_an_experiment_tests_a_ratio_with_the_variance_of_the_delta_method(paired):
    a = payments(3000).assign(version="a")
    b = payments(3000, seed=1).assign(id=a.id + 3000)
    if paired:
        b = a.assign(score=np.clip(a.score + np.random.default_rng(2).normal(0, 0.1, 3000), 0, 1))
    metric = {"mean": "label = 1", "where": "predicted = 1", "weight": "amount * score", "better": "higher"}
    experiment = {"control": "a", "metrics": ["own"], "paired": paired}
    rows = pd.concat([a, b.assign(version="b")]).drop(columns="ts")
    report = monitor.evaluate(rows, experiments={"e": experiment}, **with_metrics(FRAUD, own=metric))

    def influences(arm):
        weight = arm.amount * arm.score * (arm.score >= 0.5)
        value = np.average(arm.label, weights=weight)
        return value, (weight * (arm.label - value) / weight.sum()).to_numpy()

    (control, of_a), (challenger, of_b) = influences(a), influences(b)
    error = np.sqrt(((of_a - of_b) ** 2).sum() if paired else (of_a**2 + of_b**2).sum())
    found = report["experiments"]["e"]["arms"]["b"]["own"]
    assert (found["control"], found["value"]) == pytest.approx((control, challenger))
    assert -ndtri(found["fixed_p"] / 2) == pytest.approx(abs(challenger - control) / error, rel=0.02)


def test_an_experiment_waits_for_a_value_that_its_deciding_metric_reads(tmp_path):
    """The labels come at once, and the refunds six hours later."""
    model = with_metrics(FRAUD, refunded={"mean": "coalesce(refund, 0)", "better": "lower"}) | {"values": ["refund"]}
    model |= {"bucket": "1h", "windows": ["1h"], "check_every": "1h", "checks": {"metrics": []}, "rows": "off"}
    model |= {"experiments": {name: {"control": "a", "metrics": [name]} for name in ("refunded", "accuracy")}}
    with Driver(tmp_path, model | {"labels": {"wait": "12h"}}) as driver:
        for hour in range(30):
            scored = [
                {"id": f"{hour}-{at}", "arm": "ab"[at % 2], "score": 0.9, "label": at % 3 > 0} for at in range(40)
            ]
            refunds = [{"id": f"{hour - 6}-{at}", "refund": 5} for at in range(40 * (hour >= 6))]
            driver.feed(scored, refunds, at=START + hour * HOUR)
        results = driver.report()["experiments"]
    assert results["refunded"]["arms"]["b"]["refunded"]["value"] == 5
    assert results["refunded"]["mature_until"] < results["accuracy"]["mature_until"]


def test_a_covariate_reads_the_weights_of_the_metric():
    random, rows = np.random.default_rng(0), payments(6000).drop(columns="ts")
    rows = rows.assign(version=np.where(rows.id % 2, "a", "b"), before=random.normal(size=6000))
    rows["tip"] = rows.before + random.normal(size=6000)
    model = with_metrics(FRAUD, own={"mean": "tip", "weight": "50", "better": "higher"}) | {"values": ["tip"]}
    experiments = {name: {"control": "a", "metrics": [name], "covariates": {name: "before"}} for name in ("own", "tip")}
    found = monitor.evaluate(rows, experiments=experiments, **model)["experiments"]
    own, built_in = ([found[name]["arms"]["b"][name][key] for key in ("low", "high")] for name in experiments)
    assert own == pytest.approx(built_in, rel=1e-6)


def test_a_model_that_starts_to_miss_only_large_payments_pages_on_dollar_recall_and_names_them():
    report = monitor.evaluate(benchmark.payments(benchmark.FAULT_DAY + 7, 1.5, 7, True), **benchmark.MODEL)
    (alert,) = (alert for alert in report["alerts"] if alert["severity"] == "critical")
    assert (alert["name"], alert["metric"]) == ("MetricDrop", "dollar_recall")
    assert alert["started"] > "2026-01-17"
    assert alert["values"]["usual"] == pytest.approx(0.62, abs=0.04)
    assert [*alert["slices"][0]["where"]] == ["amount"]
    assert alert["slices"][0]["value"] < 0.2


@pytest.mark.parametrize("title", ["large ones missed, amounts with sigma 1.5", "a number that grows with the amount"])
def test_the_interval_covers_the_truth_with_lognormal_amounts(title):
    covered, given = coverage.coverage(coverage.CUSTOM[title], size=1000, runs=400)["custom"]
    assert covered >= 0.93
    assert given == 1


def test_the_terminal_gives_the_metric_by_segment(tmp_path):
    with Driver(tmp_path, FRAUD | {"segments": ["country"]}) as driver:
        caught = {"score": 0.9, "amount": 30, "label": 1, "country": "BR"}
        driver.feed([caught | {"id": 0}, caught | {"id": 1, "score": 0.1, "amount": 10}])
        assert re.search(r"country\W+labelled\W+dollar_recall\W+BR\W+2\W+0\.75", printed(driver.report()))


def test_a_reference_file_has_the_metric(tmp_path):
    rows = payments(500)
    rows.to_csv(tmp_path / "held.csv", index=False)
    with Driver(tmp_path, FRAUD | {"reference": str(tmp_path / "held.csv")}) as driver:
        driver.feed(events(payments(50, seed=1)))
        frauds, offline = rows[rows.label == 1], driver.version()["offline"]
    assert values(offline)["dollar_recall"] == pytest.approx(np.average(frauds.score >= 0.5, weights=frauds.amount))


def test_an_outcome_by_unit_reaches_each_prediction_with_its_own_amount(tmp_path):
    with Driver(tmp_path, FRAUD | {"labels": {"join_on": "unit", "wait": "3d"}}) as driver:
        for day, (score, amount) in enumerate([(0.9, 30), (0.1, 10)]):
            driver.feed([{"id": day, "unit": "u", "score": score, "amount": amount}], at=START + day * DAY)
        driver.feed(outcomes=[{"unit": "u", "label": 1}], at=START + 2 * DAY)
        assert values(driver.total())["dollar_recall"] == 0.75


def test_a_record_keeps_only_the_inputs_that_are_read(tmp_path):
    def size(name, **metrics):
        wide = FRAUD | {"features": {"amount": "numeric", "age": "numeric", "shop": "categorical"}}
        with Driver(tmp_path / name, with_metrics(wide, **metrics)) as driver:
            model = driver.engine.models[MODEL]
            return prediction_dtype(model.settings, model.codebook).itemsize

    assert size("none") == size("no input", caught=RECALL) == size("one", a=DOLLAR_RECALL, b={"mean": "amount"}) - 8


def test_a_model_without_custom_metrics_does_not_import_duckdb():
    code = """if True:
        import sys, monitor.engine.engine, monitor.config.model as config
        config.ModelSettings(task="binary", metrics={}).ml_task.metrics
        sys.exit("duckdb" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
