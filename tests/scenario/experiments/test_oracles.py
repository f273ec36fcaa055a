"""Checks each number of a comparison against scikit-learn, scipy and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import integrate, stats
from scipy.special import expit, softmax
from sklearn import metrics
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportions_ztest

from monitor.experiments.sample_ratio import PRIOR_UNITS, mismatch_evidence
from monitor.stats.sequential import SCALES, ConfidenceSequence, holm
from monitor.tasks.catalogue import task_class
from tests.scenario.checks.serving import TASKS, events, lose_x
from tests.scenario.experiments.trials import rows

ARMS = np.array(["a", "b"])


def scored(random, size=3000):
    arm, label = (random.random(size) < 0.35).astype(int), 1 * (random.random(size) < 0.3)
    return arm, label, expit(random.normal((1.5 + 0.2 * arm) * (label - 0.5))).round(3)


def z_of(p):
    return stats.norm.isf(p / 2)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
def test_each_arm_has_the_value_that_its_version_has(start, random, task):
    """The versions' own metrics are held to scikit-learn and trec_eval elsewhere."""
    cutoffs = {"multiclass": [2], "ranking": [3]}.get(task, [])
    names = [metric.name for metric in task_class(task)(cutoffs=tuple(cutoffs)).metrics if metric.linearization]
    trial = start(TASKS[task], metrics=names)
    served = [row | {"version": "ab"[at // 2 % 2]} for at, row in enumerate(events(random, 1200, task, lose_x))]
    for row in served[::7]:
        del row["relevance" if task == "ranking" else "label"]
    comparison = trial.hour(served)["arms"]["b"]
    a, b = trial.total("a")["metrics"], trial.total("b")["metrics"]
    for name in names:
        assert (comparison[name]["control"], comparison[name]["value"]) == pytest.approx(
            (a[name]["value"], b[name]["value"])
        )
        assert comparison[name]["n"] == b[name]["n"], name
        assert comparison[name]["low"] < b[name]["value"] - a[name]["value"] < comparison[name]["high"], name


def test_proportions_get_the_pooled_z_test(start, random):
    arm, label, score = scored(random)
    trial = start({"task": "binary"}, metrics=["accuracy", "recall", "precision", "f1"])
    trial.hour(rows(version=ARMS[arm], label=label, score=score))
    served = score >= 0.5
    among = {"accuracy": label >= 0, "recall": label == 1, "precision": served, "f1": served | (label == 1)}
    for name, counted in among.items():
        hits = [(served == label)[counted & (arm == each)] for each in (0, 1)]
        _, p = proportions_ztest([each.sum() for each in hits], [len(each) for each in hits])
        assert (trial.compared(name)["fixed_p"], trial.compared(name)["fixed_test"]) == (pytest.approx(p), "z-test")
    f1 = [metrics.f1_score(label[arm == each], served[arm == each]) for each in (0, 1)]
    assert trial.compared("f1")["difference"] == pytest.approx(f1[1] - f1[0])


def test_means_get_welchs_test_and_rmse_that_of_the_squares(start, random):
    arm = np.repeat([0, 1], [400, 130])
    error, spend = random.normal(0, 1 + arm / 8), random.normal(arm, 1 + 4 * arm)
    trial = start({"task": "regression", "values": ["spend"]}, metrics=["rmse", "mae", "spend"])
    trial.hour(rows(version=ARMS[arm], label=10, prediction=10 + error, spend=spend))
    for name, y in {"rmse": error**2, "mae": np.abs(error), "spend": spend}.items():
        expected = stats.ttest_ind(y[arm == 1], y[arm == 0], equal_var=False).pvalue
        assert trial.compared(name)["fixed_p"] == pytest.approx(expected)
        assert trial.compared(name)["fixed_test"] == "Welch's t-test"


def test_auc_gets_delongs_test(start, random):
    arm, label, score = scored(random)
    trial = start({"task": "binary"}, metrics=["auc"])
    trial.hour(rows(version=ARMS[arm], label=label, score=score))
    values, variance = [], 0
    for each in (0, 1):
        wins = (1 + np.sign(score[(arm == each) & (label == 1), None] - score[(arm == each) & (label == 0)])) / 2
        values.append(wins.mean())
        variance += sum(wins.mean(axis).var(ddof=1) / len(wins.mean(axis)) for axis in (0, 1))
    assert z_of(trial.compared()["fixed_p"]) == pytest.approx(abs(values[1] - values[0]) / np.sqrt(variance))


@pytest.mark.parametrize("name", ["f1", "mcc"])
def test_the_error_of_a_multiclass_metric_is_the_bootstraps(start, random, name):
    arm, label = np.arange(1600) % 2, random.choice(3, 1600, p=[0.6, 0.3, 0.1])
    chances = softmax(random.normal((1.5 + arm[:, None] / 2) * np.eye(3)[label]), axis=1)
    trial = start({"task": "multiclass", "classes": [0, 1, 2]}, metrics=[name])
    trial.hour(rows(version=ARMS[arm], label=label, probabilities=chances))
    score = metrics.matthews_corrcoef if name == "mcc" else lambda *pair: metrics.f1_score(*pair, average="macro")
    variance = sum(
        np.var([score(label[at], chances[at].argmax(1)) for at in random.choice(np.flatnonzero(mine), (300, 800))])
        for mine in (arm == 0, arm == 1)
    )
    comparison = trial.compared()
    assert abs(comparison["difference"]) / z_of(comparison["fixed_p"]) == pytest.approx(np.sqrt(variance), rel=0.1)


def test_units_get_the_clustered_error(start, random):
    """The product's 128 groups estimate the clustered standard error to within about 6%."""
    user = random.integers(1500, size=12_000)
    arm, spend = user % 2, random.normal(size=1500)[user] + random.normal(size=len(user))
    trial = start()
    trial.hour(rows(version=ARMS[arm], unit=user, sale=spend + 0.1 * arm))
    model = sm.OLS(spend + 0.1 * arm, sm.add_constant(arm))
    clustered, plain = model.fit(cov_type="cluster", cov_kwds={"groups": user}), model.fit()
    comparison = trial.compared()
    assert comparison["difference"] == pytest.approx(plain.params[1])
    error = abs(comparison["difference"]) / stats.t.isf(comparison["fixed_p"] / 2, 127)
    assert error == pytest.approx(clustered.bse[1], rel=0.15)
    assert comparison["design_effect"] == pytest.approx((error / plain.bse[1]) ** 2, rel=0.01)
    assert clustered.bse[1] > 2 * plain.bse[1]


def test_a_units_copies_of_one_case_add_nothing_to_auc(start, random):
    arm, label, score = scored(random, 1500)
    once, copied = (start({"task": "binary"}, metrics=["auc"]) for _ in range(2))
    once.hour(rows(version=ARMS[arm], label=label, score=score))
    at = np.arange(1500).repeat(4)
    copied.hour(rows(version=ARMS[arm[at]], label=label[at], score=score[at], unit=at))
    assert copied.compared()["detectable"] == pytest.approx(once.compared()["detectable"], rel=0.15)


def test_the_evidence_is_the_mixtures_likelihood_ratio_and_the_interval_its_dual():
    d, variance, n = 0.021, 0.007**2, 9000
    ratios = []
    for scale in SCALES:
        spread = np.sqrt(variance * n / scale)

        def weighted(effect, spread=spread):
            return stats.norm.pdf(d, effect, np.sqrt(variance)) * stats.norm.pdf(effect, 0, spread)

        ratios.append(integrate.quad(weighted, -0.1, 0.1, points=[0, d])[0] / stats.norm.pdf(d, 0, np.sqrt(variance)))
    assert np.exp(ConfidenceSequence(np.array([variance]), np.array([n])).log_evidence(d)) == pytest.approx(
        max(ratios) / 2
    )
    for min_effect in (None, 0.01):
        sequence = ConfidenceSequence(np.array([variance]), np.array([n]), min_effect)
        assert np.exp(sequence.log_evidence(sequence.margin(0.05))) == pytest.approx(20)


def test_the_relative_interval_ends_where_the_test_of_that_ratio_does(start, random):
    arm = np.arange(2000) % 2
    spend = random.normal(-3 + arm, 8)
    trial = start()
    trial.hour(rows(version=ARMS[arm], sale=spend))
    comparison, (a, b) = trial.compared(), (stats.sem(spend[arm == each]) for each in (0, 1))
    errors = (comparison["high"] - comparison["difference"]) / np.hypot(a, b)
    assert comparison["relative"] == pytest.approx(comparison["difference"] / -comparison["control"])
    for end, side in ((comparison["relative_low"], 1), (comparison["relative_high"], -1)):
        gap = comparison["value"] - (1 - end) * comparison["control"]
        assert gap / np.hypot(b, (1 - end) * a) == pytest.approx(side * errors, rel=1e-3)


def test_holm(random):
    p = random.random((7, 5)) ** 4
    assert pytest.approx(np.array([multipletests(column, method="holm")[1] for column in p.T])) == holm(p).T


def test_the_sample_ratios_evidence():
    counts, planned = np.array([4800, 2600, 2650]), np.array([0.5, 0.25, 0.25])
    mixed = stats.dirichlet_multinomial.logpmf(counts, PRIOR_UNITS * planned, counts.sum())
    assert mismatch_evidence(counts, planned) == pytest.approx(mixed - stats.multinomial.logpmf(counts, 10050, planned))
