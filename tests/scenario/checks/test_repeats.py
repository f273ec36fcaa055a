"""The checks allow for units that repeat, and still see real faults. Each story is run with and without `unit`."""

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR
from tests.driver import START, Driver

PACE = {"bucket": "1d", "windows": ["1d"], "labels": {"wait": "1h", "grace": "1h", "mature_after": "1h"}}
BINARY = PACE | {"task": "binary"}


def alerts_of(folder, settings, days, has_units):
    """Feeds each day's columns, and returns each alert's name with the day on which it started. NaN is no label."""
    with Driver(folder, settings) as driver:
        for day, columns in enumerate(days):
            time, events = START + day * DAY + HOUR, []
            for at, row in enumerate(zip(*(each.tolist() for each in columns.values()), strict=True)):
                event = {name: value for name, value in zip(columns, row, strict=True) if value == value}
                events.append(event | {"id": f"{day} {at}", "ts": time, "unit": event["unit"] if has_units else None})
            driver.feed(events, at=time)
        driver.advance(START + (len(days) + 1) * DAY + HOUR)
        assert not driver.model()["failing_checks"]
        found = {}
        for alert in driver.engine.alerts:
            found.setdefault(alert.key.name, (alert.started - START) // DAY)
        found.pop("NoPredictions", None)
        return found


def visitors(random, day, size=400, repeats=1, accuracy=0.9):
    """Returns a day of new visitors, each of whom is scored `repeats` times with the same result."""
    label = random.random(size) < 0.3
    served = label == (random.random(size) < accuracy)
    columns = {
        "unit": day * size + np.arange(size),
        "score": 0.1 + 0.5 * served + 0.3 * random.random(size),
        "label": label * 1.0,
    }
    return {name: column.repeat(repeats) for name, column in columns.items()}


@pytest.mark.parametrize(
    ("score", "label", "false_alerts"),
    [(0.2, 1, {"MetricDrop", "LabelDrift"}), (0.2, np.nan, {"LabelCoverageDrop"})],
    ids=["always missed", "never labelled"],
)
def test_one_client_that_floods_the_model_says_little_about_its_quality(tmp_path, score, label, false_alerts):
    random = np.random.default_rng(0)
    days = [visitors(random, day) for day in range(13)]
    flood = {"unit": -1, "score": score, "label": label}
    days[-1] = {name: np.append(column, np.full(400, flood[name])) for name, column in days[-1].items()}
    assert false_alerts <= alerts_of(tmp_path / "plain", BINARY, days, has_units=False).keys()
    # The traffic has really changed, so its drift is still told.
    assert alerts_of(tmp_path / "units", BINARY, days, has_units=True).keys() <= {"PredictionDrift"}


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_fault_pages_on_the_same_day_as_if_each_unit_had_one_row(tmp_path, repeats):
    def days(repeats):
        random = np.random.default_rng(1)
        return [visitors(random, day, repeats=repeats, accuracy=0.9 if day < 12 else 0.7) for day in range(14)]

    expected = alerts_of(tmp_path / "plain", BINARY, days(1), has_units=False)["MetricDrop"]
    assert alerts_of(tmp_path / "units", BINARY, days(repeats), has_units=True)["MetricDrop"] == expected >= 12


def test_a_fault_in_two_of_twelve_stores_pages_although_the_stores_always_differ(tmp_path):
    random, store = np.random.default_rng(2), np.arange(12).repeat(40)
    spread = np.exp(random.normal(0, 0.4, 12))[store]
    days = []
    for day in range(14):
        error = random.normal(0, spread * np.where((store < 2) & (day >= 12), 8, 1))
        days.append({"unit": store, "prediction": 100 + error, "label": np.full(len(store), 100.0)})
    settings = PACE | {"task": "regression"}
    expected = alerts_of(tmp_path / "plain", settings, days, has_units=False)["MetricDrop"]
    assert alerts_of(tmp_path / "units", settings, days, has_units=True)["MetricDrop"] == expected >= 12


def test_a_week_of_the_same_customers_detects_no_smaller_drop_than_their_number_allows(tmp_path):
    """Each week has 300 customers of its own, scored daily with the same result. A day has each of them once."""
    random = np.random.default_rng(3)
    weeks = [visitors(random, week, size=300) for week in range(3)]
    found = {}
    for has_units in (False, True):
        with Driver(
            tmp_path / str(has_units), BINARY | {"windows": ["1d", "7d"], "checks": {"disable": ["MetricDecay"]}}
        ) as driver:
            for day in range(21):
                time, rows = (
                    START + day * DAY + HOUR,
                    zip(*(each.tolist() for each in weeks[day // 7].values()), strict=True),
                )
                driver.feed(
                    [
                        {
                            "id": f"{day} {unit}",
                            "ts": time,
                            "score": score,
                            "label": label,
                            "unit": unit if has_units else None,
                        }
                        for unit, score, label in rows
                    ],
                    at=time,
                )
            driver.advance(START + 22 * DAY + HOUR)
            found[has_units] = driver.version()["watched"]["7d"]["accuracy"]["detectable_drop"]
    # The least drop is 4.8 standard errors of the difference between 300 customers and the 600 before them.
    least = 4.8 * np.sqrt(0.9 * 0.1 * (1 / 300 + 1 / 600))
    assert found[False] < 0.7 * least
    assert 0.8 * least < found[True] < 1.8 * least
