"""For every task, the stored rows give the totals of the aggregates, and so does a replay of their export."""

import csv
import io
import json

import numpy as np
import pytest

from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE, to_datetime
from monitor.rows import export
from monitor.runtime.replay.run import replay
from tests.driver import MODEL, START, Driver, values
from tests.unit.rows.querying import QUIET, exported, summary

SIZE = 240
TEXTS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "'quoted'", "\uff1dA1", 'a,"b"\n=c', "-5", "007", "total", "é"]
IDS = [*TEXTS, "\t=1", " x", "x", "x ", "'x", "x'"]


def traffic(predict, outcome):
    """Returns the predictions and outcomes that two functions of a generator and a row's number make."""
    rng = np.random.default_rng(4)
    predictions, outcomes = [], []
    for at in range(SIZE):
        common = {"id": IDS[at] if at < len(IDS) else str(at), "ts": START + at * MINUTE}
        predictions.append(common | {"country": TEXTS[at % len(TEXTS)]} | predict(rng, at))
        outcomes += [common | {"ts": common["ts"] + HOUR} | each for each in outcome(rng, at)]
    return predictions, outcomes


def mapped():
    predictions, outcomes = traffic(
        lambda rng, at: {
            "p": rng.random(),
            "env": "prod",
            "x": {"amount": at},
            "action": "block" if at % 9 == 0 else "ok",
        },
        lambda rng, at: [{"label": str(rng.choice(["chargeback", "paid"]))}] * (at % 5 > 0),
    )
    for event in [*predictions, *outcomes]:
        event |= {"when": to_datetime(event.pop("ts")).strftime("%d.%m.%Y %H:%M"), "txn": event.pop("id")}
    settings = {
        "task": "binary",
        "classes": ["-good", "=bad"],
        "features": {"amount": "numeric", "score": "numeric", "=loss": "categorical"},
        "fields": {"id": "txn", "ts": "when", "score": "p", "amount": "x.amount"},
        "time": {"format": "%d.%m.%Y %H:%M", "zone": "Europe/Lisbon"},
        "predictions": {"where": {"env": "prod"}},
        "outcomes": {"label": {"chargeback": "=bad", "paid": "-good"}},
        "labels": {"possible_where": {"action": "ok"}},
    }
    return settings, predictions, outcomes


def by_unit():
    labels = {"join_on": "unit", "wait": "2h", "mature_after": "2h", "absent": "negative"}
    return {"task": "binary", "labels": labels, "fields": {"id": ["id", "unit"]}}, *traffic(
        lambda rng, at: {"score": rng.random(), "unit": f"c{at % 30}"},
        lambda rng, at: [{"unit": f"c{at % 30}", "label": 1}] * (at % 13 == 0),
    )


def weighted():
    settings = {"task": "binary", "weight": "w", "values": {"tip": {}, "spend": {"combine": "sum"}}}
    return settings, *traffic(
        lambda rng, at: {"score": rng.random(), "w": 1 + at % 3},
        lambda rng, at: [{"label": at % 2, "w": 10 + at % 7}, {"tip": at % 4}, {"spend": 2, "w": 0.5}][: at % 4],
    )


def multiclass():
    return {"task": "multiclass", "classes": ["cat", "dog", "None"]}, *traffic(
        lambda rng, at: {"probabilities": rng.dirichlet([1] * 3).tolist()} if at % 8 else {"prediction": "None"},
        lambda rng, at: [{"label": str(rng.choice(["cat", "dog", "None"]))}],
    )


def regression():
    return {"task": "regression"}, *traffic(
        lambda rng, at: {"prediction": rng.normal(5, 9)}, lambda rng, at: [{"label": rng.normal(5, 9)}] * (at % 6 > 0)
    )


def ranking():
    return {
        "task": "ranking",
        "k": [2, 5],
        "labels": {"wait": "2h", "mature_after": "2h", "absent": "negative"},
    }, *traffic(
        lambda rng, at: {"items": rng.integers(0, 9, at % 8).tolist()},
        lambda rng, at: [{"item": int(item), "grade": 1 + at % 3} for item in rng.choice(9, at % 3, replace=False)],
    )


def no_task():
    return {"values": ["row_weight"]}, *traffic(lambda rng, at: {}, lambda rng, at: [{"row_weight": at}] * (at % 2))


