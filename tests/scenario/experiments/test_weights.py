"""Checks experiments on weighted rows: their figures against scikit-learn and statsmodels, and their verdicts."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

from benchmarks import experiments as benchmark
from benchmarks.analyses import p_values
from monitor import evaluate
from tests.scenario.experiments.trials import rows

ARMS = np.array(["a", "b"])
BINARY = {"task": "binary", "weight": "w"}
SALES = {"values": ["sale"], "weight": "w"}
BY_CLASS = {
    "accuracy": metrics.accuracy_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
    "f1": metrics.f1_score,
    "mcc": metrics.matthews_corrcoef,
}
BY_SCORE = {
    "auc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
    "log_loss": metrics.log_loss,
}


def scored(random, size=3000):
    """Draws arms, labels, scores and weights. The weights depend on the label and on the score."""
    arm, label = (random.random(size) < 0.4).astype(int), 1 * (random.random(size) < 0.4)
    score = expit(random.normal((1.5 + 0.2 * arm) * (label - 0.5))).round(2).clip(0.01, 0.99)
    return arm, label, score, random.lognormal(1 - label + score, 0.5)


def oracle(name, label, score, w):
    if name in BY_SCORE:
        return BY_SCORE[name](label, score, sample_weight=w)
    return BY_CLASS[name](label, score >= 0.5, sample_weight=w)


def error_of(comparison, freedom=np.inf):
    return abs(comparison["difference"]) / stats.t.isf(comparison["fixed_p"] / 2, freedom)


def variance_of_mean(y, w):
    return (w**2 * (y - np.average(y, weights=w)) ** 2).sum() / (w.sum() ** 2 - (w**2).sum())


def kish(w):
    return w.sum() ** 2 / (w**2).sum()


def numbers(result):
    return [value for comparison in result["arms"]["b"].values() for value in comparison.values()]


def test_each_arm_has_scikit_learns_values_and_counts_its_rows(start, random):
    arm, label, score, w = scored(random)
    trial = start(BINARY, metrics=[*BY_CLASS, *BY_SCORE])
    result = trial.hour(rows(version=ARMS[arm], label=label, score=score, w=w))
    for name, comparison in result["arms"]["b"].items():
        expected = [oracle(name, label[mine], score[mine], w[mine]) for mine in (arm == 0, arm == 1)]
        assert [comparison["control"], comparison["value"]] == pytest.approx(expected), name
    accuracy = trial.compared("accuracy")
    assert [accuracy["control_n"], accuracy["n"]] == np.bincount(arm).tolist()
    assert [accuracy["control_effective_n"], accuracy["effective_n"]] == [round(kish(w[arm == at])) for at in (0, 1)]
    assert result["traffic"]["b"] == dict.fromkeys(["predictions", "units", "mature", "compared"], arm.sum())
    assert (result["by_day"]["b"][0]["n"], result["aa"]["quiet"], result["warnings"]) == (arm.sum(), True, [])


def test_a_multiclass_model_has_scikit_learns_values(start, random):
    arm, label = np.arange(1200) % 2, random.choice(3, 1200)
    chances, w = softmax(random.normal(1.5 * np.eye(3)[label]), axis=1), random.lognormal(label, 0.5)
    trial = start({"task": "multiclass", "classes": [0, 1, 2], "weight": "w"}, metrics=["f1"])
    trial.hour(rows(version=ARMS[arm], label=label, probabilities=chances, w=w))
    expected = metrics.f1_score(label[1::2], chances[1::2].argmax(1), average="macro", sample_weight=w[1::2])
    assert trial.compared()["value"] == pytest.approx(expected)


def test_a_mean_has_the_robust_error_even_if_its_values_share_one_cell(start, random):
    """The heavy rows vary most, and all values are near 1,000, so a cell's typical weight would not do."""
    arm, w = np.arange(2000) % 2, random.choice([0, 0.5, 1, 8], 2000)
    error = 1000 + random.normal(arm / 4, 1 + w)
    model = {"task": "regression", "values": ["sale"], "weight": "w"}
    trial = start(model, metrics=["mae", "rmse", "sale"], cap={"sale": 1002})
    trial.hour(rows(version=ARMS[arm], label=0, prediction=error, sale=error, w=w))
    rmse = metrics.root_mean_squared_error(0 * error[1::2], error[1::2], sample_weight=w[1::2])
    assert trial.compared("rmse")["value"] == pytest.approx(rmse, rel=1e-9)
    for name, y in {"mae": error, "sale": np.minimum(error, 1002)}.items():
        fit = sm.WLS(y, sm.add_constant(arm), weights=w).fit(cov_type="HC0")
        assert trial.compared(name)["difference"] == pytest.approx(fit.params[1], rel=1e-3)
        assert error_of(trial.compared(name), 600) == pytest.approx(fit.bse[1], rel=0.005)


