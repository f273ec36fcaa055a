"""A daemon with many models exports less detail of the windows that have few labels, and every metric all the same."""

import numpy as np
import pytest

from monitor.core.times import MINUTE, WallClock
from monitor.export.prometheus import report
from monitor.runtime.daemon.snapshot import Snapshots
from tests.driver import START, Driver
from tests.running import parse_series

MODEL = {"task": "binary", "windows": ["1h"], "labels": {"mature_after": "1m"}, "segments": ["shop"]}
MODELS = {
    "thin": MODEL | {"alerts": [{"metric": "mcc", "below": -0.9}]},
    "thick": MODEL,
    "budgeted": MODEL | {"max_series": 10_000},
    "alerting": MODEL | {"alerts": [{"metric": "recall", "below": 0.99}]},
    "forecast": MODEL | {"task": "regression", "quantiles": [0.1, 0.9], "values": ["tip"], "checks": {"metrics": []}},
}


@pytest.fixture(scope="module")
def scrapes(tmp_path_factory):
    """The series of the five models where that many are not yet a large fleet, and where they are."""
    random = np.random.default_rng(0)
    events = [
        {"model": name, "id": at, "score": score, "label": int(draw < score), "shop": "ab"[at % 2]}
        | ({"prediction": score, "p10": score - 0.5, "p90": score + 0.5, "tip": draw} if name == "forecast" else {})
        for name in MODELS
        for at, (score, draw) in enumerate(random.random((500 if name == "thick" else 499, 2)).tolist())
    ]
    with Driver(tmp_path_factory.mktemp("state"), {"models": MODELS}) as driver, pytest.MonkeyPatch.context() as patch:
        driver.feed(events)
        driver.advance(START + 3 * MINUTE)
        found = []
        for limit in (5, 4):
            patch.setattr(report, "MAX_UNABRIDGED_MODELS", limit)
            found.append(parse_series(Snapshots(driver.engine, WallClock()).latest.scrape().text().decode()))
    return found


def of(series, model):
    own = {name: [each for each in samples if each[0].get("model") == model] for name, samples in series.items()}
    return {name: samples for name, samples in own.items() if samples}


@pytest.mark.parametrize("model", ["thick", "budgeted", "alerting"])
def test_enough_labels_a_budget_or_an_alert_on_a_metric_keep_all_detail(scrapes, model):
    full, abridged = (of(series, model) for series in scrapes)
    assert "curve_recall" in abridged
    assert abridged == full


def test_a_thin_window_loses_only_its_curves_and_the_intervals_of_minor_metrics(scrapes):
    full, abridged = (of(series, "thin") for series in scrapes)
    lost = full.keys() - abridged.keys()
    assert {name.split("_")[0] for name in lost} == {"curve", "threshold", "best", "calibration", "distribution"}
    assert {"calibration_error", "calibration_ratio"} <= abridged.keys()
    changed = {name for name in abridged if abridged[name] != full.get(name)}
    assert changed == {"interval", "trivial", "series_exported", "windows_abridged"}
    assert {labels["metric"] for labels, _ in abridged["interval"]} == {"accuracy", "precision", "recall", "auc", "mcc"}
    assert abridged["windows_abridged"] == [({"model": "thin"}, 2)]
    assert abridged["series_exported"][0][1] == sum(map(len, abridged.values()))


def test_coverage_and_business_values_keep_the_intervals_that_they_are_judged_by(scrapes):
    abridged = of(scrapes[1], "forecast")
    assert "distribution" not in abridged
    assert {"coverage_p10", "coverage_p90", "tip"} <= {labels["metric"] for labels, _ in abridged["interval"]}
