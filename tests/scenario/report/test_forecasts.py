"""Quantile forecasts beyond their totals: rows, experiments, references, alerts, intervals and what is shown."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import monitor
from benchmarks.coverage import FORECASTS, estimates
from monitor.client.client import _encode
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.runtime.replay.run import replay
from tests.driver import MODEL, START, Driver, alike, printed
from tests.scenario.engine.test_quantiles import FORECAST, POINT, assert_equals_oracle, forecasts, oracle
from tests.series import report_series
from tests.unit.export.test_overview import shown
from tests.unit.rows.querying import QUIET, exported, summary

NAMES = ["p10", "p50", "p90"]


@pytest.mark.parametrize("to", ["csv", "parquet", "json"])
def test_rows_keep_their_quantiles_for_slices_and_for_a_replay_of_their_export(tmp_path, to):
    rows = forecasts(60).assign(ts=START + np.arange(60) * MINUTE, w=lambda rows: 1 + rows.id % 3)
    rows["label_w"] = rows.w
    events = [event | {"features": {"p10": "a feature"}} for event in rows.to_dict("records")]
    point = POINT | QUIET | {"weight": "w", "features": {"p10": "categorical"}}
    with Driver(tmp_path, point) as driver:
        driver.feed(events[:20], at=START + HOUR)
        driver.restart(model := point | FORECAST)
        driver.feed(events[20:])
        rows.loc[:19, NAMES] = np.nan
        assert_equals_oracle(driver.total(), rows, NAMES)
        assert_equals_oracle(summary(driver, "p90>=90"), rows[rows.p90 >= 90], NAMES)
        export = exported(driver, to=to)
    if to == "json":
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, export.as_json())))
    else:
        (path := tmp_path / f"rows.{to}").write_bytes(getattr(export, f"as_{to}")())
    report = replay({MODEL: ModelSettings.model_validate(model)}, [path], [])
    assert_equals_oracle(report["models"][MODEL]["versions"]["default"]["total"], rows, NAMES)


def test_evaluate_takes_lists_and_a_reference_and_shows_the_nominal_levels(tmp_path):
    rows, held = forecasts(200), forecasts(200, seed=1)
    held.rename(columns={"p90": "P90"}).to_csv(tmp_path / "held.csv", index=False)
    table = rows[["prediction", "label"]].assign(quantiles=list(rows[NAMES].to_numpy()))
    evaluation = monitor.evaluate(table, **FORECAST, reference=str(tmp_path / "held.csv"))
    version = evaluation["models"]["model"]["versions"]["default"]
    assert_equals_oracle(version["total"], rows, NAMES)
    assert_equals_oracle(version["offline"], held, NAMES)
    assert all(text in evaluation.html for text in ("nominal 0.8", "Coverage of the quantiles"))
    assert "interval_coverage" in printed(evaluation)


def test_the_clients_arrays_and_mappings_are_read_and_prometheus_gets_the_nominal_levels(tmp_path):
    levels, numbers = np.array([0.1, 0.5, 0.9], np.float32), np.array([1.0, 2.0, 5.0])
    forms = numbers, dict(zip(levels, numbers, strict=True)), pd.Series(numbers, index=[0.1, 0.5, 0.9])
    with Driver(tmp_path, FORECAST) as driver:
        driver.feed([_encode({"id": at, "quantiles": form}) for at, form in enumerate(forms)])
        driver.advance(START + 2 * MINUTE)
        series = [*report_series(driver.report(), {MODEL: driver.engine.models[MODEL].view()}, [])]
        assert driver.total()["metrics"]["interval_width"]["n"] == 3
    nominal = {each.labels["metric"]: each.value for each in series if each.family.name == "nominal"}
    assert nominal == {"interval_coverage": 0.8, "coverage_p10": 0.1, "coverage_p50": 0.5, "coverage_p90": 0.9}
    assert {each.value for each in series if each.family.name == "interval_width"} == {4}


SHADOW = {"control": "a", "metrics": ["pinball", "interval_coverage", "interval_width", "pinball_p90"], "paired": True}
TRIAL = FORECAST | {"labels": {"mature_after": "0"}, "experiments": {"e": SHADOW}}


def test_a_shadow_experiment_compares_the_quantiles_and_averages_them_for_the_consensus(tmp_path):
    a = forecasts(400)
    b = a.assign(p10=a.p50 - 3, p90=a.p50 + 2)
    with Driver(tmp_path, TRIAL) as driver:
        for version, rows in {"a": a, "b": b}.items():
            driver.feed(rows.drop(columns="label").assign(version=version).to_dict("records"))
        for shift in (50, 0):
            driver.feed(outcomes=a[["id"]].assign(label=a.label + shift).to_dict("records"))
        driver.advance(START + HOUR)
        result = driver.report()["experiments"]["e"]
    of_a, of_b, of_both = (oracle(rows, NAMES) for rows in (a, b, (a + b) / 2))
    for name in SHADOW["metrics"]:
        assert [result["arms"]["b"][name][key] for key in ("control", "value")] == alike([of_a[name], of_b[name]])
        assert result["consensus"][name]["value"] == pytest.approx(of_both[name])
    losses = [np.maximum(0.9 * (rows.label - rows.p90), 0.1 * (rows.p90 - rows.label)) for rows in (a, b)]
    assert result["arms"]["b"]["pinball_p90"]["fixed_p"] == pytest.approx(stats.ttest_rel(*losses).pvalue)


def test_an_experiment_starts_again_only_if_new_quantiles_change_what_it_measures(tmp_path):
    experiments = {name: {"control": "a", "metrics": [name]} for name in ("pinball", "interval_coverage")}
    model = TRIAL | {"experiments": experiments}
    with Driver(tmp_path, model) as driver:
        driver.feed(forecasts(20).assign(version="a").to_dict("records"))
        driver.restart(model | {"quantiles": [0.1, 0.25, 0.5, 0.9]})
        driver.feed(forecasts(5, 20).assign(version="a").to_dict("records"), at=START + MINUTE)
        driver.advance(START + HOUR)
        results = driver.report()["experiments"]
    assert [results[name]["traffic"]["a"]["predictions"] for name in experiments] == [5, 25]


def test_an_alert_ends_when_new_quantiles_change_what_its_metric_measures(tmp_path):
    limits = [{"metric": name, "above": 0.1} for name in ("pinball", "interval_width")]
    model = FORECAST | {"labels": {"mature_after": "0"}, "alerts": limits}
    with Driver(tmp_path, model) as driver:
        driver.feed(forecasts(40).to_dict("records"))
        driver.advance(START + 2 * MINUTE)
        driver.restart(model | {"quantiles": [0.1, 0.25, 0.5, 0.9]})
        driver.advance(START + 4 * MINUTE)
        endings = {alert["metric"]: alert["ended"] and alert["ending"] for alert in driver.report()["alerts"]}
    assert endings == {"pinball": "removed", "interval_width": None}


def drops(width, noise=1.0, usual_width=1.0, wander=0.0):
    """Returns the metrics that page when intervals and noise change on the last of 24 days.

    A width of 1 is right for a noise of 1. `wander` is the SD of the earlier days' log noise, which is not forecast.
    """
    random, day = np.random.default_rng(0), np.arange(24).repeat(500)
    scale = np.where(day < 23, np.exp(random.normal(0, wander, 24))[day], noise)
    margin = 1.2816 * np.where(day < 23, usual_width, width) * random.uniform(0.95, 1.05, len(day))
    columns = {"ts": START + np.arange(len(day)) * (DAY // 500), "p10": 50 - margin, "p50": 50, "p90": 50 + margin}
    table = pd.DataFrame(columns | {"label": 50 + scale * random.normal(size=len(day))})
    report = monitor.evaluate(table, **FORECAST, bucket="1d", windows=["1d"], rows="off")
    return {alert["metric"]: alert["summary"] for alert in report["alerts"] if alert["name"] == "MetricDrop"}


def test_narrowed_intervals_page_where_a_stormy_day_with_the_same_coverage_does_not():
    """Both days have a coverage of 0.48."""
    assert "interval_coverage" not in drops(width=1, noise=2, wander=0.4)
    found = drops(width=0.5, wander=0.4)
    assert list(found) == ["interval_coverage"]
    assert "Its nominal level is 0.8." in found["interval_coverage"]
    widths = re.search(r"have narrowed: interval_width fell from (\S+) to (\S+)\.$", found["interval_coverage"])
    assert [*map(float, widths.groups())] == pytest.approx([2 * 1.2816, 1.2816], rel=0.01)


def test_a_coverage_that_falls_with_larger_errors_does_not_blame_the_width():
    assert "narrowed" not in drops(width=1, noise=2)["interval_coverage"]


def test_a_lasting_drop_is_shown_as_not_recovered_and_with_its_earlier_level():
    random, day = np.random.default_rng(0), np.arange(32).repeat(300)
    margin = 1.2816 * np.where(day < 20, 1, 0.5)
    columns = {"ts": START + np.arange(len(day)) * (DAY // 300), "p10": 50 - margin, "p50": 50, "p90": 50 + margin}
    table = pd.DataFrame(columns | {"label": 50 + random.normal(size=len(day))})
    evaluation = monitor.evaluate(table, **FORECAST, bucket="1d", windows=["1d"], rows="off")
    assert re.search(r"Critical on model, \S+ to \S+, not recovered", shown(evaluation))
    for text in (shown(evaluation), printed(evaluation), evaluation.html):
        level = re.search(r"Before the decay, interval_coverage was (0\.\d+)", text)
        assert float(level[1]) == pytest.approx(0.8, abs=0.02)


def test_wider_intervals_page_only_if_they_cover_too_much():
    assert "interval_width" in drops(width=2)
    assert set(drops(width=2, noise=2)) == {"pinball", "rmse", "mae"}


def test_a_coverage_that_falls_to_its_nominal_level_does_not_page():
    assert drops(width=1, usual_width=2) == {}


def test_the_intervals_cover_where_horizons_share_their_actual():
    random, population = np.random.default_rng(0), FORECASTS["quantiles, 5 horizons of each actual"]
    truths, found = estimates(population, random, 1, 100_000), estimates(population, random, 200, 1000)
    names = [name for name in found if name.startswith(("pinball", "coverage", "interval"))]
    held = [np.mean((found[key].low <= truths[key].value) & (truths[key].value <= found[key].high)) for key in names]
    # With 200 runs, one metric's share has a standard error of 1.5 points.
    assert (len(names), np.mean(held) >= 0.93, min(held) >= 0.9) == (13, True, True), held
