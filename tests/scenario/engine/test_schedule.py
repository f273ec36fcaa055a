"""Tests how often a backlog is checked, and that its few checks find what live checks would."""

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, iso
from tests.driver import START, Driver, records

FAR_AHEAD = START + 1000 * DAY
MODEL = {"task": "binary", "labels": {"mature_after": "0"}}
RECALL = {"metric": "recall", "below": 0.5, "window": "1h"}


def steady(per_hour, length):
    """Returns evenly spaced times, none of which falls on a whole minute."""
    return np.arange(START + 1, START + length, HOUR // per_hour)


def read_backlog(driver, times, is_missed=None, is_labelled=None):
    """Feeds a positive case at each time, as one backlog. Returns the number of checks."""
    is_missed = np.zeros(len(times), bool) if is_missed is None else is_missed
    is_labelled = np.ones(len(times), bool) if is_labelled is None else is_labelled
    rows = [
        {"id": at, "score": 0.1 if is_missed[at] else 0.9, "label": 1 if is_labelled[at] else None}
        for at in range(len(times))
    ]
    batch = driver.decoder.decode(records("prediction", rows, times))
    return len(driver.engine.ingest(batch, int(times[-1]), FAR_AHEAD).check_seconds)


def periods_of(driver, name):
    return [(alert["started"], alert["ended"]) for alert in driver.report()["alerts"] if alert["name"] == name]


@pytest.mark.parametrize(
    ("per_hour", "length", "windows", "step"),
    [
        (20_000, HOUR, None, 3 * MINUTE),
        (2000, 6 * HOUR, None, 6 * MINUTE),
        (40, 10 * DAY, None, 6 * HOUR),
        (1, 30 * DAY, None, DAY),
        (1, 30 * DAY, ["1h", "30d"], DAY),
        (1, 5 * DAY, ["1h", "6h"], 3 * HOUR),
    ],
)
def test_checks_thin_out_with_the_traffic(tmp_path, per_hour, length, windows, step):
    with Driver(tmp_path, MODEL | ({"windows": windows} if windows else {})) as driver:
        assert read_backlog(driver, steady(per_hour, length)) == pytest.approx(length / step, abs=1)


def test_a_burst_after_thin_traffic_is_checked_as_it_comes(tmp_path):
    times = np.concatenate([steady(1, 7 * HOUR), steady(10_000, 30 * MINUTE) + 7 * HOUR])
    with Driver(tmp_path, MODEL) as driver:
        assert read_backlog(driver, times) == 9


@pytest.mark.parametrize(("lasting", "fires"), [("0", 0), ("50m", 50), ("3h", None)])
def test_a_fixed_limit_keeps_its_own_pace_and_its_for(tmp_path, lasting, fires):
    """At 120 rows an hour, other checks are 2 hours apart. Recall is under the limit from 10:40 to 12:40."""
    times = steady(120, DAY)
    with Driver(tmp_path, MODEL | {"alerts": [RECALL | {"for": lasting}]}) as driver:
        read_backlog(driver, times, (times >= START + 610 * MINUTE) & (times < START + 730 * MINUTE))
        found = periods_of(driver, "MetricThreshold")
    first_seen = START + 645 * MINUTE
    assert found == ([] if fires is None else [(iso(first_seen + fires * MINUTE), iso(START + 765 * MINUTE))])


def test_a_limit_that_is_met_again_within_its_for_does_not_fire(tmp_path):
    times = steady(120, DAY)
    is_missed = np.isin((times - START) // HOUR, [10, 11, 13, 14])
    with Driver(tmp_path, MODEL | {"alerts": [RECALL | {"for": "4h"}]}) as driver:
        read_backlog(driver, times, is_missed)
        assert periods_of(driver, "MetricThreshold") == []


@pytest.mark.parametrize("hour", [3, 4, 5, 6, 7])
def test_a_gap_between_two_checks_is_seen_from_start_to_end(tmp_path, hour):
    """At 30 rows an hour, checks are 6 hours apart. `expect_every` tolerates a silence of 11 minutes."""
    times, gap = steady(30, 12 * HOUR), START + hour * HOUR
    with Driver(tmp_path, MODEL | {"expect_every": "10m"}) as driver:
        read_backlog(driver, times[(times < gap + MINUTE) | (times > gap + 30 * MINUTE)])
        assert periods_of(driver, "NoPredictions") == [(iso(gap + 12 * MINUTE), iso(gap + 31 * MINUTE))]


@pytest.mark.parametrize("hour", [50, 53])
def test_so_is_a_gap_in_the_outcomes(tmp_path, hour):
    times, gap = steady(30, 3 * DAY), START + hour * HOUR
    with Driver(tmp_path, MODEL) as driver:
        read_backlog(driver, times, is_labelled=(times < gap) | (times > gap + 2 * HOUR))
        ((started, ended),) = periods_of(driver, "NoOutcomes")
    assert iso(gap) < started < iso(gap + HOUR)
    assert ended == iso(gap + 121 * MINUTE)
