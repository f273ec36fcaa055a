"""Intervals allow for units that repeat. The oracle is statsmodels' cluster-robust variance of a mean."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm

from monitor.aggregates.units import UNIT_SUMS
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME
from monitor.join import codebook
from monitor.report.history import Query, QueryCursor
from tests.driver import MODEL, START, Driver, alike, values

ROWS = 3000
UNITS = np.arange(ROWS) % 150


def draw(units=UNITS, icc=0.5, seed=0):
    """Returns a function that draws a normal number for each row, of whose variance its unit has the share `icc`."""
    random = np.random.default_rng(seed)
    return lambda: np.sqrt(icc) * random.normal(size=ROWS)[units] + np.sqrt(1 - icc) * random.normal(size=ROWS)


def binary(normal):
    signal = normal()
    score, label = 1 / (1 + np.exp(-signal)), signal + normal() > 0
    served = score >= 0.5
    by_row = {
        "accuracy": served == label,
        "precision": np.where(served, label, np.nan),
        "recall": np.where(label, served, np.nan),
        "brier": (score - label) ** 2,
        "positive_rate": label,
        "selection_rate": served,
    }
    return {"task": "binary"}, {"score": score, "label": label * 1}, by_row


def multiclass(normal):
    served, is_right = np.arange(ROWS) % 3, normal() > -0.5
    classes = np.array(["a", "b", "c"])
    columns = {"prediction": classes[served], "label": classes[np.where(is_right, served, served - 1)]}
    return {"task": "multiclass", "classes": [*"abc"]}, columns, {"accuracy": is_right}


def regression(normal):
    label, error = 100 + 10 * normal(), 12 * normal()
    by_row = {"bias": error, "mae": abs(error), "mse": error**2, "mape": abs(error) / label}
    by_row |= {"within_10pct": abs(error) <= 0.1 * label, "within_20pct": abs(error) <= 0.2 * label}
    return {"task": "regression"}, {"prediction": label + error, "label": label}, by_row


def ranking(normal):
    is_hit = normal() > 0
    columns = {
        "items": np.array([["x", "y"]] * ROWS),
        "relevance": np.array([{"x" if hit else "z": 1} for hit in is_hit]),
    }
    return {"task": "ranking", "k": [2]}, columns, {"ndcg_at_2": is_hit, "precision_at_2": is_hit / 2}


def revenue(normal):
    amount = 50 + 10 * normal()
    return {"values": {"revenue": {}}}, {"revenue": amount}, {"revenue": amount}


def events(columns, units=None):
    """Returns predictions that carry their outcomes. The unit -1 is none."""
    rows = [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]
    for at, row in enumerate(rows):
        row |= {"id": str(at), "ts": START} | ({} if units is None or units[at] < 0 else {"unit": f"u{units[at]}"})
    return rows


def total_of(folder, settings, predictions):
    with Driver(folder, settings) as driver:
        driver.feed(predictions)
        return driver.total()


def true_design_effect(y, units, weights=np.ones(ROWS)):  # noqa: B008
    known = ~np.isnan(y := y * 1.0)
    model = sm.WLS(y[known], np.ones(known.sum()), weights[known])
    clusters = np.where(units < 0, ROWS + np.arange(ROWS), units)[known]
    return (model.fit(cov_type="cluster", cov_kwds={"groups": clusters}).bse / model.fit(cov_type="HC1").bse)[0] ** 2


def width(figure):
    return figure["high"] - figure["low"]


@pytest.mark.parametrize("job", [binary, multiclass, regression, ranking, revenue])
def test_intervals_widen_as_a_cluster_robust_variance_does_and_values_stay(tmp_path, job):
    settings, columns, by_row = job(draw())
    plain = total_of(tmp_path / "plain", settings, events(columns))
    widened = total_of(tmp_path / "units", settings, events(columns, UNITS))
    assert values(widened) == alike(values(plain))
    for name, figure in widened["metrics"].items():
        assert figure["n"] == plain["metrics"][name]["n"]
        assert "design_effect" not in plain["metrics"][name]
        assert figure["value"] is None or figure["design_effect"] > 1.5, name
    for name, y in by_row.items():
        figure, expected = widened["metrics"][name], np.sqrt(true_design_effect(y, UNITS))
        # 64 unit groups give a standard error to within about 9%.
        assert np.sqrt(figure["design_effect"]) == pytest.approx(expected, rel=0.25), name
        assert width(figure) / width(plain["metrics"][name]) > 0.75 * expected, name


@pytest.mark.parametrize("job", [binary, multiclass, regression, ranking])
def test_rows_that_are_sent_five_times_give_every_metric_a_design_effect_of_about_five(tmp_path, job):
    settings, columns, _ = job(draw(icc=0))
    originals = np.arange(ROWS) // 5
    copies = events({name: column[originals] for name, column in columns.items()}, originals)
    figures = total_of(tmp_path, settings, copies)["metrics"]
    effects = {name: figure["design_effect"] for name, figure in figures.items() if figure["value"] is not None}
    assert effects == pytest.approx(dict.fromkeys(effects, 5), rel=0.45)


@pytest.mark.parametrize("units", [np.arange(ROWS), UNITS, UNITS % 5], ids=["no repeats", "150 units", "5 units"])
def test_units_without_correlation_leave_intervals_nearly_as_they_are(tmp_path, units):
    settings, columns, _ = binary(draw(icc=0))
    plain = total_of(tmp_path / "plain", settings, events(columns))["metrics"]
    found = total_of(tmp_path / "units", settings, events(columns, units))["metrics"]
    ratios = [width(figure) / width(plain[name]) for name, figure in found.items()]
    assert np.median(ratios) == 1
    assert 1 <= np.mean(ratios) < 1.1


def test_five_units_get_the_t_interval_of_their_five_means(tmp_path):
    units = UNITS % 5
    settings, columns, by_row = binary(draw(units, icc=0.03))
    figure = total_of(tmp_path, settings, events(columns, units))["metrics"]["positive_rate"]
    low, high = sm.stats.DescrStatsW(
        [by_row["positive_rate"][units == unit].mean() for unit in range(5)]
    ).tconfint_mean()
    assert (figure["low"], figure["high"]) == pytest.approx((low, high), abs=0.1 * (high - low))


def test_the_interval_reaches_the_other_units_where_one_has_most_rows(tmp_path):
    units = np.where(np.arange(ROWS) < 0.8 * ROWS, 0, np.arange(ROWS))
    label = np.random.default_rng(0).random(ROWS) < np.where(units == 0, 0.5, 0.9)
    columns = {"score": np.full(ROWS, 0.9), "label": label * 1}
    figure = total_of(tmp_path, {"task": "binary"}, events(columns, units))["metrics"]["accuracy"]
    assert figure["value"] == pytest.approx(0.58, abs=0.02)
    assert figure["high"] > 0.9


def test_rows_that_all_agree_count_once_for_each_unit(tmp_path):
    columns = {"score": np.full(ROWS, 0.9), "label": np.ones(ROWS, int)}
    figure = total_of(tmp_path, {"task": "binary"}, events(columns, UNITS % 10))["metrics"]["recall"]
    assert figure["low"] == pytest.approx(sm.stats.proportion_confint(10, 10, method="wilson")[0], abs=0.06)


def test_rows_without_a_unit_count_as_independent(tmp_path):
    units = np.where(np.arange(ROWS) < ROWS / 3, UNITS % 50, -1)
    settings, columns, by_row = revenue(draw(np.where(units < 0, np.arange(ROWS), units)))
    figure = total_of(tmp_path, settings, events(columns, units))["metrics"]["revenue"]
    assert np.sqrt(figure["design_effect"]) == pytest.approx(
        np.sqrt(true_design_effect(by_row["revenue"], units)), rel=0.25
    )


def test_the_design_effect_comes_on_top_of_the_weights(tmp_path):
    settings, columns, by_row = regression(draw())
    weights = np.where(abs(by_row["bias"]) < 3, 10.0, 1.0)
    figure = total_of(tmp_path, settings | {"weight": "w"}, events(columns | {"w": weights}, UNITS))["metrics"]["bias"]
    assert figure["value"] == pytest.approx(np.average(by_row["bias"], weights=weights))
    assert np.sqrt(figure["design_effect"]) == pytest.approx(
        np.sqrt(true_design_effect(by_row["bias"], UNITS, weights)), rel=0.25
    )


def test_corrections_leave_no_trace_even_of_an_outlier(tmp_path):
    settings, columns, _ = regression(draw())
    wrong = np.where(np.arange(ROWS) < 500, 1e15, columns["label"])
    with Driver(tmp_path / "corrected", settings) as driver:
        driver.feed(events(columns | {"label": wrong}, UNITS))
        driver.restart()
        corrections = [{"id": str(at), "ts": START + HOUR, "label": columns["label"][at]} for at in range(500)]
        driver.feed(outcomes=corrections, at=START + HOUR)
        found = driver.total()["metrics"]
    expected = total_of(tmp_path / "direct", settings, events(columns, UNITS))["metrics"]
    assert {name: each["design_effect"] for name, each in found.items()} == pytest.approx(
        {name: each["design_effect"] for name, each in expected.items()}
    )


def test_a_prediction_from_an_earlier_release_never_enters_or_leaves_the_sums_by_unit(tmp_path, monkeypatch):
    settings, columns, _ = binary(draw())
    current = codebook.SettingsVersion
    monkeypatch.setattr(codebook, "SettingsVersion", lambda *a, **k: replace(current(*a, **k), sums_by_unit=False))
    with Driver(tmp_path, settings) as driver:
        driver.feed(events(columns, UNITS))
        monkeypatch.undo()
        driver.restart()
        driver.feed(outcomes=[{"id": str(at), "ts": START + HOUR, "label": 1} for at in range(ROWS)], at=START + HOUR)
        assert not len(driver.engine.models[MODEL].view().between(MIN_TIME, MAX_TIME).select(UNIT_SUMS))
        driver.feed([event | {"id": f"new {event['id']}"} for event in events(columns, UNITS)])
        assert driver.total()["metrics"]["selection_rate"]["design_effect"] > 2


def test_segments_history_and_the_notes_follow(tmp_path):
    settings, columns, _ = binary(draw())
    columns["country"] = np.where(UNITS % 2, "BR", "DE")
    with Driver(tmp_path, settings | {"segments": ["country"]}) as driver:
        driver.feed(events(columns, UNITS))
        driver.feed(
            [event | {"id": f"next {event['id']}", "ts": START + DAY} for event in events(columns)], at=START + DAY
        )
        driver.advance(START + DAY + HOUR)
        report, points = driver.report(), {}
        for segment in (None, "country=BR"):
            cursor = QueryCursor(driver.engine, Query(MODEL, "accuracy", START, START + 2 * DAY, DAY, segment=segment))
            cursor.advance(driver.engine)
            points[segment] = cursor.points()["default"]
    # Only the first day has units.
    (first, second), (first_in_br, second_in_br) = points.values()
    assert first["design_effect"] == first_in_br["design_effect"] > 2
    assert "design_effect" not in second | second_in_br
    assert width(first) == pytest.approx(width(second) * np.sqrt(first["design_effect"]), rel=0.02)
    version = report["models"][MODEL]["versions"]["default"]
    total = version["total"]["metrics"]["accuracy"]
    assert total["design_effect"] == pytest.approx((1 + first["design_effect"]) / 2)
    assert (
        version["segments"]["country"]["BR"]["total"]["metrics"]["accuracy"]["design_effect"] >= total["design_effect"]
    )
    assert any("the predictions of one `unit` are alike" in note for note in report["notes"])