def test_auc_has_delongs_error_under_the_weights(start, random):
    arm, label, score, w = scored(random)
    trial = start(BINARY, metrics=["auc"])
    trial.hour(rows(version=ARMS[arm], label=label, score=score, w=w))
    variance = 0
    for each in (0, 1):
        p, n = (arm == each) & (label == 1), (arm == each) & (label == 0)
        wins = (1 + np.sign(score[p, None] - score[n])) / 2
        variance += variance_of_mean(np.average(wins, 1, w[n]), w[p])
        variance += variance_of_mean(np.average(wins, 0, w[p]), w[n])
    assert error_of(trial.compared()) == pytest.approx(np.sqrt(variance))


def test_units_get_the_clustered_error(start, random):
    user = random.integers(1500, size=9000)
    arm, w = user % 2, random.lognormal(0, 0.7, 1500)[user]
    spend = random.normal(size=1500)[user] + random.normal(0.1 * arm)
    trial = start(SALES)
    trial.hour(rows(version=ARMS[arm], unit=user, sale=spend, w=w))
    model = sm.WLS(spend, sm.add_constant(arm), weights=w)
    clustered, by_row = model.fit(cov_type="cluster", cov_kwds={"groups": user}), model.fit(cov_type="HC0")
    error = error_of(trial.compared(), 127)
    assert error == pytest.approx(clustered.bse[1], rel=0.15)
    assert trial.compared()["design_effect"] == pytest.approx((error / by_row.bse[1]) ** 2, rel=0.01)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("weight", [1, 20])
def test_equal_weights_change_no_figure(start, random, paired, weight):
    _, label, _, _ = scored(random, 1000)
    ids, arm = np.divmod(np.arange(2000), 2)
    score = expit(random.normal(label[ids] - 0.5))
    events = rows(id=ids if paired else np.arange(2000), version=ARMS[arm], label=label[ids], score=score, w=weight)
    settings = {"metrics": ["accuracy", "log_loss", "auc", "mcc"], "paired": paired, "split": {"a": 1, "b": 1}}
    plain, weighted = (start(model, **settings).hour(events) for model in ({"task": "binary"}, BINARY))
    assert numbers(weighted) == pytest.approx(numbers(plain))
    assert weighted["summary"] == plain["summary"]
    if paired:
        assert weighted["agreement"]["b"] == pytest.approx(plain["agreement"]["b"])


def test_a_shadow_pair_has_the_larger_of_its_two_weights(start, random):
    """The control logs every id. The challenger logs the positives, and one negative in five."""
    label = 1 * (random.random(4000) < 0.2)
    a, b = expit(random.normal([[1.5], [1.8]] * (label - 0.5))).round(2).clip(0.01, 0.99)
    kept = np.flatnonzero((label == 1) | (random.random(4000) < 0.2))
    w = np.where(label, 1.0, 5.0)[kept]
    trial = start(BINARY, metrics=["accuracy", "auc"], paired=True)
    trial.feed(rows(id=np.arange(4000), version="a", label=label, score=a))
    label, a, b = label[kept], a[kept], b[kept]
    result = trial.hour(rows(id=kept, version="b", label=label, score=b, w=w))
    for name, comparison in result["arms"]["b"].items():
        expected = [oracle(name, label, score, w) for score in (a, b)]
        assert [comparison["control"], comparison["value"], comparison["n"]] == pytest.approx([*expected, len(kept)])
    gain = 1.0 * ((b >= 0.5) == label) - ((a >= 0.5) == label)
    assert error_of(trial.compared(), kish(w) - 1) == pytest.approx(np.sqrt(variance_of_mean(gain, w)))
    assert result["consensus"]["auc"]["value"] == pytest.approx(oracle("auc", label, (a + b) / 2, w), abs=1e-3)
    agrees, agreement = 1.0 * ((a >= 0.5) == (b >= 0.5)), result["agreement"]["b"]
    assert (agreement["value"], agreement["n"]) == (pytest.approx(np.average(agrees, weights=w)), len(kept))
    assert agreement["high"] - agreement["low"] == pytest.approx(3.92 * np.sqrt(variance_of_mean(agrees, w)), rel=0.02)


