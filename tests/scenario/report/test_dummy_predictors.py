"""Tests the scores of dummy predictors, which ignore their input, and the note on a model that does no better."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor

from monitor.core.times import HOUR, MINUTE
from tests.driver import START, Driver
from tests.scenario.report.samples import CLASSES, DRAW, TASKS, binary, multiclass, report_of, rows, total_of
from tests.unit.metrics import oracles

TEXTBOOK = {
    "random": (0.905, 0.05, 0.05, 0.05),
    "random_0.5": (0.5, 0.05, 0.5, 0.091),
    "sharp_no": (0.95, None, 0, 0),
    "sharp_yes": (0.05, 0.05, 1, 0.095),
    "balanced_0.5": (0.5, 0.05, 0.5, 0.091),
    "balanced_0.9": (0.9, 0.321, 0.9, 0.474),
}
OF_SCORES = ("auc", "average_precision", "log_loss", "brier")
MOMENTS = ("mse", "rmse", "r2", "bias")
rng = np.random.default_rng(0)


def fitted(dummy, label, size=None):
    """Returns the fitted estimator, and input for it."""
    return dummy.fit(np.zeros((len(label), 1)), label), np.zeros((size or len(label), 1))


def assert_agrees(found, expected, names=None, **tolerance):
    names = names or found
    assert {name: found[name] for name in names} == pytest.approx({name: expected[name] for name in names}, **tolerance)


def unbeaten(report):
    return [note for note in report["notes"] if "does not beat" in note]


def test_the_textbook_table():
    trivial = total_of(TASKS["binary"], label=[1] * 5 + [0] * 95, score=[0.3] * 100)["trivial"]
    metrics = ("accuracy", "precision", "recall", "f1")
    found = {name: tuple(of[metric] and round(of[metric], 3) for metric in metrics) for name, of in trivial.items()}
    assert {name: found[name] for name in TEXTBOOK} == TEXTBOOK


@pytest.mark.parametrize("positives", [0, 1, 7, 18, 33, 70, 100])
def test_constant_binary_predictors(positives):
    label = (np.arange(100) < positives).astype(int)
    trivial = total_of(TASKS["binary"], label=label, score=[0.3] * 100)["trivial"]
    for name, answer in {"sharp_no": 0, "sharp_yes": 1}.items():
        assert_agrees(trivial[name], oracles.binary(label, [answer] * 100), abs=1e-9)
    assert_agrees(trivial["random"], oracles.binary(label, [label.mean()] * 100), OF_SCORES, abs=1e-9)


def test_each_metric_has_the_dummy_that_is_hardest_to_beat():
    label, score = binary(1000).values()
    metrics = total_of(TASKS["binary"], label=label, score=score)["metrics"]
    rate, served = label.mean(), np.mean(score >= 0.5)
    marks = {"accuracy": 1 - rate, "precision": rate, "f1": 2 * rate / (1 + rate), "auc": 0.5, "mcc": 0}
    marks |= {"recall": served, "specificity": 1 - served, "brier": rate * (1 - rate)}
    assert {name: metrics[name]["trivial"]["value"] for name in marks} == pytest.approx(marks)
    assert {metrics[name]["trivial"]["verdict"] for name in marks} == {"better"}
    assert "trivial" not in metrics["positive_rate"]
    backwards = total_of(TASKS["binary"], label=label, score=1 - score)["metrics"]
    assert {backwards[name]["trivial"]["verdict"] for name in marks} == {"worse"}


@pytest.mark.parametrize("counts", [[10, 50, 25, 15], [60, 40, 0, 0], [0, 0, 100, 0]], ids=str)
def test_multiclass_predictors_equal_the_dummy_classifiers(counts):
    label = np.repeat(np.arange(4), counts)
    trivial = total_of(TASKS["multiclass"], label=np.array(CLASSES)[label], prediction=["ant"] * 100)["trivial"]
    prior, inputs = fitted(DummyClassifier(strategy="prior"), label)
    probabilities = np.zeros((100, 4))
    probabilities[:, prior.classes_] = prior.predict_proba(inputs)
    expected = oracles.multiclass(label, probabilities, [2])
    assert_agrees(trivial["majority"], expected, abs=1e-9)
    assert_agrees(trivial["random"], expected, ["auc", "log_loss"], abs=1e-9)

    many = np.tile(label, 200)
    for name, strategy, taught in [("random", "stratified", label), ("uniform", "uniform", np.arange(4))]:
        dummy, inputs = fitted(DummyClassifier(strategy=strategy, random_state=0), taught, len(many))
        expected = oracles.multiclass(many, np.eye(4)[dummy.predict(inputs)], [])
        assert_agrees(trivial[name], expected, trivial[name].keys() - {"log_loss", "accuracy_at_2"}, abs=0.015)
    assert (trivial["uniform"]["accuracy_at_2"], trivial["uniform"]["log_loss"]) == pytest.approx((2 / 4, np.log(4)))


def constants(label):
    """Pairs the report's scores of each constant predictor with those of scikit-learn's dummy regressor."""
    trivial = total_of(TASKS["regression"], label=label, prediction=label + 1)["trivial"]
    for name, found in trivial.items():
        dummy, inputs = fitted(DummyRegressor(strategy=name), label)
        yield name, (found, oracles.regression(label, dummy.predict(inputs)))


@pytest.mark.parametrize(
    "label",
    [[1, 2, 3, 4], [-5, 0, 0, 7, 31], rng.integers(1, 6, 300), [0] * 70 + [13, 29] * 15, [0.1] * 7, [0] * 5, [3]],
    ids=["even", "signed", "ratings", "mostly zero", "constant", "zero", "one row"],
)
def test_constant_regressors_are_exact_for_labels_with_few_values(label):
    both = dict(constants(np.array(label, float)))
    assert both.keys() == {"mean", "median"}
    for found, expected in both.values():
        assert {*MOMENTS, "mae", "abs_error_p50"} <= found.keys()
        assert_agrees(found, expected, abs=1e-9)


def test_a_label_that_is_just_10_percent_off_is_within():
    found, expected = dict(constants(np.array([1, 1.1, 1.1, 1.1, 5.0])))["median"]
    assert found["within_10pct"] == expected["within_10pct"] == 0.8


@pytest.mark.parametrize(
    "label",
    [rng.lognormal(3, 1, 2000), rng.normal(0, 1, 2000), rng.normal(100, 10, 2000), rng.normal(-1.1e9, 8e7, 2000)],
    ids=["skewed", "around zero", "narrow", "large"],
)
def test_constant_regressors_are_close_for_continuous_labels(label):
    both = dict(constants(label))
    assert_agrees(*both["mean"], MOMENTS, rel=1e-6, abs=1e-9 * label.std())
    assert_agrees(*both["median"], ["mse", "rmse", "mae"], rel=0.01)
    for found, expected in both.values():
        assert_agrees(found, expected, ["mae", "abs_error_p50", "abs_error_p90", "abs_error_p99"], rel=0.02)
        assert_agrees(found, expected, ["within_10pct", "within_20pct"], abs=0.01)


@pytest.mark.parametrize(
    "label",
    [1e9 + rng.normal(0, 1, 500), 1.234e9 + rng.normal(0, 1e3, 500), np.append(rng.normal(1005, 1, 500), 1e6)],
    ids=["on an edge", "in one bin", "with an outlier"],
)
def test_labels_that_the_bins_cannot_tell_apart_get_only_what_is_exact(label):
    ((name, (found, expected)),) = constants(label)
    assert (name, found.keys()) == ("mean", {*MOMENTS})
    assert_agrees(found, expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("binary", "always predicting 0, on accuracy"),
        ("multiclass", "commonest class, dog"),
        ("regression", "the mean"),
    ],
)
def test_a_useless_version_gets_a_note_and_a_good_one_does_not(task, words):
    useless, good = rows(DRAW[task](1000, skill=0), "u", version="useless"), rows(DRAW[task](1000), version="good")
    (note,) = unbeaten(report_of(TASKS[task], useless + good))
    assert note.startswith("m: version useless does not beat ")
    assert words in note


@pytest.mark.parametrize(
    ("task", "label"),
    [
        ("binary", [0, 1] * 50),
        ("binary", [0] * 499 + [1]),
        ("binary", [0] * 100),
        ("multiclass", CLASSES * 25),
        ("multiclass", CLASSES[:2] * 50),
        ("regression", range(100)),
        ("regression", [0] * 70 + [13, 29] * 15),
        ("regression", [0.7] * 100),
    ],
)
def test_a_perfect_model_gets_no_note(task, label):
    output = {"binary": "score", "multiclass": "probabilities", "regression": "prediction"}[task]
    served = [{name: 1} for name in label] if task == "multiclass" else label
    assert report_of(TASKS[task], rows({"label": label, output: served}))["notes"] == []


def test_a_dummy_that_nothing_could_beat_gets_no_note():
    only_positives = {"label": [1] * 100, "score": [0.9] * 90 + [0.1] * 10}
    assert unbeaten(report_of(TASKS["binary"], rows(only_positives))) == []
    label, probabilities = multiclass(1000, classes=CLASSES[:2]).values()
    two_classes = {"label": label, "probabilities": np.pad(probabilities, [(0, 0), (0, 2)])}
    assert unbeaten(report_of(TASKS["multiclass"], rows(two_classes))) == []


def test_a_lead_within_noise_is_called_so_and_a_handful_of_rows_is_not_judged():
    columns = {"label": [0, 1, 0, 1] * 10, "prediction": [0, 1, 1, 0] * 9 + [0, 1, 0, 1]}
    (note,) = unbeaten(report_of(TASKS["binary"], rows(columns)))
    assert "accuracy (0.55 against 0.5, within noise)" in note
    assert unbeaten(report_of(TASKS["binary"], rows(columns)[:20])) == []


def test_only_mature_data_is_judged(tmp_path):
    with Driver(tmp_path, {"task": "binary", "labels": {"mature_after": "1h"}}) as driver:
        driver.feed(rows(binary(300, skill=0), "early", version="a"))
        driver.advance(START + 30 * MINUTE)
        assert unbeaten(driver.report()) == []
        driver.feed(rows(binary(300, skill=0), "late", version="b"), at=START + HOUR)
        driver.advance(START + HOUR + 5 * MINUTE)
        (note,) = unbeaten(driver.report())
        assert "version a does not beat" in note


@pytest.mark.parametrize("task", ["ranking", "values"])
def test_rankings_and_values_have_no_dummy(task):
    total = total_of(TASKS[task], **DRAW[task](50))
    assert total["trivial"] == {}
    assert not any("trivial" in figure for figure in total["metrics"].values())
