"""Metrics under selective labels, from JSON events to the report, against scikit-learn on all the rows."""

import re

import numpy as np
import pytest
from sklearn import metrics

from benchmarks.selective_jobs import CLASSIFIER, TOPICS, Cases, Model
from monitor import evaluate
from monitor.core.times import DAY, HOUR, MINUTE
from tests.driver import MODEL, START, Driver, printed, values
from tests.series import report_series

MARKED = {"task": "binary", "labels": {"wait": "1h", "absent": "negative", "possible_where": {"do.it": ["allow", 2]}}}
FRAUD = Model((0.9, 0.1), 2.5)


def evaluated(cases, is_labelled, settings=None, **columns):
    """Evaluates rows without times, all of which are mature. Returns the report and the version's part of it."""
    classes, table = cases.output.shape[1], {"id": np.arange(len(cases.label)), **columns}
    if classes == 1:
        table["score"], task = cases.output[:, 0], {"task": "binary"}
    else:
        table["probabilities"], task = cases.output.tolist(), {"task": "multiclass", "classes": [*range(classes)]}
        task["classes"] = [str(name) for name in task["classes"]]
    outcomes = {"id": table["id"][is_labelled], "label": cases.label[is_labelled]}
    report = evaluate(table, outcomes, **task, **settings or {})
    return report, report["models"]["model"]["versions"]["default"]


def holds(summary, name, truth):
    return summary["metrics"][name]["low"] <= truth <= summary["metrics"][name]["high"]


def test_a_review_of_the_unsure_cases_is_corrected_in_all_traffic_and_in_a_hard_segment():
    random = np.random.default_rng(1)
    cases = CLASSIFIER.draw(random, 30_000)
    is_hard = random.random(30_000) < np.where(cases.confidence < 0.9, 0.8, 0.2)
    is_labelled = random.random(30_000) < np.where(cases.confidence < 0.77, 0.8, 0.05)
    report, version = evaluated(cases, is_labelled, {"segments": ["hard"]}, hard=is_hard)
    mature, right = version["mature"], cases.served == cases.label
    assert right[is_labelled].mean() < right.mean() - 0.15
    assert (mature["adjusted"], mature["labelled"]) == (True, is_labelled.sum())
    assert np.sum(mature["confusion"]["counts"]) == is_labelled.sum()
    assert values(mature)["accuracy"] == pytest.approx(right.mean(), abs=0.01)
    assert holds(mature, "recall", metrics.recall_score(cases.label, cases.served))
    assert holds(mature, "auc", metrics.roc_auc_score(cases.label, cases.output[:, 0]))
    hard = version["segments"]["hard"]["true"]["mature"]
    assert hard["adjusted"]
    assert holds(hard, "accuracy", right[is_hard].mean())
    assert not holds(hard, "accuracy", right.mean())
    assert any("The metrics are adjusted" in note for note in report["notes"])
    assert "‡ Adjusted" in printed(report)
    assert "‡ Adjusted" in report.html


@pytest.mark.parametrize("by", ["confidence", "class served"])
def test_a_multiclass_review_is_corrected(by):
    random = np.random.default_rng(2)
    cases = TOPICS.draw(random, 20_000)
    is_likely = cases.confidence < 0.7 if by == "confidence" else cases.served == 4
    mature = evaluated(cases, random.random(20_000) < np.where(is_likely, 0.9, 0.08))[1]["mature"]
    assert mature["adjusted"]
    assert holds(mature, "accuracy", metrics.accuracy_score(cases.label, cases.served))
    assert holds(mature, "recall", metrics.recall_score(cases.label, cases.served, average="macro"))
    assert holds(mature, "log_loss", metrics.log_loss(cases.label, cases.output))
    assert holds(mature, "accuracy_at_2", metrics.top_k_accuracy_score(cases.label, cases.output, k=2))
    assert mature["metrics"]["auc"]["value"] is None
    assert "cannot be corrected" in mature["metrics"]["auc"]["reason"]