@pytest.mark.parametrize("paired", [False, True])
def test_weights_that_outcomes_bring_and_correct_give_the_figures_of_the_last_ones(start, random, paired):
    ids, arm = np.divmod(np.arange(2000), 2) if paired else (np.arange(2000), np.arange(2000) % 2)
    _, label, _, w = scored(random, ids[-1] + 1)
    w[::3], every_id = 1, np.unique(ids)
    served = {"id": ids, "version": ARMS[arm], "score": expit(random.normal(label[ids] - 0.5)), "unit": ids // 2}
    at_once, corrected = (start(BINARY, metrics=["log_loss", "auc"], paired=paired) for _ in range(2))
    expected = at_once.hour(rows(**served, label=label[ids], w=w[ids]))
    before = corrected.hour(rows(**served), rows(id=every_id, label=label, w=random.choice([1, 7], len(w))))
    corrected.restart()
    corrected.hour(outcomes=rows(id=every_id, label=label, w=w))
    result = corrected.hour()
    assert numbers(result) == pytest.approx(numbers(expected))
    assert numbers(before) != pytest.approx(numbers(expected))
    assert result["agreement"] == before["agreement"]


def sampled_by_label(random):
    """Arm b is truly worse, but logs only one in twenty of its cases without a sale."""
    arm = np.arange(24_000) % 2
    sale = 1 * (random.random(len(arm)) < np.where(arm, 0.1, 0.25))
    w = np.where((arm == 1) & (sale == 0), 20, 1)
    kept = random.random(len(arm)) < 1 / w
    return rows(version=ARMS[arm[kept]], sale=sale[kept], w=w[kept])


def test_ignoring_the_weights_names_the_wrong_winner(start, random):
    events = sampled_by_label(random)
    assert start({"values": ["sale"]}).hour(events)["winner"] == "b"
    result = start(SALES, split={"a": 1, "b": 1}).hour(events)
    assert (result["winner"], result["sample_ratio"]["mismatch"]) == ("a", False)
    assert result["arms"]["b"]["sale"]["low"] < -0.15 < result["arms"]["b"]["sale"]["high"]


def test_weights_that_come_after_a_verdict_take_it_back(start, random):
    """Both arms truly sell at 20%. The corrections change no value and no number of rows."""
    arm = np.repeat([0, 1], 1000)
    sale = 1 * (random.random(2000) < np.where(arm, 0.5, 0.2))
    trial, ids = start(SALES), np.arange(2000)
    assert trial.hour(rows(id=ids, version=ARMS[arm], sale=sale))["winner"] == "b"
    trial.hour(outcomes=rows(id=ids[(arm == 1) & (sale == 0)], sale=0, w=4))
    assert (trial.hour()["verdict"], trial.compared()["p"]) == ("running", 1)


def test_the_guards_count_effective_cases_and_events(start, random):
    arm = np.arange(4000) % 2
    few_heavy_rows = start(SALES)
    result = few_heavy_rows.hour(rows(version=ARMS[arm], sale=random.normal(arm), w=np.repeat([200, 1], [20, 3980])))
    assert result["verdict"] == "collecting"
    assert "2,000 and 2,000 cases. Their weights are unequal, so they count as 40 and 40." in result["summary"]
    # Three sales of weight 20 are 3% of an arm by weight, and yet only three events.
    sale = 1 * np.isin(np.arange(4000), [1, 3, 5])
    few_heavy_sales = start(SALES)
    few_heavy_sales.hour(rows(version=ARMS[arm], sale=sale, w=1 + 19 * sale))
    assert "rarer outcome" in few_heavy_sales.compared()["waiting_for"]


def test_a_small_arm_that_has_met_no_heavy_row_yet_does_not_win(start):
    """One false positive in 20 is logged. Arm b should have about 3 of them by now, and by chance has none."""
    arm, label = np.repeat([0, 0, 1], [5000, 120, 130]), np.repeat([1, 0, 1], [5000, 120, 130])
    trial = start(BINARY, metrics=["precision"])
    result = trial.hour(rows(version=ARMS[arm], score=0.9, label=label, w=np.where(label, 1, 20)))
    assert (result["verdict"], trial.compared()["value"]) == ("collecting", 1)


@pytest.mark.parametrize(
    ("counts", "weights", "mismatch"),
    [((400, 4000), (10, 1), False), ((2000, 2000), (2, 1), True), ((2400, 1600), (20, 20), True)],
)
def test_the_sample_ratio_is_that_of_the_traffic_that_the_rows_stand_for(start, counts, weights, mismatch):
    arm = np.repeat([0, 1], counts)
    trial = start(SALES, split={"a": 1, "b": 1})
    ratio = trial.hour(rows(version=ARMS[arm], w=np.take(weights, arm)))["sample_ratio"]
    assert (ratio["mismatch"], tuple(ratio["units"].values())) == (mismatch, counts)
    assert ratio["shares"]["a"] == pytest.approx(counts[0] * weights[0] / np.dot(counts, weights))


def test_heavy_weights_do_not_make_chance_a_mismatch(start):
    arm = np.repeat([0, 1], [1030, 970])
    assert start(SALES, split={"a": 1, "b": 1}).hour(rows(version=ARMS[arm], w=1000))["sample_ratio"]["p"] > 0.5


@pytest.mark.parametrize(("users_of_b", "mismatch"), [(1000, False), (200, True)])
def test_the_sample_ratio_of_repeating_units_whose_rows_are_sampled(start, random, users_of_b, mismatch):
    """Each user makes 5 predictions. Arm a logs one in five of them, and so shows two thirds of its 1,000 users."""
    user = np.arange(1000 + users_of_b).repeat(5)
    arm = 1 * (user >= 1000)
    w = np.where(arm, 1, 5)
    kept = random.random(len(w)) < 1 / w
    trial = start(SALES, split={"a": 1, "b": 1})
    result = trial.hour(rows(version=ARMS[arm[kept]], unit=user[kept], w=w[kept]))
    assert result["sample_ratio"]["mismatch"] == mismatch


def test_a_ramp_that_only_the_weights_show_is_stratified(start, random):
    """Both arms log 1,000 rows an hour, while b goes from 5% of the traffic to half, and sales from 10% to 30%."""
    trial, arm = start(SALES), np.arange(2000) % 2
    for weights, rate in (([19, 1], 0.1), ([10, 10], 0.3)):
        result = trial.hour(rows(version=ARMS[arm], sale=1 * (random.random(2000) < rate), w=np.take(weights, arm)))
    assert (result["strata"], result["verdict"], trial.compared()["n"]) == (2, "running", 2000)
    assert (trial.compared()["control"], trial.compared()["value"]) == pytest.approx((0.2, 0.2), abs=0.025)


@pytest.mark.parametrize(("weight", "warned"), [(10, False), (5, True)])
def test_arms_may_be_labelled_at_different_rates_if_the_weights_make_up_for_it(start, random, weight, warned):
    arm, label, score, _ = scored(random, 6000)
    ids = np.flatnonzero((arm == 0) | (random.random(6000) < 0.1))
    trial = start(BINARY, metrics=["accuracy"])
    served = rows(id=np.arange(6000), version=ARMS[arm], score=score)
    trial.hour(served, rows(id=ids, label=label[ids], w=np.where(arm[ids], weight, 1)))
    assert ("uneven_outcomes" in trial.warnings) == warned


@pytest.mark.parametrize(
    ("make", "effect"), [(benchmark.downsampled_negatives, 0.4), (benchmark.lognormal_weights, 0.08)]
)
def test_constant_looking_seldom_finds_a_false_winner_and_finds_a_real_one(make, effect):
    def decides(seed, **changes):
        return (p_values(make(np.random.default_rng(seed), analyses=40, **changes))[0] <= 0.05).any()

    assert np.mean([decides(seed) for seed in range(80)]) < 0.05
    assert np.mean([decides(seed, effect=effect) for seed in range(10)]) >= 0.9


@pytest.mark.parametrize("paired", [False, True])
def test_the_weight_of_a_review_is_not_that_of_a_sale(random, paired):
    ids = np.arange(400)
    score, label, w, sale = random.random(400).round(2), ids // 2 % 2, random.choice([1, 9], 400), random.random(400)
    sent = np.tile(ids, 2) if paired else ids
    arm = np.repeat([0, 1], 400) if paired else ids % 2
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(ids, "s")
    predictions = pd.DataFrame({"id": sent, "ts": times[sent], "version": ARMS[arm], "score": score[sent]})
    events = pd.DataFrame({"id": ids, "ts": times})
    outcomes = pd.concat([events.assign(label=label, w=w), events.assign(sale=sale)])
    experiment = {"control": "a", "metrics": ["accuracy", "sale"], "paired": paired}
    report = evaluate(predictions, outcomes, experiments={"e": experiment}, **BINARY | SALES)
    found, own = report["experiments"]["e"]["arms"]["b"], sent[arm == 1]
    assert found["accuracy"]["value"] == pytest.approx(oracle("accuracy", label[own], score[own], w[own]))
    assert found["sale"]["value"] == pytest.approx(sale[own].mean())
