"""`init` on forecasts with quantiles and horizons and on embeddings, and a replay under what it drafts."""

import json

import numpy as np
import pandas as pd
import pytest

from monitor.core.times import DAY, HOUR, iso
from tests.driver import START, values
from tests.scenario.onboarding.test_init import drafted, only, total

__all__ = ["drafted"]

SIZE = 120
RANDOM = np.random.default_rng(0)
MEDIANS = RANDOM.uniform(50, 150, SIZE).round(1)
ACTUALS = (MEDIANS + RANDOM.normal(0, 8, SIZE)).round(1)
VECTORS = RANDOM.normal(size=(SIZE, 16)).round(4)


def forecasts(fields, label="actual"):
    """`fields` makes a row's outputs from its low, middle and high quantile."""
    return [
        {"id": f"f{at}", "ts": iso(START + at * HOUR), label: ACTUALS[at]} | fields(median - 10, median, median + 10)
        for at, median in enumerate(MEDIANS.tolist())
    ]


def scored(fields):
    """`fields` makes more fields of a binary model's row from its number."""
    scores = (MEDIANS - 50) / 100
    return [{"id": f"r{at}", "score": scores[at], "label": int(ACTUALS[at] > 100)} | fields(at) for at in range(SIZE)]


def as_csv(rows, path):
    cells = [
        {key: json.dumps(each) if isinstance(each, list | dict) else each for key, each in row.items()} for row in rows
    ]
    pd.DataFrame(cells).to_csv(path, index=False)
    return path


def named(*names):
    return lambda *numbers: dict(zip(names, numbers, strict=True))


SPELLINGS = {
    "p10": named("p10", "p50", "p90"),
    "P10": named("P10", "P50", "P90"),
    "q0.1": named("q0.1", "q0.5", "q0.9"),
    "quantile_10": named("quantile_10", "quantile_50", "quantile_90"),
    "0.1": named("0.1", "0.5", "0.9"),
    "forecast_p10": named("forecast_p10", "forecast_p50", "forecast_p90"),
    "sales_q10": named("sales_q10", "sales_median", "sales_q90"),
    "list": lambda *numbers: {"quantiles": [*numbers]},
    "mapping": lambda *numbers: {"quantiles": named("0.9", "0.5", "0.1")(*numbers[::-1])},
    "other mapping": lambda *numbers: {"forecast": named("0.1", "0.5", "0.9")(*numbers)},
}
NESTED = {
    "nested": lambda *numbers: {"forecast": named("p10", "p50", "p90")(*numbers)},
    "other keys": lambda *numbers: {"quantiles": named("q10", "q50", "q90")(*numbers)},
}


@pytest.mark.parametrize(
    ("spelling", "is_csv"),
    [*((name, True) for name in SPELLINGS), *((name, False) for name in ("list", "other mapping", *NESTED))],
)
def test_quantiles_are_read_however_they_are_spelled(drafted, tmp_path, spelling, is_csv):
    rows = forecasts((SPELLINGS | NESTED)[spelling])
    text, settings, report = drafted(as_csv(rows, tmp_path / "a.csv") if is_csv else rows)
    model, found = only(settings.models), values(total(report))
    assert (model.task, model.quantiles, model.features, model.values) == ("regression", (0.1, 0.5, 0.9), {}, {}), text
    assert found["mae"] == pytest.approx(np.abs(MEDIANS - ACTUALS).mean())
    assert found["coverage_p10"] == pytest.approx(np.mean(ACTUALS <= MEDIANS - 10))
    assert ("quantiles: [0.1, 0.5, 0.9]  # CHECK" in text) == (spelling in ("list", "sales_q10"))


@pytest.mark.parametrize("point", ["prediction", "mean"])
def test_a_point_forecast_beside_an_interval_and_a_label_of_any_name(drafted, point):
    _, settings, report = drafted(forecasts(named("q025", point, "q975"), label="units_sold"))
    assert only(settings.models).quantiles == (0.025, 0.975)
    assert values(total(report))["mae"] == pytest.approx(np.abs(MEDIANS - ACTUALS).mean())


