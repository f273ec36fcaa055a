"""Tests the alerts that a replay raises, on public data and on an export."""

import json

import numpy as np
import pytest

from monitor.config.model import ModelSettings
from monitor.core.times import DAY, MINUTE
from monitor.runtime.replay.run import replay
from tests import data
from tests.driver import START, version_of
from tests.running import command
from tests.scenario.checks.serving import apart, events, flip


def alerts_of(settings, files):
    report = replay({"m": ModelSettings.model_validate(settings)}, [data.path(file) for file in files])
    return [[alert for alert in report["alerts"] if alert["name"] == name] for name in ("MetricDrop", "MetricDecay")]


def test_census_drops_once_and_names_the_cause():
    columns = data.table(data.CENSUS[0]).column_names
    features = dict.fromkeys(columns[columns.index("SCHL") : columns.index("score_weak")], "categorical")
    settings = {"task": "binary", "fields": {"score": "score_strong"}, "features": {"AGEP": "numeric", **features}}
    drops, decays = alerts_of(settings, data.CENSUS[2:])

    (auc,) = (alert for alert in drops if alert["metric"] == "auc")
    assert all("2017-11-26" < alert["started"] <= "2017-12-06" for alert in drops)
    assert {"field": "RELP", "value": "17"} in auc["suspects"][:3]
    assert (auc["ending"], [alert["ending"] for alert in decays if alert["metric"] == "auc"]) == (
        "persisted",
        ["recovered"],
    )


@pytest.mark.parametrize("periods", [{}, {"bucket": "1d", "windows": ["7d", "30d"], "baseline": "92d"}])
def test_the_bike_model_decays_in_2012_and_never_pages(periods):
    drops, decays = alerts_of({"task": "regression"} | periods, ["bike.csv.gz"])
    assert (drops, {alert["metric"] for alert in decays}) == ([], {"rmse", "mae"})
    assert "2012-01-01" < min(alert["started"] for alert in decays) < "2012-05-01"


def export(folder, change=None, timed=True):
    """Eight days, cut off at their end. Positives take a day to be labelled, and negatives ten minutes."""
    random = np.random.default_rng(0)
    predictions, outcomes = apart(events(random, 12_000) + events(random, 12_000, change=change))
    kept = []
    for at, (prediction, outcome) in enumerate(zip(predictions, outcomes, strict=True)):
        prediction["ts"] = START + at * 8 * DAY // len(predictions)
        known = prediction["ts"] + int(random.uniform(0.5, 1.5) * (DAY if outcome["label"] else 10 * MINUTE))
        kept += [outcome | {"ts": known} if timed else outcome] * (known < START + 8 * DAY)
    for name, rows in {"predictions": predictions, "outcomes": kept}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "monitor.yml").write_text("models: {m: {task: binary, features: {x: numeric}}}")
    files = folder / "predictions.jsonl", "--outcomes", folder / "outcomes.jsonl"
    return command("replay", folder / "monitor.yml", *files, "--json", "--fail-on-alert")


@pytest.mark.parametrize(("change", "status"), [(None, 0), (flip(0.2), 1)])
def test_an_export_whose_last_days_lack_their_slow_labels(tmp_path, change, status):
    done = export(tmp_path, change)
    report = json.loads(done.stdout)
    assert version_of(report)["provisional"]["6h"]["metrics"]["precision"]["value"] == 0
    assert version_of(report)["watched"]["6h"]["precision"]["detectable_drop"]
    assert (done.returncode, {alert["name"] for alert in report["alerts"]}) == (
        status,
        {"MetricDrop"} if status else set(),
    )


def test_without_the_labels_times_their_lack_is_reported_as_that(tmp_path):
    assert {alert["name"] for alert in json.loads(export(tmp_path, timed=False).stdout)["alerts"]} == {
        "LabelCoverageDrop"
    }


@pytest.mark.parametrize(("times", "cause"), [({}, "have no ts"), ({"ts": START}, "no window is mature")])
def test_a_gate_says_when_it_could_not_judge(tmp_path, times, cause):
    rows = [{"id": 1, "score": 0.9, "label": 1} | times, {"id": 2, "score": 0.9} | times]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary}}")
    done = command("replay", tmp_path / "monitor.yml", tmp_path / "rows.jsonl", "--json", "--fail-on-alert")
    assert (done.returncode, cause in done.stderr) == (2, True)
