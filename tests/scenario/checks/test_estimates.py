"""Tests the metrics that are estimated from the scores alone, and EstimatedDrop."""

import json

import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score, roc_auc_score

from monitor.core.times import HOUR, MINUTE
from tests.driver import values
from tests.scenario.checks.serving import STEP, Served, apart, events, flip


def harder(columns):
    """Moves the inputs towards the decision boundary. The model stays calibrated, and gets less accurate."""
    columns["x"] /= 3
    columns["seen"] /= 3


def estimated(folder, task, baseline, now):
    (folder / "holdout.jsonl").write_text("\n".join(map(json.dumps, baseline)))
    with Served(folder / "state", task, reference=str(folder / "holdout.jsonl")) as model:
        model.feed(apart(now)[0])
        model.advance(model.now + STEP)
        return values(model.version()["estimated"]["10m"])


def test_an_uncalibrated_model_agrees_with_the_method_row_by_row_and_with_the_truth(tmp_path):
    random = np.random.default_rng(0)
    baseline, now = (
        [row | {"score": row["score"] ** 2} for row in events(random, 20_000, change=c)] for c in (None, harder)
    )
    estimates = estimated(tmp_path, "binary", baseline, now)

    curve = IsotonicRegression(out_of_bounds="clip").fit(
        *([row[key] for row in baseline] for key in ("score", "label"))
    )
    score, truth = (np.array([row[key] for row in now]) for key in ("score", "label"))
    chance = curve.predict(score)
    label, weight = np.repeat([1, 0], len(now)), np.concatenate([chance, 1 - chance])
    oracles = {"accuracy": accuracy_score, "precision": precision_score, "recall": recall_score, "auc": roc_auc_score}
    for name, oracle in oracles.items():
        output = score if name == "auc" else score >= 0.5
        assert estimates[name] == pytest.approx(oracle(label, np.tile(output, 2), sample_weight=weight), abs=1e-3)
        assert estimates[name] == pytest.approx(oracle(truth, output), abs=0.015)


def test_several_classes(tmp_path):
    random = np.random.default_rng(0)
    baseline, now = events(random, 10_000, "multiclass"), events(random, 10_000, "multiclass", harder)
    estimates = estimated(tmp_path, "multiclass", baseline, now)
    truth, served = [row["label"] for row in now], ["abc"[np.argmax(row["probabilities"])] for row in now]
    assert estimates["accuracy"] == pytest.approx(accuracy_score(truth, served), abs=0.015)
    assert estimates["f1"] == pytest.approx(f1_score(truth, served, average="macro"), abs=0.03)


def test_an_estimate_warns_before_the_labels_come_and_they_raise_the_severity(tmp_path):
    with Served(tmp_path, labels={"mature_after": "40m"}) as model:
        model.serve(3 * HOUR + 30 * MINUTE)
        model.serve(20 * MINUTE, harder)
        assert "EstimatedDrop" in model.names()
        assert model.notified == ["warning"]
        model.serve(40 * MINUTE, harder)
        assert model.notified == ["warning", "critical"]


def test_an_estimate_is_blind_to_changed_labels_and_ends_no_measured_alert(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(90 * MINUTE, flip(0.4))
        assert model.names() == model.names(firing=True) == {"MetricDrop"}
        assert values(model.version()["estimated"]["30m"])["accuracy"] > 0.84
