"""Tests shadow deployments: paired comparisons, agreement and consensus."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from statsmodels.stats.contingency_tables import mcnemar

from tests.driver import printed
from tests.scenario.experiments.trials import rows

BINARY = {"task": "binary"}


def versions(random, size, strengths):
    label, shared = 1 * (random.random(size) < 0.4), random.normal(size=size)
    scores = [expit(each * (label - 0.5) + shared + random.normal(0, 0.3, size)).round(3) for each in strengths]
    served = [rows(id=np.arange(size), version=name, score=score) for name, score in zip("abc", scores, strict=False)]
    return label, scores, served, rows(id=np.arange(size), label=label)


def test_the_classical_tests_are_mcnemars_and_the_paired_t_test_on_the_ids_that_both_scored(start, random):
    label, (a, b), (served_a, served_b), labels = versions(random, 2000, [1.5, 1.6])
    trial = start(BINARY, metrics=["accuracy", "brier"], paired=True, split={"a": 1, "b": 1})
    result = trial.hour(served_a[:1800] + served_b[100:], labels)
    label, a, b = label[100:1800], a[100:1800], b[100:1800]
    table = metrics.confusion_matrix((a >= 0.5) == label, (b >= 0.5) == label)
    assert trial.compared()["fixed_p"] == pytest.approx(mcnemar(table, exact=False, correction=False).pvalue)
    assert trial.compared("brier")["fixed_p"] == pytest.approx(
        stats.ttest_rel((a - label) ** 2, (b - label) ** 2).pvalue
    )
    assert (trial.compared()["n"], trial.compared()["control_n"], result["sample_ratio"]) == (1700, 1700, None)
    assert result["agreement"]["b"]["value"] == pytest.approx(np.mean((a >= 0.5) == (b >= 0.5)))
    assert trial.warnings["left_out"].startswith("300 of 3,700")


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("auc", metrics.roc_auc_score),
        ("precision", lambda label, score: label[score >= 0.5].mean()),
        ("f1", lambda label, score: metrics.f1_score(label, score >= 0.5)),
    ],
)
def test_the_error_of_a_metric_that_is_no_mean_of_pairs_is_the_bootstraps(start, random, name, score):
    label, (a, b), served, labels = versions(random, 2000, [1.5, 1.7])
    trial = start(BINARY, metrics=[name], paired=True)
    trial.hour(served[0] + served[1], labels)
    comparison = trial.compared()
    assert comparison["difference"] == pytest.approx(score(label, b) - score(label, a))
    resampled = [score(label[at], b[at]) - score(label[at], a[at]) for at in random.integers(2000, size=(300, 2000))]
    errors = stats.t.isf(comparison["fixed_p"] / 2, 127) if name == "auc" else stats.norm.isf(comparison["fixed_p"] / 2)
    assert abs(comparison["difference"]) / errors == pytest.approx(np.std(resampled), rel=0.15)


@pytest.mark.parametrize("name", ["accuracy", "auc", "log_loss"])
def test_pairs_decide_where_the_same_predictions_unpaired_do_not(start, random, name):
    _, _, served, labels = versions(random, 3000, [1.5, 1.62])
    results = [
        start(BINARY, metrics=[name], paired=paired).hour(served[0] + served[1], labels) for paired in (True, False)
    ]
    assert [result["winner"] for result in results] == ["b", None]


def test_versions_that_never_differ_go_on_collecting(start, random):
    _, _, (served,), labels = versions(random, 500, [1.5])
    trial = start(BINARY, metrics=["auc", "accuracy", "log_loss"], paired=True)
    result = trial.hour(served + [row | {"version": "b"} for row in served], labels)
    assert {comparison["waiting_for"] for comparison in result["arms"]["b"].values()} == {
        "20 ids on which the versions differ"
    }


def test_named_versions_must_all_have_scored_an_id_and_their_consensus_votes(start, random):
    label, scores, served, labels = versions(random, 900, [1, 1.5, 2])
    named, unnamed = (start(BINARY, metrics=["accuracy", "auc"], paired=True, arms=arms) for arms in (["b", "c"], []))
    for trial in (named, unnamed):
        trial.hour(served[0] + served[1], labels)
        trial.hour(served[2][:600])
    assert [trial.compared()["n"] for trial in (named, unnamed)] == [600, 900]
    label, scores = label[:600], np.array(scores)[:, :600]
    consensus = named.result["consensus"]
    assert consensus["accuracy"]["value"] == pytest.approx(np.mean(((scores >= 0.5).sum(axis=0) >= 2) == label))
    assert consensus["auc"]["value"] == pytest.approx(metrics.roc_auc_score(label, scores.mean(axis=0)), abs=1e-3)
    assert "c agrees with a" in printed(named.report())


def test_a_tied_vote_goes_by_the_mean_score_against_the_threshold(start):
    trial = start(BINARY | {"threshold": 0.8}, metrics=["accuracy"], paired=True)
    served = rows(id=[1, 1, 2, 2], version=["a", "b"] * 2, score=[0.7, 0.95, 0.9, 0.5], label=[1, 1, 0, 0])
    assert trial.hour(served)["consensus"]["accuracy"]["value"] == 1


@pytest.mark.parametrize(
    ("model", "outputs", "expected"),
    [
        ({"task": "regression"}, {"prediction": [100, 104, 100, 110]}, 0.5),
        ({"task": "ranking", "k": [2]}, {"items": [[1, 2], [2, 1], [1, 2], [2, 3]]}, 0.75),
        ({"task": "multiclass", "classes": ["x", "y", "z"]}, {"prediction": ["x", "x", "y", "z"]}, 0.5),
    ],
)
def test_agreement_needs_no_labels(start, model, outputs, expected):
    metric = {"regression": "mae", "ranking": "ndcg_at_2", "multiclass": "f1"}[model["task"]]
    trial = start(model | {"labels": {}}, metrics=[metric], paired=True)
    result = trial.hour(rows(id=[1, 1, 2, 2], version=["a", "b"] * 2, **outputs))
    assert (result["mature_until"], result["agreement"]["b"]["value"]) == (None, expected)


def test_a_port_that_changes_nothing_is_shown_equivalent(start, random):
    _, _, (served,), labels = versions(random, 2000, [1.5])
    trial = start(BINARY, metrics=["accuracy"], paired=True, min_effect=0.02)
    both = [row | {"version": version} for row in served for version in "ab"]
    assert trial.hour(both[:400], labels[:200])["verdict"] == "running"
    assert trial.hour(both[400:], labels[200:])["verdict"] == "equivalent"
