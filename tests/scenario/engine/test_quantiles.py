"""Quantile forecasts through the engine, against scikit-learn and plain formulas."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from sklearn.metrics import mean_pinball_loss

import monitor
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import MINUTE
from monitor.join.records import prediction_dtype
from monitor.tasks.quantile_metrics import OF_LEVEL, OF_LEVEL_SET
from monitor.tasks.quantiles import level_sets
from tests.driver import MODEL, START, Driver, alike, values
from tests.scenario.forget.batches import figures, forget, hours

POINT = {"task": "regression"}
FORECAST = POINT | {"quantiles": [0.1, 0.5, 0.9]}
LEVELS = {"p2_5": 0.025, "p10": 0.1, "p25": 0.25, "p50": 0.5, "p90": 0.9}


def oracle(rows, names):
    """Returns the metrics of the quantiles `names`. `rows` has a column for each, and `label`, `w` and `label_w`."""

    def average(chosen, y, weight="label_w"):
        return float(np.average(y(chosen), weights=chosen[weight])) if len(chosen) else None

    def pinball(chosen, name):
        return mean_pinball_loss(chosen.label, chosen[name], alpha=LEVELS[name], sample_weight=chosen.label_w)

    labelled, (low, *_, high) = rows.dropna(subset="label"), names
    whole = labelled.dropna(subset=names)
    found = {
        "pinball": float(np.mean([pinball(whole, name) for name in names])) if len(whole) else None,
        "interval_coverage": average(labelled.dropna(subset=[low, high]), lambda r: r.label.between(r[low], r[high])),
        "interval_width": average(rows.dropna(subset=[low, high]), lambda r: (r[high] - r[low]).clip(lower=0), "w"),
        "mae": average(labelled, lambda r: (r.label - r.prediction).abs()),
    }
    for name in names:
        own = labelled.dropna(subset=name)
        found[f"pinball_{name}"] = float(pinball(own, name)) if len(own) else None
        found[f"coverage_{name}"] = average(own, lambda r, name=name: r.label <= r[name])
    return found


def assert_equals_oracle(summary, rows, names):
    expected = oracle(rows, names)
    assert {name: values(summary)[name] for name in expected} == alike(expected)


_numbers = st.integers(-3, 3).map(float) | st.integers(-(10**6), 10**6).map(lambda k: k / 1000)
_weights = st.sampled_from([1.0, 0.5, 40.0])
_outcomes = st.lists(st.none() | st.tuples(_numbers | st.just(1e12), st.none() | _weights), max_size=3)
_rows = st.tuples(st.tuples(*[_numbers | st.none() | _numbers] * 3), _weights, st.sampled_from("ab"), _outcomes)


@settings(max_examples=20)
@given(st.lists(_rows, min_size=1, max_size=15))
def test_the_metrics_equal_their_oracles_under_corrections_retractions_and_weights(drawn):
    names, predictions, truth, rounds = ["p2_5", "p50", "p90"], [], [], [[], [], []]
    for number, (quantiles, weight, store, outcomes) in enumerate(drawn):
        predictions.append({"id": number, "prediction": 1.0, "w": weight, "store": store, "quantiles": quantiles[::-1]})
        label, label_weight = None, weight
        for at, outcome in enumerate(outcomes):
            label, label_weight = (outcome[0], outcome[1] or label_weight) if outcome else (None, weight)
            fields = {"label": label, "w": outcome[1]} if outcome else {"retract": True}
            rounds[at].append({"id": number, "ts": START + at} | fields)
        own = dict(zip(names, quantiles, strict=True))
        truth.append(own | {"prediction": 1.0, "w": weight, "store": store, "label": label, "label_w": label_weight})
    rows = pd.DataFrame(truth).astype(dict.fromkeys([*names, "label"], float))
    model = POINT | {"quantiles": [0.9, 0.5, 0.025], "weight": "w", "segments": ["store"]}
    with tempfile.TemporaryDirectory() as folder, Driver(Path(folder), model) as driver:
        driver.feed(outcomes=rounds[1])
        driver.feed(predictions)
        driver.feed(outcomes=rounds[2])
        driver.feed(outcomes=rounds[0])
        version = driver.version()
    assert_equals_oracle(version["total"], rows, names)
    for store, of_store in rows.groupby("store"):
        assert_equals_oracle(version["segments"]["store"][store]["total"], of_store, names)


def test_every_form_of_quantiles_reads_alike_and_the_median_stands_in(tmp_path):
    forms = [
        {"quantiles": [1, 4, 9]},
        {"quantiles": "[1, 4, 9.0]"},
        {"quantiles": {"0.9": 9, "0.50": "4", "0.02500000037": 1, "0.75": 5, "mean": 0}},
        {"quantiles": {"p2.5": 1, "P50": 4, "p90": 9}},
        {"p2_5": 1, "p50": 4, "band": {"upper": 9}},
    ]
    model = POINT | {"quantiles": [0.025, 0.5, 0.9], "fields": {"p90": "band.upper"}}
    with Driver(tmp_path, model) as driver:
        driver.feed([{"id": at, "version": at, "label": 10} | form for at, form in enumerate(forms)])
        report = driver.model()
    assert (len(report["versions"]), report["irregular"]) == (len(forms), {})
    for version in report["versions"].values():
        found = values(version["total"])
        assert [found[name] for name in ("pinball_p2_5", "pinball_p50", "pinball_p90", "mae")] == [0.225, 3, 0.9, 6]


def test_a_feature_with_a_quantiles_name_is_not_read_beside_a_list(tmp_path):
    with Driver(tmp_path, FORECAST | {"features": {"p10": "categorical"}}) as driver:
        listed = {"quantiles": [1, 2, 4], "p10": "a category"}
        assert driver.feed([listed | {"id": 1}]) == {"accepted": 1}
        assert driver.feed([listed | {"id": 2}, {"id": 3, "p10": 1, "p50": 2, "p90": 7}]) == {"accepted": 2}
        assert values(driver.total())["interval_width"] == 4


def test_odd_quantiles_are_counted_and_lose_no_point_prediction(tmp_path):
    events = [
        {"quantiles": [8, 5, 2]},
        {"p10": 1, "p50": 5},
        {"prediction": 5},
        {"prediction": 5, "quantiles": [1, 9]},
        {"quantiles": [1, 9]},
        {"p10": 1, "p90": 9},
        {"prediction": 5, "p10": "low"},
        {"prediction": 5, "quantiles": 3},
    ]
    with Driver(tmp_path, FORECAST) as driver:
        driver.feed([{"id": at, "label": 4} | event for at, event in enumerate(events)])
        report, figures = driver.report(), driver.total()["metrics"]
    assert report["events"]["rejected_by_reason"] == {"bad_quantiles": 3, "missing_output": 1}
    counts = {"crossed_quantiles": 1, "missing_quantiles": 2, "quantiles_of_wrong_length": 1}
    assert report["models"][MODEL]["irregular"] == counts
    assert [figures[name]["n"] for name in ("mae", "pinball_p10", "pinball_p90", "pinball")] == [4, 2, 1, 1]
    assert [figures[name]["value"] for name in ("interval_coverage", "interval_width", "pinball_p90")] == [0, 0, 1.8]


def test_without_a_median_a_prediction_needs_its_point():
    table = pd.DataFrame({"p10": [1.0], "p90": [3.0], "label": [2.0]})
    with pytest.raises(UserError, match="no prediction, and no median to use instead"):
        monitor.evaluate(table, task="regression", quantiles=[0.1, 0.9])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"task": "binary", "quantiles": [0.5]}, "only a regression model"),
        (POINT | {"quantiles": [10, 90]}, "p90 is 0.9"),
        (POINT | {"quantiles": [0.0255]}, "three decimals"),
        (POINT | {"quantiles": [0.5, 0.5]}, "listed twice"),
        (POINT | {"quantiles": [k / 100 for k in range(1, 27)]}, "at most 25"),
        (FORECAST | {"fields": {"p95": "upper"}}, "not a field"),
    ],
)
def test_a_bad_setting_is_refused(model, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings.model_validate(model)


def test_one_quantile_needs_no_list():
    assert ModelSettings.model_validate(POINT | {"quantiles": 0.9}).watched[:2] == ["pinball", "coverage_p90"]


def forecasts(size, first_id=0, seed=0):
    """Returns rows that have every quantile of LEVELS, and a label."""
    random = np.random.default_rng(seed)
    middle = random.uniform(50, 100, size)
    offsets = {"p2_5": -19, "p10": -12, "p25": -7, "p50": 0, "p90": 13}
    rows = pd.DataFrame({name: middle + offset * random.uniform(0.9, 1.1, size) for name, offset in offsets.items()})
    labels = middle + random.normal(0, 10, size)
    return rows.assign(id=first_id + np.arange(size), prediction=middle + 1, label=labels, w=1.0, label_w=1.0)


def test_quantiles_can_be_added_changed_removed_and_put_back(tmp_path):
    """After each edit new predictions come, and every label so far is corrected."""
    edits = [[], ["p10", "p50", "p90"], ["p10", "p25", "p50", "p90"], ["p2_5", "p50", "p90"], [], ["p10", "p50", "p90"]]
    rows = pd.DataFrame()
    with Driver(tmp_path, POINT) as driver:
        for step, names in enumerate(edits):
            driver.restart(POINT | {"quantiles": [LEVELS[name] for name in names]})
            new = forecasts(30, 30 * step, step)
            driver.feed(new.drop(columns="label").to_dict("records"), at=START + step * MINUTE)
            new = new.assign(read_as=" ".join(names), **dict.fromkeys(LEVELS.keys() - names, np.nan))
            rows = pd.concat([rows, new]).assign(label=lambda rows: rows.label + 3)
            driver.feed(outcomes=rows[["id", "label"]].to_dict("records"))
            found = values(driver.total())
            if not names:
                assert ("pinball" in found, driver.total()["labelled"]) == (False, len(rows))
                continue
            same_pair = rows.read_as.str.startswith(f"{names[0]} ")
            expected = oracle(rows, names) | {
                "pinball": oracle(rows[rows.read_as == " ".join(names)], names)["pinball"]
            }
            assert {name: found[name] for name in expected} == alike(expected)
            assert driver.total()["metrics"]["interval_coverage"]["n"] == same_pair.sum()


def test_forget_takes_out_predictions_that_were_read_with_other_quantiles(tmp_path):
    model = {"segments": ["store"], "labels": {"mature_after": "0"}} | FORECAST
    model["experiments"] = {"e": {"control": "a", "paired": True, "metrics": ["pinball_p90", "coverage_p90"]}}
    found = []
    for spoiled in (True, False):
        with Driver(tmp_path / str(spoiled), model) as driver:
            for step, levels in enumerate(([0.1, 0.5, 0.9], [0.025, 0.1, 0.25, 0.9], [0.1, 0.9])):
                driver.restart(model | {"quantiles": levels})
                rows = forecasts(20, 20 * step, step).assign(store=lambda rows: rows.id % 2, ts=hours(step))
                for version in "abc" if spoiled else "ab":
                    own = rows.assign(version=version, unit=rows.id % 7, p90=rows.p90 + ord(version) - 97)
                    driver.feed(own.to_dict("records"), at=hours(step + 0.5))
            if spoiled:
                assert forget(driver, version="c").remembered == 60
            driver.feed(outcomes=[{"id": at, "label": 70} for at in range(0, 60, 3)])
            driver.advance(hours(3))
            found.append(figures(driver))
    assert found[0] == alike(found[1])


def test_the_sets_of_levels_keep_their_stored_codes_as_settings_are_added():
    history = [(900, 100, 500), (), (500,), (100, 900), (50, 900)]
    assert level_sets(history) == ((100, 500, 900), (100, 900), (500,), (50, 900))
    assert level_sets([*history, (25, 50, 975)])[:4] == level_sets(history)


def test_a_business_value_keeps_its_name(tmp_path):
    with Driver(tmp_path, FORECAST | {"values": ["pinball"]}) as driver:
        driver.feed([{"id": 1, "quantiles": [1, 2, 3], "label": 2, "pinball": 7}])
        assert values(driver.total())["pinball"] == 7


def test_a_model_without_quantiles_has_no_more_cells_bytes_or_series(tmp_path):
    with Driver(tmp_path, POINT) as driver:
        driver.feed(forecasts(10).assign(unit="u").to_dict("records"))
        model = driver.engine.models[MODEL]
        cells = model.view().total().cells
        assert prediction_dtype(model.settings, model.codebook)["output"].shape == (1,)
        assert not (cells.holds(OF_LEVEL) | cells.holds(OF_LEVEL_SET)).any()
        assert not [name for name in values(driver.total()) if name.startswith(("pinball", "coverage", "interval"))]
        assert model.settings.watched == ["rmse", "mae"]