def write(driver, path):
    rows = exported(driver, to=path.suffix[1:])
    writers = {".csv": rows.as_csv, ".parquet": rows.as_parquet, ".json": lambda: json.dumps(rows.as_json()).encode()}
    path.write_bytes(writers[path.suffix]())
    return path


def replayed(settings, path):
    report = replay({MODEL: ModelSettings.model_validate(settings)}, [path])
    assert report["events"]["read"] == report["events"]["accepted"]
    return report["models"][MODEL]["versions"]["default"]


def assert_same(found, expected):
    for key in ("predictions", "labelled", "unlabellable", "adjusted", "confusion"):
        assert found.get(key) == expected.get(key), key
    assert values(found) == pytest.approx(values(expected))


@pytest.mark.parametrize("case", [mapped, by_unit, weighted, multiclass, regression, ranking, no_task])
def test_a_slice_and_a_replay_of_each_format_give_the_totals(tmp_path, case):
    settings, predictions, outcomes = case()
    settings |= QUIET | {"segments": ["country"], "check_every": "8d"}
    with Driver(tmp_path, settings) as driver:
        driver.feed(predictions, outcomes, at=START + 5 * HOUR)
        driver.advance(START + 17 * DAY if case is weighted else START + 9 * DAY)
        version, whole = driver.version(), summary(driver)
        assert (version["total"]["predictions"], version["total"]["labelled"] >= SIZE / 2) == (SIZE, True)
        assert_same(whole, version["total"])
        for name, figure in version["total"]["metrics"].items():
            assert [whole["metrics"][name][end] for end in ("low", "high")] == pytest.approx(
                [figure["low"], figure["high"]]
            )
        for suffix in ("csv", "parquet", "json"):
            again = replayed(settings, write(driver, tmp_path / f"rows.{suffix}"))
            assert_same(again["total"], version["total"])
            assert again["segments"]["country"].keys() == set(TEXTS)


def test_a_sample_replays_with_its_weights_and_with_a_new_segment(tmp_path):
    settings = QUIET | {"task": "binary", "features": {"country": "categorical"}, "rows": {"per_day": 120}}
    with Driver(tmp_path, settings) as driver:
        events = traffic(lambda rng, at: {"score": rng.random() ** 4}, lambda rng, at: [{"label": at % 2}])
        driver.feed(*events, at=START + 5 * HOUR)
        assert len(set(exported(driver).table["row_weight"].to_pylist())) > 1
        again = replayed(settings | {"segments": ["country"]}, write(driver, tmp_path / "rows.csv"))
        assert_same(again["total"], summary(driver))
        assert again["segments"]["country"].keys() == set(TEXTS)


def test_no_cell_of_a_csv_is_a_formula_and_json_keeps_the_text(tmp_path, monkeypatch):
    settings, *events = mapped()
    with Driver(tmp_path, settings | QUIET | {"segments": ["country"]}) as driver:
        driver.feed(*events, at=START + 5 * HOUR)
        rows = exported(driver)
        cells = {cell for row in csv.reader(io.StringIO(rows.as_csv().decode(), newline="")) for cell in row}
        assert {cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))} == {"-5"}
        assert {"'=1+1", "'=loss", "'=bad", "007"} <= cells
        assert [row["id"] for row in rows.as_json()[: len(IDS)]] == IDS
        monkeypatch.setitem(export.MAX_VALUES, "csv", 1000)
        with pytest.raises(UserError, match=r"More than \d+ rows match"):
            exported(driver, to="csv")
        assert len(exported(driver, to="csv", limit=10).table) == 10


def test_an_export_keeps_the_arms_for_an_experiment_on_the_past(tmp_path):
    settings = QUIET | {"task": "binary", "fields": {"arm": "bucket"}}
    with Driver(tmp_path, settings) as driver:
        events = traffic(
            lambda rng, at: {"score": 0.9, "bucket": "ab"[at % 2]}, lambda rng, at: [{"label": at % 4 > 0}]
        )
        driver.feed(*events, at=START + 5 * HOUR)
        path = write(driver, tmp_path / "rows.parquet")
    experiments = {"x": ExperimentSettings.model_validate({"model": MODEL, "control": "a", "metrics": ["accuracy"]})}
    report = replay({MODEL: ModelSettings.model_validate(settings)}, [path], experiments=experiments)
    assert report["experiments"]["x"]["arms"]["b"]["accuracy"]["difference"] == pytest.approx(0.5)
