"""The figures in docs/examples.md, against a replay of each example and against scikit-learn on the full truth."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from monitor.config.load import load
from monitor.core.times import DAY, WEEK
from monitor.runtime.replay.run import replay
from tests.driver import START
from tests.services.packages import ROOT
from tests.system.docs import jobs

_, FRAUD, CHURN, REVIEW, *_, DEMAND = (ROOT / "docs/examples.md").read_text().split("\n## ")
END = START + 100 * DAY
ORACLES = {
    "accuracy": lambda rows, **weights: metrics.accuracy_score(rows.label, rows.score >= 0.5, **weights),
    "recall": lambda rows, **weights: metrics.recall_score(rows.label, rows.score >= 0.5, **weights),
    "precision": lambda rows, **weights: metrics.precision_score(rows.label, rows.score >= 0.5, **weights),
    "dollar_recall": lambda rows: metrics.recall_score(rows.label, rows.score >= 0.5, sample_weight=rows.amount),
    "auc": lambda rows: metrics.roc_auc_score(rows.label, rows.score),
    "false_omission_rate": lambda rows: rows.label[rows.score < 0.5].mean(),
}


def replayed(section, folder, predictions, outcomes, **changes):
    """Returns the model's report and the alerts. Checks run once a week and at the end, to be quick."""
    (folder / "monitor.yml").write_text(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    [(name, model)] = load(folder / "monitor.yml").models.items()
    model = model.model_copy(update={"check_every": WEEK} | changes)
    report = replay({name: model}, [folder / predictions], [folder / outcomes])
    return report["models"][name], report["alerts"]


def printed(text):
    """Matches a number that the manual prints as `text`."""
    return pytest.approx(float(text), abs=0.6 * 10 ** -len(text.partition(".")[2]))


def mature(rows, model):
    return rows[rows.ts < pd.Timestamp(model["mature_until"]).value // 1000]


def check_table(section, summary, truth):
    table = re.findall(r"(?m)^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) to ([\d.]+) \| ([\d.]+) \|$", section)
    assert (len(table), summary["predictions"]) == (4 if section is FRAUD else 3, len(truth))
    for name, *texts in table:
        figure, true = summary["metrics"][name], ORACLES[name](truth)
        assert [figure["value"], figure["low"], figure["high"], true] == list(map(printed, texts)), name
        assert figure["low"] < true < figure["high"], name


def test_fraud(tmp_path):
    truth = jobs.fraud(tmp_path, np.random.default_rng(0), END)
    model, alerts = replayed(FRAUD, tmp_path, "payments.jsonl", "chargebacks.jsonl")
    old, new = (model["versions"][name] for name in ("gbm-12", "gbm-13"))
    check_table(FRAUD, old["mature"], mature(truth, model))
    assert 90 < (mature(truth, model).action == "holdout").sum() < 110
    found = {(alert["name"], alert["metric"], alert["suspects"][0]["value"]) for alert in alerts}
    assert (found, new["mature"]) == ({("EarlyDrop", "false_omission_rate", "gbm-13")}, None)

    nowcast = new["nowcast"]["7d"]["metrics"]["false_omission_rate"]
    true = ORACLES["false_omission_rate"](truth[truth.ts > END - WEEK])
    [texts] = re.findall(r"(?m)^\| `false_omission_rate` \| ([\d.]+) to ([\d.]+) \| ([\d.]+) \|$", FRAUD)
    assert [nowcast["low"], nowcast["high"], true] == list(map(printed, texts))
    assert nowcast["low"] < true < nowcast["high"]


def test_churn(tmp_path):
    truth = jobs.churn(tmp_path, np.random.default_rng(0), END)
    model, alerts = replayed(CHURN, tmp_path, "scores.csv", "cancellations.csv")
    summary, truth = model["versions"]["default"]["mature"], mature(truth, model)
    check_table(CHURN, summary, truth)
    recall = summary["metrics"]["recall"]
    assert recall["value"] == pytest.approx(ORACLES["recall"](truth))
    width_by_rows = 2 * 1.96 * np.sqrt(recall["value"] * (1 - recall["value"]) / truth.label.sum())
    assert (round((recall["high"] - recall["low"]) / width_by_rows), alerts) == (4, [])


def test_sampled_review(tmp_path):
    truth = jobs.review(tmp_path, np.random.default_rng(0), END)
    model, _ = replayed(REVIEW, tmp_path, "posts.jsonl", "reviews.jsonl")
    summary, truth = model["versions"]["default"]["mature"], mature(truth, model)
    check_table(REVIEW, summary, truth)
    reviewed = truth[truth.reviewed]
    for name in ("accuracy", "recall", "precision"):
        assert summary["metrics"][name]["value"] == pytest.approx(
            ORACLES[name](reviewed, sample_weight=reviewed.weight)
        )
    assert f"right on only {ORACLES['accuracy'](reviewed):.0%} of them" in REVIEW

    model, _ = replayed(REVIEW, tmp_path, "posts.jsonl", "reviews.jsonl", weight=None)
    summary = model["versions"]["default"]["mature"]
    accuracy = summary["metrics"]["accuracy"]
    assert summary["adjusted"]
    assert f"Accuracy then reads {accuracy['value']:.2f}." in REVIEW
    assert accuracy["low"] < ORACLES["accuracy"](truth) < accuracy["high"]


def test_demand_at_several_horizons(tmp_path):
    def oracles(rows):
        losses = [metrics.mean_pinball_loss(rows.label, rows[f"p{p}"], alpha=p / 100) for p in (10, 50, 90)]
        coverage = rows.label.between(rows.p10, rows.p90).mean()
        wape = (rows.label - rows.p50).abs().sum() / rows.label.abs().sum()
        return {"pinball": np.mean(losses), "interval_coverage": coverage, "wape": wape}

    truth = jobs.demand(tmp_path, np.random.default_rng(0), END)
    model, alerts = replayed(DEMAND, tmp_path, "forecasts.csv", "sales.csv")
    version, truth = model["versions"]["default"], mature(truth, model).dropna()
    assert (alerts, model["irregular"], version["mature"]["labelled"]) == ([], {}, len(truth))
    for horizon, rows in truth.groupby("horizon"):
        expected, figures = oracles(rows), version["segments"]["horizon"][str(horizon)]["mature"]["metrics"]
        assert {name: figures[name]["value"] for name in expected} == pytest.approx(expected)
    figures = version["mature"]["metrics"]
    for name, true in oracles(truth).items():
        [texts] = re.findall(rf"(?m)^\| `{name}` \| ([\d.]+) \| ([\d.]+) to ([\d.]+) \|$", DEMAND)
        assert [figures[name][key] for key in ("value", "low", "high")] == list(map(printed, texts))
        assert figures[name]["value"] == pytest.approx(true)

    coverage, inside = figures["interval_coverage"], truth.label.between(truth.p10, truth.p90)
    by_actual = (inside - inside.mean()).groupby([truth.store, truth.date]).sum()
    width = coverage["high"] - coverage["low"]
    assert width == pytest.approx(2 * 1.96 * np.sqrt((by_actual**2).sum()) / len(truth), rel=0.2)
    assert 1.6 < width / (2 * 1.96 * inside.sem()) < 2
