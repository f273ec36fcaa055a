"""Tests a drop's onset and latest value, on streams whose true accuracy at each hour is known."""

from contextlib import contextmanager

import numpy as np
import pytest

from monitor.aggregates.cells import EMPTY
from monitor.checks.evidence import drop_evidence
from monitor.checks.findings import AlertKey
from monitor.core.times import DAY, HOUR, iso
from monitor.windows.view import Window
from tests.driver import START, Driver

SEEDS = [f"seed{number}" for number in range(8)]
SETTINGS = {"task": "binary", "bucket": "1h", "windows": ["1h", "24h"], "labels": {"mature_after": "0"}}


@contextmanager
def streams(folder, accuracies, rows):
    """Serves an independent stream for each of SEEDS, as a version. Yields a function that describes their drops."""
    random, hours = np.random.default_rng(0), np.arange(len(accuracies)).repeat(rows)
    events = [
        {"id": f"{seed} {at}", "version": seed, "ts": START + hour * HOUR, "score": 0.9, "label": is_right}
        for seed in SEEDS
        for at, (hour, is_right) in enumerate(
            zip(hours.tolist(), (random.random(len(hours)) < accuracies[hours]).tolist(), strict=True)
        )
    ]
    with Driver(folder, SETTINGS | {"checks": {"metrics": []}}) as driver:
        driver.feed(events, at=START + len(accuracies) * HOUR)
        driver.advance(driver.now + HOUR)
        view = driver.engine.models["m"].view()

        def describe(hour, onset=None, usual=0.9):
            end, since = START + hour * HOUR, None if onset is None else START + onset * HOUR
            window = Window(end - DAY, end, "mature", view.stats_by_group(EMPTY))
            keys = [AlertKey("MetricDrop", seed, "accuracy") for seed in SEEDS]
            return [drop_evidence(view, key, view.metrics["accuracy"], window, usual, EMPTY, since) for key in keys]

        yield describe


def steps(*levels):
    return np.concatenate([np.full(hours, accuracy) for hours, accuracy in levels])


def onset_errors(found, hour):
    return np.abs([(each.evidence.change.onset - START) / HOUR - hour for each in found])


def latest(found):
    return np.array([each.evidence.change.now for each in found])


def test_a_drop_is_dated_and_is_not_diluted_by_the_healthy_hours_before_or_after_it(tmp_path):
    with streams(tmp_path, steps((41, 0.9), (5, 0.6), (19, 0.9)), rows=100) as describe:
        during, after = describe(46), describe(65, onset=41)
        assert all(each is None for each in describe(70, onset=66))
    assert onset_errors(during, 41).max() == 0
    assert latest(during) == pytest.approx(0.6, abs=0.06)
    assert [each.standard_error for each in during] == pytest.approx([(0.6 * 0.4 / 500) ** 0.5] * 8, rel=0.05)
    assert latest(after) == pytest.approx(0.9, abs=0.02)
    for first, last in zip(during, after, strict=True):
        assert f"on 500 cases from {iso(START + 41 * HOUR)} to {iso(START + 46 * HOUR)}." in first.evidence.summary
        assert last.evidence.summary.startswith(first.evidence.summary.partition(" No version")[0] + " It is now 0.")


def test_thin_traffic_is_dated_within_hours_even_before_the_window(tmp_path):
    with streams(tmp_path, steps((60, 0.9), (34, 0.55)), rows=5) as describe:
        assert np.median(onset_errors(describe(76), 60)) <= 2
        assert np.median(onset_errors(describe(94), 60)) <= 2


def test_a_second_fall_shows_within_hours_and_a_steady_drop_never_doubles(tmp_path):
    with streams(tmp_path, steps((24, 0.9), (72, 0.8), (3, 0.5)), rows=100) as describe:
        steady = [each for hour in range(36, 97, 3) for each in describe(hour, onset=24)]
        deeper = describe(99, onset=24)
    assert latest(steady) == pytest.approx(0.8, abs=0.04)
    assert not any(each.is_much_worse(0.1) for each in steady)
    assert latest(deeper) == pytest.approx(0.5, abs=0.1)
    assert all(each.is_much_worse(0.1) for each in deeper)


def test_a_daily_cycle_neither_dates_a_drop_nor_doubles_it(tmp_path):
    """Each night from 18:00 is 12 points worse than the day. The drop of 8 points begins with a morning, at 06:00."""
    hours = np.arange(102)
    accuracies = np.where((hours + 6) % 24 < 12, 0.8, 0.92) - 0.08 * (hours >= 54)
    with streams(tmp_path, accuracies, rows=200) as describe:
        assert np.median(onset_errors(describe(72, usual=0.86), 54)) <= 2
        later = [each for hour in range(78, 103, 3) for each in describe(hour, onset=54, usual=0.86)]
    assert latest(later) == pytest.approx(0.78, abs=0.025)