@pytest.mark.parametrize(
    ("model", "chances"),
    [(CLASSIFIER, [0.1, 0.1]), (CLASSIFIER, [0.3, 0.9]), (CLASSIFIER, [0, 0.8]), (TOPICS, [0.2, 0.2, 0.2, 0.9, 0.9])],
)
def test_labels_that_are_fair_or_depend_on_the_true_class_are_not_weighted_by_score(model, chances):
    random = np.random.default_rng(3)
    cases = model.draw(random, 10_000)
    chosen = random.random(10_000) < np.array(chances)[cases.label]
    report, version = evaluated(cases, chosen)
    assert "adjusted" not in version["mature"]
    assert values(version["mature"])["accuracy"] == (cases.label == cases.served)[chosen].mean()
    assert any("depend on the true class" in note for note in report["notes"]) == (len(set(chances)) > 1)


@pytest.mark.parametrize(("longest_delay", "is_adjusted"), [(3 * HOUR, False), (HOUR // 2, True)])
def test_labels_that_miss_the_wait_are_not_taken_for_a_sample(longest_delay, is_adjusted):
    random = np.random.default_rng(9)
    cases = CLASSIFIER.draw(random, 3_000)
    is_slow, ids = cases.confidence > 0.9, np.arange(3_000)
    delay = (random.random(3_000) * np.where(is_slow, longest_delay, MINUTE)).astype(np.int64)
    sent = ~is_slow | (delay > HOUR) | (random.random(3_000) < (0.3 if is_adjusted else 1))
    # One more prediction, days later, lets the others mature.
    predictions = {"id": [*ids, -1], "ts": [*[START] * 3_000, START + 3 * DAY], "score": [*cases.output[:, 0], 0.5]}
    outcomes = {"id": ids[sent], "ts": START + delay[sent], "label": cases.label[sent]}
    report = evaluate(predictions, outcomes, task="binary", labels={"wait": "1h"})
    assert ("adjusted" in report["models"]["model"]["versions"]["default"]["mature"]) == is_adjusted


def test_given_weights_are_not_corrected_again():
    random = np.random.default_rng(4)
    cases = CLASSIFIER.draw(random, 5_000)
    chance = np.where(cases.confidence < 0.8, 1, 0.1)
    chosen = random.random(5_000) < chance
    mature = evaluated(cases, chosen, {"weight": "w"}, w=1 / chance)[1]["mature"]
    expected = np.average((cases.label == cases.served)[chosen], weights=1 / chance[chosen])
    assert "adjusted" not in mature
    assert values(mature)["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("has_chance", [False, True])
def test_a_review_is_corrected_once_under_weights_that_are_amounts(has_chance):
    random = np.random.default_rng(4)
    cases, amount = CLASSIFIER.draw(random, 20_000), random.lognormal(3, 1, 20_000)
    chance = np.where(cases.confidence < 0.8, 0.8, 0.05)
    weight = amount / chance if has_chance else amount
    mature = evaluated(cases, random.random(20_000) < chance, {"weight": "w"}, w=weight)[1]["mature"]
    assert ("adjusted" in mature) != has_chance
    assert holds(mature, "accuracy", metrics.accuracy_score(cases.label, cases.served, sample_weight=amount))
    assert holds(mature, "auc", metrics.roc_auc_score(cases.label, cases.output[:, 0], sample_weight=amount))


def test_no_weight_makes_up_for_a_class_that_is_never_reviewed():
    random = np.random.default_rng(5)
    cases = CLASSIFIER.draw(random, 3_000)
    is_reviewed = (cases.served == 1) & (random.random(3_000) < 0.5)
    mature = evaluated(cases, is_reviewed, {"weight": "w"}, w=random.lognormal(3, 1, 3_000))[1]["mature"]
    assert values(mature)["recall"] is None


def test_scores_that_are_never_reviewed_leave_undefined_only_what_needs_them():
    cases = CLASSIFIER.draw(np.random.default_rng(5), 3_000)
    report, version = evaluated(cases, cases.served == 1)
    mature = version["mature"]
    assert values(mature)["precision"] == metrics.precision_score(cases.label, cases.served)
    for name in ("recall", "accuracy", "auc", "false_omission_rate"):
        reason = "no prediction in some range of scores has a label"
        assert mature["metrics"][name] == {"value": None, "low": None, "high": None, "n": 0, "reason": reason}
    assert not {"curve", "thresholds", "trivial"} & mature.keys()
    assert re.search(f"Some figures of accuracy.* are undefined, since {reason}", " ".join(printed(report).split()))
    assert f"no curves, since {reason}" in report.html


def payments(cases, is_allowed):
    """Returns the predictions, and the chargebacks of those that were allowed."""
    predictions = [
        {"id": at, "score": score, "do": {"it": "ALLOW" if allowed else "block"}}
        for at, (score, allowed) in enumerate(zip(cases.output[:, 0].tolist(), is_allowed, strict=True))
    ]
    return predictions, [{"id": at, "label": 1} for at in np.flatnonzero(is_allowed & (cases.label == 1)).tolist()]


@pytest.mark.parametrize("blocked_from", [0.2, 0.5, 0.8])
def test_a_hold_out_stands_for_the_blocked_cases_wherever_blocking_starts(tmp_path, blocked_from):
    random = np.random.default_rng(6)
    cases = FRAUD.draw(random, 12_000)
    is_allowed = (cases.output[:, 0] < blocked_from) | (random.random(12_000) < 0.2)
    with Driver(tmp_path, MARKED) as driver:
        driver.feed(*payments(cases, is_allowed))
        driver.advance(START + 2 * HOUR)
        driver.restart()
        mature = driver.version()["mature"]
    counts = mature["predictions"], mature["labelled"], mature["unlabellable"]
    assert mature["adjusted"]
    assert counts == (12_000, is_allowed.sum(), (~is_allowed).sum())
    recall = metrics.recall_score(cases.label, cases.served)
    assert holds(mature, "recall", recall)
    assert values(mature)["recall"] == pytest.approx(recall, abs=0.05)
    assert holds(mature, "precision", metrics.precision_score(cases.label, cases.served))


@pytest.mark.parametrize("output", ["score", "prediction"])
@pytest.mark.parametrize("of_held_out", [1, 10], ids=["only an amount", "with the hold-out's weight"])
def test_a_hold_out_counts_once_beside_the_weight_of_an_amount(output, of_held_out):
    random = np.random.default_rng(10)
    cases = FRAUD.draw(random, 20_000)
    amount, is_held_out = random.lognormal(3 + cases.label, 0.7), (cases.served == 1) & (random.random(20_000) < 0.1)
    is_allowed, ids = (cases.served == 0) | is_held_out, np.arange(20_000)
    predictions = {"id": ids, output: cases.output[:, 0] if output == "score" else cases.served}
    predictions |= {
        "action": np.where(is_allowed, "allow", "block"),
        "w": amount * np.where(is_held_out, of_held_out, 1),
    }
    charged = ids[is_allowed & (cases.label == 1)]
    labels = {"absent": "negative", "possible_where": {"action": "allow"}}
    report = evaluate(predictions, {"id": charged, "label": charged * 0 + 1}, task="binary", weight="w", labels=labels)
    mature = report["models"]["model"]["versions"]["default"]["mature"]
    recall = metrics.recall_score(cases.label, cases.served, sample_weight=amount)
    assert ("adjusted" in mature) == (of_held_out == 1)
    assert holds(mature, "recall", recall)
    assert values(mature)["recall"] == pytest.approx(recall, abs=0.05)


@pytest.mark.parametrize("reviewed_below", [1, 0.9])
def test_a_review_of_whole_customers_leaves_a_gap_only_where_none_is_reviewed(reviewed_below):
    random = np.random.default_rng(13)
    customers = CLASSIFIER.draw(random, 3_000)
    chance = np.where(customers.confidence < 0.8, 0.6, 0.06) * (customers.confidence <= reviewed_below)
    cases, is_reviewed = Cases(customers.label.repeat(8), customers.output.repeat(8, 0)), random.random(3_000) < chance
    mature = evaluated(cases, is_reviewed.repeat(8), unit=np.arange(3_000).repeat(8))[1]["mature"]
    if reviewed_below == 1:
        assert holds(mature, "accuracy", metrics.accuracy_score(cases.label, cases.served))
    else:
        assert "no prediction in some range" in mature["metrics"]["accuracy"]["reason"]


def recall_of_chargebacks(is_charged, **columns):
    ids = np.arange(len(is_charged))
    outcomes = {"id": ids[is_charged], "label": np.ones(is_charged.sum(), int)}
    settings = {"task": "binary", "labels": {"absent": "negative"}} | ({"weight": "w"} if "w" in columns else {})
    report = evaluate({"id": ids} | columns, outcomes, **settings)
    return values(report["models"]["model"]["versions"]["default"]["mature"])["recall"]


def test_blocking_is_seen_beside_weights_unless_they_make_up_for_it():
    random = np.random.default_rng(11)
    cases = FRAUD.draw(random, 20_000)
    is_allowed = (cases.served == 0) | (random.random(20_000) < 0.05)
    is_charged, score = is_allowed & (cases.label == 1), cases.output[:, 0]
    assert recall_of_chargebacks(is_charged, score=score, w=random.lognormal(3, 1, 20_000)) is None
    made_up = recall_of_chargebacks(is_charged, score=score, w=np.where(cases.served == 1, 20 * is_allowed, 1))
    assert made_up == pytest.approx(metrics.recall_score(cases.label, cases.served), abs=0.06)


def test_a_model_that_is_inverted_from_the_start_is_not_excused_as_blocking():
    cases = FRAUD.draw(np.random.default_rng(12), 10_000)
    is_fraud, recall = cases.label == 1, metrics.recall_score(cases.label, 1 - cases.served)
    assert recall_of_chargebacks(is_fraud, score=np.round(1 - cases.output[:, 0], 2)) == pytest.approx(recall, abs=0.01)
    assert recall_of_chargebacks(is_fraud, prediction=1 - cases.served) == pytest.approx(recall)
    assert recall_of_chargebacks(is_fraud & (cases.served == 0), prediction=cases.served) is None


def test_a_few_flagged_customers_who_stay_are_not_taken_for_blocked_cases():
    score = np.repeat([0.02, 0.3, 0.6], [300, 20, 5])
    has_left = np.isin(np.arange(325), [*range(6), *range(300, 306)])
    is_charged, score, customer = (each.repeat(30) for each in (has_left, score, np.arange(325)))
    assert recall_of_chargebacks(is_charged, score=score) is None
    assert recall_of_chargebacks(is_charged, score=score, unit=customer) == 0


def test_prometheus_marks_the_windows_that_are_adjusted(tmp_path):
    random = np.random.default_rng(2)
    scores = random.random(6_000)
    is_reviewed = random.random(6_000) < np.where(scores > 0.5, 0.9, 0.1)
    events = [
        {"id": at, "score": score} | ({"label": int(random.random() < score)} if reviewed else {})
        for at, (score, reviewed) in enumerate(zip(scores.tolist(), is_reviewed, strict=True))
    ]
    settings = {"task": "binary", "windows": ["6h"], "labels": {"wait": "1h"}}
    with Driver(tmp_path, settings) as driver:
        driver.feed(events)
        driver.advance(START + 3 * HOUR)
        assert driver.version()["windows"]["6h"]["adjusted"]
        series = report_series(driver.report(), {MODEL: driver.engine.models[MODEL].view()}, [])
        marks = {each.family.name: each.value for each in series if each.labels.get("basis") == "mature"}
    assert marks["window_adjusted"] == 1


def test_without_a_hold_out_no_limit_judges_what_cannot_be_known_and_stray_labels_are_counted(tmp_path):
    cases = FRAUD.draw(np.random.default_rng(7), 3_000)
    predictions, chargebacks = payments(cases, cases.served == 0)
    appeals = [{"id": at, "label": 0} for at in np.flatnonzero(cases.served == 1)[:5].tolist()]
    limits = [{"metric": "recall", "below": 0.3, "window": "6h"}]
    with Driver(tmp_path, MARKED | {"alerts": limits}) as driver:
        driver.feed(predictions, chargebacks + appeals)
        driver.feed(outcomes=[{"id": appeals[0]["id"], "retract": True}], at=START + MINUTE)
        driver.advance(START + 2 * HOUR)
        report, model, version = driver.report(), driver.model(), driver.version()
        series = report_series(report, {MODEL: driver.engine.models[MODEL].view()}, [])
        assert {each.value for each in series if each.family.name == "window_unlabellable"} == {cases.served.sum()}
    for summary in (version["mature"], version["total"], version["windows"]["6h"], version["provisional"]["6h"]):
        assert "can get a label" in summary["metrics"]["recall"]["reason"]
        assert values(summary)["precision"] is None
        assert summary["confusion"]["counts"][0][1] == 0
        assert "adjusted" not in summary
    assert values(version["mature"])["false_omission_rate"] == cases.label[cases.served == 0].mean()
    assert values(version["mature"])["selection_rate"] == cases.served.mean()
    assert (model["irregular"], report["alerts"]) == ({"labels_not_possible": 4}, [])


def test_maturity_does_not_wait_for_labels_that_cannot_come(tmp_path):
    cases = FRAUD.draw(np.random.default_rng(8), 2_000)
    predictions, _ = payments(cases, cases.served == 0)
    labels = [{"id": at, "label": int(cases.label[at])} for at in np.flatnonzero(cases.served == 0).tolist()]
    with Driver(tmp_path, MARKED | {"labels": {"possible_where": MARKED["labels"]["possible_where"]}}) as driver:
        driver.feed(predictions)
        driver.feed(outcomes=labels, at=START + MINUTE)
        driver.advance(START + DAY)
        assert driver.model()["mature_after_seconds"] < 120


def test_a_reference_file_needs_no_column_for_possible_where(tmp_path):
    (tmp_path / "test.csv").write_text("score,label\n0.9,1\n0.8,0\n0.1,1\n0.2,1\n")
    with Driver(tmp_path, MARKED | {"reference": str(tmp_path / "test.csv")}) as driver:
        driver.feed([{"id": 1, "score": 0.3}])
        assert driver.version()["offline"]["metrics"]["recall"]["value"] == 1 / 3
        assert any("no prediction passes" in note for note in driver.report()["notes"])


def test_metrics_that_need_negatives_are_undefined_while_only_positives_have_labels():
    random = np.random.default_rng(0)
    rows, score = np.arange(2000), random.random(2000)
    is_fraud, is_new = random.random(2000) < score / 2, rows >= 1800
    times = START + rows * MINUTE
    report = evaluate(
        {"id": rows, "ts": times, "score": score, "version": np.where(is_new, "new", "old")},
        {"id": rows[is_fraud], "ts": times[is_fraud], "label": np.ones(is_fraud.sum(), int)},
        task="binary",
        labels={"wait": "6h", "absent": "negative"},
        alerts=[{"metric": "false_omission_rate", "above": 0.5, "basis": "provisional", "window": "6h", "min_n": 5}],
    )
    versions = report["models"]["model"]["versions"]
    young = versions["new"]["total"]
    assert {name for name, value in values(young).items() if value is not None} == {"recall", "selection_rate"}
    assert values(young)["recall"] == pytest.approx(metrics.recall_score(is_fraud[is_new], score[is_new] >= 0.5))
    assert ("only positives" in young["metrics"]["precision"]["reason"], "thresholds" in young) == (True, False)
    assert "MetricThreshold" not in {alert["name"] for alert in report["alerts"]}
    mature = slice(versions["old"]["mature"]["predictions"])
    expected = metrics.precision_score(is_fraud[mature], score[mature] >= 0.5)
    assert values(versions["old"]["mature"])["precision"] == pytest.approx(expected)