@pytest.mark.parametrize(
    "rows",
    [
        scored(lambda at: {"p50": MEDIANS[at], "p90": MEDIANS[at] + 9}),
        scored(lambda at: {"p1": 0.3 - at / 1000, "p2": 0.7 + at / 1000}),
        forecasts(lambda low, median, high: {"prediction": median, "p1": low, "p2": high}),
        forecasts(lambda low, median, high: {"prediction": median, "p10": median % 7, "p90": median % 5}),
        forecasts(lambda low, median, high: {"prediction": median, "lag_p10": low, "lag_p90": high}),
        forecasts(lambda low, median, high: {"prediction": median, "wind_p50": low / 90, "wind_p99": high / 90}),
        forecasts(lambda low, median, high: {"prediction": median, "p50": low / 90, "p99": high / 90}),
    ],
)
def test_columns_that_only_look_like_quantiles_are_features(drafted, rows):
    model = only(drafted(rows)[1].models)
    assert (model.quantiles, [*model.features]) == ((), [*rows[0]][-2:])


@pytest.mark.parametrize("key", ["parts", "one field"])
def test_horizons_share_an_actual(drafted, key):
    def naming(store, day, date):
        return {"store": store, date: iso(START + day * DAY)[:10]} if key == "parts" else {"unit": f"{store}/{day}"}

    sales = {(store, day): round(RANDOM.uniform(50, 150)) for store in (1, 2, 3) for day in range(4, 24)}
    predictions = [
        naming(store, day, "target_date")
        | {"issued_at": iso(START + (day - horizon) * DAY), "forecast_horizon": horizon}
        | {"p10": sold - 9, "p50": sold + horizon, "p90": sold + 9}
        for (store, day), sold in sales.items()
        for horizon in (1, 2, 3)
    ]
    outcomes = [
        naming(store, day, "date") | {"sales": sold} | ({} if key == "parts" else {"ts": iso(START + (day + 1) * DAY)})
        for (store, day), sold in sales.items()
    ]
    text, settings, report = drafted(sorted(predictions, key=lambda row: row["issued_at"]), outcomes)
    model = only(settings.models)
    assert (model.labels.join_on, model.labels.applies_to, model.values) == ("unit", "all", {}), text
    assert total(report)["labelled"] == len(predictions)
    by_horizon = only(only(report["models"])["versions"])["segments"]["forecast_horizon"]
    assert {name: values(each["total"])["mae"] for name, each in by_horizon.items()} == {"1": 1, "2": 2, "3": 3}


def test_a_horizon_is_a_segment_where_each_forecast_has_its_own_outcome(drafted):
    rows = [row | {"horizon": 1 + at % 3} for at, row in enumerate(forecasts(SPELLINGS["p10"]))]
    outcomes = [{"id": row["id"], "ts": row["ts"], "actual": row.pop("actual")} for row in rows]
    _, settings, report = drafted(rows, outcomes)
    model = only(settings.models)
    assert (model.labels.join_on, [*model.segments], total(report)["labelled"]) == ("id", ["horizon"], SIZE)


@pytest.mark.parametrize("is_csv", [False, True])
def test_a_list_of_equally_many_floats_is_an_embedding(drafted, tmp_path, is_csv):
    def lists(at):
        others = {"logits": VECTORS[at, :5].tolist(), "history": VECTORS[at, : 4 + at % 9].tolist()}
        others |= {"tokens": [at, 7, 9, 4, 2], "place": VECTORS[at, :2].tolist(), "mix": [0.1, 0.2, 0.3, 0.4]}
        return {"text": VECTORS[at].tolist() if at % 20 else None, **others}

    rows = scored(lists)
    text, settings, _ = drafted(as_csv(rows, tmp_path / "a.csv") if is_csv else rows)
    assert only(settings.models).features == {"text": "embedding"}
    assert "16 numbers" in text
