"""Checks that an experiment names no wrong winner when the score decides which cases get a label."""

import numpy as np
import pytest
from scipy.special import expit

from tests.scenario.experiments.trials import rows

ARMS = np.array(["a", "b"])


def traffic(random, size=16_000):
    """Draws arms, labels and calibrated scores. Arm b is the better model."""
    arm, label = np.arange(size) % 2, 1 * (random.random(size) < 0.3)
    separation = 1.5 + arm
    return arm, label, expit(separation * random.normal(separation * (label - 0.5)) + np.log(0.3 / 0.7))


def reviewed(trial, random, size=16_000):
    """Labels every case of which arm b is unsure, and 3% of all others. Arm b's labelled cases are thus the harder."""
    arm, label, score = traffic(random, size)
    chance = np.where((arm == 1) & (np.abs(score - 0.5) < 0.3), 1, 0.03)
    ids = np.flatnonzero(random.random(len(arm)) < chance)
    served = rows(
        id=np.arange(len(arm)), version=ARMS[arm], score=score, sale=1 * (random.random(len(arm)) < 0.2 + arm / 9)
    )
    assert ((score >= 0.5) == label)[ids[arm[ids] == 1]].mean() < ((score >= 0.5) == label)[arm == 0].mean() - 0.05
    return trial.hour(served, rows(id=ids, label=label[ids], w=1 / chance[ids]))


def test_a_metric_that_selective_labels_misstate_is_withheld(start, random):
    trial = start({"task": "binary"}, metrics=["accuracy"])
    result = reviewed(trial, random)
    assert (result["verdict"], result["by_day"]) == ("collecting", {"b": []})
    assert "biases accuracy" in result["summary"]
    assert "`weight`" in trial.warnings["selective_labels"]
    assert [trial.compared()[key] for key in ("value", "difference", "low", "fixed_p", "p")] == [None] * 4 + [1]
    trial.restart()
    assert trial.result["arms"] == result["arms"]


def test_weights_on_the_outcomes_give_the_right_winner(start, random):
    trial = start({"task": "binary", "weight": "w"}, metrics=["log_loss"])
    assert reviewed(trial, random, 48_000)["winner"] == "b"
    assert "selective_labels" not in trial.warnings


def test_a_business_value_still_decides(start, random):
    result = reviewed(start({"task": "binary", "values": ["sale"]}, metrics=["sale", "accuracy"]), random)
    assert result["winner"] == "b"
    assert result["summary"].endswith("Labels depend on the score, so accuracy could not be checked.")


@pytest.mark.parametrize("labels", [{}, {"possible_where": {"action": "allow"}}])
def test_a_model_that_blocks_what_it_flags_gets_no_verdict_on_its_labels(start, random, labels):
    """Only the positives that were let through are reported, so the better arm has the more false positives."""
    arm, label, score = traffic(random)
    model = {"task": "binary", "labels": {"absent": "negative", "mature_after": "0", **labels}}
    trial = start(model, metrics=["specificity", "recall"])
    served = rows(
        id=np.arange(len(arm)), version=ARMS[arm], score=score, action=np.where(score < 0.5, "allow", "block")
    )
    result = trial.hour(served, rows(id=np.flatnonzero((label == 1) & (score < 0.5)), label=1))
    assert (result["verdict"], trial.notified) == ("collecting", [])
    assert "biases recall, specificity" in trial.warnings["selective_labels"]


def test_a_random_sample_of_labels_is_tested(start, random):
    arm, label, score = traffic(random)
    trial = start({"task": "binary"}, metrics=["accuracy"])
    some = np.where(random.random(len(arm)) < 0.2, label, np.nan)
    assert trial.hour(rows(version=ARMS[arm], score=score, label=some))["winner"] == "b"
